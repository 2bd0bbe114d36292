"""Direct depthwise fprop and dgrad. With one channel in a group there is no GEMM, so the aim is to reuse loads."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2, round_up
from tritonops.kernels.common.by_image import MOST_PADDING, unravel_tile
from tritonops.kernels.common.indexing import (
    accumulator_dtype,
    decode_sizes,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    unravel_static,
)
from tritonops.kernels.common.tile_io import Layout, TileIndex
from tritonops.kernels.common.views import contiguous, moved, without_axis
from tritonops.kernels.conv.depthwise_blocks import (
    add_products,
    block_pixel,
    filled,
    load_row,
    load_taps,
    replaced,
    stacked,
)
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.register_blocking import RegisterBlocking, with_a_row, with_rows
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch, Repack
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.runtime import Plan, Spec


@triton.jit
def _add_chunk(
    sums: tl.tuple,
    source: tl.tensor,
    extent: tl.tuple,
    position: tl.tuple,
    channels: tl.tuple,
    chunk: tl.tuple,
    weights: tl.tensor,
    SOURCE: tl.constexpr,
    WIDTH: tl.constexpr,
    FILTERS: tl.constexpr,
) -> tl.tuple:
    """Add one chunk of taps to the block, a row of the source at a time. `weights` points to the chunk's first."""
    ROWS: tl.constexpr = SOURCE.walks[-2]
    COLUMNS: tl.constexpr = SOURCE.walks[-1]
    taps = ()
    for n in tl.static_range(len(ROWS.offsets)):
        values = load_row(source, extent, position, channels, chunk, tl.full((), ROWS.offsets[n], tl.int32), SOURCE)
        for t in tl.static_range(len(ROWS.by_tap)):
            for r in tl.static_range(len(ROWS.by_result)):
                if ROWS.by_result[r][t] == n:
                    if t == len(taps):
                        taps += (load_taps(weights + t * WIDTH * FILTERS, channels[1], COLUMNS.taps, FILTERS),)
                    sums = replaced(sums, r, add_products(sums[r], values, taps[t], COLUMNS, False))
    return sums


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
    source_extent: tl.tuple,
    result_sizes: tl.tuple,
    positions: tl.tuple,
    image_tiles: tl.tuple,
    SOURCE: tl.constexpr,
    LAST_CHUNK: tl.constexpr,
    KERNEL: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    LINES: tl.constexpr,
    LINE_COUNT: tl.constexpr,
    DGRAD: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
    CHANNELS_FIRST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M blocks by BLOCK_N channels. The loops run over the chunks of the filter, which may be only one.

    LAST_CHUNK replaces SOURCE at the end of a row of the filter, if the chunk there is shorter.
    HEIGHT and LENGTH are the sides of a block, rounded up to powers of two.
    """
    ROWS: tl.constexpr = SOURCE.walks[-2]
    COLUMNS: tl.constexpr = SOURCE.walks[-1]
    WIDTH: tl.constexpr = KERNEL[len(KERNEL) - 1]
    FILTERS: tl.constexpr = CHANNELS * MULTIPLIER if DGRAD else CHANNELS
    tile, channel_tile = unravel_static(tl.program_id(0), ((CHANNELS + BLOCK_N - 1) // BLOCK_N,))
    channel = channel_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    channel_mask = (channel < CHANNELS) | (CHANNELS % BLOCK_N == 0)
    limits = decode_sizes(result_sizes, INDEX)
    position = unravel_tile(tile, tl.arange(0, BLOCK_M), positions, image_tiles, limits[0], BLOCK_M)

    sums = filled(tl.zeros((BLOCK_M, BLOCK_N), weight.dtype.element_ty), ROWS.length, COLUMNS.length)
    for line in range(LINE_COUNT):
        place = unravel_static(line, LINES)  # (which of a channel's filters, chunks of the axes but the last...)
        filters = channel * MULTIPLIER + place[0] if DGRAD and MULTIPLIER > 1 else channel
        read = (filters if DGRAD else channel // MULTIPLIER, channel_mask)
        if BLOCK_N == 1:  # as a scalar, which compiles faster
            filters = filters.item()
        weights = weight + filters + line % (LINE_COUNT * CHANNELS // FILTERS) * (ROWS.taps * WIDTH * FILTERS)
        for n in range(WIDTH // COLUMNS.taps):
            chunk, first = place[1:] + (n,), weights + n * (COLUMNS.taps * FILTERS)
            sums = _add_chunk(sums, source, source_extent, position, read, chunk, first, SOURCE, WIDTH, FILTERS)
        if LAST_CHUNK is not None:
            last = tl.full((), WIDTH // COLUMNS.taps, tl.int32)
            tail, rest = place[1:] + (last,), weights + last * (COLUMNS.taps * FILTERS)
            sums = _add_chunk(sums, source, source_extent, position, read, tail, rest, LAST_CHUNK, WIDTH, FILTERS)

    rows = ()
    for r in tl.static_range(len(ROWS.by_result)):
        rows += (stacked(sums[r], LENGTH),)
    results, lane = stacked(rows, HEIGHT), tl.arange(0, HEIGHT * LENGTH * BLOCK_M)
    if CHANNELS_FIRST:  # the columns of a block become neighbours, as they are in memory
        results = results.reshape(HEIGHT, LENGTH, BLOCK_M, BLOCK_N).permute(0, 2, 1, 3).reshape(results.shape)
        row, block, column = unravel_static(lane, (BLOCK_M, LENGTH))
    else:
        row, column, block = unravel_static(lane, (LENGTH, BLOCK_M))
    blocks = unravel_tile(tile, block, positions, image_tiles, limits[0], BLOCK_M)
    pixel, inside = block_pixel(blocks, (row, column), limits, SOURCE)
    # With a mask of constants, the compiler would forget which rows it may store together.
    at = TileIndex(pixel, inside, (channel,), channel < CHANNELS if CHANNELS_FIRST else channel_mask)
    apply_epilogue(results, tile, at, y, extras, (alpha, beta, slope), epilogue, INDEX)


def _tile_within_an_image(blocking: RegisterBlocking) -> tuple[int, int, int] | None:
    """Return the usual tile, or a wider one with fewer blocks, if an image can be padded to whole tiles of it."""
    (rows, columns, warps), blocks = blocking.tile(is_small=True), math.prod(blocking.positions)
    if blocking.conv.arithmetic.target.is_interpreter:
        return min(rows, next_power_of_2(blocks)), columns, warps
    factors = [n for n in (1, 2, 4) if n == 1 or (rows >= 4 * n and not blocking.channels_first)]
    tiles, channels = [(rows // n, columns * n, warps) for n in factors], blocking.channels
    most = MOST_PADDING * blocks * round_up(channels, columns)
    return next((tile for tile in tiles if round_up(blocks, tile[0]) * round_up(channels, tile[1]) <= most), None)


def plan(conv: ConvProblem, source: Spec, weight: Spec, output: Output, dgrad: bool) -> GemmPlan:
    conv, source, output = with_rows(conv), with_a_row(source), output.viewed(with_a_row)
    blocking = RegisterBlocking.of(conv, source, dgrad)
    # An epilogue keeps an address for each pixel, and its sums are quick only where no row of the stack is masked.
    results = min(output.most_per_thread, 64, (32 if output.only_stores else 16) * blocking.per_thread)
    blocking = blocking.best(source, results=results, any_length=not output.reduces)
    within = _tile_within_an_image(blocking) if output.sums_by_image else None
    rows, columns, warps = within or blocking.tile()
    image_tiles = [ceil_div(math.prod(blocking.positions), rows)] if within else []
    # With the channels last and already widened, a thread gets its weights in one or two loads and converts none.
    filters = moved(without_axis(weight, -1), 0, -1)
    packed = contiguous(filters.shape, accumulator_dtype(weight.dtype))
    epilogue, last_taps = (
        output.epilogue(conv.arithmetic.target, 1 + conv.rank),
        conv.kernel[-1] % blocking.columns.taps,
    )
    if (vector := math.gcd(blocking.vector(output.y), blocking.columns.length)) > 1 == blocking.columns.spread:
        epilogue = epilogue._replace(y=Layout(encode_strides((0, *output.y.strides), vector), tl.constexpr(vector)))
    arguments = {
        **blocking.arguments(source),
        "epilogue": epilogue,
        "result_sizes": encode_sizes(output.y.shape[:-1]),
        "image_tiles": encode_divisors(image_tiles),
        "LAST_CHUNK": blocking.reading(source, last_taps=last_taps) if last_taps else None,
        "MULTIPLIER": conv.filters,
        "LINES": blocking.chunks[:-1],
        "LINE_COUNT": math.prod(blocking.chunks[:-1]) * (conv.filters if dgrad else 1),
        "DGRAD": dgrad,
        "CHANNELS": blocking.channels,
        "HEIGHT": next_power_of_2(blocking.rows.length),
        "LENGTH": next_power_of_2(blocking.columns.length),
        "CHANNELS_FIRST": blocking.channels_first,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index_type(*map(blocking.reach, (source, output.y, *output.tiles)), packed.numel),
        "num_warps": warps,
    }
    row_tiles = conv.batch * sum(image_tiles) or ceil_div(blocking.blocks, rows)
    variant = ("dgrad" if dgrad else "fprop") + ", channels-first" * blocking.channels_first
    variant += ", chunks" * (conv.kernel[-1] > 8) + ", by image" * bool(within)
    grid, traffic = (row_tiles * ceil_div(blocking.channels, columns),), source.bytes + packed.bytes + output.bytes
    launched = Plan(conv_depthwise, grid, arguments, traffic, conv.flops, variant=variant)
    main = MainLaunch(launched, row_tiles, by_image=bool(within))
    return GemmPlan(main, (None, Repack.of(conv.arithmetic._replace(precision="ieee"), packed, filters)))
