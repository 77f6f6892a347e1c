"""Tracing a function on one call into a region's graph, with `torch.export`."""

import inspect
import io
import operator
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch._guards import detect_fake_mode
from torch.export.graph_signature import InputKind
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from blade_opt.calls import Call
from blade_opt.capture.crops import guard_crops_that_matter
from blade_opt.capture.state import PythonState, host_random_state
from blade_opt.capture.substitutes import substitutes
from blade_opt.errors import summarize
from blade_opt.ir.guards import Guard, guard_of
from blade_opt.ir.nodes import is_random, placeholders, value
from blade_opt.kernels.recurrent import RECURRENT
from blade_opt.plan import Origin
from blade_opt.runtime.lazy_state import Attribute
from blade_opt.shape_infer.probing import Place
from blade_opt.shape_infer.watching import storage_key
from blade_opt.structure import Structure, opaque_type, split

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", "<")
_LAYERS = str(Path(torch.__file__).parent / "nn" / "modules")
_INLINED = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


class CaptureError(Exception):
    """The function cannot be expressed as one graph. `origin` is where tracing stopped."""

    def __init__(self, cause: str, origin: Origin | None = None) -> None:
        super().__init__(cause)
        self.origin = origin


@dataclass
class Subject:
    """A module whose `forward` is to be captured."""

    name: str
    module: nn.Module  # holds every weight and all state that it uses
    locate: Callable[[FrameType | None], Origin]
    caches: Collection[Attribute] = ()


@dataclass
class Traced:
    graph: fx.Graph  # takes the call's leaves, and returns the result's
    output: Structure
    guard: Guard
    env: ShapeEnv | None
    uses_autocast: bool
    reads_strides: bool


def python_locator(paths: dict[int, str], outer: str) -> Callable[[FrameType | None], Origin]:
    """Finds the user's line and enclosing modules on the stack. `paths` is keyed by module id."""

    def locate(frame: FrameType | None) -> Origin:
        source = layer = ""
        modules = []
        while frame is not None and frame.f_code is not _Flat.forward.__code__:
            file = frame.f_code.co_filename
            if not source and not file.startswith(_LIBRARIES):
                source = f"{Path(file).name}:{frame.f_lineno}"
            elif not layer and file.startswith(_LAYERS):
                layer = f"{Path(file).name}:{frame.f_lineno}"
            if frame.f_code.co_name == "_call_impl":
                modules.append(paths.get(id(frame.f_locals["self"])))
            frame = frame.f_back
        return Origin(source or layer, tuple(filter(None, [outer, *reversed(modules)])))

    return locate


def definition_of(module: nn.Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}" if code else ""


class _Flat(nn.Module):
    """The subject with flat inputs and outputs, which also checks that tracing misses nothing."""

    def __init__(self, subject: Subject, call: Call, found: dict[str, Any]) -> None:
        super().__init__()
        self.module = subject.module
        self.trace = lambda leaves: _trace(subject, call.with_leaves(leaves), found)

    def forward(self, leaves: list[Any]) -> list[Any]:
        return self.trace(leaves)


def _trace(subject: Subject, call: Call, found: dict[str, Any]) -> list[Any]:
    named = call.named()
    state, drawn = PythonState(subject.module.modules()), host_random_state()
    try:
        with _stamping_origins(subject), substitutes(subject.module) as watcher:
            result = call.apply(subject.module.forward, named)
        found.update(reads_strides=watcher.reads_strides, reseeds=watcher.reseeds)
        if state.moved(apart_from=subject.caches):
            raise CaptureError("it changes Python state, which a graph would freeze")
    finally:
        state.restore()
    if host_random_state() != drawn:
        raise CaptureError("it draws random numbers in Python, which a graph would freeze")
    structure, leaves = split(named)
    if structure != call.structure or not all(map(operator.is_, leaves, call.leaves)):
        raise CaptureError("it changes a container that it was given")
    found["output"], leaves = split(result)
    if kind := opaque_type(found["output"]):
        raise CaptureError(f"it returns a {kind.__name__}, which cannot be rebuilt")
    if _containers_in(result) & _containers_in(list(named.values())):
        raise CaptureError("it returns a container that it was given")
    return leaves


def _containers_in(nested: Any) -> set[int]:
    if isinstance(nested, dict):
        nested, own = list(nested.values()), {id(nested)}
    elif isinstance(nested, list | tuple):
        own = {id(nested)} if isinstance(nested, list) else set()
    else:
        return {id(nested)} if split(nested)[0][0] == "object" else set()
    return own.union(*map(_containers_in, nested))


@contextmanager
def _stamping_origins(subject: Subject) -> Iterator[None]:
    """Export's own stack traces leave out helper functions, and know nothing of TorchScript."""
    mode = get_proxy_mode()
    assert mode is not None
    create_node = mode.tracer.create_node

    def stamped(*args: Any, **kwargs: Any) -> fx.Node:
        node = create_node(*args, **kwargs)
        node.meta["custom"] = {"origin": subject.locate(sys._getframe())}
        return node

    mode.tracer.create_node = stamped  # type: ignore[method-assign]
    try:
        yield
    finally:
        del mode.tracer.create_node


