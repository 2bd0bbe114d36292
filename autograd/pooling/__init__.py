"""Max, average and Lp pooling: for any rank, adaptive, global, and as in torch.nn.functional.

In the forms for any rank the input is (N, C, *spatial), and channels-last input gives channels-last output. A
`kernel_size` with one entry more than there are spatial axes slides across the channels too (maxout).
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tritonops.autograd.pooling.arguments import OutputSize, average, maximum, norm
from tritonops.errors import ArgumentError
from tritonops.geometry import Padding, PerAxis, Sliding


def max_pool(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest element of each window; NaN if it holds one. A tie's gradient goes to the first element.

    With `return_indices`, also each maximum's int64 index in its flattened plane.

    >>> max_pool(torch.tensor([[[1.0, 4.0, 2.0]]]), 2, padding="same_upper", return_indices=True)
    (tensor([[[4., 2.]]]), tensor([[[1, 2]]]))
    """
    return maximum("max_pool", None, input, Sliding(kernel_size, stride, padding, dilation, ceil_mode), return_indices)


def avg_pool(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
) -> Tensor:
    """The mean of each window. What `ceil_mode` lets hang beyond the padding is never counted.

    >>> avg_pool(torch.ones(1, 1, 3), 2, padding=[(1, 0)])
    tensor([[[0.5000, 1.0000]]])
    """
    sliding = Sliding(kernel_size, stride, padding, dilation, ceil_mode)
    return average("avg_pool", None, input, sliding, count_include_pad, divisor_override)


def lp_pool(
    input: Tensor,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
    *,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    convention: str = "torch",
) -> Tensor:
    """The p-th root of the sum of p-th powers in each window.

    By the "torch" `convention` the powers are x^p, and a window that `ceil_mode` cuts short is scaled up to full size.
    By the "onnx" one they are |x|^p, and nothing is scaled.

    >>> lp_pool(torch.tensor([[[-3.0, 4.0]]]), 1, 2, convention="onnx")
    tensor([[[7.]]])
    """
    if convention not in ("torch", "onnx"):
        raise ArgumentError(f"lp_pool: convention must be 'torch' or 'onnx', got {convention!r}")
    sliding = Sliding(kernel_size, stride, padding, dilation, ceil_mode)
    return norm("lp_pool", None, input, sliding, norm_type, absolute=convention == "onnx")


def adaptive_max_pool(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool` over windows that divide each axis into `output_size` parts; None keeps an axis as it is."""
    return maximum("adaptive_max_pool", None, input, output_size, return_indices)


def adaptive_avg_pool(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool` over windows that divide each axis into `output_size` parts; None keeps an axis as it is."""
    return average("adaptive_avg_pool", None, input, output_size)


def global_max_pool(input: Tensor, return_indices: bool = False) -> Any:
    """The greatest element of each plane. The spatial axes stay, with size 1."""
    return maximum("global_max_pool", None, input, 1, return_indices)


def global_avg_pool(input: Tensor) -> Tensor:
    """The mean of each plane. The spatial axes stay, with size 1."""
    return average("global_avg_pool", None, input, 1)


def global_lp_pool(input: Tensor, norm_type: float) -> Tensor:
    """(Σ |x|^p)^(1/p) over each plane. The spatial axes stay, with size 1."""
    return norm("global_lp_pool", None, input, 1, norm_type, absolute=True)


def max_pool1d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool1d`, but `padding` may also be uneven or named, as for `conv`."""
    return maximum("max_pool1d", 1, input, Sliding(kernel_size, stride, padding, dilation, ceil_mode), return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool2d`, but `padding` may also be uneven or named, as for `conv`."""
    return maximum("max_pool2d", 2, input, Sliding(kernel_size, stride, padding, dilation, ceil_mode), return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """As `torch.nn.functional.max_pool3d`, but `padding` may also be uneven or named, as for `conv`."""
    return maximum("max_pool3d", 3, input, Sliding(kernel_size, stride, padding, dilation, ceil_mode), return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """As `torch.nn.functional.avg_pool1d`, but `padding` may also be uneven or named, as for `conv`."""
    sliding = Sliding(kernel_size, stride, padding, 1, ceil_mode)
    return average("avg_pool1d", 1, input, sliding, count_include_pad)


def avg_pool2d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool2d`, but `padding` may also be uneven or named, as for `conv`."""
    sliding = Sliding(kernel_size, stride, padding, 1, ceil_mode)
    return average("avg_pool2d", 2, input, sliding, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.avg_pool3d`, but `padding` may also be uneven or named, as for `conv`."""
    sliding = Sliding(kernel_size, stride, padding, 1, ceil_mode)
    return average("avg_pool3d", 3, input, sliding, count_include_pad, divisor_override)


def lp_pool1d(
    input: Tensor, norm_type: float, kernel_size: PerAxis, stride: PerAxis | None = None, ceil_mode: bool = False
) -> Tensor:
    """As `torch.nn.functional.lp_pool1d`."""
    return norm("lp_pool1d", 1, input, Sliding(kernel_size, stride, 0, 1, ceil_mode), norm_type, absolute=False)


def lp_pool2d(
    input: Tensor, norm_type: float, kernel_size: PerAxis, stride: PerAxis | None = None, ceil_mode: bool = False
) -> Tensor:
    """As `torch.nn.functional.lp_pool2d`."""
    return norm("lp_pool2d", 2, input, Sliding(kernel_size, stride, 0, 1, ceil_mode), norm_type, absolute=False)


def lp_pool3d(
    input: Tensor, norm_type: float, kernel_size: PerAxis, stride: PerAxis | None = None, ceil_mode: bool = False
) -> Tensor:
    """As `torch.nn.functional.lp_pool3d`."""
    return norm("lp_pool3d", 3, input, Sliding(kernel_size, stride, 0, 1, ceil_mode), norm_type, absolute=False)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """As `torch.nn.functional.adaptive_max_pool1d`."""
    return maximum("adaptive_max_pool1d", 1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """As `torch.nn.functional.adaptive_max_pool2d`."""
    return maximum("adaptive_max_pool2d", 2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """As `torch.nn.functional.adaptive_max_pool3d`."""
    return maximum("adaptive_max_pool3d", 3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool1d`."""
    return average("adaptive_avg_pool1d", 1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool2d`."""
    return average("adaptive_avg_pool2d", 2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """As `torch.nn.functional.adaptive_avg_pool3d`."""
    return average("adaptive_avg_pool3d", 3, input, output_size)
