"""Building one piece of a graph on one backend, and checking it against Torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import fx

from blade_opt.backends.base import Backend, BuildError, Job
from blade_opt.capture.state import same_randomness
from blade_opt.compare import Comparison, Tolerance, compare
from blade_opt.errors import summarize
from blade_opt.ir.nodes import placeholders, results
from blade_opt.ir.program import compile_graph, values_at
from blade_opt.ir.sizes import Bounds, ranges_of
from blade_opt.passes.arithmetic import after_ties
from blade_opt.passes.partition import Piece
from blade_opt.plan import Reason
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Detour, Miss

Inputs = Sequence[Any]


@dataclass
class Part:
    """A graph with real inputs for it, and the bounds of its sizes."""

    graph: fx.Graph
    samples: list[Inputs]
    bounds: list[Bounds]
    device: torch.device
    worst: int = 0  # the sample that did worst in the last check

    def inside(self, pieces: Sequence[Piece]) -> list["Part"]:
        """The pieces as parts, fed with what Torch computes for them. Empty inputs are dropped."""
        parts = [Part(piece.graph, [], self.bounds, self.device) for piece in pieces]
        sources = list(dict.fromkeys(source for piece in pieces for source in piece.sources))
        for sample in self.samples:
            with same_randomness(self.device):
                values = dict(zip(sources, values_at(self.graph, sample, sources)))
            for piece, part in zip(pieces, parts):
                inputs = piece.feed([values[source] for source in piece.sources])
                if all(tensor.numel() for tensor in inputs):
                    part.samples.append(inputs)
        return parts

    def run_on_samples(self, run: Callable[..., Sequence[Any]] | None = None) -> list[Any]:
        """What `run`, by default Torch, gives on each sample. A detour gives None."""
        run = run or compile_graph(self.graph)
        outputs: list[Any] = []
        for sample in self.samples:
            try:
                with same_randomness(self.device):
                    outputs.append(list(run(*sample)))
            except Detour:
                outputs.append(None)
        return outputs

    def check(
        self,
        run: Callable[..., Sequence[Any]],
        expected: list[Any],
        tolerance: Tolerance,
        past_ties: bool = False,
    ) -> Comparison:
        """Without `past_ties`, leaves out the outputs that a near-tie could change."""
        shaky = set() if past_ties else after_ties(self.graph)
        steady = [index for index, node in enumerate(results(self.graph)) if node not in shaky]
        try:
            actual = self.run_on_samples(run)
        except (Miss, RuntimeError) as error:
            return Comparison(float("inf"), f"it does not run: {summarize(error)}")
        found = {
            index: compare([ours[i] for i in steady], [theirs[i] for i in steady], tolerance)
            for index, (ours, theirs) in enumerate(zip(actual, expected))
            if ours is not None
        }
        if not found:
            return Comparison(float("inf"), "it takes none of the samples")
        self.worst = max(found, key=lambda i: (found[i].problem is not None, found[i].error))
        return found[self.worst]


@dataclass
class Built:
    engine: Engine | None
    error: float = 0.0
    failure: tuple[Reason, str] | None = None


def start_checked(
    backend: Backend, part: Part, name: str, tolerance: Tolerance, dump: Path | None = None
) -> Callable[[], Built]:
    """The result finishes the build, and checks it."""
    try:
        return partial(_checked, backend.start(_job(part, name, dump)), part, tolerance)
    except BuildError as error:
        return partial(_unbuilt, error)


def build_checked(backend: Backend, part: Part, name: str, tolerance: Tolerance) -> Built:
    return _checked(partial(backend.build, _job(part, name, None)), part, tolerance)


def _job(part: Part, name: str, dump: Path | None) -> Job:
    ranges = ranges_of(placeholders(part.graph), part.bounds)
    return Job(name, part.graph, ranges, part.samples, dump)


def _checked(build: Callable[[], Engine], part: Part, tolerance: Tolerance) -> Built:
    try:
        engine = build()
    except BuildError as error:
        return _unbuilt(error)
    found = part.check(engine, part.run_on_samples(), tolerance, past_ties=True)
    return Built(engine, found.error, (Reason.DISAGREES, found.problem) if found.problem else None)


def _unbuilt(error: BuildError) -> Built:
    return Built(None, failure=(Reason.BUILD_FAILED, str(error)))
