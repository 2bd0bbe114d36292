"""The statistics of a batch that is spread over processes: what each one sends, and the merge of all that was sent.

A message is (processes, 3, C), and zero but for the sender's own count, mean and M2. So the sum of all messages is
exact, and lists every process's statistics.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2
from tritonops.kernels.common.indexing import constants
from tritonops.kernels.common.welford import merge_rows
from tritonops.kernels.norm.batch.columns import NormKind
from tritonops.kernels.norm.batch.running_stats import Running, update_running
from tritonops.kernels.norm.statistics import column_statistics, statistics_plan
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of

_TILE = 1024


@triton.jit
def _tile(message: tl.tensor, channels: tl.tensor, PROCESSES: tl.constexpr, block: tl.tuple) -> tl.tuple:
    """For this program's channels: their numbers, each process's number, pointers to the counts, and which exist."""
    channel = tl.program_id(0) * block[1] + tl.arange(0, block[1])
    process = tl.arange(0, block[0])[:, None]
    counts = message + process.to(tl.int64) * 3 * channels + channel[None, :]
    return channel, process, counts, (process < PROCESSES) & (channel < channels)[None, :]


@triton.jit(do_not_specialize=["rank"])
def message_kernel(
    message: tl.tensor,
    stats: tl.tensor,
    count: tl.float64,
    rank: tl.tensor,
    stats_strides: tl.tuple,
    channels: tl.tensor,
    PROCESSES: tl.constexpr,
    block: tl.tuple,
) -> None:
    """One program writes a block of channels of the message of process `rank`."""
    DTYPE: tl.constexpr = message.dtype.element_ty
    channel, process, counts, mask = _tile(message, channels, PROCESSES, block)
    means = stats + channel.to(tl.int64) * stats_strides[1]
    mean = tl.load(means, channel < channels, 0).to(DTYPE)
    m2 = tl.load(means + stats_strides[0], channel < channels, 0).to(DTYPE) * count.to(DTYPE)
    own = (process == rank) & (count > 0)
    tl.store(counts, tl.where(own, count.to(DTYPE), 0), mask)
    tl.store(counts + channels, tl.where(own, mean[None, :], 0), mask)
    tl.store(counts + 2 * channels, tl.where(own, m2[None, :], 0), mask)


@triton.jit
def join_kernel(
    stats: tl.tensor,
    total: tl.tensor,
    messages: tl.tensor,
    running: tl.tuple,
    momentum: tl.float64,
    channels: tl.tensor,
    PROCESSES: tl.constexpr,
    block: tl.tuple,
) -> None:
    """One program merges a block of channels of the summed messages, and moves their running statistics."""
    channel, _, counts, mask = _tile(messages, channels, PROCESSES, block)
    count, mean, m2 = merge_rows(
        tl.load(counts, mask, 0), tl.load(counts + channels, mask, 0), tl.load(counts + 2 * channels, mask, 0)
    )
    var = m2 / tl.maximum(count, 1)
    tl.store(stats + channel, mean, channel < channels)
    tl.store(stats + channels + channel, var, channel < channels)
    tl.store(total + channel, count, channel < channels)
    if running is not None:
        update_running(running, channel, count > 0, mean, var, momentum, count / tl.maximum(count - 1, 1))


@cached_plan
def _plan(kernel: triton.JITFunction, message: Spec, stats_strides: tuple[int, ...] | None = None) -> Plan:
    processes, _, channels = message.shape
    rows = next_power_of_2(processes)
    block = (rows, max(min(_TILE // rows, 128), 1))
    arguments = {"channels": channels, "PROCESSES": processes, "block": constants(block)}
    if stats_strides is not None:
        arguments["stats_strides"] = stats_strides
    moved = message.bytes + 2 * channels * message.dtype.itemsize
    return Plan(kernel, (ceil_div(channels, block[1]),), arguments, moved)


_statistics_plan = cached_plan(statistics_plan)


def write_message(
    target: Target, message: torch.Tensor, x: torch.Tensor, stats: torch.Tensor | None, rank: int
) -> None:
    """`stats` is the mean and biased variance of `x`, if they are known."""
    if stats is None:
        stats = scratch(x, (2, x.shape[1]), message.dtype)
        if x.numel():
            column_statistics(target, _statistics_plan(target, spec_of(x), NormKind().row_axes(x.ndim)), x, stats)
    count = float(x.numel() // max(x.shape[1], 1))
    launch(_plan(message_kernel, spec_of(message), stats.stride()), message, stats, count, rank)


def join_messages(stats: torch.Tensor, total: torch.Tensor, messages: torch.Tensor, running: Running | None) -> None:
    """Fill the whole batch's (2, C) `stats`, and `total` with its number of values, once for each channel."""
    vectors, momentum, _ = running.operands() if running else (None, 0.0, 0.0)
    launch(_plan(join_kernel, spec_of(messages)), stats, total, messages, vectors, momentum)
