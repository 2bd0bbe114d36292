import re
from pathlib import Path

import pytest
import torch

import tritonops.kernels
from benchmarks.suites import SUITES
from tritonops.bench import checkup, measuring
from tritonops.kernels.norm import local_response
from tritonops.runtime.targets import TARGETS


def test_it_says_where_it_ran_and_finds_a_kernel_that_writes_nothing(tritonops_command, monkeypatch):
    healthy = tritonops_command("doctor --match 0.6 --jobs 0")
    assert healthy.code == 0 and torch.__version__ in healthy.out
    assert ("in the interpreter, not on a GPU" in healthy.out) != torch.cuda.is_available()
    launch = local_response.launch
    monkeypatch.setattr(
        local_response, "launch", lambda plan, y, *rest: launch(plan, torch.empty_like(y.zero_()), *rest)
    )
    sick = tritonops_command("doctor --match 0.6 --jobs 0")
    assert sick.code == 1 and "FAILED local response over 4, beta 0.6, bf16 channels-last: the error is 1" in sick.out


def test_it_fails_if_it_checked_nothing(tritonops_command):
    done = tritonops_command("doctor --match 0.6 --jobs 0 --seconds 0")
    assert done.code == 1 and "nothing was checked" in done.err


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sm_90", "sm_80"])
def test_the_checks_reach_every_kernel_and_every_variant_and_tile_of_the_benchmarks(name):
    target = TARGETS[name]
    plans = [each._plan for check in checkup.checks_for(target) for each in checkup.planned(check, target)[0]]
    sources = "".join(path.read_text() for path in Path(tritonops.kernels.__file__).parent.rglob("*.py"))
    kernels = set(re.findall(r"@triton.jit.*\ndef (\w+_kernel|conv_\w+)\(", sources))
    wanted = {kernel for kernel in kernels if target.has_tma or not re.search("tma|streaming|^border_", kernel)}
    assert wanted <= {plan.kernel.__name__ for plan in plans}
    reached, needed = set().union(*map(checkup.forms, plans)), set()
    for case in (case for suite in SUITES if suite not in ("networks", "models") for case in SUITES[suite](False)):
        if case.dtype == "bf16" and case.suite != "broadcast":  # whose kernels are generated
            work = case.workload("cpu", values=False)
            needed = needed.union(
                *(checkup.forms(each._plan) for each in measuring.planned(case, work, work.ours, target).ours)
            )
    assert not needed - reached


@pytest.mark.slow
def test_every_check_passes(tritonops_command):
    done = tritonops_command("doctor --jobs 1")
    assert done.code == 0, done.out
