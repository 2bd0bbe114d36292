"""The epilogue of convolutions and matmuls, and its backward, in plain PyTorch."""

from __future__ import annotations

import torch

from tritonops.kernels.arguments import Activation, Epilogue, Maybe
from tritonops.reference.activations import activate, behind_activation

Tensor = torch.Tensor


def _other_axes(tensor: Tensor, channel_axis: int) -> list[int]:
    return [axis for axis in range(tensor.ndim) if axis != channel_axis % tensor.ndim]


def finish(product: Tensor, channel_axis: int, epilogue: Epilogue) -> tuple[Tensor, Tensor, Maybe]:
    """Return y, the preactivation and the statistics. It writes into `product`."""
    bias, residual, alpha, beta = epilogue.bias, epilogue.residual, epilogue.alpha, epilogue.beta
    z = product if alpha == 1 else product.mul_(alpha)
    if bias is not None:
        z.movedim(channel_axis, -1).add_(bias)
    if residual is not None:
        z.add_(residual, alpha=1 if beta == 1 else beta)
    y = activate(z, epilogue.activation, channel_axis)
    if not epilogue.return_stats:
        return y, z, None
    wide = y.to(torch.promote_types(y.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, _other_axes(y, channel_axis), correction=0)
    return y, z, torch.stack((mean, variance))


def epilogue_backward(
    dy: Tensor, z: Maybe, activation: Activation, channel_axis: int, wants_sum: bool
) -> tuple[Tensor, Maybe, Maybe]:
    dz, dparameter = (dy, None) if z is None else behind_activation(dy, z, activation, channel_axis)
    return dz, dz.sum(_other_axes(dz, channel_axis)) if wants_sum else None, dparameter
