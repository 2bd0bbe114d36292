"""Pooling over any window, with its geometry given at run time: adaptive pools, large windows, and any power.

Along each axis, the window of output o runs from floor(o × step / scale) up to ceil((o × step + span) / scale) of the
padded input. A sliding window has its stride, its extent and 1 there; an adaptive one has the input's size twice, and
the output's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from tritonops.geometry import Window, ceil_div
from tritonops.kernels.common.indexing import (
    decode_sizes,
    decode_strides,
    divide,
    encode_divisors,
    encode_sizes,
    encode_strides,
    is_inside,
    load_or,
    size_of,
    unravel,
    widen,
)
from tritonops.kernels.common.lanes import is_across_channels, locate, pointers_to, stack_height, tiling
from tritonops.kernels.pooling.reductions import (
    Reduction,
    combine,
    comparable,
    divisor_of,
    finish,
    share,
    taps_within,
    term,
    times_term_derivative,
)
from tritonops.runtime import Plan, Spec, Target, register_limit

_STRIP = 8  # slices, or positions along the first axis, that share the search for their windows in backward
_LEAST_FOR_STRIPS = 2**15  # elements for each multiprocessor; with fewer, strips would leave it too few programs


@triton.jit
def _decoded(geometry: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    """Input and output sizes, step, span, scale, dilation, and padding before and after."""
    fields = ()
    for field in tl.static_range(len(geometry)):
        fields += (decode_strides(geometry[field], INDEX) if field == 5 else decode_sizes(geometry[field], INDEX),)
    return fields


@triton.jit
def _windows(outputs: tl.tuple, geometry: tl.tuple, scale_divisors: tl.tuple) -> tl.tuple:
    """Where the windows of these outputs start, and how many taps they have."""
    _, _, step, span, scale, dilation, before, _ = geometry
    starts, kernel = (), ()
    for axis in tl.static_range(len(outputs)):
        start = divide(outputs[axis] * step[axis], scale_divisors[axis])[0]
        end = divide(outputs[axis] * step[axis] + span[axis] + scale[axis] - 1, scale_divisors[axis])[0]
        starts += (start - before[axis],)
        kernel += (tl.cdiv(end - start, dilation[axis]),)
    return starts, kernel


@triton.jit
def looped_pool_kernel(
    y: tl.tensor,
    x: tl.tensor,
    argmax: tl.tensor,
    number: tl.float64,
    lanes: tl.tuple,
    y_layout: tl.tuple,
    x_layout: tl.tuple,
    argmax_layout: tl.tuple,
    geometry: tl.tuple,
    scale_divisors: tl.tuple,
    steps: tl.tuple,
    NEUTRAL: tl.constexpr,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One lane makes one output, walking the part of its window that lies in the input."""
    fields = _decoded(geometry, INDEX)
    sizes, _, _, _, _, dilation, _, after = fields
    plane, position, mask = locate(lanes, INDEX, BLOCK_LANES, BLOCK_CHANNELS)
    starts, kernel = _windows(position, fields, scale_divisors)
    corner, counts, best_at, exists = (), (), tl.zeros((BLOCK_LANES, BLOCK_CHANNELS), INDEX), mask
    for axis in tl.static_range(len(sizes)):
        first, stop = taps_within(starts[axis], kernel[axis], dilation[axis], sizes[axis])
        corner, counts = corner + (starts[axis] + first * dilation[axis],), counts + (stop - first,)
        best_at, exists = best_at * sizes[axis] + corner[axis], exists & (first < stop)
    best_at = tl.where(exists, best_at, -1)
    total = comparable(tl.full((BLOCK_LANES, BLOCK_CHANNELS), NEUTRAL, x.dtype.element_ty))

    for step in range(decode_sizes(steps[0], INDEX)[0]):
        taps, source, inside, index = unravel(step, steps[1]), (), mask, tl.zeros_like(position[0])
        for axis in tl.static_range(len(sizes)):
            within = taps[axis] < counts[axis]
            source += (tl.where(within, corner[axis] + taps[axis] * dilation[axis], 0),)
            inside &= within
            index = index * sizes[axis] + source[axis]
        value = term(load_or(pointers_to(x, x_layout, plane, source), inside, NEUTRAL), number, KIND, POWER)
        if POWER is None:  # zero to a negative power is not zero
            value = tl.where(inside, value, 0)
        total, best_at = combine(total, best_at, value, index, KIND, argmax is not None)

    divisor = divisor_of(starts, kernel, dilation, sizes, after, number, KIND, total.dtype)
    tl.store(pointers_to(y, y_layout, plane, position), finish(total, divisor, number, KIND, POWER), mask)
    if argmax is not None:
        tl.store(pointers_to(argmax, argmax_layout, plane, position), best_at, mask)


