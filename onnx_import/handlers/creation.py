"""Operators that make a tensor from numbers: constants, ranges and noise."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
import torch
from onnx import TensorProto
from torch import Tensor, fx

import tritonops
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value, fits_host, literal_value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.registry import lower


@lower("Constant", place="host")
def constant(
    ctx: NodeContext,
    *,
    value: ir.TensorProtocol | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value | fx.Node:
    if value is not None:
        return ctx.scope.stored(value)
    numbers = next(given for given in (value_float, value_floats, value_int, value_ints) if given is not None)
    dtype = torch.int64 if value_float is None and value_floats is None else torch.float32
    tensor = torch.tensor(numbers, dtype=dtype, device="cpu")
    return literal_value(tensor) if fits_host(tensor) else ctx.emit.buffer("constant", tensor)


@lower("ConstantOfShape")
def constant_of_shape(ctx: NodeContext, shape: list[int], *, value: ir.TensorProtocol | None = None) -> fx.Node:
    fill = literal_value(torch.zeros(())) if value is None else ctx.scope.stored(value)
    if fill.rank and fill.sizes != (1,) * fill.rank:
        raise OnnxError(f"value must have one element, but has shape {fill.sizes}")
    return ctx.call(full, shape, ctx.emit.as_scalar(fill), **ctx.options(fill.element_type))


def full(shape: list[int], value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        value = math.copysign(math.inf, value)  # a float32 mask in a module that is now float16
    return torch.full(shape, value, dtype=dtype, device=device)


@lower("Range")
def range_(ctx: NodeContext, start: float, limit: float, delta: float, *, stash_type: int = 1) -> fx.Node:
    return ctx.call(arange, start, limit, delta, **ctx.options(ctx.element_type))


def arange(start: Any, limit: Any, delta: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not dtype.is_floating_point:
        end = torch.sym_max(start, limit) if delta > 0 else torch.sym_min(start, limit)
        return torch.arange(start, end, delta, dtype=dtype, device=device)
    count = max(math.ceil((limit - start) / delta), 0)
    return (start + delta * torch.arange(count, dtype=torch.float64, device=device)).to(dtype)


@lower("EyeLike")
def eye_like(ctx: NodeContext, x: Value, *, dtype: int = 0, k: int = 0) -> fx.Node:
    return ctx.call(eye, ctx.emit.size(x, 0), ctx.emit.size(x, 1), k, **ctx.options(dtype or x.element_type))


def eye(rows: int, columns: int, k: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(columns, device=device) - torch.arange(rows, device=device).unsqueeze(1) == k).to(dtype)


# Noise follows `torch.manual_seed`, not `seed`: ONNX does not say which generator that is for.


def _noise(
    ctx: NodeContext, draw: Any, like: Value | None, *numbers: float, shape: Any = None, dtype: int = 0, seed: float = 0
) -> fx.Node:
    sizes = shape if like is None else ctx.call(getattr, like, "shape")
    return ctx.call(draw, *numbers, sizes, **ctx.options(dtype or (like.element_type if like else TensorProto.FLOAT)))


@lower("RandomNormal", place="kernels")
@lower("RandomNormalLike", place="kernels")
def normal(ctx: NodeContext, like: Value | None = None, *, mean: float = 0.0, scale: float = 1.0, **rest: Any) -> Any:
    return _noise(ctx, tritonops.normal, like, mean, scale, **rest)


@lower("RandomUniform", place="kernels")
@lower("RandomUniformLike", place="kernels")
def uniform(ctx: NodeContext, like: Value | None = None, *, low: float = 0.0, high: float = 1.0, **rest: Any) -> Any:
    return _noise(ctx, tritonops.uniform, like, low, high, **rest)


@lower("Bernoulli")
def bernoulli(ctx: NodeContext, p: Value, *, dtype: int = 0, seed: float = 0.0) -> fx.Node:
    drawn = ctx.call(torch.bernoulli, p)
    return ctx.emit.method("to", drawn, ctx.emit.dtype(dtype)) if dtype else drawn


@lower("Multinomial")
def multinomial(
    ctx: NodeContext, logits: Value, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float = 0.0
) -> fx.Node:
    drawn = ctx.call(torch.multinomial, ctx.call(tritonops.softmax, logits, -1), sample_size, True)
    return ctx.emit.method("to", drawn, ctx.emit.dtype(dtype))
