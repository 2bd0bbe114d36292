"""matmul and linear, with the epilogue that convolution has."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import FLOAT_DTYPES, autocast, check_dtype, check_tensors, require_tensors
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names, save, saved
from tritonops.autograd.common.reductions import broadcast_to, sum_to_shape
from tritonops.autograd.epilogue import KeptEpilogue, Results, checked_epilogue, epilogue_outputs
from tritonops.codegen.epilogues import for_kernels
from tritonops.errors import ArgumentError
from tritonops.geometry import Ints, broadcast_shapes, holds, surely
from tritonops.kernels.arguments import Activation, Epilogue, Maybe
from tritonops.kernels.gemm import matmul_plan as kernels
from tritonops.reference import matmul as reference
from tritonops.runtime import Target

_INTEGER_DTYPES = tuple(getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64))


def _plain(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    return MatmulOp(a, b, Epilogue(alpha=alpha)).run()[0]


def _summed_product(a: Tensor, b: Tensor, alpha: float, shape: torch.Size, transposed: bool) -> Tensor:
    """Compute a @ b, summed over the batch axes that `shape` lacks, and laid out transposed if its operand was."""
    if transposed:
        return _summed_product(b.mT, a.mT, alpha, torch.Size((*shape[:-2], shape[-1], shape[-2])), False).mT
    if len(shape) == 2 and a.ndim > 2:  # one long reduction, in place of a product for each batch and their sum
        return _plain(a.mT.flatten(0, -2).mT, b.flatten(0, -2), alpha)
    return sum_to_shape(_plain(a, b, alpha), shape)


class MatmulOp(Operator, name="matmul"):
    """(batch..., m, k) @ (batch..., k, n) with the epilogue, whose channels are the last axis. Batches broadcast."""

    a: Tensor
    b: Tensor
    epilogue: Epilogue

    @property
    def shape(self) -> Ints:
        a, b = self.a, self.b
        batch = a.shape[:-2] if b.ndim == 2 else broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
        return *batch, a.shape[-2], b.shape[-1]

    def outputs(self) -> Results:
        return epilogue_outputs(self.a.new_empty(self.shape), -1, self.epilogue)

    def kernels(self, target: Target, results: Results) -> None:
        kernels.matmul(target, results, self.a, self.b, self.epilogue, for_kernels(self.epilogue.activation))

    def reference(self) -> Any:
        return reference.matmul(self.a, self.b, self.epilogue)

    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.a.shape[-1]

    def setup_context(self, ctx: Any, output: Results) -> None:
        a, b, epilogue = self.a, self.b, KeptEpilogue.of(ctx, self.epilogue, output)
        save(ctx, a if b.requires_grad else None, b if a.requires_grad else None, epilogue)
        ctx.a_form, ctx.b_form = [(operand.shape, operand.stride(-2) < operand.stride(-1)) for operand in (a, b)]

    @staticmethod
    def backward(ctx: Any, needs: Names, dy: Maybe, dz: Maybe, _: Maybe) -> Gradients:
        epilogue: KeptEpilogue
        a, b, epilogue = saved(ctx)
        dz, grads = epilogue.backward(needs, dy, dz, -1)
        if "a" in needs and dz is not None:
            grads["a"] = _summed_product(dz, b.mT, epilogue.alpha, *ctx.a_form)
        if "b" in needs and dz is not None:
            grads["b"] = _summed_product(a.mT, dz, epilogue.alpha, *ctx.b_form)
        return grads


def matmul(
    input: Tensor,
    other: Tensor,
    *,
    out: Tensor | None = None,
    alpha: float = 1,
    residual: Tensor | None = None,
    beta: float = 1,
    activation: str | None = None,
    negative_slope: float | Tensor = 0.01,
    return_stats: bool = False,
) -> Any:
    """Multiply matrices, and compute `activation(alpha × (input @ other) + beta × residual)` in the same kernel.

    It adds the keywords from `alpha` on to `torch.matmul`. Integers work too, also on a GPU, but take none of those
    keywords except `residual`. Batch axes broadcast without being copied.

    Args:
        input, other: Vectors, matrices or batches of matrices, of one dtype.
        out: A tensor that the result is copied to.
        alpha, residual, beta, activation, negative_slope: The epilogue, as in :func:`conv`.
        return_stats: Whether to return `(result, stats)`, as in :func:`conv`. Here the channels are the result's last
            axis, so `other` cannot be a vector.

    Example:
        >>> tritonops.matmul(torch.ones(2, 3), torch.ones(3), alpha=-1, activation="leaky_relu", negative_slope=0.5)
        tensor([-1.5000, -1.5000])
    """
    require_tensors("matmul", input=input, other=other)
    check_tensors("matmul", input=input, other=other, residual=residual, out=out)
    epilogue = Epilogue(None, residual, alpha, beta, Activation(activation, negative_slope), False, return_stats)
    if out is None:
        return _multiply("matmul", input, other, epilogue)
    check_dtype("matmul", "out", out, (input.dtype,))
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (input, other, residual, out)):
        raise ArgumentError("matmul: out= does not support autograd, but an argument requires a gradient")
    with torch.autocast(out.device.type, enabled=False):  # as in PyTorch, `out` decides the dtype
        result = _multiply("matmul", input, other, epilogue)
    y = result[0] if return_stats else result
    out.resize_(y.shape).copy_(y)
    return (out, result[1]) if return_stats else out


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1,
    residual: Tensor | None = None,
    beta: float = 1,
    activation: str | None = None,
    negative_slope: float | Tensor = 0.01,
    return_stats: bool = False,
) -> Any:
    """Apply a linear layer, as `activation(alpha × (input @ weight.T) + bias + beta × residual)`.

    It adds the keywords from `alpha` on to `torch.nn.functional.linear`. Integers work as in :func:`matmul`.

    Args:
        input: A tensor of shape `(..., in_features)`.
        weight: A matrix of shape `(out_features, in_features)`, or a vector of `in_features` elements.
        bias: A vector of `out_features` elements. If there is no `residual`, it may have more axes that broadcast to
            the result.
        alpha, residual, beta, activation, negative_slope, return_stats: As in :func:`matmul`.

    Example:
        >>> tritonops.linear(torch.ones(1, 2), torch.ones(3, 2), residual=torch.arange(3.0), beta=-2, activation="relu")
        tensor([[2., 0., 0.]])
    """
    require_tensors("linear", input=input, weight=weight)
    check_tensors("linear", input=input, weight=weight, bias=bias, residual=residual)
    if weight.ndim not in (1, 2):
        raise ArgumentError(f"linear: weight must have 1 or 2 dimensions, got shape {tuple(weight.shape)}")
    if bias is not None and bias.ndim > 1 and residual is None:  # PyTorch lets a bias broadcast as a residual does
        one_row = input.ndim == 1 and bias.ndim == 2  # to PyTorch, a vector is a matrix of one row
        residual = bias.squeeze(0) if one_row else bias
        bias, beta = None, 1
    epilogue = Epilogue(bias, residual, alpha, beta, Activation(activation, negative_slope), False, return_stats)
    return _multiply("linear", input, weight.t(), epilogue)


@exported_as(exporting.multiply)
def _multiply(op: str, a: Tensor, b: Tensor, epilogue: Epilogue) -> Any:
    a, b, bias, residual = autocast(a, b, epilogue.bias, epilogue.residual)
    batches = zip(a.shape[:-2][::-1], b.shape[:-2][::-1], strict=False)
    clash = not all(surely(left == 1) or surely(right == 1) or holds(left == right) for left, right in batches)
    if clash or not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ArgumentError(f"{op}: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    check_dtype(op, "input", a, FLOAT_DTYPES + _INTEGER_DTYPES)
    check_dtype(op, "the second operand", b, (a.dtype,))
    batch = broadcast_shapes(op, a.shape[:-2], b.shape[:-2])
    rows, columns = tuple(a.shape[-2:-1]), tuple(b.shape[-1:]) if b.ndim > 1 else ()
    shape = (*batch, *rows, *columns)
    epilogue = checked_epilogue(op, shape, columns[0] if columns else 1, a, epilogue._replace(residual=residual), bias)
    alpha, beta, return_stats = epilogue.alpha, epilogue.beta, epilogue.return_stats
    if not a.is_floating_point() and (alpha != 1 or beta != 1 or epilogue.activation.name or return_stats):
        raise ArgumentError(f"{op}: alpha, beta, activation and return_stats need a floating dtype, got {a.dtype}")
    if return_stats and not columns:
        raise ArgumentError(f"{op}: return_stats needs a second operand with columns, got shape {tuple(b.shape)}")
    if bias is not None:
        check_dtype(op, "bias", bias, (a.dtype,))
        if tuple(bias.shape) not in (columns, (1,), ()):
            raise ArgumentError(f"{op}: bias must have shape {columns}, got {tuple(bias.shape)}")
        if not (bias.ndim and bias.shape == columns):
            epilogue = epilogue._replace(bias=broadcast_to(bias, columns or (1,)))

    # A vector is a matrix of one row or one column, which the result then loses.
    if residual is not None and not (rows and columns):
        residual = broadcast_to(residual, shape).reshape(*batch, *(rows or (1,)), *(columns or (1,)))
        epilogue = epilogue._replace(residual=residual)
    a, b = a if rows else a.unsqueeze(0), b if columns else b.unsqueeze(1)
    y, _, stats = MatmulOp(a, b, epilogue).run()
    y = y if rows and columns else y.view(shape)
    return (y, stats) if return_stats else y
