"""The tiles and boxes that suit `implicit_gemm_tma`, and its arguments."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable

from tritonops.geometry import Ints, ceil_div
from tritonops.kernels.common.by_image import MOST_PADDING
from tritonops.kernels.common.indexing import encode_divisors, encode_sizes, index_type
from tritonops.kernels.common.tile_io import runs_along_rows
from tritonops.kernels.conv import tma
from tritonops.kernels.conv.implicit_gemm import ImplicitGemm
from tritonops.kernels.conv.implicit_gemm_tma import conv_implicit_gemm_tma
from tritonops.kernels.conv.problem import Axis
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.launches import MainLaunch, TmaDescriptor
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.tiling import GemmConfig, GemmTile


def _taps_met(axis: Axis, before: int, source_size: int, positions: int, edge: int, every_phase: bool) -> Counter[int]:
    """Along one axis, how many of its phases' boxes the kernel leaves with each number of taps."""
    boxes, pace, met = ceil_div(positions, edge), edge * axis.jump, Counter[int]()
    for count, origin in (axis.taps(phase, before) for phase in range(axis.phases)):
        changes = Counter({0: 0, boxes: 0} if count or every_phase else {})  # in the number of taps, from box to box
        for low in range(origin, origin + count * axis.step, axis.step):
            first, end = ceil_div(-low - (edge - 1) * axis.jump, pace), ceil_div(source_size - low, pace)
            changes[min(max(first, 0), boxes)] += 1
            changes[min(max(first, end, 0), boxes)] -= 1
        taps = 0
        for first, end in itertools.pairwise(sorted(changes)):
            taps += changes[first]
            met[taps] += end - first
    return met


def _every_step(gemm: ImplicitGemm, tile: GemmTile) -> int:
    """Of a tile that skips no tap."""
    return gemm.conv.taps // tile.taps * ceil_div(gemm.pitch, tile.k)


def _mean_steps(gemm: ImplicitGemm, box: Ints, tile: GemmTile, splits: int = 1) -> float:
    """Of a tile's programs together. One that has nothing to do still takes a step."""
    if tile.taps > 1:
        return _every_step(gemm, tile)
    axes = zip(gemm.axes, gemm.conv.before, gemm.source_sizes, gemm.positions, box[1:], strict=True)
    total = tiles = 0
    for met in itertools.product(*(_taps_met(*axis, _phases_of_a_program(gemm) == 1).items() for axis in axes)):
        taps, count = map(math.prod, zip(*met, strict=True))
        steps = taps * ceil_div(gemm.pitch, tile.k)
        idle = splits - ceil_div(steps, max(ceil_div(steps, splits), 1))
        total, tiles = total + count * (steps + idle), tiles + count
    return total / tiles


def _phases_of_a_program(gemm: ImplicitGemm) -> int:
    """All of them, if only one has a tap."""
    return math.prod(gemm.phases) if all(axis.kernel == 1 for axis in gemm.axes if axis.phases > 1) else 1


