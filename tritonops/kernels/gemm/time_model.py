"""An estimate of a launch's time, by which the planner ranks tiles. No figure here is a timing of ours."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tritonops.geometry import ceil_div
from tritonops.runtime import Plan, Target

if TYPE_CHECKING:
    from tritonops.kernels.gemm.tiling import Arithmetic, GemmConfig, GemmTile, Work


class Rates(NamedTuple):
    """All the model's constants. They are an H100's, for one multiprocessor; times are in cycles."""

    clock: float = 1.83e9  # at which NVIDIA states the card's peak
    dram_bytes: float = 12.4  # a copy at 3.0 TB/s
    l2_bytes: float = 47  # these two are what DeepGEMM's model assumes
    shared_bytes: float = 128
    plain_multiply_adds: float = 64  # without tensor cores: half of the lanes' peak
    # These three are fitted to the matmuls of Triton's Gluon tutorial 07, at reductions of 16,384 and of 512.
    sustained: float = 0.88  # the share of the rates above that a GEMM keeps up
    exposed: float = 0.2  # the share of the shorter of two overlapping jobs that the longer does not hide
    program_latency: float = 2300  # to fill the pipeline and to drain the epilogue
    # These are guesses.
    step_latency: float = 200  # the least that a step takes when no other program hides it
    launch_latency: float = 4000


RATES = Rates()
_TENSOR_CORE_MULTIPLY_ADDS = {80: 1024, 90: 2048, 100: 2048}  # of 16-bit values, by compute capability; else 512
_SCHEDULERS = 4
_LANES = 128


def overlapped(first: float, second: float) -> float:
    return max(first, second) + RATES.exposed * min(first, second)


def _multiply_adds_in_a_cycle(arithmetic: Arithmetic) -> float:
    if not arithmetic.on_tensor_cores:
        return RATES.plain_multiply_adds
    return _TENSOR_CORE_MULTIPLY_ADDS.get(arithmetic.target.capability, 512) * 2 / arithmetic.itemsize


def _cuda_core_step_cycles(tile: GemmTile) -> float:
    """A thread holds four columns. For each k it reads those from shared memory, and one value for each of its rows.

    Eight threads read 16 bytes each at once. In a tile under 32 columns they read several rows, which share a bank.
    """
    conflicts = max(32 / tile.n, 1)
    read = 32 * tile.warps * (4 + conflicts * tile.per_thread / 4) * tile.k
    multiply = overlapped(tile.multiply_adds / _LANES, 4 * (tile.loaded + read) / RATES.shared_bytes)
    return overlapped(multiply, 4 * tile.loaded / RATES.l2_bytes)


def step_cycles(arithmetic: Arithmetic, config: GemmConfig) -> float:
    """One round of a main loop: its multiply-adds, beside its loads from L2 and the instructions that issue them."""
    tile, rate = config.tile, _multiply_adds_in_a_cycle(arithmetic)
    if arithmetic.on_cuda_cores:
        return _cuda_core_step_cycles(tile)
    loaded = (tile.m * tile.k if config.schedule == "streaming" else tile.loaded) * arithmetic.itemsize
    # Each 64 rows of each dot read both operands from shared memory, which a narrow dot waits for.
    dots, n = (2 * tile.taps, tile.n // 2) if tile.taps > 1 else (tile.dots, tile.n)
    read = ceil_div(tile.m, 64) * dots * (64 + n) * tile.k * arithmetic.itemsize
    multiply = max(tile.multiply_adds / rate, (loaded + read) / RATES.shared_bytes)
    issue = 0 if config.box is not None else (50 * tile.warps + config.load_instructions * loaded / 512) / _SCHEDULERS
    return max(overlapped(multiply, loaded / RATES.l2_bytes), issue) + RATES.exposed * issue


def gemm_cycles(arithmetic: Arithmetic, config: GemmConfig, work: Work, together: int) -> float:
    """Waves of programs, of which `together` share a multiprocessor, beside the traffic to memory."""
    multiprocessors = arithmetic.target.multiprocessors
    step = max(step_cycles(arithmetic, config), RATES.step_latency / together)
    if arithmetic.on_cuda_cores:  # each scheduler needs a second warp while the first waits for shared memory
        step *= max(1.5 * _SCHEDULERS / (together * config.tile.warps), 1)
    if config.waits and together == 1:  # nothing multiplies while the next operands are fetched
        step += config.tile.multiply_adds / _multiply_adds_in_a_cycle(arithmetic)

    def tile(splits: int) -> float:
        stored = config.tile.area * (4 if splits > 1 else arithmetic.itemsize * config.scatter)
        return -(-config.steps // splits) * step + stored / RATES.l2_bytes

    def in_waves(tiles: int, splits: int) -> float:
        return ceil_div(tiles * splits, multiprocessors) * (tile(splits) + RATES.program_latency / together)

    if config.programs:  # the pipeline fills once, and in a streaming program only after its right operand has come
        start = (2 if config.schedule == "streaming" else 1) * RATES.program_latency
        busy = start + ceil_div(config.tiles, config.programs) * together * tile(1)
    else:
        busy = in_waves(config.whole, 1) + in_waves(config.tiles - config.whole, config.splits)
    return overlapped(busy, work.bytes / (RATES.dram_bytes * multiprocessors)) / RATES.sustained


def split_k_cycles(arithmetic: Arithmetic, config: GemmConfig, work: Work) -> float:
    """The launch that adds the partial sums and writes the result. L2 serves their reads, but must write them back."""
    traffic = (4 * config.splits + arithmetic.itemsize) * work.results * (1 - config.whole / (config.tiles or 1))
    streaming = traffic / (RATES.dram_bytes * arithmetic.target.multiprocessors)
    return (config.splits > 1) * (RATES.launch_latency + streaming) / RATES.sustained


def estimated_seconds(plan: Plan, target: Target) -> float:
    """For any launch. One that is no GEMM takes the longer of its traffic and its arithmetic."""
    streaming = max(plan.bytes / RATES.dram_bytes, plan.flops / 2 / RATES.plain_multiply_adds) / target.multiprocessors
    return (RATES.launch_latency + (plan.cycles or streaming)) / RATES.clock
