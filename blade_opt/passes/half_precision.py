"""Runs an fp32 graph in fp16 or bf16 wherever the samples show that to be safe.

Products go first, since they gain most. Other ops follow only if an input is already narrow and
they are known to be well-conditioned; sums of squares, divisions and the like stay in fp32.
"""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from blade_opt.ir.nodes import (
    aten,
    calls_in,
    emit,
    families,
    may_alias,
    packet,
    remove_dead,
    tensors_in,
    value,
)
from blade_opt.ir.program import call_target, interpret
from blade_opt.passes.fold_constants import fold_constants

HEADROOM = 4  # unseen inputs may be this much larger than any sample
PRODUCTS = families(
    "linear addmm mm bmm matmul baddbmm einsum conv1d conv2d conv3d convolution conv_transpose2d "
    "scaled_dot_product_attention"
)
_FOLLOWERS = families(
    "add sub mul relu relu6 hardtanh gelu silu hardswish hardsigmoid leaky_relu sigmoid tanh "
    "layer_norm batch_norm softmax max_pool2d avg_pool2d adaptive_avg_pool2d cat stack clone pad "
    "upsample_nearest2d upsample_bilinear2d"
)
# Ops that take each float input in whatever dtype it has. Whoever defines one adds it here.
TAKE_ANY_FLOAT: set[Any] = set()


def _is_wide(node: fx.Node) -> bool:
    return any(fake.dtype == torch.float32 for fake in tensors_in(value(node)))


def overflowing(graph: fx.Graph, samples: Sequence[Any], dtype: torch.dtype) -> set[fx.Node]:
    """The nodes that read or make a value too large, or only values too small, for `dtype`."""
    limits, risky = torch.finfo(dtype), set()

    def step(node: fx.Node, args: Any, kwargs: Any) -> Any:
        result = call_target(node, args, kwargs)
        # An attention mask is huge on purpose, and means the same when it saturates.
        read = args[:3] if packet(node) is aten.scaled_dot_product_attention else args
        for tensor in tensors_in((read, result)):
            if tensor.dtype == torch.float32 and tensor.numel() and not may_alias(node):
                largest = tensor.nan_to_num(0, 0, 0).abs_().max().item()
                if largest * HEADROOM > limits.max or 0 < largest < limits.tiny * HEADROOM:
                    risky.add(node)
        return result

    for sample in samples:
        interpret(graph, sample, step)
    return risky


def candidates(graph: fx.Graph) -> list[fx.Node]:
    wide = (node for node in calls_in(graph) if _is_wide(node) and not node.meta.get("kept"))
    return [node for node in wide if packet(node) in PRODUCTS]


def lower(
    source: fx.Graph,
    dtype: torch.dtype,
    products: Collection[fx.Node],
    risky: Collection[fx.Node] | None,
) -> fx.Graph:
    """A graph with `products` in `dtype`. Unless `risky` is None, ops outside it may follow."""
    graph = fx.Graph()
    made: dict[fx.Node, fx.Node] = {}
    cast: dict[tuple[fx.Node, torch.dtype], fx.Node] = {}
    narrow: set[fx.Node] = set()

    def read(node: fx.Node, wanted: torch.dtype) -> fx.Node:
        now = made[node]
        if (
            not _is_wide(node)
            or not isinstance(value(now), torch.Tensor)
            or value(now).dtype == wanted
        ):
            return now
        if (node, wanted) not in cast:
            cast[node, wanted] = emit(graph, node, aten.to.dtype, now, wanted)
            cast[node, wanted].meta["cast"] = True
        return cast[node, wanted]

    def follows(node: fx.Node) -> bool:
        if not narrow.intersection(node.all_input_nodes) or not _is_wide(node):
            return False
        if node.target is operator.getitem or (may_alias(node) and packet(node) is not aten.to):
            return node.target is not aten.view.dtype and not node.meta.get("kept")
        allowed = risky is not None and node not in risky and not node.meta.get("kept")
        return allowed and packet(node) in _FOLLOWERS

    for node in source.nodes:
        if node.target in TAKE_ANY_FLOAT:
            args, kwargs = map_arg((node.args, node.kwargs), made.__getitem__)
            made[node] = emit(graph, node, node.target, *args, **kwargs)
            narrow.update([node] if _is_wide(node) and not _is_wide(made[node]) else [])
        elif node in products or (node.op == "call_function" and follows(node)):
            args, kwargs = map_arg((node.args, node.kwargs), lambda given: read(given, dtype))
            if packet(node) is aten.scaled_dot_product_attention and _has_wide_mask(node):
                args = (*args[:3], _saturated(graph, made[node.args[3]], dtype), *args[4:])
            made[node] = emit(graph, node, node.target, *args, **kwargs)
            narrow.add(node)
        else:
            made[node] = graph.node_copy(node, lambda given: read(given, torch.float32))
    remove_dead(graph)
    fold_constants(graph, keep=lambda node: not node.meta.get("cast"))
    return graph


def _has_wide_mask(node: fx.Node) -> bool:
    return len(node.args) > 3 and isinstance(node.args[3], fx.Node) and _is_wide(node.args[3])


def _saturated(graph: fx.Graph, mask: fx.Node, dtype: torch.dtype) -> fx.Node:
    """A very negative term stays finite, as it was; only -inf makes a whole row zero."""
    if "saturated" not in mask.meta or mask.meta["saturated"].graph is not graph:
        floor = emit(graph, mask, aten.clamp.default, mask, torch.finfo(dtype).min / 2)
        never = emit(graph, mask, aten.eq.Scalar, mask, -torch.inf)
        kept = emit(graph, mask, aten.where.self, never, mask, floor)
        mask.meta["saturated"] = emit(graph, mask, aten.to.dtype, kept, dtype)
    return mask.meta["saturated"]
