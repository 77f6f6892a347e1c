"""Attention with a running softmax, reading heads in place from a merged projection."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from blade_opt.kernels.triton.launch import aligned, launch, wait_for_inputs

_LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _rounded(scores, out, LITERAL: tl.constexpr):
    """Separate ops round their results, which decides a row where each key has a huge mask."""
    return scores.to(out.dtype.element_ty).to(tl.float32) if LITERAL else scores


@triton.jit
def _terms(rows, at, padded_keys):
    return tl.load(rows + at[None, :], (at < padded_keys)[None, :], other=float("-inf"))


@triton.jit(do_not_specialize=["queries", "keys", "group", "biases", "seconds"])
def _attention(
    query, key, value, bias, second, out, queries, keys, heads, group, scale, query_scale,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    b_batch, b_head, b_row, biases, s_batch, s_head, s_row, seconds, padded_keys,
    CAUSAL: tl.constexpr, LITERAL: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(queries, ROWS)
    tile, pair = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    batch, head = pair // heads, pair % heads
    row, channel = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    safe_row = tl.minimum(row, queries - 1)
    key += batch * k_batch + head // group * k_head + channel[:, None]
    value += batch * v_batch + head // group * v_head + channel[None, :]
    if bias is not None:
        bias += batch % biases * b_batch + head * b_head + safe_row[:, None] * b_row
    if second is not None:
        second += batch % seconds * s_batch + head * s_head + safe_row[:, None] * s_row
    wait_for_inputs(OVERLAP)
    asked = tl.load(query + batch * q_batch + head * q_head + safe_row[:, None] * q_row + channel)
    if LITERAL:
        asked = (asked.to(tl.float32) * query_scale).to(asked.dtype)
    highest = tl.full((ROWS,), float("-inf"), tl.float32)
    mass, total = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    end = tl.minimum(keys, (tile + 1) * ROWS) if CAUSAL else keys
    for start in range(0, end, KEYS):
        at = start + tl.arange(0, KEYS)
        scores = tl.dot(asked, tl.load(key + at[None, :] * k_row, (at < keys)[None, :], other=0.0))
        scores = _rounded(_rounded(scores, out, LITERAL) * scale, out, LITERAL)
        if bias is None:
            scores = tl.where((at < keys)[None, :], scores, float("-inf"))
        else:
            scores = _rounded(scores + _terms(bias, at, padded_keys), out, LITERAL)
        if second is not None:
            scores = _rounded(scores + _terms(second, at, padded_keys), out, LITERAL)
        if CAUSAL:
            scores = tl.where(at[None, :] <= row[:, None], scores, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        level = tl.where(raised == float("-inf"), 0.0, raised)
        shares = tl.exp2((scores - level[:, None]) * _LOG2E)
        decay = tl.exp2((highest - level) * _LOG2E)
        held = tl.load(value + at[:, None] * v_row, (at < keys)[:, None], other=0.0)
        total = tl.dot(shares.to(held.dtype), held, total * decay[:, None])
        mass, highest = mass * decay + tl.sum(shares, 1), raised
    if not LITERAL:  # a fully masked row gives zeros, where a softmax gives NaN
        mass = tl.where(mass == 0, 1.0, mass)
    total *= (1 / mass)[:, None]
    places = ((batch * queries + row[:, None]) * heads + head) * WIDTH + channel[None, :]
    tl.store(out + places, total.to(out.dtype.element_ty), (row < queries)[:, None])


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    return aligned(tensor if tensor.stride(-1) == 1 else tensor.contiguous())


def _strides(tensor: torch.Tensor) -> list[int]:
    return [stride * (size > 1) for stride, size in zip(tensor.stride()[:3], tensor.shape)]


def _layout(bias: torch.Tensor | None) -> list[int]:
    return [0] * 4 if bias is None else [*_strides(bias), bias.shape[0]]


def attention(
    tile: Sequence[int],
    out: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    causal: bool,
    scale: float,
    query_scale: float | None = None,
    second_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """With a `query_scale`, it rounds as separate ops would."""
    rows, keys, warps, stages = tile
    batch, heads, queries, width = query.shape
    query, key, value = map(_readable, (query, key, value))
    terms = [None if each is None else _readable(each) for each in (bias, second_bias)]
    launch(
        _attention,
        (triton.cdiv(queries, rows) * batch * heads,),
        *(query, key, value, *terms, out, queries, key.shape[2], heads),
        *(heads // key.shape[1], scale, query_scale or 1.0),
        *(*_strides(query), *_strides(key), *_strides(value)),
        *(*_layout(terms[0]), *_layout(terms[1]), 0 if bias is None else bias.shape[3]),
        CAUSAL=causal,
        LITERAL=query_scale is not None,
        WIDTH=width,
        ROWS=rows,
        KEYS=keys,
        num_warps=warps,
        num_stages=stages,
    )
    return out
