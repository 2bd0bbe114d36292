"""The generator's expressions, evaluated node by node in plain PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tritonops import _torch
from tritonops.codegen.activations import ACTIVATIONS
from tritonops.codegen.binding import Binding
from tritonops.codegen.expression import (
    ALIASES,
    CONVERSIONS,
    HALVES,
    INPUTS,
    WIDE_UNSIGNED,
    Expression,
    compute_dtype,
    constant_as,
)
from tritonops.reference import philox
from tritonops.runtime import cached_plan


def _division(divide: Callable[..., torch.Tensor], is_quotient: bool) -> Callable[..., torch.Tensor]:
    """For integers, x / 0 is 0, and the lowest one over -1 wraps instead of stopping the process."""

    def division(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if a.is_floating_point():
            return divide(a, b)
        harmful = (b == 0) | (b == -1) if b.dtype.is_signed else b == 0
        result = divide(a, b.masked_fill(harmful, 1))
        return torch.where(harmful, a * b, result) if is_quotient else result

    return division


def _clamp(x: torch.Tensor, low: Any = None, high: Any = None) -> torch.Tensor:
    """PyTorch is several times quicker with numbers for bounds than with tensors."""
    if all(bound is None or not bound.dim() for bound in (low, high)):
        low, high = (None if bound is None else bound.item() for bound in (low, high))
    return torch.clamp(x, low, high)


def _prelu(x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    if x.is_floating_point() and x.dtype == slope.dtype:
        return _torch.broadcast_prelu(x, slope)  # F.prelu, once its weight is in shape for broadcasting
    return torch.where(x > 0, x, x * slope)


def _leaky_relu(x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    return _prelu(x, slope) if slope.dim() else torch.nn.functional.leaky_relu(x, float(slope))


def _leaky_relu_backward(grad: torch.Tensor, x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    if slope.dim():
        return torch.where(x > 0, grad, grad * slope)
    return torch.ops.aten.leaky_relu_backward(grad, x, float(slope), False)


def _round_by_chance(value: torch.Tensor, chance: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    nearest = value.to(dtype)
    near = nearest.to(value.dtype)
    far = torch.nextafter(nearest, torch.where(value > near, math.inf, -math.inf).to(dtype)).to(value.dtype)
    return torch.where(chance < (value - near) / (far - near), far, near).float()


_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "trunc_divide": _division(functools.partial(torch.div, rounding_mode="trunc"), is_quotient=True),
    "floor_divide": _division(torch.floor_divide, is_quotient=True),
    "fmod": _division(torch.fmod, is_quotient=False),
    "remainder": _division(torch.remainder, is_quotient=False),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "prelu": _prelu,
    "hardsigmoid": torch.nn.functional.hardsigmoid,
    **{name: each.function for name, each in ACTIVATIONS.items()},
    **{f"{name}_backward": each.aten_backward for name, each in ACTIVATIONS.items() if each.aten_backward},
    "leaky_relu": _leaky_relu,
    "leaky_relu_backward": _leaky_relu_backward,
}

# PyTorch has next to no ops for uint16, uint32 and uint64.
_NUMPY = {
    **{"sub": "subtract", "mul": "multiply", "pow": "power", "neg": "negative", "trunc_divide": "floor_divide"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"bitwise_left_shift": "left_shift", "bitwise_right_shift": "right_shift"},
    **{"clamp": "clip", "clamp_min": "maximum", "clamp_max": "minimum"},
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "detach"), "copy"),
}


def _elementwise(op: str, args: Sequence[torch.Tensor]) -> torch.Tensor:
    if args[-1].dtype not in WIDE_UNSIGNED:
        return (_TORCH.get(op) or getattr(torch, op))(*args)
    if op == "prelu":  # no element is negative
        return torch.broadcast_tensors(*args)[0]
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.asarray(getattr(np, _NUMPY.get(op, op))(*(arg.numpy() for arg in args))))


def _reduce(op: str, x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    if x.dtype in WIDE_UNSIGNED:  # flipping the top bit keeps the order in int64
        result = _reduce(op, x.long() ^ -(2**63), dims)
        return result if op.startswith("arg") else (result ^ -(2**63)).to(x.dtype)
    if not dims:
        return _reduce(op, x[None], (0,))[0]
    if op == "m2":
        return (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim=True)
    if op.startswith("arg"):
        rows = x.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
        return getattr(rows, op)(-1).reshape([1 if dim in dims else size for dim, size in enumerate(x.shape)])
    return getattr(x, op)(dims, keepdim=True)


def _numbered(flat: torch.Tensor, shape: Sequence[int], dims: Sequence[int]) -> torch.Tensor:
    """`flat` laid out over `dims`, slowest first."""
    ordered = flat.view([shape[dim] for dim in dims]).permute(sorted(range(len(dims)), key=dims.__getitem__))
    return ordered.view(shape)


@cached_plan
def _steps(expression: Expression) -> tuple[list[tuple[int, list[int]]], bool]:
    """Each node to compute, with those that are dead after it, and whether half types need float32 in between."""
    nodes = expression.nodes
    cone = expression.cone(expression.outputs)
    last_use = {arg: index for index in cone for arg in nodes[index].reads if arg not in expression.outputs}
    steps = [(index, [arg for arg in set(nodes[index].reads) if last_use.get(arg) == index]) for index in cone]
    ops = [nodes[index].op for index in cone if nodes[index].op not in (*INPUTS, *ALIASES, "constant", "convert")]
    return steps, len(ops) > 1 or bool({"m2", "floor_divide", "trunc_divide"}.intersection(ops))


def evaluate(binding: Binding, operands: Sequence[Any]) -> list[torch.Tensor]:
    nodes = binding.expression.nodes
    steps, widens = _steps(binding.expression)
    values: dict[int, Any] = {}
    for index, dead in steps:
        node, shape = nodes[index], binding.shapes[index]
        op, args, dtype = node.op, [values[arg] for arg in node.reads], compute_dtype(node.dtype)
        if op == "tensor":
            value = operands[node.attribute].detach()
            value = value.float() if widens and node.dtype in HALVES else value
        elif op == "number":
            value = torch.tensor(operands[node.attribute], dtype=dtype, device="cpu")
        elif op == "constant":
            value = torch.tensor(constant_as(node.attribute, dtype), dtype=dtype, device="cpu")
        elif op == "count":
            value = torch.tensor(math.prod(binding.shapes[node.args[0]][dim] for dim in node.attribute), device="cpu")
        elif op == "index":
            value = _numbered(torch.arange(math.prod(shape), device="cpu"), shape, binding.numbered_dims(node))
        elif op == "uniform":
            flat = philox.uniform(int(args[0]), math.prod(shape), node.attribute)
            value = _numbered(flat, shape, binding.numbered_dims(nodes[node.args[1]]))
        elif op == "stochastic_round":
            value = _round_by_chance(args[0], args[1], node.dtype)
        elif op in CONVERSIONS:
            value = (args[0].to(node.dtype) if op == "cast" else args[0]).to(dtype)
        elif op == "permute":
            value = args[0].permute(node.attribute)
        elif op == "chunk":
            dim, place = node.attribute[:2]
            value = args[0] if args[0].shape == shape else args[0].narrow(dim, place * shape[dim], shape[dim])
        elif op == "concat":
            value = torch.cat(args, node.attribute[0])
        elif op in ALIASES:
            value = args[0].expand(shape) if op == "expand" else args[0].view(shape)
        elif node.attribute is not None:
            value = _reduce(op, args[0], node.attribute)
        else:
            value = _elementwise(op, args)
        values[index] = value
        for arg in dead:
            del values[arg]
    return [values[index].to(nodes[index].dtype) for index in binding.expression.outputs]
