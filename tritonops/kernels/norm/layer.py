"""Layer norm: each column of a `MatrixView` is normalized, and gamma and beta vary along the rows.

A line that fits in registers is read once each way. For a longer one, its statistics or its sums come first.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.indexing import decode_sizes, encode_sizes
from tritonops.kernels.common.matrix_view import (
    TILE,
    Block,
    MatrixView,
    WarpTile,
    block_of,
    broadcast_spec,
    length,
    load_rows,
    load_tile,
    split_count,
    store_tile,
)
from tritonops.kernels.common.partial_sums import partial_sums_plan, store_sums
from tritonops.kernels.norm.statistics import column_statistics, statistics_plan
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of

Maybe = torch.Tensor | None


@triton.jit
def _load_pair(pair: tl.tensor, column: Block, stride: tl.tensor) -> tl.tuple:
    """A block of both rows of a (2, lines) tensor."""
    return tl.load(pair + column.ids, column.mask, 0), tl.load(pair + stride + column.ids, column.mask, 0)


@triton.jit
def _rstd(var: tl.tensor, column: Block, eps: tl.tensor) -> tl.tensor:
    return tl.where(column.mask, 1 / tl.sqrt(var + eps.to(var.dtype)), 0)[None, :]


@triton.jit
def _times_weight(values: tl.tensor, weight: tl.tensor, layout: tl.tuple, row: Block) -> tl.tensor:
    if weight is not None:
        values *= load_rows(weight, layout, row).to(values.dtype)[:, None]
    return values


@triton.jit
def layer_norm_kernel(
    y: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    stats: tl.tensor,
    eps: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    y_layout: tl.tuple,
    x_layout: tl.tuple,
    weight_layout: tl.tuple,
    bias_layout: tl.tuple,
    RESIDENT: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program makes one tile. If RESIDENT that holds whole lines, and it writes their `stats`."""
    width, tiles = length(columns, INDEX), 1 if RESIDENT else tl.cdiv(length(rows, INDEX), BLOCK_ROWS)
    row = block_of(rows, tl.program_id(0) % tiles, BLOCK_ROWS, INDEX)
    column = block_of(columns, tl.program_id(0) // tiles, BLOCK_COLUMNS, INDEX)
    values = load_tile(x, x_layout, row, column)
    if RESIDENT:
        count = tl.maximum(length(rows, INDEX), 1).to(values.dtype)
        mean = tl.sum(values, 0) / count
        distance = tl.where(row.mask[:, None], values - mean[None, :], 0)
        var = tl.sum(distance * distance, 0) / count
        store_sums(stats, (), (mean, var), column.ids, column.mask, width)
    else:
        mean, var = _load_pair(stats, column, width)
    values = _times_weight((values - mean[None, :]) * _rstd(var, column, eps), weight, weight_layout, row)
    if bias is not None:
        values += load_rows(bias, bias_layout, row).to(values.dtype)[:, None]
    store_tile(y, y_layout, row, column, values)


@triton.jit
def layer_norm_sums_kernel(
    partials: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    eps: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    grad_layout: tl.tuple,
    x_layout: tl.tuple,
    weight_layout: tl.tuple,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program sums gamma × grad, and that times the normalized x, over its share of a block of long lines."""
    column, width = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX), length(columns, INDEX)
    mean, var = _load_pair(stats, column, width)
    rstd = _rstd(var, column, eps)
    plain = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), mean.dtype)
    weighted = plain
    for tile in range(tl.program_id(1), tl.cdiv(length(rows, INDEX), BLOCK_ROWS), tl.num_programs(1)):
        row = block_of(rows, tile, BLOCK_ROWS, INDEX)
        g = _times_weight(load_tile(grad, grad_layout, row, column), weight, weight_layout, row)
        plain += g
        weighted += g * ((load_tile(x, x_layout, row, column) - mean[None, :]) * rstd)
    sums = (tl.sum(plain, 0), tl.sum(weighted, 0))
    store_sums(partials, (), sums, tl.program_id(1) * width + column.ids, column.mask, tl.num_programs(1) * width)


@triton.jit
def layer_norm_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    dx: tl.tensor,
    line_sums: tl.tensor,
    partials: tl.tensor,
    eps: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    grad_layout: tl.tuple,
    x_layout: tl.tuple,
    weight_layout: tl.tuple,
    dx_layout: tl.tuple,
    line_splits: tl.tuple,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program makes dx for one block of rows of its share of the lines, and its part of dbeta and dgamma.

    Without `line_sums`, the block holds whole lines.
    """
    row = block_of(rows, tl.program_id(0), BLOCK_ROWS, INDEX)
    height, width = length(rows, INDEX), length(columns, INDEX)
    dbeta = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), stats.dtype.element_ty)
    dgamma = dbeta
    for block in range(tl.program_id(1), tl.cdiv(width, BLOCK_COLUMNS), tl.num_programs(1)):
        column = block_of(columns, block, BLOCK_COLUMNS, INDEX)
        mean, var = _load_pair(stats, column, width)
        rstd = _rstd(var, column, eps)
        g = load_tile(grad, grad_layout, row, column)
        normalized = (load_tile(x, x_layout, row, column) - mean[None, :]) * rstd
        dbeta += g
        dgamma += g * normalized
        if dx is not None:
            g = _times_weight(g, weight, weight_layout, row)
            if line_sums is None:
                plain, weighted = tl.sum(g, 0), tl.sum(g * normalized, 0)
            else:
                plain, weighted = _load_pair(line_sums, column, decode_sizes(line_splits, INDEX)[0] * width)
            pull = (plain / height)[None, :] + (weighted / height)[None, :] * normalized
            store_tile(dx, dx_layout, row, column, (g - pull) * rstd)
    sums = (tl.sum(dbeta, 1), tl.sum(dgamma, 1))
    store_sums(partials, (), sums, tl.program_id(1) * height + row.ids, row.mask, tl.num_programs(1) * height)


