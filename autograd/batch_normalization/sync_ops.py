"""Batch norm of a batch that is spread over processes: four ops, around one all-reduce each way.

The size of the whole batch never leaves the device, so the host waits for nothing.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tritonops.autograd.activations import prelu
from tritonops.autograd.batch_normalization import batch_norm
from tritonops.autograd.batch_normalization.arguments import Norm, NormExtras, checked_operands
from tritonops.autograd.common.arguments import Maybe, empty, is_channels_last
from tritonops.autograd.common.operator import Operator, register
from tritonops.autograd.elementwise import div
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import Form
from tritonops.kernels.norm.batch.from_sums import backward_from_sums
from tritonops.kernels.norm.batch.running import Running
from tritonops.reference import sync_batch_normalization as reference
from tritonops.runtime import Target

_OPERANDS = "Tensor grad, Tensor input, Tensor? weight, Tensor? bias"
_OPTIONS = "Tensor stats, float eps, str? activation, float slope"


class _Message(Operator):
    """(processes, 3, C): zeros, but for the count, mean and M2 of `input` in row `rank`."""

    schema = "sync_batch_norm_message(Tensor input, Tensor? stats, int rank, int processes) -> Tensor"
    reference = staticmethod(reference.message)

    @staticmethod
    def outputs(input: Tensor, stats: Maybe, rank: int, processes: int) -> Tensor:
        return input.new_empty((processes, 3, input.shape[1]), dtype=accumulator_dtype(input.dtype))

    @staticmethod
    def kernels(target: Target, message: Tensor, input: Tensor, stats: Maybe, rank: int, _: int) -> None:
        from tritonops.kernels.norm.batch import joined

        joined.write_message(target, message, input, stats, rank)


class _Join(Operator):
    """The whole batch's statistics and each channel's count, from the sum of all messages."""

    schema = (
        "sync_batch_norm_join(Tensor messages, Tensor(a!)? running_mean, Tensor(b!)? running_var, float momentum) "
        "-> (Tensor, Tensor)"
    )
    reference = staticmethod(reference.join)

    @staticmethod
    def outputs(messages: Tensor, *_: Any) -> Any:
        return messages.new_empty((2, messages.shape[2])), messages.new_empty(messages.shape[2:])

    @staticmethod
    def kernels(target: Target, results: Any, messages: Tensor, mean: Any, var: Any, momentum: float) -> None:
        from tritonops.kernels.norm.batch import joined

        running = None if mean is None else Running(mean, var, momentum, 1.0)
        joined.join_messages(results[0], results[1], messages.contiguous(), running)


class _Sums(Operator):
    """This process's (2, C) dbeta and dgamma; and if a residual lay under an activation, the gradient behind that."""

    schema = f"sync_batch_norm_sums({_OPERANDS}, Tensor? residual, {_OPTIONS}) -> (Tensor, Tensor?)"
    reference = staticmethod(reference.sums)

    @staticmethod
    def outputs(grad: Tensor, input: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, *options: Any) -> Any:
        behind = None if residual is None else empty(input, input.shape, is_channels_last(input))
        return options[0].new_empty(options[0].shape), behind

    @staticmethod
    def kernels(target: Target, results: Any, *args: Any) -> None:
        (sums, behind), (grad, input, weight, bias, residual, stats, eps, activation, slope) = results, args
        gradients, parameters = (None, behind, sums[0], sums[1], None), (weight, bias, stats, stats)
        normalize_backward(target, Form(0, activation), gradients, grad, input, parameters, eps, slope, residual)


class _InputGradient(Operator):
    """dx, given the whole batch's dbeta and dgamma over its count."""

    schema = f"sync_batch_norm_backward({_OPERANDS}, Tensor means, {_OPTIONS}) -> Tensor"
    reference = staticmethod(reference.input_gradient)

    @staticmethod
    def outputs(grad: Tensor, input: Tensor, *_: Any) -> Tensor:
        return empty(input, input.shape, is_channels_last(input))

    @staticmethod
    def kernels(target: Target, dx: Tensor, *args: Any) -> None:
        grad, input, weight, bias, means, stats, eps, activation, slope = args
        parameters, sums = (weight, bias, stats, stats), means.contiguous().unsqueeze(1)
        backward_from_sums(target, (dx, None, None), grad, input, parameters, eps, sums, 1, activation, slope)


_message, _join, _sums, _input_gradient = map(register, (_Message, _Join, _Sums, _InputGradient))


class _Normalize(torch.autograd.Function):
    """Normalizes by the whole batch's statistics, and takes the gradient through them."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, *rest: Any) -> Tensor:
        stats, count, ctx.eps, ctx.activation, ctx.slope, ctx.group = rest
        ctx.save_for_backward(input, weight, bias, residual if ctx.activation else None, stats, count)
        fused: Any = {"activation": ctx.activation, "negative_slope": ctx.slope, "residual": residual}
        return batch_norm(input, stats[0], stats[1], weight, bias, eps=ctx.eps, **fused)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight, bias, residual, stats, count = ctx.saved_tensors
        needs, activation = ctx.needs_input_grad, ctx.activation
        sums, behind = _sums(grad, input, weight, bias, residual, stats, ctx.eps, activation, ctx.slope)
        if behind is not None:
            grad, activation = behind, None
        dx = None
        if needs[0]:
            means = div(sums, count)
            dist.all_reduce(means, group=ctx.group)
            dx = _input_gradient(grad, input, weight, bias, means, stats, ctx.eps, activation, ctx.slope)
        # As in PyTorch, the parameters get this process's share, which DistributedDataParallel then averages.
        return dx, sums[1] if needs[1] else None, sums[0] if needs[2] else None, grad if needs[3] else None, *[None] * 6


def sync_batch_norm(input: Tensor, norm: Norm, extras: NormExtras, group: Any) -> Tensor:
    """`batch_norm` in training, over the inputs of all processes of `group`. `stats` are those of this one's input."""
    if extras.is_prelu:
        return prelu(sync_batch_norm(input, norm, extras.but_activation(), group), extras.slope)
    residual = checked_operands("SyncBatchNorm", input, norm, extras)
    known = None if extras.stats is None else extras.stats.detach()
    messages = _message(input.detach(), known, dist.get_rank(group), dist.get_world_size(group))
    dist.all_reduce(messages, group=group)
    whole = _join(messages, norm.running_mean, norm.running_var, float(norm.momentum or 0.0))
    options = float(norm.eps), extras.activation, float(extras.slope), group
    return _Normalize.apply(input, norm.weight, norm.bias, residual, *whole, *options)
