"""A guard for ops that may treat NaN or infinity unlike Torch, such as `max_pool2d` and `argmax`.

Rewriting those ops would slow every call. Instead the engine also returns a sum over each place
where such a value could start on its way to one; if that sum is not finite, Torch runs.
"""

import math
import operator
from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import (
    arguments,
    aten,
    calls_in,
    copy_graph,
    emit,
    families,
    is_computing,
    may_alias,
    packet,
    results,
    tensors_in,
    value,
)
from blade_opt.kernels.recurrent import RECURRENT

_LINEAR_AND_SMOOTH = families(
    "conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d "
    "linear matmul mm bmm addmm baddbmm einsum batch_norm layer_norm rms_norm add sub rsub mul "
    "neg abs sum mean cumsum cat stack clone copy to pad constant_pad_nd embedding index index_put "
    "index_select gather repeat roll flip tril triu where masked_fill sigmoid tanh gelu silu "
    "leaky_relu sin cos erf avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d "
    "adaptive_avg_pool2d upsample_nearest2d slice_scatter select_scatter"
)
# These treat NaN and infinity as Torch does. Every other op is guarded.
_FAITHFUL = _LINEAR_AND_SMOOTH | families(
    "div exp log sqrt rsqrt pow square reciprocal softmax log_softmax "
    "eq ne lt le gt ge isnan isinf isfinite zeros_like ones_like full_like new_zeros new_ones "
    "new_full fill logical_not logical_and logical_or logical_xor"
)
# Given finite values of ordinary size, these give finite values.
_KEEP_FINITE = _LINEAR_AND_SMOOTH | families(
    "amax amin max min maximum minimum topk sort max_pool1d max_pool2d max_pool3d relu relu6 "
    "hardtanh clamp clip clamp_min clamp_max hardsigmoid hardswish group_norm upsample_bilinear2d "
    "pixel_shuffle square scaled_dot_product_attention"
)

# These differ on a NaN alone, so they may read scores that a mask has set to an infinity.
_ORDERING = families("amax amin max min argmax argmin topk sort logsumexp")


def _masked(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that may hold an infinity which the model itself put there."""
    masked: set[fx.Node] = set()
    for node in filter(_holds_floats, calls_in(graph)):
        passed_on = _keeps_finite(node) or packet(node) in (aten.log_softmax, aten.logsumexp)
        if _writes_infinity(node) or (passed_on and masked.intersection(_sources(node))):
            masked.add(node)
    return masked


def _writes_infinity(node: fx.Node) -> bool:
    return not all(math.isfinite(arg) for arg in node.args if isinstance(arg, float))


def _sources(node: fx.Node) -> list[Any]:
    """The inputs that must be finite, which attention's mask need not be."""
    attends = packet(node) is aten.scaled_dot_product_attention
    return list(filter(_holds_floats, node.args[:3] if attends else node.all_input_nodes))  # type: ignore[arg-type]


def _added_mask(node: fx.Node) -> fx.Node | None:
    """Attention's mask of floats, which may hold minus infinity but nothing else that is rare."""
    attends = packet(node) is aten.scaled_dot_product_attention
    mask = arguments(node)["attn_mask"] if attends else None
    return mask if mask and _holds_floats(mask) else None


def _needs_guard(node: fx.Node) -> bool:
    if not is_computing(node):
        return False
    return packet(node) not in _FAITHFUL or bool(node.kwargs.get("rounding_mode"))


def _keeps_finite(node: fx.Node) -> bool:
    if node.target in (operator.getitem, *RECURRENT) or may_alias(node):
        return True
    if _writes_infinity(node):
        return False
    by_number = packet(node) is aten.div and isinstance(node.args[1], int | float)
    whole_power = packet(node) is aten.pow and node.args[1] in (2, 3)
    return packet(node) in _KEEP_FINITE or whole_power or (by_number and bool(node.args[1]))


def with_nan_guard(graph: fx.Graph) -> fx.Graph | None:
    """The graph with the sum as one more output, or None if it needs no guard."""
    graph = copy_graph(graph)
    masked, upstream = _masked(graph), set()
    scores: list[fx.Node] = []  # which may be infinite, but not NaN
    for node in reversed(list(calls_in(graph))):
        if packet(node) in _ORDERING and masked.issuperset(_sources(node)):
            scores += _sources(node)
        elif _needs_guard(node) or (
            node in upstream and node not in masked and _keeps_finite(node)
        ):
            upstream.update(_sources(node))
    watched = [n for n in graph.nodes if n in upstream and _may_start_one(n, n in masked)]
    masks = dict.fromkeys(filter(None, map(_added_mask, calls_in(graph))))
    if not (watched or scores or masks):
        return None
    output = graph.output_node()
    with graph.inserting_before(output):
        for node in dict.fromkeys(scores):
            spoiled = emit(graph, node, aten.isnan.default, node)
            watched.append(emit(graph, node, aten.where.ScalarOther, spoiled, node, 0.0))
        for node in masks:
            lowering = emit(graph, node, aten.lt.Scalar, node, 0)
            watched.append(emit(graph, node, aten.where.ScalarSelf, lowering, 0.0, node))
        sums = [emit(graph, node, aten.sum.default, node, dtype=torch.float32) for node in watched]
        total = sums[0]
        for each in sums[1:]:
            total = emit(graph, each, aten.add.Tensor, total, each)
    output.args = ([*results(graph), total],)
    return graph


def _holds_floats(node: fx.Node) -> bool:
    """An infinity ends at a cast to integers or bools, as in a mask or a table of distances."""
    return any(fake.is_floating_point() for fake in tensors_in(value(node)))


def _may_start_one(node: fx.Node, is_masked: bool) -> bool:
    fake = value(node)
    if not isinstance(fake, torch.Tensor) or not fake.is_floating_point():
        return False
    if node.op == "get_attr":
        return bool(node.meta["tensor"].isnan().any())
    picked = node.args[0] if node.target is operator.getitem else node
    return is_masked or node.op == "placeholder" or not _keeps_finite(picked)  # type: ignore[arg-type]
