"""`make gpu`, without a GPU."""

import os
import subprocess
import sys

import pytest
import torch

import tritonops
from benchmarks import gpu, launches
from benchmarks.stages import Stage, stages_for
from benchmarks.suites import SUITES, headline
from tritonops.bench.cases import Workload
from tritonops.offline import interpreter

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

    def run_stages(stages, seconds=100, source="one", **options):
        passed = gpu.run_stages(stages, tmp_path, seconds, {"source": source}, **options)
        return passed, " ".join(capsys.readouterr().out.split())

    return run_stages


def test_a_crash_or_a_hang_loses_one_stage_and_the_next_run_goes_on(run, tmp_path):
    mended = tmp_path / "mended"
    broken = f"os.path.exists({str(mended)!r}) or"
    stages = [stage("crash", f"{broken} os._exit(3)"), stage("fine"), stage("hang", f"{broken} time.sleep(600)")]
    stages.append(stage("late"))
    passed, output = run(stages, seconds=3)
    assert not passed and output.endswith("error: failed: crash")
    assert all(line in output for line in ("FAILED crash", "passed fine", "not reached hang (the time ran out"))
    assert "not reached late (no time was left)" in output and "2 of 4 stages are left" in output
    passed, output = run(stages, seconds=0)
    assert not passed and "FAILED crash (in an earlier run" in output

    mended.touch()
    passed, output = run(stages)
    assert passed and "in fine" not in output and "passed fine (in an earlier run)" in output and "in late" in output
    assert "in fine" in run(stages[1:2], fresh=True)[1] and "in fine" in run(stages[1:2], source="changed")[1]
    assert "in fine" in (tmp_path / "gpu.previous.log").read_text()


@pytest.mark.parametrize("is_essential", [False, True])
def test_only_an_essential_stage_must_be_reached(run, is_essential):
    told = Stage("told", ["-c", "import sys; print('The time is up', sys.argv[1:])", "--seconds"])
    lacking = stage("lacking", needs=("pytest", "no_such_package"))
    passed, output = run([each._replace(is_essential=is_essential) for each in (told, lacking)], seconds=50.4)
    assert passed != is_essential and ("error: essential, and not reached: told" in output) == is_essential
    assert "['--seconds', '50']" in output and "not reached lacking (it needs no_such_package)" in output


def test_the_stages_name_what_exists_and_the_essential_ones_fit_the_time(tmp_path):
    stages = stages_for(tmp_path, 16, full=True)
    paths = [argument for each in stages for argument in each.arguments if argument.startswith("tests")]
    assert paths and all((gpu.ROOT / path).exists() for path in paths)
    named = {argument for each in stages if each.arguments[1] == "benchmarks" for argument in each.arguments[2:]}
    assert headline().keys() < named and len({each.name for each in stages}) == len(stages)
    assert {each.arguments[2] for each in stages if each.arguments[1] == "benchmarks"} <= {*headline(), *SUITES, "all"}
    assert [each.is_essential for each in stages[:3]] == [True, True, False]
    assert sum(each.budget for each in stages[:2]) < gpu._SECONDS / 2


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


@pytest.mark.slow
def test_tests_that_have_passed_are_not_run_again(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import os\ndef test_a(): pass\ndef test_b(): assert os.path.exists('mended')"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "benchmarks.resuming", "--passed=passed.txt", "-n", "1"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(gpu.ROOT)}, "capture_output": True, "text": True}
    for code, ending in ((1, "1 failed, 1 passed in"), (0, "\n1 passed in"), (0, "no tests ran in")):
        done = subprocess.run(command, **options)
        assert done.returncode == code and ending in done.stdout
        (tmp_path / "mended").touch()


def rehearse(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--essential", *arguments]
    environment = os.environ | {"OUT": str(folder), "PYTHONPATH": f"{folder}{os.pathsep}{gpu.ROOT}"}
    done = subprocess.run(command, cwd=gpu.ROOT, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout.partition("== Summary")[2] or done.stdout + done.stderr


@pytest.mark.slow
def test_a_rehearsal_with_a_wrong_kernel_fails_and_names_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WRONG_WGRAD)
    code, summary = rehearse(tmp_path)
    assert code == 1 and "error: failed: ResNet-50, each launch's values" in summary
    assert "FAILED convolution_wgrad of" in summary and "training bf16 channels-last: wrong values" in summary


@pytest.mark.slow
def test_a_rehearsal_with_too_little_time_fails_and_the_next_goes_on(tmp_path):
    code, summary = rehearse(tmp_path, "--seconds", "5")
    assert code == 1 and summary.count("error: essential, and not reached") == 2 and "no time was left" in summary
    code, summary = rehearse(tmp_path)
    assert code == 0 and summary.count("\npassed") == 2, summary
