"""All three passes against a brute-force float64 oracle, under the sanitizer."""

import contextlib
import dataclasses
import math
import random
from unittest import mock

import pytest
import torch

import tritonops
from benchmarks.shapes import PASSES, load_rows
from tests.harness import DEVICE, assert_close, on_kernels, randn
from tests.kernels.conv_cases import Case, forget_plans, planned_as_large, random_case
from tritonops.kernels.conv import implicit_gemm_tma_plan, space_to_depth
from tritonops.kernels.conv.depth_to_space import PixelPairs
from tritonops.kernels.conv.space_to_depth import Bordered
from tritonops.kernels.gemm import launches as gemm_launches
from tritonops.kernels.gemm import matmul_plan, tiling
from tritonops.offline import gates
from tritonops.runtime.targets import TARGETS, Target


@pytest.mark.parametrize("seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 100))])
def test_random_convolutions(seed):
    rng = random.Random(seed)
    case = random_case(rng)

    def pick(choices):
        return rng.choice([choice for choice in choices if choice.box is not None] or choices)

    with planned_as_large(pick) if seed % 4 else contextlib.nullcontext():
        launches = case.check()
    for launch in launches:  # the gate for waste trusts this figure
        assert DEVICE == "cuda" or launch._plan.issued_flops == 2 * launch._traffic.multiply_adds

    inputs = [tensor.cpu().double().requires_grad_() for tensor in case.tensors()]
    on_pytorch, expected = case.ours(*inputs), case.oracle(*inputs)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        (on_pytorch, *torch.autograd.grad(on_pytorch, inputs, grad)),
        (expected, *torch.autograd.grad(expected, inputs, grad)),
    )


def forms(launches):
    """The variant and tile of each launch that multiplies."""
    sizes = ("BLOCK_M", "BLOCK_N", "BLOCK_K", "TAPS", "num_warps")
    return {(run.name, run._plan.variant, *map(run._plan.arguments.get, sizes)) for run in launches if run.flops}


def planned(row, target):
    """What the row gets at its full size: its forms, and the model's choices in the order that they were made."""
    chosen, choose, tensors = [], tiling.choose, row.tensors(torch.bfloat16, channels_last=True)
    x, weight = (tensor.requires_grad_() for tensor in tensors[:2])
    forget_plans()
    with (
        mock.patch.object(tiling, "choose", lambda *args: chosen.append(choose(*args)) or chosen[-1]),
        tritonops.dry_run(target, compile=False) as launches,
    ):
        row.convolve(tritonops, x, weight).backward(tensors[2])
    return forms(launches), chosen


def check_with_the_plans_of(row, case):
    """Run a small `case` on the variants and tiles that `row` gets."""
    wanted, chosen = planned(row, case.target)

    def pick(choices):
        model = chosen.pop(0)
        same = [each for each in choices if each.tile == model.tile and (each.box is None) == (model.box is None)]
        same = [each for each in same if bool(each.programs) == bool(model.programs)] or same
        same = [each for each in same if each.box == model.box] or same or choices  # another GPU has other candidates
        whole = same[0].tiles - same[0].tiles * model.tile.dots // math.prod(row.kernel) if model.whole else 0
        return same[0]._replace(splits=min(model.splits, 2), whole=whole)

    def cycles(conv, configs, _):
        """Space-to-depth wins if it did for the row. Its dense problem is the one with a negative dilation."""
        return int((conv.dilation[0] < 0) != any(form[0] == "conv_wgrad_tma" for form in wanted)) if configs else 2

    few = dataclasses.replace(TARGETS[case.target], multiprocessors=1)  # so that a small matmul is persistent too
    is_huge = gates.floor_seconds(row.flops, row.bytes(torch.bfloat16)) > gates.LARGE_SECONDS
    descriptors = any(choice.box is not None for choice in chosen)
    with (
        planned_as_large(pick),
        mock.patch.object(PixelPairs, "of", PixelPairs.of if is_huge else lambda *_: None),
        mock.patch.object(Bordered, "of", Bordered.of if is_huge else lambda _: None),
        mock.patch.object(space_to_depth, "_cycles", cycles),
        mock.patch.object(implicit_gemm_tma_plan, "_half_tiles_fill_a_wave", lambda *_: True),
        mock.patch.dict(TARGETS, {case.target: few}),
        mock.patch.object(matmul_plan, "_WORTH_TMA", 1 if descriptors else 2**62),
    ):
        reached = forms(case.check())
    if DEVICE == "cpu":
        assert {form[:1] + form[2:] for form in wanted} == {form[:1] + form[2:] for form in reached}
        assert {form[1].removesuffix(", persistent") for form in wanted} == {
            form[1].removesuffix(", persistent") for form in reached
        }
        assert not any("persistent" in form[1] for form in wanted) or any("persistent" in form[1] for form in reached)


