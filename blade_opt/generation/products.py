"""Offers the tuner kernels for linear layers on very few rows, as a decoder step has."""

from functools import partial
from typing import Any

from torch import Tensor

from blade_opt.kernels.products import linear
from blade_opt.kernels.registry import TUNABLES, tuning

# Rows and columns of a program, and its warps.
TILES = [(1, 4, 4), (1, 8, 2), (16, 8, 8), (16, 16, 4), (16, 32, 8)]
_MAX_ROW_TILES = 8  # each reads the weights again


def _thin_linear(tile: tuple[int, int, int], source: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    from blade_opt.generation.kernels.thin_product import thin_product

    bias, residual, activation, scales, _ = rest
    cannot_win = source.numel() > _MAX_ROW_TILES * tile[0] * weight.shape[1]
    if scales is not None or (tuning.active and cannot_win):
        raise NotImplementedError
    return thin_product(tile, source, weight, bias, residual, activation)


def offer_thin_products() -> None:
    tunable = TUNABLES[linear]
    tunable.implementations = [*tunable.implementations, *(partial(_thin_linear, t) for t in TILES)]
