"""How a kernel walks its iteration space: as a matrix, whose rows and columns are each a group of merged axes.

With reductions, the columns are the reduced axes. Without, they are the axes that are innermost in memory. An operand
that lacks a group is loaded as one row or one column of the tile, so a broadcast costs no traffic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl

from tritonops.geometry import Ints, ceil_div, merge_axes, next_power_of_2
from tritonops.kernels.common.indexing import index_type
from tritonops.runtime import Target

_INTERPRETER_TILE = 2**18
_POINTWISE_TILE = 2048
_REDUCTION_TILE = 4096
_LONGEST_HELD_ROW = 8192  # a longer row would spill, so it is read again for each pass
_SHORTEST_WITH_TAIL = 2**16


class Access(NamedTuple):
    """Something that a kernel walks: a tensor, or with no dtype, a numbering of the elements."""

    strides: dict[int, int]  # by axis
    dtype: torch.dtype | None


class Demands(NamedTuple):
    """What a kernel's code asks of its tile."""

    passes: int  # the sweeps that reductions force
    holds_rows: bool  # a tile must have whole rows
    most_per_thread: int  # elements


@dataclass(frozen=True)
class Group:
    sizes: Ints
    strides: tuple[Ints, ...]  # of each access

    @property
    def total(self) -> int:
        return math.prod(self.sizes)

    def is_linear(self, access: int) -> bool:
        """Whether one stride takes an access through the whole group, with no division."""
        return len(merge_axes(self.sizes, self.strides[access])[0]) <= 1

    def reach(self, access: int, block: int) -> int:
        """A bound on its offsets, those of the masked lanes past the end included."""
        outermost = ceil_div(self.total + block, max(math.prod(self.sizes[1:]), 1))
        return sum(
            size * stride for size, stride in zip((outermost, *self.sizes[1:]), self.strides[access], strict=False)
        )


