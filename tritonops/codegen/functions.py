"""PyTorch's elementwise functions and operators, on values: each is a primitive or a line of mathematics."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tritonops.codegen.builder import FUNCTIONS, FusionError, UnsupportedTypeError, Value, builder_of
from tritonops.codegen.expression import DTYPES, HALVES
from tritonops.codegen.primitives import COMPARISONS, LIBDEVICE, Promotion
from tritonops.errors import ArgumentError

F = TypeVar("F", bound=Callable[..., Any])


def fusable(function: F) -> F:
    """Let `function` stand for the PyTorch function and method of its name."""
    FUNCTIONS[function.__name__.rstrip("_")] = function
    return function


def _apply(op: str, *operands: Any) -> Value:
    return builder_of(*operands).apply(op, *operands)


def refuse_inplace(name: str, inplace: bool) -> None:
    if inplace:
        raise FusionError(f"fuse: cannot fuse {name} with inplace=True")


def _unary(op: str) -> Callable[..., Value]:
    return lambda input: _apply(op, input)


def _binary(op: str) -> Callable[..., Value]:
    return lambda input, other: _apply(op, input, other)


def _logical(op: str) -> Callable[..., Value]:
    def logical(input: Any, other: Any) -> Value:
        builder = builder_of(input, other)
        return builder.apply(op, *(builder.convert(builder.lift(value), torch.bool) for value in (input, other)))

    return logical


def _extreme(op: str) -> Callable[..., Value]:
    def extreme(input: Any, *others: Any, other: Any = None) -> Value:
        operands = (input, *others) if other is None else (input, *others, other)
        return functools.reduce(_binary(op), builder_of(*operands).promote(operands, Promotion.ORDERING))

    return extreme


def _scaled(op: str) -> Callable[..., Value]:
    def scaled(input: Any, other: Any, alpha: Any = None) -> Value:
        builder = builder_of(input, other, alpha)
        if op == "sub" and torch.bool in (builder.lift(input).dtype, builder.lift(other).dtype):
            raise UnsupportedTypeError("sub: an operand is bool; use logical_xor or logical_not")
        input, other = builder.promote((input, other))
        if alpha is not None:
            alpha = builder.lift(alpha)
            if alpha.dtype.is_floating_point and not input.dtype.is_floating_point:
                raise ArgumentError(f"{op}: for operands of dtype {input.dtype}, alpha must be an integer, got a float")
            if alpha.dtype == torch.bool and input.dtype != torch.bool:
                raise ArgumentError(f"{op}: a bool alpha needs bool operands, got dtype {input.dtype}")
            other = other * builder.convert(alpha, input.dtype)
        return builder.apply(op, input, other)

    return scaled


_UNARY = (*LIBDEVICE, "neg", "abs", "sign", "floor", "ceil", "trunc", "round", "sqrt")
_BINARY = (*COMPARISONS, "mul", "floor_divide", "fmod", "remainder", "atan2", "hypot", "copysign", "logaddexp")
FUNCTIONS |= {name: _unary(name) for name in (*_UNARY, "bitwise_not")}
FUNCTIONS |= {name: _binary(name) for name in (*_BINARY, "bitwise_and", "bitwise_or", "bitwise_xor")}
FUNCTIONS |= {name: _binary(name) for name in ("bitwise_left_shift", "bitwise_right_shift", "fmin", "fmax")}
FUNCTIONS |= {f"logical_{name}": _logical(f"bitwise_{name}") for name in ("and", "or", "xor")}
FUNCTIONS |= {name: _extreme(name) for name in ("minimum", "maximum")}
FUNCTIONS |= {name: _scaled(name) for name in ("add", "sub")}


@fusable
def div(input: Any, other: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode not in (None, "trunc", "floor"):
        raise ArgumentError(f"div: rounding_mode must be None, 'trunc' or 'floor', got {rounding_mode!r}")
    return (
        trunc_divide(input, other)
        if rounding_mode == "trunc"
        else _apply("floor_divide" if rounding_mode else "div", input, other)
    )


@fusable
def trunc_divide(input: Any, other: Any) -> Value:
    builder = builder_of(input, other)
    input, other = builder.promote((input, other))
    if input.dtype in HALVES and other.ndim:  # PyTorch rounds the quotient before it truncates
        return _apply("trunc", builder.derive("cast", [input / other], input.dtype))
    return _apply("trunc_divide", input, other)


# The exponents that PyTorch too computes without `pow`, which costs some fifty instructions.
SIMPLE_POWERS: dict[float, Callable[[Any], Any]] = {
    1: lambda x: x.clone(),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def check_exponent(dtype: torch.dtype, exponent: Any) -> None:
    if isinstance(exponent, int) and exponent < 0 and not dtype.is_floating_point:
        raise ArgumentError(f"pow: Integers to negative integer powers are not allowed, got exponent {exponent}")


@fusable
def pow_(input: Any, exponent: Any) -> Value:
    base, power = builder_of(input, exponent).promote((input, exponent))
    check_exponent(base.dtype, exponent)
    if not isinstance(exponent, Value) and exponent in SIMPLE_POWERS:
        return SIMPLE_POWERS[exponent](base)
    return _apply("bitwise_or", base, logical_not(power)) if base.dtype == torch.bool else _apply("pow", base, power)


@fusable
def logical_not(input: Value) -> Value:
    return _apply("bitwise_not", input.builder.convert(input, torch.bool))


def check_representable(op: str, dtype: torch.dtype, *operands: Any) -> None:
    """Refuse a Python integer that would wrap in an integer `dtype`, as PyTorch does for a bound or a fill."""
    for operand in operands:
        if isinstance(operand, int) and not dtype.is_floating_point and dtype != torch.bool:
            limits = torch.iinfo(dtype)
            if not limits.min <= operand <= limits.max:
                raise ArgumentError(f"{op}: {operand} cannot be converted to {dtype} without overflow")


@fusable
def where(condition: Any, input: Any, other: Any) -> Value:
    builder = builder_of(condition, input, other)
    condition = builder.lift(condition)
    if condition.dtype not in (torch.bool, torch.uint8):
        raise UnsupportedTypeError(f"where: condition must be a bool tensor, got dtype {condition.dtype}")
    result = builder.where(builder.convert(condition, torch.bool), input, other)
    check_representable("where", result.dtype, input, other)
    return result


@fusable
def clamp(input: Any, min: Any = None, max: Any = None) -> Value:
    if min is None and max is None:
        raise ArgumentError("clamp: at least one of min and max must not be None")
    op = "clamp_max" if min is None else "clamp_min" if max is None else "clamp"
    result = _apply(op, input, *(bound for bound in (min, max) if bound is not None))
    check_representable("clamp", result.dtype, min, max)
    return result


@fusable
def relu(input: Value, inplace: bool = False) -> Value:
    refuse_inplace("relu", inplace)
    return _apply("relu", input) if input.dtype.is_floating_point else _apply("clamp_min", input, False)


@fusable
def relu6(input: Value, inplace: bool = False) -> Value:
    refuse_inplace("relu6", inplace)
    return _apply("relu6", input) if input.dtype.is_floating_point else clamp(input, 0, 6)


@fusable
def leaky_relu(input: Value, negative_slope: Any = 0.01, inplace: bool = False) -> Value:
    refuse_inplace("leaky_relu", inplace)
    if not input.dtype.is_floating_point:
        raise UnsupportedTypeError(f"leaky_relu: not implemented for dtype {input.dtype}; accepted: floating-point")
    return _apply("leaky_relu", input, negative_slope)


@fusable
def broadcast_prelu(input: Any, weight: Any) -> Value:
    return _apply("prelu", input, weight)


@fusable
def prelu(input: Value, weight: Value) -> Value:
    trailing = tuple(range(1, input.ndim - 1)) if weight.ndim else ()
    return broadcast_prelu(input, weight.builder.unsqueeze(weight, trailing))


@fusable
def gelu(input: Any, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu: approximate argument must be either none or tanh, got {approximate!r}")
    if approximate == "none" or not input.dtype.is_floating_point:
        return _apply("gelu", input)
    return 0.5 * input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh())


@fusable
def to(input: Value, dtype: Any) -> Value:
    dtype = dtype.dtype if isinstance(dtype, Value) else dtype
    if not isinstance(dtype, torch.dtype):
        raise FusionError(f"fuse: cannot fuse to({dtype!r}); only a change of dtype")
    converted = input.builder.convert(input, dtype, rounded=True)
    return Value(input.builder, converted.index, is_number=False) if converted.is_number else converted


@fusable
def full_like(input: Value, fill_value: Any, dtype: torch.dtype | None = None) -> Value:
    return input.builder.expand(to(input.builder.lift(fill_value), dtype or input.dtype), input)


def aliased(base: Value, view: Value) -> Value:
    """Return `view`, and note that as tensors the two would share their memory."""
    base.is_shared = view.is_shared = True
    return view


@fusable
def detach(input: Value) -> Value:
    return aliased(input, _apply("detach", input))


@fusable
def unsqueeze(input: Value, dim: int) -> Value:
    if not -input.ndim - 1 <= dim <= input.ndim:
        raise IndexError(f"unsqueeze: dim must be from {-input.ndim - 1} to {input.ndim}, got {dim}")
    return aliased(input, input.builder.unsqueeze(input, (dim % (input.ndim + 1),)))


FUNCTIONS |= {
    "expit": _unary("sigmoid"),
    "clamp_min": lambda input, min: clamp(input, min=min),
    "clamp_max": lambda input, max: clamp(input, max=max),
    "masked_fill": lambda input, mask, value: where(mask, to(input.builder.lift(value), input.dtype), input),
    "zeros_like": lambda input, dtype=None: full_like(input, 0, dtype),
    "ones_like": lambda input, dtype=None: full_like(input, 1, dtype),
    "clone": lambda input: input.builder.expand(input, input),
    "positive": lambda input: input,
    "expand_as": lambda input, other: aliased(input, input.builder.expand(input, other)),
    "dim": lambda input: input.ndim,
    "size": lambda input, dim=None: input.shape if dim is None else input.shape[dim],
    "numel": lambda input: input.builder.count(input, tuple(range(input.ndim))),
}
_CASTS = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}
for _method, _dtype in (_CASTS | {"bfloat16": "bfloat16", "bool": "bool"}).items():
    FUNCTIONS[_method] = functools.partial(to, dtype=DTYPES[_dtype])

_ALIASES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"absolute": "abs", "clip": "clamp", "type_as": "to", "sgn": "sign"},
    **{"not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}
