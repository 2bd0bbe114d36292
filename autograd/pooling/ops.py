"""The three pooling ops and their derivatives."""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.common.arguments import empty, is_channels_last
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, save, saved
from tritonops.autograd.second_derivatives import Restated
from tritonops.geometry import Ints, Window
from tritonops.kernels.arguments import Maybe
from tritonops.kernels.pooling import is_ordinary, pool, pool_backward
from tritonops.kernels.pooling.reductions import Reduction
from tritonops.reference import pooling as reference
from tritonops.runtime import Target

_MAX = Reduction("max")
_BACKWARD = {"input": "grad", "output_size": "input_size"}


class Pooling(NamedTuple):
    """A pool's window, and the spatial sizes and the layout of an op's result."""

    sizes: Annotated[Ints, "SymInt[] output_size"]
    # The kernel sizes, strides, dilations, and padding before and after, end to end. It is empty for an adaptive pool.
    flat_window: Annotated[Ints, "SymInt[] window"]
    channels_last: bool

    @property
    def window(self) -> Window | None:
        flat, rank = self.flat_window, len(self.flat_window) // 5
        return Window(*[flat[start : start + rank] for start in range(0, 5 * rank, rank)]) if flat else None

    def undone(self, input: Tensor) -> Pooling:
        return Pooling(tuple(input.shape[2:]), self.flat_window, is_channels_last(input))


class _Pool(Operator):
    """An op whose result has the batch and the channels of its input, and the sizes of its `pooling`."""

    input: Tensor
    pooling: Pooling

    def outputs(self) -> Tensor:
        return empty(self.input, (*self.input.shape[:2], *self.pooling.sizes), self.pooling.channels_last)


class MaxPoolOp(_Pool, name="max_pool"):
    """The maxima, and what `keep` asks for: None; "indices" in the plane; or "winners", the argmax for backward.

    For an ordinary window the argmax is the number of its tap, in one byte. For others it is the index.
    """

    keep: str | None
    takes_slice = True

    def outputs(self) -> tuple[Tensor, Maybe]:  # type: ignore[override]
        y = _Pool.outputs(self)
        if self.keep is None:
            return y, None
        window = self.pooling.window if self.keep == "winners" else None
        dtype = torch.uint8 if window and is_ordinary(window) else torch.int64
        return y, empty(y, y.shape, self.pooling.channels_last, dtype)

    def kernels(self, target: Target, results: Any) -> None:
        y, argmax = results
        pool(target, _MAX, self.pooling.window, y, self.input, argmax)

    def reference(self) -> Any:
        window = self.pooling.window
        y, indices = reference.max_pool(self.input, self.pooling.sizes, window)
        if self.keep == "winners" and window and is_ordinary(window):
            return y, reference.taps_of(indices, self.input.shape[2:], window)
        return y, indices

    def setup_context(self, ctx: Any, output: Any) -> None:
        _, argmax = output
        ctx.back = self.pooling.undone(self.input)
        ctx.set_materialize_grads(False)
        # A graph that was traced for inference keeps nothing. If it is trained after all, backward pools again.
        ctx.pool_again = self.pooling if self.keep is None else None
        ctx.save_for_backward(self.input if self.keep is None else argmax)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Maybe, _: Any) -> Gradients:
        (kept,) = ctx.saved_tensors
        if ctx.pool_again:
            _, kept = MaxPoolOp(kept.detach(), ctx.pool_again, "winners").run()
        return {} if grad is None else {"input": _MaxPoolBackwardOp(grad, ctx.back, kept).run()}


class _AtArgmaxOp(_Pool, name="at_winners"):
    """The input at each window's argmax. It and `_MaxPoolBackwardOp` are each other's transposes and derivatives."""

    winners: Tensor

    def kernels(self, target: Target, y: Tensor) -> None:
        from tritonops.kernels.pooling.at_argmax import at_argmax

        at_argmax(target, self.pooling.window, y, self.input, self.winners)

    def reference(self) -> Tensor:
        return reference.at_argmax(self.input, self.winners, self.pooling.window)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.back = self.pooling.undone(self.input)
        ctx.save_for_backward(self.winners)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {"input": _MaxPoolBackwardOp(grad, ctx.back, *ctx.saved_tensors).run()}


