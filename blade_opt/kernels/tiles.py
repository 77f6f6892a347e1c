"""The sizes in which the product kernel can work, and which are worth timing on a problem."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from blade_opt.kernels.registry import tuning

MOST_PARTS = 8
GATED = "gated_"  # before an activation: it is applied to even columns, which multiply odd ones
FEW_CHANNELS = (4, 8)  # an image is padded to one of these, so that a pixel is one load
_MOST_SMALL_TILES, _FEWEST_LARGE_TILES = 400, 90  # around a GPU's multiprocessors
_LEAST_PART_DEPTH = 256
_MOST_SHALLOW = 192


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


LARGE = [Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 4, 3), Tile(128, 64, 64, 4, 3)]
LARGE += [Tile(64, 128, 64, 4, 4)]
SMALL = [Tile(64, 64, 64, 4, 6), Tile(64, 32, 128, 4, 4), Tile(64, 16, 128, 4, 5)]
SMALL += [Tile(64, 32, 128, 4, 6), Tile(32, 32, 256, 4, 4), Tile(16, 32, 256, 4, 5)]
SPLIT = [Tile(64, 64, 64, 4, 6, 1), Tile(64, 64, 64, 4, 6, 2)]
SPLIT += [Tile(64, 32, 128, 4, 4, 1), Tile(64, 32, 128, 4, 4, 2)]
# For little depth. They take little shared memory, so that many programs wait for loads at once.
SHALLOW = [
    Tile(128, 64, 32, 4, 2),
    Tile(128, 32, 32, 4, 2),
    Tile(64, 64, 64, 4, 1),
    Tile(64, 128, 32, 4, 2),
]
TILES = [*LARGE, *SMALL, *SPLIT, *SHALLOW]
STREAMED = [Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 4, 5)]
STREAMED += [Tile(64, 128, 64, 4, 6), Tile(64, 64, 128, 4, 4), Tile(64, 32, 128, 4, 5)]


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def require_chance(tile: Tile, rows: int, weight: Tensor, activation: str = "") -> None:
    """While tuning, declines a tile that cannot win, since each one tried must be compiled."""
    if tuning.active and not _has_chance(tile, rows, weight, activation):
        raise NotImplementedError


def _has_chance(tile: Tile, rows: int, weight: Tensor, activation: str) -> bool:
    one_tap, count = weight.shape[2:].numel() == 1, tile.needed(rows, weight)
    if tile.fill:
        return tile.parts(rows, weight) > 1 and rows > tile.rows // 8
    if tile in SHALLOW:
        return one_tap and weight.shape[1] <= _MOST_SHALLOW and count > _MOST_SMALL_TILES
    if tile in STREAMED and tile.rows == 64:
        return _FEWEST_LARGE_TILES // 3 <= count <= _MOST_SMALL_TILES and rows > 32
    if tile in SMALL:
        suits_rows = rows <= 4 * tile.rows or tile.rows == 64
        return count <= _MOST_SMALL_TILES and suits_rows and (one_tap or tile.rows == 64)
    if weight.dtype.itemsize == 1 or (tile in STREAMED and activation):
        return count >= _FEWEST_LARGE_TILES
    # cuBLAS wins large linear layers that need no second pass, and cuDNN large windows.
    return count >= _FEWEST_LARGE_TILES and weight.dim() == 4 and one_tap and tile.warps == 4