@triton.jit
def _add_shares(
    gathered: tl.tuple,
    source: tl.tuple,
    covers: tl.tensor,
    grad: tl.tensor,
    grad_layout: tl.tuple,
    saved: tl.tensor,
    saved_layout: tl.tuple,
    inputs: tl.tuple,
    windows: tl.tuple,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
) -> tl.tuple:
    """Add what one slice of outputs sends back. Each call loops over the first axis that `source` lacks.

    `gathered` is the total and, for a maximum, the slice that it goes to. As in `unrolled`, there is only one.
    """
    covering, fields, scale_divisors, number = windows
    if len(source) < len(covering):
        first, stop, longest = covering[len(source)]
        for choice in range(longest):
            within = first + choice < stop
            inner = source + (tl.where(within, first + choice, 0),)
            gathered = _add_shares(
                gathered, inner, covers & within, grad, grad_layout, saved, saved_layout, inputs, windows, KIND, POWER
            )
    else:
        total, chosen = gathered
        plane, position, place, slice_divisor = inputs
        sizes, dilation, after = fields[0], fields[5], fields[7]
        starts, kernel = _windows(source, fields, scale_divisors)
        if KIND != "max":  # there, the argmax settles it
            for axis in tl.static_range(1, len(sizes)):
                covers &= (position[axis] - starts[axis]) % dilation[axis] == 0
        value = tl.load(pointers_to(grad, grad_layout, plane, source), covers, 0)
        kept = value
        if saved is not None:
            kept = tl.load(pointers_to(saved, saved_layout, plane, source), covers, -1 if KIND == "max" else 0)
        divisor = divisor_of(starts, kernel, dilation, sizes, after, number, KIND, total.dtype)
        part = share(value, kept, divisor, number, KIND, POWER)
        if KIND == "max" and slice_divisor is None:
            gathered = total + tl.where(kept == place, part, 0), chosen
        elif KIND == "max":  # counted from the slice before the first, so that −1 lies in no slice
            slice, its_place = divide(kept.to(place.dtype) + size_of(slice_divisor).to(place.dtype), slice_divisor)
            is_own = (its_place == place) & (slice > 0)
            gathered = tl.where(is_own, total + part, total), tl.where(is_own, slice - 1, chosen)
        else:
            gathered = total + part, chosen
    return gathered


