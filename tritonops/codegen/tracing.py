"""From a user's Python function to an expression."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritonops.codegen.builder import Builder, FusionError, Value
from tritonops.codegen.expression import INPUTS

# The expression's text; whether the function gave a "tensor", a "tuple" or a "list"; and whether it needs a seed.
Traced = tuple[str, str, bool]


def captured(function: Callable[..., Any]) -> tuple[str, ...]:
    """The plain values that a function reads from its closure and its globals. A trace is stale once they change."""
    if not isinstance(function, types.FunctionType):
        return ()
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += map(function.__globals__.get, function.__code__.co_names)
    return tuple([repr(value) for value in values if isinstance(value, (int, float, str, torch.dtype))])


def trace(function: Callable[..., Any], signature: Sequence[tuple[Any, ...]], keywords: Sequence[str]) -> Traced:
    """Each entry of `signature` is ("tensor", dtype, rank), ("number", dtype) or ("constant", value).

    The last ones are passed as `keywords`. The expression's operands are the tensors, the seed if it needs one, and
    the numbers.
    """
    tensors, numbers = ([place for place, entry in enumerate(signature) if entry[0] == kind] for kind in INPUTS)
    name = getattr(function, "__name__", "<lambda>")
    builder = Builder("fused" if name == "<lambda>" else name, seed_position=len(tensors))
    arguments = [entry[-1] for entry in signature]
    for position, place in enumerate(tensors):
        arguments[place] = builder.tensor(position, *signature[place][1:])
    for position, place in enumerate(numbers, len(tensors)):
        arguments[place] = builder.number(position, signature[place][1])
    positional = len(arguments) - len(keywords)
    returned = function(*arguments[:positional], **dict(zip(keywords, arguments[positional:], strict=True)))

    form = "list" if isinstance(returned, list) else "tuple" if isinstance(returned, tuple) else "tensor"
    results = [returned] if form == "tensor" else list(returned)
    if not results or not all(isinstance(result, Value) and not result.is_number for result in results):
        raise FusionError(
            f"fuse: {builder.name} must return a tensor computed from its arguments, or a tuple or list of such, "
            f"got {type(returned).__name__}"
        )
    expression = builder.finish([builder.lift(result) for result in results], shared_axes=True)
    if is_random := any(node.op == "uniform" for node in expression.nodes):
        nodes = (n._replace(attribute=n.attribute + 1) if n.op == "number" else n for n in expression.nodes)
        expression = dataclasses.replace(expression, nodes=tuple(nodes))
    return expression.text, form, is_random
