"""Symbolic sizes, and the ranges of shapes that follow from the ranges of their symbols."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from blade_opt.calls import Shapes
from blade_opt.config import Shape
from blade_opt.ir.nodes import value
from blade_opt.plan import TensorRange

Binding = dict[sympy.Symbol, int]


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def sizes_of(fake: Any) -> list[sympy.Expr]:
    """A tensor's sizes. A scalar counts as one size."""
    return list(map(expression, fake.shape if isinstance(fake, torch.Tensor) else [fake]))


def bind(fakes: Iterable[Any], shapes: Iterable[Shape]) -> Binding:
    """The values that real shapes give to the symbols in fake ones."""
    pairs = (pair for fake, shape in zip(fakes, shapes) for pair in zip(sizes_of(fake), shape))
    return {size: real for size, real in pairs if size.is_Symbol}


def shape_at(fake: Any, binding: Binding) -> Shape:
    substitutions = {symbol: sympy.Integer(size) for symbol, size in binding.items()}
    return tuple(max(0, int(size.xreplace(substitutions))) for size in sizes_of(fake))


@dataclass(frozen=True)
class Bounds:
    """One range of a region's symbols, with its most frequent points."""

    low: Binding
    high: Binding
    hot: tuple[Binding, ...]


@dataclass(frozen=True)
class Range:
    """One range of a list of tensors."""

    min: Shapes
    max: Shapes
    opt: tuple[Shapes, ...]

    def holds(self, shapes: Shapes) -> bool:
        return all(
            low <= size <= high
            for lows, shape, highs in zip(self.min, shapes, self.max)
            for low, size, high in zip(lows, shape, highs)
        )

    def select(self, order: Sequence[int]) -> "Range":
        low, high, *hot = (
            tuple(each[i] for i in order) for each in (self.min, self.max, *self.opt)
        )
        return Range(low, high, tuple(hot))


def hull(points: Sequence[Shapes], opt: Iterable[Shapes] = ()) -> Range:
    """The smallest range that holds all points."""
    columns = [list(zip(*shapes)) for shapes in zip(*points)]
    low, high = (tuple(tuple(map(pick, dims)) for dims in columns) for pick in (min, max))
    return Range(low, high, tuple(dict.fromkeys(opt)))


def ranges_of(nodes: Sequence[fx.Node], bounds: Sequence[Bounds]) -> list[Range]:
    """The range of the nodes' shapes under each of the bounds."""

    def at(binding: Binding) -> Shapes:
        return tuple(shape_at(value(node), binding) for node in nodes)

    hot = [[at(point) for point in each.hot] for each in bounds]
    ranges = [hull([at(each.low), at(each.high), *opt], opt) for each, opt in zip(bounds, hot)]
    return list(dict.fromkeys(ranges))


def describe(
    names: Sequence[str], dtypes: Sequence[torch.dtype | None], ranges: Sequence[Range]
) -> list[TensorRange]:
    """Each tensor's extent over all ranges, for the plan. A dtype of None marks a plain int."""
    whole = hull([corner for each in ranges for corner in (each.min, each.max)])
    hot = [shapes for each in ranges for shapes in each.opt]
    return [
        TensorRange(
            name,
            str(dtype).removeprefix("torch."),
            list(whole.min[index]),
            [list(shape) for shape in dict.fromkeys(shapes[index] for shapes in hot)],
            list(whole.max[index]),
        )
        for index, (name, dtype) in enumerate(zip(names, dtypes))
        if dtype is not None
    ]
