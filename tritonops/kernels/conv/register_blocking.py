"""Register blocking for the direct depthwise kernels.

Each thread holds a run of neighbouring results, so that one load of the source serves all the taps that read it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div, next_power_of_2
from tritonops.kernels.common.indexing import constants, encode_divisors, encode_sizes, is_inside, widen
from tritonops.kernels.common.tile_io import Layout, TileIndex, load_tile, runs_along_rows
from tritonops.kernels.common.views import tile_reach
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.runtime import Spec

_MOST_TAPS = 8  # held in registers at once; a longer filter goes by chunks
_MOST_LOADS = 21


class SourceWalk(NamedTuple):
    """Along one axis, position p and tap t read the source at (p × pace + t × step + offset) / divisor, if exact."""

    pace: int
    step: int
    divisor: int
    results: int  # results for each position: 1 but on the run's axis


class TapTable(NamedTuple):
    """What one run reads for one chunk of taps."""

    offsets: Ints  # of the distinct source columns
    uses: tuple[Ints, ...]  # for each result and tap, which of those; -1 where the stride leaves none


class RegisterBlocking(NamedTuple):
    conv: ConvProblem
    dgrad: bool
    axis: int
    length: int
    chunk: int
    channels_first: bool

    @classmethod
    def of(cls, conv: ConvProblem, source: Spec, dgrad: bool, lengths: Ints = (8, 4, 2)) -> RegisterBlocking:
        """Threads lie along memory, so where that is the width, runs go down the height."""
        channels_first = runs_along_rows(source.strides, 1 + conv.rank)
        axis = conv.rank - 1 - (channels_first and conv.rank > 1)
        size, stride = (conv.x_sizes if dgrad else conv.y_sizes)[axis], conv.stride[axis]
        lengths = (2,) if channels_first and conv.rank == 1 and conv.kernel[axis] <= 4 else lengths
        for length in lengths:
            blocking = cls(conv, dgrad, axis, length, min(conv.kernel[axis], _MOST_TAPS), channels_first)
            regular = not dgrad or length % stride == 0  # every run then meets the same taps
            snug = length <= 4 or not conv.is_large or ceil_div(size, length) * length <= 1.15 * size
            if regular and snug and len(blocking.table(blocking.chunk).offsets) <= _MOST_LOADS:
                return blocking
        return cls(conv, dgrad, axis, 1, 1, channels_first)

    @property
    def residue(self) -> int:
        return self.conv.before[self.axis] % self.conv.stride[self.axis] if self.dgrad and self.length > 1 else 0

    @property
    def sizes(self) -> Ints:
        return self.conv.x_sizes if self.dgrad else self.conv.y_sizes

    @property
    def positions(self) -> Ints:
        return tuple(ceil_div(size, self.length if a == self.axis else 1) for a, size in enumerate(self.sizes))

    @property
    def rows(self) -> int:
        return self.conv.batch * math.prod(self.positions)

    def table(self, taps: int) -> TapTable:
        stride, dilation = self.conv.stride[self.axis], self.conv.dilation[self.axis]

        def offset(result: int, tap: int) -> int | None:
            if not self.dgrad:
                return result * stride + tap * dilation
            quotient, remainder = divmod(result + self.residue - tap * dilation, stride)
            return None if remainder else quotient

        reads = [[offset(result, tap) for tap in range(taps)] for result in range(self.length)]
        offsets = tuple(sorted({read for row in reads for read in row if read is not None}))
        return TapTable(offsets, tuple(tuple(-1 if r is None else offsets.index(r) for r in row) for row in reads))

    def tile(self, channels: int) -> tuple[int, int]:
        """Runs by channels: 16 bytes of channels for each of 128 threads, or two runs of one channel."""
        arithmetic = self.conv.arithmetic
        if arithmetic.target.is_interpreter:
            columns = min(next_power_of_2(channels), 1024)
            return min(next_power_of_2(self.rows), 2**16 // columns), columns
        if self.channels_first:
            return 256, 1
        columns = min(next_power_of_2(channels), 64)
        while columns > 16 and ceil_div(channels, columns) * columns > 1.1 * channels:
            columns //= 2
        per_thread = math.gcd(16 // arithmetic.itemsize, channels) if self.conv.filters == 1 else 1
        return 128 * per_thread // columns, columns

    def reach(self, source: Spec) -> int:
        """A bound on offsets into the source, and on coordinates, padding included."""
        conv = self.conv
        extents = (
            k * d + b + 8 * s for k, d, b, s in zip(conv.kernel, conv.dilation, conv.before, conv.stride, strict=True)
        )
        return max(tile_reach(source) + 16 * max(source.strides), max(extents) + max(conv.x_sizes), self.rows)

    def arguments(self) -> dict[str, Any]:
        conv, walks, offsets = self.conv, [], []
        for a, (stride, dilation, before) in enumerate(zip(conv.stride, conv.dilation, conv.before, strict=True)):
            results, residue = (self.length, self.residue) if a == self.axis else (1, 0)
            walks.append(
                SourceWalk(results, -dilation, stride, results)
                if self.dgrad
                else SourceWalk(results * stride, dilation, 1, results)
            )
            offsets.append(before - residue if self.dgrad else -before)
        return {
            "source_sizes": encode_sizes(conv.y_sizes if self.dgrad else conv.x_sizes),
            "result_sizes": encode_sizes((conv.batch, *self.sizes)),
            "positions": encode_divisors(self.positions),
            "offsets": encode_sizes(offsets),
            "walks": constants(tuple(walks)),
            "table": constants(self.table(self.chunk)),
            "AXIS": self.axis,
            "KERNEL": conv.kernel,
            "MULTIPLIER": conv.filters,
        }


@triton.jit
def unpacked(values: tl.tensor) -> tl.tensor:
    """`widen`, in one instruction for each bfloat16 where a conversion takes one and a half."""
    if values.dtype == tl.bfloat16:
        wide = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = widen(values)
    return wide


@triton.jit
def replaced(values: tl.tuple, AXIS: tl.constexpr, value: tl.tensor) -> tl.tuple:
    return values[:AXIS] + (value,) + values[AXIS + 1 :]


@triton.jit
def block_pixel(
    position: tl.tuple, member: tl.tensor, sizes: tl.tuple, walks: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    """Where this member of each run lies in the result, and whether that is inside it."""
    coordinate = position[AXIS + 1] * walks[AXIS].results + member
    mask = (position[0] < sizes[0]) & (coordinate < sizes[AXIS + 1])
    return replaced(position, AXIS + 1, coordinate), mask


@triton.jit
def load_columns(
    source: tl.tensor,
    layout: Layout,
    position: tl.tuple,
    mask: tl.tensor,
    channel: tl.tensor,
    channel_mask: tl.tensor,
    tap: tl.tuple,
    sizes: tl.tuple,
    offsets: tl.tuple,
    walks: tl.tuple,
    table: TapTable,
    AXIS: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """The source columns that each run reads for the chunk of taps that starts at `tap`, each loaded once."""
    pixel = (tl.where(mask, position[0], 0),)
    for a in tl.static_range(len(walks)):
        coordinate = position[a + 1] * walks[a].pace + tap[a] * walks[a].step + offsets[a]
        mask &= coordinate % walks[a].divisor == 0
        coordinate //= walks[a].divisor
        if a != AXIS:
            mask &= is_inside(coordinate, sizes[a])
            coordinate = tl.where(mask, coordinate, 0)  # a masked load at a negative offset can fault
        pixel += (coordinate,)
    columns = ()
    for c in tl.static_range(len(table.offsets)):
        coordinate = pixel[AXIS + 1] + table.offsets[c]
        inside = mask & is_inside(coordinate, sizes[AXIS])
        rows = replaced(pixel, AXIS + 1, tl.where(inside, coordinate, 0))
        columns += (unpacked(load_tile(source, layout, TileIndex(rows, inside, (channel,), channel_mask), INDEX)),)
    return columns
