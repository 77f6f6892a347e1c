"""A loaded module gives the original's answers, on the engines that were saved."""

import copy
import dataclasses
import gc
import json
import warnings
from typing import NamedTuple

import pytest
import torch
from torch import nn

import blade_opt
from blade_opt import BladeError, Sample
from blade_opt.capture import torchscript
from tests.saving.support import batches, mlp, reloaded, run_python
from tests.support import Net, assert_close, check, engine_calls, optimize, report


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Result:
    pair: Pair
    label: str


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls = mlp(), 0

    def forward(self, x):
        self.calls += 1
        return self.inner(x) + self.calls


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.a(x).relu() if bool(x.sum() > 0) else self.b(x).tanh()


def test_the_plan_and_the_answers_survive(tmp_path, device, randn):
    module = Net(lambda self, x: self.b(nn.functional.gelu(self.a(x))))
    fast = optimize(module, batches(device), device, torch_executed_ops=["aten::gelu"])
    planned, x = report(fast), randn(4, 8)
    expected = fast(x)
    loaded = reloaded(fast, tmp_path)
    assert report(loaded) == planned
    assert torch.equal(check(loaded, module, x), expected)
    check(reloaded(loaded, tmp_path), module, randn(3, 8))


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "onnxruntime"),
        ("cpu", "inductor"),
        *(
            pytest.param("cuda", b, marks=pytest.mark.gpu)
            for b in ("tensorrt", "fused", "inductor")
        ),
    ],
)
def test_a_new_process_needs_no_source_and_builds_nothing(tmp_path, device, backend):
    module = Net(lambda self, x: Result(Pair(*self.b(self.a(x).relu()).aminmax(dim=1)), "range"))
    fast = optimize(module, batches(device), device, backend=backend)
    x = torch.randn(3, 8, device=device)
    blade_opt.save(fast, tmp_path / "model.blade")
    torch.save(x, tmp_path / "x.pt")
    code = """
import json, torch, blade_opt
fast = blade_opt.load("model.blade")
result = fast(torch.load("x.pt"))
print(json.dumps([result.pair.high.tolist(), result.label, blade_opt.report(fast).to_dict()]))
"""
    cold = {name: str(tmp_path / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    done = run_python(code, tmp_path, **(cold if device == "cuda" else {}))
    assert done.returncode == 0, done.stderr
    high, label, seen = json.loads(done.stdout)
    assert_close(torch.tensor(high, device=device), module(x).pair.high.detach())
    assert label == "range"
    assert {(each["backend"], each["calls"]) for each in seen["clusters"]} == {(backend, 1)}
    assert all("stand-in" in note for note in set(seen["notes"]) - set(report(fast)["notes"]))
    assert "Result cannot be imported" in done.stderr


def test_sizes_outside_the_ranges_run_on_the_saved_graph(tmp_path, device, randn):
    module = mlp()
    loaded = reloaded(optimize(module, batches(device), device), tmp_path)
    check(loaded, module, randn(50, 8), engines=False)


def test_on_miss_raise_is_kept(tmp_path):
    loaded = reloaded(optimize(mlp(), batches(), on_miss="raise"), tmp_path)
    with pytest.raises(blade_opt.UnpreparedCallError):
        loaded(torch.randn(50, 8))


def test_an_unseen_flag_or_branch_needs_the_module(tmp_path):
    def body(self, x, double=False):
        return (self.a if x.shape[0] < 10 else self.b)(x) * (2 if double else 1)

    module = Net(body)
    fast = optimize(module, batches())
    alone, helped = reloaded(fast, tmp_path), reloaded(fast, tmp_path, module=module)
    for call in (Sample(torch.randn(3, 8), double=True), Sample(torch.randn(12, 8))):
        with pytest.raises(BladeError, match="module="):
            alone(*call.args, **call.kwargs)
        check(helped, module, *call.args, **call.kwargs, engines=False)
    with pytest.raises(BladeError, match="gradients"):
        alone(torch.randn(3, 8, requires_grad=True))
    check(helped, module, torch.randn(3, 8))


def test_a_kept_forward_needs_the_module_and_brings_its_own_weights(tmp_path, device, randn):
    module, untrained = Counting().eval(), Counting()
    before = copy.deepcopy(untrained.state_dict())
    fast = optimize(module, batches(device), device)
    with pytest.raises(BladeError, match=r"Counting.forward stayed in Python.*module="):
        reloaded(fast, tmp_path)
    loaded = reloaded(fast, tmp_path, module=untrained)
    check(loaded, module, randn(4, 8))
    check(loaded, module, randn(40, 8), engines=False)
    assert_close(untrained.state_dict(), before, 0.0)
    assert untrained.calls == 0


def test_an_argument_that_cannot_be_saved_is_left_out(tmp_path):
    module = Net(lambda self, x, extra: self.a(x) * len(extra))
    fast = optimize(module, [(x, {1, 2}) for x in batches()])
    check(reloaded(fast, tmp_path, module=module), module, torch.randn(4, 8), {1, 2, 3})


def test_another_module_is_refused(tmp_path):
    fast = optimize(Net(lambda self, x: self.a(x)), batches())
    for other, cause in ((Net(None), "b.weight has other values"), (Counting(), "only one")):
        with pytest.raises(BladeError, match=cause):
            reloaded(fast, tmp_path, module=other)


def test_a_forward_that_was_scripted_needs_no_module(tmp_path, device, randn):
    module = Branching().eval()
    samples = [sign * x.abs() for x in batches(device) for sign in (1, -1)]
    fast = optimize(module, samples, device)
    for loaded in (reloaded(fast, tmp_path), reloaded(fast, tmp_path, module=module)):
        for sign in (1, -1):
            check(loaded, module, sign * randn(4, 8).abs())
        check(loaded, module, randn(40, 8), engines=False)


@pytest.mark.parametrize("options", [{"backend": "auto"}, {"min_block_size": 9}])
def test_a_module_that_gained_nothing_still_loads_alone(tmp_path, options, timings):
    timings.update(onnxruntime=9)
    module = Net(lambda self, x: x.relu())
    fast = optimize(module, batches(), **options)
    assert not report(fast)["clusters"]
    for given in (None, module):
        loaded = reloaded(reloaded(fast, tmp_path, module=given), tmp_path)
        check(loaded, module, torch.randn(40, 8), engines=None)


@pytest.mark.parametrize("with_module", [False, True])
def test_state_goes_on_from_where_it_was_saved(tmp_path, device, randn, with_module):
    module = Net(lambda self, x: self.a(x) + self.total.add_(x.sum(0)))
    module.register_buffer("total", torch.zeros(8))
    fresh = copy.deepcopy(module)
    fast = optimize(module, batches(device), device)
    check(fast, module, randn(4, 8))
    loaded = reloaded(fast, tmp_path, module=fresh if with_module else None)
    check(loaded, module, randn(4, 8))
    check(loaded, module, randn(40, 8), engines=False)
    check(loaded, module, randn(4, 8))


def test_writes_to_inputs_and_sizes_from_data_survive(tmp_path, device, randn):
    def body(self, x, scale):
        x.mul_(scale)
        y = self.a(x)
        return self.b(y[y[:, 0] > y[:, 0].min()]).clamp(max=float("inf"))

    module = Net(body)
    loaded = reloaded(optimize(module, [(x, 0.5) for x in batches(device)], device), tmp_path)
    check(loaded, module, randn(4, 8), 0.5)


@pytest.mark.parametrize("prepare", [lambda module: module, torchscript.script])
def test_each_weight_is_stored_once(tmp_path, prepare):
    module = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)).eval()
    fast = optimize(prepare(module), [torch.randn(size, 512) for size in (1, 8)])
    check(reloaded(fast, tmp_path), module, torch.randn(4, 512))
    weights = sum(each.nbytes for each in module.parameters())
    assert weights < (tmp_path / "model.blade").stat().st_size < 1.05 * weights


