"""Joins a batch norm, or a scale and shift by channel, to the convolution before it."""

from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, emit, emit_constant, packet, value
from blade_opt.kernels.convolutions import conv
from blade_opt.passes.fusion.matching import (
    absorb,
    calls_of,
    constants,
    convolution_weights,
    is_call,
    only_user,
)


def has_norm_to_fold(graph: fx.Graph) -> bool:
    layers = calls_of(graph, aten.conv1d, aten.conv2d, aten.convolution)
    batched = (node for node in layers if value(node).dim() == value(node.args[1]).dim())
    return any(_affine(only_user(node), node) for node in batched)


def fold_batch_norms(graph: fx.Graph) -> None:
    """Into the weights, which rounds them again. Some models amplify that."""
    for node in calls_of(graph, aten.conv2d, aten.convolution):
        if (held := convolution_weights(node)) is None:
            continue
        chain, gain, shift = _affine_chain(node)
        if len(chain) == 1:
            continue
        weight = held[0].float() * gain.view(-1, 1, 1, 1)
        bias = shift if held[1] is None else held[1].float() * gain + shift
        folded = [each.to(value(node).dtype) for each in (weight, bias)]
        if all(each.isfinite().all() for each in folded):
            with graph.inserting_before(chain[-1]):
                source, _, _, *rest = arguments(node).values()
                held = [emit_constant(graph, node, each) for each in folded]
                absorb(emit(graph, node, node.target, source, *held, *rest), *chain)  # type: ignore[arg-type]


def fuse_batch_norms(graph: fx.Graph) -> None:
    """One that was not folded becomes a step of the kernel, which then rounds as Torch does."""
    for node in calls_of(graph, conv):
        chain, *rows = _affine_chain(node)
        if len(chain) > 1 and all(row.isfinite().all() for row in rows):
            with graph.inserting_before(chain[-1]):
                given = {**arguments(node), "norm": emit_constant(graph, node, torch.stack(rows))}
                absorb(emit(graph, node, conv, *given.values()), *chain)


def _affine_chain(node: fx.Node) -> tuple[list[Any], torch.Tensor, torch.Tensor]:
    """The node and the steps that scale and shift its channels, with what they come to."""
    chain, made = [node], value(node)
    gain, shift = (
        torch.full([int(made.shape[1])], n, dtype=torch.float32, device=made.device)
        for n in (1.0, 0.0)
    )
    while step := _affine(user := only_user(chain[-1]), chain[-1]):
        gain, shift = gain * step[0], shift * step[0] + step[1]
        chain.append(user)  # type: ignore[arg-type]
    return chain, gain, shift


def _affine(node: Any, source: fx.Node) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The scale and the shift of each channel, if that is all the node does to `source`."""
    if not is_call(node, aten.batch_norm, aten.mul.Tensor, aten.add.Tensor):
        return None
    dtype = value(node).dtype
    if node.args[0] is not source or dtype != value(source).dtype or dtype == torch.float64:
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
