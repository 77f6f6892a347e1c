"""Layer norm with the residual sum before it fused in."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from blade_opt.kernels.products import FP8, quantize
from blade_opt.kernels.registry import Tunable, suits_triton, triton_module

_MAX_WIDTH = 8192  # a row must fit in one block's registers


def _empty(source: Tensor, *rest: Any) -> list[Tensor]:
    keep_sum, fp8_scale = rest[-2:]
    dtypes = [source.dtype] * (1 + keep_sum) + [FP8] * bool(fp8_scale)
    return [source.new_empty(source.shape, dtype=dtype) for dtype in dtypes]


def _in_torch(source: Tensor, residual: Tensor | None, *rest: Any) -> list[Tensor]:
    weight, bias, eps, keep_sum, fp8_scale = rest
    total = (source if residual is None else source + residual).contiguous()
    normed = F.layer_norm(total, weight.shape, weight, bias, eps)
    return [normed, *[total] * keep_sum, *([quantize(normed, fp8_scale)] if fp8_scale else [])]


def _in_triton(warps: int, *args: Any) -> list[Tensor]:
    return triton_module("normalization").add_norm(warps, _empty(*args), *args)


def _problem(source: Tensor, residual: Tensor | None, *rest: Any) -> tuple[str, int] | None:
    width = source.shape[-1]
    if width > _MAX_WIDTH or source.dtype == torch.float64 or not suits_triton(source):
        return None
    options = [residual is not None, rest[3], bool(rest[4])]
    return f"add_norm {source.dtype} {width} {options}", source.numel() // width


# Returns the norm, then the sum if `keep_sum`, then the norm in FP8 if `fp8_scale` is not 0.
add_norm = Tunable([_in_torch, *(partial(_in_triton, warps) for warps in (1, 4))], _problem).define(
    "add_norm(Tensor source, Tensor? residual, Tensor weight, Tensor bias, float eps, "
    "bool keep_sum, float fp8_scale) -> Tensor[]",
    _empty,
)
