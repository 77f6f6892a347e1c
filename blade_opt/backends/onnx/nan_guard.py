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
from blade_opt.kernels.recurrent import recurrent

_LINEAR_AND_SMOOTH = families(
    "conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d conv_transpose3d "
    "linear matmul mm bmm addmm einsum batch_norm layer_norm rms_norm add sub rsub mul neg abs "
    "sum mean cumsum cat stack clone copy to pad constant_pad_nd embedding index index_put "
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


_EXTREMES = families("amax amin max min argmax argmin")


def _masked_source(node: fx.Node) -> fx.Node | None:
    """The `x` of `x.masked_fill(mask, -inf).amax()`, which is exact for all but a NaN in `x`."""
    fill: Any = node.args[0] if packet(node) in _EXTREMES else None
    if packet(fill) is not aten.masked_fill or len(node.all_input_nodes) > 1:
        return None
    return fill.args[0] if fill.args[2] in (math.inf, -math.inf) else None


def _sources(node: fx.Node) -> list[Any]:
    """The inputs that must be finite, which a mask need not be."""
    if packet(node) is aten.scaled_dot_product_attention:
        return list(node.args[:3])
    return [masked] if (masked := _masked_source(node)) else node.all_input_nodes


def _needs_guard(node: fx.Node) -> bool:
    if not is_computing(node) or node.target is recurrent:
        return False
    return packet(node) not in _FAITHFUL or bool(node.kwargs.get("rounding_mode"))


def _keeps_finite(node: fx.Node) -> bool:
    if node.target is operator.getitem or may_alias(node):
        return True
    if _masked_source(node):
        return False
    numbers = [arg for arg in node.args if isinstance(arg, float)]
    if not all(map(math.isfinite, numbers)):
        return False
    by_number = packet(node) is aten.div and isinstance(node.args[1], int | float)
    whole_power = packet(node) is aten.pow and node.args[1] in (2, 3)
    return packet(node) in _KEEP_FINITE or whole_power or (by_number and bool(node.args[1]))


def with_nan_guard(graph: fx.Graph) -> fx.Graph | None:
    """The graph with the sum as one more output, or None if it needs no guard."""
    graph = copy_graph(graph)
    upstream: set[fx.Node] = set()
    for node in reversed(list(calls_in(graph))):
        if _needs_guard(node) or (node in upstream and _keeps_finite(node)):
            upstream.update(filter(_holds_floats, _sources(node)))
    watched = [node for node in graph.nodes if node in upstream and _may_start_one(node)]
    if not watched:
        return None
    output = graph.output_node()
    with graph.inserting_before(output):
        sums = [emit(graph, node, aten.sum.default, node, dtype=torch.float32) for node in watched]
        total = sums[0]
        for each in sums[1:]:
            total = emit(graph, each, aten.add.Tensor, total, each)
    output.args = ([*results(graph), total],)
    return graph


def _holds_floats(node: fx.Node) -> bool:
    """An infinity ends at a cast to integers or bools, as in a mask or a table of distances."""
    return any(fake.is_floating_point() for fake in tensors_in(value(node)))


def _may_start_one(node: fx.Node) -> bool:
    fake = value(node)
    if not isinstance(fake, torch.Tensor) or not fake.is_floating_point():
        return False
    if node.op == "get_attr":
        return bool(node.meta["tensor"].isnan().any())
    picked = node.args[0] if node.target is operator.getitem else node
    return node.op == "placeholder" or not _keeps_finite(picked)  # type: ignore[arg-type]
