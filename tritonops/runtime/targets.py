"""What a plan needs to know about the chip that it is for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
import triton

from tritonops.errors import ArgumentError
from tritonops.runtime import kernel_cache

KIB = 1024


@dataclass(frozen=True, eq=False)  # compared by identity, which is quick to hash in a plan's cache key
class Target:
    name: str
    backend: str  # "cuda", "hip", or "interpreter"
    arch: int | str
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may use
    warp_size: int = 32
    card: str = ""  # the name of a GPU in this machine; empty for a target that only stands for one
    device: str = "cpu"  # where its tensors are

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as in 90; 0 for anything else."""
        return self.arch if isinstance(self.arch, int) else 0

    @property
    def is_supported(self) -> bool:
        """Whether the kernels suit it. NVIDIA cards before sm_80 give right results, but get no tensor cores."""
        return self.backend != "cuda" or self.capability >= 80

    @property
    def has_tma(self) -> bool:
        """Whether kernels can use its Tensor Memory Accelerator (TMA), which copies blocks through descriptors.

        For sm_120, Triton 3.6 compiles each such copy to a call into the driver, around which registers spill.
        """
        return self.capability >= 90 and not (self.capability >= 120 and triton.__version__.startswith("3.6."))

    @property
    def is_interpreter(self) -> bool:
        """Whether it is the interpreter, whose plans take very large tiles as it pays for each program and step."""
        return self.backend == "interpreter"


INTERPRETER = Target("interpreter", "interpreter", "", multiprocessors=1, shared_memory=1 << 40)

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "cuda", 80, 108, 163 * KIB),  # A100
        Target("sm_86", "cuda", 86, 82, 99 * KIB),  # RTX 3090
        Target("sm_89", "cuda", 89, 128, 99 * KIB),  # RTX 4090
        Target("sm_90", "cuda", 90, 132, 227 * KIB),  # H100
        Target("sm_100", "cuda", 100, 148, 227 * KIB),  # B200
        Target("sm_120", "cuda", 120, 170, 99 * KIB),  # RTX 5090
        Target("gfx942", "hip", "gfx942", 304, 64 * KIB, warp_size=64),  # MI300X
    )
}


def named_target(op: str, name: str) -> Target:
    if name not in TARGETS:
        raise ArgumentError(f"{op}: target must be one of {', '.join(TARGETS)}, got {name!r}")
    return TARGETS[name]


@functools.cache
def device_target(index: int) -> Target:
    """Return the target of a GPU in this machine."""
    if triton.knobs.runtime.interpret:  # Triton would interpret the kernels, without our corrections
        raise RuntimeError("TRITON_INTERPRET serves CPU tensors, and got one on a GPU; move it, or unset the variable")
    kernel_cache.adopt()
    card = torch.cuda.get_device_properties(index)
    here = card.name, f"cuda:{index}"
    if torch.version.hip:
        arch = card.gcnArchName.split(":")[0]
        return Target(arch, "hip", arch, card.multi_processor_count, 64 * KIB, card.warp_size, *here)
    capability = 10 * card.major + card.minor
    shared = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Target(f"sm_{capability}", "cuda", capability, card.multi_processor_count, shared, 32, *here)


def register_limit(target: Target, registers: int) -> dict[str, int]:
    """Return the option that limits registers. Without it, ptxas may spill a few to fit in one more program."""
    return {"maxnreg": registers} if target.backend == "cuda" else {}
