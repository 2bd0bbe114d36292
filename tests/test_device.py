"""What only a GPU can show: streams, graph capture, the clock, tuning, and the loss of a context."""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
from torch import nn

import tritonops
from tests.harness import assert_close, randn
from tritonops.bench.isolation import Task, Workers
from tritonops.replay import stream_capture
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


def served(**options):
    """A frozen model that ends in a product of cuBLAS, and a call that checks it against PyTorch."""
    plain = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(128, 16)).eval()
    model = tritonops.optimize(copy.deepcopy(plain).cuda(), freeze=True, **options)

    @torch.no_grad()
    def call(times=1):
        for _ in range(times):
            x = torch.randn(4, 16, 4, 4)
            assert_close(model(x.cuda()), plain.double()(x.double()))

    return model, call


@contextlib.contextmanager
def during_captures(action):
    def hook(_):
        if torch.cuda.is_current_stream_capturing():
            calls.append(action())

    calls = []
    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        yield
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert calls


def test_a_failed_capture_leaves_the_model_the_generator_and_the_allocator_sound():
    _, call = served(cuda_graphs=True)
    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        during_captures(lambda: pool.submit(torch.cuda.synchronize).exception()),
        pytest.warns(UserWarning, match="without a CUDA graph"),
    ):
        call(3)
    assert torch.randn(2, device="cuda").isfinite().all()
    before = torch.cuda.memory_reserved()
    torch.empty(2**26, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_live_graphs_have_streams_of_their_own_and_dead_ones_hand_them_on():
    x, streams = torch.ones(2, device="cuda"), []

    def captured():
        return stream_capture.capture(
            lambda: streams.append(torch.cuda.current_stream().cuda_stream) or x + 1, x.device
        )

    graphs = [captured() for _ in range(40)]
    assert len(set(streams) - {torch.cuda.Stream().cuda_stream for _ in range(32)}) == 40
    graphs[0] = None
    captured()
    assert streams[-1] == streams[0]


@pytest.mark.parametrize("whose", ["ours", "the caller's"])
def test_a_graph_that_dies_during_a_capture_does_not_end_it(whose):
    x = torch.ones(2, device="cuda")
    dying, graph = [stream_capture.capture(lambda: x + 1, x.device)], torch.cuda.CUDAGraph()

    def work():
        dying.clear()
        return x + 2

    if whose == "ours":
        replay, y = stream_capture.capture(work, x.device)
    else:
        with torch.cuda.graph(graph):
            replay, y = graph.replay, work()
    replay()
    assert y.tolist() == [3, 3] and gc.isenabled()


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_another_stream_waits_for_frozen_weights_and_for_a_graphs_buffers(cuda_graphs, monkeypatch):
    (_, call), side, waits, wait = (
        served(cuda_graphs=cuda_graphs),
        torch.cuda.Stream(),
        [],
        torch.cuda.Stream.wait_stream,
    )
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *pair: waits.append(pair) or wait(*pair))
    call(3)
    assert not waits
    with torch.cuda.stream(side):
        call(3)
    call()
    first = torch.cuda.current_stream()
    assert waits == ([(side, first), (side, first), (first, side)] if cuda_graphs else [(side, first)])


def test_a_thread_that_finds_a_graph_in_use_gets_its_own_result(monkeypatch):
    (_, call), replay = served(cuda_graphs=True), torch.cuda.CUDAGraph.replay
    call(3)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: pool.submit(call).result(60) or replay(graph))
        call()


def test_weights_that_were_first_prepared_in_the_callers_graph_are_not_kept():
    (model, call), x, graph = served(), torch.zeros(4, 16, 4, 4, device="cuda"), torch.cuda.CUDAGraph()
    call()
    with torch.no_grad():
        model[0].weight.mul_(1)
        with torch.cuda.graph(graph):
            model(x)
    call()


ON_THE_SECOND_CARD = """
import torch, tritonops
from torch import nn
layers = nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(256, 16)
model = tritonops.optimize(nn.Sequential(*layers).to("cuda:1"), freeze=True, cuda_graphs=True)
x = torch.randn(4, 64, 4, 4, device="cuda:1")
tritonops.warm_up(model, x)
for _ in range(4):
    model(x).sum().backward()
with torch.no_grad(), tritonops.record() as launches:
    for _ in range(3):
        model.eval()(x)
    with tritonops.tune():
        tritonops.linear(x.view(4, -1), x.view(4, -1))
assert launches and torch._C._cuda_hasPrimaryContext(1) and not torch._C._cuda_hasPrimaryContext(0)
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_second_card_makes_no_context_on_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", ON_THE_SECOND_CARD], check=True)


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
