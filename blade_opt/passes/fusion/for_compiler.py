"""Moves work out of blade_opt's ops, where a compiler can join it to the ops beside them."""

from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import (
    arguments,
    aten,
    copy_graph,
    emit,
    families,
    may_alias,
    packet,
    remove_dead,
    replace,
    results,
    value,
)
from blade_opt.kernels.convolutions import conv, conv_sum, global_mean, max_pool
from blade_opt.kernels.group_norm import group_norm
from blade_opt.kernels.normalization import add_norm, linear_norm
from blade_opt.kernels.products import linear
from blade_opt.kernels.tiles import GATED
from blade_opt.passes.fusion.matching import calls_of, is_pointwise

_ALSO_COMPILED = families(
    "cat batch_norm group_norm mean sum to leaky_relu hardsigmoid prelu embedding"
)
_LAYOUTS = {
    **dict.fromkeys((conv, conv_sum, max_pool, global_mean, group_norm), torch.channels_last),
    **dict.fromkeys((linear, linear_norm, add_norm), torch.contiguous_format),
}


def for_compiler(source: fx.Graph) -> fx.Graph:
    graph = copy_graph(source)
    _open_norms(graph)
    _open_endings(graph)
    _show_copies(graph)
    return graph


def _show_copies(graph: fx.Graph) -> None:
    """A tensor in the wrong layout would be copied. The compiler can write it so at once."""
    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = (
            [emit(graph, each, aten.contiguous.default, each) for each in results(graph)],
        )
    for node in calls_of(graph, *_LAYOUTS):
        layout = _LAYOUTS[node.target]
        for place, (name, given) in enumerate(arguments(node).items()):
            if name in ("source", "residual", "shortcut") and given is not None:
                with graph.inserting_before(node):
                    dense = emit(graph, node, aten.contiguous.default, given, memory_format=layout)
                node.update_arg(place, dense)


def _open_norms(graph: fx.Graph) -> None:
    """Where the compiler makes a pass just before or after, as for a rotation of normed heads."""
    for node in list(filter(_adjoins_a_pass, calls_of(graph, add_norm))):
        source, residual, gain, shift, eps, _, _ = node.args
        with graph.inserting_before(node):
            total = emit(graph, node, aten.add.Tensor, source, residual) if residual else source
            operands = (total, list(value(gain).shape), gain)
            if shift is None:
                normed = emit(graph, node, aten.rms_norm.default, *operands, eps)
            else:
                normed = emit(graph, node, aten.layer_norm.default, *operands, shift, eps)
        for result in list(node.users):
            replace(result, total if result.args[1] else normed)  # type: ignore[arg-type]
    remove_dead(graph)


def _adjoins_a_pass(norm: fx.Node) -> bool:
    source, residual, *_, fp8_scale = norm.args
    before = map(_ends_a_pass, filter(None, (source, residual)))
    after = (_starts_a_pass(result) for result in norm.users if result.args[1] == 0)
    return not fp8_scale and (any(before) or any(after))


def _ends_a_pass(node: Any) -> bool:
    return _is_compiled(node) or (may_alias(node) and _ends_a_pass(node.args[0]))


def _starts_a_pass(node: fx.Node) -> bool:
    return all(
        _is_compiled(each) or (may_alias(each) and _starts_a_pass(each)) for each in node.users
    )


def _open_endings(graph: fx.Graph) -> None:
    """Where a pass over the result follows anyway. A library would need one more for the ending."""
    for node in calls_of(graph, conv, linear):
        given = arguments(node)
        whole = given.get("factors") or given.get("norm") or given["activation"].startswith(GATED)
        if not whole and all(map(_is_compiled, node.users)):
            with graph.inserting_before(node):
                replace(node, _step_by_step(graph, node, given))


def _is_compiled(node: fx.Node) -> bool:
    return packet(node) in _ALSO_COMPILED or is_pointwise(node)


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
