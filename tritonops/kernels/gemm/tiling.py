"""The tiles that a GEMM can take, and the choice among them by `time_model`, with no tuning run."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonops.geometry import Ints, ceil_div, next_power_of_2, round_up
from tritonops.kernels.gemm import time_model
from tritonops.runtime import Target, register_limit

PARTIAL_SUM_BYTES = 64 * 2**20

# `os.environ.get` raises and catches an exception inside for a name that is not set, on every call of every GEMM.
_environment = getattr(os.environb, "_data", os.environb).get


def portable_setting() -> bytes | None:
    return _environment(b"TRITONOPS_PORTABLE")


class Arithmetic(NamedTuple):
    """What a GEMM computes in, and where."""

    target: Target
    dtype: torch.dtype
    precision: str  # tl.dot's input_precision
    tma: bool
    as_large: bool = False  # plan as for a large problem, so that a check reaches every kernel on small tensors

    @classmethod
    def of(cls, target: Target, dtype: torch.dtype, switches: Any) -> Arithmetic:
        """`switches` is the part of `torch.backends` that says whether this op may use TF32."""
        tf32 = dtype is torch.float32 and switches.fp32_precision == "tf32"
        return _arithmetic(target, dtype, tf32, portable_setting())

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def on_tensor_cores(self) -> bool:
        return self.target.is_supported and (self.dtype in (torch.float16, torch.bfloat16) or self.precision == "tf32")

    @property
    def on_cuda_cores(self) -> bool:
        """Whether an NVIDIA GPU multiplies in full float32. Triton does not swizzle the operands of such a dot."""
        return self.target.backend == "cuda" and self.dtype is torch.float32 and self.precision == "ieee"

    @property
    def reads_shared_memory(self) -> bool:
        """Whether the tensor cores take their operands from there. On other chips they need registers too."""
        return self.target.capability in (90, 100)

    def needs_k_outer(self, multiply_adds: int) -> bool:
        """Whether a right operand that runs along K is worth a transposing repack.

        On CUDA cores, a warp would read all its columns from one bank of shared memory.
        """
        return self.on_cuda_cores and (multiply_adds >= 2**24 or self.as_large)

    @property
    def rounds(self) -> bool:
        """Whether float32 operands are rounded to TF32 on their way to the tensor cores."""
        return self.precision == "tf32" and self.target.backend != "hip"


@functools.cache
def _arithmetic(target: Target, dtype: torch.dtype, tf32: bool, portable: bytes | None) -> Arithmetic:
    tf32 = tf32 and (target.capability >= 80 or target.arch == "gfx942")
    tma = target.has_tma and (dtype in (torch.float16, torch.bfloat16) or tf32)
    return Arithmetic(target, dtype, "tf32" if tf32 else "ieee", tma and portable in (None, b"", b"0"))


class Work(NamedTuple):
    bytes: int
    results: int  # elements


class GemmTile(NamedTuple):
    """One step of a program multiplies [m, k] by [k, n], for each of `dots` right operands.

    With several `taps`, it does so for each, and the two halves of n share all but one of their right operands.
    """

    m: int
    n: int
    k: int
    warps: int = 4
    dots: int = 1
    taps: int = 1

    @property
    def loaded(self) -> int:
        return (self.m * self.taps + self.n * self.dots * (self.taps + 1) // 2) * self.k

    @property
    def area(self) -> int:
        return self.m * self.n * self.dots

    @property
    def multiply_adds(self) -> int:
        return self.area * self.k * self.taps

    @property
    def per_thread(self) -> int:
        return self.area // (32 * self.warps)


class GemmConfig(NamedTuple):
    """One way to run a GEMM."""

    tile: GemmTile
    tiles: int  # how many cover the result
    steps: float  # of one tile's reduction, on average
    box: Ints | None = None  # None for pointers; else TMA, with a box of these many pixels on each axis
    splits: int = 1
    whole: int = 0  # tiles that are not split, even if the others are
    load_instructions: float = 13  # of a loop by pointers, for each 16 bytes
    scatter: float = 1  # the bytes of the sectors that its stores touch, over those of one tile
    may_split: bool = True
    must_split: bool = False
    waits: bool = False  # whether each step waits for its dot, as on Hopper if the left operand is in registers
    programs: int = 0  # if given, so many persistent programs share out the tiles
    cycles: float = 0  # estimated

    @property
    def schedule(self) -> str:
        """How programs get their work, or "" if each takes one tile or one split of a tile."""
        return "tail" if self.whole else "" if not self.programs else "persistent" if self.box else "streaming"

    @property
    def issued_flops(self) -> int:
        return round(2 * self.tile.multiply_adds * self.tiles * self.steps)

    def arguments(self, arithmetic: Arithmetic, stages: int | None = None) -> dict[str, Any]:
        """The launch arguments that every GEMM's kernel takes."""
        may_spill = self.tile.warps == 4 and not (self.box is not None and arithmetic.reads_shared_memory)
        return {
            **(register_limit(arithmetic.target, 255) if may_spill else {}),
            "BLOCK_M": self.tile.m,
            "BLOCK_N": self.tile.n,
            "BLOCK_K": self.tile.k,
            "PRECISION": arithmetic.precision,
            "num_warps": self.tile.warps,
            "num_stages": stages or occupancy(arithmetic, self)[0],
        }


