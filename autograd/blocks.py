"""activation(norm(product(input)) + residual) in the fewest launches: what `ConvNormAct` and the fusion pass call.

A block means what its steps mean in PyTorch, one after the other. Sizes, dtypes and modes are known only at the call,
so that is where it decides how much it can fuse.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tritonops.autograd import activations
from tritonops.autograd.batch_normalization import batch_norm_arguments
from tritonops.autograd.batch_normalization.ops import run_batch_norm
from tritonops.autograd.common.arguments import FLOAT_DTYPES, check_activation, dtype_under_autocast, empty
from tritonops.autograd.common.handover import Handover, Mailbox, as_pixels, as_rows
from tritonops.autograd.common.operator import is_plain_call
from tritonops.autograd.convolution import Checked, checked
from tritonops.autograd.convolution.chained import chained_convolution
from tritonops.autograd.convolution.ops import convolution
from tritonops.autograd.elementwise import add
from tritonops.autograd.epilogue import derivative_follows_from_y
from tritonops.autograd.matmuls import linear
from tritonops.autograd.shapes import cat
from tritonops.geometry import Ints, Padding, PerAxis, broadcasts_to
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.conv import Layer, Operands, convolve_normalized
from tritonops.kernels.gemm.epilogue import Upstream
from tritonops.runtime import Target, poisoned, target_for

Tensor = torch.Tensor


class Conv(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    padding_mode: str = "zeros"
    transposed: bool = False
    output_padding: PerAxis = 0


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class Norm(NamedTuple):
    """A batch norm. `training` says that it normalizes by the batch, as in `torch.nn.functional.batch_norm`."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float | None = 0.1  # None averages over all the `batches`
    eps: float = 1e-5
    unbiased: bool = True
    batches: Tensor | None = None  # a module's num_batches_tracked, which grows by one in training


class Branch(NamedTuple):
    """The arguments of a block without a residual."""

    input: Tensor
    product: Conv
    norm: Norm | None = None
    activation: str | None = None
    slope: float = 0.01


def block(
    input: Any,
    product: Conv | Linear | None = None,
    norm: Norm | None = None,
    residual: Any = None,
    activation: str | None = None,
    slope: float = 0.01,
    *,
    channels_last: bool = False,
    hand_over: bool = False,
    pass_on: bool = False,
) -> Any:
    """`residual` is anything that could be added. `channels_last` forces that layout on a convolution's result.

    Two flags fuse backward passes. Neither suits a value that is written to, or whose own gradient may be asked for.

    - `hand_over`: the result may be opaque, and only the `input` of one block with a product may take it. That block's
      dgrad then takes this one's activation's derivative, and makes the sums for its norm or bias.
    - `pass_on`: the result is `(result, input again)`. Every other user of the input must take the second in its
      place. Their gradient is then added in dgrad's epilogue.
    """
    check_activation("block", activation)
    if isinstance(product, Conv):
        result, again = _conv_block(
            input, product, norm, residual, activation, slope, channels_last, hand_over, pass_on
        )
        return (result, again) if pass_on else result
    is_chained = (hand_over or isinstance(input, Handover)) and not pass_on
    if is_chained and product and not norm and (chained := _linear_as_conv(input, product, residual)):
        rows, pixels, conv, residual = chained
        y = _conv_block(pixels, conv, None, residual, activation, slope, True, hand_over, False)[0]
        return dataclasses.replace(y, rows=rows) if isinstance(y, Handover) else as_rows(y, rows)
    input = input.resolved() if isinstance(input, Handover) else input
    if product is None:
        result = _after_product(input, None, norm, residual, activation, slope, hand_over)
    else:
        result = _linear_block(input, product, norm, residual, activation, slope)
    return (result, input) if pass_on else result


def joined(branches: Sequence[Branch | Tensor], channels_last: bool = False) -> Tensor:
    """`cat` along channels. Where no gradient is needed, each convolution writes straight into the result."""
    parts = [_checked(*part[:2], channels_last) if isinstance(part, Branch) else part for part in branches]
    target = _joining_target(branches, parts)
    if target is None:
        results = [
            block(*part[:3], None, *part[3:], channels_last=channels_last) if isinstance(part, Branch) else part
            for part in branches
        ]
        return cat(results, 1)
    first, widths = next(part for part in parts if isinstance(part, Checked)), [part.shape[1] for part in parts]
    y = poisoned(empty(first.input, (first.shape[0], sum(widths), *first.shape[2:]), first.geometry.channels_last))
    for branch, part, out in zip(branches, parts, y.split(widths, 1), strict=True):
        if isinstance(branch, Branch) and isinstance(part, Checked):
            _infer(target, out, part, branch.norm, None, branch.activation, branch.slope)
        elif isinstance(branch, Tensor):
            cat([branch], out=out)
    return y


