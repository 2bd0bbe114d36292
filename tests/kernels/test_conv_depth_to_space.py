"""Results with few channels, computed a block of neighbouring pixels at a time."""

import dataclasses
import math
import random
from unittest import mock

import pytest
import torch

import tritonops
from benchmarks.shapes import load_rows
from tests.harness import assert_close, on_kernels
from tests.kernels.conv_cases import Case, planned_as_large, random_case
from tritonops.kernels.conv import depth_to_space
from tritonops.offline.modes import dry_run


def is_depth_to_space(launches):
    return "depth_to_space_filter_kernel" in {launch.name for launch in launches}


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(4, 80))]
)
def test_random_geometry_with_few_channels_on_one_side(seed):
    rng = random.Random(seed)
    while True:
        case, counts = random_case(rng), rng.sample([rng.choice([1, 3, 4]), rng.choice([24, 32, 35])], 2)
        if max(case.dilation) == 1 and math.prod(case.stride) <= 8 and len(case.kernel) < 4 and case.target:
            break
    with planned_as_large(rng.choice), mock.patch.object(depth_to_space, "_LEAST_GAIN", 0):
        assert is_depth_to_space(dataclasses.replace(case, groups=1, channels=counts[0], filters=counts[1]).check())


def test_the_whole_epilogue_follows_the_blocks():
    case = Case(2, 1, 32, 3, (5, 7), (3, 3), (1, 1), ((1, 1),) * 2, (1, 1), None, torch.float16, epilogue=True)
    with planned_as_large(lambda choices: choices[0]):
        assert is_depth_to_space(case.check())
        with on_kernels():
            y, stats = tritonops.conv(*case.tensors(), padding=1, activation="relu", return_stats=True)
    assert_close(stats, torch.stack(torch.var_mean(y.double(), (0, 2, 3), correction=0)[::-1]))


def test_the_dgrad_of_a_stem_loads_its_gradient_a_few_times():
    (row,) = load_rows("resnet50.conv1")
    with dry_run("sm_90", compile=False) as pending:
        row.prepare(tritonops, "dgrad", row.tensors(torch.bfloat16, channels_last=True))()
    (main,) = [each._plan for each in pending if each._plan.issued_flops][1:]
    channels = main.arguments["BLOCK_M" if "BOX" in main.arguments else "BLOCK_N"]
    loaded = main.issued_flops / 2 / channels
    assert loaded < 7 * torch.Size(row.shapes[2]).numel()  # one pixel at a time, it is once for each of 49 taps
