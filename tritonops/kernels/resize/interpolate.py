"""Nearest and linear interpolation, and its gradient.

Forward, each result reads the input at its source coordinate. Backward turns that round: each input finds the range of
results that read it, and sums their gradients in a fixed order. So there are no atomics, and the bits never vary.
The coordinates are computed as PyTorch computes them, in the same precision, so that both pick the same neighbours.

A *slice* is one position along the first spatial axis, such as a row of an image. A program walks a strip of slices
with one tile. So it finds the coordinates of the other axes once, and neighbouring slices share what they read.
"""

from __future__ import annotations

import itertools
import math
import struct
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tritonops.geometry import Ints, ceil_div, dense_strides, prefers_channels_last
from tritonops.kernels.common.indexing import (
    accumulator_dtype,
    decode_sizes,
    decode_strides,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    size_of,
    unravel,
    widen,
)
from tritonops.kernels.common.tile_io import Layout, TileIndex, layout_of, load_tile, runs_along_rows, store_tile
from tritonops.kernels.common.views import broadcast, moved, permuted, tile_reach, with_axis, without_axis
from tritonops.kernels.gemm.repack import memory_tile
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, register_limit, scratch, spec_of

# Beyond this many terms for each input, backward takes one axis at a time. The terms are a serial loop.
_MOST_TERMS = 64
_PER_THREAD = 8  # elements of a tile
_SHARED = 3  # a position's coordinates and weights cost as many instructions as so many elements
_LONGEST_STRIP = 16
_LEAST_PROGRAMS = 8  # for each multiprocessor; strips are shorter where there would be fewer


class _Sliced(NamedTuple):
    """How a tensor lies under a strip of tiles."""

    stride: tuple[Any, ...]  # encoded, from one slice to the next
    tile: Layout


def _encode_float(value: float) -> tuple[int, ...]:
    """A float in a tuple would reach the kernel as a float32. These two halves never change its specialization."""
    return tuple(1 << 62 | half << 2 | 3 for half in struct.unpack(">II", struct.pack(">d", value)))


