"""Rare values on which a backend would differ from Torch. Samples here are ordinary on purpose."""

import pytest
import torch
from torch.nn import functional as F

from tests.support import Net, check, engine_calls, optimize

NAN, INF = float("nan"), float("inf")
ON_FLOATS = {
    "amax": lambda x: x.amax(1),
    "amin": lambda x: x.amin(),
    "max": lambda x: x.max(1).values,
    "argmax": lambda x: x.argmax(1),
    "argmin": lambda x: x.argmin(1),
    "max_pool": lambda x: F.max_pool2d(x[None, None], 2),
    "relu": torch.relu,
    "conv_relu": lambda x: F.conv2d(x[None, None], x.new_ones(8, 1, 1, 1)).relu(),
    "relu_of_log": lambda x: (x + 9).log().relu(),
    "clamp": lambda x: x.clamp(-1, 1),
    "clamp_below": lambda x: x.clamp(min=0.5),
    "clamp_above": lambda x: x.clamp_max(x[0, 0]),
    "bilinear": lambda x: F.interpolate(x[None, None], (9, 13), mode="bilinear"),
    "normalize": F.normalize,
    "erfcx": lambda x: torch.special.erfcx(x.abs()) + 1,
    "hardswish": F.hardswish,
    "maximum": lambda x: torch.maximum(x, x.flip(0)),
    "topk": lambda x: x.topk(2).values + 1,
    "softmax": lambda x: x.softmax(1),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": lambda x: F.gelu(x.clamp(min=-20) + 0 * x),
    "sign": torch.sign,
    "logical_not": torch.logical_not,
    "compare": lambda x: (x >= 0, x <= 0, x != x),
}


@pytest.mark.parametrize("name", ON_FLOATS)
def test_nan_and_infinity(name, device, randn):
    module = Net(lambda m, x: ON_FLOATS[name](x))
    fast = optimize(module, randn(4, 8), device)
    check(fast, module, randn(4, 8), tolerance=5e-3)
    for rare in (NAN, INF, -INF, -20.0):
        x = randn(4, 8)
        x[1, 2] = x[2, 7] = rare
        check(fast, module, x, engines=None, tolerance=5e-3)


def test_the_angle_of_a_signed_zero():
    module = Net(lambda m, x: x.angle())
    fast = optimize(module, torch.randn(4))
    check(fast, module, torch.tensor([-0.0, 0.0, 3.0, -2.0]))
    check(fast, module, torch.tensor([-0.0, NAN, INF, -INF]), engines=False)


def test_attention_on_a_nan():
    module = Net(lambda m, q, x, mask: F.scaled_dot_product_attention(q, x, x, mask).amax(2))
    (q, x), mask, second = torch.randn(2, 1, 2, 4, 8), torch.zeros(4, 4), torch.tensor(1)
    fast = optimize(module, (q, x, mask))
    check(fast, module, x, q, mask.index_fill(1, second, -INF))
    check(fast, module, q.index_fill(2, second, NAN), x, mask, engines=False)
    check(fast, module, q, x, mask.index_fill(0, second, INF), engines=False)


def test_a_recurrent_layer_on_a_nan():
    module, x = torch.nn.LSTM(8, 4).eval(), torch.randn(3, 2, 8)
    fast = optimize(module, x)
    check(fast, module, x)
    check(fast, module, x.index_fill(0, torch.tensor(1), NAN), engines=False)


def test_the_nearest_pixel_is_found_after_reflecting():
    module = Net(lambda m, x, grid: F.grid_sample(x * 2, grid, "nearest", "reflection", False))
    x, between = torch.randn(1, 1, 4, 4), torch.arange(-8, 8).view(1, 1, 8, 2) / 2
    check(optimize(module, (x, torch.randn(1, 1, 8, 2))), module, x, between)


def test_zeros_have_signs():
    module, sides = (
        Net(lambda m, y, x: (torch.atan2(y, x), x.signbit())),
        torch.tensor([-1, -0.0, 0, 1]),
    )
    fast = optimize(module, tuple(torch.randn(2, 16)))
    check(fast, module, *torch.cartesian_prod(sides, sides).T)


def test_an_infinity_that_ends_in_a_cast_stays_on_the_engine():
    module = Net(lambda m, x, mask: m.a(x).masked_fill(~mask.bool(), 0))
    mask = torch.zeros(4, 8).masked_fill(torch.rand(4, 8) > 0.5, -INF)
    check(optimize(module, (torch.randn(4, 8), mask)), module, torch.randn(4, 8), mask.flip(0))


