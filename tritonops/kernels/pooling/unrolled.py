"""Pooling over ordinary windows, whose geometry the compiler knows.

A lane takes a run of positions along the last axis. For each row of the window it loads what the whole run needs, in
aligned vectors, and finds each tap among those registers.
"""

from __future__ import annotations

import math
from typing import Any

import triton
import triton.language as tl

from tritonops.geometry import Ints, Window, ceil_div
from tritonops.kernels.common.indexing import constants, decode_sizes, encode_sizes, unravel_static, widen
from tritonops.kernels.common.lanes import is_across_channels, line_of, locate, run_width, stack_height, tiling
from tritonops.kernels.common.runs import load_run, store_run
from tritonops.kernels.pooling.reductions import (
    Reduction,
    combine,
    divisor_of,
    finish,
    share,
    taps_within,
    term,
    times_term_derivative,
)
from tritonops.runtime import Plan, Spec, Target, register_limit

_LONGEST_RUN = 32  # input elements that a lane holds in registers
_MOST_UNROLLED_TAPS = 27


@triton.jit
def _starts(outputs: tl.tuple, STRIDE: tl.constexpr, BEFORE: tl.constexpr) -> tl.tuple:
    starts = ()
    for axis in tl.static_range(len(outputs)):
        starts += (outputs[axis] * STRIDE[axis] - BEFORE[axis],)
    return starts


@triton.jit
def _first_tap(starts: tl.tuple, sizes: tl.tuple, KERNEL: tl.constexpr, DILATION: tl.constexpr) -> tl.tensor:
    """The first tap that lies in the input, which wins if all hold the least value; -1 if there is none."""
    tap, exists = tl.zeros_like(starts[0]), starts[0] < sizes[0]
    for axis in tl.static_range(len(starts)):
        first, stop = taps_within(starts[axis], KERNEL[axis], DILATION[axis], sizes[axis])
        tap, exists = tap * KERNEL[axis] + first, exists & (first < stop)
    return tl.where(exists, tap, -1).to(tl.int32)


@triton.jit
def _index_of(
    tap: tl.tensor, starts: tl.tuple, sizes: tl.tuple, KERNEL: tl.constexpr, DILATION: tl.constexpr
) -> tl.tensor:
    taps = unravel_static(tap, KERNEL)
    index = tl.zeros_like(starts[0])
    for axis in tl.static_range(len(starts)):
        index = index * sizes[axis] + starts[axis] + taps[axis + 1] * DILATION[axis]
    return tl.where(tap < 0, -1, index)


