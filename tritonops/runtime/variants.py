"""Which compiled kernel a launch needs, told without Triton's compiler, and alike in every process."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonops.runtime.plans import Plan, Spec


def variant_of(plan: Plan, operands: tuple[Any, ...] = (), context: Any = None) -> str:
    """Return a digest of what Triton specialises this launch on.

    Without `operands`, a `context` must tell all that bears on their types.
    """
    kernel = plan.kernel
    values = dict(zip(kernel.arg_names, operands, strict=False)) | plan.arguments
    for parameter in kernel.params:
        if parameter.name in values and not parameter.is_constexpr:
            values[parameter.name] = _specialized(values[parameter.name], not parameter.do_not_specialize)
    file = kernel.fn.__code__.co_filename  # That of a generated kernel holds the digest of its source.
    text = repr((kernel.__name__, file * file.startswith("<"), values, context))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _specialized(value: Any, by_value: bool = True) -> Any:
    if type(value) is int:
        return ("one" if value == 1 else value % 16 == 0) if by_value else None, -(2**31) <= value < 2**31
    if isinstance(value, tl.constexpr):
        return value.value
    if isinstance(value, tuple):
        return [_specialized(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, TensorDescriptor):
        return value.base.dtype, value.block_shape
    return value if isinstance(value, str) else type(value).__name__


def types_in(value: Any) -> list[Any]:
    """List the dtype and alignment of each `Spec` in nested tuples, and where a None stands for one."""
    if isinstance(value, Spec):
        return [value.dtype, value.aligned]
    if isinstance(value, tuple):
        return [each for item in value for each in types_in(item)]
    return [None] * (value is None)
