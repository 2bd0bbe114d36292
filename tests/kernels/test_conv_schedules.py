"""Persistent programs, a wgrad's tail and a stem's space-to-depth, on seeded geometry under the sanitizer."""

import dataclasses
import itertools
import math
import random

import pytest
import torch

import tritonops
from tests.harness import DEVICE, IS_HOPPER, assert_close, check, on_kernels, randn
from tests.kernels.conv_cases import Case, planned_on_a_small_chip, random_case, seeds
from tritonops.autograd.blocks import ConvLayer, block
from tritonops.kernels.arguments import Epilogue

pytestmark = pytest.mark.skipif(not IS_HOPPER, reason="these are the plans of sm_90")


def first_case(rng, suits, **changes):
    cases = (dataclasses.replace(random_case(rng), groups=1, target="sm_90", extras=None) for _ in itertools.count())
    for case in cases:
        axes = zip(case.sizes, case.pads, case.kernel, case.dilation, case.stride, strict=True)
        fits = all(size + sum(pads) > (k - 1) * d and size >= s for size, pads, k, d, s in axes)
        if fits and len(case.kernel) < 4 and math.prod(case.stride) <= 8 and suits(case):
            return dataclasses.replace(case, dtype=rng.choice([torch.float16, torch.bfloat16]), **changes)


def assert_ran(launches, text):
    assert any(text in f"{launch.name} {launch._plan.variant}" for launch in launches)
    for launch in launches:  # the gate for waste trusts this figure
        assert DEVICE == "cuda" or launch._plan.issued_flops == 2 * launch._traffic.multiply_adds


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_persistent_programs_store_by_tma(seed):
    rng = random.Random(seed)
    changes = {"channels": rng.choice([24, 72]), "filters": rng.choice([40, 64, 136]), "batch": 3}
    case = first_case(rng, lambda case: 1 < math.prod(case.kernel) < 13, channels_last=True, epilogue=False, **changes)
    options = {"stride": case.stride, "padding": case.pads, "dilation": case.dilation, "activation": "relu"}
    with planned_on_a_small_chip(2, lambda config: config.programs, rng.choice):
        assert_ran(case.check(), "persistent")
        (x, weight), bias = case.tensors(), randn(case.filters, dtype=case.dtype)
        with on_kernels() as launches:
            y, stats = tritonops.conv(x, weight, bias, return_stats=True, **options)
    assert_ran(launches, "persistent")
    assert_close(y, (case.oracle(x.double(), weight.double()).movedim(1, -1) + bias).movedim(-1, 1).relu())
    assert_close(stats, torch.stack(torch.var_mean(y.double().transpose(0, 1).flatten(1), 1, correction=0)[::-1]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(2, 40))
def test_two_rows_of_a_box_share_the_rows_that_their_taps_read(seed):
    rng = random.Random(seed)
    changes = {"channels": rng.choice([40, 64]), "filters": rng.choice([40, 64]), "epilogue": seed % 3 == 1}

    def suits(case):
        is_adjacent = case.kernel[0] > 2 and case.stride[0] == case.dilation[0] == 1
        return is_adjacent and len(case.kernel) > 1 and math.prod(case.kernel) < 13

    with planned_on_a_small_chip(2, lambda config: config.tile.taps > 1, rng.choice):
        assert_ran(first_case(rng, suits, **changes).check(), "sharing rows")


def test_a_persistent_program_leaves_the_other_channels_of_a_wider_tensor_alone():
    x, weight = (randn(*shape, dtype=torch.float16, channels_last=True) for shape in [(3, 32, 9, 21), (40, 32, 3, 3)])
    wide = torch.ones_like(randn(3, 56, 7, 19, dtype=torch.float16, channels_last=True))
    operands = tritonops.kernels.conv.Operands(x, weight, ((1, 1), (1, 1), (0, 0)), False)
    with planned_on_a_small_chip(2, lambda config: config.programs), on_kernels() as launches:
        layer, target = tritonops.kernels.conv.NormAct(), tritonops.runtime.target_for(x)
        tritonops.kernels.conv.convolve(target, (wide[:, 8:48], None, None), operands, Epilogue(), layer)
    assert_ran(launches, "persistent")
    assert_close(wide[:, 8:48], torch.conv2d(x.double(), weight.double()))
    assert (wide[:, :8] == 1).all() and (wide[:, 48:] == 1).all()


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_a_wgrad_splits_only_its_tail(seed):
    rng = random.Random(seed)
    changes = {"channels": rng.choice([40, 64, 72]), "filters": rng.choice([40, 72]), "groups": rng.choice([1, 2])}
    case = first_case(
        rng, lambda case: math.prod(case.kernel) in (6, 8, 9, 12), epilogue=True, channels_last=True, **changes
    )
    with planned_on_a_small_chip(rng.choice([1, 2]), lambda config: config.whole, rng.choice):
        assert_ran(case.check(), "with a tail")


@pytest.mark.parametrize("seed", seeds(1, 60))
def test_the_wgrad_of_a_stem_by_space_to_depth(seed):
    rng = random.Random(seed)
    changes = {"channels": rng.choice([1, 3, 3, 4, 6]), "filters": rng.choice([24, 64, 70])}
    case = first_case(rng, lambda case: max(case.dilation) == 1 and case.kernel[-1] > case.stride[-1], **changes)
    with planned_on_a_small_chip(3, lambda config: config.box, rng.choice):
        assert_ran(case.check(), "space to depth")


def test_the_stem_of_resnet_takes_four_taps_of_one_tile():
    case = Case(2, 1, 3, 64, (13, 14), (7, 7), (2, 2), ((3, 3),) * 2, (1, 1), None, torch.float16, False)
    with planned_on_a_small_chip(3, lambda config: config.tile.dots == 4):
        assert_ran(case.check(), "conv_wgrad_tma several taps")


@pytest.mark.parametrize("bias", [False, True])
def test_a_dgrad_whose_dact_reads_nothing_is_not_stored_by_tma(bias):
    def ours(x, first, second, *biases):
        return block(block(x, ConvLayer(first, *biases, padding=1), defer_backward=True), ConvLayer(second, padding=1))

    def oracle(x, first, second, *biases):
        return torch.conv2d(torch.conv2d(x, first, *biases, padding=1), second, padding=1)

    x, *weights = (randn(*shape, channels_last=True) for shape in [(3, 40, 9, 20), (40, 40, 3, 3), (40, 40, 3, 3)])
    inputs = [each.half() for each in (x, *(weight / 20 for weight in weights), *[randn(40)] * bias)]
    with planned_on_a_small_chip(2, lambda config: config.programs):
        assert_ran(check(ours, oracle, *inputs), "fprop, persistent")
