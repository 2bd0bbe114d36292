"""A convolution that begins the backward of a norm which keeps a node of its own in autograd's graph.

As in `producer.py`, dgrad's epilogue multiplies by the activation's derivative and makes the norm's sums, here for a
group norm too. But the pass that makes dx is left to the norm's node, which also gets the gradient from x's other
users. The sums reach that node as the gradient of a slot, the producer's `addend`. Where none come, what it gets as the
gradient of the producer's `input` is that of y itself.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from tritonops.autograd.common.arguments import empty_like
from tritonops.autograd.common.records import Gradients, Names, eager_function
from tritonops.autograd.convolution.producer import Producer
from tritonops.autograd.epilogue import given
from tritonops.codegen.epilogues import for_kernels
from tritonops.geometry import dense_strides
from tritonops.kernels import conv
from tritonops.kernels.arguments import Maybe, NormArguments
from tritonops.kernels.gemm.output import Dact
from tritonops.kernels.norm.batch.from_sums import merge_sums
from tritonops.runtime import Target, poisoned


def _empty_beside(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a new tensor and x with equal strides, as an epilogue needs them. A slice of channels keeps its gaps."""
    whole = (len(x), max(x.stride(-1), x.shape[1]), *x.shape[2:])
    if x.stride() == dense_strides(whole, True):
        return poisoned(x.new_empty_strided(x.shape, x.stride())), x
    like = poisoned(empty_like(x))
    return like, x if x.stride() == like.stride() else empty_like(x).copy_(x)


class KeptNorm(NamedTuple):
    """A norm with its statistics and its activation, and no residual."""

    norm: NormArguments
    group: int  # the channels of one image that share statistics; 0 for a batch norm

    def empty_gradients(self, *wanted: bool) -> list[Maybe]:
        """Allocate those that are `wanted` of the gradients of gamma, beta and the activation's parameter."""
        vectors: Any = self.norm.weight, self.norm.bias, self.norm.activation.parameter
        pairs = zip(vectors, wanted, strict=True)
        return [poisoned(vector.new_empty(vector.shape)) if is_wanted else None for vector, is_wanted in pairs]


def dgrad_with_norm(target: Target, operands: conv.Operands, skip: Maybe, kept: KeptNorm, needs: Names) -> Gradients:
    """Return the gradients of the producer's inputs, where that of y is dgrad + skip."""
    (norm, group), names = kept, ("gamma", "beta", "activation_parameter")
    dgamma, dbeta, dparameter = vectors = kept.empty_gradients(*(name in needs for name in names))
    g, x = _empty_beside(norm.input)
    layer = conv.NormAct(for_kernels(norm.activation), norm.parameters(), norm.eps)
    parts: Any = conv.dgrad_with_dact(target, g, operands, skip, layer, Dact(None, x), 2, given(dparameter), group)
    sums = merge_sums(target, parts, (dbeta, dgamma), norm.weight, len(x), group)
    return {"input": g, "addend": sums, **dict(zip(names, vectors, strict=True))}


class NormProducer(Producer):
    """A `Producer` whose `saved` is a `KeptNorm`."""

    def result(self) -> Tensor:
        return _as_result(self.y, self.inputs.input)


_as_result = eager_function(
    "_NormResult", ("input",), lambda ctx, y, _: y.detach(), lambda ctx, needs, dy: {"input": dy}
)
