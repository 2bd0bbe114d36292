"""Checks on compiled code that stand in for a profiler. Each takes a launch of a dry run.

They show most of what makes a kernel slow. They are not timings.
"""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

import triton

from tritonops.offline import hazards, sass
from tritonops.runtime.plans import Launch
from tritonops.runtime.targets import TARGETS, Target

# Measured on the reference H100: a large bfloat16 matmul, and a copy.
PEAK_FLOPS = 798e12
PEAK_BYTES = 3.0e12
LARGE_SECONDS = 20e-6  # a problem with a lower floor need not fill the chip or keep its issue load low
MOST_WASTE = 1.25
LEAST_FILL = 0.8


class Verdict(NamedTuple):
    passed: bool
    figure: float
    unit: str

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return f"{self.figure:.3g} {self.unit}"


def floor_seconds(flops: int, bytes: int) -> float:
    """Return the least time that the reference H100 could take."""
    return max(flops / PEAK_FLOPS, bytes / PEAK_BYTES)


def _target(launch: Launch) -> Target:
    arch = launch.kernel.metadata.target.arch
    return TARGETS[f"sm_{arch}" if isinstance(arch, int) else arch]


def _steady_loop(launch: Launch) -> sass.Code:
    return sass.steady_path(sass.main_loop(sass.instructions(launch.kernel)))


def _has_launcher(kernel: Any) -> bool:
    from triton.backends.nvidia import driver as nvidia  # private, so not imported on the way to a launch

    signature, descriptors = kernel.src.signature, getattr(kernel.metadata, "tensordesc_meta", None)
    try:
        if hasattr(nvidia, "make_launcher"):
            nvidia.make_launcher(kernel.src.constants, signature, descriptors)
        else:
            name = ["nvTmaDesc"] * (not triton.__version__.startswith("3.7."))
            nvidia.expand_signature(signature.values(), descriptors, *name)
    except (AssertionError, KeyError):
        return False
    return True


def builds(launch: Launch) -> Verdict:
    """Check that its shared memory fits, which the compiler does not, and that Triton can generate its launcher."""
    target, shared = _target(launch), launch.kernel.metadata.shared
    fits = shared <= target.shared_memory and (target.backend != "cuda" or _has_launcher(launch.kernel))
    return Verdict(fits, shared / 1024, "KiB shared")


def no_spills(launch: Launch) -> Verdict:
    stack = sass.resources(launch.kernel)["STACK"]
    return Verdict(stack == 0, stack, "bytes of stack")


def tensor_cores(launch: Launch) -> Verdict:
    wanted = "HGMMA" if _target(launch).capability == 90 else "HMMA"
    count = sum(line.name == wanted for line in _steady_loop(launch))
    return Verdict(count > 0, count, wanted)


def fed_asynchronously(launch: Launch) -> Verdict:
    """Check that the main loop loads by TMA or by asynchronous copies of 8 bytes or more, and divides nothing."""
    loop = _steady_loop(launch)
    slow = sum(
        line.name == "LDG" or "MUFU.RCP" in line.opcode or (line.name == "LDGSTS" and line.access_bytes < 8)
        for line in loop
    )
    fed = any(line.name in ("UTMALDG", "LDGSTS") for line in loop)
    return Verdict(fed and not slow, slow, "plain loads, narrow copies or divisions")


def overlapped(launch: Launch) -> Verdict:
    """Check that ptxas did not serialise the warpgroup matmuls (C7515 and its neighbours give the reasons)."""
    warnings = sass.assembler_log(launch.kernel).count("serialized") if _target(launch).capability == 90 else 0
    return Verdict(warnings == 0, warnings, "warnings")


