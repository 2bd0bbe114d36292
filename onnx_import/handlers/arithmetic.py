"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor, fx

import tritonops
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.handlers.reduction import log_softmax_axis
from tritonops.onnx_import.registry import lower, register
from tritonops.onnx_import.tensors import DTYPES, FLOATS, INTEGERS, UNSIGNED, signed_view

# Operators that are one op under another name. Those of the first table also take a Python number.
_WITH_NUMBERS = {
    **{"Add": "add", "Mul": "mul"},
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"},
}
_ON_KERNELS = {
    **{"And": "logical_and", "Or": "logical_or", "Xor": "logical_xor", "Not": "logical_not"},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{"Min": "minimum", "Max": "maximum"},
}
_ON_TORCH = (
    "Acos", "Acosh", "Asin", "Asinh", "Atanh", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Expm1", "Floor",
    "IsNaN", "Log1p", "Neg", "Reciprocal", "Round", "Sin", "Sinh", "Tan",
)  # fmt: skip


def operand(value: Value, beside: Value) -> Any:
    """Pass one element from the host as a number, unless its axes would add to those of `beside`."""
    plain = value.element_type in FLOATS or (
        value.element_type in INTEGERS and value.element_type != TensorProto.UINT64
    )
    if not plain or value.host is None or value.host.size != 1 or value.host.ndim > (beside.rank or 0):
        return value
    return value.host.item()


def _operands(a: Value, b: Value) -> tuple[Any, Any]:
    """Return two operands of which at most one is a number, so that the other gives the result its type."""
    second = operand(b, a)
    return operand(a, b) if second is b else a, second


def _with_numbers(ctx: NodeContext, a: Value, b: Value) -> fx.Node:
    name = _WITH_NUMBERS[ctx.node.op_type]
    return ctx.call(getattr(tritonops, name), *(_operands(a, b) if name in ("add", "mul") else (a, operand(b, a))))


def _on_kernels(ctx: NodeContext, *inputs: Value) -> fx.Node | Value:
    if len(inputs) == 1 and ctx.node.op_type in ("Min", "Max"):
        return inputs[0]
    return ctx.call(getattr(tritonops, _ON_KERNELS[ctx.node.op_type]), *inputs)


def _on_torch(ctx: NodeContext, x: Value) -> fx.Node:
    return ctx.call(getattr(torch, ctx.node.op_type.lower()), x)


for _op_type in _WITH_NUMBERS:
    lower(_op_type, place="kernels")(_with_numbers)
for _op_type in _ON_KERNELS:
    lower(_op_type, place="kernels")(_on_kernels)
for _op_type in _ON_TORCH:
    lower(_op_type)(_on_torch)


def _operands_of(value: Value, *functions: Any) -> tuple[Any, ...]:
    """Return the arguments of the call that gives `value`, if that is a plain call of one of `functions`."""
    node = value.node
    return node.args if node is not None and node.target in functions and not node.kwargs else ()


def _is_computed(operand: Any) -> bool:
    """Whether an argument is a tensor, and no number or constant from the host."""
    return isinstance(operand, fx.Node) and "onnx_value" in operand.meta and operand.meta["onnx_value"].host is None


def _replaced(ctx: NodeContext, x: Any, condition: Any, number: float) -> fx.Node:
    return ctx.call(tritonops.where, condition, number, x)


def _root(ctx: NodeContext, function: Any, x: Value, *exponent: float) -> fx.Node:
    """Take a root whose gradient at 0 is 0, as is that of the norms and magnitudes for which exporters write it."""
    floors = _operands_of(x, tritonops.add) or _operands_of(x, tritonops.clamp)[:2]
    if x.element_type not in FLOATS or any(isinstance(each, float) and each > 0 for each in floors):
        return ctx.call(function, x, *exponent)
    is_zero = ctx.call(tritonops.eq, x, 0.0)
    return _replaced(ctx, ctx.call(function, _replaced(ctx, x, is_zero, 1.0), *exponent), is_zero, 0.0)


@lower("Sqrt")
def sqrt(ctx: NodeContext, x: Value) -> fx.Node:
    return _root(ctx, torch.sqrt, x)


@lower("Log")
def log(ctx: NodeContext, x: Value) -> fx.Node:
    """Take the logarithm. That of a Sigmoid is how exporters write `logsigmoid`, which never underflows."""
    if operands := _operands_of(x, tritonops.sigmoid):
        return ctx.call(F.logsigmoid, *operands)
    return ctx.call(torch.log, x)


@lower("Where", place="kernels")
def where(ctx: NodeContext, condition: Value, chosen: Value, otherwise: Value) -> fx.Node:
    """Choose between two values.

    A quotient or logarithm is not taken of 0 where it is not chosen, since its gradient would be NaN even there.
    """

    def guarded(branch: Value, is_first: bool) -> Value | fx.Node:
        operands = _operands_of(branch, tritonops.div, torch.log, torch.reciprocal)
        if branch.node is None or not operands or not _is_computed(last := operands[-1]):
            return branch
        safe = ctx.call(tritonops.where, condition, *((last, 1.0) if is_first else (1.0, last)))
        return ctx.call(branch.node.target, *operands[:-1], safe)  # type: ignore[arg-type]

    return ctx.call(tritonops.where, condition, guarded(chosen, True), guarded(otherwise, False))


