"""Walks an ONNX graph once, and turns each node into calls, host arithmetic or a constant."""

from __future__ import annotations

import keyword
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from torch import fx

from tritonops.onnx_import import registry
from tritonops.onnx_import.batching.propagate import Batch
from tritonops.onnx_import.batching.rules import NoRule
from tritonops.onnx_import.batching.samples import BySample
from tritonops.onnx_import.building import host
from tritonops.onnx_import.building.body import written
from tritonops.onnx_import.building.context import NodeContext, Subgraph
from tritonops.onnx_import.building.definitions import definition
from tritonops.onnx_import.building.emitter import Emitter, call_layer
from tritonops.onnx_import.building.inference import infer_types
from tritonops.onnx_import.building.values import Value, fits_host, literal_value, tensor_type
from tritonops.onnx_import.errors import OnnxError, Problem, first_line
from tritonops.onnx_import.files.parsing import ParsedModel, graphs_of, node_label, operator_name
from tritonops.onnx_import.layers.finding import LayerSpec
from tritonops.onnx_import.registry import Handler, Place
from tritonops.onnx_import.tensors import HALVES
from tritonops.onnx_import.weights import Held

_SIZED_BY_DATA = ("NonZero", "Unique", "Compress", "NonMaxSuppression", "SplitToSequence")


class Step(NamedTuple):
    """What became of one node. `parts` are the steps of its subgraphs or of its definition."""

    node: ir.Node
    place: Place | None
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    parts: Sequence[Step]


@dataclass
class Build:
    """What the builders of all the graphs in a model share."""

    model: ParsedModel
    held: Sequence[Held]
    batch: Batch | None = None
    layers: Sequence[LayerSpec] = ()
    opened: Collection[int] = ()  # the layers that the program calls, which follow the held tensors in its `weights`
    given: Sequence[str] = ()  # the inputs that the program takes after the usual ones, in place of their defaults
    problems: list[Problem] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.opened = frozenset(self.opened)
        calls = [(index, call) for index, spec in enumerate(self.layers) for call in spec.calls]
        self.calls = {node: (index, call) for index, call in calls for node in (call.first, call.last)}
        norms = [spec for spec in self.layers if spec.op_type == "BatchNormalization"]
        self.modes = {call.first: index for index, spec in enumerate(norms, 1) for call in spec.calls}
        self.ranks: dict[int, int | None] = {}  # of each layer's input
        self.stored: dict[int, Value] = {}  # by ordinal
        self.copies = {reader: index for index, held in enumerate(self.held) for reader in held.copied_for}
        self.indices = {held.ordinal: index for index, held in enumerate(self.held) if not held.copied_for}
        self.flat = {spec.flat_bias for spec in self.layers}
        self.weights: dict[int, Value] = {}  # by index, the held tensors in the file's type and shape

    def as_held(self, index: int) -> Value:
        """Return a held tensor in the type and shape that the module has it in."""
        held = self.held[index]
        proto = self.model.protos[held.ordinal]
        sizes = [math.prod(proto.dims)] if index in self.flat else proto.dims
        kind = tensor_type(onnx.TensorProto.FLOAT if held.is_widened else proto.data_type, sizes)
        return Value(kind, weight=index, name=held.key, is_dequantized=held.quantization is not None)


