"""`backend="auto"` and the time budget."""

import threading
from collections import Counter
from functools import reduce

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import blade_opt
from blade_opt.backends import inductor
from blade_opt.backends.base import Backend, BuildError
from blade_opt.backends.fused import Fused, FusedEngine, graph_source
from blade_opt.backends.onnxruntime import OnnxRuntime
from blade_opt.capture import torchscript
from blade_opt.cli import app
from blade_opt.pipeline import candidates, regions
from blade_opt.pipeline.context import Context
from tests.support import Net, check, engine_ops, left_in_torch, optimize, report


def test_the_faster_candidate_is_kept_despite_noise(timings):
    timings.update(torch=2, onnxruntime=1)
    module = nn.Linear(8, 8).eval()
    fast = blade_opt.optimize(module, torch.randn(2, 8))
    check(fast, module, torch.randn(2, 8))
    [timed] = report(fast)["placements"]
    assert (timed["chosen"], timed["milliseconds"]) == (
        "onnxruntime",
        {"torch": 2, "onnxruntime": 1},
    )


@pytest.mark.parametrize("script", [False, True])
@pytest.mark.parametrize(
    "scripted",
    [{"torch": 1, "onnxruntime": 2}, {"torch": 2, "onnxruntime": 1, "fast": 3, "original": 2}],
)
def test_a_slower_engine_is_given_up(scripted, script, timings):
    timings.update(scripted)
    module = nn.Linear(8, 8).eval()
    fast = blade_opt.optimize(torchscript.script(module) if script else module, torch.randn(2, 8))
    check(fast, module, torch.randn(2, 8), engines=None)
    assert left_in_torch(fast) == {"aten::linear": "slower"} and not report(fast)["clusters"]


@pytest.mark.parametrize(("onnxruntime", "compiles"), [(10, False), (19, True)])
def test_inductor_is_tried_only_without_a_clear_gain(onnxruntime, compiles, timings, monkeypatch):
    timings.update(torch=20, onnxruntime=onnxruntime, inductor=5)
    monkeypatch.setattr(
        inductor.Inductor, "start", lambda self, job: lambda: FusedEngine(graph_source(job))
    )
    module = nn.Linear(8, 8).eval()
    fast = blade_opt.optimize(module, torch.randn(2, 8), cache_limit=0)
    check(fast, module, torch.randn(2, 8))
    assert report(fast)["placements"][0]["chosen"] == ("inductor" if compiles else "onnxruntime")


def test_a_candidate_that_fails_is_on_record_though_another_wins(timings, monkeypatch):
    def fail(self, job):
        raise BuildError("no kernel")

    timings.update(torch=20, onnxruntime=19)
    monkeypatch.setattr(inductor.Inductor, "start", fail)
    module = nn.Linear(8, 8).eval()
    fast = blade_opt.optimize(module, torch.randn(2, 8), cache_limit=0)
    check(fast, module, torch.randn(2, 8))
    assert report(fast)["notes"] == ["inductor failed on a stretch: no kernel"]


def test_winograd_convolutions_keep_torchs_answer(timings, tmp_path):
    timings.update({"torch": 3, "onnxruntime": 2, "onnxruntime winograd": 1})
    layers = [
        nn.Conv2d(64, 80, 3, 1, 1, bias=False),
        nn.BatchNorm2d(80),
        nn.Conv2d(80, 64, 3, 1, 1),
    ]
    module = nn.Sequential(*layers).eval()
    fast = blade_opt.optimize(module, [torch.randn(n, 64, 12, 15) for n in (1, 4)])
    assert {each["chosen"] for each in report(fast)["placements"]} == {"onnxruntime winograd"}
    assert engine_ops(fast) == ["aten::conv2d", "aten::batch_norm", "aten::conv2d"]
    x = torch.randn(3, 64, 12, 15)
    blade_opt.save(fast, tmp_path / "model.blade")
    for each in (fast, blade_opt.load(tmp_path / "model.blade")):
        check(each, module, x)
        check(each, module, x[:1])
        check(each, module, x.index_fill(2, torch.tensor(5), torch.nan), engines=False)


def test_a_backend_that_needs_many_engines_is_not_tried(timings, monkeypatch):
    monkeypatch.setattr(OnnxRuntime, "most_engines_tried", 1)
    module, options = Net(lambda m, x: m.b(m.a(x).sin())), {"torch_executed_ops": ["aten::sin"]}
    tried = blade_opt.optimize(module, torch.randn(2, 8), **options)
    assert not report(tried)["clusters"] and "2 engines" in report(tried)["notes"][0]
    assert len(report(optimize(module, torch.randn(2, 8), **options))["clusters"]) == 2


