"""Rewrites a file so that its batch is free, with the changes that `dynamic_batch` makes when it runs the graph."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from tritonops.onnx_import.batching.propagate import Batch
from tritonops.onnx_import.batching.rules import Edit
from tritonops.onnx_import.building.builder import Step
from tritonops.onnx_import.building.program import walk
from tritonops.onnx_import.building.shape_update import build_of
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.cutting import add_initializer, keep_only
from tritonops.onnx_import.files.parsing import graphs_of, node_label
from tritonops.onnx_import.files.storage import FreshNames, bodies, graphs
from tritonops.onnx_import.interface import Port


class _Writer:
    """Makes the new nodes. It uses only operators whose arguments are the same in every opset."""

    def __init__(self, model: onnx.ModelProto, batch: Batch, ports: Sequence[Port]) -> None:
        self.model, self.fixed, self.fresh = model, batch.fixed, FreshNames(model)
        self.nodes: list[onnx.NodeProto] = []
        index, axis = next(iter(batch.axes.items()))
        self._source, self._size = (ports[index].name, axis), ""
        self.start: list[onnx.NodeProto] = []  # those that find the batch size

    def node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its result. An input is a name, or integers."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        output = self.fresh(f"/batch/{op_type}")
        self.nodes.append(helper.make_node(op_type, names, [output], output, **attributes))
        return output

    def constant(self, values: Any, element_type: int = onnx.TensorProto.INT64) -> str:
        array, name = np.array(values, helper.tensor_dtype_to_np_dtype(element_type)), self.fresh("/batch/constant")
        return add_initializer(self.model, self.model.graph, onnx.numpy_helper.from_array(array, name)).name

    def taken(self) -> list[onnx.NodeProto]:
        nodes, self.nodes = self.nodes, []
        return nodes

    @property
    def size(self) -> str:
        """The batch size, as a list of one."""
        if not self._size:
            waiting = self.taken()
            self._size = self.node("Gather", self.node("Shape", self._source[0]), [self._source[1]])
            self.start, self.nodes = self.taken(), waiting
        return self._size

    def changed(
        self,
        sizes: str,
        count: int,
        fixed: Mapping[int, int],
        each: Mapping[int, int],
        kind: int = onnx.TensorProto.INT64,
    ) -> str:
        """Change a list of `count` sizes, so that some are `fixed` numbers and some are numbers for `each` sample."""
        kept = self.node("Mul", sizes, self.constant([at not in fixed and at not in each for at in range(count)], kind))
        if fixed:
            kept = self.node("Add", kept, self.constant([fixed.get(at, 0) for at in range(count)], kind))
        return (
            self.node("Add", kept, self.node("Mul", self.size, [each.get(at, 0) for at in range(count)]))
            if each
            else kept
        )

    def reshaped(self, x: str, axes: Sequence[int], fixed: Mapping[int, int], each: Mapping[int, int]) -> str:
        """Reshape `x` to the sizes that it has at `axes`, but for those that are `changed`."""
        sizes = self.node("Gather", self.node("Shape", x), list(axes))
        return self.node("Reshape", x, self.changed(sizes, len(axes), fixed, each))

    def tiled(self, x: str, rank: int, axis: int) -> str:
        others = [int(at != axis) for at in range(rank)]
        return self.node("Tile", x, self.node("Add", others, self.node("Mul", self.size, [1 - n for n in others])))

    def stacked(self, x: str, value: Value) -> str:
        """Give `x` a new first axis that counts the samples."""
        sizes, axis = _sizes(value), value.batch_axis
        if axis is None:
            shape = self.node("Concat", [1], self.node("Shape", x), axis=0)
            return self.tiled(self.node("Reshape", x, shape), len(sizes) + 1, 0)
        split = self.reshaped(x, [*range(axis + 1), *range(axis, len(sizes))], {axis + 1: sizes[axis]}, {axis: 1})
        order = [axis, *range(axis), *range(axis + 1, len(sizes) + 1)]
        return self.node("Transpose", split, perm=order) if axis else split

    def edited(self, x: str, edit: Edit, step: Step | None = None) -> str:
        kind, _, value, axis, number = edit
        sizes = _sizes(value)
        if kind == "repeat":
            one = x if self.fixed == 1 else self.node("Gather", x, range(sizes[axis] // self.fixed), axis=axis)
            return self.tiled(one, len(sizes), axis)
        if kind == "stack":
            return self.stacked(x, value)
        if kind == "move":
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(sizes) + 1)]
            beside = self.node("Transpose", self.stacked(x, value), perm=order)
            merged = {axis: sizes[axis] or 1}
            return self.reshaped(beside, [at for at in range(len(sizes) + 1) if at != axis], {}, merged)
        assert step is not None
        if kind == "offset":  # as `offset_indices`
            column = [int(at == axis) for at in range(sizes[-1])]
            firsts = self.node("Range", 0, self.node("Gather", self.size, 0), 1)
            firsts = self.node(
                "Mul", self.node("Reshape", firsts, [-1, *[1] * len(sizes)]), np.multiply(column, number)
            )
            negative = self.node("Cast", self.node("Less", x, 0), to=onnx.TensorProto.INT64)
            return self.node(
                "Add", self.node("Add", x, self.node("Mul", negative, np.multiply(column, number))), firsts
            )
        assert value.host is not None
        elements, count = value.host.reshape(-1).tolist(), value.host.size
        if value.literal and (kind == "set" or (step.node.op_type == "Reshape" and -1 not in elements)):
            elements[axis] = number if kind == "set" else -1
            return self.constant(elements, value.element_type)
        change = {axis % count: number}
        return self.changed(x, count, *((change, {}) if kind == "set" else ({}, change)), value.element_type)

    def as_one_sample(self, result: str, step: Step) -> str:
        """Return what a Shape or a Size gives at the file's own batch size, which the nodes after it count on."""
        value = step.inputs[0] or Value()
        if step.node.op_type == "Size":
            return self.node("Mul", self.node("Div", result, self.node("Gather", self.size, 0)), self.fixed)
        axes = range(len(_sizes(value)))[step.node.attributes.get_int("start") : step.node.attributes.get_int("end")]
        if value.batch_axis is None or value.batch_axis not in axes:
            return result
        return self.changed(result, len(axes), {axes.index(value.batch_axis): _sizes(value)[value.batch_axis]}, {})


