"""The activations that ops fuse, with their derivatives, in plain PyTorch."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten


def activate(z: torch.Tensor, name: str | None, slope: float | torch.Tensor) -> torch.Tensor:
    if name is None:
        return z
    if name == "leaky_relu" and isinstance(slope, torch.Tensor):
        return F.prelu(z, slope)
    return F.leaky_relu(z, float(slope)) if name == "leaky_relu" else getattr(F, name)(z)


def times_derivative(grad: torch.Tensor, z: torch.Tensor, name: str | None, slope: float) -> torch.Tensor:
    """grad × f'(z)."""
    match name:
        case None:
            return grad
        case "relu":
            return aten.threshold_backward(grad, z, 0)
        case "leaky_relu":
            return aten.leaky_relu_backward(grad, z, slope, False)
        case "relu6":
            return aten.hardtanh_backward(grad, z, 0, 6)
        case "elu":
            return aten.elu_backward(grad, 1, 1, 1, False, z)
        case "sigmoid" | "tanh":
            return getattr(aten, f"{name}_backward")(grad, activate(z, name, slope))
        case _:
            return getattr(aten, f"{name}_backward")(grad, z)


def second_derivative(z: torch.Tensor, name: str | None) -> torch.Tensor:
    match name:
        case "silu":
            s = z.sigmoid()
            return s * (1 - s) * (2 + z * (1 - 2 * s))
        case "gelu":
            return (2 - z * z) * torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        case "sigmoid":
            s = z.sigmoid()
            return s * (1 - s) * (1 - 2 * s)
        case "tanh":
            t = z.tanh()
            return -2 * t * (1 - t * t)
        case "hardswish":
            return (z.abs() < 3).to(z.dtype) / 3
        case "elu":
            return z.exp().masked_fill(z > 0, 0)
        case "mish":
            s, t = z.sigmoid(), F.softplus(z).tanh()
            return s * (1 - t * t) * (2 + z * (1 - s - 2 * t * s))
        case _:
            return torch.zeros_like(z)
