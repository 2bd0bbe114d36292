"""Compares a model's results with onnxruntime's."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from tritonops import onnx_import
from tritonops.cli.devices import Place
from tritonops.errors import ArgumentError
from tritonops.onnx_import.backend import PreparedModel
from tritonops.onnx_import.errors import first_line
from tritonops.onnx_import.files.parsing import ParsedModel, node_label
from tritonops.onnx_import.files.reading import file_format, read_model
from tritonops.onnx_import.files.storage import split_model

Arrays = dict[str, np.ndarray]

# Runtimes compute these to a few roundings of 1, however small the result is. onnxruntime's Sigmoid of -17 may be 0.
_SATURATING = frozenset({
    "Sigmoid", "Tanh", "Erf", "Softplus", "LogSoftmax", "Elu", "Celu", "Selu", "Mish", "Swish", "HardSigmoid",
    "Gelu", "BiasGelu", "FastGelu", "QuickGelu",
})  # fmt: skip
_CANCELLING = ("Add", "Sub", "Sum")  # These are good to a few roundings of their inputs.
_ROUNDINGS = 8


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the largest difference, as a share of the largest magnitude in `theirs`. Integers must be equal."""
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return math.inf
    if theirs.dtype.kind in "biu":
        return 0.0 if np.array_equal(ours, theirs) else math.inf
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return math.inf
    gap, scale = np.abs(ours[finite] - theirs[finite]).max(initial=0), np.abs(theirs[finite]).max(initial=0)
    return float(gap / scale if scale else gap)


def by_name(names: Any, results: Any) -> Arrays:
    """Name the results. A sequence's tensors are NAME.0, NAME.1 and so on, and an empty optional is left out."""
    arrays: Arrays = {}
    for name, result in zip(names, results, strict=True):
        if isinstance(result, list):
            arrays |= {f"{name}.{index}": array for index, array in enumerate(result)}
        elif result is not None:
            arrays[name] = result
    return arrays


def run_tritonops(module: onnx_import.OnnxModule, inputs: Mapping[str, np.ndarray], place: Place) -> Arrays:
    with place.running():
        results = PreparedModel(module, place.device).run([inputs[name] for name in module.input_names])
    return by_name(module.output_names, results)


def _whole_proto(path: Path) -> onnx.ModelProto:
    model, _ = read_model(path)
    onnx.load_external_data_for_model(model, str(path.parent))
    return model


def run_onnxruntime(model: Path | onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> Arrays:
    try:
        import onnxruntime
    except ImportError:
        raise ArgumentError("--check needs onnxruntime: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # the graph as it is written
    try:
        if isinstance(model, Path) and file_format(model) != "protobuf":
            model = _whole_proto(model)
        source = str(model) if isinstance(model, Path) else model.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        return by_name([output.name for output in session.get_outputs()], session.run(None, dict(inputs)))
    except Exception as error:  # onnxruntime's exception types have no narrower base
        raise ArgumentError(f"--check: onnxruntime cannot run the model: {first_line(error)}") from error


def samples_of(inputs: Arrays, batched: Collection[str]) -> list[Arrays]:
    """Split the inputs into samples, for a file with a batch of one. An input with one sample serves them all."""
    return [
        {name: array[[index % len(array)]] if name in batched else array for name, array in inputs.items()}
        for index in range(max((len(inputs[name]) for name in batched), default=1))
    ]


def joined_like(ours: np.ndarray, samples: list[np.ndarray]) -> np.ndarray:
    """Join samples along the axis that is longer in `ours`, or a new first one. With neither, take the first."""
    if ours.ndim != samples[0].ndim:
        return np.stack(samples)
    longer = [axis for axis, size in enumerate(samples[0].shape) if size != ours.shape[axis]]
    return np.concatenate(samples, longer[0]) if longer else samples[0]


class Diagnosis(NamedTuple):
    text: str
    is_rounding: bool = False


def _is_only_rounded(node: onnx.NodeProto, ours: np.ndarray, theirs: np.ndarray, values: Arrays) -> bool:
    if node.op_type in _CANCELLING:
        scale = max((float(np.abs(values[name]).max(initial=0)) for name in node.input if name in values), default=0)
    else:
        scale = float(node.op_type in _SATURATING)
    is_close = math.isfinite(scale) and math.isfinite(difference(ours, theirs)) and theirs.dtype.kind == "f"
    return is_close and np.allclose(ours, theirs, 0, _ROUNDINGS * np.finfo(theirs.dtype).eps * scale, equal_nan=True)


def diagnose(path: Path, inputs: Mapping[str, np.ndarray], place: Place, tolerance: float) -> Diagnosis:
    """Run both again with every node's result as an output, and find the first that differs.

    A tiny result may differ by all of its size, and still only by rounding. Such nodes are given onnxruntime's result,
    so that those before and after them are still held to the tolerance.
    """
    try:
        model = _whole_proto(path)
    except (onnx.checker.ValidationError, ValueError) as error:
        return Diagnosis(f"The node where they part cannot be found: {first_line(error)}")
    declared = {output.name for output in model.graph.output}
    nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    read = {name for node in nodes for name in node.input if name} - declared
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name in read)
    theirs = run_onnxruntime(model, inputs)

    def differing() -> Arrays:
        ours = run_tritonops(onnx_import.load(model), inputs, place)
        return {
            name: ours[name] for name in ours if name in theirs and difference(ours[name], theirs[name]) > tolerance
        }

    ours, rounded = differing(), []
    for node, name in ((node, node.output[0]) for node in nodes if node.output and node.output[0] in ours):
        if _is_only_rounded(node, ours[name], theirs[name], theirs | dict(inputs)):
            rounded.append(f"{node.name or name!r} ({node.op_type})")
            value = onnx.numpy_helper.from_array(theirs[name])
            node.CopyFrom(onnx.helper.make_node("Constant", [], [name], value=value))
    ours = differing() if rounded else ours
    for step in ParsedModel(*split_model(path)).graph:  # in the order in which they run
        for name in (output.name for output in step.outputs if output.name in ours):
            how = describe(difference(ours[name], theirs[name]), ours[name], theirs[name])
            return Diagnosis(
                f"The first node that differs is {node_label(step)!r} ({step.op_type}): its output {name!r} {how}."
            )
    if rounded and not ours:
        return Diagnosis(
            f"the tiny result of {rounded[0]} differs only by rounding, and every other node agrees.", True
        )
    return Diagnosis("No node differs in a second run: the model may draw random numbers.")


def describe(gap: float, ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return f"is {ours.dtype} {ours.shape} here and {theirs.dtype} {theirs.shape} in onnxruntime"
    return (
        f"differs by {gap:.1e} of its largest value" if math.isfinite(gap) else "has other integers, NaNs or infinities"
    )
