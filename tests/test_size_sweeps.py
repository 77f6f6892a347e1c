"""Ops whose arithmetic depends on sizes, at many sizes that no sample had."""

import math

import pytest
import torch
from torch.nn import functional as F

from blade_opt.capture import torchscript
from tests.support import Net, check, engine_calls, left_in_torch, optimize, report

IN_ENGINES = {
    "nearest": lambda x: F.interpolate(x, (14, 22)),
    "nearest_exact": lambda x: F.interpolate(x, (13, 22), mode="nearest-exact"),
    "nearest_by_factor": lambda x: F.interpolate(x, scale_factor=(0.5, 3.0)),
    "nearest_doubled": lambda x: F.interpolate(x, scale_factor=2),
    "nearest_to_a_varying_size": lambda x: F.interpolate(x[..., :14, :22], x.shape[2:]),
    "nearest_in_one_dimension": lambda x: F.interpolate(x[:, 0], 22),
    "bilinear": lambda x: F.interpolate(x, (17, 9), mode="bilinear"),
    "global_mean": lambda x: F.adaptive_avg_pool2d(x, 1),
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max_pool_rounded_up": lambda x: F.max_pool2d(
        F.max_pool2d(x, 2, ceil_mode=True), 3, 2, 1, 1, True
    ),
    "max_pool_in_one_dimension": lambda x: F.max_pool1d(x[:, 0], 3, stride=2, padding=1),
    "mean_pool": lambda x: F.avg_pool2d(x, 3, 2, ceil_mode=True),
    "mean_pool_in_one_dimension": lambda x: F.avg_pool1d(x[:, 0], 4),
}
IN_TORCH = {
    "upsample_nearest2d": lambda x: F.interpolate(x, scale_factor=2.1),
    "upsample_bilinear2d": lambda x: F.interpolate(x, scale_factor=2.1, mode="bilinear"),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, (3, None)),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, (3, 2)),
}


@pytest.mark.parametrize("name", [*IN_ENGINES, *IN_TORCH])
def test_every_size_in_range(name, device, randn):
    module = Net(lambda m, x: (IN_ENGINES | IN_TORCH)[name](x * 2))
    fast = optimize(module, [randn(2, 2, 24, 32), randn(2, 2, 80, 88)], device)
    assert list(left_in_torch(fast)) == [f"aten::{name}"] * (name in IN_TORCH)
    for step in range(0, 57, 7 if device == "cuda" else 1):  # TensorRT compiles for each
        check(fast, module, randn(2, 2, 24 + step, 88 - step))


def test_a_mean_whose_window_overhangs_only_at_sizes_that_no_sample_had(device, randn):
    module = Net(lambda m, x: F.avg_pool2d(x * 2, 3, 2, 1, ceil_mode=True))
    fast = optimize(module, [randn(2, 2, 9, 9), randn(2, 2, 21, 21)], device)
    check(fast, module, randn(2, 2, 12, 16))


def same_padding(size, kernel=3, stride=2):
    total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
    return total // 2, total - total // 2


def test_same_padding_leaves_the_formula_of_a_size_short(device, randn):
    formulas = []

    def strided_layers(m, x):
        for _ in range(3):
            x = F.pad(x, (*same_padding(x.shape[3]), *same_padding(x.shape[2])))
            x = F.conv2d(x, m.a.weight.flatten()[:36].view(2, 2, 3, 3), stride=2)
        if isinstance(x.shape[2], torch.SymInt):
            formulas.append(str(x.shape[2]))
        return x

    module = Net(strided_layers)
    fast = optimize(module, [randn(2, 2, 24, 32), randn(2, 2, 80, 88)], device)
    assert len(formulas) == 1 and "Max" not in formulas[0] and not left_in_torch(fast)
    tolerance = 5e-3 if device == "cuda" else None
    for step in range(0, 57, 11 if device == "cuda" else 1):
        check(fast, module, randn(2, 2, 24 + step, 88 - step), tolerance=tolerance)