@triton.jit
def zero_accumulator(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    """An accumulator for operands of this type."""
    WIDE: tl.constexpr = tl.int64 if OPERAND.is_int() else tl.float64 if OPERAND.is_fp64() else tl.float32
    return tl.zeros((BLOCK_M, BLOCK_N), WIDE)


def occupancy(arithmetic: Arithmetic, config: GemmConfig) -> tuple[int, int]:
    """The stages of the pipeline, and how many programs then share a multiprocessor.

    Where there is more than one wave, a second program is worth stages: it hides the first one's epilogue.
    """
    target, tile = arithmetic.target, config.tile
    room = (target.shared_memory - 2048) // (tile.loaded * arithmetic.itemsize)
    waves = ceil_div(config.tiles * config.splits, target.multiprocessors)
    by_registers = 65536 // (tile.area + 64 * 32 * tile.warps)
    wanted = max(min(by_registers, waves), 1)
    shares = wanted > 1 or (bool(config.box) and by_registers > 1)  # boxes have too many shapes to compile each twice
    buffers = stages = min(room // 2 if shares and room >= 4 else room, 4)
    if arithmetic.on_cuda_cores:
        buffers, stages = 2, 3
    elif target.backend != "cuda" or not arithmetic.on_tensor_cores:
        buffers = stages = 2
    elif not arithmetic.reads_shared_memory and config.box is None:
        stages = max(buffers, 3)  # these tensor cores read registers, which hold one of the stages
    return stages, max(min(room // buffers, wanted), 1)


def programs_together(arithmetic: Arithmetic, config: GemmConfig) -> int:
    return ceil_div(config.programs, arithmetic.target.multiprocessors) or occupancy(arithmetic, config)[1]


def fitting(arithmetic: Arithmetic, tiles: Iterable[GemmTile]) -> list[GemmTile]:
    """The tiles whose pipeline, and whose result on its way out, fit the target's shared memory."""
    room, stages = arithmetic.target.shared_memory, 2 if arithmetic.target.backend == "hip" else 3
    return [t for t in tiles if t.loaded * arithmetic.itemsize * stages + 2048 <= room and t.m * t.n * 4 <= room]


def block_k_for(arithmetic: Arithmetic, length: int) -> int:
    """The deepest step, up to 128 bytes, that covers a run of `length` elements with little padding."""
    block_k = max(128 // arithmetic.itemsize if arithmetic.on_tensor_cores else 0, 16)
    while block_k > 16 and ceil_div(length, block_k) * block_k > 1.2 * ceil_div(length, 16) * 16:
        block_k //= 2
    return block_k


def pointer_tiles(
    arithmetic: Arithmetic,
    rows: int,
    columns: int,
    length: int,
    roomy: bool = False,
    most: int = 128,
    lean: bool = False,
) -> list[GemmTile]:
    """Candidates for a [rows, columns] result whose reduction comes in runs of `length`.

    `roomy` leaves registers for an epilogue that does more than store. A thread holds at `most` so many values.
    `lean` says that the kernel needs few other registers: no dact, and no narrow loads or stores of float32.
    """
    if arithmetic.target.is_interpreter:
        width, block_k = (min(next_power_of_2(size), 256) for size in (columns, length))
        most_rows, most_k = (2048, 256) if arithmetic.dtype.is_floating_point else (256, 16)
        return [GemmTile(min(next_power_of_2(rows), most_rows), width, min(block_k, most_k))]
    block_k = block_k_for(arithmetic, length)
    if not arithmetic.on_tensor_cores:
        width = 16 if columns <= 16 else 32 if arithmetic.itemsize == 8 or columns <= 32 else 64
        tiles = [GemmTile(64, width, block_k, 4 if width == 16 else 8)]
        if arithmetic.on_cuda_cores:
            larger = [(256, width, 8)] + [(32, 128, 4), (128, 128, 8)] * (columns > 64)
            # A lone warp loads three times as much from L2, so it is only for where the largest tile hangs far over.
            if lean and round_up(rows, 128) * round_up(columns, 128) > 1.15 * rows * columns:
                larger += [(64, 32, 1)] * (columns > 16) + [(32, 64, 1)] * (columns > 32)
            tiles += [GemmTile(m, n, block_k, warps) for m, n, warps in larger]
        return [tile for tile in tiles if tile.per_thread <= most]
    if columns <= 32:
        return [GemmTile(128, max(next_power_of_2(columns), 16), block_k)]
    tiles = [GemmTile(64, 64, block_k), GemmTile(128, 64, block_k)]
    if columns > 64:
        tiles.append(GemmTile(128, 128, block_k, 8))
        if arithmetic.reads_shared_memory and arithmetic.itemsize == 2 and not roomy:  # elsewhere it spills
            tiles.append(GemmTile(128, 256, block_k, 8))
    tiles = [tile if tile.per_thread <= most else tile._replace(warps=8) for tile in tiles]
    return fitting(arithmetic, [tile for tile in tiles if tile.per_thread <= most])


def row_cycles(arithmetic: Arithmetic, columns: int, length: float) -> float:
    """What one row of a large result costs by pointers, if its reduction has this length."""
    return min(
        time_model.step_cycles(arithmetic, GemmConfig(tile, 1, 1))
        * (ceil_div(columns, tile.n) * math.ceil(length / tile.k) / tile.m)
        for tile in pointer_tiles(arithmetic, 2**20, columns, math.ceil(length))
    )


def with_splits(arithmetic: Arithmetic, config: GemmConfig, result_size: int) -> Iterator[GemmConfig]:
    """The config itself and, if its tiles are too few for the chip, splits of it that fill whole waves."""
    if not config.must_split:
        yield config
    slots = arithmetic.target.multiprocessors * ceil_div(4, config.tile.warps)
    if config.tiles >= 2 * slots or not config.may_split:
        return
    if arithmetic.target.is_interpreter or not arithmetic.dtype.is_floating_point:
        return
    steps = int(config.steps)
    most = min(steps // 4, PARTIAL_SUM_BYTES // (max(arithmetic.itemsize, 4) * result_size))
    for splits in sorted({min(waves * slots // config.tiles, most) for waves in (1, 2, 3, 4)}):
        if splits > 1:
            yield config._replace(splits=ceil_div(steps, ceil_div(steps, splits)))  # so that none is empty


# Takes one of the candidates, which come best first by the model. `tuner` sets another for the length of a plan.
picker: ContextVar[Callable[[list[GemmConfig]], GemmConfig]] = ContextVar("picker", default=lambda ranked: ranked[0])


def choose(arithmetic: Arithmetic, configs: Iterable[GemmConfig], work: Work) -> GemmConfig:
    return picker.get()(ranked(arithmetic, configs, work))


def ranked(arithmetic: Arithmetic, configs: Iterable[GemmConfig], work: Work) -> list[GemmConfig]:
    """By estimated time alone. Of two that tie, such as two single waves, the one that does less comes first."""
    candidates = [
        split._replace(cycles=time_model.gemm_cycles(arithmetic, split, work, programs_together(arithmetic, split)))
        for config in configs
        for split in with_splits(arithmetic, config, work.results)
    ]
    return sorted(candidates, key=lambda c: (c.cycles + time_model.split_k_cycles(arithmetic, c, work), c.issued_flops))
