"""An elementwise chain after a convolution or a norm, such as a scaled residual, a conditioning or Snake.

The kernel that makes z applies the chain in place of an activation. This file has what those kernels' ops share: how
each operand is read, and the chain as a pass of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.common.arguments import needs_gradient
from tritonops.autograd.common.generated import FusedOp
from tritonops.autograd.common.records import Names
from tritonops.autograd.fused import fuse
from tritonops.codegen.chain_epilogues import FIRST_OPERAND, Z, reads_of, replayed
from tritonops.codegen.expression import parse
from tritonops.geometry import Ints, broadcasts_to
from tritonops.kernels.common.activations import ActivationFunction, ActivationSpec, KernelActivation
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.runtime import spec_of


class Chain(NamedTuple):
    """What a block takes in place of an activation: an expression of z and of operands that broadcast to z."""

    text: str
    operands: tuple[Tensor, ...]
    dtype: torch.dtype  # of its result
    shares_z: bool = False  # whether z has other users too
    narrows: bool = False  # whether a convolution would cast its result, which has other users too

    def fits(self, shape: Sequence[int], like: Tensor) -> bool:
        """Whether a kernel that computes a z of this shape, with the dtype and device of `like`, can apply it."""
        wide = accumulator_dtype(like.dtype)
        return accumulator_dtype(self.dtype) == wide and all(
            each.device == like.device and accumulator_dtype(each.dtype) == wide and broadcasts_to(each.shape, shape)
            for each in self.operands
        )

    def with_operand(self, old: Any, new: Tensor) -> Chain:
        return self._replace(operands=tuple([new if each is old else each for each in self.operands]))

    def applied(self, z: Tensor) -> Tensor:
        """Apply it in a pass of its own."""
        return _applied(self.text, self.dtype, z, *self.operands)

    def evaluated(self, z: Tensor) -> Tensor:
        """Apply it in plain PyTorch, or for the backward of an exported program as an op, which has a derivative."""
        (text, *_), tensors, _ = _applied._prepare((self.text, self.dtype, z, *self.operands), {})
        op = FusedOp(text, None, tuple(tensors))
        return (op.run() if needs_gradient(*tensors) else op.reference())[0]

    @property
    def wanted(self) -> Ints:
        """The positions of z, and of the operands that need a gradient."""
        return Z, *[place for place, each in enumerate(self.operands, FIRST_OPERAND) if needs_gradient(each)]

    @property
    def reads(self) -> frozenset[int]:
        """The positions whose values backward needs."""
        return reads_of(self.text, self.wanted)


@fuse
def _applied(text: str, dtype: torch.dtype, *values: Any) -> Any:
    return replayed(parse(text), dict(enumerate(values, Z)), accumulator_dtype(dtype))[0].to(dtype)


def kind_of(shape: Sequence[int], rank: int) -> Literal["vector", "image", "tile"]:
    """Say whether an operand of a z of this rank varies only along the channels, only along the batch, or otherwise."""
    axes = [axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1]
    return "vector" if axes in ([], [1]) else "image" if axes == [0] else "tile"


def for_kernels(
    generate: Callable[[Ints], ActivationFunction], inputs: Mapping[int, Tensor], rank: int, by_image: bool = True
) -> KernelActivation:
    """Sort a chain's inputs by how a kernel reads them, and `generate` its function for that order of positions."""
    kinds: dict[str, dict[int, Tensor]] = {"vector": {}, "tile": {}, "image": {}}
    for position, tensor in inputs.items():
        kind = kind_of(tensor.shape, rank)
        is_tile = kind == "image" and not (by_image and tensor.is_contiguous())
        kinds["tile" if is_tile else kind][position] = tensor
    vectors, tiles, images = (tuple(each.values()) for each in kinds.values())
    steps = tuple([vector.stride(1 - rank) if vector.numel() > 1 else 0 for vector in vectors])
    function = generate(tuple([position for each in kinds.values() for position in each]))
    spec = ActivationSpec(function, steps, tuple(map(spec_of, tiles)))
    return KernelActivation(spec, 0.0, (*vectors, *tiles) or None, images)


def positions_in(needs: Names) -> Ints:
    """Return the positions of z, and of the operands among `needs`."""
    return Z, *[name + FIRST_OPERAND for name in needs if isinstance(name, int)]


def name_at(position: int) -> Any:
    return "input" if position == Z else position - FIRST_OPERAND
