"""Channels-last convolutions with what follows them fused in, and pools."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from blade_opt.kernels.products import activated, product_problem
from blade_opt.kernels.registry import Tunable, define, suits_triton, triton_module
from blade_opt.kernels.tiles import FEW_CHANNELS, TILES, Tile, require_chance

_LAST = torch.channels_last
_IMAGE_TILES = [Tile(128, 64, 32, 4, 3), Tile(128, 32, 32, 4, 4)]
_STRIPS = (1, 2, 7)  # the output rows that one thread makes
_LEAST_GROUP = 16  # channels; with fewer, most of a tile would be idle
_MOST_TAPS = 81  # the window kernel unrolls them


def channels_last(tensor: Any) -> Any:
    return None if tensor is None else tensor.contiguous(memory_format=_LAST)


class _Options(NamedTuple):
    """The arguments of `conv` after its weight."""

    bias: Tensor | None
    residual: Tensor | None
    activation: str
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int] = (1, 1)
    norm: Tensor | None = None  # in fp32, a row of gains and a row of shifts, to follow the bias

    @property
    def geometry(self) -> tuple[Sequence[int], ...]:
        return self.stride, self.padding, self.dilation


def _empty(source: Tensor, channels: int, *geometry: Any) -> Tensor:
    shape = (source.shape[0], channels, *_out_size(source, *geometry))
    return torch.empty(shape, dtype=source.dtype, device=source.device, memory_format=_LAST)


def _out_size(
    source: Tensor, size: Any, stride: Any, padding: Any, dilation: Any = (1, 1)
) -> list[int]:
    sides = zip(source.shape[2:], size, stride, padding, dilation)
    return [
        (side + 2 * pad - (taps - 1) * gap - 1) // step + 1 for side, taps, step, pad, gap in sides
    ]


def _empty_conv(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _empty(source, weight.shape[0], weight.shape[2:], *rest[3:6])


def _groups(source: Tensor, weight: Tensor) -> int:
    return source.shape[1] // weight.shape[1]


def _conv_in_torch(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, stride, padding, dilation, norm = _Options(*rest)
    finishes = suits_triton(source) and len(weight) % 8 == 0 and source.dtype != torch.float64
    finishes &= bool(activation) or any(each is not None for each in (bias, residual, norm))
    operands = (channels_last(source), channels_last(weight), None if finishes else bias)
    made = channels_last(F.conv2d(*operands, stride, padding, dilation, _groups(source, weight)))
    if finishes and suits_triton(made):
        return triton_module("endings").finish(
            made, len(weight), bias, channels_last(residual), made, activation, norm=norm
        )
    if finishes and bias is not None:
        made.add_(bias[:, None, None])
    if norm is not None:
        made = torch.addcmul(norm[1, :, None, None], made, norm[0, :, None, None]).to(made.dtype)
    return channels_last(activated(made if residual is None else made.add_(residual), activation))


def _conv_in_cudnn(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    given = _Options(*rest)
    if given.activation != "relu" or weight.shape[1] == 1 or given.norm is not None:
        raise NotImplementedError
    geometry: Any = (given.bias, *given.geometry, _groups(source, weight))
    if given.residual is None:
        return torch.cudnn_convolution_relu(channels_last(source), weight, *geometry)
    return torch.cudnn_convolution_add_relu(
        channels_last(source), weight, channels_last(given.residual), 1, *geometry
    )


def _conv_in_triton(tile: Tile, source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    given = _Options(*rest)
    out, groups = _empty_conv(source, weight, *rest), _groups(source, weight)
    on_image = source.shape[1] in FEW_CHANNELS
    if groups > 1 and (tile.fill or weight.shape[1] < _LEAST_GROUP or len(weight) // groups % 8):
        raise NotImplementedError
    if on_image != (tile in _IMAGE_TILES):
        raise NotImplementedError
    if not on_image:
        require_chance(tile, out.numel() // len(weight), weight[: len(weight) // groups])
    kernels, window = triton_module("products"), _window(source, weight, out, *given.geometry)
    window = None if (groups, *window[4:10]) == (1, 1, 1, 1, 1, 0, 0) else window
    operands = kernels.Operands(channels_last(source), weight, window, groups=groups)
    ending = (given.bias, channels_last(given.residual), out, given.activation)
    return kernels.product(tile, operands, *ending, norm=given.norm)


def _window(source: Tensor, weight: Tensor, out: Tensor, *geometry: Sequence[int]) -> Any:
    taps_y, taps_x = weight.shape[2:]
    return (*source.shape[2:], *out.shape[2:], taps_x, taps_y * taps_x, *chain(*geometry))


def is_depthwise(source: Tensor, weight: Tensor, dilation: Sequence[int]) -> bool:
    """In the form that the window kernel takes."""
    alone = weight.shape[:2] == (source.shape[1], 1) and max(dilation) == 1
    return alone and _fits_window(source, weight.shape[2:])


def _fits_window(source: Tensor, size: Sequence[int]) -> bool:
    return source.shape[1] % 8 == 0 and size[0] * size[1] <= _MOST_TAPS


def _depthwise_in_triton(strip: int, source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, stride, padding, dilation, norm = _Options(*rest)
    if not is_depthwise(source, weight, dilation):
        raise NotImplementedError
    return triton_module("windows").window(
        *(strip, channels_last(source), _empty_conv(source, weight, *rest), weight.shape[2:]),
        *(stride, padding, weight.permute(2, 3, 1, 0).contiguous()),
        *(bias, channels_last(residual), activation, norm),
    )


def _conv_problem(source: Tensor, weight: Tensor, *rest: Any) -> Any:
    given = _Options(*rest)
    height, width = _out_size(source, weight.shape[2:], *given.geometry)
    rows, groups = source.shape[0] * height * width, _groups(source, weight)
    if is_depthwise(source, weight, given.dilation):
        fits = source.dtype != torch.float64
    else:
        fits = source.dtype.itemsize == 2 and (
            weight.shape[1] % 8 == 0 or weight.shape[1] in FEW_CHANNELS
        )
    options = (*given[:3], *map(tuple, given.geometry), given.norm)
    return product_problem(f"conv {groups}", source, weight, rows, *options) if fits else None


# The weight's shape tells the number of groups.
conv = Tunable(
    [
        *(_conv_in_torch, _conv_in_cudnn),
        *(partial(_conv_in_triton, tile) for tile in (*TILES, *_IMAGE_TILES)),
        *(partial(_depthwise_in_triton, strip) for strip in _STRIPS),
    ],
    _conv_problem,
).define(
    "conv(Tensor source, Tensor weight, Tensor? bias, Tensor? residual, str activation, "
    "int[] stride, int[] padding, int[] dilation=[1, 1], Tensor? norm=None) -> Tensor",
    _empty_conv,
)


def _empty_sum(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return _empty(source, weight.shape[0], (1, 1), (1, 1), (0, 0))


def _two_convs(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    shortcut, shortcut_weight, bias, activation, stride = rest
    added = conv(shortcut, shortcut_weight, None, None, "", stride, [0, 0])
    return conv(source, weight, bias, added, activation, [1, 1], [0, 0])


def _sum_in_triton(tile: Tile, source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    shortcut, shortcut_weight, bias, activation, stride = rest
    kernels, out = triton_module("products"), _empty_sum(source, weight)
    require_chance(tile, out.numel() // len(weight), weight)
    window = _window(shortcut, shortcut_weight, out, stride, (0, 0), (1, 1))
    operands = kernels.Operands(
        channels_last(source), weight, window, (channels_last(shortcut), shortcut_weight)
    )
    return kernels.product(tile, operands, bias, None, out, activation)


def _sum_problem(source: Tensor, weight: Tensor, shortcut: Tensor, *rest: Any) -> Any:
    rows, depth = source.numel() // weight.shape[1], shortcut.shape[1]
    if source.dtype.itemsize != 2 or weight.shape[1] % 8 or depth % 8 or not suits_triton(shortcut):
        return None
    return product_problem(f"conv_sum {depth}", source, weight, rows, *rest[1:])


# Two dense 1 x 1 convolutions added, as where a residual block projects its shortcut.
conv_sum = Tunable(
    [_two_convs, *(partial(_sum_in_triton, tile) for tile in TILES)],
    _sum_problem,
).define(
    "conv_sum(Tensor source, Tensor weight, Tensor shortcut, Tensor shortcut_weight, Tensor? bias, "
    "str activation, int[] shortcut_stride) -> Tensor",
    _empty_sum,
)


def _empty_pool(source: Tensor, *geometry: Any) -> Tensor:
    return _empty(source, source.shape[1], *geometry)


def _pool_in_torch(source: Tensor, *geometry: Any) -> Tensor:
    return channels_last(F.max_pool2d(source, *geometry))


def _pool_in_triton(source: Tensor, *geometry: Any) -> Tensor:
    out = _empty_pool(source, *geometry)
    return triton_module("windows").window(1, channels_last(source), out, *geometry)


def _pool_problem(source: Tensor, *geometry: Any) -> tuple[str, int] | None:
    if not suits_triton(source) or not _fits_window(source, geometry[0]):
        return None
    return f"max_pool {source.dtype} {source.shape[1]} {geometry}", source.numel()


max_pool = Tunable([_pool_in_torch, _pool_in_triton], _pool_problem).define(
    "max_pool(Tensor source, int[] size, int[] stride, int[] padding) -> Tensor", _empty_pool
)


def _empty_mean(source: Tensor) -> Tensor:
    return source.new_empty((*source.shape[:2], 1, 1))


def _mean_in_torch(source: Tensor) -> Tensor:
    return source.mean((2, 3)).contiguous().view(*source.shape[:2], 1, 1)


def _mean_in_triton(source: Tensor) -> Tensor:
    return triton_module("windows").mean(channels_last(source), _empty_mean(source))


def _mean_problem(source: Tensor) -> tuple[str, int] | None:
    fits = suits_triton(source) and source.shape[1] % 8 == 0
    return (f"mean {source.dtype} {source.shape[1]}", source.numel()) if fits else None


global_mean = Tunable([_mean_in_torch, _mean_in_triton], _mean_problem).define(
    "global_mean(Tensor source) -> Tensor", _empty_mean
)


def _empty_padded(source: Tensor, channels: int) -> Tensor:
    return _empty(source, channels, (1, 1), (1, 1), (0, 0))


def _pad_channels(source: Tensor, channels: int) -> Tensor:
    out = _empty_padded(source, channels)
    if suits_triton(out):
        return triton_module("windows").pad_channels(source.contiguous(), out)
    return out.copy_(F.pad(source, (0, 0, 0, 0, 0, channels - source.shape[1])))


pad_channels = define(
    "pad_channels(Tensor source, int channels) -> Tensor", _pad_channels, _empty_padded
)
