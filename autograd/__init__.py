"""Each op as a torch.autograd.Function, whose `apply` takes the arguments of its schema by position."""

from tritonops.autograd import norm_prelu as norm_prelu
from tritonops.autograd.activations import Gelu, GeluTanh, Hardswish, LeakyRelu, Prelu, Relu, Relu6, Sigmoid, Silu, Tanh
from tritonops.autograd.batch_normalization.ops import BatchNorm
from tritonops.autograd.common.generated import Fused
from tritonops.autograd.convolution.ops import Border as Border
from tritonops.autograd.convolution.ops import Convolution, ConvolutionWgrad
from tritonops.autograd.elementwise import (
    Add,
    BitwiseAnd,
    BitwiseNot,
    BitwiseOr,
    BitwiseXor,
    Clamp,
    ClampMax,
    ClampMin,
    Div,
    Eq,
    FloorDivide,
    Fmod,
    Ge,
    Gt,
    Le,
    LogicalAnd,
    LogicalNot,
    LogicalOr,
    LogicalXor,
    Lt,
    Maximum,
    Minimum,
    Mul,
    Ne,
    Pow,
    Remainder,
    Sub,
    TruncDivide,
    Where,
)
from tritonops.autograd.epilogue import EpilogueBackward as EpilogueBackward
from tritonops.autograd.interpolation import Interpolate
from tritonops.autograd.matmuls import Matmul
from tritonops.autograd.normalization import GroupNorm, LayerNorm
from tritonops.autograd.normalization.local_response import LocalResponseNorm
from tritonops.autograd.normalization.softmaxes import Softmax
from tritonops.autograd.pooling.ops import AvgPool, LpPool, MaxPool
from tritonops.autograd.randomness import (
    Binarize,
    Dropout,
    DropoutMask,
    Normal,
    StochasticBinarize,
    StochasticRoundBfloat16,
    StochasticRoundFloat16,
    Uniform,
)
from tritonops.autograd.shapes import Cat, Reshape

# Border and EpilogueBackward are internal. They are imported only because pickles of version 0.1.0 may name them.
__all__ = [
    "Add",
    "AvgPool",
    "BatchNorm",
    "Binarize",
    "BitwiseAnd",
    "BitwiseNot",
    "BitwiseOr",
    "BitwiseXor",
    "Cat",
    "Clamp",
    "ClampMax",
    "ClampMin",
    "Convolution",
    "ConvolutionWgrad",
    "Div",
    "Dropout",
    "DropoutMask",
    "Eq",
    "FloorDivide",
    "Fmod",
    "Fused",
    "Ge",
    "Gelu",
    "GeluTanh",
    "GroupNorm",
    "Gt",
    "Hardswish",
    "Interpolate",
    "LayerNorm",
    "Le",
    "LeakyRelu",
    "LocalResponseNorm",
    "LogicalAnd",
    "LogicalNot",
    "LogicalOr",
    "LogicalXor",
    "LpPool",
    "Lt",
    "Matmul",
    "MaxPool",
    "Maximum",
    "Minimum",
    "Mul",
    "Ne",
    "Normal",
    "Pow",
    "Prelu",
    "Relu",
    "Relu6",
    "Remainder",
    "Reshape",
    "Sigmoid",
    "Silu",
    "Softmax",
    "StochasticBinarize",
    "StochasticRoundBfloat16",
    "StochasticRoundFloat16",
    "Sub",
    "Tanh",
    "TruncDivide",
    "Uniform",
    "Where",
]
