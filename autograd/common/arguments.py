"""Checks, casts and allocations that the public functions share."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from tritonops.codegen.activations import ACTIVATIONS
from tritonops.errors import ArgumentError
from tritonops.geometry import dense_strides, prefers_channels_last
from tritonops.kernels.arguments import Activation
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.runtime.autocast import device_of, has_rule

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

_cached_strides = functools.lru_cache(maxsize=4096)(dense_strides)


def check_tensors(op: str, **tensors: torch.Tensor | None) -> None:
    """Each argument is None or a tensor, and all are on one device."""
    first, device = "", None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
        if device is None:
            first, device = name, tensor.device
        elif tensor.device != device:
            raise ArgumentError(f"{op}: {name} is on {tensor.device} but {first} is on {device}; use one device")


def require_tensors(op: str, **tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor is None:
            raise TypeError(f"{op}: {name} must be a tensor, got None")


def check_dtype(op: str, name: str, tensor: torch.Tensor, accepted: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    if tensor.dtype not in accepted:
        raise ArgumentError(f"{op}: {name} has dtype {tensor.dtype}; accepted: {', '.join(map(str, accepted))}")


def check_activation(op: str, activation: str | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ArgumentError(f"{op}: activation must be None or one of {tuple(ACTIVATIONS)}, got {activation!r}")


def checked_activation(op: str, given: Activation, like: torch.Tensor, channels: int) -> Activation:
    """Check a caller's activation for a result with the dtype and device of `like`, and return it as an op takes it."""
    name, value = given.name, given.value
    check_activation(op, name)
    if type(value) is float:
        return given
    if isinstance(value, (numbers.Real, torch.SymInt, torch.SymFloat)):
        return Activation(name, float(value))
    if not (isinstance(value, torch.Tensor) and name and ACTIVATIONS[name].parameters):
        raise TypeError(f"{op}: negative_slope must be a Python number, got {type(value).__name__}")
    check_tensors(op, input=like, negative_slope=value)
    if value.dtype not in (like.dtype, accumulator_dtype(like.dtype)) and dtype_under_autocast(value) != like.dtype:
        raise ArgumentError(f"{op}: negative_slope must have the dtype of input, {like.dtype}, got {value.dtype}")
    if value.numel() not in (1, channels) or sum([size != 1 for size in value.shape]) > 1:
        raise ArgumentError(
            f"{op}: negative_slope must hold one slope or one for each channel, got shape {tuple(value.shape)} "
            f"for {channels} channels"
        )
    return Activation(name, 0.0, value if value.ndim <= 1 else value.reshape(-1))


def dtype_under_autocast(tensor: torch.Tensor) -> torch.dtype:
    """What `autocast` would give it."""
    device = device_of(tensor)
    is_cast = torch.is_autocast_enabled(device) and tensor.dtype in FLOAT_DTYPES[:3]
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def autocast(first: torch.Tensor, *others: torch.Tensor | None, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    """Inside an autocast region, cast floating tensors but float64 to `dtype`, by default the region's own."""
    device = device_of(first)
    if not torch.is_autocast_enabled(device):
        return first, *others
    dtype = dtype or torch.get_autocast_dtype(device)
    return tuple(
        tensor.to(dtype) if tensor is not None and tensor.dtype in FLOAT_DTYPES[:3] else tensor
        for tensor in (first, *others)
    )


def widened(op: str, first: torch.Tensor, *others: torch.Tensor | None) -> tuple[Any, ...]:
    """Cast the tensors to float32 where autocast does so for the ATen op of this name."""
    return autocast(first, *others, dtype=torch.float32) if has_rule(op, first) else (first, *others)


def is_channels_last(tensor: torch.Tensor) -> bool:
    return prefers_channels_last(tensor.shape, tensor.stride())


def empty(
    like: torch.Tensor, shape: Sequence[int], channels_last: bool = False, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A dense result on the device of `like`, channels-last at any rank if asked."""
    if not channels_last:
        return like.new_empty(size=shape, dtype=dtype)
    is_concrete = not torch.compiler.is_compiling() and type(like) is torch.Tensor and not like.is_meta
    strides = _cached_strides(tuple(shape), True) if is_concrete else dense_strides(shape, True)
    return like.new_empty_strided(shape, strides, dtype=dtype)


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """A dense result in the layout that `tensor` is closest to."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return torch.empty_like(tensor)  # a quarter of the host time
    return empty(tensor, tensor.shape, is_channels_last(tensor))


def empty_stats(like: torch.Tensor, sets: int) -> torch.Tensor:
    """For the means and biased variances of this many channels, groups or lines."""
    return like.new_empty(2, sets, dtype=accumulator_dtype(like.dtype))


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)
