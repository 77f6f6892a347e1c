"""Running a region's graph in Torch."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from torch import fx
from torch.fx.node import map_arg

from blade_opt.ir.nodes import placeholders

Program = Callable[..., Sequence[Any]]
Step = Callable[[fx.Node, tuple[Any, ...], dict[str, Any]], Any]


def held_by(graph: fx.Graph) -> dict[str, Any]:
    """What each `get_attr` node stands for."""
    return {str(node.target): node.meta["tensor"] for node in graph.find_nodes(op="get_attr")}


def compile_graph(graph: fx.Graph) -> Program:
    """The graph as a plain function, without the cost of calling an `nn.Module`."""
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(code.src, scope)
    # Popped, so that no cycle keeps the weights alive.
    return scope.pop("forward").__get__(SimpleNamespace(**held_by(graph)))


def call_target(node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return node.target(*args, **kwargs)  # type: ignore[operator]


def interpret(graph: fx.Graph, inputs: Sequence[Any], step: Step = call_target) -> list[Any]:
    """Runs the graph one node at a time through `step`, freeing values after their last use."""
    values = dict(zip(placeholders(graph), inputs, strict=True))
    last_user = {used: node for node in graph.nodes for used in node.all_input_nodes}
    for node in graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return list(args[0])
        if node.op == "get_attr":
            values[node] = node.meta["tensor"]
        elif node.op == "call_function":
            values[node] = step(node, args, dict(kwargs))
        for used in node.all_input_nodes:
            if last_user[used] is node:
                del values[used]
    raise AssertionError("a graph ends with its output")


def values_at(graph: fx.Graph, inputs: Sequence[Any], wanted: Sequence[fx.Node]) -> list[Any]:
    """What the wanted nodes hold when the graph runs on `inputs`."""
    prefix = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    needed = set(wanted)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    for node in graph.nodes:
        if node in needed or node.op == "placeholder":
            copies[node] = prefix.node_copy(node, copies.__getitem__)
    prefix.output([copies[node] for node in wanted])
    return interpret(prefix, inputs)
