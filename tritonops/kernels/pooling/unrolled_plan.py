"""The plans of the kernels in `unrolled`: how long a lane's run and strip are, and how many channels a thread has."""

from __future__ import annotations

import functools
import math

import torch

from tritonops.geometry import Ints, Window, ceil_div, next_power_of_2
from tritonops.kernels.common.indexing import constants, encode_sizes
from tritonops.kernels.common.lanes import is_across_channels, run_width, stack_height, tiling
from tritonops.kernels.common.views import with_axis
from tritonops.kernels.pooling.reductions import Reduction
from tritonops.kernels.pooling.unrolled import Run, pool_backward_kernel, pool_kernel
from tritonops.runtime import Plan, Spec, Target, register_limit

Tensors = dict[str, Spec | None]

_LONGEST_RUN = 32  # input elements that a lane holds in registers
_MOST_UNROLLED_TAPS = 27
_MOST_HELD = 144  # registers of a thread that walks
_SHORTEST_STRIP, _LONGEST_STRIP = 4, 32  # a shorter one saves too little to pay for its first, idle steps
_LEAST_PROGRAMS = 4  # for each multiprocessor; strips are shorter where there would be fewer


def _span(stride: int, widest: int, specs: dict[str, Spec], outputs: Tensors) -> tuple[int, dict[str, int]]:
    """The inputs under the shortest run that holds whole vectors of every tensor, and those vectors' widths."""
    while True:
        widths = {name: min(run_width(spec), widest) for name, spec in specs.items()}
        span = math.lcm(*(width * (stride if name in outputs else 1) for name, width in widths.items()))
        if span <= _LONGEST_RUN:
            return span, widths
        widest //= 2


def _held(window: Window, span: int, forward: bool, with_taps: bool) -> int:
    """The registers that a walking thread needs for each channel: its slices, and what it loads of one row."""
    stride, loaded = window.stride[-1], span + window.extent[-1] - 1
    if forward:
        return window.kernel[0] * span // stride * (2 if with_taps else 1) + loaded
    slices = ceil_div(window.extent[0], window.stride[0]) * window.stride[0]
    return slices * span + loaded // stride * (3 if with_taps else 1)


