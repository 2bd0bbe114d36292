"""Windows, padding, output sizes, broadcasting and strides: pure Python on ints, which may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tritonops import _torch
from tritonops.errors import ArgumentError

Ints = tuple[int, ...]
PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

PADDING_NAMES = ("valid", "same", "same_upper", "same_lower")


def _is_decided(condition: Any) -> bool:
    """Whether it is certainly no symbolic bool. Under Dynamo one of those passes for a `bool`."""
    return condition is True or condition is False or not isinstance(condition, (bool, torch.SymBool))


def surely(condition: Any) -> bool:
    """Return `condition`, or false where only data can tell, as for the length of `x[mask]` under torch.compile."""
    if condition is False or _is_decided(condition):  # the usual case, without a second call
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # slow to import, but tracing has done so

    return guard_or_false(condition)


def holds(condition: Any) -> bool:
    """Return `condition`. Where only data can tell, take it as true, and let the traced graph check it."""
    if _is_decided(condition):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    _torch.check(condition)
    return True


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


class Window(NamedTuple):
    """How a filter or a pool slides over the spatial axes. Each field has one entry per axis.

    Tap `t` of output `o` reads input `o * stride + t * dilation - before`.
    """

    kernel: Ints
    stride: Ints
    dilation: Ints
    before: Ints
    after: Ints

    @property
    def extent(self) -> Ints:
        """The distance from the first tap to the last, both included."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def output_sizes(self, sizes: Sequence[int], ceil_mode: bool = False) -> Ints:
        """How many windows fit along each axis; less than 1 where none does."""
        outputs = []
        for size, extent, stride, before, after in zip(
            sizes, self.extent, self.stride, self.before, self.after, strict=True
        ):
            reach = after - extent  # where the last window may start, counted from the input's end
            if ceil_mode:  # a partial one must start before the input ends
                reach = min(reach + stride - 1, max(reach, 0) - 1)
            outputs.append((size + before + reach) // stride + 1)
        return tuple(outputs)

    def transposed_sizes(self, sizes: Sequence[int], output_padding: Sequence[int]) -> Ints:
        """Return the output sizes of a transposed convolution."""
        return tuple(
            (size - 1) * stride + extent - before - after + extra
            for size, extent, stride, before, after, extra in zip(
                sizes, self.extent, self.stride, self.before, self.after, output_padding, strict=True
            )
        )


class Sliding(NamedTuple):
    """A caller's description of a pool's window, not yet checked."""

    kernel_size: PerAxis
    stride: PerAxis | None
    padding: Padding
    dilation: PerAxis
    ceil_mode: bool


def _integer(op: str, name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{op}: {name} must be made of ints, got {value!r}")
    if value < minimum:
        raise ArgumentError(f"{op}: {name} must be at least {minimum}, got {value}")
    is_scalar = not isinstance(value, int) and hasattr(value, "item")  # of numpy or torch; a symbolic int stays one
    return int(value) if is_scalar else value


def _spread(op: str, name: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank):
        raise ArgumentError(f"{op}: {name} must have one entry, or one for each of {rank} spatial axes, got {value}")
    return values * rank if len(values) == 1 else values


def per_axis(op: str, name: str, value: PerAxis, rank: int, minimum: int = 1) -> Ints:
    """Turn an int or a sequence of ints into one checked int per axis. `op` and `name` are for the error message."""
    return tuple(_integer(op, name, entry, minimum) for entry in _spread(op, name, value, rank))


def make_window(
    op: str,
    sizes: Sequence[int],
    kernel: PerAxis,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    transposed: bool = False,
) -> Window:
    """Check a caller's window arguments for an input of spatial `sizes`, and resolve named padding.

    The "same" forms pad so that the output has `ceil(size / stride)` elements, or `size * stride` if `transposed`.
    An odd total puts the extra element after the input, or before it for "same_lower". A negative total is none.
    """
    rank = len(sizes)
    kernel = per_axis(op, "kernel_size", kernel, rank)
    stride = per_axis(op, "stride", stride, rank)
    dilation = per_axis(op, "dilation", dilation, rank)
    if not isinstance(padding, str):
        pairs = [_padding_pair(op, entry) for entry in _spread(op, "padding", padding, rank)]
        return Window(kernel, stride, dilation, tuple(p[0] for p in pairs), tuple(p[1] for p in pairs))
    if padding not in PADDING_NAMES:
        raise ArgumentError(f"{op}: a named padding must be one of {PADDING_NAMES}, got {padding!r}")
    unpadded = Window(kernel, stride, dilation, (0,) * rank, (0,) * rank)
    if padding == "valid":
        return unpadded
    totals = [_same_total(*axis, transposed) for axis in zip(sizes, unpadded.extent, stride, strict=True)]
    less, more = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    before, after = (more, less) if padding == "same_lower" else (less, more)
    return Window(kernel, stride, dilation, before, after)


def _same_total(size: int, extent: int, stride: int, transposed: bool) -> int:
    """Return an axis's total padding, such that a symbolic size cancels out and one graph serves every size."""
    total = extent - stride if transposed else (ceil_div(size, stride) - 1) * stride + extent - size
    return total if extent >= stride else 0 if extent == 1 else max(total, 0)


def _padding_pair(op: str, entry: Any) -> Ints:
    pair = tuple(entry) if isinstance(entry, (tuple, list)) else (entry, entry)
    if len(pair) != 2:
        raise ArgumentError(f"{op}: the padding of one axis must be an int or a (before, after) pair, got {entry}")
    return tuple(_integer(op, "padding", side, 0) for side in pair)


def broadcast_shapes(op: str, *shapes: Sequence[int]) -> Ints:
    """Return the shape that `shapes` broadcast to. The error names the first two that disagree."""
    result: Ints = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        left, right = (1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + tuple(shape)
        if not all(surely(a == 1) or surely(b == 1) or holds(a == b) for a, b in zip(left, right, strict=True)):
            raise ArgumentError(f"{op}: shapes {result} and {tuple(shape)} do not broadcast")
        result = tuple(b if surely(a == 1) else a for a, b in zip(left, right, strict=True))
    return result


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(surely(size == 1) or holds(size == wanted) for size, wanted in pairs)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> Ints:
    """Return the strides that read a tensor as if it were broadcast to `rank` axes: zero along axes of size 1."""
    return (0,) * (rank - len(shape)) + tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))


def axis_order(rank: int, channels_last: bool) -> Ints:
    """Return the axes of an (N, C, ...) tensor from outermost in memory to innermost."""
    return (0, *range(2, rank), 1) if channels_last and rank > 2 else tuple(range(rank))


def dense_strides(shape: Sequence[int], channels_last: bool = False) -> Ints:
    """Return the strides of a tensor with no gaps."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(axis_order(len(shape), channels_last)):
        strides[axis] = step
        step = step if surely(shape[axis] == 0) else step * shape[axis]
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int], channels_last: bool = False) -> bool:
    """Whether a tensor lies as `dense_strides` says. The stride of an axis of size 1 does not matter."""
    return same_layout(shape, strides, dense_strides(shape, channels_last))


def same_layout(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    """Whether two sets of strides place each element of `shape` alike."""
    return all(surely(size == 1) or surely(a == b) for size, a, b in zip(shape, strides, others, strict=True))


def prefers_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether an op's result should be channels-last: PyTorch's `suggest_memory_format`, for any rank."""
    if len(shape) < 3 or strides[1] == 0:
        return False
    least = strides[1]
    for axis in reversed(axis_order(len(shape), channels_last=True)):
        # A tensor whose channel and spatial axes all have size 1 fits both layouts, and counts as channels-first.
        if strides[axis] < least or surely(shape[axis] == 0) or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> tuple[Ints, tuple[Ints, ...]]:
    """Drop axes of size 1, and join neighbours that every tensor walks with one stride.

    Returns the shorter shape and each tensor's strides over it.
    """
    sizes: list[int] = []
    steps: list[Ints] = []
    for axis, size in enumerate(shape):
        if surely(size == 1):
            continue
        inner = tuple(tensor[axis] for tensor in strides)
        if sizes and steps[-1] == tuple(step * size for step in inner):
            sizes[-1], steps[-1] = sizes[-1] * size, inner
        else:
            sizes.append(size)
            steps.append(inner)
    return tuple(sizes), tuple(tuple(step[tensor] for step in steps) for tensor in range(len(strides)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last, both included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
