"""Choosing a GEMM's tile by timing, where `tiling` chooses by a model.

Tuning happens while a plan is made, so a call that finds its plan in the cache pays nothing for it. `trials.py` runs
the candidates, and `kernels/racing.py` adds cuDNN and cuBLAS to them.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from triton.errors import TritonError

from tritonops.geometry import round_up
from tritonops.kernels.gemm import tiling, trials
from tritonops.kernels.gemm.launches import GemmPlan
from tritonops.kernels.gemm.menu import from_menu
from tritonops.kernels.gemm.output import Output
from tritonops.kernels.gemm.tiling import Arithmetic, GemmConfig, GemmTile
from tritonops.kernels.gemm.trials import Trial
from tritonops.runtime import Spec, cached_plan, modes, tuning_cache
from tritonops.runtime.accuracy import TOLERANCE, arithmetic_name
from tritonops.runtime.choosing import Chooser, overrides, thread
from tritonops.runtime.timing import Stopwatch
from tritonops.runtime.tuning_cache import Winner

_FEW = 4  # the candidates that the model ranks best are timed, and the best of as many tiles
_MARGIN = 0.98  # a smaller gain over the model's choice may be noise


class GemmProblem(NamedTuple):
    """A call of one of the functions that plan a GEMM."""

    planner: Callable[..., GemmPlan]
    arithmetic: Arithmetic
    left: Spec
    right: Spec
    output: Output
    rest: tuple[Any, ...]

    def plan(self, pick: Callable[[list[GemmConfig]], GemmConfig] = lambda ranked: ranked[0]) -> GemmPlan:
        token = tiling.picker.set(pick)
        try:
            return self.planner(self.arithmetic, self.left, self.right, self.output, *self.rest)
        finally:
            tiling.picker.reset(token)

    def candidates(self) -> list[GemmConfig]:
        """Best first by the model; none for a kernel without tiles, such as the depthwise one."""
        found: list[GemmConfig] = []

        def note(ranked: list[GemmConfig]) -> GemmConfig:
            found.extend(ranked)
            return ranked[0]

        self.plan(note)
        return found

    def plan_for(self, winner: Winner | None) -> GemmPlan:
        if winner is None:
            return self.plan()
        return (self.portable if winner.portable else self).plan(functools.partial(_nearest, winner))

    @property
    def portable(self) -> GemmProblem:
        return self._replace(arithmetic=self.arithmetic._replace(tma=False))

    @property
    def winner(self) -> Winner | None:
        """The tuning cache's entry for it."""
        winners = tuning_cache.winners(self.arithmetic.target)
        return winners.get(self.size_class) if winners else None

    @property
    def arithmetic_name(self) -> str:
        return arithmetic_name(self.arithmetic.dtype, self.arithmetic.precision == "tf32")

    @property
    def size_class(self) -> str:
        """Its name in the tuning cache. Of an epilogue, a tensor to read, a sum and its length bear on the tile."""
        output = self.output
        tensors = f"{_class_of(self.left)} by {_class_of(self.right)} to {_class_of(output.y)}"
        reads = output.dact_reads or output.tiles
        flags = {"residual": reads, "reduces": output.reduces, "descriptors": self.arithmetic.tma}
        flags["long epilogue"] = not (reads or output.reduces or output.only_stores)
        words = [self.planner.__name__, self.arithmetic_name, tensors, *map(str, self.rest)]
        return " ".join(words + [flag for flag, value in flags.items() if value])


def _class_of(spec: Spec) -> str:
    """Each size rounded up to 1, 2, 3, 4, 6, 8, 12, 16 and so on, with a star on the contiguous axis."""
    sizes = [
        f"{round_up(size, 1 << max(size.bit_length() - 2, 0))}{'*' * (stride == 1 and size > 1)}"
        for size, stride in zip(spec.shape, spec.strides, strict=True)
    ]
    return "x".join(sizes)


def _nearest(winner: Winner, ranked: list[GemmConfig]) -> GemmConfig:
    """Another problem of the size class may offer other boxes and splits, or lack the tile altogether."""
    tile = (*winner.tile, 1)[: len(GemmTile._fields)]  # an older entry does not count its taps
    alike = [each for each in ranked if each.tile == tile and (each.box is None) == (winner.box is None)]

    def distance(each: GemmConfig) -> tuple[bool, bool, int]:
        return each.schedule != winner.schedule, each.box != winner.box, abs(each.splits - winner.splits)

    return min(alike, key=distance, default=ranked[0])


_cached_planners: list[Any] = []
_forgotten = [0]  # how often their caches have been cleared


