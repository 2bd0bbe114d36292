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
from tritonops.autograd.common.arguments import empty_like, empty_stats
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, by_position
from tritonops.autograd.elementwise import div
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels.arguments import IDENTITY, Activation, Maybe, NormArguments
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
    norm: NormArguments

    def outputs(self) -> tuple[Tensor, Maybe]:
        x = self.norm.input
        return empty_stats(x, x.shape[1]), None if self.norm.residual is None else empty_like(x)

    def kernels(self, target: Target, results: Any) -> None:
        ((dbeta, dgamma), behind), norm = results, self.norm
        operands = self.grad, norm.input, norm.parameters(), norm.eps, for_kernels(norm.activation)
        normalize_backward(target, NormKind(), (None, behind, dbeta, dgamma, None), *operands, norm.residual)

    def reference(self) -> Any:
        return reference.sums(self.grad, self.norm)


class _InputGradientOp(Operator, name="sync_batch_norm_backward"):
    """dx, given the whole batch's dbeta and dgamma over its count."""

    grad: Tensor
    norm: NormArguments
    means: Tensor

    def outputs(self) -> Tensor:
        return empty_like(self.norm.input)

    def kernels(self, target: Target, dx: Tensor) -> None:
        norm, sums = self.norm, self.means.contiguous().unsqueeze(1)
        operands = self.grad, norm.input, norm.parameters(), norm.eps
        backward_from_sums(target, (dx, None, None), *operands, sums, 1, for_kernels(norm.activation))

    def reference(self) -> Tensor:
        return reference.input_gradient(self.grad, self.norm, self.means)


def _backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
    input, weight, bias, residual, stats, count = ctx.saved_tensors
    norm = NormArguments(input, weight, bias, residual, stats, None, None, ctx.eps, ctx.activation)
    sums, behind = _SumsOp(grad, norm).run()
    if behind is not None:
        grad, norm = behind, norm._replace(residual=None, activation=IDENTITY)
    # As in PyTorch, the parameters get this process's share, which DistributedDataParallel then averages.
    grads = {"bias": sums[0], "weight": sums[1], "residual": grad}
    if "input" in needs:
        means = div(sums, count)
        dist.all_reduce(means, group=ctx.group)
        grads["input"] = _InputGradientOp(grad, norm, means).run()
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
