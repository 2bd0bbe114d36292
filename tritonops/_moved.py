"""A pickle names a function or a class by the module that defined it. These held public ones in version 0.1.0."""

import sys
import types
from typing import Any

_FORMER_HOMES = (
    "autograd._batch_norm_ops",
    "autograd._convolution_ops",
    "autograd._epilogue",
    "autograd._generated",
    "autograd._local_response",
    "autograd._pooling_ops",
    "autograd._softmax",
    "kernels.tuner",
    "runtime.modes",
)


def forward_former_homes(*packages: types.ModuleType) -> None:
    """Let each former home give the public names of `packages`."""

    def find(name: str) -> Any:
        for package in packages:
            if name in (*package.__all__, *vars(package)) and not name.startswith("_"):
                return getattr(package, name)
        raise AttributeError(name)

    for home in (f"tritonops.{name}" for name in _FORMER_HOMES):
        vars(sys.modules.setdefault(home, types.ModuleType(home)))["__getattr__"] = find
