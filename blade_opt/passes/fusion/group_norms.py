"""Moves a group norm beside a convolution to a channels-last kernel, as in a diffusion model."""

from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, emit, emit_constant, value
from blade_opt.ir.sizes import sizes_of
from blade_opt.kernels.convolutions import conv
from blade_opt.kernels.group_norm import group_norm, suits_the_kernel
from blade_opt.passes.fusion.matching import (
    absorb,
    activation_of,
    calls_of,
    constants,
    is_call,
    only_user,
)


def fuse_group_norms(graph: fx.Graph) -> None:
    for node in calls_of(graph, aten.group_norm.default):
        given, held = arguments(node), _gain_and_shift(node)
        if held is None:
            continue
        source, chain = given["input"], [node]
        if activation := activation_of(only_user(node)):
            chain.append(only_user(node))  # type: ignore[arg-type]
        if not (is_call(source, conv) or any(is_call(user, conv) for user in chain[-1].users)):
            continue
        with graph.inserting_before(chain[-1]):
            offset = emit_constant(graph, node, torch.zeros_like(held[0])[None])
            if _adds_by_channel(source):
                chain.insert(0, source)
                source, term = source.args
                offset = emit(graph, node, aten.flatten.using_ints, term, 1)
            if bias := _take_bias(source):
                offset = emit(graph, node, aten.add.Tensor, offset, bias)
            weights = [emit_constant(graph, node, each.contiguous()) for each in held]
            rest = (given["num_groups"], given["eps"], activation)
            absorb(emit(graph, node, group_norm, source, offset, *weights, *rest), *chain)


def _gain_and_shift(node: fx.Node) -> list[torch.Tensor] | None:
    given, made = arguments(node), value(node)
    held = constants(given["weight"], given["bias"])
    if not held or any(each is None or each.dtype != made.dtype for each in held):
        return None
    groups = given["num_groups"]
    return (
        held
        if made.dim() == 4 and type(groups) is int and suits_the_kernel(held[0], groups)
        else None
    )


def _adds_by_channel(node: Any) -> bool:
    if not is_call(node, aten.add.Tensor) or node.kwargs or not only_user(node):
        return False
    terms, total = value(node.all_input_nodes), value(node)
    if [getattr(term, "dtype", None) for term in terms] != [total.dtype] * 2:
        return False
    whole, by_channel = map(sizes_of, terms)
    return whole == sizes_of(total) and by_channel[1:] == [whole[1], 1, 1]


def _take_bias(node: fx.Node) -> fx.Node | None:
    """From a convolution that has no other ending, and so would make a pass for its bias alone."""
    if not (is_call(node, conv) and only_user(node)):
        return None
    given = arguments(node)
    if given["residual"] or given["activation"] or given["norm"]:
        return None
    node.update_arg(list(given).index("bias"), None)
    return given["bias"]
