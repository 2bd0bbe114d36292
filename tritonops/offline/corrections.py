"""Where Triton's interpreter differs from compiled code, make it agree."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

from tritonops.offline.patches import Patches

Method = Callable[..., Any]


# bfloat16: the interpreter holds it as uint16, and computes on those integers.


def _widened(handle: TensorHandle) -> TensorHandle:
    if handle.dtype is not tl.bfloat16 and not handle.dtype.is_bf16():
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(values: np.ndarray) -> TensorHandle:
    """Round to the nearest bfloat16, ties to even."""
    single = values.astype(np.float32)
    bits = single.view(np.uint32)
    upper = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return TensorHandle(np.where(np.isnan(single), 0x7FC0, upper).astype(np.uint16), tl.bfloat16)


def _cast(method: Method, source: TensorHandle, target: Any) -> TensorHandle:
    source = _widened(source)
    return _rounded(source.data) if target.scalar.is_bf16() else method(source, target)


def _binary(method: Method, left: TensorHandle, right: TensorHandle, op: Method) -> TensorHandle:
    narrow = left.dtype.is_bf16()
    result = method(_widened(left), _widened(right), op) if narrow else method(left, right, op)
    if result.data.dtype == bool:  # a comparison would keep its operands' type
        return TensorHandle(result.data, tl.int1)
    return _rounded(result.data) if narrow else result


def _unary(method: Method, value: TensorHandle, op: Method) -> TensorHandle:
    return _rounded(method(_widened(value), op).data) if value.dtype.is_bf16() else method(value, op)


def _dot(method: Method, left: TensorHandle, right: TensorHandle, *rest: Any) -> TensorHandle:
    return method(_widened(left), _widened(right), *rest)


def _sum(reduction: Any, method: Method, value: tl.tensor) -> tl.tensor:
    if value.dtype.is_bf16():
        return method(reduction, value.to(tl.float32)).to(tl.bfloat16)
    return method(reduction, value)


# Arguments and loop variables: compiled code gives each a Triton type.


def _scalar(value: Any, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(TensorHandle(np.array([value], dtype=stock._get_np_dtype(dtype)), dtype), dtype)


def _integer_type(value: int) -> tl.dtype:
    return tl.int32 if -(2**31) <= value < 2**31 else tl.int64 if value < 2**63 else tl.uint64


def _argument(method: Method, value: Any) -> Any:
    if isinstance(value, tl.constexpr):  # left wrapped, `constant * tensor` would become a constexpr too
        return value.value
    if isinstance(value, bool):
        return _scalar(value, tl.int1)
    if isinstance(value, (int, float)):
        return _scalar(value, tl.float32 if isinstance(value, float) else _integer_type(value))
    return method(value)


@functools.cache
def _annotated_types(function: Callable[..., Any]) -> dict[str, tl.dtype]:
    types = {
        name: getattr(tl, annotation.removeprefix("tl."), None) if isinstance(annotation, str) else annotation
        for name, annotation in inspect.get_annotations(function).items()
    }
    return {name: dtype for name, dtype in types.items() if isinstance(dtype, tl.dtype)}


def typed_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Honour annotations such as `tl.float64`."""
    types = _annotated_types(function)
    return {
        name: _scalar(value, types[name]) if name in types else tuple(value) if type(value) is torch.Size else value
        for name, value in arguments.items()
    }


def run_time_range(*bounds: Any, step: Any = 1, **options: Any) -> Iterator[tl.tensor]:
    """Stand in for `range` and `tl.range`, with a variable that truncates and wraps as a compiled one does."""
    bounds = (0, *bounds, step) if len(bounds) == 1 else (*bounds, step)[:3]
    types = [bound.dtype if isinstance(bound, tl.tensor) else _integer_type(int(bound)) for bound in bounds]
    dtype = max(tl.int32, *types, key=lambda candidate: candidate.int_bitwidth)
    return (_scalar(index, dtype) for index in builtins.range(*bounds))


# libdevice: its functions are empty until a backend supplies them.

_SAME_NAME_IN_TORCH = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor fmod hypot "
    "isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Any] = {name: getattr(torch, name) for name in _SAME_NAME_IN_TORCH.split()} | {
    "div_rn": torch.div,
    "nearbyint": torch.round,
    "rint": torch.round,
    "sqrt_rn": torch.sqrt,
}


def _call_libdevice(function: Method, *operands: Any) -> tl.tensor:
    tensors = [stock.interpreter_semantic.to_tensor(operand) for operand in operands]
    values = function(*(torch.from_numpy(np.array(tensor.handle.data)) for tensor in tensors)).numpy()
    dtype = tl.int1 if values.dtype == bool else tensors[0].dtype
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, list(values.shape)) if is_block else dtype)


def correct_builder(patches: Patches) -> None:
    builder = stock.interpreter_builder
    # Triton's overflow check doubles the time of a launch, and reports nothing unless it is debugging.
    patches.set(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    patches.wrap(builder, "cast_impl", _cast)
    patches.wrap(builder, "binary_op", _binary)
    patches.wrap(builder, "unary_op", _unary)
    patches.wrap(builder, "create_dot", _dot)
    patches.set(builder, "get_bf16", lambda value: _rounded(np.array([value])))
    patches.set(builder, "create_minnumf", lambda left, right: builder.binary_op(left, right, np.fmin))
    patches.set(builder, "create_maxnumf", lambda left, right: builder.binary_op(left, right, np.fmax))
    patches.wrap(stock.ReduceOps, "sum", _sum)
    patches.wrap(stock, "_implicit_cvt", _argument)
    for name in ("gdc_wait", "gdc_launch_dependents"):  # here a launch has ended before the next begins
        patches.set(tl.extra.cuda, name, lambda: None)
    for name, function in _LIBDEVICE.items():
        patches.set(libdevice, name, functools.partial(_call_libdevice, function))


def correct_language(scope: Any) -> None:
    """Add to the patches that the interpreter has just made to `triton.language`."""
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    scope.set_attr(tl, "range", run_time_range)
