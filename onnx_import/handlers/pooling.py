"""The pools."""

from __future__ import annotations

import math
from typing import Any, Literal

import torch
from torch import Tensor, fx

import tritonops
from tritonops import geometry
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.windows import pairs, window
from tritonops.onnx_import.registry import lower, register


def _pool_arguments(x: Value, *, kernel_shape: list[int], ceil_mode: int = 0, **sliding: Any) -> dict[str, Any]:
    if x.rank not in (None, len(kernel_shape) + 2):
        raise OnnxError(f"kernel_shape={kernel_shape} does not fit an input with {x.rank} axes")
    arguments = {"kernel_size": tuple(kernel_shape), "stride": 1} | window(len(kernel_shape), **sliding)
    # With auto_pad, the specification's sizes are the same with and without ceil_mode.
    return arguments | ({"ceil_mode": True} if ceil_mode and not isinstance(arguments.get("padding"), str) else {})


@lower("MaxPool", place="kernels")
def max_pool(ctx: NodeContext, x: Value, *, storage_order: Literal[0, 1] = 0, **attributes: Any) -> list[fx.Node]:
    arguments = _pool_arguments(x, **attributes)
    if not ctx.uses(1):
        return [ctx.call(tritonops.max_pool, x, **arguments)]
    values, indices = ctx.unpack(ctx.call(tritonops.max_pool, x, **arguments, return_indices=True))
    return [values, ctx.call(tensor_indices, indices, x, bool(storage_order))]


def tensor_indices(indices: Tensor, x: Tensor, column_major: bool) -> Tensor:
    """Convert PyTorch's indices, which count from the start of each plane, to ONNX's, which span the tensor."""
    sizes = x.shape[2:]
    if column_major:
        rest, indices = indices, torch.zeros_like(indices)
        for size in reversed(sizes):
            rest, indices = rest // size, indices * size + rest % size
    planes = torch.arange(x.shape[0] * x.shape[1], device=x.device).reshape(*x.shape[:2], *[1] * len(sizes))
    return indices + planes * math.prod(sizes)


@lower("AveragePool", place="kernels")
def average_pool(ctx: NodeContext, x: Value, *, count_include_pad: int = 0, **attributes: Any) -> fx.Node:
    arguments = _pool_arguments(x, **attributes)
    return ctx.call(tritonops.avg_pool, x, **arguments, count_include_pad=bool(count_include_pad))


@lower("LpPool", place="kernels")
def lp_pool(ctx: NodeContext, x: Value, *, p: int = 2, **attributes: Any) -> fx.Node:
    return ctx.call(tritonops.lp_pool, x, p, **_pool_arguments(x, **attributes), convention="onnx")


@lower("GlobalAveragePool", place="kernels")
def global_average_pool(ctx: NodeContext, x: Value) -> fx.Node:
    return ctx.call(tritonops.global_avg_pool, x)


@lower("GlobalMaxPool", place="kernels")
def global_max_pool(ctx: NodeContext, x: Value) -> fx.Node:
    return ctx.call(tritonops.global_max_pool, x)


@lower("GlobalLpPool", place="kernels")
def global_lp_pool(ctx: NodeContext, x: Value, *, p: int = 2) -> fx.Node:
    return ctx.call(tritonops.global_lp_pool, x, p)


@register("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: list[int] | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Tensor:
    slide = geometry.make_window("MaxUnpool", x.shape[2:], kernel_shape, strides or 1, pairs(pads or [0, 0]), 1)
    shape = output_shape or [*x.shape[:2], *slide.transposed_sizes(x.shape[2:], [0] * len(kernel_shape))]
    return x.new_zeros(math.prod(shape)).scatter(0, indices.reshape(-1), x.reshape(-1)).reshape(shape)
