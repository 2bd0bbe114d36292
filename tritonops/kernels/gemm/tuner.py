"""Choosing a GEMM's tile by timing, where `tiling` chooses by a model.

Tuning happens while a plan is made, on random tensors of the plan's own. So it cannot touch a caller's tensors or
repeat a side effect, and a call that finds its plan in the cache pays nothing for it.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.errors import TritonError

from tritonops.geometry import round_up
from tritonops.kernels.common.activations import ActivationFunction, ActivationSpec, NamedFunction, normal_cdf
from tritonops.kernels.common.indexing import accumulator_dtype
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.launches import GemmPlan
from tritonops.kernels.gemm.output import Extras, Output
from tritonops.kernels.gemm.tiling import Arithmetic, GemmConfig
from tritonops.runtime import Spec, Target, cached_plan, tuning_cache
from tritonops.runtime.accuracy import TOLERANCE, arithmetic_name, relative_error
from tritonops.runtime.timing import Run, Stopwatch
from tritonops.runtime.tuning_cache import Winner

_FEW = 4  # the candidates that the model ranks best are timed, and the best of as many tiles
_MARGIN = 0.98  # a smaller gain over the model's choice may be noise


@triton.jit
def _gelu(z: tl.tensor, parameters: tl.tuple) -> tl.tensor:
    return z * normal_cdf(z)


_ANY_LONG_ACTIVATION = ActivationSpec(ActivationFunction("gelu", NamedFunction.of(_gelu), None, is_long=True))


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
    def simplified(self) -> GemmProblem:
        """The problem with only what bears on the tile of its epilogue: a tensor to read, a sum, or its length."""
        output = self.output
        residual = output.residual or (output.y if output.dact_reads or output.tiles else None)
        is_long = not (residual or output.reduces or output.only_stores)
        activation = _ANY_LONG_ACTIVATION if is_long else None
        return self._replace(output=Output(output.y, residual, None, activation, reduces=output.reduces))

    @property
    def size_class(self) -> str:
        arithmetic, output = self.arithmetic, self.simplified.output
        name = arithmetic_name(arithmetic.dtype, arithmetic.precision == "tf32")
        tensors = f"{_class_of(self.left)} by {_class_of(self.right)} to {_class_of(output.y)}"
        flags = {"residual": output.residual, "reduces": output.reduces, "descriptors": arithmetic.tma}
        flags["long epilogue"] = bool(output.activation)
        words = [self.planner.__name__, name, tensors, *map(str, self.rest)]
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
    alike = [each for each in ranked if each.tile == winner.tile and (each.box is None) == (winner.box is None)]

    def distance(each: GemmConfig) -> tuple[bool, bool, int]:
        return each.schedule != winner.schedule, each.box != winner.box, abs(each.splits - winner.splits)

    return min(alike, key=distance, default=ranked[0])


_cached_planners: list[Any] = []
_forgotten = [0]  # how often their caches have been cleared
_overrides: list[Callable[[GemmProblem], GemmPlan]] = []  # process-wide, as the modes are; the innermost is last


def tunable_plan(planner: Callable[..., GemmPlan]) -> Callable[..., GemmPlan]:
    """`cached_plan` for a function of (arithmetic, left, right, output, ...) that may call `tiling.choose`."""

    @cached_plan
    @functools.wraps(planner)
    def plan(arithmetic: Arithmetic, left: Spec, right: Spec, output: Output, *rest: Any) -> GemmPlan:
        problem = GemmProblem(planner, arithmetic, left, right, output, rest)
        return _overrides[-1](problem) if _overrides else _plan_as_tuned(problem)

    _cached_planners.append(plan)
    return plan


def _plan_as_tuned(problem: GemmProblem) -> GemmPlan:
    winners = tuning_cache.winners(problem.arithmetic.target)
    return problem.plan_for(winners.get(problem.size_class) if winners else None)


def planning_settings() -> tuple[Any, ...] | None:
    """All that plans depend on beside their problem and target. None while something overrides the choice of tiles."""
    precisions = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision  # type: ignore[attr-defined]
    return None if _overrides else (_forgotten[0], *precisions, tiling.portable_setting())


def forget_plans() -> None:
    _forgotten[0] += 1
    for plan in _cached_planners:
        plan.cache_clear()


@contextlib.contextmanager
def planning_by(override: Callable[[GemmProblem], GemmPlan]) -> Iterator[None]:
    """Let `override` plan every GEMM."""
    _overrides.append(override)
    forget_plans()
    try:
        yield
    finally:
        _overrides.remove(override)
        forget_plans()


class TuningResult(NamedTuple):
    """The tuning of one size class."""

    size_class: str
    modelled: Winner  # the choice without tuning
    winner: Winner
    times: dict[Winner, float]  # in microseconds
    rejected: dict[Winner, str]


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


class TrialOperands:
    """Random operands for a problem, drawn without touching PyTorch's own generators."""

    def __init__(self, problem: GemmProblem, values: bool = True) -> None:
        self._problem, self._target, self._values = problem, problem.arithmetic.target, values
        self._generator = torch.Generator(self._target.device).manual_seed(0)
        self._left, self._right, self._y = map(self._tensor, (problem.left, problem.right, problem.output.y))
        self._extras = Extras(residual=problem.output.residual and self._tensor(problem.output.residual))
        # The channels are axis 1 of a convolution's result, and the last of a matmul's.
        channels = problem.output.y.shape[1 if problem.rest else -1]
        wide = accumulator_dtype(self._y.dtype)
        self._stats = self._y.new_empty(2, channels, dtype=wide) if problem.output.reduces else None

    def _tensor(self, spec: Spec) -> torch.Tensor:
        start = 0 if spec.aligned else 1
        memory = torch.empty(start + spec.span, dtype=spec.dtype, device=self._target.device)
        if self._values:
            memory.normal_(std=0.25, generator=self._generator)  # small, so that a long sum fits float16
        return memory.as_strided(spec.shape, spec.strides, start)

    def runner(self, gemm: GemmPlan) -> Run:
        return lambda: gemm.run(self._target, self._y, self._left, self._right, self._extras, stats=self._stats)

    def results(self, gemm: GemmPlan) -> list[torch.Tensor]:
        written = [self._y] if self._stats is None else [self._y, self._stats]
        for tensor in written:
            tensor.fill_(torch.nan)
        self.runner(gemm)()
        return [tensor.clone() for tensor in written]


