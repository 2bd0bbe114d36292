"""All that a recording depends on: the arrangement of its arguments, the forms of its tensors, and global settings."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from tritonops import _torch
from tritonops.kernels.gemm.tuner import planning_settings
from tritonops.runtime import modes

Tensor = torch.Tensor

# (Tensor, its place), (a kind of sequence, the forms of its items), or (a constant's type, the constant).
Signature = tuple[Any, Any]


def flatten(value: Any, found: dict[int, tuple[int, Tensor]]) -> Signature:
    """Return a value's signature, adding each new tensor and its place to `found` by id. pytree is too slow."""
    if isinstance(value, Tensor):
        return Tensor, found.setdefault(id(value), (len(found), value))[0]
    if isinstance(value, (tuple, list)) and type(value) is not torch.Size:
        return type(value), tuple([flatten(item, found) for item in value])
    return type(value), value


def unflatten(form: Signature, tensors: Sequence[Tensor]) -> Any:
    kind, content = form
    if kind is Tensor:
        return tensors[content]
    if type(content) is not tuple:
        return content
    items = [unflatten(item, tensors) for item in content]
    return tuple.__new__(kind, items) if issubclass(kind, tuple) else items


def tensor_signatures(tensors: Sequence[Tensor]) -> Hashable:
    return tuple([(t.shape, t.stride(), t.dtype, t.device, t.requires_grad, t.data_ptr() % 16) for t in tensors])


def is_watched() -> bool:
    """Whether a TorchDispatchMode is active, such as the one that counts PyTorch's kernels."""
    return _torch.count_dispatch_modes() > 0


def planning_state() -> Hashable | None:
    """Return the settings that plans depend on, or None during tuning, which takes real launches."""
    settings, mode = planning_settings(), modes.modes[-1] if modes.modes else None
    return settings and (
        settings,
        is_watched(),
        mode and (mode.target, mode.poison, mode.fill_in, mode.is_dry, mode.compiles),
    )
