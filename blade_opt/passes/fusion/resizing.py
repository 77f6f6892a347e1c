"""Moves bilinear resizing of channels-last images to a kernel, which also joins them."""

import operator
from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, emit, value
from blade_opt.kernels.resizing import resize
from blade_opt.passes.fusion.matching import (
    absorb,
    calls_of,
    is_call,
    is_dense_along,
    is_pointwise,
    only_user,
)


def fuse_resizing(graph: fx.Graph) -> None:
    for node in calls_of(graph, aten.upsample_bilinear2d.vec):
        given, made = arguments(node), value(node)
        # Only with a whole factor is the step between samples the ratio of the sizes.
        whole = all(type(n) is float and n.is_integer() for n in given["scale_factors"] or ())
        if whole and _suits(made) and _has_channels_last(given["input"]):
            with graph.inserting_before(node):
                size = given["output_size"] or [_scaled_side(graph, node, dim) for dim in (2, 3)]
                absorb(
                    emit(graph, node, resize, [given["input"]], size, given["align_corners"]), node
                )
    for node in calls_of(graph, aten.cat.default):
        _join(graph, node)


def _has_channels_last(image: Any) -> bool:
    """The fake value of an op that was not rewritten still has the strides of the original."""
    while isinstance(image, fx.Node) and getattr(value(image), "ndim", 0) == 4:
        if is_dense_along(image, 1):
            return True
        image = is_pointwise(image) and image.args[0]
    return False


def _suits(image: torch.Tensor) -> bool:
    if image.dim() != 4 or not image.is_floating_point() or image.dtype.itemsize not in (2, 4):
        return False
    return type(image.shape[1]) is int and image.shape[1] % 8 == 0


def _scaled_side(graph: fx.Graph, node: fx.Node, dim: int) -> Any:
    if type(side := value(node).shape[dim]) is int:
        return side
    given = arguments(node)
    old = emit(graph, node, aten.sym_size.int, given["input"], dim)
    return emit(graph, node, operator.mul, old, int(given["scale_factors"][dim - 2]))


def _join(graph: fx.Graph, node: fx.Node) -> None:
    parts, dim = arguments(node).values()
    resized = [part for part in dict.fromkeys(parts) if is_call(part, resize) and only_user(part)]
    alike = all(_suits(part) and part.dtype == value(node).dtype for part in value(parts))
    if dim in (1, -3) and alike and len({part.args[2] for part in resized}) == 1:
        sources = [each for part in parts for each in (part.args[0] if part in resized else [part])]
        with graph.inserting_before(node):
            absorb(emit(graph, node, resize, sources, *resized[0].args[1:]), *resized, node)
