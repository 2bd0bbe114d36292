"""Elementwise ops, with the arguments of their equivalents in `torch`. All broadcast, and take numbers for tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch

from tritonops.autograd.common.arguments import autocast
from tritonops.autograd.common.generated import Named, define, require_number
from tritonops.codegen.builder import FUNCTIONS
from tritonops.codegen.formula import Formula
from tritonops.codegen.functions import SIMPLE_POWERS, check_exponent, check_representable
from tritonops.errors import ArgumentError

Operand = torch.Tensor | float

_MOST_INPUTS = 64


class _Power(Named):
    """A simple exponent, such as 2, becomes part of the formula."""

    @classmethod
    def unpack(cls, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        formula, operands = super().unpack(args)
        if type(operands[1]) in (int, float) and operands[1] in SIMPLE_POWERS:
            return _simple_power(operands[1]), operands[:1]
        return formula, operands


@functools.lru_cache(typed=True)
def _simple_power(exponent: float) -> Formula:
    return Formula("pow", lambda input: FUNCTIONS["pow"](input, exponent))


Add, _add = define("add", "input other", FUNCTIONS["add"])
Sub, _sub = define("sub", "input other", FUNCTIONS["sub"])
Div, _div = define("div", "input other", FUNCTIONS["div"])
TruncDivide, _trunc_divide = define("trunc_divide", "input other", FUNCTIONS["trunc_divide"])
FloorDivide, _floor_divide = define("floor_divide", "input other", FUNCTIONS["floor_divide"])
Pow, _pow = define("pow", "input exponent", FUNCTIONS["pow"], _Power)
Minimum, _minimum = define("minimum", "*inputs", FUNCTIONS["minimum"])
Maximum, _maximum = define("maximum", "*inputs", FUNCTIONS["maximum"])
Where, _where = define("where", "condition input other", FUNCTIONS["where"])
Clamp, _clamp = define("clamp", "input min max", FUNCTIONS["clamp"])
ClampMin, _clamp_min = define("clamp_min", "input min", FUNCTIONS["clamp_min"])
ClampMax, _clamp_max = define("clamp_max", "input max", FUNCTIONS["clamp_max"])
Mul, _mul = define("mul", "input other", FUNCTIONS["mul"])
Remainder, _remainder = define("remainder", "input other", FUNCTIONS["remainder"])
Fmod, _fmod = define("fmod", "input other", FUNCTIONS["fmod"])
Eq, _eq = define("eq", "input other", FUNCTIONS["eq"])
Ne, _ne = define("ne", "input other", FUNCTIONS["ne"])
Lt, _lt = define("lt", "input other", FUNCTIONS["lt"])
Le, _le = define("le", "input other", FUNCTIONS["le"])
Gt, _gt = define("gt", "input other", FUNCTIONS["gt"])
Ge, _ge = define("ge", "input other", FUNCTIONS["ge"])
BitwiseAnd, _bitwise_and = define("bitwise_and", "input other", FUNCTIONS["bitwise_and"])
BitwiseOr, _bitwise_or = define("bitwise_or", "input other", FUNCTIONS["bitwise_or"])
BitwiseXor, _bitwise_xor = define("bitwise_xor", "input other", FUNCTIONS["bitwise_xor"])
LogicalAnd, _logical_and = define("logical_and", "input other", FUNCTIONS["logical_and"])
LogicalOr, _logical_or = define("logical_or", "input other", FUNCTIONS["logical_or"])
LogicalXor, _logical_xor = define("logical_xor", "input other", FUNCTIONS["logical_xor"])
BitwiseNot, _bitwise_not = define("bitwise_not", "input", FUNCTIONS["bitwise_not"])
LogicalNot, _logical_not = define("logical_not", "input", FUNCTIONS["logical_not"])


def add(input: Operand, other: Operand, *, alpha: float = 1, out: torch.Tensor | None = None) -> torch.Tensor:
    """input + alpha × other."""
    if type(alpha) is int and alpha == 1:
        return _add(input, other, out=out)
    return _add(input, other, require_number("add", "alpha", alpha), out=out)


def sub(input: Operand, other: Operand, *, alpha: float = 1, out: torch.Tensor | None = None) -> torch.Tensor:
    """input − alpha × other."""
    if type(alpha) is int and alpha == 1:
        return _sub(input, other, out=out)
    return _sub(input, other, require_number("sub", "alpha", alpha), out=out)


def div(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """input / other, rounded as `rounding_mode` says. Where the result is an integer, x / 0 is 0."""
    if rounding_mode not in (None, "trunc", "floor"):
        raise ArgumentError(f"div: rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")
    divide = _div if rounding_mode is None else _trunc_divide if rounding_mode == "trunc" else _floor_divide
    return divide(input, other, out=out)


def pow(input: Operand, exponent: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input to the power of exponent."""
    tensors = [operand for operand in (input, exponent) if isinstance(operand, torch.Tensor)]
    if out is None and any(tensor.is_cuda for tensor in tensors) and torch.is_autocast_enabled("cuda"):
        input, exponent = (autocast(x, dtype=torch.float32)[0] if torch.is_tensor(x) else x for x in (input, exponent))
    if isinstance(input, torch.Tensor):
        check_exponent(input.dtype, exponent)
    return _pow(input, exponent, out=out)


