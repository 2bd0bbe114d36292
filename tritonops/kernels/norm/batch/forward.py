"""y = activation(gate × ((x − mean) × rstd × gamma + beta) + residual).

A pass for the statistics, their merge, and a pass for y: three launches, or the last alone if the statistics are given.
Where one program has all the rows of its columns, it makes both passes itself, the second from cache.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.activations import NO_ACTIVATION, ActivationSpec, KernelActivation
from tritonops.kernels.common.dependent_launch import dependent_launch, wait_for_predecessor
from tritonops.kernels.common.matrix_view import block_of, length, load_tile, store_tile
from tritonops.kernels.common.relu_mask import store_relu_mask
from tritonops.kernels.common.welford import merge_welford, store_welford
from tritonops.kernels.norm.batch.columns import (
    NormKind,
    Parameters,
    activation_tiles,
    activation_vectors,
    column_terms,
    encode_steps,
    load_gate,
    load_stats,
    nearest_power_of_2,
    stats_pointers,
    strides_of,
)
from tritonops.kernels.norm.batch.running_stats import Running, update_running
from tritonops.kernels.norm.statistics import column_statistics, statistics_plan, welford_over_rows
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of


@triton.jit
def batch_norm_kernel(
    y: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    relu_mask: tl.tensor,
    gate: tl.tensor,
    operands: tl.tuple,
    parameters: tl.tuple,
    shortcut: tl.tuple,
    running: tl.tuple,
    eps: tl.float64,
    slope: tl.float64,
    momentum: tl.float64,
    correction: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    y_layout: tl.tuple,
    x_layout: tl.tuple,
    residual_layout: tl.tuple,
    tile_layouts: tl.tuple,
    pixels: tl.tuple,
    steps: tl.tuple,
    shortcut_steps: tl.tuple,
    STEPS: tl.tuple,
    MEASURE: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SHIFT: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program normalizes its share of the rows, for one block of columns. If MEASURE, it has them all.

    `shortcut` holds the parameters of a second norm, which applies to the residual. `operands` are the activation's.
    """
    wait_for_predecessor(PDL)
    DTYPE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    column = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    if MEASURE:
        count, mean, m2 = welford_over_rows(x, x_layout, rows, column, INDEX, BLOCK_ROWS)
        var = m2 / tl.maximum(count, 1)
        mean_pointers, var_pointers = stats_pointers(parameters, steps, column, GROUP)
        tl.store(mean_pointers, mean, column.mask)
        tl.store(var_pointers, var, column.mask)
    else:
        mean, var = load_stats(parameters, steps, column, GROUP, DTYPE)
    if running is not None:
        update_running(running, column.ids, column.mask & (tl.program_id(1) == 0), mean, var, momentum, correction)
    gamma, beta, rstd = column_terms(parameters, steps, column, var, eps, CHANNELS, SHIFT)
    scale = gamma * rstd
    if shortcut is not None:
        other_mean, other_var = load_stats(shortcut, shortcut_steps, column, 1, DTYPE)
        other_gamma, other_beta, other_rstd = column_terms(
            shortcut, shortcut_steps, column, other_var, eps, None, False
        )
        other_scale = other_gamma * other_rstd
        if gate is None:
            beta += other_beta
    vectors = activation_vectors(operands, STEPS, column, CHANNELS)
    tiles = tl.cdiv(length(rows, INDEX), BLOCK_ROWS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        row = block_of(rows, tiles - 1 - tile, BLOCK_ROWS, INDEX)  # backwards: the end of x is still in cache
        z = (load_tile(x, x_layout, row, column) - mean[None, :]) * scale[None, :] + beta[None, :]
        if gate is not None:
            z *= load_gate(gate, pixels, row, DTYPE)
            if shortcut is not None:
                z += other_beta[None, :]
        if shortcut is not None:
            z += (load_tile(residual, residual_layout, row, column) - other_mean[None, :]) * other_scale[None, :]
        elif residual is not None:
            z += load_tile(residual, residual_layout, row, column).to(DTYPE)
        if ACTIVATION is not None:
            z = ACTIVATION.jit(
                z, vectors + activation_tiles(operands, tile_layouts, len(STEPS), row, column) + (slope,)
            )
        result = z.to(y.dtype.element_ty)
        store_tile(y, y_layout, row, column, result)
        if relu_mask is not None:
            store_relu_mask(relu_mask, result, row.ids * length(columns, INDEX), row.mask, column.ids, column.mask)


@triton.jit
def shift_variance_kernel(
    partials: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    x_layout: tl.tuple,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Like `welford_kernel`, around a known mean, with each square taken as c × nearest_power_of_2(c)."""
    column = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    mean = tl.load(stats + column.ids, column.mask, 0)
    m2, count = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), mean.dtype), tl.zeros((), mean.dtype)
    for tile in range(tl.program_id(1), tl.cdiv(length(rows, INDEX), BLOCK_ROWS), tl.num_programs(1)):
        row = block_of(rows, tile, BLOCK_ROWS, INDEX)
        centered = tl.where(row.mask[:, None], load_tile(x, x_layout, row, column) - mean[None, :], 0)
        m2 += centered * nearest_power_of_2(centered)
        count += tl.minimum(length(rows, INDEX) - tl.cast(tile, INDEX) * BLOCK_ROWS, BLOCK_ROWS).to(mean.dtype)
    welford = (count, mean, tl.sum(m2, 0))
    store_welford(partials, tl.program_id(1), welford, column.ids, column.mask, length(columns, INDEX))


class _BatchNormPlans(NamedTuple):
    statistics: Plan | None
    shift_variance: Plan | None
    normalize: Plan


@cached_plan
def _plans(
    target: Target,
    form: NormKind,
    activation: ActivationSpec | None,
    y: Spec,
    x: Spec,
    residual: Spec | None,
    strides: tuple[Any, ...],
    measure: bool,
    masks: bool,
    shortcut_strides: tuple[Any, ...] | None,
) -> _BatchNormPlans:
    form, row_axes = form._replace(activation=activation), form.row_axes(len(x.shape))
    view = form.view(y=y, x=x, residual=residual)
    tile = view.streaming_tile(target)
    splits = view.splits(target, tile)
    in_one = measure and splits == 1 and form.group <= 1 and not form.shift
    statistics = statistics_plan(target, x, row_axes) if measure and not in_one else None
    shift_variance = (
        dataclasses.replace(statistics, kernel=shift_variance_kernel) if statistics and form.shift else None
    )
    normalize = Plan(
        batch_norm_kernel,
        (ceil_div(view.columns.count, tile.columns), 1 if in_one else view.elementwise_splits(target, tile)),
        form.arguments(view, tile, backward=False)
        | {"steps": encode_steps(strides), "shortcut_steps": shortcut_strides and encode_steps(shortcut_strides)}
        | {"MEASURE": in_one, **dependent_launch(target)},
        bytes=view.bytes + x.bytes * in_one + y.numel // 8 * masks,
        flops=(4 + 4 * in_one) * view.numel,
        variant=f"{form.variant} {view.variant}{' measuring' * in_one}{' masking' * masks}"
        + " with a shortcut" * bool(shortcut_strides),
    )
    return _BatchNormPlans(statistics, shift_variance, normalize)


def normalize(
    target: Target,
    form: NormKind,
    y: torch.Tensor,
    x: torch.Tensor,
    residual: torch.Tensor | None,
    parameters: Parameters,
    eps: float,
    activation: KernelActivation = NO_ACTIVATION,
    measure: bool = True,
    running: Running | None = None,
    relu_mask: torch.Tensor | None = None,
    shortcut: Parameters | None = None,
    gate: torch.Tensor | None = None,
) -> None:
    """Fill y. If `measure`, first fill the statistics in `parameters`, a contiguous (2, sets) tensor, from x."""
    form = form if gate is None else form._replace(is_gated=True)
    specs, options = (spec_of(y), spec_of(x), spec_of(residual)), (measure, relu_mask is not None)
    plans = _plans(
        target, form, activation.spec, *specs, strides_of(parameters), *options, shortcut and strides_of(shortcut)
    )
    stats = parameters[2]
    if plans.statistics:
        column_statistics(target, plans.statistics, x, stats, form.group or 1)
    if plans.shift_variance:
        partials = scratch(x, (plans.shift_variance.grid[1], 3, stats.shape[1]), stats.dtype)
        launch(plans.shift_variance, partials, x, stats)
        merge_welford(target, partials, stats)
    vectors, momentum, correction = running.operands() if running else (None, 0.0, 0.0)
    tensors = y, x, residual, relu_mask, gate, activation.operands, parameters, shortcut, vectors
    launch(plans.normalize, *tensors, eps, activation.slope, momentum, correction)
