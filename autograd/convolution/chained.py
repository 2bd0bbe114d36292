"""A convolution whose backward is fused with that of the layers before and after it. `producer.py` says how."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm
from tritonops.autograd.common.arguments import Maybe
from tritonops.autograd.convolution.ops import (
    convolution_backward,
    convolution_norm,
    remember_convolution,
    run_convolution,
)
from tritonops.autograd.convolution.producer import Producer, Saved


class Chained(NamedTuple):
    result: Any  # a tensor, or a `Producer`
    stats: Maybe
    input: Tensor  # the gradient of this copy is added in dgrad's epilogue


class Unfolded(NamedTuple):
    """A layer's own weight and bias, and the frozen norm after it."""

    weight: Tensor
    bias: Maybe
    norm: Norm

    def convolve(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """`Convolution` on `arguments`, which have the norm folded in, but with the norm applied to the accumulator."""
        x, _, _, residual, _, _, activation, slope, keeps_z, _, *geometry = arguments
        of_norm = self.norm.weight, self.norm.bias, self.norm.running_mean, self.norm.running_var, float(self.norm.eps)
        return *convolution_norm(x, *self[:2], residual, *of_norm, activation, slope, keeps_z, *geometry), None


class _ChainedConvolution(torch.autograd.Function):
    """`Convolution`, as a function of its own operands and those of the producer of its input, if it has one."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        arguments, producer, defers, unfolded = inputs[-1]
        y, z, stats = unfolded.convolve(arguments) if unfolded else run_convolution(arguments)
        x = arguments[0].view_as(arguments[0])
        at = remember_convolution(ctx, arguments, (y, z, stats))
        if defers:
            ctx.mark_non_differentiable(y)
            # Where the derivative follows from y, z was never stored. A tensor without values takes its gradient.
            at, z = None, y.new_empty_strided(y.shape, (0,) * y.ndim) if z is None else z
        needs = ctx.needs_input_grad
        # A producer's y has no history. Saved as a result of this Function, it has one for second derivatives.
        input = (x if producer else arguments[0]) if needs[1] else None
        weight = arguments[1]
        if weight is not inputs[1]:  # a prepared copy, which gets its history in the same way
            ctx.weight_strides, ctx.weight_dtype = inputs[1].stride(), inputs[1].dtype
            weight = weight.view_as(weight)
        of_producer = producer.saved.split(ctx) if producer else ()
        ctx.save_for_backward(input, weight if needs[0] or producer else None, at, *of_producer)
        return y, z, stats, x, None if weight is inputs[1] else weight

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        dx, dweight, *others = convolution_backward(ctx, grads[:3], skip=grads[3])
        if grads[4] is not None:
            dweight = grads[4] if dweight is None else dweight + grads[4]
        return dx, dweight, *others, None


# `Function.apply` only prepares for transforms, and the caller has ruled those out.
_apply = super(torch.autograd.Function, _ChainedConvolution).apply


def chained_convolution(
    arguments: tuple[Any, ...],
    weight: Tensor,
    producer: Producer | None,
    defers: bool,
    unfolded: Unfolded | None = None,
) -> Chained:
    """`Convolution` on `arguments`, whose input is the y of `producer` if there is one.

    The filter among them is `weight`, which takes the gradient, or a copy of it in another dtype or layout.

    If it `defers`, its result is a `Producer` in turn, and the backward of its activation and bias is the consumer's.
    With `unfolded`, the weight and bias among the arguments serve only the backward.
    """
    x, _, bias, residual, _, _, activation, slope, keeps_z = arguments[:9]
    x, *of_producer = producer.inputs if producer else (x, *[None] * 5)
    options = arguments, producer, defers, unfolded
    y, z, stats, x, _ = _apply(x, weight, None if defers else bias, residual, *of_producer, options)
    if defers:
        saved = Saved(0.0, activation, slope, z=z, beta=bias) if keeps_z else Saved(0.0, activation, slope, y=y)
        y = Producer(y, (z, None, bias, None, None, None), saved)
    return Chained(y, stats, x)
