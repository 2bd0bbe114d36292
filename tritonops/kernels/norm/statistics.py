"""The mean and variance of each column of a `MatrixView`, for every normalization."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.matrix_view import Block, MatrixView, block_of, length, load_tile
from tritonops.kernels.common.welford import merge_rows, merge_welford, store_welford
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of


@triton.jit
def welford_over_rows(
    x: tl.tensor, x_layout: tl.tuple, rows: tl.tuple, column: Block, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tl.tuple:
    """Count, mean and M2 over this program's share of the rows: every `num_programs(1)`-th tile.

    Each lane keeps its own statistics by Welford's update, so threads exchange nothing inside the loop.
    """
    DTYPE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    mean = tl.zeros((BLOCK_ROWS, column.ids.shape[0]), DTYPE)
    m2 = mean
    steps, last = tl.zeros((), DTYPE), tl.zeros((), INDEX)
    tiles = tl.cdiv(length(rows, INDEX), BLOCK_ROWS)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), loop_unroll_factor=2):  # two loads in flight
        row = block_of(rows, tile, BLOCK_ROWS, INDEX)
        distance = tl.where(row.mask[:, None], load_tile(x, x_layout, row, column) - mean, 0)
        steps += 1
        step = distance * (1 / steps)
        mean += step
        m2 += distance * (distance - step)
        last = tile.to(INDEX)
    count = tl.where(block_of(rows, last, BLOCK_ROWS, INDEX).mask, steps, tl.maximum(steps - 1, 0))
    return merge_rows(count[:, None], mean, m2)


@triton.jit
def welford_kernel(
    partials: tl.tensor,
    x: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    x_layout: tl.tuple,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program writes the statistics of its share of the rows, for one block of columns."""
    column = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    welford = welford_over_rows(x, x_layout, rows, column, INDEX, BLOCK_ROWS)
    store_welford(partials, tl.program_id(1), welford, column.ids, column.mask, length(columns, INDEX))


def statistics_plan(target: Target, x: Spec, row_axes: tuple[int, ...]) -> Plan:
    view = MatrixView(row_axes, x=x)
    tile = view.streaming_tile(target)
    grid = (ceil_div(view.columns.count, tile.columns), view.splits(target, tile))
    return Plan(welford_kernel, grid, view.arguments(tile), view.bytes, 4 * view.numel, variant=view.variant)


def column_statistics(target: Target, plan: Plan, x: torch.Tensor, stats: torch.Tensor, group: int = 1) -> None:
    """Run a `statistics_plan`, and fill `stats` with the mean and biased variance of each `group` of columns."""
    partials = scratch(x, (plan.grid[1], 3, stats.shape[1] * group), stats.dtype)
    launch(plan, partials, x)
    merge_welford(target, partials, stats, group)


_cached_plan = cached_plan(statistics_plan)


def measure_channels(target: Target, x: torch.Tensor, stats: torch.Tensor) -> None:
    """Fill the (2, C) `stats` of a batch."""
    column_statistics(target, _cached_plan(target, spec_of(x), (0, *range(2, x.ndim))), x, stats)
