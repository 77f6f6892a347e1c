"""Running an optimized module one cluster or op at a time, under the eye of a debugging tool."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import fx

from blade_opt.calls import shapes_of
from blade_opt.errors import BladeError
from blade_opt.ir.program import call_target, interpret
from blade_opt.plan import Cluster
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Miss, Session
from blade_opt.runtime.stretch import Layout, Stretch


class Stepper:
    """Subclasses wrap `op`, `cluster` and `layout`. CUDA graphs are not replayed meanwhile."""

    def __init__(self, session: Session) -> None:
        if session.plan.clusters and not session.dispatchers:
            raise BladeError("This takes the result of optimize, not of optimize_generation.")
        self.session = session

    def op(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call_target(node, args, kwargs)

    def cluster(self, cluster: Cluster, engine: Engine, inputs: Sequence[Any]) -> Sequence[Any]:
        return engine(*inputs)

    def layout(self, stretch: Stretch, layout: Layout, inputs: Sequence[Any]) -> Sequence[Any]:
        pairs = zip(layout.clusters, layout.engines)
        callees = [partial(self.cluster, cluster, engine) for cluster, engine in pairs]
        return [output.contiguous() for output in self._run(layout.graph, callees, inputs)]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Meanwhile every call of the module, from any thread, goes through this stepper."""
        variants = [variant for each in self.session.dispatchers for variant in each.variants]
        programs = {variant: variant.program for variant in variants}
        for variant in variants:
            variant.program = partial(self._region, variant.graph, len(variant.stretches))
        try:
            yield
        finally:
            for variant, program in programs.items():
                variant.program = program

    def _region(self, graph: fx.Graph, count: int, *given: Any) -> list[Any]:
        callees = [partial(self._stretch, stretch) for stretch in given[:count]]
        return self._run(graph, callees, given[count:])

    def _stretch(self, stretch: Stretch, inputs: Sequence[Any]) -> Sequence[Any]:
        try:
            return self.layout(stretch, stretch.layout_for(shapes_of(inputs)), inputs)
        except Miss as miss:
            self.session.record(miss)
            return self.layout(stretch, stretch.torch_layout, inputs)

    def _run(self, graph: fx.Graph, callees: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        def step(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if node.target is operator.call:
                return args[0](args[1:])
            return self.op(node, args, kwargs)

        return interpret(graph, [*callees, *inputs], step)