def _sizes(value: Value) -> Any:
    if value.sizes is None:
        raise OnnxError("the rank of an output is unknown")
    return value.sizes


def _inner(step: Step) -> Iterator[Step]:
    for part in step.parts:
        yield part
        yield from _inner(part)


def _to_change(steps: Sequence[Step], batch: Batch) -> Iterator[Step]:
    """Yield the steps whose nodes do not serve every batch as they are."""
    for step in steps:
        node = step.node
        if any(graphs_of(node)):
            yield from _to_change(step.parts, batch)
        elif step.parts:
            # An operator that was expanded takes any batch by itself, as long as that comes first in its data.
            kinds = {edit.kind for part in _inner(step) for edit in batch.edits.get(part.node, ())}
            values = [value for value in (*step.inputs, *step.outputs) if value is not None]
            is_shared = any(v is not None and v.weight is None and not v.is_batched for v in step.inputs[:3])
            is_shared |= any(v.batch_axis is None and (v.rank or 0) > 2 and not v.failed for v in values)
            if kinds and ("move" in kinds or any(v.batch_axis for v in values) or ("repeat" in kinds and is_shared)):
                raise OnnxError(f"node {node_label(node)!r} ({node.op_type}) cannot take the batch as it lies")
        elif batch.edits.get(node) or (node.op_type in ("Shape", "Size") and (step.inputs[0] or Value()).is_batched):
            yield step


def free_batch(original: onnx.ModelProto, batch: Batch) -> onnx.ModelProto:
    """Return a copy of a model that takes any batch size. If there can be none, an `OnnxError` says why."""
    build = build_of(original, batch)
    inputs, outputs = [Port.of(v) for v in build.model.inputs], [Port.of(v) for v in build.model.graph.outputs]
    _, results, steps = walk(build, inputs)
    if batch.by_sample or build.problems:
        raise OnnxError(next(iter(batch.by_sample), None) or str(build.problems[0]))
    changes, model = list(_to_change(steps, batch)), onnx.ModelProto()
    model.CopyFrom(original)
    if model.functions and not all(build.model.is_in_the_file(step.node) for step in changes):
        del model.graph.node[:], model.functions[:]
        model.graph.node.extend(map(ir.serde.serialize_node, build.model.graph))
        declared = {entry.domain for entry in model.opset_import}
        model.opset_import.extend(
            helper.make_opsetid(*each) for each in build.model.opsets.items() if each[0] not in declared
        )
    writer = _Writer(model, batch, inputs)
    _edit_nodes(model, writer, changes, batch)

    first, axis = next(iter(batch.axes.items()))
    name = (inputs[first].shape or ())[axis]
    name = name if isinstance(name, str) and name != "?" else "batch"
    formal = {info.name: info for info in model.graph.input}
    for index, axis in batch.axes.items():
        formal[inputs[index].name].type.tensor_type.shape.dim[axis].dim_param = name
    _edit_outputs(model.graph, writer, results, batch.output_axes(inputs, outputs, results), name)
    for node in reversed(writer.start):
        model.graph.node.insert(0, node)
    _forget_sizes(model, [step.node.inputs[edit.slot] for step in changes for edit in batch.edits.get(step.node, ())])
    return model


