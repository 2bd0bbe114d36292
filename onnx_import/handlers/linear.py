"""GEMMs, Einsum and Det."""

from __future__ import annotations

import torch
from torch import Tensor, fx

import tritonops
from tritonops.onnx_import.building.context import NodeContext
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.registry import lower, register
from tritonops.onnx_import.tensors import INTEGERS, signed_view


@lower("MatMul", place="kernels")
def matmul(ctx: NodeContext, a: Value, b: Value) -> fx.Node:
    return ctx.call(tritonops.matmul, a, b)


@lower("Gemm", place="kernels")
def gemm(
    ctx: NodeContext,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> fx.Node:
    left = ctx.call(torch.transpose, a, -1, -2) if transA and a.rank != 1 else a
    weight = b if transB else ctx.call(torch.transpose, b, -1, -2)
    c = c if beta else None
    if a.element_type in INTEGERS and (alpha, beta) != (1, 1):
        return ctx.call(scaled_integers, ctx.call(tritonops.linear, left, weight), c, alpha, beta)
    scale = {} if alpha == 1 else {"alpha": alpha}
    columns = b.sizes[0 if transB else 1] if b.sizes and b.rank == 2 else None
    if c is None or (beta == 1 and columns and c.sizes == (columns,)):
        return ctx.call(tritonops.linear, left, weight, c, **scale)
    product = ctx.call(tritonops.linear, left, weight, **scale)
    return ctx.call(tritonops.add, product, c, **({} if beta == 1 else {"alpha": beta}))


def scaled_integers(product: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    return (alpha * product.double() + (0 if c is None else beta * c.double())).to(product.dtype)


@register("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    """Compute an Einsum, also of integers.

    PyTorch has no integer GEMM on a GPU. float64 holds the sums of narrow integers; int64 is summed apart.
    """
    dtype = operands[0].dtype
    if dtype.is_floating_point:
        return torch.einsum(equation, *operands)
    if dtype.itemsize < 8:
        return torch.einsum(equation, *[operand.double() for operand in operands]).long().to(dtype)
    terms, arrow, result = equation.replace(" ", "").partition("->")
    letters = sorted({letter for letter in terms if letter.isalpha()})
    result = result if arrow else "..." + "".join([letter for letter in letters if terms.count(letter) == 1])
    summed = "".join([letter for letter in letters if letter not in result])
    products = torch.einsum(f"{terms}->{result}{summed}", *map(signed_view, operands))
    return (products.sum(list(range(-len(summed), 0))) if summed else products).view(dtype)


@register("Det")
def det(x: Tensor) -> Tensor:
    return torch.linalg.det(x.to(torch.promote_types(x.dtype, torch.float32))).to(x.dtype)
