"""One function for each operator, in files by family. Importing this package registers them."""

from tritonops.onnx_import.handlers import (  # noqa: F401
    activations,
    arithmetic,
    casts,
    control,
    convolution,
    creation,
    indexing,
    linear,
    microsoft,
    modes,
    normalization,
    pooling,
    quantization,
    recurrent,
    reduction,
    resize,
    sequences,
    shapes,
    signal,
    vision,
)
