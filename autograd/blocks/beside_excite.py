"""The blocks on either side of a squeeze-excite, where no gradient is needed: they make its means or apply its gate."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from tritonops.autograd.blocks.chains import ConvolutionChainOp
from tritonops.autograd.blocks.plan import Tail
from tritonops.autograd.blocks.products import as_one_op
from tritonops.autograd.blocks.squeeze_excite import Gated, Squeezed, as_map, shape_of_means
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.operator import Operator, compute
from tritonops.autograd.convolution.arguments import ConvLayer
from tritonops.autograd.convolution.ops import ConvolutionNormOp
from tritonops.autograd.convolution.producer import Shared
from tritonops.autograd.epilogue import Results
from tritonops.kernels.arguments import Maybe
from tritonops.reference.batch_normalization import widened
from tritonops.runtime import Target
from tritonops.runtime.routes import is_plain_call


class _GatedConvolutionOp(Operator, name="gated_convolution"):
    """A block whose input is first multiplied by `factors`, and if it `pools`, the mean of each plane of its result."""

    block: ConvolutionNormOp
    factors: Maybe
    pools: bool

    def outputs(self) -> tuple[Tensor, Maybe]:
        y = self.block.outputs()[0]
        return y, y.new_empty(shape_of_means(y)) if self.pools else None

    def kernels(self, target: Target, results: tuple[Tensor, Maybe]) -> None:
        from tritonops.kernels.conv.squeeze_excite import convolve

        conv, factors = self.block.conv, None if self.factors is None else self.factors.contiguous()
        convolve(target, *results, conv.operands, factors, conv.epilogue, self.block.layer)

    def reference(self) -> tuple[Tensor, Tensor]:
        block, conv = self.block, self.block.conv
        if self.factors is not None:
            block = dataclasses.replace(block, conv=dataclasses.replace(conv, input=conv.input * self.factors))
        y = block.reference()[0]
        return y, widened(y).mean(tuple(range(2, y.ndim)), keepdim=True)

    def flops(self) -> int:
        return self.block.flops()


class _GatedChainOp(Operator):
    """A block with a chain, whose input is first multiplied by `factors`. Only plain calls on our kernels reach it."""

    block: ConvolutionChainOp
    factors: Tensor
    schema = "gated_convolution_chain"

    @property
    def takes_slice(self) -> bool:
        return self.block.takes_slice

    def outputs(self) -> Results:
        return self.block.outputs()

    def kernels(self, target: Target, results: Results) -> None:
        from tritonops.kernels.conv.squeeze_excite import convolve

        (y, *further), conv = results, self.block.conv
        convolve(target, y, None, conv.operands, self.factors.contiguous(), conv.epilogue, self.block.tail(further))

    def reference(self) -> Results:
        return dataclasses.replace(self.block, input=self.block.input * self.factors).reference()


def block_beside_excite(input: Any, conv: ConvLayer, tail: Tail, channels_last: bool, pools: bool) -> Any:
    """Return the result of a block that `pools` it or whose input is `Gated`. None if it is no case for inference."""
    x, gate = input if isinstance(input, Gated) else (input, None)
    if not isinstance(x, Tensor) or (tail.chain and pools) or tail.norm_groups is not None or is_onnx_export():
        return None
    op = as_one_op(x, conv, tail, channels_last)
    if op is None or (gate is not None and op.conv.input is not x):  # a gate cannot follow a cast or a padded copy
        return None
    if tail.chain:
        if gate is None or not is_plain_call((x, gate, op.weight)):
            return None
        y, _, wide = compute(_GatedChainOp(op, gate))
        return y if wide is None else Shared(y, wide)
    y, means = _GatedConvolutionOp(op, gate, pools).run()
    return y if means is None else Squeezed(means, as_map(y))
