"""Attention and MultiHeadAttention. Inside, queries, keys and values are (batch, heads, tokens, head size)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from tritonops.onnx_import.building.body import Body, rank_of
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.registry import define

_END = [np.iinfo(np.int64).max]


def _heads_first(g: Body, x: Value) -> Value:
    return g.Transpose(x, perm=[0, 2, 1, 3])


def _into_heads(g: Body, x: Value, heads: int) -> Value:
    return _heads_first(g, g.Reshape(x, [0, 0, heads, -1]))


def _positions(g: Body, x: Value) -> Value:
    return g.Range(0, g.Squeeze(g.size(x, 2)), 1)


def _is_masked(g: Body, mask: Value, keys: Value, batch: int | None) -> Value:
    """Return which keys are masked, in a shape that broadcasts to the scores'.

    A vector has each sequence's end, and may go on with their starts.
    """
    rank = rank_of(mask, "the mask")
    if rank not in (1, 2, 3):
        raise OnnxError(f"a mask with {rank} axes is not supported")
    wide = g.Cast(mask, to=TensorProto.INT64)
    if rank > 1:
        return g.Unsqueeze(g.LessOrEqual(wide, 0), [1, 2] if rank == 2 else [1])
    positions, count = _positions(g, keys), g.size(keys, 0)
    if batch is not None and mask.sizes == (batch,):
        return g.GreaterOrEqual(positions, g.Unsqueeze(wide, [1, 2, 3]))
    # Starts that are left out are 0. A longer vector asks for a negative number of them, which raises.
    missing = g.ConstantOfShape(
        g.Sub(g.Mul(count, 2), g.size(mask, 0)), value=numpy_helper.from_array(np.zeros(1, np.int64))
    )
    ends, starts = g.Split(g.Unsqueeze(g.Concat(wide, missing, axis=0), [1, 2, 3]), num_outputs=2, outputs=2)
    return g.Or(g.GreaterOrEqual(positions, ends), g.Less(positions, starts))


def _attend(
    g: Body,
    x: Value,
    qkv: list[Value],
    past: list[Value],
    mask: Value | None,
    bias: Value | None,
    head_size: int | None,
    *,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value]:
    """Return the result with its heads joined, and the keys and values with their past.

    `x` is the operator's first input.
    """
    q, k, v = qkv
    if past:
        k, v = (g.Concat(old, new, axis=2) for old, new in zip(past, (k, v), strict=True))
    # Scaling the queries first keeps float16 scores in range.
    if scale or head_size:
        scaled = g.times(q, scale or 1 / math.sqrt(head_size or 1))
    else:
        scaled = g.Div(q, g.Sqrt(g.CastLike(g.size(q, 3), q)))
    scores = g.plus(g.MatMul(scaled, g.Transpose(k, perm=[0, 1, 3, 2])), bias)
    if mask is not None:
        is_masked = _is_masked(g, mask, k, x.sizes[0] if x.sizes else None)
        scores = g.Add(scores, g.Where(is_masked, g.like(mask_filter_value, q), g.like(0, q)))
    if unidirectional:
        own = g.Unsqueeze(g.plus(_positions(g, q), g.size(past[0], 2) if past else None), [1])
        scores = g.Where(g.Greater(_positions(g, k), own), g.like(-math.inf, q), scores)
    return g.Reshape(_heads_first(g, g.MatMul(g.Softmax(scores), v)), [0, 0, -1]), k, v


def _head_size(width: int | None, heads: int) -> int | None:
    if heads < 1 or (width or 0) % heads:
        raise OnnxError(f"num_heads={heads} does not divide the {width or ''} features of the queries")
    return width and width // heads


def self_attention(
    g: Body,
    x: Value,
    weights: Value,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    **options: Any,
) -> tuple[Value, Value]:
    """Write self-attention. `projected` is `x` times `weights`: the queries, keys and values side by side."""
    if options.pop("do_rotary", 0) or options.pop("past_present_share_buffer", 0):
        raise OnnxError("do_rotary and past_present_share_buffer are not supported")
    options.pop("rotary_embedding_dim", None)
    width: int | None
    if qkv_hidden_sizes:
        parts, width = g.Split(projected, qkv_hidden_sizes, axis=2, outputs=3), qkv_hidden_sizes[0]
    else:
        columns = weights.sizes[-1] if weights.sizes else None
        parts, width = g.Split(projected, axis=2, num_outputs=3, outputs=3), columns and columns // 3
    qkv = [_into_heads(g, part, num_heads) for part in parts]
    earlier = [] if past is None else [g.Gather(past, index) for index in (0, 1)]
    y, *present = _attend(g, x, qkv, earlier, mask, bias, _head_size(width, num_heads), **options)
    return y, g.Concat(*(g.Unsqueeze(each, [0]) for each in present), axis=0)


@define("Attention")
def attention(
    g: Body,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    **attributes: Any,
) -> tuple[Value, Value]:
    return self_attention(g, x, weights, g.plus(g.MatMul(x, weights), bias), mask, past, attention_bias, **attributes)


def _unpacked(g: Body, x: Value, count: int) -> list[Value]:
    """Split (batch, tokens, heads, count, head size) into `count` tensors that have their heads first."""
    return [_heads_first(g, g.Gather(x, index, axis=3)) for index in range(count)]


@define("MultiHeadAttention")
def multi_head_attention(
    g: Body,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    **options: Any,
) -> tuple[Value, Value, Value]:
    """Write multi-head attention.

    Keys and values may be packed with the queries or with each other, or be in heads already.
    """
    width = query.sizes[-1] if query.sizes else None
    if value is None and bias is not None:
        raise OnnxError("a bias beside packed keys and values is not supported")
    if key is None:
        qkv, head_size = _unpacked(g, query, 3), width
    else:
        one, head_size = g.size(query, 2), _head_size(width, num_heads)
        bounds = [0], one, g.Mul(one, 2), _END

        def heads(x: Value, index: int) -> Value:
            return _into_heads(g, g.plus(x, bias and g.Slice(bias, *bounds[index : index + 2])), num_heads)

        if value is None:
            qkv = [heads(query, 0), *_unpacked(g, key, 2)]
        elif rank_of(key, "the key") == 4:  # These have had their bias.
            qkv = [heads(query, 0), key, value]
        else:
            qkv = [heads(x, index) for index, x in enumerate((query, key, value))]
    past = [each for each in (past_key, past_value) if each is not None]
    return _attend(g, query, qkv, past, mask, attention_bias, head_size, **options)
