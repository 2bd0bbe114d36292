"""fprop and dgrad by pointers: the form for every GPU and shape."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.indexing import (
    advance,
    decode_sizes,
    encode_divisors,
    index_type,
    is_inside,
    unravel,
    unravel_static,
)
from tritonops.kernels.conv.implicit_gemm import Gather, phase_taps, place_in_result, share_of_steps, tap_number
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import Epilogue, Extras, Output, finish
from tritonops.kernels.gemm.launches import Main
from tritonops.kernels.gemm.tiling import Choice, Tile, zero_product
from tritonops.runtime import register_limit


@triton.jit
def conv_gather_by_pointers(
    y: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    source: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    source_sizes: tl.tuple,
    result_sizes: tl.tuple,
    positions: tl.tuple,
    before: tl.tuple,
    axes: tl.tuple,
    PROGRAMS: tl.constexpr,
    RUN_SHAPE: tl.constexpr,
    RUN_PITCH: tl.constexpr,
    VECTOR: tl.constexpr,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHT_SHAPE: tl.constexpr,
    DEPTH_MAJOR: tl.constexpr,
    SPLIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """ROWS pixels of one phase by COLUMNS channels of one group, as an implicit matmul.

    The reduction loops over the taps of the leading axes. Within each, the other axes' taps and the channels are one
    flat run, of shape (taps, RUN_SHAPE...), so a step is full even where a tap has only three channels.
    """
    RANK: tl.constexpr = len(axes)
    place = unravel_static(tl.program_id(0), PROGRAMS)  # (tile of pixels, phases..., group, tile of channels)
    phases, group = place[1 : RANK + 1], place[RANK + 1].to(INDEX)
    column = place[RANK + 2] * COLUMNS + tl.arange(0, COLUMNS)
    position = unravel(place[0].to(INDEX) * ROWS + tl.arange(0, ROWS), positions)
    pixel, live = place_in_result(position, phases, decode_sizes(result_sizes, INDEX), axes)
    taps, sizes = phase_taps(phases, decode_sizes(before, tl.int32), axes), decode_sizes(source_sizes, INDEX)

    # Where each row's first tap lies. A row beyond the result is moved off the source, which spares the loop a mask.
    corner, base = (), tl.where(live, position[0], 0)
    for a in tl.static_range(RANK):
        coordinate = tl.where(live, position[a + 1] * axes[a].jump + taps.origin[a], 0)
        base = base * sizes[a] + coordinate
        corner += (tl.where(live, coordinate, -(2**30)) if a == 0 else coordinate,)
    PIXEL: tl.constexpr = PROGRAMS[RANK] * PITCH
    base = base * PIXEL + group * PITCH
    weight += group * (WEIGHT_SHAPE[0] * WEIGHT_SHAPE[1] * WEIGHT_SHAPE[2])

    LEADING: tl.constexpr = RANK - len(RUN_SHAPE)
    run_length = taps.count[LEADING] * RUN_PITCH
    limits = taps.count[:LEADING] + (tl.cdiv(run_length, DEPTH),)
    steps, counters = share_of_steps(limits, SPLIT)
    product = zero_product(ROWS, COLUMNS, source.dtype.element_ty)
    if steps > 0:  # a phase may have no tap; and a loop that might not run makes ptxas serialise the matmuls
        for _ in range(steps):
            run = counters[LEADING] * DEPTH + tl.arange(0, DEPTH)
            tap = counters[:LEADING] + unravel_static(run, RUN_SHAPE)
            channel = tap[RANK]
            in_run = (run < run_length) | (PITCH % DEPTH == 0)
            inside, shift = in_run[None, :], 0
            for a in tl.static_range(RANK):
                step = (tap[a] * axes[a].step + tl.zeros_like(run))[None, :]
                # With `&`, LLVM packs these masks into one vector, and leaves a stack frame for it.
                inside = tl.where(inside, is_inside(corner[a][:, None] + step, sizes[a]), False)
                shift = shift * sizes[a] + step
            # Masked lanes stay inside the tensor: a masked load at a negative offset can fault.
            offsets = tl.where(inside, base[:, None] + shift * PIXEL, 0) + channel[None, :]
            offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, VECTOR)), (1, VECTOR))
            pixels = tl.load(source + offsets, tl.max_constancy(inside, (1, VECTOR)), other=0)

            major, minor = (channel[:, None], column[None, :]) if DEPTH_MAJOR else (column[None, :], channel[:, None])
            offsets = (major.to(INDEX) * WEIGHT_SHAPE[1] + tap_number(taps.first, tap, axes)[:, None]) * WEIGHT_SHAPE[2]
            present = in_run[:, None] & (major < WEIGHT_SHAPE[0]) & (minor < WEIGHT_SHAPE[2])
            filters = tl.load(weight + (offsets + minor), present, other=0)

            product = tl.dot(pixels, filters, product, input_precision=PRECISION, out_dtype=product.dtype)
            counters = advance(counters, limits)

    tile = tl.program_id(0) // (PROGRAMS[RANK] * PROGRAMS[RANK + 1])
    channels, scalars = (group * WIDTH + column,), (alpha, beta, slope)
    finish(product, tile, pixel, live, channels, column < WIDTH, y, extras, scalars, epilogue, INDEX)


def _run_shape(gather: Gather) -> Ints:
    """The run takes in the whole filter if channels are few, and if its counts of taps are the same in every phase."""
    whole = gather.pitch < 64 and max(gather.phases) == 1
    return (*gather.conv.kernel[1:], gather.pitch) if whole else (gather.pitch,)


def choices(gather: Gather, output: Output) -> list[Choice]:
    conv, run_shape = gather.conv, _run_shape(gather)
    *leading, last = [
        [axis.taps(phase, before)[0] for phase in range(axis.phases)]
        for axis, before in zip(gather.axes, conv.before, strict=True)
    ][: conv.rank + 1 - len(run_shape)]
    runs = [taps * math.prod(run_shape) for taps in last]
    pixels, phases = conv.batch * math.prod(gather.positions), math.prod(gather.phases)
    found, roomy = [], not output.only_stores or output.y.strides[-1] != 1  # narrow stores take many addresses
    for tile in tiling.pointer_tiles(conv.arithmetic, pixels, gather.width, max(runs), roomy):
        if conv.rank > 2 and tile.area >= 128 * 64:  # a thread keeps a coordinate for each axis of each of its rows
            tile = tile._replace(warps=8)
        if not leading and tile.depth >= max(*runs, 32) and not conv.arithmetic.target.is_interpreter:
            tile = tile._replace(depth=tile.depth // 2)  # one step is no loop, and only a loop loads asynchronously
        steps = math.prod(map(sum, leading)) * sum(ceil_div(run, tile.depth) for run in runs)
        tiles = ceil_div(pixels, tile.rows) * phases * conv.groups * ceil_div(gather.width, tile.columns)
        found.append(Choice(tile, tiles, steps / phases))
    return found


def _just_fits_two_programs(gather: Gather, tile: Tile, output: Output, index: tl.dtype) -> bool:
    """This tile needs about 128 registers, unless its offsets are 64-bit, its stores narrow or its epilogue long."""
    stores_wide = gather.conv.arithmetic.itemsize == 2 and output.y.strides[-1] == 1 and gather.width % 16 == 0
    is_plain = output.only_stores and not output.norm and index == tl.int32
    return tile.warps == 8 and tile.area == 128 * 64 and stores_wide and is_plain


def plan(gather: Gather, choice: Choice, output: Output) -> Main:
    conv, column_tiles = gather.conv, ceil_div(gather.width, choice.tile.columns)
    arguments = {
        "epilogue": output.epilogue(1 + conv.rank, gather.store_run(choice.tile.rows)),
        "positions": encode_divisors(gather.positions),
        "PROGRAMS": (*gather.phases, conv.groups, column_tiles),
        "RUN_SHAPE": _run_shape(gather),
        "RUN_PITCH": math.prod(_run_shape(gather)),
        "VECTOR": math.gcd(gather.pitch, choice.tile.depth, 8),  # channels that lie together, aligned
        "INDEX": index_type(gather.reach, output.reach),
    }
    if _just_fits_two_programs(gather, choice.tile, output, arguments["INDEX"]):
        arguments |= register_limit(conv.arithmetic.target, 128)
    main = gather.launch_plan(conv_gather_by_pointers, choice, output, arguments)
    return Main(main, choice.tiles // (conv.groups * column_tiles))
