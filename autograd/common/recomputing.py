"""The backward of an op that was exported for inference, and so has kept nothing for a derivative of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops import _torch


def keep_arguments(ctx: Any, args: Sequence[Any]) -> None:
    ctx.save_for_backward(*[arg if isinstance(arg, Tensor) else None for arg in args])
    ctx.recomputes_from = [None if isinstance(arg, Tensor) else arg for arg in args]
    ctx.set_materialize_grads(False)


def recomputed_gradients(reference: Callable[..., Any], ctx: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    """Differentiate the op's `reference`, in plain PyTorch, at the arguments that were kept."""
    is_wanted, is_higher_order = ctx.needs_input_grad, torch.is_grad_enabled()
    with torch.enable_grad(), _torch.no_autocast():
        # A view for each argument, as one tensor may be two of them.
        pairs = zip(ctx.saved_tensors, ctx.recomputes_from, strict=True)
        args = [other if tensor is None else tensor.view_as(tensor) for tensor, other in pairs]
        values = reference(*args)
        results = zip(values if isinstance(values, (tuple, list)) else [values], grads, strict=True)
        roots = [(y, dy.to(y.dtype)) for y, dy in results if dy is not None]
        if not roots:
            return (None,) * len(is_wanted)
        if not any(y.requires_grad for y, _ in roots):
            raise NotImplementedError("tritonops: this op was exported for inference, and has no derivative")
        roots = [(y, dy) for y, dy in roots if y.requires_grad]
        wanted = [arg for arg, flag in zip(args, is_wanted, strict=False) if flag]
        ys, dys = zip(*roots, strict=True)
        found = iter(torch.autograd.grad(ys, wanted, dys, create_graph=is_higher_order, allow_unused=True))
    return tuple(next(found) if flag else None for flag in is_wanted)
