"""Layer, group and instance norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tritonops.autograd import exporting
from tritonops.autograd import second_derivatives as second
from tritonops.autograd.batch_normalization import (
    batch_norm,
    check_channel_vectors,
    check_running,
    checked_momentum,
)
from tritonops.autograd.batch_normalization.ops import update_running_stats
from tritonops.autograd.common.arguments import (
    autocast,
    check_activation,
    check_dtype,
    check_tensors,
    empty,
    is_channels_last,
)
from tritonops.autograd.common.operator import Operator, register
from tritonops.autograd.exporting import exported_as
from tritonops.autograd.normalization.local_response_ops import LocalResponseNorm, local_response_norm
from tritonops.autograd.normalization.softmax_ops import Softmax, log_softmax, softmax
from tritonops.errors import ArgumentError
from tritonops.geometry import holds, per_axis
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import Form
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.reference import normalization as reference
from tritonops.runtime import Target

__all__ = [
    "GroupNorm",
    "LayerNorm",
    "LocalResponseNorm",
    "Softmax",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "log_softmax",
    "softmax",
]

Tensor = torch.Tensor
Maybe = torch.Tensor | None

_AFFINE = "Tensor input, Tensor? weight, Tensor? bias"
_GROUPS = "SymInt groups, float eps, str? activation, float negative_slope"
_GRADIENTS = "bool[] wanted) -> (Tensor?, Tensor?, Tensor?)"


def _empty_stats(input: Tensor, sets: int) -> Tensor:
    return input.new_empty((2, sets), dtype=accumulator_dtype(input.dtype))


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
        return empty(input, input.shape), _empty_stats(input, math.prod(input.shape[:-axes]))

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
        return empty(input, input.shape, channels_last=options[-1]), _empty_stats(input, input.shape[0] * groups)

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


_layer_norm = register(LayerNorm)
_layer_norm_backward = register(_LayerNormBackward)
_group_norm = register(GroupNorm)
_group_norm_backward = register(_GroupNormBackward)


@exported_as(torch.nn.functional.layer_norm)
def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
) -> Tensor:
    """As `torch.nn.functional.layer_norm`."""
    op = "layer_norm"
    check_tensors(op, input=input, weight=weight, bias=bias)
    if not isinstance(normalized_shape, (tuple, list)):
        raise TypeError(f"{op}: normalized_shape must be a sequence of ints, got {normalized_shape!r}")
    shape = tuple(normalized_shape)
    if not shape or tuple(input.shape[-len(shape) :]) != shape:
        raise ArgumentError(f"{op}: normalized_shape must be the last sizes of {tuple(input.shape)}, got {shape}")
    if input.is_cuda:
        input, weight, bias = autocast(input, weight, bias, dtype=torch.float32)
    check_dtype(op, "input", input)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_dtype(op, name, tensor, tuple(dict.fromkeys((input.dtype, accumulator_dtype(input.dtype)))))
            if tensor.shape != shape:
                raise ArgumentError(f"{op}: {name} must have normalized_shape {shape}, got {tuple(tensor.shape)}")
    return _layer_norm(input, weight, bias, len(shape), float(eps))[0]


@exported_as(exporting.group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Maybe = None,
    bias: Maybe = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `torch.nn.functional.group_norm`, and then the `activation`."""
    op = "group_norm"
    check_activation(op, activation)
    check_tensors(op, input=input, weight=weight, bias=bias)
    if input.is_cuda:
        input, weight, bias = autocast(input, weight, bias, dtype=torch.float32)
    check_channel_vectors(op, input, weight=weight, bias=bias)
    (groups,) = per_axis(op, "num_groups", num_groups, 1)
    if input.shape[1] % groups:
        raise ArgumentError(f"{op}: num_groups must divide the {input.shape[1]} channels, got {groups}")
    if 0 in input.shape[1:]:
        raise ArgumentError(f"{op}: only the batch may be empty, got an input of shape {tuple(input.shape)}")
    if not holds(input.numel() != groups):
        raise ArgumentError(f"{op}: Expected more than 1 value per group, got {groups} groups of {tuple(input.shape)}")
    options = float(eps), activation, float(negative_slope)
    return _group_norm(input, weight, bias, groups, *options, input.ndim > 3 and is_channels_last(input))[0]


def instance_norm(
    input: Tensor,
    running_mean: Maybe = None,
    running_var: Maybe = None,
    weight: Maybe = None,
    bias: Maybe = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """As `torch.nn.functional.instance_norm`, and then the `activation`. The result is always channels-first."""
    options = eps, activation, negative_slope
    return _instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, *options, False)


def instance_norm_in_layout(
    input: Tensor, weight: Maybe, bias: Maybe, eps: float, activation: str | None, slope: float
) -> Tensor:
    """For the fusion pass: `instance_norm` without running statistics, which keeps a channels-last input's layout."""
    return _instance_norm(input, None, None, weight, bias, True, 0.0, eps, activation, slope, is_channels_last(input))


@exported_as(exporting.instance_norm)
def _instance_norm(
    input: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    slope: float,
    channels_last: bool,
) -> Tensor:
    op = "instance_norm"
    check_activation(op, activation)
    check_channel_vectors(op, input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    check_running(op, running_mean, running_var, required=not use_input_stats)
    if not use_input_stats:
        vectors = running_mean, running_var, weight, bias
        return batch_norm(input, *vectors, eps=eps, activation=activation, negative_slope=slope).contiguous()
    count = math.prod(input.shape[2:])
    if count == 1:
        raise ArgumentError(f"{op}: Expected more than 1 spatial element when training, got {tuple(input.shape)}")
    update = None if running_mean is None else (running_mean, running_var, checked_momentum(op, momentum), count, True)
    y, stats = _group_norm(input, weight, bias, input.shape[1], float(eps), activation, float(slope), channels_last)
    if update is not None and count:
        update_running_stats(*update, stats)
    return y
