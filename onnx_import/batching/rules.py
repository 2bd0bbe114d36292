"""For each kind of operator, when it keeps the samples of a batch apart, and where its outputs then have them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import fx

from tritonops.onnx_import.batching import samples
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value, expected, host_value

_ELEMENTWISE = frozenset({
    "Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "Bernoulli", "BitShift", "BitwiseAnd",
    "BitwiseNot", "BitwiseOr", "BitwiseXor", "Cast", "Ceil", "Celu", "Clip", "Cos", "Cosh", "Div", "Dropout", "Elu",
    "Equal", "Erf", "Exp", "Expm1", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish",
    "Identity", "IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Log1p", "Max", "Mean", "Min", "Mish",
    "Mod", "Mul", "Neg", "Not", "Or", "PRelu", "Pow", "RandomNormalLike", "RandomUniformLike", "Reciprocal", "Relu",
    "Round", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Sqrt", "Sub", "Sum", "Swish", "Tan", "Tanh",
    "Where", "Xor",
})  # fmt: skip
_IMAGES = frozenset({
    "AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace", "GlobalAveragePool",
    "GlobalLpPool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LRN", "LpPool", "MaxPool",
    "QLinearConv", "SpaceToDepth",
})  # fmt: skip
_DEFAULT_AXES = {"ArgMax": 0, "ArgMin": 0, "Split": 0, "Gather": 0, "TopK": -1, "LpNormalization": -1}
_TO_THE_END = int(np.iinfo(np.int32).max)


class NoRule(Exception):
    """Why a node cannot run on the whole batch at once."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NoRule(reason)


def _sizes(value: Value | None) -> tuple[int | None, ...]:
    if value is None or value.sizes is None:
        raise NoRule("the rank of an input or output is unknown")
    return value.sizes


def _numbers(inputs: Sequence[Value | None], index: int, attribute: Any = None) -> Any:
    """Read an argument that is an input in some opsets and an attribute in others."""
    value = inputs[index] if index < len(inputs) else None
    if value is None:
        return attribute
    if value.host is None:
        raise NoRule("its axes or sizes depend on the data")
    return value.host.reshape(-1).tolist()


def repeated_axes(ctx: NodeContext, inputs: Sequence[Value | None], known: Mapping[Any, set[int]]) -> set[int]:
    """Return the axes along which a result is the same, as an expanded class token is along the batch."""
    op_type, rank, source = ctx.node.op_type, Value(ctx.types[0]).rank or 0, inputs[0] if inputs else None
    if op_type == "Expand" and source is not None and source.sizes is not None:
        sizes = (1,) * (rank - len(source.sizes)) + source.sizes
        return {axis for axis, size in enumerate(sizes) if size == 1}
    if op_type in ("Slice", "Cast", "Identity"):
        return known.get(ctx.node.inputs[0], set())
    return set(range(rank)) if op_type == "ConstantOfShape" else set()


class Edit(NamedTuple):
    """A change that a node's input needs for a batch. `save` makes the same change in the file.

    It is to repeat the value along `axis`, to move its samples there, or to stack them along a new first axis. For a
    list of sizes, it is to set the one at `axis` to `number`, or to that many for each sample.
    """

    kind: Literal["repeat", "move", "stack", "offset", "set", "set for each", "ends"]
    slot: int
    value: Value
    axis: int = 0
    number: int = 0


