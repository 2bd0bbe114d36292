"""The menu: the GEMM kernels that `warm_up` has compiled for a range of shapes, to which plans in that range keep.

Left to itself, the planner finds a slightly better tile or box for nearly every new shape, and each is a kernel to
compile. The menu is a file in Triton's cache, so that every process which uses those kernels plans alike.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import math
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import triton

from tritonops.kernels.gemm.launches import GemmPlan
from tritonops.kernels.gemm.tiling import GemmConfig
from tritonops.kernels.gemm.time_model import estimated_seconds
from tritonops.runtime import Plan, Target, kernel_cache
from tritonops.runtime.files import replacing
from tritonops.runtime.variants import types_in, variant_of

if TYPE_CHECKING:
    from tritonops.kernels.gemm.tuner import GemmProblem

FORMAT = 1  # part of the file's name


@dataclass
class Menu:
    variants: set[str] = field(default_factory=set)
    styles: set[str] = field(default_factory=set)  # of the configs that led to them; no other is worth planning
    bounds: dict[str, list[range]] = field(default_factory=dict)  # of the operands' sizes, for each kind of problem
    slack: float = math.inf  # While it is filled, a plan may take this many times as long as the best one.

    def covers(self, problem: GemmProblem) -> bool:
        bounds = self.bounds.get(_kind(problem), ())
        return bool(bounds) and all(size in each for size, each in zip(_sizes(problem), bounds, strict=False))

    def best(self, problem: GemmProblem, preferred: GemmPlan) -> GemmPlan | None:
        """Return the first plan, by the estimate, that needs no kernel beyond the menu."""
        if _variants(problem, preferred) <= self.variants:
            return preferred
        plans = (_plan_by(problem, config) for config in problem.candidates() if _style(config) in self.styles)
        return next((plan for plan in plans if _variants(problem, plan) <= self.variants), None)

    def fill(self, problem: GemmProblem, preferred: GemmPlan) -> GemmPlan:
        """Return a plan from the menu, which first gains one if it has none that is fast enough."""
        self._widen(_kind(problem), [range(size, size + 1) for size in _sizes(problem)])
        plan, target = self.best(problem, preferred), problem.arithmetic.target
        if plan and _seconds(plan, target) / self.slack <= _seconds(preferred, target):
            return plan
        plan, configs = preferred, problem.candidates()
        if configs and self.slack == math.inf:  # The plainest one serves the most shapes.
            configs = [min(configs, key=lambda c: (c.splits > 1, c.schedule, c.box is not None, c.tile.area))]
            plan = _plan_by(problem, configs[0])
        self.styles |= set(map(_style, configs[:1]))
        self.variants |= _variants(problem, plan)
        return plan

    def _widen(self, kind: str, bounds: list[range]) -> None:
        pairs = zip(self.bounds.get(kind, bounds), bounds, strict=False)
        self.bounds[kind] = [range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs]

    def absorb(self, other: Menu) -> Menu:
        self.variants |= other.variants
        self.styles |= other.styles
        for kind, bounds in other.bounds.items():
            self._widen(kind, bounds)
        return self


def _sizes(problem: GemmProblem) -> tuple[int, ...]:
    return *problem.left.shape, *problem.right.shape


def _kind(problem: GemmProblem) -> str:
    arithmetic, ranks = problem.arithmetic, (len(problem.left.shape), len(problem.right.shape))
    return repr((problem.planner.__name__, arithmetic.dtype, arithmetic.precision, ranks, problem.rest))


def _style(config: GemmConfig) -> str:
    return repr((config.tile[:5], config.box, config.schedule))


def _plan_by(problem: GemmProblem, config: GemmConfig) -> GemmPlan:
    return problem.plan(lambda ranked: config if config in ranked else ranked[0])


def _launches(gemm: GemmPlan) -> list[Plan]:
    plans = [gemm.main.plan, gemm.reduction, *(gemm.repair or ()), *(each and each.plan for each in gemm.repacks)]
    return [plan for plan in plans if plan]


def _seconds(gemm: GemmPlan, target: Target) -> float:
    return sum(estimated_seconds(plan, target) for plan in _launches(gemm))


def _variants(problem: GemmProblem, gemm: GemmPlan) -> set[str]:
    """Name the kernels of a plan. A plan holds no operands, so their types are told from the problem."""
    types = types_in((problem.left, problem.right, problem.output, gemm.workspace))
    return {variant_of(plan, context=(types, list(map(bool, gemm.repacks)))) for plan in _launches(gemm)}


_being_filled: ContextVar[Menu | None] = ContextVar("being_filled", default=None)


def from_menu(problem: GemmProblem, preferred: GemmPlan) -> GemmPlan:
    """Return `preferred`, unless the problem lies in a range that has been warmed up and another plan is compiled."""
    if filled := _being_filled.get():
        return filled.fill(problem, preferred)
    menu = _menu_at(_path(problem.arithmetic.target))
    return (menu.covers(problem) and menu.best(problem, preferred)) or preferred


@contextlib.contextmanager
def filling(menu: Menu) -> Iterator[None]:
    """Let this thread's plans add to `menu`."""
    token = _being_filled.set(menu)
    try:
        yield
    finally:
        _being_filled.reset(token)


def stored_menu(target: Target) -> Menu:
    """Return a copy of the target's menu."""
    return Menu().absorb(_menu_at(_path(target)))


def store_menu(target: Target, menu: Menu) -> None:
    """Add `menu` to this process's, and to the file, which another process may have changed."""
    whole = _menu_at(path := _path(target)).absorb(menu)
    if kernel_cache.is_read_only():  # Any new kernel has gone to a temporary folder, so the file is still right.
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            whole.absorb(_read(path))
            bounds = {kind: [[each.start, each.stop] for each in ranges] for kind, ranges in whole.bounds.items()}
            content = {"variants": sorted(whole.variants), "styles": sorted(whole.styles), "bounds": bounds}
            with replacing(path) as file:
                file.write(json.dumps(content).encode())
    except OSError as error:
        warnings.warn(f"tritonops: only this process will keep to the warmed-up kernels: {error}", stacklevel=2)


def _path(target: Target) -> Path:
    return kernel_cache.folder() / kernel_cache.MENUS / f"{target.name}-triton-{triton.__version__}-v{FORMAT}.json"


def _read(path: Path) -> Menu:
    try:
        content: Any = json.loads(path.read_bytes())
        bounds = {kind: [range(start, stop) for start, stop in pairs] for kind, pairs in content["bounds"].items()}
        return Menu(set(map(str, content["variants"])), set(map(str, content["styles"])), bounds)
    except (FileNotFoundError, NotADirectoryError):
        return Menu()
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        warnings.warn(f"tritonops: ignoring the damaged list of kernels {str(path)!r}: {error!r}", stacklevel=2)
        return Menu()


_menu_at = functools.cache(_read)  # once in a process
