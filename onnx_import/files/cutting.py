"""Edits of a ModelProto's graph: new initializers, other outputs, and the removal of what no output needs."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.reading import subgraphs


def add_initializer(model: onnx.ModelProto, graph: onnx.GraphProto, tensor: onnx.TensorProto) -> onnx.TensorProto:
    """Add a copy of `tensor` to one of the model's graphs, and return it. Before IR version 4 it is an input too."""
    graph.initializer.append(tensor)
    if model.ir_version < 4:
        graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return graph.initializer[-1]


def keep_only(items: Any, wanted: Callable[[Any], bool]) -> None:
    """Filter a repeated field in place, so that references to the items that stay remain good."""
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from (output.name for output in graph.output)
        for inner in graph.node:
            yield from _reads(inner)


def drop_unused(graph: onnx.GraphProto) -> set[str]:
    """Remove the nodes and initializers that no output needs, and return the names that are needed."""
    producers = {name: node for node in graph.node for name in node.output}
    needed, pending = set(), [output.name for output in graph.output]
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += _reads(producers[name]) if name in producers else ()
    dropped = {tensor.name for tensor in graph.initializer} - needed
    keep_only(graph.node, lambda node: not needed.isdisjoint(node.output))
    keep_only(graph.initializer, lambda tensor: tensor.name in needed)
    keep_only(graph.value_info, lambda info: info.name in needed)
    keep_only(graph.input, lambda info: info.name not in dropped)
    return needed


def cut(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    """Make `outputs` the graph's outputs, and drop the nodes, tensors and inputs that they do not need."""
    if isinstance(outputs, str) or not all(isinstance(name, str) for name in outputs):
        raise TypeError(f"outputs must be a list of names, got {outputs!r}")
    if not outputs or len(set(outputs)) < len(outputs):
        raise OnnxError(f"outputs must name at least one value, and each only once, got {list(outputs)}")
    names = {name for node in graph.node for name in node.output if name}
    names |= {item.name for item in (*graph.input, *graph.initializer)}
    for name in outputs:
        if name not in names:
            of_node = [output for node in graph.node if node.name == name for output in node.output]
            close = of_node or difflib.get_close_matches(name, names)
            hint = f"; did you mean one of {close}?" if close else ""
            raise OnnxError(f"outputs names {name!r}, which is no value of the main graph{hint}")
    declared = {output.name: output.SerializeToString() for output in graph.output}
    del graph.output[:]
    for name in outputs:
        graph.output.add(name=name).MergeFromString(declared.get(name, b""))
    needed = drop_unused(graph)
    keep_only(graph.input, lambda info: info.name in needed)
    keep_only(graph.value_info, lambda info: info.name not in outputs)