def tunable_plan(planner: Callable[..., GemmPlan]) -> Callable[..., GemmPlan]:
    """`cached_plan` for a function of (arithmetic, left, right, output, ...) that may call `tiling.choose`."""

    @cached_plan
    def chosen(chooser: Chooser | None, is_in_pass: bool, *problem: Any) -> GemmPlan:
        """A plan that is made outside a pass, for an estimate, cannot be timed. So it must not serve a pass."""
        arithmetic, left, right, output, *rest = problem
        choose = chooser or (overrides[-1] if overrides else plan_as_tuned)
        return choose(GemmProblem(planner, arithmetic, left, right, output, tuple(rest)))

    _cached_planners.append(chosen)
    return functools.wraps(planner)(lambda *problem: chosen(thread.chooser, thread.running_pass is not None, *problem))


def plan_as_tuned(problem: GemmProblem) -> GemmPlan:
    return from_menu(problem, problem.plan_for(problem.winner))


def planning_settings() -> tuple[Any, ...] | None:
    """All that plans depend on beside their problem and target. None while something overrides the choice of tiles."""
    precisions = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision  # type: ignore[attr-defined]
    return None if overrides else (_forgotten[0], *precisions, tiling.portable_setting())


def forget_plans() -> None:
    _forgotten[0] += 1
    for plan in _cached_planners:
        plan.cache_clear()


@contextlib.contextmanager
def planning_by(override: Callable[[GemmProblem], GemmPlan]) -> Iterator[None]:
    """Let `override` plan every GEMM of the process."""
    overrides.append(override)
    forget_plans()
    try:
        yield
    finally:
        overrides.remove(override)
        forget_plans()


class TuningResult(NamedTuple):
    """The timings of one problem, in microseconds. Among our candidates, None is the default plan."""

    size_class: str
    modelled: Winner | None  # the choice without tuning
    times: dict[Winner | None, float]
    rejected: dict[Winner | None, str]
    libraries: dict[str, float]
    dropped: list[Winner | str | None]  # for lack of memory

    @property
    def winner(self) -> Winner | None:
        times = {entry: time * (_MARGIN if entry == self.modelled else 1) for entry, time in self.times.items()}
        return min(times, key=times.__getitem__, default=None)

    @property
    def is_complete(self) -> bool:
        """Whether it tells how our best plan compares with the libraries."""
        return not self.dropped or (bool(self.times) and not any(isinstance(each, str) for each in self.dropped))


def tuning_candidates(problem: GemmProblem) -> list[Winner]:
    """The few best candidates, and the portable plan."""

    def entry(config: GemmConfig, portable: bool = False) -> Winner:
        return Winner(tuple(config.tile), config.box, config.splits, portable, config.schedule)

    ranked = problem.candidates()
    best_of_tile: dict[Any, GemmConfig] = {}
    for config in ranked:
        best_of_tile.setdefault((config.tile, config.schedule), config)
    found = list(dict.fromkeys(map(entry, ranked[:_FEW] + list(best_of_tile.values())[:_FEW])))
    if any(winner.box is not None for winner in found):
        found += [entry(config, portable=True) for config in problem.portable.candidates()[:1]]
    return found


def open_candidates(problem: GemmProblem) -> list[Winner]:
    """List what is left to time. That is nothing for a problem that is tuned already, or that offers no choice."""
    if problem.winner or not problem.arithmetic.dtype.is_floating_point or not problem.left.numel * problem.right.numel:
        return []
    entries = tuning_candidates(problem)
    return entries if len(entries) > 1 else []


def _planner(entry: Winner | None) -> Chooser:
    return lambda problem: problem.plan_for(entry)


def _portable(problem: GemmProblem) -> GemmPlan:
    return problem.portable.plan()


def list_trials(problem: GemmProblem, entries: Sequence[Winner | None], libraries: Mapping[str, Chooser]) -> None:
    """In a trace or a dry run, make the launches that `Tuner.settle` will."""
    for plan in [*(libraries.values() or [_portable]), *map(_planner, entries)] if entries else ():
        with contextlib.suppress(RuntimeError):  # A library may lack the problem.
            trials.list_launches(problem, plan)


def launch_candidates(problem: GemmProblem) -> GemmPlan:
    """Plan a GEMM for `planning_by` in a dry run, and add the launches that `tune` will make."""
    list_trials(problem, open_candidates(problem), {})
    return problem.plan()


