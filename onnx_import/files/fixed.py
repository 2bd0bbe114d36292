"""Finds the tensors that are used like weights but were never learned, in a file that does not say which those are.

The evidence is a tensor's name, its values, and where it meets the data: before the first layer or after the last.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Literal

import onnx_ir as ir
import torch

from tritonops.onnx_import.files.roles import GEMMS, Role, Use, is_layer, uses

# Words in the last part of a name. The first set overrules the others.
_LEARNED = frozenset({
    "weight", "weights", "kernel", "bias", "gamma", "beta", "gain", "alpha", "w", "b", "g", "log",
    "pos", "pe", "position", "positions", "positional", "embed", "embedding", "embeddings", "token", "tokens", "cls",
})  # fmt: skip
_BASES = frozenset({
    "basis", "buffer", "mel", "fb", "fbank", "filterbank", "dft", "fft", "stft", "dct", "fourier", "freq", "freqs",
    "cos", "sin", "wcos", "wsin",
})  # fmt: skip
_OPERANDS = _BASES | {
    "mean", "means", "std", "stds", "stddev", "var", "variance", "window",
    "anchor", "anchors", "prior", "priors", "grid", "grids", "stride", "strides",
}  # fmt: skip

_LAYOUTS = frozenset({
    "Identity", "Cast", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split",
    "Gather", "Concat", "Pad", "Resize", "QuantizeLinear", "DequantizeLinear",
})  # fmt: skip
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Neg"})
_FRONT_END = _LAYOUTS | _ARITHMETIC | {
    "Abs", "Sqrt", "Log", "Clip", "Min", "Max", "STFT", "DFT", "AveragePool", "MaxPool", "SpaceToDepth", "GridSample",
    "ReduceSum", "ReduceSumSquare", "ReduceL2", "ReduceMean", "ReduceMin", "ReduceMax",
}  # fmt: skip
_DECODING = ("Sigmoid", "Exp", "Slice", "Split", "Gather")
_MOST_VALUES, _LONGEST_PERIOD = 2**18, 36  # to look at. Nine anchors at each place have 36 coordinates.
_FEWEST_PIXELS = 4  # that the largest anchor or stride has

# "raw" data has met no weight yet, and "decoded" data is a layer's result that is being taken apart.
_Stage = Literal["raw", "decoded", "inner"]


def _words(name: str) -> set[str]:
    """Split the last part of a name into words, leaving out what TensorFlow appends to it."""
    parts = [
        part for part in re.split(r"[./:;]", name) if not re.fullmatch(r"\d*|ReadVariableOp.*|resource|read", part)
    ]
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", parts[-1] if parts else "")}


def _is_fourier(filters: torch.Tensor) -> bool:
    """Whether the rows are sinusoids of several frequencies, with or without a window, or are one low-pass filter."""
    count, length = filters.shape
    rows = filters[torch.linspace(0, count - 1, min(count, 12), device="cpu").long()].double()
    rows = rows[rows.abs().amax(1) > 1e-6 * rows.abs().max()]
    if length < 8 or not len(rows):
        return False
    power = torch.fft.rfft(rows).abs().square()
    has_stop_band = power.quantile(0.25, 1, interpolation="lower") < 1e-4 * power.amax(1)
    if count == 1:
        is_symmetric = torch.allclose(rows, rows.flip(1), atol=1e-4 * rows.abs().max().item())
        return bool(length >= 16 and has_stop_band and is_symmetric and rows.min() < rows.max())
    # In a sinusoid, the sum of an element's neighbours is a fixed multiple of it.
    middle, sides = rows[:, 1:-1], rows[:, :-2] + rows[:, 2:]
    multiple = (middle * sides).sum(1, True) / middle.square().sum(1, True)
    is_sinusoid = (sides - multiple * middle).norm(dim=1) < 3e-3 * middle.norm(dim=1)
    return bool((has_stop_band | is_sinusoid).all()) and len(power.argmax(1).unique()) >= min(count, 3)


def _is_mel(filters: torch.Tensor) -> bool:
    """Whether the rows are narrow bands, each further up than the last."""
    if filters[:4].min() < 0 or filters.min() < 0 or 2 * filters.count_nonzero() > filters.numel():
        return False
    bands = filters[filters.amax(1) > 0].float()
    inside = bands > 0
    is_one_run = (inside[:, 1:] & ~inside[:, :-1]).sum(1) + inside[:, 0] == 1
    rises = bands.argmax(1).diff()
    return bool(len(bands) > 2 and is_one_run.all() and inside.sum(1).max() > 1 and rises.min() >= 0 and rises.any())


def _is_laid_out(tensor: torch.Tensor) -> bool:
    """Whether the values are round numbers of pixels, or a table that repeats as the coordinates of a grid do.

    A weight of few bits has round and equal values too. But it is small, and repeats no more often than by chance.
    """
    values = tensor.flatten()[:_MOST_VALUES].double()
    if not len(values) or values.min() == values.max():  # as a weight may start out
        return False
    if values.max() >= _FEWEST_PIXELS and not (32 * values).frac().any():
        return True
    chance = (values.unique(return_counts=True)[1] / len(values)).square().sum()
    lags = range(1, min(_LONGEST_PERIOD, len(values) // 2) + 1) if tensor.squeeze().ndim > 1 else ()
    return any((values[lag:] != values[:-lag]).double().mean() < 0.6 * (1 - chance) for lag in lags)


def is_basis(name: str, values: Sequence[ir.Value], tensor: torch.Tensor) -> bool:
    """Whether a tensor is a Fourier or mel basis, or the bin numbers by which a detector averages a distribution."""
    found = [use for value in values for use in uses(value, _LAYOUTS)]
    if not found or not tensor.numel() or not all(use.at((*GEMMS, "Mul"), (0, 1)) for use in found):
        return False
    if (words := _words(name)) & _BASES and not words & _LEARNED:
        return True
    matrix = torch.atleast_2d(tensor.squeeze()).flatten(0, -2)
    if len(matrix) == 1 and matrix.numel() > 2 and matrix[0].tolist() == list(range(matrix.numel())):
        return True
    if tensor.ndim > 2 and found[0].at(("Conv", "ConvTranspose"), (1,)):
        # The filters of a mel basis run over the channels, and those of a Fourier basis over time.
        taps = [size for size in tensor.shape[2:] if size > 1]
        return len(taps) == 1 and _is_fourier(matrix) if taps else len(matrix) == len(tensor) and _is_mel(matrix)
    return len(matrix) > 1 and any(_is_fourier(side) or _is_mel(side) for side in (matrix, matrix.T))


class Flow:
    """Where each value of a graph lies on the way from its inputs to its outputs."""

    def __init__(self, graph: ir.Graph, bases: Collection[ir.Value], tables: Collection[ir.Value]) -> None:
        """Follow the data through `graph`. `tables` are the stored tensors that vary along several axes."""
        self.graph, self.bases, self.tables = graph, set(bases), set(tables)
        self.stages: dict[ir.Value, _Stage] = {value: "raw" for value in graph.inputs if not value.is_initializer()}
        self.deviations: set[ir.Value] = set()  # made of the root of a stored variance, and of no data
        nodes = list(graph.all_nodes())
        for node in nodes:
            self._follow(node)
        self.before_a_layer: set[ir.Value | None] = set()
        for node in reversed(nodes):
            if is_layer(node) or not self.before_a_layer.isdisjoint(node.outputs):
                self.before_a_layer.update(node.inputs)

    def _follow(self, node: ir.Node) -> None:
        op_type, inputs = node.op_type, {value for value in node.inputs if value is not None}
        data = [self.stages[value] for value in inputs if value in self.stages]
        if op_type in ("Shape", "Size"):
            return
        if not data:
            self.bases.update(node.outputs if op_type in _LAYOUTS | {"Mul"} and inputs & self.bases else ())
            self.tables.update(node.outputs if op_type in _LAYOUTS and inputs & self.tables else ())
            self.deviations.update(node.outputs if op_type in ("Sqrt", "Pow") or inputs & self.deviations else ())
            return
        is_norm = bool(inputs & self.deviations) or (op_type in ("Mul", "Div") and len(data) > 1)
        is_learned = is_norm or (op_type in ("Add", "Concat", "Gather") and bool(inputs & self.tables))
        is_taken_apart = (op_type in _DECODING and node.inputs[0] in self.stages) or (
            op_type in GEMMS and bool(inputs & self.bases)
        )
        stage: _Stage = "inner"
        if set(data) == {"raw"} and not is_learned and (op_type in _FRONT_END or inputs & self.bases):
            stage = "raw"
        elif is_taken_apart or (set(data) == {"decoded"} and not is_norm and op_type in _LAYOUTS | _ARITHMETIC):
            stage = "decoded"
        self.stages.update(dict.fromkeys(node.outputs, stage))

    def role(self, name: str, values: Sequence[ir.Value], tensor: torch.Tensor) -> Role:
        """Return the role of a tensor whose uses are those of a weight."""
        found = [use for value in values for use in uses(value, _LAYOUTS - {"Concat"} | {"Neg"})]
        words, is_vector = _words(name), sum(size > 1 for size in tensor.shape) < 2
        is_named_learned = bool(words & _LEARNED)
        if self.bases.issuperset(values) or all(self._is_part_of_basis(use, is_named_learned) for use in found):
            return "fixed"
        if is_named_learned or any(use.node is None or is_layer(use.node) for use in found):
            return "weight"
        if all(map(self._is_statistic, found)) or ("moving" in words and words & _OPERANDS):
            return "statistic"
        if words & _OPERANDS or any(self._prepares_input(use, is_vector) for use in found):
            return "fixed"
        is_quantized = any(use.at(("DequantizeLinear",), (0,)) for value in values for use in uses(value))
        is_decoding = all(self._decodes_output(use, None if is_quantized else tensor) for use in found)
        return "fixed" if is_decoding and "scale" not in words else "weight"

    def _is_part_of_basis(self, use: Use, is_named_learned: bool) -> bool:
        """Whether it is the bias of a product with a basis, or a window by which a basis is multiplied."""
        if use.node is None:
            return False
        is_window = use.at(("Mul",), (0, 1)) and use.node.outputs[0] in self.bases and not is_named_learned
        return is_window or (use.at(GEMMS, (2,)) and use.node.inputs[1] in self.bases)

    def _is_statistic(self, use: Use) -> bool:
        """Whether it is the variance or the mean in `(x - mean) / sqrt(variance + epsilon)`, in any arrangement."""
        node = use.node
        assert node is not None
        later = [then for output in node.outputs for then in uses(output, _LAYOUTS | {"Neg"})]
        if not later or (node.op_type != "Sub" and not self.stages.keys().isdisjoint(node.inputs)):
            return False
        if node.op_type == "Add":
            return all(then.at(("Sqrt", "Pow"), (0,)) for then in later)
        if use.at(("Sub",), (1,)):
            return all(then.node and not self.deviations.isdisjoint(then.node.inputs) for then in later)
        is_scaled = node.op_type in ("Mul", "Div") and not self.deviations.isdisjoint(node.inputs)
        return is_scaled and all(then.at(("Add", "Sub"), (0, 1)) for then in later)

    def _meets(self, use: Use, stage: _Stage) -> bool:
        is_operand = use.node is not None and use.at(("Add", "Sub", "Mul", "Div"), (0, 1))
        return is_operand and stage in map(self.stages.get, use.node.inputs)  # type: ignore[union-attr, arg-type]

    def _prepares_input(self, use: Use, is_vector: bool) -> bool:
        """Whether it shifts or scales the input. A table that is added to the input holds positions, and is learned."""
        is_mean = is_vector or use.at(("Sub",), (1,))
        return is_mean and self._meets(use, "raw") and use.node.outputs[0] in self.before_a_layer  # type: ignore[union-attr]

    def _decodes_output(self, use: Use, tensor: torch.Tensor | None) -> bool:
        """Whether it shifts or scales the last layer's result, as a detector's anchors do.

        Unless that result has been taken apart, only its values tell it from a last gain, and quantized ones do not.
        """
        if use.node is None or use.node.graph is not self.graph or not self.before_a_layer.isdisjoint(use.node.outputs):
            return False
        if tensor is not None and self._meets(use, "inner"):
            is_bias = tensor.squeeze().ndim < 2 and use.at(("Add", "Sub"), (0, 1))
            if not is_bias and _is_laid_out(tensor):
                return True
        return self._meets(use, "decoded")
