"""Elementwise ops, with the arguments of their equivalents in `torch`. All broadcast, and take numbers for tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch

from tritonops.autograd.common.arguments import widened
from tritonops.autograd.common.generated import Named, define, require_number
from tritonops.codegen.builder import FUNCTIONS
from tritonops.codegen.formula import Formula
from tritonops.codegen.functions import SIMPLE_POWERS, check_exponent, check_representable
from tritonops.errors import ArgumentError

Operand = torch.Tensor | float

_MOST_INPUTS = 64


class _Power(Named):
    """A simple exponent, such as 2, becomes part of the formula."""

    def program(self) -> tuple[Any, Sequence[Any]]:
        formula, (input, exponent) = super().program()
        if type(exponent) in (int, float) and exponent in SIMPLE_POWERS:
            return _simple_power(exponent), (input,)
        return formula, (input, exponent)


@functools.lru_cache(typed=True)
def _simple_power(exponent: float) -> Formula:
    return Formula("pow", lambda input: FUNCTIONS["pow"](input, exponent))


_add = define("add", "input other", FUNCTIONS["add"])
_sub = define("sub", "input other", FUNCTIONS["sub"])
_div = define("div", "input other", FUNCTIONS["div"])
_trunc_divide = define("trunc_divide", "input other", FUNCTIONS["trunc_divide"])
_floor_divide = define("floor_divide", "input other", FUNCTIONS["floor_divide"])
_pow = define("pow", "input exponent", FUNCTIONS["pow"], _Power)
_minimum = define("minimum", "*inputs", FUNCTIONS["minimum"])
_maximum = define("maximum", "*inputs", FUNCTIONS["maximum"])
_where = define("where", "condition input other", FUNCTIONS["where"])
_clamp = define("clamp", "input min max", FUNCTIONS["clamp"])
_clamp_min = define("clamp_min", "input min", FUNCTIONS["clamp_min"])
_clamp_max = define("clamp_max", "input max", FUNCTIONS["clamp_max"])
_mul = define("mul", "input other", FUNCTIONS["mul"])
_remainder = define("remainder", "input other", FUNCTIONS["remainder"])
_fmod = define("fmod", "input other", FUNCTIONS["fmod"])
_eq = define("eq", "input other", FUNCTIONS["eq"])
_ne = define("ne", "input other", FUNCTIONS["ne"])
_lt = define("lt", "input other", FUNCTIONS["lt"])
_le = define("le", "input other", FUNCTIONS["le"])
_gt = define("gt", "input other", FUNCTIONS["gt"])
_ge = define("ge", "input other", FUNCTIONS["ge"])
_bitwise_and = define("bitwise_and", "input other", FUNCTIONS["bitwise_and"])
_bitwise_or = define("bitwise_or", "input other", FUNCTIONS["bitwise_or"])
_bitwise_xor = define("bitwise_xor", "input other", FUNCTIONS["bitwise_xor"])
_logical_and = define("logical_and", "input other", FUNCTIONS["logical_and"])
_logical_or = define("logical_or", "input other", FUNCTIONS["logical_or"])
_logical_xor = define("logical_xor", "input other", FUNCTIONS["logical_xor"])
_bitwise_not = define("bitwise_not", "input", FUNCTIONS["bitwise_not"])
_logical_not = define("logical_not", "input", FUNCTIONS["logical_not"])


def add(input: Operand, other: Operand, *, alpha: float = 1, out: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `input + alpha × other` for each element.

    It differs from `torch.add` only in rounding. A float16 result with `alpha` is rounded once, while PyTorch's CPU
    kernel also rounds the product.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        alpha: The number that multiplies `other`.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.add(torch.tensor([1, 2]), torch.tensor([[10], [20]]), alpha=2)
        tensor([[21, 22],
                [41, 42]])
    """
    if type(alpha) is int and alpha == 1:
        return _add(input, other, out=out)
    return _add(input, other, require_number("add", "alpha", alpha), out=out)


