"""Softmax and log-softmax."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd import second_derivatives as second
from tritonops.autograd.common.arguments import check_dtype, check_tensors
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names
from tritonops.reference import normalization as reference
from tritonops.runtime import Target
from tritonops.runtime.autocast import has_rule


class SoftmaxOp(Operator, name="softmax"):
    """Softmax along `axis`, or its logarithm. With `to_float32`, half-precision input gives a float32 result."""

    input: Tensor
    axis: int
    log: bool
    to_float32: bool

    def outputs(self) -> Tensor:
        return self.input.new_empty(self.input.shape, dtype=torch.float32 if self.to_float32 else None)

    def kernels(self, target: Target, y: Tensor) -> None:
        from tritonops.kernels.norm import softmax as kernels

        kernels.softmax(target, self.axis % max(y.ndim, 1), self.log, y, self.input)

    def reference(self) -> Tensor:
        return reference.softmax(self.input, self.axis, self.log)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.axis, ctx.log, ctx.dtype = self.axis, self.log, self.input.dtype
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        (y,) = ctx.saved_tensors
        return {"input": _SoftmaxBackwardOp(grad, y, ctx.axis, ctx.log, ctx.dtype).run()}


class _SoftmaxBackwardOp(second.Restated, name="softmax_backward"):
    grad: Tensor
    output: Tensor
    axis: int
    log: bool
    input_dtype: torch.dtype

    def outputs(self) -> Tensor:
        return self.output.new_empty(self.output.shape, dtype=self.input_dtype)

    def kernels(self, target: Target, dx: Tensor) -> None:
        from tritonops.kernels.norm import softmax as kernels

        kernels.softmax(target, self.axis % max(dx.ndim, 1), self.log, dx, self.grad, self.output)

    def reference(self) -> Tensor:
        return reference.softmax_backward(self.grad, self.output, self.axis, self.log)

    def restated(self) -> tuple[Tensor]:
        return (second.behind_softmax(*torch.atleast_1d(self.grad, self.output), (self.axis,), self.log),)


def _softmax(op: str, input: Tensor, dim: int | None, stacklevel: Any, dtype: torch.dtype | None) -> Tensor:
    check_tensors(op, input=input)
    if isinstance(stacklevel, torch.dtype):  # where `torch.softmax` has its dtype
        dtype, stacklevel = stacklevel, 3
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warnings.warn(f"{op}: leaving out dim is deprecated; pass dim={dim}", stacklevel=stacklevel)
    if not isinstance(dim, int):
        raise TypeError(f"{op}: dim must be an int, got {dim!r}")
    rank = max(input.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"{op}: dim must lie in [{-rank}, {rank - 1}] for shape {tuple(input.shape)}, got {dim}")
    if is_onnx_export():
        return getattr(torch, op)(input, dim, dtype=dtype)
    is_half = input.dtype in (torch.float16, torch.bfloat16)
    if dtype is None and is_half and has_rule(f"{op}.int", input):
        dtype = torch.float32
    to_float32 = is_half and dtype == torch.float32
    if dtype is not None and not to_float32:
        input = input.to(dtype)
    check_dtype(op, "input", input)
    return SoftmaxOp(input, dim % rank, op == "log_softmax", to_float32).run()


def softmax(input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: torch.dtype | None = None) -> Tensor:
    """Compute `exp(input) / sum(exp(input))` along one axis.

    It takes the arguments of `torch.nn.functional.softmax` or of `torch.softmax`, and computes the same. The axis may
    have any length. A contiguous one of up to 16,384 elements, or 8,192 in float64, is read once, and a longer one
    twice.

    Args:
        input: A floating-point tensor.
        dim: The axis. Leaving it out is deprecated and gives a warning, as in PyTorch.
        _stacklevel: The stack level of that warning. A dtype in this place is taken as `dtype`, because `torch.softmax`
            has it there.
        dtype: The dtype to cast `input` to first. From half precision to float32, the kernel does that without a copy.

    Example:
        >>> tritonops.softmax(torch.tensor([1.0, 3.0]).log(), dim=0)
        tensor([0.2500, 0.7500])
    """
    return _softmax("softmax", input, dim, _stacklevel, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: Any = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """Compute the logarithm of :func:`softmax` along one axis.

    Unlike `torch.nn.functional.log_softmax`, it keeps the digits of a log-probability near zero. PyTorch gives 0 for
    the element in the example.

    Args:
        input, dim, _stacklevel, dtype: As in :func:`softmax`.

    Example:
        >>> f"{tritonops.log_softmax(torch.tensor([0.0, -18.0, -18.0]), dim=0)[0]:.2e}"
        '-3.05e-08'
    """
    return _softmax("log_softmax", input, dim, _stacklevel, dtype)
