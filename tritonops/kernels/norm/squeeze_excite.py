"""Squeeze-excite: y = activation(a × gate + residual), where the gate is a function of the mean of each plane of a.

The map a may be activation(batch_norm(x)). It is then never stored, and each pass makes it again from x. A plane, which
is one channel of one image, is a column of the `MatrixView`, so its gate is one number.

Forward is one pass for the means and one for y. In backward, let d be the gradient of a × gate, s the derivative of a's
activation, and c = x − mean. The gradient that reaches the norm is

    g = s × (d × gate + dmean / pixels)

and dmean depends on dgate = Σ d a. So the first pass makes that sum, and for each plane Σ s d, Σ s d c, Σ s and Σ s c.
Once dmean is known, those give the norm's Σ g and Σ g c with no further pass. The second pass makes dx.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.activations import NO_ACTIVATION, ActivationSpec, KernelActivation
from tritonops.kernels.common.dependent_launch import dependent_launch, wait_for_predecessor
from tritonops.kernels.common.indexing import accumulator_dtype, decode_sizes, encode_sizes
from tritonops.kernels.common.matrix_view import Block, MatrixView, NormTile, block_of, length, load_tile, store_tile
from tritonops.kernels.common.partial_sums import add_each, add_parts, store_sums
from tritonops.kernels.common.welford import merge_tile
from tritonops.kernels.norm.batch.columns import Parameters, column_terms, encode_steps, load_stats, strides_of
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of

Tensor = torch.Tensor
Maybe = Tensor | None


class Map(NamedTuple):
    """activation(batch_norm(x)) by the statistics in `norm`, or x itself if there is no `norm`."""

    x: Tensor
    norm: Parameters | None = None
    eps: float = 0.0
    activation: KernelActivation = NO_ACTIVATION

    @property
    def form(self) -> MapForm:
        return MapForm(spec_of(self.x), self.norm and strides_of(self.norm), self.activation.spec)

    @property
    def operands(self) -> tuple[Any, ...]:
        """What each kernel that makes the map takes after its other tensors."""
        return self.x, self.norm, self.eps, self.activation.slope


class MapForm(NamedTuple):
    """A `Map` as a plan sees it."""

    x: Spec
    strides: tuple[Any, ...] | None = None  # of the norm's parameters
    activation: ActivationSpec | None = None


class _Terms(NamedTuple):
    """The norm's numbers for a block of planes, each as one row."""

    channel: tl.tensor
    mean: tl.tensor
    rstd: tl.tensor
    scale: tl.tensor
    beta: tl.tensor


@triton.jit
def _terms(
    norm: tl.tuple,
    steps: tl.tuple,
    eps: tl.tensor,
    plane: Block,
    CHANNELS: tl.constexpr,
    NORM: tl.constexpr,
    DTYPE: tl.constexpr,
) -> _Terms:
    """Load the norm's terms, or without one give those of the identity."""
    channel = Block(plane.ids % CHANNELS, plane.mask, plane.coordinates)
    mean, rstd = tl.zeros(plane.ids.shape, DTYPE), tl.full(plane.ids.shape, 1, DTYPE)
    gamma, beta = rstd, mean
    if NORM:
        mean, var = load_stats(norm, steps, channel, 1, DTYPE)
        gamma, beta, rstd = column_terms(norm, steps, channel, var, eps, None, False)
    return _Terms(channel.ids, mean[None, :], rstd[None, :], (gamma * rstd)[None, :], beta[None, :])


