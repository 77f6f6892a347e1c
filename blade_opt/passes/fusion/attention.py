"""Moves attention to a tuned kernel. A mask is turned into a bias once, for all layers."""

import math
import operator
from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import (
    arguments,
    aten,
    emit,
    emit_constant,
    is_constant,
    is_random,
    replace,
    value,
)
from blade_opt.ir.sizes import sizes_of
from blade_opt.kernels.attention import BIAS_ALIGNMENT, attention
from blade_opt.passes.fusion.matching import calls_of, is_call, is_dense_along, stands_for, uncopied
from blade_opt.passes.masked_score import masked_score


def fuse_attention(graph: fx.Graph) -> None:
    biases: dict[fx.Node, fx.Node] = {}
    for node in calls_of(graph, aten.scaled_dot_product_attention.default):
        given = arguments(node)
        parts = [uncopied(given[key]) for key in ("query", "key", "value")]
        mask = given["attn_mask"]
        if is_constant(mask) and _masks_nothing(mask.meta["tensor"]):
            mask = None
        if is_random(node) or not is_plain(value(parts), value(mask), given["scale"]):
            continue
        shared = [parts[0], *map(_unrepeated, parts[1:])]
        if all(shared) and is_plain(value(shared), None, None):
            parts = shared
        with graph.inserting_before(node):
            if mask is not None and mask not in biases:
                biases[mask] = emit_bias(graph, node, mask)
            scale = (
                1 / math.sqrt(value(node).shape[-1]) if given["scale"] is None else given["scale"]
            )
            rest = (biases.get(mask), given["is_causal"], scale)
            fused = stands_for(emit(graph, node, attention, *parts, *rest), node)
            result = emit(graph, node, aten.transpose.int, fused, 1, 2)
        replace(node, result)


def _unrepeated(heads: Any) -> Any:
    """The heads of which these are copies, each repeated for a group of queries, or None."""
    wide: Any = heads.args[0] if is_call(heads, aten.reshape) else None
    if not (is_call(wide, aten.expand) and is_call(wide.args[0], aten.unsqueeze)):
        return None
    source, dim = wide.args[0].args
    if dim != 2 or value(source).dim() != 4 or value(wide).dim() != 5:
        return None
    (batch, count, *rest), group = sizes_of(value(source)), sizes_of(value(wide))[2]
    only_groups = sizes_of(value(wide)) == [batch, count, group, *rest]
    merged = sizes_of(value(heads)) == [batch, count * group, *rest]
    return uncopied(source) if only_groups and merged else None


def _masks_nothing(mask: torch.Tensor) -> bool:
    return bool(mask.all() if mask.dtype == torch.bool else not mask.any())


def is_plain(parts: list[torch.Tensor], mask: torch.Tensor | None, scale: object) -> bool:
    query, key, values = map(sizes_of, parts)
    if not (len(query) == len(key) == 4 and key == values and query[0] == key[0]):
        return False
    if not query[3].is_Integer or 0 in (query[1], key[1]) or query[1] % key[1] != 0:
        return False
    fits = mask is None or (mask.dim() == 4 and sizes_of(mask)[3] == key[2])
    return fits and isinstance(scale, float | None)


def emit_bias(graph: fx.Graph, node: fx.Node, mask: fx.Node) -> fx.Node:
    mask, dtype, keys = _unexpanded(mask), value(node).dtype, value(mask).shape[3]
    if value(mask).dtype == torch.bool:
        terms = torch.tensor([0, masked_score(node)], dtype=dtype, device=value(node).device)
        held = [emit_constant(graph, node, term.clone()) for term in terms]
        bias = emit(graph, node, aten.where.self, mask, *held)
    else:
        bias = emit(graph, node, aten.to.dtype, mask, dtype)
    missing = -keys % BIAS_ALIGNMENT if isinstance(keys, int) else _missing(graph, node, mask)
    if missing:
        bias = emit(graph, node, aten.constant_pad_nd.default, bias, [0, missing], -math.inf)
    if is_dense_along(bias, -1):
        return bias
    return emit(graph, node, aten.contiguous.default, bias)  # or each layer would copy it


def _unexpanded(mask: fx.Node) -> fx.Node:
    """The kernels broadcast all but the keys."""
    source: Any = uncopied(mask)
    smaller = sizes_of(value(source.args[0])) if is_call(source, aten.expand) else []
    return _unexpanded(source.args[0]) if smaller[3:] == sizes_of(value(mask))[3:] else source


def _missing(graph: fx.Graph, node: fx.Node, mask: fx.Node) -> fx.Node:
    keys = emit(graph, node, aten.sym_size.int, mask, 3)
    beyond = emit(
        graph, node, operator.mod, emit(graph, node, operator.sub, keys, 1), BIAS_ALIGNMENT
    )
    return emit(graph, node, operator.sub, BIAS_ALIGNMENT - 1, beyond)
