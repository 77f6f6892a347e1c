# mypy: allow-untyped-defs
"""The two attentions of generation/attention.py. One program serves one head of one row."""

import triton
import triton.language as tl
from torch import Tensor

from blade_opt.kernels.triton.launch import launch, wait_for_inputs

_FEW_PROGRAMS = 512  # up to here latency counts, so each program takes more at once
# By whether there are few programs: the most key elements read at once, and those per warp.
_BLOCKS = {True: (16384, 2048), False: (2048, 1024)}
_LEAST_LENGTH = 64  # shorter ones share its compiled kernel


@triton.jit
def _absorb(query, keys, values, bias, peak, total, mixed):
    """Adds a block to a running softmax and its weighted sum of values."""
    scores = tl.sum(keys.to(tl.float32) * query[None, :], 1)
    scores = tl.where(bias == float("-inf"), bias, scores + bias)
    higher = tl.maximum(peak, tl.max(scores, 0))
    fade, weights = tl.exp(peak - higher), tl.exp(scores - higher)
    mixed = mixed * fade + tl.sum(weights[:, None] * values.to(tl.float32), 0)
    return higher, total * fade + tl.sum(weights, 0), mixed


@triton.jit
def _cached_block(
    times, position, entries, stride, writers, width, by_distance, farthest, used,
    HEADS: tl.constexpr, SIZE: tl.constexpr,
):  # fmt: skip
    """`entries` points to this head's key at time 0 in the prompt's first row."""
    past, head = times < position, tl.program_id(1)
    writer = tl.minimum(tl.load(writers + times, past, 0), width - 1)
    at = entries[None, :] + ((times * stride + writer) * (HEADS * SIZE))[:, None]
    keys = tl.load(at, past[:, None] & used[None, :], 0)
    values = tl.load(at + tl.num_programs(0) * (HEADS * SIZE), past[:, None] & used[None, :], 0)
    bias = tl.where(past, 0.0, float("-inf"))
    if by_distance is not None:
        distance = tl.minimum(position - times, farthest)
        bias += tl.load(by_distance + distance * HEADS + head, past, 0).to(tl.float32)
    return keys, values, bias


@triton.jit(do_not_specialize=["layer", "depth", "width", "capacity", "farthest"])
def _attend_cache(
    out, query, key, value, cache, positions, ancestry, by_distance,
    query_stride, key_stride, value_stride, layer, depth, width, capacity, farthest, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row, head, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(0).to(tl.int64)
    lanes, times = tl.arange(0, LANES), tl.arange(0, BLOCK)
    used, within = lanes < SIZE, head * SIZE + lanes
    position = tl.minimum(tl.load(positions + row), capacity).to(tl.int32)
    entries = cache + (2 * layer * rows + row // width * width) * (HEADS * SIZE) + within
    writers, stride = ancestry + row * capacity, depth * rows
    keys, values, bias = _cached_block(
        times, position, entries, stride, writers, width, by_distance, farthest, used, HEADS, SIZE
    )
    peak, total = tl.zeros((), tl.float32), tl.full((), 1, tl.float32)
    if by_distance is not None:
        peak += tl.load(by_distance + head).to(tl.float32)
    wait_for_inputs(OVERLAP)

    q = tl.load(query + row * query_stride + within, used, 0).to(tl.float32) * scale
    own_key = tl.load(key + row * key_stride + within, used, 0).to(tl.float32)
    mixed = tl.load(value + row * value_stride + within, used, 0).to(tl.float32)
    peak, total, mixed = _absorb(q, keys, values, bias, peak + tl.sum(q * own_key, 0), total, mixed)
    start = tl.full((), BLOCK, tl.int32)
    while start < position:
        keys, values, bias = _cached_block(
            start + times, position, entries, stride, writers, width, by_distance, farthest, used,
            HEADS, SIZE,
        )  # fmt: skip
        peak, total, mixed = _absorb(q, keys, values, bias, peak, total, mixed)
        start += BLOCK
    tl.store(out + row * (HEADS * SIZE) + within, mixed / total, used)


@triton.jit
def _prompt_block(places, length, all_keys, all_values, mask, used, SIZE: tl.constexpr):
    inside, at = places < length, places[:, None] * SIZE
    keys = tl.load(all_keys[None, :] + at, inside[:, None] & used[None, :], 0)
    values = tl.load(all_values[None, :] + at, inside[:, None] & used[None, :], 0)
    return keys, values, tl.where(tl.load(mask + places, inside, 0) != 0, 0.0, float("-inf"))


@triton.jit(do_not_specialize=["width", "length"])
def _attend_prompt(
    out, query, all_keys, all_values, mask, query_stride, width, length, scale,
    HEADS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    lanes, places, prompt = tl.arange(0, LANES), tl.arange(0, BLOCK), row // width
    used, within = lanes < SIZE, head * SIZE + lanes
    first = (prompt * HEADS + head).to(tl.int64) * length * SIZE + lanes
    own_keys, own_values, own_mask = all_keys + first, all_values + first, mask + prompt * length
    keys, values, bias = _prompt_block(places, length, own_keys, own_values, own_mask, used, SIZE)
    peak = tl.full((), -1e30, tl.float32)  # finite, in case a whole block is padding
    total, mixed = tl.zeros((), tl.float32), tl.zeros((LANES,), tl.float32)
    wait_for_inputs(OVERLAP)

    q = tl.load(query + row * query_stride + within, used, 0).to(tl.float32) * scale
    peak, total, mixed = _absorb(q, keys, values, bias, peak, total, mixed)
    start = tl.full((), BLOCK, tl.int32)
    while start < length:
        keys, values, bias = _prompt_block(
            start + places, length, own_keys, own_values, own_mask, used, SIZE
        )
        peak, total, mixed = _absorb(q, keys, values, bias, peak, total, mixed)
        start += BLOCK
    tl.store(out + row * (HEADS * SIZE) + within, mixed / total, used)


def _by_row(heads: Tensor) -> Tensor:
    """[rows, heads * size], without a copy if it is a slice of a merged product."""
    rows = heads.reshape(-1, heads.shape[2] * heads.shape[3])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _run(kernel, query: Tensor, length: int, *args) -> Tensor:
    batch, width, heads, size = query.shape
    lanes = triton.next_power_of_2(size)
    elements, per_warp = _BLOCKS[batch * width * heads <= _FEW_PROGRAMS]
    block = max(16, min(elements // lanes, triton.next_power_of_2(max(length, _LEAST_LENGTH))))
    out, grid = query.new_empty(query.shape), (batch * width, heads)
    warps = max(1, block * lanes // per_warp)
    launch(kernel, grid, out, *args, heads, size, lanes, block, num_warps=warps)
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
        _attend_cache, query, len(cache) // 2,
        *new, cache.contiguous(), position.contiguous(), ancestry.contiguous(), table,
        *(each.stride(0) for each in new), layer, cache.shape[1], query.shape[1], len(cache),
        0 if table is None else len(table) - 1, scale,
    )  # fmt: skip


def attend_prompt(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    rows = _by_row(query)
    return _run(
        _attend_prompt, query, mask.shape[1],
        rows, keys.contiguous(), values.contiguous(), mask.contiguous(),
        rows.stride(0), query.shape[1], mask.shape[1], scale,
    )  # fmt: skip
