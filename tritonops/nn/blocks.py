"""Modules that run several layers as fused kernels."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd import blocks
from tritonops.autograd.common.arguments import check_activation
from tritonops.autograd.joins import Buffer, joined, placed
from tritonops.autograd.shapes import cat
from tritonops.errors import ArgumentError
from tritonops.geometry import Padding, PerAxis, per_axis
from tritonops.nn import pooling
from tritonops.nn._hooks import has_hooks
from tritonops.nn.convolution import Conv, Conv1d, Conv2d, Conv3d
from tritonops.nn.normalization import BatchNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d
from tritonops.runtime.routes import is_plain_call

_CONVS = {1: Conv1d, 2: Conv2d, 3: Conv3d}
_NORMS = {1: BatchNorm1d, 2: BatchNorm2d, 3: BatchNorm3d}
_PLAIN_CONVS = (Conv, *_CONVS.values(), torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_PLAIN_NORMS = (BatchNorm, *_NORMS.values())
_DICTS, _LISTS = (Mapping, torch.nn.ModuleDict), (Sequence, torch.nn.ModuleList)
_placed_call = placed(operator.call)
_POOLS = tuple(
    module
    for library in (pooling, torch.nn)
    for name, module in vars(library).items()
    if name[0] != "_" and "Pool" in name
)


def _is_plain(module: torch.nn.Module, *types: type) -> bool:
    """Whether calling it would do just what one of these types does, with nobody listening."""
    return type(module) in types and "forward" not in module.__dict__ and not has_hooks(module)


def _conv_of(conv: Any) -> blocks.ConvLayer:
    return blocks.ConvLayer(
        conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
    )


def _norm_of(norm: Any) -> blocks.Norm:
    tracks = norm.track_running_stats or not norm.training
    mean, var = (norm.running_mean, norm.running_var) if tracks else (None, None)
    by_batch, batches = norm.training or mean is None, norm.num_batches_tracked if tracks else None
    return blocks.Norm(mean, var, norm.weight, norm.bias, by_batch, norm.momentum, norm.eps, True, batches)


class ConvNormAct(torch.nn.Module):
    """A convolution, a batch norm and an activation, fused as `activation(norm(conv(input)) + residual)`.

    It makes three launches in training, and one in inference. Its `conv` and `norm` are ordinary modules. If one of
    them has hooks, or is replaced, say by a :class:`SyncBatchNorm`, it is called as a module and not fused.

    Args:
        in_channels, out_channels, stride, dilation, groups, padding_mode, device, dtype: As in `torch.nn.Conv2d`.
        kernel_size: An int makes the block 2-D, and a tuple has one entry for each spatial axis.
        padding: As in :func:`tritonops.conv`. The default keeps the size for an odd filter at a stride of 1.
        bias: Whether the convolution has a bias. By default it has none, since the norm would cancel it.
        activation, negative_slope: As in :func:`tritonops.conv`.
        eps, momentum: As in `torch.nn.BatchNorm2d`.

    Example:
        >>> block, x = tritonops.nn.ConvNormAct(16, 16, 3, activation="silu"), torch.ones(2, 16, 8, 8)
        >>> block(x, residual=x).shape
        torch.Size([2, 16, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: Padding | None = None,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: str = "zeros",
        *,
        activation: str | None = "relu",
        negative_slope: float = 0.01,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        op = type(self).__name__
        check_activation(op, activation)
        rank = len(kernel_size) if isinstance(kernel_size, Sequence) else 2
        if padding is None:
            axes = zip(
                per_axis(op, "kernel_size", kernel_size, rank), per_axis(op, "dilation", dilation, rank), strict=True
            )
            padding = tuple((size - 1) * spacing // 2 for size, spacing in axes)
        window = kernel_size, stride, padding, dilation, groups
        self.conv = _CONVS.get(rank, Conv)(in_channels, out_channels, *window, bias, padding_mode, device, dtype)
        self.norm = _NORMS.get(rank, BatchNorm)(out_channels, eps, momentum, device=device, dtype=dtype)
        self.activation, self.negative_slope = activation, negative_slope

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """Run the block. A `residual` is added after the norm and before the activation."""
        conv, norm, rest = self.conv, self.norm, (residual, self.activation, self.negative_slope)
        if not _is_plain(norm, *_PLAIN_NORMS):
            return blocks.block(norm(conv(input)), None, None, *rest)
        norm._check_input_dim(input)
        if not _is_plain(conv, *_PLAIN_CONVS):
            return blocks.block(conv(input), None, _norm_of(norm), *rest)
        return blocks.block(input, _conv_of(conv), _norm_of(norm), *rest)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class Inception(torch.nn.Module):
    """Parallel branches that read one input, and whose results are joined along the channels.

    With gradients off, a branch that ends in a :class:`ConvNormAct` or a convolution writes straight into the result.
    For that, every branch must begin with one of those or with a pool, or be a `torch.nn.Identity`, so that none can
    write to the input that they share.

    Args:
        *branches: Modules, which are named "0", "1" and so on, or one list or dict of modules.

    Example:
        >>> from tritonops import nn
        >>> block = nn.Inception(nn.ConvNormAct(16, 8, 1), nn.ConvNormAct(16, 24, 3), nn.MaxPool2d(3, 1, 1))
        >>> block(torch.ones(2, 16, 8, 8)).shape
        torch.Size([2, 48, 8, 8])
    """

    def __init__(self, *branches: Any) -> None:
        super().__init__()
        given: Any = branches[0] if len(branches) == 1 and isinstance(branches[0], _DICTS + _LISTS) else branches
        named = given if isinstance(given, _DICTS) else {str(index): branch for index, branch in enumerate(given)}
        if not named:
            raise ArgumentError("Inception: it needs at least one branch")
        for name, branch in named.items():
            if not isinstance(branch, torch.nn.Module):
                raise TypeError(f"Inception: branch {name} must be a torch.nn.Module, got {type(branch).__name__}")
            self.add_module(name, branch)

    def forward(self, input: Tensor) -> Tensor:
        branches: list[Any] = list(self._modules.values())
        if torch.is_grad_enabled() or not is_plain_call((input,)) or not all(map(_leaves_input_alone, branches)):
            return cat([branch(input) for branch in branches], 1)
        parts, widths = map(list, zip(*[_but_last_block(branch, input) for branch in branches], strict=True))
        bounds = tuple(itertools.accumulate(widths, initial=0))
        buffer = Buffer(bounds[-1])
        for place, span in enumerate(itertools.pairwise(bounds)):
            if isinstance(parts[place], functools.partial):
                parts[place], buffer = _placed_call(parts[place], into=buffer, span=span)
        return joined(parts, into=buffer, bounds=bounds, any_layout=True)[0]


def _leaves_input_alone(branch: Any) -> bool:
    """Whether a branch surely does not write to the shared input, so that last blocks may run after all else."""
    if _is_plain(branch, torch.nn.Identity):
        return True
    while _is_plain(branch, torch.nn.Sequential) and len(branch):
        branch = branch[0]
    return _is_plain(branch, ConvNormAct, *_PLAIN_CONVS, *_POOLS)


def _but_last_block(branch: Any, input: Tensor) -> tuple[Callable[[], Tensor] | Tensor, int]:
    """Run a branch, and give its result and its channels. If it ends in a block, give the call of that instead."""
    while _is_plain(branch, torch.nn.Sequential) and len(branch):
        *layers, branch = branch
        for layer in layers:
            input = layer(input)
    if _is_plain(branch, *_PLAIN_CONVS):
        return functools.partial(blocks.block, input, _conv_of(branch)), branch.out_channels
    if (
        _is_plain(branch, ConvNormAct)
        and _is_plain(branch.conv, *_PLAIN_CONVS)
        and _is_plain(branch.norm, *_PLAIN_NORMS)
    ):
        return functools.partial(branch, input), branch.conv.out_channels
    result = branch(input)
    return result, result.shape[1] if getattr(result, "ndim", 0) > 1 else 0
