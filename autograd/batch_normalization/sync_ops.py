"""Batch norm of a batch that is spread over processes: four ops, around one all-reduce each way.

The size of the whole batch never leaves the device, so the host waits for nothing.
"""

from __future__ import annotations

from typing import Annotated, Any

import torch
import torch.distributed as dist
from torch import Tensor

from tritonops.autograd.activations import activated
from tritonops.autograd.batch_normalization import batch_norm
from tritonops.autograd.batch_normalization.arguments import Norm, NormExtras, checked_operands
from tritonops.autograd.common.arguments import empty, is_channels_last
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, by_position
from tritonops.autograd.elementwise import div
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels.arguments import IDENTITY, Activation, Maybe
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import NormKind
from tritonops.kernels.norm.batch.from_sums import backward_from_sums
from tritonops.kernels.norm.batch.running_stats import Running
from tritonops.reference import sync_batch_normalization as reference
from tritonops.runtime import Target


class _MessageOp(Operator, name="sync_batch_norm_message"):
    """(processes, 3, C): zeros, but for the count, mean and M2 of `input` in row `rank`."""

    input: Tensor
    stats: Maybe
    rank: int
    processes: int

    def outputs(self) -> Tensor:
        return self.input.new_empty((self.processes, 3, self.input.shape[1]), dtype=accumulator_dtype(self.input.dtype))

    def kernels(self, target: Target, message: Tensor) -> None:
        from tritonops.kernels.norm.batch import joined

        joined.write_message(target, message, self.input, self.stats, self.rank)

    def reference(self) -> Tensor:
        return reference.message(self.input, self.stats, self.rank, self.processes)


class _JoinOp(Operator, name="sync_batch_norm_join"):
    """The whole batch's statistics and each channel's count, from the sum of all messages."""

    messages: Tensor
    running_mean: Annotated[Any, "Tensor(a!)? {}"]
    running_var: Annotated[Any, "Tensor(b!)? {}"]
    momentum: float

    def outputs(self) -> tuple[Tensor, Tensor]:
        return self.messages.new_empty((2, self.messages.shape[2])), self.messages.new_empty(self.messages.shape[2:])

    def kernels(self, target: Target, results: tuple[Tensor, Tensor]) -> None:
        from tritonops.kernels.norm.batch import joined

        running = (
            None if self.running_mean is None else Running(self.running_mean, self.running_var, self.momentum, 1.0)
        )
        joined.join_messages(*results, self.messages.contiguous(), running)

    def reference(self) -> Any:
        return reference.join(self.messages, self.running_mean, self.running_var, self.momentum)


class _SumsOp(Operator, name="sync_batch_norm_sums"):
    """This process's (2, C) dbeta and dgamma; and if a residual lay under an activation, the gradient behind that."""

    grad: Tensor
    input: Tensor
    weight: Maybe
    bias: Maybe
    residual: Maybe
    stats: Tensor
    eps: float
    activation: Activation

    def outputs(self) -> tuple[Tensor, Maybe]:
        x = self.input
        behind = None if self.residual is None else empty(x, x.shape, is_channels_last(x))
        return self.stats.new_empty(self.stats.shape), behind

    def kernels(self, target: Target, results: Any) -> None:
        ((dbeta, dgamma), behind), form = results, NormKind()
        operands = self.grad, self.input, (self.weight, self.bias, self.stats, self.stats)
        gradients = None, behind, dbeta, dgamma, None
        normalize_backward(target, form, gradients, *operands, self.eps, for_kernels(self.activation), self.residual)

    def reference(self) -> Any:
        operands = self.grad, self.input, self.weight, self.bias, self.residual
        return reference.sums(*operands, self.stats, self.eps, self.activation)


class _InputGradientOp(Operator, name="sync_batch_norm_backward"):
    """dx, given the whole batch's dbeta and dgamma over its count."""

    grad: Tensor
    input: Tensor
    weight: Maybe
    bias: Maybe
    means: Tensor
    stats: Tensor
    eps: float
    activation: Activation

    def outputs(self) -> Tensor:
        return empty(self.input, self.input.shape, is_channels_last(self.input))

    def kernels(self, target: Target, dx: Tensor) -> None:
        operands = self.grad, self.input, (self.weight, self.bias, self.stats, self.stats)
        sums, activation = self.means.contiguous().unsqueeze(1), self.activation
        backward_from_sums(target, (dx, None, None), *operands, self.eps, sums, 1, for_kernels(activation))

    def reference(self) -> Tensor:
        operands = self.grad, self.input, self.weight, self.bias
        return reference.input_gradient(*operands, self.means, self.stats, self.eps, self.activation)


def _backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
    (input, weight, bias, residual, stats, count), activation = ctx.saved_tensors, ctx.activation
    sums, behind = _SumsOp(grad, input, weight, bias, residual, stats, ctx.eps, activation).run()
    if behind is not None:
        grad, activation = behind, IDENTITY
    # As in PyTorch, the parameters get this process's share, which DistributedDataParallel then averages.
    grads = {"bias": sums[0], "weight": sums[1], "residual": grad}
    if "input" in needs:
        means = div(sums, count)
        dist.all_reduce(means, group=ctx.group)
        grads["input"] = _InputGradientOp(grad, input, weight, bias, means, stats, ctx.eps, activation).run()
    return {name: grads[name] for name in needs}


class _Normalize(torch.autograd.Function):
    """Normalizes by the whole batch's statistics, and takes the gradient through them."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, *constants: Any) -> Tensor:
        stats, count, ctx.eps, name, slope, ctx.group = constants
        ctx.activation = Activation(name, slope)
        ctx.save_for_backward(input, weight, bias, residual if name else None, stats, count)
        fused: Any = {"activation": name, "negative_slope": slope, "residual": residual}
        return batch_norm(input, stats[0], stats[1], weight, bias, eps=ctx.eps, **fused)

    backward = staticmethod(by_position(_backward, ("input", "weight", "bias", "residual")))


def sync_batch_norm(input: Tensor, norm: Norm, extras: NormExtras, group: Any) -> Tensor:
    """Run `batch_norm` in training over the inputs of all processes of `group`. `stats` are those of this one's."""
    activation = extras.activation
    if activation.has_tensor:
        return activated(sync_batch_norm(input, norm, extras._replace(activation=IDENTITY), group), activation)
    residual = checked_operands("SyncBatchNorm", input, norm, extras)
    known = None if extras.stats is None else extras.stats.detach()
    messages = _MessageOp(input.detach(), known, dist.get_rank(group), dist.get_world_size(group)).run()
    dist.all_reduce(messages, group=group)
    whole = _JoinOp(messages, norm.running_mean, norm.running_var, float(norm.momentum or 0.0)).run()
    options = float(norm.eps), activation.name, float(activation.slope), group
    return _Normalize.apply(input, norm.weight, norm.bias, residual, *whole, *options)