class _MaxPoolBackwardOp(_AtArgmaxOp, name="max_pool_backward", renamed=_BACKWARD):
    def kernels(self, target: Target, dx: Tensor) -> None:
        pool_backward(target, _MAX, self.pooling.window, dx, self.input, self.winners)

    def reference(self) -> Tensor:
        return reference.max_pool_backward(self.input, self.winners, self.outputs(), self.pooling.window)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {"input": _AtArgmaxOp(grad, ctx.back, *ctx.saved_tensors).run()}


class Divisor(NamedTuple):
    """What an average pool divides each sum by."""

    count_include_pad: bool
    divisor_override: int | None

    @property
    def reduction(self) -> Reduction:
        if self.divisor_override is not None:
            return Reduction("avg_fixed", float(self.divisor_override))
        return Reduction("avg" if self.count_include_pad else "avg_inside")


class AvgPoolOp(_Pool, name="avg_pool"):
    """The averages. It and `_AvgPoolBackwardOp` are each other's transposes and derivatives."""

    divisor: Divisor
    takes_slice = True

    def kernels(self, target: Target, y: Tensor) -> None:
        pool(target, self.divisor.reduction, self.pooling.window, y, self.input)

    def reference(self) -> Tensor:
        return reference.avg_pool(self.input, self.pooling.sizes, self.pooling.window, *self.divisor)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.back, ctx.divisor = self.pooling.undone(self.input), self.divisor

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {"input": _AvgPoolBackwardOp(grad, ctx.back, ctx.divisor).run()}


class _AvgPoolBackwardOp(AvgPoolOp, name="avg_pool_backward", renamed=_BACKWARD):
    def kernels(self, target: Target, dx: Tensor) -> None:
        pool_backward(target, self.divisor.reduction, self.pooling.window, dx, self.input)

    def reference(self) -> Tensor:
        return reference.avg_pool_backward(self.input, self.outputs(), self.pooling.window, *self.divisor)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {"input": AvgPoolOp(grad, ctx.back, ctx.divisor).run()}


class LpPoolOp(_Pool, name="lp_pool"):
    """The norms. `absolute` chooses ONNX's sum of |x|^p over PyTorch's. Without a window, the output has size 1."""

    norm_type: float
    absolute: bool
    takes_slice = True

    @property
    def reduction(self) -> Reduction:
        return Reduction("lp_absolute" if self.absolute else "lp", self.norm_type)

    def kernels(self, target: Target, y: Tensor) -> None:
        pool(target, self.reduction, self.pooling.window, y, self.input)

    def reference(self) -> Tensor:
        return reference.lp_pool(self.input, self.pooling.sizes, self.pooling.window, self.norm_type, self.absolute)

    def setup_context(self, ctx: Any, output: Any) -> None:
        save(ctx, self)  # PyTorch lets a caller write to the result, so backward computes that again

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        (forward,) = saved(ctx)
        return {"input": _LpPoolBackwardOp(grad, forward.run(), forward).run()}


class _LpPoolBackwardOp(Restated, name="lp_pool_backward"):
    grad: Tensor
    output: Tensor
    forward: LpPoolOp

    def outputs(self) -> Tensor:
        x = self.forward.input
        return empty(x, x.shape, is_channels_last(x))

    def kernels(self, target: Target, dx: Tensor) -> None:
        lp = self.forward
        pool_backward(target, lp.reduction, lp.pooling.window, dx, self.grad, self.output, lp.input)

    def reference(self) -> Tensor:
        lp = self.forward
        return reference.lp_pool_backward(
            self.grad, self.output, lp.input, lp.pooling.window, lp.norm_type, lp.absolute
        )

    def restated(self) -> tuple[Tensor]:
        def power_of(base: Tensor, exponent: float) -> Tensor:
            """Raise to a power that is zero at zero, as its derivatives are."""
            return (base.masked_fill(base == 0, 1) ** exponent).masked_fill(base == 0, 0)

        lp = self.forward
        x, power, window = lp.input, lp.norm_type, lp.pooling.window
        divisor = 1 if window and lp.absolute else None  # else it is PyTorch's average, times the size of a window
        taps = divisor or math.prod(window.kernel if window else x.shape[2:])
        shares = self.grad * power_of(self.output, 1 - power) * taps
        slope = x.sign() * power_of(x.abs(), power - 1) if lp.absolute else x ** (power - 1)
        return (_AvgPoolBackwardOp(shares, lp.pooling.undone(x), Divisor(True, divisor)).run() * slope,)
