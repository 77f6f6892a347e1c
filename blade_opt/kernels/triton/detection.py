"""Greedy non-maximum suppression, with one program for each class."""

import torch
import triton
import triton.language as tl

from blade_opt.kernels.triton.launch import launch, wait_for_inputs


@triton.jit
def _suppress(boxes, ends, kept, threshold, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_inputs(OVERLAP)
    group = tl.program_id(0)
    start = tl.load(ends + group - 1, group > 0, other=0)
    count = tl.load(ends + group) - start
    if count <= BLOCK // 2:  # each step costs by the block, not by the count
        _suppress_class(boxes, kept, start, count, threshold, BLOCK // 2)
    else:
        _suppress_class(boxes, kept, start, count, threshold, BLOCK)


@triton.jit
def _suppress_class(boxes, kept, start, count, threshold, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    present = at < count
    own = boxes + (start + at) * 4
    left, top = tl.load(own, present), tl.load(own + 1, present)
    right, bottom = tl.load(own + 2, present), tl.load(own + 3, present)
    # Rounded where torchvision's kernel rounds, so that half-precision boxes give its answer.
    area = (right.to(tl.float32) - left.to(tl.float32)) * (bottom - top).to(tl.float32)
    alive, best = present, 0
    while best < BLOCK:
        box = boxes + (start + best) * 4
        x1, y1, x2, y2 = tl.load(box), tl.load(box + 1), tl.load(box + 2), tl.load(box + 3)
        across = (tl.minimum(right, x2) - tl.maximum(left, x1)).to(left.dtype).to(tl.float32)
        down = (tl.minimum(bottom, y2) - tl.maximum(top, y1)).to(left.dtype).to(tl.float32)
        shared = tl.maximum(across, 0.0) * tl.maximum(down, 0.0)
        best_area = (x2.to(tl.float32) - x1.to(tl.float32)) * (y2 - y1).to(tl.float32)
        overlaps = tl.div_rn(shared, best_area + area - shared) > threshold
        alive &= ~(overlaps & (at > best))
        best = tl.min(tl.where(alive & (at > best), at, BLOCK))
    tl.store(kept + start + at, alive, present)


def suppress(boxes: torch.Tensor, ends: torch.Tensor, threshold: float, block: int) -> torch.Tensor:
    """`boxes` are sorted by class, then by falling score. Each class stops at its `ends`."""
    kept = boxes.new_empty(len(boxes), dtype=torch.bool)
    launch(_suppress, (len(ends),), boxes, ends, kept, threshold, BLOCK=block, num_warps=8)
    return kept
