"""The interface that every backend meets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import fx

from blade_opt.ir.sizes import Range
from blade_opt.passes.arithmetic import tf32_use
from blade_opt.runtime.engine import Engine


class BackendUnavailableError(Exception):
    """The backend cannot work on this machine. The message says what to install."""


class BuildError(Exception):
    """A cluster could not be converted or built. The message has the backend's own words."""


@dataclass
class Job:
    """A cluster to build."""

    name: str
    graph: fx.Graph  # from tensors to tensors
    ranges: list[Range]
    samples: Sequence[Sequence[torch.Tensor]]
    dump: Path | None = None  # a folder for what the backend was given

    def __post_init__(self) -> None:
        self.allows_tf32 = all(tf32_use(self.graph) or [False])


class Backend(ABC):
    name: str
    builds_quickly = True  # enough to bisect a failure, and to try it on small clusters
    builds_in_background = False  # whether a build goes on from `start` with no help
    precisions: tuple[str, ...] = ()  # the values of `precision` that it runs
    wants_fusion = False  # whether it is given graphs after `passes.fusion`
    tries_winograd = False  # whether `auto` also times it after `passes.winograd`
    stalls_on_new_shapes = False  # as for its engines
    most_engines_tried = math.inf  # in one stretch, by `auto`
    least_seconds = 0.0  # a build cannot be stopped, so none starts with less of the budget left

    def __init__(self, device: torch.device) -> None:
        """Raises BackendUnavailableError if the backend cannot serve this device."""
        self.device = device

    def refusal(self, node: fx.Node) -> str | None:
        """Why the backend cannot take this node, if it cannot."""
        return None

    def could_gain(self, graph: fx.Graph, sample: Sequence[torch.Tensor]) -> bool:
        """Whether it could clearly beat the backends before it, which `auto` asks first."""
        return True

    @abstractmethod
    def build(self, job: Job) -> Engine:
        """Raises BuildError."""

    def start(self, job: Job) -> Callable[[], Engine]:
        """Does the long part of a build, or begins it in the background. The result ends it.

        Both raise BuildError. Timing belongs to the end, since it waits for other builds.
        """
        engine = self.build(job)
        return lambda: engine

    def stop(self) -> None:  # noqa: B027
        """Ends the work in the background. A build that had not begun raises CancelledError."""
