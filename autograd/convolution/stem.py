"""One copy of a stem's input, which does autocast's cast and lies as both fprop and wgrad want it.

Each of them would make such a copy anyway. Backward keeps this one, so the caller may overwrite the input, as in eager.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonops.autograd.common.arguments import dtype_under_autocast, needs_gradient
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.convolution.arguments import ConvCall, ConvLayer, checked
from tritonops.geometry import Ints
from tritonops.kernels.gemm.launches import narrowed_from
from tritonops.runtime import Target, launch, spec_of, target_for
from tritonops.runtime.routes import is_plain_call, is_recorded


class _PaddedCopyOp(Operator, name="padded_copy"):
    """(N, C, ...) as a contiguous (N, sizes..., pitch) in `dtype`. It starts at `before`, and all else is zeros."""

    input: Tensor
    before: Ints
    sizes: Ints
    pitch: int
    dtype: torch.dtype

    def outputs(self) -> Tensor:
        return self.input.new_empty((len(self.input), *self.sizes, self.pitch), dtype=self.dtype)

    def kernels(self, target: Target, y: Tensor) -> None:
        from tritonops.kernels.conv import stem

        launch(stem.plan_copy(target, spec_of(y), spec_of(self.input), tuple(self.before)), y, self.input)

    def reference(self) -> Tensor:
        x = self.input.movedim(1, -1)
        axes = zip((*self.before, 0), (*self.sizes, self.pitch), x.shape[1:], strict=True)
        return F.pad(x, [side for before, new, old in [*axes][::-1] for side in (before, new - old - before)])


def checked_stem(x: Tensor, layer: ConvLayer, channels_last: bool) -> ConvCall | None:
    """Return the call on such a copy, if the layer is a stem in 16 bits whose input needs no gradient."""
    weight = layer.weight
    if not (isinstance(weight, Tensor) and weight.ndim > 2 and weight.shape[1] <= 3 and len(weight) > 16):
        return None
    is_plain = layer.groups == 1 and not layer.transposed and layer.padding_mode == "zeros"
    if not (is_plain and isinstance(x, Tensor) and is_plain_call((x, weight)) and x.ndim == weight.ndim and x.numel()):
        return None
    dtype, target = dtype_under_autocast(x), target_for(x)
    if dtype not in (torch.float16, torch.bfloat16) or not target or is_recorded() or needs_gradient(x):
        return None
    if x.dtype == dtype and not needs_gradient(weight):  # then fprop's own copy is the only one
        return None
    from tritonops.kernels.conv import stem  # on first use, as for every large family of kernels

    call = checked("conv", None, x if x.dtype == dtype else torch.empty_like(x, dtype=dtype), layer, channels_last)
    window = call.geometry.window
    shapes = call.shape, call.weight.shape
    ends, shift, sizes, pitch = stem.layout(target, spec_of(call.input), *shapes, window.per_axis)
    if x.dtype == dtype and pitch == x.shape[1] and x.movedim(1, -1).is_contiguous():
        return call
    if ends != x.shape[2:]:
        x = x[tuple(slice(end) for end in (*x.shape[:2], *ends))]
    copy = _PaddedCopyOp(x.detach(), shift, sizes, pitch, dtype).run()
    window = window._replace(before=tuple(whole - made for whole, made in zip(window.before, shift, strict=True)))
    return call._replace(input=narrowed_from(copy, x.shape[1]), geometry=call.geometry._replace(window=window))
