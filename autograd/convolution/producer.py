"""A convolution that runs the backward of the layer before it.

dgrad has the gradient of the convolution's input in registers. If that input is y = activation(norm(z) + residual),
dgrad's epilogue can multiply by the activation's derivative (dact) and make the per-channel sums of batch norm's
backward, or of a bias's gradient. Neither then costs a pass of its own.

So the convolution is made a function of z, the norm's parameters and the residual, and returns their gradients. It
still reads y, which the layer before has computed, but y has no part in autograd's graph.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import conv_flop_count

from tritonops.autograd.batch_normalization.ops import BatchNormBackward, batch_norm_backward, norm_parameters
from tritonops.autograd.common.arguments import Maybe, empty_like, is_channels_last
from tritonops.autograd.common.operator import Operator, register
from tritonops.autograd.elementwise import add, sub
from tritonops.autograd.epilogue import EpilogueArguments, EpilogueBackward, epilogue_backward
from tritonops.geometry import Ints
from tritonops.kernels import conv
from tritonops.kernels.common.partial_sums import add_parts
from tritonops.kernels.common.relu_mask import can_mask
from tritonops.kernels.gemm.output import Dact
from tritonops.kernels.norm.batch.columns import Parameters
from tritonops.kernels.norm.batch.from_sums import backward_from_sums
from tritonops.kernels.norm.batch.with_shortcut import backward_with_shortcut
from tritonops.reference import convolution as reference
from tritonops.runtime import Target, poisoned


class Saved(NamedTuple):
    """What the backward of a `Producer` reads. There is a norm if there are `stats`, or a frozen `mean` and `var`."""

    eps: float
    activation: str | None
    slope: float
    z: Any = None
    y: Any = None  # given where the activation's derivative is taken from it
    gamma: Maybe = None
    beta: Maybe = None
    stats: Maybe = None
    mean: Maybe = None
    var: Maybe = None
    relu_mask: Maybe = None  # one bit for each value, which dgrad can read in place of y
    # Where the residual is a second batch norm of the same form: its input, its parameters and its statistics.
    shortcut: Any = None
    shortcut_gamma: Maybe = None
    shortcut_beta: Maybe = None
    shortcut_stats: Maybe = None

    @property
    def has_norm(self) -> bool:
        return self.stats is not None or self.mean is not None

    @property
    def like(self) -> Any:
        return self.y if self.z is None else self.z

    def norm_arguments(self, wanted: tuple[bool, ...]) -> tuple[Any, ...]:
        """Those of `BatchNormBackward` after the gradient."""
        tensors = self.z, self.gamma, self.beta, None, self.y, self.stats, self.mean, self.var
        return *tensors, self.eps, self.activation, self.slope, False, False, wanted[:4]

    @property
    def parameters(self) -> Parameters:
        return norm_parameters(self.gamma, self.beta, self.stats, self.mean, self.var)

    @property
    def of_shortcut(self) -> Saved:
        return Saved(self.eps, None, 0.0, self.shortcut, None, *self[-3:])

    def split(self, ctx: Any) -> tuple[Maybe, ...]:
        """Returns the tensors to save. Held in `ctx`, they would escape checkpointing and offloading."""
        ctx.producer = self[:3]
        return self[3:]


class Producer(NamedTuple):
    """A layer's result, for a convolution that will run that layer's backward.

    `inputs` are the z, gamma, beta and residual of y = activation(norm(z) + residual), and then a gamma and beta for a
    shortcut's norm, if the residual is yet to go through one. Without a norm, z is a convolution's preactivation and
    beta is that convolution's bias: z includes its value, but passes it no gradient.
    """

    y: Tensor
    inputs: tuple[Any, ...]
    saved: Saved
    rows: Ints | None = None  # the leading sizes of a linear layer's result, which y holds as one line of pixels

    def result(self) -> Tensor:
        """y as an ordinary tensor with a backward of its own, for a consumer that has no dgrad to fuse it into."""
        y = _Result.apply(*self.inputs, self)
        return y if self.rows is None else as_rows(y, self.rows)


def as_pixels(rows: Tensor) -> Tensor:
    """(..., C) as a channels-last (1, C, pixels), on which a linear layer is a 1×1 convolution."""
    return rows.reshape(1, -1, rows.shape[-1]).mT


def as_rows(pixels: Tensor, rows: Ints) -> Tensor:
    return pixels.mT.view(*rows, pixels.shape[1])


def _norms_backward(backward: Any, dy: Tensor, saved: Saved, wanted: tuple[bool, ...]) -> tuple[Maybe, ...]:
    """A batch norm's `backward` for the norm, and then for the shortcut's if there is one."""
    *own, dresidual = backward(dy, *saved.norm_arguments(wanted))
    if saved.shortcut is None:
        return *own, dresidual, None, None
    return *own, *backward(dresidual, *saved.of_shortcut.norm_arguments((*wanted[3:], False)))[:3]


def producer_backward(dy: Tensor, saved: Saved, wanted: tuple[bool, ...]) -> tuple[Maybe, ...]:
    """The gradients of a producer's inputs, in ops of their own, which have derivatives."""
    if saved.has_norm:
        return _norms_backward(batch_norm_backward, dy, saved, wanted)
    if saved.activation is None:
        return dy, None, epilogue_backward(dy, None, None, 0.0, 1, 1, False, True, False)[1], None, None, None
    at = saved.like
    if saved.beta is not None and torch.is_grad_enabled():  # adds zero, so that a second derivative reaches the bias
        at = add(at, sub(saved.beta, saved.beta.detach()).view(-1, *[1] * (at.ndim - 2)))
    dz, dbias = epilogue_backward(dy, at, saved.activation, saved.slope, 1, 1, True, wanted[2], is_channels_last(at))
    return dz, None, dbias, None, None, None