@dataclass(frozen=True)
class Tiling:
    rows: Group
    columns: Group
    column_axes: frozenset[int]
    reduces: bool
    width: int  # the elements of the narrowest tensor that make 16 bytes
    block: tuple[int, int]
    looped: bool = False  # a program steps through its columns; otherwise it has one tile
    parts: int = 1  # programs to a row of tiles
    tail: bool = False  # the last few elements are done apart, so that the others move as whole vectors

    @property
    def warps(self) -> int:
        return min(max(math.prod(self.block) // 512, 4), 16)

    @property
    def index_type(self) -> tl.dtype:
        (rows, columns), count = self.block, len(self.columns.strides)
        offsets = (self.rows.reach(access, rows) + self.columns.reach(access, columns) for access in range(count))
        return index_type(self.rows.total * self.parts, self.columns.total, *offsets)


def tile(
    sizes: Sequence[int],
    axes: frozenset[int],
    reduced: frozenset[int],
    accesses: Sequence[Access],
    demands: Demands,
    target: Target,
) -> Tiling:
    """Among equally large `accesses`, the first sets the order."""

    def extent(access: Access) -> int:
        return math.prod(sizes[axis] for axis, stride in access.strides.items() if stride)

    def group(members: Sequence[int]) -> Group:
        shape = [sizes[axis] for axis in members]
        if 0 in shape:
            return Group((0,), tuple((int(any(axis in each.strides for axis in members)),) for each in accesses))
        return Group(*merge_axes(shape, *([each.strides.get(axis, 0) for axis in members] for each in accesses)))

    tensors = sorted((access for access in accesses if access.dtype), key=extent, reverse=True)
    large = [access for access in tensors if 8 * extent(access) >= extent(tensors[0])]
    width = max(16 // access.dtype.itemsize for access in large if access.dtype)
    order = sorted(axes, key=lambda axis: [-(access.strides.get(axis) or math.inf) for access in tensors] + [axis])
    # The axes along which a large tensor is contiguous, though the first is not.
    crossing = [
        axis
        for axis in order[:-1]
        if any(access.strides.get(axis) == 1 and access.strides.get(order[-1], 0) > 1 for access in large)
    ]
    inner = [axis for axis in order if axis in reduced] or _inner_axes(order, crossing, group, width)
    outer = sorted((axis for axis in order if axis not in inner), key=lambda axis: not reduced and axis in crossing)
    rows, columns = group(outer), group(inner)
    layout = (rows, columns, frozenset(inner), bool(reduced), width)

    if target.is_interpreter:
        across = min(next_power_of_2(columns.total), _INTERPRETER_TILE)
        block = (min(next_power_of_2(rows.total), _INTERPRETER_TILE // across), across)
        parts = 1 if reduced else ceil_div(columns.total, across)
        return Tiling(*layout, block, bool(reduced) and columns.total > across, parts)
    if not reduced:
        block = _shrunk(_pointwise_block(rows.total, columns.total, width, bool(crossing)), demands)
        tail = not outer and columns.total % width != 0 and columns.total >= _SHORTEST_WITH_TAIL
        return Tiling(*layout, block, parts=ceil_div(columns.total, block[1]), tail=tail)
    passes = max(demands.passes, 2) if demands.holds_rows else demands.passes
    block = _reduction_block(rows.total, columns.total, order[-1] in reduced or demands.holds_rows, passes)
    block = _shrunk(block, demands)
    looped = passes == 1 or columns.total > block[1]
    row_tiles, steps = ceil_div(rows.total, block[0]), ceil_div(columns.total, block[1])
    parts = 1
    if row_tiles < target.multiprocessors and steps > 16:
        # With several passes each program adds up all the partial results of its rows, so there are fewer of them.
        wanted = ceil_div((4 if passes == 1 else 2) * target.multiprocessors, row_tiles)
        parts = ceil_div(steps, max(ceil_div(steps, wanted), 4))
    return Tiling(*layout, block, looped, parts)


def _inner_axes(order: list[int], crossing: list[int], group: Callable[[list[int]], Group], width: int) -> list[int]:
    """The innermost merged axis; or, if that is no whole number of vectors (7×7 pixels), as many more as make one."""
    suffixes = [order[start:] for start in range(len(order)) if not set(crossing).intersection(order[start:])]
    longest = {len(group(suffix).sizes): suffix for suffix in reversed(suffixes)}  # by the number of merged axes
    whole = (suffix for suffix in longest.values() if group(suffix).total % width == 0)
    return next(whole, longest.get(1, []))


def _pointwise_block(rows: int, columns: int, width: int, transposes: bool) -> tuple[int, int]:
    if rows == 1:
        return 1, 256 * max(width, 4)
    if transposes:
        across = min(next_power_of_2(columns), 64)
        return 4096 // across, across
    # Sixteen rows or more share each load of a bias.
    across = _POINTWISE_TILE // min(next_power_of_2(rows), 16)
    across = min(across, _rounded_up(columns, (4, 16, 32, 64, 128, 1024)))
    return _POINTWISE_TILE // across, across


def _reduction_block(rows: int, columns: int, columns_contiguous: bool, passes: int) -> tuple[int, int]:
    """A row that is needed twice is held in registers if it fits."""
    if not columns_contiguous:
        down = _rounded_up(rows, (4, 16, 32, 64))
        across = min(_REDUCTION_TILE // down, _rounded_up(columns, (4, 16, 64, 1024)))
    elif passes > 1 and columns <= _LONGEST_HELD_ROW:
        across = max(next_power_of_2(columns), 32)
    else:
        across = _rounded_up(columns, (32, 256, 1024, _REDUCTION_TILE))
    down = 1 if rows == 1 else max(_REDUCTION_TILE // across, 1)
    return down, across


def _shrunk(block: tuple[int, int], demands: Demands) -> tuple[int, int]:
    """Halve a tile until each thread has few enough elements. With 16 or more it has as many warps as that takes."""
    down, across = block
    while demands.most_per_thread < 16 and down * across > 128 * demands.most_per_thread:
        if down > 1 and (down >= across or demands.holds_rows):
            down //= 2
        elif demands.holds_rows:
            break
        else:
            across //= 2
    return down, across


def _rounded_up(size: int, choices: Ints) -> int:
    """Few choices of tile mean few kernels to compile."""
    return next((choice for choice in choices if choice >= size), choices[-1])
