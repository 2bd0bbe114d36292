"""Tiles of rows that each lie within one image, so that an epilogue can keep each image's sums apart."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.geometry import round_up
from tritonops.kernels.common.indexing import divide, unravel

MOST_PADDING = 4 / 3  # rows for each real one. It lets 7 × 7 pixels take a tile of 64.


def may_pad(rows: int, block: int) -> bool:
    """Whether an image of so many rows may be padded to whole tiles."""
    return round_up(rows, block) <= MOST_PADDING * rows


@triton.jit
def unravel_tile(
    tile: tl.tensor, lane: tl.tensor, positions: tl.tuple, image_tiles: tl.tuple, batch: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Return the (image, position...) of these lanes of a tile.

    `image_tiles` is empty if the tiles run on from one image to the next. Otherwise it is the encoded number of tiles
    that each image has, and a lane past the end of its image lies past the end of the `batch`.
    """
    if len(image_tiles) == 0:
        place = unravel(tile.to(batch.dtype) * BLOCK + lane, positions)
    else:
        image, within = divide(tile, image_tiles[0])
        place = unravel(within.to(batch.dtype) * BLOCK + lane, positions)
        place = (tl.where(place[0] == 0, image, batch),) + place[1:]
    return place
