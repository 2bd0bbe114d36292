"""The random ops, on values. `seed` is an int64 tensor without axes, and an element's bits follow from its place."""

from __future__ import annotations

import math
from typing import Any

import torch

from tritonops.codegen.builder import FusionError, UnsupportedTypeError, Value
from tritonops.codegen.expression import HALVES
from tritonops.codegen.functions import fusable, to, where
from tritonops.errors import ArgumentError


def _chance(seed: Value, like: Value) -> Any:
    """Uniform in [0, 1), in steps of 2^-24, and independent of every other draw in the expression."""
    builder = seed.builder
    stream = sum(node.op == "uniform" for node in builder.nodes)
    return builder.derive("uniform", [seed, builder.index(like)], torch.float32, stream)


def _fine_chance(seed: Value, like: Value) -> Any:
    """As `_chance`, in steps of 2^-48 for float64."""
    coarse = _chance(seed, like)
    return coarse.double() + _chance(seed, like).double() * 2**-24 if like.dtype == torch.float64 else coarse


def _floating(op: str, input: Value) -> Any:
    if not input.dtype.is_floating_point:
        raise UnsupportedTypeError(f"{op}: needs a floating-point dtype, got {input.dtype}")
    return input


def keep_mask(input: Value, seed: Value, p: Any) -> Value:
    return _chance(seed, input) >= p


def drop(input: Value, seed: Value, p: Any, scale: Any) -> Value:
    return _floating("dropout", input) * keep_mask(input, seed, p) * scale


def draw_uniform(like: Value, seed: Value, low: Any, high: Any) -> Value:
    low, high = (to(bound, _floating("uniform", like).dtype) for bound in (low, high))
    value = to(low + _fine_chance(seed, like) * (high - low), like.dtype)
    return where(value == high, low, value)  # rounding can reach the open end


def draw_normal(like: Value, seed: Value, mean: Any, std: Any) -> Value:
    """Box and Muller's transform."""
    radius = (-2 * (1 - _fine_chance(seed, _floating("normal", like))).log()).sqrt()
    return to(mean + std * (radius * (2 * math.pi * _fine_chance(seed, like)).cos()), like.dtype)


def binarized(input: Any, seed: Value | None = None) -> Value:
    threshold = 0 if seed is None else 2 * _chance(seed, input) - 1
    positive = input >= threshold if seed is None else input > threshold
    signs = where(positive, 1, where(_floating("binarize", input).isnan(), input, -1))
    return input.builder.derive("straight_through", [signs, where(input.abs() <= 1, input, 0)], input.dtype)


def rounded_by_chance(input: Value, seed: Value, dtype: torch.dtype) -> Value:
    if dtype not in HALVES:
        raise ArgumentError(f"stochastic_round: dtype must be torch.float16 or torch.bfloat16, got {dtype}")
    return input.builder.derive("stochastic_round", [_floating("stochastic_round", input), _chance(seed, input)], dtype)


def seed_of(op: str, input: Value, generator: torch.Generator | None = None) -> Value:
    """The seed that a fused function draws at each call."""
    if generator is not None:
        raise FusionError(f"fuse: cannot fuse {op} with a generator; a fused function follows torch.manual_seed")
    if input.builder.seed_position is None:
        raise FusionError(f"{input.builder.name}: cannot fuse {op} into an expression that has no seed")
    return input.builder.tensor(input.builder.seed_position, torch.int64, 0)


def check_probability(op: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ArgumentError(f"{op}: the probability p has to be between 0 and 1, but got {p}")


@fusable
def dropout(input: Value, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Value:
    if inplace:
        raise FusionError("fuse: cannot fuse dropout with inplace=True")
    if not isinstance(p, Value):
        check_probability("dropout", p)
    p = input.builder.lift(p)
    return drop(input, seed_of("dropout", input), p, where(p < 1, 1 / (1 - p), 0)) if training else input
