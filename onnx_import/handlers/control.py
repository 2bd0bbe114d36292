"""If, Loop and Scan. Their graphs become submodules, which get the outer values that they use as arguments."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx import TensorProto
from torch import Tensor, fx, nn

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.shapes import positive_axes
from tritonops.onnx_import.inference import declared_type
from tritonops.onnx_import.registry import lower
from tritonops.onnx_import.site import Site
from tritonops.onnx_import.values import Value, loosened, tensor_type

# The shape and dtype of one step's result, for a loop that takes no step.
Blank = tuple[list[int], torch.dtype | None]


def _results(site: Site, call: fx.Node, types: Sequence[onnx.TypeProto | None]) -> list[Value]:
    if len(types) < len(site.types):
        raise OnnxError(f"it has {len(site.types)} outputs, but its graph gives {len(types)}")
    return [Value(kind, site.call(operator.getitem, call, index)) for index, kind in enumerate(types)]


def _common_type(first: Value, second: Value) -> onnx.TypeProto | None:
    if loosened(first.type) != loosened(second.type):
        if first.element_type and second.element_type:
            raise OnnxError("a value has two element types, by the branch or the step that is taken")
        return None
    return loosened(first.type, keep_rank=first.rank == second.rank)


def _stacked_type(step: Value) -> onnx.TypeProto | None:
    rank = step.rank
    return tensor_type(step.element_type, None if rank is None else [None] * (rank + 1)) if step.element_type else None


def _blanks(site: Site, steps: Sequence[Value]) -> list[Any]:
    return [
        ([size or 0 for size in step.sizes or ()], site.emit.dtype(step.element_type) if step.element_type else None)
        for step in steps
    ]


def _stack(steps: list[Tensor], blank: Blank, device: torch.device) -> Tensor:
    return torch.stack(steps) if steps else torch.empty([0, *blank[0]], dtype=blank[1], device=device)


class If(nn.Module):
    def __init__(self, then_branch: fx.GraphModule, else_branch: fx.GraphModule) -> None:
        super().__init__()
        self.then_branch, self.else_branch = then_branch, else_branch

    def forward(self, condition: bool, then_captures: list[Any], else_captures: list[Any]) -> tuple[Any, ...]:
        return self.then_branch.forward(*then_captures) if condition else self.else_branch.forward(*else_captures)


@lower("If")
def if_(site: Site, condition: bool, *, then_branch: ir.Graph, else_branch: ir.Graph) -> list[Value]:
    if not isinstance(condition, fx.Node):
        return site.scope.inline(then_branch if condition else else_branch, [])
    then, otherwise = site.scope.subgraph(then_branch, []), site.scope.subgraph(else_branch, [])
    call = site.emit.layer("branch", If(then.module, otherwise.module), condition, then.captures, otherwise.captures)
    return _results(site, call, [_common_type(*pair) for pair in zip(then.outputs, otherwise.outputs, strict=True)])


class Loop(nn.Module):
    """Unless `conditional`, the body's condition is not read, so that a counted loop never waits for the GPU."""

    def __init__(self, body: fx.GraphModule, conditional: bool) -> None:
        super().__init__()
        self.body, self.conditional = body, conditional

    def forward(
        self, limit: int | None, go: bool, state: list[Any], captures: list[Any], blanks: list[Blank], device: Any
    ) -> tuple[Any, ...]:
        count, history = 0, []
        condition = torch.ones((), dtype=torch.bool, device=device)
        while go and (limit is None or count < limit):
            condition, *results = self.body.forward(torch.full((), count, device=device), condition, *state, *captures)
            state, count = results[: len(state)], count + 1
            history.append(results[len(state) :])
            go = not self.conditional or bool(condition)
        return *state, *(_stack([step[i] for step in history], blank, device) for i, blank in enumerate(blanks))


@lower("Loop")
def loop(site: Site, limit: int | None = None, go: bool | None = None, *state: Value, body: ir.Graph) -> list[Value]:
    if limit is None and go is None:
        raise OnnxError("it has neither a trip count nor a condition, so it never ends")
    # A carried value may change its shape at each step. Its rank is relied on only if the body declares it too.
    declared = [Value(declared_type(value)) for value in body.inputs[2:]]
    carried = [loosened(a.type, keep_rank=a.rank == b.rank) for a, b in zip(state, declared, strict=True)]
    inner = site.scope.subgraph(body, [tensor_type(TensorProto.INT64, ()), tensor_type(TensorProto.BOOL, ()), *carried])
    condition, *results = inner.outputs
    unchanged = condition is inner.inputs[1] or (condition.literal and site.emit.as_list(condition) == [True])
    layer = Loop(inner.module, conditional=go is not None and not unchanged)
    finals, steps = results[: len(state)], results[len(state) :]
    arguments = (limit, True if go is None else go, list(state), inner.captures, _blanks(site, steps))
    call = site.emit.layer("loop", layer, *arguments, site.emit.device())
    types = [_common_type(*pair) for pair in zip(state, finals, strict=True)]
    return _results(site, call, [*types, *map(_stacked_type, steps)])


class Scan(nn.Module):
    """Each of `inputs` and `outputs` is an axis, and whether it is walked from its end."""

    def __init__(self, body: fx.GraphModule, inputs: list[tuple[int, int]], outputs: list[tuple[int, int]]) -> None:
        super().__init__()
        self.body, self.inputs, self.outputs = body, inputs, outputs

    def forward(
        self, state: list[Tensor], scanned: list[Tensor], captures: list[Any], blanks: list[Blank]
    ) -> tuple[Tensor, ...]:
        slices = [x.unbind(axis)[:: -1 if back else 1] for x, (axis, back) in zip(scanned, self.inputs, strict=True)]
        history = []
        for elements in zip(*slices, strict=True):
            results = self.body.forward(*state, *elements, *captures)
            state = results[: len(state)]
            history.append(results[len(state) :])
        stacks = [
            _stack([step[i] for step in history][:: -1 if back else 1], blanks[i], scanned[0].device).movedim(0, axis)
            for i, (axis, back) in enumerate(self.outputs)
        ]
        return *state, *stacks


def _walks(count: int, axes: list[int] | None, directions: list[int] | None) -> list[tuple[int, int]]:
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))


def _element_type(value: Value, axis: int) -> onnx.TypeProto | None:
    if value.sizes is None:
        return value.type
    (axis,) = positive_axes([axis], len(value.sizes))
    return tensor_type(value.element_type, value.sizes[:axis] + value.sizes[axis + 1 :])


@lower("Scan", since=9)
def scan(
    site: Site,
    *inputs: Value,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[Value]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise OnnxError(f"num_scan_inputs is {num_scan_inputs}, but the node has {len(inputs)} inputs")
    state, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    walks = _walks(len(scanned), scan_input_axes, scan_input_directions)
    elements = [_element_type(value, axis) for value, (axis, _) in zip(scanned, walks, strict=True)]
    inner = site.scope.subgraph(body, [*(value.type for value in state), *elements])
    steps = inner.outputs[len(state) :]
    layer = Scan(inner.module, walks, _walks(len(steps), scan_output_axes, scan_output_directions))
    call = site.emit.layer("scan", layer, list(state), list(scanned), inner.captures, _blanks(site, steps))
    return _results(site, call, [*(value.type for value in state), *map(_stacked_type, steps)])
