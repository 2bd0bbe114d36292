"""The gradients of a normalization, with those of its activation and residual.

With g the gradient behind the activation and the gate, c = x − mean, and means taken over the elements that share
statistics,

    dbeta = Σ g        dgamma = Σ g c rstd        dx = rstd × (gamma g − mean(gamma g) − c rstd mean(gamma g c rstd))

So one pass makes the two sums, a small launch adds their parts, and a second pass makes dx. With frozen statistics dx
needs no sum, and one pass does it all. Where one program has all the rows of its columns, it makes both passes itself.

The pass that makes dx can add `skip`, the gradient from x's other users, and sum the result for a bias that x includes.
"""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.activations import NO_ACTIVATION, ActivationSpec, KernelActivation
from tritonops.kernels.common.dependent_launch import dependent_launch, wait_for_predecessor
from tritonops.kernels.common.indexing import accumulator_dtype, decode_sizes, encode_sizes
from tritonops.kernels.common.matrix_view import Block, MatrixView, NormTile, block_of, length, load_tile, store_tile
from tritonops.kernels.common.partial_sums import (
    add_each,
    add_parts,
    add_vector_parts,
    partial_sums_plan,
    store_sums,
    store_zeros,
)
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
    strides_of,
)
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of

_Layouts = collections.namedtuple("_Layouts", "grad x saved dx dresidual skip tiles pixels")


