"""Leaves to PyTorch the layers that our kernels would not improve. Each decides at the call, for a real target."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from tritonops.autograd import matmuls
from tritonops.autograd.blocks import ConvLayer, LinearLayer, block
from tritonops.autograd.common.arguments import needs_gradient
from tritonops.autograd.common.weights import prepared
from tritonops.autograd.scaling import Scaling
from tritonops.fusion.graph.nodes import become, nodes_in
from tritonops.fusion.passes.blocks import block_of
from tritonops.fusion.passes.deferring import is_deferred
from tritonops.runtime import target_for
from tritonops.runtime.choosing import thread
from tritonops.runtime.routes import is_exporting_inference, is_plain_call

_LARGE = 2**19  # elements. For a smaller input, a launch costs more than its bytes do.
_refusals: list[None] = []  # one for each open `never_to_cudnn`


@contextlib.contextmanager
def never_to_cudnn() -> Iterator[None]:
    """Keep on our kernels the convolutions that are first run inside the block, as a benchmark of those must."""
    _refusals.append(None)
    try:
        yield
    finally:
        _refusals.pop()


def _may_delegate(*tensors: Any) -> bool:
    if not all(each is None or each.is_floating_point() for each in tensors):
        return False
    if not is_plain_call(tensors):
        return is_exporting_inference()
    target, is_raced = target_for(tensors[0]), getattr(thread.chooser, "tunes", False)  # then a timing decides
    return target is not None and not target.is_interpreter and not is_raced


def plain_linear(input: Tensor, layer: LinearLayer) -> Tensor:
    return F.linear(input, *map(prepared, layer)) if _may_delegate(input, *layer) else block(input, layer)


def plain_matmul(input: Tensor, other: Tensor) -> Tensor:
    return torch.matmul(input, other) if _may_delegate(input, other) else matmuls.matmul(input, other)


def channels_first_block(
    input: Tensor, conv: ConvLayer, norm: Any, residual: Any, activation: Any, slope: Any
) -> Tensor:
    """Run a block, with PyTorch's convolution if repacking our operands would take more passes than fusing saves."""
    is_large = type(count := input.numel()) is int and count >= _LARGE  # An export's size may be symbolic.
    is_large = is_large and input.ndim == conv.weight.ndim and input.is_contiguous()
    has_cudnn = torch.backends.cudnn.enabled and not _refusals
    if is_large and input.shape[1] > 1 and has_cudnn and _may_delegate(input, conv.weight, conv.bias):
        x, stride = input.numel(), conv.stride
        step = stride ** (input.ndim - 2) if isinstance(stride, int) else math.prod(stride)
        y = x // conv.weight.shape[1] * len(conv.weight) // step  # near enough
        repacks = 4 * x + 2 * y if needs_gradient(conv.weight) else 2 * x
        if repacks > 2 * y * any(part is not None for part in (norm, residual, activation)):
            convolve = getattr(F, f"conv{input.ndim - 2}d")
            z = convolve(input, prepared(conv.weight), prepared(conv.bias), stride, conv.padding, conv.dilation)
            if isinstance(norm, Scaling):  # which a block takes only after a product
                z, norm = norm.applied(z, z.ndim - 2), None
            return block(z, None, norm, residual, activation, slope)
    return block(input, conv, norm, residual, activation, slope)


def delegate_plain_layers(graph: fx.Graph) -> None:
    """Let products that have nothing to fuse choose PyTorch's kernels."""
    for node in graph.nodes:
        found = block_of(node)
        if node.target is matmuls.matmul and len(node.args) == 2 and not node.kwargs:
            become(node, plain_matmul, *node.args)
        elif found is None or any(node.kwargs.values()) or "norm_groups" in node.kwargs or is_deferred(found.input):
            continue
        elif isinstance(found.product, LinearLayer) and not found.has_tail:
            become(node, plain_linear, found.input, found.product)
        elif isinstance(found.product, ConvLayer) and _is_pytorchs_too(found.product):
            become(node, channels_first_block, *found)


def _is_pytorchs_too(conv: Any) -> bool:
    sides = conv.padding if isinstance(conv.padding, (tuple, list)) else [conv.padding]
    is_even = not nodes_in(conv.options) and all(isinstance(side, int) for side in sides)
    like = conv.weight.meta.get("example_value")
    is_dense = conv.groups == 1 and conv.padding_mode == "zeros" and not conv.transposed
    return is_even and is_dense and getattr(like, "ndim", 0) in (3, 4, 5)


# What `explain` says where one of these has launched no GEMM of ours.
_CUBLAS = "it has nothing to fuse but a bias, so it stays with cuBLAS"
REASONS = {plain_linear: _CUBLAS, plain_matmul: _CUBLAS}
REASONS[channels_first_block] = "its input and result are channels-first, and repacking costs more than fusing saves"
