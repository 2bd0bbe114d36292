"""`cat` along channels without a copy: each part is written straight into its slice of one buffer.

A call that is `placed` offers its slice to the op that makes its result, and `joined` copies only the parts that did
not take theirs. Both return the `Buffer` for the next step, so a stage may end between any two of them. To autograd a
part is an ordinary result with gaps in its strides. Nothing is written twice, and each view counts its own versions.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritonops.autograd.common.arguments import empty, is_channels_last, needs_gradient
from tritonops.autograd.common.generated import Generated
from tritonops.autograd.common.operator import Operator, offers
from tritonops.autograd.common.records import Gradients, Names, eager_function
from tritonops.autograd.elementwise import add
from tritonops.autograd.shapes import CatOp, cat
from tritonops.geometry import Ints
from tritonops.kernels.arguments import Maybe
from tritonops.runtime import Target, poisoned, target_for
from tritonops.runtime.routes import is_plain_call

Span = tuple[int, int]  # a first channel, and the one after the last


class Buffer(NamedTuple):
    """The memory of a `cat`, and of the cats among its parts. It takes its other sizes from the first part."""

    channels: int  # 0 once something has not fitted, after which every `cat` is a copy
    channels_first: bool = False  # whatever layout the parts would have had
    memory: Maybe = None
    filled: tuple[Span, ...] = ()

    def opened(self, like: Tensor) -> Buffer:
        if self.memory is not None:
            return self
        shape = (len(like), self.channels, *like.shape[2:])
        return self._replace(memory=poisoned(empty(like, shape, is_channels_last(like) and not self.channels_first)))

    def holds(self, part: Tensor, span: Span) -> bool:
        """Whether `part` has the sizes and the type of this span. With one pixel, its layout could not be told."""
        like = part if self.memory is None else self.memory
        if not self.channels or part.ndim < 3 or part.shape[2:].numel() < 2 or not part.numel():
            return False
        shape = (len(like), span[1] - span[0], *like.shape[2:])
        return (part.shape, part.dtype, part.device) == (shape, like.dtype, like.device)

    def suits_layout(self, part: Tensor) -> bool:
        return self.memory is None or self.channels_first or is_channels_last(part) == is_channels_last(self.memory)

    def slice(self, span: Span) -> Tensor:
        assert self.memory is not None
        return self.memory[:, span[0] : span[1]].data

    def with_filled(self, span: Span) -> Buffer:
        """Note a write. The memory is a new tensor then, so that a stage returns it as one of its results."""
        assert self.memory is not None
        return self._replace(memory=self.memory.data, filled=(*self.filled, span))


CLOSED = Buffer(0)


class _Offer:
    """Gives a span of a buffer to the first result that fits it."""

    def __init__(self, buffer: Buffer, span: Span) -> None:
        self.buffer, self.span = buffer, span
        self.taken: Maybe = None

    def __call__(self, op: Operator, target: Target, results: Any) -> Any:
        """Run the op's kernels, and return its results, of which the first may have become the span."""
        first, *others = results if type(results) is tuple else (results,)
        is_open = self.taken is None and op.takes_slice and not (others and isinstance(op, Generated))
        if not (is_open and self.buffer.holds(first, self.span) and self.buffer.suits_layout(first)):
            op.kernels(target, results)
            return results
        self.buffer = self.buffer.opened(first)
        self.taken = self.buffer.slice(self.span)
        results = (self.taken, *others) if type(results) is tuple else self.taken
        if isinstance(op, Generated):
            op.kernels_into(target, self.taken)
        else:
            op.kernels(target, results)
        return results

    def buffer_after(self, result: Any) -> Buffer:
        """If an earlier step of the call took the span, backward may need what is there, so nothing may replace it."""
        if self.taken is None:
            return self.buffer
        while isinstance(result, tuple):
            result = result[0]
        is_there = is_plain_call((result,)) and _place_of(result) == _place_of(self.taken)
        return self.buffer.with_filled(self.span) if is_there else CLOSED


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def placed(function: Callable[..., Any]) -> Callable[..., tuple[Any, Buffer]]:
    """Return `function` with the keywords `into` and `span`. It returns its own result, and the buffer afterwards.

    `untracked` is for a result that backward may read, in a buffer that the caller may write to. It is then placed
    only with gradients off.
    """

    @functools.wraps(function)
    def call(*args: Any, into: Buffer, span: Span, untracked: bool = False, **kwargs: Any) -> tuple[Any, Buffer]:
        if not is_plain_call(()) or (untracked and torch.is_grad_enabled()):
            return function(*args, **kwargs), into
        offer = offers[threading.get_ident()] = _Offer(into, span)
        try:
            result = function(*args, **kwargs)
        finally:
            offers.pop(threading.get_ident(), None)
        return result, offer.buffer_after(result)

    return call


