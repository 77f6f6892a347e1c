"""Attention for one new token per row, over the cache and over the prompt.

A prompt has `width` rows, its beams or samples. Queries are [batch, width, heads, size].

The cache is [time, 2 * layers, batch, width, heads, size]. Nothing in it ever moves: when beams
are reordered, `ancestry[prompt, row, time]` says which row wrote the entry that this one inherits.

Each function exists as plain Torch, which any backend can take, and as an op on a Triton kernel,
which reads only the filled part of the cache and so lets one CUDA graph serve every step.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from blade_opt.kernels.registry import define, has_triton
from blade_opt.passes.half_precision import TAKE_ANY_FLOAT


def attend(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
    """`keys` and `values` are [batch, heads, length, size], shared by a prompt's rows."""
    scores = (query * scale).transpose(1, 2) @ keys.transpose(2, 3)
    weights = (scores + bias).softmax(-1).to(values.dtype)
    return (weights @ values).transpose(1, 2)


def blocked(visible: Tensor) -> Tensor:
    """A mask as a bias. It is finite, so that padding cannot make a NaN."""
    return torch.where(visible, 0.0, torch.finfo(torch.float32).min)


def cache_bias(position: Tensor, ancestry: Tensor, by_distance: Tensor | None) -> Tensor:
    """What `attend_cache` adds to each row's scores, for every row's entries at every time."""
    batch, width, length = ancestry.shape
    rows = torch.arange(width, device=ancestry.device)
    distance = position[..., None] - torch.arange(length, device=ancestry.device)
    inherited = (ancestry[..., None] == rows) & (distance > 0)[..., None]
    own = (rows[:, None, None] == rows).expand(batch, width, 1, width)
    bias = blocked(torch.cat([inherited, own], 2))[:, None]
    if by_distance is not None:
        distance = torch.cat([distance, torch.zeros_like(position)[..., None]], 2)
        looked_up = torch.embedding(by_distance, distance.clamp(0, len(by_distance) - 1))
        bias = bias + looked_up.permute(0, 3, 1, 2)[..., None]
    return bias.flatten(3)


def attend_cache(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, layer: int, bias: Tensor, scale: float
) -> Tensor:
    keys, values = (
        torch.cat([cache[:, 2 * layer + index], new[None]]).permute(1, 3, 0, 2, 4).flatten(2, 3)
        for index, new in enumerate((key, value))
    )
    return attend(query, keys, values, bias, scale)


def _cache_op_in_torch(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    cache, layer, position, ancestry, by_distance, scale = rest
    filled = int(position[0, 0])
    bias = cache_bias(position, ancestry[..., :filled], by_distance)
    query, key, value = (each.to(cache.dtype) for each in (query, key, value))
    return attend_cache(query, key, value, cache[:filled], layer, bias, scale)


def _prompt_op_in_torch(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    return attend(query.to(keys.dtype), keys, values, blocked(mask)[:, None, None], scale)


def _define(name: str, arguments: str, in_torch: Callable[..., Tensor]) -> Any:
    def run(query: Tensor, *rest: Any) -> Tensor:
        if not has_triton(query.device):  # a file saved on a GPU was loaded elsewhere
            return in_torch(query, *rest).to(query.dtype).contiguous()
        kernels = importlib.import_module("blade_opt.generation.kernels.attention")
        return getattr(kernels, name)(query, *rest)

    schema = f"{name}(Tensor query, {arguments}) -> Tensor"
    op = define(schema, run, lambda query, *_: query.new_empty(query.shape))
    TAKE_ANY_FLOAT.add(op)
    return op


attend_cache_op = _define(
    "attend_cache",
    "Tensor key, Tensor value, Tensor cache, int layer, Tensor position, Tensor ancestry, "
    "Tensor? by_distance, float scale",
    _cache_op_in_torch,
)
attend_prompt_op = _define(
    "attend_prompt", "Tensor keys, Tensor values, Tensor mask, float scale", _prompt_op_in_torch
)
