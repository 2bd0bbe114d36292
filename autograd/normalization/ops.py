"""The ops of layer norm and group norm. Instance norm is group norm with a group for each channel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tritonops.autograd import second_derivatives as second
from tritonops.autograd.common.arguments import Maybe, empty, empty_stats, is_channels_last
from tritonops.autograd.common.operator import Operator, register
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import Form
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.reference import normalization as reference
from tritonops.runtime import Target

_AFFINE = "Tensor input, Tensor? weight, Tensor? bias"
_GROUPS = "SymInt groups, float eps, str? activation, float negative_slope"
_GRADIENTS = "bool[] wanted) -> (Tensor?, Tensor?, Tensor?)"


def _empty_gradients(input: Tensor, weight: Any, bias: Any, wanted: Sequence[bool], channels_last: bool) -> Any:
    return (
        empty(input, input.shape, channels_last) if wanted[0] else None,
        weight.new_empty(weight.shape) if wanted[1] else None,
        bias.new_empty(bias.shape) if wanted[2] else None,
    )


def _save_inputs_and_stats(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[3:7]
    ctx.save_for_backward(*inputs[:3], output[1])


def _gradients(backward: Any, ctx: Any, grad: Maybe) -> Any:
    needs = ctx.needs_input_grad
    grads = () if grad is None else backward(grad, *ctx.saved_tensors, *ctx.options, needs[:3])
    return *grads, *(None,) * (len(needs) - len(grads))


class LayerNorm(Operator):
    """The input normalized over its last `axes` axes, and the (2, lines) means and biased variances."""

    schema = f"layer_norm({_AFFINE}, int axes, float eps) -> (Tensor, Tensor)"
    reference = staticmethod(reference.layer_norm)
    setup_context = staticmethod(_save_inputs_and_stats)

    @staticmethod
    def outputs(input: Tensor, weight: Maybe, bias: Maybe, axes: int, eps: float) -> Any:
        return empty(input, input.shape), empty_stats(input, math.prod(input.shape[:-axes]))

    @staticmethod
    def kernels(target: Target, results: Any, input: Tensor, weight: Maybe, bias: Maybe, axes: int, eps: float) -> None:
        from tritonops.kernels.norm import layer as layer_kernels

        layer_kernels.layer_norm(target, axes, results[0], results[1], input, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, grad: Maybe, _: Any) -> Any:
        return _gradients(_layer_norm_backward, ctx, grad)


class _LayerNormBackward(second.Restated):
    schema = f"layer_norm_backward(Tensor grad, {_AFFINE}, Tensor stats, int axes, float eps, {_GRADIENTS}"
    reference = staticmethod(reference.layer_norm_backward)
    restated, varying = staticmethod(second.layer_norm_backward), 4

    @staticmethod
    def outputs(grad: Tensor, input: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
        return _empty_gradients(input, weight, bias, rest[-1], channels_last=False)

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        from tritonops.kernels.norm import layer as layer_kernels

        grad, input, weight, _, stats, axes, eps, _ = args
        layer_kernels.layer_norm_backward(target, axes, results, grad, input, weight, stats.contiguous(), eps)


class GroupNorm(Operator):
    """activation(input normalized in `groups` groups of channels), and the (2, N × groups) statistics."""

    schema = f"group_norm({_AFFINE}, {_GROUPS}, bool channels_last) -> (Tensor, Tensor)"
    setup_context = staticmethod(_save_inputs_and_stats)

    @staticmethod
    def outputs(input: Tensor, weight: Maybe, bias: Maybe, groups: int, *options: Any) -> Any:
        return empty(input, input.shape, channels_last=options[-1]), empty_stats(input, input.shape[0] * groups)

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        (y, stats), (input, weight, bias, groups, eps, activation, slope, _) = results, args
        if input.shape[1]:
            form = Form(input.shape[1] // groups, activation)
            normalize(target, form, y, input, None, (weight, bias, stats, stats), eps, slope)

    @staticmethod
    def reference(*args: Any) -> Any:
        return reference.group_norm(*args[:-1])

    @staticmethod
    def backward(ctx: Any, grad: Maybe, _: Any) -> Any:
        return _gradients(_group_norm_backward, ctx, grad)


class _GroupNormFromStats(Operator):
    """`GroupNorm`, given the statistics that it would measure. Its gradient is still the whole one."""

    schema = f"group_norm_from_stats({_AFFINE}, {_GROUPS}, bool channels_last, Tensor stats) -> Tensor"

    @staticmethod
    def outputs(input: Tensor, *arguments: Any) -> Tensor:
        return empty(input, input.shape, channels_last=arguments[-2])

    @staticmethod
    def kernels(target: Target, y: Tensor, *args: Any) -> None:
        input, weight, bias, groups, eps, activation, slope, _, stats = args
        form = Form(input.shape[1] // groups, activation)
        normalize(target, form, y, input, None, (weight, bias, stats, stats), eps, slope, measure=False)

    @staticmethod
    def reference(*args: Any) -> Tensor:
        return reference.group_norm(*args[:-2])[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options = inputs[3:7]
        ctx.save_for_backward(*inputs[:3], inputs[-1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _gradients(_group_norm_backward, ctx, grad)


class _GroupNormBackward(second.Restated):
    schema = f"group_norm_backward(Tensor grad, {_AFFINE}, Tensor stats, {_GROUPS}, {_GRADIENTS}"
    reference = staticmethod(reference.group_norm_backward)
    restated, varying = staticmethod(second.group_norm_backward), 4

    @staticmethod
    def outputs(grad: Tensor, input: Tensor, weight: Maybe, bias: Maybe, *rest: Any) -> Any:
        return _empty_gradients(input, weight, bias, rest[-1], is_channels_last(input))

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        (dx, dweight, dbias), (grad, input, weight, bias, stats, groups, eps, activation, slope, _) = results, args
        if input.shape[1]:
            form = Form(input.shape[1] // groups, activation)
            parameters = (weight, bias if activation else None, stats, stats)
            normalize_backward(target, form, (dx, None, dbias, dweight, None), grad, input, parameters, eps, slope)


layer_norm = register(LayerNorm)
_layer_norm_backward = register(_LayerNormBackward)
group_norm = register(GroupNorm)
group_norm_from_stats = register(_GroupNormFromStats)
_group_norm_backward = register(_GroupNormBackward)
