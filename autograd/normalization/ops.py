"""The ops of layer norm and group norm. Instance norm is group norm with a group for each channel."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from tritonops.autograd import second_derivatives as second
from tritonops.autograd.batch_normalization.ops import AS_RELEASED
from tritonops.autograd.common.arguments import empty, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import AddedDtype, Gradients, Names, save, saved
from tritonops.autograd.epilogue import empty_parameter_gradient, given
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels.arguments import Activation, Maybe, SymInt
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import NormKind
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.reference import normalization as reference
from tritonops.runtime import Target

_DIFFERENTIABLE = "input", "weight", "bias"


def _empty_gradients(norm: Any, wanted: Names, channels_last: bool) -> tuple[Maybe, Maybe, Maybe]:
    return (
        empty(norm.input, norm.input.shape, channels_last) if "input" in wanted else None,
        norm.weight.new_empty(norm.weight.shape) if "weight" in wanted else None,
        norm.bias.new_empty(norm.bias.shape) if "bias" in wanted else None,
    )


def _gradients(backward: Any, ctx: Any, needs: Names, grad: Maybe) -> Gradients:
    results = () if grad is None else backward(grad, *saved(ctx), needs).run()
    return dict(zip((*_DIFFERENTIABLE, "parameter"), results, strict=False))


class _Norm(Operator):
    """A norm that returns its statistics, and keeps them and its arguments for backward."""

    input: Tensor
    weight: Maybe
    bias: Maybe

    def setup_context(self, ctx: Any, output: Any) -> None:
        _, stats = output
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)
        save(ctx, self, stats)


class LayerNormOp(_Norm, name="layer_norm"):
    """The input normalized over its last `axes` axes, and the (2, lines) means and biased variances."""

    axes: int
    eps: float
    out_dtype: AddedDtype = None

    def outputs(self) -> tuple[Tensor, Tensor]:
        x = self.input
        return empty(x, x.shape, dtype=self.out_dtype), empty_stats(x, math.prod(x.shape[: -self.axes]))

    def kernels(self, target: Target, results: tuple[Tensor, Tensor]) -> None:
        from tritonops.kernels.norm.layer import layer_norm

        layer_norm(target, self.axes, *results, self.input, self.weight, self.bias, self.eps)

    def reference(self) -> Any:
        return reference.layer_norm(self.input, self.weight, self.bias, self.axes, self.eps)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Maybe, _: Any) -> Gradients:
        return _gradients(_LayerNormBackwardOp, ctx, needs, grad)


class _LayerNormBackwardOp(second.Restated, name="layer_norm_backward"):
    grad: Tensor
    norm: LayerNormOp
    stats: Tensor
    wanted: Names

    def outputs(self) -> tuple[Maybe, Maybe, Maybe]:
        return _empty_gradients(self.norm, self.wanted, channels_last=False)

    def kernels(self, target: Target, results: Any) -> None:
        from tritonops.kernels.norm.layer import layer_norm_backward

        norm, stats = self.norm, self.stats.contiguous()
        layer_norm_backward(target, norm.axes, results, self.grad, norm.input, norm.weight, stats, norm.eps)

    def reference(self) -> Any:
        norm, mask = self.norm, [name in self.wanted for name in _DIFFERENTIABLE]
        tensors = self.grad, norm.input, norm.weight, norm.bias, self.stats
        return reference.layer_norm_backward(*tensors, norm.axes, norm.eps, mask)

    def restated(self) -> Any:
        norm = self.norm
        axes, shape = tuple(range(-norm.axes, 0)), tuple(norm.input.shape[-norm.axes :])
        return second.norm_backward(self.grad, norm.input, norm.weight, axes, shape, norm.eps)


class GroupNormOp(_Norm, name="group_norm", renamed=AS_RELEASED):
    """activation(input normalized in `groups` groups of channels), and the (2, N × groups) statistics."""

    groups: SymInt
    eps: float
    activation: Activation
    channels_last: bool
    out_dtype: AddedDtype = None
    takes_slice = True

    @property
    def form(self) -> NormKind:
        return NormKind(self.input.shape[1] // self.groups)

    def outputs(self) -> tuple[Tensor, Tensor]:
        x = self.input
        return empty(x, x.shape, self.channels_last, self.out_dtype), empty_stats(x, x.shape[0] * self.groups)

    def kernels(self, target: Target, results: Any) -> None:
        if self.input.shape[1]:
            self.normalize(target, *results)

    def normalize(self, target: Target, y: Tensor, stats: Tensor, measure: bool = True) -> None:
        parameters = self.weight, self.bias, stats, stats
        normalize(target, self.form, y, self.input, None, parameters, self.eps, for_kernels(self.activation), measure)

    def reference(self) -> Any:
        return reference.group_norm(self.input, self.weight, self.bias, self.groups, self.eps, self.activation)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Maybe, _: Any) -> Gradients:
        return _gradients(_GroupNormBackwardOp, ctx, needs, grad)


class GroupNormFromStatsOp(Operator, name="group_norm_from_stats", renamed=AS_RELEASED):
    """A group norm that is given the statistics that it would measure. Its gradient is still the whole one."""

    norm: GroupNormOp
    stats: Tensor
    takes_slice = True

    def outputs(self) -> Tensor:
        return empty(self.norm.input, self.norm.input.shape, self.norm.channels_last, self.norm.out_dtype)

    def kernels(self, target: Target, y: Tensor) -> None:
        self.norm.normalize(target, y, self.stats, measure=False)

    def reference(self) -> Tensor:
        return self.norm.reference()[0]

    def setup_context(self, ctx: Any, output: Any) -> None:
        save(ctx, self.norm, self.stats)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return _gradients(_GroupNormBackwardOp, ctx, needs, grad)


def group_norm_gradients(grad: Tensor, norm: GroupNormOp, stats: Any, wanted: Names) -> Gradients:
    return dict(
        zip((*_DIFFERENTIABLE, "parameter"), _GroupNormBackwardOp(grad, norm, stats, wanted).run(), strict=True)
    )


class _GroupNormBackwardOp(second.Restated, name="group_norm_backward"):
    grad: Tensor
    norm: GroupNormOp
    stats: Tensor
    wanted: Names

    def outputs(self) -> tuple[Maybe, Maybe, Maybe, Maybe]:
        dparameter = empty_parameter_gradient(self.norm.activation, "parameter" in self.wanted)
        return *_empty_gradients(self.norm, self.wanted, is_channels_last(self.norm.input)), dparameter

    def kernels(self, target: Target, results: Any) -> None:
        (dx, dweight, dbias, dparameter), norm = results, self.norm
        if norm.input.shape[1]:
            parameters = norm.weight, norm.bias if norm.activation.name else None, self.stats, self.stats
            gradients, operands = (dx, None, dbias, dweight, None), (self.grad, norm.input, parameters, norm.eps)
            activation = for_kernels(norm.activation)
            normalize_backward(target, norm.form, gradients, *operands, activation, dvectors=given(dparameter))

    def reference(self) -> Any:
        norm, mask = self.norm, [name in self.wanted for name in _DIFFERENTIABLE]
        tensors = self.grad, norm.input, norm.weight, norm.bias, self.stats
        return reference.group_norm_backward(*tensors, norm.groups, norm.eps, norm.activation, mask)

    def restated(self) -> Any:
        return second.group_norm_backward(self.grad, self.norm)
