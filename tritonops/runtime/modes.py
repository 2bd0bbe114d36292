"""Where an op runs: on a GPU, in the interpreter, nowhere (a dry run), or on the PyTorch path.

The modes are process-wide, because on a GPU autograd runs backward on a thread of its own.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton

from tritonops.errors import ArgumentError, SanitizerError
from tritonops.runtime.plans import Launch, Plan
from tritonops.runtime.targets import INTERPRETER, Target, device_target, named_target

_OLDEST_TRITON, _NEWEST_TRITON = (3, 6), (3, 9)  # that are tested


@dataclass(frozen=True, eq=False)
class Mode:
    """What becomes of a launch on CPU tensors."""

    target: Target
    execute: Callable[[Plan, tuple[Any, ...]], Launch]
    poison: bool = False  # fill fresh tensors with rubbish, so that an element that is never written shows
    fill_in: Callable[..., None] | None = None  # (op's definition, results, arguments), for a mode that runs no kernel


@contextlib.contextmanager
def _on_internals(tool: str) -> Iterator[None]:
    """Around what uses private names of Triton. Import such modules inside it, so that a GPU never depends on them."""
    try:
        yield
    except Exception as error:
        release = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
        if isinstance(error, SanitizerError) or _OLDEST_TRITON <= release <= _NEWEST_TRITON:
            raise
        tested = " to ".join(f"{major}.{minor}" for major, minor in (_OLDEST_TRITON, _NEWEST_TRITON))
        raise RuntimeError(
            f"{tool}: failed on Triton {triton.__version__}. It uses Triton's internals, and is tested on {tested}; "
            f"install one of those. Ops on a GPU do not use them. The error was {type(error).__name__}: {error}"
        ) from error


def interpreter_mode(target: Target, sanitize: bool) -> Mode:
    def execute(plan: Plan, operands: tuple[Any, ...]) -> Launch:
        with _on_internals("interpret"):
            from tritonops.offline.interpreter import run_interpreted

            return Launch._of(plan, traffic=run_interpreted(plan, operands, sanitize))

    return Mode(target, execute, poison=sanitize)


def _compile_only(target: Target, plan: Plan, operands: tuple[Any, ...]) -> Launch:
    with _on_internals("dry_run"):
        from tritonops.offline.compiler import compile_for

        return Launch._of(plan, kernel=compile_for(target, plan, operands))


# The innermost mode is last. Every open list gets every launch.
modes: list[Mode] = [interpreter_mode(INTERPRETER, sanitize=False)] if triton.knobs.runtime.interpret else []
open_lists: dict[int, list[Launch]] = {}


def target_for(tensor: torch.Tensor) -> Target | None:
    """The target whose kernels serve `tensor`, or None where the PyTorch path does."""
    if tensor.is_cuda:
        return device_target(tensor.get_device())
    if not tensor.is_cpu:
        raise ArgumentError(f"tritonops runs on CUDA and CPU tensors, got one on {tensor.device}")
    return modes[-1].target if modes else None


@contextlib.contextmanager
def record() -> Iterator[list[Launch]]:
    """Yield a list that grows by one `Launch` for each kernel launch, forward and backward."""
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


def interpret(target: str | None = None, sanitize: bool = False) -> contextlib.AbstractContextManager[list[Launch]]:
    """Run ops on CPU tensors as Triton kernels, in Triton's interpreter, and list their launches.

    With a `target`, such as "sm_90", each op gets the variant, tile and grid of that GPU. Without one it gets very
    large tiles, which is much faster. `sanitize` raises `SanitizerError` on an access outside a tensor, a race, a
    false hint or an overflow.
    """
    return entered(interpreter_mode(INTERPRETER if target is None else named_target("interpret", target), sanitize))


def dry_run(target: str) -> contextlib.AbstractContextManager[list[Launch]]:
    """Compile for `target` each kernel that ops on CPU tensors would launch, and run none.

    Results have the right shapes and strides, and no values.
    """
    chip = named_target("dry_run", target)
    if triton.knobs.runtime.interpret:
        raise RuntimeError("dry_run: Triton cannot compile while TRITON_INTERPRET is set; unset it")
    return entered(Mode(chip, functools.partial(_compile_only, chip)))
