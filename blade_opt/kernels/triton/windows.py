# mypy: allow-untyped-defs
"""Channels-last kernels in which channels do not mix: depthwise convolution, pools, padding."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from blade_opt.kernels.triton.endings import activation_number, normed, store
from blade_opt.kernels.triton.launch import aligned, launch, wait_for_inputs

_SIZES = "pixels octets height width out_height out_width pad_y pad_x stride_x"
_PIXELS, _CHANNELS = 32, 32


@triton.jit(do_not_specialize=[*_SIZES.split(), "has_bias", "has_residual", "activation"])
def _window(
    source, weight, bias, norm, residual, out, pixels, octets, height, width, out_height, out_width,
    pad_y, pad_x, stride_x, has_bias, has_residual, activation,
    TALL: tl.constexpr, WIDE: tl.constexpr, STRIDE_Y: tl.constexpr, STRIP: tl.constexpr,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Each thread makes a strip of outputs, one above the other, which share the rows they read."""
    channels = octets * 8
    blocks, strips = tl.cdiv(channels, CHANNELS), tl.cdiv(out_height, STRIP)
    pixel = (tl.program_id(0) // blocks * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)
    channel = tl.broadcast_to(channel[None, :], PIXELS, CHANNELS)
    image, out_x = pixel // (strips * out_width), pixel % out_width
    out_y = pixel // out_width % strips * STRIP
    present = (pixel < pixels) & (channel < channels)
    top = out_y * STRIDE_Y - pad_y
    outside: tl.constexpr = float("-inf") if weight is None else 0.0
    start = tl.load(bias + channel, present & (has_bias != 0), outside).to(tl.float32)
    totals = (start,) * STRIP
    wait_for_inputs(OVERLAP)
    for right in tl.range(WIDE, loop_unroll_factor=WIDE if TALL * STRIP <= 7 else 1):
        x = out_x * stride_x - pad_x + right
        column = source + ((image * height + top) * width + x) * channels + channel
        rows = ()
        for down in tl.static_range((STRIP - 1) * STRIDE_Y + TALL):
            inside = present & (x >= 0) & (x < width) & (top + down >= 0) & (top + down < height)
            row = tl.load(column + down * width * channels, inside, outside).to(tl.float32)
            rows = rows + (row,)  # type: ignore[assignment]
        for down in tl.static_range(TALL):
            if weight is not None:
                tap = weight + (down * WIDE + right) * channels + channel
                factor = tl.load(tap, channel < channels, 0.0).to(tl.float32)
            updated = ()
            for place in tl.static_range(STRIP):
                given = rows[place * STRIDE_Y + down]  # type: ignore[var-annotated]
                if weight is None:
                    total = tl.maximum(totals[place], given, tl.PropagateNan.ALL)
                else:
                    total = totals[place] + given * factor
                updated = updated + (total,)  # type: ignore[assignment]
            totals = updated
    for place in tl.static_range(STRIP):
        places = ((image * out_height + out_y + place) * out_width + out_x) * channels + channel
        valid = present & (out_y + place < out_height)
        total = normed(totals[place], norm, channel, channels, out)
        store(total, places, valid, residual, out, has_residual, activation, 1.0)


def window(
    strip: int,
    source: Tensor,
    out: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: str = "",
    norm: Tensor | None = None,
) -> Tensor:
    """The maximum, or the sum by a `weight` of [taps, channels]. Channels come in eights."""
    images, channels, out_height, out_width = out.shape
    pixels = images * triton.cdiv(out_height, strip) * out_width
    launch(
        _window, (triton.cdiv(pixels, _PIXELS) * triton.cdiv(channels, _CHANNELS),),
        aligned(source), weight, out if bias is None else bias, norm,
        out if residual is None else aligned(residual), out, pixels, channels // 8,
        *source.shape[2:], out_height, out_width, *padding, stride[1],
        int(bias is not None), int(residual is not None), activation_number(activation),
        *size, stride[0], strip, _PIXELS, _CHANNELS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["area", "octets"])
def _mean(
    source, out, area, octets, PIXELS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr
):
    channels, image = octets * 8, tl.program_id(0)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    wait_for_inputs(OVERLAP)
    for first in range(0, area, PIXELS):
        pixel = (first + tl.arange(0, PIXELS))[:, None]
        places = (image * area + pixel) * channels + channel
        total += tl.load(source + places, (pixel < area) & (channel < channels), 0.0)
    mean = tl.sum(total, 0, keep_dims=True) / area
    tl.store(out + image * channels + channel, mean, channel < channels)


def mean(source: Tensor, out: Tensor) -> Tensor:
    images, channels, area = *source.shape[:2], source.shape[2:].numel()
    grid = (images, triton.cdiv(channels, _CHANNELS))
    launch(_mean, grid, aligned(source), out, area, channels // 8, 128, _CHANNELS)
    return out


@triton.jit(do_not_specialize=["pixels", "area", "channels"])
def _pad_channels(
    source, out, pixels, area, channels, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    pixel, channel = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, PADDED)
    places = (pixel // area * channels + channel[None, :]) * area + pixel % area
    wait_for_inputs(OVERLAP)
    values = tl.load(source + places, (pixel < pixels) & (channel < channels)[None, :], 0.0)
    tl.store(out + pixel * PADDED + channel[None, :], values, pixel < pixels)


def pad_channels(source: Tensor, out: Tensor) -> Tensor:
    """From contiguous images to channels-last ones with more channels, which hold zeros."""
    pixels, block = out.numel() // out.shape[1], 512
    sizes = (pixels, source.shape[2:].numel(), source.shape[1], out.shape[1], block)
    launch(_pad_channels, (triton.cdiv(pixels, block),), aligned(source), out, *sizes)
    return out
