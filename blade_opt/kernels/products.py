"""Linear layers and convolutions with what follows them fused in, and their 8-bit forms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from blade_opt.kernels.registry import Tunable, define, suits_triton, triton_module, tuning

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
_LAST = torch.channels_last
_ACTIVATE: dict[str, Any] = {
    "": lambda values: values,
    "relu": torch.relu_,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}
# Rows, columns and depth of a tile; warps; pipeline stages. From large problems to small.
_TILES = [
    (128, 128, 64, 8, 3),
    (128, 64, 64, 4, 3),
    (64, 128, 64, 4, 4),
    (64, 64, 128, 4, 4),
    (64, 32, 128, 4, 6),
    (32, 32, 256, 4, 4),
    (16, 32, 256, 4, 5),
]
_MOST_SMALL_TILES, _FEWEST_LARGE_TILES = 300, 90  # around the number of a GPU's multiprocessors
# For very few rows, as a decoder step has: the rows and columns of a program, and its warps.
THIN_TILES = [(1, 4, 4), (1, 8, 2), (16, 8, 8), (16, 16, 4), (16, 32, 8)]
_MOST_THIN_ROW_TILES = 8  # each reads the weights again


def _reference_quantize(source: Tensor, scale: float) -> Tensor:
    return (source.float() * (1 / scale)).clamp(-FP8_MAX, FP8_MAX).to(FP8).contiguous()


def _quantize(source: Tensor, scale: float) -> Tensor:
    if not suits_triton(source) or source.shape[-1] % 16:
        return _reference_quantize(source, scale)
    out = source.new_empty(source.shape, dtype=FP8)
    kernels = triton_module("products")
    return kernels.finish(source.contiguous(), source.shape[-1], None, None, out, "", 1 / scale)


quantize = define(
    "quantize(Tensor source, float scale) -> Tensor",
    _quantize,
    lambda source, scale: source.new_empty(source.shape, dtype=FP8),
)


def _empty_linear(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
    scales: Tensor | None,
    factors: Sequence[float],
) -> Tensor:
    dtype = FP8 if len(factors) > 1 else (source if bias is None else bias).dtype
    return source.new_empty((*source.shape[:-1], weight.shape[0]), dtype=dtype)


def _library_product(source: Tensor, weight: Tensor, bias: Any, scales: Any) -> Tensor:
    if scales is None:
        return F.linear(source, weight, bias).contiguous()
    flat = source.reshape(-1, source.shape[-1])
    made = torch._scaled_mm(
        flat, weight.t(), scales[0], scales[4], bias, out_dtype=bias.dtype, use_fast_accum=True
    )
    return made.view(*source.shape[:-1], -1)


def _linear_in_torch(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, scales, factors = rest
    made = _library_product(source, weight, bias, scales)
    made = _ACTIVATE[activation](made if residual is None else made.add_(residual))
    return _reference_quantize(made, factors[1]) if len(factors) > 1 else made


def _linear_then_finish(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, scales, factors = rest
    made = _library_product(source, weight, bias, scales)
    out, scale = (
        (_empty_linear(source, weight, *rest), 1 / factors[1]) if factors[1:] else (made, 1.0)
    )
    residual = None if residual is None else residual.contiguous()
    kernels = triton_module("products")
    return kernels.finish(made, weight.shape[0], None, residual, out, activation, scale)


def _linear_with_library_gelu(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """cuBLAS has the tanh form only, which is within half-precision rounding of the exact one."""
    bias, residual, activation, scales, _ = rest
    if "gelu" not in activation or bias is None or residual is not None or scales is not None:
        raise NotImplementedError
    flat = source.reshape(-1, source.shape[-1])
    made = torch._addmm_activation(bias, flat, weight.t(), use_gelu=True)
    return made.view(*source.shape[:-1], -1)


def _require_fit(tile: Sequence[int], rows: int, weight: Tensor, pointwise: bool = True) -> None:
    """While tuning, skips tiles that cannot win, since each one tried must be compiled."""
    tiles, small = -(-rows // tile[0]) * -(-len(weight) // tile[1]), tile[0] * tile[1] <= 64 * 64
    beaten_by_cublas = weight.dim() == 2 and weight.dtype != FP8
    if small:
        fits = tiles <= _MOST_SMALL_TILES and (pointwise or tile[1] == 32)
    else:
        fits = tiles >= _FEWEST_LARGE_TILES and pointwise and not beaten_by_cublas
        fits &= tile[1] * tile[0] < 128 * 128 or weight.dtype == FP8
    if tuning.active and not fits:
        raise NotImplementedError


def _linear_in_triton(tile: Sequence[int], source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, _, factors = rest
    _require_fit(tile, source.numel() // weight.shape[1], weight)
    residual = None if residual is None else residual.contiguous()
    scales = (factors[0] if factors else 1.0, 1 / factors[1] if factors[1:] else 1.0)
    out = _empty_linear(source, weight, *rest)
    return triton_module("products").product(
        tile, source.contiguous(), weight, bias, residual, out, activation, scales=scales
    )


def _thin_linear(tile: Sequence[int], source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, scales, _ = rest
    cannot_win = source.numel() > _MOST_THIN_ROW_TILES * tile[0] * weight.shape[1]
    if scales is not None or (tuning.active and cannot_win):
        raise NotImplementedError
    kernels = triton_module("thin_product")
    return kernels.thin_product(tile, source, weight, bias, residual, activation)


def _problem(name: str, source: Tensor, weight: Tensor, rows: int, *rest: Any) -> Any:
    fits = source.dtype.itemsize <= 2 and not (weight.shape[0] % 16 or weight.shape[1] % 16)
    if not fits or rows * weight.shape[0] >= 1 << 30 or not suits_triton(source, weight):
        return None
    options = [each is not None if isinstance(each, Tensor | None) else each for each in rest]
    return f"{name} {source.dtype} {list(weight.shape)} {options}", rows


def _linear_problem(source: Tensor, weight: Tensor, *rest: Any) -> Any:
    rows = source.numel() // max(1, weight.shape[1])
    return _problem("linear", source, weight, rows, *rest[:3], len(rest[4]))


# With FP8 inputs, `factors[0]` is the product of their scales, which `scales` also holds for the
# library, and `factors[1]`, if given, is the scale of an FP8 result.
linear = Tunable(
    [
        *(_linear_in_torch, _linear_then_finish, _linear_with_library_gelu),
        *(partial(_linear_in_triton, tile) for tile in _TILES),
        *(partial(_thin_linear, tile) for tile in THIN_TILES),
    ],
    _linear_problem,
).define(
    "linear(Tensor source, Tensor weight, Tensor? bias, Tensor? residual, str activation, "
    "Tensor? scales, float[] factors) -> Tensor",
    _empty_linear,
)


def _out_size(source: Tensor, weight: Tensor, stride: Any, padding: Any) -> list[int]:
    sides = zip(source.shape[2:], weight.shape[2:], stride, padding)
    return [(size + 2 * pad - taps) // step + 1 for size, taps, step, pad in sides]


def _empty_conv(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    shape = (source.shape[0], weight.shape[0], *_out_size(source, weight, *rest[3:]))
    return torch.empty(shape, dtype=source.dtype, device=source.device, memory_format=_LAST)


def _last(tensor: Any) -> Any:
    return None if tensor is None else tensor.contiguous(memory_format=_LAST)


def _conv_in_torch(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, stride, padding = rest
    if suits_triton(source) and weight.shape[0] % 16 == 0:
        made = _last(F.conv2d(_last(source), weight, None, stride, padding))
        if suits_triton(made):
            kernels = triton_module("products")
            return kernels.finish(made, len(weight), bias, _last(residual), made, activation)
    made = F.conv2d(_last(source), weight, bias, stride, padding)
    return _last(_ACTIVATE[activation](made if residual is None else made.add_(residual)))


def _conv_in_cudnn(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, stride, padding = rest
    if activation != "relu":
        raise NotImplementedError
    geometry = (bias, stride, padding, (1, 1), 1)
    if residual is None:
        return torch.cudnn_convolution_relu(_last(source), weight, *geometry)
    return torch.cudnn_convolution_add_relu(_last(source), weight, _last(residual), 1, *geometry)


def _conv_in_triton(tile: Sequence[int], source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, stride, padding = rest
    out, (taps_y, taps_x) = _empty_conv(source, weight, *rest), weight.shape[2:]
    window = (*source.shape[2:], *out.shape[2:], taps_x, taps_y * taps_x, *stride, *padding)
    pointwise = window[4:] == (1, 1, 1, 1, 0, 0)
    _require_fit(tile, out.numel() // len(weight), weight, pointwise)
    return triton_module("products").product(
        *(tile, _last(source), weight, bias, _last(residual), out, activation),
        window=None if pointwise else window,
    )


def _conv_problem(source: Tensor, weight: Tensor, *rest: Any) -> Any:
    height, width = _out_size(source, weight, *rest[3:])
    return _problem("conv", source, weight, len(source) * height * width, *rest)


conv = Tunable(
    [_conv_in_torch, _conv_in_cudnn, *(partial(_conv_in_triton, tile) for tile in _TILES)],
    _conv_problem,
).define(
    "conv(Tensor source, Tensor weight, Tensor? bias, Tensor? residual, str activation, "
    "int[] stride, int[] padding) -> Tensor",
    _empty_conv,
)


def _int8_linear(
    source: Tensor, steps: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None
) -> Tensor:
    """What the engine computes in integers, for checks and for calls that it cannot take."""
    rounded = (source / steps).round_().clamp_(-128, 127)
    return F.linear(rounded, weight.to(source.dtype) * scales[:, None], bias)


int8_linear = define(
    "int8_linear(Tensor source, Tensor steps, Tensor weight, Tensor scales, Tensor? bias) "
    "-> Tensor",
    _int8_linear,
    lambda source, steps, weight, *rest: source.new_empty((*source.shape[:-1], weight.shape[0])),
)