@pytest.mark.parametrize("budget", [None, 1000])
def test_background_builds_run_beside_the_others(timings, monkeypatch, budget):
    timings.update(torch=20, onnxruntime=19, fused=5, inductor=9)
    steps = []

    def start(self, job):
        steps.append(f"start {self.name}")
        return lambda: steps.append(f"finish {self.name}") or FusedEngine(graph_source(job))

    for backend in (OnnxRuntime, Fused, inductor.Inductor):
        monkeypatch.setattr(backend, "__init__", Backend.__init__)
        monkeypatch.setattr(backend, "refusal", Backend.refusal)
        monkeypatch.setattr(backend, "start", start)
    monkeypatch.setattr(Fused, "builds_in_background", True)
    monkeypatch.setitem(candidates.BY_DEVICE, "cpu", ["onnxruntime", "fused", "inductor"])
    module = nn.Linear(8, 8).eval()
    fast = blade_opt.optimize(module, torch.randn(2, 8), cache_limit=0, time_budget=budget)
    check(fast, module, torch.randn(2, 8))
    if budget:
        assert steps[:3] == ["start onnxruntime", "finish onnxruntime", "start fused"]
    else:
        assert steps[:4] == [
            "start fused",
            "start onnxruntime",
            "start inductor",
            "finish onnxruntime",
        ]
    assert steps[-2:] == ["finish inductor", "finish fused"]
    assert report(fast)["placements"][0]["chosen"] == "fused"


def test_a_missing_compiler_only_removes_a_candidate(timings, monkeypatch):
    timings.update(torch=2, onnxruntime=1)
    monkeypatch.setattr(inductor.shutil, "which", lambda name: None)
    module = nn.Linear(8, 8).eval()
    fast = blade_opt.optimize(module, torch.randn(2, 8))
    check(fast, module, torch.randn(2, 8))
    assert "C++ compiler" in report(fast)["notes"][0]


def test_a_budget_counts_the_end_of_each_build(monkeypatch):
    ended, start = [], OnnxRuntime.start

    def slow_to_end(self, job):
        finish = start(self, job)
        return lambda: ended.append(job) or finish()

    monkeypatch.setattr(OnnxRuntime, "start", slow_to_end)
    monkeypatch.setattr(Context, "seconds_left", property(lambda self: 15 - 10 * len(ended)))
    module, x = Net(lambda m, x: reduce(lambda y, _: m.a(y).sin(), range(6), x)), torch.randn(2, 8)
    fast = optimize(module, x, torch_executed_ops=["sin"], time_budget=15, cache_limit=0)
    check(fast, module, x)
    assert len(ended) == len(report(fast)["clusters"]) == 2


def test_no_time_leaves_a_working_module():
    module = nn.Linear(8, 8).eval()
    fast = optimize(module, torch.randn(2, 8), time_budget=0)
    check(fast, module, torch.randn(2, 8), engines=None)
    assert left_in_torch(fast) == {"aten::linear": "out_of_time"}


def test_no_time_ends_tracing(monkeypatch):
    traced, export = [], regions.export
    monkeypatch.setattr(regions, "export", lambda *args: traced.append(args) or export(*args))
    plain, branching = nn.Linear(8, 8).eval(), Net(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x))
    for module, left in ((plain, "aten::linear"), (branching, "Linear.forward")):
        traced.clear()
        fast = optimize(module, [torch.randn(1, 8), torch.randn(4, 8)], time_budget=0)
        check(fast, module, torch.randn(4, 8), engines=None)
        assert len(traced) == 1 and left_in_torch(fast)[left] == "out_of_time"
    traced.clear()
    script = optimize(torchscript.script(plain), torch.randn(4, 8), time_budget=0)
    check(script, plain, torch.randn(4, 8), engines=None)
    assert not traced and left_in_torch(script) == {"aten::linear": "out_of_time"}


@pytest.mark.gpu
def test_builds_in_the_background_end_with_the_budget(monkeypatch):
    left = iter([9] * 12)  # enough to start each build
    monkeypatch.setattr(Context, "seconds_left", property(lambda self: next(left, 0)))
    module = Net(lambda m, x: reduce(lambda y, _: m.a(y).sin(), range(12), x))
    x, threads = torch.randn(2, 8, device="cuda"), threading.active_count()
    fast = optimize(module, x, "cuda", torch_executed_ops=["sin"], cache_limit=0)
    assert threading.active_count() == threads
    kinds = Counter(each["kind"] for each in report(fast)["fallbacks"])
    assert kinds["out_of_time"] + len(report(fast)["clusters"]) == 12, blade_opt.report(fast)
    check(fast, module, x)


@pytest.mark.gpu
def test_the_last_race_times_a_replay_though_no_kept_sample_is_hot(monkeypatch):
    monkeypatch.setitem(candidates.BY_DEVICE, "cuda", ["fused"])
    module, x = Net(lambda m, x: m.a(x).relu()).cuda(), torch.randn(5, 8, device="cuda")
    fast = blade_opt.optimize(module, x, shapes={"args.0": {"opt": [3, 8], "min": [2, 8]}})
    assert fast._blade_session.stretches[0]._replays.keys() >= {((3, 8),), ((5, 8),)}
    check(fast, module, x)


def test_bench_command(tmp_path):
    torchscript.save(torchscript.script(nn.Linear(8, 8).eval()), tmp_path / "model.pt")
    torch.save([torch.randn(2, 8)], tmp_path / "samples.pt")
    given = [
        str(tmp_path / "model.pt"),
        "--inputs",
        str(tmp_path / "samples.pt"),
        "--duration",
        "0",
    ]
    done = CliRunner().invoke(app, ["bench", *given, "--peer", "eager", "--peer", "TorchScript"])
    rows = {row.split("|")[1].strip(): row.split("|")[2:5] for row in done.stdout.splitlines()[2:]}
    assert list(rows) == ["blade_opt", "eager", "TorchScript"]
    assert all(float(p50) > 0 and float(error) < 1e-4 for p50, _, error in rows.values())
