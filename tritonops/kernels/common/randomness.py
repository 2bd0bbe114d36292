"""Random numbers for generated kernels. `reference.philox` gives the same bits."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def uniform(seed: tl.tensor, position: tl.tensor, STREAM: tl.constexpr) -> tl.tensor:
    """A float32 in [0, 1), with 24 random bits. Four neighbouring positions share one run of Philox."""
    counter, word = position >> 2, position & 3
    low = counter.to(tl.uint32)
    zero = tl.full(low.shape, 0, tl.uint32)
    high = (counter >> 32).to(tl.uint32) if position.dtype == tl.int64 else zero
    a, b, c, d = tl.philox(seed, low, high, zero + STREAM, zero)
    bits = tl.where(word < 2, tl.where(word == 0, a, b), tl.where(word == 2, c, d))
    return (bits >> 8).to(tl.float32) * (1 / 16777216)


@triton.jit
def round_by_chance(value: tl.tensor, chance: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """One of the two neighbours of `value` in a half type, each with the probability that keeps the mean."""
    nearest = value.to(tl.float32).to(DTYPE)
    near = nearest.to(tl.float32)
    step = tl.where(tl.abs(value) > tl.abs(near), 1, -1)  # in the bits of a float, +1 leads away from zero
    far = (nearest.to(tl.int16, bitcast=True) + step).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    # In this order nothing underflows. Infinity and NaN fail the comparison, and stay.
    return tl.where(chance < tl.abs((value - near) / (far - near)), far, near)
