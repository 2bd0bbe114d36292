"""The 1×1 convolution that keeps its filter and streams the pixels, with each epilogue, under the sanitizer."""

import random

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import IS_HOPPER, assert_close, check, on_kernels, randn
from tests.kernels.conv_cases import planned_on_a_small_chip, seeds
from tritonops.autograd.blocks import ConvLayer, Norm, block

pytestmark = pytest.mark.skipif(not IS_HOPPER, reason="only sm_90 streams")


def streaming(rng):
    return planned_on_a_small_chip(rng.choice([2, 3]), lambda config: config.schedule == "streaming", rng.choice)


def streamed(launches):
    return [launch._plan.arguments["epilogue"] for launch in launches if launch.name == "streaming_matmul_kernel"]


def draw(rng):
    """Images with a ragged last tile, the length of the reduction, and the number of result channels."""
    return (3, rng.randint(13, 15), 17), rng.choice([16, 24, 64, 80, 136, 256]), rng.choice([8, 32, 40, 96, 128])


def half(*shape, std=1):
    return (std * randn(*shape, channels_last=len(shape) > 2)).half()


def norm(gamma, beta, training=True):
    steps = torch.arange(len(gamma), device=gamma.device) % 4
    return Norm(steps / 8, steps / 4 + 0.5, gamma, beta, training)


@pytest.mark.parametrize("seed", seeds(1, 30))
def test_a_bias_a_residual_an_activation_and_statistics(seed):
    rng = random.Random(seed)
    (batch, *sizes), k, n = draw(rng)
    x = half(batch, k + 8 * (seed % 2), *sizes)[:, :k]
    inputs = x, half(n, k, 1, 1, std=k**-0.5), half(n) + 20 * (seed % 3), half(batch, n, *sizes)

    def ours(x, weight, bias, residual):
        options = {"alpha": 0.5, "residual": residual, "beta": 2, "activation": "gelu", "return_stats": True}
        y, stats = tritonops.conv(x, weight, bias, **options)
        for actual, expected in zip(stats, torch.var_mean(y.double(), (0, 2, 3), correction=0)[::-1], strict=True):
            assert_close(actual, expected)
        return y

    def oracle(x, weight, bias, residual):
        return F.gelu(0.5 * F.conv2d(x, weight) + bias[:, None, None] + 2 * residual)

    with streaming(rng):
        assert len(streamed(check(ours, oracle, *inputs))) == 1


@pytest.mark.parametrize("seed", seeds(1, 10))
def test_a_frozen_norm_and_a_residual(seed):
    rng = random.Random(seed)
    (batch, *sizes), k, n = draw(rng)
    x, weight, residual = half(batch, k, *sizes), half(n, k, 1, 1, std=k**-0.5), half(batch, n, *sizes)
    frozen = norm(randn(n), randn(n), training=False)
    with streaming(rng), on_kernels() as launches, torch.no_grad():
        y = block(x, ConvLayer(weight), frozen, residual, "relu")
    z = F.batch_norm(F.conv2d(x.double(), weight.double()), *(each.double() for each in frozen[:4]))
    assert_close(y, (z + residual).relu())
    assert len(launches) == len(streamed(launches)) == 1


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_a_dgrad_that_begins_the_backward_of_the_layer_before(seed):
    """In turn: a norm alone; with a residual, a mask and a skip; with a shortcut's norm; with a smooth activation."""
    rng, form = random.Random(seed), seed % 4
    (batch, *sizes), k, n = draw(rng)
    k, activation = min(k, 136), "silu" if form == 3 else "relu"

    def ours(x, weight, gamma, beta, other):
        residual = other if form == 1 else None
        if form == 2:
            residual = block(other, ConvLayer(identity), norm(beta, gamma), defer_norm=True)
        inner = block(x, None, norm(gamma, beta), residual, activation, defer_backward=True)
        y, skip = block(inner, ConvLayer(weight), return_input=True)
        return torch.cat([y, skip if form == 1 else other], 1)

    def oracle(x, weight, gamma, beta, other):
        residual = other if form == 1 else F.batch_norm(other, None, None, beta, gamma, True) if form == 2 else 0
        inner = getattr(F, activation)(F.batch_norm(x, None, None, gamma, beta, True) + residual)
        return torch.cat([F.conv2d(inner, weight), inner if form == 1 else other], 1)

    x, other = (half(batch, n, *sizes) for _ in range(2))
    identity = torch.eye(n).to(x)[:, :, None, None]
    with streaming(rng):
        launches = check(ours, oracle, x, half(k, n, 1, 1, std=n**-0.5), half(n), half(n), other)
    assert any(epilogue.DACT for epilogue in streamed(launches))
    assert (form == 2) == any("with_shortcut" in launch.name for launch in launches)


@pytest.mark.parametrize(("batch", "streams"), [(1, True), (2, False)])
def test_a_group_norm_gets_its_statistics_from_the_convolution_in_any_case(batch, streams):
    x, weight = half(batch, 32, 32, 24), half(64, 32, 1, 1)
    geometry = (32, 24), (1, 1), (1, 1), (0, 0), 1, False, True
    with streaming(random.Random(0)), on_kernels() as launches:
        epilogue = None, None, 1.0, 1.0, None, 0.0, False, True
        y, _, stats = torch.ops.tritonops.convolution_group_stats(x, weight, *epilogue, *geometry, 4)
    assert_close(stats, torch.stack(torch.var_mean(y.double().reshape(4 * batch, -1), 1, correction=0)[::-1]))
    assert len(launches) == 2 and bool(streamed(launches)) == streams
