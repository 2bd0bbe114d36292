"""Direct depthwise fprop and dgrad. With one channel in a group there is no GEMM, so the aim is to reuse loads."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2, round_up
from tritonops.kernels.common.by_image import MOST_PADDING, unravel_tile
from tritonops.kernels.common.indexing import (
    accumulator_dtype,
    constants,
    decode_sizes,
    encode_divisors,
    index_type,
    unravel_static,
)
from tritonops.kernels.common.tile_io import Layout, TileIndex, layout_of
from tritonops.kernels.common.views import contiguous, moved, without_axis
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.register_blocking import RegisterBlocking, TapTable, block_pixel, load_columns, replaced
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch, Repack
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.runtime import Plan, Spec


@triton.jit
def _accumulate(
    sums: tl.tuple,
    columns: tl.tuple,
    weights: tl.tensor,
    channel_mask: tl.tensor,
    tap: tl.tuple,
    table: TapTable,
    AXIS: tl.constexpr,
    KERNEL: tl.constexpr,
    FILTERS: tl.constexpr,
) -> tl.tuple:
    """Add one chunk of taps to each result of the run. `weights` points into (taps..., FILTERS)."""
    for t in tl.static_range(len(table.uses[0])):
        number = 0
        for a in tl.static_range(len(KERNEL)):
            number = number * KERNEL[a] + tap[a] + (t if a == AXIS else 0)
        weight = tl.load(weights + number * FILTERS, channel_mask, other=0)[None, :]
        for r in tl.static_range(len(sums)):
            if table.uses[r][t] >= 0:
                sums = replaced(sums, r, sums[r] + columns[table.uses[r][t]] * weight)
    return sums


@triton.jit
def _stacked(tiles: tl.tuple) -> tl.tensor:
    """A power of two of tiles, one below the other. Each thread keeps its own values."""
    if len(tiles) == 1:
        stack = tiles[0]
    else:
        pair = tl.join(_stacked(tiles[: len(tiles) // 2]), _stacked(tiles[len(tiles) // 2 :]))
        stack = pair.permute(2, 0, 1).reshape(2 * pair.shape[0], pair.shape[1])
    return stack


@triton.jit
def conv_depthwise(
    y: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    layout: Layout,
    source_sizes: tl.tuple,
    result_sizes: tl.tuple,
    positions: tl.tuple,
    image_tiles: tl.tuple,
    offsets: tl.tuple,
    walks: tl.tuple,
    table: TapTable,
    tail: TapTable,
    AXIS: tl.constexpr,
    KERNEL: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    LINES: tl.constexpr,
    LINE_COUNT: tl.constexpr,
    DGRAD: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M runs by BLOCK_N channels. The loop runs over the lines of the filter that lie along the run."""
    RESULTS: tl.constexpr = len(table.uses)
    CHUNK: tl.constexpr = len(table.uses[0])
    FILTERS: tl.constexpr = CHANNELS * MULTIPLIER if DGRAD else CHANNELS
    tile, channel_tile = unravel_static(tl.program_id(0), ((CHANNELS + BLOCK_N - 1) // BLOCK_N,))
    channel = channel_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    channel_mask = (channel < CHANNELS) | (CHANNELS % BLOCK_N == 0)
    sizes, limits = decode_sizes(source_sizes, INDEX), decode_sizes(result_sizes, INDEX)
    position = unravel_tile(tile, tl.arange(0, BLOCK_M), positions, image_tiles, limits[0], BLOCK_M)
    origin = decode_sizes(offsets, INDEX)
    mask = position[0] < limits[0]

    sums = ()
    for _ in tl.static_range(RESULTS):
        sums += (tl.zeros((BLOCK_M, BLOCK_N), weight.dtype.element_ty),)
    for line in range(LINE_COUNT):
        place = unravel_static(line, LINES)  # (which of a channel's filters, taps...)
        filters = channel * MULTIPLIER + place[0] if DGRAD and MULTIPLIER > 1 else channel
        read = filters if DGRAD else channel // MULTIPLIER
        for first in range(0, KERNEL[AXIS] - CHUNK + 1, CHUNK):
            tap = replaced(place[1:], AXIS, first)
            columns = load_columns(
                source, layout, position, mask, read, channel_mask, tap, sizes, origin, walks, table, AXIS, INDEX
            )
            sums = _accumulate(sums, columns, weight + filters, channel_mask, tap, table, AXIS, KERNEL, FILTERS)
        if tail is not None:
            last = replaced(place[1:], AXIS, tl.cast(KERNEL[AXIS] // CHUNK * CHUNK, tl.int32))
            rest = load_columns(
                source, layout, position, mask, read, channel_mask, last, sizes, origin, walks, tail, AXIS, INDEX
            )
            sums = _accumulate(sums, rest, weight + filters, channel_mask, last, tail, AXIS, KERNEL, FILTERS)

    lane = tl.arange(0, RESULTS * BLOCK_M)
    runs = unravel_tile(tile, lane % BLOCK_M, positions, image_tiles, limits[0], BLOCK_M)
    pixel, inside = block_pixel(runs, lane // BLOCK_M, limits, walks, AXIS)
    at = TileIndex(pixel, inside, (channel,), channel_mask)
    apply_epilogue(_stacked(sums), tile, at, y, extras, (alpha, beta, slope), epilogue, INDEX)


def _tile_within_an_image(blocking: RegisterBlocking, channels: int) -> tuple[int, int] | None:
    """Return the usual tile, or a wider one with fewer runs, if an image can be padded to whole tiles of it."""
    (rows, columns), runs = blocking.tile(channels), math.prod(blocking.positions)
    if blocking.conv.arithmetic.target.is_interpreter:
        return min(rows, next_power_of_2(runs)), columns
    tiles = [(rows // n, columns * n) for n in (1, 2, 4) if n == 1 or (rows >= 4 * n and not blocking.channels_first)]
    most = MOST_PADDING * runs * round_up(channels, columns)
    return next((tile for tile in tiles if round_up(runs, tile[0]) * round_up(channels, tile[1]) <= most), None)


def plan(conv: ConvProblem, source: Spec, weight: Spec, output: Output, dgrad: bool) -> GemmPlan:
    lengths = (4, 2) if output.most_per_thread < 64 else (8, 4, 2)
    blocking, channels = RegisterBlocking.of(conv, source, dgrad, lengths), output.y.shape[-1]
    within = _tile_within_an_image(blocking, channels) if output.sums_by_image else None
    rows, columns = within or blocking.tile(channels)
    image_tiles = [ceil_div(math.prod(blocking.positions), rows)] if within else []
    along = conv.kernel[blocking.axis]
    # With the channels last and already widened, a thread gets its weights in one or two loads and converts none.
    filters = moved(without_axis(weight, -1), 0, -1)
    packed = contiguous(filters.shape, accumulator_dtype(weight.dtype))
    index = index_type(blocking.reach(source), output.reach + 8 * max(output.y.strides), packed.numel)
    arguments = {
        **blocking.arguments(),
        "epilogue": output.epilogue(conv.arithmetic.target, 1 + conv.rank),
        "image_tiles": encode_divisors(image_tiles),
        "layout": layout_of(source, 1 + conv.rank),
        "tail": constants(blocking.table(along % blocking.chunk)) if along % blocking.chunk else None,
        "LINES": tuple(1 if a == blocking.axis else size for a, size in enumerate(conv.kernel)),
        "LINE_COUNT": conv.taps // along * (conv.filters if dgrad else 1),
        "DGRAD": dgrad,
        "CHANNELS": channels,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index,
        "num_stages": 1,
    }
    row_tiles = conv.batch * sum(image_tiles) or ceil_div(blocking.rows, rows)
    variant = ("dgrad" if dgrad else "fprop") + ", channels-first" * blocking.channels_first + ", chunks" * (along > 8)
    grid, traffic = (row_tiles * ceil_div(channels, columns),), source.bytes + packed.bytes + output.bytes
    launched = Plan(conv_depthwise, grid, arguments, traffic, conv.flops, variant=variant + ", by image" * bool(within))
    main = MainLaunch(launched, row_tiles, by_image=bool(within))
    return GemmPlan(main, (None, Repack.of(conv.arithmetic._replace(precision="ieee"), packed, filters)))
