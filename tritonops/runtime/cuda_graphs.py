"""A tape's program as a CUDA graph."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence

import torch

from tritonops.geometry import span
from tritonops.runtime.modes import open_lists, record
from tritonops.runtime.plans import Launch
from tritonops.runtime.tape import Program, Tape, blank

Tensor = torch.Tensor

_MOST_CAPTURES = 4  # of one program, whose fixed inputs may keep moving
_MOST_SHAPES = 4  # of one stage, since each graph keeps its memory


def can_capture(tape: Tape) -> bool:
    devices = {view.buffer.device for step in tape.steps for view in step.views}
    devices |= {buffer.device for step in tape.steps for buffer in step.results if buffer}
    return len(devices) == 1 and devices.pop().type == "cuda"


def is_capturing(tensor: Tensor) -> bool:
    """Whether the caller is capturing a graph of its own."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def capture(program: Program, inputs: list[Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
    """What replays the program on these very tensors, and the tensors that it then fills."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(inputs[0].device)
    # The first context restores the device and the stream even if the capture fails. Other threads may go on.
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = program(inputs)
    return graph.replay, results


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """With the same strides and alignment, on which plans depend. Overlapping and expanded tensors may have any."""
    news = [
        blank(each.shape, each.stride(), each.dtype, each.device, each.data_ptr() // each.itemsize) for each in tensors
    ]
    overwrite(news, tensors)
    return news


def overwrite(olds: Sequence[Tensor], news: Sequence[Tensor]) -> None:
    if olds:
        torch._foreach_copy_(list(map(_span_of, olds)), list(map(_span_of, news)))


def _span_of(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((span(tensor.shape, tensor.stride()),), (1,))


class Graphed:
    """A graph reads and writes fixed addresses. So the inputs that are not `fixed` are copied in, and the results of
    `__call__` are the graph's own tensors, which the next call overwrites.
    """

    def __init__(self, program: Program, fixed: Sequence[bool], rivals: weakref.WeakSet[Graphed]) -> None:
        self._program, self._fixed, self._rivals = program, fixed, rivals  # those that have captured, for other shapes
        self._captures = 0
        self._addresses: list[int] | None = None
        self._replay: Callable[[], None] | None = None
        self._slots: list[Tensor] = []
        self._results: list[Tensor] = []
        self._launches: list[Launch] = []

    def __call__(self, inputs: list[Tensor]) -> list[Tensor] | None:
        """None if the caller must run the program itself, as it must the first time, which loads the kernels."""
        addresses = [tensor.data_ptr() for tensor, fixed in zip(inputs, self._fixed, strict=True) if fixed]
        moving = [tensor for tensor, fixed in zip(inputs, self._fixed, strict=True) if not fixed]
        if is_capturing(inputs[0]):
            return None
        if addresses != self._addresses:
            if self._replay and self._captures == _MOST_CAPTURES:
                warnings.warn("tritonops: weights keep moving, so a stage now runs without a CUDA graph", stacklevel=2)
            self._addresses, self._replay, self._slots, self._results = addresses, None, [], []
            return None
        if self._replay is None:
            if self._captures >= _MOST_CAPTURES or not self._capture(inputs, moving):
                return None
        else:
            overwrite(self._slots, moving)
            for launches in tuple(open_lists.values()):
                launches += self._launches
        assert self._replay is not None
        self._replay()
        return self._results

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
