"""Linear layers with what follows them fused in, and their 8-bit forms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from blade_opt.kernels.registry import (
    Tunable,
    define,
    is_hopper_or_later,
    suits_triton,
    triton_module,
    tuning,
)
from blade_opt.kernels.tiles import (
    GATED,
    LIBRARY_ENDINGS,
    STREAMED,
    TILES,
    Tile,
    columns_per_result,
    require_chance,
)

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
_ACTIVATE: dict[str, Any] = {
    "": lambda values: values,
    "relu": torch.relu_,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
}
# For very few rows, as a decoder step has: the rows and columns of a program, and its warps.
THIN_TILES = [(1, 4, 4), (1, 8, 2), (16, 8, 8), (16, 16, 4), (16, 32, 8)]
_MOST_THIN_ROW_TILES = 4  # each reads the weights again


def activated(values: Tensor, activation: str) -> Tensor:
    if activation.startswith(GATED):
        return activated(values[..., ::2], activation.removeprefix(GATED)) * values[..., 1::2]
    return _ACTIVATE[activation](values)


def _reference_quantize(source: Tensor, scale: float) -> Tensor:
    return (source.float() * (1 / scale)).clamp(-FP8_MAX, FP8_MAX).to(FP8).contiguous()


def _quantize(source: Tensor, scale: float) -> Tensor:
    if not suits_triton(source) or source.shape[-1] % 16:
        return _reference_quantize(source, scale)
    out = source.new_empty(source.shape, dtype=FP8)
    kernels = triton_module("endings")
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
    columns = weight.shape[0] // columns_per_result(activation)
    return source.new_empty((*source.shape[:-1], columns), dtype=dtype)


def _scales(factors: Sequence[float]) -> tuple[float, float]:
    """What multiplies the product, and what multiplies an FP8 result."""
    return factors[0] if factors else 1.0, 1 / factors[1] if factors[1:] else 1.0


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
    made = activated(made if residual is None else made.add_(residual), activation)
    return _reference_quantize(made, factors[1]) if len(factors) > 1 else made


def _linear_then_finish(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, scales, factors = rest
    made = _library_product(source, weight, bias, scales)
    in_place = not (factors[1:] or activation.startswith(GATED))
    out = made if in_place else _empty_linear(source, weight, *rest)
    residual = None if residual is None else residual.contiguous()
    kernels = triton_module("endings")
    return kernels.finish(made, out.shape[-1], None, residual, out, activation, _scales(factors)[1])


def _linear_with_library_ending(source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    """cuBLAS's GELU is the tanh form, which is within half-precision rounding of the exact one."""
    bias, residual, activation, scales, _ = rest
    plain = bias is not None and residual is None and scales is None
    if not (plain and activation in LIBRARY_ENDINGS):
        raise NotImplementedError
    flat = source.reshape(-1, source.shape[-1])
    made = torch._addmm_activation(bias, flat, weight.t(), use_gelu=activation != "relu")
    return made.view(*source.shape[:-1], -1)


def _linear_in_triton(tile: Tile, source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, _, factors = rest
    require_chance(tile, source.numel() // weight.shape[1], weight)
    residual = None if residual is None else residual.contiguous()
    kernels, out = triton_module("products"), _empty_linear(source, weight, *rest)
    scale, out_scale = _scales(factors)
    operands = kernels.Operands(source.contiguous(), weight, scale=scale)
    return kernels.product(tile, operands, bias, residual, out, activation, out_scale)


def _streamed_linear(tile: Tile, source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, _, factors = rest
    out = _empty_linear(source, weight, *rest)
    odd_rows = any(each.shape[-1] * each.itemsize % 16 for each in (source, out))
    if residual is not None or odd_rows or not is_hopper_or_later(source.device):
        raise NotImplementedError
    require_chance(tile, source.numel() // weight.shape[1], weight, activation)
    return triton_module("streamed_product").streamed_product(
        tile, source.contiguous(), weight, bias, out, activation, _scales(factors)
    )


def _thin_linear(tile: Sequence[int], source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    bias, residual, activation, scales, _ = rest
    cannot_win = source.numel() > _MOST_THIN_ROW_TILES * tile[0] * weight.shape[1]
    if scales is not None or (tuning.active and cannot_win):
        raise NotImplementedError
    kernels = triton_module("thin_product")
    return kernels.thin_product(tile, source, weight, bias, residual, activation)


def product_problem(name: str, source: Tensor, weight: Tensor, rows: int, *rest: Any) -> Any:
    if rows * weight.shape[0] >= 1 << 30 or not suits_triton(source, weight):
        return None
    options = [each is not None if isinstance(each, Tensor | None) else each for each in rest]
    return f"{name} {source.dtype} {list(weight.shape)} {options}", rows


def linear_problem(name: str, source: Tensor, weight: Tensor, *options: Any) -> Any:
    depth = weight.shape[1]
    if source.dtype.itemsize > 2 or depth % 8 or not depth:
        return None
    return product_problem(name, source, weight, source.numel() // depth, *options)


# With FP8 inputs, `factors[0]` is the product of their scales, which `scales` also holds for the
# library, and `factors[1]`, if given, is the scale of an FP8 result.
linear = Tunable(
    [
        *(_linear_in_torch, _linear_then_finish, _linear_with_library_ending),
        *(partial(_linear_in_triton, tile) for tile in TILES),
        partial(_streamed_linear, STREAMED),
        *(partial(_thin_linear, tile) for tile in THIN_TILES),
    ],
    lambda source, weight, *rest: linear_problem("linear", source, weight, *rest[:3], len(rest[4])),
    by_rows=(0, 3),
).define(
    "linear(Tensor source, Tensor weight, Tensor? bias, Tensor? residual, str activation, "
    "Tensor? scales, float[] factors) -> Tensor",
    _empty_linear,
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
