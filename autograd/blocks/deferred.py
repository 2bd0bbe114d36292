"""Results that are left unfinished, so that the kernel which reads them can take the last step on its way.

The fusion pass allows each kind with a flag, and the call that has the flag decides whether to use it.

| Flag             | Kind           | What is left                        | Who can do that on its way            |
|------------------|----------------|-------------------------------------|---------------------------------------|
| `defer_backward` | `Producer`     | its backward                        | a convolution, or for a bias a norm   |
| `defer_backward` | `Shared`       | to hand a second value on           | a convolution                         |
| `defer_norm`     | `DeferredNorm` | a batch norm by known statistics    | a block that adds it, or a max pool   |
| `squeezed`       | `DeferredNorm` | the same                            | `squeeze_map`                         |
| `squeezed`       | `Squeezed`     | nothing, but its means are known    | `squeeze_map`                         |
| `defer_gate`     | `Gated`        | a factor for each image and channel | a convolution                         |

Each is a named tuple, so that it can pass from one stage of replay to the next, and its `result()` takes the step
apart. A consumer names the kinds that it knows, and has any other `finished`.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tritonops.autograd.batch_normalization.ops import BatchNormOp
from tritonops.kernels.arguments import NormArguments


def finished(value: Any, but: type | tuple[type, ...] = ()) -> Any:
    """Return the tensor that a value stands for, or the value itself if it is finished or of one of these kinds."""
    while isinstance(value, tuple) and hasattr(value, "result") and not isinstance(value, but):
        value = value.result()
    return value


class DeferredNorm(NormArguments):
    """A batch norm in training whose `stats` are known, and whose running statistics have moved already."""

    def result(self) -> Tensor:
        return BatchNormOp(self).run()[0]
