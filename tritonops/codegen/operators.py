"""Python's operators, on values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tritonops.codegen.builder import FusionError, Value, call
from tritonops.codegen.functions import to, where
from tritonops.codegen.primitives import COMPARISONS
from tritonops.errors import ArgumentError

_OPERATORS = {
    **{"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"pow": "pow", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{
        "matmul": "matmul",
        "lshift": "bitwise_left_shift",
        "rshift": "bitwise_right_shift",
    },  # matmul, to be refused by name
}


def _operator(name: str, reflected: bool = False) -> Callable[..., Value]:
    return lambda *operands: call(name, *(operands[::-1] if reflected else operands))


def _augmented(name: str) -> Callable[..., Value]:
    """`y += x` changes the value for every name that it has, as it would a tensor."""

    def augmented(target: Value, other: Any) -> Value:
        result = call(name, target, other)
        if target.is_number:
            return result
        if target.is_shared or result.ndim != target.ndim:
            raise FusionError(f"fuse: cannot fuse an in-place {name} that changes an argument, a view or a rank")
        if not torch.can_cast(result.dtype, target.dtype):
            raise ArgumentError(f"{name}: the result type {result.dtype} can't be cast to {target.dtype}")
        vars(target).update(vars(to(result, target.dtype)))
        return target

    return augmented


for _special, _name in _OPERATORS.items():
    setattr(Value, f"__i{_special}__", _augmented(_name))
    setattr(Value, f"__{_special}__", _operator(_name))
    setattr(Value, f"__r{_special}__", _operator(_name, reflected=True))
for _special, _name in {
    **{name: name for name in (*COMPARISONS, "neg", "abs")},
    **{"pos": "positive", "invert": "bitwise_not", "setitem": "setitem"},
}.items():
    setattr(Value, f"__{_special}__", _operator(_name))
Value.where = lambda self, condition, other: where(condition, self, other)  # type: ignore[attr-defined]