def joined(parts: Sequence[Tensor], *, into: Buffer, bounds: Ints, any_layout: bool = False) -> tuple[Tensor, Buffer]:
    """Return `cat(parts, 1)` as a view of the buffer, and the buffer afterwards. The parts lie between the `bounds`.

    The result has the layout that `cat` would give it, unless it may have `any_layout`.
    """
    spans, is_plain = list(itertools.pairwise(bounds)), all(isinstance(part, Tensor) for part in parts)
    target = target_for(parts[0]) if is_plain and is_plain_call(tuple(parts)) else None
    buffer = into.opened(parts[0]) if target and into.holds(parts[0], spans[0]) else CLOSED
    if not (target and all(map(buffer.holds, parts, spans)) and (any_layout or all(map(buffer.suits_layout, parts)))):
        return cat(parts, 1), CLOSED
    for is_filled, run in itertools.groupby(range(len(parts)), lambda place: spans[place] in buffer.filled):
        if not is_filled:
            places = list(run)
            missing = buffer.slice((bounds[places[0]], bounds[places[-1] + 1]))
            CatOp(1, tuple(parts[place] for place in places)).kernels(target, missing)
    whole = bounds[0], bounds[-1]
    return as_cat(buffer.slice(whole), parts), buffer.with_filled(whole)


def as_cat(values: Tensor, parts: Sequence[Tensor]) -> Tensor:
    """Return `values`, which are those of `cat(parts, 1)` already, with the backward of that."""
    return _as_cat(lambda: values, *parts) if needs_gradient(*parts) else values


def _keep_widths(ctx: Any, result: Callable[[], Tensor], *parts: Tensor) -> Tensor:
    ctx.dim, ctx.sizes = 1, [part.shape[1] for part in parts]
    return result()


_as_cat = eager_function("_Joined", (), _keep_widths, CatOp.backward)


def split_and_whole(input: Tensor, widths: Ints, owns_gradient: bool) -> tuple[Tensor, ...]:
    """Return `input.split(widths, 1)`, and last the input again, for a `cat` that would take all those pieces.

    Their gradients are added to that of the whole. With `owns_gradient` nothing else reads that, so they add in place.
    """
    if is_plain_call((input,)) and needs_gradient(input):
        return _split_and_whole((tuple(widths), owns_gradient), input)
    return (*input.split(list(widths), 1), input)


def _split(ctx: Any, options: tuple[Ints, bool], input: Tensor) -> tuple[Tensor, ...]:
    ctx.widths, ctx.owns_gradient = options
    ctx.set_materialize_grads(False)
    return (*input.split(list(ctx.widths), 1), input.view_as(input))


def _add_pieces(ctx: Any, needs: Names, *grads: Maybe) -> Gradients:
    *pieces, whole = grads
    given = [piece for piece in pieces if piece is not None]
    if not given:
        return {"input": whole}
    if whole is None:  # no gradient has come through the `cat`
        whole = given[0].new_zeros(()).expand(given[0].shape[0], sum(ctx.widths), *given[0].shape[2:])
    elif ctx.owns_gradient and not torch.is_grad_enabled() and is_plain_call(grads):
        for total, piece in zip(whole.data.split(list(ctx.widths), 1), pieces, strict=True):
            if piece is not None:
                add(total, piece, out=total)
        return {"input": whole}
    pairs = zip(whole.split(list(ctx.widths), 1), pieces, strict=True)
    return {"input": cat([total if piece is None else add(total, piece) for total, piece in pairs], 1)}


_split_and_whole = eager_function("_SplitAndWhole", ("input",), _split, _add_pieces)
