"""The bodies by which ONNX's schemas define some operators in terms of others."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from tritonops.onnx_import.building.inference import node_proto
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError, first_line
from tritonops.onnx_import.files.storage import bodies


def definition(
    node: ir.Node, schema: onnx.defs.OpSchema, inputs: Sequence[Value | None], opset: int
) -> tuple[ir.Graph, dict[str, int]]:
    """Return the graph that computes `node`, with its attributes filled in, and that graph's opsets."""
    call = node_proto(node, inputs)
    function = _function(call, schema, inputs, opset)
    attributes = {name: formal.default_value for name, formal in schema.attributes.items() if formal.default_value.type}
    attributes |= {attribute.name: attribute for attribute in call.attribute}
    for inner in [inner for body in bodies(function) for inner in body.node]:
        for attribute in [attribute for attribute in inner.attribute if attribute.ref_attr_name]:
            name, actual = attribute.name, attributes.get(attribute.ref_attr_name)
            if actual is None:
                inner.attribute.remove(attribute)
            else:
                attribute.CopyFrom(actual)
                attribute.name = name
    # A body leaves out the optional outputs that the node does not have. As inputs that are not given, they are None.
    produced = {name for inner in function.node for name in inner.output}
    function.input.extend([name for name in function.output if name not in produced])
    return ir.serde.deserialize_function(function).graph, {e.domain: e.version for e in function.opset_import}


def _function(
    call: onnx.NodeProto, schema: onnx.defs.OpSchema, inputs: Sequence[Value | None], opset: int
) -> onnx.FunctionProto:
    fixed: list[int] = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = fixed or schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((version for version in versions if version <= opset), default=min(versions))
    if fixed:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))  # type: ignore[attr-defined]
    if any(value is not None and value.type is None for value in inputs):
        raise OnnxError("its definition depends on its inputs' types, which the file does not declare")
    types = [b"" if value is None or value.type is None else value.type.SerializeToString() for value in inputs]
    try:
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        function = onnx.FunctionProto.FromString(build(version, call.SerializeToString(), types))
    except (ValueError, RuntimeError, IndexError, onnx.shape_inference.InferenceError) as error:
        raise OnnxError(f"ONNX cannot expand its definition: {first_line(error)}") from error
    if not function.node:
        raise OnnxError("ONNX has no definition of it for these attributes and input types")
    return function
