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
    mask: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor
) -> tl.tuple:
    """Pointers to the bytes of a tile with these offsets, and which of them exist."""
    first = tl.min(tl.where(column_mask, columns, 2**30).reshape(columns.shape[0] // 8, 8), 1)
    return mask + ((rows >> 3)[:, None] + (first >> 3)[None, :]), row_mask[:, None] & (first < 2**30)[None, :]


@triton.jit
def store_relu_mask(
    mask: tl.tensor, y: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor
) -> None:
    passes = tl.where(y <= 0, 0, 1).reshape(y.shape[0], y.shape[1] // 8, 8)  # NaN passes, as in `times_derivative`
    pointers, exists = _bytes(mask, rows, row_mask, columns, column_mask)
    tl.store(pointers, tl.sum(passes << tl.arange(0, 8), 2).to(tl.uint8), exists)


@triton.jit
def load_relu_mask(
    mask: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, column_mask: tl.tensor
) -> tl.tensor:
    """True where the gradient passes."""
    pointers, exists = _bytes(mask, rows, row_mask, columns, column_mask)
    bits = tl.load(pointers, exists, other=0).to(tl.int32)[:, :, None] & (1 << tl.arange(0, 8))
    return bits.reshape(rows.shape[0], columns.shape[0]) != 0