def _row_axes(x: Spec, axes: int) -> tuple[int, ...]:
    return tuple(range(len(x.shape) - axes, len(x.shape)))


@cached_plan
def _forward_plans(
    target: Target, axes: int, y: Spec, x: Spec, weight: Spec | None, bias: Spec | None
) -> tuple[Plan | None, Plan]:
    vectors = {"weight": broadcast_spec(weight, x.shape), "bias": broadcast_spec(bias, x.shape)}
    view = MatrixView(_row_axes(x, axes), y=y, x=x, **vectors)
    resident = view.resident_tile(target, 4 * TILE)
    if (
        resident
        and view.has_narrow_rows
        and 64 <= resident.rows <= 1024
        and not (view.along_columns or target.is_interpreter)
    ):
        resident = WarpTile(resident.rows, max(512 // resident.rows, 1))  # or each line would spread over many warps
    tile = resident or view.streaming_tile(target)
    grid = (ceil_div(view.columns.count, tile.columns) * max(ceil_div(view.rows.count, tile.rows), 1),)
    arguments = view.arguments(tile) | {"RESIDENT": resident is not None}
    plan = Plan(layer_norm_kernel, grid, arguments, view.bytes, 8 * x.numel, variant=f"{view.variant} {bool(resident)}")
    return None if resident else statistics_plan(target, x, _row_axes(x, axes)), plan


def layer_norm(
    target: Target,
    axes: int,
    y: torch.Tensor,
    stats: torch.Tensor,
    x: torch.Tensor,
    weight: Maybe,
    bias: Maybe,
    eps: float,
) -> None:
    """Fill y and the contiguous (2, lines) `stats`, normalizing over the last `axes` axes."""
    statistics, plan = _forward_plans(target, axes, spec_of(y), spec_of(x), spec_of(weight), spec_of(bias))
    if statistics:
        column_statistics(target, statistics, x, stats)
    launch(plan, y, x, weight, bias, stats, eps)


class _BackwardPlans(NamedTuple):
    line_sums: tuple[Plan, Plan] | None
    gradient: Plan
    parameters: Plan


@cached_plan
def _backward_plans(
    target: Target,
    axes: int,
    grad: Spec,
    x: Spec,
    weight: Spec | None,
    dx: Spec | None,
    itemsize: int,
    for_parameters: bool,
) -> _BackwardPlans:
    inputs = {"grad": grad, "x": x, "weight": broadcast_spec(weight, x.shape)}
    view = MatrixView(_row_axes(x, axes), dx=dx, **inputs)
    resident = view.resident_tile(target, 2 * TILE)
    tile = resident or view.streaming_tile(target)
    line_sums = None
    if dx and not resident:
        read = MatrixView(_row_axes(x, axes), **inputs)
        grid = (ceil_div(view.columns.count, tile.columns), read.splits(target, tile))
        first = Plan(layer_norm_sums_kernel, grid, read.arguments(tile), read.bytes, 6 * x.numel, variant=read.variant)
        line_sums = first, partial_sums_plan(target, 2, grid[1], view.columns.count, itemsize, in_place=True)
    blocks = ceil_div(view.rows.count, tile.rows)
    splits = split_count(target, blocks, ceil_div(view.columns.count, tile.columns))
    arguments = view.arguments(tile) | {"line_splits": encode_sizes([line_sums[0].grid[1] if line_sums else 1])}
    variant = f"{view.variant} {bool(resident)} {for_parameters}"
    gradient = Plan(layer_norm_backward_kernel, (blocks, splits), arguments, view.bytes, 10 * x.numel, variant=variant)
    return _BackwardPlans(
        line_sums, gradient, partial_sums_plan(target, 2, splits, view.rows.count, itemsize, in_place=False)
    )


def layer_norm_backward(
    target: Target,
    axes: int,
    results: tuple[Maybe, ...],
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: Maybe,
    stats: torch.Tensor,
    eps: float,
) -> None:
    """Fill those of dx, dgamma and dbeta that are not None."""
    dx, dgamma, dbeta = results
    for_parameters = dgamma is not None or dbeta is not None
    specs = (spec_of(grad), spec_of(x), spec_of(weight), spec_of(dx))
    plans = _backward_plans(target, axes, *specs, stats.itemsize, for_parameters)
    line_sums = partials = None
    if plans.line_sums:
        first, merge = plans.line_sums
        line_sums = scratch(x, (2, first.grid[1], stats.shape[1]), stats.dtype)
        launch(first, line_sums, grad, x, weight, stats, eps)
        launch(merge, line_sums, (), None)
    if for_parameters:
        partials = scratch(x, (2, plans.gradient.grid[1], plans.parameters.arguments["channels"]), stats.dtype)
    launch(plans.gradient, grad, x, weight, stats, dx, line_sums, partials, eps)
    if for_parameters:
        launch(plans.parameters, partials, (dbeta, dgamma), None)
