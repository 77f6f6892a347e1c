"""Scripted, traced and loaded modules."""

import io
import multiprocessing
from typing import NamedTuple

import pytest
import torch
import torchvision
from torch import nn

import blade_opt
from blade_opt.capture import torchscript
from tests.support import Net, assert_close, check, engine_calls, engine_ops, optimize, report


def small_resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 10).eval()


def reloaded(module):
    file = io.BytesIO()
    torchscript.save(module, file)
    file.seek(0)
    return torchscript.load(file)


@pytest.mark.parametrize("form", ["scripted", "traced", "loaded"])
def test_resnet_is_one_engine(form, device, randn):
    eager, x = small_resnet().to(device), randn(1, 3, 32, 32)
    module = torchscript.trace(eager, x) if form == "traced" else torchscript.script(eager)
    module = reloaded(module) if form == "loaded" else module
    fast = optimize(module, [x, randn(4, 3, 32, 32)], device, require_full_compilation=True)
    assert isinstance(fast, torch.jit.ScriptModule)
    assert len(report(fast)["clusters"]) == 1
    tolerance = 5e-3 if device == "cuda" else None
    for batch in (1, 3, 3, 3):
        check(fast, eager, randn(batch, 3, 32, 32), tolerance=tolerance)
    check(fast, eager, randn(5, 3, 32, 32), engines=False, tolerance=tolerance)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.up, self.down = nn.GRUCell(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, state, steps: int):
        outputs: list[torch.Tensor] = []
        history = state.unsqueeze(1)
        for step in range(steps):
            state = self.cell(history.mean(1) + step, state)
            if bool(state.sum() > 0):  # noqa: SIM108
                state = -self.up(state).abs()
            else:
                state = self.down(state).abs() + 1
            history = torch.cat([history, state.unsqueeze(1)], 1)
            outputs.append(state)
        return torch.stack(outputs), len(outputs)


def test_decoder_loop_runs_engines_at_unseen_step_counts(device, randn):
    module = torchscript.script(Decoder().eval())
    fast = optimize(module, [(randn(2, 8), 4), (randn(4, 8), 6)], device)
    for steps in (1, 5, 20):
        before = engine_calls(fast)
        check(fast, module, randn(3, 8), steps, engines=None)
        assert engine_calls(fast) - before >= 2 * steps - 1  # a step number of 0 runs in Torch
    assert report(fast)["fallback_calls"] == 0


class Result(NamedTuple):
    total: torch.Tensor
    parts: dict[str, torch.Tensor]


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, xs: list[torch.Tensor], extra: torch.Tensor | None = None, gain: float = 2.0):
        found = [self.a(x) for x in xs]
        alias = found
        found.append(torch.nonzero(found[0] > 0).sum() + found[0])
        alias.append(self.b(found[-1]) * gain)
        if extra is not None:
            found[0] = found[0] + extra
        return Result(torch.stack(found).sum(0), {"last": found[-1]})


def test_lists_changed_on_both_sides_of_a_fallback(device, randn):
    module = torchscript.script(Containers().eval())
    fast = optimize(module, [([randn(2, 8), randn(2, 8)],), ([randn(2, 8)], randn(8))], device)
    for args in [([randn(2, 8), randn(2, 8)],), ([randn(2, 8)], randn(8))]:
        before = engine_calls(fast)
        actual, expected = fast(*args), module(*args)
        assert_close(list(actual), list(expected))
        assert actual._fields == ("total", "parts") and engine_calls(fast) > before
    xs = [randn(2, 8)] * 3
    assert_close(list(fast(xs, gain=-1.0)), list(module(xs, gain=-1.0)))


class Effects(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.calls = nn.Linear(8, 8), 0
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, log):
        log.add_(self.a(x).sum())
        self.calls += 1
        self.total += x.sum(0)
        first = torch.rand_like(x)
        if bool(x.sum() != 0):
            x = x[1:]
        return x, first, torch.rand_like(first), self.total * self.calls