def minimum(*inputs: Operand, out: torch.Tensor | None = None) -> torch.Tensor:
    """The least of any number of inputs, in one launch for up to 64. NaN wins."""
    return _in_batches(_minimum, inputs, out)


def maximum(*inputs: Operand, out: torch.Tensor | None = None) -> torch.Tensor:
    """The greatest of any number of inputs, in one launch for up to 64. NaN wins.

    >>> maximum(torch.tensor([1, 5]), torch.tensor([4, 2]), 4.5)
    tensor([4.5000, 5.0000])
    """
    return _in_batches(_maximum, inputs, out)


def _in_batches(
    extreme: Callable[..., torch.Tensor], inputs: Sequence[Operand], out: torch.Tensor | None
) -> torch.Tensor:
    """Each input is an argument of the kernel, and those have limited room."""
    if len(inputs) > _MOST_INPUTS:  # numbers last, as the op takes them, so that the first batch has a tensor
        inputs = sorted(inputs, key=lambda input: isinstance(input, Real))
    while len(inputs) > _MOST_INPUTS:
        inputs = [extreme(*inputs[:_MOST_INPUTS]), *inputs[_MOST_INPUTS:]]
    return extreme(*inputs, out=out)


def where(condition: torch.Tensor, input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """`input` where `condition` holds, and `other` elsewhere."""
    _check_integers("where", input, other)
    return _where(condition, input, other, out=out)


def clamp(
    input: torch.Tensor, min: Operand | None = None, max: Operand | None = None, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """minimum(maximum(input, min), max). Either bound may be None."""
    if min is None and max is None:
        raise ArgumentError("clamp: at least one of min and max must not be None")
    bounds = [bound for bound in (min, max) if bound is not None]
    _check_integers("clamp", input, *bounds)
    clamping = _clamp_max if min is None else _clamp_min if max is None else _clamp
    return clamping(input, *bounds, out=out)


def _check_integers(op: str, *operands: Any) -> None:
    """A bound or a fill that the result's integer type cannot hold would wrap."""
    if any(type(operand) is int for operand in operands) and not any(type(operand) is float for operand in operands):
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
        if tensors and not any(tensor.is_floating_point() for tensor in tensors):
            deciding = [tensor for tensor in tensors if tensor.dim()] or tensors
            check_representable(op, functools.reduce(torch.promote_types, {t.dtype for t in deciding}), *operands)


def mul(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input × other."""
    return _mul(input, other, out=out)


def remainder(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The remainder with the sign of `other`. For integers, a divisor of zero gives zero."""
    return _remainder(input, other, out=out)


def fmod(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The remainder with the sign of `input`. For integers, a divisor of zero gives zero."""
    return _fmod(input, other, out=out)


def eq(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input == other."""
    return _eq(input, other, out=out)


def ne(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input != other."""
    return _ne(input, other, out=out)


def lt(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input < other."""
    return _lt(input, other, out=out)


def le(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input <= other."""
    return _le(input, other, out=out)


def gt(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input > other."""
    return _gt(input, other, out=out)


def ge(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input >= other."""
    return _ge(input, other, out=out)


def bitwise_and(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input & other, of integers or bools."""
    return _bitwise_and(input, other, out=out)


def bitwise_or(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input | other, of integers or bools."""
    return _bitwise_or(input, other, out=out)


def bitwise_xor(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input ^ other, of integers or bools."""
    return _bitwise_xor(input, other, out=out)


def logical_and(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Whether both are other than zero."""
    return _logical_and(input, other, out=out)


def logical_or(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Whether either is other than zero."""
    return _logical_or(input, other, out=out)


def logical_xor(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Whether exactly one is other than zero."""
    return _logical_xor(input, other, out=out)


def bitwise_not(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """~input, of integers or bools."""
    return _bitwise_not(input, out=out)


def logical_not(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Whether `input` is zero."""
    return _logical_not(input, out=out)
