"""Opens saved programs that name the op `norm_prelu`, which the norms' own ops have replaced."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.autograd.batch_normalization.ops import BatchNormOp
from tritonops.autograd.normalization.ops import GroupNormOp
from tritonops.kernels.arguments import Activation, NormArguments

_LIBRARY = torch.library.Library("tritonops", "FRAGMENT")
_LIBRARY.define(
    "norm_prelu(Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, Tensor slopes, Tensor? stats, "
    "SymInt groups, float eps, bool channels_last) -> (Tensor, Tensor?)"
)


def _norm_prelu(*arguments: Any) -> Any:
    input, weight, bias, residual, slopes, stats, groups, eps, channels_last = arguments
    prelu = Activation("leaky_relu", 0.0, slopes)
    if groups:
        return GroupNormOp(input, weight, bias, groups, eps, prelu, channels_last).run()
    return BatchNormOp(NormArguments(input, weight, bias, residual, stats, None, None, eps, prelu)).run()


_LIBRARY.impl("norm_prelu", _norm_prelu, "CompositeImplicitAutograd")
