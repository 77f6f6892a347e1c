"""What the steps of one `optimize` share."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import fx

from blade_opt.backends.base import Backend
from blade_opt.compare import Tolerance
from blade_opt.config import Config
from blade_opt.ir.nodes import op_name, origin
from blade_opt.passes.arithmetic import error_floor
from blade_opt.pipeline.pass_log import PassLog
from blade_opt.pipeline.progress import Steps
from blade_opt.plan import Fallback, Reason
from blade_opt.runtime.dispatch import Dispatcher
from blade_opt.runtime.session import Session


@dataclass(eq=False)
class Context:
    session: Session
    backends: list[Backend]
    steps: Steps
    started: float
    dry_run: bool = False  # Torch stands in for every engine
    debugging: bool = False  # every engine is built anew, with the graph behind it
    module_milliseconds: float = 0.0  # of one eager call, to tell which parts matter
    patience: float = 10.0  # seconds left for timing again what other work disturbed
    floor: float = 0.0  # the default tolerance of the coarsest arithmetic met so far
    dispatchers: list[Dispatcher] = field(default_factory=list)
    _names: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.passes = PassLog(self.config.dump_dir)

    @property
    def config(self) -> Config:
        return self.session.config

    @property
    def device(self) -> torch.device:
        return self.session.device

    @property
    def measures(self) -> bool:
        forced = self.config.backend != "auto" or self.config.require_full_compilation
        return not (forced or self.dry_run)

    @property
    def seconds_left(self) -> float:
        budget = self.config.time_budget
        return math.inf if budget is None else self.started + budget - time.monotonic()

    def name(self, kind: str) -> str:
        self._names[kind] += 1
        return f"{kind}_{self._names[kind] - 1}"

    def tolerance(self, graph: fx.Graph) -> Tolerance:
        floor = error_floor(graph)
        self.floor = max(self.floor, floor)
        return self.session.inner_tolerance(floor)

    def excludes_op(self, name: str) -> bool:
        listed = self.config.torch_executed_ops
        return name.rstrip("_") in (each.rstrip("_") for each in listed)

    def excludes_module(self, path: str) -> bool:
        listed = self.config.torch_executed_modules
        return any(f"{path}.".startswith(f"{each}.") for each in listed)

    def exclusion(self, node: fx.Node) -> Reason | None:
        if self.excludes_op(op_name(node)):
            return Reason.EXCLUDED_OP
        if any(map(self.excludes_module, origin(node).modules)):
            return Reason.EXCLUDED_MODULE
        return None


def fallback(node: fx.Node, reason: Reason, detail: str = "") -> Fallback:
    return Fallback(op_name(node), reason, origin(node), detail)
