"""In inference, a block with a 1×1 convolution in one launch with its shortcut's, and with the next block's.

`stacked_blocks` means what those blocks mean one after the other, and runs them so unless one kernel is quicker.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tritonops.autograd.blocks import block
from tritonops.autograd.blocks.chains import ConvolutionChainOp
from tritonops.autograd.blocks.plan import Tail
from tritonops.autograd.blocks.products import as_one_op
from tritonops.autograd.chain import Chain
from tritonops.autograd.common.arguments import dtype_under_autocast, needs_gradient
from tritonops.autograd.common.operator import Operator, compute
from tritonops.autograd.convolution.ops import ConvolutionNormOp
from tritonops.autograd.convolution.raced import library_wins
from tritonops.autograd.normalization import layer_norm
from tritonops.autograd.normalization.ops import LayerNormOp
from tritonops.geometry import dense_strides
from tritonops.kernels import conv
from tritonops.kernels.arguments import Activation, Maybe
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.common.views import moved, with_merged_rows
from tritonops.kernels.gemm import stacked as kernels
from tritonops.kernels.gemm.matmul_plan import is_wide
from tritonops.kernels.gemm.output import NO_EXTRAS, Output
from tritonops.kernels.gemm.tiling import Arithmetic
from tritonops.kernels.gemm.time_model import estimated_seconds
from tritonops.runtime import Plan, Spec, Target, launch, spec_of, target_for
from tritonops.runtime.routes import is_plain_call


class ChannelNorm(NamedTuple):
    """A layer norm over axis 1 that keeps its input's dtype."""

    weight: Maybe
    bias: Maybe
    eps: float

    def applied(self, x: Tensor) -> Tensor:
        return layer_norm(x.movedim(1, -1), x.shape[1:2], *self, out_dtype=x.dtype).movedim(-1, 1)

    def suits_a_prologue(self, x: Tensor) -> bool:
        vectors = [vector for vector in (self.weight, self.bias) if vector is not None]
        if not is_plain_call(tuple(vectors)) or needs_gradient(*vectors) or x.dtype != dtype_under_autocast(x):
            return False
        forms = [(x.shape[1:2], (1,), x.device, dtype) for dtype in (x.dtype, accumulator_dtype(x.dtype))]
        return all((each.shape, each.stride(), each.device, each.dtype) in forms for each in vectors)


def stacked_blocks(
    input: Tensor,
    *layers: Any,
    input_norm: ChannelNorm | None = None,
    shortcut_input: Maybe = None,
    returns_hidden: bool = False,
    always: bool = False,
) -> Any:
    """Run blocks with channels-last results. `layers` has five arguments of `block` after its input for each block.

    `input_norm` is applied to the input first.
    With a `shortcut_input`, the first block is of that, and its result is the residual of the second. Each other block
    takes the result of the one before. With `returns_hidden`, the result is `(the last block's, the one before's)`.
    If the last has a chain that `narrows`, it is `(a narrow copy or the same tensor, the last block's)`.
    `always` leaves out the estimate of time.
    """
    parts = [layers[start : start + 5] for start in range(0, len(layers), 5)]
    shortcut = parts.pop(0) if shortcut_input is not None else None
    if len(layers) > 5 and (op := _as_one(input, input_norm, shortcut_input, shortcut, parts, returns_hidden, always)):
        y, hidden = compute(op)
        if op.narrows:
            return y, hidden
    elif input_norm:  # the others may still be quicker together
        options = {"shortcut_input": shortcut_input, "returns_hidden": returns_hidden}
        return stacked_blocks(input_norm.applied(input), *layers, **options)  # type: ignore[arg-type]
    elif shortcut:
        product, norm, _, *rest = layers[5:]
        residual = block(shortcut_input, *shortcut, channels_last=True)
        return stacked_blocks(input, product, norm, residual, *rest, returns_hidden=returns_hidden)
    else:
        y = hidden = block(input, *parts[0], channels_last=True)
        for product, norm, residual, activation, slope in parts[1:]:
            activation = activation._replace(narrows=False) if isinstance(activation, Chain) else activation
            y = block(hidden, product, norm, residual, activation, slope, channels_last=True)
    return (y, y) if getattr(layers[-2], "narrows", False) else (y, hidden) if returns_hidden else y


