"""The steps of a batch norm over several processes, in plain PyTorch."""

from __future__ import annotations

import torch

from tritonops.kernels.arguments import Activation, Maybe
from tritonops.reference.batch_normalization import batch_norm_backward, widened

Tensor = torch.Tensor


def message(input: Tensor, stats: Maybe, rank: int, processes: int) -> Tensor:
    x = widened(input)
    result = x.new_zeros(processes, 3, x.shape[1])
    if x.numel():
        var, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0) if stats is None else stats.flip(0)
        count = x.numel() // x.shape[1]
        result[rank, 0], result[rank, 1], result[rank, 2] = count, mean, var * count
    return result


def join(messages: Tensor, running_mean: Maybe, running_var: Maybe, momentum: float) -> tuple[Tensor, Tensor]:
    counts, means, m2s = messages.double().unbind(1)
    total = counts.sum(0)
    mean = (counts * means).sum(0) / total.clamp(min=1)
    m2 = (m2s + counts * (means - mean) ** 2).sum(0)
    if running_mean is not None and running_var is not None and total.any():
        running_mean.copy_(running_mean.double().lerp(mean, momentum))
        running_var.copy_(running_var.double().lerp(m2 / (total - 1).clamp(min=1), momentum))
    return torch.stack([mean, m2 / total.clamp(min=1)]), total


def sums(
    grad: Tensor,
    input: Tensor,
    weight: Maybe,
    bias: Maybe,
    residual: Maybe,
    stats: Tensor,
    eps: float,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    """Σ g and Σ g × normalized input, stacked, and g: the gradient behind the activation."""
    options = eps, activation, False, True, False
    _, dgamma, dbeta, behind, _ = batch_norm_backward(grad, input, weight, bias, residual, None, tuple(stats), *options)
    return torch.stack([dbeta, dgamma]), behind


def input_gradient(
    grad: Tensor,
    input: Tensor,
    weight: Maybe,
    bias: Maybe,
    means: Tensor,
    stats: Tensor,
    eps: float,
    activation: Activation,
) -> Tensor:
    g = sums(grad, input, weight, bias, None, stats, eps, activation)[1] if activation.name else grad
    rstd = (stats[1] + eps).rsqrt()
    normalized = (input.movedim(1, -1) - stats[0]) * rstd
    dx = (g.movedim(1, -1) - means[0] - normalized * means[1]) * (rstd if weight is None else rstd * weight)
    return dx.movedim(-1, 1)
