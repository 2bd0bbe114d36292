"""A map times a gate, which is any function of the map's own spatial mean. The fusion pass calls these two halves.

    squeezed = squeeze_map(a)
    y = excite_map(squeezed, any_function(squeezed.means))

Each half is a node for autograd, with the gate's own nodes between them. The map's gradient needs what both receive, so
the excite's backward only makes sums, and leaves the pass that writes that gradient to the squeeze's. It hands over
what that pass reads as the gradients of three `Slots`. For a second derivative, each half gives its own share of the
map's gradient instead, by ops that have derivatives.

A map is held as the `NormArguments` of a batch norm that is yet to be applied. Without `stats` it is their input.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.ops import BatchNormBackwardOp, BatchNormOp
from tritonops.autograd.blocks.deferred import DeferredNorm, finished
from tritonops.autograd.blocks.plan import fits, is_on_kernels
from tritonops.autograd.common.arguments import FLOAT_DTYPES, empty, empty_like, is_channels_last, needs_gradient
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, eager_function, save, saved
from tritonops.autograd.common.reductions import broadcast_to, sum_to_shape
from tritonops.autograd.common.slots import slot
from tritonops.autograd.convolution.producer import Producer, ProducerInputs, Saved
from tritonops.autograd.elementwise import mul
from tritonops.autograd.epilogue import KeptEpilogue, derivative_follows_from_y
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels.arguments import Activation, Epilogue, Maybe, NormArguments
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.norm import squeeze_excite as kernels
from tritonops.reference.batch_normalization import batch_norm, widened
from tritonops.replay.template import is_rerun
from tritonops.runtime import Target, poisoned, target_for
from tritonops.runtime.routes import is_plain_call, is_recorded

_OF_MAP = "input", "weight", "bias"  # the leaves that get gradients


class Slots(NamedTuple):
    """Results without values, whose gradients carry tensors from the excite's backward to the squeeze's."""

    gated: Maybe = None  # the gradient of map × gate
    factors: Maybe = None  # the gate
    sums: Maybe = None


class Squeezed(NamedTuple):
    """The means of a map's planes, and what `excite_map` needs."""

    means: Tensor
    map: NormArguments
    slots: Slots = Slots()

    def result(self) -> Tensor:
        return _stored(self.map)


class Gated(NamedTuple):
    """A product that is left to the block that reads it. The gate is contiguous, with a value for each plane."""

    map: Tensor
    gate: Tensor

    def result(self) -> Tensor:
        return _ExciteOp(as_map(self.map), self.gate, None, None, 0.0, False).run()[0]


def as_map(x: Tensor) -> NormArguments:
    return NormArguments(x, None, None, None, None, None, None, 0.0)


def shape_of_means(x: Tensor, ones: int | None = None) -> tuple[int, ...]:
    return *x.shape[:2], *[1] * (x.ndim - 2 if ones is None else ones)


def _for_kernels(a: NormArguments) -> kernels.Map:
    return kernels.Map(a.input, None if a.stats is None else a.parameters(), a.eps, for_kernels(a.activation))


def _stored(a: NormArguments) -> Tensor:
    return a.input if a.stats is None else BatchNormOp(a).run()[0]


def _finished(z: Tensor, residual: Any, activation: str | None, slope: float) -> Tensor:
    z, definition = z if residual is None else z + residual, ACTIVATIONS.get(activation or "")
    return definition.function(z, *[slope] * definition.parameters) if definition else z


class _SqueezeOp(Operator, name="squeeze_map"):
    """The mean of each plane of the map, in the shape (N, C) and then so many `ones`."""

    map: NormArguments
    ones: int

    def outputs(self) -> Tensor:
        return self.map.input.new_empty(shape_of_means(self.map.input, self.ones))

    def kernels(self, target: Target, means: Tensor) -> None:
        kernels.squeeze(target, means, _for_kernels(self.map))

    def reference(self) -> Tensor:
        a = self.map.input if self.map.stats is None else batch_norm(self.map)[0]
        return widened(a).flatten(2).mean(2).view(shape_of_means(a, self.ones))


