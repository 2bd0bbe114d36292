"""The planner's estimate of time, against published figures."""

import pytest
import torch

import tritonops
from benchmarks.shapes import PASSES, load_rows
from tritonops.kernels.gemm import tiling, time_model
from tritonops.kernels.gemm.tiling import Arithmetic, GemmConfig, GemmTile, Work
from tritonops.offline import gates
from tritonops.runtime.targets import TARGETS

H100 = TARGETS["sm_90"]


@pytest.mark.parametrize(("k", "teraflops"), [(16384, 674), (1024, 554), (512, 492)])
def test_the_model_is_near_the_matmuls_of_tritons_tutorial(k, teraflops):
    """The middle figure was not used in the fit."""
    config, arithmetic = (
        GemmConfig(GemmTile(128, 256, 64, 8), 64 * 32, k // 64, ()),
        Arithmetic(H100, torch.half, "", True),
    )
    cycles = time_model.gemm_cycles(arithmetic, config, Work(2 * (2 * 8192 * k + 8192**2), 8192**2), together=1)
    estimate = 2 * 8192**2 * k / (cycles / time_model.RATES.clock) / 1e12
    assert estimate == pytest.approx(teraflops, rel=0.06)


def test_no_convolution_multiplies_faster_than_that_matmul():
    for row in load_rows():
        for which in PASSES:
            with tritonops.dry_run("sm_90", compile=False) as launches:
                row.prepare(tritonops, which, row.tensors(torch.bfloat16, channels_last=True))()
            for plan in (launch._plan for launch in launches):
                assert plan.issued_flops / time_model.estimated_seconds(plan, H100) < 1.02 * 674e12, (row.name, which)


def test_no_estimate_of_a_dense_layer_lies_below_its_floor_or_far_above():
    for row in load_rows("resnet50"):
        for which in PASSES:
            with tritonops.dry_run("sm_90", compile=False):
                run = row.prepare(tritonops, which, row.tensors(torch.bfloat16, channels_last=True))
                with tritonops.record() as launches:
                    run()
            floor = max(gates.floor_seconds(launch.flops, launch.bytes) for launch in launches)
            assert 0.95 < sum(time_model.estimated_seconds(launch._plan, H100) for launch in launches) / floor < 4


def test_the_planner_ranks_by_the_estimate_alone(monkeypatch):
    def chosen(**rates):
        monkeypatch.setattr(time_model, "RATES", time_model.Rates(**rates))
        narrow, wasteful = (
            GemmConfig(GemmTile(64, 256, 64), 3000, 27, ()),
            GemmConfig(GemmTile(128, 256, 64, 8), 2000, 27, ()),
        )
        return tiling.choose(Arithmetic(H100, torch.half, "", True), [narrow, wasteful], Work(0, 1)).tile.m

    assert (chosen(), chosen(l2_bytes=200, shared_bytes=1000)) == (128, 64)