@triton.jit
def _decode_float(code: tl.tuple, like: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    bits = ((code[0] >> 2) << 32) | ((code[1] >> 2) & 0xFFFFFFFF)
    value = bits.to(tl.float64, bitcast=True)
    IS_LINEAR: tl.constexpr = MODE == "linear" or MODE == "linear-corners"
    return value if IS_LINEAR and like.dtype.element_ty.is_fp64() else value.to(tl.float32)


@triton.jit
def _coordinate(position: tl.tensor, step: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """Where a result lies in the input."""
    at = position.to(step.dtype)
    if MODE == "nearest-exact":
        at = (at + 0.5) * step
    elif MODE == "linear":
        at = tl.maximum((at + 0.5) * step - 0.5, 0.0)
    else:
        at *= step
    return at


@triton.jit
def _source(position: tl.tensor, step: tl.tensor, size: tl.tensor, MODE: tl.constexpr) -> tl.tuple:
    """The inputs on both sides of a result's source coordinate, and the weight of the second."""
    at = _coordinate(position, step, MODE)
    low = tl.minimum(at.to(position.dtype), size - 1)
    return low, tl.minimum(low + 1, size - 1), tl.minimum(at - low.to(at.dtype), 1.0)


@triton.jit
def _first_reader(
    index: tl.tensor, step: tl.tensor, size: tl.tensor, results: tl.tensor, MODE: tl.constexpr, JUMPS: tl.constexpr
) -> tl.tensor:
    """The first result whose lower source is `index` or later: an estimate, and a bisection within 2^JUMPS of that."""
    estimate = (tl.maximum(index, 0).to(step.dtype) + (0.5 if MODE == "linear" else 0.0)) / tl.maximum(step, 1e-30)
    first = tl.maximum(tl.minimum(estimate, results.to(step.dtype)).to(index.dtype) - (1 << JUMPS), 0)
    for power in tl.static_range(JUMPS, -1, -1):
        jump = 1 << power
        first += tl.where(_source(first + jump - 1, step, size, MODE)[0] < index, jump, 0)
    return tl.where(index <= 0, 0, tl.where(index >= size, results, tl.minimum(first, results)))


@triton.jit
def _own_tile(
    row_sizes: tl.tuple,
    counts: tl.tuple,
    STACK: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """This program's tile, to read and to write, and where its strip begins and ends.

    A row is (image, plane, position...). The rows repeat the same positions in STACK planes. A thread gets one of each,
    so they share their coordinates. Planes beyond the end read the last one, so that they share their mask too.
    """
    POSITIONS: tl.constexpr = BLOCK_M // STACK
    rows, length, size, planes = decode_sizes(counts[0], INDEX)
    strip, row_tile, column_tile = unravel(tl.program_id(0), counts[1])
    channel = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    within, begin = tl.arange(0, BLOCK_M), strip.to(INDEX) * length
    row = row_tile.to(INDEX) * POSITIONS + within % POSITIONS
    place = unravel(row, row_sizes)
    plane = place[1] * STACK + within // POSITIONS
    place = (place[0], tl.minimum(plane, planes - 1)) + place[2:]
    at = TileIndex(place, row < rows, (channel,), channel < CHANNELS)
    return (
        at,
        TileIndex(place, at.row_mask & (plane < planes), at.columns, at.column_mask),
        begin,
        tl.minimum(begin + length, size),
    )


@triton.jit
def _slice(tensor: tl.tensor, layout: _Sliced, index: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tensor + index * decode_strides(layout.stride, INDEX)[0]


@triton.jit
def _blend(x: tl.tensor, layout: _Sliced, index: tl.tensor, corners: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    """One slice of the input, resized. Each corner is a tile to read and its weights."""
    for corner in tl.static_range(len(corners)):
        term = widen(load_tile(_slice(x, layout, index, INDEX), layout.tile, corners[corner][0], INDEX))
        if len(corners) > 1:
            term *= corners[corner][1][:, None]
        if corner == 0:  # adding to zero would lose the sign of −0
            total = term
        else:
            total += term
    return total


@triton.jit
def interpolate_kernel(
    y: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    layouts: tl.tuple,
    row_sizes: tl.tuple,
    counts: tl.tuple,
    read_sizes: tl.tuple,
    steps: tl.tuple,
    RESIZED: tl.constexpr,
    CORNERS: tl.constexpr,
    MODE: tl.constexpr,
    STACK: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One tile in each of a strip of the result's slices. Linear modes blend two inputs along each RESIZED axis."""
    BLENDS: tl.constexpr = RESIZED[0] and (MODE == "linear" or MODE == "linear-corners")
    sizes = decode_sizes(read_sizes, INDEX)
    at, written, begin, end = _own_tile(row_sizes, counts, STACK, CHANNELS, BLOCK_M, BLOCK_N, INDEX)
    corners = ()
    for corner in tl.static_range(len(CORNERS)):
        read, weight = at.rows[:2], tl.full((BLOCK_M,), 1, tl.float32)
        for axis in tl.static_range(1, len(RESIZED)):
            position = at.rows[axis + 1]
            if RESIZED[axis]:
                low, high, fraction = _source(position, _decode_float(steps[axis], x, MODE), sizes[axis], MODE)
                position = high if CORNERS[corner][axis - 1] else low
                weight *= fraction if CORNERS[corner][axis - 1] else 1 - fraction
            read += (position,)
        corners += ((TileIndex(read, at.row_mask, at.columns, at.column_mask), weight),)

    # The input's slices at `held` and after it stay in registers for as long as results lie between them.
    below = widen(tl.zeros((BLOCK_M, BLOCK_N), x.dtype.element_ty))
    above, held = below, tl.full((), -2, INDEX)
    for index in range(begin, end):
        lower, upper, share = _source(index, _decode_float(steps[0], x, MODE), sizes[0], MODE)
        if not RESIZED[0]:
            lower = index
        if lower != held:
            if BLENDS and lower == held + 1:
                below = above
            else:
                below = _blend(x, layouts[1], lower, corners, INDEX)
            if BLENDS:
                above = _blend(x, layouts[1], upper, corners, INDEX)
            held = lower
        total = below * (1 - share) + above * share if BLENDS else below
        if residual is not None:
            total += widen(load_tile(_slice(residual, layouts[2], index, INDEX), layouts[2].tile, at, INDEX))
        store_tile(_slice(y, layouts[0], index, INDEX), layouts[0].tile, total, written, INDEX)


@triton.jit
def _add_readers(
    total: tl.tensor,
    dy: tl.tensor,
    layout: Layout,
    read: TileIndex,
    weight: tl.tensor,
    readers: tl.tuple,
    RESIZED: tl.constexpr,
    MODE: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """Add the results of one slice that read each row. Each call loops over the first axis that `read` lacks."""
    AXIS: tl.constexpr = len(read.rows) - 1
    if len(RESIZED) == AXIS:
        total += widen(load_tile(dy, layout, read, INDEX)) * weight[:, None]
    else:
        first, end, longest, step, rounded, remainder, to_the_last = readers[AXIS - 1]
        for offset in range(longest if RESIZED[AXIS] else 1):
            position, share = first + offset, weight
            if RESIZED[AXIS] and (MODE == "linear" or MODE == "linear-corners"):
                share *= 1 - tl.abs(tl.minimum(_coordinate(position, step, MODE) - rounded - remainder, to_the_last))
            inner = TileIndex(read.rows + (first,), read.row_mask & (position < end), read.columns, read.column_mask)
            shifted = dy + offset * decode_strides(layout.strides, INDEX)[AXIS + 1]  # the tile's offsets then stay
            total = _add_readers(total, shifted, layout, inner, share, readers, RESIZED, MODE, INDEX)
    return total


@triton.jit
def interpolate_backward_kernel(
    dx: tl.tensor,
    dy: tl.tensor,
    layouts: tl.tuple,
    row_sizes: tl.tuple,
    counts: tl.tuple,
    read_sizes: tl.tuple,
    steps: tl.tuple,
    RESIZED: tl.constexpr,
    JUMPS: tl.constexpr,
    MODE: tl.constexpr,
    STACK: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One tile in each of a strip of dx's slices. A slice of dy is summed once, and shared out to the two it read."""
    IS_LINEAR: tl.constexpr = MODE == "linear" or MODE == "linear-corners"
    BLENDS: tl.constexpr = RESIZED[0] and IS_LINEAR
    results, slices = decode_sizes(read_sizes, INDEX), decode_sizes(counts[0], INDEX)[2]
    at, written, begin, end = _own_tile(row_sizes, counts, STACK, CHANNELS, BLOCK_M, BLOCK_N, INDEX)
    readers = ()
    for axis in tl.static_range(1, len(RESIZED)):
        own, size = at.rows[axis + 1], size_of(row_sizes[axis]).to(INDEX)
        first, stop, step = own, own + 1, _decode_float(steps[axis], dy, MODE)
        if RESIZED[axis]:
            first = _first_reader(own - 1 if IS_LINEAR else own, step, size, results[axis], MODE, JUMPS)
            stop = _first_reader(stop, step, size, results[axis], MODE, JUMPS)
        rounded = own.to(step.dtype)  # float32 does not hold every index of a long axis
        place = rounded, (own - rounded.to(INDEX)).to(step.dtype), (size - 1 - own).to(step.dtype)
        readers += ((first, stop, tl.max(stop - first, 0), step) + place,)
    planes = TileIndex(at.rows[:2], at.row_mask, at.columns, at.column_mask)

    zero, pace = widen(tl.zeros((BLOCK_M, BLOCK_N), dy.dtype.element_ty)), _decode_float(steps[0], dy, MODE)
    start, ones, passed_on = begin - 1 if BLENDS else begin, tl.full((BLOCK_M,), 1, zero.dtype), zero
    reader = _first_reader(start, pace, slices, results[0], MODE, JUMPS) if RESIZED[0] else start
    for index in range(start, end):
        total, passed_on = passed_on, zero
        while (reader < results[0]) & ((_source(reader, pace, slices, MODE)[0] if RESIZED[0] else reader) <= index):
            slice = _slice(dy, layouts[1], reader, INDEX)
            term = _add_readers(zero, slice, layouts[1].tile, planes, ones, readers, RESIZED, MODE, INDEX)
            if BLENDS:
                fraction = _source(reader, pace, slices, MODE)[2]
                passed_on += term * fraction
                term *= 1 - fraction
            total += term
            reader += 1
        if BLENDS and index == slices - 1:  # the last slice is its own neighbour
            total += passed_on
        if index >= begin:
            store_tile(_slice(dx, layouts[0], index, INDEX), layouts[0].tile, total, written, INDEX)


def _step(size: int, results: int, scale: float, mode: str) -> float:
    """How far the source coordinate moves from one result to the next."""
    if mode == "linear-corners":
        return (size - 1) / (results - 1) if results > 1 else 0.0
    return 1 / scale if scale else size / results


def _arranged(tensors: list[Spec], scales: tuple[float, ...]) -> tuple[list[Spec], tuple[float, ...]]:
    """Each as (slice, image, plane, position..., channel), and the scales.

    Channels-first, the channels are the planes, and else the images are. Slices lie along the first spatial axis,
    unless they would then be too narrow to fill sectors.
    """
    written, read = tensors[:2]
    axes = [axis for axis in range(2, len(read.shape)) if max(written.shape[axis], read.shape[axis]) > 1] or [2]
    specs, scales = [permuted(spec, (0, *axes, 1)) for spec in tensors], tuple(scales[axis - 2] for axis in axes)
    shape = specs[0].shape[:-1]
    planar = all(runs_along_rows(spec.strides, len(shape)) or math.prod(spec.shape[1:-1]) == 1 for spec in specs[:2])
    if len(axes) == 1 or (planar and math.prod(shape[2:]) * written.dtype.itemsize < 32):
        specs, scales = [with_axis(spec, 1, 1) for spec in specs], (0.0, *scales)
    if planar and all(spec.strides[0] == spec.shape[-1] * spec.strides[-1] for spec in specs):
        planes = written.shape[0] * written.shape[1]  # of all images, so that few channels fill a stack too
        specs = [spec._replace(shape=(1, *spec.shape[1:-1], planes)) for spec in specs]
    specs = [with_axis(moved(spec, -1, 1), len(spec.shape), 1) if planar else with_axis(spec, 0, 1) for spec in specs]
    return [moved(spec, 2, 0) for spec in specs], scales


def _sliced(spec: Spec) -> _Sliced:
    tile = layout_of(without_axis(spec, 0), len(spec.shape) - 2)
    return _Sliced(encode_strides(spec.strides[:1], 16 // spec.dtype.itemsize), tile)


@cached_plan
def _plan(target: Target, tensors: tuple[Spec, ...], scales: tuple[float, ...], mode: str, backward: bool) -> Plan:
    """`tensors` are the one that is written, the one that is read, and perhaps a residual."""
    residual = [broadcast(each, tensors[0].shape) for each in tensors[2:]]
    specs, scales = _arranged([*tensors[:2], *residual], scales)
    written, read = ((spec.shape[0], *spec.shape[3:-1]) for spec in specs[:2])
    sizes, results = (written, read) if backward else (read, written)
    slices, *shape, channels = specs[0].shape
    transposes = any(runs_along_rows(spec.strides, 1 + len(shape)) for spec in specs)
    rows, columns = memory_tile(target, math.prod(shape), channels, transposes, 128 * _PER_THREAD)
    planes, most = shape[1], min(_PER_THREAD // math.gcd(channels, 16 // specs[0].dtype.itemsize), rows)
    stack = min((1 << power for power in range(most.bit_length())), key=lambda n: ceil_div(planes, n) * (n + _SHARED))
    shape[1] = ceil_div(planes, stack)
    tiles = ceil_div(math.prod(shape), rows // stack), ceil_div(channels, columns)
    # Few such programs fit at once, so their strips may be longer. Each reads one slice more than it writes.
    is_crowded = backward and stack > 1 and len(sizes) > 2
    programs = _LEAST_PROGRAMS * target.multiprocessors // (2 if is_crowded else 1)
    strip = min(ceil_div(slices * math.prod(tiles), programs), _LONGEST_STRIP)
    resized = tuple(size != count for size, count in zip(sizes, results, strict=True))
    arguments = {
        "layouts": tuple(map(_sliced, specs)),
        "row_sizes": encode_divisors(shape[1:]),
        "counts": (encode_sizes((math.prod(shape), strip, slices, planes)), encode_divisors(tiles)),
        "read_sizes": encode_sizes(read),
        "steps": tuple(_encode_float(_step(*axis, mode)) for axis in zip(sizes, results, scales, strict=True)),
        "RESIZED": resized,
        "MODE": mode,
        "STACK": stack,
        "CHANNELS": channels,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index_type(*(spec.span + tile_reach(spec) for spec in specs), math.prod(shape), *results),
    }
    if backward:  # float32 rounds a coordinate by up to a few parts in 2^23
        arguments["JUMPS"] = 2 + ((max(results) - 1) >> 21).bit_length()
    else:
        sides = [(0, 1) if mode.startswith("linear") and is_resized else (0,) for is_resized in resized[1:]]
        arguments["CORNERS"] = tuple(itertools.product(*sides))
    if is_crowded or (backward and stack > 1 and specs[1].dtype.itemsize > 2):
        arguments |= register_limit(target, 255)
    kernel = interpolate_backward_kernel if backward else interpolate_kernel
    grid = (ceil_div(slices, strip) * math.prod(tiles),)
    variant = f"{mode}, {len(sizes)}-D" + ", residual" * len(residual)
    return Plan(kernel, grid, arguments, sum(spec.bytes for spec in tensors), variant=variant)


def interpolate(
    target: Target, y: Tensor, x: Tensor, residual: Tensor | None, scales: tuple[float, ...], mode: str
) -> None:
    """y = x resized + residual. A scale of zero stands for the ratio of the sizes. y may have any strides."""
    if y.numel():
        specs = tuple(spec_of(tensor) for tensor in (y, x, residual) if tensor is not None)
        launch(_plan(target, specs, scales, mode, False), y, x, residual)


def interpolate_backward(target: Target, dx: Tensor, dy: Tensor, scales: tuple[float, ...], mode: str) -> None:
    if not dx.numel():
        return
    resized = [axis for axis in range(2, dx.ndim) if dx.shape[axis] != dy.shape[axis]]
    taps = 2 if mode.startswith("linear") else 1
    if math.prod(min(taps * ceil_div(dy.shape[a], dx.shape[a]), dy.shape[a]) for a in resized) > _MOST_TERMS:
        for axis in resized[:-1]:
            shape: Ints = (*dx.shape[: axis + 1], *dy.shape[axis + 1 :])
            strides = dense_strides(shape, prefers_channels_last(dx.shape, dx.stride()))
            partial = scratch(dy, (math.prod(shape),), accumulator_dtype(dy.dtype)).as_strided(shape, strides)
            launch(_plan(target, (spec_of(partial), spec_of(dy)), scales, mode, True), partial, dy)
            dy = partial
    launch(_plan(target, (spec_of(dx), spec_of(dy)), scales, mode, True), dx, dy)
