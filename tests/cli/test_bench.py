"""`tritonops bench` and `tune`, and the refusals that they share with `emit`."""

import json
from pathlib import Path

import onnx
import pytest
import torch

import tritonops
from tritonops.cli.models import with_random_inputs
from tritonops.cli.tune import tune_model
from tritonops.kernels import racing
from tritonops.kernels.gemm.tuner import Tuner
from tritonops.runtime.targets import TARGETS

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would be used")


def rows():
    return json.loads(Path("out.json").read_text())["rows"]


def save_linear():
    weight = onnx.numpy_helper.from_array(torch.randn(32, 128).numpy(), "w")
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [64, width]) for name, width in (("x", 32), ("y", 128)))
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], ["z"], name="../product")]
    nodes += [onnx.helper.make_node("Relu", ["z"], ["y"])]  # or the pass would leave it to cuBLAS
    graph = onnx.helper.make_graph(nodes, "linear", [x], [y], [weight])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]), "linear.onnx")


@pytest.mark.parametrize("options", [pytest.param("--dtype fp32", marks=pytest.mark.slow), "--backward"])
def test_a_model_is_checked_and_timed_whole_and_by_block(tritonops_command, options):
    done = tritonops_command(f"bench model.onnx --rehearse --jobs 0 --out out.json {options}")
    assert done.code == 0, done.err
    whole, *blocks = rows()
    assert len(blocks) >= 2 and all(row["times"].keys() == {"tritonops", "eager"} for row in blocks)
    assert whole["times"].keys() == {"tritonops", "eager", "torch.compile"} and whole["launches"] > 1
    assert all(error < 0.1 for row in rows() for error in row["errors"].values())


@without_a_gpu
def test_without_a_gpu_one_convolution_gets_its_plans_and_floor(tritonops_command):
    done = tritonops_command("bench --conv 128,64,56,56 --filters 32 --padding 1 --no-gates --jobs 0 -o out.json")
    assert done.code == 0 and "NOT TIMED" in done.out and "conv_wgrad_tma" in done.out
    assert [row["flops"] for row in rows()] == [2 * 128 * 56 * 56 * 64 * 32 * 9] * 6
    assert [row["moved"] > 1.5 * row["bytes"] for row in rows()] == [False] * 3 + [True] * 3  # channels-first repacks


@without_a_gpu
@pytest.mark.slow
def test_without_a_gpu_a_model_gets_gate_figures(tritonops_command):
    save_linear()
    done = tritonops_command("bench linear.onnx -o out.json --jobs 1")
    assert done.code == 0 and "registers" in done.out
    assert rows()[1]["gates"]["spilled"] == 0 and rows()[1]["flops"] == 2 * 64 * 32 * 128


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench", "either MODEL.onnx, or --conv"),
        ("bench missing.onnx", "No such file"),
        ("bench model.onnx --dtype int8", "--dtype must be one of"),
        ("bench --conv 1,8", "one to three sizes"),
        ("bench --conv 1,8,4,4 --kernel 7", "leaves no result"),
        ("bench --conv 1,8,4,4 --groups 3", "3 groups do not divide"),
        ("bench --conv 1,8,4,4 --stride 0", "--stride must be at least 1"),
        ("bench --conv 1,8,4,4 --kernel a", "takes whole numbers"),
        ("emit model.onnx --out kernels --target sm_1", "must be one of sm_80"),
        ("emit model.onnx --out .", "new or empty folder"),
        pytest.param("tune model.onnx", "sees no GPU", marks=without_a_gpu),
        ("doctor --match nothing", "no check matches"),
    ],
)
def test_bad_input_gets_one_line(tritonops_command, line, message):
    refused = tritonops_command(line)
    assert refused.code == 1 and message in refused.err and refused.err.count("\n") == 1


@pytest.mark.slow
def test_tuning_a_model(tritonops_command, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path))
    save_linear()
    model, times = with_random_inputs(Path("linear.onnx"), None, False), iter([9.0, 4.0, 3.0, 2.0, 5.0])
    monkeypatch.setattr(racing, "TUNER", Tuner(lambda run: next(times)))
    with tritonops.interpret("sm_90"):
        tune_model(model, torch.float16, False, TARGETS["sm_90"])
    shown = capsys.readouterr().out
    assert (
        "1 size classes are tuned" in shown
        and all(time in shown for time in ("4.0", "2.0", "9.0"))
        and str(tmp_path) in shown
    )
