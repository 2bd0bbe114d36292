"""Each op as a torch.autograd.Function, whose `apply` takes the arguments of its schema by position."""

from typing import Any

import torch

from tritonops.autograd import norm_prelu as norm_prelu
from tritonops.autograd.common.operator import FUNCTIONS

# These are not public, and neither is an op whose name begins with an underscore. Old pickles may still name them.
_INTERNAL = (
    *("BatchNormBackward", "Border", "ConvolutionGroupStats", "ConvolutionNorm", "ConvolutionWgrad"),
    *("ConvolutionWgradAs", "DgradWithDact", "EpilogueBackward", "GroupNormFromStats", "UpdateRunningStats"),
)


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted(name for name in FUNCTIONS if not name.startswith("_") and name not in _INTERNAL)
    if name not in FUNCTIONS:
        raise AttributeError(f"module 'tritonops.autograd' has no attribute {name!r}")
    # Dynamo cannot trace how a Function keeps its records, and need not. This imports Dynamo, so it waits for a use.
    globals()[name] = torch.compiler.allow_in_graph(FUNCTIONS[name])
    return FUNCTIONS[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
