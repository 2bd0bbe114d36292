"""A convolution that runs the backward of the layer before it.

dgrad has the gradient of the convolution's input in registers. If that input is y = activation(norm(z) + residual),
dgrad's epilogue can multiply by the activation's derivative (dact) and make the per-channel sums of batch norm's
backward, or of a bias's gradient. Neither then costs a pass of its own.

So the convolution is made a function of z, the norm's parameters and the residual, and returns their gradients. It
still reads y, which the layer before has computed, but y has no part in autograd's graph. What it keeps of
that layer is a `Kept`: a `Saved` from this file, or one of the kinds in `chain_producer.py` and `norm_producer.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils.flop_counter import conv_flop_count

from tritonops.autograd.batch_normalization.ops import NO_SHORTCUT, BatchNormBackwardOp, Shortcut
from tritonops.autograd.common.arguments import empty_like, is_channels_last
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, eager_function, save, saved
from tritonops.autograd.elementwise import add, sub
from tritonops.autograd.epilogue import EpilogueBackwardOp, empty_parameter_gradient, given
from tritonops.codegen.epilogues import for_kernels
from tritonops.geometry import Ints
from tritonops.kernels import conv
from tritonops.kernels.arguments import (
    IDENTITY,
    Activation,
    Added,
    ConvWindow,
    Epilogue,
    Geometry,
    Maybe,
    NormArguments,
)
from tritonops.kernels.common.partial_sums import add_parts
from tritonops.kernels.common.relu_mask import can_mask
from tritonops.kernels.gemm.output import NO_MORE_K, Dact, MoreK
from tritonops.kernels.norm.batch.from_sums import backward_from_sums
from tritonops.kernels.norm.batch.with_shortcut import backward_with_shortcut
from tritonops.reference import convolution as reference
from tritonops.reference.epilogue import epilogue_backward
from tritonops.runtime import Target, poisoned, target_for
from tritonops.runtime.routes import is_plain_call

_Read = Annotated[Any, "Tensor? {}"]  # a tensor that is there wherever it is read


class Dgrad(NamedTuple):
    """The gradient of a convolution's input, yet to be computed: the convolution of dy, plus `skip` and `more_k`."""

    dy: Tensor
    weight: Tensor
    skip: Maybe
    window: ConvWindow
    transposed: bool
    more_k: MoreK = NO_MORE_K

    @property
    def operands(self) -> conv.Operands:
        more_k = () if self.more_k.source is None else self.more_k
        return conv.Operands(self.dy, self.weight, self.window.per_axis, self.transposed, more_k)

    def target(self, *others: Maybe) -> Target | None:
        """Return the target, if kernels may be launched on these gradients without going through an op."""
        return target_for(self.dy) if is_plain_call((self.dy, self.skip, *others)) else None


class Kept(Protocol):
    """What the backward of a `Producer` reads, and the two ways to run it. Both give the gradients of its `inputs`.

    `direct` is the gradient of the value that it has `shared`.
    """

    def backward(self, needs: Names, dy: Maybe, direct: Maybe = None) -> Gradients:
        """Run it in ops of its own, which have derivatives."""

    def with_dgrad(self, needs: Names, dgrad: Dgrad, direct: Maybe = None) -> Gradients | None:
        """Begin it in the epilogue of the dgrad that makes dy, or return None. This has no derivative."""


class ProducerInputs(NamedTuple):
    """The tensors of y = activation(norm(input) + addend) that get gradients.

    Without a norm, `input` is a convolution's preactivation and `beta` is that convolution's bias: the input includes
    its value, but passes it no gradient. The shortcut's are for an addend that is yet to go through a norm.
    """

    input: Maybe
    gamma: Maybe = None
    beta: Maybe = None
    addend: Maybe = None
    activation_parameter: Maybe = None
    shortcut_gamma: Maybe = None
    shortcut_beta: Maybe = None


# What the backward of the norm, and that of the shortcut's, call them.
_OF_NORM = {
    "input": "input",
    "gamma": "weight",
    "beta": "bias",
    "addend": "residual",
    "activation_parameter": "parameter",
}
_OF_SHORTCUT = {"addend": "input", "shortcut_gamma": "weight", "shortcut_beta": "bias"}


