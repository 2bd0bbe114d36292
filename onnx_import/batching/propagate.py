"""Follows the batch from a model's inputs, through its nodes, to its outputs."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
from torch import fx

from tritonops.onnx_import.batching import samples
from tritonops.onnx_import.batching.inputs import batch_axes, first_axes
from tritonops.onnx_import.batching.rules import Edit, NoRule, Trial, repeated_axes
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.emitter import Emitter
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.interface import Port


class Batch:
    size: fx.Node
    fixed: int  # the file's own batch size

    def __init__(self, by_name: bool = True) -> None:
        self.by_name = by_name
        self.edits: dict[ir.Node, list[Edit]] = {}
        self.by_sample: list[str] = []  # what runs so, and why

    def start(self, emit: Emitter, inputs: Sequence[Value], ports: Sequence[Port]) -> None:
        """Mark the batch axes of the inputs."""
        self.axes = batch_axes(ports) if self.by_name else first_axes(ports)
        first, axis = next(iter(self.axes.items()))
        declared = (ports[first].shape or ())[axis]
        self.fixed, self.size = declared if isinstance(declared, int) else 1, emit.size(inputs[first], axis)
        for index, axis in self.axes.items():
            inputs[index].type.tensor_type.shape.dim[axis].dim_value = self.fixed  # type: ignore[union-attr]
            inputs[index].batch_axis = axis
        self._repeated: dict[Any, set[int]] = {}  # for values that no sample bears on, the axes that only repeat them

    def follow(self, ctx: NodeContext, inputs: list[Value | None], attributes: dict[str, Any]) -> list[int | None]:
        """Return the batch axis of each output.

        Changes `inputs` and `attributes` to suit the batch, or raises `NoRule`.
        """
        batched = [value for value in inputs if value is not None and value.is_batched]
        if not batched:
            if ctx.node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
                raise NoRule("each sample needs its own random numbers")
            self._repeated[ctx.node.outputs[0]] = repeated_axes(ctx, inputs, self._repeated)
            return [None] * len(ctx.types)
        if any(value.is_listed for value in batched):
            raise NoRule("the samples may differ in shape")
        failures = []
        for axes in self._arrangements(batched):
            attempt = replace(ctx, types=[copy.copy(kind) for kind in ctx.types])
            trial = Trial(attempt, list(inputs), dict(attributes), self.size, self.fixed, self._repeated)
            try:
                for slot, value in enumerate(inputs):
                    if value in axes:
                        trial.place(slot, axes[value])
                result = trial.output_axes()
            except NoRule as failure:
                failures.append(failure)
                continue
            inputs[:], ctx.types = trial.inputs, attempt.types
            attributes.update(trial.attributes)
            self.edits[ctx.node] = trial.edits
            return result
        raise failures[0]

    def _arrangements(self, batched: Sequence[Value]) -> Iterator[dict[Any, int]]:
        """Yield the ways to join the samples: as they are, then along each axis in turn, counted from the end."""
        yield {}
        shapes = [value.sizes for value in batched if value.sizes]
        if self.fixed == 1 and len(shapes) == len(batched):
            ends = range(-min(map(len, shapes)), 0)
            for end in sorted(ends, key=lambda end: any(sizes[end] != 1 for sizes in shapes)):
                yield {value: len(sizes) + end for value, sizes in zip(batched, shapes, strict=True)}

    def listed(self, emit: Emitter, value: Value) -> Any:
        """Return the node that gives a list of the value's samples."""
        return value.node if value.is_listed else emit.call(samples.split_samples, value, self.size, value.batch_axis)

    def joined(self, ctx: NodeContext, value: Value, are_alike: bool) -> Value:
        """Join a listed result into one tensor, if its samples are certain to have one shape."""
        sizes = value.sizes or ()
        known = sorted((axis for axis, size in enumerate(sizes) if size), key=lambda axis: sizes[axis] != 1)
        if not known or (None in sizes and not are_alike):
            return value
        node = ctx.call(samples.join_samples, value.node, known[0], "")
        return Value(value.type, node, batch_axis=known[0], batch_moved=True)

    def finish(
        self, emit: Emitter, inputs: Sequence[Port], outputs: Sequence[Port], results: list[Value]
    ) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
        """Return the ports with their batch axes free. Replaces the `results` whose samples are joined otherwise."""
        axes = self.output_axes(inputs, outputs, results)
        for index, (port, value, axis) in enumerate(zip(outputs, results, axes, strict=True)):
            if not value.failed and (axis is None or axis != value.batch_axis):
                results[index] = Value(
                    value.type, emit.call(samples.join_samples, self.listed(emit, value), axis, port.name)
                )
        freed = [
            _freed(port, self.axes[index])._replace(batch_axis=self.axes[index]) if index in self.axes else port
            for index, port in enumerate(inputs)
        ]
        return tuple(freed), tuple(map(_freed, outputs, axes))

    def output_axes(self, inputs: Sequence[Port], outputs: Sequence[Port], results: list[Value]) -> list[int | None]:
        """Return the axis along which each output's samples are joined, as `join_samples` takes it."""
        sizes = {(inputs[index].shape or ())[axis] for index, axis in self.axes.items()} - {"?"}
        return [self._output_axis(*pair, sizes) for pair in zip(outputs, results, strict=True)]

    def _output_axis(self, port: Port, value: Value, batch_sizes: set[int | str]) -> int | None:
        if port.kind != "tensor" or (self.fixed > 1 and value.batch_axis is None):
            raise OnnxError(f"dynamic_batch finds no axis to stack the samples along in the output {port.name!r}")
        sizes: list[Any] = list(port.shape or () if value.sizes is None else value.sizes)
        named = [axis for axis, size in enumerate(port.shape or ()) if isinstance(size, str) and size in batch_sizes]
        if self.by_name and len(named) == 1 and len(sizes) == len(port.shape or ()) and sizes[named[0]] == 1:
            return named[0]
        if self.fixed > 1 or (value.batch_axis is not None and not value.batch_moved and sizes[value.batch_axis] == 1):
            return value.batch_axis
        if port.shape is None and (value.sizes is None or sizes[:1] == [None]):
            return -1
        declared = port.shape if port.shape and len(port.shape) == len(sizes) else sizes
        return next((axis for axis, size in enumerate(sizes) if size == 1 or declared[axis] in batch_sizes), None)


def _freed(port: Port, axis: int | None) -> Port:
    if port.shape is None or (axis or 0) >= len(port.shape) + (axis is None):
        return port._replace(shape=None)
    shape = ("batch", *port.shape) if axis is None else (*port.shape[:axis], "batch", *port.shape[axis + 1 :])
    return port._replace(shape=shape)
