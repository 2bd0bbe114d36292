"""Softmax, layer norm, group norm and local response normalization in plain PyTorch."""

from __future__ import annotations

import math

import torch

from tritonops.geometry import prefers_channels_last
from tritonops.kernels.arguments import IDENTITY, Activation, Maybe
from tritonops.reference.activations import activate, behind_activation
from tritonops.reference.batch_normalization import cast, stats_from, widened

aten = torch.ops.aten
Tensor = torch.Tensor


def softmax(input: Tensor, axis: int, log: bool) -> Tensor:
    x = widened(input)
    if not log or not x.numel():
        return x.softmax(axis)
    # The maximum's own 1 stays out of the sum, so that a log-probability near zero keeps its digits.
    peak, place = x.max(axis, keepdim=True)
    shifted = x - peak
    rest = shifted.exp().scatter_add_(axis, place, torch.full_like(peak, -1)).sum(axis, keepdim=True)
    return shifted.sub_(rest.log1p_())


def softmax_backward(grad: Tensor, output: Tensor, axis: int, log: bool) -> Tensor:
    y = widened(output)
    return (aten._log_softmax_backward_data if log else aten._softmax_backward_data)(widened(grad), y, axis, y.dtype)


def _mean_and_rstd(stats: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return stats[0].contiguous(), (stats[1] + eps).rsqrt()


def layer_norm(input: Tensor, weight: Maybe, bias: Maybe, axes: int, eps: float) -> tuple[Tensor, Tensor]:
    x = widened(input)
    y, mean, rstd = aten.native_layer_norm(x, x.shape[-axes:], *cast(x.dtype, weight, bias), eps)
    return y, stats_from(mean, rstd, eps)


def layer_norm_backward(
    grad: Tensor, input: Tensor, weight: Maybe, bias: Maybe, stats: Tensor, axes: int, eps: float, wanted: list[bool]
) -> tuple[Maybe, ...]:
    x = widened(input)
    vectors = cast(x.dtype, weight, bias)
    return aten.native_layer_norm_backward(
        widened(grad), x, x.shape[-axes:], *_mean_and_rstd(stats, eps), *vectors, wanted
    )


def _dense(dtype: torch.dtype, *vectors: Maybe) -> list[Maybe]:
    return [vector if vector is None else vector.contiguous() for vector in cast(dtype, *vectors)]


def _group_sizes(x: Tensor, groups: int) -> tuple[int, ...]:
    return x.shape[0], x.shape[1], math.prod(x.shape[2:]), groups


def _native_format(input: Tensor) -> torch.memory_format:
    if input.ndim in (4, 5) and prefers_channels_last(input.shape, input.stride()):
        return torch.channels_last if input.ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _centered(input: Tensor, groups: int) -> tuple[Tensor, Tensor | int]:
    """Take each group's mean off, since ATen's channels-last kernel takes the variance as E[x²] − E[x]²."""
    layout = _native_format(input)
    x, size = widened(input).contiguous(memory_format=layout), input.shape[1] // groups
    if layout == torch.contiguous_format:
        return x, 0
    pivots = x.flatten(2).mean(2).unflatten(1, (groups, size)).mean(2)
    return x - pivots.repeat_interleave(size, 1).view(*x.shape[:2], *[1] * (x.ndim - 2)), pivots


def group_norm(
    input: Tensor, weight: Maybe, bias: Maybe, groups: int, eps: float, activation: Activation
) -> tuple[Tensor, Tensor]:
    if not input.numel():
        return input, input.new_zeros(2, len(input) * groups)
    x, pivots = _centered(input, groups)
    y, mean, rstd = aten.native_group_norm(x, *_dense(x.dtype, weight, bias), *_group_sizes(x, groups), eps)
    return activate(y, activation), stats_from(mean + pivots, rstd, eps)


def group_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Maybe,
    bias: Maybe,
    stats: Tensor,
    groups: int,
    eps: float,
    activation: Activation,
    wanted: list[bool],
) -> tuple[Maybe, ...]:
    if not input.numel():
        zeros = grad.new_zeros(input.shape[1])
        return grad, zeros, zeros.clone(), behind_activation(grad, input, activation)[1]
    dparameter = None
    if activation.name:
        z = group_norm(input, weight, bias, groups, eps, IDENTITY)[0]
        grad, dparameter = behind_activation(widened(grad), z, activation)
    x, pivots = _centered(input, groups)
    g = widened(grad).contiguous(memory_format=_native_format(input))
    mean, rstd = (moment.view(-1, groups) for moment in _mean_and_rstd(stats, eps))
    (gamma,) = _dense(x.dtype, x.new_ones(x.shape[1]) if weight is None else weight)
    return *aten.native_group_norm_backward(
        g, x, mean - pivots, rstd, gamma, *_group_sizes(x, groups), wanted
    ), dparameter


def _channel_window_sums(values: Tensor, before: int, after: int) -> Tensor:
    sums, channels = values.clone(), values.shape[1]
    for shift in range(1, min(before, channels - 1) + 1):
        sums[:, shift:] += values[:, :-shift]
    for shift in range(1, min(after, channels - 1) + 1):
        sums[:, :-shift] += values[:, shift:]
    return sums


def local_response(input: Tensor, before: int, after: int, alpha: float, beta: float, k: float) -> Tensor:
    x = widened(input)
    return _channel_window_sums(x * x, before, after).mul_(alpha).add_(k).pow_(-beta).mul_(x)


def local_response_backward(
    grad: Tensor, input: Tensor, before: int, after: int, alpha: float, beta: float, k: float
) -> Tensor:
    x = widened(input)
    base = _channel_window_sums(x * x, before, after).mul_(alpha).add_(k)
    direct = widened(grad) * base**-beta
    return direct - 2 * alpha * beta * x * _channel_window_sums(direct * x / base, after, before)
