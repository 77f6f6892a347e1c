"""What a dump holds: a dry run, each pass, failed clusters and the ranges as YAML."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import blade_opt
from blade_opt import debug
from blade_opt.backends.base import BuildError
from blade_opt.backends.onnxruntime import OnnxRuntime
from blade_opt.capture import torchscript
from blade_opt.debug import reproduce
from blade_opt.debug.__main__ import app
from blade_opt.debug.costs import fallback_costs
from blade_opt.plan import Fallback, Origin, Plan, Profile, Reason, Timed
from tests.debug.support import blocks, convert_tanh_as
from tests.support import Net, check, optimize, report

OPTIONS = {"backend": "onnxruntime", "torch_executed_ops": ["gelu"]}


def layout(data):
    clusters = [(each["ops"], each["inputs"], each["outputs"]) for each in data["clusters"]]
    return data["inputs"], clusters, data["fallbacks"]


def test_a_dry_run_plans_without_building(monkeypatch, tmp_path):
    module, samples = blocks(3), [torch.randn(2, 8), torch.randn(5, 8)]
    built = report(optimize(module, samples, **OPTIONS))
    monkeypatch.setattr(OnnxRuntime, "build", lambda *_: pytest.fail("an engine was built"))
    planned = debug.dump(module, samples, tmp_path, OPTIONS, dry_run=True).to_dict()
    assert layout(planned) == layout(built) and "Dry run" in planned["notes"][0]
    assert (tmp_path / "report.html").exists() and not list(tmp_path.glob("*.onnx"))


def test_only_passes_that_change_the_graph_are_written(tmp_path):
    def passes(body, **options):
        optimize(Net(body), torch.randn(2, 8), dump_dir=tmp_path, **options)
        files = sorted((tmp_path / "passes").iterdir())
        return {file.stem.split("_", 3)[3]: file.read_text() for file in files}

    found = passes(lambda m, x: m.a(x).relu_() + m.b.bias.exp(), precision="fp16")
    assert "relu_." in found["export"] and "relu_." not in found["functionalize"]
    assert "aten.exp" not in found["fold_constants"] and "float16" in found["lower_to_fp16"]
    assert not {"fold_constants", "lower_to_fp16"} & passes(lambda m, x: m.a(x)).keys()


def test_a_failed_cluster_reproduces_alone(monkeypatch, tmp_path):
    convert_tanh_as(monkeypatch, lambda to, node, x: to.op.Sin(x))
    module = Net(lambda m, x: m.b(m.a(x).tanh()))
    fast = optimize(module, torch.randn(2, 8), dump_dir=tmp_path / "dump")
    check(fast, module, torch.randn(2, 8))
    [name] = report(fast)["failed"]
    folder = (tmp_path / "dump" / "failed" / name).rename(tmp_path / "moved")
    assert "weights" in (folder / "README.txt").read_text()
    environment = {**os.environ, "PYTHONPATH": str(Path(blade_opt.__file__).parents[1])}
    command = [sys.executable, folder / "reproduce.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 1 and "Now: output.0 is off by" in done.stdout, done.stderr


def test_a_cluster_without_onnx_reproduces_from_its_program(monkeypatch, tmp_path, capsys):
    def refuse(self, job):
        raise BuildError("out of memory")

    def run():
        with pytest.raises(SystemExit) as stopped:
            reproduce.main(tmp_path / "failed" / "onnxruntime_0")
        return stopped.value.code, capsys.readouterr().out.partition("Now: ")[2]

    with monkeypatch.context() as patch:
        patch.setattr(OnnxRuntime, "build", refuse)
        optimize(Net(lambda m, x: m.a(x)), torch.randn(2, 8), dump_dir=tmp_path)
        code, said = run()
        assert code == 1 and "out of memory" in said
    assert run() == (0, "it builds, and agrees with Torch\n")


def nested(m, batch, count):
    return m.a(batch["image"])[:count] + batch["a: #b"].sum()


def test_the_ranges_as_yaml_give_the_same_plan(tmp_path):
    def call(size, count):
        return {"image": torch.randn(size, 8), "a: #b": torch.randn(())}, count

    module, samples = Net(nested), [call(4, 2), call(9, 3)]
    first = optimize(module, samples, dump_dir=tmp_path, torch_executed_ops=["sum"])
    again = blade_opt.optimize(module, samples, tmp_path / "ranges.yaml")
    assert layout(report(again)) == layout(report(first))
    text = (tmp_path / "ranges.yaml").read_text().replace("max: [9, 8]", "max: [20, 8]")
    (tmp_path / "ranges.yaml").write_text(text)
    check(blade_opt.optimize(module, samples, tmp_path / "ranges.yaml"), module, *call(20, 3))


def test_the_ranges_of_an_input_with_two_ranks_can_be_passed_back(tmp_path):
    module, samples = blocks(1), [torch.randn(2, 8), torch.randn(2, 3, 8)]
    first = optimize(module, samples, dump_dir=tmp_path)
    again = blade_opt.optimize(module, samples, tmp_path / "ranges.yaml")
    assert layout(report(again)) == layout(report(first))


@pytest.mark.parametrize("wrap", [lambda m: m, torchscript.script])
def test_live_traffic_gives_the_yaml_that_covers_it(wrap, tmp_path, caplog):
    module, samples = wrap(blocks(1)), [torch.randn(2, 4, 8), torch.randn(3, 6, 8)]
    fast = optimize(module, samples)
    outside = [torch.randn(9, 4, 8), torch.randn(1, 12, 8), torch.randn(9, 4, 8)]
    for x in outside:
        check(fast, module, x, engines=False)
    assert len([each for each in caplog.records if each.name == "blade_opt"]) == 1
    assert report(fast)["outside"] == [
        {"shapes": {"input": [9, 4, 8]}, "calls": 2},
        {"shapes": {"input": [1, 12, 8]}, "calls": 1},
    ]
    assert "max: [9, 12, 8]" in str(blade_opt.report(fast))
    debug.dump(fast, None, tmp_path)
    wider = blade_opt.optimize(module, samples, tmp_path / "covering.yaml")
    for x in outside:
        check(wider, module, x)


def test_a_saved_file_is_dumped_as_it_is(monkeypatch, tmp_path):
    fast, x = optimize(blocks(2), torch.randn(2, 8), **OPTIONS), torch.randn(2, 8)
    monkeypatch.chdir(tmp_path)
    blade_opt.save(fast, "model.blade")
    torch.save(x, "x.pt")
    monkeypatch.setattr(OnnxRuntime, "build", lambda *_: pytest.fail("an engine was built"))
    for extra in ("", "--inputs x.pt"):
        done = CliRunner().invoke(
            app, f"dump model.blade --out dump {extra}", catch_exceptions=False
        )
        data = json.loads(Path("dump/report.json").read_text())
        assert done.exit_code == 0 and layout(data) == layout(report(fast))
    assert data["fallback_costs"][0]["milliseconds"] and data["clusters"][0]["milliseconds"]
    assert "aten::gelu" in Path("dump/report.html").read_text(encoding="utf-8")
    assert debug.compare(blade_opt.load("model.blade"), x).compared == 1


def test_endless_new_shapes_are_covered_but_not_all_listed():
    fast = optimize(blocks(1), torch.randn(2, 8))
    for size in range(3, 400):
        fast(torch.randn(size, 8))
    assert len(report(fast)["outside"]) == 256 and "[399, 8]" in report(fast)["covering_yaml"]


@pytest.mark.parametrize("wrap", [lambda m: m, torchscript.script])
def test_timing_for_a_dump_does_not_advance_state(wrap, tmp_path):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.count = nn.Linear(8, 8), nn.Buffer(torch.zeros(()))

        def forward(self, x):
            return self.linear(x) + self.count.add_(1)

    module = Counting().eval()
    fast = optimize(wrap(copy.deepcopy(module)), torch.randn(2, 8), dump_dir=tmp_path)
    assert report(fast)["clusters"][0]["calls"] == 0 and report(fast)["milliseconds"]
    check(fast, module, torch.randn(2, 8))
    assert debug.compare(fast, torch.randn(2, 8)).departure is None


def test_reasons_are_ranked_by_the_time_they_cost():
    here = Origin("model.py:1")
    left = [Fallback("aten::relu", Reason.TOO_SMALL, here)] * 5
    left += [Fallback("aten::nonzero", Reason.DATA_DEPENDENT, here)]
    left += [Fallback("Head.forward", Reason.NOT_CAPTURED, here)]
    profile = Profile(10.0, [Timed("aten::relu", here, 1.0), Timed("aten::nonzero", here, 6.0)])
    ranked = fallback_costs(Plan(fallbacks=left), profile)
    assert [(each["kind"], each["milliseconds"]) for each in ranked] == [
        ("data_dependent", 6.0),
        ("not_captured", 3.0),
        ("too_small", 1.0),
    ]
