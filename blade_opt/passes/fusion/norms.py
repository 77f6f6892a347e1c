"""Fuses a norm with the residual sum before it, and with the linear layer before that."""

import operator
from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, emit, emit_constant, packet, replace, value
from blade_opt.kernels.normalization import add_norm, linear_norm
from blade_opt.kernels.products import linear
from blade_opt.passes.fusion.matching import (
    calls_of,
    constants,
    is_call,
    only_user,
    plain_sum,
    stands_for,
)


def fuse_norms(graph: fx.Graph) -> None:
    for node in calls_of(graph, aten.layer_norm.default, aten.rms_norm.default):
        given = arguments(node)
        source, held = given["input"], _gain_and_shift(node)
        if held is None or not isinstance(given["eps"], float):
            continue
        terms = plain_sum(source)
        keep_sum = terms is not None and len(source.users) > 1
        # At the sum, since that may be read before the norm.
        with graph.inserting_before(source if terms else node):
            weights = [None if each is None else emit_constant(graph, node, each) for each in held]
            rest = (*weights, given["eps"], keep_sum, 0.0)
            fused = emit(graph, node, add_norm, *(terms or (source, None)), *rest)
            parts = [emit(graph, node, operator.getitem, fused, i) for i in range(1 + keep_sum)]
        stands_for(fused, node, *([source] if terms else []))
        replace(node, parts[0])
        if keep_sum:
            replace(source, parts[1])


def _gain_and_shift(node: fx.Node) -> list[Any] | None:
    """None if they are not fixed vectors of the result's type. An RMS norm has no shift."""
    given, made = arguments(node), value(node)
    held, shape = constants(given["weight"], given.get("bias")), given["normalized_shape"]
    if held is None or len(shape) != 1 or not isinstance(shape[0], int):
        return None
    if made.is_complex() or any(each is not None and each.dtype != made.dtype for each in held):
        return None
    gain, shift = held
    if gain is None:
        gain = torch.ones(shape, dtype=made.dtype, device=made.device)
    if shift is None and packet(node) is aten.layer_norm:
        shift = torch.zeros_like(gain)
    return [gain, shift]


def fuse_linears_into_norms(graph: fx.Graph) -> None:
    for node in calls_of(graph, add_norm):
        first, second, *rest, fp8_scale = node.args
        layer: Any
        layer, residual = (first, second) if _is_bare(first) else (second, first)
        if _is_bare(layer) and layer is not residual and not fp8_scale:
            with graph.inserting_before(node):
                fused = emit(graph, node, linear_norm, *layer.args[:3], residual, *rest)
            replace(node, stands_for(fused, layer, node))


def _is_bare(node: Any) -> bool:
    """A linear layer with nothing fused in, whose result has one reader."""
    return is_call(node, linear) and only_user(node) is not None and not any(node.args[3:])
