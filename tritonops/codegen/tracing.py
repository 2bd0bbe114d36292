"""From a user's Python function to an expression."""

from __future__ import annotations

import builtins
import dataclasses
import dis
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tritonops.codegen.builder import Builder, FusionError, Value, View
from tritonops.codegen.expression import INPUTS, Node

# The expression's text; whether the function gave a "tensor", a "tuple" or a "list"; if it needs a seed; its views.
Traced = tuple[str, str, bool, tuple[View, ...]]


_PLAIN = (int, float, str, bool, type(None), torch.dtype)
_LIBRARIES = ("torch", "tritonops", "math", "_operator", "builtins")


class _Opaque(Exception):
    pass


def is_ours(function: Callable[..., Any]) -> bool:
    """The library's own functions read nothing that changes."""
    return _package_of(function) == "tritonops"


def _package_of(value: Any) -> str:
    """Where a function or a class was written; `functools.wraps` does not change that. Empty for other objects."""
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__", "").partition(".")[0]
    return str(value.__module__).partition(".")[0] if isinstance(value, (types.BuiltinFunctionType, type)) else ""


def outside_state(function: Callable[..., Any], constants: Sequence[Any]) -> Hashable | None:
    """All that a trace depends on besides its signature, or None if only another trace can tell.

    That is so if the function reads more than plain values, by their names and attributes, and calls of the like.
    """
    try:
        return () if is_ours(function) else _state((function, *constants), ())
    except (_Opaque, AttributeError, LookupError, ValueError):  # the last three: a name that is not bound yet
        return None


def _state(value: Any, callers: tuple[Any, ...]) -> Hashable:
    if type(value) in _PLAIN:
        return repr(value)  # which tells 1 from 1.0 and 0.0 from -0.0
    if type(value) is tuple:
        return tuple([_state(item, callers) for item in value])
    if _package_of(value) in _LIBRARIES and not value.__name__.startswith(("is_", "get_", "globals", "eval")):
        return value
    value = getattr(value, "_fused_function", value)
    if not isinstance(value, types.FunctionType) or value in callers:
        raise _Opaque
    code, read = value.__code__, [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    cells = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
    for name, *attributes in _names_read(code, code.co_freevars):
        scope = value.__globals__ if name in value.__globals__ else vars(builtins)
        read.append(functools.reduce(getattr, attributes, cells[name].cell_contents if name in cells else scope[name]))
    return code, _state(tuple(read), (*callers, value))


@functools.lru_cache(1024)
def _names_read(code: types.CodeType, free: tuple[str, ...]) -> list[list[str]]:
    """Each global or `free` variable that the code reads, with the attributes that it goes on to read."""
    paths: list[list[str]] = []
    path = None
    for step in dis.get_instructions(code):
        if step.opname in ("IMPORT_NAME", "STORE_GLOBAL"):
            raise _Opaque
        if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in free):
            paths.append(path := [step.argval])
        elif path and step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target:
            path.append(step.argval)
        else:
            path = None
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return paths + [path for each in inner for path in _names_read(each, free)]


def trace(function: Callable[..., Any], signature: Sequence[tuple[Any, ...]], keywords: Sequence[str]) -> Traced:
    """Each entry of `signature` is ("tensor", dtype, rank), ("number", dtype) or ("constant", value).

    The last ones are passed as `keywords`. The expression's operands are the tensors, the views, the seed if it needs
    one, and the numbers.
    """
    tensors, numbers = ([place for place, entry in enumerate(signature) if entry[0] == kind] for kind in INPUTS)
    name = getattr(function, "__name__", "<lambda>")
    builder = Builder("fused" if name == "<lambda>" else name, seed_position=len(tensors))
    arguments = [entry[-1] for entry in signature]
    for position, place in enumerate(tensors):
        arguments[place] = builder.tensor(position, *signature[place][1:])
        builder.origins[arguments[place].index] = ("tensor", position)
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
    expression = builder.finish([builder.lift(result) for result in results])
    used = {node.attribute for node in expression.nodes if node.op == "tensor"}
    is_random = builder.seed_position in used
    views = {position: view for (view, _), position in builder.views.items() if position in used}
    order = [*range(len(tensors)), *views, *[len(tensors)] * is_random]

    def renumbered(node: Node) -> Node:
        if node.op == "number":
            return node._replace(attribute=node.attribute + len(order) - len(tensors))
        return node._replace(attribute=order.index(node.attribute)) if node.op == "tensor" else node

    expression = dataclasses.replace(expression, nodes=tuple(map(renumbered, expression.nodes)))
    return expression.text, form, is_random, tuple(views.values())
