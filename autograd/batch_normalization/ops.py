"""The batch norm ops, and a shorter way to their kernels for calls that nothing traces."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritonops.autograd import second_derivatives as second
from tritonops.autograd.common.arguments import empty, is_channels_last
from tritonops.autograd.common.handover import Handover, Mailbox
from tritonops.autograd.common.operator import Operator, is_plain_call, plain_target, register
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.conv import Layer
from tritonops.kernels.gemm.epilogue import Upstream
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import Form, Parameters
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.kernels.norm.batch.from_sums import backward_from_sums
from tritonops.kernels.norm.batch.running import Running, move_running
from tritonops.reference import batch_normalization as reference
from tritonops.runtime import Target, poisoned, scratch, target_for

Tensor = torch.Tensor
Maybe = torch.Tensor | None

_AFFINE = "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual"
_MOMENTS = "Tensor? stats, Tensor? mean, Tensor? var"
_OPTIONS = "float eps, str? activation, float negative_slope, bool fix_gamma, bool shift"


def _running(mean: Tensor, var: Tensor, momentum: float, count: int, unbiased: bool) -> Running:
    return Running(mean, var, momentum, count / (count - 1) if unbiased else 1.0)


@functools.cache
def _form(activation: str | None, shift: bool) -> Form:
    return Form(0, activation, shift)


def _parameters(weight: Maybe, bias: Maybe, stats: Any, mean: Any, var: Any, fix_gamma: bool) -> Parameters:
    gamma = None if fix_gamma else weight
    return (gamma, bias, stats, stats) if mean is None else (gamma, bias, mean, var)


def _empty_like(input: Tensor) -> Tensor:
    if input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last):
        return torch.empty_like(input)  # a quarter of the host time
    return empty(input, input.shape, is_channels_last(input))


def _gates(residual: Maybe, y: Tensor, activation: str | None, slope: float) -> tuple[Maybe, Maybe]:
    """Which of the residual and y backward needs. The next layer keeps y anyway, so y is better where it will do."""
    if residual is None or activation is None:
        return None, None
    if activation in ("relu", "relu6") or (activation == "leaky_relu" and slope > 0):
        return None, y
    return residual, None


def _gradients(backward: Any, ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    """Of the input, the weight, the bias and the residual."""
    needs, activated = ctx.needs_input_grad, ctx.options[1] is not None
    wanted = (needs[0], needs[1], needs[2], needs[3] and activated)
    grads = backward(grad, *ctx.saved_tensors, *ctx.options, wanted) if True in wanted else (None,) * 4
    return grads if activated or not needs[3] else (*grads[:3], grad)


class BatchNorm(Operator):
    """activation(normalized input + residual), and the batch's statistics if it had to measure them.

    It normalizes by the frozen `mean` and `var` if they are given, else by the batch's `stats` if those are.
    """

    schema = f"batch_norm({_AFFINE}, {_MOMENTS}, {_OPTIONS}) -> (Tensor, Tensor?)"

    @staticmethod
    def outputs(input: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, stats: Maybe, mean: Maybe, *_: Any) -> Any:
        measures = stats is None and mean is None
        measured = input.new_empty((2, input.shape[1]), dtype=accumulator_dtype(input.dtype)) if measures else None
        return _empty_like(input), measured

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        input, weight, bias, residual, stats, mean, var, eps, activation, slope, fix_gamma, shift = args
        y, measured = results
        parameters = _parameters(weight, bias, stats if measured is None else measured, mean, var, fix_gamma)
        normalize(target, _form(activation, shift), y, input, residual, parameters, eps, slope, measured is not None)

    @staticmethod
    def reference(*args: Any) -> Any:
        input, weight, bias, residual, stats, mean, var, eps, activation, slope, fix_gamma, shift = args
        moments = (mean, var) if mean is not None else None if stats is None else tuple(stats)
        weight = None if fix_gamma else weight
        return reference.batch_norm(input, weight, bias, residual, moments, eps, activation, slope, shift)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        input, weight, bias, residual, stats, mean, var, _, activation, slope = inputs[:10]
        y, measured = output
        if measured is not None:
            ctx.mark_non_differentiable(measured)
            stats = measured
        ctx.set_materialize_grads(False)
        ctx.options = inputs[7:]
        ctx.save_for_backward(input, weight, bias, *_gates(residual, y, activation, slope), stats, mean, var)

    @staticmethod
    def backward(ctx: Any, grad: Maybe, _: Any) -> Any:
        if True in ctx.needs_input_grad[5:7]:
            raise RuntimeError("batch_norm: there is no gradient for running_mean or running_var; detach them")
        return (None,) * 12 if grad is None else (*_gradients(_backward, ctx, grad), *(None,) * 8)


class _BatchNormBackward(second.Restated):
    schema = (
        f"batch_norm_backward(Tensor grad, {_AFFINE}, Tensor? output, {_MOMENTS}, {_OPTIONS}, bool[] wanted) "
        "-> (Tensor?, Tensor?, Tensor?, Tensor?)"
    )
    restated, varying = staticmethod(second.batch_norm_backward), 5

    @staticmethod
    def outputs(grad: Tensor, input: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Any:
        wanted = rest[-1]
        return (
            _empty_like(input) if wanted[0] else None,
            torch.empty_like(weight) if wanted[1] else None,
            torch.empty_like(bias) if wanted[2] else None,
            _empty_like(input) if wanted[3] else None,
        )

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        grad, input, weight, bias, residual, y, stats, mean, var, eps, activation, slope, fix_gamma, shift, _ = args
        dx, dweight, dbias, dresidual = results
        gradients = (dx, dresidual, dbias, None, dweight) if fix_gamma else (dx, dresidual, dbias, dweight, None)
        parameters, form = _parameters(weight, bias, stats, mean, var, fix_gamma), _form(activation, shift)
        gate, frozen = residual if y is None else y, mean is not None
        normalize_backward(target, form, gradients, grad, input, parameters, eps, slope, gate, y is not None, frozen)

    @staticmethod
    def reference(*args: Any) -> Any:
        grad, input, weight, bias, residual, y, stats, mean, var, eps, activation, slope, fix_gamma, shift, wanted = (
            args
        )
        frozen = mean is not None
        moments, weight = (mean, var) if frozen else tuple(stats), None if fix_gamma else weight
        dx, dweight, dbias, dresidual = reference.batch_norm_backward(
            grad, input, weight, bias, residual, y, moments, eps, activation, slope, shift, frozen, wanted[0]
        )
        return dx, torch.zeros_like(dweight) if fix_gamma else dweight, dbias, dresidual


class _UpdateRunningStats(Operator):
    schema = (
        "update_running_stats(Tensor(a!) running_mean, Tensor(b!) running_var, float momentum, SymInt count, "
        "bool unbiased, Tensor stats) -> ()"
    )

    @staticmethod
    def outputs(*_: Any) -> None:
        return None

    @staticmethod
    def kernels(target: Target, results: None, *args: Any) -> None:
        move_running(_running(*args[:-1]), args[-1])

    @staticmethod
    def reference(*args: Any) -> None:
        reference.move_running(*_running(*args[:-1])[:4], args[-1])


_forward = register(BatchNorm)
_backward = register(_BatchNormBackward)
update_running_stats = register(_UpdateRunningStats)


class _EagerBatchNorm(torch.autograd.Function):
    """`BatchNorm` with less host time, which around small tensors is longer than the kernels' own.

    An op with a derivative may not write to an argument. This is no op, so the launch that makes y also moves the
    running statistics. With a `mailbox`, the start of its backward is left to the next convolution.
    """

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, rest: tuple[Any, ...]) -> Tensor:
        target, (stats, mean, var), options, running, measure, ctx.mailbox = rest
        eps, activation, slope, fix_gamma, shift = ctx.options = options
        y = poisoned(_empty_like(input))
        parameters = _parameters(weight, bias, stats, mean, var, fix_gamma)
        normalize(target, _form(activation, shift), y, input, residual, parameters, eps, slope, measure, running)
        if ctx.mailbox:
            ctx.options, activation = (eps, None, *options[2:]), None
        ctx.save_for_backward(input, weight, bias, *_gates(residual, y, activation, slope), stats, mean, var)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.mailbox and (target := plain_target(grad)) and (sums := ctx.mailbox.take(grad)) is not None:
            return *_gradients_from_sums(target, ctx, grad, sums), None
        return *_gradients(_eager_backward, ctx, grad), None


def _gradients_from_sums(target: Target, ctx: Any, grad: Tensor, sums: Tensor) -> tuple[Maybe, ...]:
    (input, weight, bias, _, _, stats, _, _), needs = ctx.saved_tensors, ctx.needs_input_grad
    dx, dweight, dbias = (
        poisoned(torch.empty_like(like)) if needed else None
        for like, needed in zip((grad, weight, bias), needs, strict=False)
    )
    parameters, count = (weight, bias, stats, stats), input.numel() // input.shape[1]
    backward_from_sums(target, (dx, dbias, dweight), grad, input, parameters, ctx.options[0], sums, count)
    return dx, dweight, dbias, grad if needs[3] else None


def _eager_backward(grad: Tensor, *args: Any) -> Any:
    target = plain_target(grad)
    if target is None:
        return _backward(grad, *args)
    results = _BatchNormBackward.outputs(grad, *args)
    for result in results:
        if result is not None:
            poisoned(result)
    _BatchNormBackward.kernels(target, results, grad, *args)
    return results


# `Function.apply` only prepares for transforms, and `is_plain_call` has ruled those out.
_eager_apply = super(torch.autograd.Function, _EagerBatchNorm).apply


def _run_eagerly(
    target: Target, tensors: tuple[Any, ...], moments: Any, options: tuple[Any, ...], running: Any, hand_over: bool
) -> Any:
    (input, weight, bias, residual), (stats, mean, var) = tensors, moments
    measure = stats is None and mean is None
    if measure:
        stats = scratch(input, (2, input.shape[1]), accumulator_dtype(input.dtype))
    eps, activation, slope = options[:3]
    # With frozen statistics, backward is one pass already, sums and all.
    sums = 2 if hand_over and mean is None and torch._C._any_requires_grad(input, weight, bias) else 0
    hand_over = hand_over and bool(sums or activation) and torch.is_grad_enabled()
    mailbox = Mailbox() if hand_over and torch._C._any_requires_grad(*tensors) else None
    y = _eager_apply(*tensors, (target, (stats, mean, var), options, running, measure, mailbox))
    if mailbox is None:
        return y
    gate = y if activation and residual is not None else None
    if gate is not None and not sums:
        return Handover(y, Layer(activation, slope), Upstream(gate), 0, mailbox)
    layer = Layer(activation, slope, _parameters(weight, bias, stats, mean, var, False), eps)
    return Handover(y, layer, Upstream(gate, input), sums, mailbox)


def _is_native(input: Tensor) -> bool:
    """Whether the reference's result needs no conforming. In inference at batch 1 that is much of its time."""
    dense = input.is_contiguous(memory_format=torch.channels_last) or input.is_contiguous()
    return dense and input.dtype == torch.float32 and input.numel() > 0


