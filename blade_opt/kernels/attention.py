"""Attention whose result has heads side by side, as the projection after it wants them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from blade_opt.kernels.registry import Tunable, suits_triton, triton_module

BIAS_ALIGNMENT = 16  # a bias is padded with -inf to a multiple of this, for wide loads
WIDTHS = (16, 32, 64, 128)
_TILES = [(128, 64, 4, 3), (128, 32, 4, 3), (64, 64, 4, 3), (64, 32, 4, 3), (16, 128, 4, 2)]


def _empty(query: Tensor, *rest: Any) -> Tensor:
    batch, heads, rows, width = query.shape
    return query.new_empty((batch, rows, heads, width))


def _in_library(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    bias, causal, scale = rest
    mask = None if bias is None else bias[..., : key.shape[2]]
    shared = key.shape[1] < query.shape[1]
    made = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=shared
    )
    return made.transpose(1, 2).contiguous()


def _in_torch(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    """With a head of keys for each head of queries, which all of Torch's kernels take."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(group, 1) for each in (key, value))
    return _in_library(query, key, value, *rest)


def _sharing_heads(query: Tensor, key: Tensor, *rest: Any) -> Tensor:
    if key.shape[1] == query.shape[1]:
        raise NotImplementedError
    return _in_library(query, key, *rest)


def _given(*biases: Tensor | None) -> list[Tensor]:
    return [each for each in biases if each is not None]


def _in_triton(tile: Sequence[int], *args: Any) -> Tensor:
    return triton_module("attention").attention(tile, _empty(*args), *args)


def _problem(parts: Sequence[Tensor], biases: list[Tensor], kind: object) -> tuple[str, int] | None:
    query, key, _ = parts
    batch, heads, rows, width = query.shape
    tensors = [*parts, *biases]
    if query.dtype.itemsize != 2 or width not in WIDTHS or not suits_triton(*tensors):
        return None
    if any(tensor.untyped_storage().nbytes() >= 1 << 32 for tensor in tensors):
        return None
    options = [heads, key.shape[1], width, len(tensors), kind]
    return f"attention {query.dtype} {options}", batch * rows


# Neighbouring heads of queries may share one of keys and values.
attention = Tunable(
    [_in_torch, _sharing_heads, *(partial(_in_triton, tile) for tile in _TILES)],
    lambda *args: _problem(args[:3], _given(args[3]), args[4]),
).define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? bias, bool causal, float scale) "
    "-> Tensor",
    _empty,
)


def _step_by_step(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    bias, scale, query_scale, *later = rest
    scores = (query * query_scale) @ key.mT * scale
    for term in _given(bias, *later):
        scores.unflatten(0, (-1, len(term))).add_(term[..., : key.shape[2]])
    return (scores.softmax(-1) @ value).transpose(1, 2).contiguous()


def _written_in_triton(tile: Sequence[int], *args: Any) -> Tensor:
    return _in_triton(tile, *args[:4], False, *args[4:])


def _written_problem(*args: Any) -> tuple[str, int] | None:
    return _problem(args[:3], _given(args[3], *args[6:]), "written")


# As two products around a softmax give it. A shorter bias repeats along the batch.
written_attention = Tunable(
    [_step_by_step, *(partial(_written_in_triton, tile) for tile in _TILES)], _written_problem
).define(
    "written_attention(Tensor query, Tensor key, Tensor value, Tensor? bias, float scale, "
    "float query_scale, Tensor? second_bias=None) -> Tensor",
    _empty,
)
