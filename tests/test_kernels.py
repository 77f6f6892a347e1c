"""Every GPU kernel agrees with Torch, or with torchvision."""

from contextlib import suppress

import pytest
import torch
from torch.nn import functional as F
from torchvision import ops

from blade_opt.backends.inductor import Inductor
from blade_opt.kernels import (
    attention,
    convolutions,
    detection,
    group_norm,
    normalization,
    products,
    resizing,
)
from blade_opt.kernels.registry import TUNABLES
from tests.support import Net, assert_close, check, engine_ops, optimize

pytestmark = pytest.mark.gpu


def half(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def last(*shape):
    return half(*shape).contiguous(memory_format=torch.channels_last)


def padded_bias():
    return F.pad(
        half(3, 1, 37, 70).masked_fill(half(3, 1, 37, 1) > 1, -torch.inf), (0, 10), value=-torch.inf
    )


def linear(source, columns, activation, residual=None):
    weight = half(columns, source.shape[-1]) / source.shape[-1] ** 0.5
    return products.linear, source, weight, half(columns), residual, activation, None, []


def conv(source, weight, activation, stride, padding, residual=None):
    bias = half(len(weight)) if activation else None
    return convolutions.conv, source, weight, bias, residual, activation, stride, padding


def normed_conv(source, weight, dilation):
    ending = half(len(weight)), last(len(source), len(weight), *source.shape[2:]), "relu"
    norm = half(2, len(weight)).float()
    return convolutions.conv, source, weight, *ending, [1, 1], dilation, dilation, norm


def grouped(source, offsets, groups, activation):
    channels = source.shape[1]
    weights = half(offsets, channels).round(), half(channels), half(channels)
    return group_norm.group_norm, source, *weights, groups, 1e-5, activation


def conv_sum(depth, side, stride):
    main = last(2, depth, 5, 5), last(40, depth, 1, 1)
    shortcut = last(2, 200, side, side), last(40, 200, 1, 1)
    return convolutions.conv_sum, *main, *shortcut, half(40), "relu", [stride, stride]


def written_attention(bias, *second):
    heads = half(6, 2, 37, 32), *half(2, 6, 2, 70, 32)
    return attention.written_attention, *heads, bias, 0.2, 0.7, *second


def linear_norm(bias, residual, keep_sum, shift):
    layer, norm = (half(2, 35, 1024), half(80, 1024) / 32, bias), (half(80), shift, 1e-5)
    return normalization.linear_norm, *layer, residual, *norm, keep_sum


# Each with how many implementations, beside the reference, must take it.
CASES = {
    "linear": (13, lambda: linear(half(3, 43, 88), 48, "silu", half(3, 43, 48))),
    "gelu": (18, lambda: linear(half(1, 512) * 3, 272, "gelu")),
    "odd columns": (13, lambda: linear(half(70, 1024), 91, "")),
    "gated": (18, lambda: linear(half(3, 1024) * 2, 352, "gated_silu")),
    "gated, odd columns": (13, lambda: linear(half(2, 70, 512), 90, "gated_gelu")),
    "relu": (15, lambda: linear(half(300, 136), 520, "relu")),
    "relu6": (13, lambda: linear(half(70, 64) * 5, 48, "relu6")),
    "hardswish": (13, lambda: linear(half(70, 64) * 5, 48, "hardswish")),
    "conv sum": (12, lambda: conv_sum(72, 5, 1)),
    "strided conv sum": (12, lambda: conv_sum(520, 9, 2)),
    "conv": (
        12,
        lambda: conv(
            half(2, 48, 9, 13), last(32, 48, 3, 2), "", [2, 1], [1, 0], half(2, 32, 5, 12)
        ),
    ),
    "deep conv": (
        13,
        lambda: conv(last(1, 136, 7, 7), last(24, 136, 3, 3), "relu", [1, 1], [1, 1]),
    ),
    "pointwise": (13, lambda: conv(last(2, 64, 7, 7), last(32, 64, 1, 1), "relu", [1, 1], [0, 0])),
    "groups": (8, lambda: conv(last(2, 72, 1, 50), last(48, 24, 1, 9), "gelu", [1, 2], [0, 4])),
    "pointwise groups": (
        8,
        lambda: conv(last(2, 32, 7, 7), last(16, 16, 1, 1), "", [1, 1], [0, 0], last(2, 16, 7, 7)),
    ),
    "image": (2, lambda: conv(last(2, 4, 19, 17), last(64, 4, 7, 7), "silu", [2, 2], [3, 3])),
    "depthwise": (3, lambda: conv(last(2, 40, 9, 8), half(40, 1, 5, 3), "silu", [2, 1], [2, 0])),
    "dilated, norm": (12, lambda: normed_conv(last(2, 72, 9, 7), last(40, 72, 3, 3), [4, 2])),
    "groups, norm": (8, lambda: normed_conv(last(2, 32, 9, 7), last(48, 16, 3, 3), [1, 1])),
    "depthwise, norm": (3, lambda: normed_conv(last(2, 40, 9, 7), half(40, 1, 3, 3), [1, 1])),
    "group norm": (1, lambda: grouped(last(3, 80, 9, 13), 3, 8, "silu")),
    "group norm, large image": (1, lambda: grouped(half(2, 24, 90, 70), 1, 24, "")),
    "mean": (1, lambda: (convolutions.global_mean, last(3, 40, 13, 11) + 1)),
    "pool": (1, lambda: (convolutions.max_pool, last(2, 40, 9, 8) - 9, [3, 3], [2, 2], [1, 1])),
    "norm": (
        3,
        lambda: (normalization.add_norm, *half(2, 37, 100), *half(2, 100), 1e-5, True, 0.0),
    ),
    "linear norm": (4, lambda: linear_norm(half(80), half(2, 35, 80), True, half(80))),
    "bare linear, RMS norm": (4, lambda: linear_norm(None, None, False, None)),
    "RMS norm": (
        3,
        lambda: (normalization.add_norm, *half(2, 37, 100), half(100), None, 1e-5, True, 0.0),
    ),
    "written": (4, lambda: written_attention(padded_bias())),
    "written, two biases": (4, lambda: written_attention(half(1, 2, 1, 80), padded_bias())),
    "written, no bias": (4, lambda: written_attention(None)),
    "causal": (4, lambda: (attention.attention, *half(3, 2, 4, 150, 32), None, True, 0.2)),
    "shared heads": (
        5,
        lambda: (
            attention.attention,
            half(3, 6, 37, 64),
            *half(2, 3, 2, 70, 64),
            padded_bias(),
            False,
            0.1,
        ),
    ),
    "biased": (
        4,
        lambda: (
            attention.attention,
            half(3, 2, 37, 64),
            *half(2, 3, 2, 70, 64),
            padded_bias(),
            False,
            0.1,
        ),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_implementation_agrees(case):
    fewest, (op, *args) = CASES[case][0], CASES[case][1]()
    reference, *others = TUNABLES[op].implementations
    ran = 0
    for implementation in others:
        with suppress(NotImplementedError):  # some are only for one activation or shape
            assert_close(implementation(*args), reference(*args), 4e-3)
            ran += 1
    assert ran >= fewest


@pytest.mark.parametrize(("mean", "corner"), [(0, 1e4), (100, 100)])
def test_a_large_mean_or_an_outlier_costs_a_group_norm_no_digits(mean, corner):
    """In fp32, since Torch's kernel rounds the mean to the input's type."""
    source = half(1, 8, 256, 256).float() + mean
    source[:, :, 0, 0] = corner
    given = source, *(half(*shape).float() for shape in ((1, 8), (8,), (8,))), 2, 1e-5, ""
    assert_close(*(each(*given) for each in TUNABLES[group_norm.group_norm].implementations), 1e-4)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("size", [(9, 13), (31, 20), (1, 6)])
def test_resizing_is_torchs(size, corners):
    sources = [last(2, 72, 9, 13), half(2, 8, 1, 5), last(2, 16, 40, 3)]
    sources[0][1, 3, 4, 4] = torch.nan
    expected = [F.interpolate(x, size, mode="bilinear", align_corners=corners) for x in sources]
    assert_close(resizing.resize(sources, size, corners), torch.cat(expected, 1), 1e-3)


def test_inductor_is_tried_only_with_much_to_fuse():
    def could_gain(body):
        module, x = Net(body, 2048).cuda().half(), half(2048, 2048)
        fast = optimize(module, x, "cuda", backend="fused")
        [engine] = fast._blade_session.stretches[0].layouts[0].engines
        return Inductor(x.device).could_gain(engine.source["graph"], [x])

    assert not could_gain(lambda m, x: m.b(m.a(x).relu()).reshape(-1))
    assert could_gain(lambda m, x: m.a(x).sin().cos().tanh().exp())


def random_boxes(count, dtype):
    corners = torch.rand(count, 2, device="cuda") * 300 - 10
    return torch.cat([corners, corners + torch.rand_like(corners) * 100 + 1], 1).to(dtype)


@pytest.mark.parametrize(("count", "classes"), [(513, 1), (4700, 5), (30_000, 3), (40_000, 50)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_batched_nms_is_torchvisions(dtype, count, classes):
    scores, kinds = torch.rand(count).to("cuda", dtype), torch.randint(classes, (count,)).cuda()
    given = random_boxes(count, dtype), scores, kinds, 0.5
    assert torch.equal(detection.batched_nms(*given), ops.batched_nms(*given))


@pytest.mark.parametrize(
    ("count", "share", "limit"),
    [(40, 0.5, 100), (40, 0, 5), (4700, 0.9, 1000), (40_000, 0.9, 100), (40_000, 0.3, 100)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("crowded", [False, True])
def test_the_best_boxes_are_torchvisions(dtype, count, share, limit, crowded):
    boxes, kinds = random_boxes(count, dtype), torch.randint(7, (count,), device="cuda")
    scores, eligible = torch.rand(count).to("cuda", dtype), torch.rand(count, device="cuda") < share
    if crowded:  # the top scores leave too few
        boxes[scores > 0.3] = boxes[0].clone()
    boxes[~eligible] *= 9
    at = eligible.nonzero()[:, 0]
    expected = at[ops.batched_nms(boxes[at], scores[at], kinds[at], 0.5)[:limit]]
    assert torch.equal(detection.best_boxes(boxes, scores, kinds, 0.5, eligible, limit), expected)


def test_a_chain_of_boxes_that_each_suppress_the_next():
    left = torch.arange(1000.0, device="cuda")[:, None]
    boxes = torch.cat([left, left * 0, left + 4, left * 0 + 1], 1)
    kept = detection.batched_nms(boxes, -left[:, 0], torch.zeros(1000).long().cuda(), 0.5)
    assert kept.tolist() == list(range(0, 1000, 2))


@pytest.mark.parametrize("size", [7, 14])
def test_regions_of_a_pyramid_are_torchvisions_to_the_bit(size):
    def call(*counts):
        maps = {str(level): half(2, 80, 72 >> level, 64 >> level) for level in range(3)}
        return maps, [random_boxes(count, torch.float16) for count in counts]

    module = Net(lambda m, maps, boxes: m.pool(maps, boxes, [(288, 256)] * 2).relu())
    module.pool = ops.MultiScaleRoIAlign(["0", "1", "2"], size, 2, canonical_scale=100)
    fast = optimize(module.half().eval(), [call(2, 3), call(90, 80)], "cuda", backend="fused")
    assert "blade_opt::align_regions" in engine_ops(fast)
    given = call(70, 9)
    assert torch.equal(check(fast, module, *given), module(*given))
