"""How the installed PyTorch shares a gradient among the operands of `clamp` and its kin, where they tie or are NaN.

Its releases differ in this, and a number as a bound differs from a tensor. So PyTorch is asked.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tritonops.codegen.builder import Value
from tritonops.codegen.functions import where

_RELATIONS = (operator.lt, operator.eq, operator.gt)

# Which operands are NaN, and then for each pair of them the one of `_RELATIONS` that holds, or None.
Order = tuple[tuple[bool, ...], tuple[Any, ...]]


def _order_of(point: Sequence[float]) -> Order:
    pairs = itertools.combinations(point, 2)
    relations = tuple(next((holds for holds in _RELATIONS if holds(*pair)), None) for pair in pairs)
    return tuple(map(math.isnan, point)), relations


def _measured(name: str, count: int, tensors: int) -> dict[Order, tuple[float, ...]]:
    shares = {}
    for point in itertools.product((0.0, 1.0, 2.0, math.nan), repeat=count):
        leaves = [torch.tensor(value, device="cpu", requires_grad=True) for value in point[:tensors]]
        grads = torch.autograd.grad(getattr(torch, name)(*leaves, *point[tensors:]), leaves)
        shares[_order_of(point)] = tuple(map(float, grads))
    return shares


@functools.cache
def shares_of(name: str, count: int, tensors: int) -> dict[Order, tuple[float, ...]]:
    """For each order of `count` operands, the shares of the first `tensors` of them. The others are numbers."""
    with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes, hooks or transforms
        return thread.submit(_measured, name, count, tensors).result()


def share_at_a_tie(name: str, tensors: int) -> float:
    """What the first of two equal operands gets."""
    return shares_of(name, 2, tensors)[_order_of((0.0, 0.0))][0]


def _is_number(value: Value) -> bool:
    node, builder = value.node, value.builder
    sources = (Value(builder, index, False) for index in node.args)
    return node.op == "count" or (node.op != "tensor" and all(map(_is_number, sources)))


def _are_in(order: Order, operands: Sequence[Any]) -> Any:
    nans, relations = order
    pairs = zip(relations, itertools.combinations(operands, 2), strict=True)
    tests = [holds(*pair) for holds, pair in pairs if holds]
    if any(nans):
        tests += [x != x if is_nan else x == x for x, is_nan in zip(operands, nans, strict=True)]
    return functools.reduce(operator.and_, tests)


def shared_as_in_pytorch(name: str, gradient: Value, *operands: Value) -> list[Value]:
    """The gradient of each operand of `torch.<name>`, which gives one of them as its result."""
    tensors = 1 if name.startswith("clamp") and all(map(_is_number, operands[1:])) else len(operands)
    table, parts = shares_of(name, len(operands), tensors), []
    for place in range(tensors):
        part: Any = 0
        for share in sorted({shares[place] for shares in table.values()} - {0}):
            tests = [_are_in(order, operands) for order, shares in table.items() if shares[place] == share]
            part = where(functools.reduce(operator.or_, tests), gradient if share == 1 else gradient * share, part)
        parts.append(part)
    return parts
