"""The check of each launch reaches the fused steps that only a large ResNet-50 takes."""

import pytest
import torch
from torchvision.models.resnet import Bottleneck

import tritonops
from benchmarks import launches
from benchmarks.networks import network_cases
from tritonops.autograd.blocks import by_algebra
from tritonops.kernels.norm.batch import by_algebra as algebra_kernels
from tritonops.kernels.norm.batch import pooled as pool_kernels

pytestmark = pytest.mark.slow


def faults(monkeypatch):
    monkeypatch.setattr(by_algebra, "pays", lambda *_: True)
    case = next(case for case in network_cases(toy=True) if (case.name, case.step) == ("ResNet-50", "training"))
    work = case.workload("cpu")
    for _ in range(2):
        work.ours.layer1.append(Bottleneck(256, 64).to(torch.bfloat16, memory_format=torch.channels_last))
    work.inputs = [work.inputs[0][:2]]
    with tritonops.interpret() as launched:
        found = launches.faults_of(work, repeats=0)
    assert {"moments_kernel", "algebra_gradients_kernel", "norm_pool_kernel"} <= {each.name for each in launched}
    return found


def test_every_launch_is_checked_and_agrees(monkeypatch):
    assert not faults(monkeypatch)


def test_wrong_gradients_of_both_steps_are_named(monkeypatch):
    def spoiling(function):
        def spoiled(target, results, *rest):
            function(target, results, *rest)
            results[0].mul_(1.1)

        return spoiled

    for module, name in ((algebra_kernels, "finish_gradients"), (pool_kernels, "pool_and_norm_backward")):
        monkeypatch.setattr(module, name, spoiling(getattr(module, name)))
    found = " ".join(faults(monkeypatch))
    assert "algebra_gradients" in found and "norm_pool_backward" in found
