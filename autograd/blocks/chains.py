"""Runs a block whose activation is a `Chain`, with the chain in the convolution's epilogue."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.chain import Chain, for_kernels, kind_of
from tritonops.autograd.common.arguments import empty, needs_gradient
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.slots import slot
from tritonops.autograd.convolution.chain_producer import chain_producer, dgrad_can_finish
from tritonops.autograd.convolution.chained import ChainedConvolution
from tritonops.autograd.convolution.ops import ConvolutionNormOp, ConvolutionOp, FrozenNorm
from tritonops.autograd.convolution.producer import Shared, as_pixels
from tritonops.autograd.epilogue import Results
from tritonops.codegen.chain_epilogues import FIRST_OPERAND, Z, forward_of
from tritonops.geometry import Ints
from tritonops.kernels import conv as kernels
from tritonops.kernels.arguments import Epilogue, Geometry, Maybe
from tritonops.runtime import Target
from tritonops.runtime.routes import is_plain_call


class ConvolutionChainOp(Operator, name="convolution_chain"):
    """A chain of z = norm(convolution + bias) + residual, and z itself if it `keeps_z`. It has no gradient.

    If it `narrows`, its first result has the input's dtype, and its last is the same in `dtype`.
    """

    input: Tensor
    weight: Tensor
    bias: Maybe
    residual: Maybe
    geometry: Geometry
    norm: FrozenNorm
    text: str
    dtype: torch.dtype
    keeps_z: bool
    narrows: bool
    operands: tuple[Tensor, ...]

    @staticmethod
    def of(layer: ConvolutionNormOp, chain: Chain, keeps_z: bool) -> ConvolutionChainOp:
        conv = layer.conv
        tensors = conv.input, conv.weight, conv.epilogue.bias, conv.epilogue.residual
        options = chain.text, chain.dtype, keeps_z, chain.narrows
        return ConvolutionChainOp(*tensors, conv.geometry, layer.norm, *options, chain.operands)

    @property
    def conv(self) -> ConvolutionOp:
        return ConvolutionOp(self.input, self.weight, Epilogue(self.bias, self.residual), self.geometry)

    @property
    def takes_slice(self) -> bool:
        return not (self.keeps_z or self.narrows)

    def outputs(self) -> Results:
        x, geometry = self.input, self.geometry
        channels = geometry.window.groups * self.weight.shape[1] if geometry.transposed else self.weight.shape[0]
        new = functools.partial(empty, x, (x.shape[0], channels, *geometry.sizes), geometry.channels_last)
        z = new() if self.keeps_z else None
        return (new(), z, new(self.dtype)) if self.narrows else (new(self.dtype), z, None)

    def tail(self, further: Sequence[Maybe] = (None, None)) -> kernels.NormAct:
        """Return the norm and the chain as a kernel takes them. It fills `further`: z and the wide result, if given."""
        z_dtype, wide = [getattr(each, "dtype", None) for each in further]
        generate = functools.partial(forward_of, self.text, z_dtype=z_dtype, wide=wide)
        activation = for_kernels(generate, dict(enumerate(self.operands, FIRST_OPERAND)), self.input.ndim)
        return self.norm.before(activation._replace(results=tuple([each for each in further if each is not None])))

    def kernels(self, target: Target, results: Results) -> None:
        (y, *further), conv = results, self.conv
        kernels.convolve(target, (y, None, None), conv.operands, conv.epilogue, self.tail(further))

    def reference(self) -> Results:
        z, _, _ = ConvolutionNormOp(self.conv, self.norm).reference()
        y = Chain(self.text, self.operands, self.dtype).evaluated(z)
        return (y.to(self.input.dtype), z, y) if self.narrows else (y, z, None)

    def flops(self) -> int:
        return self.conv.flops()


def suits_any_kernel(chain: Chain, shape: Ints, like: Tensor) -> bool:
    """Whether the chain can follow a z of this shape with no backward, and with no need to know a pixel's image."""
    is_plain = is_plain_call(chain.operands) and chain.fits(shape, like) and not needs_gradient(*chain.operands)
    return (
        is_plain and not chain.shares_z and all(kind_of(each.shape, len(shape)) != "image" for each in chain.operands)
    )


def run_with_chain(
    layer: ConvolutionNormOp, chain: Chain, tracked: ChainedConvolution | None, defers: bool, own: Any = None
) -> Any:
    """Return the chain's result, and what `tracked` hands on: the convolution as autograd sees it, if it does.

    An operand that is `own` stands for that value, so that dgrad adds its gradient.
    """
    has_backward = tracked is not None or needs_gradient(*chain.operands)
    op = ConvolutionChainOp.of(layer, chain, chain.shares_z or (has_backward and Z in chain.reads))
    if not has_backward:
        y, z, wide = op.run()
        other = z if wide is None else wide
        return y if other is None else Shared(y, other), None
    if tracked is None:
        with torch.no_grad():
            y, z, wide = op.run()
        z, bias, x = slot(layer.conv.input, y.shape) if z is None else z, None, None
    else:
        made, wide, x = tracked._replace(defers=True, unfolded=op).run()
        y, z, bias, chain = made.y, made.inputs.input, made.inputs.beta, chain.with_operand(own, x)
    producer = chain_producer(chain, y, z, bias, wide)
    return producer if defers and dgrad_can_finish(chain, tuple(y.shape)) else producer.result(), x


def for_pixels(chain: Chain, rows: Ints, batch: int) -> Chain | None:
    """Restate the chain after a linear layer for a `batch` of lines of pixels, if views of its operands can do that."""
    operands = []
    for operand in chain.operands:
        *leading, width = (1,) * (len(rows) + 1 - operand.ndim) + operand.shape
        if tuple(leading) == rows:
            operands.append(as_pixels(operand.view(*leading, width)))
        elif operand.numel() == width or (leading[0] * width == operand.numel() and leading[0] == batch):
            operands.append(operand.reshape(-1, width, 1))
        else:
            return None
    return chain._replace(operands=tuple(operands))
