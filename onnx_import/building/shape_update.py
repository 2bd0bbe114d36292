"""Brings the sizes that a model states up to date, once its graph or the sizes of its weights have changed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from tritonops.onnx_import.batching.propagate import Batch
from tritonops.onnx_import.building.builder import Build, Step
from tritonops.onnx_import.building.program import walk
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError, first_line
from tritonops.onnx_import.files.cutting import add_initializer
from tritonops.onnx_import.files.parsing import ParsedModel, node_label
from tritonops.onnx_import.files.storage import graphs, pending_number
from tritonops.onnx_import.handlers.shapes import intact_axes
from tritonops.onnx_import.interface import Port
from tritonops.onnx_import.weights import Held


def _onnx_objection(model: onnx.ModelProto) -> str | None:
    """Return what ONNX's own inference objects to, if anything."""
    try:
        onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        return first_line(error)
    return None


def build_of(model: onnx.ModelProto, batch: Batch | None = None) -> Build:
    """Return what a walk needs, for a model whose pending tensors do not have their values yet."""
    parsed = ParsedModel(model.SerializeToString(), {})
    held = [Held("", ordinal) for ordinal, tensor in enumerate(parsed.protos) if pending_number(tensor) is not None]
    return Build(parsed, held, batch)


def _walk(model: onnx.ModelProto) -> tuple[list[Value], list[Step]]:
    build = build_of(model)
    return walk(build, [Port.of(value) for value in build.model.inputs])[1:]


def _reshapes(steps: Sequence[Step]) -> Iterator[tuple[str, Value, Value]]:
    """Return the result's name, the data and the shape, where that is known on the host."""
    for step in steps:
        if step.node.op_type == "Reshape" and step.place is not None:
            x, shape = (value or Value() for value in step.inputs)
            if shape.host is not None:
                yield step.node.outputs[0].name or "", x, shape


class Before(NamedTuple):
    """What is noted of a model before it is edited."""

    is_valid: bool  # for ONNX's own inference, which is stricter than runtimes are
    intact: dict[str, dict[int, int]]  # for each Reshape, its `intact_axes`

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Before:
        reshapes = _reshapes(_walk(model)[1])
        intact = {name: intact_axes(x.sizes, np.ravel(shape.host).tolist()) for name, x, shape in reshapes}  # type: ignore[arg-type]
        return cls(not _onnx_objection(model), intact)


def _mend_a_reshape(model: onnx.ModelProto, steps: Sequence[Step], intact: dict[str, dict[int, int]]) -> bool:
    """Give the first Reshape that repeats an axis's old size the new one. False if there is none."""
    graph = model.graph
    for name, x, shape in _reshapes(steps):
        old: list[Any] = np.ravel(shape.host).tolist()  # type: ignore[arg-type]
        change = np.zeros(len(old), np.int64)
        for axis, source in intact.pop(name, {}).items():
            size = x.sizes[source] if x.sizes and source < len(x.sizes) else None
            change[axis] = (size or old[axis]) - old[axis]
        positions = (
            [position for position, node in enumerate(graph.node) if name in node.output] if change.any() else []
        )
        if positions:
            node, stored = graph.node[positions[0]], f"{name}/shape_{len(graph.initializer)}"
            sizes = change + old if shape.literal else change
            add_initializer(model, graph, onnx.numpy_helper.from_array(sizes, stored))
            if not shape.literal:
                graph.node.insert(
                    positions[0], onnx.helper.make_node("Add", [node.input[1], stored], [f"{stored}_sum"])
                )
            node.input[1] = stored if shape.literal else f"{stored}_sum"
            return True
    return False


def declare_sizes(model: onnx.ModelProto, earlier: Before) -> None:
    """Mend Reshape nodes and the outputs' shapes. Sizes that do not fit each other are refused."""
    graph, before = model.graph, [Port.of_proto(output.name, output.type) for output in model.graph.output]
    sizes = {tensor.name: tensor for tensor in graph.initializer}
    for body in graphs(model):
        for info in (*body.input, *body.value_info, *body.output):
            if (tensor := sizes.get(info.name)) is not None:
                info.type.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        for info in (*body.value_info, *graph.output):
            if info.type.tensor_type.HasField("shape") and info.name not in sizes:
                info.type.tensor_type.ClearField("shape")

    results, steps = _walk(model)
    while _mend_a_reshape(model, steps, earlier.intact):
        results, steps = _walk(model)
    for step in steps:
        _check_sizes(step)
    if earlier.is_valid and (objection := _onnx_objection(model)):
        raise OnnxError(f"the model cannot be saved, as its sizes no longer fit each other: {objection}")

    # ONNX's inference keeps the names of free sizes, and ours follows more of the arithmetic on shapes.
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.output
    for output, old, theirs, ours in zip(graph.output, before, inferred, results, strict=True):
        ports = [Port.of_proto("", kind) for kind in (theirs.type, ours.type) if kind is not None]
        shapes = [port.shape for port in ports if port.shape is not None]
        if old.shape is not None:
            shapes.append(tuple(size if isinstance(size, str) else "?" for size in old.shape))
        if not output.type.WhichOneof("value"):
            output.type.CopyFrom(theirs.type if theirs.type.WhichOneof("value") else ours.type or theirs.type)
        if shapes:
            axes = zip(*(shape for shape in shapes if len(shape) == len(shapes[0])), strict=True)
            shape = [next((n for n in axis if not str(n).startswith(("?", "unk__"))), None) for axis in axes]
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(output.type.tensor_type.elem_type, shape))


def _check_sizes(step: Step) -> None:
    """Check the sizes that surgery changes, most of which ONNX's inference does not compare."""
    node, (x, weight, bias, *_) = step.node, [(value or Value()).sizes for value in (*step.inputs, None, None, None)]
    if node.domain or not weight:
        return
    pairs: list[tuple[str, int | None, int | None]] = []
    if node.op_type in ("Conv", "ConvTranspose") and len(weight) > 2 and weight[1] is not None:
        sides = (weight[0], weight[1] * node.attributes.get_int("group", 1))
        takes, gives = sides if node.op_type == "ConvTranspose" else sides[::-1]
        pairs = [("input", x[1] if x else None, takes), ("bias", bias[0] if bias else None, gives)]
    elif node.op_type == "Gemm" and len(weight) == 2 and not node.attributes.get_int("transA"):
        gives, takes = weight if node.attributes.get_int("transB") else weight[::-1]
        pairs = [("input", x[-1] if x else None, takes), ("bias", bias[-1] if bias and bias[-1] != 1 else None, gives)]
    elif node.op_type in ("BatchNormalization", "InstanceNormalization") and x and len(x) > 1 and len(weight) == 1:
        pairs = [("input", x[1], weight[0]), ("bias", bias[0] if bias else None, weight[0])]
    elif node.op_type == "Reshape" and x and (result := step.outputs[0].sizes):
        counts = {None if None in sizes else math.prod(sizes) for sizes in (x, result)}  # type: ignore[arg-type]
        if None not in counts and len(counts) > 1:
            raise OnnxError(f"node {node_label(node)!r} (Reshape) cannot be saved: its input {x} does not fit {result}")
    for what, size, wanted in pairs:
        if None not in (size, wanted) and size != wanted:
            raise OnnxError(
                f"node {node_label(node)!r} ({node.op_type}) cannot be saved: its {what} has {size} channels, "
                f"but its weight {getattr(node.inputs[1], 'name', '')!r} is for {wanted}"
            )
