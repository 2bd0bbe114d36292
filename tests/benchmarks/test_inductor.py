"""The count of torch.compile's bytes and launches."""

import functools

import pytest
import torch
from torch import nn

from benchmarks.inductor import recorded
from benchmarks.inductor.lowering import count
from benchmarks.models import MODELS, STEPS
from tritonops.bench.isolation import Task, Workers

SHAPE = 64, 16, 64, 64
MAP_BYTES = 2 * torch.Size(SHAPE).numel()


def count_block(training):
    model = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()).train(training)
    yield count(model, torch.empty(SHAPE, dtype=torch.bfloat16))


@pytest.mark.slow
@pytest.mark.parametrize(("training", "passes"), [(False, 2 + 2), (True, 2 + 1 + 2 + 3 + 4 + 2)])
def test_a_block_makes_the_passes_that_one_counts_by_hand(training, passes):
    """Frozen: the convolution, then bias and ReLU. Training: those with the statistics, then sums, apply and wgrad."""
    with Workers(1) as worker:
        (outcome,) = worker.run([Task(functools.partial(count_block, training))])
    assert not outcome.failure and outcome.value["moved"] / MAP_BYTES == pytest.approx(passes, abs=0.6)


def test_every_model_of_the_suite_has_its_counts():
    assert set(recorded()) == {(name, step) for name in MODELS for step in STEPS}
