"""The dump, from Python and from the command line."""

import json
import subprocess
import sys

import onnx
import pytest
import torch
from torch import nn

import blade_opt
from blade_opt.capture import torchscript
from blade_opt.cli.loading import load_model, load_samples
from tests.support import check, optimize, report


def factory():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 2)).eval()


def debug(*args):
    command = [sys.executable, "-m", "blade_opt.debug", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True)


def test_dump_command_writes_the_report_and_each_cluster(tmp_path):
    torch.save([torch.randn(1, 64), torch.randn(4, 64)], tmp_path / "samples.pt")
    (tmp_path / "blade.yaml").write_text("backend: onnxruntime\ntorch_executed_ops: [aten::gelu]\n")
    options = ["--inputs", tmp_path / "samples.pt", "--config", tmp_path / "blade.yaml"]
    done = debug("dump", "tests.test_dump:factory", *options, "--out", tmp_path / "out")
    assert (done.returncode, done.stderr) == (0, "")
    data = json.loads((tmp_path / "out" / "report.json").read_text())
    assert len(data["clusters"]) == 2 and data["inputs"][0]["max"] == [4, 64]
    assert "aten::gelu in 1" in (tmp_path / "out" / "report.txt").read_text()
    for cluster in data["clusters"]:
        onnx.checker.check_model(tmp_path / "out" / f"{cluster['name']}.onnx", full_check=True)


def test_a_mistake_is_one_message(tmp_path):
    done = debug("dump", "tests.test_dump:factory", "--inputs", "none.pt", "--out", tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: Cannot read the samples none.pt")
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("kind", ["torchscript", "pt2"])
def test_model_files(kind, tmp_path):
    module, x, path = factory(), torch.randn(3, 64), tmp_path / "model.pt2"
    if kind == "pt2":
        sizes = ({0: torch.export.Dim.DYNAMIC},)
        torch.export.save(torch.export.export(module, (x,), dynamic_shapes=sizes), path)
    else:
        torchscript.save(torchscript.script(module), path)
    fast = optimize(load_model(str(path)), [x, torch.randn(6, 64)])
    check(fast, module, torch.randn(4, 64))
    assert len(report(fast)["clusters"]) == 1
    weights = next(module.parameters()).detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))
    with pytest.raises(blade_opt.BladeError, match=r"model.pt2: it is damaged"):
        load_model(str(path))


def test_files_that_are_not_models_or_samples(tmp_path):
    torch.save(factory(), tmp_path / "pickled.pt")
    (tmp_path / "text.pt").write_text("hello")
    for name in ("pickled.pt", "text.pt", "missing.pt"):
        for load in (lambda path: load_model(str(path)), load_samples):
            with pytest.raises(blade_opt.BladeError, match=name):
                load(tmp_path / name)


def test_a_tokenizers_output_loads(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    batch = tokenizer(["a sentence"], return_tensors="pt")
    torch.save([batch], tmp_path / "samples.pt")
    assert torch.equal(load_samples(tmp_path / "samples.pt")[0]["input_ids"], batch["input_ids"])
