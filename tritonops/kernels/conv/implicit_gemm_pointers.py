"""fprop and dgrad as an implicit GEMM that loads through pointers. It serves every GPU and shape."""

from __future__ import annotations

import math
import operator

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.by_image import may_pad, unravel_tile
from tritonops.kernels.common.indexing import (
    advance,
    decode_sizes,
    encode_divisors,
    index_type,
    is_inside,
    unravel_static,
)
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm, phase_taps, place_in_result, share_of_steps, tap_number
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.launches import MainLaunch
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tf32 import rounding_dot
from tritonops.kernels.gemm.tiling import GemmConfig, zero_accumulator
from tritonops.runtime import register_limit


@triton.jit
def conv_implicit_gemm_pointers(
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
    image_tiles: tl.tuple,
    before: tl.tuple,
    axes: tl.tuple,
    PROGRAMS: tl.constexpr,
    RUN_SHAPE: tl.constexpr,
    RUN_PITCH: tl.constexpr,
    VECTOR: tl.constexpr,
    ROUND: tl.constexpr,
    PADDED: tl.constexpr,
    PIXEL: tl.constexpr,
    PITCH: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    WEIGHT_SHAPE: tl.constexpr,
    K_OUTER: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M pixels of one phase by BLOCK_N channels of one group, with no im2col buffer.

    The reduction loops over the taps of the leading axes. Within each, the other axes' taps and the channels are one
    flat run, of shape (taps, RUN_SHAPE...), so a step is full even where a tap has only three channels.
    Unless the source is PADDED, every window lies inside it, and a row beyond the result reads the first window.
    """
    RANK: tl.constexpr = len(axes)
    place = unravel_static(tl.program_id(0), PROGRAMS)  # (tile of pixels, phases..., group, tile of channels)
    phases, group = place[1 : RANK + 1], place[RANK + 1].to(INDEX)
    column = place[RANK + 2] * BLOCK_N + tl.arange(0, BLOCK_N)
    extents = decode_sizes(result_sizes, INDEX)
    position = unravel_tile(place[0], tl.arange(0, BLOCK_M), positions, image_tiles, extents[0], BLOCK_M)
    pixel, mask = place_in_result(position, phases, extents, axes)
    taps, sizes = phase_taps(phases, decode_sizes(before, tl.int32), axes), decode_sizes(source_sizes, INDEX)

    # Where each row's first tap lies. A row beyond the result is moved off the source, which spares the loop a mask.
    corner, base = (), tl.where(mask, position[0], 0)
    for a in tl.static_range(RANK):
        coordinate = tl.where(mask, position[a + 1] * axes[a].jump + taps.origin[a], 0)
        base = base * sizes[a] + coordinate
        corner += (tl.where(mask, coordinate, -(2**30)) if a == 0 else coordinate,)
    base = base * PIXEL + group * PITCH
    weight += group * (WEIGHT_SHAPE[0] * WEIGHT_SHAPE[1] * WEIGHT_SHAPE[2])

    LEADING: tl.constexpr = RANK - len(RUN_SHAPE)
    run_length = taps.count[LEADING] * RUN_PITCH
    limits = taps.count[:LEADING] + (tl.cdiv(run_length, BLOCK_K),)
    steps, counters = share_of_steps(limits, SPLIT)
    acc = zero_accumulator(BLOCK_M, BLOCK_N, source.dtype.element_ty)
    if steps > 0:  # a phase may have no tap; and a loop that might not run makes ptxas serialise the matmuls
        for _ in range(steps):
            run = counters[LEADING] * BLOCK_K + tl.arange(0, BLOCK_K)
            tap = counters[:LEADING] + unravel_static(run, RUN_SHAPE)
            channel = tap[RANK]
            in_run = (run < run_length) | (PITCH % BLOCK_K == 0)
            inside, shift = in_run[None, :], 0
            for a in tl.static_range(RANK):
                step = (tap[a] * axes[a].step + tl.zeros_like(run))[None, :]
                if PADDED:  # With `&`, LLVM packs these masks into one vector, and leaves a stack frame for it.
                    inside = tl.where(inside, is_inside(corner[a][:, None] + step, sizes[a]), False)
                shift = shift * sizes[a] + step
            # Masked lanes stay inside the tensor: a masked load at a negative offset can fault.
            if PADDED:
                offsets = tl.where(inside, base[:, None] + shift * PIXEL, 0) + channel[None, :]
            else:
                offsets = base[:, None] + (tl.where(inside, shift * PIXEL, 0) + channel[None, :])
            offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, VECTOR)), (1, VECTOR))
            pixels = tl.load(source + offsets, tl.max_constancy(inside, (1, VECTOR)), other=0)

            major, minor = (channel[:, None], column[None, :]) if K_OUTER else (column[None, :], channel[:, None])
            offsets = (major.to(INDEX) * WEIGHT_SHAPE[1] + tap_number(taps.first, tap, axes)[:, None]) * WEIGHT_SHAPE[2]
            present = in_run[:, None] & (major < WEIGHT_SHAPE[0]) & (minor < WEIGHT_SHAPE[2])
            filters = tl.load(weight + (offsets + minor), present, other=0)

            acc = rounding_dot(pixels, filters, acc, ROUND, PRECISION, epilogue.HAS_PTX and VECTOR > 1)
            counters = advance(counters, limits)

    tile = tl.program_id(0) // (PROGRAMS[RANK] * PROGRAMS[RANK + 1])
    at = TileIndex(pixel, mask, (group * OUT_CHANNELS + column,), column < OUT_CHANNELS)
    apply_epilogue(acc, tile, at, y, extras, (alpha, beta, slope), epilogue, INDEX)


def _run_shape(gemm: ImplicitGemm) -> Ints:
    """The run takes in the whole filter if channels are few, and if its counts of taps are the same in every phase."""
    whole = gemm.pitch < 64 and max(gemm.phases) == 1
    return (*gemm.conv.kernel[1:], gemm.pitch) if whole else (gemm.pitch,)


def _image_tiles(gemm: ImplicitGemm, output: Output, block: int) -> Ints:
    """Return how many tiles each image has to itself, or nothing if they run on into the next."""
    pixels, is_interpreter = math.prod(gemm.positions), gemm.conv.arithmetic.target.is_interpreter
    pads = output.sums_by_image and pixels % block and (may_pad(pixels, block) or is_interpreter)
    return (ceil_div(pixels, block),) if pads else ()


def _is_by_image(gemm: ImplicitGemm, output: Output, block: int) -> bool:
    return math.prod(gemm.positions) % block == 0 or bool(_image_tiles(gemm, output, block))


def configs(gemm: ImplicitGemm, output: Output) -> list[GemmConfig]:
    conv, run_shape = gemm.conv, _run_shape(gemm)
    *leading, last = [
        [axis.taps(phase, before)[0] for phase in range(axis.phases)]
        for axis, before in zip(gemm.axes, conv.before, strict=True)
    ][: conv.rank + 1 - len(run_shape)]
    runs = [taps * math.prod(run_shape) for taps in last]
    pixels, phases = conv.batch * math.prod(gemm.positions), math.prod(gemm.phases)
    found, roomy = [], not output.only_stores or output.y.strides[-1] != 1  # narrow stores take many addresses
    rows = math.prod(gemm.positions) if output.sums_by_image else pixels
    lean = gemm.pitch % 4 == gemm.weight_shape[2] % 4 == 0 and output.y.strides[-1] == 1 and not output.has_dact
    candidates = tiling.pointer_tiles(
        conv.arithmetic, rows, gemm.out_channels, max(runs), roomy, output.most_per_thread, lean
    )
    for tile in [
        each for each in candidates if output.sums_by_image and _is_by_image(gemm, output, each.m)
    ] or candidates:
        if conv.rank > 2 and tile.area >= 128 * 64:  # a thread keeps a coordinate for each axis of each of its rows
            tile = tile._replace(warps=8)
        if not leading and tile.k >= max(*runs, 32) and not conv.arithmetic.target.is_interpreter:
            tile = tile._replace(k=tile.k // 2)  # one step is no loop, and only a loop loads asynchronously
        steps = math.prod(map(sum, leading)) * sum(ceil_div(run, tile.k) for run in runs)
        row_tiles = conv.batch * sum(_image_tiles(gemm, output, tile.m)) or ceil_div(pixels, tile.m)
        tiles = row_tiles * phases * conv.groups * ceil_div(gemm.out_channels, tile.n)
        found.append(GemmConfig(tile, tiles, steps / phases))
    return found


def plan(gemm: ImplicitGemm, config: GemmConfig, output: Output, rounds: tuple[bool, ...]) -> MainLaunch:
    """`rounds` says which operands the loop must round to TF32."""
    conv, column_tiles = gemm.conv, ceil_div(gemm.out_channels, config.tile.n)
    arguments = {
        "epilogue": output.epilogue(conv.arithmetic.target, 1 + conv.rank, gemm.store_run(config.tile.m)),
        "positions": encode_divisors(gemm.positions),
        "image_tiles": encode_divisors(_image_tiles(gemm, output, config.tile.m)),
        # The grid's sizes after its first, the tiles of pixels. So in the kernel PROGRAMS[RANK] counts the groups.
        "PROGRAMS": (*gemm.phases, conv.groups, column_tiles),
        "RUN_SHAPE": _run_shape(gemm),
        "RUN_PITCH": math.prod(_run_shape(gemm)),  # the elements of K for each tap of the run's first axis
        "VECTOR": math.gcd(gemm.pitch, config.tile.k, 8),  # channels that lie together, aligned
        "ROUND": rounds,
        "PADDED": gemm.dgrad or any(conv.before) or any(map(operator.gt, conv.x_sizes_read, conv.x_sizes)),
        "PIXEL": gemm.pixel,
        "INDEX": index_type(gemm.reach, output.reach),
    }
    if conv.rank > 2 and config.tile.warps == 1:  # ptxas would spill, to fit in more programs
        arguments |= register_limit(conv.arithmetic.target, 255)
    main = gemm.launch_plan(conv_implicit_gemm_pointers, config, output, arguments)
    by_image = _is_by_image(gemm, output, config.tile.m)
    return MainLaunch(main, config.tiles // (conv.groups * column_tiles), by_image=by_image)
