"""Casts weights to the GEMM's dtype, and turns filters channels-last in the same pass, many tensors to a launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import ceil_div
from tritonops.kernels.common.indexing import divide, encode_divisors, encode_sizes, size_of, widen
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, spec_of

_COUNTS = (1, 8, 32)  # of tensors in a launch. Others are padded to these, so that few kernels are compiled.


@triton.jit
def cast_kernel(
    y: tl.tensor,
    targets: tl.tuple,
    sources: tl.tuple,
    bounds: tl.tuple,
    channels: tl.tuple,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program copies BLOCK vectors of WIDTH channels of one tensor, from [filter, channel, tap] to [filter, tap,
    channel]. `bounds` has each tensor's first program and its number of vectors. `y` is the first of `targets`.
    """
    x, program = sources[0], tl.program_id(0)
    first, vectors = bounds[0]
    size, magic = channels[0]
    for i in tl.static_range(1, len(sources)):
        is_later = program >= bounds[i][0] >> 2
        y, x = tl.where(is_later, targets[i], y), tl.where(is_later, sources[i], x)
        first, vectors = tl.where(is_later, bounds[i][0], first), tl.where(is_later, bounds[i][1], vectors)
        size, magic = tl.where(is_later, channels[i][0], size), tl.where(is_later, channels[i][1], magic)
    vector = (program - (first >> 2)) * BLOCK + tl.arange(0, BLOCK)[:, None]
    mask, lane = vector < vectors >> 2, tl.arange(0, WIDTH)[None, :]
    filter, channel = divide(vector, (size, magic))
    for tap in range(TAPS):  # The taps of a channel share cache lines, so memory is read once.
        value = tl.load(x + (vector * WIDTH + lane) * TAPS + tap, mask)
        tl.store(y + ((filter * TAPS + tap) * size_of((size, magic)) + channel) * WIDTH + lane, widen(value), mask)


class _Kind(NamedTuple):
    """Casts of one kind can share a launch."""

    target: Target
    forms: tuple[Any, ...]  # the dtypes and alignments of both sides
    taps: int
    width: int

    def merge(self, casts: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        """The arguments of one launch, from those of several."""
        plan = _plan(self, tuple(size for cast in casts for size in cast[0].merging[1]))
        padded = [*casts, *[casts[0]] * (len(plan.arguments["bounds"]) - len(casts))]
        return plan, casts[0][1], *(tuple(cast[side][0] for cast in padded) for side in (2, 3))


@cached_plan
def _plan(kind: _Kind, sizes: tuple[tuple[int, int], ...]) -> Plan:
    """`sizes` has the vectors of each tensor, and those of one of its filters."""
    block = (2**16 if kind.target.is_interpreter else 2048 if kind.taps == 1 else 1024) // kind.width
    bounds, programs = [], 0
    for vectors, _ in sizes:
        bounds.append(encode_sizes((programs, vectors)))
        programs += ceil_div(vectors, block)
    unused = min(count for count in _COUNTS if count >= len(sizes)) - len(sizes)
    arguments = {
        "bounds": (*bounds, *[encode_sizes((programs, 0))] * unused),
        "channels": encode_divisors([channels for _, channels in sizes] + [1] * unused),
        **{"TAPS": kind.taps, "WIDTH": kind.width, "BLOCK": block},
    }
    elements = sum(vectors for vectors, _ in sizes) * kind.width * kind.taps
    traffic = elements * (kind.forms[0].itemsize + kind.forms[1].itemsize)
    variant = f"{'several' if len(sizes) > 1 else 'one'}, {'transposing' if kind.taps > 1 else 'straight'}"
    return Plan(cast_kernel, (programs,), arguments, traffic, variant=variant, merging=(kind, sizes))


@cached_plan
def _plan_one(target: Target, y: Spec, x: Spec, transposes: bool) -> Plan:
    taps = math.prod(x.shape[2:]) if transposes else 1
    channels = x.shape[1] if taps > 1 else x.numel
    width = 8 if channels % 8 == 0 else 1
    kind = _Kind(target, (y.dtype, x.dtype, y.aligned, x.aligned), taps, width)
    return _plan(kind, ((x.numel // taps // width, channels // width),))


def cast(target: Target, y: torch.Tensor, x: torch.Tensor, _: torch.dtype, channels_last: bool) -> None:
    """With `channels_last`, x is contiguous. Otherwise it is dense, and y has its strides."""
    launch(_plan_one(target, spec_of(y), spec_of(x), channels_last), y, (y,), (x,))
