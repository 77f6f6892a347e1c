"""Whether a graph traced for general sizes also computes one traced for special sizes.

Tracing assumes that a symbolic size is not 1, and adds guards for choices that leave no mark on
the graph. A second trace outside those guards usually gives the same ops. Then the first graph's
engines serve both, and batch 1 needs no second copy of the weights.
"""

import operator
from collections.abc import Hashable
from typing import Any

import sympy
import torch
from torch import fx

from blade_opt.ir.host_ops import laid_out
from blade_opt.ir.nodes import aten, is_scalar, packet, placeholders, tensors_in, value
from blade_opt.ir.sizes import expression, sizes_of
from blade_opt.shape_infer.watching import storage_key

_FIXED_BY_SHAPE = (aten.reshape, aten.reshape_as, aten.expand, aten.expand_as, aten.flatten)
_IDLE_AT_SAME_SHAPE = (*_FIXED_BY_SHAPE, aten.slice, aten.repeat)


def generalizes(general: fx.Graph, special: fx.Graph) -> bool:
    substitution: dict[sympy.Expr, sympy.Expr] = {}
    pairs = [
        pair
        for ours, theirs in zip(placeholders(general), placeholders(special))
        for pair in zip(sizes_of(value(ours)), sizes_of(value(theirs)))
    ]
    for ours, theirs in pairs:
        if ours.is_Symbol:
            substitution.setdefault(ours, theirs)
    if any(ours.xreplace(substitution) != theirs for ours, theirs in pairs):
        return False
    numbers: dict[Hashable, int] = {}
    return _number(general, substitution, numbers) == _number(special, {}, numbers)


def _number(graph: fx.Graph, substitution: dict[Any, Any], numbers: dict[Hashable, int]) -> Any:
    """Numbers the values so that equal numbers mean equal computations. Returns the graph's."""
    keys: dict[fx.Node, Hashable] = {}
    effects: list[Hashable] = []

    def shapes(node: Any) -> Hashable:
        fakes = tensors_in(value(node))
        return tuple(tuple(size.xreplace(substitution) for size in sizes_of(t)) for t in fakes)

    def key(given: Any) -> Hashable:
        if isinstance(given, fx.Node):
            return keys[given]
        if isinstance(given, dict):
            return key(list(given.items()))
        if isinstance(given, list | tuple):
            return tuple(map(key, given))
        return sympy.Integer(given) if type(given) is int else repr(given)

    for node in graph.nodes:
        source = node.args[0] if node.args else None
        if node.op == "output":
            return key(node.args), effects
        if is_scalar(node):
            fake = value(node)
            keys[node] = key(fake) if type(fake) is int else expression(fake).xreplace(substitution)
        elif _copies(node) or (
            packet(node) in _IDLE_AT_SAME_SHAPE and shapes(node) == shapes(source)
        ):
            keys[node] = key(source)
        else:
            if node.op == "get_attr":
                what = _weight(node)
            elif packet(node) in _FIXED_BY_SHAPE:
                what = (packet(node) in (aten.expand, aten.expand_as), key(source))
            else:
                what = (node.target, key(node.args), key(node.kwargs))
            keys[node] = ("value", numbers.setdefault((what, shapes(node)), len(numbers)))
            if (
                not node.users
                and node.op == "call_function"
                and node.target is not operator.getitem
            ):
                effects.append(keys[node])
    raise AssertionError("a graph ends with its output")


def _copies(node: fx.Node) -> bool:
    return node.target is laid_out or packet(node) in (aten.contiguous, aten.clone)


def _weight(node: fx.Node) -> Hashable:
    tensor: torch.Tensor = node.meta["tensor"]
    if node.meta["owned"]:
        return storage_key(tensor), tensor.storage_offset(), tensor.stride(), tensor.dtype
    return tensor.dtype, tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