def sub(input: Operand, other: Operand, *, alpha: float = 1, out: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `input − alpha × other` for each element.

    It differs from `torch.sub` only in rounding. A float16 result with `alpha` is rounded once, while PyTorch's CPU
    kernel also rounds the product.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        alpha: The number that multiplies `other`.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.sub(10, torch.tensor([1, 2]), alpha=2)
        tensor([8, 6])
    """
    if type(alpha) is int and alpha == 1:
        return _sub(input, other, out=out)
    return _sub(input, other, require_number("sub", "alpha", alpha), out=out)


def div(
    input: Operand, other: Operand, *, rounding_mode: str | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Divide `input` by `other`, element by element.

    Where the result is an integer, division by zero gives 0. `torch.div` raises for that on the CPU, and leaves it
    undefined on a GPU. Floor division in float16 is rounded once, while PyTorch's CPU kernel also rounds midway.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        rounding_mode: `None` for true division, `"trunc"` to round the quotient towards zero, or `"floor"` to round it
            down.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.div(torch.tensor([7, -7, 7]), torch.tensor([2, 2, 0]), rounding_mode="floor")
        tensor([ 3, -4,  0])
    """
    if rounding_mode not in (None, "trunc", "floor"):
        raise ArgumentError(f"div: rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")
    divide = _div if rounding_mode is None else _trunc_divide if rounding_mode == "trunc" else _floor_divide
    return divide(input, other, out=out)


def pow(input: Operand, exponent: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Raise `input` to the power of `exponent`, element by element.

    It does not differ from `torch.pow`.

    Args:
        input, exponent: Tensors or numbers, which broadcast together. An integer tensor cannot be raised to a negative
            Python integer.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.pow(torch.tensor([2, 3]), 2)
        tensor([4, 9])
    """
    if out is None:
        input, exponent = (widened("pow.Tensor_Tensor", x)[0] if torch.is_tensor(x) else x for x in (input, exponent))
    if isinstance(input, torch.Tensor):
        check_exponent(input.dtype, exponent)
    return _pow(input, exponent, out=out)


def minimum(*inputs: Operand, out: torch.Tensor | None = None) -> torch.Tensor:
    """Take the least of any number of operands, element by element.

    `torch.minimum` takes exactly two tensors, while this also takes more operands, and numbers. One launch handles up
    to 64 of them. A NaN in any operand gives NaN. Equal operands share the gradient as they would in nested calls on
    two operands.

    Args:
        *inputs: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.minimum(torch.tensor([1, 5]), torch.tensor([4, 3]), 2)
        tensor([1, 2])
    """
    return _in_batches(_minimum, inputs, out)


def maximum(*inputs: Operand, out: torch.Tensor | None = None) -> torch.Tensor:
    """Take the greatest of any number of operands, element by element.

    `torch.maximum` takes exactly two tensors, while this also takes more operands, and numbers. One launch handles up
    to 64 of them. A NaN in any operand gives NaN. Equal operands share the gradient as they would in nested calls on
    two operands.

    Args:
        *inputs: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.maximum(torch.tensor([1, 5]), torch.tensor([3, 2]), 4)
        tensor([4, 5])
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
    """Take each element from `input` where `condition` is true, and from `other` elsewhere.

    Unlike `torch.where`, it has no form that takes a condition alone and returns indices.

    Args:
        condition: A bool tensor.
        input, other: Tensors or numbers, which broadcast together with `condition`.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.where(torch.tensor([True, False]), torch.tensor([1, 2]), 0)
        tensor([1, 0])
    """
    _check_integers("where", input, other)
    return _where(condition, input, other, out=out)


def clamp(
    input: torch.Tensor, min: Operand | None = None, max: Operand | None = None, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Limit each element to a range, as `minimum(maximum(input, min), max)`.

    Unlike `torch.clamp`, it takes a tensor for one bound and a number for the other. Where the input equals a bound,
    the whole gradient goes to the input. PyTorch 2.11 does the same, but 2.14 gives the input none or half of it. At
    NaN the gradient is 0, while PyTorch's depends on its version.

    Args:
        input: A tensor.
        min, max: The bounds, as tensors or numbers that broadcast with `input`. One of them may be `None`.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.clamp(torch.tensor([-5, 1, 5]), 0, torch.tensor([2, 2, 3]))
        tensor([0, 1, 3])
    """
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
    """Multiply two operands, element by element.

    It does not differ from `torch.mul`.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.mul(torch.tensor([1, 2]), torch.tensor([[10], [20]]))
        tensor([[10, 20],
                [20, 40]])
    """
    return _mul(input, other, out=out)


def remainder(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Compute the remainder of `input / other` that has the sign of `other`.

    An integer divisor of zero gives 0. `torch.remainder` raises for that on the CPU, and leaves it undefined on a GPU.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.remainder(torch.tensor([7, -7]), 3)
        tensor([1, 2])
    """
    return _remainder(input, other, out=out)


def fmod(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Compute the remainder of `input / other` that has the sign of `input`.

    Unlike `torch.fmod`, it takes a number as `input`. An integer divisor of zero gives 0, as in :func:`remainder`.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.fmod(torch.tensor([7, -7]), 3)
        tensor([ 1, -1])
    """
    return _fmod(input, other, out=out)


def eq(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where `input == other`.

    Unlike `torch.eq`, it also takes a number as `input`.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.eq(torch.tensor([1, 2, 3]), 2)
        tensor([False,  True, False])
    """
    return _eq(input, other, out=out)


def ne(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where `input != other`.

    Unlike `torch.ne`, it also takes a number as `input`.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.ne(torch.tensor([1, 2, 3]), 2)
        tensor([ True, False,  True])
    """
    return _ne(input, other, out=out)


def lt(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where `input < other`.

    Unlike `torch.lt`, it also takes a number as `input`.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.lt(torch.tensor([1, 2, 3]), 2)
        tensor([ True, False, False])
    """
    return _lt(input, other, out=out)


def le(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where `input <= other`.

    Unlike `torch.le`, it also takes a number as `input`.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.le(torch.tensor([1, 2, 3]), 2)
        tensor([ True,  True, False])
    """
    return _le(input, other, out=out)


def gt(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where `input > other`.

    Unlike `torch.gt`, it also takes a number as `input`.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.gt(torch.tensor([1, 2, 3]), 2)
        tensor([False, False,  True])
    """
    return _gt(input, other, out=out)


def ge(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where `input >= other`.

    Unlike `torch.ge`, it also takes a number as `input`.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.ge(torch.tensor([1, 2, 3]), 2)
        tensor([False,  True,  True])
    """
    return _ge(input, other, out=out)


def bitwise_and(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `input & other` for each element.

    It does not differ from `torch.bitwise_and`.

    Args:
        input, other: Integer or bool tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.bitwise_and(torch.tensor([0b0011, 0b1100]), 0b0110)
        tensor([2, 4])
    """
    return _bitwise_and(input, other, out=out)


def bitwise_or(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `input | other` for each element.

    It does not differ from `torch.bitwise_or`.

    Args:
        input, other: Integer or bool tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.bitwise_or(torch.tensor([0b0011, 0b1100]), 0b0110)
        tensor([ 7, 14])
    """
    return _bitwise_or(input, other, out=out)


def bitwise_xor(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Compute `input ^ other` for each element.

    It does not differ from `torch.bitwise_xor`.

    Args:
        input, other: Integer or bool tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.bitwise_xor(torch.tensor([0b0011, 0b1100]), 0b0110)
        tensor([ 5, 10])
    """
    return _bitwise_xor(input, other, out=out)


def logical_and(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where both operands are nonzero.

    Unlike `torch.logical_and`, it also takes a number as either operand.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.logical_and(torch.tensor([0, 0, 2]), torch.tensor([0, 3, 3]))
        tensor([False, False,  True])
    """
    return _logical_and(input, other, out=out)


def logical_or(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where at least one operand is nonzero.

    Unlike `torch.logical_or`, it also takes a number as either operand.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.logical_or(torch.tensor([0, 0, 2]), torch.tensor([0, 3, 3]))
        tensor([False,  True,  True])
    """
    return _logical_or(input, other, out=out)


def logical_xor(input: Operand, other: Operand, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where exactly one operand is nonzero.

    Unlike `torch.logical_xor`, it also takes a number as either operand.

    Args:
        input, other: Tensors or numbers, which broadcast together.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.logical_xor(torch.tensor([0, 0, 2]), torch.tensor([0, 3, 3]))
        tensor([False,  True, False])
    """
    return _logical_xor(input, other, out=out)


def bitwise_not(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Invert the bits of each element.

    It does not differ from `torch.bitwise_not`.

    Args:
        input: An integer or bool tensor.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.bitwise_not(torch.tensor([0, 15], dtype=torch.uint8))
        tensor([255, 240], dtype=torch.uint8)
    """
    return _bitwise_not(input, out=out)


def logical_not(input: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where `input` is zero.

    It does not differ from `torch.logical_not`.

    Args:
        input: A tensor.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.logical_not(torch.tensor([0, 2]))
        tensor([ True, False])
    """
    return _logical_not(input, out=out)