@lower("Atan")
def atan(ctx: NodeContext, x: Value) -> fx.Node:
    """Take the arc tangent. That of a quotient is how exporters write `atan2`."""
    operands = _operands_of(x, tritonops.div)
    if operands and all(map(_is_computed, operands)):
        return ctx.call(atan_of_quotient, *operands)
    return ctx.call(torch.atan, x)


def atan_of_quotient(y: Tensor, x: Tensor) -> Tensor:
    """Compute `atan(y / x)` with the gradient of `atan2`, which is finite where `x` is 0."""
    angle = torch.atan(y.detach() / x.detach())
    if not (torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)):
        return angle
    origin = (x == 0) & (y == 0)
    turn = torch.atan2(torch.where(origin, 0, y), torch.where(origin, 1, x))
    return angle + (turn - turn.detach())


@lower("Abs")
def abs_(ctx: NodeContext, x: Value) -> fx.Node | Value:
    return x if DTYPES.get(x.element_type) in UNSIGNED else ctx.call(torch.abs, x)


@lower("Sub", place="kernels")
def sub(ctx: NodeContext, a: Value, b: Value) -> fx.Node:
    if (axis := log_softmax_axis(a.node, b.node)) is not None:
        return ctx.call(tritonops.log_softmax, a, axis)
    return ctx.call(tritonops.sub, *_operands(a, b))


@lower("Div", place="kernels")
def div(ctx: NodeContext, a: Value, b: Value) -> fx.Node:
    element_type = a.element_type or b.element_type
    if not element_type:
        return ctx.call(div_by_dtype, a, b)
    return ctx.call(tritonops.div, *_operands(a, b), **({"rounding_mode": "trunc"} if element_type in INTEGERS else {}))


def div_by_dtype(a: Tensor, b: Tensor) -> Tensor:
    return tritonops.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@lower("Mod", place="kernels")
def mod(ctx: NodeContext, a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> fx.Node:
    return ctx.call(tritonops.fmod if fmod else tritonops.remainder, a, operand(b, a))


@lower("Pow", place="kernels")
def pow_(ctx: NodeContext, base: Value, exponent: Value) -> fx.Node:
    """Raise `base` to a power. The result has the base's type, whatever the exponent's."""
    number = operand(exponent, base)
    if base.element_type in FLOATS and isinstance(number, float) and 0 < number < 1:
        return _root(ctx, tritonops.pow, base, number)
    if base.element_type in FLOATS and (number is not exponent or exponent.element_type == base.element_type):
        return ctx.call(tritonops.pow, base, number)
    return ctx.call(mixed_pow, base, exponent)


def mixed_pow(base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype == exponent.dtype:
        return tritonops.pow(base, exponent)
    wide = torch.float64 if base.is_floating_point() or exponent.is_floating_point() else torch.int64
    power = tritonops.pow(base.to(wide), exponent.to(wide))
    if exponent.is_floating_point() and not base.is_floating_point():
        # A GPU's power may fall one bit short of a whole number, which the cast would then truncate.
        power = torch.where((exponent >= 0) & (exponent == exponent.round()), power.round(), power)
    return power.to(base.dtype)


@lower("Sum", place="kernels")
def sum_(ctx: NodeContext, *inputs: Value) -> Any:
    return functools.reduce(functools.partial(ctx.call, tritonops.add), inputs)  # type: ignore[arg-type]


@lower("Mean", place="kernels")
def mean(ctx: NodeContext, *inputs: Value) -> fx.Node:
    return ctx.call(tritonops.div, sum_(ctx, *inputs), len(inputs))


@lower("Clip", place="kernels")
def clip(ctx: NodeContext, x: Value, min: Any = None, max: Any = None) -> fx.Node | Value:
    """Clamp `x`. The bounds are attributes before opset 11, and inputs since."""
    numbers = [operand(bound, x) if isinstance(bound, Value) else bound for bound in (min, max)]
    if numbers == [None, None]:
        return x
    if numbers == [0, 6] and x.element_type in FLOATS:
        return ctx.call(tritonops.relu6, x)
    return ctx.call(tritonops.clamp, x, *((min, max) if any(isinstance(n, Value) for n in numbers) else numbers))


@register("Sign")
def sign(x: Tensor) -> Tensor:
    return x.bool().to(x.dtype) if x.dtype in UNSIGNED else torch.where(x != x, x, torch.sign(x))


@register("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = x.float() if x.element_size() == 1 else x
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


@register("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    """Shift the bits of signed views, as torch hardly has the unsigned types.

    It already gives ONNX's result for too long a shift.
    """
    bits, distance = signed_view(x), signed_view(y)
    if direction == "LEFT":
        return (bits << distance).view(x.dtype)
    if x.dtype.is_signed:
        return bits >> distance
    # The first step of the shift clears the sign bit, which further steps then do not spread.
    halved = (bits >> 1) & torch.iinfo(bits.dtype).max
    return torch.where(distance == 0, bits, halved >> (distance - 1)).view(x.dtype)
