"""A layer's weights as its kernels want them: in autocast's dtype, and a filter channels-last."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.autograd.common.arguments import FLOAT_DTYPES, dtype_under_autocast, empty
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names
from tritonops.kernels.gemm import cast as kernels
from tritonops.replay.freezing import converted_once
from tritonops.runtime import Target, target_for
from tritonops.runtime.routes import is_plain_call

Tensor = torch.Tensor


class _CastOp(Operator, name="cast"):
    """A dense tensor in `dtype`. With `channels_last` it must be contiguous, and the result has that layout."""

    input: Tensor
    dtype: torch.dtype
    channels_last: bool

    def outputs(self) -> Tensor:
        x = self.input
        return empty(x, x.shape, True, self.dtype) if self.channels_last else torch.empty_like(x, dtype=self.dtype)

    def kernels(self, target: Target, y: Tensor) -> None:
        kernels.cast(target, y, self.input, self.dtype, self.channels_last)

    def reference(self) -> Tensor:
        return self.input.to(self.dtype)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.dtype = self.input.dtype

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {"input": _converted(grad, ctx.dtype, False)}


def _converted(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    if not (is_plain_call((tensor,)) and target_for(tensor) and 0 < tensor.numel() < 2**30):
        return tensor.to(dtype)
    channels_last = channels_last and tensor.is_contiguous()
    if dtype == tensor.dtype and not channels_last:
        return tensor
    is_dense = tensor.is_contiguous() or (tensor.ndim > 1 and tensor.movedim(1, -1).is_contiguous())
    return _CastOp(tensor, dtype, channels_last).run() if is_dense else tensor.to(dtype)


def prepared(weight: Any, is_dense_filter: bool = False) -> Any:
    """Cast `weight` as autocast would. A tape merges these launches, or with `freeze` runs them only once."""
    if not isinstance(weight, Tensor) or weight.dtype not in FLOAT_DTYPES:
        return weight
    dtype = dtype_under_autocast(weight)
    # The convolution repacks other filters itself: to pad their channels, or to round float32 to TF32.
    transposes = is_dense_filter and dtype != torch.float32 and weight.shape[2:].numel() > 1 and not weight.shape[1] % 8
    return converted_once(_converted, weight, dtype, transposes) if transposes or dtype != weight.dtype else weight