@triton.jit
def _map_of(x: tl.tensor, terms: _Terms, slope: tl.tensor, NORM: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tensor:
    if NORM:
        x = (x - terms.mean) * terms.scale + terms.beta
    if ACTIVATION is not None:
        x = ACTIVATION.jit(x, (slope,))
    return x


@triton.jit
def _behind_activation(
    grad: tl.tensor, x: tl.tensor, terms: _Terms, slope: tl.tensor, row: Block, DERIVATIVE: tl.constexpr
) -> tl.tensor:
    if DERIVATIVE is not None:
        grad = DERIVATIVE.jit(grad, _map_of(x, terms, slope, True, None), (slope,), row.mask[:, None])[0]
    return grad


@triton.jit
def squeeze_kernel(
    means: tl.tensor,
    x: tl.tensor,
    norm: tl.tuple,
    eps: tl.float64,
    slope: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    x_layout: tl.tuple,
    steps: tl.tuple,
    CHANNELS: tl.constexpr,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program writes its part of the means of a block of planes."""
    wait_for_predecessor(PDL)
    DTYPE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    plane, pixels = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX), length(rows, INDEX)
    terms = _terms(norm, steps, eps, plane, CHANNELS, NORM, DTYPE)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), DTYPE)
    for tile in tl.range(tl.program_id(1), tl.cdiv(pixels, BLOCK_ROWS), tl.num_programs(1), loop_unroll_factor=2):
        row = block_of(rows, tile, BLOCK_ROWS, INDEX)
        a = _map_of(load_tile(x, x_layout, row, plane), terms, slope, NORM, ACTIVATION)
        total += tl.where(row.mask[:, None], a, 0)
    part = tl.program_id(1) * length(columns, INDEX) + plane.ids
    tl.store(means + part, tl.sum(total, 0) / pixels.to(DTYPE), plane.mask)


@triton.jit
def excite_kernel(
    y: tl.tensor,
    preactivation: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    last_slope: tl.float64,
    x: tl.tensor,
    norm: tl.tuple,
    eps: tl.float64,
    slope: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    x_layout: tl.tuple,
    y_layout: tl.tuple,
    preactivation_layout: tl.tuple,
    residual_layout: tl.tuple,
    steps: tl.tuple,
    CHANNELS: tl.constexpr,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LAST_ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program writes its share of the pixels of a block of planes."""
    wait_for_predecessor(PDL)
    DTYPE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    plane = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    terms = _terms(norm, steps, eps, plane, CHANNELS, NORM, DTYPE)
    factor = tl.load(gate + plane.ids, plane.mask, 0).to(DTYPE)[None, :]
    tiles = tl.cdiv(length(rows, INDEX), BLOCK_ROWS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        row = block_of(rows, tiles - 1 - tile, BLOCK_ROWS, INDEX)  # backwards: the end of x is still in cache
        z = _map_of(load_tile(x, x_layout, row, plane), terms, slope, NORM, ACTIVATION) * factor
        if residual is not None:
            z += load_tile(residual, residual_layout, row, plane)
        if preactivation is not None:
            store_tile(preactivation, preactivation_layout, row, plane, z)
        if LAST_ACTIVATION is not None:
            z = LAST_ACTIVATION.jit(z, (last_slope,))
        store_tile(y, y_layout, row, plane, z)


@triton.jit
def excite_sums_kernel(
    grad: tl.tensor,
    gate: tl.tensor,
    sums: tl.tuple,
    x: tl.tensor,
    norm: tl.tuple,
    eps: tl.float64,
    slope: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    x_layout: tl.tuple,
    grad_layout: tl.tuple,
    steps: tl.tuple,
    CHANNELS: tl.constexpr,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program writes its part of Σ d a for a block of planes, and with a norm its part of the other four sums.

    Those with d are multiplied by the gate, and those with c by rstd.
    """
    wait_for_predecessor(PDL)
    DTYPE: tl.constexpr = tl.float64 if x.dtype.element_ty == tl.float64 else tl.float32
    plane = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    terms = _terms(norm, steps, eps, plane, CHANNELS, NORM, DTYPE)
    totals = (tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), DTYPE),) * len(sums)
    for tile in range(tl.program_id(1), tl.cdiv(length(rows, INDEX), BLOCK_ROWS), tl.num_programs(1)):
        row = block_of(rows, tile, BLOCK_ROWS, INDEX)
        d, values = load_tile(grad, grad_layout, row, plane), load_tile(x, x_layout, row, plane)
        if NORM:  # A row beyond the end then adds zero to every sum.
            values = tl.where(row.mask[:, None], values, terms.mean)
        ones = tl.broadcast_to(row.mask.to(DTYPE)[:, None], d.shape)
        sd = _behind_activation(d, values, terms, slope, row, DERIVATIVE)
        s, centered = _behind_activation(ones, values, terms, slope, row, DERIVATIVE), values - terms.mean
        products = (d * _map_of(values, terms, slope, NORM, ACTIVATION), sd, sd * centered, s, s * centered)
        totals = add_each(totals, products, 0)
    part, rstd = tl.program_id(1) * length(columns, INDEX), terms.rstd.reshape(BLOCK_COLUMNS)
    factor = tl.load(gate + plane.ids, plane.mask, 0).to(DTYPE) if NORM else rstd
    factors = (1, factor, factor * rstd, 1, rstd)
    for field in tl.static_range(len(sums)):
        tl.store(sums[field] + part + plane.ids, tl.sum(totals[field], 0) * factors[field], plane.mask)


@triton.jit
def excite_totals_kernel(
    totals: tl.tensor,
    dparameters: tl.tuple,
    sums: tl.tensor,
    dmeans: tl.tensor,
    sizes: tl.tuple,
    PDL: tl.constexpr,
    BLOCK_IMAGES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One program makes the norm's dbeta and dgamma for a block of channels, from the (4, images, channels) `sums`."""
    wait_for_predecessor(PDL)
    images, channels, pixels = decode_sizes(sizes, tl.int64)
    channel = tl.program_id(0) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    both = (tl.zeros((BLOCK_IMAGES, BLOCK_CHANNELS), totals.dtype.element_ty),) * 2
    for first in range(0, images, BLOCK_IMAGES):
        image = first + tl.arange(0, BLOCK_IMAGES)[:, None]
        plane, mask = image * channels + channel[None, :], (image < images) & (channel < channels)[None, :]
        field, first_sum = images * channels, sums + plane
        both = add_each(both, (tl.load(first_sum, mask, 0), tl.load(first_sum + field, mask, 0)), 0)
        if dmeans is not None:
            share = tl.load(dmeans + plane, mask, 0).to(both[0].dtype) / pixels.to(both[0].dtype)
            of_means = (tl.load(first_sum + 2 * field, mask, 0), tl.load(first_sum + 3 * field, mask, 0))
            both = add_each(both, (share * of_means[0], share * of_means[1]), 0)
    store_sums(totals, dparameters, (tl.sum(both[0], 0), tl.sum(both[1], 0)), channel, channel < channels, channels)


@triton.jit
def squeeze_excite_backward_kernel(
    dx: tl.tensor,
    grad: tl.tensor,
    gate: tl.tensor,
    dmeans: tl.tensor,
    totals: tl.tensor,
    x: tl.tensor,
    norm: tl.tuple,
    eps: tl.float64,
    slope: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    x_layout: tl.tuple,
    dx_layout: tl.tuple,
    grad_layout: tl.tuple,
    steps: tl.tuple,
    CHANNELS: tl.constexpr,
    NORM: tl.constexpr,
    DERIVATIVE: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program writes its share of dx for a block of planes. `totals` are the norm's dbeta and dgamma."""
    wait_for_predecessor(PDL)
    DTYPE: tl.constexpr = tl.float64 if dx.dtype.element_ty == tl.float64 else tl.float32
    plane, pixels = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX), length(rows, INDEX)
    terms = _terms(norm, steps, eps, plane, CHANNELS, NORM, DTYPE)
    factor = tl.load(gate + plane.ids, plane.mask, 0).to(DTYPE)[None, :]
    if dmeans is not None:
        share = tl.load(dmeans + plane.ids, plane.mask, 0).to(DTYPE)[None, :] / pixels.to(DTYPE)
    if NORM:
        count = pixels.to(DTYPE) * (length(columns, INDEX) // CHANNELS).to(DTYPE)
        mean_g = tl.load(totals + terms.channel, plane.mask, 0)[None, :] / count
        along = tl.load(totals + CHANNELS + terms.channel, plane.mask, 0)[None, :] * terms.rstd / count
    tiles = tl.cdiv(pixels, BLOCK_ROWS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        row = block_of(rows, tiles - 1 - tile, BLOCK_ROWS, INDEX)  # backwards: the end of the first pass is in cache
        g = load_tile(grad, grad_layout, row, plane) * factor
        if dmeans is not None:
            g += share
        if NORM:
            values = load_tile(x, x_layout, row, plane)
            g = _behind_activation(g, values, terms, slope, row, DERIVATIVE)
            g = (g - mean_g - (values - terms.mean) * along) * terms.scale
        store_tile(dx, dx_layout, row, plane, g)


def _pass(target: Target, kernel: Any, form: MapForm, sums: int, vectors: int, **specs: Spec | None) -> Plan:
    """Plan a pass over `specs` that makes so many `sums` for each plane, and reads so many `vectors` like the gate."""
    x, function = form.x, form.activation and form.activation.function
    view = MatrixView(range(2, len(x.shape)), **specs)
    tile = view.streaming_tile(target)
    if sums > 2 and not target.is_interpreter:  # each sum takes a register for each of a thread's values
        tile = NormTile(tile.rows // 2, tile.columns)
    splits = view.splits(target, tile) if sums else view.elementwise_splits(target, tile)
    known: dict[str, Any] = {
        "steps": form.strides and encode_steps(form.strides),
        "CHANNELS": x.shape[1],
        "NORM": form.strides is not None,
        "ACTIVATION": function and function.forward,
        "DERIVATIVE": function and function.backward,
    }
    arguments = {name: value for name, value in known.items() if name in kernel.arg_names}
    small = vectors * x.dtype.itemsize + sums * splits * accumulator_dtype(x.dtype).itemsize
    return Plan(
        kernel,
        (ceil_div(view.columns.count, tile.columns), splits),
        view.arguments(tile) | arguments | dependent_launch(target),
        bytes=view.bytes + small * view.columns.count,
        flops=(1 + 4 * known["NORM"] + 2 * sums) * view.numel,
        variant=f"{view.variant} {form.activation}{' of a norm' * known['NORM']} {sums} {vectors}",
    )


@cached_plan
def _squeeze_plan(target: Target, form: MapForm) -> Plan:
    return _pass(target, squeeze_kernel, form, 1, 0, x=form.x)


def squeeze(target: Target, means: Tensor, a: Map) -> None:
    """Fill the contiguous `means` with the mean of each plane."""
    plan = _squeeze_plan(target, a.form)
    if plan.grid[1] == 1:
        launch(plan, means, *a.operands)
        return
    parts = scratch(means, (1, plan.grid[1], means.numel()), accumulator_dtype(means.dtype))
    launch(plan, parts, *a.operands)
    add_parts(target, parts, (means,))


@cached_plan
def excite_plan(
    target: Target, form: MapForm, last: ActivationSpec | None, y: Spec, kept: Spec | None, residual: Spec | None
) -> Plan:
    plan = _pass(target, excite_kernel, form, 0, 1, x=form.x, y=y, preactivation=kept, residual=residual)
    arguments = plan.arguments | {"LAST_ACTIVATION": last and last.function.forward}
    return dataclasses.replace(plan, arguments=arguments, variant=f"{plan.variant} {last}")


def excite(
    target: Target, y: Tensor, preactivation: Maybe, a: Map, gate: Tensor, residual: Maybe, activation: KernelActivation
) -> None:
    """Fill y, and the `preactivation` if there is one. `gate` is contiguous, and `residual` has the shape of y."""
    plan = excite_plan(target, a.form, activation.spec, spec_of(y), spec_of(preactivation), spec_of(residual))
    launch(plan, y, preactivation, gate, residual, activation.slope, *a.operands)


@cached_plan
def _sums_plan(target: Target, form: MapForm, grad: Spec) -> Plan:
    return _pass(target, excite_sums_kernel, form, *((5, 1) if form.strides else (1, 0)), x=form.x, grad=grad)


def excite_backward(target: Target, dgate: Tensor, grad: Tensor, a: Map, gate: Maybe) -> Maybe:
    """Fill the contiguous `dgate`. For a map with a norm, return the (4, planes) sums that `squeeze_backward` needs."""
    plan, dtype = _sums_plan(target, a.form, spec_of(grad)), accumulator_dtype(grad.dtype)
    parts = scratch(grad, (5 if a.norm else 1, plan.grid[1], dgate.numel()), dtype)
    if plan.grid[1] == 1:
        launch(plan, grad, gate, (dgate, *parts[1:].unbind()), *a.operands)
    else:
        launch(plan, grad, gate, parts.unbind(), *a.operands)
        parts = add_parts(target, parts, (dgate,))
    return parts[1:, 0] if a.norm else None


@cached_plan
def _backward_plans(target: Target, form: MapForm, grad: Spec, dx: Spec | None, has_dmeans: bool) -> tuple[Any, Any]:
    (images, channels, *sizes), itemsize = grad.shape, accumulator_dtype(grad.dtype).itemsize
    block_images, block_channels = merge_tile(target, images, channels)
    arguments = {"BLOCK_IMAGES": min(block_images, 64), "BLOCK_CHANNELS": block_channels, **dependent_launch(target)}
    totals = Plan(
        excite_totals_kernel,
        (ceil_div(channels, block_channels),),
        {"sizes": encode_sizes((images, channels, math.prod(sizes))), **arguments},
        bytes=(images * (2 * itemsize + has_dmeans * (2 * itemsize + grad.dtype.itemsize)) + 4 * itemsize) * channels,
        flops=6 * images * channels,
        variant=str(has_dmeans),
    )
    specs = {"x": form.x if form.strides else None, "dx": dx, "grad": grad}
    return totals, dx and _pass(target, squeeze_excite_backward_kernel, form, 0, 1 + has_dmeans, **specs)


def squeeze_backward(
    target: Target, results: tuple[Maybe, Maybe, Maybe], grad: Tensor, a: Map, gate: Tensor, dmeans: Maybe, sums: Maybe
) -> None:
    """Fill those of dx, dbeta and dgamma that are not None. `grad`, `gate` and `sums` are `excite_backward`'s.

    The small tensors are contiguous. Without a norm, x is not read.
    """
    (dx, dbeta, dgamma), totals = results, None
    of_totals, of_dx = _backward_plans(target, a.form, spec_of(grad), spec_of(dx), dmeans is not None)
    if sums is not None:
        totals = scratch(grad, (2, grad.shape[1]), sums.dtype)
        launch(of_totals, totals, (dbeta, dgamma), sums, dmeans)
    if dx is not None:
        launch(of_dx, dx, grad, gate, dmeans, totals, *a.operands)
