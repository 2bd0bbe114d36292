"""If, Loop, Scan and SequenceMap. Their graphs become submodules, which get the outer values that they use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor, fx, nn

from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.inference import declared_type
from tritonops.onnx_import.building.values import Value, loosened, tensor_type
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.handlers.shapes import positive_axes
from tritonops.onnx_import.registry import lower

Blank = tuple[list[int], torch.dtype | None]  # the shape and dtype of one step's result, for a loop that takes no step


def _results(ctx: NodeContext, call: fx.Node, types: Sequence[onnx.TypeProto | None]) -> list[Value]:
    if len(types) < len(ctx.types):
        raise OnnxError(f"it has {len(ctx.types)} outputs, but its graph gives {len(types)}")
    return list(map(Value, types, ctx.unpack(call, len(types))))


def _common_type(first: Value, second: Value) -> onnx.TypeProto | None:
    if loosened(first.type) != loosened(second.type):
        if first.element_type and second.element_type:
            raise OnnxError("a value has two element types, by the branch or the step that is taken")
        return None
    return loosened(first.type, keep_rank=first.rank == second.rank)


def _stacked_type(step: Value) -> onnx.TypeProto | None:
    rank = step.rank
    return tensor_type(step.element_type, None if rank is None else [None] * (rank + 1)) if step.element_type else None


def _declared(formals: Sequence[ir.Value]) -> list[Value]:
    return [Value(declared_type(formal)) for formal in formals]


def _blanks(ctx: NodeContext, steps: Sequence[Value], body: ir.Graph) -> list[Any]:
    """Return the shape and dtype of each scanned output, for a loop that takes no step.

    `steps` are the last outputs of `body`, which may declare sizes that cannot be inferred.
    """
    blanks = []
    for step, declared in zip(steps, _declared(body.outputs[len(body.outputs) - len(steps) :]), strict=True):
        sizes = (declared if step.rank is None else step).sizes or ()
        spare = declared.sizes if declared.sizes and declared.rank == len(sizes) else sizes
        shape = [size or other or 0 for size, other in zip(sizes, spare, strict=True)]
        element_type = step.element_type or declared.element_type
        blanks.append((shape, ctx.emit.dtype(element_type) if element_type else None))
    return blanks


def _stack(steps: list[Tensor], shape: list[int], dtype: torch.dtype | None, device: torch.device) -> Tensor:
    return torch.stack(steps) if steps else torch.empty([0, *shape], dtype=dtype, device=device)


class If(nn.Module):
    def __init__(self, then_branch: fx.GraphModule, else_branch: fx.GraphModule) -> None:
        super().__init__()
        self.then_branch, self.else_branch = then_branch, else_branch

    def forward(self, condition: bool, then_captures: list[Any], else_captures: list[Any]) -> tuple[Any, ...]:
        return self.then_branch.forward(*then_captures) if condition else self.else_branch.forward(*else_captures)


@lower("If")
def if_(ctx: NodeContext, condition: bool, *, then_branch: ir.Graph, else_branch: ir.Graph) -> list[Value]:
    if not isinstance(condition, fx.Node):
        return ctx.scope.inline(then_branch if condition else else_branch, [])
    then, otherwise = ctx.scope.subgraph(then_branch, []), ctx.scope.subgraph(else_branch, [])
    call = ctx.emit.submodule("branch", If(then.module, otherwise.module), condition, then.captures, otherwise.captures)
    return _results(ctx, call, [_common_type(*pair) for pair in zip(then.outputs, otherwise.outputs, strict=True)])


class Loop(nn.Module):
    """Runs the body of a Loop.

    Unless `conditional`, the body's condition is not read, so that a counted loop never waits for the GPU.

    `shapes` are those of the body's counter and condition, each of one element.
    """

    def __init__(self, body: fx.GraphModule, conditional: bool, shapes: list[tuple[int, ...]]) -> None:
        super().__init__()
        self.body, self.conditional, self.shapes = body, conditional, shapes

    def forward(
        self, limit: int | None, go: bool, state: list[Any], captures: list[Any], blanks: list[Blank], device: Any
    ) -> tuple[Any, ...]:
        count, history = 0, []
        true = torch.ones(self.shapes[1], dtype=torch.bool, device=device)
        while go and (limit is None or count < limit):
            counter = torch.full(self.shapes[0], count, dtype=torch.int64, device=device)
            condition, *results = self.body.forward(counter, true, *state, *captures)
            state, count = results[: len(state)], count + 1
            history.append(results[len(state) :])
            go = not self.conditional or bool(condition)
        return *state, *(_stack([step[i] for step in history], *blank, device) for i, blank in enumerate(blanks))


@lower("Loop")
def loop(
    ctx: NodeContext, limit: int | None = None, go: bool | None = None, *state: Value, body: ir.Graph
) -> list[Value]:
    """Build a Loop.

    The body's condition counts even without `go`, as in onnxruntime: that is how ONNX Script writes `break`.
    """
    takes, gives = _declared([formal for formal in body.inputs if not formal.is_initializer()]), _declared(body.outputs)
    if len(takes) != 2 + len(state) or len(gives) < 1 + len(state):
        raise OnnxError(f"it carries {len(state)} values, but its body takes {len(takes)} and gives {len(gives)}")
    shapes = [(1,) * (formal.rank or 0) for formal in takes[:2]]
    # A carried value may change its shape at each step. Its rank is relied on only if the body declares that it stays.
    carried = [
        loosened(first.type, keep_rank=first.rank == before.rank == after.rank)
        for first, before, after in zip(state, takes[2:], gives[1:], strict=False)
    ]
    inner = ctx.scope.subgraph(body, [*map(tensor_type, (TensorProto.INT64, TensorProto.BOOL), shapes), *carried])
    condition, *results = inner.outputs
    unchanged = condition is inner.inputs[1] or (condition.literal and ctx.emit.as_list(condition) == [True])
    if unchanged and limit is None and go is None:
        raise OnnxError("it has neither a trip count nor a condition, so it never ends")
    finals, steps = results[: len(state)], results[len(state) :]
    arguments = (limit, True if go is None else go, list(state), inner.captures, _blanks(ctx, steps, body))
    call = ctx.emit.submodule("loop", Loop(inner.module, not unchanged, shapes), *arguments, ctx.emit.device())
    types = [_common_type(*pair) for pair in zip(state, finals, strict=True)]
    return _results(ctx, call, [*types, *map(_stacked_type, steps)])


class Scan(nn.Module):
    """Runs the body of a Scan. Each of `inputs` and `outputs` is an axis, and whether it is walked from its end."""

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
            _stack([step[i] for step in history][:: -1 if back else 1], *blanks[i], scanned[0].device).movedim(0, axis)
            for i, (axis, back) in enumerate(self.outputs)
        ]
        return *state, *stacks


class BatchedScan(Scan):
    """Runs the Scan of opset 8. Each sample is scanned for its own length, and its outputs are padded with zeros."""

    def forward(  # type: ignore[override]
        self, lengths: list[int] | None, state: list[Tensor], scanned: list[Tensor], *rest: Any
    ) -> tuple[Tensor, ...]:
        batch, longest = scanned[0].shape[:2]
        lengths = [longest] * batch if lengths is None else lengths
        if any(x.shape[:2] != (batch, longest) for x in scanned) or {len(lengths), *map(len, state)} != {batch}:
            raise OnnxError("its inputs differ in batch size or in length")
        samples = []
        for i, length in enumerate(lengths):
            if not 0 <= length <= longest:
                raise OnnxError(f"sequence_lens has {length}, but the sequences have {longest} elements")
            results = super().forward([x[i] for x in state], [x[i, :length] for x in scanned], *rest)
            padded = [F.pad(y, [0, 0] * (y.ndim - 1) + [0, longest - length]) for y in results[len(state) :]]
            samples.append([*results[: len(state)], *padded])
        return tuple(torch.stack(parts) for parts in zip(*samples, strict=True))


def _walks(count: int, axes: list[int] | None, directions: list[int] | None) -> list[tuple[int, int]]:
    if any(given and len(given) != count for given in (axes, directions)):
        raise OnnxError(f"the axes {axes} and the directions {directions} are not one for each of {count} tensors")
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))


def _element_type(value: Value, axis: int) -> onnx.TypeProto | None:
    if value.sizes is None:
        return value.type
    (axis,) = positive_axes([axis], len(value.sizes))
    return tensor_type(value.element_type, value.sizes[:axis] + value.sizes[axis + 1 :])


def _state_and_scanned(inputs: Sequence[Value], num_scan_inputs: int) -> tuple[list[Value], list[Value]]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise OnnxError(f"num_scan_inputs is {num_scan_inputs}, but the node has {len(inputs)} inputs")
    return list(inputs[:-num_scan_inputs]), list(inputs[-num_scan_inputs:])


@lower("Scan", since=8)
def batched_scan(
    ctx: NodeContext,
    lengths: list[int] | None,
    *inputs: Value,
    body: ir.Graph,
    num_scan_inputs: int,
    directions: list[int] | None = None,
) -> list[Value]:
    state, scanned = _state_and_scanned(inputs, num_scan_inputs)
    elements = [_element_type(Value(_element_type(value, 0)), 0) for value in scanned]
    inner = ctx.scope.subgraph(body, [*(_element_type(value, 0) for value in state), *elements])
    steps = inner.outputs[len(state) :]
    layer = BatchedScan(inner.module, _walks(len(scanned), None, directions), _walks(len(steps), None, None))
    call = ctx.emit.submodule("scan", layer, lengths, state, scanned, inner.captures, _blanks(ctx, steps, body))
    stacks = [_stacked_type(Value(_stacked_type(step))) for step in steps]
    return _results(ctx, call, [*(value.type for value in state), *stacks])


@lower("Scan", since=9)
def scan(
    ctx: NodeContext,
    *inputs: Value,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> list[Value]:
    state, scanned = _state_and_scanned(inputs, num_scan_inputs)
    walks = _walks(len(scanned), scan_input_axes, scan_input_directions)
    elements = [_element_type(value, axis) for value, (axis, _) in zip(scanned, walks, strict=True)]
    inner = ctx.scope.subgraph(body, [*(value.type for value in state), *elements])
    steps = inner.outputs[len(state) :]
    layer = Scan(inner.module, walks, _walks(len(steps), scan_output_axes, scan_output_directions))
    call = ctx.emit.submodule("scan", layer, state, scanned, inner.captures, _blanks(ctx, steps, body))
    return _results(ctx, call, [*(value.type for value in state), *map(_stacked_type, steps)])


class SequenceMap(nn.Module):
    """Runs a body for each element of its sequences.

    An input that is a tensor, and no sequence, is the same at every step.
    """

    def __init__(self, body: fx.GraphModule, outputs: int) -> None:
        super().__init__()
        self.body, self.outputs = body, outputs

    def forward(self, inputs: list[Any], captures: list[Any]) -> tuple[list[Tensor], ...]:
        sequences = [[x] * len(inputs[0]) if isinstance(x, Tensor) else x for x in inputs]
        if any(len(sequence) != len(inputs[0]) for sequence in sequences):
            raise OnnxError(f"its sequences differ in length: {[len(sequence) for sequence in sequences]}")
        history = [self.body.forward(*elements, *captures) for elements in zip(*sequences, strict=True)]
        return tuple([step[i] for step in history] for i in range(self.outputs))


@lower("SequenceMap")
def sequence_map(ctx: NodeContext, *inputs: Value, body: ir.Graph) -> list[Value]:
    """Build a SequenceMap directly. ONNX's definition copies the body, losing its outer values and weights."""
    kinds = [value.type for value in inputs]
    inner = ctx.scope.subgraph(
        body, [kind.sequence_type.elem_type if kind and kind.HasField("sequence_type") else kind for kind in kinds]
    )
    call = ctx.emit.submodule(
        "sequence_map", SequenceMap(inner.module, len(inner.outputs)), list(inputs), inner.captures
    )
    return _results(ctx, call, [y.type and onnx.helper.make_sequence_type_proto(y.type) for y in inner.outputs])
