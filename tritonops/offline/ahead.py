"""Compiling on every core the launches that `dry_run(target, compile=False)` listed.

Triton's cache on disk then hands them to the process that launches them.
"""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tritonops.offline.modes import compiled
from tritonops.runtime.plans import Launch
from tritonops.runtime.targets import Target


def compile_ahead(target: Target, pending: Sequence[Launch], jobs: int) -> Iterator[None]:
    """Yields as each launch is compiled, in order. A failure is left for the real launch to report."""
    pending = list({each._plan: each for each in pending}.values())  # plans are cached, so repeats share one
    # Kernels cannot be pickled, so the workers inherit them. They never touch CUDA, which does not survive a fork.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(jobs, fork, _inherit, (target, pending)) as pool:
        yield from pool.map(_compile, range(len(pending)))


_inherited: list[Any] = []


def _inherit(*work: Any) -> None:
    _inherited[:] = work


def _compile(index: int) -> None:
    target, pending = _inherited
    with contextlib.suppress(Exception):
        kernel = compiled(pending[index], target).kernel
        if target.card and target.backend == "cuda":
            from triton.backends.nvidia import driver as nvidia  # private, so only tried

            if hasattr(nvidia, "make_launcher"):  # Triton 3.6 has the C compiler build one for each signature
                nvidia.CudaLauncher(kernel.src, kernel.metadata)
