"""Shape arithmetic, which stays on the host.

A value made of sizes and small constants is an array of Python numbers and of the nodes that compute one. Gather,
Concat and their like rearrange that array at load and leave no code behind; arithmetic is folded where its operands are
known, and is otherwise done on ints when the model runs. So no size is ever read back from a GPU, and
torch.compile sees symbolic ints.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import fx

from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value, expected, host_value
from tritonops.onnx_import.limits import MAX_FOLDED_ELEMENTS
from tritonops.onnx_import.tensors import INTEGERS

Array = np.ndarray

_INTS = (TensorProto.INT32, TensorProto.INT64)
_NUMBERS = (*_INTS, TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BOOL)


class _NotOnHost(Exception):
    """The node is left to its ordinary handler."""


def evaluate(ctx: NodeContext, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> list[Value] | None:
    """Return the node's outputs, if they can be had on the host."""
    op_type, given = ctx.node.op_type, [value for value in inputs if value is not None]
    if ctx.node.domain or not given:
        return None
    if op_type == "CastLike":
        op_type, inputs, given = "Cast", given[:1], given[:1]
    try:
        if op_type in ("Shape", "Size"):
            sizes = np.array(_sizes(ctx, given[0]), dtype=object)
            elements = sizes[attributes.get("start") : attributes.get("end")]
            return [host_value(elements if op_type == "Shape" else _product(ctx, elements), TensorProto.INT64)]
        if not ctx.element_type or any(value.host is None for value in given):
            return None
        arrays: list[Any] = [None if value is None else value.host for value in inputs]
        if op_type == "Split":
            return [host_value(part, ctx.element_type) for part in _split(len(ctx.types), *arrays, **attributes)]
        if op_type in _LAYOUTS:
            elements = _LAYOUTS[op_type](*arrays, **attributes)
        elif op_type == "ConstantOfShape":
            fill = ctx.scope.stored(attributes["value"]).host if attributes else np.array(0.0, dtype=object)
            elements = _expand(np.reshape(fill, ()), arrays[0])  # type: ignore[arg-type]
        elif ctx.element_type not in _NUMBERS or any(value.element_type not in _NUMBERS for value in given):
            return None
        elif op_type == "Range":
            elements = _range(*arrays)
        elif op_type == "Clip":
            elements = _clip(ctx, *arrays, **attributes)
        elif op_type in _REDUCTIONS:
            elements = _reduce(ctx, _REDUCTIONS[op_type], *arrays, **attributes)
        else:
            elements = _compute(ctx, op_type, given, attributes)
    except (_NotOnHost, ArithmeticError, ValueError, IndexError, TypeError):
        return None  # the handler computes it, or says what is wrong with it
    return [host_value(elements, ctx.element_type)] if np.size(elements) <= MAX_FOLDED_ELEMENTS else None


def _sizes(ctx: NodeContext, value: Value) -> list[Any]:
    if value.sizes is None:
        raise _NotOnHost
    sizes: list[Any] = list(value.sizes)
    for axis, size in enumerate(sizes):
        # Under dynamic_batch the graph describes one sample, so it sees the size that the file gave the batch axis.
        if value.host is None and value.weight is None and axis != value.batch_axis:
            sizes[axis] = ctx.emit.size(value, axis)
            sizes[axis].meta["expected"] = size
    return sizes


def _ints(values: Any) -> list[int]:
    """Read axes, indices or sizes from an attribute or an input, which must be known at load."""
    elements = np.array(values, dtype=object).reshape(-1).tolist()
    if not all(isinstance(element, int) for element in elements):
        raise _NotOnHost
    return elements


def _gather(data: Array, indices: Array, axis: int = 0) -> Array:
    return np.take(data, np.array(_ints(indices), np.int64).reshape(indices.shape), axis)


