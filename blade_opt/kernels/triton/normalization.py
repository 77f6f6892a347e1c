"""Layer norm of a sum, in one pass over memory."""

import torch
import triton
import triton.language as tl

from blade_opt.kernels.triton.launch import aligned, launch, saturated, wait_for_inputs


@triton.jit
def _add_norm(
    source, residual, weight, bias, normed, summed, narrow, width, eps, narrow_scale,
    ADDS: tl.constexpr, KEEPS_SUM: tl.constexpr, NARROWS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    valid, places = column < width, tl.program_id(0) * width + column
    gain, shift = tl.load(weight + column, valid), tl.load(bias + column, valid)
    wait_for_inputs(OVERLAP)
    total = tl.load(source + places, valid, other=0.0)
    if ADDS:
        total += tl.load(residual + places, valid, other=0.0)
    if KEEPS_SUM:
        tl.store(summed + places, total, valid)
    total = total.to(tl.float32)
    centered = tl.where(valid, total - tl.sum(total) / width, 0.0)
    result = centered * tl.rsqrt(tl.sum(centered * centered) / width + eps) * gain + shift
    tl.store(normed + places, result, valid)
    if NARROWS:
        tl.store(
            narrow + places, saturated(result * narrow_scale).to(narrow.dtype.element_ty), valid
        )


def add_norm(
    warps: int,
    outputs: list[torch.Tensor],
    source: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor,
    eps: float,
    keep_sum: bool,
    fp8_scale: float,
) -> list[torch.Tensor]:
    source, width = aligned(source.contiguous()), len(weight)
    residual = None if residual is None else aligned(residual.contiguous())
    launch(
        _add_norm,
        (source.numel() // width,),
        *(source, residual, weight, bias, outputs[0], outputs[int(keep_sum)], outputs[-1]),
        *(width, eps, 1 / (fp8_scale or 1.0)),
        ADDS=residual is not None,
        KEEPS_SUM=keep_sum,
        NARROWS=bool(fp8_scale),
        BLOCK=triton.next_power_of_2(width),
        num_warps=warps,
    )
    return outputs
