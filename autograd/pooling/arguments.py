"""From a caller's pooling arguments to an op's: checks, padding, output sizes, and PyTorch's own rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops.autograd.common import exporting
from tritonops.autograd.common.arguments import FLOAT_DTYPES, check_dtype, is_channels_last, widened
from tritonops.autograd.common.exporting import exported_as
from tritonops.autograd.elementwise import mul
from tritonops.autograd.fused import fuse
from tritonops.autograd.pooling.ops import AvgPoolOp, Divisor, LpPoolOp, MaxPoolOp, Pooling
from tritonops.errors import ArgumentError
from tritonops.geometry import Ints, Sliding, make_window, per_axis

OutputSize = int | Sequence[int | None]

_ORDERED_DTYPES = (*FLOAT_DTYPES, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# Where PyTorch's own pool gives a channels-first result whatever its input.
_ALWAYS_CHANNELS_FIRST = ("avg_pool3d", "lp_pool3d", "adaptive_avg_pool3d", "adaptive_max_pool3d", "max_pool1d")

_magnitude = fuse(lambda input: input.abs())
_negative_magnitude = fuse(lambda input: -input.abs())


def _is_known_equal(kernel: Ints, sizes: Ints) -> bool:
    """Compare them without a guard, which would make a traced graph refuse the one size that equals the kernel's."""
    if not torch.compiler.is_compiling():
        return kernel == sizes
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return all(statically_known_true(a == b) for a, b in zip(kernel, sizes, strict=True))


