"""Layer, group and instance norm, local response normalization, and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization import batch_norm
from tritonops.autograd.batch_normalization.arguments import (
    Norm,
    check_channel_vectors,
    check_running,
    check_stats,
    checked_momentum,
)
from tritonops.autograd.batch_normalization.ops import Update, UpdateRunningStatsOp
from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import (
    FLOAT_DTYPES,
    autocast,
    check_activation,
    check_dtype,
    check_tensors,
    checked_activation,
    dtype_under_autocast,
    is_channels_last,
    widened,
)
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.normalization.local_response import local_response_norm
from tritonops.autograd.normalization.ops import GroupNormFromStatsOp, GroupNormOp, LayerNormOp
from tritonops.autograd.normalization.softmaxes import log_softmax, softmax
from tritonops.errors import ArgumentError
from tritonops.geometry import holds, per_axis
from tritonops.kernels.arguments import Activation, Maybe
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.runtime.autocast import has_rule

__all__ = ["group_norm", "instance_norm", "layer_norm", "local_response_norm", "log_softmax", "softmax"]


@exported_as(exporting.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Maybe = None,
    bias: Maybe = None,
    eps: float = 1e-5,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Normalize over the last axes, separately for each index of the other axes.

    It computes what `torch.nn.functional.layer_norm` does, and on every device `weight` and `bias` may be float32
    beside a half-precision input. Forward and backward each read the normalized elements once if they are contiguous
    and number at most 8,192, or 4,096 in float64.

    Args:
        input: A floating-point tensor.
        normalized_shape: The sizes of the last axes, as a list or tuple.
        weight, bias: Tensors of shape `normalized_shape` that scale and shift the normalized input.
        eps: The number that is added to the variance before its square root is taken.
        out_dtype: The dtype that the result is stored in. By default it is PyTorch's, also under autocast.

    Example:
        >>> tritonops.layer_norm(torch.tensor([[1.0, 3.0]]), (2,), eps=1e-12)
        tensor([[-1.,  1.]])
    """
    op = "layer_norm"
    check_tensors(op, input=input, weight=weight, bias=bias)
    if not isinstance(normalized_shape, (tuple, list)):
        raise TypeError(f"{op}: normalized_shape must be a sequence of ints, got {normalized_shape!r}")
    shape = tuple(normalized_shape)
    if not shape or tuple(input.shape[-len(shape) :]) != shape:
        raise ArgumentError(f"{op}: normalized_shape must be the last sizes of {tuple(input.shape)}, got {shape}")
    check_dtype(op, "input", input)
    weight, bias, out_dtype = _under_autocast(op, input, weight, bias, out_dtype)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_dtype(op, name, tensor, tuple(dict.fromkeys((input.dtype, accumulator_dtype(input.dtype)))))
            if tensor.shape != shape:
                raise ArgumentError(f"{op}: {name} must have normalized_shape {shape}, got {tuple(tensor.shape)}")
    return LayerNormOp(input, weight, bias, len(shape), float(eps), out_dtype).run()[0]


def _under_autocast(op: str, input: Tensor, weight: Maybe, bias: Maybe, out_dtype: Any) -> tuple[Any, ...]:
    """Return the weight, the bias and the result's dtype, which is None if it is the input's.

    Autocast would copy the input to float32. The kernels compute in float32 anyway, so only the result need be wide.
    """
    if out_dtype is not None and out_dtype not in FLOAT_DTYPES:
        raise ArgumentError(f"{op}: out_dtype is {out_dtype}; accepted: {', '.join(map(str, FLOAT_DTYPES))}")
    if has_rule(op, input) and input.dtype in FLOAT_DTYPES[:3]:
        weight, bias = (vector if vector is None else widened(op, vector)[0] for vector in (weight, bias))
        out_dtype = out_dtype or torch.float32
    return weight, bias, None if out_dtype == input.dtype else out_dtype


