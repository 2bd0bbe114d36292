"""Batch norm in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.geometry import prefers_channels_last
from tritonops.kernels.arguments import IDENTITY, Maybe, NormArguments
from tritonops.reference.activations import activate, behind_activation


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def cast(dtype: torch.dtype, *vectors: Maybe) -> list[Maybe]:
    return [vector if vector is None or vector.dtype == dtype else vector.to(dtype) for vector in vectors]


def stats_from(mean: torch.Tensor, rstd: torch.Tensor, eps: float) -> torch.Tensor:
    """Our (2, sets) statistics, from what ATen's normalizations return."""
    return torch.stack([mean.flatten(), (rstd.flatten() ** -2 - eps).clamp(min=0)])


def _native_form(tensor: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """ATen is quick on channels-last tensors of rank 4, so every rank is given to it as that."""
    if not channels_last:
        return widened(tensor).contiguous()
    if tensor.ndim == 4:
        return widened(tensor).contiguous(memory_format=torch.channels_last)
    return widened(tensor).movedim(1, -1).contiguous().view(len(tensor), -1, 1, tensor.shape[1]).movedim(-1, 1)


def _per_channel(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return vector.view(-1, *[1] * (like.ndim - 2))


def _gated(tensor: torch.Tensor, gate: Maybe) -> torch.Tensor:
    return tensor if gate is None else tensor * gate.view(-1, *[1] * (tensor.ndim - 1))


def _channel_sums(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.sum([0, *range(2, tensor.ndim)])


def _nearest_power_of_2(value: torch.Tensor) -> torch.Tensor:
    return value.sign() * value.abs().log2().round().exp2()


def _shift_norm(x: torch.Tensor, weight: Maybe, bias: Maybe, stats: torch.Tensor, eps: float) -> torch.Tensor:
    scale = _nearest_power_of_2((stats[1] + eps).rsqrt()) * (1 if weight is None else _nearest_power_of_2(weight))
    z = (x - _per_channel(stats[0], x)) * _per_channel(scale, x)
    return z if bias is None else z + _per_channel(bias, x)


def _shift_stats(x: torch.Tensor) -> torch.Tensor:
    count = x.numel() // x.shape[1]
    mean = _channel_sums(x) / count
    centered = x - _per_channel(mean, x)
    return torch.stack([mean, _channel_sums(centered * _nearest_power_of_2(centered)) / count])


def _shift_norm_backward(
    g: torch.Tensor, x: torch.Tensor, weight: Maybe, stats: torch.Tensor, eps: float, frozen: bool
) -> tuple[torch.Tensor, ...]:
    """Each rounding to a power of two counts as the identity."""
    count, centered, rstd = x.numel() // x.shape[1], x - _per_channel(stats[0], x), (stats[1] + eps).rsqrt()
    gamma = 1 if weight is None else _nearest_power_of_2(weight)
    sum_gc = _channel_sums(g * centered)
    dx = g * _per_channel(gamma * _nearest_power_of_2(rstd), x)
    if not frozen:
        dx -= _per_channel(gamma * sum_gc * rstd**3 / (2 * count), x) * (centered + _nearest_power_of_2(centered))
        dx -= _per_channel(_channel_sums(dx) / count, x)
    return dx, sum_gc * _nearest_power_of_2(rstd), _channel_sums(g)


def batch_norm(norm: NormArguments) -> tuple[torch.Tensor, Any]:
    """Return the result, and the batch's statistics unless a mean and a variance are given."""
    input, mean_var, eps, activation = norm.input, norm.mean_var, norm.eps, norm.activation
    if not input.numel():
        return input, input.new_zeros(2, input.shape[1])
    x = widened(input)
    if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
        x = _native_form(x, prefers_channels_last(x.shape, x.stride()))
    weight, bias, mean, var = cast(x.dtype, norm.gamma, norm.bias, *(mean_var or (None, None)))
    stats: Maybe
    if norm.shift:
        stats = _shift_stats(x) if mean_var is None else torch.stack(mean_var).to(x.dtype)
        z = _shift_norm(x, weight, bias, stats, eps)
    else:
        z, batch_mean, rstd = torch.native_batch_norm(x, weight, bias, mean, var, mean_var is None, 0.0, eps)
        stats = stats_from(batch_mean, rstd, eps) if mean_var is None else None
    if z.ndim != input.ndim:
        z = z.view(input.shape)
    z = _gated(z, norm.gate)
    if norm.residual is not None:
        z += norm.residual
    return z.relu_() if activation.name == "relu" else activate(z, activation), stats


def batch_norm_backward(grad: torch.Tensor, norm: NormArguments, output: Maybe, needs_dx: bool) -> tuple[Any, ...]:
    """Return the gradients of the input, the weight, the bias, the residual and the activation's parameter."""
    input, weight, eps, activation, frozen = norm.input, norm.gamma, norm.eps, norm.activation, norm.mean is not None
    if not input.numel():
        zeros = grad.new_zeros(input.shape[1])
        return grad, zeros, zeros.clone(), grad, behind_activation(grad, input, activation)[1]
    behind, dparameter = widened(grad), None
    if activation.name is not None:
        if output is None:
            output = batch_norm(norm._replace(activation=IDENTITY))[0]
        behind, dparameter = behind_activation(behind, widened(output), activation)
    channels_last = prefers_channels_last(input.shape, input.stride())
    x, g = _native_form(input, channels_last), _native_form(_gated(behind, norm.gate), channels_last)
    weight = None if weight is None else weight.to(x.dtype).contiguous()
    stats = torch.stack(norm.mean_var).to(x.dtype)
    if norm.shift:
        dx, dweight, dbias = _shift_norm_backward(g, x, weight, stats, eps, frozen)
    else:
        mean, var = stats
        dx, dweight, dbias = torch.ops.aten.native_batch_norm_backward(
            g, x, weight, mean, var, mean, (var + eps).rsqrt(), not frozen, eps, [needs_dx, True, True]
        )
    dweight = torch.zeros_like(dweight) if norm.fix_gamma else dweight
    return dx.view(input.shape) if needs_dx else dx, dweight, dbias, behind, dparameter


def move_running(
    mean: torch.Tensor, var: torch.Tensor, momentum: float, correction: float, stats: torch.Tensor
) -> None:
    if stats.numel():
        batch_mean, batch_var = stats.reshape(2, -1, len(mean)).mean(1)
        mean.copy_((1 - momentum) * widened(mean) + momentum * batch_mean)
        var.copy_((1 - momentum) * widened(var) + momentum * correction * batch_var)
