"""Turns formulas that models write out into the one op: GELU's tanh form, and the RMS norm."""

import math

import torch
from torch import fx

from blade_opt.ir.nodes import aten, emit, is_constant, packet, value
from blade_opt.ir.sizes import sizes_of
from blade_opt.passes.fusion.matching import absorb, calls_of
from blade_opt.passes.fusion.patterns import MAYBE_CAST, Match, matches

_CUBIC = (aten.add, "x", (aten.mul, (aten.pow, "x", 3), 0.044715))
_GATE = (aten.add, (aten.tanh, (aten.mul, _CUBIC, math.sqrt(2 / math.pi))), 1)
_GELU = (aten.mul, (aten.mul, "x", 0.5), _GATE)

_WIDE = (MAYBE_CAST, "x")
_INVERSE_RMS = (aten.rsqrt, (aten.add, (aten.mean, (aten.pow, _WIDE, 2), [-1], True), "eps"))
_RMS_NORM = (aten.mul, "gain", (MAYBE_CAST, (aten.mul, _WIDE, _INVERSE_RMS)))


def recognize_gelu(graph: fx.Graph) -> None:
    for node in calls_of(graph, aten.mul.Tensor):
        found = next(matches(node, _GELU), None)
        if found and value(found.named["x"]).dtype == value(node).dtype:
            with graph.inserting_before(node):
                gelu = emit(graph, node, aten.gelu.default, found.named["x"], approximate="tanh")
                absorb(gelu, *found.parts)


def recognize_rms_norms(graph: fx.Graph) -> None:
    for node in calls_of(graph, aten.mul.Tensor):
        if found := next(filter(_is_rms_norm, matches(node, _RMS_NORM)), None):
            source, gain, eps = (found.named[key] for key in ("x", "gain", "eps"))
            with graph.inserting_before(node):
                shape = list(value(gain).shape)
                norm = emit(graph, node, aten.rms_norm.default, source, shape, gain, eps)
                absorb(norm, *found.parts)


def _is_rms_norm(found: Match) -> bool:
    """Squares in half precision can overflow, which the one op would hide."""
    source, gain = value(found.named["x"]), found.named["gain"]
    if not is_constant(gain) or not isinstance(found.named["eps"], float):
        return False
    alike = value(gain).dtype == source.dtype == value(found.parts[-1]).dtype
    [squares] = (part for part in found.parts if packet(part) is aten.pow)
    dtypes = {value(part).dtype for part in found.parts}
    exact = value(squares).dtype == torch.float32 and dtypes <= {source.dtype, torch.float32}
    return alike and exact and source.dim() > 0 and sizes_of(value(gain)) == sizes_of(source)[-1:]
