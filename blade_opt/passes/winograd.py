"""Computes a 3x3 convolution in tiles of 4x4 outputs, with a quarter of the multiplications.

This is Winograd's F(4x4, 3x3), as ops that any backend has: a transform of each 6x6 input tile, 36
products over the channels, and a transform back. It pays on a CPU, where convolutions are bound by
arithmetic. It leaves alone those of few channels, of small or varying size, or with a stride.
"""

from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, copy_graph, emit, emit_constant, remove_dead, value
from blade_opt.passes.fusion.batch_norm import fold_batch_norms
from blade_opt.passes.fusion.matching import absorb, calls_of, constants

_LEAST_CHANNELS, _LEAST_SIDE = 64, 12  # below these, the transforms cost more than they save
# The transforms in one dimension, for the interpolation points 0, 1, -1, 2, -2 and infinity.
_OF_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_OF_WEIGHT_TIMES_24 = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]
_OF_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


def with_winograd(source: fx.Graph) -> fx.Graph | None:
    """A new graph, or None if it has no convolution to rewrite."""
    if not _convolutions(source):
        return None
    graph = copy_graph(source)
    fold_batch_norms(graph)
    remove_dead(graph)
    for node in _convolutions(graph):
        with graph.inserting_before(node):
            absorb(_tiled(graph, node), node)
    remove_dead(graph)
    return graph


def _convolutions(graph: fx.Graph) -> list[fx.Node]:
    return list(filter(_suits, calls_of(graph, aten.conv2d.default, aten.convolution.default)))


def _suits(node: fx.Node) -> bool:
    given, made = arguments(node), value(node)
    held = constants(given["weight"], given["bias"])
    if held is None or given.get("transposed") or made.dim() != 4 or made.dtype != torch.float32:
        return False
    ones = (given["groups"], *given["stride"], *given["padding"], *given["dilation"])
    large = all(isinstance(side, int) and side >= _LEAST_SIDE for side in made.shape[2:])
    wide = held[0].shape[2:] == (3, 3) and min(held[0].shape[:2]) >= _LEAST_CHANNELS
    return all(each == 1 for each in ones) and large and wide


def _tiled(graph: fx.Graph, node: fx.Node) -> fx.Node:
    def call(target: Any, *args: Any) -> fx.Node:
        held = [emit_constant(graph, node, a) if torch.is_tensor(a) else a for a in args]
        made = emit(graph, node, target, *held)
        made.meta["ops"] = []  # the report lists the convolution instead
        return made

    given, (height, width) = arguments(node), value(node).shape[2:]
    weight, bias = constants(given["weight"], given["bias"])  # type: ignore[misc]
    (filters, channels), down, across = weight.shape[:2], -(-height // 4), -(-width // 4)
    of_input, of_weight, of_output = (
        torch.kron(weight.new_tensor(each), weight.new_tensor(each))
        for each in (_OF_INPUT, _OF_WEIGHT_TIMES_24, _OF_OUTPUT)
    )
    weights = torch.einsum("tk,fck->tfc", of_weight / 24**2, weight.flatten(2)).contiguous()
    planes = call(aten.reshape.default, given["input"], [-1, 1, height, width])
    margins = [1, 4 * across - width + 1, 1, 4 * down - height + 1]
    planes = call(aten.constant_pad_nd.default, planes, margins)
    tiles = call(aten.conv2d.default, planes, of_input.view(36, 1, 6, 6), None, [4, 4])
    tiles = call(aten.reshape.default, tiles, [-1, channels, 36, down * across])
    tiles = call(aten.matmul.default, weights, call(aten.transpose.int, tiles, 1, 2))
    tiles = call(aten.reshape.default, tiles, [-1, 36, filters * down * across])
    tiles = call(aten.matmul.default, of_output, tiles)
    tiles = call(aten.reshape.default, tiles, [-1, 16, filters * down, across])
    # A NaN would spread over its whole tile. This op has a guard, which sends that call to Torch.
    stacked = call(aten.pixel_shuffle.default, tiles, 4)
    image = call(aten.reshape.default, stacked, [-1, filters, 4 * down, 4 * across])
    for dim, size in ((2, height), (3, width)):
        image = call(aten.slice.Tensor, image, dim, 0, size) if size % 4 else image
    return image if bias is None else call(aten.add.Tensor, image, bias.view(-1, 1, 1))
