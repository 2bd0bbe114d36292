"""PyTorch's reductions, on values."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritonops.codegen.builder import FUNCTIONS, FusionError, UnsupportedTypeError, Value, call
from tritonops.codegen.expression import compute_dtype
from tritonops.codegen.functions import clamp, fusable, to, where
from tritonops.errors import ArgumentError
from tritonops.geometry import Ints


class Extreme(NamedTuple):
    values: Value
    indices: Value


def _dims(op: str, input: Value, dim: Any) -> Ints:
    listed = () if dim is None else dim if isinstance(dim, (tuple, list)) else (dim,)
    bound = max(input.ndim, 1)
    if not all(-bound <= operator.index(entry) < bound for entry in listed):
        raise IndexError(f"{op}: dim must be from {-bound} to {bound - 1}, got {dim}")
    dims = sorted(entry % bound for entry in listed)
    if len(set(dims)) < len(dims):
        raise ArgumentError(f"{op}: dim {dim} names an axis twice")
    return tuple(dims if dims and input.ndim else range(input.ndim))


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    """Give a function of (input, dims), which keeps the dims, PyTorch's arguments."""
    name = function.__name__.rstrip("_")

    def reduction(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
        dims = _dims(name, input, dim)
        result = function(input if dtype is None else to(input, dtype), dims)
        return input.builder.squeeze(result if dtype is None else to(result, dtype), () if keepdim else dims)

    FUNCTIONS[name] = reduction
    return reduction


def _floating(op: str, input: Value) -> Value:
    if not input.dtype.is_floating_point:
        raise UnsupportedTypeError(f"{op}: input must be floating-point, got dtype {input.dtype}")
    return input


def _ordered(op: str, input: Value, dims: Ints) -> Value:
    if input.dtype != torch.bool:
        return input.builder.reduce(op, input, dims)
    result = input.builder.reduce(op, to(input, torch.uint8), dims)
    return result if op.startswith("arg") else to(result, torch.bool)


@_reduction
def sum_(input: Value, dims: Ints) -> Value:
    return input.builder.reduce("sum", input if input.dtype.is_floating_point else to(input, torch.int64), dims)


@_reduction
def mean(input: Value, dims: Ints) -> Value:
    return input.builder.reduce("sum", _floating("mean", input), dims) / input.builder.count(input, dims)


@_reduction
def amax(input: Value, dims: Ints) -> Value:
    return _ordered("amax", input, dims)


@_reduction
def amin(input: Value, dims: Ints) -> Value:
    return _ordered("amin", input, dims)


@_reduction
def argmax(input: Value, dims: Ints) -> Value:
    return _ordered("argmax", input, dims)


@_reduction
def argmin(input: Value, dims: Ints) -> Value:
    return _ordered("argmin", input, dims)


def _extreme(name: str, input: Value, dim: Any = None, keepdim: bool = False) -> Any:
    """`torch.max` and `torch.min`: of everything, of two tensors, or along one dim, with the indices."""
    if isinstance(dim, Value) and not dim.is_number:
        return call(f"{name}imum", input, dim)
    if dim is None:
        extreme: Any = call(f"a{name}", input)
        if not input.dtype.is_floating_point:
            return extreme
        # Its gradient is shared among the NaNs, if there are any, where that of amax is NaN everywhere.
        is_extreme = (input == extreme) | (input != input)
        mean = call("sum", call("where", is_extreme, input, 0)) / call("sum", is_extreme)
        return input.builder.derive("straight_through", [extreme, mean], input.dtype)
    builder, dims = input.builder, _dims(name, input, operator.index(dim))
    indices = _ordered(f"arg{name}", input, dims)
    # The gradient goes to the one element that `indices` names, where that of amax is shared among equal ones.
    values = builder.derive(
        "credit", [_ordered(f"a{name}", input.builder.apply("detach", input), dims), input, indices], input.dtype, dims
    )
    return Extreme(*(builder.squeeze(value, () if keepdim else dims) for value in (values, indices)))


FUNCTIONS |= {name: functools.partial(_extreme, name) for name in ("max", "min")}


@fusable
def var(input: Value, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None) -> Value:
    if isinstance(dim, bool):  # var(input, unbiased)
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    builder, dims = input.builder, _dims("var", input, dim)
    freedom = clamp(builder.count(input, dims) - correction, min=0)
    return builder.squeeze(builder.reduce("m2", _floating("var", input), dims) / freedom, () if keepdim else dims)


@fusable
def std(input: Value, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None) -> Value:
    variance = var(input, dim, unbiased, keepdim, correction=correction)
    return where(variance == 0, 0, where(variance == 0, 1, variance).sqrt())  # PyTorch's gradient at zero is zero


@fusable
def var_mean(
    input: Value, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> tuple[Value, Value]:
    variance = var(input, dim, unbiased, keepdim, correction=correction)
    return variance, mean(input, None if isinstance(dim, bool) else dim, keepdim)


@fusable
def linalg_vector_norm(
    input: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    """PyTorch's decomposition of it has a gradient of NaN at zero, where the op's own is zero."""
    x: Any = _floating("norm", input if dtype is None else to(input, dtype))
    if isinstance(ord, (Value, str)) or -math.inf < ord < 0:
        raise FusionError("fuse: cannot fuse norm unless its order is a constant that is infinite or not negative")
    if math.isinf(ord):
        return (amax if ord > 0 else amin)(x.abs(), dim, keepdim)
    if ord in (0, 1):
        return sum_(x.abs() if ord else (x != 0).to(x.dtype), dim, keepdim)
    total: Any = sum_(x * x if ord == 2 else where(x == 0, 0, where(x == 0, 1, x).abs() ** ord), dim, keepdim)
    return where(total == 0, 0, where(total == 0, 1, total) ** (1 / ord))


@fusable
def norm(
    input: Value, p: Any = None, dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None
) -> Value:
    if out is not None:
        raise FusionError("fuse: cannot fuse norm with out=")
    is_default = p is None or (isinstance(p, str) and p == "fro")
    return linalg_vector_norm(input, 2 if is_default else p, dim, keepdim, dtype=dtype)


def _vector_product(op: str, rank: int, input: Value, vector: Value) -> Value:
    if (input.ndim, vector.ndim) != (rank, 1) or input.dtype != vector.dtype:
        given = " and ".join(f"{each.ndim} axes in {each.dtype}" for each in (input, vector))
        raise ArgumentError(f"{op}: the operands must have {rank} and 1 axes, and one dtype; got {given}")
    return call("sum", input * input.builder.expand(vector, input, matched=1), -1, dtype=input.dtype)


FUNCTIONS["mv"] = lambda input, vec: _vector_product("mv", 2, input, vec)
FUNCTIONS["dot"] = lambda input, tensor: _vector_product("dot", 1, input, tensor)
FUNCTIONS["vdot"] = lambda input, other: _vector_product("vdot", 1, input, other)


@fusable
def layer_norm(
    input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, *, out_dtype: Any = None
) -> Value:
    """In two sums, where PyTorch's decomposition would take four."""
    dims = _dims("layer_norm", _floating("layer_norm", input), tuple(range(-len(normalized_shape), 0)))
    x = to(input, compute_dtype(input.dtype))
    centered = x - mean(x, dims, True)
    y = centered * (mean(centered * centered, dims, True) + eps).rsqrt()
    y = y if weight is None else y * input.builder.expand(weight, y, matched=len(dims))
    y = y if bias is None else y + input.builder.expand(bias, y, matched=len(dims))
    return input.builder.convert(y, out_dtype or input.dtype)


@_reduction
def logsumexp(input: Any, dims: Ints) -> Value:
    input = input * 1.0
    peak = _ordered("amax", input.builder.apply("detach", input), dims)
    shift = where(peak.isinf(), 0, peak)
    return shift + input.builder.reduce("sum", (input - shift).exp(), dims).log()


@fusable
def softmax(input: Value, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Value:
    input = _floating("softmax", input if dtype is None else to(input, dtype))
    powers = (input - amax(input.builder.apply("detach", input), dim, True)).exp()
    return powers / sum_(powers, dim, True)


@fusable
def log_softmax(input: Value, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Value:
    input = _floating("log_softmax", input if dtype is None else to(input, dtype))
    shifted = input - amax(input.builder.apply("detach", input), dim, True)
    return shifted - sum_(shifted.exp(), dim, True).log()
