"""Which ops autocast casts, as the installed PyTorch has it. The rules differ between devices and between releases."""

from __future__ import annotations

import torch

from tritonops import _torch

# The ATen ops that have a rule, by device. Each name is an overload's, as in "softmax.int".
RULED_OPS = {
    device: frozenset(
        name.removeprefix("aten::")
        for name in _torch.ops_with_kernel(f"Autocast{device.upper()}")
        if name.startswith("aten::")
    )
    for device in ("cuda", "cpu")
}

# Whose rules the tensors of each device follow. `offline.cuda_autocast` gives CPU tensors those of a GPU.
rules_of = {"cuda": "cuda", "cpu": "cpu"}


def device_of(tensor: torch.Tensor) -> str:
    """Return the device type whose `torch.autocast` reaches this tensor."""
    return "cuda" if tensor.is_cuda else "cpu"


def has_rule(op: str, tensor: torch.Tensor) -> bool:
    """Whether autocast is on for this tensor, and casts the operands of the ATen op with this name."""
    device = device_of(tensor)
    return torch.is_autocast_enabled(device) and op in RULED_OPS[rules_of[device]]
