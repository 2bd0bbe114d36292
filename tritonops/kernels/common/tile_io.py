"""Loading and storing a [rows, columns] tile of a tensor with any strides.

A row is a tuple of coordinates, such as (image, height, width), and so is a column, most often (channel,).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.indexing import along_last_axis, decode_sizes, decode_strides, encode_strides, offset_of
from tritonops.runtime import Spec


class Layout(NamedTuple):
    """How a tensor lies under a tile."""

    strides: tuple[Any, ...]  # encoded; those of a row's coordinates, then those of a column's
    RUN: Any  # 0 where memory runs along the columns; else it runs along the rows, in aligned runs of this many


class TileIndex(NamedTuple):
    """Where a tile lies: a vector for each coordinate of its rows and of its columns, and which of them exist."""

    rows: tl.tuple
    row_mask: tl.tensor
    columns: tl.tuple
    column_mask: tl.tensor


def runs_along_rows(strides: Sequence[int], row_axes: int) -> bool:
    return strides[-1] > 1 and 0 < strides[row_axes - 1] < strides[-1]


def layout_of(spec: Spec, row_axes: int, run: int = 1) -> Layout:
    """The layout of a tensor whose first `row_axes` axes number the rows.

    The caller promises that the rows of its tiles come in aligned groups of `run` neighbours along the last of them.
    """
    widest = 16 // spec.dtype.itemsize
    if not runs_along_rows(spec.strides, row_axes):
        width = math.gcd(widest, *(stride for stride in spec.strides if stride != 1))
        return Layout(encode_strides(spec.strides, width), tl.constexpr(0))
    last = row_axes - 1
    others = [*spec.strides[:last], *spec.strides[row_axes:], spec.shape[last], run]
    # Each width is another kernel to compile, so a run is 16 bytes or one element.
    whole = spec.strides[last] == 1 and spec.aligned and math.gcd(widest, *others) == widest
    width = widest if whole else 1
    return Layout(encode_strides(spec.strides, width), tl.constexpr(width))


@triton.jit
def _offsets_and_mask(layout: Layout, at: TileIndex, INDEX: tl.constexpr) -> tl.tuple:
    """Triton lays threads along the last axis, so that is the one along which memory runs."""
    rows, row_mask, columns, column_mask = at
    strides = decode_strides(layout.strides, INDEX)
    row = offset_of(rows, strides)
    column = offset_of(columns, strides[len(rows) :])
    if layout.RUN == 0:
        offsets, mask = row[:, None] + column[None, :], row_mask[:, None] & column_mask[None, :]
    else:
        offsets, mask = column[:, None] + row[None, :], column_mask[:, None] & row_mask[None, :]
        if layout.RUN > 1:
            offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, layout.RUN)), (1, layout.RUN))
            mask = tl.max_constancy(mask, (1, layout.RUN))
    return offsets, mask


@triton.jit
def load_tile(tensor: tl.tensor, layout: Layout, at: TileIndex, INDEX: tl.constexpr) -> tl.tensor:
    offsets, mask = _offsets_and_mask(layout, at, INDEX)
    FLAT: tl.constexpr = layout.RUN == 1
    values = tl.load(tensor + along_last_axis(offsets, FLAT), along_last_axis(mask, FLAT), other=0).reshape(mask.shape)
    return values if layout.RUN == 0 else values.T


@triton.jit
def _strips(tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Cut a tile into strips of WIDTH columns, and put each below the one before."""
    strips = tile.reshape(tile.shape[0], tile.shape[1] // WIDTH, WIDTH).permute(1, 0, 2)
    return strips.reshape(tile.shape[0] * tile.shape[1] // WIDTH, WIDTH)


@triton.jit
def load_in_strips(tensor: tl.tensor, layout: Layout, at: TileIndex, INDEX: tl.constexpr) -> tl.tensor:
    """`load_tile` for a loop that Triton pipelines, of rows that are contiguous and whole 16 bytes.

    Triton does not swizzle such a tile in shared memory, where rows of 128 bytes would all start in one bank. Strips of
    64 bytes halve those conflicts. Narrower ones would ask L2 for one sector at a time.
    """
    VECTOR: tl.constexpr = 16 // ((tensor.dtype.element_ty.primitive_bitwidth + 7) // 8)
    WIDTH: tl.constexpr = 4 * VECTOR
    offsets, mask = _offsets_and_mask(layout, at, INDEX)
    strips = tl.max_contiguous(tl.multiple_of(_strips(offsets, WIDTH), (1, VECTOR)), (1, VECTOR))
    values = tl.load(tensor + strips, tl.max_constancy(_strips(mask, WIDTH), (1, VECTOR)), other=0)
    return values.reshape(offsets.shape[1] // WIDTH, offsets.shape[0], WIDTH).permute(1, 0, 2).reshape(offsets.shape)


@triton.jit
def store_tile(tensor: tl.tensor, layout: Layout, values: tl.tensor, at: TileIndex, INDEX: tl.constexpr) -> None:
    offsets, mask = _offsets_and_mask(layout, at, INDEX)
    values = values.to(tensor.dtype.element_ty)
    values = tl.broadcast_to(values if layout.RUN == 0 else values.T, mask.shape)
    FLAT: tl.constexpr = layout.RUN == 1
    tl.store(tensor + along_last_axis(offsets, FLAT), along_last_axis(values, FLAT), along_last_axis(mask, FLAT))


@triton.jit
def load_shifted(
    tensor: tl.tensor, layout: Layout, at: TileIndex, shifts: tl.tuple, width: tl.tensor, INDEX: tl.constexpr
) -> tl.tensor:
    """A tile whose rows each start at a column of their own, with zeros outside the tensor's `width` columns.

    `shifts` encodes a coefficient for each coordinate of a row, then a constant. The row starts at their sum.
    """
    rows, row_mask, column = at.rows, at.row_mask, at.columns[0]
    strides, steps = decode_strides(layout.strides, INDEX), decode_sizes(shifts, INDEX)
    shifted = (offset_of(rows, steps) + steps[len(rows)])[:, None] + column[None, :]
    mask = row_mask[:, None] & (shifted >= 0) & (shifted < width)
    offsets = offset_of(rows, strides)[:, None] + tl.maximum(shifted, 0) * strides[len(rows)]
    return tl.load(tensor + offsets, mask, other=0)
