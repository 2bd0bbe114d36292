"""Triton kernels for convolutional networks, as PyTorch ops with autograd."""

import importlib
from types import ModuleType

from tritonops.autograd import *  # noqa: F403
from tritonops.errors import ArgumentError, SanitizerError
from tritonops.runtime import Launch, dry_run, interpret, record

__all__ = ["ArgumentError", "Launch", "SanitizerError", "dry_run", "interpret", "record"]
__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    if name == "onnx_import":  # on first use, because importing onnx is slow
        return importlib.import_module("tritonops.onnx_import")
    raise AttributeError(f"module 'tritonops' has no attribute {name!r}")
