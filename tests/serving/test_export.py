"""What `export_triton` writes, and the services behind it, without a server."""

import pytest
import torch
from torch import nn

import blade_opt
from blade_opt import BladeError, export_triton
from blade_opt.capture import torchscript
from blade_opt.serving.version import open_service
from tests.generation.support import BACKENDS, prompts, untrained
from tests.saving.support import batches, mlp
from tests.serving.models import Classifier, Counting, tokens
from tests.support import Net, assert_close, engine_calls, optimize


def config_of(folder):
    return (folder.parent / "config.pbtxt").read_text()


def test_the_config_follows_the_ranges(tmp_path, device):
    module = nn.Sequential(nn.Linear(8, 3)).eval().to(device)
    samples = [torch.randn(rows, length, 8, device=device) for rows, length in ((1, 2), (6, 9))]
    fast = optimize(torchscript.script(module), samples, device)
    alone = config_of(export_triton(fast, tmp_path, "alone"))
    assert "max_batch_size: 0" in alone and "dynamic_batching" not in alone
    assert 'name: "input" data_type: TYPE_FP32 dims: [-1, -1, 8]' in alone
    folder = export_triton(fast, tmp_path, "batched", batching=True, instances=3)
    for text in ("max_batch_size: 6", "dims: [-1, 8]", "dynamic_batching", "count: 3"):
        assert text in config_of(folder)
    assert ("KIND_GPU" in alone) == (device == "cuda")
    service = open_service(folder, device)
    requests = [
        {"input": torch.randn(rows, length, 8)} for rows, length in ((2, 3), (1, 4), (1, 3))
    ]
    for request, answer in zip(requests, service.answer(requests)):
        assert_close(answer, {"output": module(request["input"].to(device)).detach().cpu()})
    assert engine_calls(service._fast) == 2


def test_a_request_that_fails_in_the_model_fails_alone(tmp_path):
    module = Net(lambda self, x, index: self.a(x).gather(1, index))
    samples = [(x, torch.zeros(len(x), 1, dtype=torch.long)) for x in batches()]
    service = open_service(
        export_triton(optimize(module, samples), tmp_path, "m", batching=True), "cpu"
    )
    x = torch.randn(2, 8)
    good, bad = service.answer([{"args.0": x, "args.1": torch.full((2, 1), i)} for i in (7, 8)])
    assert_close(good["output"], module.a(x)[:, 7:].detach())
    assert isinstance(bad, RuntimeError)
    assert engine_calls(service._fast) == 1


def test_a_bad_token_never_reaches_the_device(tmp_path, device):
    module = Classifier()
    samples = [{k: t.to(device) for k, t in tokens(*size).items()} for size in ((1, 2), (4, 9))]
    folder = export_triton(optimize(module, samples, device), tmp_path, "m", batching=True)
    good = tokens(2, 5)
    requests = [{**good, "input_ids": good["input_ids"] + 50}, good]
    refused, answer = open_service(folder, device).answer(requests)
    assert isinstance(refused, BladeError)
    assert_close(answer["logits"], module.cpu()(**good)["logits"].detach())


@pytest.mark.gpu
def test_prompts_share_a_batch_on_the_gpu(tmp_path):
    model = untrained("t5").cuda()
    sample = {**prompts(4, 9, "cuda"), "max_length": 8}
    fast = blade_opt.optimize_generation(model, sample, backend=BACKENDS["cuda"])
    folder = export_triton(fast, tmp_path, "t5", generate={"max_length": 8})
    service = open_service(folder, "cuda")
    sentences = [prompts(1, length)["input_ids"] for length in (3, 9, 5)]
    answers = service.answer([{"input_ids": ids.int()} for ids in sentences])
    for ids, answer in zip(sentences, answers):
        assert answer["output_ids"].tolist() == model.generate(ids.cuda(), max_length=8).tolist()
    assert engine_calls(service._fast)


def test_a_version_is_never_overwritten_nor_an_edited_config(tmp_path):
    fast = optimize(mlp(), batches())
    first = export_triton(fast, tmp_path, "m")
    before = {path: path.read_bytes() for path in first.iterdir()}
    with pytest.raises(BladeError, match="never overwritten"):
        export_triton(optimize(mlp(), batches()), tmp_path, "m", version=1)
    second = export_triton(fast, tmp_path, "m", instances=2)
    assert second.name == "2" and "count: 2" in config_of(second)
    (first.parent / "config.pbtxt").write_text("# mine")
    with pytest.warns(UserWarning, match="was edited"):
        export_triton(fast, tmp_path, "m", instances=3)
    assert config_of(first) == "# mine"
    assert {path: path.read_bytes() for path in first.iterdir()} == before


def test_names_stay_text(tmp_path):
    key = 'x" } backend: "other\n\\'
    fast = optimize(Net(lambda self, x: {key: self.a(x)}), batches())
    folder = export_triton(fast, tmp_path, "m")
    assert r'name: "x\042 } backend: \042other\012\134"' in config_of(folder)
    for name in ("", "..", "../up", "a/b", "a b", 'a"b', "$(a)", "a\n", "-a", None):
        with pytest.raises(BladeError, match="name"):
            export_triton(fast, tmp_path, name)


def test_a_refused_export_leaves_nothing(tmp_path):
    pooled = optimize(Net(lambda self, x: self.a(x).sum(0)), batches())
    kept = optimize(Counting(), [({'a "b"\n': x}, 0) for x in batches()])
    for fast, options, cause in (
        (pooled, {"batching": True}, "Cannot batch requests"),
        (pooled, {"instances": 0}, "instances"),
        (pooled, {"generate": {"num_beams": 2}}, "optimize_generation"),
        (pooled, {"sample_inputs": torch.ones(2, 8).double()}, "no call with"),
        (kept, {}, "module="),
        (kept, {"module": "tests.serving.models:Classifier"}, "not the one"),
        (mlp(), {}, "Expected a module from"),
    ):
        with pytest.raises(BladeError, match=cause):
            export_triton(fast, tmp_path / "models", "m", **options)
        assert not list(tmp_path.glob("models/*"))


def test_a_sample_picks_among_the_kinds_of_call(tmp_path):
    module = Net(lambda self, x, double=False: self.a(x) * (2 if double else 1))
    x = torch.randn(2, 8)
    fast = optimize(module, [x, blade_opt.Sample(x, double=True)])
    folder = export_triton(fast, tmp_path, "m", sample_inputs=blade_opt.Sample(x, double=True))
    [answer] = open_service(folder, "cpu").answer([{"args.0": x}])
    assert_close(answer["output"], module(x, double=True).detach())
