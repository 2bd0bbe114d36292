"""Results with few channels, computed a block of neighbouring pixels at a time."""

import copy
import dataclasses
import math
import random
from unittest import mock

import pytest
import torch

import tritonops
from benchmarks.shapes import PASSES, load_rows
from tests.harness import DEVICE, assert_close, on_kernels, randn
from tests.kernels.conv_cases import Case, planned_as_large, random_case, seeds
from tritonops.kernels.conv import depth_to_space
from tritonops.offline.modes import dry_run


def is_depth_to_space(launches):
    return "depth_to_space_filter_kernel" in {launch.name for launch in launches}


@pytest.mark.parametrize("seed", seeds(4, 80))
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


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_random_geometry_with_32_channels_in_pairs_of_pixels(seed):
    rng = random.Random(seed)
    while True:
        case = dataclasses.replace(random_case(rng), groups=1, channels=32, filters=rng.choice([24, 32]))
        case = dataclasses.replace(case, dtype=torch.float16, channels_last=True, target="sm_90", batch=1)
        width = (case.sizes[-1] + sum(case.pads[-1]) - case.kernel[-1]) // case.stride[-1] + 1
        suits = max(case.dilation) == 1 and math.prod(case.stride) <= 4 and case.kernel[-1] > case.stride[-1]
        if suits and case.extras is None and len(case.kernel) < 4 and width in range(2, 99, 2):
            break
    with planned_as_large(rng.choice):
        launches = case.check()
    assert is_depth_to_space(launches)
    assert any(launch._plan.arguments.get("FILTERS") == 2 * case.filters for launch in launches)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_16_channels_go_four_pixels_at_a_time(dtype):
    case = Case(1, 1, 16, 16, (5, 12), (3, 3), (1, 1), ((1, 1),) * 2, (1, 1), None, dtype, epilogue=True)
    with torch.backends.cudnn.flags(allow_tf32=DEVICE == "cpu"), planned_as_large(lambda configs: configs[0]):
        launches = case.check()
    if dtype is torch.float16 or DEVICE == "cpu":
        arguments = [launch._plan.arguments for launch in launches if launch._plan.issued_flops]
        assert [each.get("OUT_CHANNELS") or each["FILTERS"] for each in arguments] == [64] * 3


@pytest.mark.parametrize(
    ("channels", "splits"), [(32, 1), (32, 2), *(pytest.param(16, each, marks=pytest.mark.slow) for each in (1, 2))]
)
def test_pairs_of_pixels_make_a_norms_statistics_and_sums(channels, splits):
    blocks = torch.nn.Sequential(*(tritonops.nn.ConvNormAct(channels, channels, 3, padding=1) for _ in range(2))).to(
        DEVICE
    )
    steps = [
        torch.nn.Sequential(copy.deepcopy(each.conv), copy.deepcopy(each.norm), torch.nn.ReLU()) for each in blocks
    ]
    exact = torch.nn.Sequential(*steps).cpu().double()
    x, dy = (randn(2, channels, 3, 192 // channels, channels_last=True) for _ in range(2))
    exact(x.cpu().double()).backward(dy.cpu().double())
    with (
        torch.backends.cudnn.flags(allow_tf32=True),
        planned_as_large(lambda configs: configs[0]._replace(splits=splits)),
        on_kernels() as launches,
    ):
        tritonops.optimize(blocks)(x).backward(dy)
    epilogues = [launch._plan.arguments.get("epilogue") for launch in launches]
    assert {bool(each.DACT) for each in epilogues if each and each.PIXELS * channels == 64} == {False, True}
    for ours, theirs in zip(blocks.parameters(), exact.parameters(), strict=True):
        # A GPU really computes in TF32.
        assert (ours.grad.cpu() - theirs.grad).norm() < (5e-2 if DEVICE == "cuda" else 1e-5) * theirs.grad.norm()


def test_a_32_channel_layer_wastes_a_third_and_no_pass_on_its_result():
    row = load_rows("mlperf_unet3d.32")[0]
    for which in PASSES:
        with dry_run("sm_90", compile=False):
            run = row.prepare(tritonops, which, row.tensors(torch.bfloat16, channels_last=True))
            with tritonops.record() as launches:
                run()
        assert sum(launch._plan.issued_flops for launch in launches) <= 1.35 * row.flops
        assert sum(launch.bytes for launch in launches) < 1.1 * row.bytes(torch.bfloat16)
