"""The types of a node's outputs, from ONNX's own inference, which also checks the node against its schema."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from tritonops.onnx_import.building.values import Value, expected, loosened, tensor_type
from tritonops.onnx_import.errors import OnnxError, first_line
from tritonops.onnx_import.files.parsing import graphs_of
from tritonops.onnx_import.limits import MAX_FOLDED_ELEMENTS
from tritonops.onnx_import.tensors import DTYPES

_FAILURES = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError, IndexError)

# The input that lists the output's sizes. ONNX loses them all, and at times the rank, unless the list is constant.
_SHAPE_INPUTS = {"Reshape": 1, "ConstantOfShape": 0}
# Before these versions the comparisons infer no shape, and the pools count a window that starts in the padding.
_INFERRED_AS_OF = {"GreaterOrEqual": 16, "LessOrEqual": 16, "AveragePool": 22, "LpPool": 22, "MaxPool": 22}
_INFERRED_AS_OF["Constant"] = 9  # only floats were allowed until then, which no exporter heeded


def declared_type(value: ir.Value) -> onnx.TypeProto | None:
    if value.type is None:
        return None
    info = ir.serde.serialize_value(value)
    return info.type


def node_proto(node: ir.Node, inputs: Sequence[Value | None]) -> onnx.NodeProto:
    """Return the node with its inputs and outputs named by position."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else f"i{index}" for index, value in enumerate(inputs))
    proto.output.extend(f"o{index}" if output.name else "" for index, output in enumerate(node.outputs))
    proto.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
    return proto


def infer_types(
    node: ir.Node, schema: onnx.defs.OpSchema | None, inputs: Sequence[Value | None], opsets: Mapping[str, int]
) -> list[onnx.TypeProto | None]:
    """Infer one type for each output.

    Where ONNX cannot tell, it is the type and rank that the file declares, or None.
    """
    given = {f"i{index}": value for index, value in enumerate(inputs) if value is not None}
    inferred: dict[str, onnx.TypeProto] = {}
    if schema is not None:
        _check_arity(node, schema, inputs)
        if node.op_type == "GroupNormalization":  # ONNX infers nothing for it, and refuses the one of opset 18
            return [copy.copy(given["i0"].type)]
        if not any(graphs_of(node)) and all(value.type is not None for value in given.values()):
            if schema.since_version < _INFERRED_AS_OF.get(node.op_type, 0):
                schema = onnx.defs.get_schema(node.op_type, _INFERRED_AS_OF[node.op_type])
            inferred = _infer(node_proto(node, inputs), schema, given, opsets)
    types = [_usable(inferred.get(f"o{index}")) for index in range(len(node.outputs))]
    if node.op_type in _SHAPE_INPUTS and inferred and types[0] is not None and not any(Value(types[0]).sizes or ()):
        shape = given[f"i{_SHAPE_INPUTS[node.op_type]}"]
        if shape.rank == 1 and shape.sizes and (rank := shape.sizes[0]) is not None and rank <= MAX_FOLDED_ELEMENTS:
            sizes = [None] * rank if shape.host is None else list(map(expected, shape.host))
            known = [size if isinstance(size, int) and size > 0 else None for size in sizes]
            types[0] = tensor_type(types[0].tensor_type.elem_type, known)
    return [
        _usable(loosened(declared_type(output), keep_rank=True)) if kind is None else kind
        for kind, output in zip(types, node.outputs, strict=True)
    ]


def _usable(kind: onnx.TypeProto | None) -> onnx.TypeProto | None:
    if kind is None or kind.WhichOneof("value") is None:
        return None
    return None if kind.HasField("tensor_type") and not kind.tensor_type.elem_type else kind


def _check_arity(node: ir.Node, schema: onnx.defs.OpSchema, inputs: Sequence[Value | None]) -> None:
    for what, count, least, most in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", len(node.outputs), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            raise OnnxError(f"it has {count} {what}, which the operator does not take")
    for index, value in enumerate(inputs):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)] if value is None else None
        if formal is not None and formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            raise OnnxError(f"its input {formal.name!r} is missing")


def _infer(
    proto: onnx.NodeProto, schema: onnx.defs.OpSchema, given: Mapping[str, Value], opsets: Mapping[str, int]
) -> dict[str, onnx.TypeProto]:
    imports = [onnx.helper.make_opsetid(schema.domain, opsets[schema.domain])]
    types = {name: value.type for name, value in given.items() if value.type is not None}
    data = {name: known for name, value in given.items() if (known := _expected_tensor(value)) is not None}
    try:
        return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    except _FAILURES:
        # ONNX is stricter about sizes than runtimes are, and a branch that never runs may get them wrong.
        # Only wrong types and attributes are refused here; wrong sizes raise when they are met.
        shapeless = {name: loosened(kind) or kind for name, kind in types.items()}
    try:
        return onnx.shape_inference.infer_node_outputs(schema, proto, shapeless, opset_imports=imports)
    except _FAILURES as error:
        raise OnnxError(f"it is not valid ONNX: {first_line(error)}") from error


def _expected_tensor(value: Value) -> onnx.TensorProto | None:
    if value.host is None or value.element_type not in DTYPES:
        return None
    elements = list(map(expected, value.host.flat))
    if None in elements:
        return None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type)
    try:
        return onnx.numpy_helper.from_array(np.array(elements, dtype).reshape(value.host.shape))
    except OverflowError:
        return None
