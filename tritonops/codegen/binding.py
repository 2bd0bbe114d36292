"""An expression together with its operands' shapes: the axes of each node, and the form of the results.

Sizes may be symbolic here, as they are under torch.compile.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tritonops.codegen.builder import FusionError
from tritonops.codegen.derivatives import Pattern
from tritonops.codegen.expression import INPUTS, REDUCTIONS, Expression, Node
from tritonops.errors import ArgumentError
from tritonops.geometry import (
    Ints,
    axis_order,
    broadcast_shapes,
    dense_strides,
    holds,
    is_dense,
    prefers_channels_last,
    surely,
)

# The axis of the iteration space that each dim of a node runs along; None for a dim of size 1.
Axes = tuple[int | None, ...]


class Operand(NamedTuple):
    dtype: torch.dtype
    shape: Ints
    strides: Ints
    device: torch.device | None  # None for a Python number


class Binding:
    def __init__(self, expression: Expression, operands: Sequence[Operand]) -> None:
        self.expression, self.operands = expression, operands
        self.device = _common_device(expression.name, operands)
        self.sizes: list[int] = []  # of each axis
        self.shapes: list[Ints] = []
        self.axes: list[Axes] = []
        for node in expression.nodes:
            axes = self._axes_of(node)
            self.axes.append(axes)
            self.shapes.append(tuple(1 if axis is None else self.sizes[axis] for axis in axes))
        self._check_axes()
        channels_last = any(prefers_channels_last(operand.shape, operand.strides) for operand in operands)
        spread = tuple(tuple(axis is not None for axis in axes) for axes in self.axes)
        self.pattern = Pattern(spread, channels_last, len(operands))
        self.results = [
            Operand(expression.nodes[index].dtype, self.shapes[index], self._result_strides(index), self.device)
            for index in expression.outputs
        ]

    def join(self, kept: int, dropped: int) -> None:
        """Make one axis of two."""
        if kept != dropped:
            self.axes = [tuple(kept if axis == dropped else axis for axis in axes) for axes in self.axes]

    def reduced(self, index: int) -> frozenset[int]:
        """The axes that a node reduces."""
        node = self.expression.nodes[index]
        axes = [self.axes[node.args[0]][dim] for dim in node.attribute] if node.op in REDUCTIONS else []
        return frozenset(axis for axis in axes if axis is not None)

    def numbered_dims(self, node: Node) -> Ints:
        """The dims that an `index` node numbers, slowest first."""
        return axis_order(node.rank, self.pattern.channels_last) if node.attribute is None else node.attribute

    def _axes_of(self, node: Node) -> Axes:
        if node.op in INPUTS:
            return self._input_axes(node)
        if node.op in ("constant", "count"):
            return ()
        first, dims = self.axes[node.args[0]], node.attribute
        if node.op == "squeeze":
            return tuple(axis for dim, axis in enumerate(first) if dim not in dims)
        if node.op == "unsqueeze":
            rest = iter(first)
            return tuple(None if dim in dims else next(rest) for dim in range(node.rank))
        if node.op == "permute":
            return tuple(first[dim] for dim in dims)
        if node.op in ("chunk", "concat"):
            return self._resized(node)
        if node.op == "index":
            return tuple(axis if dims is None or dim in dims else None for dim, axis in enumerate(first))
        if node.op in REDUCTIONS:
            if node.op not in ("sum", "m2") and any(self.shapes[node.args[0]][dim] == 0 for dim in dims):
                raise ArgumentError(
                    f"{node.op}: cannot reduce dims {dims} of the empty shape {self.shapes[node.args[0]]}"
                )
            return tuple(None if dim in dims else axis for dim, axis in enumerate(first))
        if node.op == "expand" and dims:
            ours, theirs = (self.shapes[arg][-dims:] for arg in node.args)
            if len(ours) != len(theirs) or not all(holds(a == b) for a, b in zip(ours, theirs, strict=True)):
                raise ArgumentError(f"{self.expression.name}: the last sizes must be equal, got {ours} and {theirs}")
        return first if node.op == "credit" else self._broadcast(node)

    def _input_axes(self, node: Node) -> Axes:
        operand = self.operands[node.attribute] if node.attribute < len(self.operands) else None
        form = operand and ("number" if operand.device is None else "tensor", operand.dtype, len(operand.shape))
        if operand is None or form != (node.op, node.dtype, node.rank):
            raise ArgumentError(
                f"{self.expression.name}: operand {node.attribute} must be a {node.op} of dtype {node.dtype} "
                f"and rank {node.rank}, got {form}"
            )
        first = len(self.sizes)
        self.sizes += operand.shape
        return tuple(None if surely(size == 1) else first + dim for dim, size in enumerate(operand.shape))

    def _resized(self, node: Node) -> Axes:
        """Return the axes of a chunk or of a concat, which has a new one along its dim."""
        dim, size = node.attribute[0], self.shapes[node.args[0]][node.attribute[0]]
        if node.op == "concat":
            axes, size = self._broadcast(node), size * len(node.args)
        else:
            axes, (count, may_broadcast) = self.axes[node.args[0]], node.attribute[2:]
            if may_broadcast and axes[dim] is None:
                return axes
            if not holds(size % count == 0):
                raise FusionError(f"{self.expression.name}: cannot fuse chunk or glu: {count} does not divide {size}")
            size //= count
        self.sizes.append(size)
        return (*axes[:dim], None if surely(size == 1) else len(self.sizes) - 1, *axes[dim + 1 :])

    def _broadcast(self, node: Node) -> Axes:
        broadcast_shapes(self.expression.name, *(self.shapes[arg] for arg in node.args))

        def axes_at(dim: int) -> list[int]:
            found = (self.axes[arg][dim] for arg in node.args if len(self.axes[arg]) >= -dim)
            return sorted({axis for axis in found if axis is not None})

        for dim in range(-node.rank, 0):
            for axis in (axes := axes_at(dim)):
                self.join(axes[0], axis)
        return tuple(next(iter(axes_at(dim)), None) for dim in range(-node.rank, 0))

    def _check_axes(self) -> None:
        nodes = self.expression.nodes
        for axes in self.axes:
            real = [axis for axis in axes if axis is not None]
            if len(set(real)) < len(real):
                moved = next((node.op for node in nodes if node.op in REDUCTIONS), "a view")
                raise FusionError(
                    f"{self.expression.name}: cannot fuse {moved}, whose result is broadcast along another axis than "
                    "the one that it came from; is keepdim=True missing?"
                )

    def _result_strides(self, index: int) -> Ints:
        """Dense strides in the order of the operands', by the rules of PyTorch's TensorIterator."""
        shape, nodes = self.shapes[index], self.expression.nodes
        axes = self.axes[nodes[index].args[0] if nodes[index].op == "concat" else index]
        cone = self.expression.cone([index], [place for place, node in enumerate(nodes) if node.op == "chunk"])
        if any(not self.reduced(member) <= set(axes) for member in cone):
            return dense_strides(shape)
        # Neighbours share their random bits, so a mask is cheapest in the order in which it is numbered.
        orders = {nodes[nodes[member].args[1]].attribute for member in cone if nodes[member].op == "uniform"}
        if orders == {axis_order(len(shape), channels_last=True)} and len(shape) > 2:
            return dense_strides(shape, channels_last=True)
        tensors = {member: nodes[member].args[0] if nodes[member].op == "chunk" else member for member in cone}
        inputs = sorted(
            (nodes[each].attribute, member) for member, each in tensors.items() if nodes[each].op == "tensor"
        )
        operands = [(self.operands[position], self.axes[member]) for position, member in inputs if nodes[member].rank]
        if not operands:  # only a shape was used, as by a random mask
            return dense_strides(shape, self.pattern.channels_last)
        if all(own == axes and is_dense(shape, operand.strides) for operand, own in operands):
            return dense_strides(shape)
        return _ordered_strides(shape, [_strides_along(axes, own, operand.strides) for operand, own in operands])


@functools.lru_cache(maxsize=4096)
def with_result_strides(binding: Binding, strides: Ints) -> Binding:
    """The same binding, with its one result laid out otherwise."""
    changed = copy.copy(binding)
    changed.results = [binding.results[0]._replace(strides=strides)]
    return changed


def _common_device(op: str, operands: Sequence[Operand]) -> torch.device:
    """As in PyTorch, a CPU tensor without axes goes with any device."""
    tensors = [operand for operand in operands if operand.device is not None]
    if not tensors:
        raise TypeError(f"{op}: at least one operand must be a tensor")
    first, *others = [tensor for tensor in tensors if tensor.shape or str(tensor.device) != "cpu"] or tensors
    for other in others:
        if other.device != first.device:
            raise ArgumentError(
                f"{op}: the operand of shape {tuple(first.shape)} is on {first.device} but the one of shape "
                f"{tuple(other.shape)} is on {other.device}; use one device"
            )
    assert first.device is not None
    return first.device


def _strides_along(axes: Axes, own: Axes, strides: Ints) -> list[int]:
    """An operand's stride along each dim of a result; 0 where it is broadcast."""
    by_axis = dict(zip(own, strides, strict=True))

    def of_unit_dim(dim: int) -> int:
        return strides[dim] if len(own) >= -dim and own[dim] is None else 0

    return [of_unit_dim(dim) if axis is None else by_axis.get(axis, 0) for dim, axis in enumerate(axes, -len(axes))]


