"""The method of timing, on a simulated device; and the measure of error."""

import math

import pytest
import torch

from tritonops.runtime import timing
from tritonops.runtime.accuracy import relative_error


class Queue:
    """A device that runs work in order, each piece no sooner than the host has queued it. In microseconds."""

    def __init__(self):
        self.host = self.device = 0.0

    def run(self, host, device):
        self.host += host
        self.device = max(self.device, self.host) + device

    def mark(self):
        self.run(1, 0)
        return self.device

    def microseconds(self, start, stop):
        return stop - start

    def wait(self):
        self.host = max(self.host, self.device)

    def restart_peak(self):
        pass

    def peak(self):
        return 0


@pytest.mark.parametrize(("host", "device"), [(400, 20), (20, 400), (30_000, 9_000)])
def test_device_time_holds_no_wait_for_the_host(host, device, monkeypatch):
    watch, queue = timing.Stopwatch("cpu"), Queue()
    vars(watch).update(_meter=queue, _flush=lambda: queue.run(10, 90), _flush_time=90, _least=5, _most=30)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: queue.host / 1e6)
    found = watch.time(lambda: queue.run(host, device))
    assert (found.device, found.spread, found.host) == pytest.approx((device, 0, host))
    assert found.wall == pytest.approx(max(host, device), rel=0.1)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.0], [3.0, 4.0], 0),
        ([3.0, 5.0], [3.0, 4.0], 0.25),
        ([3e30, 5e30], [3e30, 4e30], 0.25),
        ([0.5], [0.0], 0.5),
        ([math.nan, math.inf, 5.0], [math.nan, math.inf, 4.0], 0.25),
        ([math.nan, 4.0], [3.0, 4.0], math.inf),
        ([3.0, 4.0], [math.inf, 4.0], math.inf),
        ([1000], [1001], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(torch.tensor(actual), torch.tensor(expected)) == pytest.approx(error)
