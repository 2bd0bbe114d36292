"""What PyTorch gives for the fused steps of ResNet-50's training that are no op, and so have no reference.

Each oracle takes a step's arguments before it runs, and returns a function that pairs its results with PyTorch's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.autograd.blocks import by_algebra, pooled
from tritonops.autograd.common.records import eager_function, saved
from tritonops.offline.patches import Patches

Pairs = Sequence[tuple[Tensor | None, Tensor]]
Oracle = Callable[..., Callable[[Any], Pairs]]


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [tensor.detach().float().requires_grad_() for tensor in tensors]


def _summary(_: Any, a: Tensor, weight: Tensor, gamma: Tensor, eps: float, running: Any) -> Callable[[Any], Pairs]:
    var, mean = torch.var_mean(F.conv2d(a.float(), weight.float()), (0, 2, 3), correction=0)
    scaled = weight.float() * (gamma * (var + eps).rsqrt()).view(-1, 1, 1, 1)
    batch = mean, var * running.correction
    moved = [(old, old.float().lerp(new, running.momentum)) for old, new in zip(running[:2], batch, strict=True)]
    return lambda found: [*zip(found.stats, (mean, var), strict=True), (found.scaled, scaled), *moved]


def _masking_layer(_: Any, layer: Any, shortcut: Any) -> Callable[[Any], Pairs]:
    def normalized(z: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, var: Tensor, eps: float) -> Tensor:
        return F.batch_norm(z.float(), mean.float(), var.float(), gamma.float(), beta.float(), eps=eps)

    residual = layer.conv.epilogue.residual
    if shortcut:
        mean, var = shortcut.mean_var
        residual = normalized(shortcut.input, shortcut.weight, shortcut.bias, mean, var, shortcut.eps)
    y = (normalized(F.conv2d(layer.conv.input.float(), layer.conv.weight.float()), *layer.norm) + residual).relu()
    return lambda found: [(found[0][0], y), (found[1], found[0][0])]  # A mask is held to the result beside it.


def _algebra_backward(_: Any, kept: Any, __: Any, g: Tensor, ___: Any) -> Callable[[Any], Pairs]:
    """The step leaves the input's gradient to a dgrad, which PyTorch runs here."""
    with torch.enable_grad():
        a, weight, gamma, beta = leaves = _leaves(kept.a, kept.rounded, kept.gamma, kept.beta)
        y = F.batch_norm(F.conv2d(a, weight), None, None, gamma, beta, True, eps=kept.eps)
        expected = torch.autograd.grad(y, leaves, g.float())

    def paired(found: Any) -> Pairs:
        grads, (source, matrix, constant) = found
        rest = F.conv_transpose2d(g.float(), kept.summary.scaled.float())
        da = None if source is None else rest + F.conv2d(source.float(), matrix.float(), constant)
        return list(zip((da, grads["weight"], grads["norm_weight"], grads["norm_bias"]), expected, strict=True))

    return paired


def _pool_of_norm(norm: Any, pool: Any, z: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    """Pool a norm's result. It is rounded first, as in eager PyTorch, since that decides ties."""
    y = F.batch_norm(z, None, None, gamma, beta, True, eps=norm.eps).relu()
    y = y + (y.to(norm.input.dtype) - y).detach()
    return F.max_pool2d(y, pool.window.kernel, pool.window.stride, pool.window.before)


def _pool_forward(_: Any, state: Any, *tensors: Tensor) -> Callable[[Any], Pairs]:
    expected = _pool_of_norm(*state, *(tensor.float() for tensor in tensors))
    return lambda found: [(found, expected)]


def _pool_backward(ctx: Any, _: Any, dy: Tensor) -> Callable[[Any], Pairs]:
    norm = saved(ctx)[0]
    with torch.enable_grad():
        leaves = _leaves(norm.input, norm.weight, norm.bias)
        expected = torch.autograd.grad(_pool_of_norm(norm, ctx.pool, *leaves), leaves, dy.float())
    return lambda found: list(zip((found["input"], found["weight"], found["bias"]), expected, strict=True))


def watch(patches: Patches, checked: Callable[[Callable[..., Any], Oracle], Callable[..., Any]]) -> None:
    """Replace each of these steps by `checked(step, its oracle)`."""
    for owner, name, oracle in (
        (by_algebra.kernels, "summarize", _summary),
        (by_algebra, "_run_masking", _masking_layer),
        (by_algebra, "_by_algebra", _algebra_backward),
    ):
        patches.set(owner, name, checked(getattr(owner, name), oracle))
    passes = checked(pooled._forward, _pool_forward), checked(pooled._backward, _pool_backward)
    patches.set(pooled, "_apply", eager_function("_PoolOfNorm", ("input", "weight", "bias"), *passes))