POOLS = {
    **{name: ON_FLOATS[name] for name in ("amax", "max", "argmax")},
    "topk": lambda x: x.topk(2).values.sum(1),
    "logsumexp": lambda x: (x / 2).logsumexp(1),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling_over_a_mask_stays_on_the_engine(name):
    pool = Net(lambda m, x, mask: POOLS[name](x.masked_fill(mask, -INF)))
    x, mask = torch.randn(8, 8), torch.rand(8, 8) > 0.5
    fast = optimize(pool, (x, mask))
    whole_row = mask.index_fill(0, torch.tensor(1), True)
    check(fast, pool, x, whole_row)
    check(fast, pool, x.index_fill(0, torch.tensor(1), NAN), mask, engines=False)
    further = Net(lambda m, x, mask: m.a(pool(x, mask).float()).relu())
    check(optimize(further, (x, mask)), further, x, whole_row, engines=None)


ON_INTEGERS = {
    "arithmetic": lambda n: n * 3 + 1 - n,
    "sum": lambda n: (n.sum(), n.sum(0, keepdim=True), n.cumsum(1)),
    "extremes": lambda n: (n.amax(1), n.amin(), n.argmax(1), n.clamp(min=0), n.abs()),
    "pairwise": lambda n: (torch.maximum(n, n.flip(0)), torch.minimum(n, n.flip(0)), n.sign()),
    "floor_divide": lambda n: (n // 7, n // -7, torch.div(n, 7, rounding_mode="trunc")),
    "remainder": lambda n: (n % 7, n % -7, n.fmod(7)),
    "product": lambda n: (n[:, :1].prod(1), n[:, :1] @ torch.ones_like(n[:1]).cpu().to(n.device)),
    "compare": lambda n: (n > 5, n == n.flip(1), torch.where(n < 0, n, -n)),
}


@pytest.mark.parametrize("name", ON_INTEGERS)
def test_large_and_negative_integers(name, device):
    if name == "product" and device == "cuda":
        pytest.skip("Torch has no integer matmul on the GPU")
    module = Net(lambda m, n: ON_INTEGERS[name](n + 0))
    fast = optimize(module, torch.randint(1, 9, (4, 8), device=device), device)
    for bound in (20, 1 << 33, 1 << 58):
        check(fast, module, torch.randint(-bound, bound, (4, 8), device=device))


def test_fully_masked_attention_rows_are_zero(device, randn):
    module = Net(lambda m, x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    mask = torch.ones(2, 1, 4, 4, dtype=torch.bool, device=device).tril()
    fast = optimize(module, (randn(2, 2, 4, 8), mask), device)
    mask[0, 0, 2] = False
    check(fast, module, randn(2, 2, 4, 8), mask)


REJECTED = {
    "embedding": lambda table, i: F.embedding(i, table),
    "gather": lambda table, i: table.gather(0, i[:, None]),
    "index_select": lambda table, i: table.index_select(0, i),
    "scatter": lambda table, i: table.scatter(0, i[:, None], table),
    "scatter_reduce": lambda table, i: table.scatter_reduce(0, i[:, None], table, "amax"),
    "cross_entropy": lambda table, i: F.cross_entropy(table[:2], i),
    "nll_loss": lambda table, i: F.nll_loss(table[:2], i),
    "max_unpool": lambda table, i: F.max_unpool1d(table[:2, :2], i.expand(2, 2), 4),
    "bce": lambda table, i: F.binary_cross_entropy(i / 7, table[0, :2].sigmoid()),
}


@pytest.mark.parametrize("index", [-1, 8])
@pytest.mark.parametrize("name", REJECTED)
def test_an_index_out_of_range_raises_as_in_torch(name, index):
    module = Net(lambda m, i: REJECTED[name](m.a.weight, i) * 2)
    fast = optimize(module, torch.tensor([1, 2]))
    with pytest.raises((IndexError, RuntimeError)) as expected:
        module(torch.tensor([1, index]))
    with pytest.raises(expected.type):
        fast(torch.tensor([1, index]))
    assert engine_calls(fast) == 0
    check(fast, module, torch.tensor([7, 0]))


def test_integer_division_by_zero_raises():
    module, n = Net(lambda m, a, b: (a + 1) // b), torch.tensor([4, 6])
    fast = optimize(module, (n, n - 1))
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        fast(n, n - 4)
    check(fast, module, n, n - 9)
