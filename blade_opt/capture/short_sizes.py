"""Keeping the formulas of sizes short while tracing, since Torch takes minutes over long ones.

A shorter formula is guessed from values at many sizes. Comparing the two then makes a guard, so a
wrong guess only sends a call to Torch.
"""

import logging
import random
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import Mod, PythonMod

from blade_opt.ir.sizes import expression

_PROBES = 40


def winner(extreme: Any, a: Any, b: Any) -> Any:
    """The side of a `sym_max` or `sym_min` that always wins, or NotImplemented.

    "Same" padding is `max((ceil(x / stride) - 1) * stride + kernel - x, 0)`. While the `max` stays,
    `x` does not cancel from the padded size, whose formula then triples with each strided layer.
    """
    lead = a - b if extreme is torch.sym_max else b - a
    if leads := _probed(lead):
        if min(leads) >= 0 and lead >= 0:
            return a
        if max(leads) <= 0 and lead <= 0:
            return b
    return NotImplemented


def up_to_multiples(shape: Sequence[Any], amounts: Sequence[Any]) -> list[Any]:
    """Padding such as `(7 - x % 7) % 7`, written so that 7 plainly divides the padded size."""
    amounts = list(amounts)
    for size, last in zip(reversed(shape), range(1, len(amounts), 2)):
        if not isinstance(amounts[last], torch.SymInt) or torch.is_tensor(amounts[last - 1]):
            continue
        rest = size + amounts[last - 1]
        for remainder in expression(amounts[last]).atoms(Mod, PythonMod):
            if (step := remainder.args[1]).is_Integer and step > 0:
                missing = (rest + int(step) - 1) // int(step) * int(step) - rest
                if set(_probed(missing - amounts[last])) == {0} and missing == amounts[last]:
                    amounts[last] = missing
                    break
    return amounts


def _probed(size: Any) -> list[int]:
    """Its values at small sizes and at every order of magnitude, so that any threshold shows."""
    if not isinstance(size, torch.SymInt) or free_unbacked_symbols(size):
        return []
    formula, draw = expression(size), random.Random(0).randint
    symbols = sorted(formula.free_symbols, key=str)
    spans = [span for n in range(2, _PROBES) for span in ((n, n), (2, 2**n))]
    points = [{symbol: sympy.Integer(draw(*span)) for symbol in symbols} for span in spans]
    try:
        return [int(formula.xreplace(point)) for point in points]
    except Exception:  # sympy raises all sorts where a formula is undefined
        logging.getLogger(__name__).debug("%s is left as it is.", formula, exc_info=True)
        return []
