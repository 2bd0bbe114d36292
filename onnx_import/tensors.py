"""ONNX's element types and tensors as torch's, and back."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto

from tritonops.onnx_import.errors import OnnxError, first_line

FLOATS: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
}
HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOAT8S: dict[int, torch.dtype] = {
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
}
INTEGERS: dict[int, torch.dtype] = {
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
}
DTYPES: dict[int, torch.dtype] = {**FLOATS, **FLOAT8S, **INTEGERS, TensorProto.BOOL: torch.bool}

# Torch has no such types. Inside a model, where quantized weights have them, they take a byte each.
NARROW_RANGES: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
}
STORAGE_DTYPES = DTYPES | {kind: torch.int8 if low else torch.uint8 for kind, (low, _) in NARROW_RANGES.items()}

UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def type_name(element_type: int) -> str:
    if element_type in DTYPES:
        return str(DTYPES[element_type]).removeprefix("torch.")
    known = element_type in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element_type).lower() if known else f"number {element_type}"


def torch_dtype(element_type: int) -> torch.dtype:
    if element_type not in DTYPES:
        raise OnnxError(f"torch has no counterpart of the element type {type_name(element_type)}")
    return DTYPES[element_type]


def signed_view(tensor: torch.Tensor) -> torch.Tensor:
    """View the bits as signed integers, which every torch operation accepts."""
    return tensor.view(_SAME_WIDTH[tensor.element_size()])


def with_unsigned(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function that moves, adds or multiplies elements take uint16 to uint64, for which torch has few kernels.

    It gets their bits as signed integers. Its result has the type of its first argument.
    """

    @functools.wraps(function)
    def wrapped(x: torch.Tensor, *inputs: Any, **attributes: Any) -> Any:
        if x.dtype not in UNSIGNED:
            return function(x, *inputs, **attributes)
        signed = [signed_view(each) if getattr(each, "dtype", None) == x.dtype else each for each in (x, *inputs)]
        return function(*signed, **attributes).to(signed[0].dtype).view(x.dtype)

    return wrapped


def sortable(x: torch.Tensor) -> torch.Tensor:
    """Map uint16 to uint64 to signed integers of the same order, by flipping the top bit. Other types stay."""
    if x.dtype not in UNSIGNED:
        return x
    bits = signed_view(x)
    return bits ^ torch.iinfo(bits.dtype).min


def from_sortable(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Undo `sortable` for a tensor that was of `dtype`."""
    return (x ^ torch.iinfo(x.dtype).min).view(dtype) if dtype in UNSIGNED else x


def divided(tensor: torch.Tensor, number: float) -> torch.Tensor:
    """Compute `tensor / number`, correctly rounded on every device, for a quotient that is then rounded or compared.

    Given a Python number, PyTorch's CUDA kernel multiplies by the reciprocal, which can be one bit off.
    """
    return tensor / torch.full((), number, dtype=tensor.dtype, device=tensor.device)


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """Return a tensor of the array's values, also for read-only arrays and the types that numpy gets from ml_dtypes."""
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    if element_type in NARROW_RANGES:
        return torch.from_numpy(array.astype(np.int8)).to(STORAGE_DTYPES[element_type])
    dtype = torch_dtype(element_type)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.require(array, requirements=["C", "W"]).view(f"i{array.itemsize}")).view(dtype)


def to_numpy(tensor: torch.Tensor, element_type: int | None = None) -> np.ndarray:
    """Return the tensor's values as an array, converted to `element_type` if that is given."""
    if element_type is None:
        element_type = next(kind for kind, dtype in DTYPES.items() if dtype == tensor.dtype)
    bits = signed_view(tensor.detach().to("cpu", STORAGE_DTYPES[element_type]).contiguous()).numpy()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    return bits.astype(dtype) if element_type in NARROW_RANGES else bits.view(dtype)


def element_count(proto: TensorProto) -> int:
    if any(size < 0 for size in proto.dims):
        raise OnnxError(f"tensor {proto.name!r} declares the negative shape {list(proto.dims)}")
    return math.prod(proto.dims)


def decode(proto: TensorProto) -> np.ndarray:
    """Return the values that a proto holds inline."""
    if proto.data_type not in STORAGE_DTYPES:
        torch_dtype(proto.data_type)
    element_count(proto)
    try:
        return onnx.numpy_helper.to_array(proto)
    except (ValueError, TypeError, IndexError) as error:
        raise OnnxError(
            f"tensor {proto.name!r} declares {type_name(proto.data_type)} of shape {list(proto.dims)}, "
            f"which is not the size of its data: {first_line(error)}"
        ) from error
