"""A tape's program as a CUDA graph."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence

import torch

from tritonops import _torch
from tritonops.geometry import span
from tritonops.replay import stream_capture
from tritonops.replay.streams import StreamOrder, is_capturing
from tritonops.replay.tape import Program, Tape, blank
from tritonops.runtime.modes import open_lists, record
from tritonops.runtime.plans import Launch

Tensor = torch.Tensor

_MOST_CAPTURES = 4  # of one program, whose fixed inputs may keep moving
_MOST_SHAPES = 4  # of one stage, since each graph keeps its memory


def can_capture(tape: Tape) -> bool:
    devices = {view.buffer.device for step in tape.steps for view in step.views}
    devices |= {buffer.device for step in tape.steps for buffer in step.results if buffer}
    return len(devices) == 1 and devices.pop().type == "cuda"


def capture(program: Program, inputs: list[Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
    """Return what replays the program on these very tensors, and the tensors that it then fills."""
    return stream_capture.capture(lambda: program(inputs), inputs[0].device)


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors with their strides and alignment, on which plans depend. They may overlap or be expanded."""
    news = [
        blank(each.shape, each.stride(), each.dtype, each.device, each.data_ptr() // each.itemsize) for each in tensors
    ]
    overwrite(news, tensors)
    return news


def overwrite(olds: Sequence[Tensor], news: Sequence[Tensor]) -> None:
    if olds:
        _torch.copy_each(list(map(_span_of, olds)), list(map(_span_of, news)))


def _span_of(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((span(tensor.shape, tensor.stride()),), (1,))


class GraphInUse:
    """Keeps the tensors that a graph has lent to a caller as they are, for as long as the caller holds it."""


class Graphed:
    """Runs a program as a graph, which reads and writes fixed addresses. Inputs that are not `fixed` are copied in."""

    def __init__(self, program: Program, fixed: Sequence[bool], rivals: weakref.WeakSet[Graphed]) -> None:
        self._program, self._fixed, self._rivals = program, fixed, rivals  # those that have captured, for other shapes
        self._captures = 0
        self._addresses: list[int] | None = None
        self._replay: Callable[[], None] | None = None
        self._slots: list[Tensor] = []
        self._results: list[Tensor] = []
        self._launches: list[Launch] = []
        self._threads: set[int] = set()  # that have run the program, and so have its kernels and cuBLAS's handle
        self._lock, self._order = threading.Lock(), StreamOrder()
        self._in_use: Callable[[], GraphInUse | None] = lambda: None

    def __call__(self, inputs: list[Tensor], copied: int, in_use: GraphInUse) -> list[Tensor] | None:
        """Return the results, or None if the caller must run the program itself, as it must the first time.

        The first `copied` results are copies. The others are the graph's own tensors, which are lent against `in_use`.
        """
        if is_capturing(inputs[0]) or not self._lock.acquire(blocking=False):
            return None
        try:
            if self._in_use() is not None or not self._run(inputs):
                return None
            self._in_use = weakref.ref(in_use)
            return copies(self._results[:copied]) + self._results[copied:]
        finally:
            self._lock.release()

    def _run(self, inputs: list[Tensor]) -> bool:
        """Replay the graph, after capturing it if the time has come. Returns whether it ran."""
        addresses = [tensor.data_ptr() for tensor, fixed in zip(inputs, self._fixed, strict=True) if fixed]
        moving = [tensor for tensor, fixed in zip(inputs, self._fixed, strict=True) if not fixed]
        if addresses != self._addresses:
            if self._replay and self._captures == _MOST_CAPTURES:
                warnings.warn("tritonops: weights keep moving, so a stage now runs without a CUDA graph", stacklevel=2)
            self._addresses, self._replay, self._slots, self._results = addresses, None, [], []
            self._threads, self._order = set(), StreamOrder()
        if self._replay is None:
            is_warm = threading.get_ident() in self._threads
            self._threads.add(threading.get_ident())
            if not is_warm or self._captures >= _MOST_CAPTURES or not self._capture(inputs, moving):
                return False
            self._order.before_writing(self._slots or self._results)
        else:
            self._order.before_writing(self._slots or self._results)
            overwrite(self._slots, moving)
            for launches in tuple(open_lists.values()):
                launches += self._launches
        assert self._replay is not None
        self._replay()
        return True

    def _capture(self, inputs: list[Tensor], moving: list[Tensor]) -> bool:
        if self not in self._rivals and len(self._rivals) >= _MOST_SHAPES:
            return False
        self._rivals.add(self)
        self._captures += 1
        self._slots = copies(moving)
        rest = iter(self._slots)
        static = [tensor.detach() if fixed else next(rest) for tensor, fixed in zip(inputs, self._fixed, strict=True)]
        try:
            with record() as self._launches:
                self._replay, self._results = capture(self._program, static)
        except RuntimeError as error:
            self._captures, self._slots = _MOST_CAPTURES, []
            warnings.warn(f"tritonops: a part of the model runs without a CUDA graph: {error}", stacklevel=2)
        return self._replay is not None
