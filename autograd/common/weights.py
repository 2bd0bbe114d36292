"""A layer's weights as its kernels want them: in autocast's dtype, and a filter channels-last."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.autograd.common.arguments import FLOAT_DTYPES, dtype_under_autocast, empty
from tritonops.autograd.common.operator import Operator, is_plain_call, register
from tritonops.kernels.gemm import cast as kernels
from tritonops.runtime import target_for

Tensor = torch.Tensor


class Cast(Operator):
    """A dense tensor in `dtype`. With `channels_last` it must be contiguous, and the result has that layout."""

    schema = "cast(Tensor input, ScalarType dtype, bool channels_last) -> Tensor"
    kernels = staticmethod(kernels.cast)

    @staticmethod
    def outputs(input: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
        return empty(input, input.shape, True, dtype) if channels_last else torch.empty_like(input, dtype=dtype)

    @staticmethod
    def reference(input: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
        return input.to(dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.dtype = inputs[0].dtype

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return _converted(grads[0], ctx.dtype, False), None, None


_cast = register(Cast)


def _converted(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    if not (is_plain_call((tensor,)) and target_for(tensor) and 0 < tensor.numel() < 2**30):
        return tensor.to(dtype)
    channels_last = channels_last and tensor.is_contiguous()
    if dtype == tensor.dtype and not channels_last:
        return tensor
    is_dense = tensor.is_contiguous() or (tensor.ndim > 1 and tensor.movedim(1, -1).is_contiguous())
    return _cast(tensor, dtype, channels_last) if is_dense else tensor.to(dtype)


def prepared(weight: Any, is_dense_filter: bool = False) -> Any:
    """What autocast would make of `weight`. A tape merges these launches, or with `freeze` runs them only once."""
    if not isinstance(weight, Tensor) or weight.dtype not in FLOAT_DTYPES:
        return weight
    dtype = dtype_under_autocast(weight)
    # The convolution repacks other filters itself: to pad their channels, or to round float32 to TF32.
    transposes = is_dense_filter and dtype != torch.float32 and weight.shape[2:].numel() > 1 and not weight.shape[1] % 8
    return _converted(weight, dtype, transposes) if transposes or dtype != weight.dtype else weight