def test_a_script_module_stays_one(tmp_path, device, randn):
    module = Branching().eval().to(device)
    samples = [sign * x.abs() for x in batches(device) for sign in (1, -1)]
    fast = optimize(torchscript.script(module), samples, device)
    loaded = reloaded(fast, tmp_path)
    assert isinstance(loaded, torch.jit.ScriptModule)
    check(loaded, module, randn(4, 8))
    assert engine_calls(fast) == 0
    del fast
    gc.collect()
    check(loaded, module, randn(40, 8), engines=False)
    torchscript.save(loaded, tmp_path / "model.pt")
    again = torchscript.load(tmp_path / "model.pt")
    for sign in (1, -1, 1, -1):  # TorchScript optimizes the graph on a later call
        check(again, module, sign * randn(4, 8).abs())


def test_load_opens_a_torchscript_file_with_engines(tmp_path, device, randn):
    module = Branching().eval().to(device)
    samples = [sign * x.abs() for x in batches(device) for sign in (1, -1)]
    optimize(torchscript.script(module), samples, device).save(tmp_path / "model.pt")
    with warnings.catch_warnings(action="error"):
        loaded = blade_opt.load(tmp_path / "model.pt")
    check(loaded, module, randn(4, 8))
    on_cpu = blade_opt.load(tmp_path / "model.pt", device="cpu")
    check(on_cpu, module.cpu(), torch.randn(4, 8), engines=device == "cpu" or None)
    data = (tmp_path / "model.pt").read_bytes()
    weights = next(module.parameters()).detach().numpy().tobytes()
    (tmp_path / "model.pt").write_bytes(data.replace(weights, weights[::-1], 1))
    with pytest.raises(blade_opt.SavedFileError, match="damaged: the checksum of"):
        blade_opt.load(tmp_path / "model.pt")
    torchscript.script(module).save(tmp_path / "plain.pt")
    with pytest.raises(blade_opt.SavedFileError, match="TorchScript without engines"):
        blade_opt.load(tmp_path / "plain.pt")


def test_torch_jit_load_runs_the_engines_in_a_new_process(tmp_path):
    module, x = Branching().eval(), torch.ones(3, 8)
    fast = optimize(torchscript.script(module), [x.abs() for x in batches()])
    torchscript.save(fast, tmp_path / "model.pt")
    code = """
import json, torch, blade_opt
fast = torch.jit._serialization.load("model.pt")
print(json.dumps([fast(torch.ones(3, 8)).tolist(), blade_opt.report(fast).to_dict()["clusters"]]))
"""
    done = run_python(code, tmp_path)
    assert done.returncode == 0, done.stderr
    answer, clusters = json.loads(done.stdout)
    assert_close(torch.tensor(answer), module(x).detach())
    assert clusters and all(each["calls"] == 1 for each in clusters)