@triton.jit
def pool_kernel(
    y: tl.tensor,
    x: tl.tensor,
    argmax: tl.tensor,
    number: tl.float64,
    lanes: tl.tuple,
    y_layout: tl.tuple,
    x_layout: tl.tuple,
    argmax_layout: tl.tuple,
    input_sizes: tl.tuple,
    output_sizes: tl.tuple,
    KERNEL: tl.tuple,
    STRIDE: tl.tuple,
    DILATION: tl.tuple,
    BEFORE: tl.tuple,
    AFTER: tl.tuple,
    ROWS: tl.tuple,
    ROW_COUNT: tl.constexpr,
    UNROLL: tl.constexpr,
    RUN: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    NEUTRAL: tl.constexpr,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One lane makes RUN outputs, from inputs FIRST up to STOP of each row, counted from its first output's place."""
    LAST: tl.constexpr = len(input_sizes) - 1
    sizes, width = decode_sizes(input_sizes, INDEX), decode_sizes(output_sizes, INDEX)[LAST]
    plane, position, mask = locate(lanes, INDEX, BLOCK_LANES, BLOCK_CHANNELS)
    outer, origin = position[:LAST], position[LAST] * RUN
    nothing = term(tl.full((BLOCK_LANES, BLOCK_CHANNELS), NEUTRAL, x.dtype.element_ty), number, KIND, POWER)
    starts, totals, taps = (), (), ()
    for output in tl.static_range(RUN):
        starts += (_starts(outer + (origin + output,), STRIDE, BEFORE),)
        totals += (nothing,)
        taps += (tl.broadcast_to(_first_tap(starts[output], sizes, KERNEL, DILATION), nothing.shape),)

    for row in tl.range(ROW_COUNT, loop_unroll_factor=UNROLL):
        source, inside, row_taps = (), mask, unravel_static(row, ROWS)
        for axis in tl.static_range(LAST):
            coordinate = starts[0][axis] + row_taps[axis + 1] * DILATION[axis]
            exists = (coordinate >= 0) & (coordinate < sizes[axis])
            source, inside = source + (tl.where(exists, coordinate, 0),), inside & exists
        line = line_of(x, x_layout, plane, source, inside, sizes[LAST])
        values = load_run(line, origin * STRIDE[LAST], NEUTRAL, FIRST, STOP, x_layout.WIDTH)
        new_totals, new_taps = (), ()
        for output in tl.static_range(RUN):
            total, best_at = totals[output], taps[output]
            for tap in tl.static_range(KERNEL[LAST]):
                value = term(values[output * STRIDE[LAST] + tap * DILATION[LAST]], number, KIND, POWER)
                total, best_at = combine(total, best_at, value, row * KERNEL[LAST] + tap, KIND, argmax is not None)
            new_totals, new_taps = new_totals + (total,), new_taps + (best_at,)
        totals, taps = new_totals, new_taps

    results, labels = (), ()
    for output in tl.static_range(RUN):
        divisor = divisor_of(starts[output], KERNEL, DILATION, sizes, AFTER, number, KIND, nothing.dtype)
        results += (finish(totals[output], divisor, number, KIND, POWER),)
    store_run(line_of(y, y_layout, plane, outer, mask, width), origin, results, y_layout.WIDTH)
    if argmax is not None:
        for output in tl.static_range(RUN):
            if argmax.dtype.element_ty == tl.uint8:
                labels += (taps[output],)
            else:
                labels += (_index_of(taps[output], starts[output], sizes, KERNEL, DILATION),)
        store_run(line_of(argmax, argmax_layout, plane, outer, mask, width), origin, labels, argmax_layout.WIDTH)


@triton.jit
def _covering_row(
    position: tl.tuple,
    choice: tl.tuple,
    output_sizes: tl.tuple,
    mask: tl.tensor,
    KERNEL: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    BEFORE: tl.constexpr,
) -> tl.tuple:
    """One of the outputs whose windows may cover `position` on the outer axes, whether it does, and with which row."""
    outputs, row = (), choice[0] * 0
    for axis in tl.static_range(len(position)):
        padded, tap = position[axis] + BEFORE[axis], choice[axis + 1]
        if DILATION[axis] == 1:  # only every STRIDE-th tap can land here
            tap = padded % STRIDE[axis] + tap * STRIDE[axis]
        start = padded - tap * DILATION[axis]
        output = start // STRIDE[axis]
        covers = (tap < KERNEL[axis]) & (start >= 0) & (start % STRIDE[axis] == 0) & (output < output_sizes[axis])
        outputs, mask, row = outputs + (tl.where(covers, output, 0),), mask & covers, row * KERNEL[axis] + tap
    return outputs, mask, row


@triton.jit
def _gather(
    total: tl.tensor,
    shares: tl.tuple,
    argmax: tl.tuple,
    label: tl.tensor,
    START: tl.constexpr,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Add the share of the window that starts at START, if one does. A maximum sends it to its argmax alone."""
    if START % STRIDE == 0:
        OUTPUT: tl.constexpr = START // STRIDE - FIRST
        total += tl.where(argmax[OUTPUT] == label, shares[OUTPUT], 0) if KIND == "max" else shares[OUTPUT]
    return total


@triton.jit
def pool_backward_kernel(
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
    input_sizes: tl.tuple,
    output_sizes: tl.tuple,
    KERNEL: tl.tuple,
    STRIDE: tl.tuple,
    DILATION: tl.tuple,
    BEFORE: tl.tuple,
    AFTER: tl.tuple,
    ROWS: tl.tuple,
    ROW_COUNT: tl.constexpr,
    UNROLL: tl.constexpr,
    RUN: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One lane gathers the gradients of RUN inputs, from outputs FIRST up to STOP of each row that covers them.

    The stride divides RUN, so which tap of which output meets which input is the same for all lanes.
    """
    LAST: tl.constexpr = len(input_sizes) - 1
    sizes, pooled = decode_sizes(input_sizes, INDEX), decode_sizes(output_sizes, INDEX)
    plane, position, mask = locate(lanes, INDEX, BLOCK_LANES, BLOCK_CHANNELS)
    outer, origin, first_output = position[:LAST], position[LAST] * RUN, position[LAST] * (RUN // STRIDE[LAST])
    zero = widen(tl.zeros((BLOCK_LANES, BLOCK_CHANNELS), dx.dtype.element_ty))
    index = tl.zeros_like(origin)
    for axis in tl.static_range(LAST):
        index = (index + outer[axis]) * sizes[axis + 1]
    totals = ()
    for _ in tl.static_range(RUN):
        totals += (zero,)

    for choice in tl.range(ROW_COUNT, loop_unroll_factor=UNROLL):
        choices = unravel_static(choice, ROWS)
        source, covers, row = _covering_row(outer, choices, pooled, mask, KERNEL, STRIDE, DILATION, BEFORE)
        line = line_of(grad, grad_layout, plane, source, covers, pooled[LAST])
        grads = load_run(line, first_output, 0, FIRST, STOP, grad_layout.WIDTH)
        kept = grads
        if saved is not None:
            line = line_of(saved, saved_layout, plane, source, covers, pooled[LAST])
            kept = load_run(line, first_output, 0, FIRST, STOP, saved_layout.WIDTH)
        shares = ()
        for output in tl.static_range(STOP - FIRST):
            starts = _starts(source + (first_output + FIRST + output,), STRIDE, BEFORE)
            divisor = divisor_of(starts, KERNEL, DILATION, sizes, AFTER, number, KIND, zero.dtype)
            shares += (share(grads[output], kept[output], divisor, number, KIND, POWER),)
        new_totals = ()
        for element in tl.static_range(RUN):
            total = totals[element]
            for tap in tl.static_range(KERNEL[LAST]):
                if KIND == "max" and saved.dtype.element_ty == tl.uint8:
                    label = (row * KERNEL[LAST] + tap).to(tl.uint8)
                else:
                    label = index + origin + element
                total = _gather(
                    total, shares, kept, label, element + BEFORE[LAST] - tap * DILATION[LAST], STRIDE[LAST], FIRST, KIND
                )
            new_totals += (total,)
        totals = new_totals

    if x is not None:
        values = load_run(line_of(x, x_layout, plane, outer, mask, sizes[LAST]), origin, 0, 0, RUN, x_layout.WIDTH)
        new_totals = ()
        for element in tl.static_range(RUN):
            new_totals += (times_term_derivative(totals[element], values[element], number, KIND, POWER),)
        totals = new_totals
    store_run(line_of(dx, dx_layout, plane, outer, mask, sizes[LAST]), origin, totals, dx_layout.WIDTH)


def _plan(
    kernel: Any,
    target: Target,
    reduction: Reduction,
    window: Window,
    inputs: dict[str, Spec | None],
    outputs: dict[str, Spec | None],
) -> Plan:
    """`inputs` have the input's shape and `outputs` the output's; the first of each is never None."""
    forward = kernel is pool_kernel
    tensors = outputs | inputs if forward else inputs | outputs
    specs = {name: spec for name, spec in tensors.items() if spec}
    source, pooled = specs[next(iter(inputs))], specs[next(iter(outputs))]
    across_channels = is_across_channels(source)
    stride, before, extent = window.stride[-1], window.before[-1], window.extent[-1]

    is_narrow = not across_channels and run_width(source) <= 2
    taps = math.prod(window.kernel)
    held = max(taps if taps <= _MOST_UNROLLED_TAPS else 0, 2 * extent, 2 * stride)
    held *= 2 if reduction.kind == "max" and stride == 1 else 1  # with a tap for each
    stack = stack_height(target, source.shape[1], held) if is_narrow else 1

    # The run is the shortest that holds whole vectors of every tensor. Vectors shrink until it fits in registers.
    widest = 1 if across_channels or stack > 1 or target.is_interpreter else 16 // source.dtype.itemsize
    while True:
        widths = {name: min(run_width(spec), widest) for name, spec in specs.items()}
        span = math.lcm(*(width * (stride if name in outputs else 1) for name, width in widths.items()))
        if span <= _LONGEST_RUN:
            break
        widest //= 2
    if not target.is_interpreter and (across_channels or (stack > 1 and stride == 1)):
        span = 2 * span if forward or span <= 2 else span
    rows: Ints = window.kernel[:-1]
    if forward:
        run, first, stop = span // stride, -before, span - stride + extent - before
    else:
        run, first, stop = span, ceil_div(before - extent + 1, stride), (span - 1 + before) // stride + 1
        rows = tuple(ceil_div(k, s) if d == 1 else k for k, s, d in zip(rows, *window[1:3], strict=False))

    padded = math.prod(
        n + e + s + _LONGEST_RUN for n, e, s in zip(source.shape[2:], window.extent, window.stride, strict=True)
    )
    grid, arguments = tiling(target, across_channels, run, widths, padded, stack, **tensors)
    arguments |= reduction.arguments() | {name.upper(): constants(value) for name, value in window._asdict().items()}
    arguments |= {
        "input_sizes": encode_sizes(source.shape[2:]),
        "output_sizes": encode_sizes(pooled.shape[2:]),
        "ROWS": constants(rows or (1,)),
        "ROW_COUNT": math.prod(rows),
        "UNROLL": math.prod(rows) if math.prod(rows) * window.kernel[-1] <= _MOST_UNROLLED_TAPS else 1,
        "RUN": run,
        "FIRST": first,
        "STOP": stop,
    }
    if stack > 1 and held > 32:
        arguments |= register_limit(target, 255)
    if forward:
        arguments["NEUTRAL"] = reduction.neutral(source.dtype)
    form = "channels" if across_channels else "runs" if max(widths.values()) > 1 else "elements"
    form += ", stacked" * (stack > 1)
    kinds = " ".join(str(spec.dtype) for spec in specs.values() if not spec.dtype.is_floating_point)
    moved = sum(spec.bytes for spec in specs.values())
    flops = pooled.numel * taps
    return Plan(kernel, grid, arguments, moved, flops, variant=f"{reduction.variant} {form} {kinds}")


def forward_plan(target: Target, reduction: Reduction, window: Window, y: Spec, x: Spec, argmax: Spec | None) -> Plan:
    return _plan(pool_kernel, target, reduction, window, {"x": x}, {"y": y, "argmax": argmax})


def backward_plan(
    target: Target, reduction: Reduction, window: Window, dx: Spec, grad: Spec, saved: Spec | None, x: Spec | None
) -> Plan:
    return _plan(pool_backward_kernel, target, reduction, window, {"dx": dx, "x": x}, {"grad": grad, "saved": saved})
