"""Register blocking for the direct depthwise kernels: which block of results each thread holds.

A block spans the last two axes, here called rows and columns. Each value of the source is then loaded and widened once
for all the taps of the block that read it. A kernel unrolls one *chunk* of the filter, and loops over the chunks.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from tritonops.geometry import Ints, ceil_div, next_power_of_2, round_up
from tritonops.kernels.common.indexing import encode_divisors, encode_sizes, encode_strides
from tritonops.kernels.common.tile_io import runs_along_rows
from tritonops.kernels.common.views import tile_reach, with_axis
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.gemm.time_model import RATES
from tritonops.runtime import Spec

_LANES = 128  # of a multiprocessor: the instructions of one thread that it issues in a cycle


# A `Reading` and its parts are not named tuples, so that it is one constexpr, which no launch looks into.
@dataclasses.dataclass(frozen=True)
class Load:
    """`count` vectors of `width` columns, `gap` apart. They are one op, since each adds much to the compile time."""

    first: int
    count: int
    gap: int
    width: int


@dataclasses.dataclass(frozen=True)
class Walk:
    """How a block reads the source along one axis, for one chunk of taps.

    Its reads are offsets from (position × pace + chunk × step + shift) / divisor, and zeros if that is not exact.
    Under a dilation its results may lie `spread` apart, so that they share reads. That many blocks then interleave.
    """

    length: int  # results in a block
    spread: int
    taps: int  # in a chunk
    pace: int  # from one block's reads to the next's
    step: int
    shift: int
    divisor: int
    unit: int  # every block's reads start at a multiple of it
    offsets: Ints  # of the values that it loads
    loads: tuple[Load, ...]  # of those values, along the last axis
    by_result: tuple[Ints, ...]  # for each result and tap, which of those; -1 where the stride leaves none
    by_tap: tuple[Ints, ...]  # the same, transposed
    products: int


class Reading(str):
    """How a block reads one tensor. It is its own description, since Triton's hooks write constants as JSON."""

    walks: tuple[Walk, ...]
    pitch: int  # the stride of a column if the compiler may know it, which makes offsets part of the loads; else 0
    is_scalar: bool  # whether a thread holds one channel

    @classmethod
    def of(cls, walks: tuple[Walk, ...], pitch: int, is_scalar: bool) -> Self:
        reading = cls((walks, pitch, is_scalar))
        reading.walks, reading.pitch, reading.is_scalar = walks, pitch, is_scalar
        return reading


class Cut(NamedTuple):
    """The choices for one axis."""

    length: int = 1
    taps: int = 1
    spread: int = 1


