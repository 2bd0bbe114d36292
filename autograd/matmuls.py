"""matmul and linear, with the epilogue that convolution has."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import FLOAT_DTYPES, autocast, check_dtype, check_tensors, require_tensors
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.common.operator import Operator, register
from tritonops.autograd.common.reductions import broadcast_to, sum_to_shape
from tritonops.autograd.epilogue import (
    SCHEMA,
    EpilogueArguments,
    checked_epilogue,
    epilogue_outputs,
    needed_operands,
    remember_epilogue,
    through_epilogue,
)
from tritonops.errors import ArgumentError
from tritonops.geometry import Ints, broadcast_shapes, holds, surely
from tritonops.kernels.gemm import matmul_plan as kernels
from tritonops.reference import matmul as reference

_INTEGER_DTYPES = tuple(getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64))


def _plain(a: Tensor, b: Tensor, alpha: float) -> Tensor:
    return _matmul(a, b, None, *EpilogueArguments(alpha=alpha))[0]


def _summed_product(a: Tensor, b: Tensor, alpha: float, shape: torch.Size, transposed: bool) -> Tensor:
    """a @ b, summed over the batch axes that `shape` lacks, and laid out transposed if its operand was."""
    if transposed:
        return _summed_product(b.mT, a.mT, alpha, torch.Size((*shape[:-2], shape[-1], shape[-2])), False).mT
    if len(shape) == 2 and a.ndim > 2:  # one long reduction, in place of a product for each batch and their sum
        return _plain(a.mT.flatten(0, -2).mT, b.flatten(0, -2), alpha)
    return sum_to_shape(_plain(a, b, alpha), shape)


class Matmul(Operator):
    """(batch..., m, k) @ (batch..., k, n) with the epilogue, whose channels are the last axis. Batches broadcast."""

    schema = f"matmul(Tensor a, Tensor b, {SCHEMA}) -> (Tensor, Tensor?, Tensor?)"
    kernels = staticmethod(kernels.matmul)
    reference = staticmethod(reference.matmul)

    @staticmethod
    def outputs(a: Tensor, b: Tensor, bias: Tensor | None, *epilogue: Any) -> tuple[Any, ...]:
        batch = a.shape[:-2] if b.ndim == 2 else broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
        return epilogue_outputs(a.new_empty((*batch, a.shape[-2], b.shape[-1])), -1, EpilogueArguments(*epilogue))

    @staticmethod
    def flops(a: Ints, *_: Any, out_shape: Any) -> int:
        return 2 * math.prod(out_shape[0]) * a[-1]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*needed_operands(inputs), remember_epilogue(ctx, inputs, output))
        ctx.forms = [(operand.shape, operand.stride(-2) < operand.stride(-1)) for operand in inputs[:2]]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        a, b, at = ctx.saved_tensors
        dz, dbias, dresidual = through_epilogue(ctx, at, grads, -1)
        da = db = None
        if ctx.needs_input_grad[0] and dz is not None:
            da = _summed_product(dz, b.mT, ctx.alpha, *ctx.forms[0])
        if ctx.needs_input_grad[1] and dz is not None:
            db = _summed_product(a.mT, dz, ctx.alpha, *ctx.forms[1])
        return da, db, dbias, dresidual, *[None] * 6


_matmul = register(Matmul)


def matmul(
    input: Tensor,
    other: Tensor,
    *,
    out: Tensor | None = None,
    alpha: float = 1,
    residual: Tensor | None = None,
    beta: float = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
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
    epilogue = EpilogueArguments(residual, alpha, beta, activation, negative_slope, False, return_stats)
    if out is None:
        return _multiply("matmul", input, other, None, epilogue)
    check_dtype("matmul", "out", out, (input.dtype,))
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (input, other, residual, out)):
        raise ArgumentError("matmul: out= does not support autograd, but an argument requires a gradient")
    with torch.autocast(out.device.type, enabled=False):  # as in PyTorch, `out` decides the dtype
        result = _multiply("matmul", input, other, None, epilogue)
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
    negative_slope: float = 0.01,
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
    epilogue = EpilogueArguments(residual, alpha, beta, activation, negative_slope, False, return_stats)
    return _multiply("linear", input, weight.t(), bias, epilogue)


@exported_as(exporting.multiply)
def _multiply(op: str, a: Tensor, b: Tensor, bias: Tensor | None, epilogue: EpilogueArguments) -> Any:
    a, b, bias, residual = autocast(a, b, bias, epilogue.residual)
    batches = zip(a.shape[:-2][::-1], b.shape[:-2][::-1], strict=False)
    clash = not all(surely(left == 1) or surely(right == 1) or holds(left == right) for left, right in batches)
    if clash or not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ArgumentError(f"{op}: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    check_dtype(op, "input", a, FLOAT_DTYPES + _INTEGER_DTYPES)
    check_dtype(op, "the second operand", b, (a.dtype,))
    batch = broadcast_shapes(op, a.shape[:-2], b.shape[:-2])
    rows, columns = tuple(a.shape[-2:-1]), tuple(b.shape[-1:]) if b.ndim > 1 else ()
    shape = (*batch, *rows, *columns)
    epilogue = checked_epilogue(op, shape, a.dtype, epilogue._replace(residual=residual))
    _, alpha, beta, activation, _, _, return_stats = epilogue
    if not a.is_floating_point() and (alpha != 1 or beta != 1 or activation or return_stats):
        raise ArgumentError(f"{op}: alpha, beta, activation and return_stats need a floating dtype, got {a.dtype}")
    if return_stats and not columns:
        raise ArgumentError(f"{op}: return_stats needs a second operand with columns, got shape {tuple(b.shape)}")
    if bias is not None:
        check_dtype(op, "bias", bias, (a.dtype,))
        if tuple(bias.shape) not in (columns, (1,), ()):
            raise ArgumentError(f"{op}: bias must have shape {columns}, got {tuple(bias.shape)}")
        bias = bias if bias.ndim and bias.shape == columns else broadcast_to(bias, columns or (1,))

    # A vector is a matrix of one row or one column, which the result then loses.
    if residual is not None and not (rows and columns):
        residual = broadcast_to(residual, shape).reshape(*batch, *(rows or (1,)), *(columns or (1,)))
    a, b = a if rows else a.unsqueeze(0), b if columns else b.unsqueeze(1)
    y, _, stats = _matmul(a, b, bias, residual, *epilogue[1:])
    y = y if rows and columns else y.view(shape)
    return (y, stats) if return_stats else y
