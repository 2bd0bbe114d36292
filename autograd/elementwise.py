"""Elementwise ops, with the arguments of their twins in `torch`. All broadcast, and take numbers for tensors."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritonops.autograd._arguments import autocast
from tritonops.autograd._destinations import into
from tritonops.autograd._generated import constant_under_compile, define, fused, require_number
from tritonops.codegen.builder import FUNCTIONS
from tritonops.codegen.formula import Formula
from tritonops.codegen.functions import SIMPLE_POWERS, check_exponent, check_representable
from tritonops.errors import ArgumentError

__all__ = [
    "Add",
    "BitwiseAnd",
    "BitwiseNot",
    "BitwiseOr",
    "BitwiseXor",
    "Clamp",
    "ClampMax",
    "ClampMin",
    "Div",
    "Eq",
    "FloorDivide",
    "Fmod",
    "Ge",
    "Gt",
    "Le",
    "LogicalAnd",
    "LogicalNot",
    "LogicalOr",
    "LogicalXor",
    "Lt",
    "Maximum",
    "Minimum",
    "Mul",
    "Ne",
    "Pow",
    "Remainder",
    "Sub",
    "TruncDivide",
    "Where",
    "add",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "clamp",
    "div",
    "eq",
    "fmod",
    "ge",
    "gt",
    "le",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lt",
    "maximum",
    "minimum",
    "mul",
    "ne",
    "pow",
    "remainder",
    "sub",
    "where",
]

Operand = torch.Tensor | float

Add, _add = define("add", "input other", FUNCTIONS["add"])
Sub, _sub = define("sub", "input other", FUNCTIONS["sub"])
Div, _div = define("div", "input other", FUNCTIONS["div"])
TruncDivide, _trunc_divide = define("trunc_divide", "input other", FUNCTIONS["trunc_divide"])
FloorDivide, _floor_divide = define("floor_divide", "input other", FUNCTIONS["floor_divide"])
Pow, _pow = define("pow", "input exponent", FUNCTIONS["pow"])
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
        return into("add", out, _add, input, other)
    return into("add", out, _add, input, other, require_number("add", "alpha", alpha))


def sub(input: Operand, other: Operand, *, alpha: float = 1, out: torch.Tensor | None = None) -> torch.Tensor:
    """input − alpha × other."""
    if type(alpha) is int and alpha == 1:
        return into("sub", out, _sub, input, other)
    return into("sub", out, _sub, input, other, require_number("sub", "alpha", alpha))


def div(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """input / other, rounded as `rounding_mode` says. Where the result is an integer, x / 0 is 0."""
    if rounding_mode not in (None, "trunc", "floor"):
        raise ArgumentError(f"div: rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")
    divide = _div if rounding_mode is None else _trunc_divide if rounding_mode == "trunc" else _floor_divide
    return into("div", out, divide, input, other)


def pow(input: Operand, exponent: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input to the power of exponent."""
    tensors = [operand for operand in (input, exponent) if isinstance(operand, torch.Tensor)]
    if out is None and any(tensor.is_cuda for tensor in tensors) and torch.is_autocast_enabled("cuda"):
        input, exponent = (autocast(x, dtype=torch.float32)[0] if torch.is_tensor(x) else x for x in (input, exponent))
    if isinstance(input, torch.Tensor) and type(exponent) in (int, float):
        check_exponent(input.dtype, exponent)
        if exponent in SIMPLE_POWERS:
            return into("pow", out, functools.partial(_simple_power, exponent=exponent), input)
    return into("pow", out, _pow, input, exponent)


def _simple_power(input: torch.Tensor, exponent: float) -> torch.Tensor:
    return fused(_power_text(input.dtype, input.dim(), exponent), None, input)[0]


@constant_under_compile
def _power_text(dtype: torch.dtype, rank: int, exponent: float) -> str:
    return _power_formula(exponent).expression(((dtype, rank),), torch.get_default_dtype()).text


@functools.lru_cache(typed=True)
def _power_formula(exponent: float) -> Formula:
    return Formula("pow", lambda input: input**exponent)


def minimum(*inputs: Operand, out: torch.Tensor | None = None) -> torch.Tensor:
    """The least of any number of inputs, in one launch. NaN wins."""
    return into("minimum", out, _minimum, *inputs)


def maximum(*inputs: Operand, out: torch.Tensor | None = None) -> torch.Tensor:
    """The greatest of any number of inputs, in one launch. NaN wins."""
    return into("maximum", out, _maximum, *inputs)


def where(condition: torch.Tensor, input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """`input` where `condition` holds, and `other` elsewhere."""
    _check_integers("where", input, other)
    return into("where", out, _where, condition, input, other)


def clamp(
    input: torch.Tensor, min: Operand | None = None, max: Operand | None = None, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """minimum(maximum(input, min), max). Either bound may be None."""
    if min is None and max is None:
        raise ArgumentError("clamp: at least one of min and max must not be None")
    bounds = [bound for bound in (min, max) if bound is not None]
    _check_integers("clamp", input, *bounds)
    return into("clamp", out, _clamp_max if min is None else _clamp_min if max is None else _clamp, input, *bounds)


def _check_integers(op: str, *operands: Any) -> None:
    """A bound or a fill that the result's integer type cannot hold would wrap."""
    if any(type(operand) is int for operand in operands) and not any(type(operand) is float for operand in operands):
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
        if tensors and not any(tensor.is_floating_point() for tensor in tensors):
            deciding = [tensor for tensor in tensors if tensor.dim()] or tensors
            check_representable(op, functools.reduce(torch.promote_types, {t.dtype for t in deciding}), *operands)


def mul(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input × other."""
    return into("mul", out, _mul, input, other)


def remainder(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The remainder with the sign of `other`. For integers, a divisor of zero gives zero."""
    return into("remainder", out, _remainder, input, other)


def fmod(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The remainder with the sign of `input`. For integers, a divisor of zero gives zero."""
    return into("fmod", out, _fmod, input, other)


def eq(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input == other."""
    return into("eq", out, _eq, input, other)


def ne(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input != other."""
    return into("ne", out, _ne, input, other)


def lt(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input < other."""
    return into("lt", out, _lt, input, other)


def le(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input <= other."""
    return into("le", out, _le, input, other)


def gt(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input > other."""
    return into("gt", out, _gt, input, other)


def ge(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input >= other."""
    return into("ge", out, _ge, input, other)


def bitwise_and(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input & other, of integers or bools."""
    return into("bitwise_and", out, _bitwise_and, input, other)


def bitwise_or(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input | other, of integers or bools."""
    return into("bitwise_or", out, _bitwise_or, input, other)


def bitwise_xor(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """input ^ other, of integers or bools."""
    return into("bitwise_xor", out, _bitwise_xor, input, other)


def logical_and(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Whether both are other than zero."""
    return into("logical_and", out, _logical_and, input, other)


def logical_or(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Whether either is other than zero."""
    return into("logical_or", out, _logical_or, input, other)


def logical_xor(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Whether exactly one is other than zero."""
    return into("logical_xor", out, _logical_xor, input, other)


def bitwise_not(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """~input, of integers or bools."""
    return into("bitwise_not", out, _bitwise_not, input)


def logical_not(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Whether `input` is zero."""
    return into("logical_not", out, _logical_not, input)
