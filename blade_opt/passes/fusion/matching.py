"""What the fusion passes share."""

from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import (
    arguments,
    aten,
    calls_in,
    is_constant,
    op_name,
    packet,
    replace,
    value,
)
from blade_opt.ir.sizes import sizes_of


def calls_of(graph: fx.Graph, *families: Any) -> list[fx.Node]:
    return [node for node in calls_in(graph) if is_call(node, *families)]


def is_call(node: Any, *families: Any) -> bool:
    """Whether the node calls one of these ops, and may be rewritten."""
    called = isinstance(node, fx.Node) and (packet(node) in families or node.target in families)
    return called and not node.meta.get("kept")


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def is_dense_along(node: fx.Node, dim: int) -> bool:
    """At every size. Comparing a symbolic stride would add a guard."""
    return type(step := value(node).stride(dim)) is int and step == 1


def uncopied(node: Any) -> fx.Node:
    """For a kernel that reads a tensor where it lies, or makes its own copy."""
    return uncopied(node.args[0]) if is_call(node, aten.contiguous, aten.clone) else node


def constants(*nodes: Any) -> list[Any] | None:
    """The tensors that the nodes hold, with None passed through; None if any is not constant."""
    if not all(node is None or is_constant(node) for node in nodes):
        return None
    return [node and node.meta["tensor"] for node in nodes]


def convolution_weights(node: fx.Node) -> list[Any] | None:
    """The fixed weight and bias of a plain convolution of a batch of real images."""
    given, made = arguments(node), value(node)
    if given.get("transposed") or made.dim() != 4 or not made.is_floating_point():
        return None
    held = constants(given["weight"], given["bias"])
    return held if held and held[0].dim() == 4 else None


def plain_sum(node: Any) -> tuple[fx.Node, fx.Node] | None:
    """The terms of `a + b`, if it neither broadcasts nor promotes."""
    if not is_call(node, aten.add.Tensor) or node.kwargs or len(node.args) != 2:
        return None
    terms, total = value(node.args), value(node)
    if not all(isinstance(term, torch.Tensor) and term.dtype == total.dtype for term in terms):
        return None
    return node.args if all(sizes_of(term) == sizes_of(total) for term in terms) else None


def activation_of(node: Any) -> str:
    """The kernels' name for what the node computes, if they can end with it."""
    if is_call(node, aten.hardtanh):
        return "relu6" if list(arguments(node).values())[1:] == [0, 6] else ""
    if not is_call(node, aten.relu, aten.silu, aten.gelu, aten.relu6, aten.hardswish):
        return ""
    tanh = packet(node) is aten.gelu and arguments(node)["approximate"] == "tanh"
    return "gelu_tanh" if tanh else packet(node).__name__


def stands_for(fused: fx.Node, *originals: fx.Node) -> fx.Node:
    """Makes the report list the user's ops in place of the fused one."""
    names = [name for node in originals for name in node.meta.get("ops", [op_name(node)])]
    fused.meta.update(op=names[0], ops=names)
    return fused


def absorb(fused: fx.Node, *originals: fx.Node) -> None:
    """Puts `fused` in the place of the last of the nodes that it stands for."""
    replace(originals[-1], stands_for(fused, *originals))
