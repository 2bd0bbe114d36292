"""Frees a batch size that an exporter fixed at 1.

The aim is that each sample of a batch gets what the file computes for it alone. The graph is built as the file has it,
for one sample, and each value that depends on the sample notes the axis along which the samples lie. That axis may hold
more than the batch, with the sample as its outermost factor. A node is accepted only if a rule here shows that it keeps
the samples apart; sizes that it has written down are multiplied by the batch size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.emitter import Emitter
from tritonops.onnx_import.building.values import Value, expected, host_value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.interface import Port

_ELEMENTWISE = frozenset({
    "Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "BitShift", "BitwiseAnd", "BitwiseNot",
    "BitwiseOr", "BitwiseXor", "Cast", "Ceil", "Celu", "Clip", "Cos", "Cosh", "Div", "Dropout", "Elu", "Equal", "Erf",
    "Exp", "Expm1", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "IsInf",
    "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Log1p", "Max", "Mean", "Min", "Mish", "Mod", "Mul", "Neg",
    "Not", "Or", "PRelu", "Pow", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus",
    "Sqrt", "Sub", "Sum", "Swish", "Tan", "Tanh", "Where", "Xor",
})  # fmt: skip
_FIRST_INPUT_ONLY = frozenset({
    "CastLike", "DequantizeLinear", "Expand", "QuantizeLinear", "RandomNormalLike", "RandomUniformLike",
})  # fmt: skip
_IMAGES = frozenset({
    "AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace", "GlobalAveragePool",
    "GlobalLpPool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LRN", "LpPool", "MaxPool",
    "QLinearConv", "SpaceToDepth",
})  # fmt: skip
_DEFAULT_AXES = {"ArgMax": 0, "ArgMin": 0, "Split": 0, "Gather": 0, "TopK": -1, "LpNormalization": -1}


def _refuse(reason: str) -> OnnxError:
    return OnnxError(f"dynamic_batch cannot show that it keeps the samples apart: {reason}")


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise _refuse(reason)


def _sizes(value: Value | None) -> tuple[int | None, ...]:
    if value is None or value.sizes is None:
        raise _refuse("the rank of an input or output is unknown")
    return value.sizes


def _numbers(inputs: Sequence[Value | None], index: int, attribute: Any = None) -> Any:
    """An argument that is an input in some opsets and an attribute in others."""
    value = inputs[index] if index < len(inputs) else None
    if value is None:
        return attribute
    if value.host is None:
        raise _refuse("its axes or sizes depend on the data")
    return value.host.reshape(-1).tolist()


class Batch:
    size: fx.Node

    def start(self, emit: Emitter, inputs: Sequence[Value]) -> None:
        """Mark the inputs whose first axis is the batch. One of shape (1,) beside an image is taken as a setting."""
        for first, least_rank in ((1, 2), (None, 2), (1, 1), (None, 1)):
            batched = [v for v in inputs if v.sizes and v.sizes[0] == first and len(v.sizes) >= least_rank]
            if batched:
                break
        else:
            raise OnnxError("dynamic_batch needs an input whose first size is declared as 1")
        for value in batched:
            assert value.type is not None
            value.type.tensor_type.shape.dim[0].dim_value = 1
            value.batch_axis = 0
        self.size = emit.size(batched[0], 0)
        self._inputs = inputs

    def finish(
        self, inputs: Sequence[Port], outputs: Sequence[Port], results: Sequence[Value]
    ) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        """The ports with their batch axes free."""
        for port, value in zip(outputs, results, strict=True):
            if value.batch_axis is None or _sizes(value)[value.batch_axis] != 1:
                raise OnnxError(f"dynamic_batch finds no batch axis in the output {port.name!r}")

        def freed(port: Port, value: Value) -> Port:
            sizes = enumerate(port.shape or ())
            shape = tuple("batch" if axis == value.batch_axis else size for axis, size in sizes)
            return port._replace(shape=shape) if port.shape else port

        return tuple(map(freed, inputs, self._inputs)), tuple(map(freed, outputs, results))

    def follow(self, ctx: NodeContext, inputs: list[Value | None], attributes: Mapping[str, Any]) -> int | None:
        """The batch axis of the node's outputs. Replaces those of `inputs` that have the batch size in them."""
        op_type = ctx.node.op_type
        batched = [value for value in inputs if value is not None and value.batch_axis is not None]
        if not batched:
            _require(not op_type.startswith(("Random", "Bernoulli")), "all samples would share its random numbers")
            return None
        _require(not ctx.node.domain, "nothing is known of the operator")
        if op_type == "CastLike" and batched == inputs[1:]:
            return None
        if op_type in _ELEMENTWISE:
            axis = _broadcast(ctx, inputs)
        elif op_type in ("MatMul", "MatMulInteger", "Gemm"):
            axis = _matmul(ctx, inputs, attributes)
        elif op_type == "Concat":
            axis = self._concat(ctx, inputs, attributes["axis"])
        elif op_type == "Gather" and batched == inputs[1:] and batched != inputs:
            axis = attributes.get("axis", 0) % len(_sizes(inputs[0])) + (batched[0].batch_axis or 0)
        else:
            _require(batched == inputs[:1] or op_type == "CastLike", "an input but the first depends on the sample")
            if op_type == "Reshape":
                return self._reshape(ctx, inputs, batched[0])
            axis = self._single(ctx, inputs, batched[0], attributes)
        _keep_size(ctx, axis, None if op_type == "Flatten" else _sizes(batched[0])[batched[0].batch_axis or 0])
        return axis

    def _single(self, ctx: NodeContext, inputs: list[Value | None], data: Value, attributes: Mapping[str, Any]) -> int:
        """For an operator of one tensor."""
        op_type, axis, rank = ctx.node.op_type, data.batch_axis or 0, len(_sizes(data))
        grown = len(_sizes(Value(ctx.types[0]))) - rank
        if op_type in _IMAGES:
            _require(axis == 0, "the batch is not its input's first axis")
            _require(not attributes.get("training_mode"), "it takes statistics over the batch")
            _require(sum(bool(output.name) for output in ctx.node.outputs) == 1, "it has further outputs")
            return 0
        if op_type in _FIRST_INPUT_ONLY:
            _require(op_type != "Expand" or _sizes(data)[axis] == 1, "the batch is merged with another axis")
            return axis + grown
        if op_type == "Transpose":
            return list(attributes.get("perm", reversed(range(rank)))).index(axis)
        if op_type == "Flatten":
            split = attributes.get("axis", 1)
            split += rank if split < 0 else 0
            _require(axis in (0, split), "it joins the batch to an axis before it")
            return int(axis >= split)
        if op_type == "Unsqueeze":
            added = _axes(_numbers(inputs, 1, attributes.get("axes")), rank + grown)
            return [position for position in range(rank + grown) if position not in added][axis]
        if op_type == "Resize" and len(inputs) == 4:
            return self._resize(ctx, inputs, axis, attributes)
        touched = _axes(_touched_axes(ctx, inputs, rank, attributes), rank)
        _require(axis not in touched, "it works along the batch axis")
        if op_type == "Gather":
            return axis + grown if touched[0] < axis else axis
        return axis - sum(position < axis for position in touched) if grown else axis

    def _times_batch(self, ctx: NodeContext, sizes: Value | None, index: int) -> Value:
        assert sizes is not None
        elements = _numbers([sizes], 0)
        _require((expected(elements[index]) or 0) > 0, "the size of the batch axis is not known at load")
        elements[index] = self.size if elements[index] == 1 else ctx.call(operator.mul, self.size, elements[index])
        return host_value(elements, sizes.element_type)

    def _reshape(self, ctx: NodeContext, inputs: list[Value | None], data: Value) -> int:
        """The samples stay apart on the first axis of the result that has as many elements before it."""
        target, old = list(map(expected, _numbers(inputs, 1))), data.batch_axis or 0
        before, result = _sizes(data)[:old], _sizes(Value(ctx.types[0]))
        for axis in range(len(result)):
            if None not in (*before, *result[:axis]) and math.prod(result[:axis]) == math.prod(before):  # type: ignore[arg-type]
                break
        else:
            raise _refuse("it joins the batch to an axis before it")
        copies = [position for position, size in enumerate(target) if size == 0]
        _require(axis == old or not {axis, old} & set(copies), "it copies a size to or from the batch axis")
        if target[axis] not in (0, -1):
            inputs[1] = self._times_batch(ctx, inputs[1], axis)
        _keep_size(ctx, axis, None)
        return axis

    def _resize(self, ctx: NodeContext, inputs: list[Value | None], axis: int, attributes: Mapping[str, Any]) -> int:
        _require(attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch", "it ties its axes together")
        _require(attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it may crop the batch")
        rank = len(_sizes(inputs[0]))
        axes = _axes(attributes.get("axes", range(rank)), rank)
        if axis in axes:
            kept = expected(_numbers(inputs, 3)[axes.index(axis)]) == _sizes(inputs[0])[axis]
            _require(kept, "it resizes the batch axis")
            inputs[3] = self._times_batch(ctx, inputs[3], axes.index(axis))
        return axis

    def _concat(self, ctx: NodeContext, inputs: list[Value | None], along: int) -> int:
        """A part that is the same for all samples, such as a class token, is repeated."""
        axes = {value.batch_axis for value in inputs if value is not None and value.batch_axis is not None}
        axis, rank = min(axes), len(_sizes(Value(ctx.types[0])))
        _require(len(axes) == 1 and axis != along % rank, "it joins along the batch axis")
        for index, value in enumerate(inputs):
            if value is not None and value.batch_axis is None:
                repeats = [self.size if position == axis else 1 for position in range(rank)]
                inputs[index] = Value(value.type, ctx.call(torch.tile, value, repeats))
        return axis


def _axes(axes: Any, rank: int) -> list[int]:
    _require(rank and all(isinstance(axis, int) for axis in axes), "its axes are computed")
    return [axis % rank for axis in axes]


def _touched_axes(ctx: NodeContext, inputs: Sequence[Value | None], rank: int, attributes: Mapping[str, Any]) -> Any:
    op_type = ctx.node.op_type
    if op_type in _DEFAULT_AXES:
        return [attributes.get("axis", _DEFAULT_AXES[op_type])]
    if op_type in ("Softmax", "LogSoftmax", "Hardmax") and ctx.opset >= 13:
        return [attributes.get("axis", -1)]
    if op_type in ("Softmax", "LogSoftmax", "Hardmax", "LayerNormalization"):
        return range(attributes.get("axis", -1 if op_type == "LayerNormalization" else 1) % rank, rank)
    if op_type.startswith("Reduce") or op_type in ("Squeeze", "CumSum", "CumProd"):
        return _numbers(inputs, 1, attributes.get("axes")) or range(rank)
    if op_type == "Slice":
        return _numbers(inputs, 3, attributes.get("axes")) or range(len(_numbers(inputs, 1, attributes.get("starts"))))
    if op_type == "Pad":
        axes, pads = _numbers(inputs, 3) or range(rank), _numbers(inputs, 1, attributes.get("pads"))
        return [axis for index, axis in enumerate(axes) if pads[index :: len(axes)] != [0, 0]]
    if op_type in ("Tile", "Resize", "Upsample"):
        _require(attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it may crop the batch")
        factors = _numbers(inputs, max(len(inputs) - 1, 1), attributes.get("scales"))
        return [axis for axis, factor in zip(attributes.get("axes", range(rank)), factors, strict=False) if factor != 1]
    raise _refuse("there is no rule for the operator")


def _aligned(value: Value, rank: int) -> int | None:
    """The batch axis once the value is broadcast to `rank` axes."""
    return None if value.batch_axis is None else value.batch_axis + rank - len(_sizes(value))


def _broadcast(ctx: NodeContext, inputs: Sequence[Value | None]) -> int:
    rank, given = len(_sizes(Value(ctx.types[0]))), [value for value in inputs if value is not None]
    axes = {axis for value in given if (axis := _aligned(value, rank)) is not None}
    _require(len(axes) == 1, "its inputs have the batch on different axes")
    _check_broadcast(given, min(axes) - rank)
    return min(axes)


def _check_broadcast(values: Sequence[Value], from_end: int) -> None:
    """Along the batch axis, what depends on the sample has one size, and what does not is broadcast."""
    sizes = {_sizes(value)[from_end] for value in values if value.batch_axis is not None}
    shared = [_sizes(value) for value in values if value.batch_axis is None]
    _require(len(sizes) == 1, "it broadcasts along the batch axis")
    _require(all(len(shape) < -from_end or shape[from_end] == 1 for shape in shared), "it broadcasts the batch axis")


def _matmul(ctx: NodeContext, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> int:
    left, right, *rest = [value for value in inputs if value is not None]
    rank = len(_sizes(Value(ctx.types[0])))
    _require(min(len(_sizes(left)), len(_sizes(right))) >= 2, "it multiplies by a vector")
    _require(not attributes.get("transA"), "it transposes its first input")
    axes = {axis for value in (left, right, *rest) if (axis := _aligned(value, rank)) is not None}
    axis = min(axes)
    rows = axis == rank - 2 and left.batch_axis is not None and right.batch_axis is None
    _require(len(axes) == 1 and (axis < rank - 2 or rows), "it sums over the batch axis, or pairs the samples")
    _check_broadcast([left, *rest] if rows else [left, right, *rest], axis - rank)
    return axis


def _keep_size(ctx: NodeContext, axis: int, size: int | None) -> None:
    """Later rules need each output's size along the batch axis. If `size` is given, it must be that."""
    for kind in ctx.types:
        if kind is not None and Value(kind).rank is not None:
            known = _sizes(Value(kind))[axis]
            _require(known or size, "the size of the batch axis is unknown")
            _require(None in (known, size) or known == size, "it changes the size of the batch axis")
            kind.tensor_type.shape.dim[axis].dim_value = known or size or 1
