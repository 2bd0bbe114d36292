"""Second and higher derivatives of the norms and softmax.

They are rare enough to need no kernels of their own. Each backward op is said again here in generated ops, and the
generator differentiates those.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from tritonops import _torch
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, save, saved
from tritonops.autograd.common.reductions import sum_to_shape
from tritonops.autograd.elementwise import add, mul
from tritonops.autograd.epilogue import behind_activation
from tritonops.autograd.fused import fuse
from tritonops.geometry import Ints
from tritonops.kernels.arguments import Maybe, NormArguments
from tritonops.kernels.common.indexing import accumulator_dtype

if TYPE_CHECKING:
    from tritonops.autograd.normalization.ops import GroupNormOp


class Restated(Operator):
    """A backward op whose own derivative is that of `restated`, which gives the same results."""

    constant: ClassVar[Names] = ("stats",)  # the tensors that get no gradient

    def restated(self) -> Any:
        """Compute the results in any shape and dtype, with None for one that is constant."""
        raise NotImplementedError

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, self)

    @classmethod
    def backward(cls, ctx: Any, needs: Names, *grads: Any) -> Gradients:
        leaves = zip(cls.layout.names, saved(ctx)[0].flat(), strict=True)
        arguments = {name: widened(value) if isinstance(value, Tensor) else value for name, value in leaves}
        wanted = {name: arguments[name] for name in needs if name not in cls.constant}

        def results_with_gradients(varied: dict[str, Tensor]) -> dict[int, Tensor]:
            pairs = enumerate(zip(cls.from_flat(*(arguments | varied).values()).restated(), grads, strict=False))
            return {place: value for place, (value, grad) in pairs if value is not None and grad is not None}

        if not wanted or all(grad is None for grad in grads):
            return {}
        with _torch.no_autocast():
            results, pull_back = torch.func.vjp(results_with_gradients, wanted)[:2]
            (found,) = pull_back({place: widened(grads[place]).reshape(y.shape) for place, y in results.items()})
        return found


def widened(tensor: Tensor) -> Tensor:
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
def behind_softmax(grad: Tensor, y: Tensor, axes: Ints, log: bool) -> Tensor:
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


def norm_backward(grad: Tensor, x: Tensor, weight: Maybe, axes: Ints, shape: Ints, eps: float) -> tuple[Tensor, ...]:
    """Restate the backward of a norm over `axes`, whose weight and bias broadcast as this `shape`."""
    dx = _behind_standardizing(_times(grad, weight, shape), x, axes, eps)
    return dx, *_affine_gradients(grad, _standardized(x, axes, eps), shape)


def group_norm_backward(grad: Tensor, norm: GroupNormOp) -> tuple[Maybe, ...]:
    split = norm.groups, norm.input.shape[1] // norm.groups
    x, dparameter = norm.input.unflatten(1, split), None
    axes, shape = tuple(range(2, x.ndim)), (*split, *[1] * (x.ndim - 3))
    if norm.activation.name:
        z = _affine(_standardized(x, axes, norm.eps), norm.weight, norm.bias, shape)
        grad, dparameter = behind_activation(grad, z.flatten(1, 2), norm.activation)
    return *norm_backward(grad.unflatten(1, split), x, norm.weight, axes, shape, norm.eps), dparameter


def batch_norm_backward(grad: Tensor, norm: NormArguments, at: Maybe) -> tuple[Maybe, ...]:
    if norm.shift:
        raise NotImplementedError("tritonops has no second derivative of shift_batch_norm")
    x, eps, weight = norm.input, norm.eps, norm.gamma
    axes, shape = (0, *range(2, x.ndim)), (x.shape[1], *[1] * (x.ndim - 2))
    frozen = None if norm.mean is None or norm.var is None else (norm.mean.reshape(shape), norm.var.reshape(shape))
    standardized = _scaled(x, *frozen, eps) if frozen else _standardized(x, axes, eps)
    images = (-1, *[1] * (x.ndim - 1))
    if norm.activation.name and at is None:
        at = _times(_affine(standardized, weight, norm.bias, shape), norm.gate, images)
        at = at if norm.residual is None else add(at, norm.residual)
    dresidual, dparameter = behind_activation(grad, at, norm.activation)
    grad = _times(dresidual, norm.gate, images)
    scaled = _times(grad, weight, shape)
    dx = _scaled(scaled, 0.0, frozen[1], eps) if frozen else _behind_standardizing(scaled, x, axes, eps)
    dweight, dbias = _affine_gradients(grad, standardized, shape)
    return dx, None if norm.fix_gamma else dweight, dbias, dresidual, dparameter
