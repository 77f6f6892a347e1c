"""Calls that take a way no sample took still get Torch's answer."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from blade_opt.capture import torchscript
from tests.support import Net, assert_close, check, engine_calls, left_in_torch, optimize, report


def test_branch_on_batch_one(device, randn):
    module = Net(lambda m, x: m.a(x) if x.shape[0] == 1 else m.b(x))
    fast = optimize(module, [randn(1, 8), randn(6, 8)], device)
    for rows in (1, 2, 6):
        check(fast, module, randn(rows, 8))
    only_many = optimize(module, [randn(2, 8), randn(6, 8)], device)
    check(only_many, module, randn(1, 8), engines=False)
    widened = optimize(module, randn(4, 8), device, shapes={"args.0": {"min": [1, 8]}})
    check(widened, module, randn(1, 8))


def test_squeeze_changes_rank_at_batch_one():
    module = Net(lambda m, x: m.a(x).squeeze(0).softmax(0))
    fast = optimize(module, [torch.randn(1, 8), torch.randn(4, 8)])
    check(fast, module, torch.randn(1, 8))
    check(fast, module, torch.randn(3, 8))


def test_branch_on_a_size_inside_the_range(device, randn):
    module = Net(lambda m, x: m.a(x) if x.shape[0] > 5 else m.b(x) * 2)
    fast = optimize(module, [randn(2, 8), randn(12, 8)], device)
    for rows in (2, 5, 6, 12):
        check(fast, module, randn(rows, 8))


def test_sizes_equal_in_the_samples_need_not_stay_so():
    module = Net(lambda m, x, y: torch.cat([m.a(x), y]) * (2 if len(x.T) == y.shape[0] else 3))
    fast = optimize(module, [(torch.randn(n, 8), torch.randn(n, 8)) for n in (2, 9)])
    check(fast, module, torch.randn(3, 8), torch.randn(5, 8))
    check(fast, module, torch.randn(3, 8), torch.randn(8, 8), engines=None)


def test_broadcast_that_no_sample_had():
    module = Net(lambda m, x, y: m.a(x) + y)
    fast = optimize(module, [(torch.randn(n, 8), torch.randn(n, 8)) for n in (1, 4)])
    check(fast, module, torch.randn(3, 8), torch.randn(1, 8), engines=None)


class ByValue(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        if x.sum() > 0:
            return self.a(x).relu()
        return self.b(x.repeat(2, 1)).tanh()


def by_value_in_numpy(m, x):
    return m.a(x) if x.cpu().numpy().sum() > 0 else m.b(x)


def by_value(m, x):
    return m.a(x) if x.sum() > 0 else m.b(x.repeat(2, 1))


@pytest.mark.parametrize(
    "make",
    [
        ByValue,
        lambda: torchscript.script(ByValue()),
        lambda: Net(by_value),
        lambda: Net(by_value_in_numpy),
    ],
    ids=["scriptable", "scripted", "python", "numpy"],
)
def test_branch_sampled_at_one_size_serves_the_whole_range(make, device, randn):
    module = make().eval()
    fast = optimize(module, [randn(1, 8).abs(), randn(9, 8).abs(), -randn(5, 8).abs()], device)
    for rows in (1, 3, 9):
        check(fast, module, randn(rows, 8).abs())
        check(fast, module, -randn(rows, 8).abs())
    check(fast, module, randn(10, 8), engines=False)


def test_branch_that_no_sample_took():
    module = ByValue().eval()
    fast = optimize(module, torch.rand(2, 8))
    check(fast, module, torch.rand(2, 8))
    check(fast, module, -torch.rand(2, 8), engines=None)


def test_loop_over_a_size_serves_sizes_between_the_samples():
    module = Net(lambda m, x: torch.stack([m.a(row) for row in x]))
    fast = optimize(module, [torch.randn(2, 8), torch.randn(6, 8)])
    check(fast, module, torch.randn(4, 8))


def test_a_graph_that_fits_few_sizes_gives_way_to_the_children():
    def body(m, x):
        return m.a(x) * [1, 2, 3, 4, 5, 6, 7][x.shape[0] % 7]

    module = Net(body)
    fast = optimize(module, [torch.randn(2, 8), torch.randn(40, 8)])
    check(fast, module, torch.randn(17, 8))


def test_branch_on_strides():
    module = Net(lambda m, x: m.a(x) if x.is_contiguous() else m.b(x))
    fast = optimize(module, torch.randn(8, 8))
    check(fast, module, torch.randn(8, 8))
    check(fast, module, torch.randn(8, 8).t(), engines=False)


def test_one_tensor_twice_may_take_another_branch():
    module = Net(lambda m, x, y: m.a(x) if x is y else m.b(y))
    x, y = torch.randn(2, 2, 8)
    fast = optimize(module, (x, y))
    check(fast, module, x, y)
    check(fast, module, x, x, engines=False)


def test_counter_on_the_module_keeps_counting():
    def body(m, x):
        m.count += 1
        return m.a(x) * m.count

    module = Net(body)
    module.count = 0
    fast = optimize(module, [torch.randn(2, 8)] * 3)
    assert module.count == 0
    for _ in range(3):
        check(fast, module, torch.randn(2, 8))
    assert fast.count == 3
    assert "Python state" in report(fast)["fallbacks"][0]["reason"]


STEPS = []


class CountsInGlobal(nn.Linear):
    def forward(self, x):
        STEPS.append(1)
        return super().forward(x) * len(STEPS)


def test_counter_in_a_global_is_not_frozen():
    module, x = nn.Sequential(CountsInGlobal(8, 8), nn.Linear(8, 8)).eval(), torch.randn(2, 8)
    fast = optimize(module, x)
    assert not STEPS
    actual = [fast(x), fast(x)]
    STEPS.clear()
    assert_close(actual, [module(x).detach(), module(x).detach()])
    assert engine_calls(fast) == 2


@pytest.mark.parametrize("source", [random, np.random])
def test_python_randomness_stays_random(source):
    module, x = Net(lambda m, x: m.a(x) * source.random()), torch.randn(2, 8)
    fast = optimize(module, x)
    source.seed(1)
    actual = [fast(x), fast(x)]
    source.seed(1)
    assert_close(actual, [module(x).detach(), module(x).detach()])
    assert engine_calls(fast) == 2
    assert left_in_torch(fast) == {"Net.forward": "not_captured"}
