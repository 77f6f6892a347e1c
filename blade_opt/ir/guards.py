"""The conditions on sizes under which a traced graph is right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv, free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

from blade_opt.calls import Shapes


@dataclass(frozen=True)
class Guard:
    """Python expressions over `s`, the shapes of the inputs, all of which must hold."""

    conditions: tuple[str, ...]

    @cached_property
    def _code(self) -> Any:
        return compile(f"all([{', '.join(self.conditions)}])", "<guard>", "eval")

    def holds(self, shapes: Shapes) -> bool:
        try:
            return eval(self._code, {**SYMPY_INTERP, "math": math, "s": shapes})
        except (ZeroDivisionError, ValueError):
            return False


def guard_of(fakes: Sequence[Any], env: ShapeEnv | None, since: int | None = None) -> Guard:
    """All that `env` assumed of these inputs, or only what it added after `since` guards."""
    places: dict[sympy.Expr, sympy.Expr] = {}
    conditions: list[Any] = []
    for index, fake in enumerate(fakes):
        for dim, size in enumerate(fake.shape if isinstance(fake, torch.Tensor) else [fake]):
            place = sympy.Symbol(f"s[{index}][{dim}]", integer=True)
            if isinstance(size, torch.SymInt):
                # `_expr` is the input's own symbol, even after tracing has tied it to another.
                own: list[Any] = [size.node._expr, size.node.expr]
                for symbol in own:
                    if symbol.is_Symbol:
                        places.setdefault(symbol, place)
                size = size.node.expr
            conditions.append(sympy.Eq(place, size, evaluate=False))
    if since is not None:
        conditions = []
    if env is not None:
        conditions += [guard.expr for guard in env.guards[since:]]
        asserted = (each.expr for group in env.deferred_runtime_asserts.values() for each in group)
        conditions += [each for each in asserted if not free_unbacked_symbols(each)]
        for symbol in places if since is None else ():
            extent = env.var_to_range[symbol]
            if extent.lower.is_Integer:
                conditions.append(sympy.Ge(symbol, extent.lower, evaluate=False))
            if extent.upper.is_Integer:
                conditions.append(sympy.Le(symbol, extent.upper, evaluate=False))
        conditions = [c if c.free_symbols <= places.keys() else env.replace(c) for c in conditions]
    printer = PythonPrinter()
    texts = [printer.doprint(each.xreplace(places)) for each in conditions]
    return Guard(tuple(text for text in dict.fromkeys(texts) if text != "True"))
