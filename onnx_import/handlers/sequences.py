"""Sequences, which are Python lists of tensors, and optional values, which may be None."""

from __future__ import annotations

from typing import Any

import onnx
import torch
from onnx import TensorProto
from torch import Tensor, fx

from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value, host_value, tensor_type
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.registry import lower, register

Tensors = Any  # not annotated as a list, which would ask for the elements of a tensor


@register("SequenceEmpty")
def sequence_empty(*, dtype: int = 0) -> Tensors:
    return []


@register("SequenceConstruct")
def sequence_construct(*tensors: Tensor) -> Tensors:
    return list(tensors)


@lower("SequenceLength")
def sequence_length(ctx: NodeContext, sequence: Value) -> Value:
    return host_value(ctx.call(len, sequence), TensorProto.INT64)


@register("SequenceAt")
def sequence_at(sequence: Tensors, position: int) -> Tensor:
    return sequence[position]


@register("SequenceInsert")
def sequence_insert(sequence: Tensors, tensor: Tensor, position: int | None = None) -> Tensors:
    position = len(sequence) if position is None else position
    if abs(position) > len(sequence):
        raise OnnxError(f"position {position} is out of range for a sequence of {len(sequence)}")
    return [*sequence[:position], tensor, *sequence[position:]]


@register("SequenceErase")
def sequence_erase(sequence: Tensors, position: int | None = None) -> Tensors:
    rest = list(sequence)
    del rest[-1 if position is None else position]
    return rest


@register("ConcatFromSequence")
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@lower("SplitToSequence")
def split_to_sequence(
    ctx: NodeContext, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Any:
    """Split `x` into a list.

    A constant `split` of 1 counts as none, as in onnxruntime: ONNX Script has written `unbind` that way.
    """
    sizes = 1 if split is None else ctx.emit.method("tolist", split) if split.host is None else split.host.tolist()
    if keepdims or sizes != 1:
        return ctx.call(split_pieces, x, sizes, axis)
    piece = tensor_type(x.element_type, [None] * (x.rank - 1) if x.rank else None)
    kind = onnx.helper.make_sequence_type_proto(piece) if x.element_type else None
    return Value(kind, ctx.call(list, ctx.call(torch.unbind, x, axis)))


def split_pieces(x: Tensor, sizes: int | list[int], axis: int) -> Tensors:
    """Split `x` along `axis`. An empty axis gives no piece, where torch would make one."""
    return [] if x.shape[axis] == 0 and not isinstance(sizes, list) else list(torch.split(x, sizes, axis))


@register("OptionalGetElement")
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise OnnxError("the optional value is empty")
    return value


def optional(value: Any) -> Any:
    return value


@lower("Optional")
def optional_(ctx: NodeContext, value: Value | None = None, *, type: Any = None) -> fx.Node:
    return ctx.call(optional, value)


def is_present(value: Any) -> bool:
    return value is not None


@lower("OptionalHasElement")
def optional_has_element(ctx: NodeContext, value: Value | None = None) -> Value:
    return host_value(value is not None and ctx.call(is_present, value), TensorProto.BOOL)
