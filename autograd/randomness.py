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

seeded_dropout = define("dropout", "input seed", random.drop, saves_input=False)
_dropout_mask = define("dropout_mask", "input seed", random.keep_mask)
_uniform = define("uniform", "like seed low high", random.draw_uniform)
_normal = define("normal", "like seed mean std", random.draw_normal)
_binarize = define("binarize", "input", random.binarized)
_stochastic_binarize = define("stochastic_binarize", "input seed", random.binarized)
_round_float16 = define(
    "stochastic_round_float16", "input seed", functools.partial(random.rounded_by_chance, dtype=torch.float16)
)
_round_bfloat16 = define(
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
    """Zero each element with probability `p`, and scale the others by `1 / (1 − p)`.

    It adds `generator` to `torch.nn.functional.dropout`, and draws a different mask from the same seed. It saves only
    an 8-byte seed, from which backward makes the mask again.

    Args:
        input: A floating-point tensor.
        p: The probability that an element is zeroed.
        training: If false, `input` is returned as it is.
        inplace: Whether to write the result over `input`.
        generator: The generator that the seed is drawn from. By default it is PyTorch's own for the device.

    Example:
        >>> tritonops.dropout(torch.ones(1000), p=0.75).unique()
        tensor([0., 4.])
    """
    if isinstance(input, Value) and generator is None:
        return random.dropout(input, p, training, inplace)
    random.check_probability("dropout", p)
    if not training or p == 0:
        return input
    seed, scale = _seed("dropout", input, generator), 1 / (1 - p) if p < 1 else 0.0
    return seeded_dropout(input, seed, float(p), scale, inplace=inplace)


def dropout_mask(input: torch.Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> torch.Tensor:
    """Return a bool tensor that is true where :func:`dropout` with the same seed keeps an element.

    Args:
        input: The tensor whose shape, layout and device the mask takes.
        p: The probability that an element is false.
        generator: The generator that the seed is drawn from. By default it is PyTorch's own for the device.

    Example:
        >>> x = torch.ones(100)
        >>> mask = tritonops.dropout_mask(x, generator=torch.Generator().manual_seed(0))
        >>> torch.equal(mask, tritonops.dropout(x, generator=torch.Generator().manual_seed(0)) != 0)
        True
    """
    random.check_probability("dropout_mask", p)
    return _dropout_mask(input, _seed("dropout_mask", input, generator), float(p))


def binarize(
    input: torch.Tensor, stochastic: bool = False, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Map each element to +1 if it is zero or more, and to −1 otherwise.

    NaN stays NaN. The gradient passes unchanged where `abs(input) <= 1`, and is zero elsewhere.

    Args:
        input: A floating-point tensor.
        stochastic: Whether to choose at random instead, giving +1 with probability `clamp((input + 1) / 2, 0, 1)`.
        generator: The generator that the seed is drawn from. By default it is PyTorch's own for the device.

    Example:
        >>> tritonops.binarize(torch.tensor([-0.3, 0.0, 2.0]))
        tensor([-1.,  1.,  1.])
    """
    return _stochastic_binarize(input, _seed("binarize", input, generator)) if stochastic else _binarize(input)


def stochastic_round(
    input: torch.Tensor, dtype: torch.dtype = torch.bfloat16, *, generator: torch.Generator | None = None
) -> torch.Tensor:
    """Round each element up or down at random, so that the expected result equals `input`.

    Each result is one of the element's two neighbours in `dtype`. Beyond the largest number of `dtype`, it rounds to
    nearest. The gradient passes unchanged.

    Args:
        input: A floating-point tensor.
        dtype: `torch.bfloat16` or `torch.float16`.
        generator: The generator that the seed is drawn from. By default it is PyTorch's own for the device.

    Example:
        >>> tritonops.stochastic_round(torch.full((1000,), 257.0)).unique()
        tensor([256., 258.], dtype=torch.bfloat16)
    """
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
    """Draw numbers evenly from the interval [low, high).

    Unlike `torch.Tensor.uniform_`, it makes a new tensor, its bounds may be tensors, and it draws different numbers
    from the same seed. Each number has 24 random bits, or 48 in float64.

    Args:
        low, high: Numbers, or tensors that broadcast together. Tensors get the gradients of `low + (high − low) × u`,
            where `u` is the random number in [0, 1).
        size: The shape of the result. By default it is the shape that the bounds broadcast to.
        dtype, device: Those of the result. By default they come from the tensor bounds, or else from PyTorch's
            defaults.
        generator: The generator that the seed is drawn from. By default it is PyTorch's own for the device.

    Example:
        >>> tritonops.uniform(2, 5, size=(1000,)).floor().unique()
        tensor([2., 3., 4.])
    """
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
    """Draw numbers from a normal distribution, as `mean + std × z` with a standard normal `z`.

    Unlike `torch.normal`, it gives tensor parameters the gradients of that formula, takes `size` beside them, and does
    not check a tensor `std` for negative elements. It draws different numbers from the same seed, and has no `out`. In
    float32, `z` is made from 24-bit uniform numbers, so it stays within 5.8 standard deviations.

    Args:
        mean, std: Numbers, or tensors that broadcast together.
        size, dtype, device, generator: As in :func:`uniform`.

    Example:
        >>> tritonops.normal(torch.tensor([3.0, 50.0]), 0.5, size=(1000, 2)).mean(0).round()
        tensor([ 3., 50.])
    """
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
