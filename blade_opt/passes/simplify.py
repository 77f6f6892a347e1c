"""Brings a functional graph to one spelling, which later passes can match and reorder.

Drops ops that return their input, turns `view` into `reshape` so that no op depends on the strides
that an engine gives it, names sizes by value where they are known, and drops the assertions that
the guard on the inputs already makes. The epilogue, which gives outputs their aliasing, is left.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.fx.node import map_arg

from blade_opt.ir.host_ops import emit_layout
from blade_opt.ir.nodes import (
    arguments,
    aten,
    calls_in,
    is_random,
    is_scalar,
    packet,
    remove_dead,
    replace,
    value,
)
from blade_opt.ir.sizes import expression, sizes_of
from blade_opt.shape_infer.watching import storage_key

_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_CASTS = (aten.to, aten.type_as)
_RESIZING = (aten.slice, aten.expand, aten.reshape, aten.view)
_RESPELLED = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
    aten.lift_fresh_copy.default: aten.clone.default,
}
_STRIDE_SENSITIVE = (aten.view.dtype, aten.view_as_complex.default)


def simplify(graph: fx.Graph) -> None:
    for node in list(calls_in(graph)):
        if node.meta.get("epilogue"):
            continue
        if _is_redundant_assertion(node):
            graph.erase_node(node)
        elif isinstance(value(node), torch.SymInt) and expression(value(node)).is_Integer:
            _inline_size(node)
        elif _returns_input(node):
            replace(node, node.args[0])  # type: ignore[arg-type]
        else:
            with graph.inserting_before(node):
                _respell(node)
    remove_dead(graph)


def _is_redundant_assertion(node: fx.Node) -> bool:
    if packet(node) in (aten._assert_tensor_metadata, aten.sym_constrain_range_for_size):
        return True
    if packet(node) is not aten._assert_scalar:
        return False
    # Tracing may have used the assertion to replace a size that depends on data, so look at what
    # the condition is computed from, not at its simplified value.
    pending = node.all_input_nodes
    while pending:
        given = pending.pop()
        if given.meta.get("unbacked_bindings") or free_unbacked_symbols(value(given)):
            return False
        pending += given.all_input_nodes if is_scalar(given) else []
    return True


def _inline_size(node: fx.Node) -> None:
    if any(given.meta.get("unbacked_bindings") for given in (node, *node.all_input_nodes)):
        return
    size = int(expression(value(node)))
    for user in list(node.users):
        if not is_scalar(user):
            given = map_arg((user.args, user.kwargs), lambda n: size if n is node else n)
            user.args, user.kwargs = given


def _returns_input(node: fx.Node) -> bool:
    op = packet(node)
    if op in (aten.alias, aten.detach, aten.lift_fresh):
        return True
    if op in _DROPOUTS:
        return not is_random(node)
    if op not in (*_CASTS, aten.contiguous, *_RESIZING):
        return False
    result, given = value(node), value(node.args[0])
    if storage_key(result) != storage_key(given) or result.dtype != given.dtype:
        return False
    if op is aten.slice and not _starts_at_zero(node):
        return False
    return sizes_of(result) == sizes_of(given) and not node.meta.get("unbacked_bindings")


def _starts_at_zero(node: fx.Node) -> bool:
    start = value(arguments(node)["start"])
    return start is None or statically_known_true(start == 0)


def _respell(node: fx.Node) -> None:
    graph = node.graph
    source: Any = node.args[0] if node.args else None
    if node.target in _RESPELLED:
        node.target = _RESPELLED[node.target]
    elif packet(node) in _CASTS and value(node).device == value(source).device:
        changes = value(node).dtype != value(source).dtype
        node.target = aten.to.dtype if changes else aten.clone.default
        node.args, node.kwargs = (source, value(node).dtype) if changes else (source,), {}
    elif node.target is aten.cat.default:
        # An engine takes no empty tensor, so one that is always empty would split the graph.
        filled = [each for each in source if 0 not in sizes_of(value(each))]
        if any(value(each).dtype == value(node).dtype for each in filled):
            node.update_arg(0, filled)
    elif node.target in _STRIDE_SENSITIVE:
        node.update_arg(0, emit_layout(graph, source, source))
