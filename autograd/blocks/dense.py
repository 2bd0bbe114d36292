"""Batch norms that share statistics, as those of a dense block do: each reads the channels of the one before, and more.

Each part is measured once, and to autograd its mean and variance are values of their own. A norm is then elementwise,
so the next convolution's dgrad finishes its backward and adds that to the gradient from the later layers. What the
statistics take from the gradient follows from each norm's two sums,

    dmean = −gamma × rstd × dbeta        dvar = −gamma × rstd² × dgamma / 2

and is summed over the norms as vectors. It reaches each part in one pass at the end.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm
from tritonops.autograd.blocks.plan import Tail, fuses_backward
from tritonops.autograd.blocks.tail import run_tail
from tritonops.autograd.chain import Chain
from tritonops.autograd.common.arguments import empty_stats, needs_gradient
from tritonops.autograd.common.records import Gradients, Names, eager_function
from tritonops.autograd.convolution.chain_producer import KeptChain, chain_producer
from tritonops.autograd.convolution.producer import Shared
from tritonops.autograd.fused import fuse
from tritonops.autograd.joins import as_cat
from tritonops.autograd.shapes import cat
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.builder import Builder
from tritonops.codegen.chain_epilogues import Z, input_at
from tritonops.kernels.arguments import Activation, Maybe
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.norm.statistics import measure_channels
from tritonops.runtime import poisoned, target_for
from tritonops.runtime.routes import is_plain_call


class Statistics(NamedTuple):
    """A (2, C) tensor as the kernels take it, and its two (1, C, 1, ...) rows, which take the gradients."""

    values: Tensor
    mean: Tensor
    var: Tensor


def _rows(values: Tensor, rank: int) -> tuple[Tensor, ...]:
    return tuple([row.view(1, -1, *[1] * (rank - 2)).data for row in values])


def measured(x: Tensor) -> tuple[Tensor, Statistics | None]:
    """Return x for those who also take its statistics, and the statistics. Without kernels each norm makes its own."""
    target = target_for(x) if is_plain_call((x,)) and x.numel() else None
    if target is None:
        return x, None
    values = poisoned(empty_stats(x, x.shape[1]))
    measure_channels(target, x, values)
    x, *rows = _with_statistics(lambda: values, x) if needs_gradient(x) else (x, *_rows(values, x.ndim))
    return x, Statistics(values, *rows)


def _keep_measured(ctx: Any, values: Any, x: Tensor) -> tuple[Tensor, ...]:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, _rows(values(), x.ndim)[0])
    return x.view_as(x), *_rows(values(), x.ndim)


@fuse
def _through_statistics(grad: Any, x: Any, mean: Any, dmean: Any, dvar: Any, share: float) -> Any:
    pull = (dmean + 2 * dvar * (x.to(mean.dtype) - mean)) * share
    return (pull if grad is None else pull + grad).to(x.dtype)


def _measured_backward(ctx: Any, needs: Names, grad: Maybe, dmean: Maybe, dvar: Maybe) -> Gradients:
    if dmean is None:
        return {"input": grad}
    x, mean = ctx.saved_tensors
    return {"input": _through_statistics(grad, x, mean, dmean, dvar, x.shape[1] / x.numel())}


_with_statistics = eager_function("_Measured", ("input",), _keep_measured, _measured_backward)


def joined_statistics(*parts: Statistics | None) -> Statistics | None:
    """Return the statistics of a `cat` along channels."""
    if len(parts) == 1 or any(part is None for part in parts):
        return parts[0] if len(parts) == 1 else None
    values, means, variances = zip(*parts, strict=True)
    whole = cat(values, 1)
    return Statistics(whole, *map(as_cat, _rows(whole, means[0].ndim), (means, variances)))


def norm_from_statistics(
    x: Tensor,
    statistics: Statistics | None,
    norm: Norm,
    activation: Any,
    slope: Any,
    *,
    defer_backward: bool,
    shares: bool,
) -> tuple[Any, Statistics | None]:
    """Compute `block(x, None, norm, None, activation, slope)` in training. Returns that, and the statistics again.

    With `defer_backward`, only a convolution can take the result. If it also `shares`, that must have `return_input`,
    and gives x for its other users.
    """
    tail, vectors = Tail(norm, None, Activation(activation, slope)), (norm.weight, norm.bias)
    is_wide = all(each is not None and each.dtype == accumulator_dtype(x.dtype) for each in vectors)
    is_tracked = needs_gradient(x) and fuses_backward(x) and is_plain_call(vectors)
    if statistics is None or not (defer_backward and is_wide and is_tracked):
        tail = tail._replace(defer_backward=defer_backward and not shares)
        y = run_tail(x, statistics and statistics.values, tail)
        return Shared(y, x) if shares else y, statistics
    with torch.no_grad():
        y = run_tail(x, statistics.values, tail)
    own: Any = [each.view(statistics.mean.shape) for each in vectors]  # type: ignore[union-attr]
    gamma, beta, mean, var = _with_sums(norm.eps, *own, statistics.mean, statistics.var)
    constants = _rows(statistics.values, x.ndim)
    chain = Chain(_text(norm.eps, activation, slope), (*constants, gamma, beta), x.dtype, shares)
    producer = chain_producer(chain, y, x, None)
    tensors: Any = None, x, *constants, *own
    kept = _KeptNorm._make(producer.saved)._replace(tensors=tensors)  # type: ignore[arg-type]
    return producer._replace(saved=kept), Statistics(statistics.values, mean, var)


@functools.lru_cache(maxsize=256)
def _text(eps: float, activation: str | None, slope: Any) -> str:
    """Return the chain of a norm by known statistics."""
    builder = Builder("norm")
    z, mean, var, gamma, beta = (input_at(builder, place) for place in range(Z, Z + 5))
    y = (z - mean) * (var + eps).rsqrt() * gamma + beta
    if activation:
        y = ACTIVATIONS[activation].value(y, *[slope] * ACTIVATIONS[activation].parameters)
    return builder.finish([y * 1.0]).text  # A last ReLU would have backward read y, where it reads z anyway.


class _KeptNorm(KeptChain):
    """A norm's chain, which holds its statistics constant. It keeps gamma and beta as they were before `_with_sums`."""

    def backward(self, needs: Names, dy: Maybe, direct: Maybe = None) -> Gradients:
        """With gradients on, return the whole gradient, so that the next derivative sees the statistics vary too."""
        if dy is None or not torch.is_grad_enabled():
            return super().backward(needs, dy, direct)
        inputs = [self.tensors[place] for place in (1, 4, 5)]
        z, gamma, beta = inputs = [each.view_as(each).requires_grad_() for each in inputs]
        var, mean = torch.var_mean(z.to(gamma.dtype), (0, *range(2, z.ndim)), correction=0, keepdim=True)
        y = Chain(self.text, (mean, var, gamma, beta), z.dtype).applied(z)
        dz, dgamma, dbeta = torch.autograd.grad(y, inputs, dy, create_graph=True)
        return {"input": dz if direct is None else dz + direct, 2: dgamma, 3: dbeta}


