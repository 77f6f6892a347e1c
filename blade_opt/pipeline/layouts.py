"""Laying out a stretch on one backend: verdicts, clusters, engines, and what is left to Torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from blade_opt.backends.base import Backend
from blade_opt.calls import shapes_of
from blade_opt.ir.nodes import (
    calls_in,
    is_computing,
    is_random,
    is_scalar,
    op_name,
    origin,
    placeholders,
    results,
    tensors_in,
    value,
)
from blade_opt.ir.program import compile_graph
from blade_opt.ir.sizes import Bounds, describe, ranges_of
from blade_opt.passes.partition import Partition, Piece, units_of
from blade_opt.pipeline.building import Built, Part, build_checked
from blade_opt.pipeline.context import Context, fallback
from blade_opt.pipeline.culprits import CulpritSearch, Failure
from blade_opt.pipeline.describing import wiring
from blade_opt.pipeline.failures import write_failure
from blade_opt.plan import Cluster, Reason, TensorRange
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Source
from blade_opt.runtime.stretch import Layout

_MAX_ROUNDS = 4


@dataclass
class _Done:
    name: str
    built: Built
    seen: list[list[list[int]]]


class _StandIn(Engine):
    """Takes an engine's place in a dry run."""

    def __init__(self, graph: fx.Graph) -> None:
        self._program = compile_graph(graph)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self._program(*inputs)


def verdict(node: fx.Node, context: Context) -> Failure | None:
    """Why a node of a stretch stays in Torch whatever the backend."""
    if reason := node.meta.get("kept") and context.exclusion(node):
        return reason, ""
    return (Reason.RANDOM, "") if is_random(node) else None


def torch_layout(stretch: Part, context: Context, reason: Reason, detail: str = "") -> Layout:
    computing = filter(is_computing, calls_in(stretch.graph))
    left = [fallback(node, *(verdict(node, context) or (reason, detail))) for node in computing]
    return Layout("torch", stretch.graph, fallbacks=left)


def lay_out(stretch: Part, backend: Backend, label: str, context: Context, search: bool) -> Layout:
    """With `search`, a cluster that fails is bisected to find the ops at fault."""
    refused: dict[fx.Node, Failure] = {}
    for node in units_of(list(calls_in(stretch.graph))):
        found = verdict(node, context) or _refusal(node, backend)
        if found:
            refused[node] = found
    done: dict[tuple[fx.Node, ...], _Done] = {}
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        partition = Partition(stretch.graph, lambda node: node not in refused, context.device)
        pending = [piece for piece in partition.pieces if tuple(piece.members) not in done]
        for piece, part in zip(pending, stretch.inside(pending)):
            outcome = _build(piece, part, backend, context, refused, search and rounds_left > 0)
            if outcome is not None:
                done[tuple(piece.members)] = outcome
        unsettled = (piece for piece in pending if tuple(piece.members) not in done)
        if all(node in refused for piece in unsettled for node in piece.members):
            break
    pieces = [piece for piece in partition.pieces if tuple(piece.members) in done]
    outcomes = [done[tuple(piece.members)] for piece in pieces]
    for piece, outcome in zip(pieces, outcomes):
        context.session.sources[outcome.name] = Source(piece.graph, stretch.graph, stretch.bounds)
    return Layout(
        label,
        partition.stitch(pieces),
        [outcome.built.engine for outcome in outcomes if outcome.built.engine is not None],
        [_cluster(p, o, backend, stretch.bounds) for p, o in zip(pieces, outcomes)],
        [
            fallback(n, *refused[n])
            for n in calls_in(stretch.graph)
            if n in refused and is_computing(n)
        ],
    )


def _refusal(node: fx.Node, backend: Backend) -> Failure | None:
    if any(0 in [s for s in fake.shape if isinstance(s, int)] for fake in tensors_in(value(node))):
        return Reason.UNSUPPORTED, "its result is always empty"
    cause = None if is_scalar(node) else backend.refusal(node)
    return (Reason.UNSUPPORTED, cause) if cause else None


def _build(
    piece: Piece,
    part: Part,
    backend: Backend,
    context: Context,
    refused: dict[fx.Node, Failure],
    search: bool,
) -> _Done | None:
    """Builds the piece, or else adds some or all of its nodes to `refused`."""
    failure: Failure | None = None
    if len(piece.computing) < context.config.min_block_size:
        failure = Reason.TOO_SMALL, f"{len(piece.computing)} computing ops"
    elif not part.samples:
        failure = Reason.NO_SAMPLE, ""
    elif context.seconds_left <= 0:
        failure = Reason.OUT_OF_TIME, ""
    else:
        name, tolerance = context.name(backend.name), context.tolerance(piece.graph)
        shapes = dict.fromkeys(map(shapes_of, part.samples))
        seen = [list(map(list, each)) for each in shapes]
        if context.dry_run:
            return _Done(name, Built(_StandIn(piece.graph)), seen)
        context.steps.show(f"Building {name} ({len(piece.computing)} ops)")
        built = build_checked(backend, part, name, tolerance, context.config.dump_dir)
        if built.failure is None:
            return _Done(name, built, seen)
        failure = built.failure
        culprits = None
        if search and backend.builds_quickly:
            context.steps.show(f"Searching {name} for the op at fault")
            searcher = CulpritSearch(backend, part, tolerance)
            if failure[0] is Reason.DISAGREES and searcher.differs_by_ties_alone():
                return _Done(name, built, seen)
            culprits = {piece.original.get(n): why for n, why in searcher.run(failure).items()}
        if context.config.dump_dir is not None:
            write_failure(context.config.dump_dir, name, backend, part, tolerance, failure)
            context.session.plan.failed.append(name)
        if culprits is not None:
            refused.update({node: why for node, why in culprits.items() if node is not None})
            return None
    refused.update(dict.fromkeys(piece.members, failure))
    return None


def _cluster(piece: Piece, done: _Done, backend: Backend, bounds: list[Bounds]) -> Cluster:
    nodes = [node for node in units_of(piece.members) if not node.meta.get("plumbing")]
    names = {node: node.meta.get("ops", [op_name(node)]) for node in nodes}
    ops = [(name, origin(node)) for node in nodes for name in names[node]]
    copies = {copy: names[node] for copy, node in piece.original.items() if node in names}
    return Cluster(
        done.name,
        backend.name,
        [name for name, _ in ops],
        [where for _, where in ops],
        _edge(placeholders(piece.graph), bounds),
        _edge(results(piece.graph), bounds),
        done.built.error,
        reads=wiring(piece.graph, copies),
        seen=done.seen,
    )


def _edge(nodes: list[fx.Node], bounds: list[Bounds]) -> list[TensorRange]:
    fakes: list[torch.Tensor] = value(nodes)
    names = [node.meta.get("label", node.name) for node in nodes]
    return describe(names, [fake.dtype for fake in fakes], ranges_of(nodes, bounds))
