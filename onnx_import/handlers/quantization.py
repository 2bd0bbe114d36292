"""Linear quantization. Integer products run on the float64 kernels, where they are exact."""

from __future__ import annotations

from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor, fx

import tritonops
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.casts import to_float8
from tritonops.onnx_import.handlers.convolution import conv_arguments
from tritonops.onnx_import.registry import lower, register
from tritonops.onnx_import.tensors import FLOAT8S, INTEGERS, NARROW_RANGES, STORAGE_DTYPES, divided, type_name


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shape a scale or zero point to broadcast to `x`. It may be for the whole tensor, an axis or blocks along one."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    shape = [1] * x.ndim
    shape[axis] = x.shape[axis]
    return parameter.reshape(shape)


def _saturate(rounded: Tensor, dtype: torch.dtype) -> Tensor:
    return rounded.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@lower("QuantizeLinear")
def quantize_linear(
    ctx: NodeContext,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> fx.Node:
    target = output_dtype or (TensorProto.UINT8 if zero is None else zero.element_type)
    if target not in (*INTEGERS, *NARROW_RANGES, *FLOAT8S):
        raise OnnxError(f"quantizing to {type_name(target)} is not supported")
    divisor = ctx.emit.method("to", scale, ctx.emit.dtype(precision)) if precision else scale
    return ctx.call(quantize, x, divisor, zero, axis, block_size, target=int(target), saturate=bool(saturate))


def _in_steps(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int) -> tuple[Tensor, Tensor | int]:
    """Return `x` in units of the scale, and the offset to add once that is rounded."""
    scaled = (x.to(scale.dtype) if scale.is_floating_point() else x) / _spread(scale, x, axis, block_size)
    return scaled.float(), 0 if zero is None else _spread(zero.float(), x, axis, block_size)


def quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int, *, target: int, saturate: bool
) -> Tensor:
    scaled, offset = _in_steps(x, scale, zero, axis, block_size)
    if target in FLOAT8S:
        return to_float8(scaled + offset, FLOAT8S[target], saturate)
    rounded = scaled.round() + offset
    return _saturate(
        rounded.clamp(*NARROW_RANGES[target]) if target in NARROW_RANGES else rounded, STORAGE_DTYPES[target]
    )


@lower("DequantizeLinear")
def dequantize_linear(
    ctx: NodeContext,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> fx.Node:
    levels: Value | fx.Node = x
    if x.is_dequantized:
        levels = ctx.call(weight_levels, x, scale, zero, axis, block_size, x.element_type)
    elif x.node is not None and x.node.target is quantize and x.node.kwargs["target"] not in FLOAT8S:
        levels = ctx.call(straight_through, x, *x.node.args)
    dtype = ctx.emit.dtype(output_dtype) if output_dtype else None
    return ctx.call(dequantize, levels, scale, zero, axis, block_size, dtype)


def straight_through(levels: Tensor, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int) -> Tensor:
    """Return the `levels` of `x`, with a gradient as if they were not rounded, which is 0 where they saturate."""
    if not (torch.is_grad_enabled() and (x.requires_grad or scale.requires_grad)):
        return levels
    scaled, offset = _in_steps(x, scale, zero, axis, block)
    return levels.float() + torch.where(scaled.round() + offset == levels.float(), scaled - scaled.detach(), 0)


def weight_levels(weight: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int, target: int) -> Tensor:
    """Return the integers of type `target` nearest to a float weight, as floats, with the straight-through gradient."""
    limits = torch.iinfo(STORAGE_DTYPES[target])
    wide = torch.float64 if limits.bits > 16 else torch.float32  # float32 cannot tell all of a bias's integers apart
    scaled = weight.to(wide) / _spread(scale.to(wide), weight, axis, block)
    rounded = scaled.detach().round() + (0 if zero is None else _spread(zero.to(wide), weight, axis, block))
    levels = rounded.clamp(*NARROW_RANGES.get(target, (limits.min, limits.max)))
    return levels + torch.where(rounded == levels, scaled - scaled.detach(), 0) if scaled.requires_grad else levels


def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int, dtype: torch.dtype | None
) -> Tensor:
    centred = x.float() if zero is None else x.float() - _spread(zero.float(), x, axis, block_size)
    return (centred * _spread(scale.float(), x, axis, block_size)).to(dtype or scale.dtype)


@register("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().float().min().clamp(max=0), x.detach().float().max().clamp(min=0)
    scale = torch.where(high == low, 1.0, divided(high - low, 255))
    zero = (-low / scale).clamp(0, 255).round()
    return _saturate((x / scale).round() + zero, torch.uint8), scale.to(x.dtype), zero.to(torch.uint8)


def centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """Subtract the zero point, in float64. `axis` is the one that a vector of zero points runs along."""
    if zero is None:
        return x.double()
    return x.double() - (_spread(zero, x, axis) if zero.ndim <= 1 else zero).double()


def to_int32(sums: Tensor) -> Tensor:
    return sums.round().long().int()


def requantize(sums: Tensor, scales: list[tuple[Tensor, int]], scale: Tensor, zero: Tensor) -> Tensor:
    """Round a product's sums to the result's quantized type.

    `scales` are those of the two factors, each with the axis of the product that it may run along.
    """
    first, second = (_spread(factor, sums, axis) if factor.ndim <= 1 else factor for factor, axis in scales)
    scaled = sums.float() * (first.float() * second.float() / scale.float())
    if zero.is_floating_point():
        return to_float8(scaled + zero.float(), zero.dtype, saturate=True)
    return _saturate(scaled.round() + zero, zero.dtype)


def _matmul(ctx: NodeContext, a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> fx.Node:
    return ctx.call(tritonops.matmul, ctx.call(centred, a, a_zero, -2), ctx.call(centred, b, b_zero, -1))


def _conv(
    ctx: NodeContext,
    x: Value,
    x_zero: Value | None,
    w: Value,
    w_zero: Value | None,
    bias: Value | None,
    **attributes: Any,
) -> fx.Node:
    operands = (
        ctx.call(centred, x, x_zero, 1),
        ctx.call(centred, w, w_zero, 0),
        bias and ctx.emit.method("double", bias),
    )
    return ctx.call(tritonops.conv, *operands, **conv_arguments(w, **attributes))


@lower("MatMulInteger", place="kernels")
def matmul_integer(
    ctx: NodeContext, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> fx.Node:
    return ctx.call(to_int32, _matmul(ctx, a, a_zero, b, b_zero))


@lower("ConvInteger", place="kernels")
def conv_integer(
    ctx: NodeContext, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> fx.Node:
    return ctx.call(to_int32, _conv(ctx, x, x_zero, w, w_zero, None, **attributes))


@lower("QLinearMatMul", place="kernels")
def qlinear_matmul(ctx: NodeContext, *inputs: Value) -> fx.Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    return ctx.call(requantize, _matmul(ctx, a, a_zero, b, b_zero), [(a_scale, -2), (b_scale, -1)], scale, zero)


@lower("QLinearConv", place="kernels")
def qlinear_conv(ctx: NodeContext, *inputs: Value, **attributes: Any) -> fx.Node:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = _conv(ctx, x, x_zero, w, w_zero, bias[0] if bias else None, **attributes)
    return ctx.call(requantize, sums, [(x_scale, 1), (w_scale, 1)], scale, zero)
