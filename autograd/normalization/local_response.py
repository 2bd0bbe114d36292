"""Local response normalization."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import check_dtype, check_tensors, empty, is_channels_last, widened
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, save, saved
from tritonops.autograd.second_derivatives import Restated
from tritonops.errors import ArgumentError
from tritonops.geometry import per_axis
from tritonops.kernels.arguments import Maybe
from tritonops.reference import normalization as reference
from tritonops.runtime import Target


class LocalResponseNormOp(Operator, name="local_response_norm"):
    """x / (k + alpha × Σ x²)^beta, summed from `before` channels below each one to `after` above it."""

    input: Tensor
    before: int
    after: int
    alpha: float
    beta: float
    k: float

    def outputs(self) -> Tensor:
        return empty(self.input, self.input.shape, is_channels_last(self.input))

    def kernels(self, target: Target, y: Tensor) -> None:
        self.launch(target, y)

    def launch(self, target: Target, result: Tensor, grad: Maybe = None) -> None:
        from tritonops.kernels.norm.local_response import Response, local_response

        local_response(target, Response(*self.layout.options(self)), result, self.input, grad)

    def reference(self) -> Tensor:
        return reference.local_response(*self.flat())

    def setup_context(self, ctx: Any, output: Any) -> None:
        save(ctx, self)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {"input": _LocalResponseNormBackwardOp(grad, *saved(ctx)).run()}


class _LocalResponseNormBackwardOp(Restated, name="local_response_norm_backward"):
    grad: Tensor
    norm: LocalResponseNormOp

    def outputs(self) -> Tensor:
        return self.norm.outputs()

    def kernels(self, target: Target, dx: Tensor) -> None:
        self.norm.launch(target, dx, self.grad)

    def reference(self) -> Tensor:
        return reference.local_response_backward(*self.flat())

    def restated(self) -> tuple[Tensor]:
        return (self.reference(),)


@exported_as(exporting.local_response_norm)
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0, *, window: str = "torch"
) -> Tensor:
    """Divide each element by `(k + alpha / size × sum(x ** 2)) ** beta`, summing over neighbouring channels.

    It adds `window` to `torch.nn.functional.local_response_norm`. Forward and backward are one kernel each.
    For a `size` above 11, the work of backward grows with the square of `size`.

    Args:
        input: A floating-point tensor of shape `(N, C, *spatial)`.
        size: The number of channels in the sum.
        alpha, beta, k: The numbers in the formula.
        window: Where a window of even size has its extra channel. That is below the centre for `"torch"`, and above it
            for `"onnx"`.

    Example:
        >>> tritonops.local_response_norm(torch.ones(1, 3, 1), 2, alpha=2, beta=1, k=0, window="onnx").flatten()
        tensor([0.5000, 0.5000, 1.0000])
    """
    op = "local_response_norm"
    check_tensors(op, input=input)
    check_dtype(op, "input", input)
    if input.ndim < 3:
        raise ArgumentError(f"{op}: input must be (N, C, ...) with 3 or more axes, got shape {tuple(input.shape)}")
    if window not in ("torch", "onnx"):
        raise ArgumentError(f"{op}: window must be 'torch' or 'onnx', got {window!r}")
    (size,) = per_axis(op, "size", size, 1)
    before = size // 2 if window == "torch" else (size - 1) // 2
    for step in (f"avg_pool{min(input.ndim - 1, 3)}d", "pow.Tensor_Scalar"):  # PyTorch's is made of these
        (input,) = widened(step, input)
    return LocalResponseNormOp(input, before, size - 1 - before, float(alpha) / size, float(beta), float(k)).run()
