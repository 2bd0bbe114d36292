"""Reductions along the last axis of a tile, for generated kernels.

A reduction's state is a tuple of tiles, of which the last is its result:

    sum, amax, amin    (value,)
    argmax, argmin     (best value, its index)
    m2                 (count, mean, sum of squared deviations)

`neutral` is a scalar that changes no result: zero, or the lowest or highest value of the type. NaN wins an extreme.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.kernels.common.arithmetic import maximum, minimum
from tritonops.kernels.common.welford import merge_two


@triton.jit
def start(KIND: tl.constexpr, neutral: tl.tensor, SHAPE: tl.constexpr, INDEX: tl.constexpr) -> tl.tuple:
    """The state of no elements."""
    value = tl.full(SHAPE, neutral, neutral.dtype)
    if KIND == "m2":
        return value, value, value
    elif KIND == "argmax" or KIND == "argmin":
        return value, tl.full(SHAPE, INDEX.get_int_max_value(), INDEX)
    else:
        return (value,)


@triton.jit
def masked(KIND: tl.constexpr, state: tl.tuple, mask: tl.tensor, neutral: tl.tensor) -> tl.tuple:
    """`state`, but of no elements where `mask` is false."""
    first = tl.where(mask, state[0], neutral)
    if KIND == "m2":
        return first, tl.where(mask, state[1], neutral), tl.where(mask, state[2], neutral)
    elif KIND == "argmax" or KIND == "argmin":
        return first, tl.where(mask, state[1], state[1].dtype.get_int_max_value())
    else:
        return (first,)


@triton.jit
def merge(KIND: tl.constexpr, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    if KIND == "sum":
        return (left[0] + right[0],)
    elif KIND == "amax":
        return (maximum(left[0], right[0]),)
    elif KIND == "amin":
        return (minimum(left[0], right[0]),)
    elif KIND == "m2":
        return merge_two(left, right)
    else:
        best = maximum(left[0], right[0]) if KIND == "argmax" else minimum(left[0], right[0])
        return best, tl.minimum(_index_of(best, left), _index_of(best, right))


@triton.jit
def _index_of(best: tl.tensor, state: tl.tuple) -> tl.tensor:
    return tl.where((state[0] == best) | (state[0] != state[0]), state[1], state[1].dtype.get_int_max_value())


@triton.jit
def _total(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, len(tile.shape) - 1, keep_dims=True)


@triton.jit
def _extreme(tile: tl.tensor, HIGHEST: tl.constexpr) -> tl.tensor:
    AXIS: tl.constexpr = len(tile.shape) - 1
    numbers = tl.where(tile == tile, tile, 0) if tile.dtype.is_floating() else tile
    best = (tl.max(numbers, AXIS, keep_dims=True) if HIGHEST else tl.min(numbers, AXIS, keep_dims=True)).to(tile.dtype)
    if tile.dtype.is_floating():  # tl.max ignores NaN
        best = tl.where(_total((tile != tile).to(tl.int32)) > 0, float("nan"), best)
    return best


@triton.jit
def collapse(KIND: tl.constexpr, state: tl.tuple) -> tl.tuple:
    """Merge the states in each row of a tile."""
    if KIND == "sum":
        return (_total(state[0]),)
    elif KIND == "amax" or KIND == "amin":
        return (_extreme(state[0], KIND == "amax"),)
    elif KIND == "m2":
        count = _total(state[0])
        mean = _total(state[0] * state[1]) / tl.maximum(count, 1)
        gap = state[1] - mean
        return count, mean, _total(state[2] + (state[0] * gap) * gap)
    else:
        best = _extreme(state[0], KIND == "argmax")
        return best, _extreme(_index_of(best, state), False)
