"""fprop and dgrad as an implicit GEMM that loads by TMA, on sm_90 and later. The main loop is a plain matmul's."""

from __future__ import annotations

import itertools
import math
from collections import Counter

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.indexing import (
    advance,
    decode_sizes,
    encode_divisors,
    encode_sizes,
    index_type,
    unravel,
    unravel_static,
)
from tritonops.kernels.common.tile_io import TileIndex, runs_along_rows
from tritonops.kernels.conv import tma
from tritonops.kernels.conv.implicit_gemm import (
    ImplicitGemm,
    Taps,
    phase_taps,
    place_in_result,
    share_of_steps,
    tap_number,
)
from tritonops.kernels.conv.problem import Axis
from tritonops.kernels.conv.tma import floor_divide, select_descriptor
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import Epilogue, Extras, Output, apply_epilogue, transposed_slices
from tritonops.kernels.gemm.launches import MainLaunch, TmaDescriptor
from tritonops.kernels.gemm.tiling import GemmConfig, GemmTile, zero_accumulator


@triton.jit
def _taps_of_box(
    taps: Taps, corner: tl.tuple, sizes: tl.tuple, axes: tl.tuple, BOX: tl.constexpr, SKIP: tl.constexpr
) -> Taps:
    """With the origins of the box's corner. SKIP leaves out the taps whose box is all padding."""
    firsts, counts, origins = (), (), ()
    for a in tl.static_range(len(axes)):
        low = corner[a + 1] * axes[a].jump + taps.origin[a]
        high = low + (BOX[a + 1] - 1) * axes[a].jump
        if axes[a].step > 0:
            to_enter, to_leave, speed = -high, sizes[a] - low, axes[a].step
        else:
            to_enter, to_leave, speed = low - sizes[a] + 1, high + 1, -axes[a].step
        skipped = tl.cdiv(tl.maximum(to_enter, 0), speed) if SKIP else 0
        end = tl.minimum(tl.cdiv(tl.maximum(to_leave, 0), speed), taps.count[a]) if SKIP else taps.count[a]
        firsts += (taps.first[a] + skipped * axes[a].tap_step,)
        counts += (tl.maximum(end - skipped, 0),)
        origins += (low + skipped * axes[a].step,)
    return Taps(firsts, counts, origins)


@triton.jit
def _phases_after_the_tap(count: tl.tensor, before: tl.tuple, PHASES: tl.constexpr) -> tl.tuple:
    """For a filter of one tap: the phase that it reaches if `count` is 0, and each of the others as `count` grows."""
    moves, phases = unravel_static(count, PHASES)[1:], ()
    for a in tl.static_range(len(PHASES)):
        phases += ((moves[a] + PHASES[a] - before[a] % PHASES[a]) % PHASES[a],)
    return phases


