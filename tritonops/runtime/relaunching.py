"""Launching a plan again without Triton's search for its compiled kernel, which costs as much as all our host work.

That search looks at every argument. A plan fixes all but the operands, so their forms alone name the kernel.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonops.runtime.plans import Plan

# The one switch for all that uses Triton's undocumented names on the way to a GPU.
PLAIN_LAUNCH = os.environ.get("TRITONOPS_PLAIN_LAUNCH", "") not in ("", "0")
_MOST_FORMS = 8  # of one plan. An integer operand that keeps changing takes Triton's own path.


def descriptor_like(fields: dict[str, Any], base: torch.Tensor) -> TensorDescriptor:
    """Return a descriptor over `base`, with the fields of one that has passed the constructor's checks.

    Those checks cost more than encoding does, and a plan has fixed all that they look at.
    """
    if PLAIN_LAUNCH:
        return TensorDescriptor(**fields | {"base": base})
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__ = {**fields, "base": base}
    return descriptor


def _form(operand: Any) -> Any:
    """Return a key that holds all that Triton specialises a kernel on, for an NVIDIA GPU."""
    if operand is None:
        return None
    kind = type(operand)
    if kind is float:
        return kind
    if kind is int:
        return operand
    if isinstance(operand, tuple):
        return kind, *map(_form, operand)
    if kind is TensorDescriptor:
        return kind, operand.base.dtype, *operand.block_shape
    if isinstance(operand, torch.Tensor):
        return operand.dtype, operand.data_ptr() % 16
    return kind, operand


def key_of(device: int, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    return device, *map(_form, operands)


def launch_kernel(device: int, plan: Plan, operands: tuple[Any, ...]) -> Any:
    """Run `plan.kernel[plan.grid](*operands, **plan.arguments)` on the current device, and return the kernel."""
    key = device if plan.is_bound else key_of(device, operands)
    if known := plan.launchers.get(key):
        kernel, launcher, rest = known
        launcher(*operands, *rest)
        return kernel
    kernel = plan.kernel[plan.grid](*operands, **plan.arguments)
    # There is no kernel under TRITON_INTERPRET, and on AMD's GPUs the size of a tensor's storage matters too.
    if kernel is not None and not (PLAIN_LAUNCH or torch.version.hip) and len(plan.launchers) < _MOST_FORMS:
        leading, others = plan.kernel.params[: len(operands)], plan.kernel.params[len(operands) :]
        if not any(parameter.is_constexpr for parameter in leading):
            rest = [plan.arguments.get(parameter.name, parameter.default) for parameter in others]
            plan.launchers[key] = kernel, kernel[(*plan.grid, 1, 1)[:3]], rest
    return kernel
