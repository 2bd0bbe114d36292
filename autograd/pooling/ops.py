"""The three pooling ops and their derivatives.

Each takes the output's spatial sizes, and a `window`: its kernel sizes, strides, dilations, and padding before and
after, one entry per axis each, joined into one list. An empty one stands for an adaptive pool.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.common.arguments import empty, is_channels_last
from tritonops.autograd.common.operator import Operator, register
from tritonops.autograd.second_derivatives import Restated
from tritonops.geometry import Ints, Window
from tritonops.kernels.pooling import is_ordinary, pool, pool_backward
from tritonops.kernels.pooling.reductions import Reduction
from tritonops.reference import pooling as reference
from tritonops.runtime import Target

_FORWARD = "Tensor input, SymInt[] output_size, SymInt[] window, bool channels_last"
_BACKWARD = "Tensor grad, SymInt[] input_size, SymInt[] window, bool channels_last"
_MAX = Reduction("max")


def _window(flat: Ints) -> Window | None:
    rank = len(flat) // 5
    return Window(*[flat[start : start + rank] for start in range(0, 5 * rank, rank)]) if flat else None


def _resized(like: Tensor, sizes: Ints, window: Ints, channels_last: bool, *_: Any) -> Tensor:
    return empty(like, (*like.shape[:2], *sizes), channels_last)


def _backward_arguments(input: Tensor, window: Ints) -> tuple[Any, ...]:
    return tuple(input.shape[2:]), window, is_channels_last(input)


class MaxPool(Operator):
    """The maxima, and what `keep` asks for: None; "indices" in the plane; or "winners", the argmax for backward.

    For an ordinary window the argmax is the number of its tap, in one byte. For others it is the index.
    """

    schema = f"max_pool({_FORWARD}, str? keep) -> (Tensor, Tensor?)"

    @staticmethod
    def outputs(input: Tensor, sizes: Ints, window: Ints, channels_last: bool, keep: str | None) -> Any:
        y = _resized(input, sizes, window, channels_last)
        if keep is None:
            return y, None
        geometry = _window(window) if keep == "winners" else None
        return y, empty(y, y.shape, channels_last, torch.uint8 if geometry and is_ordinary(geometry) else torch.int64)

    @staticmethod
    def kernels(target: Target, results: Any, input: Tensor, sizes: Ints, window: Ints, *_: Any) -> None:
        pool(target, _MAX, _window(window), results[0], input, results[1])

    @staticmethod
    def reference(input: Tensor, sizes: Ints, window: Ints, channels_last: bool, keep: str | None) -> Any:
        geometry = _window(window)
        y, indices = reference.max_pool(input, sizes, geometry)
        if keep == "winners" and geometry and is_ordinary(geometry):
            return y, reference.taps_of(indices, input.shape[2:], geometry)
        return y, indices

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        input, sizes, window, channels_last, keep = inputs
        ctx.arguments = _backward_arguments(input, window)
        ctx.set_materialize_grads(False)
        # A graph that was traced for inference keeps nothing. If it is trained after all, backward pools again.
        ctx.pool_again = (sizes, window, channels_last, "winners") if keep is None else None
        ctx.save_for_backward(input if keep is None else output[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Any) -> Any:
        (saved,) = ctx.saved_tensors
        argmax = max_pool(saved.detach(), *ctx.pool_again)[1] if ctx.pool_again else saved
        return None if grad is None else _max_pool_backward(grad, *ctx.arguments, argmax), None, None, None, None


class _MaxPoolBackward(Operator):
    schema = f"max_pool_backward({_BACKWARD}, Tensor winners) -> Tensor"
    outputs = staticmethod(_resized)

    @staticmethod
    def kernels(target: Target, dx: Tensor, grad: Tensor, sizes: Ints, window: Ints, _: bool, argmax: Tensor) -> None:
        pool_backward(target, _MAX, _window(window), dx, grad, argmax)

    @staticmethod
    def reference(grad: Tensor, sizes: Ints, window: Ints, channels_last: bool, argmax: Tensor) -> Tensor:
        return reference.max_pool_backward(grad, argmax, _resized(grad, sizes, window, channels_last), _window(window))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.arguments = _backward_arguments(inputs[0], inputs[2])
        ctx.save_for_backward(inputs[4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _at_argmax(grad, *ctx.arguments, *ctx.saved_tensors), None, None, None, None


class _AtArgmax(Operator):
    """The transpose of `_MaxPoolBackward`, so each is the other's derivative."""

    schema = f"at_winners({_FORWARD}, Tensor winners) -> Tensor"
    outputs = staticmethod(_resized)
    setup_context = staticmethod(_MaxPoolBackward.setup_context)

    @staticmethod
    def kernels(target: Target, y: Tensor, input: Tensor, sizes: Ints, window: Ints, _: bool, argmax: Tensor) -> None:
        from tritonops.kernels.pooling.at_argmax import at_argmax

        at_argmax(target, _window(window), y, input, argmax)

    @staticmethod
    def reference(input: Tensor, sizes: Ints, window: Ints, _: bool, argmax: Tensor) -> Tensor:
        return reference.at_argmax(input, argmax, _window(window))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _max_pool_backward(grad, *ctx.arguments, *ctx.saved_tensors), None, None, None, None


