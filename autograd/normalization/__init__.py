"""Layer, group and instance norm, local response normalization, and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.activations import prelu
from tritonops.autograd.batch_normalization import batch_norm
from tritonops.autograd.batch_normalization.arguments import (
    Norm,
    check_channel_vectors,
    check_running,
    check_stats,
    checked_momentum,
)
from tritonops.autograd.batch_normalization.ops import update_running_stats
from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import (
    Maybe,
    check_activation,
    check_dtype,
    check_tensors,
    is_channels_last,
    widened,
)
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.norm_prelu import norm_prelu, suits_norm
from tritonops.autograd.normalization import ops
from tritonops.autograd.normalization.local_response import local_response_norm
from tritonops.autograd.normalization.ops import GroupNorm, LayerNorm
from tritonops.autograd.normalization.softmaxes import log_softmax, softmax
from tritonops.errors import ArgumentError
from tritonops.geometry import holds, per_axis
from tritonops.kernels.common.indexing import accumulator_dtype

# Pickles name the two classes in this module.
__all__ = [
    "GroupNorm",
    "LayerNorm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "log_softmax",
    "softmax",
]


@exported_as(torch.nn.functional.layer_norm)
def layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Maybe = None, bias: Maybe = None, eps: float = 1e-5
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
    input, weight, bias = widened(op, input, weight, bias)
    check_dtype(op, "input", input)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_dtype(op, name, tensor, tuple(dict.fromkeys((input.dtype, accumulator_dtype(input.dtype)))))
            if tensor.shape != shape:
                raise ArgumentError(f"{op}: {name} must have normalized_shape {shape}, got {tuple(tensor.shape)}")
    return ops.layer_norm(input, weight, bias, len(shape), float(eps))[0]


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

    Example:
        >>> tritonops.group_norm(torch.tensor([[1.0, 3.0, 7.0, 5.0]]), 2, eps=1e-12, activation="relu")
        tensor([[0., 1., 1., 0.]])
    """
    op = "group_norm"
    check_activation(op, activation)
    check_tensors(op, input=input, weight=weight, bias=bias)
    if not isinstance(negative_slope, Tensor):  # autocast would narrow it again for PReLU
        input, weight, bias = widened(op, input, weight, bias)
    check_channel_vectors(op, input, weight=weight, bias=bias)
    (groups,) = per_axis(op, "num_groups", num_groups, 1)
    if input.shape[1] % groups:
        raise ArgumentError(f"{op}: num_groups must divide the {input.shape[1]} channels, got {groups}")
    if 0 in input.shape[1:]:
        raise ArgumentError(f"{op}: only the batch may be empty, got an input of shape {tuple(input.shape)}")
    if not holds(input.numel() != groups):
        raise ArgumentError(f"{op}: Expected more than 1 value per group, got {groups} groups of {tuple(input.shape)}")
    channels_last = input.ndim > 3 and is_channels_last(input)
    return _normalize_groups(input, weight, bias, groups, float(eps), activation, negative_slope, channels_last, stats)[
        0
    ]


def _normalize_groups(input: Tensor, weight: Maybe, bias: Maybe, groups: int, eps: float, *options: Any) -> Any:
    """The result and the statistics."""
    activation, slope, channels_last, stats = options
    if stats is not None:
        check_stats("group_norm", input, stats, input.shape[0] * groups)
    is_prelu = activation == "leaky_relu" and isinstance(slope, Tensor)
    if is_prelu and suits_norm(input, slope):
        y, measured = norm_prelu(input, weight, bias, None, slope, stats, groups, eps, channels_last)
        return y, measured if stats is None else stats
    arguments = (
        input,
        weight,
        bias,
        groups,
        eps,
        *((None, 0.0) if is_prelu else (activation, float(slope))),
        channels_last,
    )
    y, stats = ops.group_norm(*arguments) if stats is None else (ops.group_norm_from_stats(*arguments, stats), stats)
    return prelu(y, slope) if is_prelu else y, stats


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
    return _instance_norm(input, norm, activation, negative_slope, False, stats)


def instance_norm_in_layout(
    input: Tensor,
    weight: Maybe,
    bias: Maybe,
    eps: float,
    activation: str | None,
    slope: float | Tensor,
    stats: Maybe = None,
) -> Tensor:
    """For the fusion pass: `instance_norm` without running statistics, which keeps a channels-last input's layout."""
    return _instance_norm(
        input, Norm(None, None, weight, bias, True, 0.0, eps), activation, slope, is_channels_last(input), stats
    )


@exported_as(exporting.instance_norm)
def _instance_norm(
    input: Tensor, norm: Norm, activation: str | None, slope: float | Tensor, channels_last: bool, stats: Maybe
) -> Tensor:
    op, (running_mean, running_var, weight, bias, use_input_stats, momentum, eps) = "instance_norm", norm[:7]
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
    y, stats = _normalize_groups(
        input, weight, bias, input.shape[1], float(eps), activation, slope, channels_last, stats
    )
    if update is not None and count:
        update_running_stats(*update, stats)
    return y
