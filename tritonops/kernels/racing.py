"""Racing our plans against cuDNN and cuBLAS, in an optimized or imported model whose user has asked for timed choices.

A model makes a `Racer` its thread's chooser while it runs, so a direct call of our functions never meets one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from tritonops.kernels import libraries
from tritonops.kernels.gemm import tuner
from tritonops.kernels.gemm.launches import GemmPlan
from tritonops.kernels.gemm.library import Library
from tritonops.kernels.gemm.tuner import GemmProblem, Tuner
from tritonops.runtime import tuning_cache
from tritonops.runtime.choosing import Chooser, overrides, thread
from tritonops.runtime.tuning_cache import Race, Winner

# A library must win by this share and by so many microseconds. Its call costs the host more than our launch does.
_MARGIN, _LEAST_GAIN = 0.05, 2.0

TUNER = Tuner()  # of every model


class Racer(NamedTuple):
    """Plans a GEMM by the tuning cache, and first times what that lacks."""

    tunes: bool  # whether all our candidates and cuBLAS take part, or only our default plan and cuDNN
    has_cudnn: bool
    cudnn_searches: bool  # for its best algorithm, which changes its times
    only_lists: bool = False  # in a trace: it times nothing, but makes the launches of each trial
    witness: Callable[[GemmProblem, Race], None] | None = None  # is told of each plan that goes to a library

    def __call__(self, problem: GemmProblem) -> GemmPlan:
        if thread.running_pass is None:  # it is wanted for an estimate of our own kernels
            return tuner.plan_as_tuned(problem)
        if not self.only_lists and TUNER.can_time(problem) and any(self._open(problem)):
            tuning_cache.reload(problem.arithmetic.target)  # Another rank may have been here.
        entries, rivals = self._open(problem)
        if self.only_lists:
            tuner.list_trials(problem, entries, {each.name: _planner(each) for each in rivals})
        elif entries and TUNER.can_time(problem):
            self._race(problem, entries, rivals)
        return self._decided(problem)

    def _decided(self, problem: GemmProblem) -> GemmPlan:
        rivals = self._rivals(problem)
        race = self._known_race(problem, rivals)
        chosen = next((each for each in rivals if race and each.name == race.library and _is_lost(race)), None)
        if chosen is None or race is None:
            return tuner.plan_as_tuned(problem)
        if self.witness:
            self.witness(problem, race)
        return _planner(chosen)(problem)

    def _rivals(self, problem: GemmProblem) -> list[Library]:
        takes_part = {libraries.CUDNN: self.has_cudnn, libraries.CUBLAS: self.tunes}
        return [each for each in libraries.libraries_for(problem) if takes_part[each.name]]

    def _known_race(self, problem: GemmProblem, rivals: list[Library]) -> Race | None:
        return tuning_cache.races(problem.arithmetic.target).get(self._key(problem, rivals)) if rivals else None

    def _open(self, problem: GemmProblem) -> tuple[list[Winner | None], list[Library]]:
        """Return the candidates that are yet to be timed: ours, of which None is the default plan, and the others."""
        rivals = self._rivals(problem)
        race = self._known_race(problem, rivals)
        is_wrong = race is not None and race.ours is None
        if self.tunes and not is_wrong and (entries := tuner.open_candidates(problem)):
            return [*entries], rivals
        return ([problem.winner], rivals) if rivals and race is None else ([], [])

    def _race(self, problem: GemmProblem, entries: list[Winner | None], rivals: list[Library]) -> None:
        result = TUNER.settle(problem, entries, {each.name: _planner(each, is_trial=True) for each in rivals})
        if result is None or not rivals or not result.is_complete:  # with more memory, a later run may finish it
            return
        theirs, name = min(((time, name) for name, time in result.libraries.items()), default=(None, ""))
        ours = result.times.get(problem.winner, min(result.times.values(), default=None))
        target, key = problem.arithmetic.target, self._key(problem, rivals)
        tuning_cache.keep(target, key, Race(name, ours, theirs), replaces=bool(result.rejected))

    def _key(self, problem: GemmProblem, rivals: list[Library]) -> str:
        """Name a race. A library's epilogue is a pass of its own, so its length matters more than for a tile."""
        output, names = problem.output, " and ".join(each.name for each in rivals)
        passes = "no" if rivals[-1].finishes(output) else round(output.bytes / output.y.bytes)
        sizes = f"{libraries.exact_sizes(problem)}, {passes} passes to {output.y.dtype}"
        how = f"{_versions()}{', searching' * self.cudnn_searches}"
        return f"{problem.size_class}; {sizes}; {problem.winner or 'untuned'} against {names} of {how}"


def _is_lost(race: Race) -> bool:
    if race.theirs is None or race.ours is None:
        return race.theirs is not None
    return race.ours - race.theirs > max(_MARGIN * race.ours, _LEAST_GAIN)


def _planner(library: Library, is_trial: bool = False) -> Chooser:
    """A pass may plan again with a shorter epilogue, so the plan is made for the output that is asked for."""
    return lambda problem: library.plan(problem.arithmetic.target, problem.output, is_trial)


@functools.cache
def _versions() -> str:
    return f"torch {torch.__version__}, {torch.backends.cudnn.version() if torch.cuda.is_available() else None}"


def racer_for(tune: bool) -> Racer | None:
    """Return the chooser of a model with this option, under PyTorch's switches as they are now.

    There is none under the deterministic settings, since a choice by the clock may fall otherwise in the next run.
    """
    cudnn = torch.backends.cudnn
    if not (tune or (cudnn.benchmark and cudnn.enabled)) or overrides:
        return None
    if cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return None
    return Racer(tune, cudnn.enabled, cudnn.benchmark)