class _ExciteOp(Operator, name="excite_map"):
    """last(map × factors + addend), and if it `keeps` that, the argument of that last activation."""

    map: NormArguments
    factors: Tensor
    addend: Maybe
    last: str | None
    last_slope: float
    keeps: bool

    def outputs(self) -> tuple[Tensor, Maybe]:
        return empty_like(self.map.input), empty_like(self.map.input) if self.keeps else None

    def kernels(self, target: Target, results: tuple[Tensor, Maybe]) -> None:
        addend = None if self.addend is None else self.addend.expand(results[0].shape)
        last = for_kernels(Activation(self.last, self.last_slope))
        kernels.excite(target, *results, _for_kernels(self.map), self.factors.contiguous(), addend, last)

    def reference(self) -> tuple[Tensor, Tensor]:
        a = self.map.input if self.map.stats is None else batch_norm(self.map)[0]
        z = _finished(widened(a) * self.factors, self.addend, None, 0.0)
        return _finished(z, None, self.last, self.last_slope), z.clone()


def _suits_kernels(x: Tensor, *others: Any) -> bool:
    """Whether the kernels take this map. A tracer gets them only without gradients, as their backward is no op."""
    if is_recorded() or is_onnx_export() or not is_on_kernels(x) or x.dtype not in FLOAT_DTYPES or x.ndim < 3:
        return False
    return x.numel() > 0 and (not torch.is_grad_enabled() or is_plain_call((x, *others)))


def _map_backward(grad: Tensor, a: NormArguments | None, needs: Names) -> Gradients:
    """Take a gradient of the map back through its norm, by ops that have derivatives."""
    if a is None or a.stats is None:
        return {"input": grad}
    grads = BatchNormBackwardOp(grad, a, None, tuple(name for name in needs if name in _OF_MAP)).gradients()
    return {name: grads.get(name) for name in _OF_MAP}


def squeeze_map(input: Any, ones: int | None = None) -> Squeezed:
    """Take the mean of each plane, in the shape (N, C) and then so many `ones`, by default one for each axis.

    `input` is a tensor, or whatever a block gives that is `squeezed`.
    """
    if isinstance(input, Squeezed):
        return input._replace(means=input.means.view(shape_of_means(input.map.input, ones)))
    a = input if isinstance(input, DeferredNorm) else as_map(finished(input))
    if not _suits_kernels(a.input):
        x = _stored(a)
        return Squeezed(x.mean(tuple(range(2, x.ndim))).reshape(shape_of_means(x, ones)), as_map(x))
    if a.residual is not None or a.activation.has_tensor:
        a = as_map(_stored(a))
    op = _SqueezeOp(a, a.input.ndim - 2 if ones is None else ones)
    if not needs_gradient(a.input, a.weight, a.bias):
        return Squeezed(op.run(), a)
    means, *slots = _squeeze(op, a.input, a.weight, a.bias)
    return Squeezed(means, a, Slots(*slots))


def _squeeze_forward(ctx: Any, op: _SqueezeOp, x: Tensor, *_: Any) -> tuple[Maybe, ...]:
    means, has_norm = op.run(), op.map.stats is not None
    ctx.set_materialize_grads(False)
    ctx.shape, ctx.channels_last = x.shape, is_channels_last(x)
    save(ctx, op.map if has_norm else None)
    sums = slot(x, (4, means.numel()), accumulator_dtype(x.dtype)) if has_norm else None
    return means, slot(x, x.shape), slot(x, shape_of_means(x)), sums


def _squeeze_backward(ctx: Any, needs: Names, dmeans: Any, grad: Maybe, gate: Maybe, sums: Maybe) -> Gradients:
    if grad is None and dmeans is None:
        return {}
    (norm,), shape = saved(ctx), ctx.shape
    if grad is None:
        share = mul(dmeans.reshape(*shape[:2], *[1] * len(shape[2:])), 1 / math.prod(shape[2:]))
        return _map_backward(broadcast_to(share, shape), norm, needs)
    dx = poisoned(empty(grad, shape, ctx.channels_last)) if "input" in needs else None
    dweight, dbias = (poisoned(empty_like(getattr(norm, name))) if name in needs else None for name in _OF_MAP[1:])
    target: Any = target_for(grad)
    small: Any = (None if each is None else each.contiguous() for each in (gate, dmeans, sums))
    kernels.squeeze_backward(target, (dx, dbias, dweight), grad, _for_kernels(norm or as_map(grad)), *small)
    return {"input": dx, "weight": dweight, "bias": dbias}


