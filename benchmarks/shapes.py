"""The convolutions of shapes.csv, which come from real networks, and their three passes."""

from __future__ import annotations

import csv
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tritonops.geometry import Ints, Window, dense_strides

PASSES = ("fprop", "dgrad", "wgrad")


@dataclasses.dataclass(frozen=True)
class Row:
    family: str
    name: str
    batch: int
    c_in: int
    c_out: int
    size: Ints
    kernel: Ints
    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int = 1
    transposed: bool = False

    @property
    def shapes(self) -> tuple[Ints, Ints, Ints]:
        """Of the input, the weight and the result."""
        window = Window(self.kernel, self.stride, self.dilation, self.padding, self.padding)
        if self.transposed:
            sizes, major, minor = window.transposed_sizes(self.size, [0] * len(self.size)), self.c_in, self.c_out
        else:
            sizes, major, minor = window.output_sizes(self.size), self.c_out, self.c_in
        weight = (major, minor // self.groups, *self.kernel)
        return (self.batch, self.c_in, *self.size), weight, (self.batch, self.c_out, *sizes)

    @property
    def flops(self) -> int:
        """Of any one pass."""
        x, weight, y = self.shapes
        return 2 * self.batch * math.prod(weight) * math.prod((x if self.transposed else y)[2:])

    def bytes(self, dtype: torch.dtype) -> int:
        return sum(map(math.prod, self.shapes)) * dtype.itemsize

    def tensors(self, dtype: torch.dtype, channels_last: bool, device: str = "cpu") -> list[torch.Tensor]:
        """The input, the weight and the result's gradient, with no values yet."""
        return [
            torch.empty_strided(shape, dense_strides(shape, channels_last), dtype=dtype, device=device)
            for shape in self.shapes
        ]

    def convolve(self, library: ModuleType, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """`library` is tritonops or torch.nn.functional."""
        name = "conv_transpose" if self.transposed else "conv"
        # The form for any rank keeps a 1-D result channels-last.
        function = getattr(library, name, None) or getattr(library, f"{name}{len(self.size)}d")
        return function(x, weight, None, self.stride, self.padding, dilation=self.dilation, groups=self.groups)

    def prepare(self, library: ModuleType, which: str, tensors: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
        """A function that runs one pass and nothing else."""
        x, weight, grad = (tensor.detach() for tensor in tensors)
        if which == "fprop":
            return lambda: self.convolve(library, x, weight)
        wanted = (x if which == "dgrad" else weight).requires_grad_()
        y = self.convolve(library, x, weight)
        return lambda: torch.autograd.grad(y, wanted, grad, retain_graph=True)[0]


def _field(name: str, text: str) -> Any:
    if name in ("family", "name"):
        return text
    if name in ("size", "kernel", "stride", "padding", "dilation"):
        return tuple(map(int, text.split("x")))
    return text == "1" if name == "transposed" else int(text)


def load_rows(match: str = "") -> list[Row]:
    """The rows whose name contains `match`, or whose family is `match`."""
    with Path(__file__).with_name("shapes.csv").open() as file:
        rows = [Row(**{name: _field(name, text) for name, text in line.items()}) for line in csv.DictReader(file)]
    return [row for row in rows if row.family == match] or [row for row in rows if match in row.name]
