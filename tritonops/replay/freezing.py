"""`freeze`: what a tape computes from weights alone is kept, until one of those weights changes."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tritonops import _torch
from tritonops.replay import cuda_graphs
from tritonops.replay.streams import StreamOrder, is_capturing
from tritonops.replay.tape import Program, Tape, signature

Tensor = torch.Tensor

_everywhere: weakref.WeakSet[Prepared] = weakref.WeakSet()


@dataclass
class Options:
    """The options of `optimize` and `load`, which all the stages of a model share."""

    freeze: bool = False
    cuda_graphs: bool = False
    tune: bool = False
    training_calls: int = 0  # each one ends what was prepared, since training code often writes through `.data`
    prepared: weakref.WeakValueDictionary[Any, Prepared] = field(default_factory=weakref.WeakValueDictionary)


class Prepared:
    def __init__(self, prepare: Program, options: Options, is_of_a_tape: bool = True) -> None:
        """Only a tape's values may be renewed in place. Any others may be the weights themselves."""
        self._prepare, self._options, self._is_of_a_tape = prepare, options, is_of_a_tape
        self._seen: Any = None
        self._memory: list[StorageWeakRef] = []  # while these live, no other tensor can have their addresses
        self._values: list[Tensor] = []
        self._lock, self._order = threading.Lock(), StreamOrder()
        _everywhere.add(self)
        _watch_optimizers()

    @classmethod
    def of(cls, tape: Tape, weights: Sequence[Tensor], options: Options, build: Callable[[Tape], Program]) -> Prepared:
        """Return the prepared weights for a tape. Recordings for other input shapes mostly share them."""
        key = signature(tape), torch.is_inference_mode_enabled(), *map(Tensor.data_ptr, weights)
        options.prepared[key] = found = options.prepared.get(key) or cls(build(tape), options)
        return found

    def __call__(self, weights: list[Tensor]) -> list[Tensor]:
        now = self._options.training_calls, list(map(Tensor.data_ptr, weights)), list(map(_torch.version_of, weights))
        with self._lock:
            if now != self._seen or any(map(StorageWeakRef.expired, self._memory)):
                if weights and is_capturing(weights[0]):  # The values exist only once the caller's graph has run.
                    return self._prepare([weight.detach() for weight in weights])
                self._renew(weights)
                self._seen = now
            self._order.before_reading(self._values)
            return self._values

    def _renew(self, weights: list[Tensor]) -> None:
        kept = self._values if self._options.cuda_graphs and self._is_of_a_tape else []  # A graph knows the addresses.
        self._values, self._seen = kept, None
        values = self._prepare([weight.detach() for weight in weights])
        self._values = kept or values
        self._order.before_writing(self._values)
        cuda_graphs.overwrite(kept, values)
        self._memory = [StorageWeakRef(weight.untyped_storage()) for weight in weights]


class Conversions:
    """Keeps what is made of each weight of a stage, for the shapes of input that it has no recording for."""

    def __init__(self, options: Options) -> None:
        self._options, self._kept = options, dict[Any, Prepared]()

    def run(self, function: Callable[..., Any], weights: Sequence[Tensor], others: Sequence[Any]) -> Any:
        """Call the stage's function, in which `converted_once` then finds these."""
        places = {id(weight): place for place, weight in enumerate(weights) if not weight.is_inference()}
        outer, _thread.stage = _thread.stage, (self, places)
        try:
            return function(*weights, *others)
        finally:
            _thread.stage = outer

    def of(self, place: int, convert: Callable[..., Tensor], weight: Tensor, form: tuple[Any, ...]) -> Tensor:
        key = place, convert, form, weight.shape, weight.stride(), weight.device, torch.is_inference_mode_enabled()
        if key not in self._kept:
            self._kept[key] = Prepared(lambda given: [convert(*given, *form)], self._options, is_of_a_tape=False)
        return self._kept[key]([weight])[0]


class _Thread(threading.local):
    stage: tuple[Conversions, dict[int, int]] | None = None  # with the place of each weight, by its id


_thread = _Thread()


def converted_once(convert: Callable[..., Tensor], weight: Tensor, *form: Any) -> Tensor:
    """Return `convert(weight, *form)`. That is kept, if it is of a weight of a frozen stage which runs op by op."""
    if torch.compiler.is_compiling() or (stage := _thread.stage) is None or id(weight) not in stage[1]:
        return convert(weight, *form)
    return stage[0].of(stage[1][id(weight)], convert, weight, form)


@functools.cache
def _watch_optimizers() -> None:
    """Hook every optimizer's step, since one that is fused or writes through `.data` moves no version counter."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not _everywhere:
        return
    current = [(prepared, seen[1]) for prepared in list(_everywhere) if (seen := prepared._seen)]
    weights = [weight for group in optimizer.param_groups for weight in group["params"]] if current else []
    addresses = {
        weight.data_ptr()
        for weight in weights
        if type(weight) in (Tensor, torch.nn.Parameter) and _torch.has_storage(weight)
    }
    for prepared, sources in current:
        if not addresses.isdisjoint(sources):
            prepared._seen = None
