"""`python -m benchmarks`, without a GPU."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

import tritonops
from benchmarks import gpu
from benchmarks.__main__ import main
from benchmarks.shapes import load_rows
from benchmarks.suites import SUITES, headline
from tritonops.bench import runner
from tritonops.bench.cases import Case, Workload
from tritonops.bench.results import Results, key_of
from tritonops.kernels import pooling


@pytest.fixture
def benchmarks(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OUT", str(tmp_path))

    def command(line):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), "--jobs", "0"])
        (file,) = tmp_path.glob("*.json")
        return stop.value.code, "".join(capsys.readouterr()), json.loads(file.read_text())

    return command


@triton.jit
def lazy_pool_kernel(y, x, argmax, COUNT: tl.constexpr):
    """Takes the first elements of x, and not the maxima."""
    tl.store(y + tl.arange(0, COUNT), tl.load(x + tl.arange(0, COUNT)))


def test_a_planted_wrong_kernel_fails_its_row_and_is_not_timed(benchmarks, monkeypatch):
    plan_for = pooling._forward_plan

    def planted(target, reduction, window, y, *rest):
        plan = plan_for(target, reduction, window, y, *rest)
        wrong = dataclasses.replace(plan, kernel=lazy_pool_kernel, grid=(1,), arguments={"COUNT": y.numel})
        return wrong if reduction.kind == "max" and len(y.shape) == 4 else plan

    monkeypatch.setattr(pooling, "_forward_plan", planted)
    code, output, results = benchmarks("--rehearse pooling --match forward --layout channels-last")
    wrong, *others = results["rows"]
    assert code == 1 and "FAILED max_pool2d" in output
    assert "wrong values" in wrong["failure"] and not wrong["times"]
    assert len(others) == 4 and all(row["times"].keys() == {"tritonops", "eager"} for row in others)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the rows are timed")
def test_without_a_gpu_rows_are_counted_and_an_unknown_suite_gets_a_line(benchmarks):
    code, output, results = benchmarks("convolutions matmul --match 4096 --dtype bf16 --no-gates")
    assert code == 1 and "unknown suite 'convolutions'" in output and "NOT TIMED" in output
    forward, both = results["rows"]
    assert (results["format"], results["machine"]["kind"]) == (1, "not timed") and "times" not in forward
    assert (forward["flops"], forward["bytes"], both["launches"]) == (2 * 4096**3, 6 * 4096**2, 3)
    assert forward["floor"] == pytest.approx(172.2, abs=0.1)


def test_bad_rows_leave_the_others_and_resuming_repeats_only_them(tmp_path, capsys):
    toy = dataclasses.replace(load_rows("resnet50.conv1")[0], batch=1, size=(8, 8))
    rows = toy, dataclasses.replace(toy, name="impossible", padding=(0, 0), size=(3, 3))
    rows += (dataclasses.replace(toy, name="vast", size=(2**24, 2**24)),)
    cases = [row.case("fprop", "fp32", "channels-last") for row in rows[::-1]]
    options = runner.Options(tmp_path / "results.json", rehearse=True, resume=True, jobs=0)
    runner.run([cases], options)
    vast, impossible, good = Results.read(options.out).rows.values()
    assert vast["failure"] == "out of memory" and "leaves no result" in impossible["failure"] and "failure" not in good
    capsys.readouterr()
    assert list(runner.run([cases], options).rows.values())[2] == good
    assert "[2/2]" in capsys.readouterr().err


@pytest.mark.parametrize("is_stale", [False, True])
def test_cuda_graphs_are_timed_only_if_their_values_are_right(is_stale):
    first = []

    def graphed(x):
        first.append(x)
        return tritonops.relu(first[0] if is_stale else x)

    def build(make):
        return Workload(tritonops.relu, torch.relu, [make.noise(4, 8)], graphed=graphed)

    case = Case("suite", "relu", "forward", "fp32", "", build, rivals=("eager", "CUDA graphs"))
    (row,) = runner.run([[case]], runner.Options(rehearse=True, jobs=0)).rows.values()
    assert ("CUDA graphs" in row["times"]) != is_stale == ("CUDA graphs: wrong values" in row.get("failure", ""))


def test_rows_have_names_of_their_own_and_the_headline_has_every_suite():
    assert (len(load_rows()), len(load_rows("resnet50"))) == (50, 13)
    keys = [key_of(case.label) for suite in SUITES.values() for case in suite(False)]
    assert len(set(keys)) == len(keys) and sum(key[0] == "convolution" for key in keys) == 50 * 3 * 2 * 3
    chosen = {key_of(case.label) for wave in headline().values() for case in wave}
    assert chosen < set(keys) and {key[0] for key in chosen} == set(SUITES)


@pytest.mark.slow
def test_the_rehearsal(tmp_path):
    file = tmp_path / "rehearsal.json"
    command = [sys.executable, "-m", "benchmarks", "--rehearse", "--out", file, "--jobs", "2"]
    done = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    assert "REHEARSAL, NOT A RESULT" in done.stdout and "Compiling ahead has stopped" not in done.stderr
    rows = Results.read(file).rows.values()
    assert {row["suite"] for row in rows} == set(SUITES) and file.with_suffix(".png").exists()
    assert {rival for row in rows for rival in row["times"]} == {
        "tritonops",
        "eager",
        "torch.compile",
        "CUDA graphs",
        "tuned",
    }
