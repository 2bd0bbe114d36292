import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.onnx_import.support import assert_same, floats, parse, renamed, run_onnxruntime, small_network
from tritonops import onnx_import
from tritonops.onnx_import import registry

X = floats(1, 3, 6, 6)
PAIR = parse(
    """(float[N, 2] a, int64[N] b) => (float[N, 2] y, int64[N] z) {
        [early] h = Abs (a)  [culprit] g = Sqrt (h)  [late] y = Add (g, a)  z = Neg (b)
    }"""
)


@pytest.mark.parametrize("options", ["", "--interpret", "--shape 3,3,6,6 --seed 1"])
def test_random_inputs_match_onnxruntime(tritonops_command, options):
    result = tritonops_command(f"run model.onnx --check {options}")
    assert result.code == 0
    assert "Matches onnxruntime" in result.out
    assert ("(3, 5)" if "--shape" in options else "(1, 5)") in result.out


@pytest.mark.parametrize("array", [X, X.astype(np.float64), np.asfortranarray(X), X[0], X.astype(">f4")])
def test_arrays_as_people_save_them(tritonops_command, array):
    np.save("x.npy", array)
    assert tritonops_command("run model.onnx -i x.npy -o y.npy").code == 0
    assert_same([np.load("y.npy")], run_onnxruntime(small_network(), X))


@pytest.mark.parametrize("inputs", ["-i both.npz", "-i b=b.npy -i a.npy", "-i a.npy -i b.npy"])
def test_several_inputs_and_outputs(tritonops_command, inputs):
    onnx.save(PAIR, "pair.onnx")
    a, b = floats(3, 2), np.int32([1, 2, 3])
    np.savez("both.npz", b=b, a=a)
    np.save("a.npy", a)
    np.save("b.npy", b)
    assert tritonops_command(f"run pair.onnx {inputs} -o out.npz").code == 0
    saved = np.load("out.npz")
    assert_same([saved["y"], saved["z"]], [np.sqrt(abs(a)) + a, -b.astype(np.int64)])


def test_check_names_the_first_node_that_differs(tritonops_command, monkeypatch):
    monkeypatch.setattr(registry, "_HANDLERS", {key: list(found) for key, found in registry._HANDLERS.items()})
    onnx_import.register("Sqrt")(lambda x: x.sqrt() * 1.01)
    onnx.save(PAIR, "pair.onnx")
    result = tritonops_command("run pair.onnx --check")
    assert result.code == 1
    assert "The first node that differs is 'culprit' (Sqrt)" in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx", "No such file or directory: "),
        (".", "Is a directory"),
        ("broken.onnx", "truncated, damaged or not an ONNX model"),
        ("unknown.onnx", "(local::Mystery, opset 1)"),
        ("model.onnx -i small.npy", "must have shape (N, 3, 6, 6), got (2, 2)"),
        ("model.onnx -i absent.npy", "No such file"),
        ("model.onnx -i broken.onnx", "not a .npy or .npz file"),
        ("model.onnx -i objects.npy", "Python objects"),
        ("model.onnx -i image=small.npy", "names no input"),
        ("model.onnx -i small.npy -i small.npy", "2 arrays are given"),
        ("pair.onnx -i small.npy", "['b'] are missing"),
        ("pair.onnx -i small.npy -i b=small.npy", "'b' must be int64"),
        ("pair.onnx -o out.npy", "use .npz"),
        ("model.onnx -o model.onnx", "must end in .npy or .npz"),
        ("model.onnx -o absent/out.npy", "folder does not exist"),
        ("model.onnx --shape 1,3,7,7", "must have shape (N, 3, 6, 6)"),
        ("model.onnx --shape x=big", "--shape takes NAME="),
        ("model.onnx --device tpu", "--device must be one of cpu"),
    ],
)
def test_bad_input_gets_one_message(tritonops_command, arguments, message):
    Path("broken.onnx").write_bytes(Path("model.onnx").read_bytes()[:300])
    onnx.save(parse("(float[1] x) => (float[1] y) { y = local.Mystery (x) }"), "unknown.onnx")
    onnx.save(PAIR, "pair.onnx")
    np.save("small.npy", floats(2, 2))
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    before = sorted(os.listdir())
    result = tritonops_command(f"run {arguments}")
    assert result.code == 1
    assert result.err.startswith("error: ")
    assert message in result.err
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize("command", ["run odd.onnx -o out.npz", "inspect odd.onnx --all"])
def test_a_name_is_never_markup_or_a_path(tritonops_command, command):
    model = parse("(float[1] x) => (float[1] y) { y = Neg (x) }")
    onnx.save(renamed(model, x="[/red]:smile:\x1b[2J", y="../up"), "odd.onnx")
    result = tritonops_command(command)
    assert result.code == 0
    assert "[/red]:smile:\\x1b[2J" in result.out
    if "out.npz" in command:
        assert np.load("out.npz").files == ["_/up"]
