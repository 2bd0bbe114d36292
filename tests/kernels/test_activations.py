"""The short float32 forms of the activations, over the whole line."""

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, on_kernels


@pytest.mark.parametrize("name", ["gelu", "silu", "sigmoid", "tanh", "hardswish", "relu6"])
def test_values_and_slopes_keep_the_accuracy_of_float32(name):
    far = torch.logspace(-30, 18, 2000)
    exact = torch.cat([torch.linspace(-12, 12, 50_000), far, -far]).double().requires_grad_()
    expected = getattr(F, name)(exact)
    (expected_slope,) = torch.autograd.grad(expected.sum(), exact)
    x = exact.detach().float().to(DEVICE).requires_grad_()
    with on_kernels(None):
        y = getattr(tritonops, name)(x)
        (slope,) = torch.autograd.grad(y, x, torch.ones_like(y))
    scale = 1 if name == "sigmoid" else exact.abs().clamp(max=1)  # so that tiny values are judged too
    assert ((y.cpu() - expected).abs() <= 1e-6 * (scale + expected.abs())).all()
    torch.testing.assert_close(slope.cpu().double(), expected_slope, rtol=0, atol=5e-6)
