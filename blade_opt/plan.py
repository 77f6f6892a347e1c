"""What runs where, and why. Plain data, shared by the runtime, the report and the saved file."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum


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


@dataclass
class Placement:
    """The measurements behind one choice of backend."""

    stretch: str
    shapes: list[list[int]]
    milliseconds: dict[str, float]
    chosen: str


_MAX_MISS_CAUSES = 64


@dataclass
class Plan:
    inputs: list[TensorRange] = field(default_factory=list)
    clusters: list[Cluster] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    kept_precise: list[Fallback] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    misses: Counter[str] = field(default_factory=Counter)

    def count_miss(self, cause: str) -> None:
        known = cause in self.misses or len(self.misses) < _MAX_MISS_CAUSES
        self.misses[cause if known else "other causes"] += 1

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def reset_counters(self) -> None:
        self.misses.clear()
        for cluster in self.clusters:
            cluster.calls = 0