@triton.jit
def looped_pool_backward_kernel(
    dx: tl.tensor,
    grad: tl.tensor,
    saved: tl.tensor,
    x: tl.tensor,
    number: tl.float64,
    lanes: tl.tuple,
    dx_layout: tl.tuple,
    grad_layout: tl.tuple,
    saved_layout: tl.tuple,
    x_layout: tl.tuple,
    geometry: tl.tuple,
    scale_divisors: tl.tuple,
    step_divisors: tl.tuple,
    slice_divisor: tl.tuple,
    STRIP: tl.constexpr,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One lane gathers the gradient of one place in STRIP slices, from the outputs whose windows reach over them."""
    fields = _decoded(geometry, INDEX)
    sizes, pooled, stride, span, scale, dilation, before, _ = fields
    plane, position, mask = locate(lanes, INDEX, BLOCK_LANES, BLOCK_CHANNELS)
    position = (position[0] * STRIP,) + position[1:]
    covering, place = (), tl.zeros_like(position[0])
    for axis in tl.static_range(len(sizes)):
        scaled = (position[axis] + before[axis]) * scale[axis]
        first = divide(tl.maximum(scaled - span[axis] + stride[axis], 0), step_divisors[axis])[0]
        end = scaled + scale[axis] * (1 if axis else STRIP)
        stop = tl.minimum(divide(end + stride[axis] - 1, step_divisors[axis])[0], pooled[axis])
        covering += ((first, stop, tl.max(stop - first)),)
        if axis or STRIP == 1:  # the place within a slice, or without strips the whole index
            place = place * sizes[axis] + position[axis]
    zero, totals = widen(tl.zeros((BLOCK_LANES, BLOCK_CHANNELS), dx.dtype.element_ty)), ()
    for _ in tl.static_range(STRIP):
        totals += (zero,)
    inputs, windows = (plane, position, place, slice_divisor), (covering, fields, scale_divisors, number)

    for choice in range(covering[0][2]):
        within = covering[0][0] + choice < covering[0][1]
        source, gathered = (tl.where(within, covering[0][0] + choice, 0),), (zero, tl.zeros(zero.shape, INDEX))
        part, chosen = _add_shares(
            gathered, source, mask & within, grad, grad_layout, saved, saved_layout, inputs, windows, KIND, POWER
        )
        starts, kernel = _windows(source, fields, scale_divisors)
        sums = ()
        for slice in tl.static_range(STRIP):
            if KIND == "max":
                covers = chosen == position[0] + slice if STRIP > 1 else within
            else:
                offset = position[0] + slice - starts[0]
                covers = is_inside(offset, kernel[0] * dilation[0]) & (offset % dilation[0] == 0)
            sums += (tl.where(covers, totals[slice] + part, totals[slice]),)
        totals = sums

    for slice in tl.static_range(STRIP):
        exists, total = position[0] + slice < sizes[0], totals[slice]
        own = (tl.where(exists, position[0] + slice, 0),) + position[1:]
        if x is not None:
            element = tl.load(pointers_to(x, x_layout, plane, own), mask & exists, 0)
            total = times_term_derivative(total, element, number, KIND, POWER)
        tl.store(pointers_to(dx, dx_layout, plane, own), total, mask & exists)


def _plan(
    kernel: Any,
    target: Target,
    reduction: Reduction,
    window: Window | None,
    source: Spec,
    pooled: Spec,
    **tensors: Spec | None,
) -> Plan:
    sizes, outputs = source.shape[2:], pooled.shape[2:]
    ones, zeros = (1,) * len(sizes), (0,) * len(sizes)
    if window is None:
        step, span, scale, dilation, before, after = sizes, sizes, outputs, ones, zeros, zeros
        taps: Sequence[int] = [_longest_adaptive(n, m) if m else 0 for n, m in zip(sizes, outputs, strict=True)]
    else:
        step, span, scale, dilation, before, after = window.stride, window.extent, ones, *window[2:]
        taps = [min(k, ceil_div(n, d)) for n, k, d in zip(sizes, window.kernel, dilation, strict=True)]
    padded = [n + 2 * e + s for n, e, s in zip(sizes, span, step, strict=True)] if window else sizes
    reach = max(2 * math.prod(padded), *(3 * (n + _STRIP) * m for n, m in zip(sizes, scale, strict=True)))
    across_channels = is_across_channels(source)
    forward = kernel is looped_pool_kernel
    stack = 1 if across_channels or not reduction.is_cheap else stack_height(target, source.shape[1])
    is_large = source.numel >= _LEAST_FOR_STRIPS * target.multiprocessors and not target.is_interpreter
    has_slices = len(sizes) > 1 and sizes[0] >= _STRIP and source.dtype.itemsize <= 4
    strip = _STRIP if not forward and is_large and has_slices and reduction.is_cheap else 1
    strips = 0 if forward else ceil_div(sizes[0], strip)
    grid, arguments = tiling(target, across_channels, 1, {}, reach, stack, 0, strips, **tensors)
    arguments |= reduction.arguments()
    arguments |= {
        "geometry": (
            *map(encode_sizes, (sizes, outputs, step, span, scale)),
            encode_strides(dilation),  # which spares the divisions by a dilation of 1
            *map(encode_sizes, (before, after)),
        ),
        "scale_divisors": encode_divisors(scale),
    }
    if forward:
        arguments["steps"] = encode_sizes([math.prod(taps)]), encode_divisors(taps[1:])
        arguments["NEUTRAL"] = reduction.neutral(source.dtype)
    else:
        slice_divisor = encode_divisors([math.prod(sizes[1:])])[0] if strip > 1 else None
        arguments |= {"step_divisors": encode_divisors(step), "slice_divisor": slice_divisor, "STRIP": strip}
        arguments |= register_limit(target, 255) if strip > 1 else {}
    specs = [spec for spec in tensors.values() if spec]
    variant = f"{reduction.variant} {len(specs)} tensors{' of integers' * (not source.dtype.is_floating_point)}"
    variant += ", stacked" * (stack > 1) + ", in strips" * (strip > 1)
    return Plan(kernel, grid, arguments, sum(s.bytes for s in specs), pooled.numel * math.prod(taps), variant=variant)


def _longest_adaptive(size: int, parts: int) -> int:
    """The most elements in one of `parts` adaptive windows over `size`."""
    return ceil_div(size + parts - math.gcd(size, parts), parts)


def forward_plan(
    target: Target, reduction: Reduction, window: Window | None, y: Spec, x: Spec, argmax: Spec | None
) -> Plan:
    return _plan(looped_pool_kernel, target, reduction, window, x, y, y=y, x=x, argmax=argmax)


def backward_plan(
    target: Target,
    reduction: Reduction,
    window: Window | None,
    dx: Spec,
    grad: Spec,
    saved: Spec | None,
    x: Spec | None,
) -> Plan:
    return _plan(looped_pool_backward_kernel, target, reduction, window, dx, grad, dx=dx, grad=grad, saved=saved, x=x)
