"""Follows the axis of a layer's channels through the nodes that only rearrange a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

# The integers of a value that the file stores, or None.
Integers = Callable[[ir.Value | None], list[int] | None]

_ELEMENTWISE = ("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Pad", "QuantizeLinear", "DequantizeLinear")
_MOST_STEPS = 32  # between an input and its first convolution; it keeps loading linear


class Place(NamedTuple):
    axis: int  # counted from the end, and so negative
    rank: int | None


def axes_of(node: ir.Node, integers: Integers) -> list[int] | None:
    """Return the axes of a Squeeze or an Unsqueeze."""
    if "axes" in node.attributes:
        return list(node.attributes["axes"].as_ints())
    return integers(node.inputs[1]) if len(node.inputs) > 1 else None


def moved(node: ir.Node, place: Place, integers: Integers) -> Place | None:
    """Return where an axis of the node's first input is in its result. None if it may be split, merged or gone."""
    if node.op_type == "Identity":
        return place
    if place.rank is None:
        return None
    axis, rank = place.axis + place.rank, place.rank
    if node.op_type == "Transpose":
        order = list(node.attributes.get_ints("perm") or reversed(range(rank)))
        return Place(order.index(axis) - rank, rank) if axis in order else None
    axes = axes_of(node, integers) if node.op_type in ("Squeeze", "Unsqueeze") else None
    if axes and node.op_type == "Unsqueeze":
        rank += len(axes)
        added = {each % rank for each in axes}
        return Place([each for each in range(rank) if each not in added][axis] - rank, rank)
    if axes and axis not in (removed := {each % rank for each in axes}):
        return Place(place.axis + sum(each > axis for each in removed), rank - len(removed))
    return None


def input_channels(value: ir.Value | None, count: int, integers: Integers) -> tuple[str, int] | None:
    """Return the input of the model and its axis that become the `count` channels of `value`, if there is one."""
    steps: list[ir.Node] = []
    while value is not None and (node := value.producer()) is not None and len(steps) < _MOST_STEPS:
        if node.domain or node.op_type not in (*_ELEMENTWISE, "Transpose", "Squeeze", "Unsqueeze"):
            return None
        steps.append(node)
        value = next((each for each in node.inputs if each is not None and not _is_stored(each)), None)
    if value is None or not value.is_graph_input() or value.shape is None:
        return None
    for axis in range(rank := len(value.shape)):
        place: Place | None = Place(axis - rank, rank)
        for node in (step for step in reversed(steps) if step.op_type not in _ELEMENTWISE):
            place = place and moved(node, place, integers)
        if place and place.axis + (place.rank or 0) == 1 and value.shape[axis] == count:
            return value.name or "", axis
    return None


def _is_stored(value: ir.Value) -> bool:
    return value.is_initializer() or getattr(value.producer(), "op_type", "") == "Constant"
