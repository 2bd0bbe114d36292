"""ONNX models as trainable torch modules that run on the tritonops kernels."""

from tritonops.onnx_import import backend
from tritonops.onnx_import.errors import InputError, OnnxError, UnsupportedError
from tritonops.onnx_import.module import OnnxModule, list_weights, load
from tritonops.onnx_import.registry import register
from tritonops.onnx_import.saving import save
from tritonops.onnx_import.weights import Weight

__all__ = [
    "InputError",
    "OnnxError",
    "OnnxModule",
    "UnsupportedError",
    "Weight",
    "backend",
    "list_weights",
    "load",
    "register",
    "save",
]
