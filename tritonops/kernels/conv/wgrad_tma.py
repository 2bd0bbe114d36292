"""wgrad as a split-K implicit GEMM that loads by TMA, on sm_90 and later."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div, merge_axes, next_power_of_2
from tritonops.kernels.common.indexing import (
    advance,
    constants,
    decode_sizes,
    encode_divisors,
    encode_sizes,
    index_type,
    unravel,
    unravel_static,
)
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.common.views import contiguous, moved
from tritonops.kernels.conv import tma
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.tma import floor_divide, select_descriptor
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.epilogue import Epilogue, Extras, Output, apply_epilogue
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch
from tritonops.kernels.gemm.split_k import Terms, plan_split_k_reduction
from tritonops.kernels.gemm.tiling import GemmConfig, GemmTile, zero_accumulator
from tritonops.runtime import Plan


@triton.jit
def _pixel_number(pixel: tl.tuple, sizes: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    number = pixel[0].to(INDEX)
    for a in tl.static_range(1, len(pixel)):
        number = number * sizes[a] + pixel[a]
    return number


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
    offsets = _pixel_number(within, sizes, INDEX)[:, None] * DY_PIXEL + (group * PITCHES[1] + row)[None, :]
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
        grads = tl.load(dy + _pixel_number(corner, sizes, INDEX) * DY_PIXEL + offsets, inside, other=0).T
        summed = ()
        for t in tl.static_range(TAPS):
            start = ()
            for a in tl.static_range(RANK + 1):
                start += (corner[a] + shifts[t][a],)
            pixels = sources[t].load(start + (group * PITCHES[0] + first_channel,)).reshape(BLOCK_K, BLOCK_N)
            summed += (tl.dot(grads, pixels, accs[t], input_precision=PRECISION),)
        accs, box = summed, advance(box, limits)

    for t in tl.static_range(TAPS):
        at = TileIndex((group * FILTERS + row,), row < FILTERS, taps[t] + (column,), column < CHANNELS)
        if TAIL is None or slot < 0:
            apply_epilogue(accs[t], 0, at, dw, extras, (alpha, beta, slope), epilogue, INDEX)
        else:
            first = partials + ((slot * TAPS + t) * (PROGRAMS[0] * FILTERS) + at.rows[0])[:, None] * CHANNELS
            tl.store(first + column[None, :], accs[t] * alpha.to(tl.float32), at.row_mask[:, None] & at.column_mask)


def _tiles(conv: ConvProblem) -> list[GemmTile]:
    columns = min(max(next_power_of_2(conv.channels), 32), 256)
    tiles = []
    for rows, warps in [(64, 4)] + [(128, 8), (128, 4), (256, 8)] * (conv.filters > 64):
        for width in (columns, columns // 2, columns // 4):
            # As many taps as divide the filter, and as a thread's accumulators hold beside its addresses of dy.
            held = 192 if (rows, width, warps) == (128, 128, 8) else 128
            most = min(held * 32 * warps // (rows * width), 5 if rows == 16 * warps else 1)
            most = most if width >= min(columns, 64) else 0
            taps = max((count for count in (1, 3, 4, 5) if count <= most and conv.taps % count == 0), default=0)
            tiles += [GemmTile(rows, width, 64, warps, taps)] * (taps > 0)
    return tiling.fitting(conv.arithmetic, tiles)


def configs(conv: ConvProblem, narrow_stores: bool) -> list[GemmConfig]:
    """With `narrow_stores` each element of dw needs an address of its own, and 128 of those spill."""
    # Both operands are transposed blocks, which tensor cores read only of 16-bit types.
    if conv.arithmetic.itemsize != 2 or not (
        tma.is_describable(ImplicitGemm.of(conv, dgrad=False)) and conv.pitch(conv.filters) % 8 == 0 and conv.batch
    ):
        return []
    sizes = (conv.batch, *conv.y_sizes)
    box = min(tma.snug_shapes(conv, sizes, 64), key=lambda shape: math.prod(tma.box_counts(sizes, shape)))
    steps = math.prod(tma.box_counts(sizes, box))
    found = [GemmConfig(tile, math.prod(_programs(conv, tile)), steps, box) for tile in _tiles(conv)]
    return [each._replace(must_split=narrow_stores and each.tile.per_thread >= 128 * each.tile.dots) for each in found]


def _programs(conv: ConvProblem, tile: GemmTile) -> tuple[int, ...]:
    return conv.groups, ceil_div(conv.filters, tile.m), ceil_div(conv.channels, tile.n), conv.taps // tile.dots


def with_tails(conv: ConvProblem, configs: list[GemmConfig]) -> Iterator[GemmConfig]:
    """Where a few tiles would make a wave of their own, the GPU shares out the steps of those alone, as in stream-K."""
    slots = conv.arithmetic.target.multiprocessors
    for config in configs:
        per_tap = math.prod(_programs(conv, config.tile)[:-1])
        whole = min(config.tiles // slots * slots // per_tap * per_tap, config.tiles - per_tap)
        splits = 2 if conv.arithmetic.as_large else min(slots // (config.tiles - whole), int(config.steps) // 4)
        if whole and splits > 1 and not config.must_split:
            yield config._replace(whole=whole, splits=splits, may_split=False)


def plan_with_tail(conv: ConvProblem, config: GemmConfig, output: Output) -> GemmPlan:
    """The reduction sees dw as (filters, taps, channels), and only as far as the taps that are split."""
    (filters, *kernel, channels), (filter_stride, *strides, channel_stride) = output.y.shape, output.y.strides
    taps = conv.taps * (config.tiles - config.whole) // config.tiles
    tap_stride = merge_axes(kernel, strides)[1][0][-1]
    tail = output.y._replace(shape=(filters, taps, channels), strides=(filter_stride, tap_stride, channel_stride))
    partials = contiguous((config.splits, taps, filters, channels), torch.float32)
    reduction, _ = plan_split_k_reduction(conv.arithmetic.target, Output(tail), Terms(moved(partials, 1, 2)))
    main = plan(conv, config, output)
    both = dataclasses.replace(main.plan, bytes=main.plan.bytes - tail.bytes + partials.bytes)
    return GemmPlan(main._replace(plan=both, has_tail=True), staging=partials, reduction=reduction)


def plan(conv: ConvProblem, config: GemmConfig, output: Output) -> MainLaunch:
    tile, box, axes = config.tile, config.box or (), conv.axes()
    pitches = conv.pitch(conv.channels), conv.pitch(conv.filters)
    steps, counts = ceil_div(int(config.steps), config.splits), tma.box_counts(conv.y_sizes, box[1:])
    y_shape = (conv.batch, *conv.y_sizes, conv.y_pixel)
    # The last box, of the last split, may lie beyond dy on every axis.
    reach = math.prod(size + edge for size, edge in zip(y_shape, (*box, tile.m), strict=True))
    reach += config.splits * box[0] * math.prod(y_shape[1:])
    x = tma.source_descriptors(ImplicitGemm.of(conv, dgrad=False), (*box, tile.n))
    programs, grid, tail = _programs(conv, tile), (config.tiles, config.splits), None
    if config.whole:
        per_tap = math.prod(programs[:-1])
        tail = config.whole // per_tap, (config.tiles - config.whole) // per_tap
        programs, grid = (*programs[:-1], 1), (per_tap, tail[0] + tail[1] * config.splits)
    arguments = {
        **({} if tail else {"partials": None}),
        "epilogue": output.epilogue(1),
        "y_sizes": encode_sizes(y_shape[:-1]),
        "box_counts": encode_divisors(counts),
        "before": encode_sizes(conv.before),
        "counts": encode_sizes((int(config.steps) if tail else steps, *counts)),
        "share": encode_sizes([steps]),
        "axes": constants(axes),
        "SOURCES": tma.descriptor_count(axes),
        "BOX": box,
        "PROGRAMS": programs,
        "KERNEL": conv.kernel,
        "PITCHES": pitches,
        "DY_PIXEL": conv.y_pixel,
        "CHANNELS": conv.channels,
        "FILTERS": conv.filters,
        "TAPS": tile.dots,
        "TAIL": tail,
        "INDEX": index_type(output.reach, reach),
        **config.arguments(conv.arithmetic),
    }
    split = config._replace(tiles=config.tiles - config.whole, steps=steps * config.splits)
    issued = config._replace(tiles=config.whole).issued_flops + split.issued_flops
    variant = "several taps" * (tile.dots > 1) + ", strided" * (max(conv.stride) > 1) + ", with a tail" * bool(tail)
    traffic = conv.x_bytes + conv.y_bytes + output.bytes
    main = Plan(conv_wgrad_tma, grid, arguments, traffic, conv.flops, issued, variant)
    return MainLaunch(main, descriptors=(x, ()))
