"""`make gpu`, without a GPU."""

import contextlib
import dataclasses
import os
import subprocess
import sys

import pytest
import torch
from torch.utils import _pytree as pytree

import tritonops
from benchmarks import gpu, launches
from benchmarks.stages import Stage, stages_for
from benchmarks.suites import SUITES, headline
from tests.fusion.support import Net, conv, conv_norm_relu
from tests.harness import DEVICE, on_kernels, randn
from tests.replay.test_cuda_graphs import replays  # noqa: F401
from tritonops.autograd import batch_normalization
from tritonops.bench import measuring
from tritonops.bench.cases import Workload
from tritonops.bench.machine import TIMED, Machine
from tritonops.offline import interpreter
from tritonops.runtime.targets import TARGETS

# Every process of a rehearsal finds this as its sitecustomize.
WRONG_WGRAD = """
import sys

if "benchmarks.launches" in sys.orig_argv or "forkserver" in sys.orig_argv[-1]:
    from tritonops.offline import interpreter

    def wrong(plan, operands, *rest, right=interpreter.run_interpreted):
        traffic = right(plan, operands, *rest)
        if "wgrad" in plan.kernel.__name__:
            operands[0].mul_(1.5)
        return traffic

    interpreter.run_interpreted = wrong
"""


def stage(name, code="", **options):
    return Stage(name, ["-c", f"import os, time; print('in {name}'); {code}"], **options)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "_MARGIN", 0)

    def run_stages(stages, seconds=100):
        passed = gpu.run_stages(stages, tmp_path, seconds, "a card")
        return passed, " ".join(capsys.readouterr().out.split())

    return run_stages


@pytest.mark.slow
def test_a_crash_a_signal_or_a_hang_loses_one_stage_and_the_rest_are_named(run, tmp_path):
    stages = [stage("crash", "os._exit(3)"), stage("signal", "os.kill(os.getpid(), 9)"), stage("fine")]
    passed, output = run([*stages, stage("hang", "time.sleep(600)"), stage("late")], seconds=3)
    assert not passed and output.endswith("error: failed: crash error: failed: signal")
    assert all(line in output for line in ("FAILED crash", "passed fine", "not reached hang (the time ran out"))
    assert "FAILED signal (killed by SIGKILL" in output and "not reached late (no time was left)" in output
    assert "make gpu STAGES='hang late'" in output and "in fine" in (tmp_path / "gpu.log").read_text()


def test_stages_are_taken_by_name(monkeypatch, capsys):
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: b'["a card", "versions", 0, 1]')
    monkeypatch.setattr(gpu, "run_stages", lambda stages, *_: print(*(each.name for each in stages)) or True)
    assert gpu.main(["tuned", "doctor"]) == 0 and capsys.readouterr().out == "tuned doctor\n"
    with pytest.raises(SystemExit):
        gpu.main(["docter"])
    assert "no stage is named 'docter': launches, resnet50" in capsys.readouterr().err


@pytest.mark.parametrize("is_essential", [False, True])
def test_only_an_essential_stage_must_be_reached(run, is_essential):
    told = Stage("told", ["-c", "import sys; print('The time is up', sys.argv[1:])", "--seconds"])
    lacking = stage("lacking", needs=("pytest", "no_such_package"))
    passed, output = run([each._replace(is_essential=is_essential) for each in (told, lacking)], seconds=50.4)
    assert passed != is_essential and ("error: essential, and not reached: told" in output) == is_essential
    assert "['--seconds', '50']" in output and "not reached lacking (it needs no_such_package)" in output


def test_the_stages_name_what_exists(tmp_path):
    stages = stages_for(tmp_path, 16, full=True)
    paths = [argument for each in stages for argument in each.arguments if argument.startswith("tests")]
    assert paths and all((gpu.ROOT / path).exists() for path in paths)
    named = {argument for each in stages if each.arguments[1] == "benchmarks" for argument in each.arguments[2:]}
    assert headline().keys() < named and len({each.name for each in stages}) == len(stages)
    assert {each.arguments[2] for each in stages if each.arguments[1] == "benchmarks"} <= {*headline(), *SUITES, "all"}
    assert [each.is_essential for each in stages[:3]] == [True, True, False]
    assert {(case.name, case.dtype, case.layout) for case in headline()[stages[2].name]} == {
        ("ResNet-50 under autocast", "fp16", "channels-last")
    }


