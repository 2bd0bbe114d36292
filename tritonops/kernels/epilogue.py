"""The one epilogue of every convolution and matmul: y = activation(alpha × product + bias + beta × residual)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.activations import activate
from tritonops.kernels.moments import store_tile_moments
from tritonops.kernels.tile_io import Layout, layout_of, load_tile, store_tile
from tritonops.kernels.views import broadcast, tile_reach
from tritonops.runtime import Spec


class Extras(NamedTuple):
    """The tensors of an epilogue, each None where it is not wanted."""

    bias: Any = None
    residual: Any = None
    preactivation: Any = None  # written, with the strides of y, for a backward that cannot work from y
    moments: Any = None  # written: the count, mean and M2 of each tile's channels


class Epilogue(NamedTuple):
    """The part of an epilogue that a plan fixes."""

    y: Layout
    residual: Layout
    bias_stride: int
    CHANNELS: Any  # read only for the moments
    ACTIVATION: Any


class Output(NamedTuple):
    """The result of a product as its plan sees it, with the channels as the last axis."""

    y: Spec
    residual: Spec | None = None  # of y's shape, with zero strides where it is broadcast
    bias: Spec | None = None
    activation: str | None = None
    keeps_preactivation: bool = False
    keeps_moments: bool = False
    split_stride: int = 0  # where y holds partial sums, the distance from one split's to the next's
    splits: int = 1

    @property
    def reach(self) -> int:
        return max(tile_reach(self.y) + self.split_stride * (self.splits - 1), tile_reach(self.residual or self.y))

    @property
    def bytes(self) -> int:
        written = self.y.bytes * self.splits * (1 + self.keeps_preactivation)
        return written + sum(spec.bytes for spec in (self.residual, self.bias) if spec)

    def broadcast(self) -> Output:
        return self._replace(residual=self.residual and broadcast(self.residual, self.y.shape))

    def viewed(self, view: Callable[[Spec], Spec]) -> Output:
        return self._replace(y=view(self.y), residual=self.residual and view(self.residual))

    def epilogue(self, row_axes: int, run: int = 1) -> Epilogue:
        """For a kernel that numbers its rows by the split and y's first `row_axes` axes. `run` is `layout_of`'s."""

        def layout(spec: Spec) -> Layout:
            split = spec._replace(shape=(self.splits, *spec.shape), strides=(self.split_stride, *spec.strides))
            return layout_of(split, 1 + row_axes, run)

        channels = tl.constexpr(self.y.shape[-1] if self.keeps_moments else 0)
        bias_stride = self.bias.strides[0] if self.bias else 0
        activation = tl.constexpr(self.activation)
        return Epilogue(layout(self.y), layout(self.residual or self.y), bias_stride, channels, activation)


@triton.jit
def finish(
    product: tl.tensor,
    tile: tl.tensor,
    rows: tl.tuple,
    live_rows: tl.tensor,
    columns: tl.tuple,
    live_columns: tl.tensor,
    y: tl.tensor,
    extras: Extras,
    scalars: tl.tuple,
    epilogue: Epilogue,
    INDEX: tl.constexpr,
) -> None:
    """Apply the epilogue to a [rows, columns] tile of the product and store it.

    The last coordinate of a column is its channel. `tile` numbers the tiles of rows, for the moments. Axis 1 of every
    product's grid is the split of its reduction, which `rows` leaves out.
    """
    alpha, beta, slope = scalars
    rows = (tl.program_id(1),) + rows
    channel = columns[len(columns) - 1]
    z = product
    if z.dtype.is_floating():
        z *= alpha.to(z.dtype)
    if extras.bias is not None:
        z += tl.load(extras.bias + channel.to(INDEX) * epilogue.bias_stride, live_columns, other=0).to(z.dtype)[None, :]
    if extras.residual is not None:
        residual = load_tile(extras.residual, epilogue.residual, rows, live_rows, columns, live_columns, INDEX)
        z += beta.to(z.dtype) * residual.to(z.dtype)
    if extras.preactivation is not None:
        store_tile(extras.preactivation, epilogue.y, z, rows, live_rows, columns, live_columns, INDEX)
    result = activate(z, slope, epilogue.ACTIVATION).to(y.dtype.element_ty)
    store_tile(y, epilogue.y, result, rows, live_rows, columns, live_columns, INDEX)
    if extras.moments is not None:  # of y as it is stored, after rounding
        stored = result.to(z.dtype)
        store_tile_moments(extras.moments, tile, stored, live_rows, channel, live_columns, epilogue.CHANNELS)
