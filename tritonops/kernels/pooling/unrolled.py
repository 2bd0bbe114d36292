"""Pooling over ordinary windows, whose geometry the compiler knows.

A lane takes a run of positions along the last axis. For each row of the window it loads what the whole run needs, in
aligned vectors, and finds each tap among those registers.

A *slice* is one position along the first axis, such as a row of an image. Pools are separable, so where windows
overlap, a lane walks a strip of slices and pools each slice once. A 5×5 window then takes 8 steps in place of 24.
A pool that does not walk gets a first axis of size 1.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonops.geometry import Ints, Window
from tritonops.kernels.common.indexing import decode_sizes, is_inside, unravel_static, widen
from tritonops.kernels.common.lanes import line_of, locate
from tritonops.kernels.common.runs import load_run, store_run
from tritonops.kernels.pooling.reductions import (
    combine,
    divisor_of,
    finish,
    share,
    taps_within,
    term,
    times_term_derivative,
)


class Run(NamedTuple):
    """What a lane does in one slice."""

    LENGTH: int  # the results that it makes
    FIRST: int  # it reads FIRST up to STOP of each row, counted from its first result's place
    STOP: int
    ROWS: Ints  # how many rows it reads, along each axis but the last
    ROW_COUNT: int
    UNROLL: int
    TAPS: int  # of a window, in one slice
    TURNED: bool  # a channels-last input has a channels-first result


@triton.jit
def _repeated(value: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def _opaque(values: tl.tuple, LEVELS: tl.constexpr) -> tl.tuple:
    """Pass nested tuples of 32-bit values through empty assembly, which costs nothing.

    Triton 3.8's vectorizer can abort the process where it follows one held value into the next around a loop.
    """
    hidden = ()
    for entry in tl.static_range(len(values)):
        if LEVELS > 1:
            hidden += (_opaque(values[entry], LEVELS - 1),)
        else:
            hidden += (tl.inline_asm_elementwise("", "=r,0", [values[entry]], values[entry].dtype, True, 1),)
    return hidden


@triton.jit
def _starts(outputs: tl.tuple, window: Window) -> tl.tuple:
    starts = ()
    for axis in tl.static_range(len(outputs)):
        starts += (outputs[axis] * window.stride[axis] - window.before[axis],)
    return starts


@triton.jit
def _divisor(
    starts: tl.tuple, sizes: tl.tuple, window: Window, number: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    return divisor_of(starts, window.kernel, window.dilation, sizes, window.after, number, KIND, DTYPE)


@triton.jit
def _first_tap(starts: tl.tuple, sizes: tl.tuple, window: Window) -> tl.tensor:
    """The first tap that lies in the input, which wins if all hold the least value; -1 if there is none."""
    tap, exists = tl.zeros_like(starts[0]), starts[0] < sizes[0]
    for axis in tl.static_range(len(starts)):
        first, stop = taps_within(starts[axis], window.kernel[axis], window.dilation[axis], sizes[axis])
        tap, exists = tap * window.kernel[axis] + first, exists & (first < stop)
    return tl.where(exists, tap, -1).to(tl.int32)


@triton.jit
def _index_of(tap: tl.tensor, starts: tl.tuple, sizes: tl.tuple, window: Window) -> tl.tensor:
    taps = unravel_static(tap, window.kernel)
    index = tl.zeros_like(starts[0])
    for axis in tl.static_range(len(starts)):
        index = index * sizes[axis] + starts[axis] + taps[axis + 1] * window.dilation[axis]
    return tl.where(tap < 0, -1, index)


@triton.jit
def _pool_row(
    values: tl.tuple,
    row: tl.tensor,
    window: Window,
    number: tl.tensor,
    RUN: tl.constexpr,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
) -> tl.tuple:
    """For each of RUN outputs, the total of one row of its window, and the tap that a maximum came from.

    A maximum works outwards from every (SIZE − 1)-th place. Neighbouring windows then have steps in common, which the
    compiler does once (van Herk, 1992). A sum keeps one order, so that equal windows give equal bits.
    """
    LAST: tl.constexpr = len(window.kernel) - 1
    SIZE: tl.constexpr = window.kernel[LAST]
    STRIDE: tl.constexpr = window.stride[LAST]
    DILATION: tl.constexpr = window.dilation[LAST]
    places, pooled = (), ()
    for place in tl.static_range(len(values)):
        places += ((term(values[place], number, KIND, POWER), tl.full(values[0].shape, place // DILATION, tl.int32)),)
    for output in tl.static_range(RUN):
        taps = places[output * STRIDE : output * STRIDE + SIZE * DILATION : DILATION]
        total, label = _outwards(taps, _cut(output * STRIDE // DILATION, SIZE, KIND), KIND)
        pooled += ((total, label + (row * SIZE - output * STRIDE // DILATION)),)
    return pooled


@triton.constexpr_function
def _cut(first: int, size: int, kind: str) -> int:
    return size - 1 - first % (size - 1) if kind == "max" and size > 1 else 0


@triton.jit
def _outwards(taps: tl.tuple, CUT: tl.constexpr, KIND: tl.constexpr) -> tl.tuple:
    """Combine pairs of a term and its label: those from CUT forwards, those before it backwards, and then the two."""
    pooled = taps[CUT]
    for tap in tl.static_range(CUT + 1, len(taps)):
        pooled = combine(pooled[0], pooled[1], taps[tap][0], taps[tap][1], KIND, True)
    if CUT > 0:
        earlier = taps[CUT - 1]
        for tap in tl.static_range(CUT - 2, -1, -1):
            earlier = combine(taps[tap][0], taps[tap][1], earlier[0], earlier[1], KIND, True)
        pooled = combine(earlier[0], earlier[1], pooled[0], pooled[1], KIND, True)
    return pooled


@triton.jit
def _merge(pooled: tl.tuple, later: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    merged = ()
    for output in tl.static_range(len(pooled)):
        merged += (combine(pooled[output][0], pooled[output][1], later[output][0], later[output][1], KIND, True),)
    return merged


@triton.jit
def _store(line: tl.tuple, origin: tl.tensor, values: tl.tuple, WIDTH: tl.constexpr, TURNED: tl.constexpr) -> None:
    """`store_run`. If memory runs along the lanes, the tile is TURNED and flattened, so that the threads do too."""
    if TURNED:
        pointers, mask, size, stride = line
        for output in tl.static_range(len(values)):
            exists = mask & (origin + output < size)
            places = pointers + tl.where(origin + output < size, origin + output, 0) * stride
            tl.store(tl.ravel(places.T), tl.ravel(values[output].T), tl.ravel(exists.T))
    else:
        store_run(line, origin, values, WIDTH)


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
    strip: tl.tuple,
    window: Window,
    run: Run,
    NEUTRAL: tl.constexpr,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One lane makes a run of outputs in each of a strip of slices. `held` has the windows that are not done.

    Until the store, taps count from the strip's first slice.
    """
    LAST: tl.constexpr = len(input_sizes) - 1
    DEPTH: tl.constexpr = window.kernel[0]
    STEP: tl.constexpr = window.stride[0]
    LEAD: tl.constexpr = (DEPTH - 1) // STEP  # the steps of a window before its last
    sizes, pooled = decode_sizes(input_sizes, INDEX), decode_sizes(output_sizes, INDEX)
    steps = decode_sizes(strip, tl.int32)[0] if DEPTH > 1 else 1
    plane, position, mask = locate(lanes, INDEX, BLOCK_LANES, BLOCK_CHANNELS)
    begin, origin = position[0] * steps, position[LAST] * run.LENGTH
    corner = _starts((begin,) + position[1:LAST], window)
    nothing = term(tl.full(mask.shape, NEUTRAL, x.dtype.element_ty), number, KIND, POWER)
    empty = _repeated((nothing, tl.zeros(mask.shape, tl.int32)), run.LENGTH)
    held = _repeated(empty, LEAD)

    for step in range(-LEAD, steps):
        whole, opened = empty, empty  # all of this step's slices, and those of the window that begins in it
        for depth in tl.static_range(DEPTH - STEP, DEPTH):
            slice, rows = step * STEP + depth, empty
            for row in tl.range(run.ROW_COUNT, loop_unroll_factor=run.UNROLL):
                source, inside, taps = (), mask, unravel_static(row, run.ROWS)
                for axis in tl.static_range(LAST):
                    coordinate = corner[axis] + (taps[axis + 1] * window.dilation[axis] if axis else slice)
                    within = is_inside(coordinate, sizes[axis])
                    source, inside = source + (tl.where(within, coordinate, 0),), inside & within
                line = line_of(x, x_layout, plane, source, inside, sizes[LAST])
                values = load_run(line, origin * window.stride[LAST], NEUTRAL, run.FIRST, run.STOP, x_layout.WIDTH)
                latest = _pool_row(values, slice * run.ROW_COUNT + row, window, number, run.LENGTH, KIND, POWER)
                rows = latest if run.ROW_COUNT == 1 else _merge(rows, latest, KIND)
            whole = _merge(whole, rows, KIND) if depth > DEPTH - STEP else rows
            opened = _merge(opened, rows, KIND) if depth > LEAD * STEP else rows
        windows = ()
        for earlier in tl.static_range(LEAD):
            windows += (_merge(held[earlier], whole, KIND),)
        windows += (opened,)
        totals, held = windows[0], _opaque(windows[1:], 3)
        if step >= 0:
            outer, results, labels = (begin + step,) + position[1:LAST], (), ()
            for output in tl.static_range(run.LENGTH):
                starts = _starts(outer + (origin + output,), window)
                total, tap = totals[output]
                divisor = _divisor(starts, sizes, window, number, KIND, total.dtype)
                results += (finish(total if KIND == "max" else nothing + total, divisor, number, KIND, POWER),)
                if argmax is not None:
                    tap -= step * (STEP * run.TAPS)
                    tap = tl.where(total == nothing, _first_tap(starts, sizes, window), tap)
                    if argmax.dtype.element_ty != tl.uint8:
                        tap = _index_of(tap, starts, sizes, window)
                    labels += (tap,)
            exists = mask & (outer[0] < pooled[0])
            line = line_of(y, y_layout, plane, outer, exists, pooled[LAST])
            _store(line, origin, results, y_layout.WIDTH, run.TURNED)
            if argmax is not None:
                line = line_of(argmax, argmax_layout, plane, outer, exists, pooled[LAST])
                _store(line, origin, labels, argmax_layout.WIDTH, run.TURNED)