@triton.jit
def _sweep(
    tensors: tl.tuple,
    layouts: _Layouts,
    rows: tl.tuple,
    column: Block,
    terms: tl.tuple,
    pull: tl.tuple,
    operands: tl.tuple,
    vectors: tl.tuple,
    slope: tl.tensor,
    VECTOR_SUMS: tl.constexpr,
    SUM: tl.constexpr,
    SAVED_IS_OUTPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SHIFT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tuple:
    """Make one pass over this program's rows. Of the `tensors`, those that are None are skipped.

    `pull` is what the statistics take from dx: a constant, and a factor of c. Returns Σ g, Σ g c, for SHIFT the sum
    of the powers of two that stood for c, Σ dx, and the gradients of the activation's first VECTOR_SUMS `vectors`. The
    compiler drops those that go unused.
    """
    INDEX: tl.constexpr = column.ids.dtype
    grad, x, saved, dx, dresidual, gate, skip = tensors
    mean, scale, beta = terms
    sum_g = tl.zeros((BLOCK_ROWS, column.ids.shape[0]), mean.dtype)
    sum_gc, sum_power, sum_dx, vector_sums = sum_g, sum_g, sum_g, (sum_g,) * VECTOR_SUMS
    tiles = tl.cdiv(length(rows, INDEX), BLOCK_ROWS)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        # The second pass runs backwards, since the end of the first is still in cache.
        row = block_of(rows, tile if SUM else tiles - 1 - tile, BLOCK_ROWS, INDEX)
        g = load_tile(grad, layouts.grad, row, column).to(mean.dtype)
        if x is not None:
            centered = load_tile(x, layouts.x, row, column) - mean
        if gate is not None:
            factors = load_gate(gate, layouts.pixels, row, mean.dtype)
        if ACTIVATION is not None:
            if SAVED_IS_OUTPUT:
                z = load_tile(saved, layouts.saved, row, column)
            else:
                z = centered * scale + beta
                if gate is not None:
                    z *= factors
                if saved is not None:
                    z += load_tile(saved, layouts.saved, row, column).to(z.dtype)
            parameters = vectors + activation_tiles(operands, layouts.tiles, len(vectors), row, column) + (slope,)
            grads = ACTIVATION.jit(g, z, parameters, row.mask[:, None])
            g, vector_sums = grads[0], add_each(vector_sums, grads, 1)
        if dresidual is not None:
            store_tile(dresidual, layouts.dresidual, row, column, g)
        if gate is not None:
            g *= factors
        if SUM:
            sum_g += g
            sum_gc += g * centered
            if SHIFT:
                sum_power += tl.where(row.mask[:, None], nearest_power_of_2(centered), 0)
        if dx is not None:
            result = g * scale
            if pull is not None:
                if SHIFT:
                    centered += nearest_power_of_2(centered)
                constant, factor = pull
                result -= constant[None, :] + factor[None, :] * centered
            if skip is not None:
                result += load_tile(skip, layouts.skip, row, column)
            store_tile(dx, layouts.dx, row, column, result)
            sum_dx += tl.where(row.mask[:, None], result, 0)
    sums = (tl.sum(sum_g, 0), tl.sum(sum_gc, 0), tl.sum(sum_power, 0), tl.sum(sum_dx, 0))
    for n in tl.static_range(VECTOR_SUMS):
        sums += (tl.sum(vector_sums[n], 0),)
    return sums


@triton.jit
def _fields(swept: tl.tuple, gamma: tl.tensor, rstd: tl.tensor, GROUP: tl.constexpr, SHIFT: tl.constexpr) -> tl.tuple:
    """Return a column's dbeta and dgamma, and what else dx needs. Within a group gamma varies, so it cannot wait."""
    sum_g, sum_gc, sum_power = swept[0], swept[1], swept[2]
    fields = (sum_g, sum_gc * rstd)
    if GROUP > 1:
        fields += (fields[0] * gamma, fields[1] * gamma)
    if SHIFT:
        fields += (sum_power,)
    return fields


@triton.jit
def batch_norm_backward_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    saved: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    parameters: tl.tuple,
    sums: tl.tensor,
    dparameters: tl.tuple,
    zeros: tl.tensor,
    operands: tl.tuple,
    vector_sums: tl.tuple,
    skip: tl.tensor,
    dx_sums: tl.tensor,
    gate: tl.tensor,
    eps: tl.float64,
    slope: tl.float64,
    count: tl.float64,
    rows: tl.tuple,
    columns: tl.tuple,
    grad_layout: tl.tuple,
    x_layout: tl.tuple,
    saved_layout: tl.tuple,
    dx_layout: tl.tuple,
    dresidual_layout: tl.tuple,
    skip_layout: tl.tuple,
    tile_layouts: tl.tuple,
    pixels: tl.tuple,
    steps: tl.tuple,
    splits: tl.tuple,
    STEPS: tl.tuple,
    SUM: tl.constexpr,
    PULL: tl.constexpr,
    SAVED_IS_OUTPUT: tl.constexpr,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SHIFT: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """One program takes its share of the rows, for one block of columns.

    With SUM it writes its part of the sums. With PULL, dx includes the terms that come through the statistics, from
    the finished `sums`; or from its own if it has SUM too, and so all the rows.
    """
    wait_for_predecessor(PDL)
    DTYPE: tl.constexpr = tl.float64 if grad.dtype.element_ty == tl.float64 else tl.float32
    column = block_of(columns, tl.program_id(0), BLOCK_COLUMNS, INDEX)
    width = length(columns, INDEX)
    mean, var = load_stats(parameters, steps, column, GROUP, DTYPE)
    gamma, beta, rstd = column_terms(parameters, steps, column, var, eps, CHANNELS, SHIFT)
    terms = (mean[None, :], (gamma * rstd)[None, :], beta[None, :])
    vectors = activation_vectors(operands, STEPS, column, CHANNELS)
    if SUM or not PULL:
        swept = _sweep(
            (grad, x, saved, None if PULL else dx, None if PULL else dresidual, gate, skip),
            _Layouts(grad_layout, x_layout, saved_layout, dx_layout, dresidual_layout, skip_layout, tile_layouts,
                     pixels),
            rows, column, terms, None, operands, vectors, slope,
            len(vector_sums), SUM, SAVED_IS_OUTPUT, ACTIVATION, SHIFT, BLOCK_ROWS,
        )  # fmt: skip
    if SUM:
        fields = _fields(swept, gamma, rstd, GROUP, SHIFT)
        part = tl.program_id(1) * width + column.ids
        store_sums(sums, dparameters, fields, part, column.mask, tl.num_programs(1) * width)
        store_zeros(zeros, column.ids, column.mask)
        for n in tl.static_range(len(vector_sums)):
            tl.store(vector_sums[n] + part, swept[4 + n], column.mask)
    elif PULL:
        fields, first = (), sums + column.ids // GROUP * GROUP
        for field in tl.static_range(2 + SHIFT):
            fields += (tl.load(first + field * decode_sizes(splits, INDEX)[0] * width, column.mask, 0),)
    if PULL:
        share = 1 / count.to(DTYPE)
        if GROUP == 1:
            share *= gamma
        constant = fields[0] * share * rstd
        if SHIFT:  # rounding to a power of two counts as the identity, so d(c × power(c)) = c + power(c)
            variance = var + eps.to(DTYPE)
            factor = fields[1] * share / (2 * rstd * variance * tl.sqrt(variance))
            constant -= factor * fields[2] / count.to(DTYPE)
        else:
            factor = fields[1] * share * rstd * rstd
        swept = _sweep(
            (grad, x, saved, dx, dresidual, gate, skip),
            _Layouts(grad_layout, x_layout, saved_layout, dx_layout, dresidual_layout, skip_layout, tile_layouts,
                     pixels),
            rows, column, terms, (constant, factor), operands, vectors, slope,
            0, False, SAVED_IS_OUTPUT, ACTIVATION, SHIFT, BLOCK_ROWS,
        )  # fmt: skip
    if dx_sums is not None:
        tl.store(dx_sums + tl.program_id(1) * width + column.ids, swept[3], column.mask)


def sweep_plan(
    target: Target, form: NormKind, view: MatrixView, flags: dict[str, bool], strides: Any, splits: int, tile: NormTile
) -> Plan:
    """Plan one launch of the kernel, where the sums that it writes or reads have `splits` parts."""
    sums, pulls = flags["SUM"], flags["PULL"]
    reread = sum(view.specs[name].bytes for name in ("grad", "x", "saved") if sums and pulls and name in view.specs)
    return Plan(
        batch_norm_backward_kernel,
        (ceil_div(view.columns.count, tile.columns), splits if sums else view.elementwise_splits(target, tile)),
        form.arguments(view, tile, backward=True)
        | flags
        | {"steps": encode_steps(strides), "splits": encode_sizes([splits]), **dependent_launch(target)},
        bytes=view.bytes + reread,
        flops=(4 * sums + 5) * view.numel,
        variant=f"{form.variant} {view.variant} {'+'.join(flag for flag in flags if flags[flag])}",
    )


class OfInput(NamedTuple):
    """What the pass that makes dx does for x's own backward: it adds `skip`, and fills `dbias` with dx's sum."""

    skip: torch.Tensor | None = None
    dbias: torch.Tensor | None = None

    def operands(self, plan: Plan, form: NormKind, x: torch.Tensor) -> tuple[Any, Any]:
        """Return the kernel's `skip` and `dx_sums`."""
        if self.dbias is None:
            return self.skip, None
        parts = plan.grid[1] * (x.shape[0] if form.group else 1)
        return self.skip, scratch(x, (1, parts, x.shape[1]), accumulator_dtype(x.dtype))

    def add_sums(self, target: Target, operands: tuple[Any, Any]) -> None:
        if self.dbias is not None:
            add_parts(target, operands[1], (self.dbias,))


NOTHING_OF_INPUT = OfInput()


class _BatchNormBackwardPlans(NamedTuple):
    first: Plan
    partials: tuple[int, ...] | None  # the shape of the first launch's sums, unless they are final
    merge: Plan | None  # into the sums that dx needs, and for batch norm into dbeta and dgamma too
    merge_samples: Plan | None  # into dbeta and dgamma, where each sample has columns of its own
    second: Plan | None
    values: float  # that share statistics


@cached_plan
def _plans(
    target: Target,
    form: NormKind,
    activation: ActivationSpec | None,
    tensors: tuple[Any, ...],
    strides: tuple[Any, ...],
    saved_is_output: bool,
    frozen: bool,
    for_parameters: bool,
    for_vectors: bool,
) -> _BatchNormBackwardPlans:
    (grad, x, saved, dx, dresidual, skip), form = tensors, form._replace(activation=activation)
    whole = form.view(grad=grad, x=x, saved=saved, dx=dx, dresidual=dresidual, skip=skip)
    tile = whole.streaming_tile(target)
    splits, columns, group = whole.splits(target, tile), whole.columns.count, max(form.group, 1)

    def plan(sums: bool, pulls: bool, form: NormKind = form, **specs: Spec | None) -> Plan:
        view = form.view(
            **(dict.fromkeys(("grad", "x", "saved", "dx", "dresidual")) | specs), skip=specs.get("dx") and skip
        )
        flags = {"SUM": sums, "PULL": pulls, "SAVED_IS_OUTPUT": saved_is_output}
        return sweep_plan(target, form, view, flags, strides, splits, tile if sums else view.streaming_tile(target))

    pulls = dx is not None and not frozen
    sums = pulls or for_parameters or for_vectors
    second = None
    if not pulls or (splits == 1 and group == 1):
        reads_x = sums or (form.activation is not None and not saved_is_output)
        first = plan(sums, pulls, grad=grad, x=x if reads_x else None, saved=saved, dx=dx, dresidual=dresidual)
    else:
        first = plan(True, False, grad=grad, x=x, saved=saved, dresidual=dresidual)
        if dresidual:  # it is g, which saves reading both `grad` and `saved` again
            second = plan(False, True, form._replace(activation=None), grad=dresidual, x=x, dx=dx)
        else:
            second = plan(False, True, grad=grad, x=x, saved=saved, dx=dx)
    itemsize, fields = accumulator_dtype(x.dtype).itemsize, 2 + form.shift
    merge = merge_samples = None
    if second or (for_parameters and splits > 1 and not form.group):
        merge = partial_sums_plan(target, fields, splits, columns // group, itemsize, second is not None, group)
    if for_parameters and form.group:
        merge_samples = partial_sums_plan(target, 2, splits * x.shape[0], x.shape[1], itemsize, False)
    partials = (4 if group > 1 else fields, splits, columns) if merge or merge_samples else None
    return _BatchNormBackwardPlans(first, partials, merge, merge_samples, second, float(whole.rows.count * group))


def normalize_backward(
    target: Target,
    form: NormKind,
    results: tuple[torch.Tensor | None, ...],
    grad: torch.Tensor,
    x: torch.Tensor,
    parameters: Parameters,
    eps: float,
    activation: KernelActivation = NO_ACTIVATION,
    saved: torch.Tensor | None = None,
    saved_is_output: bool = False,
    frozen: bool = False,
    dvectors: tuple[torch.Tensor, ...] = (),
    gate: torch.Tensor | None = None,
    of_input: OfInput = NOTHING_OF_INPUT,
) -> None:
    """Fill those `results` that are not None: dx, dresidual, dbeta, dgamma, and zeros for a gamma that was not used.

    If there was a residual, the activation's derivative needs a `saved` tensor: that residual, or the output.
    `dvectors` get the gradients of the activation's vectors, or of the first few.
    """
    dx, dresidual, dbeta, dgamma, zeros = results
    form = form if gate is None else form._replace(is_gated=True)
    for_parameters = dbeta is not None or dgamma is not None or zeros is not None
    specs = (spec_of(grad), spec_of(x), spec_of(saved), spec_of(dx), spec_of(dresidual), spec_of(of_input.skip))
    flags = saved_is_output, frozen, for_parameters, bool(dvectors)
    plans = _plans(target, form, activation.spec, specs, strides_of(parameters), *flags)
    rest, dtype, vector_sums = (gate, eps, activation.slope, plans.values), accumulator_dtype(x.dtype), ()
    if dvectors:
        parts = plans.first.grid[1] * (x.shape[0] if form.group else 1)
        vector_sums = tuple(scratch(x, (parts, x.shape[1]), dtype) for _ in dvectors)
    if plans.partials is None:
        read_x = None if plans.first.arguments["x_layout"] is None else x
        tensors = grad, read_x, saved, dx, dresidual, parameters, None, (dbeta, dgamma), zeros
    else:
        sums = scratch(x, plans.partials, dtype)
        tensors = grad, x, saved, None if plans.second else dx, dresidual, parameters, sums, (), None
    with_dx = of_input.operands(plans.second or plans.first, form, x)
    launch(plans.first, *tensors, activation.operands, vector_sums, *((None, None) if plans.second else with_dx), *rest)
    if not plans.second:
        of_input.add_sums(target, with_dx)
    if dvectors:
        add_vector_parts(target, vector_sums, dvectors)
    if plans.partials is None:
        return
    if plans.merge_samples:
        launch(plans.merge_samples, sums, (dbeta, dgamma), zeros)
        dbeta = dgamma = zeros = None
    if form.group > 1:
        sums = sums[2:]  # those that include gamma
    if plans.merge:
        launch(plans.merge, sums, (dbeta, dgamma), zeros)
    if plans.second:
        if dresidual is not None:
            grad, saved = dresidual, None
        launch(
            plans.second, grad, x, saved, dx, None, parameters, sums, (), None, activation.operands, (), *with_dx, *rest
        )
        of_input.add_sums(target, with_dx)
