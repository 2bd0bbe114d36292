"""ReLU's derivative as one bit for each value, so that backward need not read the whole result.

The mask of a dense channels-last tensor is (elements / 8) bytes. Bit i of byte j is for the element at offset 8j + i.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonops.geometry import dense_strides


def can_mask(tensor: torch.Tensor) -> bool:
    """Whether each byte holds channels of one pixel."""
    return tensor.ndim > 2 and tensor.shape[1] % 8 == 0 and tensor.stride() == dense_strides(tensor.shape, True)


@triton.jit
def _bytes(
    rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor, RUN: tl.constexpr = 1
) -> tl.tuple:
    """The offsets of a tile's bytes, from those of its elements, and which exist. They come in aligned runs of RUN."""
    # The lowest bit carries the mask, so that one reduction gives both.
    first = tl.min((2 * columns + column_mask).reshape(columns.shape[0] // 8, 8), 1)
    offsets, exists = (rows >> 3)[:, None] + (first >> 4)[None, :], row_mask[:, None] & (first % 2 == 1)[None, :]
    if RUN > 1 and columns.shape[0] >= 8 * RUN:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, (1, RUN)), (1, RUN))
        exists = tl.max_constancy(exists, (1, RUN))
    return offsets, exists


@triton.jit
def store_relu_mask(
    mask: tl.tensor, y: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor
) -> None:
    passes = tl.where(y <= 0, 0, 1).reshape(y.shape[0], y.shape[1] // 8, 8)  # NaN passes, as in ReLU's derivative
    offsets, exists = _bytes(rows, row_mask, columns, column_mask)
    tl.store(mask + offsets, tl.sum(passes << tl.arange(0, 8), 2).to(tl.uint8), exists)


@triton.jit
def load_relu_mask(
    mask: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """True where the gradient passes."""
    offsets, exists = _bytes(rows, row_mask, columns, column_mask, RUN)
    bits = tl.load(mask + offsets, exists, other=0).to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8))
    return bits.reshape(rows.shape[0], columns.shape[0]) != 0
