"""Captures a CUDA graph so that neither a failure nor the graph's end can harm the rest of the process."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

R = TypeVar("R")

_NON_BLOCKING, _THREAD_LOCAL, _INVALIDATED = 1, 1, 2  # the runtime's flag, capture mode and capture status

_one_at_a_time = threading.Lock()
_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = collections.defaultdict(list)
_retired: list[tuple[torch.cuda.CUDAGraph, torch.cuda.Stream]] = []


def capture(work: Callable[[], R], device: torch.device) -> tuple[Callable[[], None], R]:
    """Return a function that replays what `work` launches, and the result of `work`. Other threads may go on."""
    with _one_at_a_time, torch.cuda.device(device):
        _free_retired()
        torch.cuda.empty_cache()  # The allocator cannot give memory back during a capture.
        graph, stream = torch.cuda.CUDAGraph(), _own_stream(device)

        def replay() -> None:
            graph.replay()

        weakref.finalize(replay, _retire, graph, stream).atexit = False
        with torch.cuda.stream(stream), _collector_paused():
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                return replay, work()
            finally:
                _end(graph, stream)


def _runtime(name: str, *args: Any) -> int:
    """Call the CUDA or HIP runtime that PyTorch has loaded, and return its error code."""
    name = f"{'hip' if torch.version.hip else 'cuda'}{name}"
    if (function := getattr(ctypes.CDLL(None), name, None)) is None:
        raise RuntimeError(f"this build of PyTorch does not export {name}")
    return function(*args)


def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream that no live graph and no other code has.

    `torch.cuda.Stream()` hands out 32 streams in turn. Graphs that were captured on one stream share a workspace of
    cuBLAS, which the first to end frees (pytorch/pytorch#193402).
    """
    if _idle_streams[device]:
        return _idle_streams[device].pop()
    handle = ctypes.c_void_p()
    if error := _runtime("StreamCreateWithFlags", ctypes.byref(handle), _NON_BLOCKING):
        raise RuntimeError(f"cannot create a stream: CUDA error {error}")
    return torch.cuda.ExternalStream(handle.value, device)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, since freeing anybody's graph would end our capture."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def _end(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """End a capture, and raise if it has failed.

    PyTorch does not tidy up after a failed capture: its allocators go on capturing, and on 2.11 its random ops raise
    for good. So that capture is swapped for an empty one, which it can end as usual.
    """
    handle, status = ctypes.c_void_p(stream.cuda_stream), ctypes.c_int()
    _runtime("StreamIsCapturing", handle, ctypes.byref(status))
    if status.value != _INVALIDATED:
        return graph.capture_end()
    _runtime("StreamEndCapture", handle, ctypes.byref(ctypes.c_void_p()))
    _runtime("GetLastError")
    _runtime("StreamBeginCapture", handle, _THREAD_LOCAL)
    with warnings.catch_warnings(action="ignore"):  # that the graph is empty
        graph.capture_end()
    raise RuntimeError("a call that CUDA forbids during a capture was made, perhaps by another thread")


def _retire(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """Free a graph that nothing can replay any more. That would end a capture, so during one it waits for later."""
    _retired.append((graph, stream))
    if not torch.cuda.is_current_stream_capturing() and _one_at_a_time.acquire(blocking=False):
        try:
            _free_retired()
        finally:
            _one_at_a_time.release()


def _free_retired() -> None:
    while _retired:
        graph, stream = _retired.pop()
        with torch.cuda.device(stream.device):
            graph.reset()
        _idle_streams[stream.device].append(stream)
