"""What a model is made of, found without running it, and also for a model that cannot be imported."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tritonops.geometry import make_window
from tritonops.onnx_import.building.builder import Build, Step
from tritonops.onnx_import.building.program import walk
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError, Problem
from tritonops.onnx_import.files.parsing import ParsedModel, node_label, operator_name
from tritonops.onnx_import.files.reading import Source
from tritonops.onnx_import.files.storage import split_model
from tritonops.onnx_import.handlers.windows import window
from tritonops.onnx_import.interface import Port
from tritonops.onnx_import.module import is_reserved
from tritonops.onnx_import.registry import Place
from tritonops.onnx_import.weights import Weight, choose_weights

# For each convolution and GEMM, the input that holds its weights.
_WEIGHT_INPUTS = {
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose", "DeformConv", "Gemm", "MatMul", "MatMulInteger"), 1),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), 1),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), 3),
}


class Layer(NamedTuple):
    name: str
    operator: str
    place: Place | None  # None if the node, or one that it depends on, cannot be imported
    shape: tuple[int | None, ...] | None  # of the first output
    parameters: int  # a shared one counts for the first node that reads it
    flops: int | None  # two for each multiply-add of a convolution or matrix product; None if the sizes are unknown


class Summary(NamedTuple):
    opsets: dict[str, int]
    inputs: list[Port]
    outputs: list[Port]
    assumed: list[Port]  # the inputs with the sizes that the layers' figures are for
    weights: list[Weight]
    layers: list[Layer]
    problems: list[Problem]


def summarize(source: Source, assume: Callable[[Sequence[Port]], list[Port]]) -> Summary:
    """Describe a model without running it. `assume` gives sizes to the inputs."""
    model = ParsedModel(*split_model(source))
    choice = choose_weights(model, {}, is_reserved)
    inputs = [Port.of(value) for value in model.inputs]
    assumed = assume(inputs)
    build = Build(model, choice.held)
    _, _, steps = walk(build, assumed)
    uncounted = {index: tensor.numel() for index, tensor in enumerate(choice.tensors) if tensor.requires_grad}
    layers = []
    for step in steps:
        _check_window(step)
        users = [part for part in _all(step) if part.node.op_type not in ("Identity", "Shape", "Size")]
        read = [value.weight for part in users for value in part.inputs if value]
        count = sum(uncounted.pop(index, 0) for index in read if index is not None)
        shape = step.outputs[0].sizes if step.outputs else None
        layers.append(Layer(node_label(step.node), operator_name(step.node), step.place, shape, count, _flops(step)))
    outputs = [Port.of(value) for value in model.graph.outputs]
    return Summary(model.opsets, inputs, outputs, assumed, choice.weights, layers, build.problems)


def _check_window(step: Step) -> None:
    """Refuse a window that does not fit its input.

    Loading lets a window that does not fit pass, as its branch may never run. Here its figures would be false.
    """
    node, attributes = step.node, step.node.attributes
    if node.domain or node.op_type not in ("Conv", "MaxPool", "AveragePool", "LpPool") or step.place is None:
        return
    try:
        sizes = _known(step.inputs[0])[2:]
        kernel = _known(step.inputs[1])[2:] if node.op_type == "Conv" else attributes["kernel_shape"].as_ints()
    except LookupError:
        return
    given = {name: a.value for name, a in attributes.items() if name in ("auto_pad", "pads", "strides", "dilations")}
    named: dict[str, Any] = {"stride": 1, "padding": 0, "dilation": 1} | window(len(sizes), **given)
    label = f"node {node_label(node)!r}"
    found = make_window(label, sizes, kernel, **named)
    if min(found.output_sizes(sizes, bool(attributes.get_int("ceil_mode"))), default=1) < 1:
        raise OnnxError(f"{label} ({node.op_type}): its window spans {found.extent}, and does not fit {tuple(sizes)}")


def _all(step: Step) -> Iterator[Step]:
    yield step
    for part in step.parts:
        yield from _all(part)


def _flops(step: Step) -> int | None:
    op_type = step.node.op_type
    if step.parts:
        counts = [_flops(part) for part in step.parts]
        repeated = op_type in ("If", "Loop", "Scan") and any(counts)  # how often it runs depends on the data
        return None if None in counts or repeated else sum(count or 0 for count in counts)
    if step.node.domain or op_type not in _WEIGHT_INPUTS:
        return None if op_type == "Einsum" or step.node.domain else 0
    if step.place is None:
        return None
    index = _WEIGHT_INPUTS[op_type]
    try:
        x, weight = _known(step.inputs[0]), _known(step.inputs[index])
        if op_type in ("RNN", "GRU", "LSTM"):
            return 2 * x[0] * x[1] * (math.prod(weight) + math.prod(_known(step.inputs[2])))
        if op_type == "ConvTranspose":
            return 2 * math.prod(x) * math.prod(weight[1:])
        depth = math.prod(weight[1:]) if "Conv" in op_type else x[-1]
        if op_type == "Gemm":
            depth = weight[1 if step.node.attributes.get_int("transB") else 0]
        return 2 * math.prod(_known(step.outputs[0])) * depth
    except LookupError:
        return None


def _known(value: Value | None) -> list[int]:
    sizes = None if value is None else value.sizes
    if sizes is None or None in sizes:
        raise LookupError
    return [size for size in sizes if size is not None]
