"""TF32 in the interpreter: the tensor cores' truncation, and the rounding by TMA and by `cvt` that precedes it."""

from __future__ import annotations

import functools
import types
from typing import Any

import numpy as np
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

from tritonops.offline.corrections import Method
from tritonops.offline.patches import Patches


def _to_tf32(handle: TensorHandle, nudge: Any = 0) -> TensorHandle:
    """Add `nudge` to the bits of each float32, then drop the low 13."""
    bits = (handle.data.view(np.uint32) + nudge) & np.uint32(0xFFFFE000)
    return TensorHandle(np.where(np.isnan(handle.data), handle.data, bits.view(np.float32)), handle.dtype)


def _dot(method: Method, left: TensorHandle, right: TensorHandle, acc: Any, precision: Any, *rest: Any) -> Any:
    if precision.name == "TF32" and left.data.dtype == np.float32:
        left, right = _to_tf32(left), _to_tf32(right)
    return method(left, right, acc, precision, *rest)


def _argument(method: Method, value: Any) -> Any:
    converted = method(value)
    if getattr(value, "round_f32_to_tf32", False):
        converted.handle.rounds = True
    return converted


def _descriptor_load(method: Method, descriptor: Any, *rest: Any) -> TensorHandle:
    loaded = method(descriptor, *rest)
    if not getattr(descriptor, "rounds", False):
        return loaded
    return _to_tf32(loaded, 0xFFF + (loaded.data.view(np.uint32) >> 13 & 1))  # ties go to even


def _inline_asm(tf32: bool, text: str, constraints: str, values: list[TensorHandle], *_: Any) -> Any:
    """Interpret the PTX that our kernels hold. Without `tf32`, a rounding to TF32 leaves its operand as it is."""
    if text and not text.startswith("cvt.rna.tf32"):
        raise NotImplementedError(f"the interpreter cannot run the PTX {text!r}")
    return types.SimpleNamespace(get_result=lambda _: _to_tf32(values[0], 0x1000) if text and tf32 else values[0])


def install(patches: Patches, tf32: bool) -> None:
    builder = stock.interpreter_builder
    patches.set(builder, "create_inline_asm", functools.partial(_inline_asm, tf32))
    if tf32:
        patches.wrap(builder, "create_dot", _dot)
        patches.wrap(builder, "create_descriptor_load", _descriptor_load)
        patches.wrap(stock, "_implicit_cvt", _argument)
