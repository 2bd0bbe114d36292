"""Convolution and transposed convolution, at any rank.

A call goes from here through `arguments.py` (checks and sizes) to `ops.py` (the op, and its backward), and from there
to `tritonops.kernels.conv`. Follow `_convolve_op_by_op` for that. `chained.py` and `producer.py` fuse one layer's
backward with the next one's, and a plain call such as `conv2d` does not use them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops import _torch
from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import autocast, check_tensors
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.convolution.arguments import ConvLayer, checked
from tritonops.geometry import Padding, PerAxis
from tritonops.kernels.arguments import Activation, Epilogue
from tritonops.replay.stage import Stage, stage_for_repeated
from tritonops.runtime import modes
from tritonops.runtime.routes import PLAIN_TYPES, is_recorded

_NONE = Epilogue()


@exported_as(exporting.convolve)
def _convolve(op: str, rank: int | None, input: Tensor, layer: ConvLayer, epilogue: Epilogue = _NONE) -> Any:
    if epilogue is _NONE and (stage := _stage_of(op, rank, input, layer)):
        return stage((layer.weight,), layer.bias, input)
    return _convolve_op_by_op(op, rank, input, layer, epilogue)


def _stage_of(op: str, rank: int | None, input: Tensor, layer: ConvLayer) -> Stage | None:
    """Return a stage that replays the launches of a call that keeps coming, which saves host time.

    A stage keeps its input until backward, so it is used only where a convolution does too: if the weight trains and
    nothing is cast.
    """
    if is_recorded() or type(input) not in PLAIN_TYPES or type(layer.weight) not in PLAIN_TYPES:
        return None
    if not (layer.weight.requires_grad and torch.is_grad_enabled()) or _torch.is_any_autocast_enabled():
        return None
    options = layer.options

    def function(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
        return _convolve_op_by_op(op, rank, input, ConvLayer(weight, bias, *options), _NONE)

    is_on_kernels = input.is_cuda or modes.modes
    key = op, input.shape, layer.weight.shape, repr(options)
    return stage_for_repeated(key, function) if is_on_kernels else None


def _convolve_op_by_op(op: str, rank: int | None, input: Tensor, layer: ConvLayer, epilogue: Epilogue) -> Any:
    call = checked(op, rank, input, layer)
    if epilogue.residual is not None:
        check_tensors(op, input=input, residual=epilogue.residual)
        epilogue = epilogue._replace(residual=autocast(epilogue.residual)[0])
    y, _, stats = call.op(op, epilogue).run()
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
    negative_slope: float | Tensor = 0.01,
    return_stats: bool = False,
) -> Any:
    """Convolve over any number of spatial axes, and apply an epilogue before the result is stored.

    The result is `activation(alpha × convolution + bias + beta × residual)`. Compared with `torch.nn.functional.conv2d`
    and its kin, it adds any rank, more forms of `padding`, and the keywords from `padding_mode` on. It takes only
    floating-point tensors.

    The result is channels-last (NHWC) if `input` or `weight` is. Keep both channels-last, because a dense convolution
    repacks any other operand at every call. :doc:`ops` has more on padding, TF32 and NaN.

    Args:
        input: A tensor of shape `(N, C, *spatial)`, or `(C, *spatial)` without a batch.
        weight: The K filters, of shape `(K, C / groups, *kernel_size)`. Its rank sets the number of spatial axes.
        bias: A vector with one element for each output channel.
        stride: The step between windows, as one int or one for each axis.
        padding: One int, one int for each axis, one `(before, after)` pair for each axis, or a name. `"valid"` adds
            none. `"same_upper"` and `"same_lower"` give `ceil(size / stride)` results, and put an odd element after or
            before the input. `"same"` is `"same_upper"` for a stride of 1 only.
        dilation: The step between the elements that a filter reads, as one int or one for each axis.
        groups: The number of groups that the channels are split into. Each filter reads only its own group.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`. All but the first make one padded copy of
            the input.
        alpha: The number that multiplies the convolution.
        residual: A tensor of the input's dtype that broadcasts to the result, and is added before the activation.
        beta: The number that multiplies `residual`.
        activation: `None`, `"relu"`, `"leaky_relu"`, `"relu6"`, `"silu"`, `"gelu"`, `"sigmoid"`, `"tanh"`,
            `"hardswish"`, `"mish"`, `"elu"`, whose own alpha is 1, or `"snake"`, which is `x + sin(a × x)² / a`.
        negative_slope: The activation's parameter: the slope of `"leaky_relu"`, or the `a` of `"snake"`. It is a
            number, or a tensor with one value or one for each channel, which may be float32 and gets a gradient. A
            tensor makes `"leaky_relu"` PReLU.
        return_stats: Whether to return `(result, stats)`. `stats` has shape `(2, K)`, and holds the mean and the biased
            variance of each channel of the result. Pass it to :func:`batch_norm`.

    Example:
        >>> tritonops.conv(torch.ones(1, 1, 4), torch.ones(1, 1, 3), padding=[(2, 0)], alpha=3, activation="relu6")
        tensor([[[3., 6., 6., 6.]]])
    """
    epilogue = Epilogue(None, residual, alpha, beta, Activation(activation, negative_slope), False, return_stats)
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
    negative_slope: float | Tensor = 0.01,
    return_stats: bool = False,
) -> Any:
    """Compute the transpose of :func:`conv` over any number of spatial axes, with the same epilogue.

    Compared with `torch.nn.functional.conv_transpose2d` and its kin, it adds any rank, uneven and named padding, and
    the keywords from `alpha` on. It takes only floating-point tensors.

    Args:
        input, bias, dilation, groups: As in :func:`conv`.
        weight: The filters, of shape `(C, K / groups, *kernel_size)` for K output channels.
        stride: How far apart neighbouring input elements land in the result, as one int or one for each axis.
        padding: How much to cut from the sides of the result, in any form that :func:`conv` takes. The three "same"
            names give `size × stride` results at any stride, or fewer if the filter is shorter than its stride.
        output_padding: How many results to add at the end of each axis. It must be less than the stride or the
            dilation.
        alpha, residual, beta, activation, negative_slope, return_stats: The epilogue, as in :func:`conv`.

    Example:
        >>> tritonops.conv_transpose(torch.ones(1, 1, 2), torch.ones(1, 1, 3), stride=2, padding="same_upper")
        tensor([[[1., 1., 2., 1.]]])
    """
    epilogue = Epilogue(None, residual, alpha, beta, Activation(activation, negative_slope), False, return_stats)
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
    """Convolve over one spatial axis.

    Unlike `torch.nn.functional.conv1d`, it takes all the paddings of :func:`conv`, and only floating-point tensors. As
    in PyTorch, the result is always contiguous.

    Args:
        input: A tensor of shape `(N, C, L)` or `(C, L)`.
        weight, bias, stride, padding, dilation, groups: As in :func:`conv`.

    Example:
        >>> x, weight = torch.ones(2, 3, 9), torch.ones(8, 3, 3)
        >>> tritonops.conv1d(x, weight, stride=2, padding="same_upper").shape
        torch.Size([2, 8, 5])
    """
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
    """Convolve over two spatial axes.

    Unlike `torch.nn.functional.conv2d`, it takes all the paddings of :func:`conv`, and only floating-point tensors.

    Args:
        input: A tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        weight, bias, stride, padding, dilation, groups: As in :func:`conv`.

    Example:
        >>> x, weight = torch.ones(2, 3, 9, 9), torch.ones(8, 3, 3, 3)
        >>> tritonops.conv2d(x, weight, stride=2, padding="same_upper").shape
        torch.Size([2, 8, 5, 5])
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
    """Convolve over three spatial axes.

    Unlike `torch.nn.functional.conv3d`, it takes all the paddings of :func:`conv`, and only floating-point tensors.

    Args:
        input: A tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        weight, bias, stride, padding, dilation, groups: As in :func:`conv`.

    Example:
        >>> x, weight = torch.ones(2, 3, 9, 9, 9), torch.ones(8, 3, 3, 3, 3)
        >>> tritonops.conv3d(x, weight, stride=2, padding="same_upper").shape
        torch.Size([2, 8, 5, 5, 5])
    """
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
    """Compute a transposed convolution over one spatial axis.

    Unlike `torch.nn.functional.conv_transpose1d`, it takes uneven and named padding, and only floating-point tensors.
    As in PyTorch, the result is always contiguous.

    Args:
        input: A tensor of shape `(N, C, L)` or `(C, L)`.
        weight, bias, stride, padding, output_padding, groups, dilation: As in :func:`conv_transpose`.

    Example:
        >>> x, weight = torch.ones(2, 3, 4), torch.ones(3, 8, 3)
        >>> tritonops.conv_transpose1d(x, weight, stride=2, padding="same_upper").shape
        torch.Size([2, 8, 8])
    """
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
    """Compute a transposed convolution over two spatial axes.

    Unlike `torch.nn.functional.conv_transpose2d`, it takes uneven and named padding, and only floating-point tensors.

    Args:
        input: A tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        weight, bias, stride, padding, output_padding, groups, dilation: As in :func:`conv_transpose`.

    Example:
        >>> x, weight = torch.ones(2, 3, 4, 4), torch.ones(3, 8, 3, 3)
        >>> tritonops.conv_transpose2d(x, weight, stride=2, padding="same_upper").shape
        torch.Size([2, 8, 8, 8])
    """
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
    """Compute a transposed convolution over three spatial axes.

    Unlike `torch.nn.functional.conv_transpose3d`, it takes uneven and named padding, and only floating-point tensors.

    Args:
        input: A tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        weight, bias, stride, padding, output_padding, groups, dilation: As in :func:`conv_transpose`.

    Example:
        >>> x, weight = torch.ones(2, 3, 4, 4, 4), torch.ones(3, 8, 3, 3, 3)
        >>> tritonops.conv_transpose3d(x, weight, stride=2, padding="same_upper").shape
        torch.Size([2, 8, 8, 8, 8])
    """
    layer = ConvLayer(weight, bias, stride, padding, dilation, groups, "zeros", True, output_padding)
    return _convolve("conv_transpose3d", 3, input, layer)
