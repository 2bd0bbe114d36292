"""Rewrites older files in the operators of opset 7 or of their own later one, before anything else reads them.

onnx's version converter is not used: it puts the operand of `broadcast=1, axis=1` on axis 0, and stops at a free size.
A node that cannot be rewritten stays as it is, and is then refused by name like any other.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from tritonops.onnx_import import registry
from tritonops.onnx_import.files.cutting import add_initializer
from tritonops.onnx_import.files.reading import subgraphs
from tritonops.onnx_import.limits import OLDEST_OPSET
from tritonops.onnx_import.tensors import decode

_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
# Hints to runtimes that opset 7 dropped. A batch norm's mode shows in its number of outputs, as it has since.
_DROPPED = ("consumed_inputs", "is_test", "output_sequence")
_TO_THE_END = 2**31 - 1
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)

_Rules = dict[str, Callable[["_Node"], None]]  # by operator


class _Model:
    """What is known of a model's values, and the names that it has used."""

    def __init__(self, proto: onnx.ModelProto, opset: int) -> None:
        self.proto, self.opset, self.graphs = proto, opset, [proto.graph]
        for graph in self.graphs:
            self.graphs += [inner for node in graph.node for inner in subgraphs(node)]
        nodes = [node for graph in self.graphs for node in graph.node]
        self.constants = {tensor.name: tensor for graph in self.graphs for tensor in graph.initializer}
        self.constants |= {
            n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant" and n.output and n.attribute
        }
        self.names = {name for node in nodes for name in node.output} | self.constants.keys()
        self.names |= {info.name for graph in self.graphs for info in graph.input}
        self.types: dict[str, Any] = {}

    def rewrite(self, rules: _Rules) -> None:
        for graph in reversed(self.graphs):  # inner ones first, since a node that is rewritten is copied
            for position in reversed(range(len(graph.node))):
                proto = graph.node[position]
                if proto.domain in ("", "ai.onnx") and proto.op_type in rules:
                    with contextlib.suppress(*_MALFORMED):
                        rules[proto.op_type](node := _Node(self, proto))
                        node.write(graph, position)

    def infer(self, pending: Container[str]) -> None:
        """Find the types, while each `pending` node passes on its first input, whose shape its result has."""
        probe = onnx.ModelProto()
        probe.CopyFrom(self.proto)
        graphs = _Model(probe, self.opset).graphs
        for graph in graphs:
            for tensor in graph.initializer:
                self.types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims).tensor_type
            for node in graph.node:
                if node.op_type in ("Equal", "Greater", "Less"):
                    node.input[1:] = node.input[:1]
                elif node.op_type in pending and node.op_type not in ("ConstantFill", "Tile"):
                    node.op_type, node.input[:], node.output[:] = "Identity", node.input[:1], node.output[:1]
                    del node.attribute[:]
        with contextlib.suppress(*_MALFORMED, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            graphs = _Model(onnx.shape_inference.infer_shapes(probe), self.opset).graphs
        infos = [info for graph in graphs for info in (*graph.output, *graph.value_info, *graph.input)]
        self.types = {info.name: info.type.tensor_type for info in infos} | self.types

    def fresh(self, name: str) -> str:
        options = (name.format(f"_{count}" if count else "") for count in itertools.count())
        self.names.add(name := next(option for option in options if option not in self.names))
        return name


class _Node:
    """A node that is being rewritten. The nodes that `add` makes come before it."""

    def __init__(self, model: _Model, proto: NodeProto) -> None:
        self.model, self.proto, self.op_type, self.inputs = model, proto, proto.op_type, list(proto.input)
        self.attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        self.before: list[NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._prefix = (proto.name or proto.output[0]).replace("{", "").replace("}", "")

    def sizes(self, slot: int) -> list[int] | None:
        """Return an input's sizes, with 0 for each that is not known."""
        kind = self.model.types.get(self.inputs[slot])
        return [dim.dim_value for dim in kind.shape.dim] if kind and kind.HasField("shape") else None

    def known(self, slot: int) -> Any:
        tensor = self.model.constants[self.inputs[slot]]
        if tensor.data_location == TensorProto.EXTERNAL:
            raise LookupError("its data file has not been checked yet")
        return decode(tensor).astype(np.int64)

    def constant(self, values: Any, element_type: int | None = None) -> str:
        """Add a constant, by default of the first input's type. Its name marks it as no weight."""
        like = self.model.types.get(self.inputs[0]) if element_type is None else None
        dtype = helper.tensor_dtype_to_np_dtype(element_type or (like and like.elem_type) or TensorProto.FLOAT)
        name = self.model.fresh(f"{self._prefix}/Constant{{}}_output_0")
        self.tensors.append(onnx.numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = self.model.fresh(f"{self._prefix}/{op_type}{{}}_output_0")
        self.before.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def become(self, op_type: str, *inputs: str, **attributes: Any) -> None:
        self.op_type, self.inputs, self.attributes = op_type, list(inputs), attributes

    def write(self, graph: onnx.GraphProto, position: int) -> None:
        old = {attribute.name: attribute for attribute in self.proto.attribute}
        attributes = [
            old[name]
            if name in old and _is_same(helper.get_attribute_value(old[name]), value)
            else helper.make_attribute(name, value)
            for name, value in self.attributes.items()
        ]
        new = helper.make_node(self.op_type, self.inputs, self.proto.output, self.proto.name, self.proto.doc_string)
        new.attribute.extend(attributes)
        self.proto.CopyFrom(new)
        for node in reversed(self.before):
            graph.node.insert(position, node)
        for tensor in self.tensors:
            add_initializer(self.model.proto, self.model.proto.graph, tensor)


def _is_same(old: Any, new: Any) -> bool:
    return type(old) is type(new) and old == new


def _align(node: _Node, axis: int) -> None:
    """Make the second input broadcast from `axis` of the first on, and not from the end."""
    first, second = node.sizes(0), node.sizes(1)
    if first is not None and second is not None:
        missing = len(first) - axis % len(first) - len(second)
        if second and missing > 0:
            node.inputs[1] = node.add("Unsqueeze", node.inputs[1], axes=list(range(len(second), len(second) + missing)))
        return
    if axis < 0:
        raise ValueError("an axis from the end needs the ranks")
    # Without the ranks: once the axes are reversed, the start is the end.
    shifted = node.add("Unsqueeze", node.inputs[1], axes=list(range(axis))) if axis else node.inputs[1]
    node.become(
        "Transpose", node.add(node.op_type, node.add("Transpose", node.inputs[0]), node.add("Transpose", shifted))
    )


def _broadcast(node: _Node) -> None:
    axis, is_broadcast = node.attributes.pop("axis", None), node.attributes.pop("broadcast", 0)
    if is_broadcast and axis is not None:
        _align(node, axis)


def _prelu(node: _Node) -> None:
    """Align a vector of slopes with the channels."""
    slopes = node.sizes(1)
    if slopes is not None and len(slopes) == 1 and slopes != [1] and len(node.sizes(0) or "nc") > 1:
        _align(node, 1)


def _tile(node: _Node) -> None:
    if len(node.inputs) == 3:
        repeats = [1] * len(node.sizes(0))  # type: ignore[arg-type]
        repeats[node.known(2).item()] = node.known(1).item()
        node.become("Tile", node.inputs[0], node.constant(repeats, TensorProto.INT64))


def _renamed(node: _Node) -> None:
    """Respell the arguments that opsets 1 to 5 wrote otherwise."""
    op_type, attributes = node.op_type, node.attributes
    if op_type == "Gemm":
        attributes.pop("broadcast", None)
    elif op_type == "Cast" and isinstance(attributes["to"], bytes):
        attributes["to"] = TensorProto.DataType.Value(attributes["to"].decode().upper())
    elif op_type == "Concat":
        attributes.setdefault("axis", 1)
    elif op_type == "Pad" and "paddings" in attributes:
        attributes["pads"] = attributes.pop("paddings")
    elif op_type.endswith("LpPool") and float(attributes["p"]).is_integer():
        attributes["p"] = int(attributes["p"])
    elif op_type == "Reshape" and "shape" in attributes:
        node.inputs.append(node.constant(attributes.pop("shape"), TensorProto.INT64))
    elif op_type == "Selu" and node.model.opset < 6:
        node.attributes = {"alpha": 1.6732, "gamma": 1.0507} | attributes
    elif op_type == "Split" and len(node.inputs) == 2:
        attributes["split"], node.inputs = node.known(1).tolist(), node.inputs[:1]
    elif op_type == "Upsample":
        if "scales" not in attributes:
            attributes["scales"] = [1.0, 1.0, attributes.pop("height_scale"), attributes.pop("width_scale")]
        attributes["mode"] = attributes.get("mode", b"nearest").replace(b"bilinear", b"linear")


def _per_channel_norm(node: _Node) -> None:
    """Make a usual batch norm of MXNet's, which says `spatial=0` even in opsets that lack the attribute."""
    x, scale = node.sizes(0) or [0, 0], node.sizes(1)
    is_per_channel = scale is not None and len(scale) == 1 and (len(x) < 2 or x[1] in (0, scale[0]))
    if node.attributes["spatial"] or is_per_channel:
        del node.attributes["spatial"]


def _experimental(node: _Node) -> None:
    """Spell out an operator that ONNX withdrew, but that the converters from Core ML and Caffe2 wrote."""
    op_type, given, x = node.op_type, node.attributes, node.inputs[0]

    def times(value: str, name: str) -> str:
        return node.add("Mul", value, node.constant(given.pop(name, 1.0)))

    if op_type == "ImageScaler":
        last = "Add", times(x, "scale"), node.constant(np.reshape(given.pop("bias", 0.0), (-1, 1, 1)))
    elif op_type == "Affine":
        last = "Add", times(x, "alpha"), node.constant(given.pop("beta", 0.0))
    elif op_type == "Scale":
        last = "Mul", x, node.constant(given.pop("scale", 1.0))
    elif op_type == "ThresholdedRelu":  # the maximum keeps an infinity from meeting a zero
        alpha, like = given.pop("alpha", 1.0), node.model.types.get(x)
        above = node.add("Cast", node.add("Greater", x, node.constant(alpha)), to=(like and like.elem_type) or 1)
        last = "Mul", node.add("Clip", x, min=alpha), above
    else:
        function = {"ScaledTanh": "Tanh", "ParametricSoftplus": "Softplus"}[op_type]
        last = "Mul", node.add(function, times(x, "beta")), node.constant(given.pop("alpha"))
    node.become(*last, **given)


def _crop(node: _Node) -> None:
    (left, top, right, bottom), size = node.attributes.pop("border"), node.attributes.pop("scale", None)
    ends = [top + size[0], left + size[1]] if size else [-bottom or _TO_THE_END, -right or _TO_THE_END]
    bounds = {"starts": [top, left], "ends": ends, "axes": [2, 3]}
    if node.model.opset < 10:
        node.become("Slice", node.inputs[0], **bounds, **node.attributes)
    else:
        node.become(
            "Slice", node.inputs[0], *(node.constant(b, TensorProto.INT64) for b in bounds.values()), **node.attributes
        )


def _constant_fill(node: _Node) -> None:
    """Rewrite a ConstantFill, which is how PyTorch before 1.1 wrote the initial state of a recurrent layer."""
    given = node.attributes
    if given.pop("input_as_shape") and not given.get("extra_shape"):
        (rank,) = node.sizes(0)  # type: ignore[misc]
        one = node.constant(np.full([1] * rank, given.pop("value", 0.0)), given.pop("dtype", TensorProto.FLOAT))
        node.become("Tile", one, node.inputs[0], **given)


def upgrade(proto: onnx.ModelProto) -> None:
    """Rewrite `proto` in place. A file that needs none of this is left as it is."""
    entries = [entry for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    if not entries or entries[-1].version < 1:
        return
    model = _Model(proto, entries[-1].version)
    nodes = [node for graph in model.graphs for node in graph.node if node.domain in ("", "ai.onnx")]
    local = {function.name for function in proto.functions if function.domain in ("", "ai.onnx")}

    withdrawn = ("ImageScaler", "Affine", "Scale", "ScaledTanh", "ParametricSoftplus")
    # Only the second kind of rule needs the values' types.
    plain: _Rules = {"Crop": _crop}
    typed: _Rules = {"ConstantFill": _constant_fill}
    typed |= dict.fromkeys((*withdrawn, *["ThresholdedRelu"] * (model.opset < 10)), _experimental)
    # A handler or a local function that the user has given one of those names comes first.
    plain, typed = (
        {
            name: rule
            for name, rule in rules.items()
            if name not in local and not registry.find_handler("", name, model.opset)
        }
        for rules in (plain, typed)
    )
    if any(a.name == "spatial" and (not a.i or model.opset >= 9) for node in nodes for a in node.attribute):
        typed["BatchNormalization"] = _per_channel_norm
    if model.opset < OLDEST_OPSET:
        for node in nodes:
            for index in reversed([index for index, a in enumerate(node.attribute) if a.name in _DROPPED]):
                if node.attribute[index].name == "is_test" and node.attribute[index].i and node.op_type != "Dropout":
                    del node.output[1:]
                del node.attribute[index]
        spelled = ("Gemm", "Cast", "Concat", "Pad", "LpPool", "GlobalLpPool", "Reshape", "Selu", "Split", "Upsample")
        plain |= dict.fromkeys(spelled, _renamed)
        typed |= dict.fromkeys(_BROADCASTING, _broadcast) | {"PRelu": _prelu, "Tile": _tile}
        for entry in entries:
            entry.version = OLDEST_OPSET
    present = {node.op_type for node in nodes}
    if not present.isdisjoint(plain):
        model.rewrite(plain)
    if not present.isdisjoint(typed):
        model.infer(typed)
        model.rewrite(typed)
