"""The one epilogue of every convolution and matmul: y = activation(norm(alpha × acc + bias) + beta × residual).

In a dgrad it can instead begin the backward of the layer that made the convolution's input, while the gradient is still
in registers: dact (the multiplication by the activation's derivative), and the sums of a fused batch-norm backward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.activations import activate, times_derivative
from tritonops.kernels.common.indexing import decode_strides, offset_of
from tritonops.kernels.common.matrix_view import Block
from tritonops.kernels.common.relu_mask import load_relu_mask
from tritonops.kernels.common.tile_io import Layout, TileIndex, layout_of, load_tile, store_tile
from tritonops.kernels.common.views import broadcast, tile_reach
from tritonops.kernels.common.welford import store_welford, tile_welford
from tritonops.kernels.norm.batch.columns import column_terms, encode_steps, load_stats
from tritonops.runtime import Spec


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


NO_EXTRAS = Extras()


class Epilogue(NamedTuple):
    """The part of an epilogue that a plan fixes."""

    y: Layout
    residual: Layout
    bias_stride: int
    norm_steps: Any
    # These two say whether `Extras` has a norm and a dact: Triton 3.6 cannot compare a tuple that holds a None.
    EPS: Any
    DACT: Any
    CHANNELS: Any  # read only for statistics, for sums, and with several PIXELS
    PIXELS: Any
    ACTIVATION: Any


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
    def only_stores(self) -> bool:
        """Whether the epilogue is short: one store, no load of a tile, no sum, and few instructions for each value."""
        is_long = self.keeps_preactivation or self.activation in ("gelu", "tanh", "elu", "mish")
        return not (is_long or self.residual or self.reduces or self.dact_reads)

    def slices(self, per_thread: int) -> int:
        """In how many parts to finish a tile of which each thread holds this many values, so that none spills."""
        return 2 if self.dact_reads and per_thread > 64 else 1

    def broadcast(self) -> Output:
        return self._replace(residual=self.residual and broadcast(self.residual, self.y.shape))

    def viewed(self, view: Callable[[Spec], Spec]) -> Output:
        return self._replace(y=view(self.y), residual=self.residual and view(self.residual))

    def epilogue(self, row_axes: int, run: int = 1) -> Epilogue:
        """For a kernel that numbers its rows by the split and y's first `row_axes` axes. `run` is `layout_of`'s."""

        def layout(spec: Spec) -> Layout:
            split = spec._replace(shape=(self.splits, *spec.shape), strides=(self.split_stride, *spec.strides))
            return layout_of(split, 1 + row_axes, run)

        bias_stride = self.bias.strides[0] if self.bias else 0
        eps, steps = (self.norm[0], encode_steps(self.norm[1])) if self.norm else (None, None)
        layouts = layout(self.y), layout(self.residual or self.y)
        channels = self.y.shape[-1] // self.pixels if self.reduces or self.pixels > 1 else 0
        fixed = eps, self.dact_reads is not None, channels, self.pixels, self.activation
        return Epilogue(*layouts, bias_stride, steps, *map(tl.constexpr, fixed))


@triton.jit
def transposed_slices(acc: tl.tensor, y: tl.tensor, SLICES: tl.constexpr) -> tl.tuple:
    """The transpose of a dot's result. For `_dact_epilogue` it may come in two halves, which wait already rounded."""
    if SLICES == 1:
        slices = (acc.T,)
    else:
        halves = acc.to(y.dtype.element_ty).reshape(acc.shape[0], 2, acc.shape[1] // 2)
        first, second = halves.permute(0, 2, 1).split()
        slices = (first.T, second.T)
    return slices


@triton.jit
def _norm_terms(norm: tl.tuple, epilogue: Epilogue, channel: Block, DTYPE: tl.constexpr) -> tl.tuple:
    """The mean, factor and shift of each column, as rows; and its 1 / sqrt(var + eps)."""
    mean, var = load_stats(norm, epilogue.norm_steps, channel, 1, DTYPE)
    eps = tl.full((), epilogue.EPS, DTYPE)
    gamma, shift, rstd = column_terms(norm, epilogue.norm_steps, channel, var, eps, None, False)
    return mean[None, :], (gamma * rstd)[None, :], shift[None, :], rstd


@triton.jit
def _forward_epilogue(
    z: tl.tensor,
    tile: tl.tensor,
    at: TileIndex,
    channel: Block,
    y: tl.tensor,
    extras: Extras,
    scalars: tl.tuple,
    epilogue: Epilogue,
    INDEX: tl.constexpr,
) -> None:
    alpha, beta, slope = scalars
    if z.dtype.is_floating():
        z *= alpha.to(z.dtype)
    if extras.bias is not None:
        z += tl.load(extras.bias + channel.ids.to(INDEX) * epilogue.bias_stride, channel.mask, 0).to(z.dtype)[None, :]
    if epilogue.EPS is not None:
        mean, factor, shift, _ = _norm_terms(extras.norm, epilogue, channel, z.dtype)
        z = z * factor + (shift - mean * factor)
    if extras.residual is not None:
        residual = load_tile(extras.residual, epilogue.residual, at, INDEX)
        z += beta.to(z.dtype) * residual.to(z.dtype)
    # Both are rounded before either is stored, which halves the registers that wait.
    argument, result = z.to(y.dtype.element_ty), activate(z, slope, epilogue.ACTIVATION).to(y.dtype.element_ty)
    store_tile(y, epilogue.y, result, at, INDEX)
    if extras.preactivation is not None:
        store_tile(extras.preactivation, epilogue.y, argument, at, INDEX)
    if extras.welford is not None:  # of y as it is stored, after rounding
        welford = tile_welford(result.to(z.dtype), at.row_mask)
        store_welford(extras.welford, tile, welford, channel.ids, channel.mask, epilogue.CHANNELS)


@triton.jit
def _dact_epilogue(
    grad: tl.tensor,
    tile: tl.tensor,
    at: TileIndex,
    channel: Block,
    y: tl.tensor,
    extras: Extras,
    slope: tl.tensor,
    epilogue: Epilogue,
    INDEX: tl.constexpr,
) -> None:
    """Store the gradient times the activation's derivative, and this tile's part of the sums that a norm or bias needs.

    It rounds after each step, as separate ops would. That halves the registers, and leaves room for the next tile.
    """
    STORED: tl.constexpr = y.dtype.element_ty
    WIDE: tl.constexpr = tl.float64 if STORED.is_fp64() else tl.float32
    dact = extras.dact
    grad = grad.to(STORED)
    if extras.residual is not None:
        grad += load_tile(extras.residual, epilogue.residual, at, INDEX)
    if dact.saved is not None:
        if dact.saved.dtype.element_ty == tl.uint8:
            rows = offset_of(at.rows, decode_strides(epilogue.y.strides, INDEX))
            grad = tl.where(load_relu_mask(dact.saved, rows, at.row_mask, at.columns[0], at.column_mask), grad, 0)
        else:
            saved = load_tile(dact.saved, epilogue.y, at, INDEX)
            grad = times_derivative(grad.to(WIDE), saved.to(WIDE), slope, epilogue.ACTIVATION).to(STORED)
    if dact.unnormalized is not None:
        mean, factor, shift, rstd = _norm_terms(extras.norm, epilogue, channel, WIDE)
        centered = load_tile(dact.unnormalized, epilogue.y, at, INDEX) - mean
        if dact.saved is None:
            grad = times_derivative(grad.to(WIDE), centered * factor + shift, slope, epilogue.ACTIVATION).to(STORED)
    store_tile(y, epilogue.y, grad, at, INDEX)
    if dact.bias_sums is not None:
        terms = tl.where(at.row_mask[:, None], grad, 0).to(WIDE)
        part = tl.cast(tile, tl.int64) * epilogue.CHANNELS + channel.ids
        if dact.scale_sums is not None:
            tl.store(dact.scale_sums + part, tl.sum(terms * centered, 0) * rstd, channel.mask)
        tl.store(dact.bias_sums + part, tl.sum(terms, 0), channel.mask)
        if dact.shortcut is not None:
            stats = dact.shortcut_stats + channel.ids
            centered = load_tile(dact.shortcut, epilogue.y, at, INDEX) - tl.load(stats, channel.mask, 0)[None, :]
            rstd = 1 / tl.sqrt(tl.load(stats + epilogue.CHANNELS, channel.mask, 1) + tl.full((), epilogue.EPS, WIDE))
            tl.store(dact.shortcut_sums + part, tl.sum(terms * centered, 0) * rstd, channel.mask)


@triton.jit
def apply_epilogue(
    acc: tl.tensor,
    tile: tl.tensor,
    at: TileIndex,
    y: tl.tensor,
    extras: Extras,
    scalars: tl.tuple,
    epilogue: Epilogue,
    INDEX: tl.constexpr,
) -> None:
    """Apply the epilogue to a [rows, columns] tile of the accumulator and store it.

    The last coordinate of a column is its channel. `tile` numbers the tiles of rows, for statistics and sums. Axis 1 of
    every GEMM's grid is the split-K index, which `at.rows` leaves out.
    """
    at = TileIndex((tl.program_id(1),) + at.rows, at.row_mask, at.columns, at.column_mask)
    column = at.columns[len(at.columns) - 1]
    if epilogue.PIXELS > 1:  # each of them counts as a tile of its own
        tile, column = tile * epilogue.PIXELS + column // epilogue.CHANNELS, column % epilogue.CHANNELS
    channel = Block(column, at.column_mask, (column,))
    if epilogue.DACT:
        _dact_epilogue(acc, tile, at, channel, y, extras, scalars[2], epilogue, INDEX)
    else:
        _forward_epilogue(acc, tile, at, channel, y, extras, scalars, epilogue, INDEX)
