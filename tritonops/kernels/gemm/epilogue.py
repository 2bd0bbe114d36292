"""The one epilogue of every convolution and matmul: y = activation(norm(alpha × acc + bias) + beta × residual).

In a dgrad it can instead begin the backward of the layer that made the convolution's input, while the gradient is still
in registers: dact (the multiplication by the activation's derivative), and the sums of a fused batch-norm backward.

The activation and its derivative are generated functions, which may read vectors and tiles of their own, and fill
further results. So any elementwise chain can be the activation.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonops.kernels.common.activations import load_vectors
from tritonops.kernels.common.indexing import decode_sizes, decode_strides, divide, offset_of, widen
from tritonops.kernels.common.matrix_view import Block
from tritonops.kernels.common.partial_sums import add_each
from tritonops.kernels.common.relu_mask import load_relu_mask, store_relu_mask
from tritonops.kernels.common.tile_io import Layout, TileIndex, load_in_strips, load_tile, store_tile
from tritonops.kernels.common.welford import merge_two, store_welford, tile_welford
from tritonops.kernels.gemm.output import Epilogue, Extras
from tritonops.kernels.norm.batch.columns import column_terms, load_stats


class _ChannelTerms(NamedTuple):
    """What the epilogue needs for each channel, with zeros where it has no use for a term."""

    bias: tl.tensor
    mean: tl.tensor  # this and the next three are the norm's
    rstd: tl.tensor
    factor: tl.tensor
    shift: tl.tensor
    shortcut_mean: tl.tensor
    vectors: tl.tuple  # the activation's


@triton.jit
def transposed_slices(acc: tl.tensor, y: tl.tensor, SLICES: tl.constexpr) -> tl.tuple:
    """Transpose a dot's result. For a crowded epilogue it may come in two halves, which wait already rounded."""
    if SLICES == 1:
        slices = (acc.T,)
    else:
        halves = acc.to(y.dtype.element_ty).reshape(acc.shape[0], 2, acc.shape[1] // 2)
        first, second = halves.permute(0, 2, 1).split()
        slices = (first.T, second.T)
    return slices


@triton.jit
def channel_of(column: tl.tensor, mask: tl.tensor, epilogue: Epilogue) -> Block:
    if epilogue.PIXELS > 1:
        column %= decode_sizes(epilogue.channels, tl.int32)[0]
    return Block(column, mask, (column,))


@triton.jit
def _norm_stats(channel: Block, part: tl.tensor, extras: Extras, epilogue: Epilogue, DTYPE: tl.constexpr) -> tl.tuple:
    """Load each channel's mean and variance. A group norm's are those of the image whose sums this `part` is of."""
    if epilogue.DACT:  # noqa: SIM102, since there is no `dact` otherwise
        if len(extras.dact.groups) > 0:
            parts, group = decode_sizes(extras.dact.groups, tl.int32)
            plane = tl.cast(part, tl.int32) // parts * decode_sizes(epilogue.channels, tl.int32)[0] + channel.ids
            channel = Block(plane // group, channel.mask, channel.coordinates)
    return load_stats(extras.norm, epilogue.norm_steps, channel, 1, DTYPE)


@triton.jit
def channel_terms(
    channel: Block, part: tl.tensor, extras: Extras, epilogue: Epilogue, DTYPE: tl.constexpr, INDEX: tl.constexpr
) -> _ChannelTerms:
    """Load what is the same for all rows, so that a program with many tiles does that once."""
    bias, mean, rstd, factor, shift, shortcut_mean = (tl.zeros(channel.ids.shape, DTYPE),) * 6
    if extras.bias is not None:
        bias = tl.load(extras.bias + channel.ids.to(INDEX) * epilogue.bias_stride, channel.mask, 0).to(DTYPE)
    if epilogue.EPS is not None:
        eps = tl.full((), epilogue.EPS, DTYPE)
        _, _, means, _ = extras.norm
        if means is None:
            var = tl.full(channel.ids.shape, 1, DTYPE)
        else:
            mean, var = _norm_stats(channel, part, extras, epilogue, DTYPE)
        gamma, shift, rstd = column_terms(extras.norm, epilogue.norm_steps, channel, var, eps, None, False)
        factor = gamma * rstd
        if not epilogue.DACT:  # a mean of zero takes nothing away, even if the factor is infinite
            shift -= tl.where(mean == 0, 0, mean * factor)
        if epilogue.DACT and extras.dact.shortcut is not None:
            shortcut_mean = tl.load(extras.dact.shortcut_stats + channel.ids, channel.mask, 0)
    vectors = load_vectors(extras.operands, epilogue.STEPS, channel.ids, channel.mask)
    return _ChannelTerms(bias, mean, rstd, factor, shift, shortcut_mean, vectors)


@triton.jit
def _load(tensor: tl.tensor, layout: Layout, at: TileIndex, epilogue: Epilogue, INDEX: tl.constexpr) -> tl.tensor:
    return load_in_strips(tensor, layout, at, INDEX) if epilogue.PIPELINED else load_tile(tensor, layout, at, INDEX)


@triton.jit
def _of_image(values: tl.tensor, at: TileIndex, epilogue: Epilogue, INDEX: tl.constexpr) -> tl.tensor:
    """Load the value of each row's image, as one column. A row's offset in y tells its image."""
    offsets = tl.where(at.row_mask, offset_of(at.rows, decode_strides(epilogue.y.strides, INDEX)), 0)
    return tl.load(values + divide(offsets, epilogue.image[0])[0], at.row_mask, 0)[:, None]


@triton.jit
def _parameters(
    at: TileIndex, terms: _ChannelTerms, extras: Extras, slope: tl.tensor, epilogue: Epilogue, INDEX: tl.constexpr
) -> tl.tuple:
    """Load the `parameters` of the activation's function for one tile."""
    parameters = terms.vectors
    for n in tl.static_range(len(epilogue.tiles)):
        parameters += (_load(extras.operands[len(epilogue.STEPS) + n], epilogue.tiles[n], at, epilogue, INDEX),)
    for n in tl.static_range(len(extras.of_images)):
        parameters += (_of_image(extras.of_images[n], at, epilogue, INDEX),)
    return parameters + (slope,)


@triton.jit
def _store_results(values: tl.tuple, at: TileIndex, extras: Extras, epilogue: Epilogue, INDEX: tl.constexpr) -> None:
    """Store the activation's further results, which are the last of its `values`."""
    for n in tl.static_range(len(extras.results)):
        value = _rounded(values[len(values) - len(extras.results) + n], extras.results[n].dtype.element_ty, epilogue)
        store_tile(extras.results[n], epilogue.y, value, at, INDEX)


@triton.jit
def _rounded(values: tl.tensor, DTYPE: tl.constexpr, epilogue: Epilogue) -> tl.tensor:
    """Round to DTYPE. The empty assembly pins 16-bit results as pairs.

    Without it they are rounded one by one, in a slow unit, or only after Triton has moved them through shared memory.
    """
    values = values.to(DTYPE)
    if DTYPE.is_floating() and DTYPE.primitive_bitwidth == 16 and values.numel >= 1024 and epilogue.HAS_PTX:
        values = tl.inline_asm_elementwise("", "=r,0", [values], values.dtype, False, 2)
    return values


@triton.jit
def preactivation(
    z: tl.tensor,
    at: TileIndex,
    terms: _ChannelTerms,
    extras: Extras,
    beta: tl.tensor,
    epilogue: Epilogue,
    INDEX: tl.constexpr,
) -> tl.tensor:
    """Return norm(z + bias) + beta × residual."""
    if extras.bias is not None:
        z += terms.bias[None, :]
    if epilogue.EPS is not None:
        z = z * terms.factor[None, :] + terms.shift[None, :]
    if extras.residual is not None:
        residual = _load(extras.residual, epilogue.residual, at, epilogue, INDEX)
        z += beta.to(z.dtype) * residual.to(z.dtype)
    return z


@triton.jit
def _flag_nan(extras: Extras, tile: tl.tensor) -> None:
    if extras.nan_flag is not None:
        total = tl.sum(tl.sum(tile, 1, keep_dims=True), 0)  # for sm_100, Triton 3.6 cannot reduce a dot to a scalar
        tl.atomic_or(extras.nan_flag + tl.arange(0, 1), 1, total != total, sem="relaxed")


@triton.jit
def _forward_epilogue(
    z: tl.tensor,
    at: TileIndex,
    terms: _ChannelTerms,
    y: tl.tensor,
    extras: Extras,
    scalars: tl.tuple,
    epilogue: Epilogue,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """Store y. Returns its Welford statistics as it is stored, after rounding, or its sum in place of their mean."""
    alpha, beta, slope = scalars
    if z.dtype.is_floating():
        z = widen(z)  # a slice comes rounded
        z *= alpha.to(z.dtype)
    z = preactivation(z, at, terms, extras, beta, epilogue, INDEX)
    if extras.residual is not None and not epilogue.REDUCES:  # any earlier, Triton holds the tile in two layouts
        _flag_nan(extras, z)
    # Both are rounded before either is stored, which halves the registers that wait.
    STORED: tl.constexpr = y[0].dtype if epilogue.BY_TMA else y.dtype.element_ty
    if extras.preactivation is not None:
        argument = _rounded(z, STORED, epilogue)
    if len(extras.results) > 0:
        values = epilogue.ACTIVATION.jit(z, _parameters(at, terms, extras, slope, epilogue, INDEX))
        _store_results(values, at, extras, epilogue, INDEX)
        z = values[0]
    elif epilogue.ACTIVATION is not None:
        z = epilogue.ACTIVATION.jit(z, _parameters(at, terms, extras, slope, epilogue, INDEX))
    result = _rounded(z, STORED, epilogue)
    if epilogue.BY_TMA:
        y[0].store(y[1], result.reshape(y[0].block_shape))
    else:
        store_tile(y, epilogue.y, result, at, INDEX)
    if extras.preactivation is not None:
        store_tile(extras.preactivation, epilogue.y, argument, at, INDEX)
    if extras.relu_mask is not None:
        rows = offset_of(at.rows, decode_strides(epilogue.y.strides, INDEX))
        store_relu_mask(extras.relu_mask, result, rows, at.row_mask, at.columns[0], at.column_mask)
    sums = no_sums(terms, extras, epilogue)
    if extras.welford is not None:
        sums = tile_welford(result.to(z.dtype), at.row_mask)
    elif len(extras.means) > 0:
        sums = (sums[0], tl.sum(tl.where(at.row_mask[:, None], result.to(z.dtype), 0), 0), sums[2])
    return sums


@triton.jit
def _dact_epilogue(
    grad: tl.tensor,
    at: TileIndex,
    terms: _ChannelTerms,
    y: tl.tensor,
    extras: Extras,
    slope: tl.tensor,
    epilogue: Epilogue,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """Store the gradient times the activation's derivative. Returns `Dact`'s sums, the shortcut's without rstd.

    It rounds after each step, as separate ops would. That halves the registers, and leaves room for the next tile.
    """
    STORED: tl.constexpr = y.dtype.element_ty
    WIDE: tl.constexpr = terms.mean.dtype
    dact, exists = extras.dact, at.row_mask[:, None]
    parameters = _parameters(at, terms, extras, slope, epilogue, INDEX)
    grad = grad.to(STORED)
    if extras.residual is not None:
        grad += _load(extras.residual, epilogue.residual, at, epilogue, INDEX)
    if dact.saved is not None:
        if dact.saved.dtype.element_ty == tl.uint8:
            rows = offset_of(at.rows, decode_strides(epilogue.y.strides, INDEX))
            passes = load_relu_mask(dact.saved, rows, at.row_mask, at.columns[0], at.column_mask, epilogue.MASK_RUN)
            grad = tl.where(passes, grad, 0)
        elif epilogue.ACTIVATION is not None:
            saved = _load(dact.saved, epilogue.y, at, epilogue, INDEX)
            grads = epilogue.ACTIVATION.jit(grad.to(WIDE), saved.to(WIDE), parameters, exists)
            grad = grads[0].to(STORED)
    elif dact.unnormalized is None and epilogue.ACTIVATION is not None:  # it reads only its parameters
        grads = epilogue.ACTIVATION.jit(grad.to(WIDE), grad.to(WIDE), parameters, exists)
        grad = grads[0].to(STORED)
    if dact.gate is not None:
        gate = _of_image(dact.gate, at, epilogue, INDEX).to(WIDE)
    if dact.unnormalized is not None:
        centered = _load(dact.unnormalized, epilogue.y, at, epilogue, INDEX) - terms.mean[None, :]
        if dact.saved is None:
            grads = (grad.to(WIDE),)
            if epilogue.ACTIVATION is not None:
                z = centered * terms.factor[None, :] + terms.shift[None, :]
                if dact.gate is not None:
                    z *= gate
                grads = epilogue.ACTIVATION.jit(grads[0], z, parameters, exists)
            grad = _rounded(tl.where(exists, grads[0], 0), STORED, epilogue)  # masking it later would spill
    vector_sums = ()
    if dact.shortcut is None:
        for n in tl.static_range(len(dact.vector_sums)):
            vector_sums += (tl.sum(tl.where(exists, grads[1 + n], 0), 0),)
    if len(extras.results) > 0:
        _store_results(grads, at, extras, epilogue, INDEX)
    store_tile(y, epilogue.y, grad, at, INDEX)
    bias_sum, scale_sum, shortcut_sum = (tl.zeros_like(terms.mean),) * 3
    if dact.bias_sums is not None:
        if dact.saved is not None or dact.unnormalized is None:
            grad = tl.where(exists, grad, 0)
        g = grad.to(WIDE)
        gated = g if dact.gate is None else g * gate
        bias_sum = tl.sum(gated, 0)
        if dact.scale_sums is not None:
            scale_sum = tl.sum(gated * centered, 0) * terms.rstd
        if dact.shortcut is not None:
            centered = _load(dact.shortcut, epilogue.y, at, epilogue, INDEX) - terms.shortcut_mean[None, :]
            shortcut_sum = tl.sum(g * centered, 0)
            if dact.gate is not None:  # the shortcut's bias then has a sum of its own
                vector_sums = (tl.sum(g, 0),)
    return (bias_sum, scale_sum, shortcut_sum) + vector_sums


@triton.jit
def finish_tile(
    acc: tl.tensor,
    at: TileIndex,
    terms: _ChannelTerms,
    y: tl.tensor,
    extras: Extras,
    scalars: tl.tuple,
    epilogue: Epilogue,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """Apply the epilogue to a [rows, columns] tile of the accumulator and store it. Returns its sums over the rows.

    Axis 1 of every GEMM's grid is the split-K index, which `at.rows` leaves out.
    """
    at = TileIndex((tl.program_id(1),) + at.rows, at.row_mask, at.columns, at.column_mask)
    if (epilogue.DACT or extras.residual is None) and not epilogue.REDUCES:
        _flag_nan(extras, widen(acc))
    if epilogue.DACT:
        sums = _dact_epilogue(acc, at, terms, y, extras, scalars[2], epilogue, INDEX)
    else:
        sums = _forward_epilogue(acc, at, terms, y, extras, scalars, epilogue, INDEX)
    if epilogue.REDUCES:  # these sums show a NaN at no further cost in registers
        _flag_nan(extras, sums[0 if epilogue.DACT else 1][None, :])
    return sums


@triton.jit
def no_sums(terms: _ChannelTerms, extras: Extras, epilogue: Epilogue) -> tl.tuple:
    zeros = tl.zeros_like(terms.mean)
    if epilogue.DACT:
        sums = (zeros,) * (3 + len(extras.dact.vector_sums))
    else:
        sums = (tl.zeros((), zeros.dtype), zeros, zeros)
    return sums


@triton.jit
def merge_sums(left: tl.tuple, right: tl.tuple, extras: Extras, epilogue: Epilogue) -> tl.tuple:
    return add_each(left, right, 0) if epilogue.DACT or len(extras.means) > 0 else merge_two(left, right)


@triton.jit
def store_part(sums: tl.tuple, part: tl.tensor, channel: Block, extras: Extras, epilogue: Epilogue) -> None:
    """Store the sums of some rows as one of the parts that a later launch merges."""
    channels = decode_sizes(epilogue.channels, tl.int32)[0]
    if epilogue.DACT:
        dact, offsets = extras.dact, tl.cast(part, tl.int64) * channels + channel.ids
        if dact.bias_sums is not None:
            tl.store(dact.bias_sums + offsets, sums[0], channel.mask)
        if dact.scale_sums is not None:
            tl.store(dact.scale_sums + offsets, sums[1], channel.mask)
        if dact.shortcut_sums is not None:
            var = tl.load(dact.shortcut_stats + channels + channel.ids, channel.mask, 1)
            deviation = tl.sqrt(var + tl.full((), epilogue.EPS, var.dtype))
            tl.store(dact.shortcut_sums + offsets, sums[2] / deviation, channel.mask)
        for n in tl.static_range(len(dact.vector_sums)):
            tl.store(dact.vector_sums[n] + offsets, sums[3 + n], channel.mask)
    elif extras.welford is not None:
        store_welford(extras.welford, part, sums, channel.ids, channel.mask, channels)
    elif len(extras.means) > 0:
        share = sums[1] / decode_sizes(extras.means[1], tl.int64)[0].to(sums[1].dtype)
        tl.store(extras.means[0] + tl.cast(part, tl.int64) * channels + channel.ids, share, channel.mask)


@triton.jit
def apply_to_slices(
    slices: tl.tuple,
    tile: tl.tensor,
    places: tl.tuple,
    y: tl.tensor,
    extras: Extras,
    scalars: tl.tuple,
    epilogue: Epilogue,
    INDEX: tl.constexpr,
) -> None:
    """Finish a tile that comes in slices of its rows, and store their sums together as part number `tile`.

    `places` has each slice's `TileIndex`. The last coordinate of a column is its channel.
    """
    at = TileIndex(*places[0])  # Triton 3.6 drops the names of a tuple inside another
    column = at.columns[len(at.columns) - 1]
    channel = channel_of(column, at.column_mask, epilogue)
    if epilogue.PIXELS > 1:  # each of them counts as a tile of its own
        tile = tile * epilogue.PIXELS + column // decode_sizes(epilogue.channels, tl.int32)[0]
    DTYPE: tl.constexpr = tl.float32 if slices[0].dtype.primitive_bitwidth < 32 else slices[0].dtype  # if rounded
    terms = channel_terms(channel, tile, extras, epilogue, DTYPE, INDEX)
    sums = finish_tile(slices[0], at, terms, y, extras, scalars, epilogue, INDEX)
    for s in tl.static_range(1, len(slices)):
        of_slice = finish_tile(slices[s], TileIndex(*places[s]), terms, y, extras, scalars, epilogue, INDEX)
        sums = merge_sums(sums, of_slice, extras, epilogue)
    store_part(sums, tile, channel, extras, epilogue)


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
    """Finish a whole tile, and store its sums as part number `tile`."""
    apply_to_slices((acc,), tile, (at,), y, extras, scalars, epilogue, INDEX)
