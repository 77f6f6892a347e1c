"""What follows a product or a window: the sum of its parts, bias, norm, residual, activation."""

import torch
import triton
import triton.language as tl

from blade_opt.kernels.tiles import GATED, MOST_PARTS, columns_per_result
from blade_opt.kernels.triton.launch import aligned, in_grains, launch, saturated, wait_for_inputs

_ACTIVATIONS = ("", "relu", "gelu", "gelu_tanh", "silu", "relu6", "hardswish")


def activation_number(activation: str) -> int:
    return _ACTIVATIONS.index(activation.removeprefix(GATED))


@triton.jit
def activate(values, activation, BITS: tl.constexpr):
    """Each form of GELU is exact to well within what a result of so many bits can show."""
    if BITS == 8 and (activation == 2 or activation == 3):
        inner = 0.7978845608028654 * (values + 0.044715 * values * values * values)
        code: tl.constexpr = "tanh.approx.f32 $0, $1;"
        values *= 0.5 + 0.5 * tl.inline_asm_elementwise(code, "=f,f", [inner], tl.float32, True, 1)
    elif activation == 1:
        values = tl.where(values < 0, 0.0, values)
    elif activation == 2:
        if BITS == 16:  # a fit, off by 2.6e-5 at most
            square = tl.minimum(values * values, 36.0)
            values *= tl.sigmoid(values * (1.5950158 + square * (0.0740113 - 7.030336e-4 * square)))
        else:
            values = 0.5 * values * (1 + tl.math.erf(values * 0.7071067811865476))
    elif activation == 3:
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif activation == 4:
        values *= tl.sigmoid(values)
    elif activation >= 5:
        level = tl.where(activation == 5, values, values + 3)
        level = tl.where(level < 0, 0.0, tl.where(level > 6, 6.0, level))
        values = tl.where(activation == 5, level, values * level * (1 / 6))
    return values


@triton.jit
def normed(total, norm, column, columns, out):
    """A batch norm, of values that are rounded as they would be in memory."""
    if norm is not None:
        gain = tl.load(norm + column, column < columns)
        shift = tl.load(norm + columns + column, column < columns)
        total = total.to(out.dtype.element_ty).to(tl.float32) * gain + shift
    return total


@triton.jit
def gated(pairs, activation):
    """Half as many columns: each even one, activated, times the odd one after it."""
    gates, values = tl.split(tl.reshape(pairs, pairs.shape[0], pairs.shape[1] // 2, 2))
    return activate(gates, activation, 16) * values


@triton.jit
def store(total, places, valid, residual, out, has_residual, activation, out_scale):
    if has_residual:
        total += tl.load(residual + places, valid).to(tl.float32)
    total = activate(total, activation, out.dtype.element_ty.primitive_bitwidth)
    if out.dtype.element_ty.is_fp8():
        total = saturated(total * out_scale)
    tl.store(out + places, total.to(out.dtype.element_ty), valid)


@triton.jit
def sum_of_parts(source, places, valid, count, parts, MOST: tl.constexpr):
    """The parts lie `count` apart. They are added in one order, so results repeat."""
    total = tl.load(source + places, valid, other=0.0).to(tl.float32)
    for part in tl.static_range(1, MOST):
        total += tl.load(source + part * count + places, valid & (part < parts), other=0.0)
    return total


@triton.jit(
    do_not_specialize=["rows", "columns", "parts", "has_bias", "has_residual", "activation"]
)
def _finish(
    source, bias, norm, residual, out, rows, columns, GRAIN: tl.constexpr, parts, has_bias,
    has_residual, activation, out_scale, PER: tl.constexpr, MOST: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    columns *= GRAIN
    places = tl.program_id(0) * BLOCK * PER + tl.arange(0, BLOCK * PER)[None, :]
    count = rows * columns * PER
    shift = tl.load(bias + places % (columns * PER), has_bias != 0, 0).to(tl.float32)
    wait_for_inputs(OVERLAP)
    total = sum_of_parts(source, places, places < count, count, parts, MOST) + shift
    total = normed(total, norm, places % columns, columns, out)
    if PER == 2:
        total, activation = gated(total, activation), 0
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    store(
        total, places, places < rows * columns, residual, out, has_residual, activation, out_scale
    )


def finish(
    source: torch.Tensor,
    columns: int,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    activation: str,
    out_scale: float = 1.0,
    norm: torch.Tensor | None = None,
) -> torch.Tensor:
    """`source` is a library's product, or has one more dimension for the parts of ours."""
    source, in_parts = aligned(source), source.dim() > out.dim()
    block, spare = 512 if in_parts else 2048, out if in_parts else source
    per = columns_per_result(activation)
    launch(
        _finish,
        (triton.cdiv(out.numel(), block),),
        *(source, spare if bias is None else bias, norm),
        *(spare if residual is None else aligned(residual), out),
        *(out.numel() // columns, *in_grains(columns, out.dtype)),
        source.numel() // out.numel() // per,
        *(int(bias is not None), int(residual is not None)),
        *(activation_number(activation), out_scale),
        PER=per,
        MOST=MOST_PARTS if in_parts else 1,
        BLOCK=block,
    )
    return out
