"""What the loop knows of its model and its ranges. Plain data, so that it can be saved as JSON."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Spec:
    vocabulary: int
    positions: int | None  # None where positions are relative, and so have no end
    layers: int
    heads: int
    head_size: int
    cache_dtype: str
    defaults: dict[str, Any]  # the model's generation_config
    max_batch: int = 1
    max_prompt: int = 2
    max_width: int = 1
    max_length: int = 2

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.cache_dtype)


def bucket(size: int, most: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192..., so that few CUDA graphs serve all sizes."""
    step = max(16, 1 << max(0, (size - 1).bit_length() - 2))
    return min(-(-size // step) * step, most)
