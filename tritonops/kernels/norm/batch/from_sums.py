"""The second half of a norm's backward, where another kernel or other processes have made the two sums."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2
from tritonops.kernels.common.activations import NO_ACTIVATION, KernelActivation
from tritonops.kernels.common.dependent_launch import dependent_launch, wait_for_predecessor
from tritonops.kernels.common.indexing import accumulator_dtype, decode_sizes, encode_sizes
from tritonops.kernels.common.partial_sums import add_parts, add_parts_by_image, add_vector_parts
from tritonops.kernels.norm.batch.backward import NOTHING_OF_INPUT, OfInput, sweep_plan
from tritonops.kernels.norm.batch.columns import NormKind, Parameters, strides_of
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of


@cached_plan
def _plan(
    target: Target, form: NormKind, grad: Spec, x: Spec, dx: Spec, skip: Spec | None, strides: tuple[Any, ...]
) -> Plan:
    view = form.view(grad=grad, x=x, saved=None, dx=dx, dresidual=None, skip=skip)
    flags = {"SUM": False, "PULL": True, "SAVED_IS_OUTPUT": False}
    return sweep_plan(target, form, view, flags, strides, 1, view.streaming_tile(target))


def backward_from_sums(
    target: Target,
    results: tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None],
    grad: torch.Tensor,
    x: torch.Tensor,
    parameters: Parameters,
    eps: float,
    sums: torch.Tensor,
    count: float,
    activation: KernelActivation = NO_ACTIVATION,
    gate: torch.Tensor | None = None,
    of_input: OfInput = NOTHING_OF_INPUT,
    group: int = 0,
) -> None:
    """Fill those of dx, dbeta and dgamma that are not None.

    `sums` is a contiguous (2, parts, C) tensor of Σ g and Σ g (x − mean) rstd, over `count` values a channel in all.
    `grad` is g; or with an `activation`, the gradient of activation(normalized x). With a `gate`, g is that
    times the gate. With a `group` of channels that share an image's statistics, `sums` are those of `merge_sums`.
    """
    dx, dbeta, dgamma = results
    if sums.shape[1] != 1 or dbeta is not None or dgamma is not None:
        sums = add_parts(target, sums, (dbeta, dgamma))
    if dx is not None:
        form = NormKind(group, activation=activation.spec, is_gated=gate is not None)
        plan = _plan(
            target, form, spec_of(grad), spec_of(x), spec_of(dx), spec_of(of_input.skip), strides_of(parameters)
        )
        with_dx, scalars = of_input.operands(plan, form, x), (eps, activation.slope, float(count))
        launch(
            plan, grad, x, None, dx, None, parameters, sums, (), None, activation.operands, (), *with_dx, gate, *scalars
        )
        of_input.add_sums(target, with_dx)


@cached_plan
def _sums_plan(target: Target, form: NormKind, grad: Spec, x: Spec, strides: tuple[Any, ...]) -> Plan:
    view = form.view(grad=grad, x=x, saved=None, dx=None, dresidual=form.activation and grad, skip=None)
    flags, tile = {"SUM": True, "PULL": False, "SAVED_IS_OUTPUT": False}, view.streaming_tile(target)
    return sweep_plan(target, form, view, flags, strides, view.splits(target, tile), tile)


def sums_in_a_pass(
    target: Target,
    grad: torch.Tensor,
    x: torch.Tensor,
    parameters: Any,
    eps: float,
    activation: KernelActivation,
    group: int,
    dvectors: tuple[torch.Tensor, ...],
) -> torch.Tensor:
    """Do for a group norm what a dgrad's epilogue would: turn `grad` into g, and return each image's (2, N, C) sums."""
    plan = _sums_plan(
        target, NormKind(group, activation=activation.spec), spec_of(grad), spec_of(x), strides_of(parameters)
    )
    (images, channels), splits, dtype = x.shape[:2], plan.grid[1], accumulator_dtype(x.dtype)
    parts = scratch(x, (4 if group > 1 else 2, splits, images * channels), dtype)
    vector_sums = tuple(scratch(x, (splits * images, channels), dtype) for _ in dvectors)
    tensors = grad, x, None, None, activation.spec and grad, parameters, parts, (), None, activation.operands
    launch(plan, *tensors, vector_sums, None, None, None, eps, activation.slope, 1.0)
    add_vector_parts(target, vector_sums, dvectors)
    return (parts[:2] if splits == 1 else add_parts(target, parts[:2], ())).view(2, images, channels)


@triton.jit
def group_sums_kernel(
    totals: tl.tensor,
    sums: tl.tensor,
    gamma: tl.tensor,
    sizes: tl.tuple,
    PDL: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One program adds up gamma × `sums` within a block of groups. Each total takes its first channel's place."""
    wait_for_predecessor(PDL)
    count, group, channels, gamma_step = decode_sizes(sizes, tl.int64)
    first = (tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)) * group
    total = tl.zeros((BLOCK_GROUPS, BLOCK_CHANNELS), sums.dtype.element_ty)
    for start in range(0, group, BLOCK_CHANNELS):
        member = start + tl.arange(0, BLOCK_CHANNELS)[None, :]
        mask = (first < count)[:, None] & (member < group)
        terms = tl.load(sums + first[:, None] + member, mask, 0)
        if gamma is not None:
            terms *= tl.load(gamma + ((first % channels)[:, None] + member) * gamma_step, mask, 0).to(total.dtype)
        total += terms
    tl.store(totals + first, tl.sum(total, 1), first < count)


@cached_plan
def _groups_plan(target: Target, sums: Spec, group: int, gamma: Spec | None) -> Plan:
    width = min(next_power_of_2(group), 256)
    arguments = {
        "sizes": encode_sizes((sums.numel, group, sums.shape[2], gamma.strides[0] if gamma else 0)),
        "BLOCK_GROUPS": 256 // width,
        "BLOCK_CHANNELS": width,
        **dependent_launch(target),
    }
    moved = sums.bytes + sums.bytes // group + (gamma.bytes if gamma else 0)
    return Plan(group_sums_kernel, (ceil_div(sums.numel // group, 256 // width),), arguments, moved, 2 * sums.numel)


def merge_sums(
    target: Target, parts: torch.Tensor, dparameters: tuple[Any, Any], gamma: Any, images: int, group: int
) -> torch.Tensor:
    """Return the sums that dx needs from their (2, parts, C) `parts`, and fill dbeta and dgamma where they are given.

    For a group norm each of the `images` has an equal run of the parts. For a batch norm, `group` is 0.
    """
    if not group:
        return add_parts(target, parts, dparameters)
    sums = parts
    if parts.shape[1] > images:
        sums = scratch(parts, (2, images, parts.shape[2]), parts.dtype)
        add_parts_by_image(target, parts.view(2 * images, -1, parts.shape[2]), sums)
    if any(vector is not None for vector in dparameters):
        add_parts(target, sums, dparameters)
    if group == 1:
        return sums.view(2, 1, -1)
    totals = scratch(sums, (2, 1, sums.numel() // 2), sums.dtype)
    launch(_groups_plan(target, spec_of(sums), group, spec_of(gamma)), totals, sums, gamma)
    return totals
