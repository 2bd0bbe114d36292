"""A function of tensors that is recorded for each form of its inputs, and from then on replayed."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from tritonops import _torch
from tritonops._torch import TensorGuards
from tritonops.replay.freezing import Conversions, Options
from tritonops.replay.recording import Recording
from tritonops.replay.signatures import Signature, flatten, planning_state, tensor_signatures
from tritonops.replay.trace import Untraceable
from tritonops.runtime import modes, target_for
from tritonops.runtime.choosing import thread
from tritonops.runtime.routes import current_trace, is_plain_call

Tensor = torch.Tensor

# Recording costs about ten calls, so in a stream of new shapes only those that come again are recorded.
_MOST_RECORDINGS = 32
_MOST_UNUSED = 3  # recordings in a row that are made at first sight
_MOST_REMEMBERED = 1024  # forms that have been seen once, and calls after which an idle recording gives way


@dataclass
class _Entry:
    state: Any
    recording: Recording | None  # None where the function has to run op by op
    guards: Any  # checks the tensors' forms in C++; None unless all are aligned
    last_call: int


def _is_aligned(tensors: tuple[Tensor, ...]) -> bool:
    return not functools.reduce(operator.or_, map(Tensor.data_ptr, tensors)) % 16


class Stage:
    """Replays `function(*weights, *others)` as `stage(weights, *others)`. The others may be any nesting of values.

    The function must depend on nothing but its arguments, and must write to nothing but running statistics.
    """

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.function, self.options = function, options
        self.refusal = ""  # why it was last not recorded
        self._entries: dict[Hashable, _Entry] = {}
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._conversions = Conversions(options)
        self._seen: set[int] = set()
        self._last: _Entry | None = None
        self._calls = self._unused = 0

    def __call__(self, weights: tuple[Tensor, ...], *others: Any) -> Any:
        # What is saved under hooks belongs to a checkpoint or is offloaded, and must be saved as each op would.
        is_watched = _torch.saved_tensor_hooks() or torch.is_anomaly_enabled()
        if is_watched or not is_plain_call(()) or current_trace():
            return self.function(*weights, *others)
        found: dict[int, tuple[int, Tensor]] = {}
        form = flatten(others, found)
        tensors = (*weights, *[tensor for _, tensor in found.values()])
        casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu")]
        grad_modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        state = planning_state(), form, thread.chooser, *grad_modes, *casts
        self._calls += 1
        entry = self._last
        if entry and entry.state == state and entry.guards and entry.guards.check(*tensors) and _is_aligned(tensors):
            self._unused, entry.last_call = 0, self._calls
        else:
            entry = self._find(state, form, tensors, len(weights))
        if entry and entry.recording:
            return entry.recording(tensors)
        has_values = not (modes.modes and modes.modes[-1].is_dry)
        if self.options.freeze and not torch.is_grad_enabled() and has_values and is_plain_call(weights):
            return self._conversions.run(self.function, weights, others)
        return self.function(*weights, *others)

    def _find(self, state: Any, form: Signature, tensors: tuple[Tensor, ...], held: int) -> _Entry | None:
        is_dense = all(getattr(tensor, "layout", None) == torch.strided for tensor in tensors)
        is_plain = state[0] is not None and is_dense and is_plain_call(tensors)
        is_plain = is_plain and not (torch.is_grad_enabled() and any(tensor.is_inference() for tensor in tensors))
        if not is_plain or not any(target_for(tensor) for tensor in tensors if tensor.is_cuda or tensor.is_cpu):
            return None
        try:
            entry = self._entries.get(key := (state, tensor_signatures(tensors)))
        except TypeError:  # a constant that cannot be hashed
            return None
        if entry:
            self._unused, entry.last_call = 0, self._calls
        elif self._is_worth_recording(key):
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            recording = self._record(form, tensors, held)
            entry = self._entries[key] = _Entry(state, recording, _is_aligned(tensors) and guards, self._calls)
        self._last = entry or self._last
        return entry

    def _is_worth_recording(self, key: Hashable) -> bool:
        if self._unused >= _MOST_UNUSED and hash(key) not in self._seen:
            self._seen = (self._seen if len(self._seen) < _MOST_REMEMBERED else set()) | {hash(key)}
            return False
        if len(self._entries) >= _MOST_RECORDINGS:
            recent = self._calls - _MOST_REMEMBERED
            self._entries = {key: entry for key, entry in self._entries.items() if entry.last_call > recent}
        self._unused += 1
        return len(self._entries) < _MOST_RECORDINGS

    def _record(self, form: Signature, tensors: tuple[Tensor, ...], held: int) -> Recording | None:
        try:
            return Recording(self.function, form, tensors, held, self.options, self._graphs)
        except torch.OutOfMemoryError:
            raise
        except (Untraceable, ValueError, RuntimeError, TypeError, IndexError) as error:
            self.refusal = str(error)  # if the input is to blame, the function will raise it again
            return None


_REPEATS = 16  # A single op gains little from each replay, so it must have come this often to be worth recording.
_repeated: dict[Hashable, int | Stage] = {}


def stage_for_repeated(key: Hashable, function: Callable[..., Any]) -> Stage | None:
    """Count a direct call of an op. Once that `key` has come often, there is a stage of `function` to make it with."""
    found = _repeated.get(key, 0)
    if isinstance(found, Stage):
        return found
    if len(_repeated) >= _MOST_REMEMBERED:
        _repeated.clear()
    _repeated[key] = found + 1 if found < _REPEATS else Stage(function, Options())
    return None
