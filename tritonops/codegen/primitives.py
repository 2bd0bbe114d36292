"""The elementwise ops of an expression: for each, a promotion rule and a line of Triton.

Their derivatives are in `derivatives`, and their PyTorch equivalents in `reference.expressions`.
`activations` adds its own.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch


class Promotion(enum.Enum):
    """What the operands are converted to. All start from PyTorch's `result_type`."""

    ARITHMETIC = enum.auto()  # as it is; beside a half tensor, a number keeps float32's precision
    FLOATING = enum.auto()  # the same, but integers become the default float type
    ORDERING = enum.auto()  # as it is, and numbers are rounded to it
    PREDICATE = enum.auto()  # the same, and the result is bool


class Primitive(NamedTuple):
    """Code for each kind of operand, with {0}, {1}, ... for the operands. None refuses that kind."""

    promotion: Promotion
    floating: str | None
    integer: str | None = None
    boolean: str | None = None

    def code(self, dtype: torch.dtype) -> str | None:
        return self.floating if dtype.is_floating_point else self.boolean if dtype == torch.bool else self.integer


def _any_type(promotion: Promotion, code: str) -> Primitive:
    return Primitive(promotion, code, code, code)


def _numeric(code: str, promotion: Promotion = Promotion.ARITHMETIC) -> Primitive:
    return Primitive(promotion, code, code)


def _bitwise(code: str) -> Primitive:
    return Primitive(Promotion.ARITHMETIC, None, code, code)


LIBDEVICE = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "rsqrt", "erf", "erfc", "erfinv"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
)
_BRANCHING = ("sin", "cos", "tan", "pow", "erfinv", "atan2", "fmod", "remainder", "floor_divide")
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LEAST, _GREATEST = "arithmetic.minimum({0}, {1})", "arithmetic.maximum({0}, {1})"

