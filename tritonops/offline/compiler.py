"""Compiling a launch for a GPU that is not there."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tritonops.runtime.plans import Plan
from tritonops.runtime.targets import Target

# The interpreter patches triton.language while it runs, and compiling swaps the driver: one at a time.
TRITON_LOCK = threading.RLock()


@dataclass
class _AbsentDriver:
    target: Target

    def get_current_device(self) -> str:
        return self.target.name  # Triton keeps compiled kernels by device, so each target is a device of its own

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget(self.target.backend, self.target.arch, self.target.warp_size)


def compile_for(target: Target, plan: Plan, operands: tuple[Any, ...]) -> Any:
    """Return the CompiledKernel that this launch would run on `target`, specialised as a real launch is."""
    with TRITON_LOCK:
        previous = driver._active  # `driver.active` would look for a real GPU
        driver.set_active(_AbsentDriver(target))
        try:
            return plan.kernel.warmup(*operands, grid=plan.grid, **plan.arguments)
        finally:
            driver.set_active(previous)
