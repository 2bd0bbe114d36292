"""wgrad as a split-K implicit GEMM that loads by TMA, on sm_90 and later."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.kernels.common.indexing import advance, decode_sizes, decode_strides, offset_of, unravel, unravel_static
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.conv.tma import floor_divide, select_descriptor
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.output import Epilogue, Extras
from tritonops.kernels.gemm.tiling import zero_accumulator


@triton.jit
def _offset(pixel: tl.tuple, strides: tl.tuple, PIXEL: tl.constexpr) -> tl.tensor:
    return offset_of(pixel[:-1], strides) + pixel[len(pixel) - 1].to(strides[0].dtype) * PIXEL


@triton.jit
def conv_wgrad_tma(
    dw: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    x_0: tl.tensor,
    x_1: tl.tensor,
    x_2: tl.tensor,
    x_3: tl.tensor,
    x_4: tl.tensor,
    x_5: tl.tensor,
    x_6: tl.tensor,
    x_7: tl.tensor,
    dy: tl.tensor,
    partials: tl.tensor,
    epilogue: Epilogue,
    y_sizes: tl.tuple,
    y_strides: tl.tuple,
    box_counts: tl.tuple,
    before: tl.tuple,
    counts: tl.tuple,
    share: tl.tuple,
    axes: tl.tuple,
    SOURCES: tl.constexpr,
    BOX: tl.constexpr,
    PROGRAMS: tl.constexpr,
    KERNEL: tl.constexpr,
    PITCHES: tl.constexpr,
    DY_PIXEL: tl.constexpr,
    WINDOW: tl.constexpr,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    TAPS: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """BLOCK_M filters by BLOCK_N channels of one group, for TAPS taps, summed over one split of the boxes of pixels.

    The taps share each box of dy, which keeps a layer with few channels from waiting on loads. x comes by TMA and dy
    by pointers, as a plain matrix. A box of dy would need a reshape, Triton takes a reshaped left operand through
    registers, and ptxas then overwrites those while a matmul still reads them (triton-lang/triton#9433).
    With a WINDOW, the filters of a pixel of dy have that shape, and the last of `y_strides`.

    With a TAIL of (whole, split) tiles of taps, only the latter are split, and only they go to `partials`. Those are
    the filter's first taps. The grid's second axis then counts the whole tiles of taps, and after them the shares.
    """
    RANK: tl.constexpr = len(axes)
    _, group, row_tile, column_tile, tap_tile = unravel_static(tl.program_id(0), PROGRAMS)
    limits, split = decode_sizes(counts, tl.int32), tl.program_id(1)  # (steps, boxes along each spatial axis...)
    steps = limits[0]
    if TAIL is not None:
        slot = tl.program_id(1) - TAIL[0]
        tap_tile, split = tl.where(slot < 0, tl.program_id(1) + TAIL[1], slot % TAIL[1]), tl.maximum(slot, 0) // TAIL[1]
        steps = tl.where(slot < 0, steps, decode_sizes(share, tl.int32)[0])
    first_filter, first_channel = row_tile * BLOCK_M, column_tile * BLOCK_N
    padding = decode_sizes(before, tl.int32)
    taps, sources, shifts, accs = (), (), (), ()
    for t in tl.static_range(TAPS):
        tap, shift = unravel_static(tap_tile * TAPS + t, KERNEL)[1:], (0,)
        for a in tl.static_range(RANK):
            shift += (floor_divide(tap[a] * axes[a].step - padding[a], axes[a].jump),)
        sources += (select_descriptor((x_0, x_1, x_2, x_3, x_4, x_5, x_6, x_7), tap, axes, SOURCES),)
        taps, shifts = taps + (tap,), shifts + (shift,)
        accs += (zero_accumulator(BLOCK_M, BLOCK_N, dy.dtype.element_ty),)

    # Where each pixel of a box lies in dy, counted from the box's corner.
    sizes, within = decode_sizes(y_sizes, tl.int32), unravel_static(tl.arange(0, BLOCK_K), BOX)[1:]
    row, column = first_filter + tl.arange(0, BLOCK_M), first_channel + tl.arange(0, BLOCK_N)
    strides, along = decode_strides(y_strides, INDEX), group * PITCHES[1] + row
    if WINDOW is not None:
        along = offset_of(unravel_static(row, WINDOW)[1:], strides[RANK + 1 :])
    offsets = _offset(within, strides, DY_PIXEL)[:, None] + along[None, :]
    in_group = ((row < PITCHES[1]) | (PITCHES[1] % BLOCK_M == 0))[None, :]

    # The last split may run past the last image, where boxes are all zeros.
    box = unravel(split * steps, box_counts)
    tl.assume(steps > 0)  # a loop that might not run makes ptxas serialise the matmuls
    for _ in range(steps):
        corner, inside = (), in_group
        for a in tl.static_range(RANK + 1):
            corner += (box[a] * BOX[a],)
            if a == 0 or BOX[a] > 1:  # an edge of one pixel never hangs over
                inside &= (within[a] < sizes[a] - corner[a])[:, None]
        grads = tl.load(dy + _offset(corner, strides, DY_PIXEL) + offsets, inside, other=0).T
        summed = ()
        for t in tl.static_range(TAPS):
            start = ()
            for a in tl.static_range(RANK + 1):
                start += (corner[a] + shifts[t][a],)
            pixels = sources[t].load(start + (group * PITCHES[0] + first_channel,)).reshape(BLOCK_K, BLOCK_N)
            summed += (tl.dot(grads, pixels, accs[t], input_precision=PRECISION),)
        accs, box = summed, advance(box, limits)

    if TAIL is None or slot < 0:
        for t in tl.static_range(TAPS):
            at = TileIndex((group * FILTERS + row,), row < FILTERS, taps[t] + (column,), column < CHANNELS)
            apply_epilogue(accs[t], 0, at, dw, extras, (alpha, beta, slope), epilogue, INDEX)
    else:
        ALL_FILTERS: tl.constexpr = PROGRAMS[0] * FILTERS
        first = partials + (slot * TAPS * ALL_FILTERS + group * FILTERS + row)[:, None] * CHANNELS + column[None, :]
        for t in tl.static_range(TAPS):
            exists = (row < FILTERS)[:, None] & (column < CHANNELS)[None, :]
            tl.store(first + t * ALL_FILTERS * CHANNELS, accs[t] * alpha.to(tl.float32), exists)
