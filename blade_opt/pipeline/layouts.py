"""Laying out a stretch on one backend: verdicts, clusters, engines, and what is left to Torch."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import fx

from blade_opt.backends.base import Backend
from blade_opt.calls import shapes_of
from blade_opt.compare import Tolerance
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
from blade_opt.pipeline.building import Built, Part, start_checked
from blade_opt.pipeline.context import Context, fallback
from blade_opt.pipeline.culprits import CulpritSearch, Failure
from blade_opt.pipeline.describing import wiring
from blade_opt.pipeline.failures import write_failure
from blade_opt.plan import Cluster, Reason, TensorRange
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Source
from blade_opt.runtime.stretch import Layout

_MAX_ROUNDS = 4


class _Started(NamedTuple):
    name: str
    piece: Piece
    part: Part
    tolerance: Tolerance
    finish: Callable[[], Built]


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


class Draft:
    """A layout whose builds have begun. With `search`, one that fails is bisected for the cause."""

    def __init__(
        self, stretch: Part, backend: Backend, label: str, context: Context, search: bool
    ) -> None:
        self.stretch, self.backend, self.label, self.search = stretch, backend, label, search
        self._context = context
        self._done: dict[tuple[fx.Node, ...], _Done] = {}
        self._refused: dict[fx.Node, Failure] = {}
        for node in units_of(list(calls_in(stretch.graph))):
            if found := verdict(node, context) or _refusal(node, backend):
                self._refused[node] = found
        self._start_round()

    def finish(self) -> Layout:
        for rounds_left in reversed(range(_MAX_ROUNDS)):
            while self._started:
                self._settle(self._started.pop(0), self.search and rounds_left > 0)
            members = (node for piece in self._unbuilt() for node in piece.members)
            if not rounds_left or all(node in self._refused for node in members):
                break
            self._start_round()
        return self._layout()

    def _unbuilt(self) -> list[Piece]:
        return [piece for piece in self._partition.pieces if tuple(piece.members) not in self._done]

    def _refuse(self, piece: Piece, failure: Failure) -> None:
        self._refused.update(dict.fromkeys(piece.members, failure))

    def _start_round(self) -> None:
        graph, device = self.stretch.graph, self._context.device
        self._partition = Partition(graph, lambda node: node not in self._refused, device)
        self._started: list[_Started] = []
        pending, count = self._unbuilt(), len(self._partition.pieces)
        if self._context.measures and count > self.backend.most_engines_tried:
            cause = f"{self.label} was not tried on a stretch that would take {count} engines."
            self._context.session.plan.note(cause)
            for piece in pending:
                self._refuse(piece, (Reason.SLOWER, cause))
            return
        for piece, part in zip(pending, self.stretch.inside(pending)):
            self._start(piece, part)

    def _start(self, piece: Piece, part: Part) -> None:
        context = self._context
        if len(piece.computing) < context.config.min_block_size:
            return self._refuse(piece, (Reason.TOO_SMALL, f"{len(piece.computing)} computing ops"))
        if not part.samples:
            return self._refuse(piece, (Reason.NO_SAMPLE, ""))
        if self._is_late():
            return self._refuse(piece, (Reason.OUT_OF_TIME, ""))
        name, tolerance = context.name(self.backend.name), context.tolerance(piece.graph)
        finish: Callable[[], Built]
        if context.dry_run:
            finish = partial(Built, _StandIn(piece.graph))
        else:
            context.steps.show(f"Building {name} ({len(piece.computing)} ops)")
            finish = start_checked(self.backend, part, name, tolerance, context.config.dump_dir)
        if context.config.time_budget is not None and not self.backend.builds_in_background:
            finish = cache(finish)
            finish()  # so that the next build starts only with time really left
        return self._started.append(_Started(name, piece, part, tolerance, finish))

    def _settle(self, started: _Started, search: bool) -> None:
        """Finishes the build, or else refuses some or all of the piece's nodes."""
        (name, piece, part, tolerance, finish), context = started, self._context
        context.steps.show(f"Checking {name}")
        if (built := self._in_time(finish)) is None:
            return self._refuse(piece, (Reason.OUT_OF_TIME, ""))
        failure, culprits = built.failure, None
        if failure and search and self.backend.builds_quickly:
            context.steps.show(f"Searching {name} for the op at fault")
            searcher = CulpritSearch(self.backend, part, tolerance)
            if failure[0] is Reason.DISAGREES and searcher.differs_by_ties_alone():
                failure = None
            else:
                culprits = {piece.original.get(n): why for n, why in searcher.run(failure).items()}
        if failure is None:
            seen = [list(map(list, each)) for each in dict.fromkeys(map(shapes_of, part.samples))]
            self._done[tuple(piece.members)] = _Done(name, built, seen)
            return None
        if context.config.dump_dir is not None:
            write_failure(context.config.dump_dir, name, self.backend, part, tolerance, failure)
            context.session.plan.failed.append(name)
        if culprits is None:
            return self._refuse(piece, failure)
        return self._refused.update({n: why for n, why in culprits.items() if n is not None})

    def _is_late(self) -> bool:
        needed = self.backend.least_seconds if self._context.measures else 0
        return self._context.seconds_left <= needed

    def _in_time(self, finish: Callable[[], Built]) -> Built | None:
        if self._is_late():
            self.backend.stop()
        with suppress(CancelledError):
            return finish()
        return None

    def _layout(self) -> Layout:
        stretch, refused = self.stretch, self._refused
        pieces = [piece for piece in self._partition.pieces if tuple(piece.members) in self._done]
        outcomes = [self._done[tuple(piece.members)] for piece in pieces]
        for piece, outcome in zip(pieces, outcomes):
            source = Source(piece.graph, stretch.graph, stretch.bounds)
            self._context.session.sources[outcome.name] = source
        left = [node for node in calls_in(stretch.graph) if node in refused and is_computing(node)]
        return Layout(
            self.label,
            self._partition.stitch(pieces),
            [outcome.built.engine for outcome in outcomes if outcome.built.engine is not None],
            [_cluster(p, o, self.backend, stretch.bounds) for p, o in zip(pieces, outcomes)],
            [fallback(node, *refused[node]) for node in left],
        )


def _refusal(node: fx.Node, backend: Backend) -> Failure | None:
    if any(0 in [s for s in fake.shape if isinstance(s, int)] for fake in tensors_in(value(node))):
        return Reason.UNSUPPORTED, "its result is always empty"
    cause = None if is_scalar(node) else backend.refusal(node)
    return (Reason.UNSUPPORTED, cause) if cause else None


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
