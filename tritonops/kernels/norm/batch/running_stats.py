"""The update of running statistics."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops import _torch
from tritonops.geometry import ceil_div
from tritonops.kernels.common.indexing import decode_sizes, encode_sizes
from tritonops.runtime import Plan, cached_plan, launch

_BLOCK = 128


class Running(NamedTuple):
    """Two vectors that move by `momentum` towards a batch's mean, and its biased variance times `correction`."""

    mean: torch.Tensor
    var: torch.Tensor
    momentum: float
    correction: float
    batches: torch.Tensor | None = None  # a count, which grows by one

    def operands(self) -> tuple[Any, float, float]:
        """What `update_running` takes. The caller is about to write to the vectors, which autograd must know."""
        mean, var, momentum, correction, batches = self
        counter = () if batches is None else (batches,)
        _torch.increment_versions((mean, var, *counter))
        return (mean, var, *mean.stride(), *var.stride(), *counter), momentum, correction


@triton.jit
def _move(pointers: tl.tensor, mask: tl.tensor, goal: tl.tensor, momentum: tl.tensor) -> None:
    old = tl.load(pointers, mask, 0).to(goal.dtype)
    tl.store(pointers, (1 - momentum).to(goal.dtype) * old + momentum.to(goal.dtype) * goal, mask)


@triton.jit
def update_running(
    running: tl.tuple,
    channel: tl.tensor,
    mask: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    momentum: tl.tensor,
    correction: tl.tensor,
) -> None:
    running_mean, running_var, mean_step, var_step = running[:4]
    _move(running_mean + channel.to(tl.int64) * mean_step, mask, mean, momentum)
    _move(running_var + channel.to(tl.int64) * var_step, mask, var * correction.to(var.dtype), momentum)
    if len(running) > 4:  # then it ends with the count of batches
        count, first = running[4] + tl.zeros_like(channel), mask & (channel == 0)
        tl.store(count, tl.load(count, first, 0) + 1, first)


@triton.jit
def update_running_kernel(
    stats: tl.tensor,
    running: tl.tuple,
    momentum: tl.float64,
    correction: tl.float64,
    sizes: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """One program updates a block of channels, from the average over samples of (2, samples × channels) `stats`."""
    samples, channels, field_stride, stride = decode_sizes(sizes, tl.int64)
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = channel < channels
    mean = tl.zeros((BLOCK,), stats.dtype.element_ty)
    var = mean
    for sample in range(samples):
        pointers = stats + (sample * channels + channel) * stride
        mean += tl.load(pointers, mask, 0)
        var += tl.load(pointers + field_stride, mask, 0)
    count = samples.to(mean.dtype)
    update_running(running, channel, mask, mean / count, var / count, momentum, correction)


@cached_plan
def _plan(sets: int, channels: int, strides: tuple[int, ...], itemsize: int) -> Plan:
    arguments = {"sizes": encode_sizes((sets // channels, channels, *strides)), "BLOCK": _BLOCK}
    return Plan(update_running_kernel, (ceil_div(channels, _BLOCK),), arguments, (2 * sets + 4 * channels) * itemsize)


def move_running(running: Running, stats: torch.Tensor) -> None:
    if stats.numel():
        launch(_plan(stats.shape[1], len(running.mean), stats.stride(), stats.itemsize), stats, *running.operands())
