"""Batch norm, with a fused residual and activation."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.autograd._arguments import check_activation, check_dtype, check_tensors, empty, is_channels_last
from tritonops.autograd._operator import Operator, is_plain_call, register
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcast_shapes
from tritonops.kernels.channel_norm.backward import Gradients, normalize_backward
from tritonops.kernels.channel_norm.columns import Form, Parameters
from tritonops.kernels.channel_norm.forward import normalize
from tritonops.kernels.channel_norm.running import Running, move_running
from tritonops.kernels.indexing import accumulator_dtype
from tritonops.reference import batch_normalization as reference
from tritonops.runtime import Target

__all__ = ["BatchNorm", "batch_norm", "shift_batch_norm"]

Tensor = torch.Tensor
Maybe = torch.Tensor | None


class BatchNorm(Operator):
    """activation(normalized input + residual), and the batch's statistics if it had to measure them.

    It normalizes by the frozen `mean` and `var` if they are given, else by the batch's `stats` if those are.
    """

    schema = (
        "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? stats, Tensor? mean, "
        "Tensor? var, float eps, str? activation, float negative_slope, bool fix_gamma, bool shift) "
        "-> (Tensor, Tensor?)"
    )
    # An op with a derivative may not write to an argument. A call that nothing traces passes one more argument
    # than the schema has, `running`, and so updates the running statistics without a launch of their own.

    @staticmethod
    def outputs(input: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, stats: Maybe, mean: Maybe, *_: Any) -> Any:
        measures = stats is None and mean is None
        measured = input.new_empty((2, input.shape[1]), dtype=accumulator_dtype(input.dtype)) if measures else None
        return _empty_like(input), measured

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        input, weight, bias, residual, stats, mean, var, eps, activation, slope, fix_gamma, shift, *running = args
        y, measured = results
        if mean is None:
            mean = var = stats if measured is None else measured
        parameters, form = Parameters(None if fix_gamma else weight, bias, mean, var), Form(0, activation, shift)
        normalize(target, form, y, input, residual, parameters, eps, slope, measured is not None, *running)

    @staticmethod
    def reference(*args: Any) -> Any:
        input, weight, bias, residual, stats, mean, var, eps, activation, slope, fix_gamma, shift, *running = args
        moments = (mean, var) if mean is not None else None if stats is None else tuple(stats)
        weight = None if fix_gamma else weight
        y, measured = reference.batch_norm(input, weight, bias, residual, moments, eps, activation, slope, shift)
        if running:
            reference.move_running(*running[0], measured if stats is None else stats)
        return y, measured

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        input, weight, bias, residual, stats, mean, var, _, activation, slope = inputs[:10]
        y, measured = output
        if measured is not None:
            ctx.mark_non_differentiable(measured)
            stats = measured
        ctx.set_materialize_grads(False)
        ctx.options = inputs[7:12]
        # The next layer keeps y anyway, so where y tells the derivative, the residual need not be kept.
        if residual is None or activation is None:
            residual = y = None
        elif activation in ("relu", "relu6") or (activation == "leaky_relu" and slope > 0):
            residual = None
        else:
            y = None
        ctx.save_for_backward(input, weight, bias, residual, y, stats, mean, var)

    @staticmethod
    def backward(ctx: Any, grad: Maybe, _: Any) -> Any:
        needs = ctx.needs_input_grad
        if needs[5] or needs[6]:
            raise RuntimeError("batch_norm: there is no gradient for running_mean or running_var; detach them")
        if grad is None:
            return (None,) * len(needs)
        activated = ctx.options[1] is not None
        wanted = (needs[0], needs[1], needs[2], needs[3] and activated)
        grads = _backward(grad, *ctx.saved_tensors, *ctx.options, wanted) if True in wanted else (None,) * 4
        return *grads[:3], grad if needs[3] and not activated else grads[3], *(None,) * (len(needs) - 4)


class _BatchNormBackward(Operator):
    schema = (
        "batch_norm_backward(Tensor grad, Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, "
        "Tensor? output, Tensor? stats, Tensor? mean, Tensor? var, float eps, str? activation, float negative_slope, "
        "bool fix_gamma, bool shift, bool[] wanted) -> (Tensor?, Tensor?, Tensor?, Tensor?)"
    )

    @staticmethod
    def outputs(grad: Tensor, input: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Any:
        wanted = rest[-1]
        return (
            _empty_like(input) if wanted[0] else None,
            weight.new_empty(weight.shape) if wanted[1] else None,
            bias.new_empty(bias.shape) if wanted[2] else None,
            _empty_like(input) if wanted[3] else None,
        )

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        grad, input, weight, bias, residual, y, stats, mean, var, eps, activation, slope, fix_gamma, shift, _ = args
        dx, dweight, dbias, dresidual = results
        frozen = mean is not None
        if not frozen:
            mean = var = stats
        gradients = Gradients(dx, dresidual, dbias, *((None, dweight) if fix_gamma else (dweight, None)))
        parameters, form = Parameters(None if fix_gamma else weight, bias, mean, var), Form(0, activation, shift)
        gate = residual if y is None else y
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
        reference.move_running(*_running(*args[:-1]), args[-1])


_forward = register(BatchNorm)
_backward = register(_BatchNormBackward)
update_running_stats = register(_UpdateRunningStats)


def _running(mean: Tensor, var: Tensor, momentum: float, count: int, unbiased: bool) -> Running:
    return Running(mean, var, momentum, count / (count - 1) if unbiased else 1.0)


def _empty_like(input: Tensor) -> Tensor:
    return empty(input, input.shape, is_channels_last(input))


def check_channel_vectors(op: str, input: Tensor, **vectors: Maybe) -> None:
    """`input` is a float (N, C, ...) tensor. Each vector is None, or has C elements of its type or in float32."""
    check_tensors(op, input=input, **vectors)
    check_dtype(op, "input", input)
    if input.ndim < 2:
        raise ArgumentError(f"{op}: input must be (N, C, ...), got shape {tuple(input.shape)}")
    shape, dtypes = (input.shape[1],), (input.dtype, accumulator_dtype(input.dtype))
    for name, vector in vectors.items():
        if vector is not None and (vector.shape != shape or vector.dtype not in dtypes):
            check_dtype(op, name, vector, tuple(dict.fromkeys(dtypes)))
            raise ArgumentError(f"{op}: {name} must have shape {shape}, one per channel, got {tuple(vector.shape)}")


def check_running(op: str, running_mean: Maybe, running_var: Maybe, required: bool) -> None:
    if (running_mean is None) != (running_var is None):
        raise ArgumentError(f"{op}: running_mean and running_var must both be tensors or both be None")
    if running_mean is None or running_var is None:
        if required:
            raise ArgumentError(f"{op}: running_mean and running_var must be tensors in evaluation mode, got None")
    elif not required and running_mean.shape[0] > 1 and 0 in (running_mean.stride(0), running_var.stride(0)):
        raise ArgumentError(f"{op}: running_mean and running_var are written to, so they may not be expanded tensors")


def checked_momentum(op: str, momentum: float | None) -> float:
    if momentum is None:  # the modules of torch.nn take None, and turn it into a number themselves
        raise TypeError(f"{op}: momentum must be a number, got None")
    return float(momentum)


def _checked_residual(op: str, input: Tensor, residual: Tensor) -> Tensor:
    check_tensors(op, input=input, residual=residual)
    if residual.dtype != input.dtype and not torch.is_autocast_enabled(input.device.type):
        check_dtype(op, "residual", residual, [input.dtype])
    check_dtype(op, "residual", residual)
    if residual.shape == input.shape:
        return residual
    if broadcast_shapes(op, input.shape, residual.shape) != input.shape:
        raise ArgumentError(f"{op}: residual must broadcast to {tuple(input.shape)}, got {tuple(residual.shape)}")
    return residual.expand(input.shape)


def _check_stats(op: str, input: Tensor, stats: Tensor) -> None:
    check_tensors(op, input=input, stats=stats)
    check_dtype(op, "stats", stats, (torch.float32, torch.float64))
    if stats.shape != (2, input.shape[1]):
        raise ArgumentError(f"{op}: stats must have shape (2, {input.shape[1]}), got {tuple(stats.shape)}")


def _normalize(
    op: str,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Maybe,
    bias: Maybe,
    training: bool,
    momentum: float,
    eps: float,
    activation: str | None,
    negative_slope: float,
    residual: Maybe,
    stats: Maybe,
    fix_gamma: bool,
    unbiased: bool,
) -> Tensor:
    if isinstance(input, Tensor) and input.shape == (0,):  # PyTorch takes it as no samples of no channels
        rest = (training, momentum, eps, activation, negative_slope, None, None, fix_gamma, unbiased)
        return _normalize(op, input.view(0, 0), running_mean, running_var, weight, bias, *rest).view(0)
    check_channel_vectors(op, input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    check_running(op, running_mean, running_var, required=not training)
    check_activation(op, activation)
    if eps < 0 or (training and eps == 0):
        raise ArgumentError(f"{op}: eps must be positive in training and at least 0 otherwise, got {eps}")
    if residual is not None:
        residual = _checked_residual(op, input, residual)
    if stats is not None:
        _check_stats(op, input, stats)
    options = (float(eps), activation, float(negative_slope), bool(fix_gamma), op == "shift_batch_norm")
    if not training:
        return _forward(input, weight, bias, residual, None, running_mean, running_var, *options)[0]
    count = input.numel() // max(input.shape[1], 1)
    if count == 1:
        raise ArgumentError(
            f"{op}: Expected more than 1 value per channel when training, got input {tuple(input.shape)}"
        )
    args = (input, weight, bias, residual, stats, None, None, *options)
    if running_mean is None or count == 0:
        return _forward(*args)[0]
    update = (running_mean, running_var, checked_momentum(op, momentum), count, bool(unbiased))
    if is_plain_call((input, weight, bias, residual, stats, running_mean, running_var)):
        return _forward(*args, _running(*update))[0]
    y, measured = _forward(*args)
    update_running_stats(*update, measured if stats is None else stats.detach())
    return y


def batch_norm(
    input: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe = None,
    bias: Maybe = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Maybe = None,
    stats: Maybe = None,
    fix_gamma: bool = False,
    unbiased_running_var: bool = True,
) -> Tensor:
    """`torch.nn.functional.batch_norm` for (N, C) and any higher rank, as activation(norm(input) + residual).

    `stats` is the (2, C) mean and biased variance of `input`, from a convolution's or a linear layer's `return_stats`.
    It saves a pass in training, and the gradient is still the whole one. `fix_gamma` takes `weight` as 1 and gives it
    a zero gradient. `unbiased_running_var=False` averages the biased variance into `running_var`, as ONNX does.
    """
    return _normalize(
        "batch_norm", input, running_mean, running_var, weight, bias, training, momentum, eps,
        activation, negative_slope, residual, stats, fix_gamma, unbiased_running_var,
    )  # fmt: skip


def shift_batch_norm(
    input: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe = None,
    bias: Maybe = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float = 0.01,
    residual: Maybe = None,
    fix_gamma: bool = False,
    unbiased_running_var: bool = True,
) -> Tensor:
    """`batch_norm` for binary networks, in which each multiplication is by p(v) = sign(v) × 2^round(log2 |v|).

    With c = input − mean, var = mean(c × p(c)) and the result is c × p(1 / sqrt(var + eps)) × p(weight) + bias.
    Gradients take the derivative of p as 1.
    """
    return _normalize(
        "shift_batch_norm", input, running_mean, running_var, weight, bias, training, momentum, eps,
        activation, negative_slope, residual, None, fix_gamma, unbiased_running_var,
    )  # fmt: skip
