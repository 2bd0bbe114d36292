"""Timing a call. The method is the same on every device; only the few lines of `_GpuMeter` need a GPU."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

Run = Callable[[], Any]

_FLUSH_BYTES = 256 * 2**20  # several times any L2
_SECONDS = 0.03  # spent on the repeats of one call, within the bounds of their number


class Timing(NamedTuple):
    """The times of one call in microseconds, and its memory."""

    device: float  # the median, from a cold L2, with no wait for the host
    spread: float  # between the quartiles of those times
    wall: float  # of calls made back to back, by the host's clock
    host: float  # until the call returns
    memory: int  # the most bytes that it holds at once, its results included


class _HostMeter:
    """Stands in for a GPU's instruments, so that the method can be traced without one."""

    def mark(self) -> Any:
        return time.perf_counter()

    def microseconds(self, start: Any, stop: Any) -> float:
        return (stop - start) * 1e6

    def wait(self) -> None:
        pass

    def restart_peak(self) -> None:
        pass

    def peak(self) -> int:
        return 0


class _GpuMeter(_HostMeter):
    """Reads time and memory on the current device and stream."""

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def microseconds(self, start: Any, stop: Any) -> float:
        return start.elapsed_time(stop) * 1e3

    def wait(self) -> None:
        torch.cuda.synchronize()

    def restart_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated()


class Stopwatch:
    """Times calls that have already run once, so that nothing is left to compile or to search for.

    With `in_step`, the number of calls does not depend on the clock, so ranks can time a call that communicates.
    """

    def __init__(self, device: str, in_step: bool = False) -> None:
        on_gpu = device != "cpu"
        self._meter = _GpuMeter() if on_gpu else _HostMeter()
        self._least, self._most = (5, 5 if in_step else 30) if on_gpu else (1, 1)
        # Reading, unlike writing, leaves no dirty lines in L2 for the timed call to write back.
        self._flush = torch.zeros(_FLUSH_BYTES // 4 if on_gpu else 2**20, dtype=torch.float32, device=device).sum
        self._flush()
        self._flush_time = min(self._device_times(self._flush, repeats=3, flushes=2))

    def device_time(self, run: Run) -> float:
        """Measure `Timing.device` alone, leaving PyTorch's record of peak memory as it is."""
        return statistics.median(self._cold_times(run, *self._probe(run)))

    def time(self, run: Run) -> Timing:
        self._meter.restart_peak()
        before = self._meter.peak()
        host, repeats = self._probe(run)
        memory = self._meter.peak() - before
        began = time.perf_counter()
        for _ in range(repeats):
            run()
        self._meter.wait()
        wall = (time.perf_counter() - began) / repeats * 1e6
        low, median, high = np.percentile(self._cold_times(run, host, repeats), [25, 50, 75]).tolist()
        return Timing(median, high - low, wall, host, memory)

    def _probe(self, run: Run) -> tuple[float, int]:
        """Return the host's time for a call on an idle device, and how many repeats the call is worth."""
        returned, finished = [], []
        self._meter.wait()
        for _ in range(self._least):
            began = time.perf_counter()
            run()
            returned.append(time.perf_counter() - began)
            self._meter.wait()
            finished.append(time.perf_counter() - began)
        return statistics.median(returned) * 1e6, min(max(int(_SECONDS / min(finished)), self._least), self._most)

    def _cold_times(self, run: Run, host: float, repeats: int) -> list[float]:
        # The flushes also keep the device busy until the host has queued the whole call.
        return self._device_times(run, repeats, flushes=min(1 + math.ceil(1.5 * host / self._flush_time), 1000))

    def _device_times(self, run: Run, repeats: int, flushes: int) -> list[float]:
        marks = []
        for _ in range(repeats):
            for _ in range(flushes):
                self._flush()
            start = self._meter.mark()
            run()
            marks.append((start, self._meter.mark()))
        self._meter.wait()
        return [self._meter.microseconds(*pair) for pair in marks]
