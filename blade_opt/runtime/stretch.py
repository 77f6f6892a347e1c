"""A stretch: the part of a region between two host reads, which can replay as one CUDA graph."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import fx

from blade_opt.calls import Shapes, volume
from blade_opt.errors import summarize
from blade_opt.ir.blank_inputs import runs_on_zeros
from blade_opt.ir.program import compile_graph
from blade_opt.plan import Cluster, Fallback
from blade_opt.runtime.cuda_graphs import MAX_CONTEXTS, Replay
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Miss, Session

_CALLS_BEFORE_CAPTURE = 2  # a shape that never comes again is not worth capturing
_MAX_SHAPES_COUNTED = 4096


@dataclass(eq=False)
class Layout:
    """One way to run a stretch: engines of one backend, with Torch ops between them."""

    backend: str
    graph: fx.Graph  # takes the engines, then the stretch's inputs
    engines: list[Engine] = field(default_factory=list)
    clusters: list[Cluster] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._program = compile_graph(self.graph)

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return self.run(self.engines, *inputs)

    def run(self, engines: Sequence[Engine], *inputs: torch.Tensor) -> list[torch.Tensor]:
        return [output.contiguous() for output in self._program(*engines, *inputs)]

    def for_capture(self) -> partial[list[torch.Tensor]]:
        return partial(self.run, [engine.for_capture() for engine in self.engines])

    @property
    def stalls_on_new_shapes(self) -> bool:
        return any(engine.stalls_on_new_shapes for engine in self.engines)

    def count(self) -> None:
        for cluster in self.clusters:
            cluster.calls += 1


@dataclass(eq=False)
class Stretch:
    name: str
    session: Session
    torch_layout: Layout  # the whole stretch in Torch, for what the chosen layout cannot take
    choices: dict[Shapes, Layout]  # measured; another shape goes with the nearest
    dtypes: list[torch.dtype]
    hot: list[Shapes]  # none if its shapes do not repeat, and so are not worth CUDA graphs

    def __post_init__(self) -> None:
        self._replays: dict[Shapes, tuple[Replay, Layout]] = {}
        self.warm_inputs: dict[Shapes, Sequence[torch.Tensor]] = {}  # real, until `warm_up`
        self._seen: Counter[Shapes] = Counter()
        self._capturable = self.session.graphs is not None and bool(self.hot)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        shapes: Shapes = tuple([tensor.shape for tensor in inputs])
        if captured := self._replays.get(shapes):
            outputs = self.session.graphs.replay(captured[0], inputs)  # type: ignore[union-attr]
            captured[1].count()
            return outputs
        if self._capturable and self._is_due(shapes):
            self.capture(inputs)
            if shapes in self._replays:
                return self(*inputs)
        layout = self.layout_for(shapes)
        try:
            outputs = layout(*inputs)
        except Miss as miss:
            self.session.record(miss)
            return self.torch_layout(*inputs)
        layout.count()
        return outputs

    def layout_for(self, shapes: Shapes) -> Layout:
        if any(0 in shape for shape in shapes):  # backends disagree on empty tensors
            return self.torch_layout
        if shapes in self.choices:
            return self.choices[shapes]
        size = volume(shapes) + 1

        def unfitness(at: Shapes) -> tuple[bool, float]:
            return self.choices[at].stalls_on_new_shapes, abs(math.log((volume(at) + 1) / size))

        return self.choices[min(self.choices, key=unfitness)]

    def _is_due(self, shapes: Shapes) -> bool:
        assert self.session.graphs is not None
        if not (self.session.serving or self.session.graphs.is_warming):
            return False
        if len(self._seen) >= _MAX_SHAPES_COUNTED:
            self._seen.clear()
        self._seen[shapes] += 1
        return self.session.graphs.may_capture(self._seen[shapes] == _CALLS_BEFORE_CAPTURE)

    def capture(self, inputs: Sequence[torch.Tensor]) -> None:
        graphs, shapes = self.session.graphs, tuple(tuple(tensor.shape) for tensor in inputs)
        if graphs is None or not self._capturable or shapes in self._replays:
            return
        layout = self.layout_for(shapes)
        contexts = sum(each.needs_a_context for each in layout.engines) * (shapes not in self.hot)
        if graphs.contexts + contexts > MAX_CONTEXTS:
            self.session.plan.note(f"To bound TensorRT's memory, {self.name} captures no more.")
            return
        try:
            self._replays[shapes] = (graphs.capture(layout.for_capture(), inputs), layout)
            graphs.size += 1
            graphs.contexts += contexts
        except Miss:
            pass  # the call itself misses next, and is counted there
        except RuntimeError as error:
            self._capturable = False
            self.session.plan.note(f"{self.name} runs without CUDA graphs: {summarize(error)}")

    def warm_up(self) -> None:
        """Largest first, so that smaller graphs fit in the memory that it leaves."""
        real, self.warm_inputs = self.warm_inputs, {}
        for shapes in sorted(self.hot, key=volume, reverse=True) if self._capturable else ():
            if shapes in real:
                self.capture(real[shapes])
            elif runs_on_zeros(self.torch_layout.graph):  # a stretch has no effects
                device, pairs = self.session.device, zip(shapes, self.dtypes)
                self.capture([torch.zeros(s, dtype=dtype, device=device) for s, dtype in pairs])

    def stop_replaying(self) -> None:
        """Launches every op from now on, so that tools can see them."""
        self._capturable = False
        self._replays.clear()

    @property
    def layouts(self) -> list[Layout]:
        return list(dict.fromkeys(self.choices.values()))
