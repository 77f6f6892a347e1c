"""Inductor, Torch's own compiler, without Dynamo: no call can trigger a recompilation."""

import secrets
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._functorch import config as functorch_config
from torch._inductor import config as inductor_config
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from blade_opt.backends.base import Backend, BackendUnavailableError, BuildError, Job
from blade_opt.backends.fused import graph_source
from blade_opt.backends.inductor_differences import mend, refusal
from blade_opt.calls import Shapes, shapes_of, volume
from blade_opt.errors import summarize
from blade_opt.ir.guards import Guard, guard_of
from blade_opt.ir.nodes import families, packet, placeholders
from blade_opt.ir.sizes import Range, hull
from blade_opt.kernels.measuring import CaptureFailedError, share_of_other_ops
from blade_opt.kernels.tuning import tune
from blade_opt.passes.fusion.for_compiler import for_compiler
from blade_opt.passes.partition import can_take_scalars
from blade_opt.runtime.engine import Engine
from blade_opt.runtime.session import Miss

_MAX_COMPILATIONS = 4
_LEAST_SHARE = 0.0125  # of the time, in ops that it could fuse; that about halves them
_RANKING = families("topk sort argsort")

Compiled = Callable[..., Sequence[torch.Tensor]]


class InductorEngine(Engine):
    def __init__(self, source: dict[str, Any], kernels: list[tuple[Guard, Compiled]]) -> None:
        self.source, self.kernels, self._weights = source, kernels, _weights(source)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        shapes = shapes_of(inputs)
        for guard, compiled in self.kernels:
            if guard.holds(shapes):
                return compiled(*(tensor.contiguous() for tensor in inputs), *self._weights)
        raise Miss(f"Inductor has no kernels for the shapes {[list(each) for each in shapes]}")


class Inductor(Backend):
    name = "inductor"
    builds_quickly = False
    least_seconds = 30.0

    def __init__(self, device: torch.device) -> None:
        compilers = [name for name in inductor_config.cpp.cxx if name]
        if device.type == "cpu" and not any(map(shutil.which, compilers)):
            raise BackendUnavailableError(f"Inductor needs a C++ compiler: install {compilers[0]}.")
        super().__init__(device)
        self.wants_fusion = device.type == "cuda"
        self.precisions = ("fp16", "bf16", "fp8")

    def refusal(self, node: fx.Node) -> str | None:
        if not can_take_scalars(node):
            return "it takes a scalar that is known only at run time"
        if packet(node) in _RANKING:  # a near-tie inside would fail the check of the whole engine
            return "Torch's own kernel would run it anyway"
        return refusal(node, self.device)

    def could_gain(self, graph: fx.Graph, sample: Sequence[torch.Tensor]) -> bool:
        """It runs the kernels of the fused backend, so it can speed up only the ops between."""
        if self.wants_fusion:
            with suppress(CaptureFailedError):
                return share_of_other_ops(graph, sample, self.device) >= _LEAST_SHARE
        return True

    def build(self, job: Job) -> Engine:
        return self.start(job)()

    def start(self, job: Job) -> Callable[[], Engine]:
        if self.wants_fusion:
            job = replace(job, graph=for_compiler(job.graph))
        engine = self.compile({**graph_source(job), "ranges": job.ranges, "device": self.device})

        def tuned() -> Engine:
            if self.wants_fusion:
                tune(job.graph, job.samples, self.device)
            return engine

        return tuned

    def compile(self, source: dict[str, Any]) -> InductorEngine:
        whole = hull([corner for extent in source["ranges"] for corner in (extent.min, extent.max)])
        hot = [shapes for extent in source["ranges"] for shapes in extent.opt]
        sampled = sorted(source["sampled"], key=volume, reverse=True)
        # The largest first, whose kernels serve every size from 2 up; then sizes that they miss.
        kernels: list[tuple[Guard, Compiled]] = []
        for shapes in dict.fromkeys([*sampled, *hot, whole.max, whole.min]):
            if len(kernels) < _MAX_COMPILATIONS and not any(g.holds(shapes) for g, _ in kernels):
                kernels.append(self._compile(source, shapes, whole))
        return InductorEngine(source, kernels)

    def _compile(
        self, source: dict[str, Any], shapes: Shapes, whole: Range
    ) -> tuple[Guard, Compiled]:
        from torch._functorch._aot_autograd import autograd_cache
        from torch._inductor.compile_fx import compile_fx  # seconds that a load can do without
        from torch._inductor.exc import OperatorIssue

        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        fakes = []
        for index, (dtype, shape, low, high) in enumerate(
            zip(source["dtypes"], shapes, whole.min, whole.max)
        ):
            varies = [
                DimDynamic.STATIC if a == b else DimDynamic.DYNAMIC for a, b in zip(low, high)
            ]
            example = torch.empty(shape, dtype=dtype, device=self.device)
            context: Any = StatelessSymbolicContext(dynamic_sizes=varies)
            name = ConstantSource(f"input_{index}")
            fakes.append(mode.from_tensor(example, source=name, symbolic_context=context))
        held = [mode.from_tensor(each, static_shapes=True) for each in _weights(source)]
        module = fx.GraphModule({}, _with_weights_as_inputs(source["graph"]))
        try:
            with (
                torch._guards.tracing(torch._guards.TracingContext(mode)),
                functorch_config.patch(bundled_autograd_cache=True),  # which saving needs
                mock.patch.object(autograd_cache, "autograd_cache_key", _unused_key),
                # To log a new op, torch 2.11 prints each path to it. A residual layer doubles them.
                mock.patch.object(
                    OperatorIssue, "operator_str", staticmethod(lambda op, *_: str(op))
                ),
            ):
                compiled: Any = compile_fx(module, [*fakes, *held])
        except Exception as error:  # a compiler with no error class of its own
            raise BuildError(summarize(error)) from error
        return guard_of(fakes, mode.shape_env), compiled


def _unused_key(*_: Any, **__: Any) -> tuple[str, list[str]]:
    """A hit in Torch's cache of graphs would bring kernels back without their guards on sizes."""
    return secrets.token_hex(16), []


def _weights(source: dict[str, Any]) -> list[torch.Tensor]:
    """A scalar may lie on the host, and copying it on each call would prevent a CUDA graph."""
    held = (node.meta["tensor"] for node in source["graph"].nodes if node.op == "get_attr")
    return [tensor.to(source["device"]) for tensor in held]


def _with_weights_as_inputs(source: fx.Graph) -> fx.Graph:
    """So that every compilation shares the weights with the rest of the module."""
    graph = fx.Graph()
    given = [*placeholders(source), *(node for node in source.nodes if node.op == "get_attr")]
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(given)}
    graph.output(tuple(graph.graph_copy(source, copies)))  # type: ignore[arg-type]
    mend(graph)
    for node in graph.nodes:
        node.meta.clear()
    return graph
