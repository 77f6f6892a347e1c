"""`debug compare` and `debug profile`."""

import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import blade_opt
from blade_opt import debug
from blade_opt.capture import torchscript
from blade_opt.debug.__main__ import app
from tests.debug.support import blocks, convert_tanh_as
from tests.support import Net, check, engine_ops, optimize, report


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(8, 8), activation

    def forward(self, x):
        return x + self.activation(self.linear(x)) * 0.01


def two_hundred_ops():
    torch.manual_seed(0)
    return nn.Sequential(*[Block(nn.Tanh() if i == 31 else nn.ReLU()) for i in range(50)]).eval()


def wrong_beyond_eight(to, node, x):
    """Right on the samples, so `optimize` lets it through."""
    large = to.op.Greater(to.op.Abs(x), to.scalar(8.0, torch.float32))
    return to.op.Where(large, x, to.op.Tanh(x))


def test_the_command_names_one_wrong_op_among_200(monkeypatch, tmp_path):
    convert_tanh_as(monkeypatch, wrong_beyond_eight)
    torch.save(torch.randn(4, 8), tmp_path / "samples.pt")
    torch.save([torch.randn(4, 8), torch.randn(4, 8) * 100], tmp_path / "new.pt")
    (tmp_path / "blade.yaml").write_text("backend: onnxruntime\n")
    monkeypatch.chdir(tmp_path)
    optimize(two_hundred_ops(), torch.load("samples.pt"))  # fills the engine cache
    options = "--inputs samples.pt --new new.pt --config blade.yaml"
    done = CliRunner().invoke(app, f"compare {__name__}:two_hundred_ops {options}")
    assert done.exit_code == 1
    assert "Sample 1 departs" in done.output and "First cluster: onnxruntime_0" in done.output
    line = Block.forward.__code__.co_firstlineno + 1
    assert f"First op: aten::tanh in 31.activation (test_compare.py:{line})" in done.output


@pytest.mark.parametrize("wrap", [lambda m: m, torchscript.script])
def test_the_cluster_at_fault_is_named_among_several(wrap, monkeypatch, device, randn):
    convert_tanh_as(monkeypatch, wrong_beyond_eight)
    module = two_hundred_ops()[28:34].to(device)
    fast = optimize(wrap(module), randn(4, 8), device, torch_executed_ops=["relu"])
    [owner] = [each["name"] for each in report(fast)["clusters"] if "aten::tanh" in each["ops"]]
    found = debug.compare(fast, randn(4, 8) * 100).departure
    assert (found.cluster, found.op) == (owner, "aten::tanh")
    check(fast, module, randn(4, 8))  # and the module serves as before


def test_an_overflow_in_lower_precision_is_named(tmp_path):
    module = Net(lambda m, x: m.b(m.a(x).relu() * 1000))
    fast = optimize(module, torch.randn(4, 8), precision="fp16", dump_dir=tmp_path)
    found = debug.compare(fast, torch.randn(4, 8) * 1000).departure
    assert found.op in ("aten::mul", "aten::linear") and found.origin.module != "a"


def test_agreement_is_said_only_of_what_was_compared():
    fast = optimize(two_hundred_ops(), torch.randn(4, 8))
    assert len(engine_ops(fast)) == 200
    found = debug.compare(fast, [torch.randn(4, 8) * 100, torch.randn(5, 8)])
    assert (found.departure, found.compared, found.in_torch) == (None, 1, 1)
    with pytest.raises(blade_opt.BladeError, match=r"Nothing was compared.*outside the prepared"):
        debug.compare(fast, torch.randn(5, 8))


def test_profile_has_each_cluster_and_fallback(device, randn):
    fast = optimize(blocks(2), randn(2, 8), device, torch_executed_ops=["gelu"])
    with torch.profiler.profile() as profiler:
        table = debug.profile(fast, randn(2, 8), rounds=1)
    names = [each["name"] for each in report(fast)["clusters"]]
    assert [step.name for step in table.profile.steps if step.in_torch] == names
    assert "listed in torch_executed_ops" in str(table)
    ranges = {event.name.split()[0] for event in profiler.events()}
    assert {*names, "aten::gelu"} <= ranges


@pytest.mark.parametrize("tool", [debug.compare, debug.profile])
def test_a_call_that_the_module_rejects(tool):
    fast = optimize(blocks(1), torch.randn(2, 8))
    with pytest.raises(blade_opt.SampleError, match="Sample 1 makes the module raise"):
        tool(fast, [torch.randn(2, 8), torch.randn(2, 9)])
    check(fast, fast.module, torch.randn(2, 8))


def test_the_profile_command_writes_a_trace(monkeypatch, tmp_path):
    torch.save(torch.randn(4, 8), tmp_path / "samples.pt")
    torchscript.save(torchscript.script(blocks(1)), tmp_path / "model.pt")
    (tmp_path / "blade.yaml").write_text("backend: onnxruntime\n")
    monkeypatch.chdir(tmp_path)
    options = "--inputs samples.pt --config blade.yaml --trace trace.json"
    done = CliRunner().invoke(app, f"profile model.pt {options}")
    assert done.exit_code == 0 and "onnxruntime_0 on onnxruntime (Torch takes" in done.output
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "onnxruntime_0" in {event.get("name") for event in events}
