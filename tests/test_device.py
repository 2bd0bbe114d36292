"""What only a GPU can show: streams, graph capture, the clock, tuning, and the loss of a context."""

import functools

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import assert_close, randn
from tritonops.bench.isolation import Task, Workers
from tritonops.runtime import tuning_cache
from tritonops.runtime.targets import device_target
from tritonops.runtime.timing import Stopwatch

pytestmark = [pytest.mark.alone, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def operands():
    """Large enough for TMA, where the card has it."""
    x, weight = (
        randn(*shape, dtype=torch.bfloat16, channels_last=True) for shape in ((32, 64, 32, 32), (64, 64, 3, 3))
    )
    return x.requires_grad_(), weight.requires_grad_()


def step(x, weight):
    y, stats = tritonops.conv(x, weight, padding=1, return_stats=True)
    y = tritonops.max_pool2d(tritonops.batch_norm(y, None, None, training=True, stats=stats, activation="relu"), 2)
    return y.detach(), *torch.autograd.grad(y, (x, weight), y.detach())


def test_a_captured_step_replays_on_new_values_with_the_same_bits():
    inputs, side, graph = operands(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(*inputs)
    with torch.cuda.graph(graph, stream=side):
        captured = step(*inputs)
    fresh = operands()
    for old, new in zip(inputs, fresh, strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    torch.testing.assert_close(captured, step(*fresh), rtol=0, atol=0)


def test_a_step_never_waits_for_the_device():
    inputs = operands()
    step(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


def test_the_clock_sees_four_times_the_bytes_and_the_memory():
    watch, source = Stopwatch("cuda"), torch.rand(2**27, device="cuda")
    source.clone()
    small, large = (watch.time(part.clone) for part in (source[: 2**25], source))
    assert 2.5 < large.device / small.device < 6 and large.memory >= source.nbytes > small.memory


def test_tuning_keeps_a_winner_with_right_values(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path))
    x, weight = (tensor.detach() for tensor in operands())
    with tritonops.tune():
        y = tritonops.conv(x, weight, padding=1)
    assert_close(y, F.conv2d(x.double(), weight.double(), padding=1))
    assert tuning_cache.winners(device_target(0))


def look_up(index):
    """An index out of range trips an assertion on the device, which ends the context as an illegal access does."""
    yield torch.ones(1, device="cuda")[torch.tensor([index], device="cuda")].item()


def test_a_lost_context_loses_one_task():
    with Workers(1) as workers:
        lost, kept = workers.run([Task(functools.partial(look_up, index), 60) for index in (5, 0)])
    assert lost.failure and kept[1:] == (1.0, None)
