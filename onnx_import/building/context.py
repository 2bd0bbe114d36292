"""A node as its handler sees it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import onnx
import onnx_ir as ir
from torch import fx

from tritonops.onnx_import.building.emitter import Emitter
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.registry import Place


class Subgraph(NamedTuple):
    """A branch or a loop's body. `module` takes the graph's inputs and then `captures`, and returns a tuple."""

    module: fx.GraphModule
    inputs: list[Value]
    captures: list[fx.Node]
    outputs: list[Value]


class Scope(Protocol):
    """What handlers need of the builder."""

    emit: Emitter

    def inline(self, graph: ir.Graph, inputs: Sequence[Value | None]) -> list[Value]: ...

    def subgraph(self, graph: ir.Graph, types: Sequence[onnx.TypeProto | None]) -> Subgraph: ...

    def stored(self, tensor: ir.TensorProtocol) -> Value: ...

    def as_held(self, value: Value) -> Value: ...

    def mode(self, node: ir.Node) -> fx.Node: ...


@dataclass
class NodeContext:
    node: ir.Node
    opset: int
    types: list[onnx.TypeProto | None]  # of the outputs
    scope: Scope
    place: Place = "torch"

    @property
    def emit(self) -> Emitter:
        return self.scope.emit

    @property
    def element_type(self) -> int:
        """The element type of the first output, or 0 if it is unknown."""
        return Value(self.types[0]).element_type

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        return self.emit.call(function, *args, **kwargs)

    def unpack(self, results: fx.Node, count: int | None = None) -> list[fx.Node]:
        """Return the items of a call's tuple: `count` of them, or one for each of the node's outputs."""
        return [self.call(operator.getitem, results, index) for index in range(count or len(self.types))]

    def uses(self, index: int) -> bool:
        """Whether anything reads the node's output `index`."""
        outputs = self.node.outputs
        return index < len(outputs) and bool(outputs[index].uses() or outputs[index].is_graph_output())

    def options(self, element_type: int) -> dict[str, Any]:
        """Return the `dtype` and `device` of a new tensor."""
        if not element_type:
            raise OnnxError("the type of its result cannot be told, as the file does not declare its inputs' types")
        return {"dtype": self.emit.dtype(element_type), "device": self.emit.device()}