class Line(NamedTuple):
    """One axis of a convolution. The default reads each result's own place."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    dgrad: bool = False

    def is_regular(self, cut: Cut) -> bool:
        """Whether the stride leaves every block the same taps of every chunk."""
        steps = cut.length, 0 if cut.taps == self.kernel else cut.taps * self.dilation
        return not self.dgrad or math.gcd(*steps) % self.stride == 0


def _loads(offsets: list[int], vector: int) -> tuple[Load, ...]:
    """Cover these sorted offsets with the shortest aligned vectors, and join those that are evenly spaced."""
    vectors, loads = [], []
    for _, group in itertools.groupby(offsets, lambda offset: offset // vector):
        together = list(group)
        width = 1 << (together[0] ^ together[-1]).bit_length()
        vectors.append((together[0] // width * width, width))
    while vectors:
        (first, width), count = vectors[0], 1
        gap = vectors[1][0] - first if len(vectors) > 1 else 0
        while vectors[: 2 * count] == [(first + n * gap, width) for n in range(2 * count)]:
            count *= 2
        loads.append(Load(first, count, gap if count > 1 else 0, width))
        del vectors[:count]
    return tuple(loads)


@functools.lru_cache(maxsize=4096)
def _walk(line: Line, cut: Cut, vector: int = 0, taps: int = 0) -> Walk:
    """The last axis allows aligned loads of `vector` values. `taps` is for a last chunk that is shorter."""
    if not line.is_regular(cut):
        return Walk(1, 1, 1, 1, -line.dilation, line.before, line.stride, 1, (0,), _loads([0], 1), ((0,),), ((0,),), 1)
    _, stride, dilation, before, dgrad = line

    def offset(result: int, tap: int) -> int | None:
        if not dgrad:
            return result * stride + tap * dilation - before
        quotient, remainder = divmod(result + before - tap * dilation, stride)
        return None if remainder else quotient

    reads = [[offset(r * cut.spread, tap) for tap in range(taps or cut.taps)] for r in range(cut.length)]
    offsets = sorted({read for row in reads for read in row if read is not None})
    step = 0 if cut.taps == line.kernel else cut.taps * dilation
    pace, step = (cut.length // stride, -step // stride) if dgrad else (cut.length * stride, step)
    unit = math.gcd(pace, step) if cut.spread == 1 else 1
    loads = _loads(offsets, math.gcd(vector, unit)) if vector else ()
    if vector:
        offsets = [at.first + n * at.gap + i for at in loads for n in range(at.count) for i in range(at.width)]
    elif dgrad:
        offsets.reverse()  # so that the taps are first needed in their own order
    table = tuple(tuple(-1 if read is None else offsets.index(read) for read in row) for row in reads)
    tables, products = (table, tuple(zip(*table, strict=True))), sum(n >= 0 for row in table for n in row)
    return Walk(cut.length, cut.spread, len(table[0]), pace, step, 0, 1, unit, tuple(offsets), loads, *tables, products)


def with_rows(conv: ConvProblem) -> ConvProblem:
    """A 1-D convolution as one on images of a single row."""
    if conv.rank > 1:
        return conv
    ones: Any = {name: (1, *getattr(conv, name)) for name in ("x_sizes", "y_sizes", "kernel", "stride", "dilation")}
    return conv._replace(**ones, before=(0, *conv.before))


def with_a_row(spec: Spec) -> Spec:
    """An operand of `with_rows`, which is (batch or filters, sizes..., channels)."""
    return with_axis(spec, 1, 1) if len(spec.shape) == 3 else spec


class RegisterBlocking(NamedTuple):
    conv: ConvProblem
    dgrad: bool
    channels_first: bool
    channels: int  # of the result
    per_thread: int  # how many of those each thread holds
    rows: Cut = Cut()
    columns: Cut = Cut()

    @classmethod
    def of(cls, conv: ConvProblem, source: Spec, dgrad: bool, busy_channels: int = 4) -> RegisterBlocking:
        """With blocks of one result. Channels-last, a thread takes 16 bytes of channels.

        Where multiply-adds take longer than memory it takes `busy_channels`, which leave room for a larger block.
        """
        channels = conv.groups * (1 if dgrad else conv.filters)
        channels_first, itemsize = runs_along_rows(source.strides, 1 + conv.rank), conv.arithmetic.itemsize
        most = 1 if channels_first or conv.filters > 1 else 16 // itemsize
        if conv.is_large and conv.taps / _LANES > itemsize * (1 + math.prod(conv.stride)) / RATES.dram_bytes:
            most = min(most, busy_channels)
        return cls(conv, dgrad, channels_first, channels, math.gcd(most, channels))

    @property
    def is_tailored(self) -> bool:
        """Whether its sizes choose the block. Small problems share one that compiles quickly."""
        return self.conv.is_large and not self.conv.arithmetic.target.is_interpreter

    @property
    def lines(self) -> list[Line]:
        conv = self.conv
        axes = zip(conv.kernel, conv.stride, conv.dilation, conv.before, strict=True)
        return [Line(*axis, self.dgrad) for axis in axes]

    @property
    def cuts(self) -> tuple[Cut, ...]:
        return *[Cut()] * (self.conv.rank - 2), self.rows, self.columns

    @property
    def sizes(self) -> Ints:
        return self.conv.x_sizes if self.dgrad else self.conv.y_sizes

    @property
    def positions(self) -> Ints:
        return tuple(_blocks(size, cut) for size, cut in zip(self.sizes, self.cuts, strict=True))

    @property
    def blocks(self) -> int:
        return self.conv.batch * math.prod(self.positions)

    @property
    def chunks(self) -> Ints:
        return tuple(ceil_div(size, cut.taps) for size, cut in zip(self.conv.kernel, self.cuts, strict=True))

    def vector(self, spec: Spec) -> int:
        """How many columns of a channels-first tensor may move at once."""
        if not (self.channels_first and self.is_tailored and spec.aligned and spec.strides[-2] == 1):
            return 1
        return math.gcd(16 // spec.dtype.itemsize, spec.shape[-2], spec.strides[-1], *spec.strides[:-2])

    def _cuts(self, axis: int, is_wgrad: bool, any_length: bool) -> Iterator[Cut]:
        """List the choices for the rows (axis -2) or the columns (-1), with those that make less code first."""
        line, size, kernel = self.lines[axis], self.sizes[axis], self.conv.kernel[axis]
        if axis == -2:
            lengths, chunks = [1, 2, 4, 8, 7, 14], [1, kernel if kernel <= 16 else 1]
        else:
            lengths, chunks = [8, 4, 2, 1, 16, 7, 6, 14], [min(kernel, 8), kernel if kernel <= 32 else 16, 1]
        spreads = (1, line.dilation) if self.is_tailored and line.stride == 1 < line.dilation else (1,)
        is_main = axis == (-2 if self.channels_first and self.conv.x_sizes[-2] > 1 else -1)
        if not (self.is_tailored or is_main or (is_wgrad and self.conv.taps <= 9)):
            chunks = [1]
        for cut in map(Cut._make, itertools.product(lengths, dict.fromkeys(chunks), spreads)):
            if self.is_tailored:
                # The zeros of a block beyond the end of dy would meet infinities of x, so only one axis may have any.
                suits = is_main or not is_wgrad or size % (cut.length * cut.spread) == 0
            else:
                suits = cut.length in (8, 4, 2) and is_main
            suits &= any_length or cut.length == next_power_of_2(cut.length)
            if cut == Cut() or (line.is_regular(cut) and (suits if cut.length > 1 else cut.spread == 1)):
                yield cut

    def best(self, source: Spec, dy: Spec | None = None, results: int = 64, any_length: bool = True) -> Self:
        """With the block and chunk that take the fewest instructions. With `dy`, those of a wgrad.

        A thread may hold so many `results`. Without `any_length`, a block's sides are powers of two.
        """
        conv, lanes = self.conv, self.per_thread
        rows, columns = (self._cuts(axis, dy is not None, any_length) for axis in (-2, -1))
        # A block that keeps well ahead of memory is as good as any, and the first of those is the least code.
        enough = 0.6 * conv.bytes / RATES.dram_bytes * _LANES if self.is_tailored and not dy else 0
        lines, vectors, costs = self.lines[-2:], (self.vector(source), self.vector(dy) if dy else 0), {}
        for cuts in itertools.product(rows, columns):
            if dy or cuts[0].length * cuts[1].length * lanes <= results:
                costs[cuts] = max(self._instructions(lines, cuts, *vectors), enough)
        chosen = min(costs, key=costs.__getitem__)
        return self._replace(rows=chosen[0], columns=chosen[1])

    def _instructions(self, lines: list[Line], cuts: tuple[Cut, Cut], vector: int, dy_vector: int) -> float:
        """Count those of all threads, roughly. Infinite if the block is too much for the registers or the compiler."""
        conv, lanes, itemsize, is_wgrad = self.conv, self.per_thread, self.conv.arithmetic.itemsize, dy_vector > 0
        rows, columns = _walk(lines[0], cuts[0]), _walk(lines[1], cuts[1], vector)
        block, chunk = (rows.length, columns.length), (rows.taps, columns.taps)
        sums, factors = (chunk, block) if is_wgrad else (block, chunk)
        products, values = rows.products * columns.products, len(rows.offsets) * len(columns.offsets)
        loads = len(rows.offsets) * sum(load.count for load in columns.loads)

        # A factor stays in a register from its first use to its last. A bias's gradient uses dy at the very end.
        live_rows = factors[0] if is_wgrad else min(sums[0], factors[0])
        live = live_rows * factors[1] if rows.length > 1 else min(sums[1], factors[1])
        registers = (math.prod(sums) + live) * lanes * max(itemsize // 4, 1)
        most_loads = (32 if lanes * itemsize == 16 else 140) if self.is_tailored else 30
        is_long = products > (min(1600, 3200 // lanes) if self.is_tailored else 72) or loads > most_loads
        most_registers = 140 if is_wgrad and conv.arithmetic.target.capability < 100 else 128  # Blackwell would spill
        if is_long or registers > most_registers or values * lanes * itemsize > 1024:
            return math.inf

        chunks = conv.taps / conv.kernel[-1] / rows.taps * (conv.filters if self.dgrad else 1)
        chunks *= ceil_div(conv.kernel[-1], columns.taps) if is_wgrad else conv.kernel[-1] / columns.taps
        count = 12 * len(rows.offsets) + 10
        if is_wgrad:
            values, count = values + math.prod(block), count + 12 * rows.length + 30
            loads += math.prod(block) // math.gcd(dy_vector, columns.length)
        else:
            count += math.prod(chunk) * ceil_div(lanes, 4)
        count += lanes * (products + values * (itemsize == 2)) + 2 * loads
        blocks = [_blocks(size, cut) for size, cut in zip(self.sizes[-2:], cuts, strict=True)]
        if self.channels_first:  # a load takes L1 a cycle for each 128 bytes that it spans, and for each two rows
            spanned = columns.pace / columns.spread * itemsize / 4
            count = max(count, 4 * loads * max(spanned, 16 / max(blocks[1], 1) * self.is_tailored))
        count *= chunks
        if not is_wgrad:
            count += 60 + math.prod(map(next_power_of_2, block)) * (2 * lanes + 8 / math.gcd(vector, columns.length))
        if not self.is_tailored:
            return count / math.prod(block)
        threads = conv.batch * math.prod(self.sizes[:-2]) * math.prod(blocks)
        return count * (round_up(threads, 32) if self.channels_first else threads) * self.channels / lanes

    def tile(self, is_small: bool = False) -> tuple[int, int, int]:
        """Blocks by channels, and the warps, so that each thread has one block of its channels.

        Channels-first, a tile has one channel. It has one warp if it `is_small`, or if four would often be idle.
        """
        target, channels = self.conv.arithmetic.target, self.channels
        if target.is_interpreter:
            columns = min(next_power_of_2(channels), 1024)
            return min(next_power_of_2(self.blocks), 2**16 // columns), columns, 4
        if self.channels_first:
            warps = 1 if is_small or (self.is_tailored and round_up(self.blocks, 128) > 1.03 * self.blocks) else 4
            return warps * target.warp_size, 1, warps
        columns = min(next_power_of_2(channels), 64)
        while columns > 16 and round_up(channels, columns) > 1.1 * channels:
            columns //= 2
        return 128 * self.per_thread // columns, columns, 4

    def reach(self, source: Spec) -> int:
        """A bound on coordinates, and on offsets into a source or a result, padding included."""
        axes = zip(self.conv.x_sizes, self.conv.y_sizes, self.lines, self.cuts, strict=True)
        beyond = [
            (next_power_of_2(cut.length) * cut.spread + max(y - x // line.stride, x - y if self.dgrad else 0, 0))
            * line.stride
            + (line.kernel + cut.taps) * line.dilation
            + abs(line.before)
            for x, y, line, cut in axes
        ]
        overhang = sum(count * stride for count, stride in zip(beyond, source.strides[1:-1], strict=True))
        return max(tile_reach(source) + overhang, max(beyond) + max(self.conv.x_sizes), self.blocks)

    def reading(self, spec: Spec, lines: list[Line] | None = None, last_taps: int = 0) -> Reading:
        """How a block reads the source, or with other `lines` another tensor."""
        *outer, (line, cut) = (
            (line, cut._replace(taps=min(cut.taps, line.kernel)))
            for line, cut in zip(lines or self.lines, self.cuts, strict=True)
        )
        walks = *itertools.starmap(_walk, outer), _walk(line, cut, self.vector(spec), last_taps)
        pitch = spec.strides[-2] if spec.strides[-2] in (1, spec.shape[-1]) else 0
        return Reading.of(walks, pitch, self.per_thread == 1)

    def extent(self, spec: Spec) -> tuple[Any, ...]:
        """The encoded sizes and strides for a `Reading`. Triton gives a thread as much as it knows to be aligned."""
        return encode_sizes(spec.shape[:-1]), encode_strides(spec.strides, self.per_thread * self.vector(spec))

    def arguments(self, source: Spec) -> dict[str, Any]:
        return {
            "source_extent": self.extent(source),
            "positions": encode_divisors(self.positions),
            "SOURCE": self.reading(source),
            "KERNEL": self.conv.kernel,
            "num_stages": 1,
        }


def _blocks(size: int, cut: Cut) -> int:
    return ceil_div(size, cut.length * cut.spread) * cut.spread
