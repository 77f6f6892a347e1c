# mypy: allow-untyped-defs
"""A linear layer on few rows. A program fetches all its weights before its input exists."""

import math

import triton
import triton.language as tl
from torch import Tensor

from blade_opt.kernels.tiles import columns_per_result
from blade_opt.kernels.triton.endings import activate, activation_number, gated
from blade_opt.kernels.triton.launch import aligned, launch, wait_for_inputs

_MAX_PART = 1024  # of the depth; sizes must be powers of 2, so a depth of 768 is three parts
_MAX_PARTS = 12
_MAX_HELD_PER_THREAD = 192  # weights, two to a register
_LEAST_DOT_DEPTH = 16


@triton.jit(do_not_specialize=["rows", "has_bias", "has_residual", "activation"])
def _thin_product(
    source, weight, bias, residual, out, rows, columns, has_bias, has_residual, activation,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr,
    WARPS: tl.constexpr, PER: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    depth: tl.constexpr = PART * PARTS
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    if ROWS == 1:
        at = tl.broadcast_to(tl.arange(0, PART)[None, :], COLUMNS, PART)
        weights, inputs = weight + column[:, None] * depth + at, source + row[:, None] * depth + at
        present = (row < rows)[:, None]
    else:  # each warp multiplies its own share of the depth
        share: tl.constexpr = PART // WARPS
        first, at = tl.arange(0, WARPS)[:, None, None] * share, tl.arange(0, share)
        weights = weight + column[None, None, :] * depth + first + at[None, :, None]
        inputs = source + row[None, :, None] * depth + first + at[None, None, :]
        present = (row < rows)[None, :, None]
    held = ()
    for part in tl.static_range(PARTS):
        held = held + (tl.load(weights + part * PART),)  # type: ignore[assignment]
    total = tl.load(bias + column, has_bias != 0, 0).to(tl.float32)[None, :]
    wait_for_inputs(OVERLAP)

    given = ()
    for part in tl.static_range(PARTS):
        given = given + (tl.load(inputs + part * PART, present, 0),)  # type: ignore[assignment]
    places, valid = row[:, None] * columns + column[None, :], (row < rows)[:, None]
    total += tl.load(residual + places, valid & (has_residual != 0), 0).to(tl.float32)
    if ROWS == 1:
        sums = tl.zeros((COLUMNS, PART), tl.float32)
        for part in tl.static_range(PARTS):
            sums += held[part].to(tl.float32) * given[part].to(tl.float32)
        total += tl.sum(sums, 1)[None, :]
    else:
        sums = tl.zeros((WARPS, ROWS, COLUMNS), tl.float32)
        for part in tl.static_range(PARTS):
            sums = tl.dot(given[part], held[part], sums)
        total += tl.sum(sums, 0)
    if PER == 2:
        column = tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        total, places = gated(total, activation), row[:, None] * (columns // 2) + column[None, :]
    else:
        total = activate(total, activation, 32)
    tl.store(out + places, total.to(out.dtype.element_ty), valid)


def thin_product(
    tile: tuple[int, int, int],
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
) -> Tensor:
    """Raises NotImplementedError if the tile does not suit the weight."""
    tile_rows, tile_columns, warps = tile
    columns, depth = weight.shape
    part = math.gcd(depth, _MAX_PART)
    too_many = depth > _MAX_PARTS * part or tile_columns * depth > _MAX_HELD_PER_THREAD * 32 * warps
    if too_many or columns % tile_columns or part < _LEAST_DOT_DEPTH * warps:
        raise NotImplementedError
    per = columns_per_result(activation)
    rows, out = source.numel() // depth, source.new_empty(*source.shape[:-1], columns // per)
    launch(
        _thin_product, (columns // tile_columns, triton.cdiv(rows, tile_rows)),
        aligned(source.contiguous()), weight, out if bias is None else bias,
        out if residual is None else aligned(residual.contiguous()), out, rows, columns,
        int(bias is not None), int(residual is not None), activation_number(activation),
        tile_rows, tile_columns, part, depth // part, warps, per, num_warps=warps,
    )  # fmt: skip
    return out
