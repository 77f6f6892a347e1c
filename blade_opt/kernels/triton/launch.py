"""What the kernels share."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from blade_opt.kernels.registry import is_hopper_or_later

FP8_MAX = tl.constexpr(448.0)
_BAND = tl.constexpr(8)  # row tiles that run together, so that they share weights in the cache


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """From Hopper on, a kernel starts while the one before it ends; see `wait_for_inputs`."""
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its default will change
    device = args[0].device
    elsewhere = device.type == "cuda" and device.index != torch._C._cuda_getDevice()
    with torch.cuda.device(device) if elsewhere else nullcontext():
        overlaps = is_hopper_or_later(device)
        kernel[grid](*args, OVERLAP=overlaps, launch_pdl=overlaps, **options)


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    """Must come before any access to memory that an earlier kernel uses."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def saturated(values):
    limited = tl.where(values > FP8_MAX, FP8_MAX, values)  # `where` keeps a NaN
    return tl.where(limited < -FP8_MAX, -FP8_MAX, limited)


@triton.jit
def tile_place(tile, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The first row and column of a product's tile."""
    per_band = _BAND * tl.cdiv(columns, COLUMNS)
    first, place = tile // per_band * _BAND, tile % per_band
    in_band = tl.minimum(tl.cdiv(rows, ROWS) - first, _BAND)
    return (first + place % in_band) * ROWS, place // in_band * COLUMNS


def in_grains(size: int, dtype: torch.dtype) -> tuple[int, int]:
    """A size as a count and a constant, from which Triton can tell that loads may be wide."""
    grain = 16 if dtype.itemsize == 1 else 8
    return (size, 1) if size % grain else (size // grain, grain)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Triton would compile a second, slower kernel for an odd address."""
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()
