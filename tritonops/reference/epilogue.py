"""The epilogue of convolutions and matmuls, and its backward, in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.reference.activations import activate, second_derivative, times_derivative

Tensor = torch.Tensor


def _other_axes(tensor: Tensor, channel_axis: int) -> list[int]:
    return [axis for axis in range(tensor.ndim) if axis != channel_axis % tensor.ndim]


def finish(product: Tensor, channel_axis: int, *epilogue: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """y, the preactivation and the statistics. It writes into `product`."""
    bias, residual, alpha, beta, activation, slope, _, return_stats = epilogue
    z = product if alpha == 1 else product.mul_(alpha)
    if bias is not None:
        z.movedim(channel_axis, -1).add_(bias)
    if residual is not None:
        z.add_(residual, alpha=1 if beta == 1 else beta)
    y = activate(z, activation, slope)
    if not return_stats:
        return y, z, None
    wide = y.to(torch.promote_types(y.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, _other_axes(y, channel_axis), correction=0)
    return y, z, torch.stack((mean, variance))


def epilogue_backward(
    dy: Tensor, z: Tensor | None, activation: str | None, slope: float, order: int, channel_axis: int, *wanted: bool
) -> tuple[Tensor, Tensor | None]:
    dz = dy
    if z is not None:
        dz = times_derivative(dy, z, activation, slope) if order == 1 else dy * second_derivative(z, activation)
    return dz, dz.sum(_other_axes(dz, channel_axis)) if wanted[1] else None
