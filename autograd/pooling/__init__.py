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
    """Take the greatest element of each window, over any number of spatial axes.

    Compared with `torch.nn.functional.max_pool2d` and its kin, it adds any rank, more forms of `padding` and windows
    across channels, but it needs a batch axis. Channels-last input gives a channels-last result.

    In a tie, the first element gets the index and the gradient. A window that holds NaN gives NaN, and its last NaN
    gets the index, as in PyTorch. A dilated window that reads only padding gives −inf, or the least integer of the
    dtype, with index −1. Nothing is saved for backward unless a gradient is needed.

    Args:
        input: A tensor of shape `(N, C, *spatial)`. It may be floating-point, uint8 or a signed integer type.
        kernel_size: The size of the window, as one int or one for each spatial axis. With one entry more, the first
            slides over the channels, as :doc:`ops` describes.
        stride: The step between windows. By default it is `kernel_size`.
        padding: In any form that :func:`conv` takes. Each side must be less than the extent of the dilated window.
        dilation: The step between the elements of a window.
        ceil_mode: Whether to add a last, partial window if it starts before the input ends. A named padding ignores
            this, as in ONNX.
        return_indices: Whether to return `(result, indices)`, with the int64 index of each maximum in its flattened
            plane.

    Example:
        >>> tritonops.max_pool(torch.tensor([[[1.0, 4.0, 2.0]]]), 2, padding="same_upper", return_indices=True)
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
    """Take the mean of each window, over any number of spatial axes.

    Compared with `torch.nn.functional.avg_pool2d` and its kin, it adds any rank, more forms of `padding`, `dilation`
    and windows across channels, but it needs a batch axis. A dilated window that reads only padding gives 0.

    Args:
        input: A floating-point tensor of shape `(N, C, *spatial)`.
        kernel_size, stride, padding, ceil_mode, dilation: As in :func:`max_pool`.
        count_include_pad: Whether the padding counts towards the divisor. The part of a window that `ceil_mode` lets
            hang beyond the padding never counts.
        divisor_override: An int to divide each sum by, instead of the number of elements.

    Example:
        >>> tritonops.avg_pool(torch.ones(1, 1, 3), 2, padding=[(1, 0)])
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
    """Take the p-norm of each window, over any number of spatial axes.

    Compared with `torch.nn.functional.lp_pool2d` and its kin, it adds any rank, windows across channels and the
    keywords from `padding` on, but it needs a batch axis. It takes an infinite `norm_type`, which PyTorch 2.11 does
    not handle. Where the norm is zero, so is its gradient.

    Args:
        input: A floating-point tensor of shape `(N, C, *spatial)`.
        norm_type: The power p, which must not be zero. `inf` gives the greatest magnitude in the window and `-inf` the
            least, by a max pool between elementwise launches.
        kernel_size, stride, ceil_mode, padding, dilation: As in :func:`max_pool`.
        convention: `"torch"` computes `sum(x ** p) ** (1 / p)`, and scales a window that `ceil_mode` cuts short up to
            full size. `"onnx"` computes `sum(abs(x) ** p) ** (1 / p)`, and scales nothing.

    Example:
        >>> tritonops.lp_pool(torch.tensor([[[-3.0, 4.0]]]), 1, 2, convention="onnx")
        tensor([[[7.]]])
    """
    if convention not in ("torch", "onnx"):
        raise ArgumentError(f"lp_pool: convention must be 'torch' or 'onnx', got {convention!r}")
    sliding = Sliding(kernel_size, stride, padding, dilation, ceil_mode)
    return norm("lp_pool", None, input, sliding, norm_type, absolute=convention == "onnx")


