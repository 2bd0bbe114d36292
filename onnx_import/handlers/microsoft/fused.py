"""Convolutions and GEMMs with their activations, the GELUs, and the layer norms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from onnx import TensorProto

from tritonops.onnx_import.building.body import Body, rank_of
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.registry import define

# Each activation, and its parameters in the order of FusedConv's list.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def _activated(g: Body, x: Value, activation: str | None, parameters: dict[str, Any]) -> Value:
    if not activation:
        return x
    if activation not in _ACTIVATIONS:
        raise OnnxError(f"the activation {activation!r} is not supported")
    if activation == "Clip":
        return g.Clip(x, *(g.like(bound, x) for bound in parameters.values() if bound is not None))
    return g.node(activation, x, **parameters)


@define("FusedConv")
def fused_conv(
    g: Body,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str | None = None,
    activation_params: list[float] | None = None,
    **window: Any,
) -> Value:
    names, given = _ACTIVATIONS.get(activation or "", ()), activation_params or []
    if activation in _ACTIVATIONS and len(given) != len(names):
        raise OnnxError(f"{activation} takes {len(names)} activation_params, got {given}")
    y = g.plus(g.Conv(x, weight, bias, **window), residual)
    return _activated(g, y, activation, dict(zip(names, given, strict=False)))


@define("FusedGemm")
def fused_gemm(
    g: Body,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **gemm: Any,
) -> Value:
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(g, g.Gemm(a, b, c, **gemm), activation, parameters)


def _transposed(g: Body, x: Value, name: str, matrix: int, batch: int) -> Value:
    """Transpose a factor as the node's attributes ask.

    With `batch`, the first axis holds the matrices' rows, and the batch comes after it.
    """
    if not (matrix or batch) or rank_of(x, name) < 2:
        return x
    axes = list(range(rank_of(x, name)))
    *outer, rows, columns = [*axes[1:-1], 0, axes[-1]] if batch else axes
    return g.Transpose(x, perm=[*outer, columns, rows] if matrix else [*outer, rows, columns])


@define("FusedMatMul")
def fused_matmul(
    g: Body,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    left, right = _transposed(g, a, "A", transA, transBatchA), _transposed(g, b, "B", transB, transBatchB)
    return g.times(g.MatMul(left, right), alpha)


@define("Gelu")
@define("BiasGelu")
def gelu(g: Body, x: Value, bias: Value | None = None) -> Value:
    return g.Gelu(g.plus(x, bias))


@define("FastGelu")
def fast_gelu(g: Body, x: Value, bias: Value | None = None) -> Value:
    return g.Gelu(g.plus(x, bias), approximate="tanh")


@define("QuickGelu")
def quick_gelu(g: Body, x: Value, *, alpha: float = 1.702) -> Value:
    return g.Mul(x, g.Sigmoid(g.times(x, alpha)))


@define("SimplifiedLayerNormalization", domain="")
def simplified_layer_normalization(
    g: Body, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Value:
    return g.RMSNormalization(x, scale, axis=axis, epsilon=epsilon)


@define("SkipLayerNormalization")
def skip_layer_normalization(
    g: Body,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value | None, ...]:
    total = g.Add(g.plus(x, bias), skip)
    return g.LayerNormalization(total, gamma, beta, epsilon=epsilon), None, None, total


@define("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    g: Body, x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    total = g.Add(g.plus(x, bias), skip)
    return g.RMSNormalization(total, gamma, epsilon=epsilon), None, None, total


def embedded(
    g: Body,
    look_up: Callable[[int, Value], Value],
    ids: tuple[Value, Value | None, Value | None],
    norm: tuple[Value, Value],
    mask: Value | None,
    epsilon: float,
) -> tuple[Value, ...]:
    """Return the normalized sum, the sequences' lengths, and the sum.

    Tables 0 to 2 hold words, positions and segments.
    """
    words, positions, segments = ids
    total = g.Add(look_up(0, words), look_up(1, positions or g.Range(0, g.Squeeze(g.size(words, 1)), 1)))
    total = g.plus(total, segments and look_up(2, segments))
    # Without a mask onnxruntime gives lengths of 0.
    kept = g.Less(words, words) if mask is None else g.Equal(mask, g.CastLike(1, mask))
    lengths = g.ReduceSum(g.Cast(kept, to=TensorProto.INT32), [1], keepdims=0)
    return g.LayerNormalization(total, *norm, epsilon=epsilon), lengths, total


@define("EmbedLayerNormalization")
def embed_layer_normalization(
    g: Body,
    words: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Value, ...]:
    def look_up(table: int, ids: Value) -> Value:
        return g.Gather((word_table, position_table, segment_table)[table], ids)

    return embedded(g, look_up, (words, positions, segments), (gamma, beta), mask, epsilon)
