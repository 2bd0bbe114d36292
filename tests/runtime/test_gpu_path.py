"""The lines that only a GPU runs, against mocks; and a Triton that we have not tested."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonops
from tests.autograd.ops import OPS
from tests.harness import DEVICE
from tritonops.kernels.gemm.launches import TmaDescriptor
from tritonops.offline import compiler
from tritonops.replay.tape import Recorder, as_program
from tritonops.runtime import Plan, launching, relaunching, targets

FAMILIES = ["conv2d depthwise", "conv with a border", "max_pool2d", "group_norm", "dropout"]


@pytest.mark.skipif(DEVICE == "cuda", reason="the real driver serves every other test")
@pytest.mark.parametrize(
    "rows", [pytest.param(FAMILIES, marks=pytest.mark.slow), pytest.param(list(OPS), marks=pytest.mark.exhaustive)]
)
def test_tritons_launchers_hand_the_driver_what_each_kernel_declares(rows, tmp_path):
    command = [sys.executable, "-m", "tests.runtime.mock_launches", tmp_path, *rows]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "conv_implicit_gemm_tma" in done.stdout and "conv_wgrad_tma" in done.stdout


def test_a_launch_moves_to_its_tensors_device_and_back(monkeypatch):
    current, seen = [0], []
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: current.__setitem__(0, device))

    def exchange(device):
        previous, current[0] = current[0], device
        return previous

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(launching, "_thread", SimpleNamespace())
    plan = Plan({(1,): lambda **_: seen.append(current[0])}, (1,), {}, bytes=0)
    for device in (1, 0, 1):
        launching._launch_on_gpu(device, plan, ())
        assert current == [0]
    assert seen == [1, 0, 1]


@pytest.mark.parametrize("grid", [(2**31,), (1, 65536), (2**16, 2**15)])
def test_a_grid_that_cannot_be_launched_is_refused(grid):
    with pytest.raises(RuntimeError, match="the grid"):
        Plan(print, grid, {}, bytes=0)


def test_a_gpus_target_comes_from_its_properties(monkeypatch):
    nvidia = {"major": 9, "minor": 0, "shared_memory_per_block_optin": 232448, "multi_processor_count": 132}
    amd = {"gcnArchName": "gfx942:sramecc+:xnack-", "warp_size": 64, "multi_processor_count": 304}
    for name, hip, properties in (("sm_90", None, nvidia), ("gfx942", "7.0", amd)):
        assert all(hasattr(torch._C._CudaDeviceProperties, key) for key in properties)
        monkeypatch.setattr(torch.version, "hip", hip)
        card = SimpleNamespace(name="card", **properties)
        monkeypatch.setattr(torch.cuda, "get_device_properties", mock.Mock(return_value=card))
        expected = vars(targets.TARGETS[name]) | {"card": "card", "device": "cuda:1"}
        assert vars(targets.device_target.__wrapped__(1)) == expected
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET serves CPU tensors"):
        targets.device_target.__wrapped__(0)


@pytest.mark.parametrize("mode", [tritonops.interpret, lambda: tritonops.dry_run("sm_90")])
def test_an_untested_triton_is_named_only_if_its_internals_fail(mode, monkeypatch):
    x = torch.ones(2)
    monkeypatch.setattr(triton, "__version__", "4.0.0+git1234")
    with mode() as launches:
        tritonops.relu(x)
        assert launches
        monkeypatch.delattr("triton.runtime.interpreter._patch_lang")
        monkeypatch.setattr(compiler, "driver", object())
        with pytest.raises(RuntimeError, match=r"Triton 4\.0\.0.* 3\.6 to 3\.9") as error:
            tritonops.relu(x)
        assert isinstance(error.value.__cause__, AttributeError)
        monkeypatch.setattr(triton, "__version__", "3.7.1")
        with pytest.raises(AttributeError):
            tritonops.relu(x)


def test_planning_lists_the_launches_of_a_dry_run_and_compiles_nothing():
    x, weight = torch.empty(2, 8, 9, 9, requires_grad=True), torch.empty(16, 8, 3, 3, requires_grad=True)
    with mock.patch.object(compiler, "compile_for") as compile_for:
        with tritonops.dry_run("sm_90", compile=False) as planned:
            tritonops.conv2d(x, weight).backward(torch.empty(2, 16, 7, 7))
        assert not compile_for.called
        with tritonops.dry_run("sm_90") as compiled:
            tritonops.conv2d(x, weight).backward(torch.empty(2, 16, 7, 7))
    assert planned and all(launch.kernel is None for launch in planned)
    assert [(a.name, a.grid, a.bytes) for a in planned] == [(b.name, b.grid, b.bytes) for b in compiled]


def test_cards_before_sm_80_are_not_supported():
    assert all(target.is_supported for target in targets.TARGETS.values())
    assert not targets.Target("sm_75", "cuda", 75, 40, 64 * 1024).is_supported


def test_one_switch_keeps_to_tritons_documented_launch(monkeypatch):
    monkeypatch.setenv("TRITONOPS_PLAIN_LAUNCH", "1")
    assert runpy.run_path(relaunching.__file__)["PLAIN_LAUNCH"]
    monkeypatch.setattr(relaunching, "PLAIN_LAUNCH", True)
    call = mock.Mock(return_value=object())
    plan = Plan({(1,): call}, (1,), {}, bytes=0)
    descriptor = TmaDescriptor([64], [1], [64])
    with mock.patch.object(TensorDescriptor, "__post_init__") as checks:
        for _ in range(2):
            relaunching.launch_kernel(0, plan, (descriptor.over(torch.empty(64)),))
    assert call.call_count == checks.call_count == 2


def test_that_switch_reaches_the_descriptors_of_a_tape(monkeypatch):
    x = torch.empty(2048, 2048, dtype=torch.bfloat16)
    with tritonops.dry_run("sm_90", compile=False):
        with Recorder([x]) as recorder:
            y = tritonops.matmul(*recorder.inputs * 2)
        program = as_program(recorder.tape([recorder.view(y)]), sanitizes=False)
        for is_plain in (False, True):
            monkeypatch.setattr(relaunching, "PLAIN_LAUNCH", is_plain)
            program([x])
            with mock.patch.object(TensorDescriptor, "__post_init__") as checks:
                program([x])
            assert checks.called == is_plain


@pytest.mark.parametrize("version, has_tma", [("3.6.0", False), ("3.7.1", True)])
def test_sm_120_loads_through_pointers_where_triton_would_call_the_driver(version, has_tma, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    assert targets.TARGETS["sm_120"].has_tma == has_tma and targets.TARGETS["sm_100"].has_tma
