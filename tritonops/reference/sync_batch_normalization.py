"""The steps of a batch norm over several processes, in plain PyTorch."""

from __future__ import annotations

import torch

from tritonops.kernels.arguments import Maybe, NormArguments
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


def sums(grad: Tensor, norm: NormArguments) -> tuple[Tensor, Tensor]:
    """Return Σ g and Σ g × normalized input, stacked, and g: the gradient behind the activation."""
    _, dgamma, dbeta, behind, _ = batch_norm_backward(grad, norm, None, False)
    return torch.stack([dbeta, dgamma]), behind


def input_gradient(grad: Tensor, norm: NormArguments, means: Tensor) -> Tensor:
    g, (mean, var) = sums(grad, norm)[1] if norm.activation.name else grad, norm.mean_var
    rstd = (var + norm.eps).rsqrt()
    normalized = (norm.input.movedim(1, -1) - mean) * rstd
    dx = (g.movedim(1, -1) - means[0] - normalized * means[1]) * (rstd if norm.weight is None else rstd * norm.weight)
    return dx.movedim(-1, 1)
