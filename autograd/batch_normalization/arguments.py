"""From a caller's arguments to those of the batch norm ops. Group and instance norm share the checks."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.ops import Update
from tritonops.autograd.common.arguments import (
    FLOAT_DTYPES,
    check_activation,
    check_dtype,
    check_tensors,
    checked_activation,
)
from tritonops.autograd.common.reductions import broadcast_to
from tritonops.autograd.fused import fuse
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcasts_to, holds
from tritonops.kernels.arguments import IDENTITY, Activation, Maybe, NormArguments
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.runtime.routes import is_recorded


class Norm(NamedTuple):
    """A batch norm. `training` says that it normalizes by the batch, as in `torch.nn.functional.batch_norm`."""

    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float | None = 0.1  # None averages over all the `batches`
    eps: float = 1e-5
    unbiased: bool = True
    batches: Tensor | None = None  # a module's num_batches_tracked, which grows by one in training
    gate: Tensor | None = None  # multiplies the result: a factor for each image, as drop path draws

    @property
    def vectors(self) -> tuple[Maybe, Maybe, Maybe, Maybe]:
        return self.running_mean, self.running_var, self.weight, self.bias


class NormExtras(NamedTuple):
    """What our batch norm takes beyond PyTorch's: activation(norm(input) + residual), with the input's `stats`."""

    residual: Maybe = None
    activation: Activation = IDENTITY
    stats: Maybe = None


def check_channel_vectors(op: str, input: Tensor, **vectors: Maybe) -> None:
    """Check that `input` is a float (N, C, ...) tensor, and that each vector has C elements of its type or float32."""
    if not isinstance(input, Tensor) or input.dtype not in FLOAT_DTYPES or input.ndim < 2:
        check_tensors(op, input=input)
        check_dtype(op, "input", input)
        raise ArgumentError(f"{op}: input must be (N, C, ...), got shape {tuple(input.shape)}")
    shape, device, dtypes = (input.shape[1],), input.device, (input.dtype, accumulator_dtype(input.dtype))
    for name, vector in vectors.items():
        if vector is not None and not (
            isinstance(vector, Tensor) and vector.shape == shape and vector.dtype in dtypes and vector.device == device
        ):
            check_tensors(op, input=input, **{name: vector})
            check_dtype(op, name, vector, tuple(dict.fromkeys(dtypes)))
            raise ArgumentError(f"{op}: {name} must have shape {shape}, one per channel, got {tuple(vector.shape)}")


def check_running(op: str, running_mean: Maybe, running_var: Maybe, required: bool) -> None:
    if (running_mean is None) != (running_var is None):
        raise ArgumentError(f"{op}: running_mean and running_var must both be tensors or both be None")
    if running_mean is None or running_var is None:
        if required:
            raise ArgumentError(f"{op}: running_mean and running_var must be tensors in evaluation mode, got None")
    elif not required and (0,) in (running_mean.stride(), running_var.stride()) and running_mean.shape[0] > 1:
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
    if not broadcasts_to(residual.shape, input.shape):
        raise ArgumentError(f"{op}: residual must broadcast to {tuple(input.shape)}, got {tuple(residual.shape)}")
    return broadcast_to(residual, input.shape)


def check_stats(op: str, input: Tensor, stats: Tensor, sets: int) -> None:
    check_tensors(op, input=input, stats=stats)
    check_dtype(op, "stats", stats, (torch.float32, torch.float64))
    if stats.shape != (2, sets):
        raise ArgumentError(f"{op}: stats must have shape (2, {sets}), got {tuple(stats.shape)}")


def checked_operands(op: str, input: Tensor, norm: Norm, extras: NormExtras) -> Maybe:
    """Check what every batch norm takes. Returns the residual in the shape of the input."""
    (mean, var, weight, bias), training, eps = norm.vectors, norm.training, norm.eps
    check_channel_vectors(op, input, running_mean=mean, running_var=var, weight=weight, bias=bias)
    check_running(op, mean, var, required=not training)
    check_activation(op, extras.activation.name)
    if eps < 0 or (training and eps == 0):
        raise ArgumentError(f"{op}: eps must be positive in training and at least 0 otherwise, got {eps}")
    if extras.stats is not None:
        check_stats(op, input, extras.stats, input.shape[1])
    return None if extras.residual is None else _checked_residual(op, input, extras.residual)


@fuse
def _copies(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
    return mean.clone(), var.clone()


def statistics_of_now(norm: Norm) -> Norm:
    """Copy the running statistics, which a forward in training may move before this one's backward."""
    mean, var = norm.running_mean, norm.running_var
    if mean is None or var is None or is_recorded():
        return norm
    mean, var = _copies(mean, var)
    return norm._replace(running_mean=mean, running_var=var)


def batch_norm_arguments(
    op: str, input: Tensor, norm: Norm, extras: NormExtras, fix_gamma: bool = False
) -> tuple[NormArguments, Update | None]:
    """Check a caller's arguments, and give those of `run_batch_norm`."""
    tensors = input, norm.weight, norm.bias, checked_operands(op, input, norm, extras)
    activation = checked_activation(op, extras.activation, input, input.shape[1])
    options = float(norm.eps), activation, bool(fix_gamma), op == "shift_batch_norm"
    mean, var = norm.running_mean, norm.running_var
    if not norm.training:
        return NormArguments(*(tensors + (None, mean, var) + options)), None
    count = input.numel() // max(input.shape[1], 1)
    if not holds(count != 1):
        raise ArgumentError(
            f"{op}: Expected more than 1 value per channel when training, got input {tuple(input.shape)}"
        )
    update = None
    if mean is not None and var is not None and holds(count > 0):
        update = Update(mean, var, checked_momentum(op, norm.momentum), count, bool(norm.unbiased))
    return NormArguments(*(tensors + (extras.stats, None, None) + options)), update
