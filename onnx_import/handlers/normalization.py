"""Normalizations without running statistics, and the softmaxes."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from torch import Tensor, fx

import tritonops
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.files.roles import uses
from tritonops.onnx_import.handlers.shapes import flatten
from tritonops.onnx_import.registry import lower, register


@lower("LayerNormalization", place="kernels")
def layer_normalization(
    ctx: NodeContext,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> list[fx.Node]:
    sizes = scale.sizes or (None,)
    count = -axis if axis < 0 else x.rank and x.rank - axis
    if len(sizes) == count and not {None, 1} & set(sizes) and (bias is None or bias.sizes == sizes):
        y = ctx.call(tritonops.layer_norm, x, sizes, scale, bias, epsilon)
    else:
        y = ctx.call(broadcast_layer_norm, x, scale, bias, axis, epsilon)
    return [y, *ctx.unpack(ctx.call(layer_statistics, x, axis, epsilon), 2)]


def broadcast_layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float) -> Tensor:
    y = tritonops.mul(tritonops.layer_norm(x, x.shape[axis:], eps=epsilon), scale)
    return y if bias is None else tritonops.add(y, bias)


def layer_statistics(x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    var, mean = torch.var_mean(x.float(), list(range(x.ndim))[axis:], correction=0, keepdim=True)
    return mean, torch.rsqrt(var + epsilon)


@lower("InstanceNormalization", place="kernels")
def instance_normalization(ctx: NodeContext, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> fx.Node:
    """Normalize with one group for each channel, which unlike `instance_norm` keeps the channels-last layout."""
    return ctx.call(tritonops.group_norm, x, ctx.emit.size(scale, 0), scale, bias, epsilon)


@lower("GroupNormalization", since=18, place="kernels")
def group_normalization(
    ctx: NodeContext,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> fx.Node:
    if ctx.opset < 21:
        return ctx.call(group_norm_by_groups, x, num_groups, scale, bias, epsilon)
    return ctx.call(tritonops.group_norm, x, num_groups, scale, bias, epsilon)


def group_norm_by_groups(x: Tensor, groups: int, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Apply the group norm of opsets 18 to 20, whose scale and bias have one element for each group."""
    scale, bias = (each[:, None].expand(-1, x.shape[1] // each.shape[0]).reshape(-1) for each in (scale, bias))
    return tritonops.group_norm(x, groups, scale, bias, epsilon)


@lower("LRN", place="kernels")
def lrn(
    ctx: NodeContext, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> fx.Node:
    return ctx.call(tritonops.local_response_norm, x, size, alpha, beta, bias, window="onnx")


@register("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / norm.masked_fill(norm == 0, 1)


@lower("Softmax", place="kernels")
@lower("LogSoftmax", place="kernels")
@lower("Hardmax")
def softmax(ctx: NodeContext, x: Value, *, axis: int | None = None) -> fx.Node:
    """Take a softmax.

    A row of only -inf gives NaN. Where a Where then puts that right, as in attention, the row gets no gradient.
    """
    if any(use.at(("Where",), (1, 2)) for use in uses(ctx.node.outputs[0], frozenset({"Identity", "Cast"}))):
        x = Value(x.type, ctx.call(tritonops.where, ctx.call(tritonops.eq, x, -math.inf), -math.inf, x))
    function: Any = {"Softmax": tritonops.softmax, "LogSoftmax": tritonops.log_softmax}.get(ctx.node.op_type, hardmax)
    axis = axis if axis is not None else -1 if ctx.opset >= 13 else 1
    if ctx.opset >= 13 or axis == -1 or axis + 1 == x.rank:
        return ctx.call(function, x, axis)
    # Before opset 13, `axis` and all the axes after it count as one.
    rows = ctx.call(function, ctx.call(flatten, x, axis=axis), -1)
    return ctx.emit.method("reshape_as", rows, x)


def hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1) if x.numel() else x
