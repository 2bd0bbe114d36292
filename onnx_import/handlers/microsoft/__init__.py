"""The operators that onnxruntime's optimizers and quantizers write, each defined by standard ones.

So they run on the same kernels, and get the same type inference, fusion and gradients.
"""

from tritonops.onnx_import.handlers.microsoft import attention, fused, quantized, weight_only  # noqa: F401
