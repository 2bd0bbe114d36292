"""Triton kernels for convolutional networks, as PyTorch ops with autograd."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tritonops import autograd, nn
from tritonops._moved import forward_former_homes as _forward_former_homes
from tritonops.autograd.activations import gelu, hardswish, leaky_relu, prelu, relu, relu6, sigmoid, silu, tanh
from tritonops.autograd.batch_normalization import batch_norm, shift_batch_norm
from tritonops.autograd.convolution import (
    conv,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from tritonops.autograd.elementwise import (
    add,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    clamp,
    div,
    eq,
    fmod,
    ge,
    gt,
    le,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    pow,
    remainder,
    sub,
    where,
)
from tritonops.autograd.fused import fuse
from tritonops.autograd.interpolation import interpolate
from tritonops.autograd.matmuls import linear, matmul
from tritonops.autograd.normalization import (
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    log_softmax,
    softmax,
)
from tritonops.autograd.pooling import (
    adaptive_avg_pool,
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    global_avg_pool,
    global_lp_pool,
    global_max_pool,
    lp_pool,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    max_pool,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from tritonops.autograd.randomness import binarize, dropout, dropout_mask, normal, stochastic_round, uniform
from tritonops.autograd.shapes import cat, reshape
from tritonops.codegen.builder import FusionError
from tritonops.errors import ArgumentError, SanitizerError
from tritonops.kernels.gemm.tuner import tune
from tritonops.offline.modes import dry_run, interpret
from tritonops.runtime import Launch, record

if TYPE_CHECKING:
    from tritonops import onnx_import as onnx_import
    from tritonops.bench.benchmarking import benchmark
    from tritonops.fusion.backend import compile_backend
    from tritonops.fusion.explaining import explain
    from tritonops.fusion.optimized import optimize, unoptimize
    from tritonops.fusion.warming import warm_up

__all__ = [
    "ArgumentError",
    "FusionError",
    "Launch",
    "SanitizerError",
    "adaptive_avg_pool",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "add",
    "autograd",
    "avg_pool",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "benchmark",
    "binarize",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cat",
    "clamp",
    "compile_backend",
    "conv",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "div",
    "dropout",
    "dropout_mask",
    "dry_run",
    "eq",
    "explain",
    "fmod",
    "fuse",
    "ge",
    "gelu",
    "global_avg_pool",
    "global_lp_pool",
    "global_max_pool",
    "group_norm",
    "gt",
    "hardswish",
    "instance_norm",
    "interpolate",
    "interpret",
    "layer_norm",
    "le",
    "leaky_relu",
    "linear",
    "local_response_norm",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lp_pool",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "lt",
    "matmul",
    "max_pool",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "maximum",
    "minimum",
    "mul",
    "ne",
    "nn",
    "normal",
    "optimize",
    "pow",
    "prelu",
    "record",
    "relu",
    "relu6",
    "remainder",
    "reshape",
    "shift_batch_norm",
    "sigmoid",
    "silu",
    "softmax",
    "stochastic_round",
    "sub",
    "tanh",
    "tune",
    "uniform",
    "unoptimize",
    "warm_up",
    "where",
]
__version__ = "0.1.0"

_forward_former_homes(sys.modules[__name__], autograd)

_ON_FIRST_USE = {
    "benchmark": "bench.benchmarking",
    "compile_backend": "fusion.backend",
    "explain": "fusion.explaining",
    "optimize": "fusion.optimized",
    "unoptimize": "fusion.optimized",
    "warm_up": "fusion.warming",
}

if not TYPE_CHECKING:  # or a type checker would take every misspelt name for Any

    def __getattr__(name: str) -> Any:
        """What registers no op is imported on first use, to keep `import tritonops` quick."""
        if name == "onnx_import":
            return importlib.import_module("tritonops.onnx_import")
        if name in _ON_FIRST_USE:
            return getattr(importlib.import_module(f"tritonops.{_ON_FIRST_USE[name]}"), name)
        raise AttributeError(f"module 'tritonops' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "onnx_import"})