def _ordered_strides(shape: Ints, operands: list[list[int]]) -> Ints:
    def outer_of(a: int, b: int) -> bool | None:
        """The first operand that tells the two dims apart decides."""
        for strides in operands:
            if strides[a] != 0 and strides[b] != 0:
                if strides[a] != strides[b]:
                    return bool(strides[a] > strides[b])
                if surely(shape[a] > shape[b]):
                    return True
        return None

    order = list(reversed(range(len(shape))))  # innermost first
    for start in range(1, len(order)):
        moving = start
        for place in reversed(range(start)):
            verdict = outer_of(order[place], order[moving])
            if verdict:
                order[place], order[moving], moving = order[moving], order[place], place
            elif verdict is not None:
                break
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim], step = step, step if surely(shape[dim] == 0) else step * shape[dim]
    return tuple(strides)


_NUMBERS = {
    kind: Operand(dtype, (), (), None)
    for dtype, kinds in {
        torch.bool: (bool, torch.SymBool),
        torch.int64: (int, torch.SymInt),
        torch.float64: (float, torch.SymFloat),
    }.items()
    for kind in kinds
}


def bind(program: Any, operands: Sequence[Any]) -> Binding:
    """`program` is an `Expression`, or a `Formula` that gives one for the operands' types."""
    forms = tuple([_NUMBERS.get(type(x)) or (x.dtype, x.shape, x.stride(), x.device) for x in operands])
    try:
        return _bound(program, forms, torch.get_default_dtype())
    except TypeError as error:
        if "unhashable" not in str(error):
            raise
    return _bound.__wrapped__(program, forms, torch.get_default_dtype())  # symbolic sizes cannot be a key


@functools.lru_cache(maxsize=4096)
def _bound(program: Any, forms: tuple[Any, ...], default_dtype: torch.dtype) -> Binding:
    operands = [Operand(*form) for form in forms]
    if not isinstance(program, Expression):
        signature = tuple((dtype, None if device is None else len(shape)) for dtype, shape, _, device in operands)
        program = program.expression(signature, default_dtype)
    return Binding(program, operands)
