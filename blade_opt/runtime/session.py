"""What all parts of one optimized module share at run time."""

import logging
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from blade_opt.compare import EIGHT_BIT_TOLERANCE, Tolerance
from blade_opt.config import Config
from blade_opt.errors import UnpreparedCallError
from blade_opt.ir.sizes import Bounds
from blade_opt.plan import Plan
from blade_opt.runtime.cuda_graphs import GraphStore
from blade_opt.runtime.lazy_state import LazyState

_log = logging.getLogger("blade_opt")


class Miss(Exception):
    """A call left what was prepared. Whoever catches this runs the same work in Torch."""


class Detour(Miss):
    """A miss that no wider range could have avoided, so `on_miss="raise"` lets it pass."""


class OutOfRange(Miss):
    """A miss that a wider `shapes` option would have avoided."""

    def __init__(self, cause: str, shapes: dict[str, list[int]]) -> None:
        super().__init__(cause)
        self.shapes = shapes


@dataclass
class Source:
    """What an engine was built from, for the debugging commands to run in Torch."""

    graph: fx.Graph
    stretch: fx.Graph  # the graph that it was cut from, after any lowering and fusion
    bounds: list[Bounds]


class _Bypass(threading.local):
    active = False  # this thread's current call has already been given to Torch


@dataclass(eq=False)
class Session:
    config: Config
    device: torch.device
    plan: Plan = field(default_factory=Plan)
    stretches: list[Any] = field(default_factory=list)  # of Stretch, which refers back here
    keep_alive: list[Any] = field(default_factory=list)  # for TorchScript's keys, and for `save`
    ranges: dict[Any, Any] = field(default_factory=dict)  # of the module's own calls, by Kind
    lazy: LazyState = field(default_factory=LazyState)
    bypass: _Bypass = field(default_factory=_Bypass)
    has_state: bool = False  # whether calls change the module
    serving: bool = False  # false until `optimize` or `load` returns

    def __post_init__(self) -> None:
        self.graphs = GraphStore(self.device) if self.device.type == "cuda" else None
        self.dispatchers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.sources: dict[str, Source] = {}  # by cluster; a loaded module has none
        self._counting = threading.Lock()

    def inner_tolerance(self, floor: float) -> Tolerance:
        """For tensors inside the module, of which the user's own function knows nothing."""
        given = self.config.tolerance
        return Tolerance(EIGHT_BIT_TOLERANCE if callable(given) else given, floor)

    def plain_sources(self) -> dict[str, Source]:
        """Those that no lowering or fusion rewrote, which hold no weights of their own."""
        plain = {stretch.torch_layout.graph for stretch in self.stretches}
        return {name: source for name, source in self.sources.items() if source.stretch in plain}

    def record(self, miss: Miss) -> None:
        """Counts a miss, or refuses the call if the user asked for that."""
        if not self.serving:
            return
        with self._counting:
            first_outside = isinstance(miss, OutOfRange) and not self.plan.outside
            if isinstance(miss, OutOfRange):
                self.plan.count_outside(miss.shapes)
            if self.config.on_miss == "raise" and not isinstance(miss, Detour):
                raise UnpreparedCallError(
                    f"This call was not prepared, and on_miss is raise: {miss}."
                )
            if first_outside:
                _log.warning("A call ran in Torch: %s. report() has the YAML to cover it.", miss)
            elif not self.plan.misses:
                _log.warning("A call ran in Torch: %s. report() counts any more.", miss)
            self.plan.count_miss(str(miss))

    def start_serving(self) -> None:
        self.plan.reset_counters()
        chosen = {cluster.name for cluster in self.plan.clusters}
        self.sources = {name: each for name, each in self.sources.items() if name in chosen}
        self.serving = True

    def warm_up(self) -> None:
        """Compiles and captures for every hot shape, without counting the runs."""
        calls = [cluster.calls for cluster in self.plan.clusters]
        for stretch in self.stretches:
            stretch.warm_up()
        for cluster, count in zip(self.plan.clusters, calls):
            cluster.calls = count
