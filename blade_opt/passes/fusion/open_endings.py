"""Takes endings out of products again, where a compiler will make a pass over the result anyway.

A library's product needs a pass of its own for its ending, which the compiler could not join to
the next. The product alone is never slower.
"""

from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, copy_graph, emit, families, packet, replace
from blade_opt.kernels.convolutions import conv
from blade_opt.kernels.products import linear
from blade_opt.kernels.tiles import GATED
from blade_opt.passes.fusion.matching import calls_of

_ALSO_COMPILED = families("cat batch_norm group_norm mean sum to leaky_relu hardsigmoid prelu")


def with_open_endings(source: fx.Graph) -> fx.Graph:
    graph = copy_graph(source)
    for node in calls_of(graph, conv, linear):
        given = arguments(node)
        whole = given.get("factors") or given["activation"].startswith(GATED)
        if not whole and all(map(_is_compiled, node.users)):
            with graph.inserting_before(node):
                replace(node, _step_by_step(graph, node, given))
    return graph


def _is_compiled(node: fx.Node) -> bool:
    return packet(node) in _ALSO_COMPILED or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _step_by_step(graph: fx.Graph, node: fx.Node, given: dict[str, Any]) -> fx.Node:
    terms, activation = [given["residual"]], given["activation"]
    given.update(residual=None, activation="")
    if node.target is conv and given["bias"] is not None:  # cuBLAS adds a bias for nothing
        terms.insert(0, emit(graph, node, aten.reshape.default, given["bias"], [-1, 1, 1]))
        given["bias"] = None
    made = emit(graph, node, node.target, *given.values())  # type: ignore[arg-type]
    for term in filter(None, terms):
        made = emit(graph, node, aten.add.Tensor, made, term)
    if activation == "gelu_tanh":
        return emit(graph, node, aten.gelu.default, made, approximate="tanh")
    return emit(graph, node, getattr(aten, activation).default, made) if activation else made
