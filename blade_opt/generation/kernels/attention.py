# mypy: allow-untyped-defs
"""The two attentions of generation/attention.py. One program serves one head of one row."""

import triton
import triton.language as tl
from torch import Tensor

from blade_opt.kernels.triton.launch import launch, wait_for_inputs

_BLOCK_ELEMENTS = 8192  # of keys that a program reads at once
_FEW_PROGRAMS = 512  # up to here latency counts, so each program gets more threads


@triton.jit
def _absorb(scores, values, peak, total, mixed):
    """Adds a block to a running softmax and its weighted sum of values."""
    higher = tl.maximum(peak, tl.max(scores, 0))
    fade, weights = tl.exp(peak - higher), tl.exp(scores - higher)
    mixed = mixed * fade + tl.sum(weights[:, None] * values.to(tl.float32), 0)
    return higher, total * fade + tl.sum(weights, 0), mixed


@triton.jit(do_not_specialize=["layer", "entries", "width", "capacity", "farthest"])
def _attend_cache(
    out, query, key, value, cache, positions, ancestry, by_distance,
    query_stride, key_stride, value_stride, layer, entries, width, capacity, farthest, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, head = tl.program_id(0), tl.program_id(1)
    rows = tl.num_programs(0).to(tl.int64)
    lanes = tl.arange(0, LANES)
    used, within = lanes < SIZE, head * SIZE + lanes
    position = tl.minimum(tl.load(positions + row), capacity).to(tl.int32)
    q = tl.load(query + row * query_stride + within, used, 0).to(tl.float32) * scale
    peak = tl.sum(q * tl.load(key + row * key_stride + within, used, 0).to(tl.float32), 0)
    mixed = tl.load(value + row * value_stride + within, used, 0).to(tl.float32)
    total = tl.full((), 1, tl.float32)
    if by_distance is not None:
        peak += tl.load(by_distance + head).to(tl.float32)
    start = 0
    while start < position:
        times = start + tl.arange(0, BLOCK)
        past = times < position
        writer = tl.minimum(tl.load(ancestry + row * capacity + times, past, 0), width - 1)
        slot = (times * entries + 2 * layer) * rows + row // width * width + writer
        at = cache + slot[:, None] * (HEADS * SIZE) + within[None, :]
        keys = tl.load(at, past[:, None] & used[None, :], 0)
        values = tl.load(at + rows * (HEADS * SIZE), past[:, None] & used[None, :], 0)
        scores = tl.sum(keys.to(tl.float32) * q[None, :], 1)
        if by_distance is not None:
            distance = tl.minimum(position - times, farthest)
            scores += tl.load(by_distance + distance * HEADS + head, past, 0).to(tl.float32)
        scores = tl.where(past, scores, float("-inf"))
        peak, total, mixed = _absorb(scores, values, peak, total, mixed)
        start += BLOCK
    tl.store(out + row * (HEADS * SIZE) + within, mixed / total, used)


@triton.jit(do_not_specialize=["width", "length"])
def _attend_prompt(
    out, query, keys, values, mask, query_stride, width, length, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    row, head = tl.program_id(0), tl.program_id(1)
    prompt = row // width
    lanes = tl.arange(0, LANES)
    used, within = lanes < SIZE, head * SIZE + lanes
    q = tl.load(query + row * query_stride + within, used, 0).to(tl.float32) * scale
    peak = tl.full((), -1e30, tl.float32)  # finite, in case a whole block is padding
    total, mixed = tl.zeros((), tl.float32), tl.zeros((LANES,), tl.float32)
    first = (prompt * HEADS + head).to(tl.int64) * length
    start = 0
    while start < length:
        places = start + tl.arange(0, BLOCK)
        inside = places < length
        at = (first + places)[:, None] * SIZE + lanes[None, :]
        block_keys = tl.load(keys + at, inside[:, None] & used[None, :], 0)
        block_values = tl.load(values + at, inside[:, None] & used[None, :], 0)
        visible = tl.load(mask + prompt * length + places, inside, 0) != 0
        scores = tl.where(visible, tl.sum(block_keys.to(tl.float32) * q[None, :], 1), float("-inf"))
        peak, total, mixed = _absorb(scores, block_values, peak, total, mixed)
        start += BLOCK
    tl.store(out + row * (HEADS * SIZE) + within, mixed / total, used)


def _by_row(heads: Tensor) -> Tensor:
    """[rows, heads * size], without a copy if it is a slice of a merged product."""
    rows = heads.reshape(-1, heads.shape[2] * heads.shape[3])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _run(kernel, query: Tensor, *args) -> Tensor:
    batch, width, heads, size = query.shape
    lanes = triton.next_power_of_2(size)
    few = batch * width * heads <= _FEW_PROGRAMS
    block = max(16, min(128, _BLOCK_ELEMENTS // lanes)) // (1 if few else 2)
    out, grid = query.new_empty(query.shape), (batch * width, heads)
    launch(kernel, grid, out, *args, heads, size, lanes, block, num_warps=8 if few else 4)
    return out


def attend_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    layer: int,
    position: Tensor,
    ancestry: Tensor,
    by_distance: Tensor | None,
    scale: float,
) -> Tensor:
    new = [_by_row(each) for each in (query, key, value)]
    table = None if by_distance is None else by_distance.contiguous()
    return _run(
        _attend_cache, query,
        *new, cache.contiguous(), position.contiguous(), ancestry.contiguous(), table,
        *(each.stride(0) for each in new), layer, cache.shape[1], query.shape[1], len(cache),
        0 if table is None else len(table) - 1, scale,
    )  # fmt: skip


def attend_prompt(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    rows = _by_row(query)
    return _run(
        _attend_prompt, query,
        rows, keys.contiguous(), values.contiguous(), mask.contiguous(),
        rows.stride(0), query.shape[1], mask.shape[1], scale,
    )  # fmt: skip
