"""Results without values, by which one node of autograd's graph hands a tensor to another in backward.

Autograd adds up whatever reaches a slot, and a second derivative may reach it twice. So each slot has one meaning, and
what it carries is linear in the gradient. Anything else may be sent only while `replay.template.is_rerun` is false.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def slot(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor with the memory of one element. Only its gradient, which has this shape, is ever read."""
    return like.new_empty_strided(shape, (0,) * len(shape), dtype=dtype)