def adaptive_max_pool(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max-pool any number of spatial axes to a given size.

    Compared with `torch.nn.functional.adaptive_max_pool2d` and its kin, it adds any rank and integers, but it needs a
    batch axis.

    Args:
        input, return_indices: As in :func:`max_pool`.
        output_size: The spatial sizes of the result, as one int or one for each axis. An entry of `None` keeps the size
            of its axis.

    Example:
        >>> tritonops.adaptive_max_pool(torch.arange(6.0).view(1, 1, 6), 2)
        tensor([[[2., 5.]]])
    """
    return maximum("adaptive_max_pool", None, input, output_size, return_indices)


def adaptive_avg_pool(input: Tensor, output_size: OutputSize) -> Tensor:
    """Average-pool any number of spatial axes to a given size.

    Compared with `torch.nn.functional.adaptive_avg_pool2d` and its kin, it adds any rank, but it needs a batch axis.

    Args:
        input: A floating-point tensor of shape `(N, C, *spatial)`.
        output_size: As in :func:`adaptive_max_pool`.

    Example:
        >>> tritonops.adaptive_avg_pool(torch.ones(2, 3, 8, 8), (None, 2)).shape
        torch.Size([2, 3, 8, 2])
    """
    return average("adaptive_avg_pool", None, input, output_size)


def global_max_pool(input: Tensor, return_indices: bool = False) -> Any:
    """Take the greatest element of each channel of each sample.

    The spatial axes stay, with size 1, so this is :func:`adaptive_max_pool` with an `output_size` of 1.

    Args:
        input, return_indices: As in :func:`max_pool`.

    Example:
        >>> tritonops.global_max_pool(torch.tensor([[[1.0, 4.0, 2.0]]]), return_indices=True)
        (tensor([[[4.]]]), tensor([[[1]]]))
    """
    return maximum("global_max_pool", None, input, 1, return_indices)


def global_avg_pool(input: Tensor) -> Tensor:
    """Take the mean of each channel of each sample.

    The spatial axes stay, with size 1, so this is :func:`adaptive_avg_pool` with an `output_size` of 1.

    Args:
        input: A floating-point tensor of shape `(N, C, *spatial)`.

    Example:
        >>> tritonops.global_avg_pool(torch.tensor([[[1.0, 2.0, 6.0]]]))
        tensor([[[3.]]])
    """
    return average("global_avg_pool", None, input, 1)


def global_lp_pool(input: Tensor, norm_type: float) -> Tensor:
    """Take the p-norm of each channel of each sample, as `sum(abs(x) ** p) ** (1 / p)`.

    The spatial axes stay, with size 1.

    Args:
        input, norm_type: As in :func:`lp_pool`.

    Example:
        >>> tritonops.global_lp_pool(torch.tensor([[[-3.0, 4.0]]]), 2)
        tensor([[[5.]]])
    """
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
    """Take the greatest element of each window, over one spatial axis.

    Unlike `torch.nn.functional.max_pool1d`, it takes uneven and named padding, and integers on every device. As in
    PyTorch, the result is channels-first whatever the input is.

    Args:
        input: A tensor of shape `(N, C, L)` or `(C, L)`.
        kernel_size, stride, dilation, ceil_mode, return_indices: As in :func:`max_pool`, for the spatial axes only.
        padding: In any form that :func:`conv` takes. Unless it is a name, it may be at most half of `kernel_size`.

    Example:
        >>> tritonops.max_pool1d(torch.arange(4.0).view(1, 4), 2)
        tensor([[1., 3.]])
    """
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
    """Take the greatest element of each window, over two spatial axes.

    Unlike `torch.nn.functional.max_pool2d`, it takes uneven and named padding, and integers on every device.

    Args:
        input: A tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size, stride, dilation, ceil_mode, return_indices: As in :func:`max_pool`, for the spatial axes only.
        padding: In any form that :func:`conv` takes. Unless it is a name, it may be at most half of `kernel_size`.

    Example:
        >>> tritonops.max_pool2d(torch.arange(8.0).view(1, 2, 4), 2)
        tensor([[[5., 7.]]])
    """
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
    """Take the greatest element of each window, over three spatial axes.

    Unlike `torch.nn.functional.max_pool3d`, it takes uneven and named padding, and integers on every device.

    Args:
        input: A tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        kernel_size, stride, dilation, ceil_mode, return_indices: As in :func:`max_pool`, for the spatial axes only.
        padding: In any form that :func:`conv` takes. Unless it is a name, it may be at most half of `kernel_size`.

    Example:
        >>> tritonops.max_pool3d(torch.arange(16.0).view(1, 2, 2, 4), 2)
        tensor([[[[13., 15.]]]])
    """
    return maximum("max_pool3d", 3, input, Sliding(kernel_size, stride, padding, dilation, ceil_mode), return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Take the mean of each window, over one spatial axis.

    Unlike `torch.nn.functional.avg_pool1d`, it takes uneven and named padding, and only floating-point input.

    Args:
        input: A tensor of shape `(N, C, L)` or `(C, L)`.
        kernel_size, stride, ceil_mode, count_include_pad: As in :func:`avg_pool`, for the spatial axes only.
        padding: In any form that :func:`conv` takes. Unless it is a name, it may be at most half of `kernel_size`.

    Example:
        >>> tritonops.avg_pool1d(torch.arange(4.0).view(1, 4), 2)
        tensor([[0.5000, 2.5000]])
    """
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
    """Take the mean of each window, over two spatial axes.

    Unlike `torch.nn.functional.avg_pool2d`, it takes uneven and named padding, and only floating-point input.

    Args:
        input: A tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        kernel_size, stride, ceil_mode, count_include_pad, divisor_override: As in :func:`avg_pool`, for the spatial
            axes only.
        padding: In any form that :func:`conv` takes. Unless it is a name, it may be at most half of `kernel_size`.

    Example:
        >>> tritonops.avg_pool2d(torch.arange(8.0).view(1, 2, 4), 2)
        tensor([[[2.5000, 4.5000]]])
    """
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
    """Take the mean of each window, over three spatial axes.

    Unlike `torch.nn.functional.avg_pool3d`, it takes uneven and named padding, and only floating-point input. As in
    PyTorch, the result is channels-first whatever the input is.

    Args:
        input: A tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        kernel_size, stride, ceil_mode, count_include_pad, divisor_override: As in :func:`avg_pool`, for the spatial
            axes only.
        padding: In any form that :func:`conv` takes. Unless it is a name, it may be at most half of `kernel_size`.

    Example:
        >>> tritonops.avg_pool3d(torch.arange(16.0).view(1, 2, 2, 4), 2)
        tensor([[[[6.5000, 8.5000]]]])
    """
    sliding = Sliding(kernel_size, stride, padding, 1, ceil_mode)
    return average("avg_pool3d", 3, input, sliding, count_include_pad, divisor_override)


def lp_pool1d(
    input: Tensor, norm_type: float, kernel_size: PerAxis, stride: PerAxis | None = None, ceil_mode: bool = False
) -> Tensor:
    """Take the p-norm of each window, over one spatial axis.

    It differs from `torch.nn.functional.lp_pool1d` as :func:`lp_pool` describes.

    Args:
        input: A tensor of shape `(N, C, L)` or `(C, L)`.
        norm_type, kernel_size, stride, ceil_mode: As in :func:`lp_pool`, for the spatial axes only.

    Example:
        >>> tritonops.lp_pool1d(torch.arange(4.0).view(1, 4), norm_type=1, kernel_size=2)
        tensor([[1., 5.]])
    """
    return norm("lp_pool1d", 1, input, Sliding(kernel_size, stride, 0, 1, ceil_mode), norm_type, absolute=False)


def lp_pool2d(
    input: Tensor, norm_type: float, kernel_size: PerAxis, stride: PerAxis | None = None, ceil_mode: bool = False
) -> Tensor:
    """Take the p-norm of each window, over two spatial axes.

    It differs from `torch.nn.functional.lp_pool2d` as :func:`lp_pool` describes.

    Args:
        input: A tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        norm_type, kernel_size, stride, ceil_mode: As in :func:`lp_pool`, for the spatial axes only.

    Example:
        >>> tritonops.lp_pool2d(torch.arange(8.0).view(1, 2, 4), norm_type=1, kernel_size=2)
        tensor([[[10., 18.]]])
    """
    return norm("lp_pool2d", 2, input, Sliding(kernel_size, stride, 0, 1, ceil_mode), norm_type, absolute=False)


def lp_pool3d(
    input: Tensor, norm_type: float, kernel_size: PerAxis, stride: PerAxis | None = None, ceil_mode: bool = False
) -> Tensor:
    """Take the p-norm of each window, over three spatial axes.

    It differs from `torch.nn.functional.lp_pool3d` as :func:`lp_pool` describes. As in PyTorch, the result is
    channels-first whatever the input is.

    Args:
        input: A tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        norm_type, kernel_size, stride, ceil_mode: As in :func:`lp_pool`, for the spatial axes only.

    Example:
        >>> tritonops.lp_pool3d(torch.arange(16.0).view(1, 2, 2, 4), norm_type=1, kernel_size=2)
        tensor([[[[52., 68.]]]])
    """
    return norm("lp_pool3d", 3, input, Sliding(kernel_size, stride, 0, 1, ceil_mode), norm_type, absolute=False)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max-pool one spatial axis to a given size.

    Unlike `torch.nn.functional.adaptive_max_pool1d`, it also takes integers, and `None` in `output_size`.

    Args:
        input: A tensor of shape `(N, C, L)` or `(C, L)`.
        output_size, return_indices: As in :func:`adaptive_max_pool`.

    Example:
        >>> tritonops.adaptive_max_pool1d(torch.arange(4.0).view(1, 4), 2)
        tensor([[1., 3.]])
    """
    return maximum("adaptive_max_pool1d", 1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max-pool two spatial axes to a given size.

    Unlike `torch.nn.functional.adaptive_max_pool2d`, it also takes integers.

    Args:
        input: A tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        output_size, return_indices: As in :func:`adaptive_max_pool`.

    Example:
        >>> tritonops.adaptive_max_pool2d(torch.arange(8.0).view(1, 2, 4), (1, 2))
        tensor([[[5., 7.]]])
    """
    return maximum("adaptive_max_pool2d", 2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max-pool three spatial axes to a given size.

    Unlike `torch.nn.functional.adaptive_max_pool3d`, it also takes integers. As in PyTorch, the result is
    channels-first whatever the input is.

    Args:
        input: A tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        output_size, return_indices: As in :func:`adaptive_max_pool`.

    Example:
        >>> tritonops.adaptive_max_pool3d(torch.arange(16.0).view(1, 2, 2, 4), (1, 1, 2))
        tensor([[[[13., 15.]]]])
    """
    return maximum("adaptive_max_pool3d", 3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Average-pool one spatial axis to a given size.

    Unlike `torch.nn.functional.adaptive_avg_pool1d`, it also takes `None` in `output_size`.

    Args:
        input: A tensor of shape `(N, C, L)` or `(C, L)`.
        output_size: As in :func:`adaptive_avg_pool`.

    Example:
        >>> tritonops.adaptive_avg_pool1d(torch.arange(4.0).view(1, 4), 2)
        tensor([[0.5000, 2.5000]])
    """
    return average("adaptive_avg_pool1d", 1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Average-pool two spatial axes to a given size.

    It does not differ from `torch.nn.functional.adaptive_avg_pool2d`.

    Args:
        input: A tensor of shape `(N, C, H, W)` or `(C, H, W)`.
        output_size: As in :func:`adaptive_avg_pool`.

    Example:
        >>> tritonops.adaptive_avg_pool2d(torch.arange(8.0).view(1, 2, 4), (1, 2))
        tensor([[[2.5000, 4.5000]]])
    """
    return average("adaptive_avg_pool2d", 2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Average-pool three spatial axes to a given size.

    It does not differ from `torch.nn.functional.adaptive_avg_pool3d`. As in PyTorch, the result is channels-first
    whatever the input is.

    Args:
        input: A tensor of shape `(N, C, D, H, W)` or `(C, D, H, W)`.
        output_size: As in :func:`adaptive_avg_pool`.

    Example:
        >>> tritonops.adaptive_avg_pool3d(torch.arange(16.0).view(1, 2, 2, 4), (1, 1, 2))
        tensor([[[[6.5000, 8.5000]]]])
    """
    return average("adaptive_avg_pool3d", 3, input, output_size)
