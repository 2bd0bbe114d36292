"""activation(norm(product(input)) + residual) in the fewest launches: what `ConvNormAct` and the fusion pass call.

A block means what its steps mean in PyTorch, one after the other. Sizes, dtypes and modes are known only at the call,
so that is where `plan.py` decides how much it can fuse. `products.py` and `tail.py` then run it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.batch_normalization.arguments import Norm
from tritonops.autograd.blocks.beside_excite import block_beside_excite
from tritonops.autograd.blocks.deferred import DeferredNorm, finished
from tritonops.autograd.blocks.plan import LINEAR_AS_CONV_DTYPES, LinearLayer, Tail, can_run_as_conv
from tritonops.autograd.blocks.products import (
    conv_block,
    linear_as_conv,
    linear_block,
)
from tritonops.autograd.blocks.squeeze_excite import Gated
from tritonops.autograd.blocks.tail import batch_norm_block, run_tail
from tritonops.autograd.chain import Chain
from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import check_activation
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.convolution.arguments import ConvLayer
from tritonops.autograd.convolution.producer import Producer, Shared
from tritonops.autograd.scaling import Scaling
from tritonops.kernels.arguments import Activation

__all__ = ["LINEAR_AS_CONV_DTYPES", "ConvLayer", "LinearLayer", "Norm", "block"]


def block(
    input: Any,
    product: ConvLayer | LinearLayer | None = None,
    norm: Norm | Scaling | None = None,
    residual: Any = None,
    activation: str | Chain | None = None,
    slope: float | Tensor = 0.01,
    *,
    channels_last: bool = False,
    defer_backward: bool = False,
    return_input: bool = False,
    defer_norm: bool = False,
    norm_groups: int | None = None,
    squeezed: bool = False,
) -> Any:
    """Compute activation(norm(product(input)) + residual), of which any step may be None.

    `residual` is anything that could be added. `channels_last` forces that layout on a convolution's result.
    `slope` is the activation's parameter, as in `conv`. After a product, `norm` may be a `Scaling`.
    `activation` may be a `Chain`. If that `shares_z`, only a convolution with `return_input` can take the result, and
    it returns z in place of its input.

    Four flags fuse a block with the next. None suits a value that is written to, or whose own gradient is wanted.
    Three let the result be one of the unfinished kinds of `deferred.py`, which `input` and `residual` may be too.

    - `defer_backward`: the next block's dgrad applies this one's activation's derivative, and makes the sums for its
      norm or bias.
    - `defer_norm`: the block that adds the result applies this one's norm together with its own, or a max pool does.
    - `squeezed`: `squeeze_map` applies the norm, or gets the means from this block's convolution.
    - `return_input`: the result is `(result, input)`. Every other user of the input must take the second in its place.
      Their gradient is then added in dgrad's epilogue, or without a product in the norm's backward.

    With `norm_groups`, a convolution's result is `(y, stats)`, for a group norm of y; 0 stands for an instance norm.
    `stats` is None where that norm had better measure them itself.
    """
    chain, name = (activation, None) if isinstance(activation, Chain) else (None, activation)
    check_activation("block", name)
    flags = defer_backward, return_input, defer_norm or squeezed
    tail = Tail(norm, finished(residual, DeferredNorm), Activation(name, slope), *flags, norm_groups, chain)
    is_conv = isinstance(product, ConvLayer)
    if is_conv and (squeezed or isinstance(input, Gated)):
        found = block_beside_excite(input, product, tail, channels_last, squeezed)  # type: ignore[arg-type]
        if found is not None:
            return (found, finished(input)) if return_input else found
    input = finished(input, (Producer, Shared) if is_conv else Producer)
    is_longer = chain or isinstance(norm, Scaling)
    is_chained = (defer_backward or isinstance(input, Producer) or is_longer) and not return_input
    if is_onnx_export():
        y = _exported_block(input, product, tail)
        result: Any = y if norm_groups is None else (y, None)
    elif isinstance(product, ConvLayer):
        result, input = conv_block(input, product, tail, channels_last)
    elif product and is_chained and can_run_as_conv(input, product, tail):
        result = linear_as_conv(input, product, tail)
    elif norm and not product and (return_input or isinstance(input, Producer)):
        result, input = batch_norm_block(input, tail)
    else:
        input = finished(input)
        result = linear_block(input, product, tail) if product else run_tail(input, None, tail)
    return (result, input) if return_input else result


def _exported_block(y: Tensor, product: ConvLayer | LinearLayer | None, tail: Tail) -> Tensor:
    if isinstance(product, ConvLayer):
        y = exporting.convolve("conv", None, y, product)
    elif product is not None:
        y = torch.nn.functional.linear(y, *product)
    norm: Norm | Scaling | None = tail.norm
    if isinstance(norm, Scaling):
        y = norm.applied(y, product.weight.ndim - 2)  # type: ignore[union-attr]
    elif norm:
        y = torch.nn.functional.batch_norm(y, *norm.vectors, norm.training, norm.momentum or 0.0, norm.eps)
        y = y if norm.gate is None else y * norm.gate
    return run_tail(y, None, tail._replace(norm=None))
