"""A pickle names a function or a class by the module that defined it. These have held public ones."""

import sys
import types
from typing import Any

_FORMER_HOMES = (
    *("autograd._batch_norm_ops", "autograd._convolution_ops", "autograd._epilogue", "autograd._generated"),
    *("autograd._local_response", "autograd._pooling_ops", "autograd._softmax", "kernels.tuner", "runtime.modes"),
    *("autograd.matmuls", "autograd.normalization", "autograd.shapes", "autograd.interpolation"),
    *("autograd.batch_normalization.ops", "autograd.common.generated", "autograd.convolution.ops", "autograd.epilogue"),
    *("autograd.normalization.local_response", "autograd.normalization.ops", "autograd.normalization.softmaxes"),
    "autograd.pooling.ops",
)


def forward_former_homes(*packages: types.ModuleType) -> None:
    """Let each former home give the public names of `packages`."""

    def find(name: str) -> Any:
        for package in packages:
            if not name.startswith("_") and hasattr(package, name):
                return getattr(package, name)
        raise AttributeError(name)

    for home in (f"tritonops.{name}" for name in _FORMER_HOMES):
        vars(sys.modules.setdefault(home, types.ModuleType(home)))["__getattr__"] = find
