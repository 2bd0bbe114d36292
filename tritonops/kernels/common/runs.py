"""A run of neighbouring elements for each lane, as a tuple with one tensor for each position.

A window that slides along a tensor's contiguous axis would need loads that are shifted, and so narrow. Instead a
thread loads its whole run in aligned vectors, and a shift is a choice of tuple entry, which costs nothing.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.kernels.common.indexing import load_or


@triton.constexpr_function
def _vector_at(position: int, first: int, stop: int, width: int) -> int:
    """Cut first..stop into the longest aligned vectors. The length of the one that starts here; 0 inside one."""
    while position // width * width < first or position // width * width + width > stop:
        width //= 2
    return 0 if position % width else width


@triton.jit
def unstack(vector: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    if WIDTH == 1:
        values = (vector,)
    else:
        even, odd = tl.split(tl.reshape(vector, (vector.shape[0], WIDTH // 2, 2)))
        evens, odds = unstack(even, WIDTH // 2), unstack(odd, WIDTH // 2)
        values = ()
        for pair in tl.static_range(WIDTH // 2):
            values += (evens[pair], odds[pair])
    return values


@triton.jit
def _stack(values: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    if WIDTH == 1:
        vector = values[FIRST]
    else:
        even, odd = _stack(values, FIRST, 2 * STEP, WIDTH // 2), _stack(values, FIRST + STEP, 2 * STEP, WIDTH // 2)
        vector = tl.reshape(tl.join(even, odd), (even.shape[0], WIDTH))
    return vector


@triton.jit
def _vector(line: tl.tuple, start: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    pointers, mask, size, stride = line
    inside = (start >= 0) & (start < size)
    position = tl.where(inside, start, 0)
    if WIDTH > 1:
        position = position // WIDTH * WIDTH + tl.arange(0, WIDTH)[None, :]  # shows the compiler the alignment
    return pointers + position * stride, mask & inside


@triton.jit
def load_run(
    line: tl.tuple, origin: tl.tensor, other: tl.tensor, FIRST: tl.constexpr, STOP: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Elements `origin + FIRST` up to `origin + STOP` of each line, and `other` beyond its ends.

    `line` is (pointers to the lines' first elements, which lines exist, their size, their stride). If WIDTH is over 1,
    the pointers have one column, and WIDTH divides `origin` and the size.
    """
    values = ()
    for position in tl.static_range(FIRST, STOP):
        if _vector_at(position, FIRST, STOP, WIDTH) > 0:
            pointers, mask = _vector(line, origin + position, _vector_at(position, FIRST, STOP, WIDTH))
            values += unstack(load_or(pointers, mask, other), _vector_at(position, FIRST, STOP, WIDTH))
    return values


@triton.jit
def store_run(line: tl.tuple, origin: tl.tensor, values: tl.tuple, WIDTH: tl.constexpr) -> None:
    for position in tl.static_range(0, len(values), WIDTH):
        pointers, mask = _vector(line, origin + position, WIDTH)
        tl.store(pointers, _stack(values, position, 1, WIDTH), mask)
