"""What a pool makes of the elements in one window, and the derivative of that."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritonops.kernels.common.indexing import widen


class Reduction(NamedTuple):
    """`kind` is "max", or a sum of powers over a divisor:

    avg          over the taps that lie in the input or its padding
    avg_inside   over the taps that lie in the input
    avg_fixed    over `number`
    lp           (Σ x^number)^(1 / number), the sum scaled up to a whole window where that overhangs the padding
    lp_absolute  (Σ |x|^number)^(1 / number)
    """

    kind: str
    number: float = 1.0

    @property
    def power(self) -> int | None:
        """The exponent, if it is one that needs no call to `pow` for each element."""
        return 1 if not self.kind.startswith("lp") else int(self.number) if self.number in (1, 2, 3, 4) else None

    @property
    def is_cheap(self) -> bool:
        return self.power is not None

    @property
    def variant(self) -> str:
        return f"{self.kind} {self.power}"

    def arguments(self) -> dict[str, Any]:
        return {"number": self.number, "KIND": self.kind, "POWER": self.power}

    def neutral(self, dtype: torch.dtype) -> float:
        """The value of a tap outside the input."""
        if self.kind != "max":
            return 0
        return float("-inf") if dtype.is_floating_point else torch.iinfo(dtype).min


@triton.jit
def comparable(value: tl.tensor) -> tl.tensor:
    """Floats in float32 or wider, and integers as they are."""
    if value.dtype.is_floating():
        value = widen(value)
    return value


@triton.jit
def _raised(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return libdevice.pow(base, tl.broadcast_to(exponent.to(base.dtype), base.shape))


@triton.jit
def _times_power(value: tl.tensor, base: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    for _ in tl.static_range(EXPONENT):
        value *= base
    return value


@triton.jit
def term(value: tl.tensor, number: tl.tensor, KIND: tl.constexpr, POWER: tl.constexpr) -> tl.tensor:
    """What one element contributes."""
    value = comparable(value)
    if KIND == "lp_absolute":
        value = tl.abs(value)
    if POWER is None:
        value = _raised(value, number)
    elif POWER > 1:
        value = _times_power(value, value, POWER - 1)
    return value


@triton.jit
def combine(
    total: tl.tensor, best_at: tl.tensor, value: tl.tensor, label: tl.tensor, KIND: tl.constexpr, TRACK: tl.constexpr
) -> tl.tuple:
    """Take in the next term. As in PyTorch, the first of equal values wins, and the last NaN."""
    if KIND != "max":
        total += value
    else:
        if TRACK:
            best_at = tl.where((value > total) | (value != value), label, best_at)
        total = tl.maximum(total, value, propagate_nan=tl.PropagateNan.ALL)
    return total, best_at


@triton.jit
def finish(
    total: tl.tensor, divisor: tl.tensor, number: tl.tensor, KIND: tl.constexpr, POWER: tl.constexpr
) -> tl.tensor:
    if KIND != "max":
        total /= divisor.to(total.dtype)
        if POWER == 2:
            total = tl.sqrt(total)
        elif POWER != 1:
            total = _raised(total, 1 / number)
    return total


@triton.jit
def share(
    grad: tl.tensor, y: tl.tensor, divisor: tl.tensor, number: tl.tensor, KIND: tl.constexpr, POWER: tl.constexpr
) -> tl.tensor:
    """What one output of a sum sends back to each of its elements, before `times_term_derivative`."""
    grad = widen(grad)
    grad *= 1 / divisor.to(grad.dtype)
    if KIND == "lp" or KIND == "lp_absolute":
        y = widen(y)
        if POWER is None:
            grad *= _raised(y, 1 - number)
        elif POWER > 1:
            grad /= _times_power(y, y, POWER - 2)
        grad = tl.where(y == 0, 0, grad)
    return grad


@triton.jit
def times_term_derivative(
    total: tl.tensor, x: tl.tensor, number: tl.tensor, KIND: tl.constexpr, POWER: tl.constexpr
) -> tl.tensor:
    """For an Lp pool. The factor p is left out, since the root's derivative cancels it."""
    x = widen(x)
    if KIND == "lp_absolute":
        total = tl.where(x < 0, -total, total)
        x = tl.abs(x)
    if POWER is None:
        total *= _raised(x, number - 1)
    elif POWER > 1:
        total *= _times_power(x, x, POWER - 2)
    if KIND == "lp_absolute":
        total = tl.where(x == 0, 0, total)
    return total


@triton.jit
def taps_within(start: tl.tensor, kernel: tl.tensor, dilation: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Of the taps at `start + t × dilation`, the first at 0 or beyond, and the first at `end` or beyond."""
    first = (tl.maximum(-start, 0) + dilation - 1) // dilation
    return first, tl.minimum((tl.maximum(end - start, 0) + dilation - 1) // dilation, kernel)


@triton.jit
def divisor_of(
    starts: tl.tuple,
    kernel: tl.tuple,
    dilation: tl.tuple,
    sizes: tl.tuple,
    after: tl.tuple,
    number: tl.tensor,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The divisor of the window that starts here. One with no tap to count has a sum of zero, and gets 1."""
    divisor = tl.full((), 1, DTYPE)
    if KIND == "avg_fixed":
        divisor = number.to(DTYPE)
    elif KIND != "max" and KIND != "lp_absolute":
        for axis in tl.static_range(len(starts)):
            if KIND == "avg_inside":
                first, stop = taps_within(starts[axis], kernel[axis], dilation[axis], sizes[axis])
                count = stop - first
            else:
                count = taps_within(starts[axis], kernel[axis], dilation[axis], sizes[axis] + after[axis])[1]
            divisor *= tl.maximum(count, 1).to(DTYPE)
            if KIND == "lp":
                divisor /= kernel[axis]
    return divisor
