"""Pooling modules: those for any rank, and subclasses of `torch.nn`'s, which take named and uneven paddings too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops._torch import AdaptiveAvgPoolBase, AdaptiveMaxPoolBase, AvgPoolBase, LPPoolBase, MaxPoolBase
from tritonops.autograd import pooling
from tritonops.geometry import Padding, PerAxis


def _max_options(pool: MaxPoolBase) -> tuple[Any, ...]:
    return pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode, pool.return_indices


def _avg_options(pool: AvgPoolBase) -> tuple[Any, Any, Any, Any, Any]:
    return pool.kernel_size, pool.stride, pool.padding, pool.ceil_mode, pool.count_include_pad


def _lp_options(pool: LPPoolBase) -> tuple[Any, ...]:
    return pool.norm_type, pool.kernel_size, pool.stride, pool.ceil_mode


def _size(pool: AdaptiveMaxPoolBase | AdaptiveAvgPoolBase) -> Any:
    return pool.output_size  # which PyTorch's annotations let be None, and its functions do not


class MaxPool(MaxPoolBase):
    """A layer for :func:`tritonops.max_pool` at any rank, with the arguments of `torch.nn.MaxPool2d`."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        window: Any = kernel_size, stride, padding, dilation, return_indices, ceil_mode
        super().__init__(*window)

    def forward(self, input: Tensor) -> Any:
        return pooling.max_pool(input, *_max_options(self))


class MaxPool1d(MaxPool, torch.nn.MaxPool1d):
    """A `torch.nn.MaxPool1d` that runs :func:`tritonops.max_pool1d`, and takes all its paddings."""

    def forward(self, input: Tensor) -> Any:
        return pooling.max_pool1d(input, *_max_options(self))


class MaxPool2d(MaxPool, torch.nn.MaxPool2d):
    """A `torch.nn.MaxPool2d` that runs :func:`tritonops.max_pool2d`, and takes all its paddings."""

    def forward(self, input: Tensor) -> Any:
        return pooling.max_pool2d(input, *_max_options(self))


class MaxPool3d(MaxPool, torch.nn.MaxPool3d):
    """A `torch.nn.MaxPool3d` that runs :func:`tritonops.max_pool3d`, and takes all its paddings."""

    def forward(self, input: Tensor) -> Any:
        return pooling.max_pool3d(input, *_max_options(self))


class AvgPool(AvgPoolBase):
    """A layer for :func:`tritonops.avg_pool` at any rank, with that function's arguments."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dilation: PerAxis = 1,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        return pooling.avg_pool(input, *_avg_options(self), self.divisor_override, dilation=self.dilation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, dilation={self.dilation}"


class AvgPool1d(torch.nn.AvgPool1d):
    """A `torch.nn.AvgPool1d` that runs :func:`tritonops.avg_pool1d`, and takes all its paddings."""

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        if isinstance(padding, str):  # PyTorch has just split it into letters
            self.padding: Any = padding

    def forward(self, input: Tensor) -> Tensor:
        return pooling.avg_pool1d(input, *_avg_options(self))


class AvgPool2d(torch.nn.AvgPool2d):
    """A `torch.nn.AvgPool2d` that runs :func:`tritonops.avg_pool2d`, and takes all its paddings."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.avg_pool2d(input, *_avg_options(self), self.divisor_override)


class AvgPool3d(torch.nn.AvgPool3d):
    """A `torch.nn.AvgPool3d` that runs :func:`tritonops.avg_pool3d`, and takes all its paddings."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.avg_pool3d(input, *_avg_options(self), self.divisor_override)


class LPPool(LPPoolBase):
    """A layer for :func:`tritonops.lp_pool` at any rank, which always follows PyTorch's convention."""

    def __init__(
        self,
        norm_type: float,
        kernel_size: Any,
        stride: Any = None,
        ceil_mode: bool = False,
        *,
        padding: Padding = 0,
        dilation: PerAxis = 1,
    ) -> None:
        super().__init__(norm_type, kernel_size, stride, ceil_mode)
        self.padding, self.dilation = padding, dilation

    def forward(self, input: Tensor) -> Tensor:
        return pooling.lp_pool(input, *_lp_options(self), padding=self.padding, dilation=self.dilation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, padding={self.padding}, dilation={self.dilation}"


class LPPool1d(torch.nn.LPPool1d):
    """A `torch.nn.LPPool1d` that runs :func:`tritonops.lp_pool1d`."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.lp_pool1d(input, *_lp_options(self))


class LPPool2d(torch.nn.LPPool2d):
    """A `torch.nn.LPPool2d` that runs :func:`tritonops.lp_pool2d`."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.lp_pool2d(input, *_lp_options(self))


class LPPool3d(torch.nn.LPPool3d):
    """A `torch.nn.LPPool3d` that runs :func:`tritonops.lp_pool3d`."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.lp_pool3d(input, *_lp_options(self))


class AdaptiveMaxPool(AdaptiveMaxPoolBase):
    """A layer for :func:`tritonops.adaptive_max_pool` at any rank, with that function's arguments."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool(input, _size(self), self.return_indices)


class AdaptiveMaxPool1d(torch.nn.AdaptiveMaxPool1d):
    """A `torch.nn.AdaptiveMaxPool1d` that runs :func:`tritonops.adaptive_max_pool1d`."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool1d(input, _size(self), self.return_indices)


class AdaptiveMaxPool2d(torch.nn.AdaptiveMaxPool2d):
    """A `torch.nn.AdaptiveMaxPool2d` that runs :func:`tritonops.adaptive_max_pool2d`."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool2d(input, _size(self), self.return_indices)


class AdaptiveMaxPool3d(torch.nn.AdaptiveMaxPool3d):
    """A `torch.nn.AdaptiveMaxPool3d` that runs :func:`tritonops.adaptive_max_pool3d`."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool3d(input, _size(self), self.return_indices)


class AdaptiveAvgPool(AdaptiveAvgPoolBase):
    """A layer for :func:`tritonops.adaptive_avg_pool` at any rank, with that function's arguments."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool(input, _size(self))


class AdaptiveAvgPool1d(torch.nn.AdaptiveAvgPool1d):
    """A `torch.nn.AdaptiveAvgPool1d` that runs :func:`tritonops.adaptive_avg_pool1d`."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool1d(input, _size(self))


class AdaptiveAvgPool2d(torch.nn.AdaptiveAvgPool2d):
    """A `torch.nn.AdaptiveAvgPool2d` that runs :func:`tritonops.adaptive_avg_pool2d`."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool2d(input, _size(self))


class AdaptiveAvgPool3d(torch.nn.AdaptiveAvgPool3d):
    """A `torch.nn.AdaptiveAvgPool3d` that runs :func:`tritonops.adaptive_avg_pool3d`."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool3d(input, _size(self))
