"""ONNX models as trainable torch modules that run on the tritonops kernels.

`load` goes through the packages in this order. `files` reads and checks the graph, `weights` picks the tensors to hold,
and `layers` finds the nodes that own them. `building` then calls one of the `handlers` for each node, with `batching`
following a free batch size, and makes a torch.fx program, which `module` runs. `saving` writes the file back.
"""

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