def export(subject: Subject, call: Call, dynamic: Collection[Place], state: set[int]) -> Traced:
    """Traces with the `dynamic` sizes symbolic. `state` names storages that are not constant."""
    if kind := opaque_type(call.structure):
        raise CaptureError(f"it takes a {kind.__name__}, which cannot be guarded")
    leaves: list[Any] = []
    marks: list[Any] = []
    for index, (leaf, shape) in enumerate(zip(call.leaves, call.shapes)):
        # A traced size is assumed to be 2 or more, so sizes 0 and 1 get traces of their own.
        dims = [d for d, size in enumerate(shape) if (index, d) in dynamic and size > 1]
        if isinstance(leaf, int):
            leaves.append(leaf)
            marks.append(torch.export.Dim.AUTO if dims else None)
        elif leaf.layout != torch.strided or leaf.is_quantized:
            raise CaptureError("it takes a sparse or quantized tensor")
        else:
            leaves.append(torch.empty_like(leaf))
            marks.append(dict.fromkeys(dims, torch.export.Dim.AUTO))
    found: dict[str, Any] = {}
    flat, seed = _Flat(subject, call, found), torch.initial_seed()
    try:
        with redirect_stderr(io.StringIO()):  # on failure, export prints the graph so far
            program = torch.export.export(flat, (leaves,), dynamic_shapes=(marks,), strict=False)
    except CaptureError:
        raise
    except Exception as error:  # tracing runs the user's code, which may raise anything
        raise CaptureError(summarize(error), _where(error, subject)) from error
    graph, uses_autocast = _region_graph(program, flat, state)
    if torch.initial_seed() != seed or (found["reseeds"] and any(map(is_random, graph.nodes))):
        raise CaptureError("it seeds Torch's generator, which a graph would leave out")
    for node, leaf, name in zip(placeholders(graph), leaves, call.names):
        node.meta.setdefault("val", leaf)
        node.meta["label"] = name
    guard_crops_that_matter(graph, found["reads_strides"])
    fakes = value(placeholders(graph))
    mode = detect_fake_mode([value(node) for node in graph.nodes])
    env = mode.shape_env if mode else None
    uses_autocast |= bool(call.autocast)
    return Traced(
        graph, found["output"], guard_of(fakes, env), env, uses_autocast, found["reads_strides"]
    )


def _where(error: BaseException, subject: Subject) -> Origin:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return subject.locate(trace.tb_frame if trace else None)


def _region_graph(
    program: torch.export.ExportedProgram, flat: nn.Module, state: set[int]
) -> tuple[fx.Graph, bool]:
    """The exported graph with weights held by their nodes, and with mode blocks inlined."""
    graph = fx.Graph()
    inputs = []
    owned = set(map(storage_key, PythonState(flat.modules()).tensors))
    for spec, node in zip(program.graph_signature.input_specs, placeholders(program.graph)):
        if spec.kind == InputKind.USER_INPUT:
            new = graph.placeholder(f"input_{len(placeholders(graph))}")
        else:
            tensor = program.state_dict.get(spec.target, program.constants.get(spec.target))
            if not isinstance(tensor, torch.Tensor):
                raise CaptureError("it uses a custom object")
            new = graph.create_node("get_attr", node.name)
            new.meta["state"] = storage_key(tensor) in state
            # A tensor from a global or a closure is not part of the snapshot yet.
            new.meta["owned"] = storage_key(tensor) in owned
            new.meta["tensor"] = tensor.detach() if new.meta["owned"] else tensor.detach().clone()
        if node.meta.get("val") is not None:
            new.meta["val"] = node.meta["val"]
        inputs.append(new)
    blocks: list[str] = []
    graph.output(_inline(graph, program.graph_module, inputs, blocks))
    return graph, "wrap_with_autocast" in blocks


def _inline(graph: fx.Graph, module: fx.GraphModule, inputs: Any, blocks: list[str]) -> list[Any]:
    values: dict[fx.Node, Any] = dict(zip(placeholders(module.graph), inputs))
    for node in module.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        name = getattr(node.target, "__name__", "")
        if node.op == "output":
            return list(args[0])
        if node.op == "get_attr":
            values[node] = getattr(module, node.target)
        elif name in _INLINED:
            blocks.append(name)
            start = next(i for i, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
            values[node] = _inline(graph, args[start], args[start + 1 :], blocks)
        elif isinstance(node.target, torch._ops.HigherOrderOperator):
            raise CaptureError(f"it uses the control-flow op {name}")
        elif node.target is operator.getitem and isinstance(args[0], list):
            values[node] = args[0][args[1]]
        elif node.op == "call_function":
            values[node] = new = graph.call_function(node.target, args, dict(kwargs))
            new.meta = {key: node.meta.get(key) for key in ("val", "unbacked_bindings")}
            new.meta["origin"] = node.meta.get("custom", {}).get("origin", Origin())
            new.meta.update({"op": f"aten::{args[0]}"} if node.target in RECURRENT else {})
    raise AssertionError("a graph ends with its output")
