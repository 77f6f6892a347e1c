# mypy: allow-untyped-defs
"""Letting a step's kernels fetch their weights, keys and values while earlier ones still run.

Each kernel of a step moves so little data that its time is the wait for memory. So it lets the next
one start at once, reads what was written before the step began, and only then waits for its inputs.
A wait ends when the kernel before has ended, which has waited in turn, so the order is kept.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def start_next(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()