def _slice(data: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * data.ndim
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for axis, start, end, step in zip(*map(_ints, (axes, starts, ends, steps)), strict=True):
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
    return data[tuple(index)]


def _reshape(data: Array, shape: Array, allowzero: int = 0) -> Array:
    sizes = [data.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(_ints(shape))]
    if min(sizes, default=0) < -1:
        raise _NotOnHost
    return data.reshape(sizes)


def _expand(data: Array, shape: Array) -> Array:
    sizes = np.broadcast_shapes(data.shape, tuple(_ints(shape)))
    if math.prod(sizes) > MAX_FOLDED_ELEMENTS:
        raise _NotOnHost
    return np.broadcast_to(data, sizes)


def _split(count: int, data: Array, split: Any = None, axis: int = 0, num_outputs: int | None = None) -> list[Array]:
    sizes = [data.shape[axis] // count] * count if split is None else _ints(split)
    if len(sizes) != count or num_outputs not in (None, count) or min(sizes) < 0 or sum(sizes) != data.shape[axis]:
        raise _NotOnHost
    return np.split(data, np.cumsum(sizes[:-1], dtype=np.int64), axis)


def _range(*bounds: Array) -> Array:
    """Compute a short Range, which is how the definitions of some operators list their axes."""
    start, limit, delta = _ints([bound.item() for bound in bounds])
    return np.array(range(start, limit, delta)[: MAX_FOLDED_ELEMENTS + 1], dtype=object)


_LAYOUTS: dict[str, Callable[..., Any]] = {
    "Concat": lambda *arrays, axis: np.concatenate(arrays, axis),
    "Expand": _expand,
    "Gather": _gather,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda data, axes=None: np.squeeze(data, None if axes is None else tuple(_ints(axes)) or None),
    "Transpose": lambda data, perm=None: np.transpose(data, perm),
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(_ints(axes))),
}


def truncating_div(dividend: int, divisor: int) -> int:
    return dividend // divisor if dividend * divisor >= 0 else -(-dividend // divisor)


def select(condition: bool, chosen: Any, otherwise: Any) -> Any:
    return chosen if condition else otherwise


def reciprocal(number: float) -> float:
    return 1 / number


def round_to_float32(number: float) -> float:
    """Round a number to float32 in plain arithmetic, which can be traced. floor(10 × 0.7) is 7 only in float32."""
    scale = 2.0 ** (23 - math.floor(math.log2(abs(number) + 1e-300)))
    return round(number * scale) / scale


_ON_ANY: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": operator.abs,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.not_,
    "Where": select,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
}
_ON_INTS: dict[str, Any] = {**_ON_ANY, "Div": truncating_div, "Mod": operator.mod}
_ON_FLOATS: dict[str, Any] = {
    **_ON_ANY,
    "Div": operator.truediv,
    "Sqrt": math.sqrt,
    "Floor": math.floor,
    "Ceil": math.ceil,
    "Round": round,
    "Pow": operator.pow,
    "Reciprocal": reciprocal,
}
_INEXACT = ("Add", "Sub", "Mul", "Div", "Sqrt", "Pow", "Reciprocal")
_REDUCTIONS: dict[str, Any] = {
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
    "ReduceMin": torch.sym_min,
    "ReduceMax": torch.sym_max,
}


def _scalar(ctx: NodeContext, function: Callable[..., Any], *operands: Any) -> Any:
    if function is select and not isinstance(operands[0], fx.Node):
        return select(*operands)
    if function in (torch.sym_min, torch.sym_max):
        if any(isinstance(operand, float) and math.isnan(operand) for operand in operands):
            raise _NotOnHost  # Python's min and max may drop it
        if len(operands) != 2:
            return functools.reduce(functools.partial(_scalar, ctx, function), operands)
    if not any(isinstance(operand, fx.Node) for operand in operands):
        return function(*operands)
    node, guesses = ctx.emit.once(function, *operands), list(map(expected, operands))
    if None not in guesses:
        with contextlib.suppress(ArithmeticError, ValueError):
            node.meta["expected"] = function(*guesses)
    return node


def _product(ctx: NodeContext, elements: Array) -> Any:
    return functools.reduce(functools.partial(_scalar, ctx, operator.mul), elements.flat) if elements.size else 1


def _reduce(
    ctx: NodeContext, function: Any, data: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    """Reduce a list of ints. Any other reduction is left to its handler."""
    whole = not noop_with_empty_axes if axes is None else _ints(axes) in ([0], [-1])
    if not whole or ctx.element_type not in _INTS or data.ndim != 1 or not (data.size or function is operator.mul):
        raise _NotOnHost
    result = _fit(ctx, functools.reduce(functools.partial(_scalar, ctx, function), data) if data.size else 1)
    return [result] if keepdims else result


def _clip(ctx: NodeContext, data: Any, min: Any = None, max: Any = None) -> Any:
    for function, bound in ((torch.sym_max, min), (torch.sym_min, max)):
        if bound is not None:
            limit = np.array(bound, dtype=object).reshape(())
            data = np.frompyfunc(functools.partial(_scalar, ctx, function), 2, 1)(np.array(data, dtype=object), limit)
    return data


def _compute(ctx: NodeContext, op_type: str, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Any:
    arrays = [np.asarray(value.host) for value in inputs]
    source = inputs[0].element_type
    function = (_ON_INTS if source in _INTS else _ON_FLOATS).get(op_type)
    if op_type != "Cast" and (function is None or attributes.get("fmod")):
        raise _NotOnHost

    def compute(*operands: Any) -> Any:
        result = _cast(ctx, operands[0], source) if function is None else _scalar(ctx, function, *operands)
        return _fit(ctx, result)

    return np.frompyfunc(compute, len(arrays), 1)(*arrays)


def _cast(ctx: NodeContext, element: Any, source: int) -> Any:
    if ctx.element_type == TensorProto.BOOL:
        return _scalar(ctx, operator.ne, element, 0)
    if source == TensorProto.BOOL:
        return _scalar(ctx, select, element, 1, 0)
    return _scalar(ctx, torch.sym_int, element) if ctx.element_type in _INTS and source not in _INTS else element


def _fit(ctx: NodeContext, element: Any) -> Any:
    """Narrow a Python int or float to the output's type."""
    kind = ctx.element_type
    if kind == TensorProto.BOOL:
        return element
    if kind in _INTS:
        half = 1 << torch.iinfo(INTEGERS[kind]).bits - 1
        return element if isinstance(element, fx.Node) else (element + half) % (2 * half) - half
    element = _scalar(ctx, torch.sym_float, element)
    if kind == TensorProto.DOUBLE:
        return element
    if isinstance(element, fx.Node):
        return _scalar(ctx, round_to_float32, element) if ctx.node.op_type in _INEXACT else element
    with np.errstate(over="ignore"):
        return float(np.float32(element))