def _joining_target(branches: Sequence[Branch | Tensor], parts: list[Any]) -> Target | None:
    """None unless there is a convolution, all can be inferred, and the parts fit together as they are."""
    target, forms = None, []
    for branch, part in zip(branches, parts, strict=True):
        if isinstance(branch, Branch):
            check_activation("block", branch.activation)
            target = _inference_target(part, branch.norm, None)
            if target is None:
                return None
        elif not isinstance(part, Tensor) or not is_plain_call((part,)) or _needs_gradient((part,)):
            return None
        like = part.input if isinstance(part, Checked) else part
        forms.append((len(part.shape), *part.shape[:1], *part.shape[2:], like.dtype, like.device))
    return target if all(form == forms[0] for form in forms) else None


def _checked(input: Tensor, conv: Conv, channels_last: bool) -> Checked:
    weight, bias, *window, mode, transposed, output_padding = conv
    op = "conv_transpose" if transposed else "conv"
    return checked(op, None, input, weight, bias, *window, output_padding, mode, channels_last)


def _needs_gradient(values: tuple[Any, ...]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*values)


def _fits(residual: Any, shape: Sequence[int], like: Tensor) -> bool:
    """Whether adding it changes neither the shape nor the dtype."""
    if residual is None:
        return True
    if not isinstance(residual, Tensor) or (residual.dtype, residual.device) != (like.dtype, like.device):
        return False
    return broadcasts_to(residual.shape, shape)


def _conv_block(
    input: Any,
    conv: Conv,
    norm: Norm | None,
    residual: Any,
    activation: str | None,
    slope: float,
    channels_last: bool,
    hand_over: bool,
    pass_on: bool,
) -> tuple[Any, Tensor]:
    """The result, and the input again."""
    if isinstance(input, Handover) and (conv.padding_mode != "zeros" or input.rows is not None):
        input = input.resolved()
    handover = input if isinstance(input, Handover) else None
    input = handover.value if handover else input
    problem = _checked(input, conv, channels_last)
    fits = _fits(residual, problem.shape, problem.input)
    if norm and fits and not handover and (target := _inference_target(problem, norm, residual)):
        y = poisoned(empty(problem.input, problem.shape, problem.geometry.channels_last))
        _infer(target, y, problem, norm, residual, activation, slope)
        return y, input

    plain = is_plain_call((*problem[:3], residual))
    on_kernels = plain and target_for(problem.input) is not None
    chains = on_kernels and torch.is_grad_enabled() and problem.is_batched and math.prod(problem.shape) > 0
    # A cast or a padded copy puts another op between this convolution and its input.
    takes_input = chains and problem.input is input and input.requires_grad
    if handover and not takes_input:
        rest = norm, residual, activation, slope, channels_last, hand_over, pass_on
        return _conv_block(handover.resolved(), conv, *rest)

    if norm or not fits:
        measures = bool(norm and norm.training and problem.is_batched and (on_kernels or not plain))
        arguments = problem.arguments("conv", None, 1, 1, None, 0.0, measures and math.prod(problem.shape) > 0)
        mailbox = None
    else:
        arguments = problem.arguments("conv", residual, 1, 1, activation, slope, False)
        mailbox = Mailbox() if hand_over and chains and activation and _needs_gradient(arguments[:4]) else None
    if mailbox or (takes_input and (handover or pass_on)):
        y, preactivation, stats, again = chained_convolution(arguments, handover, mailbox)
        input = again if takes_input else input
    else:
        y, preactivation, stats = convolution(*arguments)

    if mailbox:
        gate, sums = y if preactivation is None else preactivation, int(_needs_gradient((problem.bias,)))
        return Handover(y, Layer(activation, slope), Upstream(gate), sums, mailbox), input
    y = problem.as_asked(y)
    if norm or not fits:
        y = _after_product(y, stats, norm, residual, activation, slope, hand_over)
    return y, input


def _inference_target(problem: Checked, norm: Norm | None, residual: Tensor | None) -> Target | None:
    """The target, if the convolution's epilogue can apply `norm`. If not, `batch_norm` runs or says what is wrong."""
    tensors = (*problem[:3], residual, *(norm[:4] if norm else ()))
    if (norm and norm.training) or not problem.is_batched or not is_plain_call(tensors) or _needs_gradient(tensors):
        return None
    if norm:
        like, shape = problem.input, problem.shape[1:2]
        dtypes, device = (like.dtype, accumulator_dtype(like.dtype)), like.device
        for vector in norm[:4]:
            if vector is not None and not (
                vector.shape == shape and vector.dtype in dtypes and vector.device == device
            ):
                return None
        if norm.running_mean is None or norm.running_var is None or norm.eps < 0:
            return None
    return target_for(problem.input) if math.prod(problem.shape) else None


