"""A linear layer or a 1×1 convolution with a gated linear unit after it, such as GLU, SwiGLU or GEGLU.

One kernel computes both halves of the product and what they give together. Where no gradient is needed, it stores
only that.
"""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.blocks import ConvLayer, LinearLayer, block
from tritonops.autograd.blocks.plan import is_on_kernels
from tritonops.autograd.common.arguments import autocast, dtype_under_autocast, needs_gradient
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.generated import FusedOp
from tritonops.autograd.common.operator import Operator, offers
from tritonops.autograd.common.weights import prepared
from tritonops.autograd.convolution.ops import ConvolutionOp
from tritonops.autograd.fused import fuse
from tritonops.autograd.matmuls import MatmulOp
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.epilogues import function_of
from tritonops.codegen.expression import HALVES
from tritonops.kernels.arguments import Epilogue, Maybe
from tritonops.reference.batch_normalization import cast, widened
from tritonops.runtime import Target, poisoned
from tritonops.runtime.routes import is_plain_call, is_recorded


def gated(z: Any, bias: Any, is_conv: bool, activation: str | None, gates_first: bool) -> Any:
    if bias is not None:
        z = z + bias.to(z.dtype)[(slice(None), *[None] * (z.ndim - 2 if is_conv else 0))]
    gates, values = z.chunk(2, 1 if is_conv else -1)[:: 1 if gates_first else -1]
    return values * (gates if activation is None else ACTIVATIONS[activation].function(gates))


glu = fuse(gated)


def _launched(target: Target, y: Tensor, z: Maybe, op: _GluLinearOp) -> bool:
    """Fill y and z, the product without its bias, if one kernel does that best."""
    from tritonops.kernels.gemm.glu import glu_matmul

    function = None if op.activation is None else function_of(ACTIVATIONS[op.activation])
    operands = op.input.contiguous(), op.weight.contiguous(), None if op.bias is None else op.bias.contiguous()
    return glu_matmul(target, y, z, *operands, function, op.gates_first)


class _GluLinearOp(Operator, name="glu_linear"):
    """One half of the columns of input @ weight.T + bias, times the activation of the other half."""

    input: Tensor
    weight: Tensor
    bias: Maybe
    activation: str | None
    gates_first: bool

    def outputs(self) -> Tensor:
        return self.input.new_empty((self.input.shape[0], self.weight.shape[0] // 2))

    def kernels(self, target: Target, y: Tensor) -> None:
        if y.numel() and not _launched(target, y, None, self):
            z = MatmulOp(self.input, self.weight.t(), Epilogue()).run()[0]
            (text, *_), tensors, _ = glu._prepare((z, self.bias, False, self.activation, self.gates_first), {})
            FusedOp(text, None, tuple(tensors)).kernels_into(target, y)

    def reference(self) -> Tensor:
        x = widened(self.input)
        z = torch.nn.functional.linear(x, *cast(x.dtype, self.weight, self.bias))  # type: ignore[arg-type]
        return gated(z, None, False, self.activation, self.gates_first)

    def flops(self) -> int:
        return 2 * self.input.shape[0] * self.weight.numel()


class _Pairing:
    """Lets the kernel of a 1×1 convolution compute the gated unit too, and hands that to the op that would make it.

    Autograd then sees the two ops that it would see anyway.
    """

    def __init__(self, bias: Maybe, activation: str | None, gates_first: bool) -> None:
        self.gate = bias, activation, gates_first
        self.y: Maybe = None

    def __call__(self, op: Operator, target: Target, results: Any) -> Any:
        if isinstance(op, FusedOp) and self.y is not None and results[0].movedim(1, -1).is_contiguous():
            return (self.y.as_strided(results[0].shape, results[0].stride()).detach(),)
        if isinstance(op, ConvolutionOp) and op.input.dtype in HALVES and op.input.numel():
            x, z = op.input.movedim(1, -1), results[0].movedim(1, -1)
            if x.is_contiguous() and z.is_contiguous():
                paired = _GluLinearOp(x.flatten(0, -2), op.weight.flatten(1), *self.gate)
                if _launched(target, y := poisoned(paired.outputs()), z, paired):
                    self.y = y
                    return results
        op.kernels(target, results)
        return results


def glu_block(input: Any, product: ConvLayer | LinearLayer, activation: str | None, gates_first: bool) -> Tensor:
    """Compute the product, and multiply one half of its channels by the activation of the other.

    The product must suit the input, and a convolution must be 1×1, batched and dense. Its result is channels-last.
    """
    is_conv = isinstance(product, ConvLayer)
    x = input.movedim(1, -1) if is_conv and isinstance(input, Tensor) else input
    is_inference = not (needs_gradient(input, product.weight, product.bias) or is_recorded() or is_onnx_export())
    if (
        is_inference
        and isinstance(x, Tensor)
        and is_on_kernels(x)
        and dtype_under_autocast(x) in HALVES
        and x.is_contiguous()
    ):
        rows, weight = autocast(x)[0].flatten(0, -2), prepared(product.weight).flatten(1)
        y = _GluLinearOp(rows, weight, prepared(product.bias), activation, gates_first).run()
        y = y.view(*x.shape[:-1], y.shape[1])
        return y.movedim(-1, 1) if is_conv else y
    thread, bias = threading.get_ident(), product.bias
    if pairs := is_conv and is_plain_call(()) and thread not in offers:
        offers[thread] = _Pairing(bias, activation, gates_first)
    try:
        z = block(input, product._replace(bias=None), channels_last=is_conv)
        return glu(z, bias, is_conv, activation, gates_first)
    finally:
        if pairs:
            del offers[thread]