def as_case(row, target, **changes):
    pads, extras = tuple((pad, pad) for pad in row.padding), (0,) * len(row.size) if row.transposed else None
    geometry = row.size, row.kernel, row.stride, pads, row.dilation, extras
    case = Case(1, row.groups, row.c_in // row.groups, row.c_out // row.groups, *geometry, target=target)
    return dataclasses.replace(case, **changes)


@pytest.mark.sampled(one_in=2)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "target"),
    [(row, "sm_90") for row in load_rows()] + [(row, "sm_80") for row in load_rows("resnet50")],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_variant_and_tile_of_the_benchmark_rows(row, target):
    """Each row shrunk to seeded sizes of a few tiles."""
    rng = random.Random(row.name)
    spare = {1: 40, 2: 12 if row.kernel == (1, 1) else 4, 3: 1}[len(row.size)]
    if row.c_in == 1 and len(row.size) == 2:  # dgrad goes by blocks of pixels, and descriptors need one whole block
        spare = 16
    sizes = []
    for size, k, stride, pad, dilation in zip(row.size, row.kernel, row.stride, row.padding, row.dilation, strict=True):
        least = 1 if row.transposed else max((k - 1) * dilation + 1 - 2 * pad, stride)
        sizes.append(2 * k if k == stride > 2 else min(size, least + spare + rng.randrange(3)))
    groups = row.groups if row.groups <= 96 else 64
    if len(row.size) == 2 and row.kernel[-1] > 7 and groups > 1:  # the width of the image is the depth of the band
        groups, sizes = 2, [5, row.size[1]]
    channels, filters = (
        min(count // row.groups, 512 if max(row.kernel) == 1 else 192) for count in (row.c_in, row.c_out)
    )
    groups = min(groups, 2) if channels > 16 else groups
    dtype = rng.choice([torch.float16, torch.bfloat16])
    changes = {"batch": 2, "groups": groups, "channels": channels, "filters": filters, "sizes": tuple(sizes)}
    check_with_the_plans_of(row, as_case(row, target, dtype=dtype, **changes))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("groups", "channels", "kernel"), [(1, 32, 3), (1, 32, 1), (8, 4, 3), (3, 1, 9), (8, 1, 3)])
