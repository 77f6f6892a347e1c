"""What all parts of one optimized module share at run time."""

import logging
import threading
from dataclasses import dataclass, field
from typing import Any

import torch

from blade_opt.config import Config
from blade_opt.errors import UnpreparedCallError
from blade_opt.plan import Plan
from blade_opt.runtime.cuda_graphs import GraphStore
from blade_opt.runtime.lazy_state import LazyState

_log = logging.getLogger("blade_opt")


class Miss(Exception):
    """A call left what was prepared. Whoever catches this runs the same work in Torch."""


class Detour(Miss):
    """A miss that no wider range could have avoided, so `on_miss="raise"` lets it pass."""


class _Bypass(threading.local):
    active = False  # this thread's current call has already been given to Torch


@dataclass(eq=False)
class Session:
    config: Config
    device: torch.device
    plan: Plan = field(default_factory=Plan)
    stretches: list[Any] = field(default_factory=list)  # of Stretch, which refers back here
    keep_alive: list[Any] = field(default_factory=list)  # what a TorchScript graph calls by key
    lazy: LazyState = field(default_factory=LazyState)
    bypass: _Bypass = field(default_factory=_Bypass)
    has_state: bool = False  # whether calls change the module
    serving: bool = False  # false until `optimize` or `load` returns

    def __post_init__(self) -> None:
        self.graphs = GraphStore(self.device) if self.device.type == "cuda" else None
        self._counting = threading.Lock()

    def record(self, miss: Miss) -> None:
        """Counts a miss, or refuses the call if the user asked for that."""
        if not self.serving:
            return
        if self.config.on_miss == "raise" and not isinstance(miss, Detour):
            raise UnpreparedCallError(f"This call was not prepared, and on_miss is raise: {miss}.")
        with self._counting:
            if not self.plan.misses:
                _log.warning("A call ran in Torch: %s. report() counts any more.", miss)
            self.plan.count_miss(str(miss))

    def start_serving(self) -> None:
        self.plan.reset_counters()
        self.serving = True

    def warm_up(self) -> None:
        """Compiles and captures for every hot shape, without counting the runs."""
        calls = [cluster.calls for cluster in self.plan.clusters]
        for stretch in self.stretches:
            stretch.warm_up()
        for cluster, count in zip(self.plan.clusters, calls):
            cluster.calls = count
