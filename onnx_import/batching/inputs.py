"""Decides which inputs of a model hold the batch, and on which axis."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.interface import Port

_BATCH = re.compile(r"(?i).*batch.*|b|bs")
_TIME = re.compile(r"(?i)(?!.*_dynamic_axes_).*(seq|time|len|frame|step).*|t|l")
# Names that a tool has made up for each free size in turn, so that two of them may well be one size.
_NAMELESS = re.compile(r"\?|unk__\d+|(p2o\.)?DynamicDimension\.\d+|.*_dynamic_axes_\d+")

_Shape = tuple[int | str, ...]


def batch_axes(ports: Sequence[Port]) -> dict[int, int]:
    """Map the place of each batched input to its batch axis, or refuse a file that leaves that open."""
    axes = _free_axes(ports) or _axes_after_time(ports) or first_axes(ports)
    index, axis = next(iter(axes.items()))
    if _is_time(size := (ports[index].shape or ())[axis]) and not _BATCH.fullmatch(str(size)):
        raise OnnxError(
            f"dynamic_batch finds no batch in input {ports[index].name!r} of shape {ports[index].shape_text}, whose "
            "first size is named like a length. That size is free already, so load the file without dynamic_batch"
        )
    return axes


def _is_time(size: int | str) -> bool:
    return isinstance(size, str) and bool(_TIME.fullmatch(size))


def _axes_after_time(ports: Sequence[Port]) -> dict[int, int]:
    """Find the batch of a model that takes (time, 1, features), and of its states and other sequences."""
    shapes = {index: port.shape for index, port in enumerate(ports) if port.shape and len(port.shape) > 1}
    first = next(iter(shapes.values()), ())
    if len(first) not in (2, 3) or not _is_time(first[0]) or first[1] != 1:
        return {}
    return {index: 1 for index, shape in shapes.items() if shape[1] == 1 and (len(shape) == 3 or _is_time(shape[0]))}


def first_axes(ports: Sequence[Port]) -> dict[int, int]:
    """Find the inputs whose first axis is the batch. One of shape (1,) beside an image is a setting."""
    firsts = {index: None if isinstance(p.shape[0], str) else p.shape[0] for index, p in enumerate(ports) if p.shape}
    wide = [index for index in firsts if len(ports[index].shape or ()) > 1]
    for size, among in ((1, wide), (None, wide), *((firsts[i], firsts) for i in wide[:1]), (1, firsts), (None, firsts)):
        if batched := [index for index in among if firsts[index] == size != 0]:
            return dict.fromkeys(batched, 0)
    raise OnnxError("dynamic_batch needs an input that is declared with two axes or more, or with a first size of 1")


def _free_axes(ports: Sequence[Port]) -> dict[int, int]:
    """Find the axes of a batch that the file has left free. There are none if the file has fixed it."""
    shapes = {index: port.shape for index, port in enumerate(ports) if port.shape}
    if (found := _leader(shapes)) is None:
        return {}
    leader, axis = found
    name = str(shapes[leader][axis])
    is_nameless = bool(_NAMELESS.fullmatch(name))
    axes = {index: shape.index(name) for index, shape in shapes.items() if name in shape and name != "?"}
    axes = axes or {leader: axis}
    # A name that a batched input has on another axis is certain not to be the batch.
    others = {size for index in axes for size in shapes[index]} - {"?", name}
    for index, shape in shapes.items():
        free = [(at, size) for at, size in enumerate(shape) if isinstance(size, str) and size not in others]
        free = [(at, size) for at, size in free if size == "?" or not (_TIME.fullmatch(size) or shape.count(size) > 1)]
        if index in axes:
            is_clear = name == "?" or shape.count(name) == 1
        elif not free:
            # A state of shape (2, s1, 6) beside data of shape (s0, s1, 4) suggests that time comes first.
            is_state = len(shape) == 3 and isinstance(shape[1], str) and shape[1] == (*shapes[leader], 0)[1]
            is_state = is_state and not _is_time(shape[1]) and shape.count(shape[1]) == 1
            is_clear = not is_state or bool(_BATCH.fullmatch(name)) or name.lower() == "n"
        elif is_nameless and free[0][0] == 0 and _NAMELESS.fullmatch(free[0][1]):
            is_clear, axes[index] = len(free) == 1 or len(shape) == len(shapes[leader]), 0
        else:
            is_clear = bool(_BATCH.fullmatch(name)) and not any(
                _BATCH.fullmatch(size) or _NAMELESS.fullmatch(size) for _, size in free
            )
        if not is_clear:
            raise OnnxError(
                f"dynamic_batch cannot tell where input {ports[index].name!r} of shape {ports[index].shape_text} has "
                f"the batch of {ports[leader].name!r}, {ports[leader].shape_text}. That batch is free already, so load "
                "the file without dynamic_batch, or give the batch one name in all the inputs"
            )
    return dict(sorted(axes.items()))


def _leader(shapes: dict[int, _Shape]) -> tuple[int, int] | None:
    """Return the first input that has a free batch, and its axis."""
    for index, shape in shapes.items():
        for axis, size in enumerate(shape):
            if isinstance(size, str) and _BATCH.fullmatch(size):
                return index, axis
    wide = {index: shape for index, shape in shapes.items() if len(shape) > 1}
    for index, shape in wide.items():
        if (
            isinstance(shape[0], str)
            and not _TIME.fullmatch(shape[0])
            and (shape[0] == "?" or shape[0] not in shape[1:])
        ):
            # After an image of batch 1, a free size counts boxes or the like. After a mask, it is the batch.
            is_late = any(other[0] == 1 and len(other) >= len(shape) for at, other in wide.items() if at < index)
            return None if is_late else (index, 0)
    timed = [(index, shape) for index, shape in wide.items() if isinstance(shape[0], str) and isinstance(shape[1], str)]
    return next(((index, 1) for index, shape in timed if str(shape[1]).lower() == "n"), None)
