"""What every backend gives the runtime."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch


class Engine(ABC):
    """One built cluster. A call raises `Miss` for inputs that the engine cannot take."""

    source: dict[str, Any]  # what it is built from, as data, for a rebuild on another machine

    stalls_on_new_shapes = False  # whether it compiles kernels during such a call
    needs_a_context = False  # for each CUDA graph; one of TensorRT for RTX holds 70 MB on an H100

    @abstractmethod
    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """Runs on the current stream, and returns fresh tensors."""

    def for_capture(self) -> "Engine":
        """An engine that one CUDA graph may keep for itself."""
        return self
