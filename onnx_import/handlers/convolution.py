"""Conv and ConvTranspose."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

import tritonops
from tritonops import geometry
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.windows import window
from tritonops.onnx_import.registry import lower


def conv_arguments(
    weight: Value, *, group: int = 1, kernel_shape: list[int] | None = None, **sliding: Any
) -> dict[str, Any]:
    """Return the attributes that every kind of convolution has."""
    sizes = weight.sizes
    if kernel_shape and sizes and None not in sizes and list(sizes[2:]) != kernel_shape:
        raise OnnxError(f"kernel_shape is {kernel_shape}, but the weight has shape {sizes}")
    return window(len(sizes) - 2 if sizes else None, **sliding) | ({} if group == 1 else {"groups": group})


@lower("Conv", place="kernels")
def conv(ctx: NodeContext, x: Value, weight: Value, bias: Value | None = None, **attributes: Any) -> fx.Node:
    return ctx.call(tritonops.conv, x, weight, bias, **conv_arguments(weight, **attributes))


@lower("ConvTranspose", place="kernels")
def conv_transpose(
    ctx: NodeContext,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    **attributes: Any,
) -> fx.Node:
    arguments = conv_arguments(weight, **attributes)
    if output_padding and any(output_padding):
        arguments["output_padding"] = tuple(output_padding)
    same = arguments.get("padding") in ("same_upper", "same_lower")
    if output_shape or (same and "output_padding" in arguments):
        upper = arguments.pop("padding", None) == "same_upper"
        return ctx.call(conv_transpose_to_size, x, weight, bias, output_shape, upper, **arguments)
    return ctx.call(tritonops.conv_transpose, x, weight, bias, **arguments)


def conv_transpose_to_size(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sizes: list[int] | None,
    upper: bool,
    stride: geometry.PerAxis = 1,
    dilation: geometry.PerAxis = 1,
    output_padding: geometry.PerAxis = 0,
    groups: int = 1,
) -> Tensor:
    """Pad a transposed convolution so that the result has `sizes`, by default the input's times the stride."""
    rank = x.ndim - 2
    unpadded = geometry.make_window("ConvTranspose", x.shape[2:], weight.shape[2:], stride, 0, dilation)
    extra = geometry.per_axis("ConvTranspose", "output_padding", output_padding, rank, minimum=0)
    full = unpadded.transposed_sizes(x.shape[2:], extra)
    if sizes is None:
        sizes = [min(x.shape[2 + axis] * unpadded.stride[axis], full[axis]) for axis in range(rank)]
    totals = [whole - wanted for whole, wanted in zip(full, sizes[-rank:], strict=True)]
    halves = [(max(total, 0) // 2, max(total, 0) - max(total, 0) // 2) for total in totals]
    padding = [(less, more) if upper else (more, less) for less, more in halves]
    grown = [given + max(-total, 0) for given, total in zip(extra, totals, strict=True)]
    return tritonops.conv_transpose(x, weight, bias, stride, padding, grown, groups, dilation)
