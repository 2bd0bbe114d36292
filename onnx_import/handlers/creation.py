"""Operators that make a tensor from numbers: constants, ranges and noise."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir
import torch
from onnx import TensorProto
from torch import Tensor, fx

import tritonops
from tritonops.onnx_import.building.context import Site
from tritonops.onnx_import.building.values import Value, fits_host, literal_value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.registry import lower


@lower("Constant", place="host")
def constant(
    site: Site,
    *,
    value: ir.TensorProtocol | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value | fx.Node:
    if value is not None:
        return site.scope.stored(value)
    numbers = next(given for given in (value_float, value_floats, value_int, value_ints) if given is not None)
    dtype = torch.int64 if value_float is None and value_floats is None else torch.float32
    tensor = torch.tensor(numbers, dtype=dtype, device="cpu")
    return literal_value(tensor) if fits_host(tensor) else site.emit.buffer("constant", tensor)


@lower("ConstantOfShape")
def constant_of_shape(site: Site, shape: list[int], *, value: ir.TensorProtocol | None = None) -> fx.Node:
    fill = literal_value(torch.zeros(())) if value is None else site.scope.stored(value)
    if fill.rank and fill.sizes != (1,) * fill.rank:
        raise OnnxError(f"value must have one element, but has shape {fill.sizes}")
    return site.call(full, shape, site.emit.as_scalar(fill), **site.options(fill.element_type))


def full(shape: list[int], value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        value = math.copysign(math.inf, value)  # a float32 mask in a module that is now float16
    return torch.full(shape, value, dtype=dtype, device=device)


@lower("Range")
def range_(site: Site, start: float, limit: float, delta: float, *, stash_type: int = 1) -> fx.Node:
    return site.call(arange, start, limit, delta, **site.options(site.element_type))


def arange(start: Any, limit: Any, delta: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not dtype.is_floating_point:
        end = torch.sym_max(start, limit) if delta > 0 else torch.sym_min(start, limit)
        return torch.arange(start, end, delta, dtype=dtype, device=device)
    count = max(math.ceil((limit - start) / delta), 0)
    return (start + delta * torch.arange(count, dtype=torch.float64, device=device)).to(dtype)


@lower("EyeLike")
def eye_like(site: Site, x: Value, *, dtype: int = 0, k: int = 0) -> fx.Node:
    return site.call(eye, site.emit.size(x, 0), site.emit.size(x, 1), k, **site.options(dtype or x.element_type))


def eye(rows: int, columns: int, k: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (torch.arange(columns, device=device) - torch.arange(rows, device=device).unsqueeze(1) == k).to(dtype)


# Noise follows `torch.manual_seed`, not `seed`: ONNX does not say which generator that is for.


def _noise_arguments(site: Site, like: Value | None, shape: list[int] | None, dtype: int) -> tuple[Any, dict[str, Any]]:
    if like is None:
        return shape, site.options(dtype or TensorProto.FLOAT)
    return site.call(getattr, like, "shape"), site.options(dtype or like.element_type)


@lower("RandomNormal", place="kernels")
@lower("RandomNormalLike", place="kernels")
def random_normal(
    site: Site,
    like: Value | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
) -> fx.Node:
    sizes, options = _noise_arguments(site, like, shape, dtype)
    return site.call(tritonops.normal, mean, scale, sizes, **options)


@lower("RandomUniform", place="kernels")
@lower("RandomUniformLike", place="kernels")
def random_uniform(
    site: Site,
    like: Value | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
) -> fx.Node:
    sizes, options = _noise_arguments(site, like, shape, dtype)
    return site.call(tritonops.uniform, low, high, sizes, **options)


@lower("Bernoulli")
def bernoulli(site: Site, p: Value, *, dtype: int = 0, seed: float = 0.0) -> fx.Node:
    drawn = site.call(torch.bernoulli, p)
    return site.emit.method("to", drawn, site.emit.dtype(dtype)) if dtype else drawn


@lower("Multinomial")
def multinomial(
    site: Site, logits: Value, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float = 0.0
) -> fx.Node:
    drawn = site.call(torch.multinomial, site.call(tritonops.softmax, logits, -1), sample_size, True)
    return site.emit.method("to", drawn, site.emit.dtype(dtype))
