"""`interpret` and `dry_run`: what becomes of a launch on CPU tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import triton

from tritonops.errors import SanitizerError
from tritonops.runtime.modes import Mode, entered, modes
from tritonops.runtime.plans import Launch, Plan
from tritonops.runtime.rehearsal import stand_in
from tritonops.runtime.targets import INTERPRETER, Target, named_target

_OLDEST_TRITON, _NEWEST_TRITON = (3, 6), (3, 9)  # that are tested
_WITH_TF32 = dataclasses.replace(INTERPRETER, arch=80)  # plans use TF32 from this compute capability on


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


def interpreter_mode(target: Target, sanitize: bool, tf32: bool = False) -> Mode:
    def execute(plan: Plan, operands: tuple[Any, ...]) -> Launch:
        with _on_internals("interpret"):
            from tritonops.offline.interpreter import run_interpreted

            return Launch._of(plan, traffic=run_interpreted(plan, operands, sanitize, tf32))

    return Mode(target, execute, poison=sanitize)


def _plan_only(plan: Plan, operands: tuple[Any, ...]) -> Launch:
    planned = plan.launchers.get("planned") or dataclasses.replace(Launch._of(plan), _operands=stand_in(operands))
    if plan.is_bound:
        plan.launchers["planned"] = planned
    return planned


def _compile_only(target: Target, plan: Plan, operands: tuple[Any, ...]) -> Launch:
    with _on_internals("dry_run"):
        from tritonops.offline.compiler import compile_for

        return Launch._of(plan, kernel=compile_for(target, plan, operands))


def compiled(launch: Launch, target: Target) -> Launch:
    """Compile a launch that `dry_run(target, compile=False)` listed."""
    return _compile_only(target, launch._plan, launch._operands)


def interpret(
    target: str | None = None, sanitize: bool = False, tf32: bool = False
) -> contextlib.AbstractContextManager[list[Launch]]:
    """Run ops on CPU tensors as Triton kernels, in Triton's interpreter, and list their launches.

    With a `target`, such as "sm_90", each op gets the variant, tile and grid of that GPU. Without one it gets very
    large tiles, which is much faster. `sanitize` raises `SanitizerError` on an access outside a tensor, a race, a
    false hint or an overflow. With `tf32`, an op that would use TF32 on the GPU loses the same bits here.
    """
    chip = named_target("interpret", target) if target is not None else _WITH_TF32 if tf32 else INTERPRETER
    return entered(interpreter_mode(chip, sanitize, tf32))


def dry_run(target: str | Target, compile: bool = True) -> contextlib.AbstractContextManager[list[Launch]]:
    """List the launches that ops on CPU tensors would make on `target`, compile their kernels, and run none.

    Results have the right shapes and strides, and no values. With `compile=False` it only plans, which is far
    quicker, and each launch's `kernel` is None.
    """
    chip = dataclasses.replace(target, device="cpu") if isinstance(target, Target) else named_target("dry_run", target)
    if compile and triton.knobs.runtime.interpret:
        raise RuntimeError("dry_run: Triton cannot compile while TRITON_INTERPRET is set; unset it")
    return entered(
        Mode(chip, functools.partial(_compile_only, chip) if compile else _plan_only, is_dry=True, compiles=compile)
    )


if triton.knobs.runtime.interpret:
    modes.append(interpreter_mode(INTERPRETER, sanitize=False))
