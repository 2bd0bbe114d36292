"""The second step of a sum that was split over programs: adding its parts, in a fixed order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.dependent_launch import dependent_launch, wait_for_predecessor
from tritonops.kernels.common.indexing import decode_sizes, encode_sizes, index_type
from tritonops.kernels.common.welford import PARTS_PER_PROGRAM, merge_tile
from tritonops.runtime import Plan, Target, cached_plan, launch, scratch


@triton.jit
def store_sums(
    together: tl.tensor, apart: tl.tuple, sums: tl.tuple, index: tl.tensor, mask: tl.tensor, field_stride: tl.tensor
) -> None:
    """Store each of `sums` as a row of `together`, and in turn in the tensors of `apart`. Any of these may be None."""
    for field in tl.static_range(len(sums)):
        if together is not None:
            tl.store(together + field * field_stride + index, sums[field], mask)
    COUNT: tl.constexpr = apart.__len__()  # Triton 3.6 cannot compile `len` of a tuple that holds None
    for field in tl.static_range(COUNT):
        if apart[field] is not None:
            tl.store(apart[field] + index, sums[field % len(sums)], mask)


@triton.jit
def add_each(totals: tl.tuple, terms: tl.tuple, FIRST: tl.constexpr) -> tl.tuple:
    """Add a term to each total, starting with term number FIRST."""
    added = ()
    for n in tl.static_range(len(totals)):
        added += (totals[n] + terms[FIRST + n],)
    return added


@triton.jit
def store_zeros(zeros: tl.tensor, index: tl.tensor, mask: tl.tensor) -> None:
    if zeros is not None:
        tl.store(zeros + index, tl.zeros(index.shape, zeros.dtype.element_ty), mask)


@triton.jit
def partial_sums_kernel(
    partials: tl.tensor,
    apart: tl.tuple,
    zeros: tl.tensor,
    sizes: tl.tuple,
    channels: tl.tensor,
    FIELDS: tl.constexpr,
    GROUP: tl.constexpr,
    IN_PLACE: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One program adds up a block of channels of `partials`, which is (FIELDS, splits, channels, GROUP).

    The totals go to `apart`, and if IN_PLACE over the first of their own parts, which spares the host an allocation.
    It also clears `zeros`, which spares a gradient that is known to vanish a launch of its own.
    A second grid axis shares out the parts, and each share fills a row of `apart`. A third numbers images,
    whose `partials` and whose rows of `apart` follow each other.
    """
    wait_for_predecessor(PDL)
    parts = decode_sizes(sizes, INDEX)[0]
    channel = tl.program_id(0).to(INDEX) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    channel_mask, image = channel < channels, tl.program_id(2).to(INDEX)
    partials += image * FIELDS * parts * channels
    totals = (tl.zeros((BLOCK_PARTS, BLOCK_CHANNELS), partials.dtype.element_ty),) * FIELDS
    for start in range(tl.program_id(1) * BLOCK_PARTS, parts, tl.num_programs(1) * BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)
        mask = (part < parts)[:, None] & channel_mask[None, :]
        first = partials + (part // GROUP * channels * GROUP + part % GROUP)[:, None] + channel[None, :] * GROUP
        added = ()
        for field in tl.static_range(FIELDS):
            added += (totals[field] + tl.load(first + field * parts * channels, mask, 0),)
        totals = added
    sums = ()
    for field in tl.static_range(FIELDS):
        sums += (tl.sum(totals[field], 0),)
    if IN_PLACE:
        store_sums(partials, (), sums, channel * GROUP, channel_mask, parts * channels)
    store_sums(None, apart, sums, (image * tl.num_programs(1) + tl.program_id(1)) * channels + channel, channel_mask, 0)
    store_zeros(zeros, channel, channel_mask)


def partial_sums_plan(
    target: Target, fields: int, splits: int, channels: int, itemsize: int, in_place: bool, group: int = 1
) -> Plan:
    parts = splits * group
    block_parts, block_channels = merge_tile(target, parts, channels)
    arguments = {
        "sizes": encode_sizes([parts]),
        "channels": channels,
        "FIELDS": fields,
        "GROUP": group,
        "IN_PLACE": in_place,
        "INDEX": index_type(fields * (splits + block_parts) * (channels + block_channels) * group),
        "BLOCK_PARTS": block_parts,
        "BLOCK_CHANNELS": block_channels,
        "num_warps": 8,
        **dependent_launch(target),
    }
    return Plan(
        partial_sums_kernel,
        (ceil_div(channels, block_channels),),
        arguments,
        bytes=fields * (parts + 1) * channels * itemsize,
        flops=fields * parts * channels,
        variant=f"{fields} fields{' in place' * in_place}",
    )


@cached_plan
def _totals_plan(target: Target, fields: int, parts: int, channels: int, itemsize: int, images: int = 1) -> Plan:
    plan = partial_sums_plan(target, fields, parts, channels, itemsize, in_place=False)
    shares = 1 if parts <= PARTS_PER_PROGRAM else min(ceil_div(parts, 1024), 1024)
    plan = dataclasses.replace(plan, grid=(*plan.grid, shares), variant=f"{plan.variant} kept")
    if images == 1:
        return plan
    arguments = plan.arguments | {"INDEX": index_type(images * fields * (parts + 1024) * (channels + 1024))}
    work: dict[str, Any] = {"bytes": images * plan.bytes, "flops": images * plan.flops}
    return dataclasses.replace(plan, grid=(*plan.grid, images), arguments=arguments, **work)


def add_parts(target: Target, partials: torch.Tensor, apart: tuple[torch.Tensor | None, ...]) -> torch.Tensor:
    """The (fields, 1, channels) totals of contiguous (fields, parts, channels) `partials`, however many parts.

    They also go to those vectors of `apart` that are not None. `partials` stays as it is.
    """
    fields, parts, channels = partials.shape
    plan = _totals_plan(target, fields, parts, channels, partials.itemsize)
    shares = plan.grid[1]
    totals = scratch(partials, (fields, shares, channels), partials.dtype)
    launch(plan, partials, totals.unbind() + (apart if shares == 1 else ()), None)
    return totals if shares == 1 else add_parts(target, totals, apart)


def add_parts_by_image(target: Target, partials: torch.Tensor, totals: torch.Tensor) -> None:
    """Fill (images, channels) `totals` from (images, parts, channels) `partials`. Both are contiguous."""
    images, parts, channels = partials.shape
    plan = _totals_plan(target, 1, parts, channels, partials.itemsize, images)
    fewer = totals if plan.grid[1] == 1 else scratch(partials, (images, plan.grid[1], channels), partials.dtype)
    launch(plan, partials, (fewer,), None)
    if fewer is not totals:
        add_parts_by_image(target, fewer, totals)


def add_vector_parts(target: Target, partials: Sequence[torch.Tensor], vectors: Sequence[torch.Tensor]) -> None:
    """Fill each vector with the total of its (parts, channels) `partials`. One with a single value gets them all."""
    for parts, vector in zip(partials, vectors, strict=True):
        add_parts(target, parts.view(1, parts.numel() // max(vector.numel(), 1), vector.numel()), (vector,))