class Saved(NamedTuple):
    """What is `Kept` of activation(norm(z) + addend). It has a norm if it has `stats`, or a frozen `mean` and `var`."""

    activation: Activation
    eps: float = 0.0
    z: _Read = None
    y: _Read = None  # given where the activation's derivative is taken from it
    gamma: Maybe = None
    beta: Maybe = None
    stats: Maybe = None
    mean: Maybe = None
    var: Maybe = None
    relu_mask: Maybe = None  # one bit for each value, which dgrad can read in place of y
    shortcut_input: _Read = None  # given where the addend is a second batch norm of the same form
    shortcut: Shortcut = NO_SHORTCUT
    gate: Added = None

    @property
    def has_norm(self) -> bool:
        return self.stats is not None or self.mean is not None

    @property
    def bias_dtype(self) -> torch.dtype:
        return (self.like if self.beta is None else self.beta).dtype

    @property
    def like(self) -> Tensor:
        return self.y if self.z is None else self.z

    @property
    def norm(self) -> NormArguments:
        statistics = self.stats, self.mean, self.var
        return NormArguments(
            self.z, self.gamma, self.beta, None, *statistics, self.eps, self.activation, gate=self.gate
        )

    def norm_backward(self, dy: Tensor, wanted: Names) -> BatchNormBackwardOp:
        return BatchNormBackwardOp(dy, self.norm, self.y, _translated(wanted, _OF_NORM))

    def backward(self, needs: Names, dy: Maybe, direct: Maybe = None) -> Gradients:
        if dy is None:
            return {}
        if self.has_norm:
            return _norms_backward(BatchNormBackwardOp.gradients, dy, self, needs)
        if self.activation.name is None:
            _, dbias, _ = EpilogueBackwardOp(dy, None, IDENTITY, 1, False, True, False, False, self.bias_dtype).run()
            return {"input": dy, "beta": dbias}
        at = self.like
        if self.beta is not None and torch.is_grad_enabled():  # adds zero, so that a second derivative reaches the bias
            at = add(at, sub(self.beta, self.beta.detach()).to(at.dtype).view(-1, *[1] * (at.ndim - 2)))
        wants = True, "beta" in needs, "activation_parameter" in needs
        dz, dbias, dparameter = EpilogueBackwardOp(
            dy, at, self.activation, 1, *wants, is_channels_last(at), self.bias_dtype
        ).run()
        return {"input": dz, "beta": dbias, "activation_parameter": dparameter}

    def with_dgrad(self, needs: Names, dgrad: Dgrad, direct: Maybe = None) -> Gradients:
        return dict(zip(ProducerInputs._fields, DgradWithDactOp(dgrad, needs, self).run(), strict=True))


class Producer(NamedTuple):
    """A layer's result, for a convolution that will run that layer's backward."""

    y: Tensor
    inputs: tuple[Maybe, ...]  # `ProducerInputs`, and then any others, whose gradients are named by their indices
    saved: Kept
    rows: Ints | None = None  # the leading sizes of a linear layer's result, which y holds as lines of pixels
    shared: Maybe = None  # one of the inputs, which the consumer hands on to other users in place of y

    def result(self) -> Any:
        """Return y with a backward of its own, for a consumer that has no dgrad to fuse it into."""
        y, shared = _as_result(self, *self.inputs)
        if shared is not None:
            return Shared(y, shared)
        return y if self.rows is None else as_rows(y, self.rows)


class Shared(NamedTuple):
    """A finished y for the convolution after a block, and the value that it hands on to other users in place of y."""

    y: Tensor
    z: Tensor

    def result(self) -> Tensor:
        return self.y


def as_pixels(rows: Tensor) -> Tensor:
    """View (N, ..., C) as a channels-last (N, C, pixels), on which a linear layer is a 1×1 convolution."""
    return rows.reshape(rows.shape[0] if rows.ndim > 2 else 1, -1, rows.shape[-1]).mT


def as_rows(pixels: Tensor, rows: Ints) -> Tensor:
    return pixels.mT.view(*rows, pixels.shape[1])


def _translated(wanted: Names, names: dict[str, str]) -> Names:
    return tuple([names[name] for name in wanted if name in names])


def _norms_backward(
    run: Callable[[BatchNormBackwardOp], Gradients], dy: Tensor, kept: Saved, wanted: Names
) -> Gradients:
    """`run` the backward of the norm, and then that of the shortcut's norm if there is one."""
    found: dict[str, Any] = run(kept.norm_backward(dy, wanted))
    grads = {name: found.get(own) for name, own in _OF_NORM.items()}
    if kept.shortcut_input is None:
        return grads
    norm = kept.shortcut.norm(kept.shortcut_input, kept.eps)
    found = run(BatchNormBackwardOp(found["residual"], norm, None, _translated(wanted, _OF_SHORTCUT)))
    return grads | {name: found.get(own) for name, own in _OF_SHORTCUT.items()}


def _keep_result(ctx: Any, producer: Producer, *_: Any) -> tuple[Tensor, Maybe]:
    ctx.set_materialize_grads(False)
    save(ctx, producer.saved)
    # Unlike a view, these may be written to later.
    return producer.y.detach(), None if producer.shared is None else producer.shared.detach()


def _own_backward(ctx: Any, needs: Names, dy: Maybe, direct: Maybe) -> Gradients:
    return saved(ctx)[0].backward(needs, dy, direct)


_as_result = eager_function("_Result", ProducerInputs._fields, _keep_result, _own_backward)


