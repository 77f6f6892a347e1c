"""Inductor as a backend."""

import pytest
import torch
from torch.nn import functional as F

import blade_opt
from tests.support import Net, check, left_in_torch, optimize
from tests.test_known_differences import REJECTED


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


@pytest.mark.parametrize("caches", [False, True])
def test_a_graph_never_gets_the_kernels_of_another(caches, tmp_path):
    x = torch.randn(4, 8)
    for function in (lambda m, x: x.clamp(max=9) * 2, lambda m, x: x * 2):  # alike on the sample
        with torch._inductor.config.patch(fx_graph_cache=caches):
            fast = optimize(Net(function), x, backend="inductor", on_miss="raise")
        blade_opt.save(fast, tmp_path / "model.blade")
        for each in (fast, blade_opt.load(tmp_path / "model.blade")):
            check(each, Net(function), x * 100)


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
    from torch._inductor import ir, lowering

    # With $CI set, Inductor refuses a new op that has a decomposition. This one has none.
    monkeypatch.delitem(lowering.lowerings, torch.ops.aten.median.default)
    monkeypatch.setattr(
        ir.ExternKernel, "__repr__", lambda self: pytest.fail("it doubles by layer")
    )
    monkeypatch.setattr(ir.ExternKernel, "__str__", ir.ExternKernel.__repr__)
    module, x = Net(lambda m, x: m.b(x + m.a(x)).median()), torch.randn(2, 8)
    check(optimize(module, x, backend="inductor", cache_limit=0), module, x)
    assert torch.ops.aten.median.default in lowering.lowerings


@pytest.mark.parametrize(
    ("mode", "wanted"),
    [
        ("linear", {"size": 7}),
        ("bilinear", {"scale_factor": 2}),
        ("bilinear", {"scale_factor": 2.3}),
        ("bilinear", {"size": (9, 17), "align_corners": True}),  # no weight is almost zero
        ("trilinear", {"size": 11}),
    ],
)
def test_linear_resizing_keeps_an_infinity(mode, wanted, device, randn):
    def image(side):
        return randn(1, 2, *range(side, side + 1 + ["li", "bi", "tr"].index(mode[:2])))

    module = Net(lambda m, x: F.interpolate(x, mode=mode, **wanted))
    fast = optimize(module, [image(3), image(12)], device, backend="inductor")
    assert not left_in_torch(fast)
    for side in range(3, 13):
        check(fast, module, image(side))
    x = image(4)
    x[0, 0].view(-1)[-1] = torch.inf
    assert check(fast, module, x).isinf().any()


def test_aligned_corners_at_ratios_that_round(device, randn):
    module = Net(lambda m, x: F.interpolate(x, (9, 13), mode="bilinear", align_corners=True))
    fast = optimize(module, [randn(1, 2, 3, 4), randn(1, 2, 12, 13)], device, backend="inductor")
    assert not left_in_torch(fast)
    for side in range(3, 13):
        check(fast, module, randn(1, 2, side, side + 1))


@pytest.mark.parametrize("wanted", [{"scale_factor": 1.1}, {"size": (5, 9)}], ids=str)
def test_resizing_that_leaves_a_side_as_it_was(wanted, device, randn):
    module = Net(lambda m, x: F.interpolate(x, mode="bilinear", **wanted))
    shapes = {"args.0": {"min": [1, 2, 4, 4]}}
    samples = [randn(1, 2, 12, 13), randn(1, 2, 30, 31)]
    fast = optimize(module, samples, device, backend="inductor", shapes=shapes)
    for sides in ((5, 5), (5, 20), (20, 9), (5, 9)):
        x = randn(1, 2, *sides)
        check(fast, module, x)
        x[0, 0, 2, 2] = torch.inf
        check(fast, module, x)


UNFAITHFUL = {
    "remainder": (lambda x: 3 % x, -torch.inf),
    "adaptive_max_pool": (lambda x: F.adaptive_max_pool1d(x, 4, return_indices=True), torch.nan),
    "var_mean": (lambda x: torch.var_mean(x, 1), torch.inf),
    "margin": (lambda x: F.multi_margin_loss(x, x.new_zeros(4).long()), torch.nan),
}


@pytest.mark.parametrize("name", UNFAITHFUL)
def test_ops_that_it_would_get_wrong_on_rare_values(name, device, randn):
    (function, rare), x = UNFAITHFUL[name], randn(4, 8)
    module = Net(lambda m, x: function(x * 2))
    fast = optimize(module, x, device, backend="inductor")
    x[0, :2] = rare
    check(fast, module, x)


OUT_OF_RANGE = {
    **{name: REJECTED[name] for name in ("max_unpool", "bce")},
    "repeats": lambda table, i: table[:2].repeat_interleave(i.abs(), 0, output_size=3),
    "index_reduce": lambda table, i: table.index_reduce(0, i, table[:2], "mean"),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_a_value_out_of_range_raises(name):
    module = Net(lambda m, i: OUT_OF_RANGE[name](m.a.weight, i) * 2)
    fast = optimize(module, torch.tensor([1, 2]), backend="inductor")
    check(fast, module, torch.tensor([3, 0]))
    with pytest.raises((IndexError, RuntimeError)):
        fast(torch.tensor([-1, 4]))