def no_race(launch: Launch) -> Verdict:
    """Check that on sm_90 nothing overwrites an operand of a matmul in flight, in registers or in shared memory.

    Also check that a dependent launch touches no memory before it has waited for the kernel before it.
    """
    kernel = launch.kernel
    code = sass.instructions(kernel)
    races = len(hazards.overwritten_operands(code))
    if kernel.metadata.launch_pdl:
        races += len(hazards.accesses_before_the_wait(code))
    if kernel.metadata.num_warps > 4:
        races += len(hazards.early_refills(code))
    # A matmul that stays in flight holds a buffer of its own. Triton once gave too few to a tile that feeds two dots.
    ir = kernel.asm["ttgir"]
    if re.search(r"warp_group_dot_wait.*pendings = [1-9]", ir):
        buffers = set(re.findall(r"ttg.memdesc_index (%\w+)\[.* : !ttg.memdesc<(\d+)(?:x\d+){2,}x\w*f", ir))
        races += sum(int(count) < kernel.metadata.num_stages for _, count in buffers)
    return Verdict(races == 0, races, "races")


def no_dropped_constants(launch: Launch) -> Verdict:
    """Check that no packed 16-bit add has lost its constant, as ptxas 12.9 can cause (triton-lang/triton#11581)."""
    count = len(hazards.packed_adds_of_zero(sass.instructions(launch.kernel)))
    return Verdict(count == 0, count, "packed 16-bit adds of zero")


def no_lost_registers(launch: Launch) -> Verdict:
    """Check that no wrong uniform register is read, as ptxas 12.8 can cause (triton-lang/triton#11366)."""
    code = sass.instructions(launch.kernel)
    count = len(hazards.unwritten_reads(code) | hazards.adds_of_one_half_twice(code))
    return Verdict(count == 0, count, "reads of a wrong uniform register")


def issue_load(launch: Launch) -> Verdict:
    """Check the number of instructions in the main loop for each of its tensor-core cycles, on sm_90."""
    loop = _steady_loop(launch)
    load = len(loop) / sass.tensor_core_cycles(loop)
    return Verdict(load <= 0.35, load, "instructions per cycle")


def little_waste(launch: Launch) -> Verdict:
    """Check the multiply-adds issued for each useful one, by the sanitizer's count or else the plan's equal one."""
    ratio = (2 * launch._traffic.multiply_adds if launch._traffic else launch._plan.issued_flops) / launch.flops
    return Verdict(ratio <= MOST_WASTE, ratio, "times the useful multiply-adds")


def fills_the_chip(launch: Launch) -> Verdict:
    share = math.prod(launch.grid) / _target(launch).multiprocessors
    small = floor_seconds(launch.flops, launch.bytes) <= LARGE_SECONDS
    return Verdict(small or share >= LEAST_FILL, share, "programs per multiprocessor")


def wide_accesses(launch: Launch) -> Verdict:
    """Check that two thirds of the busiest loop's bytes move 16 at a time. The rest is for small operands."""
    code = sass.instructions(launch.kernel)
    sizes = [[line.access_bytes for line in body] for body in sass.loops(code)]
    busiest = max(sizes, key=sum, default=[])
    if not any(busiest):
        busiest = [line.access_bytes for line in code]
    share = sum(size for size in busiest if size >= 16) / sum(busiest)
    return Verdict(share >= 2 / 3, share, "of bytes in 16-byte accesses")


def few_passes(launches: list[Launch], least_bytes: int) -> Verdict:
    """Check that the bytes which the sanitizer counted are within 10% of the least that the op needs."""
    moved = 0
    for launch in launches:
        if launch._traffic is None:
            raise ValueError("few_passes needs the launches of interpret(sanitize=True)")
        moved += launch._traffic.loaded + launch._traffic.stored
    return Verdict(moved <= 1.1 * least_bytes, moved / least_bytes, "times the least bytes")


def multiply_add_share(launch: Launch) -> Verdict:
    """Check that multiply-adds are at least half of the main loop of a kernel without tensor cores."""
    loop = sass.main_loop(sass.instructions(launch.kernel), lambda line: line.name == "FFMA")
    share = sum(line.name == "FFMA" for line in loop) / len(loop)
    return Verdict(share >= 0.5, share, "of the loop is multiply-adds")
