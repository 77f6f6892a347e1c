"""A group norm of channels-last images, with a sum by channel before it and an activation after."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from blade_opt.kernels.convolutions import channels_last
from blade_opt.kernels.products import activated
from blade_opt.kernels.registry import Tunable, suits_triton, triton_module

_WIDEST_GROUP = 128  # its moments must fit in one block's registers


def _empty(source: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(source, memory_format=torch.channels_last)


def _in_torch(source: Tensor, offset: Tensor, *rest: Any) -> Tensor:
    gain, shift, groups, eps, activation = rest
    normed = F.group_norm(source + offset[..., None, None], groups, gain, shift, eps)
    return _empty(source).copy_(activated(normed, activation))


def _in_triton(source: Tensor, *rest: Any) -> Tensor:
    return triton_module("group_norm").group_norm(_empty(source), channels_last(source), *rest)


def suits_the_kernel(gain: Tensor, groups: int) -> bool:
    fits = len(gain) % 8 == 0 and len(gain) <= groups * _WIDEST_GROUP
    return fits and gain.dtype != torch.float64


def _problem(source: Tensor, *rest: Any) -> tuple[str, int] | None:
    name = f"group_norm {source.dtype} {source.shape[1]} {rest[3]} {rest[5]}"
    return (name, source.numel()) if suits_triton(source) else None


# `offset` has a row for each image, or one for all.
group_norm = Tunable([_in_torch, _in_triton], _problem).define(
    "group_norm(Tensor source, Tensor offset, Tensor gain, Tensor shift, int groups, float eps, "
    "str activation) -> Tensor",
    _empty,
)
