"""A seeded part of PyTorch's operator samples. `python -m benchmarks.operators` runs them all."""

import random

import pytest

from benchmarks.operators import operators, try_operator

PARTS, PER_PART = 4, 15


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_operator_samples(part, device):
    chosen = random.Random(0).sample(operators(), PARTS * PER_PART)[part::PARTS]
    outcomes = [try_operator(op, device, per_dtype=2) for op in chosen]
    assert [(each.name, each.faults) for each in outcomes if each.faults] == []
    assert sum(bool(each.in_engine) for each in outcomes) >= 3
