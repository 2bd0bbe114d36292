"""A convolution that begins the backward of a norm which keeps a node of its own in autograd's graph.

As in `producer.py`, dgrad's epilogue multiplies by the activation's derivative and makes the norm's sums, here for a
group norm too. But the pass that makes dx is left to the norm's node, which also gets the gradient from x's other
users. That node has two slots, which are the producer's last inputs. They bring it the gradient behind the activation
and its sums. The gradient of y itself goes to the producer's `input`, so autograd never adds the one kind to the other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from tritonops.autograd.common.arguments import empty_like
from tritonops.autograd.common.records import Gradients, Names
from tritonops.autograd.convolution.producer import Dgrad
from tritonops.autograd.epilogue import given
from tritonops.codegen.epilogues import for_kernels
from tritonops.geometry import dense_strides
from tritonops.kernels import conv
from tritonops.kernels.arguments import Maybe, NormArguments
from tritonops.kernels.gemm.output import Dact
from tritonops.kernels.norm.batch.from_sums import merge_sums
from tritonops.runtime import poisoned


def _empty_beside(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a new tensor and x with equal strides, as an epilogue needs them. A slice of channels keeps its gaps."""
    whole = (len(x), max(x.stride(-1), x.shape[1]), *x.shape[2:])
    if x.stride() == dense_strides(whole, True):
        return poisoned(x.new_empty_strided(x.shape, x.stride())), x
    like = poisoned(empty_like(x))
    return like, x if x.stride() == like.stride() else empty_like(x).copy_(x)


class KeptNorm(NamedTuple):
    """What is `Kept` of a norm: its statistics and its activation. It has no residual."""

    norm: NormArguments
    group: int  # the channels of one image that share statistics; 0 for a batch norm

    def empty_gradients(self, *wanted: bool) -> list[Maybe]:
        """Allocate those that are `wanted` of the gradients of gamma, beta and the activation's parameter."""
        vectors: Any = self.norm.weight, self.norm.bias, self.norm.activation.parameter
        pairs = zip(vectors, wanted, strict=True)
        return [poisoned(vector.new_empty(vector.shape)) if is_wanted else None for vector, is_wanted in pairs]

    def backward(self, needs: Names, dy: Maybe, direct: Maybe = None) -> Gradients:
        return {"input": dy}

    def with_dgrad(self, needs: Names, dgrad: Dgrad, direct: Maybe = None) -> Gradients | None:
        if (target := dgrad.target()) is None:
            return None
        (norm, group), names = self, ("gamma", "beta", "activation_parameter")
        dgamma, dbeta, dparameter = vectors = self.empty_gradients(*(name in needs for name in names))
        g, x = _empty_beside(norm.input)
        layer = conv.NormAct(for_kernels(norm.activation), norm.parameters(), norm.eps)
        operands = g, dgrad.operands, dgrad.skip
        parts: Any = conv.dgrad_with_dact(target, *operands, layer, Dact(None, x), 2, given(dparameter), group)
        sums = merge_sums(target, parts, (dbeta, dgamma), norm.weight, len(x), group)
        return {0: g, 1: sums, **dict(zip(names, vectors, strict=True))}