_squeeze = eager_function("_Squeeze", _OF_MAP, _squeeze_forward, _squeeze_backward)


def excite_map(
    squeezed: Squeezed | Tensor,
    gate: Any,
    residual: Any = None,
    activation: str | None = None,
    slope: float = 0.01,
    *,
    defer_backward: bool = False,
    defer_gate: bool = False,
) -> Any:
    """Compute activation(map × gate + residual). `gate` and `residual` are anything that broadcasts.

    Only the `input` of a block with a convolution can take what the flags allow: a `Producer` with `defer_backward`,
    and with `defer_gate` a `Gated`, if no gradient is needed.
    """
    a, slots = squeezed[1:] if isinstance(squeezed, Squeezed) else (as_map(squeezed), Slots())
    x, shape = a.input, shape_of_means(a.input)
    if not (_suits_kernels(x, gate, residual) and fits(gate, shape, x) and fits(residual, x.shape, x)):
        return _finished(_stored(a) * gate, residual, activation, slope)
    factors, last = broadcast_to(gate, shape).contiguous(), Activation(activation, float(slope))
    if not needs_gradient(x, a.weight, a.bias, gate, residual):
        if defer_gate and a.stats is None and residual is None and activation is None:
            return Gated(x, factors)
        return _ExciteOp(a, factors, residual, activation, last.slope, False).run()[0]
    op = _ExciteOp(a, factors, residual, activation, last.slope, not derivative_follows_from_y(last))
    defers = defer_backward and activation is not None
    y, z = _excite((op, defers), x, a.weight, a.bias, factors, residual, *slots)
    return Producer(y, ProducerInputs(z), Saved(last, z=z) if op.keeps else Saved(last, y=y)) if defers else y


def _excite_forward(ctx: Any, arguments: tuple[_ExciteOp, bool], *_: Any) -> tuple[Tensor, Maybe]:
    op, defers = arguments
    y, z = op.run()
    kept = KeptEpilogue.of(ctx, Epilogue(None, op.addend, activation=Activation(op.last, op.last_slope)), (y, z, None))
    if defers:
        ctx.mark_non_differentiable(y)
        kept, z = kept._replace(at=None), slot(y, y.shape) if z is None else z
    # Each factor is kept only where PyTorch would keep it, since the caller may write to it otherwise.
    a, has_norm = op.map, op.map.stats is not None
    keeps_map, keeps_gate = has_norm or op.factors.requires_grad, has_norm or a.input.requires_grad
    save(ctx, a if keeps_map else None, op.factors if keeps_gate else None, kept)
    return y, z


def _excite_backward(ctx: Any, needs: Names, dy: Maybe, dz: Maybe) -> Gradients:
    if dy is None and dz is None:
        return {}
    a, gate, kept = saved(ctx)
    grad, grads = kept.backward(needs, dy, dz, 1, sums=False)
    wants_map, target = not set(_OF_MAP).isdisjoint(needs), is_plain_call((grad,)) and target_for(grad)
    # A second derivative runs a stage's nodes beside its replay, and autograd would add the gates that both hand over.
    if not target or torch.is_grad_enabled() or is_rerun() or (wants_map and "gated" not in needs):
        grads["gate"] = sum_to_shape(mul(grad, _stored(a)), shape_of_means(grad)) if "gate" in needs else None
        return grads | _map_backward(mul(grad, gate), a, needs) if wants_map else grads
    sums = None
    if a is not None and (wants_map or "gate" in needs):
        grads["gate"] = dgate = poisoned(grad.new_empty(shape_of_means(grad)))
        sums = kernels.excite_backward(target, dgate, grad, _for_kernels(a), gate)
    return grads | Slots(grad, gate, sums)._asdict() if wants_map else grads


_excite = eager_function("_Excite", (*_OF_MAP, "gate", "residual", *Slots._fields), _excite_forward, _excite_backward)
