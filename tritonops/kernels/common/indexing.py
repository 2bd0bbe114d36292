"""Sizes, strides and divisors that change from call to call without compiling a new kernel.

Triton compiles a kernel again whenever an integer argument becomes or stops being 1 or a multiple of 16, and
`do_not_specialize` does not reach into tuples. So plans encode such values as 4n + 3, which is never either, and
kernels decode them with one shift. What the compiler should know, such as alignment, travels as a constexpr.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
import triton
import triton.language as tl

from tritonops.runtime import Spec

# A tile may hang over the end of its tensor, and those lanes must not wrap either.
_INT32_REACH = 2**30


def index_type(*reaches: int) -> tl.dtype:
    """The integer type for offsets up to the largest of `reaches`. 64 bits cost registers, so choose per launch."""
    return tl.int32 if max(reaches) < _INT32_REACH else tl.int64


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def vector_width(spec: Spec, *counts: int) -> int:
    """The most elements, up to 16 bytes of them, that divide `counts` and every stride of `spec` but a unit one."""
    strides = [stride for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1 and stride != 1]
    return math.gcd(16 // spec.dtype.itemsize if spec.aligned else 1, *counts, *strides)


def constants(value: Any) -> Any:
    """Make a constexpr of every leaf of a nested, perhaps named, tuple. Triton 3.6 needs that to read its fields."""
    if not isinstance(value, tuple):
        return tl.constexpr(value)
    leaves = [constants(leaf) for leaf in value]
    return type(value)(*leaves) if hasattr(value, "_fields") else tuple(leaves)


def encode_sizes(values: Iterable[int]) -> tuple[int, ...]:
    return tuple(4 * value + 3 for value in values)


def encode_strides(strides: Iterable[int], multiple: int = 1) -> tuple[Any, ...]:
    """Tell the compiler which strides are 1 and which are a multiple of `multiple`, and nothing else."""
    factors = [(stride, 0 if stride == 1 else 1 if stride % multiple else multiple) for stride in strides]
    return tuple((4 * (stride // (factor or 1)) + 3, tl.constexpr(factor)) for stride, factor in factors)


def encode_divisors(sizes: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Each size, with the multiplier and shift that divide a 31-bit number by it (Granlund and Montgomery, 1994)."""
    encoded = []
    for size in sizes:
        shift = min((max(size, 1) - 1).bit_length(), 31)
        multiplier = ((1 << 32) * ((1 << shift) - size) // max(size, 1) + 1) % (1 << 32)
        encoded.append((4 * size + 3, 1 << 62 | multiplier << 8 | shift << 2 | 3))
    return tuple(encoded)


@triton.jit
def decode_sizes(codes: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    sizes = ()
    for axis in tl.static_range(len(codes)):
        sizes += ((codes[axis] >> 2).to(INDEX),)
    return sizes


@triton.jit
def decode_strides(codes: tl.tuple, INDEX: tl.constexpr) -> tl.tuple:
    strides = ()
    for axis in tl.static_range(len(codes)):
        if codes[axis][1] == 0:
            strides += (tl.full((), 1, INDEX),)
        else:
            strides += ((codes[axis][0] >> 2).to(INDEX) * codes[axis][1],)
    return strides


@triton.jit
def size_of(divisor: tl.tuple) -> tl.tensor:
    size, _ = divisor
    return size >> 2


@triton.jit
def divide(index: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """Quotient and remainder of a non-negative index by one entry of `encode_divisors`."""
    size, magic = size_of(divisor).to(index.dtype), divisor[1]
    if index.dtype == tl.int64:
        quotient = index // size
    else:
        multiplier, shift = (magic >> 8).to(tl.uint32), (magic >> 2).to(tl.uint32) & 31
        unsigned = index.to(tl.uint32)
        quotient = ((tl.umulhi(unsigned, multiplier) + unsigned) >> shift).to(tl.int32)
    return quotient, index - quotient * size


@triton.jit
def unravel(index: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """Split a flat index over axes of these sizes, the last one fastest. What is left over comes first."""
    coordinates = ()
    for axis in tl.static_range(len(divisors) - 1, -1, -1):
        index, coordinate = divide(index, divisors[axis])
        coordinates = (coordinate,) + coordinates
    return (index,) + coordinates


@triton.jit
def unravel_static(index: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """`unravel` over sizes that the compiler knows."""
    coordinates = ()
    for axis in tl.static_range(len(SIZES) - 1, -1, -1):
        coordinates = (index % SIZES[axis],) + coordinates
        index = index // SIZES[axis]
    return (index,) + coordinates


@triton.jit
def offset_of(coordinates: tl.tuple, strides: tl.tuple) -> tl.tensor:
    offset = coordinates[0] * strides[0]
    for axis in tl.static_range(1, len(coordinates)):
        offset += coordinates[axis] * strides[axis]
    return offset


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """To the type that sums accumulate in."""
    return value.to(tl.float64 if value.dtype == tl.float64 else tl.float32)


@triton.jit
def advance(counters: tl.tuple, limits: tl.tuple) -> tl.tuple:
    """One step of an odometer, so that a loop over several axes divides nothing. The first counter never wraps."""
    stepped = ()
    carry = 1
    for axis in tl.static_range(len(counters) - 1, 0, -1):
        counter = counters[axis] + carry
        wraps = counter == limits[axis]
        carry = wraps.to(tl.int32)
        stepped = (tl.where(wraps, 0, counter),) + stepped
    return (counters[0] + carry,) + stepped


@triton.jit
def is_inside(coordinate: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= coordinate < size, in one comparison."""
    UNSIGNED: tl.constexpr = tl.uint64 if size.dtype == tl.int64 else tl.uint32
    return coordinate.to(size.dtype).to(UNSIGNED) < size.to(UNSIGNED)


@triton.jit
def load_or(pointers: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`tl.load`, for an `other` that may be negative. In a vector of 8- or 16-bit integers, Triton would make it -1."""
    DTYPE: tl.constexpr = pointers.dtype.element_ty
    if DTYPE.is_int() and DTYPE.primitive_bitwidth < 32:
        values = tl.where(mask, tl.load(pointers, mask, 0), other).to(DTYPE)
    else:
        values = tl.load(pointers, mask, other)
    return values


@triton.jit
def along_last_axis(tile: tl.tensor, FLAT: tl.constexpr) -> tl.tensor:
    """Where Triton 3.6 sees no contiguous axis it lays threads along the first. Flattened, they go along the last.

    Pass offsets, since the AMD backend cannot reshape pointers.
    """
    return tl.ravel(tile) if FLAT and tile.shape[0] > 1 else tile
