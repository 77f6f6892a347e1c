"""Turns the tanh form of GELU, written out as in GPT-2 and flan-T5, into the one op."""

import math
from typing import Any

from torch import fx

from blade_opt.ir.nodes import aten, emit, value
from blade_opt.passes.fusion.matching import absorb, calls_of, is_call, only_user

_X = object()
_CUBIC = (aten.add, _X, (aten.mul, (aten.pow, _X, 3), 0.044715))
_GATE = (aten.add, (aten.tanh, (aten.mul, _CUBIC, math.sqrt(2 / math.pi))), 1)
_GELU = (aten.mul, (aten.mul, _X, 0.5), _GATE)


def recognize_gelu(graph: fx.Graph) -> None:
    for node in calls_of(graph, aten.mul.Tensor):
        sources: set[fx.Node] = set()
        parts: list[fx.Node] = []
        if not _matches(node, _GELU, sources, parts) or len(sources) > 1:
            continue
        [source] = sources
        if all(map(only_user, parts[:-1])) and value(source).dtype == value(node).dtype:
            with graph.inserting_before(node):
                absorb(emit(graph, node, aten.gelu.default, source, approximate="tanh"), *parts)


def _matches(given: Any, pattern: Any, sources: set[fx.Node], parts: list[fx.Node]) -> bool:
    """Collects what stands in the place of `_X`, and the ops, the outermost last."""
    if pattern is _X:
        sources.add(given)
        return isinstance(given, fx.Node)
    if not isinstance(pattern, tuple):
        return isinstance(given, int | float) and math.isclose(given, pattern, rel_tol=1e-7)
    op, *operands = pattern
    if not is_call(given, op) or given.kwargs or len(given.args) != len(operands):
        return False
    found = all(_matches(*pair, sources, parts) for pair in zip(given.args, operands))
    parts.append(given)
    return found
