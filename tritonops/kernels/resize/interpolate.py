"""Nearest and linear interpolation, and its gradient.

Forward, each result reads the input at its source coordinate. Backward turns that round: each input finds the range of
results that read it, and sums their gradients in a fixed order. So there are no atomics, and the bits never vary.
The coordinates are computed as PyTorch computes them, in the same precision, so that both pick the same neighbours.
"""

from __future__ import annotations

import itertools
import math
import struct

import triton
import triton.language as tl
from torch import Tensor

from tritonops.geometry import Ints, ceil_div, dense_strides, prefers_channels_last
from tritonops.kernels.common.indexing import (
    accumulator_dtype,
    advance,
    decode_sizes,
    encode_divisors,
    encode_sizes,
    index_type,
    size_of,
    unravel,
    unravel_static,
    widen,
)
from tritonops.kernels.common.tile_io import TileIndex, layout_of, load_tile, runs_along_rows, store_tile
from tritonops.kernels.common.views import broadcast, moved, tile_reach
from tritonops.kernels.gemm.repack import memory_tile
from tritonops.runtime import Plan, Spec, Target, cached_plan, launch, scratch, spec_of

# Beyond this many terms for each input, backward takes one axis at a time. The terms are a serial loop.
_MOST_TERMS = 64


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
def _source(position: tl.tensor, step: tl.tensor, size: tl.tensor, MODE: tl.constexpr) -> tl.tuple:
    """The inputs on both sides of a result's source coordinate, and the weight of the second."""
    at = position.to(step.dtype)
    if MODE == "nearest-exact":
        at = (at + 0.5) * step
    elif MODE == "linear":
        at = tl.maximum((at + 0.5) * step - 0.5, 0.0)
    else:
        at *= step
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
    batch: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> TileIndex:
    row_tile, column_tile = unravel_static(tl.program_id(0), ((CHANNELS + BLOCK_N - 1) // BLOCK_N,))
    channel = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    pixel = unravel(row_tile.to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M), row_sizes)
    return TileIndex(pixel, pixel[0] < batch, (channel,), channel < CHANNELS)


@triton.jit
def interpolate_kernel(
    y: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    layouts: tl.tuple,
    row_sizes: tl.tuple,
    read_sizes: tl.tuple,
    steps: tl.tuple,
    RESIZED: tl.constexpr,
    CORNERS: tl.constexpr,
    MODE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A [pixels, channels] tile of the result. Linear modes blend two inputs along each of the RESIZED axes."""
    sizes = decode_sizes(read_sizes, INDEX)
    at = _own_tile(row_sizes, sizes[0], CHANNELS, BLOCK_M, BLOCK_N, INDEX)
    total = widen(tl.zeros((BLOCK_M, BLOCK_N), x.dtype.element_ty))
    for corner in tl.static_range(len(CORNERS)):
        read, weight = (at.rows[0],), 1
        for axis in tl.static_range(len(RESIZED)):
            position = at.rows[axis + 1]
            if RESIZED[axis]:
                low, high, fraction = _source(position, _decode_float(steps[axis], x, MODE), sizes[axis + 1], MODE)
                position = high if CORNERS[corner][axis] else low
                if len(CORNERS) > 1:
                    weight *= (fraction if CORNERS[corner][axis] else 1 - fraction)[:, None]
            read += (position,)
        term = widen(load_tile(x, layouts[1], TileIndex(read, at.row_mask, at.columns, at.column_mask), INDEX)) * weight
        total = total + term if corner else term  # adding to zero would lose the sign of −0
    if residual is not None:
        total += widen(load_tile(residual, layouts[2], at, INDEX))
    store_tile(y, layouts[0], total, at, INDEX)


@triton.jit
def interpolate_backward_kernel(
    dx: tl.tensor,
    dy: tl.tensor,
    layouts: tl.tuple,
    row_sizes: tl.tuple,
    read_sizes: tl.tuple,
    steps: tl.tuple,
    RESIZED: tl.constexpr,
    JUMPS: tl.constexpr,
    MODE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """A [pixels, channels] tile of the input's gradient. Each pixel sums over the box of results that read it."""
    IS_LINEAR: tl.constexpr = MODE == "linear" or MODE == "linear-corners"
    results = decode_sizes(read_sizes, INDEX)
    at = _own_tile(row_sizes, results[0], CHANNELS, BLOCK_M, BLOCK_N, INDEX)
    firsts, ends, widths, offsets, terms = (), (), (), (), 1
    for axis in tl.static_range(len(RESIZED)):
        first = at.rows[axis + 1]
        end = first + 1
        if RESIZED[axis]:
            step, size = _decode_float(steps[axis], dy, MODE), size_of(row_sizes[axis]).to(INDEX)
            first = _first_reader(first - 1 if IS_LINEAR else first, step, size, results[axis + 1], MODE, JUMPS)
            end = _first_reader(end, step, size, results[axis + 1], MODE, JUMPS)
        width = tl.max(end - first, 0).to(tl.int32) if RESIZED[axis] else tl.full((), 1, tl.int32)
        firsts, ends, widths = firsts + (first,), ends + (end,), widths + (width,)
        offsets, terms = offsets + (tl.zeros((), tl.int32),), terms * width
    total = widen(tl.zeros((BLOCK_M, BLOCK_N), dy.dtype.element_ty))
    for _ in range(terms):
        read, mask, weight = (at.rows[0],), at.row_mask, 1
        for axis in tl.static_range(len(RESIZED)):
            position, index = firsts[axis] + offsets[axis], at.rows[axis + 1]
            read, mask = read + (position,), mask & (position < ends[axis])
            if IS_LINEAR and RESIZED[axis]:
                step, size = _decode_float(steps[axis], dy, MODE), size_of(row_sizes[axis]).to(INDEX)
                low, high, fraction = _source(position, step, size, MODE)
                weight *= (tl.where(low == index, 1 - fraction, 0) + tl.where(high == index, fraction, 0))[:, None]
        total += widen(load_tile(dy, layouts[1], TileIndex(read, mask, at.columns, at.column_mask), INDEX)) * weight
        offsets = advance(offsets, widths)
    store_tile(dx, layouts[0], total, at, INDEX)


def _step(size: int, results: int, scale: float, mode: str) -> float:
    """How far the source coordinate moves from one result to the next."""
    if mode == "linear-corners":
        return (size - 1) / (results - 1) if results > 1 else 0.0
    return 1 / scale if scale else size / results


@cached_plan
def _plan(target: Target, tensors: tuple[Spec, ...], scales: tuple[float, ...], mode: str, backward: bool) -> Plan:
    """`tensors` are the one that is written, the one that is read, and perhaps a residual."""
    written, read, *residual = tensors
    sizes, results = (written.shape[2:], read.shape[2:]) if backward else (read.shape[2:], written.shape[2:])
    specs = [moved(spec, 1, -1) for spec in (written, read, *(broadcast(each, written.shape) for each in residual))]
    *shape, channels = specs[0].shape
    transposes = any(runs_along_rows(spec.strides, len(shape)) for spec in specs)
    rows, columns = memory_tile(target, math.prod(shape), channels, transposes, 1024)
    resized = tuple(size != count for size, count in zip(sizes, results, strict=True))
    arguments = {
        "layouts": tuple(layout_of(spec, len(shape), 1 if place == 1 else rows) for place, spec in enumerate(specs)),
        "row_sizes": encode_divisors(shape[1:]),
        "read_sizes": encode_sizes(specs[1].shape[:-1]),
        "steps": tuple(_encode_float(_step(*axis, mode)) for axis in zip(sizes, results, scales, strict=True)),
        "RESIZED": resized,
        "MODE": mode,
        "CHANNELS": channels,
        "BLOCK_M": rows,
        "BLOCK_N": columns,
        "INDEX": index_type(*(spec.span + tile_reach(spec) for spec in specs), math.prod(shape), *results),
    }
    if backward:  # float32 rounds a coordinate by up to a few parts in 2^23
        arguments["JUMPS"] = 2 + ((max(results) - 1) >> 21).bit_length()
    else:
        sides = [(0, 1) if mode.startswith("linear") and is_resized else (0,) for is_resized in resized]
        arguments["CORNERS"] = tuple(itertools.product(*sides))
    kernel = interpolate_backward_kernel if backward else interpolate_kernel
    grid = (ceil_div(math.prod(shape), rows) * ceil_div(channels, columns),)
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
