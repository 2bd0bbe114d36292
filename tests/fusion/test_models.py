"""The models of the `models` suite: reduced forms against eager PyTorch, and the counts of the full ones."""

import functools
import operator
import statistics

import pytest
import torch
from torch import nn

import tritonops
from benchmarks.inductor import recorded
from benchmarks.models import MODELS, STEPS
from tests.fusion.support import Pair, image

# Each of these has a near relative that CI runs.
RELATIVES = ("Faster R-CNN", "DynUNet", "YOLO11n", "ResNet-50", "MobileNetV4-M", "RegNetY-1.6GF")
GUIDES = (
    *("ResNet-50", "ResNet-50, drop path", "ConvNeXt-T", "ConvNeXt V2-T", "EfficientNet-B0", "MobileNetV4-M"),
    *("RegNetY-1.6GF", "DenseNet-121", "YOLOv8n", "smp U-Net", "DynUNet", "AutoencoderKL", "ESRGAN", "DAC decoder"),
    "Conformer",
)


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


@functools.cache
def cost(name, step):
    """Our bytes and launches, and eager's."""
    model = tritonops.optimize(built(name, toy=False).train(step == "training"), freeze=step == "inference")
    with torch.autocast("cpu", torch.bfloat16):
        report = tritonops.explain(model, torch.empty(MODELS[name].shape))
    return [[sum(each[i] for each in side) for i in (2, 0)] for side in (report.after, report.before)]


def over_eager(name, step):
    return list(map(operator.truediv, *cost(name, step)))


def over_compile(name, step):
    rival = recorded()[name, step]
    return list(map(operator.truediv, cost(name, step)[0], (int(rival["moved"]), int(rival["launches"]))))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("step", "mean"), [("training", 0.72), ("inference", 0.55)])
def test_no_model_moves_more_bytes_than_eager(step, mean):
    found = {name: over_eager(name, step) for name in MODELS}
    assert not {name: pair for name, pair in found.items() if pair[0] > 1 or pair[1] > 1.1}
    assert statistics.geometric_mean(pair[0] for pair in found.values()) <= mean


@pytest.mark.exhaustive
@pytest.mark.parametrize(("step", "mean"), [("training", 0.75), ("inference", 0.70)])
def test_no_model_that_guided_the_pass_moves_more_bytes_than_torch_compile(step, mean):
    found = {name: over_compile(name, step) for name in GUIDES}
    assert not {name: pair for name, pair in found.items() if pair[0] > 1 or pair[1] > 1.25}
    assert statistics.geometric_mean(pair[0] for pair in found.values()) <= mean


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", ["Conformer", "DAC decoder", "ESRGAN"])
def test_a_quickly_counted_model_moves_fewer_bytes_than_torch_compile(name, step):
    moved, launches = over_compile(name, step)
    assert moved < 1 and launches <= 1.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "step", "most"),
    [
        ("ResNet-50", "training", 0.58),
        ("ResNet-50", "inference", 0.5),
        ("EfficientNet-B0", "training", 0.5),
        ("EfficientNet-B0", "inference", 0.5),
        ("ConvNeXt-T", "inference", 0.5),
    ],
)
def test_a_classic_network_moves_about_half_of_torch_compiles_bytes(name, step, most):
    assert over_compile(name, step)[0] <= most
