"""Where an op runs: on a GPU, in the interpreter, nowhere (a dry run), or on the PyTorch path.

`offline` supplies the modes. They are process-wide, because on a GPU autograd runs backward on a thread of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tritonops.errors import ArgumentError
from tritonops.runtime.plans import Launch, Plan
from tritonops.runtime.targets import Target, device_target


@dataclass(frozen=True, eq=False)
class Mode:
    """What becomes of a launch on CPU tensors."""

    target: Target
    execute: Callable[[Plan, tuple[Any, ...]], Launch]
    poison: bool = False  # fill fresh tensors with rubbish, so that an element that is never written shows
    fill_in: Callable[..., None] | None = None  # (op's definition, results, arguments), for a mode that runs no kernel
    is_dry: bool = False  # results need no values
    compiles: bool = False  # each launch compiles its kernel, so a step is worth compiling ahead


# The innermost mode is last. Every open list gets every launch.
modes: list[Mode] = []
open_lists: dict[int, list[Launch]] = {}


def target_for(tensor: torch.Tensor) -> Target | None:
    """Return the target whose kernels serve `tensor`, or None where the PyTorch path does."""
    if tensor.is_cuda:
        return device_target(tensor.get_device())
    if not tensor.is_cpu:
        raise ArgumentError(f"tritonops runs on CUDA and CPU tensors, got one on {tensor.device}")
    return modes[-1].target if modes else None


@contextlib.contextmanager
def record() -> Iterator[list[Launch]]:
    """List the kernel launches that are made inside a `with` block, forward and backward.

    It does not change where ops run, so it is the way to see the launches on a GPU. CPU tensors launch nothing, unless
    :func:`interpret` or :func:`dry_run` is active. Launches from every thread are listed.

    Yields:
        A list that gains a :class:`Launch` at each launch.

    Example:
        >>> with tritonops.interpret(), tritonops.record() as launches:  # on a GPU, record() alone will do
        ...     y = tritonops.relu(torch.ones(4))
        >>> [launch.name for launch in launches]
        ['relu_kernel']
    """
    launches: list[Launch] = []
    open_lists[id(launches)] = launches
    try:
        yield launches
    finally:
        del open_lists[id(launches)]


@contextlib.contextmanager
def entered(mode: Mode) -> Iterator[list[Launch]]:
    modes.append(mode)
    try:
        with record() as launches:
            yield launches
    finally:
        modes.remove(mode)