def _edit_nodes(model: onnx.ModelProto, writer: _Writer, changes: Sequence[Step], batch: Batch) -> None:
    steps = {step.node.outputs[0].name: step for step in changes}
    counts = collections.Counter(name for graph in graphs(model) for node in graph.node for name in node.output[:1])
    for name, step in steps.items():
        if counts[name or ""] != 1:
            raise OnnxError(f"node {node_label(step.node)!r} shares the name of its result with another")
    for graph in reversed(graphs(model)):  # inner ones first, since the nodes are copied
        for node in graph.node:
            if (found := steps.get(next(iter(node.output), ""))) is None:
                writer.nodes.append(node)
            elif edits := batch.edits.get(found.node):
                for edit in edits:
                    if edit.kind == "ends":
                        next(each for each in node.attribute if each.name == "ends").ints[edit.axis] = edit.number
                    else:
                        node.input[edit.slot] = writer.edited(node.input[edit.slot], edit, found)
                writer.nodes.append(node)
            else:
                name, node.output[0] = node.output[0], writer.fresh(f"/batch/{node.op_type}")
                writer.nodes.append(node)
                writer.as_one_sample(node.output[0], found)
                writer.nodes[-1].output[0] = name
        nodes = writer.taken()
        del graph.node[:]
        graph.node.extend(nodes)


def _edit_outputs(
    graph: onnx.GraphProto, writer: _Writer, results: Sequence[Value], axes: Sequence[int | None], name: str
) -> None:
    """Join each output's samples as the module does, and declare the batch there."""
    renamed: dict[str, str] = {}
    for output, value, axis in zip(graph.output, results, axes, strict=True):
        axis = (0 if _sizes(value)[:1] == (1,) else None) if axis == -1 else axis
        if (axis is None or axis != value.batch_axis) and output.name not in renamed:
            if not any(output.name in node.output for node in graph.node):
                raise OnnxError(f"the output {output.name!r} is an input or an initializer")
            renamed[output.name] = inner = writer.fresh("/batch/output")
            kind: Any = "stack" if axis is None else "repeat" if value.batch_axis is None else "move"
            writer.edited(inner, Edit(kind, 0, value, axis or 0))
            writer.nodes[-1].output[0] = output.name
        tensor = output.type.tensor_type
        if tensor.HasField("shape") and axis is None:
            tensor.shape.dim.insert(0, onnx.TensorShapeProto.Dimension(dim_param=name))
        elif axis is not None and axis < len(tensor.shape.dim):
            is_batch = value.sizes is None or value.sizes[axis] in (writer.fixed, None)
            tensor.shape.dim[axis].dim_param = name if is_batch else writer.fresh(f"{output.name}_size")
    for body in bodies(graph) if renamed else ():
        for node in body.node:
            node.input[:], node.output[:] = ([renamed.get(n, n) for n in side] for side in (node.input, node.output))
    graph.node.extend(writer.taken())


def _forget_sizes(model: onnx.ModelProto, replaced: Sequence[ir.Value | None]) -> None:
    """Drop the shapes that are stated for inner values, and the `replaced` initializers that nothing reads any more."""
    stored = {tensor.name for graph in graphs(model) for tensor in graph.initializer}
    read = {name for graph in graphs(model) for node in graph.node for name in node.input}
    read |= {output.name for graph in graphs(model) for output in graph.output}
    unread = {value.name for value in replaced if value is not None} & stored - read
    for graph in graphs(model):
        for items in (graph.initializer, graph.input, graph.value_info):
            keep_only(items, lambda item: item.name not in unread)
        for info in (*graph.value_info, *(() if graph is model.graph else graph.output)):
            if info.name not in stored and info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")
