"""One convolution and its three passes, as cases."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType

import torch
import torch.nn.functional as F

import tritonops
from tritonops.bench.cases import Case, Maker, Workload
from tritonops.errors import ArgumentError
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
        """The shapes of the input, the weight and the result."""
        window = Window(self.kernel, self.stride, self.dilation, self.padding, self.padding)
        if self.transposed:
            sizes, major, minor = window.transposed_sizes(self.size, [0] * len(self.size)), self.c_in, self.c_out
        else:
            sizes, major, minor = window.output_sizes(self.size), self.c_out, self.c_in
        weight = (major, minor // self.groups, *self.kernel)
        return (self.batch, self.c_in, *self.size), weight, (self.batch, self.c_out, *sizes)

    @property
    def flops(self) -> int:
        """The useful operations of any one pass."""
        x, weight, y = self.shapes
        return 2 * self.batch * math.prod(weight) * math.prod((x if self.transposed else y)[2:])

    def bytes(self, dtype: torch.dtype) -> int:
        return sum(map(math.prod, self.shapes)) * dtype.itemsize

    def tensors(self, dtype: torch.dtype, channels_last: bool, device: str = "cpu") -> list[torch.Tensor]:
        """Return the input, the weight and the result's gradient, with no values yet."""
        return [
            torch.empty_strided(shape, dense_strides(shape, channels_last), dtype=dtype, device=device)
            for shape in self.shapes
        ]

    def convolve(self, library: ModuleType, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Run the forward pass with `library`, which is tritonops or torch.nn.functional."""
        name = "conv_transpose" if self.transposed else "conv"
        # The form for any rank keeps a 1-D result channels-last.
        function = getattr(library, name, None) or getattr(library, f"{name}{len(self.size)}d")
        return function(x, weight, None, self.stride, self.padding, dilation=self.dilation, groups=self.groups)

    def prepare(self, library: ModuleType, which: str, tensors: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
        """Return a function that runs one pass and nothing else."""
        x, weight, grad = (tensor.detach() for tensor in tensors)
        if which == "fprop":
            return lambda: self.convolve(library, x, weight)
        wanted = (x if which == "dgrad" else weight).requires_grad_()
        y = self.convolve(library, x, weight)
        return lambda: torch.autograd.grad(y, wanted, grad, retain_graph=True)[0]

    def case(self, which: str, dtype: str, layout: str) -> Case:
        group = "dense" if self.groups == 1 and not self.transposed else "transposed, grouped and depthwise"
        return Case("convolution", self.name, which, dtype, layout, functools.partial(self._workload, which), group)

    def check(self) -> None:
        if self.c_in % self.groups or self.c_out % self.groups:
            raise ArgumentError(f"{self.groups} groups do not divide {self.c_in} and {self.c_out} channels")
        if min(self.shapes[2]) < 1:
            raise ArgumentError(f"a filter of {self.kernel} leaves no result from an input of {self.size}")

    def _workload(self, which: str, make: Maker) -> Workload:
        self.check()
        x, weight, y = self.shapes
        inputs = make.noise(*x), make.noise(*weight, std=math.prod(weight[1:]) ** -0.5)
        theirs = (
            self._in_two_axes if len(self.size) == 1 and make.channels_last else functools.partial(self.convolve, F)
        )
        # A stride may be longer than the filter, and then only dgrad touches every pixel.
        read = [min(size, count * k) for size, count, k in zip(self.size, y[2:], self.kernel, strict=True)]
        unread = 0 if self.transposed or which == "dgrad" else math.prod(x) - math.prod((*x[:2], *read))
        return Workload(
            functools.partial(self.convolve, tritonops),
            theirs,
            inputs,
            wanted={"fprop": None, "dgrad": [0], "wgrad": [1]}[which],
            times_forward=which == "fprop",
            flops=self.flops,
            bytes=self.bytes(make.dtype) - unread * make.dtype.itemsize,
        )

    def _in_two_axes(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Convolve 1-D input as an image of one row. PyTorch's 1-D form would copy a channels-last input."""
        window = {"stride": (1, *self.stride), "padding": (0, *self.padding), "dilation": (1, *self.dilation)}
        image, filters = (tensor.movedim(1, -1).unsqueeze(1).movedim(-1, 1) for tensor in (x, weight))
        function: Callable[..., torch.Tensor] = F.conv_transpose2d if self.transposed else F.conv2d
        return function(image, filters, groups=self.groups, **window).squeeze(2)