@dataclass
class Builder:
    """Builds the nodes of one scope."""

    build: Build
    emit: Emitter
    opsets: Mapping[str, int]
    batch: Batch | None  # None also where the nodes get one sample at a time
    names: ChainMap[str | None, Value | None] = field(default_factory=ChainMap)
    steps: list[Step] = field(default_factory=list)
    defines: ir.Node | None = None  # the node whose definition this is

    def inline(self, graph: ir.Graph, inputs: Sequence[Value | None]) -> list[Value]:
        """Add a graph's nodes to this one, and return its outputs."""
        inner = replace(self, names=self.names.new_child())
        formal = [value.name for value in graph.inputs if not value.is_initializer()]
        if len(inputs) != len(formal):
            raise OnnxError(f"its graph takes {len(formal)} inputs, not {len(inputs)}")
        inner.names.update(zip(formal, inputs, strict=True))
        for node in graph:
            inner._add(node)
        return [inner._look_up(value) or Value() for value in graph.outputs]

    def subgraph(self, graph: ir.Graph, types: Sequence[onnx.TypeProto | None]) -> Subgraph:
        """Build a graph as a module of its own, for inputs of the given types."""
        emit = Emitter(self.emit)
        names = [value.name or "" for value in graph.inputs] + [""] * len(types)
        inputs = [Value(kind, emit.argument(name)) for name, kind in zip(names, types, strict=False)]
        outputs = replace(self, emit=emit).inline(graph, inputs)
        if any(value.is_batched for value in outputs):
            raise OnnxError("dynamic_batch cannot give each sample its own random numbers inside this subgraph")
        module = emit.finish([None if value.failed else value for value in outputs])
        return Subgraph(module, inputs, list(emit.captures), outputs)

    def stored(self, tensor: ir.TensorProtocol) -> Value:
        """Return the value of an initializer, or of a tensor in an attribute."""
        ordinal = self.build.model.ordinal(tensor)
        if ordinal in self.build.stored:
            return self.build.stored[ordinal]
        if ordinal in self.build.indices:
            return self._weight(self.build.indices[ordinal])
        values, element_type = self.build.model.values(tensor), tensor.raw.data_type
        if fits_host(values):
            value = literal_value(values, element_type)
        else:
            value = Value(tensor_type(element_type, values.shape), self.emit.buffer("constant", values))
        if ordinal is not None:
            self.build.stored[ordinal] = value
        return value

    def _weight(self, index: int, is_flat: bool = False) -> Value:
        """Return a held tensor in the file's type, and unless `is_flat` in the file's shape."""
        if index in self.build.weights and not is_flat:
            return self.build.weights[index]
        value, proto = self.build.as_held(index), self.build.model.protos[self.build.held[index].ordinal]

        def changed(sizes: Any, method: str, argument: Any) -> Value:
            node = self.emit.root.method(method, value, argument)
            node.meta["replayable"] = True
            return replace(value, type=tensor_type(proto.data_type, sizes), node=node)

        if value.element_type != proto.data_type:
            value = changed(value.sizes, "to", self.emit.root.dtype(proto.data_type))
        if is_flat:
            return value
        self.build.weights[index] = (
            value if value.sizes == tuple(proto.dims) else changed(proto.dims, "view", [*proto.dims])
        )
        return self.build.weights[index]

    def as_held(self, value: Value) -> Value:
        """Return a weight without the cast to the file's half precision. Any other value stays as it is."""
        is_cast = value.weight is not None and self.build.held[value.weight].is_widened
        return self.build.as_held(value.weight) if is_cast and value.weight not in self.build.flat else value  # type: ignore[arg-type]

    def mode(self, node: ir.Node) -> fx.Node:
        """Return the mode that `train` or `eval` gave the node's layer, or else the model; None before either."""
        return self.emit.item("modes", self.build.modes.get(node, 0), "mode")

    def _look_up(self, value: ir.Value) -> Value | None:
        if value.const_value is not None and value.is_initializer():
            return self.stored(value.const_value)
        if value.name not in self.names:
            raise OnnxError(f"nothing produces {value.name!r}")
        return self.names[value.name]

    def _add(self, node: ir.Node) -> None:
        inner = replace(self, steps=[])
        inputs: list[Value | None] = []
        try:
            inputs = self._inputs(node)
            outputs, place = inner._translate(node, inputs)
        except (ValueError, TypeError, IndexError) as error:  # handlers raise the last two for attributes that misfit
            self._report(node, str(error) if isinstance(error, OnnxError) else first_line(error))
            outputs, place = [Value() for _ in node.outputs], None
        if place is None and not inner.steps:
            inner._survey(node)
        self.names.update((formal.name, value) for formal, value in zip(node.outputs, outputs, strict=False))
        self.steps.append(Step(node, place, inputs, outputs, inner.steps))

    def _inputs(self, node: ir.Node) -> list[Value | None]:
        inputs = [None if value is None else self._look_up(value) for value in node.inputs]
        for slot in range(len(inputs) if node.outputs and self.defines is None else 0):
            if (index := self.build.copies.get((node.outputs[0].name or "", slot))) is not None:
                inputs[slot] = self._weight(index)
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and node in self.build.calls:
            layer, call = self.build.calls[node]
            spec = self.build.layers[layer]
            if call.last is not node or "bias" not in spec.tensors:
                del inputs[2:]  # the zeros that exporters write for a bias
            if call.last is not node and spec.flat_bias is not None:
                bias, kind = self._weight(spec.flat_bias, is_flat=True), (inputs[1] or Value()).element_type
                if kind and bias.element_type != kind:  # the file casts it on its way to the Add
                    bias = Value(tensor_type(kind, bias.sizes), self.emit.method("to", bias, self.emit.dtype(kind)))
                inputs.append(bias)
        while inputs and inputs[-1] is None:
            inputs.pop()
        return inputs

    def _report(self, node: ir.Node, reason: str) -> None:
        if self.defines is not None:
            node, reason = self.defines, f"{node.op_type} in its definition: {reason}"
        opset = self.build.model.opsets.get(node.domain)
        self.build.problems.append(Problem(node_label(node), operator_name(node), opset, reason))

    def _survey(self, node: ir.Node) -> None:
        """Find the problems inside a node that is not built, so that one message can list them all."""
        for graph in graphs_of(node):
            inputs = [Value() for value in graph.inputs if not value.is_initializer()]
            try:
                replace(self, emit=Emitter(self.emit)).inline(graph, inputs)
            except OnnxError as error:
                self._report(node, str(error))

    def _translate(self, node: ir.Node, inputs: list[Value | None]) -> tuple[list[Value], Place | None]:
        handler, schema = registry.resolve(node.domain, node.op_type, self.opsets.get(node.domain))
        attributes = _attributes(node, schema)
        if handler is not None:
            handler.check(inputs, attributes)
        if any(value is not None and value.failed for value in inputs):
            return [Value() for _ in node.outputs], None
        if not node.outputs:
            raise OnnxError("it has no outputs")
        layer, call = self.build.calls.get(node, (-1, None))
        if call and node is not call.first and (layer in self.build.opened or "Conv" in call.first.op_type):
            return [inputs[call.last_slot] or Value()], "kernels"  # the layer's first node has added the bias
        ctx = NodeContext(node, self.opsets[node.domain], infer_types(node, schema, inputs, self.opsets), self)
        owner = self.defines or node
        self.emit.origin = f"{node_label(owner)!r} ({owner.op_type})"
        if call and node is call.first:
            self.build.ranks[layer] = (inputs[call.slot] or Value()).rank
        if (handler is None or handler.defines) and layer not in self.build.opened:
            outputs = self._expand(ctx, handler or schema, inputs, attributes)
            return outputs, "kernels" if any(step.place == "kernels" for step in self.steps) else "torch"
        is_listed = any(value is not None and value.is_listed for value in inputs)
        if not is_listed and (folded := host.evaluate(ctx, inputs, attributes)) is not None:
            return folded, "host"
        try:
            axes = self._follow(self.batch, ctx, inputs, attributes) if self.batch else []
        except NoRule as reason:
            return self._by_sample(ctx, handler, inputs, str(reason))
        if handler is None or layer in self.build.opened:
            outputs = [self._call_layer(ctx, inputs)]
        else:
            ctx.place = handler.place
            outputs = self._apply(handler, ctx, inputs, attributes, len(node.outputs) > 1 or _several(schema))
        is_moved = any(value is not None and value.batch_moved for value in inputs)
        for index, axis in enumerate(axes[: len(outputs)]):
            if axis is not None:
                outputs[index] = replace(outputs[index], type=ctx.types[index], batch_axis=axis, batch_moved=is_moved)
        return outputs, ctx.place

    def _call_layer(self, ctx: NodeContext, inputs: list[Any]) -> Value:
        """Return the result of the first node of an opened layer."""
        index, call = self.build.calls[ctx.node]
        layer = self.emit.item("weights", len(self.build.held) + index, self.build.layers[index].key)
        half = [self.emit.dtype(ctx.element_type)] if ctx.element_type in HALVES else []
        return Value(ctx.types[0], ctx.call(call_layer, layer, inputs[call.slot], *half))

    def _batched_outer_values(self, node: ir.Node) -> dict[str | None, Value]:
        """Return the batched outer values that the node's subgraphs read, by name."""
        graphs = list(graphs_of(node))
        reads = [value for graph in graphs for inner in graph.all_nodes() for value in inner.inputs if value]
        reads += [value for graph in graphs for body in (graph, *graph.subgraphs()) for value in body.outputs]
        return {read.name: value for read in reads if (value := self.names.get(read.name)) and value.is_batched}

    def _follow(
        self, batch: Batch, ctx: NodeContext, inputs: list[Any], attributes: dict[str, Any]
    ) -> list[int | None]:
        is_inlined = ctx.node.op_type == "If" and inputs[0].literal
        if not is_inlined and self._batched_outer_values(ctx.node):
            raise NoRule("its subgraph depends on the sample")
        return batch.follow(ctx, inputs, attributes)

    def _by_sample(
        self, ctx: NodeContext, handler: Handler | None, inputs: list[Value | None], reason: str
    ) -> tuple[list[Value], Place | None]:
        """Build the node as a graph of its own, which is called once for each sample."""
        batch, node, outer = self.batch, ctx.node, self._batched_outer_values(ctx.node)
        assert batch is not None
        if batch.fixed > 1:
            raise OnnxError(f"dynamic_batch cannot free the batch size {batch.fixed}, as {reason}; export it at size 1")
        batch.by_sample.append(f"node {node_label(self.defines or node)!r} runs sample by sample, as {reason}")
        emit = Emitter(self.emit)
        batched = dict.fromkeys(value for value in (*inputs, *outer.values()) if value and value.is_batched)
        single: dict[Any, Value] = {value: Value(value.type, emit.argument("sample")) for value in batched}
        names = self.names.new_child({name: single[value] for name, value in outer.items()})
        results, place = replace(self, emit=emit, batch=None, names=names)._translate(
            node, [single.get(v, v) for v in inputs]
        )
        body = BySample(emit.finish([None if value.failed else value for value in results]))
        lists = [batch.listed(self.emit, value) for value in batched]
        call = self.emit.submodule("by_sample", body, batch.size, lists, list(emit.captures))
        call.meta |= {"steps": [node.op_type], "reason": f"dynamic_batch runs it sample by sample, as {reason}"}
        # A result's shape can depend on the sample only through numbers that the host reads.
        kinds = zip(handler.input_kinds(len(inputs)) if handler else (), inputs, strict=False)
        is_read = any(kind != "tensor" and value in batched for kind, value in kinds) or any(graphs_of(node))
        is_ragged = is_read or node.domain or node.op_type in _SIZED_BY_DATA or any(v.is_listed for v in batched)
        listed = [
            Value(v.type, item, is_listed=True) for v, item in zip(results, ctx.unpack(call, len(results)), strict=True)
        ]
        return [
            Value() if v.failed else batch.joined(ctx, new, not is_ragged)
            for v, new in zip(results, listed, strict=True)
        ], place

    def _expand(
        self, ctx: NodeContext, source: Any, inputs: list[Value | None], attributes: dict[str, Any]
    ) -> list[Value]:
        """Build the node from its definition, which a schema has or a handler writes."""
        if is_written := isinstance(source, Handler):
            graph, opsets = written(source.function, ctx.node, inputs, attributes)
        else:
            graph, opsets = definition(ctx.node, source, inputs, ctx.opset)
        inner = replace(self, opsets={**self.opsets, **opsets}, names=ChainMap(), defines=self.defines or ctx.node)
        outputs = inner.inline(graph, (inputs + [None] * len(graph.inputs))[: len(graph.inputs)])
        if is_written:
            return outputs
        # The operator's own inference knows sizes that get lost in the many steps of its definition.
        typed = zip(outputs, ctx.types, strict=False)
        return [value if _knows_less(Value(kind), value) else replace(value, type=kind) for value, kind in typed]

    def _apply(
        self, handler: Handler, ctx: NodeContext, inputs: list[Value | None], attributes: dict[str, Any], several: bool
    ) -> list[Value]:
        convert: dict[str, Callable[[Value], Any]] = {"list": self.emit.as_list, "scalar": self.emit.as_scalar}
        arguments = [
            convert[kind](value) if value is not None and kind in convert else value
            for kind, value in zip(handler.input_kinds(len(inputs)), inputs, strict=True)
        ]
        if handler.lowers:
            result = handler.function(ctx, *arguments, **attributes)
        else:
            literals = {name: self._literal(name, value) for name, value in attributes.items()}
            result = self.emit.call(_named(handler.function), *arguments, **literals)
        if not isinstance(result, (list, tuple)):
            result = ctx.unpack(result) if several else [result]
        return [
            Value(kind, item) if isinstance(item, fx.Node) else item or Value()
            for item, kind in zip([*result, *[None] * len(ctx.types)], ctx.types, strict=False)
        ]

    def _literal(self, name: str, attribute: Any) -> Any:
        """Return an attribute as an argument in the generated code."""
        if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
            raise OnnxError(f"the attribute {name!r} cannot be a keyword argument")
        if isinstance(attribute, list):
            return [self._literal(name, item) for item in attribute]
        if isinstance(attribute, ir.serde.TensorProtoTensor):
            return self.stored(attribute)
        if not isinstance(attribute, (int, float, str, bytes)):
            raise OnnxError(f"the attribute {name!r} is a {type(attribute).__name__}, which a handler cannot take")
        return attribute


def _knows_less(new: Value, old: Value) -> bool:
    return new.sizes is None or (old.batch_axis is not None and new.sizes[old.batch_axis] is None)


def _several(schema: onnx.defs.OpSchema | None) -> bool:
    return schema is not None and schema.max_output > 1


def _attributes(node: ir.Node, schema: onnx.defs.OpSchema | None) -> dict[str, Any]:
    formal: Any = None if schema is None or not node.attributes else schema.attributes
    values = {}
    for name, attribute in node.attributes.items():
        if formal is not None and name not in formal:
            raise OnnxError(f"the operator has no attribute {name!r} in this opset")
        if attribute.value is None or (formal is not None and int(formal[name].type) != attribute.type):
            raise OnnxError(f"the attribute {name!r} has no value, or one of the wrong type")
        values[name] = list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value
    return values


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a lambda or a partial function, since fx can only call what has a plain name."""
    if getattr(function, "__name__", "").isidentifier():
        return function

    def registered(*inputs: Any, **attributes: Any) -> Any:
        return function(*inputs, **attributes)

    return registered