@pytest.mark.parametrize(
    ("amount", "is_short"),
    [(lambda n: (7 - n % 7) % 7, True), (lambda n: n % 2, True), (lambda n: n % 3, False)],
)
def test_padding_up_to_a_multiple_leaves_no_remainder_in_a_size(amount, is_short, device, randn):
    formulas = []

    def padded(m, x):
        x = F.pad(m.a(x), (0, 0, 0, amount(x.shape[1])), value=2.0)
        formulas.extend([str(x.shape[1])] * isinstance(x.shape[1], torch.SymInt))
        return m.b(x)

    module = Net(padded)
    fast = optimize(module, [randn(2, 10, 8), randn(2, 40, 8)], device)
    assert ("Mod" not in formulas[0]) == is_short and not left_in_torch(fast)
    for length in range(10, 41, 11 if device == "cuda" else 1):
        check(fast, module, randn(2, length, 8))


@pytest.mark.parametrize(
    "length",
    [
        lambda n: min(n, 9000),
        lambda n: max(n - 8000, 1),
        lambda n: min(3, n - n // 2 * 2 + 1),
        lambda n: max(1, 9000 // (n // 4 * 4) + 1),
    ],
)
def test_one_graph_serves_both_sides_of_a_max_or_min(length):
    module = Net(lambda m, x: m.a(x).sum(0).expand(length(len(x)), 8) * 2)
    fast = optimize(module, [torch.randn(8, 8), torch.randn(4000, 8), torch.randn(9500, 8)])
    for rows in (9, 8001, 9001):
        check(fast, module, torch.randn(rows, 8))
    assert len(report(fast)["clusters"]) == 1


def test_a_size_at_which_the_other_side_of_a_max_wins_gets_torchs_answer():
    module = Net(lambda m, x: m.a(x)[: max(3 - (len(x) - 777) * (len(x) - 777), 1)] * 2)
    fast = optimize(module, [torch.randn(8, 8), torch.randn(1000, 8)])
    for rows in (775, 776, 777, 778):
        check(fast, module, torch.randn(rows, 8), engines=None)
    assert engine_calls(fast)


def crop_of_padded(x):
    padded = F.pad(x, (0, 0, 0, (4 - x.shape[1] % 4) % 4))
    return padded, padded[:, : x.shape[1]].contiguous()


@pytest.mark.parametrize("scripted", [False, True])
def test_one_graph_serves_sizes_at_which_a_crop_takes_all(scripted, device, randn):
    class Cropping(Net):
        def forward(self, x):
            return self.b(crop_of_padded(self.a(x))[1])

    module = Cropping(None).to(device)
    given = torchscript.script(module) if scripted else module
    fast = optimize(given, [randn(2, 9, 8), randn(2, 21, 8)], device)
    for length in (10, 12, 16):
        check(fast, module, randn(2, length, 8))


def written(target, other):
    target[..., 1:] += 1
    return other


TELLS_A_COPY = {
    "asks": lambda crop: crop.contiguous() + crop.is_contiguous(),
    "asks_of_an_unused_view": lambda crop: (
        crop[..., :1].expand(crop.shape) + crop[:].is_contiguous()
    ),
    "writes_the_source": lambda crop: written(crop, crop.contiguous()),
    "writes_contiguous": lambda crop: written(crop.contiguous(), crop),
    "writes_ravel": lambda crop: written(crop.ravel(), crop),
    "writes_reshape": lambda crop: written(crop.reshape(-1, 8), crop),
    "writes_to": lambda crop: written(crop.to(memory_format=torch.contiguous_format), crop),
}


@pytest.mark.parametrize("traced_at", [9, 8])
@pytest.mark.parametrize("name", TELLS_A_COPY)
def test_code_that_can_tell_a_copy_from_a_crop_gets_torchs_answer(name, traced_at):
    def body(m, x):
        padded, _ = crop_of_padded(m.a(x))  # so that Torch's cache answers for the second crop
        return m.b(TELLS_A_COPY[name](padded[:, : x.shape[1]]))

    module = Net(body)
    fast = optimize(module, [torch.randn(2, traced_at + more, 8) for more in (0, 12)])
    for length in (12, 13):
        check(fast, module, torch.randn(2, length, 8), engines=None)
    assert engine_calls(fast)


def test_padding_by_a_tensor_is_captured_whole():
    module = Net(lambda m, x: m.b(F.pad(m.a(x), (0, 0, torch.tensor(1), torch.tensor(2)))))
    fast = optimize(module, [torch.randn(2, 9, 8), torch.randn(2, 21, 8)])
    check(fast, module, torch.randn(2, 12, 8))
    assert not left_in_torch(fast)