def _infer(
    target: Target,
    y: Tensor,
    problem: Checked,
    norm: Any,
    residual: Tensor | None,
    activation: str | None,
    slope: float,
) -> None:
    layer = Layer(activation, float(slope))
    if norm:
        layer = layer._replace(norm=(norm.weight, norm.bias, norm.running_mean, norm.running_var), eps=float(norm.eps))
    _, stride, dilation, before, _, transposed, _ = problem.geometry
    operands = Operands(problem.input, problem.weight, (stride, dilation, before), transposed)
    convolve_normalized(target, y, operands, problem.bias, residual, layer)


def _linear_as_conv(input: Any, product: Linear, residual: Any) -> tuple[Ints, Any, Conv, Tensor | None] | None:
    """The rows, input, product and residual of a 1×1 convolution that runs the same matmuls, and can be chained."""
    (weight, bias), is_handed = product, isinstance(input, Handover)
    value = input.value if is_handed else input
    if not (torch.is_grad_enabled() and is_plain_call((value, weight, bias, residual)) and target_for(value)):
        return None
    rows = input.rows if is_handed else tuple(value.shape[:-1])
    if not rows or not value.numel() or not (is_handed or value.is_contiguous()) or not weight.is_contiguous():
        return None
    if weight.shape[1:] != (value.shape[1 if is_handed else -1],) or any(size % 8 for size in weight.shape):
        return None
    if not weight.numel() or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    if residual is not None and getattr(residual, "shape", None) != (*rows, len(weight)):
        return None
    dtypes = {dtype_under_autocast(tensor) for tensor in (value, weight, bias) if tensor is not None}
    # In float32 the two have different switches for TF32.
    if dtypes not in ({torch.float16}, {torch.bfloat16}, {torch.float64}):
        return None
    if residual is not None and residual.dtype not in dtypes:
        return None
    pixels = dataclasses.replace(input, rows=None) if is_handed else as_pixels(input)
    return rows, pixels, Conv(weight.unsqueeze(-1), bias), None if residual is None else as_pixels(residual)


def _linear_block(
    input: Tensor, product: Linear, norm: Norm | None, residual: Any, activation: str | None, slope: float
) -> Tensor:
    weight, bias = product
    is_cast = input.dtype != dtype_under_autocast(input)
    usual = input.dtype in FLOAT_DTYPES and weight.ndim == 2 and (bias is None or bias.ndim == 1)
    fits = usual and (residual is None or not is_cast) and _fits(residual, (*input.shape[:-1], weight.shape[0]), input)
    if fits and not norm:
        return linear(input, weight, bias, residual=residual, activation=activation, negative_slope=slope)
    # Batch norm's channels are axis 1, and a linear layer's the last.
    if usual and norm and norm.training and input.ndim == 2 and input.shape[0] and weight.shape[0]:
        y, stats = linear(input, weight, bias, return_stats=True)
        return _after_product(y, stats, norm, residual, activation, slope, False)
    return _after_product(linear(input, weight, bias), None, norm, residual, activation, slope, False)


def _after_product(
    y: Tensor,
    stats: Any,
    norm: Norm | None,
    residual: Any,
    activation: str | None,
    slope: float,
    hand_over: bool = False,
) -> Any:
    if norm and _fits(residual, y.shape, y):
        return _norm_block(y, stats, norm, residual, activation, slope, hand_over)
    if norm:
        y = _norm_block(y, stats, norm, None, None, 0.0, False)
    if residual is not None:
        y = add(y, residual)
    if activation == "leaky_relu":
        return activations.leaky_relu(y, slope)
    return getattr(activations, activation)(y) if activation else y


def _norm_block(
    input: Tensor, stats: Any, norm: Norm, residual: Any, activation: str | None, slope: float, hand_over: bool
) -> Any:
    momentum, batches = norm.momentum, norm.batches if norm.training else None
    if momentum is None:
        momentum = 0.0 if batches is None else 1 / (float(batches) + 1)
    mean, var, weight, bias, training = norm[:5]
    options = momentum, norm.eps, activation, slope, residual, stats, False, norm.unbiased
    arguments = batch_norm_arguments("batch_norm", input, mean, var, weight, bias, training, *options)
    # With a residual, only a gate that the next layer keeps anyway is worth reading in dgrad.
    hand_over = hand_over and (residual is None or derivative_follows_from_y(activation, slope))
    return run_batch_norm(*arguments, batches=batches, hand_over=hand_over)
