"""Tensors in unusual layouts, ranks and dtypes."""

import pytest
import torch
from torch import nn

from tests.support import Net, assert_close, check, engine_calls, optimize

LAYOUTS = {
    "transposed": lambda randn: randn(2, 3, 8, 8).transpose(2, 3),
    "expanded": lambda randn: randn(1, 3, 1, 8).expand(2, 3, 8, 8),
    "channels_last": lambda randn: randn(2, 3, 8, 8).to(memory_format=torch.channels_last),
    "misaligned": lambda randn: randn(385)[1:].view(2, 3, 8, 8),
    "strided": lambda randn: randn(2, 3, 8, 16)[..., ::2],
}


@pytest.mark.parametrize("sampled", ["channels_last", "expanded", "strided"])
def test_any_layout_runs_on_the_engine(sampled, device, randn):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten()).eval()
    fast = optimize(module, LAYOUTS[sampled](randn), device)
    for make in LAYOUTS.values():
        check(fast, module, make(randn), tolerance=5e-3 if device == "cuda" else None)


def test_zero_dim_and_empty(device, randn):
    module = Net(lambda m, x, scale: (m.a(x) * scale).sum())
    fast = optimize(module, [(randn(n, 8), randn()) for n in (0, 2, 5)], device)
    check(fast, module, randn(3, 8), randn())
    check(fast, module, randn(0, 8), randn(), engines=None)


def test_joining_an_always_empty_slice_does_not_split_the_graph(device, randn):
    module = Net(lambda m, x: m.b(torch.cat([m.a(x), x[:, 8:]], 1)))
    fast = optimize(module, randn(2, 8), device, require_full_compilation=True)
    check(fast, module, randn(2, 8))


def test_rank_above_eight(device, randn):
    module = Net(lambda m, x: m.b(m.a(x).view([2] * 10).transpose(0, 9).exp().reshape(-1, 8)))
    check(optimize(module, randn(128, 8), device), module, randn(128, 8))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex64])
def test_dtypes_beside_an_engine(dtype, device, randn):
    module = Net(lambda m, x, y: (m.a(x), y * y + y))
    fast = optimize(module, (randn(2, 8), randn(4).to(dtype)), device)
    check(fast, module, randn(2, 8), randn(4).to(dtype))


def test_another_dtype_runs_in_torch():
    module = Net(lambda m, x: (x * 2).relu())
    check(optimize(module, torch.randn(4)), module, torch.randn(4).double(), engines=False)


def test_sparse_and_subclassed_tensors_run_in_torch():
    class Tagged(torch.Tensor):
        pass

    module, x = Net(lambda m, x: x * 2), torch.randn(2, 8)
    fast = optimize(module, x)
    assert_close(fast(x.to_sparse()), (x * 2).to_sparse())
    assert type(fast(x.as_subclass(Tagged))) is Tagged and engine_calls(fast) == 0
    check(fast, module, x)
