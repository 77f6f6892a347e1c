"""Moves convolutions and pools to channels-last kernels, and makes a patch embedding linear."""

from typing import Any

import torch
from torch import fx
from torch.nn.functional import pad

from blade_opt.ir.nodes import arguments, aten, emit, emit_constant, replace, value
from blade_opt.ir.sizes import sizes_of
from blade_opt.kernels.convolutions import (
    channels_last,
    conv,
    conv_sum,
    global_mean,
    is_depthwise,
    max_pool,
    pad_channels,
)
from blade_opt.kernels.tiles import FEW_CHANNELS
from blade_opt.passes.fusion.matching import (
    absorb,
    activation_of,
    calls_of,
    constants,
    convolution_weights,
    is_call,
    only_user,
    stands_for,
    uncopied,
)

_LONGEST_SUMMED_SIDE = 28


def _pair(given: Any) -> list[int]:
    return list(given) * (2 // len(given))


def _are_fixed(*geometry: list[int]) -> bool:
    return all(type(n) is int for each in geometry for n in each)


def respell_as_2d(graph: fx.Graph) -> None:
    """A sequence is an image of one row, through its batch norm and activation too."""
    for node in calls_of(graph, aten.conv1d.default):
        given, chain = arguments(node), [node]
        held = constants(given["weight"])
        if held is None or value(node).dim() != 3:
            continue
        while (user := only_user(chain[-1])) and (activation_of(user) or _is_fixed_norm(user)):
            chain.append(user)
        sides = {"stride": 1, "padding": 0, "dilation": 1}
        geometry = [[usual, *given[key]] for key, usual in sides.items()]
        with graph.inserting_before(chain[-1]):
            row = emit(graph, node, aten.unsqueeze.default, given["input"], 2)
            operands = (row, emit_constant(graph, node, held[0][:, :, None]), given["bias"])
            made = emit(graph, node, aten.conv2d.default, *operands, *geometry, given["groups"])
            stands_for(made, node)
            for step in chain[1:]:
                made = emit(graph, step, step.target, made, *step.args[1:], **step.kwargs)  # type: ignore[arg-type]
            replace(chain[-1], emit(graph, node, aten.squeeze.dim, made, 2))


def _is_fixed_norm(node: fx.Node) -> bool:
    return is_call(node, aten.batch_norm) and constants(*node.args[1:5]) is not None


def fuse_convolutions(graph: fx.Graph) -> None:
    for node in calls_of(graph, aten.conv2d.default, aten.convolution.default):
        given, held = arguments(node), convolution_weights(node)
        if held is None:
            continue
        stride, padding, dilation = (_pair(given[k]) for k in ("stride", "padding", "dilation"))
        source, weight, dense = given["input"], held[0], given["groups"] == 1
        bare = (padding, dilation) == ([0, 0], [1, 1])
        with graph.inserting_before(node):
            if not _are_fixed(stride, padding, dilation):
                node.update_arg(1, emit_constant(graph, node, channels_last(weight)))
            elif dense and bare and _tiles_exactly(value(source), weight, stride):
                absorb(_as_linear(graph, node, given, weight), node)
            else:
                operands = _operands(graph, node, weight, dilation)
                rest = (given["bias"], None, "", stride, padding, dilation)
                absorb(emit(graph, node, conv, *operands, *rest), node)


def _operands(
    graph: fx.Graph, node: fx.Node, weight: torch.Tensor, dilation: list[int]
) -> tuple[fx.Node, fx.Node]:
    """The source and the weight, laid out as the kernels read them."""
    given = arguments(node)
    source, groups, channels = uncopied(given["input"]), given["groups"], weight.shape[1]
    if is_depthwise(value(source), weight, dilation):
        by_tap = weight.permute(2, 3, 1, 0).contiguous()
        return source, emit_constant(graph, node, by_tap.permute(3, 2, 0, 1))
    if groups == 1 and channels < FEW_CHANNELS[-1] and channels not in FEW_CHANNELS:
        padded = next(count for count in FEW_CHANNELS if count > channels)
        source = emit(graph, node, pad_channels, source, padded)
        source.meta["plumbing"] = True
        weight = pad(weight, (0, 0, 0, 0, 0, padded - channels))
    return source, emit_constant(graph, node, channels_last(weight))


def fuse_shortcuts(graph: fx.Graph) -> None:
    """A residual that is itself a pointwise convolution need not go through memory."""
    for node in calls_of(graph, conv):
        outer, added = arguments(node), arguments(node)["residual"]
        if not (is_call(added, conv) and only_user(added) and value(node).dtype.itemsize == 2):
            continue
        inner = arguments(added)
        main, shortcut = sorted((outer, inner), key=lambda given: given["stride"] != [1, 1])
        bare = (
            inner["residual"] is None and not inner["activation"] and outer["source"] is not added
        )
        if bare and main["stride"] == [1, 1] and _is_pointwise(main) and _is_pointwise(shortcut):
            biases = [b for b in constants(outer["bias"], inner["bias"]) or () if b is not None]
            operands = [given[key] for given in (main, shortcut) for key in ("source", "weight")]
            with graph.inserting_before(node):
                bias = emit_constant(graph, node, sum(biases[1:], biases[0])) if biases else None
                rest = (bias, outer["activation"], shortcut["stride"])
                absorb(emit(graph, node, conv_sum, *operands, *rest), added, node)


def _is_pointwise(given: dict[str, Any]) -> bool:
    dense = (value(given["source"]).shape[1], 1, 1)
    plain = given["padding"] == [0, 0] and given["norm"] is None
    return plain and value(given["weight"]).shape[1:] == dense


def fuse_pools(graph: fx.Graph) -> None:
    """Only after a convolution, whose result has its channels last."""
    for node in calls_of(graph, aten.max_pool2d.default):
        given = arguments(node)
        size, padding = _pair(given["kernel_size"]), _pair(given["padding"])
        geometry = (size, _pair(given["stride"] or size), padding)
        fits = is_call(given["self"], conv) and value(node).dtype != torch.float64
        plain = not given["ceil_mode"] and _pair(given["dilation"]) == [1, 1]
        if fits and plain and _are_fixed(*geometry):
            with graph.inserting_before(node):
                absorb(emit(graph, node, max_pool, given["self"], *geometry), node)
    for node in calls_of(graph, aten.adaptive_avg_pool2d.default):
        source: Any = node.args[0]
        fits = is_call(source, conv) and value(node).dtype != torch.float64
        if fits and sizes_of(value(node))[2:] == [1, 1] and _is_small(sizes_of(value(source))[2:]):
            with graph.inserting_before(node):
                absorb(emit(graph, node, global_mean, source), node)


def _is_small(sides: Any) -> bool:
    """One program sums an image. Inductor shares a large one out."""
    return all(side.is_Integer and side <= _LONGEST_SUMMED_SIDE for side in sides)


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