def _time_candidates(problem: GemmProblem, entries: list[Winner], timer: Callable[[Run], float]) -> TuningResult:
    arithmetic, trial = problem.arithmetic, TrialOperands(problem)
    allowed = TOLERANCE[arithmetic_name(arithmetic.dtype, arithmetic.precision == "tf32")]
    expected, times, rejected = trial.results(problem.portable.plan()), {}, {}
    for entry in entries:
        gemm = problem.plan_for(entry)
        try:
            error = max(map(relative_error, trial.results(gemm), expected))
        except TritonError as failure:
            rejected[entry] = f"does not build: {type(failure).__name__}"
            continue
        if error <= allowed:
            times[entry] = timer(trial.runner(gemm))
        else:
            rejected[entry] = f"differs from the portable plan by {error:.1e}"
    if not times:
        raise ArithmeticError("no candidate agrees with the portable plan")
    winner = min(times, key=lambda entry: times[entry] * (_MARGIN if entry == entries[0] else 1))
    return TuningResult(problem.size_class, entries[0], winner, times, rejected)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Tuner:
    """For `planning_by`. A `timer` replaces the GPU's, and lets it tune in the interpreter."""

    def __init__(self, timer: Callable[[Run], float] | None = None) -> None:
        self.results: list[TuningResult] = []
        self._timer, self._lock = timer, threading.Lock()

    def __call__(self, problem: GemmProblem) -> GemmPlan:
        target = problem.arithmetic.target
        if (self._timer or target.device != "cpu") and not _is_capturing():  # A step may be only planned for a card.
            with self._lock:  # two threads would disturb each other's times
                self.settle(problem.simplified, target)
        return _plan_as_tuned(problem)

    def settle(self, problem: GemmProblem, target: Target) -> None:
        entries = open_candidates(problem)
        if not entries:
            return
        try:
            with torch.cuda.device(target.device) if target.card else contextlib.nullcontext():
                result = _time_candidates(problem, entries, self._timer or Stopwatch(target.device).device_time)
        except (torch.OutOfMemoryError, ArithmeticError) as error:
            warnings.warn(f"tritonops.tune: left {problem.size_class} untuned: {error}", stacklevel=2)
            return
        for entry, reason in result.rejected.items():
            warnings.warn(f"tritonops.tune: for {problem.size_class}, {entry} {reason}", stacklevel=2)
        self.results.append(result)
        tuning_cache.keep(target, result.size_class, result.winner)


def open_candidates(problem: GemmProblem) -> list[Winner]:
    """None for a problem that is tuned already, or that leaves nothing to choose."""
    known = problem.size_class in tuning_cache.winners(problem.arithmetic.target)
    if known or not problem.arithmetic.dtype.is_floating_point or not problem.left.numel * problem.right.numel:
        return []
    entries = tuning_candidates(problem)
    return entries if len(entries) > 1 else []


def tune() -> contextlib.AbstractContextManager[None]:
    """Time the candidate plans of each dense convolution and matmul inside a `with` block, and keep the fastest.

    Tuning is optional. Without it, tiles are chosen by a model of the GPU, much as cuDNN chooses without
    `torch.backends.cudnn.benchmark`. Run the backward inside the block to tune that too. Nothing is timed for CPU
    tensors, or during CUDA graph capture.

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
