"""Second and higher derivatives of the norms and softmax.

They are rare enough to need no kernels of their own. Each backward op is said again here in generated ops, and the
generator differentiates those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from tritonops.autograd.activations import prelu
from tritonops.autograd.common.arguments import Maybe
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.reductions import sum_to_shape
from tritonops.autograd.elementwise import add, mul
from tritonops.autograd.epilogue import behind_activation
from tritonops.autograd.fused import fuse
from tritonops.geometry import Ints
from tritonops.kernels.common.indexing import accumulator_dtype


class Restated(Operator):
    """A backward op whose own derivative is that of `restated`, which gives the same results."""

    restated: ClassVar[Callable[..., Any]]  # (*arguments) -> results, in any shape and dtype; None for a constant one
    varying: ClassVar[int]  # how many of the first arguments have gradients

    @classmethod
    def setup_context(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in inputs])
        ctx.options = [None if isinstance(value, Tensor) else value for value in inputs]

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
        arguments = [option if tensor is None else _widened(tensor) for tensor, option in pairs]
        wanted = {place: arguments[place] for place in range(cls.varying) if ctx.needs_input_grad[place]}

        def results_with_gradients(varied: dict[int, Tensor]) -> dict[int, Tensor]:
            results = cls.restated(*[varied.get(place, value) for place, value in enumerate(arguments)])
            pairs = enumerate(zip(results, grads, strict=False))
            return {place: value for place, (value, grad) in pairs if value is not None and grad is not None}

        if not wanted or all(grad is None for grad in grads):
            return (None,) * len(arguments)
        with torch._C._DisableAutocast():
            results, pull_back = torch.func.vjp(results_with_gradients, wanted)[:2]
            (found,) = pull_back({place: _widened(grads[place]).reshape(y.shape) for place, y in results.items()})
        return tuple(found.get(place) for place in range(len(arguments)))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator_dtype(tensor.dtype))


def _centered_and_rstd(x: Tensor, axes: Ints, eps: float) -> tuple[Tensor, Tensor]:
    centered = x - x.mean(axes, keepdim=True)
    return centered, torch.rsqrt((centered * centered).mean(axes, keepdim=True) + eps)


@fuse
def _standardized(x: Tensor, axes: Ints, eps: float) -> Tensor:
    centered, rstd = _centered_and_rstd(x, axes, eps)
    return centered * rstd


@fuse
def _behind_standardizing(grad: Tensor, x: Tensor, axes: Ints, eps: float) -> Tensor:
    centered, rstd = _centered_and_rstd(x, axes, eps)
    along = (grad * centered).mean(axes, keepdim=True) * rstd * rstd
    return (grad - grad.mean(axes, keepdim=True) - centered * along) * rstd


@fuse
def _scaled(x: Tensor, mean: Tensor | float, var: Tensor, eps: float) -> Tensor:
    return (x - mean) * torch.rsqrt(var + eps)


@fuse
def _behind_softmax(grad: Tensor, y: Tensor, axes: Ints, log: bool) -> Tensor:
    if log:
        return grad - y.exp() * grad.sum(axes, keepdim=True)
    return y * (grad - (grad * y).sum(axes, keepdim=True))


def _times(tensor: Tensor, weight: Maybe, shape: Ints) -> Tensor:
    return tensor if weight is None else mul(tensor, weight.reshape(shape))


def _affine(standardized: Tensor, weight: Maybe, bias: Maybe, shape: Ints) -> Tensor:
    scaled = _times(standardized, weight, shape)
    return scaled if bias is None else add(scaled, bias.reshape(shape))


def _affine_gradients(grad: Tensor, standardized: Tensor, shape: Ints) -> tuple[Tensor, Tensor]:
    return sum_to_shape(mul(grad, standardized), shape), sum_to_shape(grad, shape)


def _norm_backward(grad: Tensor, x: Tensor, weight: Maybe, axes: Ints, shape: Ints, eps: float) -> tuple[Tensor, ...]:
    """Of a norm over `axes`, whose weight and bias broadcast as this `shape`."""
    dx = _behind_standardizing(_times(grad, weight, shape), x, axes, eps)
    return dx, *_affine_gradients(grad, _standardized(x, axes, eps), shape)


def layer_norm_backward(grad: Tensor, input: Tensor, weight: Maybe, bias: Maybe, stats: Tensor, *options: Any) -> Any:
    count, eps, _ = options
    return _norm_backward(grad, input, weight, tuple(range(-count, 0)), tuple(input.shape[-count:]), eps)


def group_norm_backward(grad: Tensor, input: Tensor, weight: Maybe, bias: Maybe, stats: Tensor, *options: Any) -> Any:
    groups, eps, activation, slope, _ = options
    split = groups, input.shape[1] // groups
    grad, x = grad.unflatten(1, split), input.unflatten(1, split)
    axes, shape = tuple(range(2, x.ndim)), (*split, *[1] * (input.ndim - 2))
    if activation:
        grad = behind_activation(grad, _affine(_standardized(x, axes, eps), weight, bias, shape), activation, slope)
    return _norm_backward(grad, x, weight, axes, shape, eps)


def batch_norm_backward(grad: Tensor, input: Tensor, weight: Maybe, bias: Maybe, residual: Maybe, *rest: Any) -> Any:
    at, _, mean, var, eps, activation, slope, fix_gamma, shift, _ = rest
    if shift:
        raise NotImplementedError("tritonops has no second derivative of shift_batch_norm")
    axes, shape = (0, *range(2, input.ndim)), (input.shape[1], *[1] * (input.ndim - 2))
    weight = None if fix_gamma else weight
    frozen = None if mean is None else (mean.reshape(shape), var.reshape(shape))
    standardized = _scaled(input, *frozen, eps) if frozen else _standardized(input, axes, eps)
    if activation and at is None:
        at = _affine(standardized, weight, bias, shape)
        at = at if residual is None else add(at, residual)
    grad = behind_activation(grad, at, activation, slope)
    scaled = _times(grad, weight, shape)
    dx = _scaled(scaled, 0.0, frozen[1], eps) if frozen else _behind_standardizing(scaled, input, axes, eps)
    dweight, dbias = _affine_gradients(grad, standardized, shape)
    return dx, None if fix_gamma else dweight, dbias, grad


def norm_prelu_backward(grad: Tensor, operands: list[Any], groups: int, eps: float, wanted: tuple[bool, ...]) -> Any:
    """The gradients of `NormPrelu`, from generated ops that have derivatives of their own."""

    def forward(varied: dict[int, Tensor]) -> Tensor:
        given = [varied.get(place, operand) for place, operand in enumerate(operands)]
        wide: list[Any] = [None if each is None else _widened(each) for each in given]
        x, weight, bias, residual, slopes = wide
        sets, axes = (x.unflatten(1, (groups, -1)), range(2, x.ndim + 1)) if groups else (x, (0, *range(2, x.ndim)))
        z = _affine(_standardized(sets, tuple(axes), eps).reshape(x.shape), weight, bias, (-1, *[1] * (x.ndim - 2)))
        return prelu(z if residual is None else add(z, residual), slopes).to(grad.dtype)

    with torch.autocast(grad.device.type, enabled=False):
        (found,) = torch.func.vjp(forward, {place: operands[place] for place in range(5) if wanted[place]})[1](grad)
    return tuple(found.get(place) for place in range(5))


def softmax_backward(grad: Tensor, y: Tensor, axis: int, log: bool, _: torch.dtype) -> tuple[Tensor]:
    return (_behind_softmax(*torch.atleast_1d(grad, y), (axis,), log),)