def _persistent_stages(gemm: ImplicitGemm, tile: GemmTile, output: Output) -> int:
    """How many fit beside the tile that is being stored. 0 for a problem that cannot be persistent.

    With one program on a multiprocessor, nothing would hide an epilogue's own loads or a long activation, nor
    the waits between the dots of several taps.
    """
    conv, y, target = gemm.conv, output.y, gemm.conv.arithmetic.target
    describable = y.aligned and y.strides[-1] == 1 and not any(each % 8 for each in (*y.strides[:-1], y.shape[-1]))
    suits = conv.groups == max(gemm.phases) == 1 and conv.is_huge and target.capability == 90 and y.dtype.itemsize == 2
    if tile.taps > 1 or not (describable and suits and output._replace(reduces=False).only_stores):
        return 0
    return min((target.shared_memory - 4096 - 2 * tile.area) // (2 * tile.loaded), 4)


def _half_tiles_fill_a_wave(results: int, multiprocessors: int) -> bool:
    """Whether 64 × 128 tiles fill the chip as whole ones would if split in two, but with no partial sums."""
    return 0.5 < results / (64 * 128 * multiprocessors) <= 1


def _sharing_rows(gemm: ImplicitGemm, tiles: list[GemmTile]) -> list[GemmTile]:
    """A tile of 64 channels waits for L2, so it may take all taps of the first axis in one step, of half the depth."""
    conv, first = gemm.conv, gemm.axes[0]
    is_adjacent = max(gemm.phases) == first.jump == abs(first.step) == 1 and first.kernel > 2
    if not (is_adjacent and conv.rank > 1 and conv.arithmetic.target.capability == 90):
        return []
    depth = 64 // conv.arithmetic.itemsize
    sharing = [tile._replace(k=min(tile.k, depth), taps=first.kernel) for tile in tiles if tile[:2] == (64, 256)]
    return [tile for tile in sharing if _every_step(gemm, tile) > 3]  # fewer would barely fill the pipeline


def _boxes(shapes_of: Callable[[Ints, int], list[Ints]], sizes: Ints, tile: GemmTile) -> list[Ints]:
    """The boxes that `shapes_of` lists for a tile. One that shares rows has two along the first axis."""
    if tile.taps == 1:
        return shapes_of(sizes, tile.n)
    return [(images, 2, *edges) for images, *edges in shapes_of((sizes[0], *sizes[2:]), tile.n // 2)]


def configs(gemm: ImplicitGemm, output: Output) -> list[GemmConfig]:
    conv, arithmetic = gemm.conv, gemm.conv.arithmetic
    block_k = tiling.block_k_for(arithmetic, gemm.pitch)
    while conv.groups > 1 and gemm.in_channels % block_k and block_k > 16:
        block_k //= 2
    if (
        not tma.is_describable(gemm)
        or gemm.weight_shape[2] * arithmetic.itemsize % 16
        or (conv.groups > 1 and gemm.in_channels % block_k)  # the last step would read the next group's channels
    ):
        return []
    shapes = [(64, 256, 4)] if gemm.out_channels <= 64 else [(128, 128, 4)] + [(128, 256, 8)] * conv.is_huge
    shapes += [(64, 256, 4)] * (gemm.out_channels > 64 and 0 < gemm.out_channels % 128 <= 64)
    halved = gemm.out_channels > 64 and _half_tiles_fill_a_wave(output.y.numel, arithmetic.target.multiprocessors)
    shapes += [(64, 128, 4)] * halved
    channels_first = runs_along_rows(output.y.strides, 1 + conv.rank)
    # The larger tiles would spill from a norm's sums over pixels that lie side by side, or a loop of scalar stores.
    sums_pixels = output.pixels > 1 and output.has_dact and output.reduces and output.norm
    if output.is_heavy or sums_pixels or (channels_first and _phases_of_a_program(gemm) > 1):
        shapes = [(64, 128, 4) if gemm.out_channels <= 64 else (128, 128, 8)]
    sizes, phases = (conv.batch, *gemm.positions), math.prod(gemm.phases) // _phases_of_a_program(gemm)
    found = []
    tiles = [GemmTile(rows, columns, block_k, warps) for rows, columns, warps in shapes]
    tiles = tiling.fitting(arithmetic, tiles + _sharing_rows(gemm, tiles))
    for tile in tiles:
        # Each box is a kernel, and channels-first it may be two, for the width of its stores.
        snug = tile.n == max(other.n for other in tiles) and not channels_first
        shapes_of = functools.partial(tma.snug_shapes, conv) if snug else tma.box_shapes
        boxes = _boxes(shapes_of, sizes, tile)
        if output.sums_by_image:
            most = MOST_PADDING * min(math.prod(tma.box_counts(sizes, box)) for box in boxes)
            within = [box for box in boxes if box[0] == 1] or _boxes(tma.box_shapes, (1, *gemm.positions), tile)[:1]
            boxes = [box for box in within if math.prod(tma.box_counts(sizes, box)) <= most] or boxes
        for box in boxes:
            counts = tma.box_counts(sizes, box)
            steps = _mean_steps(gemm, box, tile)
            count = math.prod(counts) * phases * conv.groups * ceil_div(gemm.out_channels, tile.m)
            scatter = max(32 / (box[-1] * arithmetic.itemsize), 1) if channels_first else 1
            scatter *= _phases_of_a_program(gemm)
            # Where the largest tile would need a split, the smaller one does as well, and that is a kernel less.
            may_split = tile.warps == 4 and tile.taps == 1 and not (halved and tile.area == 64 * 128)
            found.append(GemmConfig(tile, count, steps, box, scatter=scatter, may_split=may_split, waits=tile.taps > 1))
            if _persistent_stages(gemm, tile, output) >= 3 and count > arithmetic.target.multiprocessors:
                every_step, programs = _every_step(gemm, tile), arithmetic.target.multiprocessors
                found.append(GemmConfig(tile, count, every_step, box, may_split=False, programs=programs))
    return found


def plan(gemm: ImplicitGemm, config: GemmConfig, output: Output) -> MainLaunch:
    conv, tile, box = gemm.conv, config.tile, config.box or ()
    channel_tiles, phase_count = ceil_div(gemm.out_channels, tile.m), _phases_of_a_program(gemm)
    major, taps, minor = gemm.weight_shape
    block: Ints = (tile.k, tile.m) if gemm.k_outer else (tile.m, tile.k)
    weight = TmaDescriptor([conv.groups * major, taps * minor], [taps * minor, 1], list(block))
    sources = tma.source_descriptors(gemm, (box[0], 1 if tile.taps > 1 else box[1], *box[2:], tile.k))
    persistent = config.programs > 0
    arguments = {
        "epilogue": output.epilogue(
            conv.arithmetic.target, 1 + conv.rank, gemm.store_run(min(box[-1], tile.n // 2)), persistent
        ),
        "tiles": encode_sizes([config.tiles]),
        "PERSISTENT": persistent,
        "box_counts": encode_divisors(tma.box_counts(gemm.positions, box[1:])),
        "SOURCES": tma.descriptor_count(gemm.axes),
        "BOX": box,
        "TAPS": tile.taps,
        "SLICES": output.slices(tile.per_thread),
        "PHASES": gemm.phases,
        "PHASE_COUNT": phase_count,
        "PROGRAMS": (*(gemm.phases if phase_count == 1 else [1] * conv.rank), conv.groups, channel_tiles),
        "INDEX": index_type(output.reach + box[0] * max(spec.strides[0] for spec in (output.y, *output.tiles))),
    }
    result = None
    if persistent:
        arguments["num_stages"] = _persistent_stages(gemm, tile, output)
        result = TmaDescriptor(list(output.y.shape), list(output.y.strides), [*box, tile.m])
    else:
        config = config._replace(steps=_mean_steps(gemm, box, tile, config.splits))
    main = gemm.launch_plan(conv_implicit_gemm_tma, config, output, arguments)
    row_tiles = config.tiles // (conv.groups * channel_tiles) * phase_count
    return MainLaunch(main, row_tiles, (sources, (weight,)), by_image=box[0] == 1, result=result)
