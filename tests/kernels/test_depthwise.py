"""The direct depthwise kernels, with every block that a thread may hold."""

import contextlib
import math
import random
from unittest import mock

import pytest
import torch

import tritonops
from tests.harness import assert_close, on_kernels
from tests.kernels.conv_cases import Case, planned_as_large
from tritonops.kernels.conv.packing import Banded
from tritonops.kernels.conv.register_blocking import RegisterBlocking


@contextlib.contextmanager
def any_block(rng):
    """Draw among the blocks that fit, and prefer those with many results."""
    count = RegisterBlocking._instructions

    def drawn(blocking, lines, cuts, *vectors):
        fits = count(blocking, lines, cuts, *vectors) < math.inf
        return 1e12 * rng.random() / math.prod(cut.length * cut.taps for cut in cuts) ** 0.5 if fits else math.inf

    with (
        planned_as_large(),
        mock.patch.object(RegisterBlocking, "_instructions", drawn),
        mock.patch.object(Banded, "of", return_value=None),
    ):
        yield


def depthwise_case(rng):
    rank, channels_last = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.4
    kernels = {1: [4, 9, 31, 37], 2: [1, 2, 3, 3, 5, 7, 9], 3: [1, 2, 3]}[rank]
    kernel, stride, dilation = (
        tuple(rng.choice(options) for _ in range(rank)) for options in (kernels, [1, 1, 1, 2, 2, 3], [1, 1, 1, 2, 3])
    )
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    pads = tuple(rng.choice([(e // 2, (e - 1) // 2), (e - 1, 0), (0, 0), (e + 2, 1)]) for e in extents)
    sizes = [max(e - sum(pad), 1) + rng.randrange(24 // rank) for e, pad in zip(extents, pads, strict=True)]
    multiple = rng.choice([1, 2, 4, 8, 16])  # which a channels-first row moves as vectors
    sizes[-1] = math.ceil(sizes[-1] / multiple) * multiple
    groups, filters = rng.choice([(8, 1), (6, 1), (3, 1), (4, 2)] if channels_last else [(2, 1), (2, 1), (2, 2)])
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32, torch.float64])
    window = kernel, stride, pads, dilation
    return Case(2, groups, 1, filters, tuple(sizes), *window, None, dtype, channels_last, epilogue=rng.random() < 0.3)


@pytest.mark.parametrize(
    "seed",
    [
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12)),
        *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(12, 200)),
    ],
)
def test_random_windows_and_blocks(seed):
    rng = random.Random(seed)
    with any_block(rng):
        names = [launch.name for launch in depthwise_case(rng).check()]
    assert names.count("conv_depthwise") == 2 and "conv_depthwise_wgrad" in names


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_statistics_leave_out_what_a_block_holds_beyond_the_image(seed, channels_last):
    window = (3, 3), (1, 1), ((2, 2),) * 2, (2, 2)
    case = Case(2, 4, 1, 1, (11, 14), *window, dtype=torch.float32, channels_last=channels_last)
    x, weight = case.tensors()
    with any_block(random.Random(seed)), on_kernels():
        _, stats = tritonops.conv(x, weight, None, 1, 2, 2, 4, return_stats=True)
    expected = case.oracle(x.double(), weight.double())
    assert_close(stats, torch.stack(torch.var_mean(expected, (0, 2, 3), correction=0)[::-1]))
