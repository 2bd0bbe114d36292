import os
import resource
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.onnx_import.support import assert_same, floats, parse, renamed, run_onnxruntime, small_network
from tritonops import ArgumentError, onnx_import
from tritonops.cli import arrays, checking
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


def test_check_gives_onnxruntime_a_freed_batch_sample_by_sample(tritonops_command, monkeypatch):
    graph = "(float[1, 4] x) => (float[4, 1] y, float z) { y = Transpose (x)  z = ReduceMax <keepdims = 0> (x) }"
    onnx.save(parse(graph), "fixed.onnx")
    line = "run fixed.onnx --dynamic-batch --shape x=3,4 --check"
    assert "Matches onnxruntime" in tritonops_command(line).out
    run = checking.run_tritonops
    monkeypatch.setattr(checking, "run_tritonops", lambda *args: (y := run(*args)) | {"y": y["y"][:, ::-1]})
    assert tritonops_command(line).code == 1


def test_check_notices_an_output_with_an_axis_too_many(tritonops_command, monkeypatch):
    run = checking.run_tritonops
    monkeypatch.setattr(checking, "run_tritonops", lambda *args: {k: y[None] for k, y in run(*args).items()})
    assert tritonops_command("run model.onnx --check").code == 1


def test_check_names_the_first_node_that_differs(tritonops_command, monkeypatch):
    monkeypatch.setattr(registry, "_HANDLERS", {key: list(found) for key, found in registry._HANDLERS.items()})
    onnx_import.register("Sqrt")(lambda x: x.sqrt() * 1.01)
    onnx.save(PAIR, "pair.onnx")
    result = tritonops_command("run pair.onnx --check")
    assert result.code == 1
    assert "The first node that differs is 'culprit' (Sqrt)" in result.out


@pytest.mark.parametrize(
    ("ending", "faulty"),
    [
        ("y = Sigmoid (low)", None),
        ("s = Sigmoid (low)  y = Mul (s, x)", None),
        ("high = Neg (low)  s = Sigmoid (high)  y = Sub (one, s)", None),
        ("y = Sigmoid (low)", "Abs"),
        ("s = Sigmoid (low)  y = Neg (s)", "Neg"),
        ("s = Exp (low)  y = Neg (s)", "Neg"),
    ],
)
def test_check_tells_rounding_in_tiny_outputs_from_a_fault(tritonops_command, monkeypatch, ending, faulty):
    monkeypatch.setattr(registry, "_HANDLERS", {key: list(found) for key, found in registry._HANDLERS.items()})
    if faulty:
        onnx_import.register(faulty)(lambda x: getattr(x, faulty.lower())() * 1.02)
    graph = f"(float[64] x) => (float[64] y) {{ a = Abs (x)  low = Sub (start, a)  {ending} }}"
    onnx.save(parse(graph, start=np.float32(-14), one=np.float32(1)), "tiny.onnx")
    result = tritonops_command("run tiny.onnx --check")
    assert (result.code, f"({faulty})" in result.out, "only by rounding" in result.out) == (
        (1, True, False) if faulty else (0, False, True)
    )


@pytest.mark.parametrize("name", ["y.npy", "y.npz"])
def test_a_full_disk_leaves_the_earlier_output_and_fails(tritonops_command, name):
    Path(name).write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (140, limits[1]))  # A .npy file's header fits, and its numbers do not.
    try:
        result = tritonops_command(f"run model.onnx -o {name}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.code, result.err) == (1, f"error: File too large: '{name}'\n")
    assert Path(name).read_text() == "earlier" and sorted(os.listdir()) == ["model.onnx", name]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_damage_to_a_file_of_arrays_gets_one_line_that_names_it(save, tmp_path):
    path, refused = tmp_path / "x.data", 0
    with path.open("wb") as file:
        save(file, floats(2))
    whole = path.read_bytes()
    flipped = (
        whole[:at] + bytes([whole[at] ^ bits]) + whole[at + 1 :] for at in range(len(whole)) for bits in (1, 0x6C)
    )
    for content in (*flipped, *(whole[:end] for end in range(len(whole)))):
        path.write_bytes(content)
        try:
            arrays._read(str(path))
        except ArgumentError as error:
            assert str(path) in str(error) and "\n" not in str(error)
            refused += 1
    assert refused > len(whole)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["M.ONNXTXT", "m.onnxtxt", "m.TextProto", "m.JSON", "M.ONNX"])
def test_models_as_people_save_them(tritonops_command, name):
    onnx.save(small_network(), name.lower())
    content = Path(name.lower()).read_bytes()
    Path(name).write_bytes(content if name == "M.ONNX" else content.decode().replace("\n", "\r\n").encode("utf-8-sig"))
    np.save("x.npy", X)
    assert tritonops_command(f"run {name} -i x.npy -o Y.NPY --check").code == 0
    assert_same([np.load("Y.NPY")], run_onnxruntime(small_network(), X))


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
        ("model.onnx -o .", "'.' is a folder"),
        (
            "model.onnx -i notes.npz",
            "'notes.npz' is not a .npy or .npz file of numbers: it holds 'x', which is no array",
        ),
        ("wide.onnxtxt", "is not text in UTF-8"),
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
    with zipfile.ZipFile("notes.npz", "w") as archive:
        archive.writestr("x", "text")
    Path("wide.onnxtxt").write_text(onnx.printer.to_text(PAIR), "utf-16")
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
