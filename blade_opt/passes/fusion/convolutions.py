"""Moves convolutions to channels-last kernels, and makes a patch embedding a linear layer."""

from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, emit, emit_constant, value
from blade_opt.kernels.products import conv
from blade_opt.passes.fusion.matching import absorb, calls_of, constants


def _pair(given: Any) -> list[int]:
    return list(given) * (2 // len(given))


def fuse_convolutions(graph: fx.Graph) -> None:
    for node in calls_of(graph, aten.conv2d.default, aten.convolution.default):
        given = arguments(node)
        held = constants(given["weight"], given["bias"])
        if held is None or given.get("transposed") or value(node).dim() != 4 or held[0].dim() != 4:
            continue
        stride, padding = _pair(given["stride"]), _pair(given["padding"])
        dense = given["groups"] == 1 and _pair(given["dilation"]) == [1, 1]
        with graph.inserting_before(node):
            if (
                dense
                and padding == [0, 0]
                and _tiles_exactly(value(given["input"]), held[0], stride)
            ):
                absorb(_as_linear(graph, node, given, held[0]), node)
                continue
            weight = emit_constant(
                graph, node, held[0].contiguous(memory_format=torch.channels_last)
            )
            if dense and all(type(number) is int for number in stride + padding):
                rest = (given["bias"], None, "", stride, padding)
                absorb(emit(graph, node, conv, given["input"], weight, *rest), node)
            else:
                node.update_arg(1, weight)


def _tiles_exactly(image: torch.Tensor, weight: torch.Tensor, stride: list[int]) -> bool:
    """Libraries are slow on windows of few channels that do not overlap."""
    sides = zip(image.shape[2:], stride)
    whole = all(isinstance(size, int) and size % step == 0 for size, step in sides)
    return whole and list(weight.shape[2:]) == stride and min(stride) > 1 and weight.shape[1] < 16


def _as_linear(
    graph: fx.Graph, node: fx.Node, given: dict[str, Any], weight: torch.Tensor
) -> fx.Node:
    _, channels, tall, wide = weight.shape
    down, across = value(node).shape[2:]
    split = [-1, channels, down, tall, across, wide]
    patches = emit(graph, node, aten.reshape.default, given["input"], split)
    patches = emit(graph, node, aten.permute.default, patches, [0, 2, 4, 1, 3, 5])
    patches = emit(graph, node, aten.flatten.using_ints, patches, 3)
    flat = emit_constant(graph, node, weight.flatten(1))
    product = emit(graph, node, aten.linear.default, patches, flat, given["bias"])
    return emit(graph, node, aten.permute.default, product, [0, 3, 1, 2])
