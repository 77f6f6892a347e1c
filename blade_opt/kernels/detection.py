"""torchvision's `batched_nms` as one op. With many boxes, its own code loops over the classes."""

import inspect
from typing import Any

import torch
from torch import Tensor

from blade_opt.kernels.registry import define, suits_triton, triton_module

_LOOPS_ABOVE = 100_000  # coordinates; with fewer, torchvision makes a single call on the GPU
_MAX_PER_CLASS = 2048


def _batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    from torchvision.ops import boxes as box_ops

    narrow = boxes.dtype in (torch.float16, torch.float32)
    if boxes.numel() > _LOOPS_ABOVE and narrow and suits_triton(boxes):
        by_score = scores.argsort(descending=True, stable=True)
        grouped, by_class = classes[by_score].sort(stable=True)
        counts = grouped.unique_consecutive(return_counts=True)[1]
        if counts.max() <= _MAX_PER_CLASS:
            order, kept = by_score[by_class], torch.empty_like(scores, dtype=torch.bool)
            kernels = triton_module("detection")
            kept[order] = kernels.suppress(
                boxes[order], counts.cumsum(0), threshold, _MAX_PER_CLASS
            )
            chosen = kept.nonzero()[:, 0]
            return chosen[scores[chosen].sort(descending=True)[1]]
    return inspect.unwrap(box_ops.batched_nms)(boxes, scores, classes, threshold)


def _fake(boxes: Tensor, *rest: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


batched_nms = define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor classes, float threshold) -> Tensor",
    _batched_nms,
    _fake,
)
