"""Depthwise wgrad."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.indexing import decode_sizes, encode_sizes, index_type, unravel, unravel_static
from tritonops.kernels.common.tile_io import Layout, TileIndex, layout_of, load_tile
from tritonops.kernels.common.views import moved, without_axis
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.register_blocking import (
    RegisterBlocking,
    TapTable,
    block_pixel,
    load_columns,
    replaced,
    unpacked,
)
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch, plan_gemm
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tiling import PARTIAL_SUM_BYTES, zero_accumulator
from tritonops.runtime import Plan, Spec

_MOST_SUMS = 9  # a program takes every tap of a filter this small, and so reads x and dy once


@triton.jit
def _first_tap(line: tl.tensor, LINES: tl.constexpr, AXIS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    place = unravel_static(line, LINES)[1:]
    return replaced(place, AXIS, place[AXIS] * CHUNK)


@triton.jit
def conv_depthwise_wgrad(
    dw: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    slope: tl.float64,
    x: tl.tensor,
    dy: tl.tensor,
    dy_sums: tl.tensor,
    epilogue: Epilogue,
    x_layout: Layout,
    dy_layout: Layout,
    source_sizes: tl.tuple,
    result_sizes: tl.tuple,
    positions: tl.tuple,
    offsets: tl.tuple,
    steps: tl.tuple,
    walks: tl.tuple,
    table: TapTable,
    AXIS: tl.constexpr,
    KERNEL: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    LINES: tl.constexpr,
    PROGRAMS: tl.constexpr,
    TOGETHER: tl.constexpr,
    FILTERS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """TOGETHER lines of taps by BLOCK_N filters, summed over one split of the runs.

    Each thread keeps sums of its own through the loop. Threads add theirs together once, at the end.
    If there are `dy_sums`, (splits, FILTERS), the programs of the first line also sum dy there.
    """
    CHUNK: tl.constexpr = len(table.uses[0])
    filter_tile, line_tile = unravel_static(tl.program_id(0), PROGRAMS)
    filters = filter_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    channel, filter_mask = filters // MULTIPLIER, (filters < FILTERS) | (FILTERS % BLOCK_N == 0)
    sizes, limits = decode_sizes(source_sizes, INDEX), decode_sizes(result_sizes, INDEX)
    origin = decode_sizes(offsets, INDEX)
    step_count = decode_sizes(steps, INDEX)[0]

    sums = ()
    for _ in tl.static_range(TOGETHER * CHUNK):
        sums += (zero_accumulator(BLOCK_M, BLOCK_N, x.dtype.element_ty),)
    dy_sum = zero_accumulator(BLOCK_M, BLOCK_N, x.dtype.element_ty)
    for step in range(step_count):
        position = unravel((tl.program_id(1) * step_count + step) * BLOCK_M + tl.arange(0, BLOCK_M), positions)
        mask, grads = position[0] < limits[0], ()
        position = replaced(position, 0, tl.where(mask, position[0], 0))
        for r in tl.static_range(len(table.uses)):
            pixel, inside = block_pixel(position, r, limits, walks, AXIS)
            grads += (
                unpacked(load_tile(dy, dy_layout, TileIndex(pixel, mask & inside, (filters,), filter_mask), INDEX)),
            )
        if dy_sums is not None:  # noqa: SIM102, since this one is decided at compile time
            if line_tile == 0:
                for r in tl.static_range(len(table.uses)):
                    dy_sum += grads[r]
        for line in tl.static_range(TOGETHER):
            tap = _first_tap(line_tile * TOGETHER + line, LINES, AXIS, CHUNK)
            columns = load_columns(
                x, x_layout, position, mask, channel, filter_mask, tap, sizes, origin, walks, table, AXIS, INDEX
            )
            for t in tl.static_range(CHUNK):
                total = sums[line * CHUNK + t]
                for r in tl.static_range(len(table.uses)):
                    total += grads[r] * columns[table.uses[r][t]]
                sums = replaced(sums, line * CHUNK + t, total)

    if dy_sums is not None:
        tl.store(dy_sums + tl.program_id(1) * FILTERS + filters, tl.sum(dy_sum, 0), filter_mask & (line_tile == 0))
    for index in tl.static_range(TOGETHER * CHUNK):
        first = _first_tap(line_tile * TOGETHER + index // CHUNK, LINES, AXIS, CHUNK)
        along = first[AXIS] + index % CHUNK + tl.arange(0, 1)
        rows, real = replaced(first, AXIS, along), along < KERNEL[AXIS]  # the last chunk may run past the filter
        summed = tl.sum(sums[index], 0, keep_dims=True)
        at = TileIndex(rows, real, (filters,), filter_mask)
        apply_epilogue(summed, 0, at, dw, extras, (alpha, beta, slope), epilogue, INDEX)


def plan(conv: ConvProblem, x: Spec, dy: Spec, output: Output) -> GemmPlan:
    target, filters = conv.arithmetic.target, conv.groups * conv.filters
    # A run costs no accumulators here, so it may be longer, and 14 divides the usual image sizes.
    # The sums of a whole small filter leave fewer registers for the loads, of which a stride needs more.
    if conv.taps <= _MOST_SUMS:
        lengths: Ints = (8, 4, 2) if max(conv.stride) == max(conv.dilation) == 1 else (4, 2)
    else:
        lengths = (14, 8, 4, 2) if conv.is_large else (8, 4, 2)
    blocking = RegisterBlocking.of(conv, x, False, lengths)
    rows, columns = blocking.tile(filters)
    lines = tuple(ceil_div(size, blocking.chunk if a == blocking.axis else 1) for a, size in enumerate(conv.kernel))
    together = math.prod(lines) if conv.taps <= _MOST_SUMS and blocking.chunk == conv.kernel[blocking.axis] else 1
    programs = ceil_div(filters, columns) * math.prod(lines) // together
    row_tiles = max(ceil_div(blocking.rows, rows), 1)
    most = min(row_tiles // 4, PARTIAL_SUM_BYTES // (8 * output.y.numel), 4 * target.multiprocessors // programs)
    steps = ceil_div(row_tiles, 1 if target.is_interpreter else max(most, 1))
    splits = ceil_div(row_tiles, steps)

    def plan_main(into: Output) -> MainLaunch:
        arguments = {
            **blocking.arguments(),
            "epilogue": into.epilogue(target, conv.rank),
            "x_layout": layout_of(x, 1 + conv.rank),
            "dy_layout": layout_of(dy, 1 + conv.rank),
            "steps": encode_sizes([steps]),
            "LINES": lines,
            "PROGRAMS": (math.prod(lines) // together,),
            "TOGETHER": together,
            "FILTERS": filters,
            "BLOCK_M": rows,
            "BLOCK_N": columns,
            "INDEX": index_type(blocking.reach(x), blocking.reach(dy), into.reach),
            "num_stages": 1,
        }
        variant = "whole filter" * (together > 1) + ", channels-first" * blocking.channels_first
        traffic = x.bytes + dy.bytes + into.bytes
        main = Plan(conv_depthwise_wgrad, (programs, splits), arguments, traffic, conv.flops, variant=variant)
        return MainLaunch(main, sums_dy=True)

    return plan_gemm(target, plan_main, output.viewed(lambda spec: moved(without_axis(spec, -1), 0, -1)), splits)