@triton.jit
def conv_implicit_gemm_tma(
    y: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    source_0: tl.tensor,
    source_1: tl.tensor,
    source_2: tl.tensor,
    source_3: tl.tensor,
    source_4: tl.tensor,
    source_5: tl.tensor,
    source_6: tl.tensor,
    source_7: tl.tensor,
    weight: tl.tensor,
    epilogue: Epilogue,
    source_sizes: tl.tuple,
    result_sizes: tl.tuple,
    box_counts: tl.tuple,
    tiles: tl.tuple,
    before: tl.tuple,
    axes: tl.tuple,
    SOURCES: tl.constexpr,
    BOX: tl.constexpr,
    SLICES: tl.constexpr,
    PHASES: tl.constexpr,
    PHASE_COUNT: tl.constexpr,
    PROGRAMS: tl.constexpr,
    PITCH: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    WEIGHT_SHAPE: tl.constexpr,
    K_OUTER: tl.constexpr,
    SPLIT: tl.constexpr,
    PERSISTENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M channels of one group by a box of BLOCK_N pixels of one phase.

    The box is the dot's right operand, which the tensor cores read straight from shared memory. As the left one it
    would pass through registers. So the accumulator is the result's transpose.

    In a strided 1×1 dgrad only one phase has a tap. Its program then also writes the other PHASES, whose sums are zero.

    A persistent program goes on to further tiles. It stores each by TMA, and meanwhile loads for the next.
    """
    RANK: tl.constexpr = len(axes)
    sources = (source_0, source_1, source_2, source_3, source_4, source_5, source_6, source_7)
    padding, first = decode_sizes(before, tl.int32), tl.program_id(0)
    end, stride = (decode_sizes(tiles, tl.int32)[0], tl.num_programs(0)) if PERSISTENT else (first + 1, 1)
    for tile in tl.range(first, end, stride, flatten=PERSISTENT):
        place = unravel_static(tile, PROGRAMS)  # (box, phases..., group, tile of channels)
        phases, group, first_channel = place[1 : RANK + 1], place[RANK + 1], place[RANK + 2] * BLOCK_M
        box, corner = unravel(place[0], box_counts), ()
        for a in tl.static_range(RANK + 1):
            corner += (box[a] * BOX[a],)
        if PHASE_COUNT > 1:
            phases = _phases_after_the_tap(0, padding, PHASES)
        taps = phase_taps(phases, padding, axes)
        taps = _taps_of_box(taps, corner, decode_sizes(source_sizes, tl.int32), axes, BOX, not PERSISTENT)

        limits = taps.count + (tl.cdiv(PITCH, BLOCK_K),)
        steps, counters = share_of_steps(limits, SPLIT)
        acc = zero_accumulator(BLOCK_M, BLOCK_N, weight.dtype)
        # A phase may have no tap. It takes one step on the zeros outside both tensors, because a loop that might not
        # run makes ptxas serialise the matmuls, and a branch around it makes Triton move the result before rounding.
        image, top = tl.where(steps > 0, corner[0], -BOX[0]), tl.where(steps > 0, group * WEIGHT_SHAPE[0], -(2**30))
        for _ in range(tl.maximum(steps, 1)):
            inner = counters[RANK] * BLOCK_K
            tap, start = (), (image,)
            for a in tl.static_range(RANK):
                tap += (taps.first[a] + counters[a],)
                start += (floor_divide(taps.origin[a] + counters[a] * axes[a].step, axes[a].jump),)
            pixels = select_descriptor(sources, tap, axes, SOURCES).load(start + (group * PITCH + inner,))

            left = tap_number(taps.first, counters, axes) * WEIGHT_SHAPE[2]
            if K_OUTER:
                filters = weight.load([top + inner, left + first_channel]).T
            else:
                filters = weight.load([top + first_channel, left + inner])

            acc = tl.dot(filters, pixels.reshape(BLOCK_N, BLOCK_K).T, acc, input_precision=PRECISION)
            counters = advance(counters, limits)

        first_part = tile // (PROGRAMS[RANK] * PROGRAMS[RANK + 1]) * PHASE_COUNT
        column, scalars = first_channel + tl.arange(0, BLOCK_M), (alpha, beta, slope)
        result = (y, corner + (first_channel,)) if PERSISTENT else y
        for count in tl.range(PHASE_COUNT, disable_licm=True):
            written = _phases_after_the_tap(count, padding, PHASES) if PHASE_COUNT > 1 else phases
            slices = transposed_slices(acc, y, SLICES)
            for s in tl.static_range(SLICES):
                within = unravel_static(s * (BLOCK_N // SLICES) + tl.arange(0, BLOCK_N // SLICES), BOX)[1:]
                position = ()
                for a in tl.static_range(RANK + 1):
                    position += (corner[a] + within[a],)
                pixel, mask = place_in_result(position, written, decode_sizes(result_sizes, tl.int32), axes)
                at = TileIndex(pixel, mask, (group * OUT_CHANNELS + column,), column < OUT_CHANNELS)
                part = (first_part + count) * SLICES + s
                apply_epilogue(slices[s], part, at, result, extras, scalars, epilogue, INDEX)
            acc = tl.zeros_like(acc)


def _taps_met(axis: Axis, before: int, source_size: int, positions: int, edge: int, every_phase: bool) -> Counter[int]:
    """Along one axis, how many of its phases' boxes `_taps_of_box` leaves with each number of taps."""
    boxes, pace, met = ceil_div(positions, edge), edge * axis.jump, Counter[int]()
    for count, origin in (axis.taps(phase, before) for phase in range(axis.phases)):
        changes = Counter({0: 0, boxes: 0} if count or every_phase else {})  # in the number of taps, from box to box
        for low in range(origin, origin + count * axis.step, axis.step):
            first, end = ceil_div(-low - (edge - 1) * axis.jump, pace), ceil_div(source_size - low, pace)
            changes[min(max(first, 0), boxes)] += 1
            changes[min(max(first, end, 0), boxes)] -= 1
        taps = 0
        for first, end in itertools.pairwise(sorted(changes)):
            taps += changes[first]
            met[taps] += end - first
    return met


def _mean_steps(gemm: ImplicitGemm, box: Ints, block_k: int, splits: int = 1) -> float:
    """Of a tile's programs together. One that has nothing to do still takes a step."""
    axes = zip(gemm.axes, gemm.conv.before, gemm.source_sizes, gemm.positions, box[1:], strict=True)
    total = tiles = 0
    for met in itertools.product(*(_taps_met(*axis, _phases_of_a_program(gemm) == 1).items() for axis in axes)):
        taps, count = map(math.prod, zip(*met, strict=True))
        steps = taps * ceil_div(gemm.pitch, block_k)
        idle = splits - ceil_div(steps, max(ceil_div(steps, splits), 1))
        total, tiles = total + count * (steps + idle), tiles + count
    return total / tiles


def _phases_of_a_program(gemm: ImplicitGemm) -> int:
    """All of them, if only one has a tap."""
    return math.prod(gemm.phases) if all(axis.kernel == 1 for axis in gemm.axes if axis.phases > 1) else 1


def _persistent_stages(gemm: ImplicitGemm, tile: GemmTile, output: Output) -> int:
    """How many fit beside the tile that is being stored. 0 for a problem that cannot be persistent.

    With one program on a multiprocessor, nothing would hide an epilogue's own loads or a long activation.
    """
    conv, y, target = gemm.conv, output.y, gemm.conv.arithmetic.target
    describable = y.aligned and y.strides[-1] == 1 and not any(each % 8 for each in (*y.strides[:-1], y.shape[-1]))
    suits = conv.groups == max(gemm.phases) == 1 and conv.is_huge and target.capability == 90 and y.dtype.itemsize == 2
    if not (describable and suits and output._replace(reduces=False).only_stores):
        return 0
    return min((target.shared_memory - 4096 - 2 * tile.area) // (2 * tile.loaded), 4)


def configs(gemm: ImplicitGemm, output: Output) -> list[GemmConfig]:
    conv, arithmetic = gemm.conv, gemm.conv.arithmetic
    block_k = tiling.block_k_for(arithmetic, gemm.pitch)
    while conv.groups > 1 and gemm.in_channels % block_k and block_k > 16:
        block_k //= 2
    if (
        not tma.is_describable(gemm)
        or gemm.weight_shape[2] * arithmetic.itemsize % 16
        or (conv.groups > 1 and gemm.in_channels % block_k)  # the last step would read the next group's channels
    ):
        return []
    shapes = [(64, 256, 4)] if gemm.out_channels <= 64 else [(128, 128, 4)] + [(128, 256, 8)] * conv.is_huge
    shapes += [(64, 256, 4)] * (gemm.out_channels > 64 and 0 < gemm.out_channels % 128 <= 64)
    sizes, phases = (conv.batch, *gemm.positions), math.prod(gemm.phases) // _phases_of_a_program(gemm)
    channels_first = runs_along_rows(output.y.strides, 1 + conv.rank)
    found = []
    tiles = tiling.fitting(arithmetic, (GemmTile(rows, columns, block_k, warps) for rows, columns, warps in shapes))
    for tile in tiles:
        # Each box is a kernel, and channels-first it may be two, for the width of its stores.
        snug = tile.n == max(other.n for other in tiles) and not channels_first
        for box in tma.snug_shapes(conv, sizes, tile.n) if snug else tma.box_shapes(sizes, tile.n):
            counts = tma.box_counts(sizes, box)
            steps = _mean_steps(gemm, box, block_k)
            count = math.prod(counts) * phases * conv.groups * ceil_div(gemm.out_channels, tile.m)
            scatter = max(32 / (box[-1] * arithmetic.itemsize), 1) if channels_first else 1
            scatter *= _phases_of_a_program(gemm)
            # Where the largest tile would need a split, the smaller one does as well, and that is a kernel less.
            found.append(GemmConfig(tile, count, steps, box, scatter=scatter, may_split=tile.warps == 4))
            if _persistent_stages(gemm, tile, output) >= 3 and count > arithmetic.target.multiprocessors:
                every_step, programs = conv.taps * ceil_div(gemm.pitch, block_k), arithmetic.target.multiprocessors
                found.append(GemmConfig(tile, count, every_step, box, may_split=False, programs=programs))
    return found


def plan(gemm: ImplicitGemm, config: GemmConfig, output: Output) -> MainLaunch:
    conv, tile, box = gemm.conv, config.tile, config.box or ()
    channel_tiles, phase_count = ceil_div(gemm.out_channels, tile.m), _phases_of_a_program(gemm)
    major, taps, minor = gemm.weight_shape
    block: Ints = (tile.k, tile.m) if gemm.k_outer else (tile.m, tile.k)
    weight = TmaDescriptor([conv.groups * major, taps * minor], [taps * minor, 1], list(block))
    sources = tma.source_descriptors(gemm, (*box, tile.k))
    persistent = config.programs > 0
    arguments = {
        "epilogue": output.epilogue(1 + conv.rank, gemm.store_run(min(box[-1], tile.n // 2)), persistent),
        "tiles": encode_sizes([config.tiles]),
        "PERSISTENT": persistent,
        "box_counts": encode_divisors(tma.box_counts(gemm.positions, box[1:])),
        "SOURCES": tma.descriptor_count(gemm.axes),
        "BOX": box,
        "SLICES": output.slices(tile.per_thread),
        "PHASES": gemm.phases,
        "PHASE_COUNT": phase_count,
        "PROGRAMS": (*(gemm.phases if phase_count == 1 else [1] * conv.rank), conv.groups, channel_tiles),
        "INDEX": index_type(output.reach + box[0] * max(output.y.strides[0], (output.residual or output.y).strides[0])),
    }
    result = None
    if persistent:
        arguments["num_stages"] = _persistent_stages(gemm, tile, output)
        result = TmaDescriptor(list(output.y.shape), list(output.y.strides), [*box, tile.m])
    else:
        config = config._replace(steps=_mean_steps(gemm, box, tile.k, config.splits))
    main = gemm.launch_plan(conv_implicit_gemm_tma, config, output, arguments)
    row_tiles = config.tiles // (conv.groups * channel_tiles) * phase_count * arguments["SLICES"]
    return MainLaunch(main, row_tiles, (sources, (weight,)), by_image=box[0] == 1, result=result)