@exported_as(exporting.group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Maybe = None,
    bias: Maybe = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    negative_slope: float | Tensor = 0.01,
    stats: Maybe = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Normalize each group of channels of each sample, and apply an activation in the same op.

    It adds the keywords from `activation` on to `torch.nn.functional.group_norm`. It runs on the kernels of
    :func:`batch_norm`, and channels-last input with four or more axes gives a channels-last result.

    Args:
        input: A floating-point tensor of shape `(N, C, ...)`.
        num_groups: The number of groups, which must divide C.
        weight, bias, eps, activation, negative_slope: As in :func:`batch_norm`.
        stats: The mean and biased variance of each group, of shape `(2, N × num_groups)`, if they are known already.
            The pass that measures them is then skipped.
        out_dtype: As in :func:`layer_norm`.

    Example:
        >>> tritonops.group_norm(torch.tensor([[1.0, 3.0, 7.0, 5.0]]), 2, eps=1e-12, activation="relu")
        tensor([[0., 1., 1., 0.]])
    """
    norm = checked_group_norm(input, num_groups, weight, bias, eps, Activation(activation, negative_slope), out_dtype)
    return normalize_groups(norm, stats)[0]


def checked_group_norm(
    input: Tensor, num_groups: int, weight: Maybe, bias: Maybe, eps: float, fused: Activation, out_dtype: Any
) -> GroupNormOp:
    """Check a caller's arguments, and return the op."""
    op = "group_norm"
    check_activation(op, fused.name)
    check_tensors(op, input=input, weight=weight, bias=bias)
    if fused.is_prelu:  # which autocast narrows again
        out_dtype = out_dtype or dtype_under_autocast(input)
    weight, bias, out_dtype = _under_autocast(op, input, weight, bias, out_dtype)
    check_channel_vectors(op, input, weight=weight, bias=bias)
    (groups,) = per_axis(op, "num_groups", num_groups, 1)
    if input.shape[1] % groups:
        raise ArgumentError(f"{op}: num_groups must divide the {input.shape[1]} channels, got {groups}")
    if 0 in input.shape[1:]:
        raise ArgumentError(f"{op}: only the batch may be empty, got an input of shape {tuple(input.shape)}")
    if not holds(input.numel() != groups):
        raise ArgumentError(f"{op}: Expected more than 1 value per group, got {groups} groups of {tuple(input.shape)}")
    channels_last, fused = (
        input.ndim > 3 and is_channels_last(input),
        checked_activation(op, fused, input, input.shape[1]),
    )
    return GroupNormOp(input, weight, bias, groups, float(eps), fused, channels_last, out_dtype)


def normalize_groups(op: GroupNormOp, stats: Maybe) -> tuple[Tensor, Maybe]:
    """Run a group norm, by the caller's `stats` if there are any. Returns the result and the statistics."""
    if stats is not None:
        check_stats("group_norm", op.input, stats, op.input.shape[0] * op.groups)
    y, stats = op.run() if stats is None else (GroupNormFromStatsOp(op, stats).run(), stats)
    return autocast(y)[0] if op.activation.is_prelu and op.out_dtype is None else y, stats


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
    negative_slope: float | Tensor = 0.01,
    stats: Maybe = None,
) -> Tensor:
    """Normalize each channel of each sample, and apply an activation in the same op.

    It adds the keywords from `activation` on to `torch.nn.functional.instance_norm`. As in PyTorch, the result is
    always channels-first. To stay channels-last, call :func:`group_norm` with one group for each channel.

    Args:
        input: A floating-point tensor of shape `(N, C, *spatial)`.
        running_mean, running_var, weight, bias, momentum, eps, activation, negative_slope: As in :func:`batch_norm`.
        use_input_stats: Whether to normalize by the statistics of the input, instead of the running ones.
        stats: As in :func:`group_norm`, with shape `(2, N × C)`.

    Example:
        >>> tritonops.instance_norm(torch.tensor([[[1.0, 3.0]]]), eps=1e-12, activation="relu")
        tensor([[[0., 1.]]])
    """
    norm = Norm(running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return _instance_norm(input, norm, Activation(activation, negative_slope), False, stats)


def instance_norm_in_layout(
    input: Tensor,
    weight: Maybe,
    bias: Maybe,
    eps: float,
    activation: str | None,
    slope: float | Tensor,
    stats: Maybe = None,
) -> Tensor:
    """Run `instance_norm` for the fusion pass: without running statistics, and keeping a channels-last layout."""
    norm = Norm(None, None, weight, bias, True, 0.0, eps)
    return _instance_norm(input, norm, Activation(activation, slope), is_channels_last(input), stats)


def checked_instance_norm(
    input: Tensor, weight: Maybe, bias: Maybe, eps: float, activation: Activation, channels_last: bool
) -> GroupNormOp:
    """Return the op that normalizes by the input's own statistics. The caller has checked the vectors."""
    op = "instance_norm"
    if math.prod(input.shape[2:]) == 1:
        raise ArgumentError(f"{op}: Expected more than 1 spatial element when training, got {tuple(input.shape)}")
    activation = checked_activation(op, activation, input, input.shape[1])
    return GroupNormOp(input, weight, bias, input.shape[1], float(eps), activation, channels_last)


@exported_as(exporting.instance_norm)
def _instance_norm(input: Tensor, norm: Norm, activation: Activation, channels_last: bool, stats: Maybe) -> Tensor:
    op, (mean, var, weight, bias) = "instance_norm", norm.vectors
    check_activation(op, activation.name)
    check_channel_vectors(op, input, running_mean=mean, running_var=var, weight=weight, bias=bias)
    check_running(op, mean, var, required=not norm.training)
    if not norm.training:
        y = batch_norm(input, *norm.vectors, eps=norm.eps, activation=activation.name, negative_slope=activation.slope)
        return y.contiguous()
    groups, count = (
        checked_instance_norm(input, weight, bias, norm.eps, activation, channels_last),
        math.prod(input.shape[2:]),
    )
    update = (
        None if mean is None or var is None else Update(mean, var, checked_momentum(op, norm.momentum), count, True)
    )
    y, stats = normalize_groups(groups, stats)
    if update is not None and count:
        UpdateRunningStatsOp(update, stats).run()
    return y
