"""Arithmetic as PyTorch defines it, where Triton's operators mean something else.

Floats are float32 or float64. Integers wrap, and dividing one by zero gives zero, as in numpy.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _modular(value: tl.tensor) -> tl.tensor:
    """Data may wrap where an offset may not, so it is computed unsigned."""
    if value.dtype == tl.int32:
        value = value.to(tl.uint32)
    return value


@triton.jit
def wrapping_add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (_modular(a) + _modular(b)).to(a.dtype)


@triton.jit
def wrapping_sub(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (_modular(a) - _modular(b)).to(a.dtype)


@triton.jit
def wrapping_mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (_modular(a) * _modular(b)).to(a.dtype)


@triton.jit
def wrapping_neg(a: tl.tensor) -> tl.tensor:
    return wrapping_sub(tl.full((), 0, a.dtype), a)


@triton.jit
def invert(a: tl.tensor) -> tl.tensor:
    if a.dtype == tl.int1:
        return a.to(tl.int8) == 0
    else:
        return a ^ tl.full((), -1, tl.int64).to(a.dtype)


@triton.jit
def shift_left(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A count that is negative, or the width or more, shifts every bit out."""
    WIDTH: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((count >= 0) & (count < WIDTH), a << (count & (WIDTH - 1)), tl.full((), 0, a.dtype))


@triton.jit
def shift_right(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((count >= 0) & (count < WIDTH), a >> (count & (WIDTH - 1)), (a >> (WIDTH - 1)) >> 1)


@triton.jit
def sign(a: tl.tensor) -> tl.tensor:
    return (a > 0).to(a.dtype) - (a < 0).to(a.dtype)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def true_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded: with float32's `/`, 49 / 49 need not be 1."""
    if a.dtype == tl.float32:
        return tl.math.div_rn(a, b)
    else:
        return a / b


@triton.jit
def square_root(a: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        return tl.math.sqrt_rn(a)
    else:
        return tl.sqrt(a)


@triton.jit
def _harmless(divisor: tl.tensor) -> tl.tensor:
    """1 in place of 0 and -1, for which integer division is undefined or may overflow."""
    harmful = divisor == 0
    if divisor.dtype.is_int_signed():
        harmful |= divisor == -1
    return tl.where(harmful, tl.full((), 1, divisor.dtype), divisor)


@triton.jit
def trunc_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        return libdevice.trunc(true_divide(a, b))
    else:
        divisor = _harmless(b)
        return tl.where(divisor == b, a // divisor, wrapping_mul(a, b))


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder with the sign of `a`."""
    if a.dtype.is_floating():
        return libdevice.fmod(a, b)
    else:
        return a % _harmless(b)


@triton.jit
def _signs_differ(rest: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (rest != 0) & ((rest < 0) != (b < 0))


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The remainder with the sign of `b`."""
    rest = fmod(a, b)
    return tl.where(_signs_differ(rest, b), wrapping_add(rest, b), rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    step = _signs_differ(rest, b).to(a.dtype)
    if a.dtype.is_floating():
        # As in Python: floor(a / b) would be wrong where the quotient rounds up to a whole number.
        plain, quotient = true_divide(a, b), true_divide(a - rest, b) - step
        whole = tl.floor(quotient)
        whole += (quotient - whole > 0.5).to(a.dtype)
        return tl.where(b == 0, plain, tl.where(quotient == 0, libdevice.copysign(quotient, plain), whole))
    else:
        return wrapping_sub(trunc_divide(a, b), step)


@triton.jit
def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """By squaring. A negative exponent gives zero, unless the base is 1 or -1."""
    square, bits = tl.broadcast(base, exponent)
    power = tl.full(square.shape, 1, base.dtype)
    for _ in range(base.dtype.primitive_bitwidth):
        power = tl.where((bits & 1) != 0, wrapping_mul(power, square), power)
        square, bits = wrapping_mul(square, square), bits >> 1
    if base.dtype.is_int_signed():
        power = tl.where((exponent < 0) & (base != 1) & (base != -1), tl.full((), 0, base.dtype), power)
    return power
