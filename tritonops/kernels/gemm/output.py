"""What an epilogue reads and writes: its tensors at a launch, and their forms in a plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import triton.language as tl

from tritonops.kernels.common.indexing import encode_sizes
from tritonops.kernels.common.tile_io import Layout, layout_of
from tritonops.kernels.common.views import broadcast, tile_reach
from tritonops.kernels.norm.batch.columns import encode_steps
from tritonops.runtime import Spec, Target


class Dact(NamedTuple):
    """The tensors of the layer that made a convolution's input. The first three have the strides of y."""

    # Where its activation's derivative is taken, or the bytes of a `relu_mask`. None normalizes `unnormalized` again.
    saved: Any = None
    unnormalized: Any = None  # the input of its batch norm
    shortcut: Any = None  # the input of a second batch norm, whose result was its residual
    shortcut_stats: Any = None  # that norm's, (2, channels)
    bias_sums: Any = None  # written, (tiles, channels): Σ g, with g the gradient behind the activation
    scale_sums: Any = None  # Σ g × (unnormalized − mean) × rstd
    shortcut_sums: Any = None  # the same for the shortcut


class Extras(NamedTuple):
    """The tensors of an epilogue, each None where it is not wanted."""

    bias: Any = None
    residual: Any = None
    preactivation: Any = None  # written, with the strides of y, for a backward that cannot work from y
    welford: Any = None  # written: the count, mean and M2 of each tile's channels
    norm: Any = None  # a batch norm's `Parameters`: applied, or with `dact` differentiated
    dact: Any = None
    nan_flag: Any = None  # an int32 that is set to 1 if a result is NaN


NO_EXTRAS = Extras()


class Epilogue(NamedTuple):
    """The part of an epilogue that a plan fixes."""

    y: Layout
    residual: Layout
    bias_stride: int
    norm_steps: Any
    channels: tuple[int, ...]  # encoded
    # These two say whether `Extras` has a norm and a dact: Triton 3.6 cannot compare a tuple that holds a None.
    EPS: Any
    DACT: Any
    REDUCES: Any
    MASK_RUN: Any  # how many bytes of a `relu_mask` one load may take
    PIXELS: Any
    ACTIVATION: Any
    BY_TMA: Any  # whether y is a pair, of a descriptor and the corner of the tile's box
    HAS_PTX: Any  # whether the target takes inline PTX


class Output(NamedTuple):
    """The result of a GEMM as its plan sees it. The channels are the last axis."""

    y: Spec
    residual: Spec | None = None  # of y's shape, with zero strides where it is broadcast
    bias: Spec | None = None
    activation: str | None = None
    keeps_preactivation: bool = False
    reduces: bool = False  # over the rows of each tile, for statistics or sums
    norm: tuple[float, tuple[Any, ...]] | None = None  # its eps, and the strides of its parameters
    dact_reads: float | None = None  # in tensors like y, of which a mask is a fraction; None without dact
    split_stride: int = 0  # where y holds partial sums, the distance from one split's to the next's
    splits: int = 1
    pixels: int = 1  # whose channels lie side by side along the last axis
    sums_by_image: bool = False  # each image gets statistics of its own, so the sums of several tiles must stay apart

    @property
    def reach(self) -> int:
        return max(tile_reach(self.y) + self.split_stride * (self.splits - 1), tile_reach(self.residual or self.y))

    @property
    def bytes(self) -> int:
        written = self.y.bytes * self.splits * (1 + self.keeps_preactivation)
        return (
            written
            + int(self.y.bytes * (self.dact_reads or 0))
            + sum(spec.bytes for spec in (self.residual, self.bias) if spec)
        )

    @property
    def has_dact(self) -> bool:
        return self.dact_reads is not None

    @property
    def only_stores(self) -> bool:
        """Whether the epilogue is short: one store, no load of a tile, no sum, and few instructions for each value."""
        is_long = self.keeps_preactivation or self.activation in ("gelu", "tanh", "elu", "mish")
        return not (is_long or self.residual or self.reduces or self.has_dact)

    def slices(self, per_thread: int) -> int:
        """In how many parts to finish a tile of which each thread holds this many values, so that none spills."""
        return 2 if self.dact_reads and per_thread > 64 else 1

    def broadcast(self) -> Output:
        return self._replace(residual=self.residual and broadcast(self.residual, self.y.shape))

    def viewed(self, view: Callable[[Spec], Spec]) -> Output:
        return self._replace(y=view(self.y), residual=self.residual and view(self.residual))

    def epilogue(self, target: Target, row_axes: int, run: int = 1, by_tma: bool = False) -> Epilogue:
        """For a kernel that numbers its rows by the split and y's first `row_axes` axes. `run` is `layout_of`'s."""

        def layout(spec: Spec) -> Layout:
            split = spec._replace(shape=(self.splits, *spec.shape), strides=(self.split_stride, *spec.strides))
            return layout_of(split, 1 + row_axes, run)

        bias_stride = self.bias.strides[0] if self.bias else 0
        eps, steps = (self.norm[0], encode_steps(self.norm[1])) if self.norm else (None, None)
        layouts = layout(self.y), layout(self.residual or self.y)
        channels, has_mask = self.y.shape[-1] // self.pixels, (self.dact_reads or 0) % 1 > 0  # only it is a fraction
        mask_run = 4 if has_mask and channels % 32 == 0 else 1
        fixed = (
            eps,
            self.has_dact,
            self.reduces,
            mask_run,
            self.pixels,
            self.activation,
            by_tma,
            target.backend == "cuda",
        )
        return Epilogue(*layouts, bias_stride, steps, encode_sizes([channels]), *map(tl.constexpr, fixed))