PRIMITIVES = {
    "add": Primitive(Promotion.ARITHMETIC, "{0} + {1}", "arithmetic.wrapping_add({0}, {1})", "{0} | {1}"),
    "sub": Primitive(Promotion.ARITHMETIC, "{0} - {1}", "arithmetic.wrapping_sub({0}, {1})"),
    "mul": Primitive(Promotion.ARITHMETIC, "{0} * {1}", "arithmetic.wrapping_mul({0}, {1})", "{0} & {1}"),
    "div": Primitive(Promotion.FLOATING, "arithmetic.true_divide({0}, {1})"),
    "trunc_divide": _numeric("arithmetic.trunc_divide({0}, {1})"),
    "floor_divide": _numeric("arithmetic.floor_divide({0}, {1})"),
    "fmod": _numeric("arithmetic.fmod({0}, {1})", Promotion.ORDERING),
    "remainder": _numeric("arithmetic.remainder({0}, {1})", Promotion.ORDERING),
    "pow": Primitive(Promotion.ARITHMETIC, "libdevice.pow({0}, {1})", "arithmetic.integer_power({0}, {1})"),
    "neg": Primitive(Promotion.ARITHMETIC, "{0} * -1.0", "arithmetic.wrapping_neg({0})"),  # Triton 3.6's -0.0 is 0.0
    "abs": _numeric("tl.abs({0})"),
    "sign": Primitive(Promotion.ARITHMETIC, "arithmetic.sign({0})", "arithmetic.sign({0})", "{0}"),
    "floor": Primitive(Promotion.ARITHMETIC, "tl.floor({0})", "{0}"),
    "ceil": Primitive(Promotion.ARITHMETIC, "tl.ceil({0})", "{0}"),
    "trunc": Primitive(Promotion.ARITHMETIC, "libdevice.trunc({0})", "{0}"),
    "round": Primitive(Promotion.ARITHMETIC, "libdevice.nearbyint({0})", "{0}"),
    "sqrt": Primitive(Promotion.FLOATING, "arithmetic.square_root({0})"),
    "atan2": Primitive(Promotion.FLOATING, "libdevice.atan2({0}, {1})"),
    "logit": Primitive(Promotion.FLOATING, "libdevice.log(arithmetic.true_divide({0}, 1 - {0}))"),
    "logaddexp": Primitive(  # two equal infinities must not be subtracted
        Promotion.FLOATING,
        _GREATEST + " + libdevice.log1p(libdevice.exp(tl.where({0} == {1}, 0, -tl.abs({0} - {1}))))",
    ),
    "lerp": Primitive(  # from the nearer end, so that both ends are exact
        Promotion.FLOATING, "tl.where(tl.abs({2}) < 0.5, {0} + {2} * ({1} - {0}), {1} - (1 - {2}) * ({1} - {0}))"
    ),
    "hardsigmoid": Primitive(Promotion.FLOATING, "activations.clamp_0_6({0} + 3) * (1 / 6)"),
    "hypot": Primitive(Promotion.FLOATING, "libdevice.hypot({0}, {1})"),
    "copysign": Primitive(Promotion.FLOATING, "libdevice.copysign({0}, {1})"),
    **{name: Primitive(Promotion.FLOATING, f"libdevice.{name}({{0}})") for name in LIBDEVICE},
    **{name: _any_type(Promotion.PREDICATE, f"{{0}} {symbol} {{1}}") for name, symbol in COMPARISONS.items()},
    "bitwise_and": _bitwise("{0} & {1}"),
    "bitwise_or": _bitwise("{0} | {1}"),
    "bitwise_xor": _bitwise("{0} ^ {1}"),
    "bitwise_not": _bitwise("arithmetic.invert({0})"),
    "bitwise_left_shift": Primitive(Promotion.ARITHMETIC, None, "arithmetic.shift_left({0}, {1})"),
    "bitwise_right_shift": Primitive(Promotion.ARITHMETIC, None, "arithmetic.shift_right({0}, {1})"),
    "minimum": Primitive(Promotion.ORDERING, _LEAST, _LEAST, "{0} & {1}"),
    "maximum": Primitive(Promotion.ORDERING, _GREATEST, _GREATEST, "{0} | {1}"),
    "fmin": _any_type(Promotion.ORDERING, "tl.where(({0} <= {1}) | ({1} != {1}), {0}, {1})"),
    "fmax": _any_type(Promotion.ORDERING, "tl.where(({0} >= {1}) | ({1} != {1}), {0}, {1})"),
    "clamp_min": _numeric(_GREATEST, Promotion.ORDERING),
    "clamp_max": _numeric(_LEAST, Promotion.ORDERING),
    "clamp": _numeric("arithmetic.minimum(arithmetic.maximum({0}, {1}), {2})", Promotion.ORDERING),
    "where": _any_type(Promotion.ORDERING, "tl.where({0}, {1}, {2})"),  # the condition is not promoted
    "prelu": Primitive(
        Promotion.ARITHMETIC,
        "tl.where({0} > 0, {0}, {0} * {1})",
        "tl.where({0} > 0, {0}, arithmetic.wrapping_mul({0}, {1}))",
    ),
    "detach": _any_type(Promotion.ARITHMETIC, "{0}"),
    # These two are never promoted. {dtype} and {attribute} are the node's.
    "uniform": _any_type(Promotion.ARITHMETIC, "randomness.uniform({0}, {1}, {attribute})"),
    "stochastic_round": _any_type(Promotion.ARITHMETIC, "randomness.round_by_chance({0}, {1}, {dtype})"),
}


def is_long(op: str, dtype: torch.dtype) -> bool:
    """Whether its code is some hundred instructions with branches, which the compiler repeats for each element."""
    code = PRIMITIVES[op].code(dtype) if op in PRIMITIVES and dtype.is_floating_point else None
    return bool(code) and (op in _BRANCHING or (dtype == torch.float64 and op in (*LIBDEVICE, "logit", "logaddexp")))
