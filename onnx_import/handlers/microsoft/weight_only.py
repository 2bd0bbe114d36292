"""Weights of 2, 4 or 8 bits with a scale for each block. They stay packed, and are expanded at each call."""

from __future__ import annotations

from typing import Literal

import numpy as np
from onnx import TensorProto

from tritonops.onnx_import.building.body import Body, rank_of
from tritonops.onnx_import.building.values import Value
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.registry import define


def _unpacked(g: Body, packed: Value, rank: int, bits: int) -> Value:
    """Unpack each byte of the last axis into several numbers, its low bits first."""
    if bits == 8:
        return packed
    shifted = g.BitShift(g.Unsqueeze(packed, [rank]), np.arange(0, 8, bits, dtype=np.uint8), direction="RIGHT")
    return g.Reshape(g.BitwiseAnd(shifted, np.uint8(2**bits - 1)), [0] * (rank - 1) + [-1])


@define("MatMulNBits")
def matmul_nbits(
    g: Body,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    """Multiply by a weight that is quantized in blocks.

    `accuracy_level` only allows a runtime to be less exact. `groups` gives each of the K rows a block of its own.
    """
    if min(K, N, block_size) < 1:
        raise OnnxError(f"K, N and block_size must be positive, got {K}, {N} and {block_size}")
    blocks = -(-K // block_size)

    def by_block(parameter: Value) -> Value:
        parameter = g.Reshape(parameter, [N, blocks, 1])
        return parameter if groups is None else g.Gather(parameter, groups, axis=1)

    levels = _unpacked(g, g.Reshape(b, [N, -1]), 2, bits)
    if groups is not None:
        levels = g.Slice(levels, [0], g.Shape(groups), [1])
    levels = g.CastLike(g.Reshape(levels, [N, -1, block_size if groups is None else 1]), scales)
    if zeros is not None and zeros.element_type == TensorProto.UINT8:  # Each row is filled up to a whole byte.
        zeros = g.Slice(_unpacked(g, g.Reshape(zeros, [N, -1]), 2, bits), [0], [blocks], [1])
    zero = g.like(2 ** (bits - 1), scales) if zeros is None else by_block(g.CastLike(zeros, scales))
    weight = g.Slice(g.Reshape(g.Mul(g.Sub(levels, zero), by_block(scales)), [N, -1]), [0], [K], [1])
    return g.plus(g.MatMul(a, g.Transpose(weight)), bias)


@define("GatherBlockQuantized")
def gather_block_quantized(
    g: Body,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Look up rows of a table that has its blocks along the last axis. Only those rows are expanded."""
    rank = rank_of(data, "the table")
    if rank < 2 or gather_axis not in (0, -rank) or quantize_axis not in (-1, rank - 1):
        raise OnnxError("only gathering along the first axis, with blocks along the last, is supported")
    is_packed, result_rank = data.element_type == TensorProto.UINT8, rank + rank_of(indices, "the indices") - 1

    def rows(table: Value) -> Value:
        if is_packed:
            return _unpacked(g, g.Gather(table, indices), result_rank, bits)
        return g.Gather(g.Cast(table, to=TensorProto.INT8), indices)

    scale = g.Gather(scales, indices)
    if zeros is not None:
        zero = g.Slice(rows(zeros), [0], g.size(scales, rank - 1), [-1])
    else:
        zero = g.Expand(np.uint8(2 ** (bits - 1)), g.Shape(scale)) if is_packed else None
    return g.DequantizeLinear(rows(data), scale, zero, axis=-1, block_size=block_size)
