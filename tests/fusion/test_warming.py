"""`warm_up`, and the workers that compile for it."""

import copy
import dataclasses
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

import tritonops
from tests.harness import DEVICE
from tritonops.fusion.warming import planned_step
from tritonops.offline import ahead
from tritonops.offline.cuda_autocast import cuda_autocast
from tritonops.runtime import Plan
from tritonops.runtime.targets import TARGETS

H100 = TARGETS["sm_90"]

# It has no main guard, and holds threads and a DataLoader's workers. Its own share of the work waits for the workers'.
SCRIPT = """
import glob, os, threading, time, torch, triton, tritonops
from tritonops.offline import ahead
from tritonops.offline.cuda_autocast import cuda_autocast

def last(job, compile=ahead._Job.compile):
    deadline = time.monotonic() + 200
    while len(glob.glob(os.environ["TRITON_CACHE_DIR"] + "/*/*.cubin")) < 5 and time.monotonic() < deadline:
        time.sleep(0.1)
    print("own")
    return compile(job)

print("started")
ahead._Job.compile, ahead.cores = last, lambda: 3
threading.Thread(target=threading.Event().wait, daemon=True).start()
batches = iter(torch.utils.data.DataLoader(torch.randn(8, 4, 6, 6), batch_size=2, num_workers=1))
layers = torch.nn.Sigmoid(), torch.nn.MaxPool2d(2), torch.nn.Softmax(1)
model, x = tritonops.optimize(torch.nn.Sequential(*layers)), next(batches).requires_grad_()
print(tritonops.warm_up(model, x, target="sm_90"), tritonops.warm_up(model, x, target="sm_90"))
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
with tritonops.dry_run("sm_90"):
    y = model(x)
    y.backward(torch.empty_like(y))
print(set(hits), len(list(batches)))
"""


def network():
    layers = nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(128, 4)
    return nn.Sequential(*layers)


@pytest.mark.slow
def test_a_script_on_a_terminal_gets_a_bar_and_a_step_that_compiles_nothing(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    screen, terminal = pty.openpty()
    settings = {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2]), "TERM": "xterm"}
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | settings) as script:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # once every process has closed the terminal
            while True:
                shown += os.read(screen, 4096)
        assert script.stdout.read().split() == b"started own 6 0 {True} 3".split(), shown
    os.close(screen)
    assert b"compiling 6 kernels" in shown and b"Warning" not in shown


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_planned_step_is_the_real_one_and_changes_nothing(training, autocast):
    def described(launches):
        return [(each.name, each.grid, each._plan.arguments) for each in launches]

    plain, x = network().train(training), torch.randn(2, 8, 6, 6)
    model = tritonops.optimize(copy.deepcopy(plain).to(DEVICE))
    given, generator = x.to(DEVICE, copy=True), torch.get_rng_state()
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        planned = planned_step(model, (given,), {}, training, H100)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0, check_device=False)
    assert all(weight.grad is None for weight in model.parameters()) and torch.equal(generator, torch.get_rng_state())
    with tritonops.dry_run("sm_90", compile=False) as launches, torch.set_grad_enabled(training):
        with cuda_autocast(), torch.autocast("cpu", torch.bfloat16, autocast):
            y = tritonops.optimize(plain)(x)
        if training:
            y.backward(torch.empty_like(y))
    assert launches and described(planned) == described(launches)


def test_planning_for_a_card_inside_tune_times_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path))
    card, layer = dataclasses.replace(H100, card="NVIDIA H100", device="cuda:0"), tritonops.nn.Linear(256, 256).half()
    with tritonops.tune():
        assert planned_step(layer, (torch.empty(256, 256).half(),), {}, False, card)
    assert not list(tmp_path.iterdir())


def test_what_it_cannot_serve_is_said():
    with pytest.warns(UserWarning, match="launches none of our kernels"):
        assert tritonops.warm_up(network(), torch.randn(2, 8, 6, 6), target="sm_90") == 0
    with pytest.raises(tritonops.ArgumentError, match="warm_up: target must be one of sm_80"):
        tritonops.warm_up(network(), target="h100")
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        tritonops.warm_up(tritonops.relu)


@pytest.mark.skipif(DEVICE == "cuda", reason="there is a GPU to compile for")
def test_without_a_gpu_or_a_target_there_is_nothing_to_compile():
    assert tritonops.warm_up(tritonops.optimize(network()), torch.randn(2, 8, 6, 6)) == 0


@triton.jit
def fill_kernel(y, SIZE: tl.constexpr):
    tl.store(y + tl.arange(0, SIZE), 1.0)


def test_a_kernel_that_fails_leaves_the_others(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launches = [(Plan(fill_kernel, (1,), {"SIZE": size}, 0), [torch.empty(8)]) for size in (3, 4, 4)]
    with pytest.warns(UserWarning, match="1 kernels did not compile ahead"):
        assert ahead.compile_ahead(H100, launches) == 1
    assert ahead.compile_ahead(H100, launches[1:]) == 0


def test_this_process_does_the_work_of_workers_that_die(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    launches = [(Plan(fill_kernel, (1,), {"SIZE": 2**power}, 0), [torch.empty(8)]) for power in range(5)]
    assert ahead.compile_ahead(H100, launches, jobs=4) == 5


def test_ranks_with_one_list_start_on_different_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    launches = [(Plan(fill_kernel, (1,), {"SIZE": 2**power}, 0), [torch.empty(8)]) for power in range(6)]
    orders = []
    monkeypatch.setattr(ahead._Job, "compile", lambda job: orders[-1].append(job.key) or True)
    for rank in range(3):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        orders.append([])
        assert ahead.compile_ahead(H100, launches, jobs=1) == 6
    assert len({key for order in orders for key in order[:2]}) == 6 == len(set(orders[2]))


@pytest.mark.parametrize(
    "files, ranks, expected",
    [
        ({}, 1, 64),
        ({"cpu.max": "max 100000"}, 4, 16),
        ({"cpu.max": "750000 100000"}, 2, 4),
        ({"cpu.max": "50000 100000"}, 2, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 1, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 1, 64),
    ],
)
def test_the_share_of_cores_keeps_to_a_containers_quota(files, ranks, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(ahead, "_CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert ahead.cores() == expected