def _layer(input: Any, product: Any, norm: Any, residual: Any, activation: Any, slope: Any) -> Any:
    """Return a block as one op, if the stacked kernel can read its operands."""
    chain, name = (activation, None) if isinstance(activation, Chain) else (None, activation)
    op = as_one_op(input, product, Tail(norm, residual, Activation(name, slope), chain=chain), True)
    return op if op and is_plain_call(op.layout.tensors(op)) and op.conv.weight.is_contiguous() else None


def _as_one(
    input: Tensor,
    input_norm: ChannelNorm | None,
    shortcut_input: Maybe,
    shortcut: Any,
    parts: Sequence[Any],
    returns_hidden: bool,
    always: bool,
) -> _StackedOp | None:
    if not is_plain_call((input, shortcut_input)) or (target := target_for(input)) is None:
        return None
    if not (always or is_suited(target)) or (input_norm and not input_norm.suits_a_prologue(input)):
        return None
    if (first := _layer(input, *parts[0])) is None:
        return None
    shape = _shape_of(first)
    other = shortcut and _layer(shortcut_input, *shortcut)
    second = _layer(first.conv.input.new_empty_strided(shape, (0,) * len(shape)), *parts[1]) if parts[1:] else None
    if (shortcut and not (other and _shape_of(other) == shape)) or (parts[1:] and not second):
        return None
    problems = tuple([each and _Problem.of(each) for each in (first, other, second)])
    plan = _plan(target, *problems, returns_hidden or second is None, bool(input_norm))
    if not (plan and (always or pays(target, plan, problems))):
        return None
    op = _StackedOp(plan, input_norm, first, other, second, returns_hidden)
    return None if not always and library_wins(functools.partial(op.apart, compute)) else op


def is_suited(target: Target) -> bool:
    """Only on Hopper do the tensor cores read both operands from shared memory, where the input can wait."""
    return target.capability == 90


def _shape_of(layer: ConvolutionNormOp) -> tuple[int, ...]:
    return len(layer.conv.input), len(layer.conv.weight), *layer.conv.geometry.sizes


def _norm_act(layer: Any, wide: Maybe = None) -> conv.NormAct:
    """Return a layer's tail. If that is a chain that narrows, `wide` takes its result, or stands for that tensor."""
    if isinstance(layer, ConvolutionChainOp):
        stand_in = layer.input.new_empty(0, dtype=layer.dtype) if wide is None and layer.narrows else wide
        return layer.tail((None, stand_in))
    return layer.layer


class _Problem(NamedTuple):
    """A layer as the planner of convolutions takes it."""

    input: Spec
    weight: Spec
    output: Output
    window: Any

    @staticmethod
    def of(layer: Any) -> _Problem:
        op, tail = layer.conv, _norm_act(layer)
        x, y = spec_of(op.input), _dense(_shape_of(layer), op.input.dtype)
        y = y._replace(dtype=layer.dtype) if isinstance(layer, ConvolutionChainOp) and not layer.narrows else y
        forms = spec_of(op.epilogue.residual), spec_of(op.epilogue.bias), tail.activation.spec
        output = Output(y, *forms, norm=tail.planned_norm)
        return _Problem(
            x if any(x.strides) else _dense(x.shape, x.dtype), spec_of(op.weight), output, op.geometry.window.per_axis
        )

    @property
    def rows(self) -> Spec:
        """The pixels of the input that it reads, with their channels last."""
        x, y, (stride, _, _) = self.input, self.output.y, self.window
        strides = (x.strides[0], *[step * jump for step, jump in zip(x.strides[2:], stride, strict=True)], x.strides[1])
        return with_merged_rows(x._replace(shape=(y.shape[0], *y.shape[2:], x.shape[1]), strides=strides))[0]

    @property
    def matrix_output(self) -> Output:
        output = self.output.broadcast().viewed(lambda spec: moved(spec, 1, -1))
        return output.with_specs(with_merged_rows(output.y, *output.tiles))


def _dense(shape: Sequence[int], dtype: Any) -> Spec:
    return Spec(tuple(shape), dense_strides(shape, True), dtype)


