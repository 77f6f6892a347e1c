"""A group norm of channels-last images: each channel's moments, its factors, then a pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from blade_opt.kernels.tiles import multiprocessors
from blade_opt.kernels.triton.endings import activate, activation_number
from blade_opt.kernels.triton.launch import aligned, launch, wait_for_inputs

_PIXELS, _CHANNELS = tl.constexpr(64), tl.constexpr(64)
_MOST_PARTS = tl.constexpr(64)  # of an image
_PROGRAMS_PER_MULTIPROCESSOR = 8


@triton.jit
def _block(area, octets):
    """A program's image, its channels, and where those start."""
    channels, image = octets * 8, tl.program_id(0) // tl.cdiv(octets * 8, _CHANNELS)
    channel = tl.program_id(0) % tl.cdiv(channels, _CHANNELS) * _CHANNELS + tl.arange(0, _CHANNELS)
    return image, channels, channel[None, :], image * area * channels + channel[None, :]


@triton.jit
def _pooled(counts, means, spreads):
    """The moments of all the rows together. A spread is the sum of squares around the mean."""
    count = tl.sum(counts, 0, keep_dims=True)
    mean = tl.sum(counts * means, 0, keep_dims=True) / count
    between = tl.where(counts > 0, means - mean, 0.0)
    return count, mean, tl.sum(spreads + counts * between * between, 0, keep_dims=True)


@triton.jit(do_not_specialize=["area", "octets"])
def _moments(source, moments, area, octets, OVERLAP: tl.constexpr):
    """By Welford's method, in which neither a large mean nor an outlier costs digits."""
    image, channels, channel, start = _block(area, octets)
    part, parts = tl.program_id(1), tl.num_programs(1)
    counts = tl.zeros((_PIXELS, 1), tl.float32)
    means = tl.zeros((_PIXELS, _CHANNELS), tl.float32)
    spreads = tl.zeros((_PIXELS, _CHANNELS), tl.float32)
    wait_for_inputs(OVERLAP)
    for first in range(part * _PIXELS, area, parts * _PIXELS):
        pixel = (first + tl.arange(0, _PIXELS))[:, None]
        present = (pixel < area) & (channel < channels)
        values = tl.load(source + start + pixel * channels, present, 0.0).to(tl.float32)
        counts += (pixel < area).to(tl.float32)
        distances = tl.where(present, values - means, 0.0)
        means += distances * (1 / tl.maximum(counts, 1.0))
        spreads += distances * (values - means)
    count, mean, spread = _pooled(counts, means, spreads)
    moments += (image * parts + part) * 3 * channels + channel
    tl.store(moments, count, channel < channels)
    tl.store(moments + channels, mean, channel < channels)
    tl.store(moments + 2 * channels, spread, channel < channels)


@triton.jit(do_not_specialize=["channels", "width", "parts", "offset_step"])
def _factors(
    moments, offset, gain, shift, factors, channels, width, parts, offset_step, eps,
    WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    image, group = tl.program_id(0) // (channels // width), tl.program_id(0) % (channels // width)
    channel, own = group * width + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < width
    part = tl.arange(0, _MOST_PARTS)[:, None]
    moments += (image * parts + part) * 3 * channels + channel[None, :]
    present = (part < parts) & own[None, :]
    wait_for_inputs(OVERLAP)
    added = tl.load(offset + image * offset_step + channel, own, 0.0).to(tl.float32)
    count, mean, spread = _pooled(
        tl.ravel(tl.load(moments, present, 0.0)),
        tl.ravel(tl.load(moments + channels, present, 0.0) + added[None, :]),
        tl.ravel(tl.load(moments + 2 * channels, present, 0.0)),
    )
    scale = tl.load(gain + channel, own) * tl.rsqrt(spread / count + eps)
    factors += image * 2 * channels + channel
    tl.store(factors, scale, own)
    tl.store(factors + channels, tl.load(shift + channel, own) + (added - mean) * scale, own)


@triton.jit(do_not_specialize=["area", "octets", "activation"])
def _scale_channels(source, factors, out, area, octets, activation, OVERLAP: tl.constexpr):
    image, channels, channel, start = _block(area, octets)
    factors += image * 2 * channels + channel
    wait_for_inputs(OVERLAP)
    scale, shift = (
        tl.load(factors, channel < channels),
        tl.load(factors + channels, channel < channels),
    )
    for first in range(tl.program_id(1) * _PIXELS, area, tl.num_programs(1) * _PIXELS):
        pixel = (first + tl.arange(0, _PIXELS))[:, None]
        places, present = start + pixel * channels, (pixel < area) & (channel < channels)
        values = tl.load(source + places, present) * scale + shift
        tl.store(
            out + places,
            activate(values, activation, out.dtype.element_ty.primitive_bitwidth),
            present,
        )


def group_norm(
    out: Tensor,
    source: Tensor,
    offset: Tensor,
    gain: Tensor,
    shift: Tensor,
    groups: int,
    eps: float,
    activation: str,
) -> Tensor:
    """Channels come in eights."""
    images, channels, area = *source.shape[:2], source.shape[2:].numel()
    source, offset, width = aligned(source), aligned(offset.contiguous()), channels // groups
    blocks, tiles = (
        images * triton.cdiv(channels, _CHANNELS.value),
        triton.cdiv(area, _PIXELS.value),
    )
    passes = min(
        tiles, triton.cdiv(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(out.device), blocks)
    )
    parts = min(passes, _MOST_PARTS.value)
    moments = source.new_empty((images, parts, 3, channels), dtype=torch.float32)
    factors = moments.new_empty((images, 2, channels))
    launch(_moments, (blocks, parts), source, moments, area, channels // 8, num_warps=8)
    launch(
        _factors, (images * groups,), moments, offset, gain, shift, factors, channels,
        width, parts, channels * (len(offset) > 1), eps, max(16, triton.next_power_of_2(width)),
    )  # fmt: skip
    rest = (area, channels // 8, activation_number(activation))
    launch(_scale_channels, (blocks, passes), source, factors, out, *rest)
    return out
