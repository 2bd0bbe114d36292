"""Slices, chunks and other views, on values.

A view of an argument is taken on the host at each call, and becomes an operand of its own. Of any other value, only
the order of the axes can change. Chunks are special, since their gradients are written straight into one tensor.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tritonops.codegen.builder import FUNCTIONS, FusionError, Value, View
from tritonops.codegen.expression import CONVERSIONS, Node
from tritonops.codegen.functions import aliased
from tritonops.codegen.primitives import PRIMITIVES
from tritonops.errors import ArgumentError

# The functions of this file that only move values.
VIEWS: set[str] = set()

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "floor_divide": operator.floordiv}


def _view(function: Callable[..., Any]) -> Callable[..., Any]:
    FUNCTIONS[function.__name__] = function
    VIEWS.add(function.__name__)
    return function


def taken(view: Any, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
    """Return what a `View`, or one of its arguments, is in a call with these tensors and numbers."""
    if not isinstance(view, tuple):
        return view
    op, args = view[0], [taken(arg, tensors, numbers) for arg in view[1:]]
    if op in ("tensor", "number"):
        return (tensors if op == "tensor" else numbers)[args[0]]
    if op in ("tuple", "slice", "..."):
        return tuple(args) if op == "tuple" else slice(*args) if op == "slice" else ...
    if op == "getitem":
        return args[0][args[1]]
    return _ARITHMETIC[op](*args) if op in _ARITHMETIC else getattr(args[0], op)(*args[1:])


def _recipe(op: str, argument: Any) -> Any:
    """Write an argument of the view `op` in the form that `taken` reads."""
    if isinstance(argument, (tuple, list)):
        return "tuple", *(_recipe(op, item) for item in argument)
    if isinstance(argument, slice):
        return "slice", *(_recipe(op, end) for end in (argument.start, argument.stop, argument.step))
    if argument is None or argument is ... or type(argument) is int:
        return ("...",) if argument is ... else argument
    if isinstance(argument, Value) and argument.is_number and not argument.dtype.is_floating_point:
        node, builder = argument.node, argument.builder
        args = [Value(builder, arg, is_number=True) for arg in node.args]
        if node.op in ("constant", "number"):
            return node.attribute if node.op == "constant" else ("number", node.attribute - builder.seed_position)
        if node.op == "count":
            sizes: list[Any] = [("size", _origin(op, args[0]), dim) for dim in node.attribute]
            return functools.reduce(lambda a, b: ("mul", a, b), sizes or [1])
        if node.op in (*_ARITHMETIC, "neg"):
            return ("sub", 0, _recipe(op, args[0])) if node.op == "neg" else (node.op, *_recipe(op, args)[1:])
    raise FusionError(f"fuse: cannot fuse {op} by anything but integers, and sizes of the function's arguments")


def _origin(op: str, input: Value) -> View:
    if input.index not in input.builder.origins:
        raise FusionError(f"fuse: cannot fuse {op} of a computed value; take it of the function's arguments")
    return input.builder.origins[input.index]


def _on_the_host(op: str, input: Value, rank: int, *args: Any) -> Value:
    name = "slicing" if op == "getitem" else op
    return input.builder.view((op, _origin(name, input), *(_recipe(name, arg) for arg in args)), input.dtype, rank)


def _dim(op: str, dim: int, rank: int) -> int:
    if not -max(rank, 1) <= operator.index(dim) < max(rank, 1):
        raise IndexError(f"{op}: dim must be from {-rank} to {rank - 1}, got {dim}")
    return dim % max(rank, 1)


def _listed(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(items[0]) if len(items) == 1 and isinstance(items[0], (tuple, list)) else items


@_view
def getitem(input: Value, key: Any) -> Value:
    entries = key if isinstance(key, tuple) else (key,)
    kept = [entry for entry in entries if entry is not None and entry is not Ellipsis]
    if len(kept) > input.ndim:
        raise IndexError(f"getitem: too many indices for a tensor of rank {input.ndim}")
    ends = [(each.start, each.stop, each.step) if isinstance(each, slice) else (each,) for each in kept]
    if any(end is not None for some in ends for end in some):
        rank = input.ndim + sum(entry is None for entry in entries) - sum(len(some) == 1 for some in ends)
        return _on_the_host("getitem", input, rank, entries)
    spelled = [
        new for entry in entries for new in ([False] * (input.ndim - len(kept)) if entry is ... else [not entry])
    ]
    return aliased(input, input.builder.unsqueeze(input, tuple(dim for dim, new in enumerate(spelled) if new)))


@_view
def permute(input: Value, *order: Any, dims: Any = None) -> Value:
    order = tuple(_dim("permute", dim, input.ndim) for dim in (_listed(order) if dims is None else dims))
    if sorted(order) != list(range(input.ndim)):
        raise ArgumentError(f"permute: dims must name each of the {input.ndim} axes once, got {order}")
    if input.index in input.builder.origins:  # as an operand it has axes of its own, which `x + x.T` needs
        return _on_the_host("permute", input, input.ndim, order)
    return aliased(input, input.builder.derive("permute", [input], input.dtype, order))


@_view
def transpose(input: Value, dim0: int, dim1: int) -> Value:
    a, b = (_dim("transpose", dim, input.ndim) for dim in (dim0, dim1))
    return permute(input, [{a: b, b: a}.get(dim, dim) for dim in range(input.ndim)])


@_view
def t(input: Value) -> Value:
    if input.ndim > 2:
        raise ArgumentError(f"t: input must have at most 2 axes, got {input.ndim}")
    return transpose(input, 0, -1)


@_view
def movedim(input: Value, source: int, destination: int) -> Value:
    order = list(range(input.ndim))
    order.insert(_dim("movedim", destination, input.ndim), order.pop(_dim("movedim", source, input.ndim)))
    return permute(input, order)


@_view
def narrow(input: Value, dim: int, start: Any, length: Any) -> Value:
    return _on_the_host("narrow", input, input.ndim, dim, start, length)


@_view
def select(input: Value, dim: int, index: Any) -> Value:
    return _on_the_host("select", input, input.ndim - 1, dim, index)


@_view
def view(input: Value, *shape: Any) -> Value:
    return _on_the_host("view", input, len(_listed(shape)), _listed(shape))


@_view
def reshape(input: Value, *shape: Any) -> Value:
    return _on_the_host("reshape", input, len(_listed(shape)), _listed(shape))


@_view
def flatten(input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    first, last = (_dim("flatten", dim, input.ndim) for dim in (start_dim, end_dim))
    return _on_the_host("flatten", input, max(input.ndim - last + first, 1), first, last)


@_view
def unflatten(input: Value, dim: int, sizes: Sequence[Any]) -> Value:
    return _on_the_host("unflatten", input, input.ndim + len(sizes) - 1, dim, sizes)


@_view
def split(tensor: Value, split_size_or_sections: Any, dim: int = 0) -> tuple[Value, ...]:
    if not isinstance(split_size_or_sections, (tuple, list)):
        raise FusionError("fuse: cannot fuse split by one size, since that leaves the number of parts open; use chunk")
    parts = "split", _origin("split", tensor), _recipe("split", split_size_or_sections), dim
    places = range(len(split_size_or_sections))
    return tuple(tensor.builder.view(("getitem", parts, place), tensor.dtype, tensor.ndim) for place in places)


@_view
def chunk(input: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    """Equal parts. Those of a computed value are computed from the parts of its operands."""
    if operator.index(chunks) < 1 or not input.ndim:
        raise ArgumentError(f"chunk: needs an axis and at least one chunk, got rank {input.ndim} and {chunks} chunks")
    axis = _dim("chunk", dim, input.ndim) - input.ndim
    return tuple(aliased(input, _part(input, axis, place, chunks)) for place in range(chunks))


def _part(whole: Value, axis: int, place: int, count: int) -> Value:
    """Return one chunk along `axis`, which counts from the last. An operand that is broadcast along it stays whole."""
    builder = whole.builder

    @functools.cache
    def part_of(index: int, axis: int) -> Value:
        node, value = builder.nodes[index], Value(builder, index, is_number=False)
        dim = node.rank + axis
        if dim < 0 or (node.op == "unsqueeze" and dim in node.attribute):
            return value
        if index in builder.origins:
            # The chunked tensor is an operand of its own, so that its gradient is nothing but that of its chunks.
            tensor = builder.view(builder.origins[index], node.dtype, node.rank, key=(dim, count))
            return builder.derive("chunk", [tensor], node.dtype, (dim, place, count, int(index != whole.index)))
        if node.op == "unsqueeze":
            axis += sum(new > dim for new in node.attribute)
        elif node.op == "permute":
            axis = node.attribute[dim] - node.rank
        elif node.op not in (*PRIMITIVES, *CONVERSIONS, "expand") or node.op == "uniform":
            raise FusionError(f"fuse: cannot fuse chunk after {node.op}")
        return builder.add(Node(node.op, tuple(part_of(arg, axis).index for arg in node.args), *node[2:]))

    return part_of(whole.index, axis)


def glu(input: Value, dim: int = -1) -> Value:
    values, gates = chunk(input, 2, dim)
    return values * gates.sigmoid()


FUNCTIONS["glu"] = glu
Value.T = property(lambda self: permute(self, list(range(self.ndim))[::-1]))  # type: ignore[attr-defined]
Value.mT = property(lambda self: transpose(self, -2, -1))  # type: ignore[attr-defined]
