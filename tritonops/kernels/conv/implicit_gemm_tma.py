"""fprop and dgrad as an implicit GEMM that loads by TMA, on sm_90 and later. The main loop is a plain matmul's."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.kernels.common.indexing import advance, decode_sizes, unravel, unravel_static
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.conv.implicit_gemm import Taps, phase_taps, place_in_result, share_of_steps, tap_number
from tritonops.kernels.conv.tma import floor_divide, select_descriptor
from tritonops.kernels.gemm.epilogue import apply_to_slices, transposed_slices
from tritonops.kernels.gemm.output import Epilogue, Extras
from tritonops.kernels.gemm.tiling import zero_accumulator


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
def _as_one_box(rows: tl.tuple, IMAGES: tl.constexpr) -> tl.tensor:
    """Join the accumulators of a box's rows. No value changes threads."""
    acc = rows[0]
    if len(rows) > 1:
        M: tl.constexpr = acc.shape[0]
        N: tl.constexpr = acc.shape[1]
        acc = tl.join(acc, rows[1]).reshape(M, IMAGES, N // IMAGES, 2).permute(0, 1, 3, 2).reshape(M, 2 * N)
    return acc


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
    TAPS: tl.constexpr,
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

    A step may take all TAPS taps of the first axis. The box then has two rows, each with an accumulator, and they read
    TAPS + 1 rows of the source between them. Rows are loaded one by one, since Triton cannot slice shared memory.

    In a strided 1×1 dgrad only one phase has a tap. Its program then also writes the other PHASES, whose sums are zero.

    A persistent program goes on to further tiles. It stores each by TMA, and meanwhile loads for the next.
    """
    RANK: tl.constexpr = len(axes)
    ROWS: tl.constexpr = 2 if TAPS > 1 else 1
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
        taps = _taps_of_box(taps, corner, decode_sizes(source_sizes, tl.int32), axes, BOX, TAPS == 1 and not PERSISTENT)

        limits = (taps.count[0] // TAPS,) + taps.count[1:] + (tl.cdiv(PITCH, BLOCK_K),)
        steps, counters = share_of_steps(limits, SPLIT)
        accs = (zero_accumulator(BLOCK_M, BLOCK_N // ROWS, weight.dtype),) * ROWS
        # A phase may have no tap. It takes one step on the zeros outside both tensors, because a loop that might not
        # run makes ptxas serialise the matmuls, and a branch around it makes Triton move the result before rounding.
        image, top = tl.where(steps > 0, corner[0], -BOX[0]), tl.where(steps > 0, group * WEIGHT_SHAPE[0], -(2**30))
        for _ in range(tl.maximum(steps, 1)):
            inner = counters[RANK] * BLOCK_K
            tap, start = (), ()
            for a in tl.static_range(RANK):
                tap += (taps.first[a] + counters[a],)
                start += (floor_divide(taps.origin[a] + counters[a] * axes[a].step, axes[a].jump),)
            source, rows = select_descriptor(sources, tap, axes, SOURCES), ()
            lowest = start[0] - (TAPS - 1 if axes[0].step < 0 else 0)
            for t in tl.static_range(TAPS):
                for r in tl.static_range(len(rows), t + ROWS):  # those that the taps before did not read
                    pixels = source.load((image, lowest + r) + start[1:] + (group * PITCH + inner,))
                    rows += (pixels.reshape(BLOCK_N // ROWS, BLOCK_K).T,)

                of_row = counters[0] + (TAPS - 1 - t if axes[0].step < 0 else t)
                left = tap_number(taps.first, (of_row,) + counters[1:], axes) * WEIGHT_SHAPE[2]
                if K_OUTER:
                    filters = weight.load([top + inner, left + first_channel]).T
                else:
                    filters = weight.load([top + first_channel, left + inner])

                summed = ()
                for r in tl.static_range(ROWS):
                    summed += (tl.dot(filters, rows[t + r], accs[r], input_precision=PRECISION),)
                accs = summed
            counters = advance(counters, limits)

        acc = _as_one_box(accs, BOX[0])
        first_part = tile // (PROGRAMS[RANK] * PROGRAMS[RANK + 1]) * PHASE_COUNT
        column, scalars = first_channel + tl.arange(0, BLOCK_M), (alpha, beta, slope)
        result = (y, corner + (first_channel,)) if PERSISTENT else y
        for count in tl.range(PHASE_COUNT, disable_licm=True):
            written = _phases_after_the_tap(count, padding, PHASES) if PHASE_COUNT > 1 else phases
            places = ()
            for s in tl.static_range(SLICES):
                within = unravel_static(s * (BLOCK_N // SLICES) + tl.arange(0, BLOCK_N // SLICES), BOX)[1:]
                position = ()
                for a in tl.static_range(RANK + 1):
                    position += (corner[a] + within[a],)
                pixel, mask = place_in_result(position, written, decode_sizes(result_sizes, tl.int32), axes)
                places += (TileIndex(pixel, mask, (group * OUT_CHANNELS + column,), column < OUT_CHANNELS),)
            slices = transposed_slices(acc, y, SLICES)
            apply_to_slices(slices, first_part + count, places, result, extras, scalars, epilogue, INDEX)
            acc = tl.zeros_like(acc)