@triton.jit
def _covering_row(
    position: tl.tuple, choice: tl.tuple, output_sizes: tl.tuple, mask: tl.tensor, window: Window
) -> tl.tuple:
    """One of a slice's rows of outputs whose windows may cover `position`, whether it does, and with which row."""
    outputs, row = (), choice[0] * 0
    for axis in tl.static_range(1, len(position) - 1):
        padded, tap = position[axis] + window.before[axis], choice[axis + 1]
        if window.dilation[axis] == 1:  # only every stride-th tap can land here
            tap = padded % window.stride[axis] + tap * window.stride[axis]
        start = padded - tap * window.dilation[axis]
        output = start // window.stride[axis]
        covers = (tap < window.kernel[axis]) & (start >= 0) & (start % window.stride[axis] == 0)
        covers &= output < output_sizes[axis]
        outputs, mask, row = outputs + (tl.where(covers, output, 0),), mask & covers, row * window.kernel[axis] + tap
    return outputs, mask, row


@triton.jit
def _gather(
    gathered: tl.tuple,
    shares: tl.tuple,
    label: tl.tensor,
    START: tl.constexpr,
    window: Window,
    FIRST: tl.constexpr,
    KIND: tl.constexpr,
) -> tl.tuple:
    """Add the share of the window that starts at START, if one does. A maximum sends it to its argmax alone."""
    LAST: tl.constexpr = len(window.kernel) - 1
    total, depth = gathered
    if (START + window.before[LAST]) % window.stride[LAST] == 0:
        part, its_depth, its_label = shares[(START + window.before[LAST]) // window.stride[LAST] - FIRST]
        if KIND == "max":
            chosen = its_label == label
            total, depth = tl.where(chosen, total + part, total), tl.where(chosen, its_depth, depth)
        else:
            total += part
    return total, depth


@triton.jit
def _share_out(
    held: tl.tuple, zeros: tl.tuple, gathered: tl.tuple, window: Window, COUNT: tl.constexpr, CHOOSES: tl.constexpr
) -> tl.tuple:
    """The totals of COUNT slices, of which the first are `held`, after those under the window have got `gathered`."""
    slices = ()
    for offset in tl.static_range(COUNT):
        totals = held[offset] if offset < len(held) else zeros
        if offset % window.dilation[0] == 0 and offset // window.dilation[0] < window.kernel[0]:
            sums = ()
            for element in tl.static_range(len(zeros)):
                part, depth = gathered[element]
                total = totals[element] + part if offset < len(held) else part
                sums += (tl.where(depth == offset // window.dilation[0], total, totals[element]) if CHOOSES else total,)
            totals = sums
        slices += (totals,)
    return slices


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
    strip: tl.tuple,
    window: Window,
    run: Run,
    KIND: tl.constexpr,
    POWER: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One lane gathers the gradients of a run of inputs in a strip of slices. `held` has the slices that are not done.

    Each step gathers one slice of outputs, and shares the sums out along the first axis. That serves maxima too. If two
    of those windows chose the same place within a slice, each saw both choices, so they chose the same *depth* as well.
    The stride divides the run, so which tap of which output meets which input is the same for all lanes.
    """
    LAST: tl.constexpr = len(input_sizes) - 1
    DEPTH: tl.constexpr = window.kernel[0]
    STEP: tl.constexpr = window.stride[0]
    STRIDE: tl.constexpr = window.stride[LAST]
    LEAD: tl.constexpr = (DEPTH - 1) * window.dilation[0] // STEP  # the earlier steps that reach into a step's slices
    BY_TAP: tl.constexpr = KIND == "max" and saved.dtype.element_ty == tl.uint8
    sizes, pooled = decode_sizes(input_sizes, INDEX), decode_sizes(output_sizes, INDEX)
    steps = decode_sizes(strip, tl.int32)[0] if DEPTH > 1 else 1
    plane, position, mask = locate(lanes, INDEX, BLOCK_LANES, BLOCK_CHANNELS)
    origin, first_output = position[LAST] * run.LENGTH, position[LAST] * (run.LENGTH // STRIDE)
    index = tl.zeros_like(origin)
    for axis in tl.static_range(1, LAST):
        index = (index + position[axis]) * sizes[axis + 1]
    zero = widen(tl.zeros(mask.shape, dx.dtype.element_ty))
    zeros, nothing = _repeated(zero, run.LENGTH), _repeated((zero, tl.zeros(mask.shape, tl.int32)), run.LENGTH)
    held = _repeated(zeros, LEAD * STEP)

    for step in range(-LEAD, steps):
        slice = position[0] * steps + window.before[0] // STEP + step
        exists, gathered = is_inside(slice, pooled[0]), nothing
        for choice in tl.range(run.ROW_COUNT, loop_unroll_factor=run.UNROLL):
            choices = unravel_static(choice, run.ROWS)
            source, covers, row = _covering_row(position, choices, pooled, mask & exists, window)
            source = (tl.where(exists, slice, 0),) + source
            line = line_of(grad, grad_layout, plane, source, covers, pooled[LAST])
            grads = load_run(line, first_output, 0, run.FIRST, run.STOP, grad_layout.WIDTH)
            kept = grads
            if saved is not None:  # a missing output has tap 0, which comes first, so its depth replaces no other
                line = line_of(saved, saved_layout, plane, source, covers, pooled[LAST])
                kept = load_run(line, first_output, 0, run.FIRST, run.STOP, saved_layout.WIDTH)
            shares = ()
            for output in tl.static_range(run.STOP - run.FIRST):
                starts = _starts(source + (first_output + run.FIRST + output,), window)
                divisor = _divisor(starts, sizes, window, number, KIND, zero.dtype)
                depth, label = nothing[0][1], kept[output]
                if BY_TAP and DEPTH > 1:
                    depth = label.to(tl.int32) * (65535 // run.TAPS + 1) >> 16  # the quotient, for any byte
                    label = label.to(tl.int32) - depth * run.TAPS
                shares += ((share(grads[output], kept[output], divisor, number, KIND, POWER), depth, label),)
            sums = ()
            for element in tl.static_range(run.LENGTH):
                own, place = gathered[element], index + origin + element
                for tap in tl.static_range(window.kernel[LAST]):
                    wanted = (row * window.kernel[LAST] + tap).to(shares[0][2].dtype) if BY_TAP else place
                    own = _gather(own, shares, wanted, element - tap * window.dilation[LAST], window, run.FIRST, KIND)
                sums += (own,)
            gathered = sums

        slices = _share_out(held, zeros, gathered, window, (LEAD + 1) * STEP, KIND == "max" and DEPTH > 1)
        held = _opaque(slices[STEP:], 2)
        if step >= 0:
            for offset in tl.static_range(STEP):
                done = slice * STEP + offset - window.before[0]
                within, totals = is_inside(done, sizes[0]), slices[offset]
                outer = (tl.where(within, done, 0),) + position[1:LAST]
                if x is not None:
                    line = line_of(x, x_layout, plane, outer, mask & within, sizes[LAST])
                    values, totals = load_run(line, origin, 0, 0, run.LENGTH, x_layout.WIDTH), ()
                    for element in tl.static_range(run.LENGTH):
                        total = slices[offset][element]
                        totals += (times_term_derivative(total, values[element], number, KIND, POWER),)
                line = line_of(dx, dx_layout, plane, outer, mask & within, sizes[LAST])
                store_run(line, origin, totals, dx_layout.WIDTH)
