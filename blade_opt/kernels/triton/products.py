"""A matrix product or channels-last convolution, with bias, residual and activation fused in."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from blade_opt.kernels.tiles import FEW_CHANNELS, Tile, columns_per_result
from blade_opt.kernels.triton.endings import activation_number, finish, gated, normed, store
from blade_opt.kernels.triton.launch import aligned, in_grains, launch, tile_place, wait_for_inputs

_GEOMETRY = "height width out_height out_width taps_x taps stride_y stride_x pad_y pad_x"
_GEOMETRY += " gap_y gap_x"
_VARYING = "rows columns depth second_depth has_bias has_residual activation"


@triton.jit(do_not_specialize=f"{_VARYING} {_GEOMETRY}".split())
def _product(
    source, weight, bias, norm, residual, out, rows,
    columns, COLUMN_GRAIN: tl.constexpr, depth, DEPTH_GRAIN: tl.constexpr,
    second, second_weight, second_depth, has_bias, has_residual, activation, scale, out_scale,
    height, width, out_height, out_width, taps_x, taps, stride_y, stride_x, pad_y, pad_x,
    gap_y, gap_x, WINDOWED: tl.constexpr, FEW: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PER: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    results, depth = columns * COLUMN_GRAIN, depth * DEPTH_GRAIN
    columns, second_depth = results * PER, second_depth * DEPTH_GRAIN
    first_row, first_column = tile_place(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    row, column = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    group, groups = tl.program_id(2), tl.num_programs(2)  # `columns` and `depth` are of one group
    if FEW:  # so few channels that a step spans several taps
        depth = FEW
        steps = tl.cdiv(taps * FEW, DEPTH)
    else:
        per_tap = tl.cdiv(depth, DEPTH)
        steps = taps * per_tap + (0 if second is None else tl.cdiv(second_depth, DEPTH))
    share = tl.cdiv(steps, tl.num_programs(1))
    begin = tl.program_id(1) * share
    end = tl.minimum(begin + share, steps)
    weights = weight + (group * columns + column % columns)[None, :] * (depth * taps)
    bias += group * columns
    shift = tl.load(bias + column, (column < columns) & (has_bias != 0), 0).to(tl.float32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    image = (row % rows // (out_height * out_width))[:, None]
    top = (row // out_width % out_height * stride_y - pad_y)[:, None]
    left = (row % out_width * stride_x - pad_x)[:, None]
    corner = (image * height + top) * width + left
    if WINDOWED:
        pitch = depth if FEW else depth * groups
        corner = corner * pitch + group * depth
        wait_for_inputs(OVERLAP)
        for step in range(begin, end):
            if FEW:
                flat = step * DEPTH + tl.arange(0, DEPTH)
                tap, at, present = flat[None, :] // FEW, flat % FEW, flat // FEW < taps
            else:
                tap, at = step // per_tap, step % per_tap * DEPTH + tl.arange(0, DEPTH)
                flat, present = tap * depth + at, at < depth
            down, right = tap // taps_x * gap_y, tap % taps_x * gap_x
            y, x = top + down, left + right
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width) & present[None, :]
            pixels = source + (corner + (down * width + right) * pitch) + at[None, :]
            given = tl.load(pixels, inside, other=0.0)
            held = tl.load(weights + flat[:, None], present[:, None], other=0.0)
            total = tl.dot(given, held, total)
    else:
        starts = source + (row % rows)[:, None] * depth
        if second is not None:
            second += corner * second_depth
            second_weight += (column % columns)[None, :] * second_depth
        wait_for_inputs(OVERLAP)
        for step in range(begin, end):
            own, inputs, factors, limit = step, starts, weights, depth
            if second is not None:  # one loop over both, so that loads stay ahead
                late = step >= per_tap
                own, limit = (
                    tl.where(late, step - per_tap, step),
                    tl.where(late, second_depth, depth),
                )
                inputs = tl.where(late, second, starts)
                factors = tl.where(late, second_weight, weights)
            at = own * DEPTH + tl.arange(0, DEPTH)
            given = tl.load(inputs + at[None, :], (at < limit)[None, :], other=0.0)
            held = tl.load(factors + at[:, None], (at < limit)[:, None], other=0.0)
            total = tl.dot(given, held, total)
    total = total * scale + shift[None, :]
    total = normed(total, norm, (group * columns + column)[None, :], groups * columns, out)
    if PER == 2:
        total, activation = gated(total, activation), 0
        column = first_column // 2 + tl.arange(0, COLUMNS // 2)
    places = ((tl.program_id(1) * rows + row[:, None]) * groups + group) * results + column[None, :]
    valid = (row < rows)[:, None] & (column < results)[None, :]
    store(total, places, valid, residual, out, has_residual, activation, out_scale)


class Operands(NamedTuple):
    """All tensors are dense with channels last."""

    source: torch.Tensor
    weight: torch.Tensor
    window: Sequence[int] | None = None  # the values that _GEOMETRY names
    # The source and weight of a pointwise convolution to add. The window is then its own.
    second: tuple[torch.Tensor, torch.Tensor] | None = None
    scale: float = 1.0
    groups: int = 1  # more need a window, and a tile that is not split


def product(
    tile: Tile,
    operands: Operands,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    activation: str,
    out_scale: float = 1.0,
    norm: torch.Tensor | None = None,
) -> torch.Tensor:
    ending = (bias, residual, out, activation, out_scale, norm)
    if not tile.fill:
        return _launch(tile, 1, operands, *ending)
    per = columns_per_result(activation)
    parts = product_in_parts(tile, operands, torch.Size((*out.shape[:-1], out.shape[-1] * per)))
    return finish(parts, len(operands.weight) // per, *ending)


def product_in_parts(tile: Tile, operands: Operands, shape: torch.Size) -> torch.Tensor:
    """In fp32, the product over each part of the depth. Their sum is a result of this shape."""
    parts = tile.parts(shape.numel() // len(operands.weight), operands.weight)
    out = operands.source.new_empty((parts, *shape), dtype=torch.float32)
    return _launch(tile, parts, operands, None, None, out, "", 1.0, None)


def _launch(
    tile: Tile,
    parts: int,
    operands: Operands,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    activation: str,
    out_scale: float,
    norm: torch.Tensor | None,
) -> torch.Tensor:
    source, weight, window, second, scale, groups = operands
    per, depth = columns_per_result(activation), weight.shape[1]
    columns = len(weight) // per // groups
    rows, spare = out.numel() // (columns * groups * parts), out if bias is None else bias
    depths = in_grains(depth, source.dtype)
    added = (aligned(second[0]), second[1], second[1].shape[1] // depths[1]) if second else None
    launch(
        _product,
        (triton.cdiv(rows, tile.rows) * triton.cdiv(columns * per, tile.columns), parts, groups),
        *(aligned(source), weight, spare, norm),
        *(spare if residual is None else aligned(residual), out),
        *(rows, *in_grains(columns, out.dtype), *depths, *(added or (None, None, 0))),
        *(int(bias is not None), int(residual is not None)),
        *(activation_number(activation), scale, out_scale, *(window or (1,) * 12)),
        WINDOWED=bool(window and not second),
        FEW=depth if window and not second and groups == 1 and depth in FEW_CHANNELS else 0,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth * 2 // source.dtype.itemsize,
        PER=per,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