@dataclass
class Trial:
    """One attempt to run a node on the whole batch. It changes its own copies of the inputs, attributes and types."""

    ctx: NodeContext
    inputs: list[Any]
    attributes: dict[str, Any]
    size: fx.Node  # of the batch
    fixed: int  # the file's own batch size
    repeated: Mapping[Any, set[int]]
    edits: list[Edit] = field(default_factory=list)

    @property
    def rank(self) -> int:
        """The rank of the first output."""
        return len(_sizes(Value(self.ctx.types[0])))

    @property
    def batched(self) -> list[int]:
        """The slots of the inputs that depend on the sample."""
        return [slot for slot, value in enumerate(self.inputs) if value is not None and value.is_batched]

    def output_axes(self) -> list[int | None]:
        op_type = self.ctx.node.op_type
        _require(not self.ctx.node.domain, "nothing is known of the operator")
        if op_type == "CastLike":
            return [self.inputs[0].batch_axis]
        if op_type in ("RNN", "GRU", "LSTM"):
            return self._recurrent()
        rules = {
            **dict.fromkeys(("MatMul", "MatMulInteger", "Gemm"), self._matmul),
            **dict.fromkeys(("GatherElements", "ScatterElements", "Scatter", "Concat"), self._side_by_side),
            **{"GridSample": lambda: self._share({0: 0, 1: 0}), "DeformConv": lambda: self._share({0: 0, 2: 0, 4: 0})},
            **{"Einsum": self._einsum, "ScatterND": self._scatter_nd},
        }
        if op_type == "Gather" and self.batched == [1]:
            axis = _axes([self.attributes.get("axis", 0)], len(_sizes(self.inputs[0])))[0] + self.inputs[1].batch_axis
        else:
            axis = (self._elementwise if op_type in _ELEMENTWISE else rules.get(op_type, self._of_one_tensor))()
        first = self.inputs[self.batched[0]]
        is_regrouped = op_type in ("Flatten", "Reshape")
        return [self._declare(i, axis, None if is_regrouped else first) for i in range(len(self.ctx.types))]

    def _declare(self, output: int, axis: int, like: Value | None) -> int:
        """Record an output's size along the batch axis, which later rules need.

        With `like`, it must be that value's.
        """
        kind, size = self.ctx.types[output], None if like is None else _sizes(like)[like.batch_axis or 0]
        if kind is not None and self.ctx.node.outputs[output].name:
            known = _sizes(Value(kind))[axis]
            _require(known or size, "the size of the batch axis is unknown")
            _require(None in (known, size) or known == size, "it changes the size of the batch axis")
            _require((known or size or 1) % self.fixed == 0, "it splits the batch axis")
            kind.tensor_type.shape.dim[axis].dim_value = known or size or 1
        return axis

    def place(self, slot: int, axis: int) -> None:
        """Make an input hold all the samples along `axis`: move them there, or repeat what they all share."""
        value = self.inputs[slot]
        _require(0 <= axis < len(_sizes(value)) and _sizes(value)[axis], "the size of the batch axis is unknown")
        if value.batch_axis is None:
            source, host = self.ctx.node.inputs[slot], value.host if value.literal else None
            is_repeated = (
                axis in self.repeated.get(source, ()) if host is None else (host == host.take([0], axis)).all()
            )
            fits = is_repeated and value.sizes[axis] % self.fixed == 0
            _require(self.fixed == 1 or fits, f"{getattr(source, 'name', '')!r} may differ from sample to sample")
            node = self.ctx.call(samples.repeat_for_batch, value, self.size, axis, self.fixed)
            self.inputs[slot] = Value(value.type, node, batch_axis=axis)
            self.edits.append(Edit("repeat", slot, value, axis))
        elif value.batch_axis != axis:
            _require(self.fixed == 1, "its inputs have the batch on another axis")
            node = self.ctx.call(samples.move_batch, value, self.size, value.batch_axis, axis)
            self.inputs[slot] = replace(value, node=node, batch_axis=axis, batch_moved=True)
            self.edits.append(Edit("move", slot, value, axis))

    def _share(self, axes: Mapping[int, int]) -> int:
        """Require that only the inputs at these slots hold samples: along these axes, and at one size."""
        _require(set(self.batched) <= axes.keys(), "its weights or settings depend on the sample")
        given = [slot for slot in axes if slot < len(self.inputs) and self.inputs[slot] is not None]
        for slot in given:
            self.place(slot, axes[slot])
        _require(len({self.inputs[slot].sizes[axes[slot]] for slot in given}) == 1, "it broadcasts the batch axis")
        return axes[given[0]]

    def _broadcast(self, slots: Iterable[int]) -> int:
        """Return the batch axis of a result that the inputs at `slots` are broadcast to."""
        ends = {self.inputs[slot].batch_axis - len(_sizes(self.inputs[slot])) for slot in self.batched}
        _require(len(ends) == 1, "its inputs have the batch on different axes")
        (end,) = ends
        shapes = {slot: _sizes(self.inputs[slot]) for slot in slots if self.inputs[slot] is not None}
        spanning = [slot for slot, sizes in shapes.items() if len(sizes) >= -end and sizes[end] != 1]
        self._share({slot: len(shapes[slot]) + end for slot in (*self.batched, *spanning)})
        return self.rank + end

    def _elementwise(self) -> int:
        return self._broadcast(range(len(self.inputs)))

    def _matmul(self) -> int:
        _require(min(len(_sizes(value)) for value in self.inputs[:2]) >= 2, "it multiplies by a vector")
        _require(not self.attributes.get("transA"), "it transposes its first input")
        first = self.inputs[self.batched[0]]
        end = first.batch_axis - len(_sizes(first))
        _require(end < -2 or (end == -2 and 1 not in self.batched), "it sums over the batch axis, or pairs the samples")
        if self.ctx.node.op_type == "MatMulInteger":
            _require(all(zero is None or len(_sizes(zero)) == 0 for zero in self.inputs[2:3]), "rows have zero points")
        return self._broadcast(slot for slot in range(len(self.inputs)) if slot != 1 or end < -2)

    def _side_by_side(self) -> int:
        """Find the batch axis for inputs that all have one rank.

        A part that is the same for all samples, such as a class token, is repeated.
        """
        axis = self.inputs[self.batched[0]].batch_axis
        _require([axis] != _axes([self.attributes.get("axis", 0)], self.rank), "it works along the batch axis")
        return self._share(dict.fromkeys(range(len(self.inputs)), axis))

    def _recurrent(self) -> list[int | None]:
        axis = 0 if self.attributes.get("layout") else 1
        self._share({0: axis, 4: 0, 5: axis, 6: axis})
        return [self._declare(i, axis if i else 2 * axis, self.inputs[0]) for i in range(len(self.ctx.types))]

    def _einsum(self) -> int:
        """Find the batch axis of an Einsum, whose result must have the batch's letter."""
        left, arrow, result = self.attributes["equation"].replace(" ", "").partition("->")
        once = sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1)

        def letters(term: str, rank: int) -> list[Any]:
            before, dots, after = term.partition("...")
            return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

        terms = [letters(term, len(_sizes(value))) for term, value in zip(left.split(","), self.inputs, strict=True)]
        kept = letters(result if arrow else "..." + "".join(once), self.rank)
        letter = terms[self.batched[0]][self.inputs[self.batched[0]].batch_axis]
        _require(letter in kept and all(term.count(letter) < 2 for term in terms), "it sums over the batch axis")
        self._share({slot: term.index(letter) for slot, term in enumerate(terms) if letter in term})
        return kept.index(letter)

    def _scatter_nd(self) -> int:
        """Adapt a slice assignment, whose indices list the positions in one sample, to the batch."""
        _require(self.fixed == 1, "its indices count the samples")
        axis, depth = self.inputs[0].batch_axis or 0, _sizes(self.inputs[1])[-1]
        _require(depth and axis < depth, "its indices do not reach the batch axis")
        self.place(0, axis)
        for slot in (1, 2):
            value = self.inputs[slot]
            if value.batch_axis is None:
                node = self.ctx.call(
                    samples.repeat_for_batch, self.ctx.emit.method("unsqueeze", value, 0), self.size, 0, 1
                )
            else:
                node = self.ctx.call(samples.samples_first, value, self.size, value.batch_axis)
            self.edits.append(Edit("stack", slot, value))
            if slot == 1:
                self.edits.append(Edit("offset", slot, value, axis, self.inputs[0].sizes[axis]))
                node = self.ctx.call(samples.offset_indices, node, axis, self.inputs[0].sizes[axis])
            self.inputs[slot] = Value(node=node)
        return axis

    def _of_one_tensor(self) -> int:
        _require(self.batched == [0], "an input but the first depends on the sample")
        op_type, inputs, attributes = self.ctx.node.op_type, self.inputs, self.attributes
        axis, rank = inputs[0].batch_axis, len(_sizes(inputs[0]))
        grown = self.rank - rank
        if op_type in _IMAGES:
            _require(axis == 0, "the batch is not its input's first axis")
            _require(not attributes.get("training_mode"), "it takes statistics over the batch")
            _require(sum(bool(output.name) for output in self.ctx.node.outputs) == 1, "it has further outputs")
            return 0
        if op_type in ("QuantizeLinear", "DequantizeLinear"):
            is_apart = not attributes.get("block_size") and axis != attributes.get("axis", 1) % rank
            _require(is_apart or set(_sizes(inputs[1])) <= {1}, "its scales run along the batch axis")
            return axis
        if op_type == "Transpose":
            return list(attributes.get("perm", reversed(range(rank)))).index(axis)
        if op_type == "Flatten":
            split = attributes.get("axis", 1)
            split += rank if split < 0 else 0
            _require(axis in (0, split), "it joins the batch to an axis before it")
            return int(axis >= split)
        if op_type == "Unsqueeze":
            added = _axes(_numbers(inputs, 1, attributes.get("axes")), self.rank)
            return [position for position in range(self.rank) if position not in added][axis]
        if op_type in ("Reshape", "Expand", "Slice") or (op_type == "Resize" and len(inputs) == 4):
            return getattr(self, f"_{op_type.lower()}")(axis, rank)
        touched = _axes(_touched_axes(self.ctx, inputs, rank, attributes), rank)
        _require(axis not in touched, "it works along the batch axis")
        if op_type == "Gather":
            return axis + grown if touched[0] < axis else axis
        return axis - sum(position < axis for position in touched) if grown else axis

    def _set(self, slot: int, index: int, number: int, for_each: bool = False) -> None:
        self.edits.append(Edit("set for each" if for_each else "set", slot, self.inputs[slot], index, number))
        elements = _numbers(self.inputs, slot)
        elements[index] = number
        if for_each:
            elements[index] = self.size if number == 1 else self.ctx.emit.once(operator.mul, self.size, number)
        self.inputs[slot] = host_value(elements, self.inputs[slot].element_type)

    def _for_batch(self, slot: int, index: int) -> None:
        """Scale a size that the file has written down for its own batch size."""
        size = _numbers(self.inputs, slot)[index]
        _require((expected(size) or 0) > 0, "the size of the batch axis is not known at load")
        self._set(slot, index, expected(size) // self.fixed, for_each=True)

    def _reshape(self, old: int, rank: int) -> int:
        """Find the batch axis of a Reshape: the first axis of the result that has as many elements before it."""
        target = list(map(expected, _numbers(self.inputs, 1)))
        before: Any = _sizes(self.inputs[0])[:old]
        result: Any = _sizes(Value(self.ctx.types[0]))
        for axis, size in enumerate(result):
            is_aligned = None not in (*before, *result[:axis]) and math.prod(result[:axis]) == math.prod(before)
            if is_aligned and (self.fixed == 1 or size != 1):
                break
        else:
            raise NoRule("it joins the batch to an axis before it")
        copies = [position for position, size in enumerate(target) if size == 0]
        _require(axis == old or not {axis, old} & set(copies), "it copies a size to or from the batch axis")
        if target[axis] not in (0, -1):
            self._for_batch(1, axis)
        return axis

    def _expand(self, axis: int, rank: int) -> int:
        shape = _numbers(self.inputs, 1)
        if len(shape) >= rank - axis:
            _require(expected(shape[axis - rank]) in (1, self.inputs[0].sizes[axis]), "it expands the batch axis")
            self._set(1, axis - rank, 1)
        return axis + self.rank - rank

    def _slice(self, axis: int, rank: int) -> int:
        """Make a slice that takes all of the batch axis take all of any batch."""
        names = ("starts", "ends", "axes", "steps")
        starts, ends, axes, steps = (_numbers(self.inputs, i, self.attributes.get(n)) for i, n in enumerate(names, 1))
        axes = _axes(axes or range(len(starts)), rank)
        if axis in axes:
            at, size = axes.index(axis), self.inputs[0].sizes[axis]
            is_whole = starts[at] == 0 and (expected(ends[at]) or 0) >= size and (not steps or steps[at] == 1)
            _require(is_whole, "it works along the batch axis")
            if "ends" in self.attributes:
                self.attributes["ends"] = [*ends[:at], _TO_THE_END, *ends[at + 1 :]]
                self.edits.append(Edit("ends", 0, self.inputs[0], at, _TO_THE_END))
            else:
                self._set(2, at, _TO_THE_END)
        return axis

    def _resize(self, axis: int, rank: int) -> int:
        _require(self.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch", "it ties its axes together")
        _require(self.attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it may crop the batch")
        axes = _axes(self.attributes.get("axes", range(rank)), rank)
        if axis in axes:
            size = expected(_numbers(self.inputs, 3)[axes.index(axis)])
            _require(size == self.inputs[0].sizes[axis], "it resizes the batch axis")
            self._for_batch(3, axes.index(axis))
        return axis


def _axes(axes: Any, rank: int) -> list[int]:
    _require(rank and all(isinstance(axis, int) for axis in axes), "its axes are computed")
    return [axis % rank for axis in axes]


def _touched_axes(ctx: NodeContext, inputs: Sequence[Value | None], rank: int, attributes: Mapping[str, Any]) -> Any:
    op_type = ctx.node.op_type
    if op_type in _DEFAULT_AXES:
        return [attributes.get("axis", _DEFAULT_AXES[op_type])]
    if op_type in ("Softmax", "LogSoftmax", "Hardmax") and ctx.opset >= 13:
        return [attributes.get("axis", -1)]
    if op_type in ("Softmax", "LogSoftmax", "Hardmax", "LayerNormalization", "RMSNormalization"):
        return range(attributes.get("axis", -1 if op_type.endswith("Normalization") else 1) % rank, rank)
    if op_type == "Trilu":
        return [-2, -1]
    if op_type.startswith("Reduce") or op_type in ("Squeeze", "CumSum", "CumProd"):
        return _numbers(inputs, 1, attributes.get("axes")) or range(rank)
    if op_type == "Pad":
        axes, pads = _numbers(inputs, 3) or range(rank), _numbers(inputs, 1, attributes.get("pads"))
        return [axis for index, axis in enumerate(axes) if pads[index :: len(axes)] != [0, 0]]
    if op_type in ("Tile", "Resize", "Upsample"):
        _require(attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize", "it may crop the batch")
        factors = _numbers(inputs, max(len(inputs) - 1, 1), attributes.get("scales"))
        return [axis for axis, factor in zip(attributes.get("axes", range(rank)), factors, strict=False) if factor != 1]
    raise NoRule("there is no rule for the operator")