def _plan(target: Target, reduction: Reduction, window: Window, inputs: Tensors, outputs: Tensors, walks: bool) -> Plan:
    """`inputs` have the input's shape and `outputs` the output's; the first of each is never None."""
    without_walking = functools.partial(_plan, target, reduction, window, inputs, outputs, walks=False)
    forward = "y" in outputs
    tensors = outputs | inputs if forward else inputs | outputs
    across_channels = is_across_channels(next(filter(None, inputs.values())))
    if not walks:
        window = Window(*((unit, *field) for unit, field in zip((1, 1, 1, 0, 0), window, strict=True)))
        tensors = {name: spec and with_axis(spec, 2, 1) for name, spec in tensors.items()}
    specs = {name: spec for name, spec in tensors.items() if spec}
    source, pooled = specs[next(iter(inputs))], specs[next(iter(outputs))]
    stride, before, extent = window.stride[-1], window.before[-1], window.extent[-1]
    integers = [str(spec.dtype) for spec in specs.values() if not spec.dtype.is_floating_point]
    is_narrow, taps = not across_channels and run_width(source) <= 2, math.prod(window.kernel)
    widest = 1 if across_channels or target.is_interpreter else 16 // source.dtype.itemsize

    if walks:  # A wider window gets a longer run, and a thread as many channels as its registers then hold.
        least = (4 if extent > (5 if across_channels else 3) else 2) * (stride if forward else 1)
        with_taps = reduction.kind == "max" and len(specs) > 2
        held = _held(window, math.lcm(least, stride), forward, with_taps)
        per_thread = min(next_power_of_2(_MOST_HELD // (held if across_channels else 2 * held) + 1) // 2, 8) or 1
        stack = math.gcd(source.shape[1], per_thread) if is_narrow else 1
        span, widths = _span(stride, 1 if stack > 1 else min(widest, least * per_thread), specs, outputs)
        span = math.lcm(span, least)
        if _held(window, span, forward, with_taps) > _MOST_HELD:
            return without_walking()
        per_thread, is_crowded = per_thread if across_channels else stack, True
    else:
        held = max(taps if taps <= _MOST_UNROLLED_TAPS else 0, 2 * extent, 2 * stride)
        held *= 2 if reduction.kind == "max" and stride == 1 else 1  # with a tap for each
        stack = stack_height(target, source.shape[1], held) if is_narrow else 1
        span, widths = _span(stride, 1 if stack > 1 else widest, specs, outputs)
        if not target.is_interpreter and (across_channels or (stack > 1 and stride == 1)):
            span = 2 * span if forward or span <= 2 else span
        per_thread, is_crowded = 0, stack > 1 and max(held, taps) > 18

    rows: Ints = (1, *window.kernel[1:-1])
    if forward:
        run, first, stop = span // stride, -before, span - stride + extent - before
        steps = pooled.shape[2]
    else:
        run, first, stop = span, ceil_div(before - extent + 1, stride), (span - 1 + before) // stride + 1
        rows = tuple(ceil_div(k, s) if d == 1 else k for k, s, d in zip(rows, *window[1:3], strict=False))
        steps = ceil_div(source.shape[2] + window.before[0] % window.stride[0], window.stride[0])
    margins = zip(source.shape[2:], window.extent, window.stride, strict=True)
    reach = math.prod(n + e + s + _LONGEST_RUN for n, e, s in margins if n * e * s > 1) + _LONGEST_RUN
    tiled = functools.partial(tiling, target, across_channels, run, widths, reach, stack, per_thread, **tensors)
    strip = 1
    if walks:
        (programs,), _ = tiled(1)
        strips = max(ceil_div(_LEAST_PROGRAMS * target.multiprocessors, programs), ceil_div(steps, _LONGEST_STRIP))
        strip = ceil_div(steps, strips)
        if strip < _SHORTEST_STRIP:
            return without_walking()

    grid, arguments = tiled(ceil_div(steps, strip))
    count, is_turned = math.prod(rows), forward and across_channels and pooled.strides[1] > pooled.strides[-1]
    is_turned &= target.backend == "cuda"  # the AMD backend cannot transpose pointers
    unroll = count if count * window.kernel[-1] <= _MOST_UNROLLED_TAPS else 1
    arguments |= reduction.arguments() | {
        "input_sizes": encode_sizes(source.shape[2:]),
        "output_sizes": encode_sizes(pooled.shape[2:]),
        "strip": encode_sizes([strip]),
        "window": constants(window),
        "run": constants(Run(run, first, stop, rows, count, unroll, math.prod(window.kernel[1:]), is_turned)),
    }
    if is_crowded:
        arguments |= register_limit(target, 255)
    if forward:
        arguments["NEUTRAL"] = reduction.neutral(source.dtype)
    form = "channels" if across_channels else "runs" if max(widths.values()) > 1 else "elements"
    form += ", stacked" * (stack > 1) + ", walking" * walks + ", turned" * is_turned
    kernel, moved = pool_kernel if forward else pool_backward_kernel, sum(spec.bytes for spec in specs.values())
    variant = f"{reduction.variant} {form} {' '.join(integers)}"
    return Plan(kernel, grid, arguments, moved, pooled.numel * taps, variant=variant)


def _may_walk(target: Target, window: Window, dtype: torch.dtype) -> bool:
    """What a lane holds passes through PTX in 32-bit registers."""
    fits = target.backend == "cuda" and dtype.is_floating_point and dtype.itemsize <= 4
    return fits and len(window.kernel) > 1 and window.kernel[0] > 1


def forward_plan(target: Target, reduction: Reduction, window: Window, y: Spec, x: Spec, argmax: Spec | None) -> Plan:
    """It walks if each slice lies under two windows or more."""
    walks = _may_walk(target, window, x.dtype) and window.dilation[0] == 1 and window.kernel[0] >= 2 * window.stride[0]
    return _plan(target, reduction, window, {"x": x}, {"y": y, "argmax": argmax}, walks)


def backward_plan(
    target: Target, reduction: Reduction, window: Window, dx: Spec, grad: Spec, saved: Spec | None, x: Spec | None
) -> Plan:
    """It walks if windows overlap or have many axes.

    It does not where a dilation would leave held slices unchanged in a step, or where the argmax is an index.
    """
    walks = _may_walk(target, window, dx.dtype) and (window.kernel[0] > window.stride[0] or len(window.kernel) > 2)
    walks = walks and window.stride[0] % window.dilation[0] == 0 and not (saved and saved.dtype == torch.int64)
    return _plan(target, reduction, window, {"dx": dx, "x": x}, {"grad": grad, "saved": saved}, walks)
