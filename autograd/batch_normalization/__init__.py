"""Batch norm, with a fused residual and activation."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.autograd import exporting
from tritonops.autograd.batch_normalization.ops import BatchNorm, NormArguments, Update, run_batch_norm
from tritonops.autograd.common.arguments import FLOAT_DTYPES, check_activation, check_dtype, check_tensors
from tritonops.autograd.common.reductions import broadcast_to
from tritonops.autograd.exporting import exported_as
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcasts_to, holds
from tritonops.kernels.common.indexing import accumulator_dtype

__all__ = ["BatchNorm", "batch_norm", "shift_batch_norm"]

Tensor = torch.Tensor
Maybe = torch.Tensor | None


def check_channel_vectors(op: str, input: Tensor, **vectors: Maybe) -> None:
    """`input` is a float (N, C, ...) tensor. Each vector is None, or has C elements of its type or in float32."""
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


def _check_stats(op: str, input: Tensor, stats: Tensor) -> None:
    check_tensors(op, input=input, stats=stats)
    check_dtype(op, "stats", stats, (torch.float32, torch.float64))
    if stats.shape != (2, input.shape[1]):
        raise ArgumentError(f"{op}: stats must have shape (2, {input.shape[1]}), got {tuple(stats.shape)}")


def checked_operands(
    op: str,
    input: Tensor,
    running_mean: Maybe,
    running_var: Maybe,
    weight: Maybe,
    bias: Maybe,
    training: bool,
    eps: float,
    activation: str | None,
    residual: Maybe,
    stats: Maybe,
) -> Maybe:
    """Check what every batch norm takes. Returns the residual in the shape of the input."""
    check_channel_vectors(op, input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    check_running(op, running_mean, running_var, required=not training)
    check_activation(op, activation)
    if eps < 0 or (training and eps == 0):
        raise ArgumentError(f"{op}: eps must be positive in training and at least 0 otherwise, got {eps}")
    if stats is not None:
        _check_stats(op, input, stats)
    return None if residual is None else _checked_residual(op, input, residual)


@exported_as(exporting.batch_norm)
def _normalize(op: str, input: Tensor, *rest: Any) -> Tensor:
    if isinstance(input, Tensor) and input.ndim == 1 and not len(input):  # to PyTorch, no samples of no channels
        return _normalize(op, input.view(0, 0), *rest[:-4], None, None, *rest[-2:]).view(0)
    return run_batch_norm(*batch_norm_arguments(op, input, *rest))[0]


def batch_norm_arguments(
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
) -> tuple[NormArguments, Update | None]:
    """Check a caller's arguments, and give those of `run_batch_norm`."""
    residual = checked_operands(
        op, input, running_mean, running_var, weight, bias, training, eps, activation, residual, stats
    )
    options = (float(eps), activation, float(negative_slope), bool(fix_gamma), op == "shift_batch_norm")
    tensors = (input, weight, bias, residual)
    if not training:
        return NormArguments(*tensors, None, running_mean, running_var, *options), None
    count = input.numel() // max(input.shape[1], 1)
    if not holds(count != 1):
        raise ArgumentError(
            f"{op}: Expected more than 1 value per channel when training, got input {tuple(input.shape)}"
        )
    update = None
    if running_mean is not None and holds(count > 0):
        update = Update(running_mean, running_var, checked_momentum(op, momentum), count, bool(unbiased))
    return NormArguments(*tensors, stats, None, None, *options), update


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
