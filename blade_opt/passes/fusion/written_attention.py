"""Moves attention that is written as two products around a softmax to a tuned kernel."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from blade_opt.ir.nodes import arguments, aten, emit, emit_constant, is_constant, replace, value
from blade_opt.ir.sizes import sizes_of
from blade_opt.kernels.attention import WIDTHS, written_attention
from blade_opt.passes.fusion.attention import emit_bias, is_plain
from blade_opt.passes.fusion.matching import calls_of, is_call, only_user, stands_for, uncopied

_MAX_BIAS = 1 << 22  # elements, of a sum of fixed terms


@dataclass
class _Steps:
    parts: list[fx.Node]
    scale: float = 1.0
    terms: list[fx.Node] = field(default_factory=list)


def fuse_written_attention(graph: fx.Graph) -> None:
    """In half precision only. In fp32 there is no kernel, and Inductor fuses the steps."""
    biases: dict[fx.Node, fx.Node] = {}
    for first in calls_of(graph, aten.matmul.default):
        steps = _steps_from(first) if value(first).dim() == 4 else None
        if steps is None or value(first).dtype.itemsize != 2:
            continue
        last = steps.parts[-1]
        query, turned, values = map(uncopied, (*first.args, last.args[1]))
        if query_scale := only_user(query) and _scale_of(query):
            steps.parts, query = [query, *steps.parts], uncopied(query.args[0])
        if any(value(each).dim() != 4 for each in (query, turned, values)):
            continue
        operands = [value(query), value(turned).mT, value(values)]
        if not is_plain(operands, None, steps.scale) or operands[0].shape[3] not in WIDTHS:
            continue
        with graph.inserting_before(last):
            if (masks := _masks(graph, first, steps.terms)) is None:
                continue
            for mask in masks:
                if not (mask in biases and biases[mask] < last):
                    biases[mask] = emit_bias(graph, last, mask)
            bias, second, *_ = *map(biases.get, masks), None, None
            key = emit(graph, last, aten.transpose.int, turned, 2, 3)
            given = (query, key, values, bias, steps.scale, query_scale or 1.0, second)
            fused = stands_for(emit(graph, last, written_attention, *given), *steps.parts)
            replace(last, emit(graph, last, aten.transpose.int, fused, 1, 2))


def _scale_of(node: Any) -> float | None:
    factor = node.args[1] if is_call(node, aten.mul.Tensor, aten.div.Tensor) else None
    if not isinstance(factor, int | float) or factor <= 0:
        return None
    if not value(node.args[0]).is_floating_point():
        return None
    return float(factor if node.target is aten.mul.Tensor else 1 / factor)


def _steps_from(first: fx.Node) -> _Steps | None:
    """Follows the scores through a scale, sums, the softmax and a cast to the second product."""
    steps, scores = _Steps([first]), value(first)

    def next_is(*ops: Any) -> Any:
        user = only_user(steps.parts[-1])
        reads_first = is_call(user, *ops) and user.args[0] is steps.parts[-1]  # type: ignore[union-attr]
        return user if reads_first and not user.kwargs.keys() - {"dtype"} else None  # type: ignore[union-attr]

    if scale := _scale_of(scaling := next_is(aten.mul.Tensor, aten.div.Tensor)):
        steps.scale = scale
        steps.parts.append(scaling)
    while step := next_is(aten.add.Tensor, aten.reshape.default):
        before, after = value(steps.parts[-1]), value(step)
        if after.dtype != scores.dtype or sizes_of(after)[-3:] != sizes_of(scores)[1:]:
            return None
        if step.target is aten.add.Tensor:
            if not isinstance(value(step.args[1]), torch.Tensor) or step.args[1] is step.args[0]:
                return None
            if sizes_of(after) != sizes_of(before):
                return None
            steps.terms.append(step.args[1])
        steps.parts.append(step)
    softmax = next_is(aten.softmax.int)
    if not softmax or value(softmax).dim() != 4 or arguments(softmax)["dim"] not in (-1, 3):
        return None
    steps.parts.append(softmax)
    steps.parts += filter(None, [next_is(aten.to.dtype)])
    last = next_is(aten.matmul.default)
    if not last or last.args[1] is last.args[0] or value(last).dtype != scores.dtype:
        return None
    steps.parts.append(last)
    return steps


def _masks(graph: fx.Graph, first: fx.Node, terms: list[fx.Node]) -> list[fx.Node] | None:
    """The terms as two at most, with four dimensions. Only fixed ones can be added beforehand."""
    scores, fakes = value(first), value(terms)
    if any(fake.dtype != scores.dtype or fake.device != scores.device for fake in fakes):
        return None
    if any(sizes_of(fake)[-1:] != sizes_of(scores)[3:] for fake in fakes):
        return None
    if len(terms) <= 2 and all(fake.dim() == 4 for fake in fakes):
        return terms
    if not all(map(is_constant, terms)):
        return None
    held = [term.meta["tensor"] for term in terms]
    # Swin splits the batch into images and windows, and gives each window a mask.
    repeats = {each.shape[-4] for each in held if each.dim() >= 4} - {1}
    if len(repeats) > 1 or any(each.shape[:-4].numel() > 1 for each in held):
        return None
    shape = torch.broadcast_shapes((1, 1, 1, 1), *(each.shape for each in held))
    if shape.numel() > _MAX_BIAS:
        return None
    return [emit_constant(graph, first, sum(held[1:], held[0]).reshape(shape[-4:]))]
