"""From a skeleton to a checked onnx-ir graph: local functions inlined, nodes in order."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass

from tritonops.onnx_import import registry
from tritonops.onnx_import.errors import OnnxError, first_line
from tritonops.onnx_import.files.reading import subgraphs
from tritonops.onnx_import.files.storage import Body, bodies, graphs, stored_tensors
from tritonops.onnx_import.limits import MAX_FOLDED_ELEMENTS, MAX_NESTING, MAX_NODES
from tritonops.onnx_import.tensors import decode, element_count, from_numpy


class ParsedModel:
    """A model's graph, and the way from the tensors in it to their ordinals and values."""

    def __init__(self, skeleton: bytes, large: Mapping[int, torch.Tensor]) -> None:
        proto = onnx.ModelProto.FromString(skeleton)
        self.protos = stored_tensors(proto)
        self._ordinals = {id(tensor): ordinal for ordinal, tensor in enumerate(self.protos)}
        self._skeleton, self._large = skeleton, large
        _check_names(proto)
        _spell_default_domain(proto)
        _check_size(proto)
        self.producer = proto.producer_name
        self._own_nodes = collections.Counter(
            (node.op_type, *node.output[:1]) for graph in graphs(proto) for node in graph.node
        )
        self.opsets = {entry.domain: entry.version for entry in proto.opset_import}
        self.graph = _inlined_graph(proto, self.opsets)
        _check_sources(self.graph)
        try:
            self.graph.sort()
        except ValueError as error:
            raise OnnxError("the graph has a cycle: a node depends on its own output") from error
        self.inputs = [value for value in self.graph.inputs if not value.is_initializer()]
        # The inputs that have an initializer as their default.
        self.defaults = {value.name or "": value for value in self.graph.inputs if value.is_initializer()}

    def is_in_the_file(self, node: ir.Node) -> bool:
        """Whether the node's first output tells it from all others, and it does not come from a local function."""
        return bool(node.outputs) and self._own_nodes[node.op_type, node.outputs[0].name] == 1

    @functools.cached_property
    def shapes(self) -> dict[str | None, list[int | str]]:
        """The shapes that ONNX can infer in the main graph, by name, where each size has a number or a name."""
        try:
            graph = onnx.shape_inference.infer_shapes(self._skeleton, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}
        axes = {info.name: info.type.tensor_type.shape.dim for info in (*graph.value_info, *graph.output)}
        found = {name: [axis.dim_value or axis.dim_param for axis in each] for name, each in axes.items()}
        return {name: sizes for name, sizes in found.items() if sizes and all(sizes)}

    def ordinal(self, tensor: ir.TensorProtocol) -> int | None:
        """Return a tensor's ordinal, or None if it comes from an operator's definition and not from the file."""
        return self._ordinals.get(id(tensor.raw))

    def values(self, tensor: ir.TensorProtocol) -> torch.Tensor:
        if not isinstance(tensor.raw, onnx.TensorProto):
            raise OnnxError(f"tensor {tensor.name!r} holds strings, which torch does not have")
        ordinal = self.ordinal(tensor)
        return from_numpy(decode(tensor.raw)) if ordinal is None else self.values_at(ordinal)

    def values_at(self, ordinal: int) -> torch.Tensor:
        return self._large[ordinal] if ordinal in self._large else from_numpy(decode(self.protos[ordinal]))

    def is_inline(self, ordinal: int) -> bool:
        """Whether the tensor is so small that the skeleton has its values."""
        return element_count(self.protos[ordinal]) <= MAX_FOLDED_ELEMENTS

    def integers(self, value: ir.Value | None) -> list[int] | None:
        """Return the elements of a small integer tensor that the file stores; None for any other value."""
        node = None if value is None else value.producer()
        while node is not None and node.op_type in ("Identity", "Cast") and node.inputs and node.inputs[0] is not None:
            value, node = node.inputs[0], node.inputs[0].producer()
        held = getattr(value, "const_value", None)
        if node is not None and node.op_type == "Constant":
            held = next((attribute.value for attribute in node.attributes.values()), None)
        if (
            isinstance(held, ir.serde.TensorProtoTensor)
            and held.dtype.is_integer()
            and held.size <= MAX_FOLDED_ELEMENTS
        ):
            return self.values(held).reshape(-1).tolist()
        return list(held) if isinstance(held, (tuple, list)) else None


