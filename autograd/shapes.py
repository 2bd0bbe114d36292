"""cat and reshape."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import check_dtype, check_tensors, empty, is_channels_last
from tritonops.autograd.common.destinations import into
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names
from tritonops.codegen import plans
from tritonops.codegen.binding import bind, with_result_strides
from tritonops.codegen.builder import FusionError, Value
from tritonops.codegen.expression import DTYPES, WIDE_UNSIGNED
from tritonops.codegen.formula import Formula
from tritonops.errors import ArgumentError
from tritonops.geometry import Ints, dense_strides, holds, merge_axes, surely
from tritonops.kernels.arguments import SymInts
from tritonops.kernels.common.concatenation import plan_cat
from tritonops.runtime import Target, launch, spec_of
from tritonops.runtime.routes import is_plain_call

_DTYPES = tuple(DTYPES.values())


def _takes_part(tensor: torch.Tensor) -> bool:
    """Whether its shape must agree with the others'. As in PyTorch, (0,) may be joined to any."""
    return tensor.dim() != 1 or tensor.shape[0] != 0


class CatOp(Operator, name="cat"):
    """The tensors joined along `dim`."""

    dim: int
    tensors: tuple[torch.Tensor, ...]

    def outputs(self) -> torch.Tensor:
        dim, tensors = self.dim, self.tensors
        dtypes = {tensor.dtype for tensor in tensors}
        if len(dtypes) > 1 and dtypes.intersection(WIDE_UNSIGNED):
            raise ArgumentError(f"cat: got dtypes {sorted(map(str, dtypes))}; uint16, uint32 and uint64 join no other")
        parts = [tensor for tensor in tensors if _takes_part(tensor)] or [tensors[0]]
        first, rank = parts[0], parts[0].dim()
        if _takes_part(first) and not -rank <= dim < rank:
            raise IndexError(f"cat: dim must be from {-rank} to {rank - 1}, got {dim}")
        dim %= rank
        for part in parts:
            if part.dim() != rank or any(part.shape[axis] != first.shape[axis] for axis in range(rank) if axis != dim):
                raise ArgumentError(
                    f"cat: tensors must have the same sizes except in dimension {dim}, "
                    f"got shapes {tuple(first.shape)} and {tuple(part.shape)}"
                )
        shape = (*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :])
        channels_last = all(
            is_channels_last(part) for part in [part for part in parts if not surely(part.numel() == 0)] or parts
        )
        return empty(first, shape, channels_last, functools.reduce(torch.promote_types, dtypes))

    def kernels(self, target: Target, y: torch.Tensor) -> None:
        if parts := tuple([tensor for tensor in self.tensors if tensor.numel()]):
            for plan, batch in plan_cat(spec_of(y), tuple(map(spec_of, parts)), self.dim % y.dim(), target):
                launch(plan, y, parts[batch])

    kernels_into = kernels

    def reference(self) -> torch.Tensor:
        return torch.cat(self.tensors, self.dim)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.dim = self.dim % output.dim()
        ctx.sizes = [tensor.shape[ctx.dim] if _takes_part(tensor) else None for tensor in self.tensors]

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: torch.Tensor) -> Gradients:
        """Return views, so that nothing is launched."""
        views = grad.split([size or 0 for size in ctx.sizes], ctx.dim)
        return {place: views[place].flatten() if ctx.sizes[place] is None else views[place] for place in needs}


