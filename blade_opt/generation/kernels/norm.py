# mypy: allow-untyped-defs
"""The kernel of generation/norm.py. One program serves one row."""

import triton
import triton.language as tl
from torch import Tensor

from blade_opt.kernels.triton.launch import launch, wait_for_inputs


@triton.jit
def _clamp_and_norm(
    source, weight, clamped, normed, limit, epsilon,
    WIDTH: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    lanes = tl.arange(0, LANES)
    used, at = lanes < WIDTH, tl.program_id(0) * WIDTH + lanes
    scales = tl.load(weight + lanes, used, 0)
    wait_for_inputs(OVERLAP)
    values = tl.load(source + at, used, 0).to(tl.float32)
    values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))
    tl.store(clamped + at, values, used)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + epsilon)
    tl.store(normed + at, values.to(scales.dtype) * scales, used)


def clamp_and_norm(
    source: Tensor, weight: Tensor, clamped: Tensor, normed: Tensor, limit: float, epsilon: float
) -> None:
    width = len(weight)
    launch(
        _clamp_and_norm, (source.numel() // width,),
        source.contiguous(), weight, clamped, normed, limit, epsilon,
        width, triton.next_power_of_2(width), num_warps=1 if width <= 1024 else 4,
    )  # fmt: skip