@functools.lru_cache(maxsize=1024)
def _plan(
    target: Target, first: _Problem, shortcut: _Problem | None, second: _Problem | None, stores: bool, normalizes: bool
) -> Plan | None:
    problems = [each for each in (first, shortcut, second) if each]
    matrices = [spec for each in problems for spec in (each.matrix_output.y, *each.matrix_output.tiles)]
    is_even = not any(size % 8 for each in problems for size in each.weight.shape[:2]) and all(
        each.weight.aligned for each in problems
    )
    is_flat = all(len(spec.shape) == 3 and spec.shape[0] == 1 for spec in (first.rows, *matrices))
    is_dense = all(spec.strides[-1] == 1 and is_wide(spec) for spec in (*[each.rows for each in problems], *matrices))
    if not (is_even and is_flat and is_dense) or len({each.input.dtype for each in problems}) > 1:
        return None
    if second and second.weight.shape[0] > kernels.MOST_OUTPUTS:
        return None
    layer, other = (
        kernels.Layer(first.rows, first.matrix_output, normalizes),
        shortcut and kernels.Layer(shortcut.rows, shortcut.matrix_output),
    )
    return kernels.plan(target, layer, other, second and second.matrix_output, stores)


@functools.lru_cache(maxsize=1024)
def pays(target: Target, plan: Plan, problems: tuple[Any, ...]) -> bool:
    """Whether the estimated time is under that of the layers apart. In float32 it would not use the tensor cores."""
    first, shortcut, second = problems
    if first.input.dtype.itemsize != 2:
        return False
    first = first._replace(output=first.output._replace(residual=first.output.y)) if shortcut else first
    arithmetic = Arithmetic.of(target, first.input.dtype, conv.SWITCHES)
    apart = [conv.plan_conv.__wrapped__(arithmetic, *each, False) for each in (first, shortcut, second) if each]  # type: ignore[attr-defined]
    plans = [each.main.plan for each in apart]
    plans += [dataclasses.replace(plan, bytes=2 * first.input.bytes, flops=0, cycles=0)] * plan.arguments["NORMALIZES"]
    return estimated_seconds(plan, target) < sum(estimated_seconds(each, target) for each in plans)


class _StackedOp(Operator):
    """The last layer's result, and the first one's if it is wanted too. Only plain calls on our kernels reach it."""

    plan: Any
    input_norm: Any
    first: Any
    shortcut: Any
    second: Any
    returns_hidden: bool
    schema, takes_slice = "stacked_blocks", False

    @property
    def narrows(self) -> bool:
        return getattr(self.second, "narrows", False)

    def outputs(self) -> tuple[Tensor, Maybe]:
        y, _, wide = (self.second or self.first).outputs()
        return y, self.first.outputs()[0] if self.returns_hidden else wide

    def kernels(self, target: Target, results: Any) -> None:
        def rest(layer: Any) -> tuple[Any, ...]:
            tail = _norm_act(layer, wide)
            return conv.extras_of(layer.conv.epilogue, tail), tail.activation.slope

        y, hidden = results if self.second else results[::-1]
        hidden, wide = (None, hidden) if self.narrows else (hidden, None)
        a, b, second = self.first.conv, self.shortcut and self.shortcut.conv, self.second
        of_shortcut = (b.input, b.weight, rest(self.shortcut)[0]) if b else (None, None, NO_EXTRAS)
        of_second = (y, second.conv.weight, *rest(second)) if second else (None, None, NO_EXTRAS, 0.0)
        of_norm = self.input_norm or (None, None, 0.0)
        launch(self.plan, a.input, a.weight, hidden, *rest(self.first), *of_shortcut, *of_second, *of_norm)

    def reference(self) -> tuple[Tensor, Tensor]:
        return self.apart(lambda layer: layer.reference())

    def apart(self, run: Callable[[Any], Any]) -> tuple[Tensor, Tensor]:
        """Compute the layers one after the other, each by `run`."""
        first, second = copy.copy(self.first.conv), self.second and copy.copy(self.second.conv)
        if norm := self.input_norm:
            rows = run(LayerNormOp(first.input.movedim(1, -1), norm.weight, norm.bias, 1, norm.eps))[0]
            first.input = rows.to(first.input.dtype).movedim(-1, 1)
        if self.shortcut:
            first.epilogue = first.epilogue._replace(residual=run(self.shortcut)[0].to(first.input.dtype))
        y = hidden = run(ConvolutionNormOp(first, self.first.norm))[0]
        if isinstance(self.second, ConvolutionChainOp):
            chained = copy.copy(self.second)
            chained.input = hidden.to(chained.input.dtype)
            y, _, wide = run(chained)
            return y, wide if self.narrows else hidden
        if second:
            second.input = hidden.to(second.input.dtype)
            y = run(ConvolutionNormOp(second, self.second.norm))[0]
        return y, hidden