def _average(count_include_pad: bool, divisor: int | None) -> Reduction:
    if divisor is not None:
        return Reduction("avg_fixed", float(divisor))
    return Reduction("avg" if count_include_pad else "avg_inside")


class AvgPool(Operator):
    schema = f"avg_pool({_FORWARD}, bool count_include_pad, int? divisor_override) -> Tensor"
    outputs = staticmethod(_resized)

    @staticmethod
    def kernels(target: Target, y: Tensor, input: Tensor, sizes: Ints, window: Ints, _: bool, *divisor: Any) -> None:
        pool(target, _average(*divisor), _window(window), y, input)

    @staticmethod
    def reference(input: Tensor, sizes: Ints, window: Ints, _: bool, *divisor: Any) -> Tensor:
        return reference.avg_pool(input, sizes, _window(window), *divisor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.arguments = (*_backward_arguments(inputs[0], inputs[2]), *inputs[4:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _avg_pool_backward(grad, *ctx.arguments), None, None, None, None, None


class _AvgPoolBackward(Operator):
    """The transpose of `AvgPool`, so each is the other's derivative."""

    schema = f"avg_pool_backward({_BACKWARD}, bool count_include_pad, int? divisor_override) -> Tensor"
    outputs = staticmethod(_resized)
    setup_context = staticmethod(AvgPool.setup_context)

    @staticmethod
    def kernels(target: Target, dx: Tensor, grad: Tensor, sizes: Ints, window: Ints, _: bool, *divisor: Any) -> None:
        pool_backward(target, _average(*divisor), _window(window), dx, grad)

    @staticmethod
    def reference(grad: Tensor, sizes: Ints, window: Ints, channels_last: bool, *divisor: Any) -> Tensor:
        return reference.avg_pool_backward(
            grad, _resized(grad, sizes, window, channels_last), _window(window), *divisor
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return avg_pool(grad, *ctx.arguments), None, None, None, None, None


def _lp(power: float, absolute: bool) -> Reduction:
    return Reduction("lp_absolute" if absolute else "lp", power)


class LpPool(Operator):
    """`absolute` chooses ONNX's sum of |x|^p over PyTorch's. Without a window, the output must have size 1."""

    schema = f"lp_pool({_FORWARD}, float norm_type, bool absolute) -> Tensor"
    outputs = staticmethod(_resized)

    @staticmethod
    def kernels(target: Target, y: Tensor, input: Tensor, sizes: Ints, window: Ints, _: bool, *norm: Any) -> None:
        pool(target, _lp(*norm), _window(window), y, input)

    @staticmethod
    def reference(input: Tensor, sizes: Ints, window: Ints, _: bool, *norm: Any) -> Tensor:
        return reference.lp_pool(input, sizes, _window(window), *norm)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.arguments = inputs[1:]
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # PyTorch lets a caller write to this result, so it is computed again and not saved.
        (input,), (_, window, _, *norm) = ctx.saved_tensors, ctx.arguments
        return _lp_pool_backward(grad, lp_pool(input, *ctx.arguments), input, window, *norm), *[None] * 5


class _LpPoolBackward(Restated):
    schema = (
        "lp_pool_backward(Tensor grad, Tensor output, Tensor input, SymInt[] window, float norm_type, bool absolute) "
        "-> Tensor"
    )
    varying = 3

    @staticmethod
    def restated(grad: Tensor, y: Tensor, x: Tensor, window: Ints, power: float, absolute: bool) -> tuple[Tensor]:
        def power_of(base: Tensor, exponent: float) -> Tensor:
            """Zero at zero, and so are its derivatives."""
            return (base.masked_fill(base == 0, 1) ** exponent).masked_fill(base == 0, 0)

        geometry = _window(window)
        divisor = 1 if geometry and absolute else None  # else it is PyTorch's average, times the size of a window
        shares = grad * power_of(y, 1 - power) * (divisor or math.prod(geometry.kernel if geometry else x.shape[2:]))
        slope = x.sign() * power_of(x.abs(), power - 1) if absolute else x ** (power - 1)
        return (_avg_pool_backward(shares, *_backward_arguments(x, window), True, divisor) * slope,)

    @staticmethod
    def outputs(grad: Tensor, y: Tensor, input: Tensor, *_: Any) -> Tensor:
        return empty(input, input.shape, is_channels_last(input))

    @staticmethod
    def kernels(target: Target, dx: Tensor, grad: Tensor, y: Tensor, input: Tensor, window: Ints, *norm: Any) -> None:
        pool_backward(target, _lp(*norm), _window(window), dx, grad, y, input)

    @staticmethod
    def reference(grad: Tensor, y: Tensor, input: Tensor, window: Ints, *norm: Any) -> Tensor:
        return reference.lp_pool_backward(grad, y, input, _window(window), *norm)


max_pool = register(MaxPool)
avg_pool = register(AvgPool)
lp_pool = register(LpPool)
_max_pool_backward = register(_MaxPoolBackward)
_at_argmax = register(_AtArgmax)
_avg_pool_backward = register(_AvgPoolBackward)
_lp_pool_backward = register(_LpPoolBackward)
