"""Welford statistics: the mean and variance, kept as (count, mean, M2) of parts that merge in a fixed order.

M2 is the sum of squared distances from a part's own mean, so nothing cancels however large the mean is
(Chan, Golub and LeVeque, 1979). Parts lie in a contiguous scratch tensor of shape (tiles, 3, channels).
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2
from tritonops.kernels.common.dependent_launch import dependent_launch, wait_for_predecessor
from tritonops.kernels.common.indexing import decode_sizes, encode_sizes, index_type
from tritonops.runtime import Plan, Target, cached_plan, launch, scratch

# One program merges this many parts in a few microseconds. More are worth a second launch.
PARTS_PER_PROGRAM = 4096


@triton.jit
def tile_welford(values: tl.tensor, row_mask: tl.tensor) -> tl.tuple:
    """The count, and each column's mean and M2, over the unmasked rows of a tile. All are zero if there are none."""
    count = tl.sum(row_mask.to(values.dtype), 0)
    mean = tl.sum(values, 0) * (1 / values.shape[0])
    if count < values.shape[0]:  # seldom, and the masks would take more instructions than the sums
        # Without this gather, each thread works out the masks of all its rows from their coordinates, and spills.
        row_mask = tl.gather(row_mask.to(tl.int32), tl.arange(0, values.shape[0]), 0) > 0
        mean = tl.sum(tl.where(row_mask[:, None], values, 0), 0) / tl.maximum(count, 1)
        values = tl.where(row_mask[:, None], values, mean[None, :])
    distance = values - mean[None, :]
    return count, mean, tl.sum(distance * distance, 0)


@triton.jit
def merge_two(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    left_count, left_mean, left_m2 = left
    right_count, right_mean, right_m2 = right
    count, distance = left_count + right_count, right_mean - left_mean
    step = distance * (right_count / tl.maximum(count, 1))
    return count, left_mean + step, left_m2 + right_m2 + step * (distance * left_count)


@triton.jit
def merge_rows(count: tl.tensor, mean: tl.tensor, m2: tl.tensor) -> tl.tuple:
    """Merge the parts in each column of a tile."""
    total = tl.sum(count, 0)
    share = count / tl.maximum(total, 1)[None, :]
    rough = tl.sum(share * mean, 0)
    # A second round removes the rounding of the first, which is large beside the spread if the mean is.
    distance = mean - rough[None, :]
    error = tl.sum(share * distance, 0)
    distance -= error[None, :]
    return total, rough + error, tl.sum(m2 + count * distance * distance, 0)


@triton.jit
def store_welford(
    partials: tl.tensor,
    tile: tl.tensor,
    welford: tl.tuple,
    channel: tl.tensor,
    channel_mask: tl.tensor,
    channels: tl.tensor,
) -> None:
    first = partials + tl.cast(tile, tl.int64) * 3 * channels + channel
    count, mean, m2 = welford
    tl.store(first, count, channel_mask)
    # As one tile, the other two cross shared memory together, which halves the barriers.
    tl.store(first[:, None] + (1 + tl.arange(0, 2))[None, :] * channels, tl.join(mean, m2), channel_mask[:, None])


@triton.jit
def welford_merge_kernel(
    merged: tl.tensor,
    partials: tl.tensor,
    sizes: tl.tuple,
    channels: tl.tensor,
    GROUP: tl.constexpr,
    FINAL: tl.constexpr,
    PDL: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One program merges a range of parts for a block of channels, each made of GROUP neighbours in `partials`.

    The third axis of the grid numbers images whose parts follow each other, and that each get statistics of their own.
    """
    wait_for_predecessor(PDL)
    parts, parts_per_program = decode_sizes(sizes, INDEX)
    channel = tl.program_id(0).to(INDEX) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    channel_mask = channel < channels
    width = tl.cast(channels, INDEX) * GROUP
    image = tl.program_id(2).to(INDEX)
    partials += image * (parts // GROUP) * 3 * width
    count = tl.zeros((BLOCK_PARTS, BLOCK_CHANNELS), partials.dtype.element_ty)
    mean, m2 = count, count
    begin = tl.program_id(1) * parts_per_program
    for start in range(begin, tl.minimum(begin + parts_per_program, parts), BLOCK_PARTS):
        part = start + tl.arange(0, BLOCK_PARTS)
        mask = (part < parts)[:, None] & channel_mask[None, :]
        first = partials + (part // GROUP * 3 * width + part % GROUP)[:, None] + channel[None, :] * GROUP
        added = (tl.load(first, mask, 0), tl.load(first + width, mask, 0), tl.load(first + 2 * width, mask, 0))
        count, mean, m2 = merge_two((count, mean, m2), added)
    total, average, squares = merge_rows(count, mean, m2)
    if FINAL:
        merged += image * channels + channel
        tl.store(merged, average, channel_mask)
        tl.store(merged + tl.num_programs(2).to(INDEX) * channels, squares / tl.maximum(total, 1), channel_mask)
    else:
        share = image * tl.num_programs(1) + tl.program_id(1)
        store_welford(merged, share, (total, average, squares), channel, channel_mask, channels)


def merge_tile(target: Target, parts: int, channels: int) -> tuple[int, int]:
    """The [parts, channels] tile of a kernel that merges parts. Narrow tiles spread few channels over the chip."""
    if target.is_interpreter:
        rows = min(next_power_of_2(parts), 1024)
        return rows, min(next_power_of_2(channels), 1024)
    return (256, 8) if parts > 32 else (16, 64)


@cached_plan
def _plan(target: Target, tiles: int, width: int, group: int, images: int, itemsize: int) -> Plan:
    parts, channels = tiles // images * group, width // group
    block_parts, block_channels = merge_tile(target, parts, channels)
    final = parts <= PARTS_PER_PROGRAM
    parts_per_program = PARTS_PER_PROGRAM if final else max(1024, next_power_of_2(ceil_div(parts, 1024)))
    splits = max(ceil_div(parts, parts_per_program), 1)
    arguments = {
        "sizes": encode_sizes((parts, parts_per_program)),
        "channels": channels,
        "GROUP": group,
        "FINAL": final,
        "INDEX": index_type(3 * (tiles + block_parts) * (width + block_channels * group)),
        "BLOCK_PARTS": block_parts,
        "BLOCK_CHANNELS": block_channels,
        "num_warps": 8,
        **dependent_launch(target),
    }
    return Plan(
        welford_merge_kernel,
        (ceil_div(channels, block_channels), splits, images),
        arguments,
        bytes=(3 * tiles * width + (2 if final else 3 * splits) * channels * images) * itemsize,
        flops=8 * tiles * width,
        variant="final" if final else "partial",
    )


def merge_welford(target: Target, partials: torch.Tensor, stats: torch.Tensor, group: int = 1, images: int = 1) -> None:
    """Merge `partials` into `stats`, a contiguous (2, C) tensor: the mean and the biased variance.

    Each run of `group` neighbouring channels of `partials` becomes one channel of `stats`. With several `images`,
    each has an equal run of the tiles, and `stats` is (2, images × C).
    """
    tiles, _, width = partials.shape
    plan = _plan(target, tiles, width, group, images, partials.itemsize)
    if plan.arguments["FINAL"]:
        launch(plan, stats, partials)
        return
    fewer = scratch(partials, (images * plan.grid[1], 3, width // group), partials.dtype)
    launch(plan, fewer, partials)
    merge_welford(target, fewer, stats, 1, images)