def test_large_forms_with_the_whole_epilogue(groups, channels, kernel, channels_last):
    pads = ((kernel // 2,) * 2,) * 2
    case = Case(
        2, groups, channels, channels, (8, 16), (kernel,) * 2, (1, 1), pads, (1, 1), None, torch.float16, channels_last
    )
    case.epilogue = True
    with planned_as_large(lambda choices: choices[0]):
        case.check()
        with on_kernels():
            y, stats = tritonops.conv(*case.tensors(), None, 1, pads, 1, groups, return_stats=True)
    assert_close(stats, torch.stack(torch.var_mean(y.double(), (0, 2, 3), correction=0)[::-1]))


def test_a_long_result_sums_its_splits_four_at_a_time():
    case = Case(1, 1, 176, 176, (3, 44), (3, 3), (1, 1), ((1, 1),) * 2, (1, 1), None, torch.float16)
    with planned_as_large(lambda choices: max(choices, key=lambda choice: choice.tile.area)._replace(splits=2)):
        assert "4 at a time" in {launch._plan.variant for launch in case.check()}


def test_tf32_follows_pytorchs_switch_and_portable_keeps_to_pointers(monkeypatch):
    def precisions_and_names():
        with tritonops.dry_run("sm_90") as launches:
            x = torch.empty(32, 28, 28, 128).movedim(-1, 1)
            tritonops.conv(x, torch.empty(128, 3, 3, 128).movedim(-1, 1), padding=1)
        return [(launch.name, launch._plan.arguments["PRECISION"]) for launch in launches if launch.flops]

    assert precisions_and_names() == [("conv_implicit_gemm_pointers", "ieee")]
    with torch.backends.cudnn.flags(allow_tf32=True):
        assert precisions_and_names() == [("conv_implicit_gemm_tma", "tf32")]
        monkeypatch.setenv("TRITONOPS_PORTABLE", "1")
        assert precisions_and_names() == [("conv_implicit_gemm_pointers", "tf32")]


@pytest.mark.parametrize("groups", [1, 4])
def test_the_tf32_plans_are_right_on_values_that_tf32_holds_exactly(groups):
    case = Case(
        2, groups, 32 // groups, 64 // groups, (7, 6), (3, 2), (2, 1), ((1, 1),) * 2, (1, 1), None, torch.float32
    )
    inputs = [tensor.bfloat16().float().requires_grad_() for tensor in case.tensors()]
    expected = case.oracle(*(tensor.double() for tensor in inputs))
    grad = randn(*expected.shape).bfloat16().float()
    with planned_as_large(lambda choices: choices[0]), torch.backends.cudnn.flags(allow_tf32=True), on_kernels():
        y = case.ours(*inputs)
        actual = (y, *torch.autograd.grad(y, inputs, grad))
    for pair in zip(actual, (expected, *torch.autograd.grad(expected, inputs, grad.double())), strict=True):
        assert_close(*pair)


def test_scratch_is_one_copy_of_each_operand_and_64_mib_of_partial_sums():
    for row in load_rows():
        for which in PASSES:
            with (
                tritonops.dry_run("sm_90", compile=False),
                mock.patch.object(gemm_launches, "scratch", wraps=gemm_launches.scratch) as scratch,
            ):
                run = row.prepare(tritonops, which, row.tensors(torch.bfloat16, channels_last=False))
                scratch.reset_mock()
                run()
            made = [(torch.Size(call.args[1]).numel(), call.args[2]) for call in scratch.call_args_list]
            assert len([size for size, _ in made if size > 1]) <= 3  # beside the flag for NaN
            assert all(4 * size <= 2**26 for size, dtype in made if dtype == torch.float32), (row.name, which)


@pytest.mark.parametrize(
    ("target", "batch", "by_tma"), [("sm_90", 1, True), ("sm_100", 1, False), ("sm_100", 64, True)]
)
def test_blackwell_gets_no_descriptor_of_a_small_tensor_with_gaps(target, batch, by_tma):
    x, weight = (torch.empty(s, dtype=torch.float16).movedim(-1, 1) for s in [(batch, 8, 8, 64), (64, 3, 3, 64)])
    sliced, other = torch.empty(batch * 256, 128, dtype=torch.float16)[:, :64], torch.empty(64, 8192).half()
    with planned_as_large(lambda configs: configs[0]), tritonops.dry_run(target, compile=False) as launches:
        y = tritonops.conv2d(x, weight.requires_grad_(), stride=2)
        y.backward(y)
        tritonops.matmul(sliced, other)
    *convolutions, matmul = [launch for launch in launches if launch.flops]
    assert [launch.name.endswith("tma") for launch in convolutions] == [by_tma] * 2
    assert ("descriptor" in matmul._plan.variant) == by_tma


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_a_card_before_sm_80_is_right_and_does_not_spill(dtype):
    old = Target("sm_75", "cuda", 75, 40, 64 * 1024)
    with mock.patch.dict(TARGETS, sm_75=old):
        Case(2, 1, 16, 72, (5, 6), (3, 3), (1, 1), ((1, 1),) * 2, (1, 1), None, dtype, target="sm_75").check()
    (row,) = load_rows("resnet50.layer2.1.conv2")
    with tritonops.dry_run(old) as launches:
        row.convolve(tritonops, *row.tensors(dtype, channels_last=True)[:2])
    assert gates.no_spills(*launches)


@pytest.mark.parametrize(
    ("sizes", "kernel", "stride", "pads", "splits"),
    [
        ((7, 9), (1, 1), (2, 2), ((0, 0), (0, 0)), 1),
        ((8, 7), (1, 1), (3, 2), ((2, 0), (1, 1)), 2),
        ((5, 9), (3, 1), (1, 2), ((1, 1), (3, 0)), 1),
    ],
)
def test_the_one_program_with_a_tap_writes_every_phase(sizes, kernel, stride, pads, splits):
    dgrad = Case(2, 1, 24, 128, sizes, kernel, stride, pads, (1, 1), None, torch.float16)
    transposed = dataclasses.replace(dgrad, channels=128, filters=24, extras=(0, 1), epilogue=True)
    with planned_as_large(lambda configs: configs[0]._replace(splits=splits)):
        launches = dgrad.check() + transposed.check()
        with on_kernels():
            options = {"stride": stride, "padding": pads, "return_stats": True}
            y, stats = tritonops.conv_transpose(*transposed.tensors(), randn(24, dtype=torch.float16), **options)
    assert_close(stats, torch.stack(torch.var_mean(y.double(), (0, 2, 3), correction=0)[::-1]))
    assert DEVICE == "cuda" or sum("all phases" in launch._plan.variant for launch in launches) == 2


def test_a_strided_pointwise_dgrad_has_one_program_for_each_tile_of_useful_results():
    (row,) = load_rows("resnet50.layer2.0.downsample")
    with tritonops.dry_run("sm_90", compile=False) as launches:
        row.prepare(tritonops, "dgrad", row.tensors(torch.bfloat16, channels_last=True))()
    tile = launches[-1]._plan.arguments["BLOCK_M"] * launches[-1]._plan.arguments["BLOCK_N"]
    assert launches[-1].grid == (128 * 28 * 28 * 256 // tile, 1)
