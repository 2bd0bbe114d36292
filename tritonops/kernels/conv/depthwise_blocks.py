"""What the direct depthwise kernels do with the blocks that `register_blocking.py` plans.

A block is a tuple of rows, and a row is a tuple of [BLOCK_M, BLOCK_N] tiles, one for each column. A thread holds the
same elements of all these tiles, so the window moves by a choice of tuple entry, which costs nothing.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.kernels.common.indexing import decode_sizes, decode_strides, is_inside, widen
from tritonops.kernels.common.runs import unstack


@triton.jit
def unpacked(values: tl.tensor) -> tl.tensor:
    """`widen`, in one instruction for each bfloat16 where a conversion takes one and a half."""
    if values.dtype == tl.bfloat16:
        wide = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = widen(values)
    return wide


@triton.jit
def replaced(values: tl.tuple, AXIS: tl.constexpr, value: tl.tensor) -> tl.tuple:
    return values[:AXIS] + (value,) + values[AXIS + 1 :]


@triton.jit
def filled(tile: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return ((tile,) * WIDTH,) * HEIGHT


@triton.jit
def stacked(tiles: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    """The tiles one below the other, filled up to COUNT, a power of two. Each thread keeps its own values."""
    if COUNT == 1:
        stack = tiles[0]
    else:
        lower = tiles[COUNT // 2 :] if len(tiles) > COUNT // 2 else tiles[:1]
        pair = tl.join(stacked(tiles[: COUNT // 2], COUNT // 2), stacked(lower, COUNT // 2))
        stack = pair.permute(2, 0, 1).reshape(2 * pair.shape[0], pair.shape[1])
    return stack


@triton.jit
def _always() -> tl.tensor:
    """True, for a branch that is gone from the machine code but makes a large block compile several times as fast.

    For each load, Triton's coalescing pass follows every chain of ops from every op, but never out of a branch.
    """
    return tl.sum(tl.zeros((1,), tl.int32)) == 0


@triton.jit
def _origin(position: tl.tensor, PACE: tl.constexpr, SPREAD: tl.constexpr) -> tl.tensor:
    return position * PACE if SPREAD == 1 else position // SPREAD * (SPREAD * PACE) + position % SPREAD


@triton.jit
def block_pixel(position: tl.tuple, member: tl.tuple, sizes: tl.tuple, SOURCE: tl.constexpr) -> tl.tuple:
    """Where this (row, column) of each block lies in the result, and whether it exists."""
    OUTER: tl.constexpr = len(SOURCE.walks) - 2
    pixel, mask = position[: 1 + OUTER], position[0] < sizes[0]
    for a in tl.static_range(OUTER, OUTER + 2):
        coordinate = _origin(position[a + 1], SOURCE.walks[a].length, SOURCE.walks[a].spread)
        coordinate += member[a - OUTER] * SOURCE.walks[a].spread
        mask &= (coordinate < sizes[a + 1]) & (member[a - OUTER] < SOURCE.walks[a].length)
        pixel += (coordinate,)
    return pixel, mask


@triton.jit
def _repeated(vector: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return vector[None, :].broadcast_to(COUNT, vector.shape[0]).reshape(COUNT * vector.shape[0])


@triton.jit
def _start(
    position: tl.tensor, chunk: tl.tensor, mask: tl.tensor, READING: tl.constexpr, AXIS: tl.constexpr
) -> tl.tuple:
    WALK: tl.constexpr = READING.walks[AXIS]
    start = _origin(position, WALK.pace, WALK.spread)
    if WALK.step != 0:
        start += chunk.to(start.dtype) * WALK.step + WALK.shift
    if WALK.divisor > 1:
        mask &= start % WALK.divisor == 0
        start //= WALK.divisor
    return start, mask


@triton.jit
def _load_columns(
    tensor: tl.tensor,
    extent: tl.tuple,
    position: tl.tuple,
    channels: tl.tuple,
    chunk: tl.tuple,
    row: tl.tensor,
    READING: tl.constexpr,
    NUMBER: tl.constexpr,
) -> tl.tuple:
    """Do one `Load` of a row. Its tile has the blocks once for each vector, so a thread gets all those of its block."""
    LAST: tl.constexpr = len(READING.walks) - 1
    COLUMNS: tl.constexpr = READING.walks[LAST]
    COUNT: tl.constexpr = COLUMNS.loads[NUMBER].count
    WIDTH: tl.constexpr = COLUMNS.loads[NUMBER].width
    BLOCK_M: tl.constexpr = position[0].shape[0]
    BLOCK_N: tl.constexpr = channels[0].shape[0]
    sizes, strides = decode_sizes(extent[0], position[0].dtype), decode_strides(extent[1], position[0].dtype)
    image = _repeated(position[0], COUNT)
    mask = image < sizes[0]
    offset = tl.where(mask, image, 0) * strides[0]
    for a in tl.static_range(LAST):
        coordinate, mask = _start(_repeated(position[a + 1], COUNT), chunk[a], mask, READING, a)
        coordinate += row if a == LAST - 1 else READING.walks[a].offsets[0]
        mask &= is_inside(coordinate, sizes[a + 1])
        offset += tl.maximum(coordinate, 0) * strides[a + 1]  # a masked load at a negative offset can fault

    # A column lies a constant distance from an anchor, which stops at zero in its stead. Columns share anchors, and
    # the distance is part of the load instruction.
    start, mask = _start(_repeated(position[LAST + 1], COUNT), chunk[LAST], mask, READING, LAST)
    number = tl.arange(0, COUNT)[:, None].broadcast_to(COUNT, BLOCK_M).reshape(COUNT * BLOCK_M)
    column = (COLUMNS.loads[NUMBER].first // WIDTH + number * (COLUMNS.loads[NUMBER].gap // WIDTH)) * WIDTH
    anchor = tl.where(column < 0, column - COLUMNS.unit + 1, column if COLUMNS.step < 0 else 0)
    anchor = anchor // COLUMNS.unit * COLUMNS.unit
    pitch = tl.full((), READING.pitch, start.dtype) if READING.pitch > 0 else strides[LAST + 1]
    offset += tl.maximum(start + anchor, 0) * pitch
    within = channels[0] * strides[LAST + 2] + tl.arange(0, WIDTH)
    anchors, distances = offset[:, None] + within[None, :], ((column - anchor) * pitch)[:, None]
    inside = (mask[:, None] & channels[1][None, :]) & is_inside(start + column, sizes[LAST + 1])[:, None]
    if READING.is_scalar and WIDTH == 1:  # or Triton 3.6 may lay its threads down the tile
        anchors, distances, inside = anchors.ravel(), distances.broadcast_to(anchors.shape).ravel(), inside.ravel()
    pointers = tensor + anchors + distances
    tile = tl.zeros(pointers.shape, tensor.dtype.element_ty)
    if _always():
        tile = tl.load(pointers, inside, other=0)
    tile = unpacked(tile).reshape(COUNT, BLOCK_M * BLOCK_N, WIDTH)
    columns, values = unstack(tile.permute(1, 0, 2).reshape(BLOCK_M * BLOCK_N, COUNT * WIDTH), COUNT * WIDTH), ()
    for c in tl.static_range(COUNT * WIDTH):
        values += (columns[c].reshape(BLOCK_M, BLOCK_N),)
    return values


@triton.jit
def load_row(
    tensor: tl.tensor,
    extent: tl.tuple,
    position: tl.tuple,
    channels: tl.tuple,
    chunk: tl.tuple,
    row: tl.tensor,
    READING: tl.constexpr,
) -> tl.tuple:
    """Load and widen the values that each block reads for this `chunk` of taps, in the row at this offset.

    `channels` is their numbers, and which of them exist.
    """
    values = ()
    for n in tl.static_range(len(READING.walks[-1].loads)):
        values += _load_columns(tensor, extent, position, channels, chunk, row, READING, n)
    return values


@triton.jit
def add_products(
    sums: tl.tuple, values: tl.tuple, factors: tl.tuple, WALK: tl.constexpr, WGRAD: tl.constexpr
) -> tl.tuple:
    """Add a row's products to its sums. Those are results and the factors are taps, or in a wgrad the reverse."""
    TABLE: tl.constexpr = WALK.by_tap if WGRAD else WALK.by_result
    if _always():
        for f in tl.static_range(len(factors)):
            added = ()
            for s in tl.static_range(len(sums)):
                added += (tl.fma(values[TABLE[s][f]], factors[f], sums[s]) if TABLE[s][f] >= 0 else sums[s],)
            sums = added
    return sums


@triton.jit
def load_taps(weights: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr, FILTERS: tl.constexpr) -> tl.tuple:
    """Load neighbouring taps of a row of the filter. `weights` points into (taps..., FILTERS)."""
    if len(weights.shape) == 0:
        mask = mask.item()
    taps = ()
    for t in tl.static_range(TAPS):
        taps += (tl.load(weights + t * FILTERS, mask, other=0),)
    return taps
