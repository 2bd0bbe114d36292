"""Rounding operands to TF32, as cuDNN does. The tensor cores only truncate, and that bias adds up over layers.

An operand is rounded at the first of these that it meets: a repack, a TMA load, or a loop that loads through pointers.
"""

from __future__ import annotations

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

TMA_ROUNDS = hasattr(TensorDescriptor, "round_f32_to_tf32")  # not in Triton 3.6


@triton.jit
def round_to_tf32(values: tl.tensor, ROUND: tl.constexpr) -> tl.tensor:
    if ROUND:
        values = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [values], tl.float32, True, 1)
    return values


@triton.jit
def rounding_dot(
    left: tl.tensor,
    right: tl.tensor,
    acc: tl.tensor,
    ROUND: tl.constexpr,
    PRECISION: tl.constexpr,
    PIN: tl.constexpr = False,
) -> tl.tensor:
    """acc + left @ right. ROUND says for each operand whether to round it first.

    PIN is for a left operand that may run along K, on a target that takes inline PTX.
    """
    left, right = round_to_tf32(left, ROUND[0]), round_to_tf32(right, ROUND[1])
    acc = tl.dot(left, right, acc, input_precision=PRECISION, out_dtype=acc.dtype)
    # A rounded left operand is in registers, and using the result makes Hopper wait before it overwrites them.
    # On CUDA cores it keeps LLVM from regrouping the multiply-adds, which costs up to 100 registers on Triton 3.6.
    if ROUND[0] or (PIN and PRECISION == "ieee" and left.dtype == tl.float32):
        acc = tl.inline_asm_elementwise("", "=r,0", [acc], tl.float32, True, 1)
    return acc
