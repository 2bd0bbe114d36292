"""The one launch path."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonops.runtime.modes import modes, open_lists
from tritonops.runtime.plans import Launch, Plan
from tritonops.runtime.relaunching import launch_kernel
from tritonops.runtime.routes import current_trace, open_traces

_thread = threading.local()


def launch(plan: Plan, *operands: Any) -> None:
    """Launch `plan`. The operands are the kernel's leading arguments, and the first one decides the device."""
    if 0 in plan.grid:
        return
    if open_traces and (trace := current_trace()):
        return trace.launch(plan, operands)
    first = operands[0]
    tensor = first.base if isinstance(first, TensorDescriptor) else first
    if tensor.is_cuda:
        kernel = _launch_on_gpu(tensor.get_device(), plan, operands)
        done = Launch._of(plan, kernel) if open_lists else None
    else:
        done = modes[-1].execute(plan, operands)
    if done is not None:
        for launches in tuple(open_lists.values()):
            launches.append(done)


def _launch_on_gpu(device: int, plan: Plan, operands: tuple[Any, ...]) -> Any:
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _launch_on_gpu(device, plan, operands)
    if not hasattr(_thread, "has_context"):
        # A new thread, such as autograd's, has no CUDA context yet, and encoding a descriptor needs one.
        torch.cuda.set_device(device)
        _thread.has_context = True
    return launch_kernel(device, plan, operands)


def poisoned(tensor: torch.Tensor) -> torch.Tensor:
    """Under the sanitizer, fill a fresh tensor with NaN or a pattern."""
    if modes and modes[-1].poison and tensor.is_cpu and not current_trace():
        byte = 0xFF if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else 0x5A
        tensor.untyped_storage().fill_(byte)  # type: ignore[attr-defined]
    return tensor


def scratch(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a contiguous temporary on the device of `like`."""
    return poisoned(like.new_empty(size=shape, dtype=dtype))  # by keyword, PyTorch parses it sooner
