"""Compares a model's results with onnxruntime's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tritonops import onnx_import
from tritonops.cli.devices import Place
from tritonops.errors import ArgumentError
from tritonops.onnx_import.backend import PreparedModel
from tritonops.onnx_import.errors import first_line
from tritonops.onnx_import.files.parsing import ParsedModel, node_label
from tritonops.onnx_import.files.reading import file_format
from tritonops.onnx_import.files.storage import split_model

Arrays = dict[str, np.ndarray]


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference, as a share of the largest magnitude in `theirs`. Integers must be equal."""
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
    """The tensors of a sequence are named NAME.0, NAME.1 and so on. An empty optional is left out."""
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
            model = onnx.load(model)
        source = str(model) if isinstance(model, Path) else model.SerializeToString()
        session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        return by_name([output.name for output in session.get_outputs()], session.run(None, dict(inputs)))
    except Exception as error:  # onnxruntime's exception types have no narrower base
        raise ArgumentError(f"--check: onnxruntime cannot run the model: {first_line(error)}") from error


def first_difference(path: Path, inputs: Mapping[str, np.ndarray], place: Place, tolerance: float) -> str:
    """Run both again with every node's result as an output, and describe the first that differs."""
    try:
        model = onnx.load(path)
    except (onnx.checker.ValidationError, ValueError) as error:
        return f"The node where they part cannot be found: {first_line(error)}"
    declared = {output.name for output in model.graph.output}
    nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    read = {name for node in nodes for name in node.input if name} - declared
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name in read)
    ours, theirs = run_tritonops(onnx_import.load(model), inputs, place), run_onnxruntime(model, inputs)
    for node in ParsedModel(*split_model(path)).graph:  # in the order in which they run
        for name in (output.name or "" for output in node.outputs):
            if name in ours and name in theirs and (gap := difference(ours[name], theirs[name])) > tolerance:
                return (
                    f"The first node that differs is {node_label(node)!r} ({node.op_type}): "
                    f"its output {name!r} {describe(gap, ours[name], theirs[name])}."
                )
    return "No node differs in a second run: the model may draw random numbers."


def describe(gap: float, ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
        return f"is {ours.dtype} {ours.shape} here and {theirs.dtype} {theirs.shape} in onnxruntime"
    return (
        f"differs by {gap:.1e} of its largest value" if math.isfinite(gap) else "has other integers, NaNs or infinities"
    )