def _sliding_geometry(op: str, sizes: Ints, as_pytorch: bool, sliding: Sliding) -> tuple[Ints, Ints]:
    kernel_size, stride, padding, dilation, ceil_mode = sliding
    if stride is None or (isinstance(stride, (tuple, list)) and not stride):
        stride = kernel_size
    window = make_window(op, sizes, kernel_size, stride, padding, dilation)
    named = isinstance(padding, str)
    for kernel, extent, before, after in zip(window.kernel, window.extent, window.before, window.after, strict=True):
        if not named and max(before, after) > (kernel // 2 if as_pytorch else extent - 1):
            limit = "at most half of" if as_pytorch else "smaller than"
            raise ArgumentError(
                f"{op}: padding must be {limit} the window, got {padding} for kernel_size {kernel_size}"
            )
    # A named padding settles the output's size by itself.
    outputs = window.output_sizes(sizes, bool(ceil_mode) and not named)
    if min(outputs) < 1:
        raise ArgumentError(
            f"{op}: a window of extent {window.extent} does not fit in an input of size {sizes} with padding {padding}"
        )
    if _is_known_equal(window.kernel, sizes) and window.extent == sizes and max(window.before + window.after) == 0:
        return outputs, ()  # a global pool, whose kernel does not depend on the size
    return outputs, window.kernel + window.stride + window.dilation + window.before + window.after


@functools.lru_cache(maxsize=1024)
def _cached_geometry(op: str, sizes: Ints, as_pytorch: bool, sliding: Sliding, spelling: str) -> tuple[Ints, Ints]:
    return _sliding_geometry(op, sizes, as_pytorch, sliding)


def _geometry(op: str, sizes: Ints, as_pytorch: bool, where: Sliding | OutputSize) -> tuple[Ints, Ints]:
    """The `output_size` and `window` of an op."""
    if 0 in sizes:
        raise ArgumentError(f"{op}: the pooled axes must not be empty, got sizes {sizes}")
    if not isinstance(where, Sliding):
        if isinstance(where, (tuple, list)):
            if len(where) != len(sizes):
                raise ArgumentError(f"{op}: output_size must be an int or have {len(sizes)} entries, got {where}")
            where = [size if wanted is None else wanted for size, wanted in zip(sizes, where, strict=True)]
        return per_axis(op, "output_size", where, len(sizes), minimum=0), ()  # type: ignore[arg-type]
    if not torch.compiler.is_compiling():
        try:
            return _cached_geometry(op, sizes, as_pytorch, where, repr(where))  # 2.0 equals 2, but is refused
        except TypeError:
            pass  # a list or a symbolic size cannot be a key
    return _sliding_geometry(op, sizes, as_pytorch, where)


def _pool(
    op: str,
    rank: int | None,
    input: Tensor,
    where: Sliding | OutputSize,
    call: Callable[[Tensor, Pooling], Any],
    any_order: bool = True,
) -> Any:
    """Bring `input` to the form (N, C, *pooled axes), and `call` an op on it. `rank` is None for any.

    Unless `any_order`, the pooled axes must keep their order, as for indices.
    """
    (input,) = widened(op.replace("lp_", "avg_"), input)  # PyTorch's Lp pool is an average pool of powers.
    kernel_size = where.kernel_size if isinstance(where, Sliding) else None
    across_channels = rank is None and isinstance(kernel_size, (tuple, list)) and len(kernel_size) == input.ndim - 1
    across_channels = across_channels and input.ndim > 1
    if rank is not None and input.ndim not in (rank + 1, rank + 2):
        raise ArgumentError(f"{op}: input must have {rank + 1} or {rank + 2} axes, got shape {tuple(input.shape)}")
    if rank is None and input.ndim < 3 and not across_channels:
        raise ArgumentError(f"{op}: input must be (N, C, *spatial) with a spatial axis, got shape {tuple(input.shape)}")
    if rank is not None and input.shape[-rank - 1] == 0 and not op.startswith("adaptive_avg"):
        raise ArgumentError(f"{op}: only the batch may be empty, got an input of shape {tuple(input.shape)}")
    if not across_channels and input.ndim - 1 != rank:
        channels_last = op not in _ALWAYS_CHANNELS_FIRST and is_channels_last(input)
        return call(input, Pooling(*_geometry(op, tuple(input.shape[2:]), rank is not None, where), channels_last))
    outputs, window = _geometry(op, tuple(input.shape[1:]), rank is not None, where)
    if across_channels and any_order and is_channels_last(input):
        # Pool with the channels as the last axis, where they lie in memory.
        axes = len(outputs)
        window = tuple(
            window[start + (axis + 1) % axes] for start in range(0, len(window), axes) for axis in range(axes)
        )
        pooled = call(input.movedim(1, -1).unsqueeze(1), Pooling((*outputs[1:], outputs[0]), window, False))
        return pooled.squeeze(1).movedim(-1, 1)
    results = call(input.unsqueeze(1), Pooling(outputs, window, False))
    return tuple(result.squeeze(1) for result in results) if isinstance(results, tuple) else results.squeeze(1)


def _check_input(op: str, input: Tensor, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"{op}: input must be a tensor, got {type(input).__name__}")
    check_dtype(op, "input", input, dtypes)


@exported_as(exporting.max_pool)
def maximum(op: str, rank: int | None, input: Tensor, where: Sliding | OutputSize, return_indices: bool) -> Any:
    _check_input(op, input, _ORDERED_DTYPES)
    keep = "indices" if return_indices else "winners" if input.requires_grad and torch.is_grad_enabled() else None

    def call(x: Tensor, pooling: Pooling) -> Any:
        y, indices = MaxPoolOp(x, pooling, keep).run()
        return (y, indices) if return_indices else y

    # Which of equal values is first depends on the order of the axes, unless the window has only one.
    kernel_size = where.kernel_size if isinstance(where, Sliding) else None
    one_axis = isinstance(kernel_size, (tuple, list)) and all(size == 1 for size in kernel_size[1:])
    return _pool(op, rank, input, where, call, any_order=one_axis and not return_indices)


@exported_as(exporting.avg_pool)
def average(
    op: str,
    rank: int | None,
    input: Tensor,
    where: Sliding | OutputSize,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    _check_input(op, input)
    if divisor_override is not None:
        if not isinstance(divisor_override, int):
            raise TypeError(f"{op}: divisor_override must be an int or None, got {divisor_override!r}")
        if divisor_override == 0:
            raise ArgumentError(f"{op}: divisor_override must not be zero; None counts the window's elements")
    divisor = Divisor(bool(count_include_pad), divisor_override)
    return _pool(op, rank, input, where, lambda x, pooling: AvgPoolOp(x, pooling, divisor).run())


@exported_as(exporting.lp_pool)
def norm(
    op: str, rank: int | None, input: Tensor, where: Sliding | OutputSize, norm_type: float, absolute: bool
) -> Tensor:
    _check_input(op, input)
    power = float(norm_type)
    if power == 0 or power != power:
        raise ArgumentError(f"{op}: norm_type must be a number other than zero, got {norm_type}")
    if abs(power) == math.inf:
        peak = maximum(op, rank, (_magnitude if power > 0 else _negative_magnitude)(input), where, return_indices=False)
        return peak if power > 0 else mul(peak, -1)
    (input,) = widened("pow.Tensor_Scalar", input)
    return _pool(op, rank, input, where, lambda x, pooling: LpPoolOp(x, pooling, power, absolute).run())
