"""The filter by which one transposed convolution does nearest upsampling and a convolution."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.autograd.common.arguments import dtype_under_autocast, empty, is_channels_last
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names
from tritonops.geometry import Ints
from tritonops.reference.batch_normalization import widened
from tritonops.runtime import Target


class _SpreadFilterOp(Operator, name="spread_filter"):
    """A filter transposed, flipped and summed over runs of taps, so that it has these `taps`.

    With more taps than before it is the transposed convolution's filter. With fewer it is the adjoint of that map.
    """

    input: Tensor
    taps: Ints
    dtype: torch.dtype
    channels_last: bool

    def outputs(self) -> Tensor:
        x = self.input
        return empty(x, (x.shape[1], x.shape[0], *self.taps), self.channels_last, self.dtype)

    def kernels(self, target: Target, y: Tensor) -> None:
        from tritonops.kernels.conv.spread import spread_filter

        spread_filter(target, y, self.input)

    def reference(self) -> Tensor:
        y = widened(self.input).transpose(0, 1)
        for axis, taps in enumerate(self.taps, 2):
            extra = taps - self.input.shape[axis]
            line = F.pad(y.flip(axis).movedim(axis, -1), (max(extra, 0),) * 2)
            runs = torch.stack([line[..., first : first + taps] for first in range(abs(extra) + 1)])
            y = runs.sum(0).movedim(-1, axis)
        return y.to(self.dtype)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.back = tuple(self.input.shape[2:]), self.input.dtype, is_channels_last(self.input)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: Tensor) -> Gradients:
        return {"input": _SpreadFilterOp(grad, *ctx.back).run()}


def spread_filter(weight: Tensor, factors: Ints) -> Tensor:
    """Return the filter whose transposed convolution, with the `factors` as its stride, upsamples and applies `weight`.

    Its padding is the number of taps less one, less the padding of `weight`. It is cast as autocast would cast it.
    """
    taps = tuple([size + factor - 1 for size, factor in zip(weight.shape[2:], factors, strict=True)])
    op = _SpreadFilterOp(weight, taps, dtype_under_autocast(weight), True)
    return op.reference() if is_onnx_export() else op.run()