@exported_as(torch.cat)
def cat(tensors: Sequence[torch.Tensor], dim: int = 0, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Join tensors along an existing axis.

    It differs from `torch.cat` only in layout. The result is channels-last if every input that has elements is, at any
    rank, while PyTorch gives a contiguous result beside an empty input or at rank 3. One launch copies up to 64 inputs,
    or fewer if their axes do not merge into two. The gradients are views of the incoming gradient.

    Args:
        tensors: A list or tuple of tensors whose sizes agree on every axis but `dim`. They may have any strides and
            different dtypes, and may be empty.
        dim: The axis to join along.
        out: A tensor to write the result to.

    Example:
        >>> tritonops.cat([torch.tensor([[1, 2]]), torch.tensor([[0.5]])], dim=1)
        tensor([[1.0000, 2.0000, 0.5000]])
    """
    if not isinstance(tensors, (tuple, list)):
        raise TypeError(f"cat: tensors must be a tuple or list of tensors, got {type(tensors).__name__}")
    if not tensors:
        raise ArgumentError("cat: expected a non-empty list of Tensors")
    for position, tensor in enumerate(tensors):
        if isinstance(tensor, Value):
            raise FusionError("fuse: cannot fuse cat")
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"cat: tensors[{position}] must be a tensor, got {type(tensor).__name__}")
        check_dtype("cat", f"tensors[{position}]", tensor, _DTYPES)
        if tensor.dim() == 0:
            raise ArgumentError(f"cat: zero-dimensional tensor (at position {position}) cannot be concatenated")
        if tensor.device != tensors[0].device:
            raise ArgumentError(
                f"cat: the tensor of shape {tuple(tensors[0].shape)} is on {tensors[0].device} but the one of shape "
                f"{tuple(tensor.shape)} is on {tensor.device}; use one device"
            )
    op = CatOp(operator.index(dim), tuple(tensors))
    if out is None:
        return op.run()
    if is_plain_call((out, *tensors)) and any(_overlaps(out, tensor) for tensor in tensors):
        raise ArgumentError("cat: unsupported operation: an input and out refer to a single memory location")
    return into("cat", op, out)


def _overlaps(out: torch.Tensor, tensor: torch.Tensor) -> bool:
    """Whether two tensors without gaps overlap. PyTorch judges no others, and `into` writes those through a copy."""
    if out is tensor or not isinstance(out, torch.Tensor) or not (out.is_contiguous() and tensor.is_contiguous()):
        return out is tensor
    return out.data_ptr() < tensor.data_ptr() + tensor.nbytes and tensor.data_ptr() < out.data_ptr() + out.nbytes


_COPY = Formula("reshape", lambda input: input)


class ReshapeOp(Operator, name="reshape"):
    """The copy that `reshape` makes where no view will do."""

    input: torch.Tensor
    shape: SymInts

    def outputs(self) -> torch.Tensor:
        if math.prod(self.shape) != self.input.numel():
            raise _impossible(self.input, self.shape, "the numbers of elements differ")
        return self.input.new_empty(self.shape)

    def kernels(self, target: Target, y: torch.Tensor) -> None:
        x = self.input
        plans.run(with_result_strides(bind(_COPY, (x,)), dense_strides(x.shape)), target, (x,), (y,))

    def reference(self) -> torch.Tensor:
        return self.input.reshape(self.shape)

    def setup_context(self, ctx: Any, output: Any) -> None:
        ctx.shape = tuple(self.input.shape)

    @staticmethod
    def backward(ctx: Any, needs: Names, grad: torch.Tensor) -> Gradients:
        return {"input": reshape(grad, ctx.shape, allowzero=True)}


@exported_as(exporting.reshape)
def reshape(input: torch.Tensor, shape: Sequence[int], *, allowzero: bool = False) -> torch.Tensor:
    """Give a tensor another shape, as a view if its strides allow one and as a contiguous copy otherwise.

    It follows ONNX's Reshape. So unlike in `torch.reshape`, a size of 0 copies the input's size on that axis.

    Args:
        input: A tensor.
        shape: The new sizes, as a list or tuple. One of them may be -1, and is then inferred from the others.
        allowzero: Whether a size of 0 means an empty axis, as it does in PyTorch.

    Example:
        >>> tritonops.reshape(torch.ones(2, 3, 4), (0, -1)).shape
        torch.Size([2, 12])
    """
    check_tensors("reshape", input=input)
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"reshape: shape must be a tuple or list of ints, got {type(shape).__name__}")
    sizes = _resolved(
        input, [size if isinstance(size, (int, torch.SymInt)) else operator.index(size) for size in shape], allowzero
    )
    return input.reshape(sizes) if _is_viewable(input, sizes) else ReshapeOp(input, sizes).run()


def _impossible(input: torch.Tensor, shape: Sequence[Any], reason: str) -> ArgumentError:
    return ArgumentError(
        f"reshape: cannot give a tensor of shape {tuple(input.shape)} the shape {tuple(shape)}: {reason}"
    )


def _resolved(input: torch.Tensor, shape: Sequence[Any], allowzero: bool) -> Ints:
    if any(surely(size < -1) for size in shape) or len([size for size in shape if surely(size == -1)]) > 1:
        raise _impossible(input, shape, "sizes must be 0 or more, but for one of -1")
    if not allowzero and any(surely(size == 0) for size in shape[input.dim() :]):
        raise _impossible(input, shape, "a 0 has no size to copy; pass allowzero=True for an empty axis")
    sizes = [input.shape[axis] if not allowzero and surely(size == 0) else size for axis, size in enumerate(shape)]
    known = math.prod([size for size in sizes if size != -1])
    if any(size == -1 for size in sizes):
        if not holds(known != 0):
            raise _impossible(input, shape, "beside a size of 0, -1 could be any size")
        sizes = [input.numel() // known if size == -1 else size for size in sizes]
    if not holds(math.prod(sizes) == input.numel()):
        raise _impossible(input, shape, "the numbers of elements differ")
    return tuple(sizes)


def _is_viewable(input: torch.Tensor, shape: Ints) -> bool:
    """Whether no new axis straddles a break in the input's strides."""
    if (not torch.compiler.is_compiling() and input.is_contiguous()) or surely(input.numel() == 0):
        return True
    runs, _ = merge_axes(input.shape, input.stride())
    ends = list(itertools.accumulate(shape, operator.mul))
    return all(any(surely(end == run) for end in ends) for run in itertools.accumulate(runs, operator.mul))
