"""A tape's program as a CUDA graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import torch

from tritonops.runtime.modes import open_lists, record
from tritonops.runtime.plans import Launch
from tritonops.runtime.tape import Program

Tensor = torch.Tensor

_MOST_CAPTURES = 4  # of one program, whose fixed inputs may keep moving


def can_capture(tensors: Sequence[Tensor]) -> bool:
    devices = {tensor.device for tensor in tensors}
    return len(devices) == 1 and devices.pop().type == "cuda"


def is_capturing(tensor: Tensor) -> bool:
    """Whether the caller is capturing a graph of its own."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def capture(program: Program, inputs: list[Tensor]) -> tuple[Callable[[], None], list[Tensor]]:
    """What replays the program on these very tensors, and the tensors that it then fills."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(inputs[0].device)
    # Other threads, such as a DataLoader's, may go on calling CUDA.
    with torch.cuda.device(stream.device), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        results = program(inputs)
    return graph.replay, results


def copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """With the same strides and alignment, on which plans depend. Overlapping and expanded tensors may have any."""
    spans = [_span_of(tensor) for tensor in tensors]
    starts = [tensor.data_ptr() % 16 // tensor.itemsize for tensor in tensors]
    news = [span.new_empty(start + len(span))[start:] for span, start in zip(spans, starts, strict=True)]
    if news:
        torch._foreach_copy_(news, spans)
    return [new.as_strided(like.shape, like.stride()).detach() for new, like in zip(news, tensors, strict=True)]


def _span_of(tensor: Tensor) -> Tensor:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((reach + 1 if tensor.numel() else 0,), (1,))


class Graphed:
    """A graph reads and writes fixed addresses. So the inputs that are not `fixed` are copied in, and the results of
    `__call__` are the graph's own tensors, which the next call overwrites.
    """

    def __init__(self, program: Program, fixed: Sequence[bool]) -> None:
        self._program, self._fixed = program, fixed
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
            self._addresses, self._replay, self._slots, self._results = addresses, None, [], []
            return None
        if self._replay is None:
            if self._captures >= _MOST_CAPTURES or not self._capture(inputs, moving):
                return None
        else:
            if moving:
                torch._foreach_copy_(self._slots, [_span_of(tensor) for tensor in moving])
            for launches in tuple(open_lists.values()):
                launches += self._launches
        assert self._replay is not None
        self._replay()
        return self._results

    def _capture(self, inputs: list[Tensor], moving: list[Tensor]) -> bool:
        self._captures += 1
        own = copies(moving)
        self._slots, rest = [_span_of(tensor) for tensor in own], iter(own)
        static = [tensor.detach() if fixed else next(rest) for tensor, fixed in zip(inputs, self._fixed, strict=True)]
        try:
            with record() as self._launches:
                self._replay, self._results = capture(self._program, static)
        except RuntimeError as error:
            self._captures, self._slots = _MOST_CAPTURES, []
            warnings.warn(f"tritonops: a part of the model runs without a CUDA graph: {error}", stacklevel=2)
        return self._replay is not None
