"""A max pool that applies the batch norm before it, in training, as in ResNet's stem."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.ops import BatchNormBackwardOp
from tritonops.autograd.blocks.deferred import DeferredNorm, finished
from tritonops.autograd.common.arguments import empty, empty_stats
from tritonops.autograd.common.records import Gradients, Names, eager_function, save, saved
from tritonops.autograd.pooling import max_pool
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.epilogues import for_kernels
from tritonops.geometry import Ints, PerAxis, Window, dense_strides, make_window
from tritonops.kernels.norm.batch import pooled as kernels
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import NormKind
from tritonops.runtime import Target, poisoned, target_for
from tritonops.runtime.routes import is_plain_call


class _Pool(NamedTuple):
    target: Target
    window: Window
    sizes: Ints
    apart: Callable[[Tensor], Tensor]  # the pool as an op of its own


def max_pool_of_norm(input: Any, kernel_size: PerAxis, stride: PerAxis, padding: PerAxis, ceil_mode: bool) -> Tensor:
    """Pool the result of a block with `defer_norm`. The fusion pass has seen that these arguments suit it."""

    def apart(y: Tensor) -> Tensor:
        return max_pool(y, kernel_size, stride, padding, ceil_mode=ceil_mode)

    if not isinstance(input, DeferredNorm):
        return apart(finished(input))
    z, name = input.input, input.activation.name
    window = make_window("max_pool", z.shape[2:], kernel_size, stride, padding, 1)
    # Each window applies the activation again, so it must be short.
    is_short = name is None or (ACTIVATIONS[name].is_piecewise_linear and not input.activation.has_tensor)
    is_dense = z.stride() == dense_strides(z.shape, True) and z.shape[1] % 8 == 0
    is_plain = input.residual is None and is_plain_call(input) and math.prod(window.kernel) <= kernels.MOST_TAPS
    if not (is_short and is_dense and is_plain and (target := target_for(z))):
        return apart(input.result())
    pool = _Pool(target, window, window.output_sizes(z.shape[2:], ceil_mode), apart)
    return _apply((input, pool), z, input.weight, input.bias)


def _forward(ctx: Any, state: tuple[DeferredNorm, _Pool], z: Tensor, *_: Any) -> Tensor:
    norm, ctx.pool = state
    (target, window, sizes, _), activation = ctx.pool, for_kernels(norm.activation)
    results = tuple([poisoned(empty(z, (*z.shape[:2], *sizes), True, dtype)) for dtype in (None, None, torch.uint8)])
    kernels.normalize_and_pool(target, results, z, window, norm.parameters(), norm.eps, activation)
    save(ctx, norm, *results[1:])
    return results[0]


def _backward(ctx: Any, needs: Names, dy: Tensor) -> Gradients:
    norm, chosen, winners = saved(ctx)
    if torch.is_grad_enabled() or not is_plain_call((dy,)) or (target := target_for(dy)) is None:
        return _step_by_step(norm, ctx.pool, needs, dy)
    z, parameters, activation = norm.input, norm.parameters(), for_kernels(norm.activation)
    dy = dy if dy.stride() == chosen.stride() else torch.empty_like(chosen).copy_(dy)
    wanted: Any = ("input", z), ("bias", norm.bias), ("weight", norm.weight)
    dz, *dvectors = (poisoned(torch.empty_like(like)) if name in needs else None for name, like in wanted)
    sums = poisoned(empty_stats(z, z.shape[1]))
    results = None, None, *(dvectors if dz is None else sums), None
    normalize_backward(target, NormKind(), results, dy, chosen, parameters, norm.eps, activation)
    if dz is not None:
        tensors = dz, dy, winners, z, sums, tuple(dvectors)
        kernels.pool_and_norm_backward(target, tensors, ctx.pool.window, parameters, norm.eps, activation)
    return dict(zip(("input", "bias", "weight"), (dz, *dvectors), strict=True))


def _step_by_step(norm: DeferredNorm, pool: _Pool, needs: Names, dy: Tensor) -> Gradients:
    """Take the gradients of the pool and the norm as separate ops, which have derivatives."""
    with torch.no_grad():
        y = norm.result().requires_grad_()
    with torch.enable_grad():
        pooled = pool.apart(y)
    (grad,) = torch.autograd.grad(pooled, y, dy, create_graph=torch.is_grad_enabled())
    return BatchNormBackwardOp(grad, norm, None, needs).gradients()


_apply = eager_function("_PoolOfNorm", ("input", "weight", "bias"), _forward, _backward)
