"""Trying a candidate plan: the pass that wants a plan runs again, whole, on random tensors of the same forms.

So a trial has the pass's real epilogue, whatever that is, and compiles the very kernels that the winner will launch.
It cannot touch a caller's tensors or repeat a side effect.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch

from tritonops import _torch
from tritonops.kernels.gemm.launches import PADDED, narrowed_from
from tritonops.runtime import Target, spec_of
from tritonops.runtime.accuracy import relative_error
from tritonops.runtime.choosing import Chooser, choosing_by, overrides, thread
from tritonops.runtime.operands import tensors_in

if TYPE_CHECKING:
    from tritonops.kernels.gemm.tuner import GemmProblem

Tensor = torch.Tensor
P = ParamSpec("P")
R = TypeVar("R")


def raced(function: Callable[P, R]) -> Callable[P, R]:
    """Let trials repeat a function that plans and launches one pass.

    It must write only to its arguments. It may return sums for each tile of rows, with the tiles on axis -2.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if thread.chooser is None and not overrides:
            return function(*args, **kwargs)
        outer, thread.running_pass = thread.running_pass, functools.partial(function, *args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            thread.running_pass = outer

    return run


@contextlib.contextmanager
def apart(target: Target) -> Iterator[None]:
    """Make real launches on the target, even while the caller's are only traced."""
    device = torch.cuda.device(target.device) if target.card else contextlib.nullcontext()
    with device, _torch.no_dispatch_modes(), _torch.no_torch_function(), torch.no_grad():
        yield


def _forcing(problem: GemmProblem, plan: Chooser) -> Chooser:
    return lambda asked: plan(asked._replace(arithmetic=problem.arithmetic))


def list_launches(problem: GemmProblem, plan: Chooser) -> None:
    """In a trace or a dry run, make the launches of a trial, so that they can be compiled ahead."""
    if running_pass := thread.running_pass:
        with choosing_by(_forcing(problem, plan)):
            running_pass()


class Trial:
    """One candidate for the running pass. Calling it runs the pass. Every trial of a pass draws the same values."""

    def __init__(self, problem: GemmProblem, candidate: Any, plan: Chooser) -> None:
        self.problem, self.candidate, self._chooser = problem, candidate, _forcing(problem, plan)
        self._generator = torch.Generator(problem.arithmetic.target.device).manual_seed(0)
        self._tensors: dict[int, Tensor] = {}
        self._others: list[Tensor] = []  # than the two operands, so all that it may write
        call: Any = thread.running_pass
        keywords = {name: self._like(value) for name, value in call.keywords.items()}
        self._run = functools.partial(call.func, *self._like(call.args), **keywords)

    def __call__(self) -> Any:
        with choosing_by(self._chooser):
            return self._run()

    def results(self) -> list[Tensor]:
        sums = [parts.sum(-2) for parts in tensors_in(self())]
        return [tensor.clone() for tensor in self._others] + sums

    def _like(self, value: Any) -> Any:
        if isinstance(value, tuple) and not isinstance(value, torch.Size):
            return tuple.__new__(type(value), map(self._like, value))
        if not isinstance(value, Tensor) or value.device.type != self._generator.device.type:
            return value
        if id(value) not in self._tensors:
            padded = self._like(getattr(value, PADDED, None))
            self._tensors[id(value)] = self._random(value) if padded is None else narrowed_from(padded, value.shape[1])
        return self._tensors[id(value)]

    def _random(self, like: Tensor) -> Tensor:
        """The operands hold -1, 0 and 1 times a power of two, so that a product is exact in any order of summing.

        An epilogue with a steep or discontinuous function then makes no fault out of a difference in rounding.
        """
        spec, problem, generator = spec_of(like), self.problem, self._generator
        start = like.data_ptr() % 16 // like.itemsize
        memory = like.new_empty(start + spec.span)
        is_operand = spec in (problem.left, problem.right)
        if not like.is_floating_point():
            memory.random_(256 if like.dtype == torch.uint8 else 2, generator=generator)
        elif like.ndim <= 2 and not is_operand:
            memory.uniform_(0.5, 1.5, generator=generator)  # it may be a variance
        else:
            memory.random_(-1, 2, generator=generator)
        if spec == problem.right:
            terms = math.sqrt(problem.left.numel * spec.numel / problem.output.y.numel)  # of each sum, near enough
            memory *= 2.0 ** -round(math.log2(max(terms, 1)) / 2)
        tensor = memory.as_strided(spec.shape, spec.strides, start)
        if not is_operand or spec == problem.output.y:
            self._others.append(tensor)
        return tensor


def difference(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest relative error among the results of two trials. A few bits of a mask may differ."""
    pairs = zip(actual, expected, strict=True)
    return max(
        relative_error(a, e) if e.is_floating_point() else relative_error(a.float(), e.float(), pointwise=False)
        for a, e in pairs
    )
