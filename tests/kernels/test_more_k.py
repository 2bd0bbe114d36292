"""A matmul that takes a second 1×1 convolution as further steps of K, as the dgrad of a batch norm by algebra does."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import assert_close, on_kernels, randn
from tests.kernels.conv_cases import planned_on_a_small_chip, seeds
from tests.kernels.test_conv_gains import sound_gemm
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels import conv
from tritonops.kernels.arguments import Activation
from tritonops.kernels.gemm.output import Dact, MoreK
from tritonops.runtime import target_for

pytestmark = pytest.mark.slow

WINDOW = (1, 1), (1, 1), (0, 0)


def dgrad(g, weight, more_k, skip, z, norm):
    """Return the gradient behind the ReLU of a normalized z, and its two sums."""
    operands, dz = conv.Operands(g, weight, WINDOW, True, more_k), torch.empty_like(z)
    layer = conv.NormAct(for_kernels(Activation("relu")), norm, 1e-5)
    return dz, conv.dgrad_with_dact(target_for(g), dz, operands, skip, layer, Dact(None, z), 2)


@pytest.mark.parametrize("form", ["streaming", "descriptor", "pointer", "channels-first"])
@pytest.mark.parametrize("seed", seeds(1, 4))
def test_a_large_mean_cancels_before_the_sum_is_rounded(seed, form):
    rng = random.Random(f"{seed} {form}")
    channels, filters, sizes = 8 * rng.randint(2, 11), 8 * rng.randint(3, 20), (rng.randint(9, 14), 13)
    a, z, skip, g = (
        randn(2, width, *sizes, dtype=torch.bfloat16, channels_last=form != "channels-first" or width == channels)
        for width in (channels, channels, channels, filters + 8 * (filters == channels))
    )
    weight, matrix = (randn(rows, channels, 1, 1, dtype=torch.bfloat16) / 8 for rows in (g.shape[1], channels))
    a += 50
    constant, ones = -50 * matrix.float().sum((1, 2, 3)), torch.ones(channels, device=a.device)
    chip = planned_on_a_small_chip(2, lambda config: (config.schedule == "streaming") == (form == "streaming"))
    with chip if form in ("streaming", "descriptor") else contextlib.nullcontext(), on_kernels() as launches:
        dz, sums = dgrad(g, weight, MoreK(a, matrix, constant), skip, z, (ones, 0 * ones, 0 * ones, ones))

    grad = F.conv_transpose2d(g.double(), weight.double()) + F.conv2d(a.double(), matrix.double(), constant.double())
    assert_close(dz, (grad + skip) * (z > 0))
    assert_close(sums.sum(1), torch.stack([(dz.double() * each).sum((0, 2, 3)) for each in (1, z / 1.000005)]))
    (launch,) = launches
    if not a.is_cuda:  # Other GPUs have other plans.
        assert form.replace("channels-first", "pointer") in launch.name + launch._plan.variant


@pytest.mark.parametrize("seed", seeds(2, 8))
def test_it_passes_the_gates(seed):
    rng = random.Random(seed)
    channels = rng.choice([[24, 48, 56], [96, 160, 224]][seed % 2])
    shape = rng.randint(48, 96), rng.randint(20, 50), rng.randint(20, 50)
    a, g = (torch.empty(*shape, width, dtype=torch.bfloat16).movedim(-1, 1) for width in (channels, 4 * channels))
    weight, matrix, vector = (
        a.new_empty(4 * channels, channels, 1, 1),
        a.new_empty(channels, channels, 1, 1),
        torch.empty(channels),
    )
    with tritonops.dry_run("sm_90") as launches:
        dgrad(g, weight, MoreK(a, matrix, vector), None, a, (vector,) * 4)
    assert sound_gemm(launches).name == ["streaming_matmul_kernel", "matmul_kernel"][seed % 2]