def _keep_vectors(ctx: Any, eps: float, *vectors: Tensor) -> tuple[Tensor, ...]:
    gamma, _, _, var = vectors
    ctx.eps = eps
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(gamma, var)
    return tuple([each.view_as(each) for each in vectors])


@fuse
def _from_sums(gamma: Any, var: Any, eps: float, dgamma: Any, dbeta: Any, dmean: Any, dvar: Any) -> Any:
    rstd = (var + eps).rsqrt()
    own = -gamma * rstd * dbeta, -0.5 * gamma * rstd * rstd * dgamma
    return own if dmean is None else (own[0] + dmean, own[1] + dvar)


def _add_sums(ctx: Any, needs: Names, dgamma: Maybe, dbeta: Maybe, dmean: Maybe, dvar: Maybe) -> Gradients:
    if dgamma is not None and not torch.is_grad_enabled():
        dmean, dvar = _from_sums(*ctx.saved_tensors, ctx.eps, dgamma, dbeta, dmean, dvar)
    return {"gamma": dgamma, "beta": dbeta, "mean": dmean, "var": dvar}


# It hands on its four vectors, and in backward adds to the statistics' gradients what follows from the other two.
_with_sums = eager_function("_WithSums", ("gamma", "beta", "mean", "var"), _keep_vectors, _add_sums)