class _Result(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        producer = inputs[-1]
        ctx.save_for_backward(*producer.saved.split(ctx))
        return producer.y.view_as(producer.y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return *producer_backward(dy, Saved(*ctx.producer, *ctx.saved_tensors), ctx.needs_input_grad[:6]), None


class DgradWithDact(Operator):
    """`producer_backward` of (dgrad + skip), begun in dgrad's epilogue. The last arguments are a `Saved`."""

    schema = (
        "dgrad_with_dact(Tensor dy, Tensor weight, Tensor? skip, int[] stride, int[] dilation, SymInt[] before, "
        "int groups, bool transposed, bool[] wanted, float eps, str? activation, float slope, Tensor? z, Tensor? y, "
        "Tensor? gamma, Tensor? beta, Tensor? stats, Tensor? mean, Tensor? var, Tensor? relu_mask, Tensor? shortcut, "
        "Tensor? shortcut_gamma, Tensor? shortcut_beta, Tensor? shortcut_stats) "
        "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)"
    )

    @staticmethod
    def outputs(dy: Tensor, *arguments: Any) -> tuple[Maybe, ...]:
        wanted, saved = arguments[7], Saved(*arguments[8:])
        if saved.has_norm:
            vectors = (None if t is None else torch.empty_like(t) for t in (saved.shortcut_gamma, saved.shortcut_beta))
            return *BatchNormBackward.outputs(dy, *saved.norm_arguments(wanted)), *vectors
        dbias = dy.new_empty((saved.like.shape[1],)) if wanted[2] else None
        return empty_like(saved.like) if wanted[0] else None, None, dbias, None, None, None

    @staticmethod
    def flops(dy: Any, weight: Any, *arguments: Any, out_shape: Any) -> int:
        return conv_flop_count(dy, weight, Saved(*arguments[7:]).like, transposed=arguments[5])

    @staticmethod
    def kernels(target: Target, results: Any, dy: Tensor, weight: Tensor, skip: Maybe, *arguments: Any) -> None:
        dz, dgamma, dbeta, dresidual, *dshortcut = results
        (*window, groups, transposed, wanted), saved = arguments[:6], Saved(*arguments[6:])
        # The gradient behind the activation is the residual's. Without one, the norm's backward overwrites it with dz.
        grad = dresidual if dresidual is not None else dz if dz is not None else poisoned(empty_like(saved.like))
        z, y, shortcut = (
            t if t is None or t.stride() == grad.stride() else empty_like(grad).copy_(t)
            for t in (saved.z, saved.y, saved.shortcut)
        )
        operands, layer = (
            conv.Operands(dy, weight, tuple(window), transposed),
            conv.NormAct(saved.activation, saved.slope),
        )
        if saved.relu_mask is not None and groups == 1 and can_mask(grad):
            y = saved.relu_mask
        dgrad: Any = functools.partial(conv.dgrad_with_dact, target, grad, operands, skip)
        if not saved.has_norm:
            at = None if saved.activation is None else z if y is None else y
            if (sums := dgrad(layer, Dact(at), sums=int(wanted[2]))) is not None:
                add_parts(target, sums, (dbeta,))
        elif shortcut is not None:  # every gradient is wanted, and both betas have the same one
            norms = tuple(each.parameters for each in (saved, saved.of_shortcut))
            sums = dgrad(layer._replace(norm=norms[0], eps=saved.eps), Dact(y, z, shortcut, saved.shortcut_stats), 3)
            sums = add_parts(target, sums, (dbeta, dgamma, *dshortcut))
            backward_with_shortcut(target, (dz, grad), grad, (z, shortcut), norms, saved.eps, sums)
        elif saved.stats is not None and any(wanted[:3]):
            norm = saved.parameters
            sums = dgrad(layer._replace(norm=norm, eps=saved.eps), Dact(y, z), sums=2)
            backward_from_sums(target, (dz, dbeta, dgamma), grad, z, norm, saved.eps, sums, z.numel() // z.shape[1])
        else:  # with frozen statistics, the norm's own backward is one pass already, sums and all
            dgrad(layer, Dact(y), sums=0)
            if any(wanted[:3]):
                norm_alone = saved._replace(activation=None, y=None).norm_arguments(wanted)
                BatchNormBackward.kernels(target, (dz, dgamma, dbeta, None), grad, *norm_alone)

    @staticmethod
    def reference(dy: Tensor, weight: Tensor, skip: Maybe, *arguments: Any) -> tuple[Maybe, ...]:
        (*geometry, wanted), saved = arguments[:6], Saved(*arguments[6:])
        sizes = tuple(saved.like.shape[2:])
        grad = reference.convolve(dy, weight, None, *EpilogueArguments(skip), sizes, *geometry, False)[0]
        if saved.has_norm:
            return _norms_backward(BatchNormBackward.reference, grad, saved, wanted)
        dz, dbias = EpilogueBackward.reference(grad, saved.like, saved.activation, saved.slope, 1, 1, True, wanted[2])
        return dz, None, dbias, None, None, None


dgrad_with_dact = register(DgradWithDact)
