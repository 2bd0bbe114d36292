"""A depthwise convolution after a norm or an activation computes its wgrad inside its dgrad."""

import copy

import pytest
import torch
from torch import nn

import tritonops
from tests.fusion.support import Pair, step
from tests.harness import DEVICE, assert_close, on_kernels, randn


def network(rank, channels, norm, activation, **window):
    layer = getattr(nn, f"Conv{rank}d")
    norms = [getattr(nn, f"BatchNorm{rank}d")(channels)] * norm
    depthwise = layer(channels, channels, groups=channels, bias=False, **window)
    return nn.Sequential(
        layer(8, channels, 1, bias=not norm), *norms, activation, depthwise, nn.Tanh(), layer(channels, 8, 1)
    )


def names(launches):
    return {launch.name for launch in launches}


CASES = [
    (2, True, nn.SiLU(), {"kernel_size": 3, "padding": 1, "stride": 2}),
    (2, True, nn.Identity(), {"kernel_size": (2, 3), "padding": (0, 2), "stride": (3, 1)}),
    (2, False, nn.LeakyReLU(0.2), {"kernel_size": 3, "padding": 1}),
    (1, False, nn.GELU(), {"kernel_size": 7, "padding": 2, "stride": 2}),
    (3, True, nn.ReLU6(), {"kernel_size": (3, 1, 3), "padding": 1}),
]


@pytest.mark.parametrize("case", [CASES[0], *(pytest.param(case, marks=pytest.mark.slow) for case in CASES[1:])])
def test_windows_and_layers(case):
    rank, norm, activation, window = case
    x = randn(2, 8, *[9, 6, 5][:rank], dtype=torch.float64)
    launched = names(Pair(network(rank, 12, norm, activation, **window)).check(x, kernels=True))
    assert "conv_depthwise_backward" in launched and "conv_depthwise_wgrad" not in launched


@pytest.mark.slow
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.sampled(one_in=2)
def test_in_half_precision_on_the_plan_of_a_gpu(stride):
    model = network(2, 24, True, nn.SiLU(), kernel_size=3, padding=1, stride=stride).to(DEVICE, torch.float16)
    exact, x = copy.deepcopy(model).double(), randn(3, 8, 11, 13, dtype=torch.float16, channels_last=True)
    expected, _ = step(exact, exact, [x.double()], {})
    with on_kernels() as launches:
        actual, _ = step(tritonops.optimize(model), model, [x], {})
    assert "conv_depthwise_backward" in names(launches)
    for name, gradient in actual["gradients"].items():
        assert_close(gradient, expected["gradients"][name], name)
