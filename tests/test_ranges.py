"""Ranges from samples and from `shapes`, and what happens outside them."""

import gc

import pytest
import torch
from torch import nn

import blade_opt
from blade_opt.capture import torchscript
from tests.support import Net, check, optimize, report


def test_min_opt_and_max_come_from_the_samples(device, randn):
    module = Net(lambda m, x: m.a(x).relu().flatten(0, 1))
    shapes = [(1, 4), *[(2, 6)] * 5, (7, 3)]
    fast = optimize(module, [randn(*shape, 8) for shape in shapes], device)
    [given], [cluster] = report(fast)["inputs"], report(fast)["clusters"]
    assert (given["dtype"], given["min"], given["max"]) == ("float32", [1, 3, 8], [7, 6, 8])
    assert given["opt"] == [[2, 6, 8]]
    assert [cluster["outputs"][0][key] for key in ("min", "opt", "max")] == [
        [3, 8],
        [[12, 8]],
        [42, 8],
    ]
    for shape in [(1, 3), (1, 6), (7, 6), (4, 5)]:
        check(fast, module, randn(*shape, 8))
    check(fast, module, randn(8, 6, 8), engines=False)


def test_on_miss_raise_refuses_and_the_next_call_works():
    module = nn.Linear(8, 8).eval()
    for given in (module, torchscript.script(module)):
        fast = optimize(given, torch.randn(2, 8), on_miss="raise")
        with pytest.raises(blade_opt.UnpreparedCallError, match=r"\[3, 8\]"):
            fast(torch.randn(3, 8))
        check(fast, module, torch.randn(2, 8))


def test_a_long_stream_keeps_a_bounded_set_of_samples():
    most = 0

    def stream():
        nonlocal most
        for index in range(300):
            yield torch.randn(1 + index % 40, 37)
            if index % 100 == 99:
                alive = [o for o in gc.get_objects() if type(o) is torch.Tensor and o.dim() == 2]
                most = max(most, sum(tensor.shape[1] == 37 for tensor in alive))

    module = Net(lambda m, x: m.a(x), width=37)
    fast = optimize(module, stream())
    assert most < 20
    check(fast, module, torch.randn(40, 37))


def test_overrides_widen_inner_clusters_too(device, randn):
    module = Net(lambda m, x: m.b(torch.lgamma(m.a(x).abs() + 1)))
    shapes = {"args.0": {"min": [1, 8], "max": [64, 8]}}
    fast = optimize(module, randn(4, 8), device, shapes=shapes, torch_executed_ops=["aten::lgamma"])
    assert [c["inputs"][0]["max"] for c in report(fast)["clusters"]] == [[64, 8], [64, 8]]
    assert report(fast)["inputs"][0]["opt"] == [[4, 8]]
    for rows in (1, 2, 64):
        check(fast, module, randn(rows, 8))


def test_a_batch_of_one_widens_to_more(device, randn):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2)).eval()
    fast = optimize(module, randn(1, 3, 4, 4), device, shapes={"input": {"max": [8, 3, 4, 4]}})
    assert len(report(fast)["clusters"]) == 1
    for batch in (1, 5, 8):
        check(fast, module, randn(batch, 3, 4, 4), tolerance=5e-3 if device == "cuda" else None)


@pytest.mark.parametrize("per_input", [False, True])
def test_several_ranges_leave_the_gap_to_torch(device, randn, per_input):
    entries = [{"min": [1, 8], "max": [4, 8]}, {"min": [30, 8], "opt": [32, 8], "max": [40, 8]}]
    shapes = {"input": entries} if per_input else [{"input": each} for each in entries]
    module = nn.Linear(8, 8).eval()
    fast = optimize(module, randn(2, 8), device, shapes=shapes)
    check(fast, module, randn(3, 8))
    check(fast, module, randn(35, 8))
    check(fast, module, randn(10, 8), engines=False)


def test_a_range_that_excludes_every_sample():
    module = nn.Linear(8, 8).eval()
    fast = optimize(module, torch.randn(2, 8), shapes={"input": {"min": [8, 8], "max": [16, 8]}})
    check(fast, module, torch.randn(9, 8))
    check(fast, module, torch.randn(2, 8), engines=False)


def test_an_input_shaped_like_a_named_one_follows_it():
    module = Net(lambda m, x, mask: m.a(x) * mask)
    sample = {"x": torch.randn(2, 8), "mask": torch.randn(2, 8)}
    fast = optimize(module, sample, shapes={"x": {"max": [9, 8]}})
    check(fast, module, x=torch.randn(9, 8), mask=torch.randn(9, 8))


def test_sizes_after_a_data_dependent_op(device, randn):
    def body(m, x):
        y = m.a(x)
        return m.b(y[x[:, 0] > 0]).sum(1)

    module = Net(body)
    fast = optimize(module, [randn(40, 8) for _ in range(4)], device)
    before, after = report(fast)["clusters"]
    assert after["inputs"][0]["min"] == [1, 8] and 20 <= after["inputs"][0]["max"][0] <= 40
    assert [each["op"] for each in report(fast)["fallbacks"]] == ["aten::index"]
    for kept in (0, 1, 25):
        x = -randn(40, 8).abs()
        x[:kept, 0] = 1
        check(fast, module, x)
    assert report(fast)["clusters"][1]["calls"] == 2 and before["calls"] == 0
