"""The second step of a sum that was split over programs: adding its parts, in a fixed order."""

# Kernels build tuples entry by entry, and mypy takes the first length for the type.
# mypy: disable-error-code="assignment"

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.indexing import decode_sizes, encode_sizes, index_type
from tritonops.kernels.moments import merge_tile
from tritonops.runtime import Plan, Target


@triton.jit
def store_sums(
    together: tl.tensor,
    apart: tl.tuple,
    sums: tl.tuple,
    index: tl.tensor,
    live: tl.tensor,
    field_stride: tl.tensor,
) -> None:
    """Store each of `sums` as a row of `together`, and in its own tensor of `apart`. Any of these may be None."""
    for field in tl.static_range(len(sums)):
        if together is not None:
            tl.store(together + field * field_stride + index, sums[field], live)
    for field in tl.static_range(len(apart)):
        if apart[field] is not None:
            tl.store(apart[field] + index, sums[field], live)


@triton.jit
def store_zeros(zeros: tl.tensor, index: tl.tensor, live: tl.tensor) -> None:
    if zeros is not None:
        tl.store(zeros + index, tl.zeros(index.shape, zeros.dtype.element_ty), live)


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
    INDEX: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One program adds up a block of channels of `partials`, which is (FIELDS, splits, channels, GROUP).

    The totals go to `apart`, and if IN_PLACE over the first of their own parts, which spares the host an allocation.
    It also clears `zeros`, which spares a gradient that is known to vanish a launch of its own.
    """
    parts = decode_sizes(sizes, INDEX)[0]
    channel = tl.program_id(0).to(INDEX) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    live_channels = channel < channels
    totals = (tl.zeros((BLOCK_PARTS, BLOCK_CHANNELS), partials.dtype.element_ty),) * FIELDS
    for start in range(0, parts, BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)
        live = (part < parts)[:, None] & live_channels[None, :]
        first = partials + (part // GROUP * channels * GROUP + part % GROUP)[:, None] + channel[None, :] * GROUP
        added = ()
        for field in tl.static_range(FIELDS):
            added += (totals[field] + tl.load(first + field * parts * channels, live, 0),)
        totals = added
    sums = ()
    for field in tl.static_range(FIELDS):
        sums += (tl.sum(totals[field], 0),)
    if IN_PLACE:
        store_sums(partials, (), sums, channel * GROUP, live_channels, parts * channels)
    store_sums(None, apart, sums, channel, live_channels, 0)
    store_zeros(zeros, channel, live_channels)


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
    }
    return Plan(
        partial_sums_kernel,
        (ceil_div(channels, block_channels),),
        arguments,
        bytes=fields * (parts + 1) * channels * itemsize,
        flops=fields * parts * channels,
        variant=f"{fields} fields{' in place' * in_place}",
    )
