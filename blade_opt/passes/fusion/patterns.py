"""Finding a formula in a graph, whatever the order of its factors and terms.

A pattern is a tuple of an op and its operands. A string stands for anything, but for the same
thing wherever it recurs. Any other value stands for itself.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from blade_opt.ir.nodes import aten
from blade_opt.passes.fusion.matching import is_call

MAYBE_CAST = object()  # in the place of an op: the one operand, cast or not


class Match(NamedTuple):
    named: dict[str, Any]
    parts: list[fx.Node]  # the ops, the outermost last


def matches(node: fx.Node, pattern: Any) -> Iterator[Match]:
    """Each way in which the node is the formula, with no inner result read elsewhere."""
    for named, found in _one(node, pattern, Match({}, [])):
        parts = list(dict.fromkeys(found))
        if all(user in parts for part in parts[:-1] for user in part.users):
            yield Match(named, parts)


def _one(given: Any, pattern: Any, so_far: Match) -> Iterator[Match]:
    if isinstance(pattern, str):
        if so_far.named.get(pattern, given) is given:
            yield Match({**so_far.named, pattern: given}, so_far.parts)
    elif isinstance(pattern, float):
        if isinstance(given, int | float) and math.isclose(given, pattern, rel_tol=1e-7):
            yield so_far
    elif not isinstance(pattern, tuple):
        if given == pattern:
            yield so_far
    else:
        op, *operands = pattern
        for args in _operands(given, op):
            if len(args) == len(operands):
                for named, parts in _all(args, operands, so_far):
                    yield Match(named, [*parts, given])
        if op is MAYBE_CAST:
            yield from _one(given, operands[0], so_far)


def _operands(given: Any, op: Any) -> list[Sequence[Any]]:
    if op is MAYBE_CAST:
        return [given.args[:1]] if is_call(given, aten.to.dtype) else []
    if not is_call(given, op) or given.kwargs:
        return []
    return [given.args, given.args[::-1]] if op in (aten.add, aten.mul) else [given.args]


def _all(args: Sequence[Any], patterns: Sequence[Any], so_far: Match) -> Iterator[Match]:
    if not args:
        yield so_far
        return
    for found in _one(args[0], patterns[0], so_far):
        yield from _all(args[1:], patterns[1:], found)