def test_writes_state_views_and_random_ops(device, randn):
    module = torchscript.script(Effects().eval())
    fast = optimize(module, (randn(3, 8), randn(1)), device)
    assert module.calls == 0
    for _ in range(4):
        x, ours = randn(3, 8), randn(1)
        theirs = ours.clone()
        view, first, second, total = fast(x, ours)
        with torch.no_grad():
            assert_close((total, ours), (module(x, theirs)[3], theirs))
        assert view.data_ptr() == x[1:].data_ptr() and not torch.equal(first, second)
    assert "aten::linear" in engine_ops(fast) and engine_calls(fast) >= 4


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)

    def forward(self, x):
        batch, length, width = x.shape
        return self.a(x).view(batch * length, 2, width // 2).softmax(-1).view(batch, -1)


@pytest.mark.parametrize("traced", [False, True])
def test_size_arithmetic_joins_the_engine(traced):
    eager = Heads().eval()
    module = torchscript.trace(eager, torch.randn(2, 3, 8)) if traced else torchscript.script(eager)
    fast = optimize(module, [torch.randn(2, 3, 8), torch.randn(5, 7, 8)])
    assert len(report(fast)["clusters"]) == 1
    check(fast, eager, torch.randn(4, 4, 8))


@pytest.mark.parametrize("traced", [False, True])
def test_exclusions_name_module_and_line(traced):
    eager = nn.Sequential(Heads(), nn.Linear(24, 2)).eval()
    x = torch.randn(2, 3, 8)
    module = torchscript.trace(eager, x) if traced else torchscript.script(eager)
    fast = optimize(module, x, torch_executed_modules=["0.a"], torch_executed_ops=["aten::softmax"])
    check(fast, eager, x)
    left = {each["op"]: each for each in report(fast)["fallbacks"]}
    assert left["aten::linear"]["module"] == "0.a"
    assert left["aten::softmax"]["source"].startswith("test_torchscript.py:")


def test_later_edits_do_not_reach_the_result():
    module, x = torchscript.script(nn.Linear(8, 8).eval()), torch.randn(3, 8)
    expected = module(x).detach()
    fast = optimize(module, x[:2])
    module.weight.data.zero_()
    assert_close((fast(x[:2]), fast(x)), (expected[:2], expected))
    assert engine_calls(fast) == 1


def test_script_inside_a_python_module_and_optimizing_twice():
    module, x = (
        nn.Sequential(torchscript.script(Heads()), nn.Linear(24, 2)).eval(),
        torch.randn(2, 3, 8),
    )
    fast = optimize(module, x)
    assert len(report(fast)["clusters"]) == 2
    check(optimize(fast, x), module, x)
    script = torchscript.script(Heads().eval())
    check(optimize(optimize(script, x), x), script, x)


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = nn.Linear(4, 4), 0

    def forward(self, x):
        self.steps += 1
        return self.layer(x)


def raise_inside_a_submodule_with_state():
    module = torchscript.script(nn.Sequential(nn.Sequential(Stepping())).eval())
    fast = optimize(module, torch.randn(2, 4))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(torch.randn(2, 5))
    check(fast, module, torch.randn(2, 4))


def test_an_error_inside_a_submodule_with_state_does_not_end_the_process(monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "165")  # spoils freed memory, so that a read of it fails
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    child = multiprocessing.get_context("spawn").Process(target=raise_inside_a_submodule_with_state)
    child.start()
    child.join()
    assert child.exitcode == 0


class Checked(nn.Module):
    """What library layers do around their arithmetic."""

    def __init__(self):
        super().__init__()
        self.norm, self.attention = (
            nn.GroupNorm(2, 4),
            nn.MultiheadAttention(8, 2, batch_first=True),
        )

    def forward(self, x):
        torch._assert(x.shape[0] < 9, f"{x.shape[0]} rows are too many")
        x = self.norm(x) * torch.tensor(3, device=x.device)
        return self.attention(x, x, x, need_weights=False)[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("form", ["scripted", "traced"])
def test_checks_and_size_arithmetic_do_not_split_a_graph(form):
    eager, x = Checked().eval(), torch.randn(2, 4, 8)
    module = torchscript.script(eager)
    if form == "traced":
        module = torchscript.trace(eager, x, check_trace=False)
    fast = optimize(module, [x, torch.randn(7, 4, 8)], require_full_compilation=True)
    assert len(report(fast)["clusters"]) == 1
    check(fast, module, torch.randn(5, 4, 8))
    if form == "scripted":
        with pytest.raises(torch.jit.Error, match="11 rows are too many"):
            fast(torch.randn(11, 4, 8))


def test_a_script_that_restores_the_gradient_mode():
    class Restoring(nn.Linear):
        def forward(self, x):
            before, x = torch.is_grad_enabled(), nn.functional.linear(x, self.weight)
            torch.set_grad_enabled(before)
            return x

    module = torchscript.script(Restoring(8, 8).eval())
    check(optimize(module, torch.randn(2, 8)), module, torch.randn(2, 8))
    assert torch.is_grad_enabled()


def test_a_trace_of_unnamed_arguments_with_a_python_op(tmp_path):
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)

    given = tuple(torch.randn(3, 2, 8))
    eager = Net(lambda m, *args: Doubling.apply(sum(map(m.a, args))))
    module = torchscript.trace(eager, given, check_trace=False)
    fast = optimize(module, given)
    check(fast, module, *given[::-1])
    with pytest.raises(blade_opt.BladeError, match="Python function call 'Doubling'"):
        blade_opt.save(fast, tmp_path / "model.blade")


def test_a_script_that_reads_a_tensor_as_a_list():
    class Listing(nn.Module):
        def forward(self, x):
            first: list[float] = x[0].tolist()
            return x.relu() * first[0]

    module = torchscript.script(Listing().eval())
    fast = optimize(module, [torch.randn(2, 8), torch.randn(6, 8)])
    assert_close(fast(x := torch.randn(4, 8)), module(x))
