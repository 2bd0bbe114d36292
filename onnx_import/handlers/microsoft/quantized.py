"""Operators on quantized activations. Products are exact in integers; the others dequantize, compute and quantize."""

from __future__ import annotations

import functools
from typing import Any

from onnx import TensorProto

from tritonops.onnx_import.building.body import Body, rank_of
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.handlers.microsoft.attention import self_attention
from tritonops.onnx_import.handlers.microsoft.fused import embedded
from tritonops.onnx_import.registry import define

Maybe = Value | None


@define("QuantizeLinear")
def quantize_linear(g: Body, x: Value, scale: Value, zero: Maybe = None, *, axis: int = 1) -> Value:
    return g.QuantizeLinear(x, scale, zero, axis=axis)


@define("DequantizeLinear")
def dequantize_linear(g: Body, x: Value, scale: Value, zero: Maybe = None, *, axis: int = 1) -> Value:
    return g.DequantizeLinear(x, scale, zero, axis=axis)


def _quantized(g: Body, y: Value, like: Value, scale: Value, zero: Maybe = None) -> Value:
    return g.QuantizeLinear(y, scale, zero, output_dtype=None if zero else like.element_type)


def _in_channels_first(g: Body, op_type: str, x: Value, rank: int, *rest: Maybe, **attributes: Any) -> Value:
    y = g.node(op_type, g.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]), *rest, **attributes)
    return g.Transpose(y, perm=[0, *range(2, rank), 1])


def _of_one(
    op_type: str,
    g: Body,
    x: Value,
    scale: Value,
    zero: Maybe,
    y_scale: Value,
    y_zero: Maybe = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    real = g.DequantizeLinear(x, scale, zero)
    if channels_last:
        y = _in_channels_first(g, op_type, real, rank_of(x, "X"), **attributes)
    elif op_type == "Softmax" and attributes.pop("opset", 13) < 13:  # The axis and those after it count as one.
        y = g.Reshape(g.Softmax(g.Flatten(real, axis=attributes.get("axis", -1))), g.Shape(x))
    else:
        y = g.node(op_type, real, *[attributes.pop("axes")] if "axes" in attributes else [], **attributes)
    return _quantized(g, y, x, y_scale, y_zero)


def _of_two(op_type: str, g: Body, *inputs: Any) -> Value:
    y = g.node(op_type, g.DequantizeLinear(*inputs[:3]), g.DequantizeLinear(*inputs[3:6]))
    return _quantized(g, y, inputs[0], *inputs[6:])


for _name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool", "ReduceMean"):
    define(f"QLinear{_name}")(functools.partial(_of_one, _name))
for _name in ("Add", "Mul"):
    define(f"QLinear{_name}")(functools.partial(_of_two, _name))


@define("QLinearConcat")
def qlinear_concat(g: Body, scale: Value, zero: Value, *parts: Value, axis: int) -> Value:
    real = [g.DequantizeLinear(*parts[start : start + 3]) for start in range(0, len(parts), 3)]
    return g.QuantizeLinear(g.Concat(*real, axis=axis), scale, zero)


@define("QLinearWhere")
def qlinear_where(g: Body, condition: Value, *inputs: Value) -> Value:
    y = g.Where(condition, g.DequantizeLinear(*inputs[:3]), g.DequantizeLinear(*inputs[3:6]))
    return _quantized(g, y, inputs[0], *inputs[6:])


@define("QLinearConv")
def qlinear_conv(g: Body, x: Value, *rest: Value, channels_last: int = 0, **window: Any) -> Value:
    if channels_last:
        return _in_channels_first(g, "QLinearConv", x, rank_of(rest[2], "the weight"), *rest, **window)
    return g.QLinearConv(x, *rest, **window)


@define("NhwcMaxPool")
def nhwc_max_pool(g: Body, x: Value, *, kernel_shape: list[int], **window: Any) -> Value:
    return _in_channels_first(g, "MaxPool", x, len(kernel_shape) + 2, kernel_shape=kernel_shape, **window)


def _rescaled(g: Body, sums: Value, a_scale: Value, b_scale: Value) -> Value:
    """Scale integer sums in float32, since they would overflow float16."""
    sums, left, right = (g.Cast(each, to=TensorProto.FLOAT) for each in (sums, a_scale, b_scale))
    return g.CastLike(g.Mul(sums, g.Mul(left, right)), b_scale)


@define("QGemm")
def qgemm(
    g: Body,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Maybe = None,
    y_scale: Maybe = None,
    y_zero: Maybe = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    sums = g.MatMulInteger(g.Transpose(a) if transA else a, g.Transpose(b) if transB else b, a_zero, b_zero)
    y = _rescaled(g, g.plus(sums, c), g.times(a_scale, alpha), b_scale)
    return y if y_scale is None else _quantized(g, y, a, y_scale, y_zero)


@define("MatMulIntegerToFloat")
def matmul_integer_to_float(
    g: Body,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Maybe = None,
    b_zero: Maybe = None,
    bias: Maybe = None,
) -> Value:
    return g.plus(_rescaled(g, g.MatMulInteger(a, b, a_zero, b_zero), a_scale, b_scale), bias)


@define("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    g: Body, a: Value, b: Value, b_scale: Value, b_zero: Maybe = None, bias: Maybe = None
) -> Value:
    levels, a_scale, a_zero = g.DynamicQuantizeLinear(a, outputs=3)
    return matmul_integer_to_float(g, levels, b, a_scale, b_scale, a_zero, b_zero, bias)


@define("QAttention")
def qattention(
    g: Body,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Maybe = None,
    x_zero: Maybe = None,
    weight_zero: Maybe = None,
    past: Maybe = None,
    **attributes: Any,
) -> tuple[Value, Value]:
    projected = matmul_integer_to_float(g, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(g, x, weights, projected, mask, past, None, **attributes)


@define("QEmbedLayerNormalization")
def qembed_layer_normalization(
    g: Body, words: Value, segments: Maybe, *rest: Any, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """Embed and normalize with quantized tables.

    `rest` holds three tables, gamma and beta; then the mask; then the scales and the zero points of those five.
    """
    levels, mask, scales, zeros = rest[:5], rest[5], rest[6:11], rest[11:]

    def look_up(table: int, ids: Value) -> Value:
        return g.DequantizeLinear(g.Gather(levels[table], ids), scales[table], zeros[table])

    gamma, beta = (g.DequantizeLinear(levels[index], scales[index], zeros[index]) for index in (3, 4))
    return embedded(g, look_up, (words, None, segments), (gamma, beta), mask, epsilon)[:2]


@define("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(g: Body, x: Value, w: Value, r: Value, *rest: Maybe, **attributes: Any) -> tuple[Value, ...]:
    """Write an LSTM whose weights and input are quantized.

    The state stays in floats. onnxruntime quantizes it too, over ranges that depend on its number of threads.
    """
    *others, w_scale, w_zero, r_scale, r_zero = rest

    def real(levels: Value, scale: Maybe, zero: Maybe) -> Value:
        """Dequantize a weight.

        The file's weights are transposed, with a scale for each direction, or for each of its columns.
        """
        levels, zero = (g.CastLike(each, scale) for each in (g.Transpose(levels, perm=[0, 2, 1]), zero))
        return g.Mul(g.Sub(levels, g.Reshape(zero, [0, -1, 1])), g.Reshape(scale, [0, -1, 1]))

    rounded = g.DequantizeLinear(*g.DynamicQuantizeLinear(x, outputs=3))
    return g.LSTM(rounded, real(w, w_scale, w_zero), real(r, r_scale, r_zero), *others, outputs=3, **attributes)
