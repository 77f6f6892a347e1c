"""The sizes in which the product kernel can work, and which are worth timing on a problem."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from blade_opt.kernels.registry import is_hopper_or_later, tuning

MOST_PARTS = 8
GATED = "gated_"  # before an activation: it is applied to even columns, which multiply odd ones
LIBRARY_ENDINGS = ("gelu", "gelu_tanh", "relu")  # cuBLAS has these built in
FEW_CHANNELS = (4, 8)  # an image is padded to one of these, so that a pixel is one load
_MOST_SMALL_TILES, _FEWEST_LARGE_TILES = 400, 90  # around a GPU's multiprocessors
_LEAST_PART_DEPTH = 256


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # Few tiles leave most of a GPU idle. If not 0, the depth is cut into parts until each
    # multiprocessor has so many programs.
    fill: int = 0

    def needed(self, rows: int, weight: Tensor) -> int:
        return -(-rows // self.rows) * -(-len(weight) // self.columns)

    def parts(self, rows: int, weight: Tensor) -> int:
        room = self.fill * multiprocessors(weight.device) // self.needed(rows, weight)
        return max(1, min(room, MOST_PARTS, weight.numel() // len(weight) // _LEAST_PART_DEPTH))


_LARGE = [Tile(128, 128, 64, 4, 3), Tile(128, 64, 64, 4, 3), Tile(64, 128, 64, 4, 4)]
_SMALL = [Tile(64, 64, 64, 4, 6), Tile(64, 32, 128, 4, 4), Tile(64, 16, 128, 4, 5)]
SPLIT = [Tile(64, 64, 64, 4, 6, 1), Tile(64, 64, 64, 4, 6, 2)]
SPLIT += [Tile(64, 32, 128, 4, 4, 1), Tile(64, 32, 128, 4, 4, 2)]
_NARROW = [Tile(128, 32, 32, 4, 2), Tile(64, 64, 64, 4, 1)]  # for a mobile net's few channels
TILES = [*_LARGE, *_SMALL, *SPLIT, *_NARROW]
STREAMED = Tile(128, 256, 64, 8, 3)


def columns_per_result(activation: str) -> int:
    return 1 + activation.startswith(GATED)


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def require_chance(tile: Tile, rows: int, weight: Tensor, activation: str = "") -> None:
    """While tuning, declines a tile that cannot win, since each one tried must be compiled."""
    if tuning.active and not _has_chance(tile, rows, weight, activation):
        raise NotImplementedError


def _has_chance(tile: Tile, rows: int, weight: Tensor, activation: str) -> bool:
    count, eight_bits = tile.needed(rows, weight), weight.dtype.itemsize == 1
    pointwise = weight.dim() == 4 and weight.shape[2:].numel() == 1
    if tile.fill:
        return tile.parts(rows, weight) > 1 and rows > tile.rows // 8
    if tile in _SMALL:
        return count <= _MOST_SMALL_TILES
    if tile in _NARROW:
        return pointwise and len(weight) % 64 != 0 and count > _MOST_SMALL_TILES
    # cuDNN wins large windows, and cuBLAS the large linear layers that it can also end.
    if tile == STREAMED:
        wins = bool(activation) and (eight_bits or activation not in LIBRARY_ENDINGS)
    else:
        wins = pointwise or (eight_bits and not is_hopper_or_later(weight.device))
    return wins and count >= _FEWEST_LARGE_TILES