@pytest.mark.parametrize("trouble, said", [(None, None), ("wrong", "convolution_wgrad of"), ("race", "a race: repeat")])
def test_the_check_of_each_launch_names_a_wrong_kernel_and_a_race(trouble, said, monkeypatch):
    right, calls = interpreter.run_interpreted, []

    def planted(plan, operands, *rest):
        traffic = right(plan, operands, *rest)
        if "wgrad" in plan.kernel.__name__:
            calls.append(plan)
            if trouble == "wrong" or (trouble == "race" and len(calls) == 3):
                operands[0].as_strided((1,), (1,)).add_(100)
        return traffic

    monkeypatch.setattr(interpreter, "run_interpreted", planted)
    model = tritonops.nn.ConvNormAct(4, 8).bfloat16()
    with tritonops.interpret():
        faults = launches.faults_of(Workload(model, None, [torch.randn(2, 4, 6, 6).bfloat16()], []), repeats=2)
    assert [fault[: len(said)] for fault in faults] == [said] if trouble else not faults
    assert trouble != "race" or "from the gradient of conv.weight on" in faults[0]


@pytest.mark.parametrize("trouble", [None, "rounding", "mask", "generated"])
def test_it_checks_a_relus_mask_by_its_result_and_a_generated_kernel(trouble, monkeypatch):
    right, norm = interpreter.run_interpreted, batch_normalization.ops._BatchNormAndUpdateOp

    def planted(plan, operands, *rest):
        traffic = right(plan, operands, *rest)
        for operand in filter(torch.is_tensor, pytree.tree_leaves(operands)):
            if trouble == "mask" and operand.dtype == torch.uint8 and plan.kernel.__name__ == "batch_norm_kernel":
                operand.view(-1)[0] ^= 1
            elif trouble == "generated" and "sin" in plan.kernel.__name__:
                operand.mul_(1.1)
        return traffic

    def rounded_otherwise(op, reference=norm.reference):
        results = reference(op)
        op.relu_mask.view(-1)[0] ^= 1
        return results

    monkeypatch.setattr(interpreter, "run_interpreted", planted)
    monkeypatch.setattr(norm, "reference", rounded_otherwise if trouble == "rounding" else norm.reference)
    model = Net(lambda m, x: m.last((m.norm(m.conv(x)) + x).relu()).sin() * 2, conv=conv(8, bias=False), last=conv(8))
    model.norm = torch.nn.BatchNorm2d(8)
    x = torch.randn(2, 6, 6, 8).bfloat16().movedim(-1, 1)
    with tritonops.interpret():
        faults = " ".join(launches.faults_of(Workload(tritonops.optimize(model.bfloat16()), None, [x], []), 0))
    said = {"mask": "1 bits of the ReLU's mask disagree", "generated": "fused of"}.get(trouble)
    assert said in faults if said else not faults


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_a_row_with_cuda_graphs_needs_a_capture(cuda_graphs, replays):  # noqa: F811
    model = tritonops.optimize(conv_norm_relu().to(DEVICE), cuda_graphs=cuda_graphs)
    machine = Machine(TIMED, dataclasses.replace(TARGETS["sm_90"], card="a card"), {})
    failure = contextlib.nullcontext() if cuda_graphs else pytest.raises(tritonops.ArgumentError, match="no graph was")
    with on_kernels(target=None, sanitize=False), failure:
        measuring._capture(model, Workload(model, None, [randn(2, 4, 6, 6)], []), machine)
    assert bool(replays) == cuda_graphs


def rehearse(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", "launches", "resnet50", "--rehearse", *arguments]
    environment = os.environ | {"OUT": str(folder), "PYTHONPATH": f"{folder}{os.pathsep}{gpu.ROOT}"}
    done = subprocess.run(command, cwd=gpu.ROOT, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout.partition("== Summary")[2] or done.stdout + done.stderr


@pytest.mark.slow
def test_a_rehearsal_with_a_wrong_kernel_fails_and_names_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_WGRAD)
    code, summary = rehearse(tmp_path)
    assert code == 1 and "error: failed: launches" in summary
    assert "FAILED convolution_wgrad of" in summary and "training bf16 channels-last: wrong values" in summary


@pytest.mark.slow
def test_a_rehearsal_with_too_little_time_fails_and_one_with_enough_passes(tmp_path):
    code, summary = rehearse(tmp_path, "--seconds", "5")
    assert code == 1 and summary.count("error: essential, and not reached") == 2 and "no time was left" in summary
    code, summary = rehearse(tmp_path)
    assert code == 0 and summary.count("\npassed") == 2, summary
