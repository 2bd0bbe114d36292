"""Convolution and transposed convolution, at any rank.

A call goes from here through `arguments.py` (checks and sizes) to `ops.py` (the op, and its backward), and from there
to `tritonops.kernels.conv`. Follow `_convolve_op_by_op` for that. `chained.py` and `producer.py` fuse one layer's
backward with the next one's, and a plain call such as `conv2d` does not use them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import autocast, check_tensors
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.common.operator import PLAIN_TYPES, is_recorded
from tritonops.autograd.convolution.arguments import ConvLayer, checked
from tritonops.autograd.convolution.ops import convolution
from tritonops.autograd.epilogue import EpilogueArguments
from tritonops.autograd.replay.stage import Stage, stage_for_repeated
from tritonops.geometry import Padding, PerAxis
from tritonops.runtime import modes

_NONE = EpilogueArguments()


@exported_as(exporting.convolve)
def _convolve(op: str, rank: int | None, input: Tensor, layer: ConvLayer, epilogue: EpilogueArguments = _NONE) -> Any:
    if epilogue is _NONE and (stage := _stage_of(op, rank, input, layer)):
        return stage((layer.weight,), layer.bias, input)
    return _convolve_op_by_op(op, rank, input, layer, epilogue)


def _stage_of(op: str, rank: int | None, input: Tensor, layer: ConvLayer) -> Stage | None:
    """A shortcut that saves host time: it records the launches of a call that keeps coming, and replays them.

    A stage keeps its input until backward, so it is used only where a convolution does too: if the weight trains and
    nothing is cast.
    """
    if is_recorded() or type(input) not in PLAIN_TYPES or type(layer.weight) not in PLAIN_TYPES:
        return None
    if not (layer.weight.requires_grad and torch.is_grad_enabled()) or torch._C._is_any_autocast_enabled():
        return None
    options = layer[2:]

    def function(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
        return _convolve_op_by_op(op, rank, input, ConvLayer(weight, bias, *options), _NONE)

    is_on_kernels = input.is_cuda or modes.modes
    key = op, input.shape, layer.weight.shape, repr(options)
    return stage_for_repeated(key, function) if is_on_kernels else None


def _convolve_op_by_op(op: str, rank: int | None, input: Tensor, layer: ConvLayer, epilogue: EpilogueArguments) -> Any:
    call = checked(op, rank, input, layer)
    if epilogue.residual is not None:
        check_tensors(op, input=input, residual=epilogue.residual)
        epilogue = epilogue._replace(residual=autocast(epilogue.residual)[0])
    y, _, stats = convolution(*call.arguments(op, epilogue))
    return (call.as_asked(y), stats) if epilogue.return_stats else call.as_asked(y)


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    alpha: float = 1,
    residual: Tensor | None = None,
    beta: float = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    return_stats: bool = False,
) -> Any:
    """`activation(alpha × convolution + bias + beta × residual)`, over as many spatial axes as `weight` has.

    `padding` is an int, one int or one `(before, after)` pair per axis, "valid", "same", "same_upper" or
    "same_lower". The result is channels-last (NHWC) if `input` or `weight` is. With `return_stats` it is `(y, stats)`,
    where `stats` holds each channel's mean and biased variance, for `batch_norm`.

    >>> conv(torch.ones(1, 1, 4), torch.ones(1, 1, 3), padding=[(2, 0)], alpha=3, activation="relu6")
    tensor([[[3., 6., 6., 6.]]])
    """
    epilogue = EpilogueArguments(residual, alpha, beta, activation, negative_slope, False, return_stats)
    layer = ConvLayer(weight, bias, stride, padding, dilation, groups, padding_mode)
    return _convolve("conv", None, input, layer, epilogue)


def conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    alpha: float = 1,
    residual: Tensor | None = None,
    beta: float = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    return_stats: bool = False,
) -> Any:
    """The transpose of `conv`, with the same epilogue. The "same" paddings cut the result down to `size × stride`.

    >>> conv_transpose(torch.ones(1, 1, 2), torch.ones(1, 1, 3), stride=2, padding="same_upper")
    tensor([[[1., 1., 2., 1.]]])
    """
    epilogue = EpilogueArguments(residual, alpha, beta, activation, negative_slope, False, return_stats)
    layer = ConvLayer(weight, bias, stride, padding, dilation, groups, "zeros", True, output_padding)
    return _convolve("conv_transpose", None, input, layer, epilogue)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d` of an (N, C, L) input, which also takes the paddings of `conv`."""
    return _convolve("conv1d", 1, input, ConvLayer(weight, bias, stride, padding, dilation, groups))


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d` of an (N, C, H, W) input, which also takes the paddings of `conv`.

    `weight` is (K, C / groups, R, S). Keep both channels-last: any other operand is repacked at every call.

    >>> conv2d(torch.randn(8, 3, 15, 15), torch.randn(16, 3, 3, 3), stride=2, padding="same_upper").shape
    torch.Size([8, 16, 8, 8])
    """
    return _convolve("conv2d", 2, input, ConvLayer(weight, bias, stride, padding, dilation, groups))


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d` of an (N, C, D, H, W) input, which also takes the paddings of `conv`."""
    return _convolve("conv3d", 3, input, ConvLayer(weight, bias, stride, padding, dilation, groups))


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d` of an (N, C, L) input, with the paddings of `conv` too."""
    layer = ConvLayer(weight, bias, stride, padding, dilation, groups, "zeros", True, output_padding)
    return _convolve("conv_transpose1d", 1, input, layer)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d` of an (N, C, H, W) input, with the paddings of `conv` too."""
    layer = ConvLayer(weight, bias, stride, padding, dilation, groups, "zeros", True, output_padding)
    return _convolve("conv_transpose2d", 2, input, layer)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d` of an (N, C, D, H, W) input, with the paddings of `conv` too."""
    layer = ConvLayer(weight, bias, stride, padding, dilation, groups, "zeros", True, output_padding)
    return _convolve("conv_transpose3d", 3, input, layer)
