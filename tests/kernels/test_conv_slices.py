"""A slice of channels, such as a `chunk` or the gradient of a `cat`, is read where it lies."""

import contextlib
import dataclasses
import random

import pytest
import torch

import tritonops
from tests.harness import check, randn
from tests.kernels.conv_cases import Case, planned_as_large, random_case
from tritonops.offline import gates


def on_slices(convolve, start=8, spare=16):
    """x is cut from a wider tensor, and so is dy."""

    def function(wide, weight):
        y = convolve(wide[:, start : wide.shape[1] - spare + start], weight)
        return torch.cat([y.movedim(1, -1), y.movedim(1, -1)[..., :8].detach()], -1).movedim(-1, 1)

    return function


def check_on_slices(case, start=8, spare=16):
    x, weight = case.tensors()
    wide = randn(len(x), x.shape[1] + spare, *x.shape[2:], dtype=x.dtype, channels_last=True)
    sides = (on_slices(convolve, start, spare) for convolve in (case.ours, case.oracle))
    return [launch.name for launch in check(*sides, wide, weight, target=case.target)]


def by_tma(choices):
    return next(choice for choice in choices if choice.box)


@pytest.mark.parametrize("form", ["pointers", "tma"])
@pytest.mark.parametrize(("groups", "stride", "extras"), [(1, 2, None), (2, 1, (0, 0))])
def test_no_pass_repacks(form, groups, stride, extras):
    case = Case(2, groups, 32 if groups > 1 else 40, 64, (6, 7), (3, 3), (stride,) * 2, ((1, 1),) * 2, (1, 1), extras)
    with planned_as_large(by_tma) if form == "tma" else contextlib.nullcontext():
        names = check_on_slices(case)
    assert {f"conv_implicit_gemm_{form}", f"conv_wgrad_{form}"} <= set(names) and "repack_kernel" not in names


@pytest.mark.parametrize(("start", "spare"), [(1, 16), (8, 12)])
def test_an_unaligned_slice_is_repacked(start, spare):
    assert "repack_kernel" in check_on_slices(Case(2, 1, 16, 16, (5,), (3,), (1,), ((1, 1),), (1,)), start, spare)


@pytest.mark.slow
@pytest.mark.sampled(one_in=8)
@pytest.mark.parametrize("seed", range(120))
def test_random_convolutions_of_slices(seed):
    rng = random.Random(seed)
    widths = {"channels": rng.choice([8, 16, 24, 32, 72]), "filters": rng.choice([3, 8, 16, 32, 40])}
    case = random_case(rng)
    case = dataclasses.replace(case, **widths, groups=min(case.groups, 4), channels_last=True)
    with planned_as_large(rng.choice) if seed % 4 else contextlib.nullcontext():
        check_on_slices(case)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [16, 64])
def test_the_gates_hold(channels):
    wide = torch.empty(16, 80, 80, 2 * channels, dtype=torch.bfloat16).movedim(-1, 1).requires_grad_()
    weight = torch.empty(channels, 3, 3, channels, dtype=torch.bfloat16).movedim(-1, 1).requires_grad_()
    with tritonops.dry_run("sm_90") as launches:
        tritonops.conv2d(wide[:, channels:], weight, padding=1).backward(wide.detach()[:, :channels])
    gemms = [launch for launch in launches if launch._plan.issued_flops]
    assert len(gemms) == 3 and "repack_kernel" not in [launch.name for launch in launches]
    for gate in (gates.no_spills, gates.no_race, gates.fed_asynchronously, gates.overlapped):
        assert all(map(gate, gemms)), gate
