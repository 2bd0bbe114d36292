"""Spectral norm's power iteration and division run in generated kernels, and with `freeze` only once."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import tritonops
from tests.fusion.support import conv, image, prepared, step
from tests.harness import DEVICE, on_kernels

pytestmark = pytest.mark.slow
both_forms = pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, parametrizations.spectral_norm])


def build(normalize):
    torch.manual_seed(1)
    first, second = normalize(conv(4, 8)), normalize(conv(8, 4), n_power_iterations=2)
    return prepared(nn.Sequential(first, nn.LeakyReLU(0.2), second))


def twice(model):
    """Call it as a GAN does, on real and on generated images before one backward."""
    return lambda x: model(x) - model(x.flip(0).sin())


@both_forms
def test_training(normalize):
    model, oracle, x = build(normalize), build(normalize), image()
    ours = tritonops.optimize(model)
    for _ in range(2):
        with on_kernels(target=None, sanitize=False):
            actual = step(twice(ours), model, [x], {})[0]
        torch.testing.assert_close(actual, step(twice(oracle), oracle, [x], {})[0])
    assert not {"aten::mv", "aten::dot", "aten::vdot", "aten::div"} & set(tritonops.explain(ours, x).left_to_pytorch)


@both_forms
def test_under_autocast(normalize):
    model, oracle, x = build(normalize).float(), build(normalize).float(), image().float()
    with torch.autocast(DEVICE, torch.float16):
        with on_kernels(target=None, sanitize=False):
            actual = tritonops.optimize(model)(x)
        torch.testing.assert_close(actual, oracle(x), rtol=5e-3, atol=5e-3)
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), rtol=2e-3, atol=2e-3)


@both_forms
def test_frozen(normalize):
    ours, oracle, x = tritonops.optimize(build(normalize).eval(), freeze=True), build(normalize).eval(), image()
    with torch.no_grad():
        for _ in range(2):
            with on_kernels(target=None, sanitize=False) as launches:
                torch.testing.assert_close(ours(x), oracle(x))
    assert launches and not any("mv" in launch.name or "cast" in launch.name for launch in launches)
