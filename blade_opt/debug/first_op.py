"""Narrowing a departure from Torch down to one op."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from blade_opt.backends.base import Backend
from blade_opt.compare import Tolerance, compare
from blade_opt.ir.nodes import calls_in, is_computing, op_name, origin
from blade_opt.ir.program import call_target, interpret
from blade_opt.passes.partition import extract, units_of, with_results
from blade_opt.pipeline.building import Part, build_checked
from blade_opt.plan import Cluster, Reason
from blade_opt.runtime.stretch import Stretch


@dataclass
class Suspect:
    """One cluster that departs from its graph, or else a whole stretch that departs from Torch."""

    clusters: list[Cluster]
    stretch: Stretch | None
    inputs: list[torch.Tensor]
    tolerance: Tolerance
    problem: str


def first_in_engine(backend: Backend, cluster: Part, tolerance: Tolerance) -> fx.Node | None:
    """Bisects for the shortest start of the cluster that departs, so small errors may add up."""
    units = units_of(list(calls_in(cluster.graph)))

    def departs(last: int) -> bool:
        piece = extract(with_results(units[: last + 1]), cluster.device)
        [part] = cluster.inside([piece])
        if not piece.results or not part.samples:
            return False
        failure = build_checked(backend, part, "suspect", tolerance).failure
        return failure is not None and failure[0] is Reason.DISAGREES

    first = bisect_left(range(len(units)), True, key=departs)
    return units[first] if first < len(units) else None


def first_in_rewrites(rewritten: fx.Graph, suspect: Suspect) -> fx.Node | None:
    """Runs both graphs in Torch, and compares the ops that lowering and fusion left in place."""
    assert suspect.stretch is not None
    expected: dict[Hashable, torch.Tensor] = {}
    departing: list[fx.Node] = []

    def remember(key: Hashable, node: fx.Node, result: torch.Tensor) -> None:
        expected[key] = result

    def check(key: Hashable, node: fx.Node, result: torch.Tensor) -> None:
        wanted = expected.pop(key, None)
        alike = wanted is not None and wanted.shape == result.shape and "ops" not in node.meta
        if alike and compare(result.to(wanted), wanted, suspect.tolerance).problem:
            departing.append(node)

    _each_result(suspect.stretch.torch_layout.graph, suspect.inputs, remember)
    _each_result(rewritten, suspect.inputs, check)
    return next(iter(departing), None)


def _each_result(
    graph: fx.Graph, inputs: Sequence[Any], visit: Callable[[Hashable, fx.Node, Any], None]
) -> None:
    """Rewrites rename nodes, so the key is the op, its origin and how often both came before."""
    counts: Counter[Hashable] = Counter()

    def step(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = call_target(node, args, kwargs)
        if isinstance(result, torch.Tensor) and is_computing(node) and not node.meta.get("cast"):
            counts[place := (op_name(node), origin(node))] += 1
            visit((place, counts[place]), node, result)
        return result

    interpret(graph, inputs, step)
