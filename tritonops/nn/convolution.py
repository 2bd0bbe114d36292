"""Convolution modules. Each rank's is the one for any rank, and a subclass of PyTorch's too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tritonops._torch import ConvBase, ConvTransposeBase
from tritonops.autograd.convolution import conv, conv1d, conv_transpose, conv_transpose1d
from tritonops.errors import ArgumentError
from tritonops.geometry import PADDING_NAMES, Padding, PerAxis, make_window


def _tuples(op: str, rank: int | None, kernel_size: PerAxis, *others: Any) -> list[Any]:
    """Give each argument one entry for each axis, as `torch.nn` does. The name of a padding stays as it is."""
    if rank is None:
        if not isinstance(kernel_size, Sequence) or not kernel_size:
            raise ArgumentError(f"{op}: kernel_size must have one entry for each spatial axis, got {kernel_size!r}")
        rank = len(kernel_size)
    return [
        value if isinstance(value, str) else tuple(value) if isinstance(value, Iterable) else (value,) * rank
        for value in (kernel_size, *others)
    ]


def _stand_in(op: str, padding: Any) -> Any:
    """Return what `torch.nn`'s constructor is shown in place of a padding that it would refuse."""
    if not isinstance(padding, str):
        return padding
    if padding not in PADDING_NAMES:
        raise ArgumentError(f"{op}: a named padding must be one of {PADDING_NAMES}, got {padding!r}")
    return padding if padding == "same" else "valid"


class Conv(ConvBase):
    """A layer for :func:`tritonops.conv`, over as many spatial axes as `kernel_size` has entries."""

    _rank: ClassVar[int | None] = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        op = type(self).__name__
        kernel, step, pads, spacing, no_extra = _tuples(op, self._rank, kernel_size, stride, padding, dilation, 0)
        window = kernel, step, _stand_in(op, pads), spacing
        ConvBase.__init__(
            self, in_channels, out_channels, *window, False, no_extra, groups, bias, padding_mode, device, dtype
        )
        self.padding = pads

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        window = self.stride, self.padding, self.dilation, self.groups
        return conv(input, weight, bias, *window, padding_mode=self.padding_mode)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv1d(Conv, torch.nn.Conv1d):
    """A `torch.nn.Conv1d` that runs :func:`tritonops.conv`, and takes all its paddings."""

    _rank = 1

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # PyTorch's 1-D convolutions give a contiguous result, whatever their input.
        if self.padding_mode != "zeros":
            return super()._conv_forward(input, weight, bias).contiguous()
        return conv1d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


class Conv2d(Conv, torch.nn.Conv2d):
    """A `torch.nn.Conv2d` that runs :func:`tritonops.conv`, and takes all its paddings."""

    _rank = 2


class Conv3d(Conv, torch.nn.Conv3d):
    """A `torch.nn.Conv3d` that runs :func:`tritonops.conv`, and takes all its paddings."""

    _rank = 3


class ConvTranspose(ConvTransposeBase):
    """A layer for :func:`tritonops.conv_transpose`, over as many spatial axes as `kernel_size` has entries."""

    _rank: ClassVar[int | None] = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        op = type(self).__name__
        kernel, step, pads, spacing, extra = _tuples(
            op, self._rank, kernel_size, stride, padding, dilation, output_padding
        )
        window = kernel, step, _stand_in(op, "valid" if pads == "same" else pads), spacing
        ConvTransposeBase.__init__(
            self, in_channels, out_channels, *window, True, extra, groups, bias, padding_mode, device, dtype
        )
        self.padding = pads

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._padding_to(input, tuple(output_size))
        function = conv_transpose1d if self._rank == 1 else conv_transpose
        return function(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)

    def _padding_to(self, input: Tensor, output_size: tuple[int, ...]) -> tuple[int, ...]:
        """Return the `output_padding` that gives `output_size`, which may include the batch and the channels."""
        op, rank = type(self).__name__, len(self.kernel_size)
        if len(output_size) not in (rank, input.ndim):
            raise ArgumentError(f"{op}: output_size must have {rank} or {input.ndim} entries, got {output_size}")
        sizes = input.shape[-rank:]
        window = make_window(op, sizes, self.kernel_size, self.stride, self.padding, self.dilation, transposed=True)
        least = window.transposed_sizes(sizes, (0,) * rank)
        extra = tuple(wanted - size for wanted, size in zip(output_size[-rank:], least, strict=True))
        if any(not 0 <= more < stride for more, stride in zip(extra, window.stride, strict=True)):
            most = window.transposed_sizes(sizes, [stride - 1 for stride in window.stride])
            raise ArgumentError(f"{op}: output_size must be from {least} to {most} for this input, got {output_size}")
        return extra


class ConvTranspose1d(ConvTranspose, torch.nn.ConvTranspose1d):
    """A `torch.nn.ConvTranspose1d` that runs :func:`tritonops.conv_transpose`, and takes all its paddings."""

    _rank = 1


class ConvTranspose2d(ConvTranspose, torch.nn.ConvTranspose2d):
    """A `torch.nn.ConvTranspose2d` that runs :func:`tritonops.conv_transpose`, and takes all its paddings."""

    _rank = 2


class ConvTranspose3d(ConvTranspose, torch.nn.ConvTranspose3d):
    """A `torch.nn.ConvTranspose3d` that runs :func:`tritonops.conv_transpose`, and takes all its paddings."""

    _rank = 3
