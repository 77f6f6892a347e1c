"""Greedy non-maximum suppression: a bit for each pair of boxes, then one program for each class."""

import torch
import triton
import triton.language as tl

from blade_opt.kernels.triton.launch import launch, wait_for_inputs

_BLOCK = tl.constexpr(256)  # boxes that are settled together
_WORDS = tl.constexpr(8)  # of 32 bits, for a block


@triton.jit
def _class_of(ends, total, group):
    """Where the class's boxes start, and how many it has."""
    if ends is None:
        start, end = 0, total
    else:
        start = tl.load(ends + group - 1, group > 0, other=0).to(tl.int32)
        end = tl.load(ends + group).to(tl.int32)
    return start, end - start


@triton.jit
def _corners(boxes, at, present):
    own = boxes + at * 4
    left, top = tl.load(own, present), tl.load(own + 1, present)
    right, bottom = tl.load(own + 2, present), tl.load(own + 3, present)
    # Rounded where torchvision's kernel rounds, so that half-precision boxes give its answer.
    area = (right.to(tl.float32) - left.to(tl.float32)) * (bottom - top).to(tl.float32)
    return left, top, right, bottom, area


@triton.jit(do_not_specialize=["total"])
def _mark_overlaps(boxes, ends, groups, bits, total, threshold, OVERLAP: tl.constexpr):
    """Sets a box's bit for each better box of its class that would suppress it."""
    wait_for_inputs(OVERLAP)
    start, count = _class_of(ends, total, tl.program_id(0))
    first, word = tl.program_id(1) * _BLOCK, tl.program_id(2)
    if first < count and word * 32 < first + _BLOCK:
        at = first + tl.arange(0, _BLOCK)
        left, top, right, bottom, area = _corners(boxes, start + at, at < count)
        marks = tl.zeros((_BLOCK,), tl.int32)
        group = 0 if groups is None else tl.load(groups + at, at < count)
        for bit in tl.range(32, loop_unroll_factor=8):
            other = word * 32 + bit
            x1, y1, x2, y2, other_area = _corners(boxes, start + other, other < count)
            across = (tl.minimum(right, x2) - tl.maximum(left, x1)).to(left.dtype).to(tl.float32)
            down = (tl.minimum(bottom, y2) - tl.maximum(top, y1)).to(left.dtype).to(tl.float32)
            shared = tl.maximum(across, 0.0) * tl.maximum(down, 0.0)
            overlaps = tl.div_rn(shared, other_area + area - shared) > threshold
            if groups is not None:
                overlaps &= group == tl.load(groups + other, other < count)
            marks |= (overlaps & (other < at)).to(tl.int32) << bit
        tl.store(bits + word * total + start + at, marks, at < count)


@triton.jit
def _packed(flags):
    return tl.sum(flags.to(tl.int32).reshape(_WORDS, 32) << tl.arange(0, 32)[None, :], 1)


@triton.jit(do_not_specialize=["total", "words", "wanted"])
def _settle(
    bits, ends, eligible, kept_bits, order, kept, total, words, wanted, OVERLAP: tl.constexpr
):
    wait_for_inputs(OVERLAP)
    start, count = _class_of(ends, total, tl.program_id(0))
    kept_bits += tl.program_id(0) * words
    first = 0
    while first < count and wanted > 0:
        at = first + tl.arange(0, _BLOCK)
        present, rows = at < count, bits + start + at[None, :]
        spared = present if eligible is None else tl.load(eligible + at, present, other=0)
        hits = tl.zeros((32, _BLOCK), tl.int32)
        for chunk in range(0, first // 32, 32):
            word = (chunk + tl.arange(0, 32))[:, None]
            marks = tl.load(rows + word * total, (word < first // 32) & present[None, :], other=0)
            hits |= marks & tl.load(kept_bits + word, word < first // 32, other=0)
        spared &= tl.max((hits != 0).to(tl.int32), 0) == 0
        own = first // 32 + tl.arange(0, _WORDS)
        inner = tl.load(rows + own[:, None] * total, present[None, :], other=0)
        # A box depends only on better ones, so each round settles at least one more.
        alive, changes = spared, 1
        while changes != 0:
            hit = tl.max(((inner & _packed(alive)[:, None]) != 0).to(tl.int32), 0) != 0
            changes = tl.max((alive != (spared & ~hit)).to(tl.int32))
            alive = spared & ~hit
        tl.store(kept_bits + own, _packed(alive))
        places = start + at if order is None else tl.load(order + start + at, present)
        tl.store(kept + places, alive, present)
        first, wanted = first + _BLOCK, wanted - tl.sum(alive.to(tl.int32))
        tl.debug_barrier()


def suppress(
    boxes: torch.Tensor,
    threshold: float,
    most: int,
    ends: torch.Tensor | None = None,
    order: torch.Tensor | None = None,
    groups: torch.Tensor | None = None,
    eligible: torch.Tensor | None = None,
    wanted: int | None = None,
) -> torch.Tensor:
    """Whether each box stays. They are sorted by class, then by falling score.

    A class has at most `most` boxes, and stops at its `ends`. `order` is where each answer goes.
    Without `ends`, boxes meet only within their `groups`, and only the `eligible` take part.
    Soon after `wanted` boxes have stayed, the rest are dropped.
    """
    total, classes = len(boxes), 1 if ends is None else len(ends)
    blocks = triton.cdiv(most, _BLOCK.value)
    words = blocks * _WORDS.value
    bits = boxes.new_empty((words, total), dtype=torch.int32)
    kept_bits, kept = bits.new_empty((classes, words)), bits.new_zeros(total, dtype=torch.bool)
    launch(_mark_overlaps, (classes, blocks, words), boxes, ends, groups, bits, total, threshold)
    launch(
        _settle,
        (classes,),
        bits,
        ends,
        eligible,
        kept_bits,
        order,
        kept,
        total,
        words,
        min(wanted or total, total),
        num_warps=8,
    )
    return kept
