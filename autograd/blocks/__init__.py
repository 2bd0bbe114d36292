"""activation(norm(product(input)) + residual) in the fewest launches: what `ConvNormAct` and the fusion pass call.

A block means what its steps mean in PyTorch, one after the other. Sizes, dtypes and modes are known only at the call,
so that is where `plan.py` decides how much it can fuse. `products.py` and `tail.py` then run it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm
from tritonops.autograd.blocks.plan import LINEAR_AS_CONV_DTYPES, LinearLayer, Tail, can_infer, can_run_as_conv
from tritonops.autograd.blocks.products import (
    checked_call,
    conv_block,
    inference_op,
    linear_as_conv,
    linear_block,
    scaling_as_norm,
)
from tritonops.autograd.blocks.tail import run_tail
from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import check_activation, empty, needs_gradient
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.convolution.arguments import ConvCall, ConvLayer
from tritonops.autograd.convolution.producer import Producer
from tritonops.autograd.scaling import Scaling
from tritonops.autograd.shapes import cat
from tritonops.kernels.arguments import Activation
from tritonops.runtime import poisoned, target_for
from tritonops.runtime.routes import is_plain_call, is_recorded

__all__ = ["LINEAR_AS_CONV_DTYPES", "Branch", "ConvLayer", "LinearLayer", "Norm", "block", "joined"]


class Branch(NamedTuple):
    """The arguments of a block without a residual."""

    input: Tensor
    product: ConvLayer
    norm: Norm | Scaling | None = None
    activation: str | None = None
    slope: float | Tensor = 0.01


def block(
    input: Any,
    product: ConvLayer | LinearLayer | None = None,
    norm: Norm | Scaling | None = None,
    residual: Any = None,
    activation: str | None = None,
    slope: float | Tensor = 0.01,
    *,
    channels_last: bool = False,
    defer_backward: bool = False,
    return_input: bool = False,
    defer_norm: bool = False,
    norm_groups: int | None = None,
) -> Any:
    """Compute activation(norm(product(input)) + residual), of which any step may be None.

    `residual` is anything that could be added. `channels_last` forces that layout on a convolution's result.
    `slope` is the activation's parameter, as in `conv`. After a product, `norm` may be a `Scaling`.

    Three flags fuse a block with the next. None suits a value that is written to, or whose own gradient is wanted.

    - `defer_backward`: the result may be a `Producer`, which only the `input` of a block with a product can take. That
      block's dgrad then applies this one's activation's derivative, and makes the sums for its norm or bias.
    - `return_input`: the result is `(result, input)`. Every other user of the input must take the second in its place.
      Their gradient is then added in dgrad's epilogue.
    - `defer_norm`: the result may be the `NormArguments` of a norm that is yet to be applied, which only the `residual`
      of a block can take. That block's norm then applies both in one pass.

    With `norm_groups`, a convolution's result is `(y, stats)`, for a group norm of y; 0 stands for an instance norm.
    `stats` is None where that norm had better measure them itself.
    """
    check_activation("block", activation)
    tail = Tail(norm, residual, Activation(activation, slope), defer_backward, return_input, defer_norm, norm_groups)
    is_chained = (defer_backward or isinstance(input, Producer) or isinstance(norm, Scaling)) and not return_input
    if is_onnx_export():
        y = _exported_block(input, product, tail)
        result: Any = y if norm_groups is None else (y, None)
    elif isinstance(product, ConvLayer):
        result, input = conv_block(input, product, tail, channels_last)
    elif product and is_chained and can_run_as_conv(input, product, tail):
        result = linear_as_conv(input, product, tail)
    else:
        input = input.result() if isinstance(input, Producer) else input
        result = linear_block(input, product, tail) if product else run_tail(input, None, tail)
    return (result, input) if return_input else result


def _exported_block(y: Tensor, product: ConvLayer | LinearLayer | None, tail: Tail) -> Tensor:
    if isinstance(product, ConvLayer):
        y = exporting.convolve("conv", None, y, product)
    elif product is not None:
        y = torch.nn.functional.linear(y, *product)
    norm: Norm | Scaling | None = tail.norm
    if isinstance(norm, Scaling):
        y = norm.applied(y, product.weight.ndim - 2)  # type: ignore[union-attr]
    elif norm:
        y = torch.nn.functional.batch_norm(y, *norm.vectors, norm.training, norm.momentum or 0.0, norm.eps)
        y = y if norm.gate is None else y * norm.gate
    return run_tail(y, None, tail._replace(norm=None))


def joined(branches: Sequence[Branch | Tensor], channels_last: bool = False) -> Tensor:
    """Join branches along channels. Where no gradient is needed, each convolution writes straight into the result."""
    parts = (
        []
        if is_recorded()
        else [checked_call(b.input, b.product, channels_last) if isinstance(b, Branch) else b for b in branches]
    )
    tails = [_tail_of(branch) if isinstance(branch, Branch) else None for branch in branches]
    if not (parts and _can_join(parts, tails)):
        results = [
            block(b.input, b.product, b.norm, None, b.activation, b.slope, channels_last=channels_last)
            if isinstance(b, Branch)
            else b
            for b in branches
        ]
        return cat(results, 1)
    first, widths = next(part for part in parts if isinstance(part, ConvCall)), [part.shape[1] for part in parts]
    y = poisoned(empty(first.input, (first.shape[0], sum(widths), *first.shape[2:]), first.geometry.channels_last))
    for part, tail, out in zip(parts, tails, y.split(widths, 1), strict=True):
        if isinstance(part, Tensor):
            cat([part], out=out)
        elif tail and (target := target_for(y)):
            inference_op(part, tail).kernels(target, (out, None, None))
    return y


def _tail_of(branch: Branch) -> Tail:
    tail = Tail(branch.norm, None, Activation(branch.activation, branch.slope))
    return scaling_as_norm(branch.input, branch.product, tail)


def _can_join(parts: list[Any], tails: list[Tail | None]) -> bool:
    """Whether there is a convolution, none needs a gradient, and the parts fit together as they are."""
    forms = []
    for part, tail in zip(parts, tails, strict=True):
        if tail:
            check_activation("block", tail.activation.name)
            operands = part.input, part.weight, part.bias, tail.activation.slope, *(tail.norm or ())
            if not (is_plain_call(operands) and can_infer(part, tail)):
                return False
        elif not isinstance(part, Tensor) or not is_plain_call((part,)) or needs_gradient(part):
            return False
        like = part.input if tail else part
        forms.append((len(part.shape), *part.shape[:1], *part.shape[2:], like.dtype, like.device))
    return any(tails) and all(form == forms[0] for form in forms)
