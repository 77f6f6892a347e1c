"""What runs where, and why. Plain data, shared by the runtime, the report and the saved file."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Reason(StrEnum):
    """Why something stays in Torch. The value is the phrase that reports print."""

    EXCLUDED_OP = "listed in torch_executed_ops"
    EXCLUDED_MODULE = "inside a module listed in torch_executed_modules"
    UNSUPPORTED = "not supported by the backend"
    DATA_DEPENDENT = "its output size or value depends on data that the host must read"
    RANDOM = "random ops draw from Torch's generator"
    WRITE = "writes to an input or to the module's state"
    HOST = "runs on the host"
    TOO_SMALL = "cluster smaller than min_block_size"
    BUILD_FAILED = "the engine failed to convert or build"
    DISAGREES = "the engine's output differs from Torch's beyond tolerance"
    SLOWER = "measured slower than Torch"
    NO_BACKEND = "no usable backend"
    NO_SAMPLE = "no sample reaches it with data"
    NOT_CAPTURED = "could not be captured as a graph"
    INTERPRETED = "left to the TorchScript interpreter"
    PRECISE = "kept in the model's precision"
    OUT_OF_TIME = "time_budget ran out"


@dataclass(frozen=True)
class Origin:
    """Where in the user's model an op comes from."""

    source: str = ""
    modules: tuple[str, ...] = ()  # outermost first

    @property
    def module(self) -> str:
        return self.modules[-1] if self.modules else ""


@dataclass(frozen=True)
class Fallback:
    op: str
    reason: Reason
    origin: Origin
    detail: str = ""

    def explain(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else str(self.reason)

    def __str__(self) -> str:
        module = f" in {self.origin.module}" if self.origin.module else ""
        return f"{self.op}{module} ({self.origin.source}) stays in Torch: {self.explain()}"


@dataclass
class TensorRange:
    name: str
    dtype: str
    min: list[int]
    opt: list[list[int]]
    max: list[int]


@dataclass
class Cluster:
    """The part of a region that one backend runs."""

    name: str
    backend: str
    ops: list[str]
    origins: list[Origin]
    inputs: list[TensorRange]
    outputs: list[TensorRange]
    error: float = 0.0  # the largest against Torch on the samples
    calls: int = 0
    reads: list[list[int]] = field(default_factory=list)  # for each op, the ops that feed it
    seen: list[list[list[int]]] = field(default_factory=list)  # input shapes of the kept samples


@dataclass
class Step:
    """A cluster, or an op left in Torch, in the graph of one region."""

    name: str
    origin: Origin | None  # None for a cluster
    reads: list[int]  # earlier steps


@dataclass
class Timed:
    """The mean time that one call of the module spends in a cluster, or in an op left in Torch."""

    name: str
    origin: Origin | None  # None for a cluster
    milliseconds: float
    in_torch: float | None = None  # what Torch takes for the cluster's graph


@dataclass
class Profile:
    milliseconds: float  # the whole call, one step at a time
    steps: list[Timed]


@dataclass
class Seen:
    """Calls with one set of shapes."""

    shapes: dict[str, list[int]]
    calls: int


@dataclass
class Placement:
    """The measurements behind one choice of backend."""

    stretch: str
    shapes: list[list[int]]
    milliseconds: dict[str, float]
    chosen: str
    in_doubt: bool = False  # the timings were too disturbed to rule out a clearly faster rival


_MAX_MISS_CAUSES = 64
_MAX_SHAPES_LISTED = 256


@dataclass
class Plan:
    inputs: list[TensorRange] = field(default_factory=list)
    clusters: list[Cluster] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    kept_precise: list[Fallback] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    misses: Counter[str] = field(default_factory=Counter)
    options: dict[str, Any] = field(default_factory=dict)  # those given, as YAML would hold them
    ranges: list[list[TensorRange]] = field(default_factory=list)  # as the `shapes` option has them
    wider: list[list[TensorRange]] = field(default_factory=list)  # and with every call outside them
    sampled: list[Seen] = field(default_factory=list)
    outside: list[Seen] = field(default_factory=list)
    flows: list[list[Step]] = field(default_factory=list)  # one for each region
    failed: list[str] = field(default_factory=list)  # the clusters that have a folder in the dump
    profile: Profile | None = None  # measured for a dump

    def count_miss(self, cause: str) -> None:
        known = cause in self.misses or len(self.misses) < _MAX_MISS_CAUSES
        self.misses[cause if known else "other causes"] += 1

    def count_outside(self, shapes: dict[str, list[int]]) -> None:
        """Lists a bounded number of shapes, but widens the nearest range for every one."""
        if known := next((each for each in self.outside if each.shapes == shapes), None):
            known.calls += 1
            return
        if len(self.outside) < _MAX_SHAPES_LISTED:
            self.outside.append(Seen(shapes, 1))
        self.wider = self.wider or copy.deepcopy(self.ranges)
        for each in min(self.wider, key=lambda entry: _distance(entry, shapes), default=[]):
            if _fits(each, shapes):
                each.min = list(map(min, each.min, shapes[each.name]))
                each.max = list(map(max, each.max, shapes[each.name]))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def reset_counters(self) -> None:
        self.misses.clear()
        self.outside, self.wider = [], []
        for cluster in self.clusters:
            cluster.calls = 0


def _fits(extent: TensorRange, shapes: dict[str, list[int]]) -> bool:
    return extent.name in shapes and len(shapes[extent.name]) == len(extent.min)


def _distance(entry: list[TensorRange], shapes: dict[str, list[int]]) -> tuple[int, int]:
    """How many inputs only one side has, then how far the sizes lie outside."""
    shared = [each for each in entry if _fits(each, shapes)]
    gaps = (
        max(low - size, size - high, 0)
        for each in shared
        for low, size, high in zip(each.min, shapes[each.name], each.max)
    )
    return len(entry) + len(shapes) - 2 * len(shared), sum(gaps)
