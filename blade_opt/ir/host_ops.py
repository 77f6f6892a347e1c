"""The few calls other than ATen ops that passes put in a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import origin, value


def dim_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dimensions from the widest stride to the narrowest. Works on fake tensors too."""
    strides = [
        stride if isinstance(stride, int) else stride.node.hint for stride in tensor.stride()
    ]
    identity = tuple(range(tensor.dim()))
    if None in strides or 0 in strides:
        return identity
    sizes = [size if isinstance(size, int) else 2 for size in tensor.shape]
    # The stride of a dimension of size 1 means nothing, so such a dimension keeps its place.
    ordered = iter(sorted((d for d in identity if sizes[d] != 1), key=lambda d: -strides[d]))
    return tuple(d if sizes[d] == 1 else next(ordered) for d in identity)


def laid_out(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """`tensor`, dense in the given order of dimensions, copied only if it must be."""
    permuted = tensor.permute(*order) if order else tensor
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([list(order).index(d) for d in range(len(order))])


def emit_layout(graph: fx.Graph, like: fx.Node, source: fx.Node) -> fx.Node:
    """Adds a node that gives `source` the order of dimensions that `like` was traced with."""
    node = graph.call_function(laid_out, (source, dim_order(value(like))))
    node.meta.update(val=value(like), origin=origin(like), plumbing=True)
    return node


def size_carrier(size: int, device: torch.device) -> torch.Tensor:
    """Brings a size into an engine as the length of a tensor whose content is never read."""
    return torch.empty(size, dtype=torch.bool, device=device)


def find_op(name: str) -> Any:
    """The overload that `str(op)` names."""
    namespace, op, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), op), overload)


def on_copies(op: str, written: Sequence[str], arguments: dict[str, Any]) -> list[Any]:
    """Runs an op that writes on copies of its targets. Returns the copies, then its result."""
    copies = {name: arguments[name].clone() for name in written}
    return [*copies.values(), find_op(op)(**{**arguments, **copies})]
