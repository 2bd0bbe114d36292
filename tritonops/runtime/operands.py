"""Finding the tensors among a call's arguments, and standing in for them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonops._torch import pytree


@functools.cache
def tiny(dtype: torch.dtype, misaligned: bool) -> torch.Tensor:
    return torch.empty(2, dtype=dtype, device="cpu")[misaligned:]


def stand_in(operand: Any) -> Any:
    """Return an operand with the same type and alignment, which is all that compiling needs, and next to no memory."""
    if isinstance(operand, torch.Tensor):
        return tiny(operand.dtype, bool(operand.data_ptr() % 16))
    if isinstance(operand, TensorDescriptor):
        return dataclasses.replace(operand, base=stand_in(operand.base))
    if isinstance(operand, tuple):
        return tuple.__new__(type(operand), map(stand_in, operand))
    return operand


def tensors_in(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
