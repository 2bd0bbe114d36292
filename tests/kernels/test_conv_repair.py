"""In the forms that insert zeros, a NaN or an infinity reaches only the results that read it."""

import copy
import dataclasses
import math

import pytest
import torch
from torch import nn

import tritonops
from benchmarks.gates import failures, hazard_verdicts
from benchmarks.shapes import load_rows
from tests.harness import DEVICE, IS_HOPPER, assert_close, on_kernels, randn
from tests.kernels.conv_cases import Case, planned_as_large
from tests.kernels.fused_forms import FORMS, compile_form
from tritonops.offline import gates

pytestmark = pytest.mark.skipif(not IS_HOPPER, reason="other cards choose other forms for these shapes")

PLAIN = (3, 3), (1, 1), ((1, 1),) * 2, (1, 1)
CASES = {
    "packed groups": Case(2, 8, 4, 4, (5, 6), *PLAIN, epilogue=True),
    "pairs of pixels": Case(1, 1, 32, 32, (4, 6), *PLAIN, dtype=torch.float16),
    "few filters": Case(1, 1, 32, 3, (7, 9), *PLAIN, epilogue=True),
    "a stem": Case(1, 1, 3, 32, (12, 11), (5, 5), (2, 2), ((2, 2),) * 2, (1, 1), channels_last=False),
    "bands": Case(1, 3, 1, 1, (4, 24), (3, 9), (1, 1), ((1, 1), (4, 4)), (1, 1)),
    "strided groups": Case(1, 4, 2, 6, (9, 8), (3, 2), (2, 3), ((2, 0), (1, 1)), (2, 1), dtype=torch.float32),
    "transposed groups": Case(2, 4, 4, 2, (9,), (4,), (2,), ((1, 1),), (1,), (1,), torch.float64),
    "groups in 3-D": Case(1, 2, 8, 8, (4, 4, 5), (2, 3, 3), (1,) * 3, ((1, 1),) * 3, (1,) * 3, target="sm_80"),
}


def spoiled(tensor):
    """With a NaN at the start, and an infinity at the end."""
    tensor[(0,) * tensor.ndim], tensor[(-1,) * tensor.ndim] = math.nan, math.inf
    return tensor


def quick(names, count):
    return [*list(names)[:count], *(pytest.param(name, marks=pytest.mark.slow) for name in list(names)[count:])]


@pytest.mark.parametrize("splits", quick([1, 2], 1))
@pytest.mark.parametrize("name", quick(CASES, 3))
def test_fprop_and_dgrad(name, splits):
    case = CASES[name]
    x, weight = case.tensors()
    shape = case.oracle(x, weight).shape
    rest = [randn(shape[1], dtype=case.dtype), randn(*shape, dtype=case.dtype)] * case.epilogue
    x, dy = spoiled(x).requires_grad_(), spoiled(randn(*shape, dtype=case.dtype, channels_last=True))
    exact = [tensor.detach().cpu().double() for tensor in (x, weight, *rest)]
    expected = case.oracle(exact[0].requires_grad_(), *exact[1:])
    with planned_as_large(lambda configs: configs[0]._replace(splits=splits)), on_kernels(case.target) as launches:
        y = case.ours(x, weight, *rest)
        (dx,) = torch.autograd.grad(y, x, dy)
    assert "conv_repair" in {launch.name for launch in launches}
    assert_close(y, expected)
    assert_close(dx, *torch.autograd.grad(expected, exact[0], dy.cpu().double()))


@pytest.mark.slow
def test_pixels_that_no_window_reads_do_not_reach_the_weights_gradient():
    case = Case(2, 1, 64, 64, (8, 8), (3, 3), (2, 2), ((0, 0),) * 2, (1, 1), dtype=torch.float16)
    x, weight = case.tensors()
    x[..., -1] = x[..., -1, :] = math.nan
    exact = weight.detach().cpu().double().requires_grad_()
    with planned_as_large(lambda configs: next(each for each in configs if each.box)), on_kernels() as launches:
        (actual,) = torch.autograd.grad(case.ours(x, weight.requires_grad_()).sum(), weight)
    assert "conv_wgrad_tma" in {launch.name for launch in launches} and actual.isfinite().all()
    assert_close(actual, *torch.autograd.grad(case.oracle(x.cpu().double(), exact).sum(), exact))


@pytest.mark.skipif(DEVICE == "cuda", reason="only the sanitizer counts accesses")
def test_without_a_nan_it_reads_only_the_flag():
    with planned_as_large(lambda configs: configs[0]), on_kernels() as launches:
        CASES["packed groups"].ours(*CASES["packed groups"].tensors())
    assert launches[-1].name == "conv_repair" and not launches[-1]._traffic.stored
    assert launches[-1]._traffic.loaded == 4 * launches[-1].grid[0]


def test_the_statistics_of_other_groups_stay_finite():
    case = dataclasses.replace(CASES["packed groups"], dtype=torch.float32, sizes=(13, 11))
    x, weight = case.tensors()
    with planned_as_large(lambda configs: configs[0]), on_kernels():
        y, stats = tritonops.conv(spoiled(x), weight, padding=1, groups=8, return_stats=True)
    assert_close(stats[:, 4:-4], torch.stack(torch.var_mean(y.double(), (0, 2, 3), correction=0)[::-1])[:, 4:-4])


@pytest.mark.slow
@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm2d(32), lambda: nn.GroupNorm(8, 32), nn.Identity])
def test_the_sums_of_a_fused_step_are_made_again(norm):
    def grouped():
        return nn.Conv2d(32, 32, 3, padding=1, groups=8)

    exact = nn.Sequential(grouped(), norm(), nn.SiLU(), grouped()).double()
    ours = tritonops.optimize(copy.deepcopy(exact).to(DEVICE, torch.float32))
    x, dy = (randn(2, 32, 16, 16, channels_last=True) for _ in range(2))
    x[0, 0, 3, 3] = dy[1, -1, 5, 5] = math.nan
    (expected := exact(x.cpu().double())).backward(dy.cpu().double())
    with planned_as_large(lambda configs: configs[0]), on_kernels():
        (y := ours(x)).backward(dy)
    assert_close(y, expected)
    for actual, wanted in zip(ours.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(actual.grad[4:-4].cpu().double(), wanted.grad[4:-4], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("form", ["residual", "statistics"])
def test_the_flag_compiles_where_the_accumulator_is_in_tensor_memory(form):
    launches = compile_form(*load_rows("resnext50_32x4d.layer3"), form, "sm_100")
    assert "conv_repair" in {launch.name for launch in launches} and all(map(gates.builds, launches))
    assert any("tcgen05.ld" in launch.kernel.asm["ptx"] for launch in launches)


@pytest.mark.sampled(one_in=4)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [("resnext50_32x4d.layer1", form) for form in FORMS]
    + [("mlperf_unet3d.32", form) for form in FORMS if form != "dact"],  # which spills without the flag too
)
def test_the_flag_and_the_repair_pass_the_gates_with_every_epilogue(name, form):
    launches = compile_form(load_rows(name)[0], form)
    assert "conv_repair" in {launch.name for launch in launches}
    assert not [launch.name for launch in launches if not (gates.builds(launch) and gates.no_spills(launch))]
    assert not failures(hazard_verdicts(launches))
