"""A convolution whose backward is fused with that of its neighbours, for calls that nothing traces."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.autograd.common.handover import Handover, Mailbox, go_upstream, recalled
from tritonops.autograd.common.operator import plain_target, run
from tritonops.autograd.convolution.ops import (
    Convolution,
    convolution,
    dgrad_geometry,
    gradients_but_dgrad,
    remember_convolution,
)
from tritonops.kernels.common.partial_sums import add_parts
from tritonops.kernels.conv import Operands, dgrad_upstream
from tritonops.runtime import poisoned

Tensor = torch.Tensor


class _ChainedConvolution(torch.autograd.Function):
    """`Convolution`, with its input again as a fourth result, whose gradient becomes dgrad's residual.

    With a `handover`, dgrad goes on behind the activation upstream. With a `mailbox`, this one is left to the next.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, residual: Any, rest: tuple[Any, ...]) -> Any:
        options, handover, ctx.mailbox = rest
        arguments = input, weight, bias, residual, *options
        results, again = run(Convolution, *arguments), input.detach()
        left, right, at = remember_convolution(ctx, arguments, results)
        if ctx.mailbox:
            ctx.activation = at = None
        # Saved as `again`, the input gets the gradients of a second derivative through this Function too.
        ctx.save_for_backward(None if left is None else again, right, at, *(handover.remember(ctx) if handover else ()))
        return *results, again

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        input, weight, at, *upstream = ctx.saved_tensors
        dz, *others = gradients_but_dgrad(ctx, input, at, grads[:3], _delivered_bias_gradient(ctx, *grads[:2]))
        dinput = _input_gradient(ctx, dz, weight, grads[3], tuple(upstream)) if ctx.needs_input_grad[0] else None
        return dinput, *others, None


def _delivered_bias_gradient(ctx: Any, grad: Tensor | None, direct: Tensor | None) -> Tensor | None:
    target = ctx.mailbox and plain_target(grad)
    if not target or grad is None or (sums := ctx.mailbox.take(grad)) is None or direct is not None:
        return None
    dbias = poisoned(grad.new_empty(grad.shape[1]))
    add_parts(target, sums, (dbias,))
    return dbias


def _input_gradient(ctx: Any, dz: Tensor | None, weight: Tensor, skip: Tensor | None, saved: tuple[Any, ...]) -> Any:
    if saved:
        layer, upstream = recalled(ctx, saved)
        read = [tensor for tensor in upstream[:2] if tensor is not None]
        if dz is not None and (target := plain_target(dz, skip)):
            grad = poisoned(torch.empty_like(read[0]))
            if grad.stride() == read[0].stride() == read[-1].stride():
                dgrad = dgrad_geometry(ctx)
                operands = Operands(dz, weight, (dgrad.stride, dgrad.dilation, dgrad.before), dgrad.transposed)
                if (sums := dgrad_upstream(target, grad, operands, skip, layer, upstream, ctx.sums)) is not None:
                    ctx.upstream_mailbox.put(grad, sums)
                return grad
    if dz is not None:
        skip = convolution(dz, weight, None, skip, 1.0, 1.0, None, 0.0, False, False, *dgrad_geometry(ctx))[0]
    return go_upstream(skip, layer, upstream) if saved and skip is not None else skip


# `Function.apply` only prepares for transforms, and the caller has ruled those out.
_apply = super(torch.autograd.Function, _ChainedConvolution).apply


def chained_convolution(arguments: tuple[Any, ...], handover: Handover | None, mailbox: Mailbox | None) -> Any:
    """y, its preactivation, its statistics and the input again, from the `arguments` of `Convolution`."""
    return _apply(*arguments[:4], (arguments[4:], handover, mailbox))
