"""The [lanes, channels] tile of kernels that slide a window over an (N, C, ...) tensor.

Channels-last, a lane is a position and the tile's columns are neighbouring channels. Channels-first, each channel has
lanes of its own and the tile has one column. Along the last axis a lane may cover a run of several positions.

Where channels-first rows allow no vectors, the tile is a *stack* of the same positions in a few channels. A thread then
gets one position of each, and the compiler does their index arithmetic once.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.geometry import ceil_div, next_power_of_2, prefers_channels_last
from tritonops.kernels.common.indexing import (
    decode_sizes,
    decode_strides,
    divide,
    encode_divisors,
    encode_sizes,
    encode_strides,
    index_type,
    unravel,
    vector_width,
)
from tritonops.kernels.common.matrix_view import INTERPRETER_TILE, Strides
from tritonops.runtime import Spec, Target

_WARPS = 4
_MOST_STACKED = 8


class Lanes(NamedTuple):
    sizes: tuple[int, ...]  # encoded: the number of lanes, and of vectors of VECTOR channels in each
    VECTOR: Any
    STACK: Any
    axes: tuple[Any, ...]  # the divisors that split a lane's number into its coordinates
    channel_blocks: tuple[int, int]  # a divisor


def is_across_channels(spec: Spec) -> bool:
    return spec.shape[1] > 1 and prefers_channels_last(spec.shape, spec.strides)


def run_width(spec: Spec | None) -> int:
    """How many elements one thread can move at once along the last axis."""
    return vector_width(spec, spec.shape[-1]) if spec and spec.strides[-1] == 1 else 1


def stack_height(target: Target, channels: int, held: int = 1) -> int:
    """How many channels to stack, if a thread holds so many values of each in registers."""
    most = min(_MOST_STACKED, max(128 // next_power_of_2(held), 1))
    return 1 if target.is_interpreter else math.gcd(channels, most)


def tiling(
    target: Target,
    across_channels: bool,
    run: int,
    widths: dict[str, int],
    reach: int,
    stack: int = 1,
    most_per_thread: int = 0,
    strips: int = 0,
    /,
    **tensors: Spec | None,
) -> tuple[tuple[int], dict[str, Any]]:
    """The grid over the first of `tensors`, and the arguments that `locate` and `pointers_to` need.

    `widths` gives the vectors of the tensors that move in runs; `reach` bounds any index besides their offsets.
    `most_per_thread` limits a thread's elements of the tile. With `strips`, the first spatial axis has so many lanes.
    """
    specs = {name: spec for name, spec in tensors.items() if spec is not None}
    result = next(iter(specs.values()))
    batch, channels, *sizes = result.shape
    sizes[0] = strips or sizes[0]
    columns = channels if across_channels else 1
    axes = (channels // columns // stack, *sizes[:-1], ceil_div(sizes[-1], run))
    count = batch * math.prod(axes)
    vector = math.gcd(columns, 16 // result.dtype.itemsize)
    if target.is_interpreter:
        block_channels = min(next_power_of_2(columns), 4096)
        block_lanes = min(next_power_of_2(count), INTERPRETER_TILE // block_channels)
    elif stack > 1:
        block_channels, block_lanes = 1, _WARPS * target.warp_size * max(min(4 // run, most_per_thread or 4), stack)
    else:
        block_channels = 32 if columns % 64 == 32 else min(next_power_of_2(columns), 64)
        per_thread = 1 if max(widths.values(), default=1) > 1 else max(vector, 4 if run < 4 else 1)
        block_lanes = _WARPS * target.warp_size * min(per_thread, most_per_thread or per_thread) // block_channels
    blocks = ceil_div(columns, block_channels)

    def layout(name: str) -> tuple[Any, ...]:
        spec, width = specs[name], widths.get(name, 1)
        strides = [stride if size > 1 else 0 for size, stride in zip(spec.shape, spec.strides, strict=True)]
        multiple = vector_width(spec, vector) if across_channels else width
        return Strides(encode_strides(strides, multiple), tl.constexpr(width))

    overhangs = (spec.span + block_channels * spec.strides[1] * across_channels for spec in specs.values())
    arguments = {
        "lanes": Lanes(
            encode_sizes((count, columns // vector)),
            tl.constexpr(vector),
            tl.constexpr(stack),
            encode_divisors(axes),
            encode_divisors([blocks])[0],
        ),
        **{f"{name}_layout": layout(name) if name in specs else None for name in tensors},
        "INDEX": index_type(reach, count * blocks, *overhangs),
        "BLOCK_LANES": block_lanes,
        "BLOCK_CHANNELS": block_channels,
        "num_warps": _WARPS,
    }
    return (ceil_div(count, block_lanes // stack) * blocks,), arguments


@triton.jit
def locate(lanes: Lanes, INDEX: tl.constexpr, BLOCK_LANES: tl.constexpr, BLOCK_CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's (sample, channel) of each plane, its spatial coordinates, and which of its lanes exist.

    The last coordinate counts runs. Lanes beyond the end repeat the last one, so that their offsets stay small.
    """
    count, vectors = decode_sizes(lanes.sizes, INDEX)
    lane_block, channel_block = divide(tl.program_id(0), lanes.channel_blocks)
    POSITIONS: tl.constexpr = BLOCK_LANES // lanes.STACK
    within = tl.arange(0, BLOCK_LANES)[:, None]
    lane = lane_block.to(INDEX) * POSITIONS + (within % POSITIONS if lanes.STACK > 1 else within)
    coordinates = unravel(tl.minimum(lane, count - 1), lanes.axes)
    channel, mask = coordinates[1], lane < count
    if lanes.STACK > 1:
        channel = channel * lanes.STACK + within // POSITIONS
    if BLOCK_CHANNELS > 1:
        channel = channel_block.to(INDEX) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
        mask &= channel < vectors * lanes.VECTOR
    return (coordinates[0], channel), coordinates[2:], mask


@triton.jit
def pointers_to(tensor: tl.tensor, layout: Strides, plane: tl.tuple, position: tl.tuple) -> tl.tensor:
    """`position` may leave out the last spatial axes."""
    strides = decode_strides(layout.strides, plane[0].dtype)
    offset = plane[0] * strides[0]
    for axis in tl.static_range(len(position)):
        offset += position[axis] * strides[2 + axis]
    if plane[1].shape[1] == 1 and layout.WIDTH == 1:  # each channel of a stack then costs one addition
        pointers = tensor + offset + plane[1] * strides[1]
    else:
        pointers = tensor + (offset + plane[1] * strides[1])
    return pointers


@triton.jit
def line_of(
    tensor: tl.tensor, layout: Strides, plane: tl.tuple, position: tl.tuple, mask: tl.tensor, size: tl.tensor
) -> tl.tuple:
    """The line along the last axis at `position` on the others, as `load_run` and `store_run` take it."""
    stride = decode_strides(layout.strides, plane[0].dtype)[len(position) + 2]
    return pointers_to(tensor, layout, plane, position), mask, size, stride
