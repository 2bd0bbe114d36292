"""Tensors of one shape and any strides, seen as one matrix: the axes that a kernel reduces are its rows.

Batch norm's columns are channels, instance norm's are (sample, channel) pairs, and softmax's are all axes but one.
A kernel walks [rows, columns] tiles, and the compiler lays its threads along whichever side is contiguous.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.geometry import Ints, broadcast_strides, ceil_div, merge_axes, next_power_of_2
from tritonops.kernels.common.indexing import (
    along_last_axis,
    decode_strides,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    offset_of,
    unravel,
    vector_width,
    widen,
)
from tritonops.runtime import Spec, Target

TILE = 4096  # elements: 16 for each thread of 8 warps
INTERPRETER_TILE = 1 << 17
_PROGRAMS_PER_MULTIPROCESSOR = 4  # all resident at once, so a reduction runs as one wave
_LEAST_TILES_PER_PROGRAM = 4  # keeps partial results and per-column operands to a few percent of the traffic
_TILES_PER_PROGRAM = 8


@dataclass(frozen=True)
class Side:
    """The axes that make up the rows, or the columns, merged as far as all the tensors allow."""

    sizes: Ints
    strides: dict[str, Ints]

    @classmethod
    def of(cls, specs: dict[str, Spec], axes: Sequence[int]) -> Side:
        shape = next(iter(specs.values())).shape
        sizes, strides = merge_axes([shape[a] for a in axes], *([s.strides[a] for a in axes] for s in specs.values()))
        return cls(sizes or (1,), {name: steps or (0,) for name, steps in zip(specs, strides, strict=True)})

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def is_contiguous_in(self, name: str) -> bool:
        return self.strides[name][-1] == 1

    def reach(self, name: str, block: int) -> int:
        """A bound on the offset of any lane, those that hang over the end included."""
        outer = ceil_div(self.count + block, max(math.prod(self.sizes[1:]), 1))
        return sum(size * stride for size, stride in zip((outer, *self.sizes[1:]), self.strides[name], strict=True))


@dataclass(frozen=True)
class NormTile:
    rows: int
    columns: int

    @property
    def warps(self) -> int:
        return 8 if self.rows * self.columns <= TILE else 16


class WarpTile(NormTile):
    """A tile for one warp, whose sums take a few shuffles and no shared memory."""

    @property
    def warps(self) -> int:
        return 1


class EncodedSide(NamedTuple):
    """A `Side` as a kernel takes it. It has `vectors` × WIDTH entries."""

    vectors: Any
    WIDTH: Any
    divisors: tuple[Any, ...]


class Strides(NamedTuple):
    """Encoded strides, and how many elements a thread can move at once along the last of them."""

    strides: tuple[Any, ...]
    WIDTH: Any


class MatrixLayout(NamedTuple):
    rows: Strides
    columns: Strides
    FLAT: Any  # memory runs along the columns, but the compiler cannot see that


class Block(NamedTuple):
    """One block of rows or of columns."""

    ids: tl.tensor
    mask: tl.tensor
    coordinates: tl.tuple


def split_count(target: Target, blocks: int, tiles: int) -> int:
    """Over how many programs to split each of `blocks` sums of `tiles` tiles."""
    wanted = 1 if target.is_interpreter else _PROGRAMS_PER_MULTIPROCESSOR * target.multiprocessors // max(blocks, 1)
    return max(min(wanted, ceil_div(tiles, _LEAST_TILES_PER_PROGRAM)), 1)


def broadcast_spec(spec: Spec | None, shape: Ints) -> Spec | None:
    """A smaller operand, as a member of the view of tensors of this `shape`."""
    return spec and spec._replace(shape=shape, strides=broadcast_strides(spec.shape, spec.strides, len(shape)))


class MatrixView:
    """The view of `tensors`, each given under the name of its kernel argument. None stands for an absent one."""

    def __init__(self, row_axes: Sequence[int], **tensors: Spec | None) -> None:
        self.names = tuple(tensors)
        self.specs = {name: spec for name, spec in tensors.items() if spec is not None}
        rank = len(next(iter(self.specs.values())).shape)
        self.rows = Side.of(self.specs, row_axes)
        self.columns = Side.of(self.specs, [axis for axis in range(rank) if axis not in row_axes])
        # An expanded tensor is small, so it has no say in the shape of the tile.
        large = [name for name, spec in self.specs.items() if spec.span >= spec.numel]
        self.along_rows = any(map(self.rows.is_contiguous_in, large))
        self.along_columns = any(map(self.columns.is_contiguous_in, large))

    @property
    def bytes(self) -> int:
        return sum(spec.bytes for spec in self.specs.values())

    @property
    def numel(self) -> int:
        return self.rows.count * self.columns.count

    @property
    def has_narrow_rows(self) -> bool:
        """Whether the rows are one contiguous axis that allows no vectors wider than pairs."""
        is_narrow = all(self._width(name, self.rows) <= 2 for name in self.specs)
        return self.along_rows and is_narrow and len(self.rows.sizes) == 1

    @property
    def variant(self) -> str:
        """Which tensors are present, and whether an index needs dividing."""
        return "+".join(self.specs) + " unravelled" * (len(self.rows.sizes) + len(self.columns.sizes) > 2)

    @property
    def tile_elements(self) -> int:
        return TILE // 2 if any(spec.dtype.itemsize == 8 for spec in self.specs.values()) else TILE

    def streaming_tile(self, target: Target) -> NormTile:
        """The tile of a kernel that loops over the rows, from a small set, so that new sizes rarely compile."""
        rows, columns = self.rows.count, self.columns.count
        if target.is_interpreter:
            width = min(next_power_of_2(columns), 4096)
            return NormTile(min(next_power_of_2(rows), INTERPRETER_TILE // width), width)
        elements = self.tile_elements
        if self.along_rows and not self.along_columns:
            # Over several axes the compiler cannot see that odd-sized rows are contiguous; one column tells it.
            height = elements if len(self.rows.sizes) > 1 or rows > 2048 else 256 if rows > 64 else 64
            return NormTile(height, elements // height)
        inner = self.columns.sizes[-1]
        width = 32 if inner % 64 == 32 else max(min(next_power_of_2(inner), 64), min(next_power_of_2(columns), 8))
        return NormTile(elements // width, width)

    def resident_tile(self, target: Target, most: int) -> NormTile | None:
        """A tile that holds whole columns, if one of at most `most` float32 elements does."""
        height = next_power_of_2(self.rows.count)
        if target.is_interpreter:
            width = min(next_power_of_2(self.columns.count), INTERPRETER_TILE // height)
            return NormTile(height, width) if width else None
        width = max(self.tile_elements // height, 16 if self.along_columns else 1)  # 16 fill a 32-byte sector
        return NormTile(height, width) if height * width <= most * self.tile_elements // TILE else None

    def short_rows_tile(self, target: Target, most: int) -> NormTile | None:
        """A low tile, for columns of at most `most` rows that are narrow.

        In a tile of their full height each element would have a thread of its own, and a sum would be all shuffles.
        """
        if target.is_interpreter or not self.has_narrow_rows or not 4 < self.rows.count <= most:
            return None
        height = next((height for height, rows in ((2, 8), (8, 32), (16, 128)) if self.rows.count <= rows), 32)
        return NormTile(height, self.tile_elements // (2 if self.along_columns else 4) // height)

    def splits(self, target: Target, tile: NormTile) -> int:
        """Over how many programs to split the rows of one block of columns."""
        return split_count(target, ceil_div(self.columns.count, tile.columns), ceil_div(self.rows.count, tile.rows))

    def elementwise_splits(self, target: Target, tile: NormTile) -> int:
        """The same for a pass that sums nothing. Short programs balance better than the long ones that a sum needs."""
        return max(self.splits(target, tile), min(ceil_div(self.rows.count, tile.rows * _TILES_PER_PROGRAM), 65535))

    def arguments(self, tile: NormTile) -> dict[str, Any]:
        """`rows`, `columns`, `<name>_layout` for each tensor, `INDEX`, the two block sizes and the warps."""
        reaches = [self.rows.reach(name, tile.rows) + self.columns.reach(name, tile.columns) for name in self.specs]
        return {
            "rows": self._encode_side(self.rows),
            "columns": self._encode_side(self.columns),
            **{f"{name}_layout": self._encode_layout(name) if name in self.specs else None for name in self.names},
            "INDEX": index_type(self.rows.count, self.columns.count, *reaches),
            "BLOCK_ROWS": tile.rows,
            "BLOCK_COLUMNS": tile.columns,
            "num_warps": tile.warps,
        }

    def _width(self, name: str, side: Side) -> int:
        """How many elements of a tensor one thread can move at once along `side`."""
        if not side.is_contiguous_in(name):
            return 1
        merged = self.specs[name]._replace(
            shape=self.rows.sizes + self.columns.sizes, strides=self.rows.strides[name] + self.columns.strides[name]
        )
        return vector_width(merged, side.sizes[-1]) if merged.strides.count(1) == 1 else 1

    def _encode_side(self, side: Side) -> tuple[Any, ...]:
        width = max(self._width(name, side) for name in self.specs)
        return EncodedSide(encode_sizes([side.count // width])[0], tl.constexpr(width), encode_divisors(side.sizes[1:]))

    def _encode_layout(self, name: str) -> tuple[Any, ...]:
        sides = [(side.strides[name], self._width(name, side)) for side in (self.rows, self.columns)]
        multiple = max(width for _, width in sides)
        rows, columns = (Strides(encode_strides(steps, multiple), tl.constexpr(width)) for steps, width in sides)
        is_flat = self.columns.is_contiguous_in(name) and len(self.columns.sizes) > 1 and multiple == 1
        return MatrixLayout(rows, columns, tl.constexpr(is_flat))


@triton.jit
def length(side: EncodedSide, INDEX: tl.constexpr) -> tl.tensor:
    """The number of rows or columns, as a product that shows the compiler what divides it."""
    return (side.vectors >> 2).to(INDEX) * side.WIDTH


@triton.jit
def block_of(side: EncodedSide, number: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr) -> Block:
    index = number.to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    return Block(index, index < length(side, INDEX), unravel(index, side.divisors))


@triton.jit
def _offsets(block: Block, layout: Strides) -> tl.tensor:
    coordinates, strides = block.coordinates, decode_strides(layout.strides, block.ids.dtype)
    if len(coordinates) > 1 and layout.WIDTH > 1 and block.ids.shape[0] >= layout.WIDTH:
        # Division hides that runs of lanes are contiguous and aligned. The hints go on a sum that is made here,
        # since those on the result of a call are lost when it is inlined. A shorter block may start anywhere.
        offsets = offset_of(coordinates[: len(coordinates) - 1], strides) + coordinates[len(coordinates) - 1]
        offsets = tl.max_contiguous(tl.multiple_of(offsets, layout.WIDTH), layout.WIDTH)
    else:
        offsets = offset_of(coordinates, strides)
    return offsets


@triton.jit
def tile_mask(row: Block, column: Block) -> tl.tensor:
    return row.mask[:, None] & column.mask[None, :]


@triton.jit
def tile_offsets(layout: MatrixLayout, row: Block, column: Block) -> tl.tensor:
    return _offsets(row, layout.rows)[:, None] + _offsets(column, layout.columns)[None, :]


@triton.jit
def load_tile(tensor: tl.tensor, layout: MatrixLayout, row: Block, column: Block, OTHER: tl.constexpr = 0) -> tl.tensor:
    """The tile where two results of `block_of` cross, in float32 or wider, and OTHER outside the tensor."""
    pointers, mask = tensor + along_last_axis(tile_offsets(layout, row, column), layout.FLAT), tile_mask(row, column)
    return widen(tl.load(pointers, along_last_axis(mask, layout.FLAT), OTHER)).reshape(mask.shape)


@triton.jit
def load_rows(tensor: tl.tensor, layout: MatrixLayout, row: Block) -> tl.tensor:
    """One column of a tensor that is the same in all of them."""
    return tl.load(tensor + _offsets(row, layout.rows), row.mask, 0)


@triton.jit
def load_columns(tensor: tl.tensor, layout: MatrixLayout, column: Block) -> tl.tensor:
    """One row of a tensor that is the same in all of them."""
    return tl.load(tensor + _offsets(column, layout.columns), column.mask, 0)


@triton.jit
def store_tile(tensor: tl.tensor, layout: MatrixLayout, row: Block, column: Block, values: tl.tensor) -> None:
    pointers, mask = tensor + along_last_axis(tile_offsets(layout, row, column), layout.FLAT), tile_mask(row, column)
    values = tl.broadcast_to(values, mask.shape)
    tl.store(pointers, along_last_axis(values, layout.FLAT), along_last_axis(mask, layout.FLAT))
