"""Merges linear layers on one input, such as Q, K and V, and moves them to tuned kernels."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, emit, emit_constant, is_constant, replace, value
from blade_opt.ir.sizes import sizes_of
from blade_opt.kernels.products import linear
from blade_opt.kernels.tiles import GATED
from blade_opt.passes.fusion.matching import (
    absorb,
    activation_of,
    calls_of,
    constants,
    is_call,
    only_user,
    stands_for,
)

_ABOVE_SUBNORMAL = 8
_MAX_MERGED = 4  # a decoder projects the encoder's output in every layer; keep those apart


def _with_fixed_weights(graph: fx.Graph) -> dict[fx.Node, list[torch.Tensor]]:
    found = {}
    for node in calls_of(graph, aten.linear.default):
        held = constants(arguments(node)["weight"], arguments(node)["bias"])
        if held and held[0].dim() == 2 and (held[1] is None or held[1].shape == held[0].shape[:1]):
            found[node] = held
    return found


def respell_as_linears(graph: fx.Graph) -> None:
    """`addmm` or `matmul` with a fixed matrix is a linear layer, as in GPT-2."""
    for node in calls_of(graph, aten.addmm.default, aten.matmul.default, aten.mm.default):
        *bias, source, matrix = node.args
        held = constants(matrix, *bias)
        if held is None or node.kwargs or held[0].dim() != 2 or value(source).dim() < 2:
            continue
        if not bias or held[1].shape == held[0].shape[1:]:
            with graph.inserting_before(node):
                weight = emit_constant(graph, node, held[0].t().contiguous())
                absorb(emit(graph, node, aten.linear.default, source, weight, *bias), node)


def unflatten_linears(graph: fx.Graph) -> None:
    """Drops the reshapes of a layer that flattens its rows, so that what follows can fuse in."""
    for node in _with_fixed_weights(graph):
        flat: Any = node.args[0]
        user: Any = only_user(node)
        if not (is_call(flat, aten.reshape) and is_call(user, aten.reshape)):
            continue
        given, made = sizes_of(value(flat.args[0])), sizes_of(value(user))
        if (
            len(given) == len(made) > 0
            and given[-1] == sizes_of(value(flat))[-1]
            and given[:-1] == made[:-1]
        ):
            with graph.inserting_before(user):
                whole = emit(graph, node, aten.linear.default, flat.args[0], *node.args[1:])
            replace(user, stands_for(whole, node))


def _bias_or_zeros(weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return weight.new_zeros(len(weight)) if bias is None else bias


def fold_scales(graph: fx.Graph) -> None:
    """A number, or one for each column, that multiplies a layer's result goes into its weights."""
    for node, (weight, bias) in _with_fixed_weights(graph).items():
        user: Any = only_user(node)
        if (factor := _factor(user, node)) is None:
            continue
        scaled = [
            (each.t() * factor).t().contiguous() for each in (weight, bias) if each is not None
        ]
        if _keeps_its_digits(scaled[0]) and all(each.isfinite().all() for each in scaled):
            with graph.inserting_before(node):
                weights = [emit_constant(graph, node, each) for each in scaled]
                absorb(emit(graph, node, aten.linear.default, node.args[0], *weights), node, user)


def _factor(user: Any, layer: fx.Node) -> float | torch.Tensor | None:
    made = value(layer)
    if not is_call(user, aten.mul.Tensor) or value(user).dtype != made.dtype:
        return None
    other = user.args[user.args[0] is layer]
    if is_constant(other) and value(other).shape == made.shape[-1:]:
        other = other.meta["tensor"]
    return other if made.is_floating_point() and isinstance(other, float | torch.Tensor) else None


def _keeps_its_digits(weight: torch.Tensor) -> bool:
    """Each row lies well above the subnormal numbers, which are rounded more coarsely."""
    least = _ABOVE_SUBNORMAL * torch.finfo(weight.dtype).smallest_normal
    return bool((weight.abs() >= least).any(1).all())


def merge_gates(graph: fx.Graph) -> None:
    """`activation(gate(x)) * up(x)` becomes one layer, in which their rows alternate."""
    layers = _with_fixed_weights(graph)
    for node in calls_of(graph, aten.mul.Tensor):
        factors: Any = node.args
        opened, up = factors if activation_of(factors[0]) else factors[::-1]
        gate = opened.args[0] if activation_of(opened) else None
        if gate not in layers or up not in layers or gate.args[0] is not up.args[0]:
            continue
        alike = layers[gate][0].shape == layers[up][0].shape and value(node).is_floating_point()
        if alike and all(map(only_user, (gate, opened, up))):
            pairs = zip(*((layers[n][0], _bias_or_zeros(*layers[n])) for n in (gate, up)))
            with graph.inserting_before(node):
                held = [emit_constant(graph, node, torch.stack(p, 1).flatten(0, 1)) for p in pairs]
                rest: Any = (None, GATED + activation_of(opened), None, [])
                absorb(
                    emit(graph, gate, linear, gate.args[0], *held, *rest), gate, opened, up, node
                )


def merge_linears(graph: fx.Graph) -> None:
    layers, groups = _with_fixed_weights(graph), defaultdict(list)
    for node, (weight, _) in layers.items():
        # A slice of the merged result is strided, which only views and attention read for free.
        user = only_user(node)
        if user is not None and user.target is aten.reshape.default and len(weight) % 16 == 0:
            groups[node.args[0]].append(node)
    for source, nodes in groups.items():
        if not 1 < len(nodes) <= _MAX_MERGED:
            continue
        weights = [layers[node][0] for node in nodes]
        biases = [_bias_or_zeros(*layers[node]) for node in nodes]
        with graph.inserting_before(nodes[0]):
            held = [emit_constant(graph, nodes[0], torch.cat(parts)) for parts in (weights, biases)]
            merged = stands_for(emit(graph, nodes[0], aten.linear.default, source, *held), *nodes)
            ends = torch.tensor([0, *map(len, weights)]).cumsum(0).tolist()
            parts = [
                emit(graph, node, aten.slice.Tensor, merged, -1, start, end)
                for node, start, end in zip(nodes, ends, ends[1:])
            ]
        for node, part in zip(nodes, parts):
            replace(node, part)


def fuse_linears(graph: fx.Graph) -> None:
    for node, (weight, _) in _with_fixed_weights(graph).items():
        if value(node).is_floating_point() and weight.is_contiguous():
            given = arguments(node)
            with graph.inserting_before(node):
                rest: Any = (given["bias"], None, "", None, [])
                absorb(emit(graph, node, linear, given["input"], given["weight"], *rest), node)
