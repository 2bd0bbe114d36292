"""A tiled copy that puts an operand into the layout that a GEMM needs."""

from __future__ import annotations

import math
from typing import Any

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div, next_power_of_2
from tritonops.kernels.common.indexing import (
    decode_sizes,
    decode_strides,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    unravel,
)
from tritonops.kernels.common.tile_io import (
    Layout,
    TileIndex,
    layout_of,
    load_shifted,
    load_tile,
    runs_along_rows,
    store_tile,
)
from tritonops.kernels.common.views import permuted, tile_reach, with_merged_rows
from tritonops.kernels.gemm.tf32 import round_to_tf32
from tritonops.runtime import Plan, Spec, Target, register_limit


@triton.jit
def repack_kernel(
    packed: tl.tensor,
    source: tl.tensor,
    packed_layout: Layout,
    source_layout: Layout,
    row_sizes: tl.tuple,
    row_count: tl.tuple,
    shifts: tl.tuple,
    widths: tl.tuple,
    column_tiles: tl.tuple,
    ROUND: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Copy one tile, with zeros in the columns that the source does not have.

    With `shifts`, each row of the source starts at a column of its own, which is how block-diagonal and banded
    filters are made.
    """
    source_width, width = decode_strides(widths, INDEX)
    row_tile, column_tile = unravel(tl.program_id(0), column_tiles)
    row = row_tile.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = column_tile.to(INDEX) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, row_mask = unravel(row, row_sizes), row < decode_sizes(row_count, INDEX)[0]
    read = TileIndex(rows, row_mask, (column,), column < source_width)
    if shifts is None:
        values = load_tile(source, source_layout, read, INDEX)
    else:
        values = load_shifted(source, source_layout, read, shifts, source_width, INDEX)
    values = round_to_tf32(values, ROUND)
    store_tile(packed, packed_layout, values, TileIndex(rows, row_mask, (column,), column < width), INDEX)


def encode_widths(*widths: int) -> tuple[Any, ...]:
    """A width may be a batch or a sequence, so the compiler learns only how many columns share a mask."""
    return tuple(encode_strides([width], math.gcd(width, 8))[0] for width in widths)


def memory_tile(target: Target, rows: int, width: int, transposing: bool, elements: int = 4096) -> tuple[int, int]:
    """Rows and columns of a tile that only moves data. A transposing one is near square, to be wide both ways."""
    if target.is_interpreter:
        columns = min(next_power_of_2(width), 1024)
        return min(next_power_of_2(rows), 2**18 // columns), columns
    columns = min(next_power_of_2(width), 64 if transposing else 256, elements)
    while columns > 32 and ceil_div(width, columns) * columns > 1.2 * width:
        columns //= 2
    return min(elements // columns, 1024), columns


def plan_repack(target: Target, packed: Spec, source: Spec, shifts: Ints | None, rounds: bool) -> Plan:
    """Copy `source` into `packed`, which has the same shape but for a last axis that may be longer.

    `shifts` has a coefficient for each axis but the last, then a constant: column c of a row is read from the
    source's column c + Σ coefficient × coordinate + constant.
    """
    *shape, width = packed.shape
    # Rows follow the source's own order, so that a transposing copy reads along memory.
    order = sorted(range(len(shape)), key=lambda axis: -source.strides[axis] if source.strides[axis] else -math.inf)
    specs = packed, source, packed._replace(strides=shifts or packed.strides)
    packed_view, source_view, shifted = with_merged_rows(*(permuted(spec, (*order, -1)) for spec in specs))
    sizes = packed_view.shape[:-1]
    count = math.prod(sizes)
    rows, columns = memory_tile(target, count, width, runs_along_rows(source_view.strides, len(sizes)))
    arguments = {
        "packed_layout": layout_of(packed_view, len(sizes), rows),
        "source_layout": layout_of(source_view, len(sizes), rows),
        "row_sizes": encode_divisors(sizes[1:]),
        "row_count": encode_sizes([count]),
        "shifts": shifts and encode_sizes(shifted.strides),
        "widths": encode_widths(source.shape[-1], width),
        "column_tiles": encode_divisors([ceil_div(width, columns)]),
        "ROUND": rounds,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index_type(tile_reach(packed_view), tile_reach(source_view)),
        **register_limit(target, 128),
    }
    variant = "shifted" if shifts else "transposing" if arguments["source_layout"].RUN else "straight"
    variant += ", rounding" * rounds
    grid = (ceil_div(count, rows) * ceil_div(width, columns),)
    return Plan(repack_kernel, grid, arguments, packed.bytes + source.bytes, variant=variant)
