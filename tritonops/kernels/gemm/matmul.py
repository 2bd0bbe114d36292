"""Batched matmul, which also serves linear layers and 1×1 convolutions."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.kernels.common.indexing import decode_sizes, decode_strides, offset_of, size_of, unravel
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.gemm.epilogue import apply_to_slices, transposed_slices
from tritonops.kernels.gemm.output import Epilogue, Extras
from tritonops.kernels.gemm.tf32 import rounding_dot
from tritonops.kernels.gemm.tiling import zero_accumulator


@triton.jit
def _load_block(
    matrix: tl.tensor,
    strides: tl.tuple,
    batch: tl.tuple,
    corner: tl.tuple,
    sizes: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """The [HEIGHT, WIDTH] block at `corner` of one matrix of a batch, with zeros beyond its `sizes`."""
    if FORM == "pointer":
        row, column = corner[0] + tl.arange(0, HEIGHT)[:, None], corner[1] + tl.arange(0, WIDTH)[None, :]
        offsets = offset_of(batch + (row, column), strides)
        block = tl.load(matrix + offsets, (row < sizes[0]) & (column < sizes[1]), other=0)
    else:
        index = tl.where(strides[0] == 0, 0, batch[0]).to(tl.int32)
        row, column = corner[0].to(tl.int32), corner[1].to(tl.int32)
        if FORM == "descriptor":
            block = matrix.load([index, row, column]).reshape(HEIGHT, WIDTH)
        else:
            block = matrix.load([index, column, row]).reshape(WIDTH, HEIGHT).T
    return block


@triton.jit
def matmul_kernel(
    y: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    a: tl.tensor,
    b: tl.tensor,
    epilogue: Epilogue,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    more_strides: tl.tuple,
    sizes: tl.tuple,
    counts: tl.tuple,
    band_sizes: tl.tuple,
    batch_sizes: tl.tuple,
    A_FORM: tl.constexpr,
    B_FORM: tl.constexpr,
    PERSISTENT: tl.constexpr,
    SWAP_AB: tl.constexpr,
    SLICES: tl.constexpr,
    ROUND: tl.constexpr,
    OPERAND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One [BLOCK_M, BLOCK_N] tile of a @ b, over one split of the reduction.

    A persistent program goes on to further tiles, and loads for the next while it stores the last. With SWAP_AB it
    computes the transpose. A column then lies in four threads, not in every warp, so the epilogue sums it cheaply.
    """
    m, n, k = decode_strides(sizes, INDEX)
    tiles, steps = decode_sizes(counts, tl.int32)
    tl.assume(steps > 0)  # a loop that might not run makes ptxas serialise the matmuls
    a_steps, b_steps = decode_strides(a_strides, INDEX), decode_strides(b_strides, INDEX)
    first = tl.program_id(0)
    end, stride = (tiles, tl.num_programs(0)) if PERSISTENT else (first + 1, 1)
    for tile in tl.range(first, end, stride, flatten=PERSISTENT):
        # Neighbouring programs work down a band of row tiles, so that they share blocks of b in L2.
        band, column_tile, member = unravel(tile, band_sizes)
        row_tile = band * size_of(band_sizes[1]) + member
        place = unravel(row_tile, batch_sizes)
        batch, top, left = place[:-1], place[len(place) - 1].to(INDEX) * BLOCK_M, column_tile.to(INDEX) * BLOCK_N

        acc = zero_accumulator(BLOCK_N if SWAP_AB else BLOCK_M, BLOCK_M if SWAP_AB else BLOCK_N, OPERAND)
        for step in range(steps):
            inner = (tl.program_id(1) * steps + step).to(INDEX) * BLOCK_K
            a_block = _load_block(a, a_steps, batch, (top, inner), (m, k), BLOCK_M, BLOCK_K, A_FORM)
            b_block = _load_block(b, b_steps, batch, (inner, left), (k, n), BLOCK_K, BLOCK_N, B_FORM)
            if OPERAND.is_int():  # tensor cores have no wide integers
                acc += tl.sum(a_block.to(tl.int64)[:, :, None] * b_block.to(tl.int64)[None, :, :], 1)
            else:
                first_block, second_block = (b_block.T, a_block.T) if SWAP_AB else (a_block, b_block)
                acc = rounding_dot(first_block, second_block, acc, ROUND, PRECISION, epilogue.HAS_PTX)

        column, scalars = left + tl.arange(0, BLOCK_N), (alpha, beta, slope)
        if more_strides is not None:
            more, more_steps = extras.more_k, decode_strides(more_strides, INDEX)
            tl.assume(n > 0)
            for start in range(0, n, BLOCK_K):
                rows = _load_block(more.source, more_steps, batch, (top, start), (m, n), BLOCK_M, BLOCK_K, "pointer")
                filters = _load_block(more.matrix, (n, 1), (), (left, start), (n, n), BLOCK_N, BLOCK_K, "pointer")
                pair = (filters, rows.T) if SWAP_AB else (rows, filters.T)
                acc = tl.dot(*pair, acc, input_precision=PRECISION, out_dtype=acc.dtype)
            acc += tl.load(more.constant + column, column < n, 0).expand_dims(1 if SWAP_AB else 0)
        places: tl.tuple = ()
        for s in tl.static_range(SLICES):
            row = top + s * (BLOCK_M // SLICES) + tl.arange(0, BLOCK_M // SLICES)
            places += (TileIndex(batch + (row,), row < m, (column,), column < n),)
        slices = transposed_slices(acc, y, SLICES) if SWAP_AB else (acc,)
        apply_to_slices(slices, row_tile, places, y, extras, scalars, epilogue, INDEX)