def run_batch_norm(
    tensors: tuple[Any, ...],
    moments: tuple[Any, ...],
    options: tuple[Any, ...],
    update: tuple[Any, ...] | None,
    batches: Maybe = None,
    hand_over: bool = False,
) -> Any:
    """`BatchNorm` on its checked arguments, in their three groups, and `update_running_stats` on `update`.

    It adds one to `batches`. With `hand_over`, which excludes `fix_gamma` and `shift`, the result may be a `Handover`.
    """
    stats, mean, var = moments
    plain = is_plain_call((*tensors, stats, batches, *(update[:2] if update else (mean, var))))
    target = target_for(tensors[0]) if plain else None
    if batches is not None and not (target and update and batches.device == tensors[0].device):
        batches.add_(1)
        batches = None
    if plain:
        if target is not None and (mean is None or not (mean.requires_grad or var.requires_grad)):
            running = _running(*update)._replace(batches=batches) if update else None
            return _run_eagerly(target, tensors, moments, options, running, hand_over)
        if target is None and mean is not None and not torch.is_grad_enabled() and _is_native(tensors[0]):
            return BatchNorm.reference(*tensors, *moments, *options)[0]
    y, measured = _forward(*tensors, *moments, *options)
    if update:
        update_running_stats(*update, measured if stats is None else stats.detach())
    return y
