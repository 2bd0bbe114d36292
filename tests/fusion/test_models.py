"""The models of the `models` suite: reduced forms against eager PyTorch, and the counts of the full ones."""

import statistics

import pytest
import torch
from torch import nn

import tritonops
from benchmarks.models import MODELS
from tests.fusion.support import Pair, image

# Each of these has a near relative that CI runs.
RELATIVES = ("Faster R-CNN", "DynUNet", "YOLO11n", "ResNet-50", "MobileNetV4-M", "RegNetY-1.6GF")


def built(name, toy):
    try:
        return MODELS[name].build(toy)
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed; the `models` extra has it")


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in RELATIVES)) for n in MODELS])
def test_a_reduced_form_trains_as_in_eager_mode(name):
    model = built(name, toy=True).train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if hasattr(module, "_requires_grad"):  # Wav2Vec2 would set that flag of its input, which must then be a leaf
            module._requires_grad = False
    pair = Pair(model)
    launches = pair.check(image(*MODELS[name].toy_shape), kernels=True, tolerance=1e-6)
    assert any("wgrad" in launch.name for launch in launches)


def shares(name, training):
    """Of eager's bytes and launches."""
    model = tritonops.optimize(built(name, toy=False).train(training), freeze=not training)
    with torch.autocast("cpu", torch.bfloat16):
        report = tritonops.explain(model, torch.empty(MODELS[name].shape))
    return [sum(cost[i] for cost in report.after) / sum(cost[i] for cost in report.before) for i in (2, 0)]


@pytest.mark.exhaustive
def test_no_model_moves_more_bytes_than_eager():
    found = {name: shares(name, training=True) for name in MODELS}
    assert not {name: pair for name, pair in found.items() if pair[0] > 1 or pair[1] > 1.1}
    assert statistics.geometric_mean(pair[0] for pair in found.values()) <= 0.72


@pytest.mark.exhaustive
def test_frozen_inference_moves_about_half_of_eagers_bytes():
    assert statistics.geometric_mean(shares(name, training=False)[0] for name in MODELS) <= 0.55
