"""A fused engine is its graph. The choices among its kernels are saved once for the whole file."""

from typing import Any

import torch

from blade_opt.backends.fused import FusedEngine
from blade_opt.ir.blank_inputs import runs_on_zeros
from blade_opt.kernels.tuning import tune


def pack(engine: FusedEngine) -> dict[str, Any]:
    return engine.source


def restore(saved: dict[str, Any], device: torch.device) -> FusedEngine:
    return FusedEngine(saved)


def rebuild(saved: dict[str, Any], device: torch.device) -> FusedEngine:
    retune(saved, device)
    return FusedEngine(saved)


def retune(source: dict[str, Any], device: torch.device) -> None:
    """A file holds no samples, so time on zeros: a kernel's time depends on no value."""
    if not runs_on_zeros(source["graph"]):
        return
    samples = [
        [
            torch.zeros(shape, dtype=dtype, device=device)
            for shape, dtype in zip(each, source["dtypes"])
        ]
        for each in source["sampled"]
    ]
    tune(source["graph"], samples, device)
