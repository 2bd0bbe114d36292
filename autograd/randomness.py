"""Random ops, on Philox.

Each call draws one seed on the device from PyTorch's generator. So they follow `torch.manual_seed`, get new numbers
at each replay of a CUDA graph, and get the same ones again under activation checkpointing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from tritonops.autograd.common.arguments import check_dtype, check_tensors
from tritonops.autograd.common.generated import define, draw_seed
from tritonops.codegen import random
from tritonops.codegen.builder import Value
from tritonops.errors import ArgumentError
from tritonops.geometry import broadcast_shapes

Dropout, _dropout = define("dropout", "input seed", random.drop, saves_input=False)
DropoutMask, _dropout_mask = define("dropout_mask", "input seed", random.keep_mask)
Uniform, _uniform = define("uniform", "like seed low high", random.draw_uniform)
Normal, _normal = define("normal", "like seed mean std", random.draw_normal)
Binarize, _binarize = define("binarize", "input", random.binarized)
StochasticBinarize, _stochastic_binarize = define("stochastic_binarize", "input seed", random.binarized)
StochasticRoundFloat16, _round_float16 = define(
    "stochastic_round_float16", "input seed", functools.partial(random.rounded_by_chance, dtype=torch.float16)
)
StochasticRoundBfloat16, _round_bfloat16 = define(
    "stochastic_round_bfloat16", "input seed", functools.partial(random.rounded_by_chance, dtype=torch.bfloat16)
)


def _seed(op: str, input: Any, generator: torch.Generator | None) -> Any:
    if isinstance(input, Value):
        return random.seed_of(op, input, generator)
    check_tensors(op, input=input)
    return draw_seed(input.device, generator)


def dropout(
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Zero each element with probability `p`, and scale the others by 1 / (1 − p). Backward makes the mask again."""
    if isinstance(input, Value) and generator is None:
        return random.dropout(input, p, training, inplace)
    random.check_probability("dropout", p)
    if not training or p == 0:
        return input
    seed, scale = _seed("dropout", input, generator), 1 / (1 - p) if p < 1 else 0.0
    return _dropout(input, seed, float(p), scale, inplace=inplace)


def dropout_mask(input: torch.Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> torch.Tensor:
    """A bool tensor of the shape of `input`, true with probability 1 − p: where `dropout` would keep an element."""
    random.check_probability("dropout_mask", p)
    return _dropout_mask(input, _seed("dropout_mask", input, generator), float(p))


def binarize(
    input: torch.Tensor, stochastic: bool = False, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """+1 where input ≥ 0 and −1 elsewhere; or if `stochastic`, +1 with probability clip((input + 1) / 2, 0, 1).

    The gradient passes unchanged where |input| ≤ 1, and is zero elsewhere.
    """
    return _stochastic_binarize(input, _seed("binarize", input, generator)) if stochastic else _binarize(input)


def stochastic_round(
    input: torch.Tensor, dtype: torch.dtype = torch.bfloat16, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Round to float16 or bfloat16, up or down by chance, so that the expected result is `input`."""
    if dtype not in (torch.float16, torch.bfloat16):
        raise ArgumentError(f"stochastic_round: dtype must be torch.float16 or torch.bfloat16, got {dtype}")
    rounding = _round_float16 if dtype == torch.float16 else _round_bfloat16
    return rounding(input, _seed("stochastic_round", input, generator))


def uniform(
    low: torch.Tensor | float = 0.0,
    high: torch.Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Numbers drawn evenly from [low, high). Tensor bounds broadcast, and get gradients."""
    like = _result_form("uniform", size, dtype, device, low=low, high=high)
    if not isinstance(low, torch.Tensor) and not isinstance(high, torch.Tensor) and not low <= high:
        raise ArgumentError(f"uniform: low must not exceed high, got {low} and {high}")
    return _uniform(like, draw_seed(like.device, generator), low, high)


def normal(
    mean: torch.Tensor | float = 0.0,
    std: torch.Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """mean + std × a standard normal number. Tensor parameters broadcast, and get that formula's gradients."""
    like = _result_form("normal", size, dtype, device, mean=mean, std=std)
    if not isinstance(std, torch.Tensor) and not std >= 0:
        raise ArgumentError(f"normal: std must be 0 or more, got {std}")
    return _normal(like, draw_seed(like.device, generator), mean, std)


def _result_form(op: str, size: Any, dtype: torch.dtype | None, device: Any, **parameters: Any) -> torch.Tensor:
    """A tensor of one element that has the shape, dtype and device of the result."""
    for name, value in parameters.items():
        if not isinstance(value, (torch.Tensor, Real, torch.SymInt, torch.SymFloat)):
            hint = "; give a shape as size=" if isinstance(value, (tuple, list)) else ""
            raise TypeError(f"{op}: {name} must be a number or a tensor, got {value!r}{hint}")
    tensors = [value for value in parameters.values() if isinstance(value, torch.Tensor)]
    shape = broadcast_shapes(op, *(tensor.shape for tensor in tensors))
    if size is not None:
        size = tuple(size) if isinstance(size, (tuple, list)) else (size,)
        if any(extent < 0 for extent in size) or broadcast_shapes(op, size, shape) != size:
            raise ArgumentError(f"{op}: size must be a shape that the parameters' {shape} broadcasts to, got {size}")
    if dtype is None and (floats := [tensor.dtype for tensor in tensors if tensor.is_floating_point()]):
        dtype = functools.reduce(torch.promote_types, floats)
    like = torch.empty((), dtype=dtype, device=tensors[0].device if device is None and tensors else device)
    check_dtype(op, "the result", like)
    return like.expand(shape if size is None else size)