def _time_candidates(
    problem: GemmProblem,
    entries: Sequence[Winner | None],
    libraries: Mapping[str, Chooser],
    timer: Callable[[Trial], float],
) -> TuningResult:
    """The first library that runs gives the values to check by. Without one, the portable plan does."""
    result = TuningResult(problem.size_class, entries[0], {}, {}, {}, [])
    allowed, oracle, expected = TOLERANCE[problem.arithmetic_name], "", list[torch.Tensor]()
    if libraries and problem.arithmetic_name == "fp32":
        allowed = TOLERANCE["tf32"]  # cuDNN's Winograd and FFT algorithms lose bits.

    def attempt(candidate: Any, plan: Chooser, times: dict[Any, float]) -> float:
        """Time a candidate if its error is allowed, and return that error."""
        nonlocal oracle, expected
        trial = Trial(problem, candidate, plan)
        if oracle:
            error = trials.difference(trial.results(), expected)
        else:
            error, oracle, expected = 0, candidate, trial.results()
        if error <= allowed:
            times[candidate] = timer(trial)
        return error

    for name, plan in libraries.items():
        try:
            attempt(name, plan, result.libraries)
        except torch.OutOfMemoryError:
            result.dropped.append(name)
        except (RuntimeError, TritonError):  # it lacks the problem
            continue
    if not oracle:
        oracle, expected = "the portable plan", Trial(problem, None, _portable).results()
    for entry in entries:
        try:
            if not (error := attempt(entry, _planner(entry), result.times)) <= allowed:
                result.rejected[entry] = f"differs from {oracle} by {error:.1e}"
        except torch.OutOfMemoryError:
            result.dropped.append(entry)
        except TritonError as failure:
            result.rejected[entry] = f"does not build: {type(failure).__name__}"
    return result


class Tuner:
    """For `planning_by`. A `timer` replaces the GPU's, and lets it tune in the interpreter."""

    def __init__(self, timer: Callable[[Trial], float] | None = None) -> None:
        self.results: list[TuningResult] = []
        self._timer, self._lock, self._told = timer, threading.Lock(), set[str]()

    def __call__(self, problem: GemmProblem) -> GemmPlan:
        if self.can_time(problem) and (entries := open_candidates(problem)):
            self.settle(problem, entries, {})
        return plan_as_tuned(problem)

    def can_time(self, problem: GemmProblem) -> bool:
        """Whether trials can run now. A step may be only planned for a card, or be captured in a CUDA graph."""
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        is_interpreted = not any(mode.is_dry or mode.fill_in for mode in modes.modes)
        has_clock = problem.arithmetic.target.device != "cpu" or (self._timer is not None and is_interpreted)
        return has_clock and thread.running_pass is not None and not is_capturing

    def settle(
        self, problem: GemmProblem, entries: Sequence[Winner | None], libraries: Mapping[str, Chooser]
    ) -> TuningResult | None:
        """Check and time the candidates, and keep the best of ours. Returns None if there is no memory to start."""
        target, result = problem.arithmetic.target, None
        # Two threads would disturb each other's times. Nothing here waits for another process.
        with self._lock, trials.apart(target), contextlib.suppress(torch.OutOfMemoryError):
            result = _time_candidates(problem, entries, libraries, self._timer or Stopwatch(target.device).device_time)
        if result is None or not result.is_complete:
            self._tell("memory", f"left {problem.size_class} untuned, and maybe others: timing it ran out of memory")
        if result is None:
            return None
        for entry, reason in result.rejected.items():
            where = f"{target.card or target.name}, torch {torch.__version__} and Triton {tuning_cache.TRITON_VERSION}"
            self._tell(
                reason.split()[0],
                f"for {problem.size_class}, {entry or 'the default plan'} {reason}, so tuning does not choose it, nor "
                f"any other like it. Please report this, with the output of `tritonops doctor`. It is on {where}",
            )
        self.results.append(result)
        if result.winner and len(entries) > 1:
            tuning_cache.keep(target, result.size_class, result.winner, replaces=bool(result.rejected))
        return result

    def _tell(self, kind: str, message: str) -> None:
        """Warn of the first fault of each kind. One cause would bring dozens."""
        if kind not in self._told:
            self._told.add(kind)
            warnings.warn(f"tritonops: {message}", stacklevel=2)


def tune() -> contextlib.AbstractContextManager[None]:
    """Time the candidate plans of each dense convolution and matmul inside a `with` block, and keep the fastest.

    Tuning is optional. Without it, tiles are chosen by a model of the GPU, much as cuDNN chooses without
    `torch.backends.cudnn.benchmark`. Run the backward inside the block to tune that too. Nothing is timed for CPU
    tensors, or during CUDA graph capture. For a model, `optimize(model, tune=True)` tries cuDNN and cuBLAS too.

    Up to eight candidates run on random tensors of their own. One whose values differ from those of the portable plan,
    which uses no TMA, is rejected with a warning. The winners are stored in `$TRITONOPS_CACHE_DIR`, or else in
    `~/.cache/tritonops`, and serve later calls and processes, inside `tune()` or not. Another winner sums in another
    order, so results repeat bit for bit only with the same cache.

    Example:
        >>> x, weight = torch.ones(1, 8, 3, 3), torch.ones(1, 8, 3, 3)  # move these to a GPU to tune for it
        >>> with tritonops.tune():
        ...     tritonops.conv2d(x, weight)
        tensor([[[[72.]]]])
    """
    return planning_by(Tuner())
