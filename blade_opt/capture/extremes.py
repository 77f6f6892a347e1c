"""`max` and `min` of sizes while tracing, where one side wins at every size.

"Same" padding is `max((ceil(x / stride) - 1) * stride + kernel - x, 0)`. Unless the `max` goes, `x`
does not cancel from the padded size, whose formula then triples with each strided layer.
"""

import random
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

EXTREMES = (torch.sym_max, torch.sym_min)
_PROBES = 40


def winner(extreme: Any, a: Any, b: Any) -> Any:
    """The side that always wins, or NotImplemented. Comparing them guards against a wrong guess."""
    if not all(isinstance(each, int | torch.SymInt) for each in (a, b)):
        return NotImplemented
    lead = a - b if extreme is torch.sym_max else b - a
    if not isinstance(lead, torch.SymInt) or free_unbacked_symbols(lead):
        return NotImplemented
    try:
        leads = list(_probed(lead.node.expr))
    except Exception:  # sympy raises all sorts where a formula is undefined
        return NotImplemented
    if min(leads) >= 0 and lead >= 0:
        return a
    return b if max(leads) <= 0 and lead <= 0 else NotImplemented


def _probed(size: sympy.Expr) -> Iterator[int]:
    """Its values at small sizes and at every order of magnitude, so that any threshold shows."""
    symbols, draw = sorted(size.free_symbols, key=str), random.Random(0).randint
    for step in range(1, _PROBES + 1):
        for low, high in ((step + 1, step + 1), (2, 2**step)):
            yield int(size.xreplace({each: sympy.Integer(draw(low, high)) for each in symbols}))
