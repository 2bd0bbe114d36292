"""A linear layer or a 1×1 convolution with a gated linear unit after it, such as GLU, SwiGLU or GEGLU.

Where no gradient is needed, one kernel computes both halves of the product and stores only what they give together.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.blocks import ConvLayer, LinearLayer, block
from tritonops.autograd.blocks.plan import is_on_kernels
from tritonops.autograd.common.arguments import autocast, dtype_under_autocast, needs_gradient
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.generated import FusedOp
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.weights import prepared
from tritonops.autograd.fused import fuse
from tritonops.autograd.matmuls import MatmulOp
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.epilogues import function_of
from tritonops.codegen.expression import HALVES
from tritonops.kernels.arguments import Epilogue, Maybe
from tritonops.reference.batch_normalization import cast, widened
from tritonops.runtime import Target
from tritonops.runtime.routes import is_recorded


def gated(z: Any, is_conv: bool, activation: str | None, gates_first: bool) -> Any:
    gates, values = z.chunk(2, 1 if is_conv else -1)[:: 1 if gates_first else -1]
    return values * (gates if activation is None else ACTIVATIONS[activation].function(gates))


glu = fuse(gated)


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
        from tritonops.kernels.gemm.glu import glu_matmul

        x, weight, bias = (each if each is None else each.contiguous() for each in (self.input, self.weight, self.bias))
        function = None if self.activation is None else function_of(ACTIVATIONS[self.activation])
        if y.numel() and not glu_matmul(target, y, x, weight, bias, function, self.gates_first):
            z = MatmulOp(self.input, self.weight.t(), Epilogue(self.bias)).run()[0]
            (text, *_), tensors, _ = glu._prepare((z, False, self.activation, self.gates_first), {})
            FusedOp(text, None, tuple(tensors)).kernels_into(target, y)

    def reference(self) -> Tensor:
        x = widened(self.input)
        z = torch.nn.functional.linear(x, *cast(x.dtype, self.weight, self.bias))  # type: ignore[arg-type]
        return gated(z, False, self.activation, self.gates_first)

    def flops(self) -> int:
        return 2 * self.input.shape[0] * self.weight.numel()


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
    return glu(block(input, product, channels_last=is_conv), is_conv, activation, gates_first)
