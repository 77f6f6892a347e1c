"""Questions about one node of a region, and the way to add one.

Every node carries `meta["val"]`, a fake value with symbolic sizes, and `meta["origin"]`. A
`get_attr` node holds its tensor in `meta["tensor"]`, so a graph needs no module beside it.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from blade_opt.plan import Origin

aten = torch.ops.aten
SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float, bool)


def value(node: Any) -> Any:
    """The fake value of a node. Any other argument stands for itself."""
    return map_arg(node, lambda each: each.meta.get("val"))


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def origin(node: fx.Node) -> Origin:
    return node.meta.get("origin", Origin())


def packet(node: Any) -> Any:
    """The op that a node calls, whatever the overload; None for anything else."""
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def families(names: str) -> frozenset[Any]:
    """The ATen ops with these names, to compare with `packet`."""
    return frozenset(getattr(aten, name) for name in names.split())


def op_name(node: fx.Node) -> str:
    """The op as the user knows it, such as `aten::gelu`."""
    if isinstance(node.target, OpOverload):
        return node.meta.get("op", node.target._schema.name)
    return node.meta.get("op", getattr(node.target, "__name__", str(node.target)))


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    assert isinstance(node.target, OpOverload)
    return {
        declared.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(declared.name, declared.default_value)
        for index, declared in enumerate(node.target._schema.arguments)
    }


def calls_in(graph: fx.Graph) -> Iterator[fx.Node]:
    return (node for node in graph.nodes if node.op == "call_function")


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="placeholder"))


def results(graph: fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def is_constant(node: Any) -> bool:
    """A weight, unlike a buffer that calls write to."""
    return isinstance(node, fx.Node) and node.op == "get_attr" and not node.meta.get("state")


def is_scalar(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SCALARS)


def may_alias(node: fx.Node) -> bool:
    """Whether the result is, or for some strides would be, a view of the first argument."""
    if node.target is operator.getitem:
        return may_alias(node.args[0])  # type: ignore[arg-type]
    return isinstance(node.target, OpOverload) and node.target.is_view


def written_arguments(node: fx.Node) -> list[str]:
    if not isinstance(node.target, OpOverload):
        return []
    given = arguments(node)
    declared = node.target._schema.arguments
    return [each.name for each in declared if each.is_write and given[each.name] is not None]


def is_computing(node: fx.Node) -> bool:
    """Whether the node works on tensor data, unlike views, size arithmetic and assertions."""
    if node.op != "call_function" or node.target is operator.getitem or node.meta.get("plumbing"):
        return False
    if packet(node) in (aten.to, aten.type_as):
        return True
    return not may_alias(node) and (reads_data(node) or bool(tensors_in(value(node))))


def reads_data(node: fx.Node) -> bool:
    """Whether the node yields a size or scalar that only the data can tell."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if is_scalar(node):
        on_tensors = bool(tensors_in(value(node.all_input_nodes)))
        return on_tensors and packet(node) not in (aten.sym_size, aten.sym_numel)
    made = free_unbacked_symbols(tensors_in(value(node)))
    known = [v for v in tree_leaves(value(node.all_input_nodes)) if v is not None]
    return bool(node.meta.get("unbacked_bindings")) or bool(
        made and made - free_unbacked_symbols(known)
    )


def is_random(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded not in tags:
        return bool(node.meta.get("random"))
    given = arguments(node)
    switches = [given[key] for key in ("train", "training", "dropout", "dropout_p") if key in given]
    return all(switch is None or switch for switch in switches)


def emit(
    graph: fx.Graph, like: fx.Node, target: Callable[..., Any], *args: Any, **kwargs: Any
) -> fx.Node:
    """Adds a call at the graph's insertion point, with its fake value and the origin of `like`."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = value(args), value(kwargs)
    with (
        detect_fake_mode(tensors_in((fake_args, value(like)))) or nullcontext(),
        enable_python_dispatcher(),
    ):
        node.meta.update(val=target(*fake_args, **fake_kwargs), origin=origin(like))
    return node


def emit_constant(graph: fx.Graph, like: fx.Node, tensor: torch.Tensor) -> fx.Node:
    """Adds a weight at the graph's insertion point."""
    node = graph.create_node("get_attr", f"{like.name}_constant")
    node.target = node.name
    mode = detect_fake_mode(tensors_in(value(like)))
    assert mode is not None
    with mode:
        fake = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
    node.meta.update(val=fake, tensor=tensor, origin=origin(like))
    return node


def replace(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def has_effect(node: fx.Node) -> bool:
    """Whether the node must run even if nothing reads its result."""
    if node.op != "call_function":
        return node.op != "get_attr"
    foreign = isinstance(node.target, OpOverload) and node.target.namespace not in PURE_NAMESPACES
    asserts = not tree_leaves(value(node)) or value(node) is None
    return foreign or asserts or is_random(node) or bool(node.meta.get("write"))


PURE_NAMESPACES = ("aten", "prims", "torchvision", "blade_opt")


def remove_dead(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and not has_effect(node):
            graph.erase_node(node)


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """A graph that may be rewritten. Weights and fake values are shared."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy
