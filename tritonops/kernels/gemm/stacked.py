"""Two 1×1 convolutions as one kernel, as attention chains two dots: y = second(first(a) + shortcut(b)).

The hidden tensor between them is the wide one, in a bottleneck as in an MLP. It is stored only if others read it, and
never loaded. A shortcut's convolution may take the place of the first layer's residual, and is never stored at all.
Either that or the second layer may be missing. A program holds whole rows of a, so it can apply a layer norm to them.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div, next_power_of_2, round_up
from tritonops.kernels.common.indexing import (
    constants,
    decode_strides,
    encode_divisors,
    encode_strides,
    index_type,
    offset_of,
    unravel,
)
from tritonops.kernels.common.tile_io import TileIndex, store_tile
from tritonops.kernels.common.views import tile_reach
from tritonops.kernels.gemm import time_model
from tritonops.kernels.gemm.epilogue import apply_epilogue, channel_of, channel_terms, preactivation
from tritonops.kernels.gemm.output import Epilogue, Extras, Output
from tritonops.kernels.gemm.tiling import zero_accumulator
from tritonops.kernels.gemm.time_model import RATES
from tritonops.runtime import Plan, Spec, Target, register_limit

_ROWS = 64  # of a program, which is one warpgroup. Two such programs hide each other's epilogues.
MOST_OUTPUTS = 192  # channels of y, all of which wait in registers


class Layer(NamedTuple):
    """A 1×1 convolution as the plan sees it."""

    input: Spec  # (rows..., channels), whose rows are those of the result
    output: Output  # (1, rows, filters)
    normalizes: bool = False  # its input, by a layer norm


@triton.jit
def _in_parts(matrix: tl.tensor, offsets: tl.tensor, mask: tl.tensor, PARTS: tl.tuple, WIDTH: tl.constexpr) -> tl.tuple:
    """Load whole rows of a matrix, as blocks whose widths are powers of two. A part is (first column, width)."""
    blocks = ()
    for n in tl.static_range(len(PARTS)):
        column = PARTS[n][0] + tl.arange(0, PARTS[n][1])
        blocks += (tl.load(matrix + offsets[:, None] + column[None, :], mask[:, None] & (column < WIDTH)[None, :], 0),)
    return blocks


@triton.jit
def _normalized(
    blocks: tl.tuple, weight: tl.tensor, bias: tl.tensor, eps: tl.tensor, PARTS: tl.tuple, WIDTH: tl.constexpr
) -> tl.tuple:
    """Apply a layer norm to the rows in `blocks`. The columns past WIDTH stay zero."""
    total = zero_accumulator(blocks[0].shape[0], 1, blocks[0].dtype)
    squares, centred, results = total, (), ()
    for n in tl.static_range(len(PARTS)):
        total += tl.sum(blocks[n].to(total.dtype), 1, keep_dims=True)
    for n in tl.static_range(len(PARTS)):
        column = PARTS[n][0] + tl.arange(0, PARTS[n][1])[None, :]
        centred += (tl.where(column < WIDTH, blocks[n].to(total.dtype) - total / WIDTH, 0),)
        squares += tl.sum(centred[n] * centred[n], 1, keep_dims=True)
    rstd = 1 / tl.sqrt(squares / WIDTH + eps.to(total.dtype))
    for n in tl.static_range(len(PARTS)):
        column = PARTS[n][0] + tl.arange(0, PARTS[n][1])[None, :]
        values = centred[n] * rstd
        if weight is not None:
            values *= tl.load(weight + column, column < WIDTH, 0).to(total.dtype)
        if bias is not None:
            values += tl.load(bias + column, column < WIDTH, 0).to(total.dtype)
        results += (values.to(blocks[n].dtype),)
    return results


@triton.jit
def _product(
    blocks: tl.tuple, weight: tl.tensor, filters: tl.tensor, exists: tl.tensor, PARTS: tl.tuple, WIDTH: tl.constexpr
) -> tl.tensor:
    """Multiply rows, which are in `blocks`, by some filters of a contiguous (filters, WIDTH) weight."""
    weights = _in_parts(weight, filters * WIDTH, exists, PARTS, WIDTH)
    acc = zero_accumulator(blocks[0].shape[0], filters.shape[0], weight.dtype.element_ty)
    for n in tl.static_range(len(PARTS)):
        acc = tl.dot(blocks[n], weights[n].T, acc, input_precision="ieee", out_dtype=acc.dtype)
    return acc


@triton.jit
def stacked_matmul_kernel(
    a: tl.tensor,
    a_weight: tl.tensor,
    hidden: tl.tensor,
    first_extras: Extras,
    first_slope: tl.float64,
    b: tl.tensor,
    b_weight: tl.tensor,
    shortcut_extras: Extras,
    y: tl.tensor,
    y_weight: tl.tensor,
    second_extras: Extras,
    second_slope: tl.float64,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.float64,
    first: Epilogue,
    shortcut: Epilogue,
    second: Epilogue,
    sizes: tl.tuple,
    b_strides: tl.tuple,
    b_sizes: tl.tuple,
    A_PARTS: tl.tuple,
    B_PARTS: tl.tuple,
    Y_PARTS: tl.tuple,
    A_WIDTH: tl.constexpr,
    B_WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    NORMALIZES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """One program takes BLOCK_M rows through all the layers, BLOCK_N hidden channels at a time."""
    OPERAND: tl.constexpr = a.dtype.element_ty
    rows, a_pitch = decode_strides(sizes, INDEX)
    row = tl.program_id(0).to(INDEX) * BLOCK_M + tl.arange(0, BLOCK_M)
    a_blocks = _in_parts(a, row * a_pitch, row < rows, A_PARTS, A_WIDTH)
    if NORMALIZES:
        a_blocks = _normalized(a_blocks, norm_weight, norm_bias, tl.full((), eps, tl.float64), A_PARTS, A_WIDTH)
    if b is not None:
        offsets = offset_of(unravel(row, b_sizes), decode_strides(b_strides, INDEX))
        b_blocks = _in_parts(b, offsets, row < rows, B_PARTS, B_WIDTH)
    one, sums = tl.full((), 1, tl.float64), ()
    for n in tl.static_range(len(Y_PARTS)):
        sums += (zero_accumulator(BLOCK_M, Y_PARTS[n][1], OPERAND),)

    for start in tl.range(0, HIDDEN, BLOCK_N, num_stages=STAGES):
        filters = start + tl.arange(0, BLOCK_N)
        exists = (filters < HIDDEN) | (HIDDEN % BLOCK_N == 0)
        at, channel = TileIndex((0, 0, row), row < rows, (filters,), exists), channel_of(filters, exists, first)
        z = _product(a_blocks, a_weight, filters, exists, A_PARTS, A_WIDTH)
        z = preactivation(
            z, at, channel_terms(channel, 0, first_extras, first, z.dtype, INDEX), first_extras, one, first, INDEX
        )
        if b is not None:
            terms = channel_terms(channel, 0, shortcut_extras, shortcut, z.dtype, INDEX)
            other = _product(b_blocks, b_weight, filters, exists, B_PARTS, B_WIDTH)
            z += preactivation(other, at, terms, shortcut_extras, one, shortcut, INDEX)
        if first.ACTIVATION is not None:
            z = first.ACTIVATION.jit(z, (first_slope,))
        values = tl.where(exists[None, :], z, 0).to(OPERAND)
        if hidden is not None:
            store_tile(hidden, first.y, values, at, INDEX)
        added = ()
        for n in tl.static_range(len(Y_PARTS)):
            column = Y_PARTS[n][0] + tl.arange(0, Y_PARTS[n][1])
            mask = (column < Y_WIDTH)[:, None] & exists[None, :]
            weights = tl.load(y_weight + column[:, None] * HIDDEN + filters[None, :], mask, 0)
            added += (tl.dot(values, weights.T, sums[n], input_precision="ieee", out_dtype=z.dtype),)
        sums = added

    for n in tl.static_range(len(Y_PARTS) - 1, -1, -1):  # The narrow part frees its registers for the wide one.
        column = Y_PARTS[n][0] + tl.arange(0, Y_PARTS[n][1])
        at_y = TileIndex((0, row), row < rows, (column,), column < Y_WIDTH)
        apply_epilogue(sums[n], 0, at_y, y, second_extras, (one, one, second_slope), second, INDEX)


def _parts(width: int) -> tuple[Ints, ...]:
    """Cover `width` columns with at most two blocks. Returns the first column and the width of each."""
    padded = round_up(width, 16)
    large = 1 << padded.bit_length() >> 1
    rest = max(next_power_of_2(padded - large), 16) if padded > large else 0
    return ((0, large + rest),) if rest in (0, large) and width else ((0, large), (large, rest))[: 2 * bool(width)]


def plan(target: Target, first: Layer, shortcut: Layer | None, second: Output | None, stores: bool) -> Plan | None:
    """Plan the kernel, or return None if its operands do not fit. `stores` is for a hidden tensor that others read."""
    (_, rows, hidden), a = first.output.y.shape, first.input
    b = shortcut.input if shortcut else None
    widths = a.shape[-1], b.shape[-1] if b else 0, second.y.shape[-1] if second else 0
    parts = tuple(map(_parts, widths))
    depth, outputs = sum(width for _, width in (*parts[0], *parts[1])), sum(width for _, width in parts[2])
    outs = [each for each in (first.output, shortcut and shortcut.output, second) if each]
    weights = hidden * sum(widths) * a.dtype.itemsize
    traffic = a.bytes + (b.bytes if b else 0) + weights + sum(out.bytes for out in outs)
    traffic -= first.output.y.bytes * (bool(shortcut) + (not stores))

    choices = []
    for block_n, stages in itertools.product((64, 32), (3, 2)):
        streamed = stages * (depth + outputs) + (stages - 1) * _ROWS * len(first.output.tiles) + _ROWS
        shared = (_ROWS * depth + block_n * streamed) * a.dtype.itemsize + 4096
        # Beside so many results, the registers hold only the narrower tile. Normalized rows pass through them too.
        fits = outputs + block_n * (2 + bool(shortcut)) < 320 and (depth <= MOST_OUTPUTS or not first.normalizes)
        if shared <= target.shared_memory and fits:
            together = min(target.shared_memory // shared, 2)
            cycles = _cycles(target, first, depth, outputs, block_n, together, stores, traffic)
            choices.append((cycles * (1 + RATES.exposed / stages), cycles, block_n, stages))
    if not choices:
        return None
    _, cycles, block_n, stages = min(choices)
    arguments: dict[str, Any] = {
        "first": first.output.epilogue(target, 2),
        "shortcut": shortcut and shortcut.output.epilogue(target, 2),
        "second": second and second.epilogue(target, 2),
        "sizes": (*encode_strides([rows]), *encode_strides(a.strides[-2:-1], 8)),
        "b_strides": b and encode_strides(b.strides[:-1], 8),
        "b_sizes": b and encode_divisors(b.shape[1:-1]),
        **{f"{name}_PARTS": constants(each) for name, each in zip("ABY", parts, strict=True)},
        **{f"{name}_WIDTH": width for name, width in zip("ABY", widths, strict=True)},
        **{"HIDDEN": hidden, "NORMALIZES": first.normalizes, "BLOCK_M": _ROWS, "BLOCK_N": block_n, "STAGES": stages},
        "INDEX": index_type(tile_reach(a), tile_reach(b or a), *[out.reach for out in outs]),
        **register_limit(target, 255),
    }
    present = {"norm": first.normalizes, "first": True, "shortcut": shortcut, "second": second}
    variant = "+".join(filter(present.get, present)) + ", stored" * stores
    grid, flops = ceil_div(rows, _ROWS), 2 * rows * hidden * sum(widths)
    issued = 2 * grid * _ROWS * round_up(hidden, block_n) * (depth + outputs)
    return Plan(stacked_matmul_kernel, (grid,), arguments, traffic, flops, issued, variant, cycles)


def _cycles(
    target: Target, layer: Layer, depth: int, outputs: int, block_n: int, together: int, stores: bool, traffic: int
) -> float:
    """Estimate an H100's time. Within a program, the dots and the epilogue between them wait for each other."""
    first = layer.output
    (_, rows, hidden), activation = first.y.shape, first.activation
    weights = 2 * block_n * (depth + outputs)
    dots = max(
        _ROWS * weights / 2 / 2048, (2 * weights + 2 * _ROWS * depth) / RATES.shared_bytes, weights / RATES.l2_bytes
    )
    instructions = 10 + 20 * bool(activation and activation.function.is_long) + 6 * (len(first.tiles) + stores)
    epilogue = _ROWS * block_n * instructions / 128
    step = (
        time_model.overlapped(dots, epilogue) if together > 1 else dots + epilogue
    ) + 3 * RATES.step_latency / together
    program = (
        ceil_div(hidden, block_n) * step
        + (RATES.program_latency + 2 * _ROWS * (depth + outputs) / RATES.l2_bytes) / together
        + layer.normalizes * (_ROWS * depth * 12 / 128 + 3 * RATES.step_latency / together)
    )
    busy = ceil_div(ceil_div(rows, _ROWS), target.multiprocessors) * program
    return time_model.overlapped(busy, traffic / RATES.dram_bytes / target.multiprocessors) / RATES.sustained
