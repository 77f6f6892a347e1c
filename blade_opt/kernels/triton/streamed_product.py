"""A linear layer whose tiles are moved by Hopper's copy engine.

It comes close to cuBLAS, and so wins where cuBLAS would need a second pass for the ending.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from blade_opt.kernels.tiles import Tile, columns_per_result, multiprocessors
from blade_opt.kernels.triton.endings import activate, activation_number, gated
from blade_opt.kernels.triton.launch import aligned, launch, saturated, tile_place, wait_for_inputs


@triton.jit(do_not_specialize=["rows", "columns", "depth", "has_bias"])
def _streamed_product(
    bias, source, weight, out, rows, columns, depth, has_bias, scale, out_scale,
    ACTIVATION: tl.constexpr, PER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A tile fills a multiprocessor, so a program goes on to the next, and loads it meanwhile."""
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    wait_for_inputs(OVERLAP)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        top, left = tile_place(tile, rows, columns, ROWS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(depth, DEPTH)):
            given, held = source.load([top, step * DEPTH]), weight.load([left, step * DEPTH])
            total = tl.dot(given, held.T, total)
        column = left + tl.arange(0, COLUMNS)
        shift = tl.load(bias + column, (column < columns) & (has_bias != 0), 0).to(tl.float32)
        total = total * scale + shift[None, :]
        if PER == 2:
            result = gated(total, ACTIVATION)
        else:
            result = activate(total, ACTIVATION, out.dtype.primitive_bitwidth)
        if out.dtype.is_fp8():
            result = saturated(result * out_scale)
        out.store([top, left // PER], result.to(out.dtype))


def streamed_product(
    tile: Tile,
    source: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    activation: str,
    scales: tuple[float, float],
) -> torch.Tensor:
    """Every row of every tensor must be a multiple of 16 bytes long."""
    (columns, depth), per = weight.shape, columns_per_result(activation)
    rows, step = source.numel() // depth, tile.depth * 2 // source.dtype.itemsize

    def in_tiles(tensor: torch.Tensor, *shape: int) -> TensorDescriptor:
        width = tensor.shape[-1]
        return TensorDescriptor(tensor, [tensor.numel() // width, width], [width, 1], list(shape))

    launch(
        _streamed_product,
        (min(tile.needed(rows, weight), multiprocessors(out.device)),),
        weight.view(torch.float16) if bias is None else bias,
        in_tiles(aligned(source), tile.rows, step),
        in_tiles(aligned(weight), tile.columns, step),
        in_tiles(out, tile.rows, tile.columns // per),
        *(rows, columns, depth, int(bias is not None), *scales),
        *(activation_number(activation), per, tile.rows, tile.columns, step),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
