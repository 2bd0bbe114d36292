"""`cuda_graphs=True`. Without a GPU, a stand-in keeps what matters of a graph: it knows only addresses."""

import pytest
import torch
from torch import nn

import tritonops
from tests.fusion.support import Pair, conv_norm_relu, image, reasons
from tests.harness import DEVICE, on_kernels
from tests.replay.test_replay import BEHAVIOURS, check, residual_network, weight_changed_too_early
from tritonops.replay import cuda_graphs


def capture_on_the_cpu(program, inputs):
    fixed = list(inputs)
    with tritonops.dry_run("sm_90", compile=False):  # capturing runs nothing
        results = program(inputs)

    def replay():
        for result, value in zip(results, program(list(fixed)), strict=True):
            cuda_graphs._span_of(result.data).copy_(cuda_graphs._span_of(value))

    return replay, results


@pytest.fixture
def replays(monkeypatch):
    capture, count = cuda_graphs.capture if DEVICE == "cuda" else capture_on_the_cpu, []

    def counting(program, inputs):
        replay, results = capture(program, inputs)
        return lambda: count.append(1) or replay(), results

    monkeypatch.setattr(cuda_graphs, "can_capture", lambda tensors: True)
    monkeypatch.setattr(cuda_graphs, "capture", counting)
    return count


def graphed(model):
    return tritonops.optimize(model, cuda_graphs=True)


@pytest.mark.parametrize(
    "behaviour", [BEHAVIOURS[0], *(pytest.param(b, marks=pytest.mark.slow) for b in BEHAVIOURS[1:])]
)
def test_it_keeps(behaviour, replays):
    check(Pair(residual_network(), graphed), behaviour, lambda: on_kernels(target=None, sanitize=False), rounds=4)
    assert replays or behaviour is weight_changed_too_early


def test_the_backend_and_frozen_inference_replay_graphs(replays):
    torch.compiler.reset()
    ways = [lambda model: torch.compile(model, backend=tritonops.compile_backend, mode="reduce-overhead")]
    for way in [*ways, lambda model: tritonops.optimize(model, freeze=True, cuda_graphs=True)]:
        pair = Pair(conv_norm_relu().eval(), way)
        replays.clear()
        with torch.no_grad():
            for _ in range(2):
                pair.both(lambda model: next(model.parameters()).mul_(2))
                for _ in range(3):
                    pair.check(kernels=True)
        assert len(replays) >= 4


@pytest.mark.skipif(DEVICE == "cuda", reason="it is about machines without a GPU")
def test_without_a_gpu_the_option_changes_nothing():
    pairs = [Pair(conv_norm_relu(), way) for way in (graphed, tritonops.optimize)]
    for _ in range(3):
        with_graphs, without = (pair.check(kernels=True) for pair in pairs)
        assert [launch.name for launch in with_graphs] == [launch.name for launch in without]


def test_explain_names_what_stays_outside():
    model = graphed(nn.Sequential(conv_norm_relu(), nn.Dropout(), nn.Dropout2d(), conv_norm_relu()).double())
    why = reasons(model, image())  # of the first dropout, only the seed is drawn outside
    assert why.count("outside the CUDA graphs") == why.count("because it may draw random numbers") == 1
