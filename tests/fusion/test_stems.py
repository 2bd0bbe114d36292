"""In inference, the copy that pads a stem's input also does autocast's cast."""

import pytest
import torch
from torch import nn

import tritonops
from tests.fusion.support import WAYS, prepared
from tests.harness import DEVICE, on_kernels, randn

STEMS = {
    "resnet": lambda: nn.Sequential(nn.Conv2d(3, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU()),
    "patchify": lambda: nn.Sequential(nn.Conv2d(3, 24, 4, 4), nn.ReLU()),
    "audio": lambda: nn.Sequential(nn.Conv1d(1, 24, 5), nn.BatchNorm1d(24)),
}


@pytest.mark.parametrize(
    ("name", "way", "channels_last"),
    [
        ("resnet", "optimize", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("patchify", "optimize", True), ("audio", "optimize", False), ("resnet", "backend", True)]
        ),
    ],
)
def test_it_gives_the_bits_of_a_cast_beforehand(name, way, channels_last):
    model = prepared(STEMS[name]()).float().eval()
    fast, (_, channels, *kernel) = WAYS[way](model), model[0].weight.shape
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16), on_kernels(None):
        for _ in range(3):  # the last is replayed
            x = randn(2, channels, *[8] * len(kernel), channels_last=channels_last)
            actual, expected = fast(x), fast(x.bfloat16())
            assert torch.equal(actual, expected) and actual.stride() == expected.stride()
            assert actual.dtype == torch.bfloat16


def test_no_kernel_casts_the_input():
    model, x = STEMS["resnet"]().eval(), torch.empty(64, 3, 224, 224)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        wide, narrow = (tritonops.explain(model, each).after.forward.bytes for each in (x, x.bfloat16()))
    assert wide - narrow == x.nbytes // 2


def test_in_training_the_input_may_be_overwritten_before_backward():
    model, x = STEMS["resnet"]().to(DEVICE), randn(2, 3, 8, 8)
    with torch.autocast(DEVICE, torch.bfloat16), on_kernels(None):
        y = tritonops.optimize(model)(x)
        x.fill_(torch.nan)
        y.float().square().sum().backward()
    assert model[0].weight.grad.isfinite().all()
