"""Folds a batch norm, or a scale and shift by channel, into the convolution before it."""

from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, emit, emit_constant, packet, value
from blade_opt.passes.fusion.matching import (
    absorb,
    calls_of,
    constants,
    convolution_weights,
    is_call,
    only_user,
)


def fold_batch_norms(graph: fx.Graph) -> None:
    for node in calls_of(graph, aten.conv2d, aten.convolution):
        given, held = arguments(node), convolution_weights(node)
        if held is None:
            continue
        weight = held[0].float()
        bias = weight.new_zeros(len(weight)) if held[1] is None else held[1].float()
        chain = [node]
        while affine := _affine(only_user(chain[-1]), chain[-1]):
            weight, bias = weight * affine[0].view(-1, 1, 1, 1), bias * affine[0] + affine[1]
            chain.append(only_user(chain[-1]))  # type: ignore[arg-type]
        folded = [each.to(value(node).dtype) for each in (weight, bias)]
        exact = value(node).dtype != torch.float64 and all(t.isfinite().all() for t in folded)
        if len(chain) > 1 and exact:
            with graph.inserting_before(chain[-1]):
                held = [emit_constant(graph, node, each) for each in folded]
                rest = list(given.values())[3:]
                absorb(emit(graph, node, node.target, given["input"], *held, *rest), *chain)  # type: ignore[arg-type]


def _affine(node: Any, source: fx.Node) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The scale and the shift of each channel, if that is all the node does to `source`."""
    if not is_call(node, aten.batch_norm, aten.mul.Tensor, aten.add.Tensor):
        return None
    if node.args[0] is not source or value(node).dtype != value(source).dtype:
        return None
    if packet(node) is aten.batch_norm:
        given = arguments(node)
        held = constants(*(given[key] for key in ("weight", "bias", "running_mean", "running_var")))
        if held is None or given["training"]:
            return None
        gain, shift, mean, variance = (1 if held[0] is None else held[0].float()), *held[1:]
        scale = gain * torch.rsqrt(variance.float() + given["eps"])
        return scale, (0 if shift is None else shift.float()) - mean.float() * scale
    held = constants(node.args[1])
    channels = value(source).shape[1]
    if held is None or node.kwargs or held[0].shape not in ((1, channels, 1, 1), (channels, 1, 1)):
        return None
    term = held[0].float().flatten()
    return (
        (term, torch.zeros_like(term))
        if packet(node) is aten.mul
        else (torch.ones_like(term), term)
    )
