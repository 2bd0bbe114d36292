"""Conversions between element types."""

from __future__ import annotations

import math

import torch
from torch import Tensor, fx

from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.registry import lower
from tritonops.onnx_import.tensors import FLOAT8S, torch_dtype


@lower("Cast")
def cast(ctx: NodeContext, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> fx.Node | Value:
    """Convert `x` to another element type. `round_mode` is only for a type that torch lacks."""
    if to == x.element_type:
        return x
    if to in FLOAT8S:
        return ctx.call(to_float8, x, FLOAT8S[to], bool(saturate))
    return ctx.emit.method("to", x, ctx.emit.dtype(to))


@lower("CastLike")
def cast_like(ctx: NodeContext, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> fx.Node | Value:
    if not like.element_type:
        return ctx.emit.method("to", x, ctx.call(getattr, like, "dtype"))
    return cast(ctx, x, to=like.element_type, saturate=saturate)


def to_float8(x: Tensor, dtype: torch.dtype, saturate: bool) -> Tensor:
    limit = torch.finfo(dtype).max
    x = x.to(torch.float64 if x.dtype == torch.float64 else torch.float32)
    if saturate:
        return x.clamp(-limit, limit).to(dtype)
    # Some versions of torch saturate this one type, which has no infinity. 464 is the last number to round to 448.
    return (x.masked_fill(x.abs() > 464, math.nan) if dtype == torch.float8_e4m3fn else x).to(dtype)


@lower("BitCast")
def bit_cast(ctx: NodeContext, x: Value, *, to: int) -> fx.Node:
    if torch_dtype(to).itemsize != torch_dtype(x.element_type).itemsize:
        raise OnnxError("the two types differ in width")
    return ctx.emit.method("view", x, torch_dtype(to))
