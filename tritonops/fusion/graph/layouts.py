"""The calls by which a fused graph gives values and gradients the layouts that they have in PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops.geometry import Ints


def restore_layout(tensor: Tensor, order: Ints) -> Tensor:
    """Return `tensor`, dense, with its axes in this order from the outermost."""
    if len(order) != tensor.ndim or order == tuple(range(tensor.ndim)):
        return tensor.contiguous()
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def with_gradient_layout(tensor: Any, always: bool = False) -> Any:
    """Return `tensor`. If it is channels-first, or `always`, its gradient is channels-first, as in PyTorch."""
    if not (isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    if tensor.ndim > 2 and (always or tensor.is_contiguous()) and not torch.compiler.is_dynamo_compiling():
        tensor = torch.ops.aten.alias.default(tensor)  # a view's backward would hide that a gradient is shared
        tensor.register_hook(lambda grad: None if grad is None else grad.contiguous())
    return tensor
