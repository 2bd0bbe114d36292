"""Finding the kernels that some work needs without running it, and compiling them on every core.

Triton's cache on disk then hands them to the process that launches them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonops.offline.compiler import compile_for
from tritonops.runtime import modes
from tritonops.runtime.plans import Launch, Plan
from tritonops.runtime.targets import Target


class Pending(NamedTuple):
    """A launch that is not compiled yet. Its operands have the real ones' types and alignment, and no size."""

    plan: Plan
    operands: tuple[Any, ...]

    def compiled(self, target: Target) -> Launch:
        return Launch._of(self.plan, compile_for(target, self.plan, self.operands))


def _stand_in(operand: Any) -> Any:
    if isinstance(operand, torch.Tensor):
        return torch.empty(2, dtype=operand.dtype)[bool(operand.data_ptr() % 16) :]
    if isinstance(operand, TensorDescriptor):
        return dataclasses.replace(operand, base=_stand_in(operand.base))
    if isinstance(operand, tuple):
        return tuple.__new__(type(operand), map(_stand_in, operand))
    return operand


@contextlib.contextmanager
def planning(target: Target) -> Iterator[list[Pending]]:
    """Like `dry_run`, but it compiles nothing."""
    pending: list[Pending] = []

    def note(plan: Plan, operands: tuple[Any, ...]) -> Launch:
        pending.append(Pending(plan, _stand_in(operands)))
        return Launch._of(plan)

    with modes.entered(modes.Mode(dataclasses.replace(target, device="cpu"), note)):
        yield pending


def compile_ahead(target: Target, pending: Sequence[Pending], jobs: int) -> Iterator[None]:
    """Yields as each launch is compiled, in order. A failure is left for the real launch to report."""
    pending = list({each.plan: each for each in pending}.values())  # plans are cached, so a repeated layer has one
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
        kernel = pending[index].compiled(target).kernel
        if target.card and target.backend == "cuda":
            from triton.backends.nvidia import driver as nvidia  # private, so only tried

            if hasattr(nvidia, "make_launcher"):  # Triton 3.6 has the C compiler build one for each signature
                nvidia.CudaLauncher(kernel.src, kernel.metadata)
