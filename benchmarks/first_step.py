"""`python -m benchmarks.first_step [NAME]`: what `warm_up` saves of a torchvision model's first training step.

Each side is a new process with an empty Triton cache, and compiles for sm_90. No GPU is needed.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import torch
import triton

import tritonops


def _timed(work: Callable[[], object]) -> tuple[float, float]:
    """Time `work` by the clock, and in processor time with that of the workers."""
    began, used = time.monotonic(), sum(os.times()[:4])
    work()
    return time.monotonic() - began, sum(os.times()[:4]) - used


def _side(name: str, ahead: bool) -> None:
    """Prints the two times, and how many kernels the step had to compile."""
    import torchvision

    model = torchvision.models.get_model(name).to(torch.bfloat16, memory_format=torch.channels_last)
    model, x = tritonops.optimize(model), torch.empty(32, 224, 224, 3, dtype=torch.bfloat16).movedim(-1, 1)
    hits: list[bool] = []

    def step() -> None:
        triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
        with tritonops.dry_run("sm_90"):
            y = model(x)
            y.backward(torch.empty_like(y))

    times = _timed(lambda: tritonops.warm_up(model, x, target="sm_90")) if ahead else None
    with mock.patch("tritonops.offline.ahead.compile_ahead"):  # So each launch compiles what it lacks.
        serial = _timed(step)
    print(*(times or serial), hits.count(False))


def main(name: str = "resnet18") -> None:
    walls = []
    for title, ahead in (("one after another", False), ("warm_up", True)):
        command = [sys.executable, "-c", f"from benchmarks.first_step import _side; _side({name!r}, {ahead})"]
        with tempfile.TemporaryDirectory() as cache:
            output = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, text=True)
        wall, processor, compiled = map(float, output.split()[-3:])
        print(f"{title}: {wall:.1f} s, {processor:.1f} s of processor time; the step compiled {compiled:.0f} kernels")
        walls.append(wall)
    print(f"warm_up takes {walls[1] / walls[0]:.2f} of the time, on {len(os.sched_getaffinity(0))} cores.")


if __name__ == "__main__":
    main(*sys.argv[1:])
