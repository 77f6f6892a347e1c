"""torchvision's `batched_nms` and pyramid RoIAlign, which loop on the host, as one op each."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blade_opt.kernels.registry import define, suits_triton, triton_module

_LOOPS_ABOVE = 25_000  # boxes; with fewer, torchvision moves the classes apart and makes one call
_FEWEST_BOXES = 512  # below this, its kernel is as quick
_MOST_PAIRS = 1 << 31  # each takes a bit
_LEADERS_PER_RESULT, _FEWEST_LEADERS, _MOST_LEADERS = 8, 2048, 16384


def _suit_the_kernels(boxes: Tensor, *by_box: Tensor) -> bool:
    fits = boxes.shape[1:] == (4,) and all(each.shape == boxes.shape[:1] for each in by_box)
    return fits and boxes.dtype in (torch.float16, torch.float32) and suits_triton(boxes)


def _moved_apart(boxes: Tensor, classes: Tensor, highest: Tensor) -> Tensor:
    return boxes + (classes.to(boxes) * (highest + 1))[:, None]


def _batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    from torchvision.ops import boxes as box_ops

    if _suit_the_kernels(boxes, scores, classes) and len(boxes) >= _FEWEST_BOXES:
        kernels = triton_module("suppression")
        by_score = scores.argsort(descending=True, stable=True)
        if len(boxes) <= _LOOPS_ABOVE:
            apart = _moved_apart(boxes, classes, boxes.max())
            return by_score[kernels.suppress(apart[by_score].contiguous(), threshold, len(boxes))]
        grouped, by_class = classes[by_score].sort(stable=True)
        counts = grouped.unique_consecutive(return_counts=True)[1]
        if (most := int(counts.max())) * len(boxes) < _MOST_PAIRS:
            ordered = boxes[by_score[by_class]].contiguous()
            return by_score[kernels.suppress(ordered, threshold, most, counts.cumsum(0), by_class)]
    return inspect.unwrap(box_ops.batched_nms)(boxes, scores, classes, threshold)


def _fake_nms(boxes: Tensor, *rest: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


batched_nms = define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor classes, float threshold) -> Tensor",
    _batched_nms,
    _fake_nms,
)


def _best_boxes(boxes: Tensor, scores: Tensor, classes: Tensor, *rest: Any) -> Tensor:
    threshold, eligible, limit = rest
    if eligible is None:
        eligible = boxes.new_ones(len(boxes), dtype=torch.bool)
    if _suit_the_kernels(boxes, scores, classes, eligible) and scores.is_floating_point():
        best = _among_the_leaders(boxes, scores, classes, threshold, eligible, limit)
        if best is not None:
            return best
    at = eligible.nonzero()[:, 0]
    return at[_batched_nms(boxes[at], scores[at], classes[at], threshold)[:limit]]


def _among_the_leaders(boxes: Tensor, scores: Tensor, classes: Tensor, *rest: Any) -> Tensor | None:
    """A box depends only on better ones, so the top scores mostly decide. None if they do not.

    The host waits once, at the end, so it launches all this while the GPU is still on the model.
    """
    threshold, eligible, limit = rest
    leaders = min(max(_LEADERS_PER_RESULT * limit, _FEWEST_LEADERS), _MOST_LEADERS)
    order = scores.where(eligible, -math.inf).argsort(descending=True, stable=True)[:leaders]
    leading, kinds, present, count = boxes[order], classes[order], eligible[order], eligible.sum()
    highest = boxes.where(eligible[:, None], -math.inf).max()
    apart, groups = _moved_apart(leading, kinds, highest), None
    if len(boxes) > _LOOPS_ABOVE:
        loops = count > _LOOPS_ABOVE
        apart, groups = leading.where(loops, apart), kinds * loops
    kept = triton_module("suppression").suppress(
        apart.contiguous(), threshold, len(order), groups=groups, eligible=present, wanted=limit
    )
    best = order[kept.nonzero_static(size=min(limit, len(order)), fill_value=0)[:, 0]]
    found, seen, count = torch.stack([kept.sum(), present.sum(), count]).tolist()
    return best[:found] if found >= limit or seen == count else None


# The first `limit` results of `batched_nms` on the eligible boxes, as places among all.
best_boxes = define(
    "best_boxes(Tensor boxes, Tensor scores, Tensor classes, float threshold, Tensor? eligible, "
    "int limit) -> Tensor",
    _best_boxes,
    _fake_nms,
)


def _empty_regions(maps: Sequence[Tensor], boxes: Tensor, *rest: Any) -> Tensor:
    return maps[0].new_empty((boxes.shape[0], maps[0].shape[3], *rest[2]))


def _align_regions(maps: Sequence[Tensor], boxes: Tensor, *rest: Any) -> Tensor:
    from torchvision.ops import roi_align

    (levels, scales, size, points), out = rest, _empty_regions(maps, boxes, *rest)
    if not len(boxes):
        return out
    if suits_triton(out, *maps):
        return triton_module("regions").align(out, maps, boxes, levels, scales, points)
    out.zero_()
    for level, (features, scale) in enumerate(zip(maps, scales)):
        own = levels == level
        out[own] = roi_align(features.permute(0, 3, 1, 2), boxes[own], size, scale, points)
    return out


# For fp16 maps with their channels last. A box is its image's number and its corners.
align_regions = define(
    "align_regions(Tensor[] maps, Tensor boxes, Tensor levels, float[] scales, int[] size, "
    "int points) -> Tensor",
    _align_regions,
    _empty_regions,
)
