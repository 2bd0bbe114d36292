"""Writing an operator's definition in Python: `g.Relu(g.Conv(x, w, group=2))` adds two standard nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError

OPSET = 23


class Body:
    """The nodes so far. Only the operator's own inputs have types yet; the builder infers the others."""

    def __init__(self, inputs: Sequence[Value | None]) -> None:
        self.function = onnx.FunctionProto(input=[f"i{index}" for index in range(len(inputs))])
        self.names: dict[Value | None, str] = {
            value: name for value, name in zip(inputs, self.function.input, strict=True) if value
        }

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        return functools.partial(self.node, op_type)

    def node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node to the graph.

        An input may be a Value, None, an array, or an int or list of ints. Attributes that are None are left out.
        """
        names = [self._name(each) for each in inputs]
        results = {Value(): f"v{len(self.names) + index}" for index in range(outputs)}
        self.function.node.append(helper.make_node(op_type, names, list(results.values()), **attributes))
        self.names.update(results.items())
        return tuple(results) if outputs > 1 else next(iter(results))

    def _name(self, value: Any) -> str:
        if value is None or isinstance(value, Value):
            return self.names.get(value, "")
        return self.names[self.Constant(value=numpy_helper.from_array(np.asarray(value)))]

    def like(self, number: float, x: Value) -> Value:
        """Make a number of the type of `x`."""
        return self.CastLike(np.float32(number), x)

    def plus(self, x: Value, optional: Value | None) -> Value:
        return x if optional is None else self.Add(x, optional)

    def times(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.Mul(x, self.like(factor, x))

    def size(self, x: Value, axis: int) -> Value:
        """Return the size of `x` along `axis`, as a list of one int."""
        return self.Shape(x, start=axis, end=axis + 1)


def rank_of(value: Value, name: str) -> int:
    if value.rank is None:
        raise OnnxError(f"its meaning depends on the rank of {name}, which the file does not declare")
    return value.rank


def written(
    define: Callable[..., Any], node: ir.Node, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
) -> tuple[ir.Graph, dict[str, int]]:
    """Return the graph that `define` writes for `node`, and its opsets.

    An output that it does not give must not be read.
    """
    body = Body(inputs)
    try:
        given = define(body, *inputs, **attributes)
    except AttributeError as error:
        raise OnnxError("an input that it needs is missing") if error.obj is None else error from None
    results = dict(enumerate(given if isinstance(given, tuple) else (given,)))
    for index, output in enumerate(node.outputs):
        if results.get(index) is None:
            if output.uses() or output.is_graph_output():
                raise OnnxError(f"its output {index} ({output.name!r}) is not supported")
            body.function.input.append(f"o{index}")  # As an input that is not given, it is None.
        body.function.output.append(body.names.get(results.get(index), f"o{index}"))
    return ir.serde.deserialize_function(body.function).graph, {"": OPSET}
