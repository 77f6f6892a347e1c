"""Runs chosen linear layers in FP8 or INT8, with scales calibrated on the samples."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from blade_opt.ir.nodes import arguments, aten, emit, emit_constant, remove_dead, value
from blade_opt.ir.program import call_target, interpret
from blade_opt.kernels.products import FP8, FP8_MAX, int8_linear, linear, quantize
from blade_opt.passes.fusion.matching import calls_of, constants, is_call, only_user, stands_for

_FP8_HEADROOM = 4.0  # free, since FP8's relative precision does not depend on the scale
_INT8_HEADROOM = 1.5
_LEAST_WIDTH = 64


def candidates(graph: fx.Graph, precision: str) -> list[fx.Node]:
    dtypes = (torch.float32,) if precision == "int8" else (torch.float16, torch.bfloat16)
    found = []
    for node in calls_of(graph, aten.linear.default):
        held = constants(arguments(node)["weight"], arguments(node)["bias"])
        if held and held[0].dim() == 2 and value(node).dtype in dtypes:
            found += [node] * all(n >= _LEAST_WIDTH and n % 16 == 0 for n in held[0].shape)
    return found


def units(layers: Sequence[fx.Node], precision: str) -> list[list[fx.Node]]:
    """The groups of layers that pay only together, without those that cannot pay.

    Casting to FP8 is free at the end of a norm or of another FP8 layer. Elsewhere it is a pass
    over the input, which only a layer that widens that input earns back.
    """
    if precision == "int8":
        return [[node] for node in layers]
    groups: dict[fx.Node, list[fx.Node]] = {}
    for node in layers:
        source: Any = node.args[0]
        before = source.args[0] if is_call(source, aten.gelu, aten.relu, aten.silu) else None
        if before in groups and only_user(before) and only_user(source):
            groups[before].append(node)
        elif value(node).shape[-1] > value(source).shape[-1]:
            groups[node] = [node]
    return list(groups.values())


def calibrate(
    graph: fx.Graph, samples: Sequence[Any], layers: Collection[fx.Node]
) -> dict[fx.Node, Tensor]:
    """The largest magnitude in each input channel of each layer."""
    peaks: dict[fx.Node, Tensor] = {}

    def step(node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node in layers:
            peak = args[0].reshape(-1, args[0].shape[-1]).nan_to_num(0, 0, 0).abs().amax(0).float()
            peaks[node] = torch.maximum(peaks.get(node, peak), peak).clamp(min=1e-6)
        return call_target(node, args, kwargs)

    for sample in samples:
        interpret(graph, sample, step)
    return peaks


def lower(source: fx.Graph, precision: str, peaks: dict[fx.Node, Tensor]) -> fx.Graph:
    """A graph with the layers in `peaks` in 8 bits."""
    graph = fx.Graph()
    made: dict[fx.Node, fx.Node] = {}
    rewrite = _int8 if precision == "int8" else _fp8
    for node in source.nodes:
        if node in peaks:
            given = arguments(node)
            weight, bias = constants(given["weight"], given["bias"])  # type: ignore[misc]
            bias = weight.new_zeros(len(weight)) if bias is None else bias

            def hold(tensor: Tensor, like: fx.Node = node) -> fx.Node:
                return emit_constant(graph, like, tensor)

            new = rewrite(node, made[given["input"]], weight.float(), hold(bias), peaks[node], hold)
            made[node] = stands_for(new, node)
            new.meta["eight_bits"] = True
        else:
            made[node] = graph.node_copy(node, made.__getitem__)
    remove_dead(graph)
    return graph


Hold = Callable[[Tensor], fx.Node]


def _fp8(
    node: fx.Node, source: fx.Node, weight: Tensor, bias: fx.Node, peak: Tensor, hold: Hold
) -> fx.Node:
    scale = peak.max().item() * _FP8_HEADROOM / FP8_MAX
    weight_scale = max(weight.abs().max().item(), 1e-12) / FP8_MAX
    narrow = emit(source.graph, node, quantize, source, scale)
    narrow.meta["ops"] = []
    held = hold((weight / weight_scale).to(FP8))
    scales = hold(weight.new_tensor([scale] * 4 + [weight_scale] * 4))  # cuBLAS aligns each
    return emit(
        source.graph, node, linear, narrow, held, bias, None, "", scales, [scale * weight_scale]
    )


def _int8(
    node: fx.Node, source: fx.Node, weight: Tensor, bias: fx.Node, peak: Tensor, hold: Hold
) -> fx.Node:
    # A few channels of a transformer are far larger than the rest. Moving half of each channel's
    # range into the weights keeps both sides precise.
    balance = (peak / weight.abs().amax(0).clamp(min=1e-6)).sqrt()
    steps = balance * (peak / balance).max() * _INT8_HEADROOM / 127
    scaled = weight * steps
    # Without VNNI, x86 adds pairs of products in 16 bits, which full-range weights overflow.
    levels = 127 if torch.cpu._is_vnni_supported() else 63
    scales = scaled.abs().amax(1).clamp(min=1e-12) / levels
    rounded = (scaled / scales[:, None]).round().to(torch.int8)
    return emit(
        source.graph, node, int8_linear, source, hold(steps), hold(rounded), hold(scales), bias
    )