def node_label(node: ir.Node) -> str:
    """Return the node's name, or for a node without one, that of its first output."""
    return node.name or next((output.name for output in node.outputs if output.name), "")


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def graphs_of(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH and attribute.value is not None:
            yield attribute.value
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.value or ()


def constants(graph: ir.Graph) -> Iterator[tuple[ir.TensorProtocol, ir.Value]]:
    """Yield every initializer and Constant, with its value in the graph."""
    for body in (graph, *graph.subgraphs()):
        yield from ((value.const_value, value) for value in body.initializers.values() if value.const_value is not None)
        for node in body:
            attribute = node.attributes.get("value") if (node.domain, node.op_type) == ("", "Constant") else None
            if attribute is not None and isinstance(attribute.value, ir.serde.TensorProtoTensor) and node.outputs:
                yield attribute.value, node.outputs[0]


def _check_names(model: onnx.ModelProto) -> None:
    """Refuse a name that is not UTF-8, which protobuf hands out as bytes."""
    names = [entry.domain for entry in model.opset_import]
    for body in bodies(model.graph, *model.functions):
        if isinstance(body, onnx.GraphProto):
            names += [item.name for item in (*body.input, *body.output, *body.initializer)]
        for node in body.node:
            names += (node.name, node.op_type, node.domain, *node.output, *(a.name for a in node.attribute))
    for name in names:
        if not isinstance(name, str):
            raise OnnxError(f"the model is damaged: the name {name!r} is not UTF-8")


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence onnx-ir, which logs the flaws that we raise as errors, with the file's names unescaped."""

    def is_severe(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    logger = logging.getLogger(ir.serde.__name__)
    logger.addFilter(is_severe)
    try:
        yield
    finally:
        logger.removeFilter(is_severe)


def _spell_default_domain(model: onnx.ModelProto) -> None:
    nodes = [node for body in bodies(model.graph, *model.functions) for node in body.node]
    imports = [entry for function in model.functions for entry in function.opset_import]
    for item in (*model.opset_import, *imports, *nodes):
        if item.domain == "ai.onnx":
            item.domain = ""


def _check_size(model: onnx.ModelProto) -> None:
    """Count what inlining would make, without making it."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    measured: dict[int, tuple[int, int]] = {}

    def measure(body: Body, depth: int) -> tuple[int, int]:
        if id(body) not in measured and depth <= MAX_NESTING:
            count, height = len(body.node), 0
            for node in body.node:
                called = functions.get((node.domain, node.op_type, node.overload))
                for inner in (*subgraphs(node), *([called] if called else [])):
                    inner_count, inner_height = measure(inner, depth + 1)
                    count, height = count + inner_count, max(height, inner_height + 1)
            if isinstance(body, onnx.GraphProto):
                return count, height
            measured[id(body)] = count, height
        if depth > MAX_NESTING or depth + measured[id(body)][1] > MAX_NESTING:
            raise OnnxError(f"a function calls itself, or functions and subgraphs nest more than {MAX_NESTING} deep")
        return measured[id(body)]

    count, _ = measure(model.graph, 0)
    if count > MAX_NODES:
        raise OnnxError(f"with its functions expanded the model has {count:,} nodes; the limit is {MAX_NODES:,}")


def _inlined_graph(proto: onnx.ModelProto, opsets: dict[str, int]) -> ir.Graph:
    if any(graph.sparse_initializer for graph in graphs(proto)):
        raise OnnxError("sparse initializers are not supported")
    for function in proto.functions:
        for entry in function.opset_import:
            _adopt_opset(function, entry, opsets.setdefault(entry.domain, entry.version))
    try:
        with _without_warnings():
            model = ir.serde.deserialize_model(proto)
        called = _called_functions(model, opsets)
        for identifier in set(model.functions) - called:
            del model.functions[identifier]
        for identifier in called:
            model.functions[identifier].sort()
        if called:
            InlinePass(_Numbering(model.graph))(model)
    except Exception as error:  # onnx-ir reports a malformed proto with many types, nested in each other
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise OnnxError(f"the model is malformed: {first_line(cause)}") from error
    return model.graph


class _Numbering:
    """Gives a function's nodes and values new names before each call of it is inlined.

    The inliner would choose the same ones, but counts up from 2 for each, which is quadratic in the calls.
    """

    def __init__(self, graph: ir.Graph) -> None:
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        self.taken = {("val", value.name) for value in values} | {("node", node.name) for node in graph}
        self.stems: dict[ir.Node | ir.Value, str] = {}
        self.counts: collections.Counter[tuple[str, str]] = collections.Counter()

    def __call__(self, function: ir.Function) -> bool:
        for node in function.all_nodes():
            self._rename("node", node)
            for value in node.outputs:
                self._rename("val", value)
        return True

    def _rename(self, kind: str, item: ir.Node | ir.Value) -> None:
        name = stem = self.stems.setdefault(item, item.name or kind)
        while (kind, name) in self.taken:
            self.counts[kind, stem] += 1
            name = f"{stem}_{self.counts[kind, stem] + 1}"
        self.taken.add((kind, name))
        item.name = name


def _adopt_opset(function: onnx.FunctionProto, entry: onnx.OperatorSetIdProto, version: int) -> None:
    """Give a function the model's opset, or refuse it if one of its operators differs between the two."""
    nodes = (node for body in bodies(function) for node in body.node if node.domain == entry.domain)
    for node in nodes if entry.version != version else ():
        own, models = (registry.find_schema(node.domain, node.op_type, opset) for opset in (entry.version, version))
        if getattr(own, "since_version", None) != getattr(models, "since_version", None):
            raise OnnxError(
                f"function {function.name!r} uses {node.op_type!r} of opset {entry.version}, "
                f"which is not that of the model's opset {version}"
            )
    entry.version = version


def _called_functions(model: ir.Model, opsets: dict[str, int]) -> set[ir.OperatorIdentifier]:
    """Return the local functions that the graph reaches. A registered handler takes the place of one."""
    called: set[ir.OperatorIdentifier] = set()
    pending = [model.graph]
    while pending and model.functions:
        for node in pending.pop().all_nodes():
            identifier = node.op_identifier()
            new = identifier in model.functions and identifier not in called
            if new and not registry.find_handler(node.domain, node.op_type, opsets.get(node.domain, 0)):
                called.add(identifier)
                pending.append(model.functions[identifier].graph)
    return called


def _check_sources(graph: ir.Graph) -> None:
    for node in graph:
        for value in node.inputs:
            if value is not None and not (
                value.producer() is not None or value.is_graph_input() or value.is_initializer()
            ):
                raise OnnxError(f"node {node_label(node)!r} reads {value.name!r}, which nothing produces")
        for inner in graphs_of(node):
            _check_sources(inner)
