"""A norm with the residual sum before it fused in, and the linear layer before that.

With a shift it is a layer norm. Without one it is an RMS norm, which does not centre its input.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from blade_opt.kernels.products import FP8, linear, linear_problem, quantize
from blade_opt.kernels.registry import Tunable, suits_triton, triton_module
from blade_opt.kernels.tiles import SPLIT, Tile, require_chance

_MAX_WIDTH = 8192  # a row must fit in one block's registers
_TILES = [(1, 1), (1, 4), (2048, 4)]  # the elements that a program's rows may fill, and its warps


def _empty(source: Tensor, *rest: Any) -> list[Tensor]:
    keep_sum, fp8_scale = rest[-2:]
    dtypes = [source.dtype] * (1 + keep_sum) + [FP8] * bool(fp8_scale)
    return [source.new_empty(source.shape, dtype=dtype) for dtype in dtypes]


def _in_torch(source: Tensor, residual: Tensor | None, *rest: Any) -> list[Tensor]:
    weight, bias, eps, keep_sum, fp8_scale = rest
    total = (source if residual is None else source + residual).contiguous()
    if bias is None:
        normed = F.rms_norm(total, weight.shape, weight, eps)
    else:
        normed = F.layer_norm(total, weight.shape, weight, bias, eps)
    return [normed, *[total] * keep_sum, *([quantize(normed, fp8_scale)] if fp8_scale else [])]


def _in_triton(tile: tuple[int, int], *args: Any) -> list[Tensor]:
    return triton_module("normalization").add_norm(tile, _empty(*args), *args)


def _problem(source: Tensor, residual: Tensor | None, *rest: Any) -> tuple[str, int] | None:
    width = source.shape[-1]
    if width > _MAX_WIDTH or source.dtype == torch.float64 or not suits_triton(source):
        return None
    options = [residual is not None, rest[1] is not None, rest[3], bool(rest[4])]
    return f"add_norm {source.dtype} {width} {options}", source.numel() // width


# Returns the norm, then the sum if `keep_sum`, then the norm in FP8 if `fp8_scale` is not 0.
add_norm = Tunable(
    [_in_torch, *(partial(_in_triton, tile) for tile in _TILES)], _problem, by_rows=(0, 1)
).define(
    "add_norm(Tensor source, Tensor? residual, Tensor weight, Tensor? bias, float eps, "
    "bool keep_sum, float fp8_scale) -> Tensor[]",
    _empty,
)


def _empty_after_linear(source: Tensor, weight: Tensor, bias: Any, *rest: Any) -> list[Tensor]:
    shape = (*source.shape[:-1], weight.shape[0])
    return [source.new_empty(shape) for _ in range(1 + rest[-1])]


def _one_after_the_other(source: Tensor, weight: Tensor, bias: Any, *rest: Any) -> list[Tensor]:
    return add_norm(linear(source, weight, bias, None, "", None, []), *rest, 0.0)


def _summing_parts(tile: Tile, source: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
    """The norm adds the product's parts as it reads them, which saves a kernel."""
    require_chance(tile, source.numel() // weight.shape[1], weight)
    outputs = _empty_after_linear(source, weight, bias, *rest)
    kernels = triton_module("products")
    operands = kernels.Operands(source.contiguous(), weight)
    parts = kernels.product_in_parts(tile, operands, outputs[0].shape)
    return triton_module("normalization").add_norm((1, 8), outputs, parts, *rest, 0.0, bias)


def _after_linear_problem(source: Tensor, weight: Tensor, *rest: Any) -> Any:
    if len(weight) > _MAX_WIDTH:
        return None
    return linear_problem("linear_norm", source, weight, *rest[:2], rest[3], rest[-1])


linear_norm = Tunable(
    [_one_after_the_other, *(partial(_summing_parts, tile) for tile in SPLIT)],
    _after_linear_problem,
    by_rows=(0, 3),
).define(
    "linear_norm(Tensor source, Tensor weight, Tensor? bias, Tensor? residual, Tensor gain, "
    "Tensor? shift, float eps, bool keep_sum) -> Tensor[]",
    _empty_after_linear,
)
