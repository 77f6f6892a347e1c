"""The one comparison with Torch, used by `optimize`, the tests and the benchmarks."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from blade_opt.config import ToleranceFunction
from blade_opt.structure import leaf_names, split

DEFAULT_TOLERANCE = {
    torch.float64: 1e-9,
    torch.float32: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
TF32_TOLERANCE = 5e-3
EIGHT_BIT_TOLERANCE = 1e-1
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def tolerance_at(precision: str) -> float:
    """The default for a model that `precision=` lowers."""
    return DEFAULT_TOLERANCE[HALVES[precision]] if precision in HALVES else EIGHT_BIT_TOLERANCE


@dataclass(frozen=True)
class Tolerance:
    """The user's limit, or the default for each dtype but no tighter than `floor`."""

    given: float | ToleranceFunction | None = None
    floor: float = 0.0  # set by the coarsest arithmetic that the outputs went through

    def limit(self, dtype: torch.dtype) -> float:
        if not (dtype.is_floating_point or dtype.is_complex):
            return 0.0
        if isinstance(self.given, float):
            return self.given
        return max(self.floor, DEFAULT_TOLERANCE.get(dtype.to_real(), EIGHT_BIT_TOLERANCE))

    def allows(self, actual: torch.Tensor, expected: torch.Tensor, error: float) -> bool:
        if not callable(self.given):
            return error <= self.limit(expected.dtype)
        try:
            verdict = self.given(actual, expected)
        except AssertionError:
            return False
        return verdict is None or bool(verdict)


@dataclass(frozen=True)
class Comparison:
    error: float  # the largest over all outputs
    problem: str | None = None


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Largest difference over largest finite magnitude. NaN and infinity must stand alike."""
    if expected.layout != torch.strided:
        actual, expected = actual.to_dense(), expected.to_dense()
    if expected.is_quantized:
        actual, expected = actual.dequantize(), expected.dequantize()
    if expected.is_complex():
        actual, expected = (torch.view_as_real(t.resolve_conj()) for t in (actual, expected))
    if torch.equal(actual, expected):
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    wide = torch.float64 if expected.dtype == torch.float64 else torch.float32
    actual, expected = actual.to(wide), expected.to(wide)
    alike = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual - expected).abs_().masked_fill_(alike, 0).max().item()
    if difference == 0:
        return 0.0
    magnitude = expected.nan_to_num(0, 0, 0).abs_().max().item()
    return difference / magnitude if magnitude and math.isfinite(difference) else math.inf


def compare(actual: Any, expected: Any, tolerance: Tolerance = Tolerance()) -> Comparison:
    """Compares nested values: container types, dtypes, devices, shapes and numbers."""
    (structure, leaves), (wanted, references) = split(actual), split(expected)
    if not _alike(structure, wanted, tolerance):
        return Comparison(math.inf, "the containers or plain values differ")
    worst = Comparison(0.0)
    for name, leaf, reference in zip(leaf_names(wanted, "output"), leaves, references):
        if (got := _describe(leaf)) != (want := _describe(reference)):
            return Comparison(math.inf, f"{name} is {got}, not {want}")
        if isinstance(reference, torch.Tensor):
            size = relative_error(leaf, reference)
            problem = worst.problem
            if problem is None and not tolerance.allows(leaf, reference, size):
                problem = f"{name} is off by {size:.2g}"
            worst = Comparison(max(size, worst.error), problem)
    return worst


def _describe(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        return f"{leaf.dtype} {list(leaf.shape)} on {leaf.device}"
    return repr(leaf)


def _type_key(kind: type) -> Any:
    """TorchScript makes a new class for a named tuple on every call."""
    return (kind.__name__, kind._fields) if hasattr(kind, "_fields") else kind


def _alike(one: Any, other: Any, tolerance: Tolerance) -> bool:
    """Equality of structures, allowing for floats that were read from a tensor."""
    if one == other:
        return True
    if one[:2] == other[:2] == ("number", float):
        return math.isclose(float(one[2]), float(other[2]), rel_tol=tolerance.limit(torch.float32))
    return (
        len(one) == len(other) == 4
        and (one[0], _type_key(one[1]), one[2]) == (other[0], _type_key(other[1]), other[2])
        and len(one[3]) == len(other[3])
        and all(_alike(a, b, tolerance) for a, b in zip(one[3], other[3]))
    )
