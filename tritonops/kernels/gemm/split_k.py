"""The split-K reduction: add the partial sums in a fixed order, then apply the epilogue."""

from __future__ import annotations

import math
from typing import NamedTuple

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.dependent_launch import dependent_launch, wait_for_predecessor
from tritonops.kernels.common.indexing import (
    decode_sizes,
    decode_strides,
    encode_divisors,
    encode_sizes,
    index_type,
    unravel,
    widen,
)
from tritonops.kernels.common.tile_io import Layout, TileIndex, layout_of, load_shifted, load_tile, runs_along_rows
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.repack import encode_widths, memory_tile
from tritonops.runtime import Plan, Spec, Target


class Terms(NamedTuple):
    """Partial sums as the terms of a result: the axes to sum over, then the result's own."""

    spec: Spec
    shifts: Ints | None = None  # as for `plan_repack`, over the axes of `spec`
    block: Ints = ()  # if given, the spatial axes count blocks of this size, and are followed by those of one block

    def summed_sizes(self, result: Spec) -> Ints:
        return self.spec.shape[: -len(result.shape) - len(self.block)]


@triton.jit
def _in_blocks(pixel: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """(image, position...) as (image, block..., position within it...)."""
    outer, inner = (pixel[0],), ()
    for a in tl.static_range(len(BLOCK)):
        outer, inner = outer + (pixel[a + 1] // BLOCK[a],), inner + (pixel[a + 1] % BLOCK[a],)
    return outer + inner


@triton.jit
def split_k_reduce_kernel(
    y: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    partials: tl.tensor,
    epilogue: Epilogue,
    layout: Layout,
    term_sizes: tl.tuple,
    row_sizes: tl.tuple,
    counts: tl.tuple,
    shifts: tl.tuple,
    widths: tl.tuple,
    column_tiles: tl.tuple,
    BLOCK: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    first_program: tl.tuple,
) -> None:
    """One [BLOCK_M, BLOCK_N] tile of y. It loads TERMS partial sums at a time, so that a small y keeps memory busy."""
    wait_for_predecessor(PDL)
    partial_width, width = decode_strides(widths, INDEX)
    term_count, row_count = decode_sizes(counts, INDEX)
    row_tile, column_tile = unravel(tl.program_id(0) - decode_sizes(first_program, tl.int32)[0], column_tiles)
    row_tile, column = row_tile.to(INDEX), column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    lane = tl.arange(0, TERMS * BLOCK_M)
    row = row_tile * BLOCK_M + lane % BLOCK_M
    total = widen(tl.zeros((TERMS * BLOCK_M, BLOCK_N), partials.dtype.element_ty))
    for first in range(0, term_count, TERMS):
        term = first + lane // BLOCK_M
        place = unravel(row, row_sizes)
        if BLOCK is not None:
            place = _in_blocks(place, BLOCK)
        rows = unravel(term, term_sizes)[1:] + place
        read = TileIndex(rows, (term < term_count) & (row < row_count), (column,), column < width)
        if shifts is None:
            total += load_tile(partials, layout, read, INDEX)
        else:
            total += load_shifted(partials, layout, read, shifts, partial_width, INDEX)
    total = tl.sum(total.reshape(TERMS, BLOCK_M, BLOCK_N), 0)
    row = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    at = TileIndex(unravel(row, row_sizes), row < row_count, (column,), column < width)
    apply_epilogue(total, row_tile, at, y, extras, (alpha, beta, slope), epilogue, INDEX)


def plan_split_k_reduction(target: Target, output: Output, summed: Terms) -> tuple[Plan, int]:
    """Also returns the number of row tiles."""
    partials, shifts, block = summed
    *row_sizes, width = output.y.shape
    term_sizes = summed.summed_sizes(output.y)
    term_count, row_count = math.prod(term_sizes), math.prod(row_sizes)
    terms = 1 if term_count == 1 or target.is_interpreter else 4 if output.y.numel >= 2**18 else 16
    row_axes = len(row_sizes)
    transposing = runs_along_rows(output.y.strides, row_axes) or partials.strides[-1] > 1
    rows, columns = memory_tile(target, row_count, width, transposing, 4096 // terms)
    arguments = {
        "epilogue": output.epilogue(target, row_axes),
        "layout": layout_of(partials, len(partials.shape) - 1),
        "term_sizes": encode_divisors(term_sizes),
        "row_sizes": encode_divisors(row_sizes[1:]),
        "counts": encode_sizes((term_count, row_count)),
        "shifts": shifts and encode_sizes(shifts),
        "widths": encode_widths(partials.shape[-1], width),
        "column_tiles": encode_divisors([ceil_div(width, columns)]),
        "BLOCK": block or None,
        "TERMS": terms,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index_type(output.reach, partials.span + terms * partials.strides[0]),
        "first_program": encode_sizes([0]),
        "num_warps": 8,  # as the sum has that it may be paired with
        **dependent_launch(target),
    }
    row_tiles = ceil_div(row_count, rows)
    grid = (row_tiles * ceil_div(width, columns),)
    variant = "shifted" if shifts else f"{terms} at a time" + ", from blocks" * bool(block)
    return Plan(split_k_reduce_kernel, grid, arguments, partials.bytes + output.bytes, variant=variant), row_tiles
