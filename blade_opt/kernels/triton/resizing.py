"""Bilinear resizing of channels-last images, into some of the channels of a wider result."""

import triton
import triton.language as tl
from torch import Tensor

from blade_opt.kernels.triton.launch import aligned, launch, wait_for_inputs

_PIXELS, _CHANNELS = 32, 64
_SIZES = "pixels octets first_octet out_octets height width out_height out_width"


@triton.jit
def _neighbours(place, ratio, centre, size):
    """The two pixels around a place in the result, and the share of the second."""
    at = tl.maximum(ratio * (place + centre) - centre, 0.0)
    low = tl.minimum(at.to(tl.int32), size - 1)
    return low, tl.minimum(low + 1, size - 1), at - low


@triton.jit(do_not_specialize=_SIZES.split())
def _resize(
    source, out, pixels, octets, first_octet, out_octets, height, width, out_height, out_width,
    ratio_y, ratio_x, centre, PIXELS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    channels = octets * 8
    blocks = tl.cdiv(channels, CHANNELS)
    pixel = (tl.program_id(0) // blocks * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    present = (pixel < pixels) & (channel < channels)
    wait_for_inputs(OVERLAP)
    if height == out_height and width == out_width:  # a NaN must not reach its neighbours
        values = tl.load(source + pixel * channels + channel, present)
    else:
        y0, y1, lower = _neighbours(pixel // out_width % out_height, ratio_y, centre, height)
        x0, x1, east = _neighbours(pixel % out_width, ratio_x, centre, width)
        image = source + pixel // (out_height * out_width) * height * width * channels + channel
        top, bottom = image + y0 * width * channels, image + y1 * width * channels
        above = (1 - east) * tl.load(top + x0 * channels, present)
        above += east * tl.load(top + x1 * channels, present)
        below = (1 - east) * tl.load(bottom + x0 * channels, present)
        below += east * tl.load(bottom + x1 * channels, present)
        values = ((1 - lower) * above + lower * below).to(out.dtype.element_ty)
    tl.store(out + (pixel * out_octets + first_octet) * 8 + channel, values, present)


def resize(out: Tensor, first_channel: int, source: Tensor, align_corners: bool) -> None:
    """Channels come in eights."""
    pixels, channels = out.numel() // out.shape[1], source.shape[1]
    sides = zip(source.shape[2:], out.shape[2:])
    ratios = [(old - 1) / max(new - 1, 1) if align_corners else old / new for old, new in sides]
    launch(
        _resize, (triton.cdiv(pixels, _PIXELS) * triton.cdiv(channels, _CHANNELS),),
        aligned(source), out, pixels, channels // 8, first_channel // 8, out.shape[1] // 8,
        *source.shape[2:], *out.shape[2:], *ratios, 0.0 if align_corners else 0.5,
        _PIXELS, _CHANNELS,
    )  # fmt: skip
