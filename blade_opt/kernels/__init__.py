"""Ops in the `blade_opt` namespace that rewrites put in a graph, and the kernels behind them.

Importing this package registers them all. Triton is imported only when a GPU first needs it.
"""

from blade_opt.kernels import (
    attention,
    convolutions,
    detection,
    group_norm,
    normalization,
    products,
    recurrent,
    resizing,
)

__all__ = [
    "attention",
    "convolutions",
    "detection",
    "group_norm",
    "normalization",
    "products",
    "recurrent",
    "resizing",
]
