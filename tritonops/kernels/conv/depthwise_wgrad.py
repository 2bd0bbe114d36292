"""Depthwise wgrad."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2
from tritonops.kernels.common.indexing import decode_sizes, encode_sizes, index_type, unravel, unravel_static
from tritonops.kernels.common.tile_io import TileIndex
from tritonops.kernels.common.views import moved, without_axis
from tritonops.kernels.conv.depthwise_blocks import add_products, filled, load_row, replaced, stacked
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.register_blocking import Line, RegisterBlocking, with_a_row, with_rows
from tritonops.kernels.gemm.epilogue import apply_epilogue
from tritonops.kernels.gemm.launches import GemmPlan, MainLaunch, plan_gemm
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tiling import PARTIAL_SUM_BYTES, zero_accumulator
from tritonops.runtime import Plan, Spec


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
    source_extent: tl.tuple,
    dy_extent: tl.tuple,
    positions: tl.tuple,
    tiles: tl.tuple,
    SOURCE: tl.constexpr,
    DY: tl.constexpr,
    KERNEL: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    FILTERS: tl.constexpr,
    STACK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One chunk of taps by BLOCK_N filters, summed over one split of the blocks of dy.

    Each thread keeps sums of its own through the loop. Threads add theirs together once, at the end, STACK at a time.
    If there are `dy_sums`, (splits, FILTERS), the programs of the first chunk also sum dy there.
    """
    ROWS: tl.constexpr = SOURCE.walks[-2]
    COLUMNS: tl.constexpr = SOURCE.walks[-1]
    LAST: tl.constexpr = len(KERNEL) - 1
    place, is_first = unravel_static(tl.program_id(0), CHUNKS), tl.program_id(0) % CHUNK_COUNT == 0
    filters, chunk = place[0] * BLOCK_N + tl.arange(0, BLOCK_N), place[1:]
    exists = (filters < FILTERS) | (FILTERS % BLOCK_N == 0)

    dy_sum = zero_accumulator(BLOCK_M, BLOCK_N, x.dtype.element_ty)
    sums = filled(dy_sum, ROWS.taps, COLUMNS.taps)
    for tile in range(tl.program_id(1), decode_sizes(tiles, tl.int32)[0], tl.num_programs(1)):
        position, grads = unravel(tl.cast(tile, INDEX) * BLOCK_M + tl.arange(0, BLOCK_M), positions), ()
        for n in tl.static_range(len(ROWS.offsets)):
            row = tl.full((), ROWS.offsets[n], tl.int32)
            values = load_row(x, source_extent, position, (filters // MULTIPLIER, exists), chunk, row, SOURCE)
            for r in tl.static_range(len(ROWS.by_result)):
                for t in tl.static_range(len(ROWS.by_tap)):
                    if ROWS.by_tap[t][r] == n:
                        if r == len(grads):
                            row = tl.full((), r * ROWS.spread, tl.int32)
                            grads += (load_row(dy, dy_extent, position, (filters, exists), chunk, row, DY),)
                        sums = replaced(sums, t, add_products(sums[t], values, grads[r], COLUMNS, True))
        if dy_sums is not None:  # noqa: SIM102, since this one is decided at compile time
            if is_first:
                for r in tl.static_range(len(ROWS.by_result)):
                    for c in tl.static_range(len(COLUMNS.by_result)):
                        dy_sum += grads[r][c]

    if dy_sums is not None:
        tl.store(dy_sums + tl.program_id(1) * FILTERS + filters, tl.sum(dy_sum, 0), exists & is_first)
    lane = tl.arange(0, STACK)
    along = chunk[LAST] * COLUMNS.taps + lane
    real = (lane < COLUMNS.taps) & (along < KERNEL[LAST])  # the last chunk may run past the filter
    for t in tl.static_range(len(ROWS.by_tap)):
        summed = tl.sum(stacked(sums[t], STACK).reshape(STACK, BLOCK_M, BLOCK_N), 1)
        at = TileIndex(chunk[: LAST - 1] + (chunk[LAST - 1] * ROWS.taps + t, along), real, (filters,), exists)
        apply_epilogue(summed, 0, at, dw, extras, (alpha, beta, slope), epilogue, INDEX)


def plan(conv: ConvProblem, x: Spec, dy: Spec, output: Output) -> GemmPlan:
    conv, x, dy, target = with_rows(conv), with_a_row(x), with_a_row(dy), conv.arithmetic.target
    # With two channels, a thread has room for the sums of a whole 7×7 filter, and so reads x and dy once.
    blocking = RegisterBlocking.of(conv, x, False, 2 if math.prod(conv.kernel[-2:]) <= 49 else 4).best(x, dy)
    rows, columns, warps = blocking.tile(is_small=blocking.is_tailored)
    programs = ceil_div(blocking.channels, columns) * math.prod(blocking.chunks)
    row_tiles = max(ceil_div(blocking.blocks, rows), 1)
    # Two programs with the sums of a large chunk take all of a multiprocessor's registers.
    is_crowded = blocking.per_thread * blocking.rows.taps * blocking.columns.taps > 80
    wanted = (8 if is_crowded else 16) * target.multiprocessors // warps
    most = min(row_tiles // 4, PARTIAL_SUM_BYTES // (8 * output.y.numel), wanted // programs)
    splits = ceil_div(row_tiles, ceil_div(row_tiles, 1 if target.is_interpreter else max(most, 1)))

    def plan_main(into: Output) -> MainLaunch:
        arguments = {
            **blocking.arguments(x),
            "epilogue": into.epilogue(target, conv.rank),
            "dy_extent": blocking.extent(dy),
            "tiles": encode_sizes([row_tiles]),
            "DY": blocking.reading(dy, [Line()] * conv.rank),
            "MULTIPLIER": conv.filters,
            "CHUNKS": blocking.chunks,
            "CHUNK_COUNT": math.prod(blocking.chunks),
            "FILTERS": blocking.channels,
            "STACK": next_power_of_2(blocking.columns.taps),
            "BLOCK_M": rows,
            "BLOCK_N": columns,
            "INDEX": index_type(blocking.reach(x), blocking.reach(dy), into.reach),
            "num_warps": warps,
        }
        variant = "whole filter" * (math.prod(blocking.chunks) == 1) + ", channels-first" * blocking.channels_first
        traffic = x.bytes + dy.bytes + into.bytes
        main = Plan(conv_depthwise_wgrad, (programs, splits), arguments, traffic, conv.flops, variant=variant)
        return MainLaunch(main, sums_dy=True)

    by_tap = output.viewed(lambda spec: moved(without_axis(with_a_row(spec), -1), 0, -1))
    return plan_gemm(target, plan_main, by_tap, splits)
