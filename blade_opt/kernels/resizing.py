"""Channels-last images, resized bilinearly to one size and joined along their channels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from blade_opt.kernels.convolutions import channels_last
from blade_opt.kernels.registry import define, suits_triton, triton_module


def _empty(sources: Sequence[Tensor], size: Sequence[int], *rest: Any) -> Tensor:
    first = sources[0]
    shape = (first.shape[0], sum(each.shape[1] for each in sources), *size)
    return torch.empty(
        shape, dtype=first.dtype, device=first.device, memory_format=torch.channels_last
    )


def _resize(sources: Sequence[Tensor], size: Sequence[int], align_corners: bool) -> Tensor:
    out = _empty(sources, size)
    for source, first in zip(sources, accumulate((each.shape[1] for each in sources), initial=0)):
        if suits_triton(out, source):
            triton_module("resizing").resize(out, first, channels_last(source), align_corners)
            continue
        made = source
        if list(source.shape[2:]) != list(size):
            made = F.interpolate(source, size, mode="bilinear", align_corners=align_corners)
        out.narrow(1, first, source.shape[1]).copy_(made)
    return out


# Each source's channels come in eights.
resize = define(
    "resize(Tensor[] sources, SymInt[] size, bool align_corners) -> Tensor", _resize, _empty
)
