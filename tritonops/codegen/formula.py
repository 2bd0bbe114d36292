"""An op's mathematics, before the types of its operands are known."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tritonops.codegen.builder import Builder, Value
from tritonops.codegen.expression import Expression

Signature = tuple[tuple[torch.dtype, int | None], ...]  # the dtype and rank of each operand; a number has no rank


class Formula:
    """A function from values to one value, traced once for each signature."""

    def __init__(self, name: str, function: Callable[..., Value]) -> None:
        self.name, self.function = name, function
        self._expressions: dict[Any, Expression] = {}

    def expression(self, signature: Signature, default_dtype: torch.dtype) -> Expression:
        key = (signature, default_dtype)
        if key not in self._expressions:
            builder = Builder(self.name)
            operands = [
                builder.number(position, dtype) if rank is None else builder.tensor(position, dtype, rank)
                for position, (dtype, rank) in enumerate(signature)
            ]
            self._expressions[key] = builder.finish([self.function(*operands)])
        return self._expressions[key]
