"""Matmul with the epilogue, in plain PyTorch."""

from __future__ import annotations

from typing import Any

import torch

from tritonops.kernels.arguments import Epilogue
from tritonops.reference.epilogue import finish


def matmul(a: torch.Tensor, b: torch.Tensor, epilogue: Epilogue) -> tuple[Any, ...]:
    if a.dtype in (torch.uint16, torch.uint32, torch.uint64):  # ATen has none of these; the low bits are the same
        a, b = a.long(), b.long()
        bias, residual = (None if tensor is None else tensor.long() for tensor in (epilogue.bias, epilogue.residual))
        epilogue = epilogue._replace(bias=bias, residual=residual)
    return finish(a @ b, -1, epilogue)
