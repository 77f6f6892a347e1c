"""Finding the first cluster, and in it the first op, whose result departs from Torch's."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from blade_opt.capture.state import same_randomness
from blade_opt.compare import (
    TF32_TOLERANCE,
    Tolerance,
    tolerance_at,
)
from blade_opt.compare import compare as compare_values
from blade_opt.debug.first_op import Suspect, first_in_engine, first_in_rewrites
from blade_opt.errors import BladeError
from blade_opt.ir.nodes import op_name, origin
from blade_opt.ir.program import compile_graph
from blade_opt.passes.arithmetic import error_floor
from blade_opt.pipeline.building import Part
from blade_opt.pipeline.candidates import load_backend
from blade_opt.pipeline.culprits import CulpritSearch
from blade_opt.pipeline.progress import quietly
from blade_opt.plan import Cluster, Origin
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.module import session_of
from blade_opt.runtime.session import Session
from blade_opt.runtime.stepping import Stepper
from blade_opt.runtime.stretch import Layout, Stretch
from blade_opt.shape_infer.made_up import MadeUp
from blade_opt.shape_infer.samples import Sample


@dataclass
class Departure:
    sample: int
    problem: str
    cluster: str | None = None  # several, if the graphs behind them were not kept
    op: str | None = None
    origin: Origin = field(default_factory=Origin)
    remark: str = ""

    def __str__(self) -> str:
        lines = [f"Sample {self.sample} departs from Torch: {self.problem}."]
        if self.cluster:
            lines.append(f"First cluster: {self.cluster}")
        if self.op:
            module = f" in {self.origin.module}" if self.origin.module else ""
            lines.append(f"First op: {self.op}{module} ({self.origin.source})")
        return "\n".join(filter(None, [*lines, self.remark]))


@dataclass(repr=False)
class Findings:
    departure: Departure | None = None
    compared: int = 0
    in_torch: int = 0  # calls that met no engine
    error: float = 0.0  # the largest of a cluster that agreed

    def __repr__(self) -> str:
        skipped = f" {self.in_torch} more ran wholly in Torch." if self.in_torch else ""
        agreed = f"Calls that agree with Torch: {self.compared}, within {self.error:.1e}.{skipped}"
        return str(self.departure or agreed)


def compare(fast: Any, new_inputs: Any) -> Findings:
    """Runs the calls, checking each engine against Torch on the same inputs, until one departs."""
    session, findings = session_of(fast), Findings()
    for index, sample in enumerate(MadeUp(session.device).expand(new_inputs)):
        checker = _Checker(session)
        with torch.no_grad(), quietly():
            with checker.installed():
                actual = _run(fast, sample, index, session)
            findings.departure = checker.first_departure(index)
            if findings.departure is None and not (checker.suspects or _has_state(fast)):
                findings.departure = checker.whole(fast, sample, index, actual)
        if findings.departure:
            return findings
        findings.compared += checker.ran_engines
        findings.in_torch += not checker.ran_engines
        findings.error = max(findings.error, checker.error)
    if not findings.compared:
        cause = next(iter(session.plan.misses), "the module has no clusters")
        raise BladeError(f"Nothing was compared, since every call ran in Torch: {cause}.")
    return findings


def _has_state(fast: Any) -> bool:
    """Then a call cannot be run again in Torch. Freezing leaves only attributes that change."""
    scripted = isinstance(fast, torch.jit.ScriptModule)
    return session_of(fast).has_state or (scripted and "prim::GetAttr" in str(fast.graph))


def _run(fast: Any, sample: Sample, index: int, session: Session) -> Any:
    with same_randomness(session.device):
        return copy.deepcopy(sample).run(fast, index)


class _Checker(Stepper):
    """Notes what departs during one call. The slow search for the op comes after it."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.suspects: list[Suspect] = []
        self.ran_engines, self.error, self._floor = False, 0.0, 0.0

    def cluster(self, cluster: Cluster, engine: Engine, inputs: Sequence[Any]) -> Sequence[Any]:
        source = self.session.sources.get(cluster.name)
        with same_randomness(self.session.device):
            expected = source and compile_graph(source.graph)(*inputs)
        actual, self.ran_engines = engine(*inputs), True
        if source and expected:
            self._check([cluster], None, inputs, actual, expected, error_floor(source.graph))
        return actual

    def layout(self, stretch: Stretch, layout: Layout, inputs: Sequence[Any]) -> Sequence[Any]:
        if not layout.engines:
            return super().layout(stretch, layout, inputs)
        with same_randomness(self.session.device):
            expected = stretch.torch_layout(*inputs)
        known, actual = len(self.suspects), super().layout(stretch, layout, inputs)
        if len(self.suspects) == known:
            source = self.session.sources.get(layout.clusters[0].name)
            floor = error_floor(source.stretch) if source else self._presumed_floor()
            self._check(layout.clusters, stretch, inputs, actual, expected, floor)
        return actual

    def _presumed_floor(self) -> float:
        """Without the graph, the loosest tolerance that the options and the device allow."""
        if self.session.config.precision != "model":
            return tolerance_at(self.session.config.precision)
        return TF32_TOLERANCE if self.session.device.type == "cuda" else 0.0

    def _check(
        self,
        clusters: list[Cluster],
        stretch: Stretch | None,
        inputs: Sequence[Any],
        actual: Sequence[Any],
        expected: Sequence[Any],
        floor: float,
    ) -> None:
        self._floor = max(self._floor, floor)
        tolerance = self.session.inner_tolerance(floor)
        found = compare_values(list(actual), list(expected), tolerance)
        if found.problem:
            kept = [tensor.clone() for tensor in inputs]
            self.suspects.append(Suspect(clusters, stretch, kept, tolerance, found.problem))
        else:
            self.error = max(self.error, found.error)

    def first_departure(self, index: int) -> Departure | None:
        return next(filter(None, (self._explain(each, index) for each in self.suspects)), None)

    def _explain(self, suspect: Suspect, index: int) -> Departure | None:
        """None if a near-tie, which is no error, explains the difference."""
        names = ", ".join(cluster.name for cluster in suspect.clusters)
        departure = Departure(index, suspect.problem, names)
        source = self.session.sources.get(suspect.clusters[0].name)
        if source is None:
            remark = (
                "To find the op, run `python -m blade_opt.debug compare` on the original model."
            )
            return replace(departure, remark=remark)
        if suspect.stretch is None:
            backend = load_backend(suspect.clusters[0].backend, self.session.device)
            part = Part(source.graph, [suspect.inputs], source.bounds, self.session.device)
            if CulpritSearch(backend, part, suspect.tolerance).differs_by_ties_alone():
                return None
            node = first_in_engine(backend, part, suspect.tolerance)
            departure.remark = "To leave it in Torch, list it in torch_executed_ops."
        else:
            node = first_in_rewrites(source.stretch, suspect)
            departure.remark = (
                "Each engine agrees with its own graph, so the cause is lower precision, fusion "
                "or errors that add up. Add this call to the samples."
            )
        if node is not None:
            departure.op, departure.origin = op_name(node), origin(node)
            key = departure.op, departure.origin
            owners = (c.name for c in suspect.clusters if key in zip(c.ops, c.origins))
            departure.cluster = next(owners, names)
        return departure

    def whole(self, fast: Any, sample: Sample, index: int, actual: Any) -> Departure | None:
        self.session.bypass.active = True
        try:
            expected = _run(fast, sample, index, self.session)
        finally:
            self.session.bypass.active = False
        tolerance = Tolerance(self.session.config.tolerance, self._floor)
        problem = compare_values(actual, expected, tolerance).problem
        remark = (
            "Every cluster agrees on its own inputs, so small errors add up between them, "
            "or tip a near-tie."
        )
        return Departure(index, problem, remark=remark) if problem else None
