"""Layer norm or RMS norm of a sum, in one pass over memory."""

import torch
import triton
import triton.language as tl

from blade_opt.kernels.tiles import MOST_PARTS
from blade_opt.kernels.triton.endings import sum_of_parts
from blade_opt.kernels.triton.launch import aligned, launch, saturated, wait_for_inputs


@triton.jit(do_not_specialize=["rows", "parts"])
def _add_norm(
    source, source_bias, residual, weight, bias, normed, summed, narrow, rows, width, parts, eps,
    narrow_scale, KEEPS_SUM: tl.constexpr, NARROWS: tl.constexpr, MOST: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.broadcast_to(tl.arange(0, BLOCK)[None, :], ROWS, BLOCK)
    valid, places = (row < rows) & (column < width), row * width + column
    gain = tl.load(weight + column, valid)
    shift = 0.0 if bias is None else tl.load(bias + column, valid)
    start = 0.0 if source_bias is None else tl.load(source_bias + column, valid, other=0.0)
    wait_for_inputs(OVERLAP)
    total = sum_of_parts(source, places, valid, rows * width, parts, MOST)
    if source_bias is not None:
        total += start
    total = total.to(normed.dtype.element_ty)
    if residual is not None:
        total += tl.load(residual + places, valid, other=0.0)
    if KEEPS_SUM:
        tl.store(summed + places, total, valid)
    total = total.to(tl.float32)
    if bias is not None:
        total = tl.where(valid, total - tl.sum(total, 1, keep_dims=True) / width, 0.0)
    variance = tl.sum(total * total, 1, keep_dims=True) / width
    result = total * tl.rsqrt(variance + eps) * gain + shift
    tl.store(normed + places, result, valid)
    if NARROWS:
        tl.store(
            narrow + places, saturated(result * narrow_scale).to(narrow.dtype.element_ty), valid
        )


def add_norm(
    tile: tuple[int, int],
    outputs: list[torch.Tensor],
    source: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    keep_sum: bool,
    fp8_scale: float,
    source_bias: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """`source` may have one more dimension, for the parts of a product with `source_bias`."""
    (elements, warps), width, normed = tile, len(weight), outputs[0]
    block, rows = triton.next_power_of_2(width), normed.numel() // width
    together = max(1, elements // block)
    residual = None if residual is None else aligned(residual.contiguous())
    launch(
        _add_norm,
        (triton.cdiv(rows, together),),
        *(aligned(source.contiguous()), source_bias, residual, weight, bias),
        *(normed, outputs[int(keep_sum)], outputs[-1]),
        *(rows, width, source.numel() // normed.numel(), eps, 1 / (fp8_scale or 1.0)),
        KEEPS_SUM=keep_sum,
        NARROWS=bool(fp8_scale),
        MOST=MOST_PARTS if source.dim() > normed.dim() else 1,
        ROWS=together,
        BLOCK=block,
        num_warps=warps,
    )
    return outputs
