"""The calls by which a fused graph gives values and gradients the layouts and memory that they have in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.joins import as_cat
from tritonops.geometry import Ints
from tritonops.runtime.routes import current_trace, is_plain_call


def restore_layout(tensor: Tensor, order: Ints) -> Tensor:
    """Return `tensor`, dense, with its axes in this order from the outermost."""
    if len(order) != tensor.ndim or order == tuple(range(tensor.ndim)):
        return tensor.contiguous()
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def as_original(copy: Tensor, original: Tensor) -> Tensor:
    """Return the values of `original`, whose gradient goes through its `copy`, where the caller can ask for it."""
    if not is_plain_call((copy, original)):
        return copy
    return as_cat(original.data, [copy])


def with_gradient_layout(tensor: Any, always: bool = False) -> Any:
    """Return `tensor`. If it is channels-first, or `always`, its gradient is channels-first, as in PyTorch."""
    if _can_be_hooked(tensor) and tensor.ndim > 2 and (always or tensor.is_contiguous()):
        return _hooked(tensor, Tensor.contiguous)
    return tensor


def with_own_gradient(tensor: Any) -> Any:
    """Return `tensor`, whose gradient is then a copy. Replay needs none, as it sees which gradients share memory."""
    return _hooked(tensor, Tensor.clone) if _can_be_hooked(tensor) and not current_trace() else tensor


GRADIENT_HOOKS = (with_gradient_layout, with_own_gradient)


def _can_be_hooked(tensor: Any) -> bool:
    is_tracked = isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()
    return is_tracked and not torch.compiler.is_dynamo_compiling()


def _hooked(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    alias = torch.ops.aten.alias.default(tensor)  # a view's backward would hide that a gradient is shared
    alias.register_hook(lambda grad: None if grad is None else change(grad))
    return alias
