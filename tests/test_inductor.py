"""Inductor as a backend."""

import pytest
import torch
from torch.nn import functional as F

from tests.support import Net, check, optimize


@pytest.mark.parametrize(
    "function",
    [lambda m, x: x.sin()[-5:] * 2, lambda m, x: x.sin().diagonal() * 2],
    ids=["slice", "diagonal"],
)
def test_a_second_compilation_assumes_no_more_of_sizes_than_the_first(function, device, randn):
    module, samples = Net(function), [randn(rows, 8) for rows in (10, 12)]
    shapes = {"args.0": {"min": [2, 8], "max": [12, 8]}}
    for _ in range(2):
        fast = optimize(module, samples, device, backend="inductor", shapes=shapes, cache_limit=0)
        for rows in (2, 3, 4, 11):
            check(fast, module, randn(rows, 8))


def test_kernels_that_fit_one_size_are_compiled_for_each_sample(device, randn):
    module = Net(lambda m, x: F.adaptive_avg_pool2d(x.sin()[None], 2))
    samples = [randn(rows, 8) for rows in (3, 10)]
    fast = optimize(module, samples, device, backend="inductor")
    for sample in samples:
        check(fast, module, sample)
    check(fast, module, randn(7, 8), engines=False)


def test_inductor_over_a_range(device, randn):
    module = Net(lambda m, x, i: (m.a(x).sigmoid() * 2)[:, i])
    index = torch.tensor([1, 5], device=device)
    fast = optimize(module, [(randn(n, 8), index) for n in (1, 9)], device, backend="inductor")
    for rows in (1, 2, 9):
        check(fast, module, randn(rows, 8), index)
    if device == "cpu":
        with pytest.raises(IndexError):
            fast(randn(2, 8), index + 9)


def test_inductor_meets_a_new_op_after_many_residual_layers(monkeypatch):
    from torch._inductor import config, ir, lowering

    monkeypatch.setattr(config, "fx_graph_cache", False)
    # With $CI set, Inductor refuses a new op that has a decomposition. This one has none.
    monkeypatch.delitem(lowering.lowerings, torch.ops.aten.median.default)
    monkeypatch.setattr(
        ir.ExternKernel, "__repr__", lambda self: pytest.fail("it doubles by layer")
    )
    monkeypatch.setattr(ir.ExternKernel, "__str__", ir.ExternKernel.__repr__)
    module, x = Net(lambda m, x: m.b(x + m.a(x)).median()), torch.randn(2, 8)
    check(optimize(module, x, backend="inductor", cache_limit=0), module, x)
    assert torch.ops.aten.median.default in lowering.lowerings
