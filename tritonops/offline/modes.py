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
from tritonops.runtime.operands import stand_in
from tritonops.runtime.plans import Launch, Plan
from tritonops.runtime.targets import INTERPRETER, Target, named_target

_OLDEST_TRITON, _NEWEST_TRITON = (3, 6), (3, 9)  # that are tested
_WITH_TF32 = dataclasses.replace(INTERPRETER, arch=80)  # plans use TF32 from this compute capability on


@contextlib.contextmanager
def _on_internals(tool: str) -> Iterator[None]:
    """Blame an untested Triton for errors in code that uses its private names.

    Import such modules inside it, so that a GPU never depends on them.
    """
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
    """Run ops on CPU tensors as Triton kernels, in Triton's interpreter, inside a `with` block.

    Outside such a block, CPU tensors are computed by plain PyTorch. The mode holds for the whole process, and not just
    for the calling thread.

    Args:
        target: The GPU whose kernel variants, tiles and grids to use. It is one of `"sm_80"`, `"sm_86"`, `"sm_89"`,
            `"sm_90"`, `"sm_100"`, `"sm_120"` and `"gfx942"`. With `None`, the tiles are very large, which leaves the
            interpreter far fewer programs to step through.
        sanitize: Whether to raise :class:`SanitizerError` for an access outside a tensor, a race, a floating-point
            atomic, a false hint to the compiler or an int32 overflow. Fresh tensors are also filled with NaN, so that
            an element that is never written shows.
        tf32: Whether an op that would use TF32 on a GPU loses the same bits here.

    Returns:
        A context manager, which yields a list that gains a :class:`Launch` at each launch.

    Example:
        >>> with tritonops.interpret(sanitize=True) as launches:
        ...     y = tritonops.relu(torch.tensor([-1.0, 2.0]))
        >>> y, [launch.name for launch in launches]
        (tensor([0., 2.]), ['relu_kernel'])
    """
    chip = named_target("interpret", target) if target is not None else _WITH_TF32 if tf32 else INTERPRETER
    return entered(interpreter_mode(chip, sanitize, tf32))


def dry_run(target: str | Target, compile: bool = True) -> contextlib.AbstractContextManager[list[Launch]]:
    """Plan and compile the kernels that ops on CPU tensors would launch on a GPU, and run none of them.

    It needs no GPU. Inside the `with` block, results have the right shapes and strides, but their values mean nothing.
    The mode holds for the whole process, and not just for the calling thread.

    Args:
        target: The name of the GPU, as in :func:`interpret`.
        compile: Whether to compile each kernel. If false, the launches are only planned, and the `kernel` of each is
            `None`.

    Returns:
        A context manager, which yields a list that gains a :class:`Launch` at each launch.

    Example:
        >>> with tritonops.dry_run("sm_90", compile=False) as launches:
        ...     y = tritonops.matmul(torch.empty(64, 64), torch.empty(64, 64))
        >>> [(launch.name, launch.flops) for launch in launches]
        [('matmul_kernel', 524288)]
    """
    chip = dataclasses.replace(target, device="cpu") if isinstance(target, Target) else named_target("dry_run", target)
    if compile and triton.knobs.runtime.interpret:
        raise RuntimeError("dry_run: Triton cannot compile while TRITON_INTERPRET is set; unset it")
    return entered(
        Mode(chip, functools.partial(_compile_only, chip) if compile else _plan_only, is_dry=True, compiles=compile)
    )


if triton.knobs.runtime.interpret:
    modes.append(interpreter_mode(INTERPRETER, sanitize=False))