class DgradWithDactOp(Operator, name="dgrad_with_dact"):
    """The backward of `producer`, begun in the epilogue of `dgrad`. The results are `ProducerInputs`' gradients."""

    dgrad: Dgrad
    wanted: Names
    producer: Saved

    def outputs(self) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe]:
        kept, wanted = self.producer, self.wanted
        if kept.has_norm:
            vectors = kept.shortcut.gamma, kept.shortcut.beta
            dgamma, dbeta = (None if vector is None else torch.empty_like(vector) for vector in vectors)
            return *kept.norm_backward(self.dgrad.dy, wanted).outputs(), dgamma, dbeta
        dbias = self.dgrad.dy.new_empty((kept.like.shape[1],), dtype=kept.bias_dtype) if "beta" in wanted else None
        dz = empty_like(kept.like) if "input" in wanted else None
        dparameter = empty_parameter_gradient(kept.activation, "activation_parameter" in wanted)
        return (*ProducerInputs(dz, beta=dbias, activation_parameter=dparameter),)

    def flops(self) -> int:
        dy, weight, dx = (list(tensor.shape) for tensor in (self.dgrad.dy, self.dgrad.weight, self.producer.like))
        return conv_flop_count(dy, weight, dx, self.dgrad.transposed)

    def kernels(self, target: Target, results: Any) -> None:
        (dz, dgamma, dbeta, daddend, dparameter, *dshortcut), kept = results, self.producer
        # The gradient behind the activation is the addend's. Without one, the norm's backward overwrites it with dz.
        grad = daddend if daddend is not None else dz if dz is not None else poisoned(empty_like(kept.like))
        is_masked = kept.relu_mask is not None and self.dgrad.window.groups == 1 and can_mask(grad)
        z: Any  # a norm always keeps it
        z, y, shortcut = (
            t if t is None or t.stride() == grad.stride() else empty_like(grad).copy_(t)
            for t in (kept.z, kept.y if kept.activation.name and not is_masked else None, kept.shortcut_input)
        )
        y = kept.relu_mask if is_masked else y
        operands = target, grad, self.dgrad.operands, self.dgrad.skip
        dgrad: Any = functools.partial(conv.dgrad_with_dact, *operands, dvectors=given(dparameter))
        layer = conv.NormAct(for_kernels(kept.activation))
        wants_norm = dz is not None or dgamma is not None or dbeta is not None or dparameter is not None
        if not kept.has_norm:
            at = None if kept.activation.name is None else z if y is None else y
            sums = dgrad(layer, Dact(at), sums=int(dbeta is not None))
            if dbeta is not None:
                add_parts(target, sums, (dbeta,))
        elif shortcut is not None:  # every gradient is wanted, and without a gate both betas have the same one
            norms: Any = kept.norm.parameters(), kept.shortcut.parameters()
            dact = Dact(y, z, shortcut, kept.shortcut.stats, gate=kept.gate)
            sums = dgrad(layer._replace(norm=norms[0], eps=kept.eps), dact, sums=3 if kept.gate is None else 4)
            sums = add_parts(target, sums, (dbeta, dgamma, *dshortcut))
            backward_with_shortcut(target, (dz, grad), grad, (z, shortcut), norms, kept.eps, sums, kept.gate)
        elif kept.stats is not None and wants_norm:
            norm = kept.norm.parameters()
            sums = dgrad(layer._replace(norm=norm, eps=kept.eps), Dact(y, z, gate=kept.gate), sums=2)
            count = z.numel() // z.shape[1]
            backward_from_sums(target, (dz, dbeta, dgamma), grad, z, norm, kept.eps, sums, count, gate=kept.gate)
        else:  # with frozen statistics, the norm's own backward is one pass already, sums and all
            dgrad(layer, Dact(y), sums=0)
            if wants_norm:
                norm_alone = kept._replace(activation=IDENTITY, y=None).norm_backward(grad, self.wanted)
                norm_alone.kernels(target, (dz, dgamma, dbeta, None, None))

    def reference(self) -> tuple[Maybe, ...]:
        kept, (dy, weight, skip, window, transposed, (source, matrix, constant)) = self.producer, self.dgrad
        forward = Geometry(tuple(kept.like.shape[2:]), window, False, False)
        if source is not None and matrix is not None:
            skip, _, _ = reference.convolve(source, matrix, Epilogue(constant, skip), forward)
        grad, _, _ = reference.convolve(dy, weight, Epilogue(residual=skip), forward._replace(transposed=transposed))
        if kept.has_norm:
            return (*ProducerInputs(**_norms_backward(lambda op: op.named(op.reference()), grad, kept, self.wanted)),)
        dz, dbias, dparameter = epilogue_backward(grad, kept.like, kept.activation, 1, wants_sum=True)
        return (*ProducerInputs(dz, beta=dbias, activation_parameter=dparameter),)
