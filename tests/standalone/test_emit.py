"""`tritonops emit`, and the program that it writes."""

import ast
import ctypes
import itertools
import json
import os
import random
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import torch

from tests.harness import DEVICE, IS_HOPPER
from tests.onnx_import.support import assert_same, export, floats, ints, parse, renamed, run_onnxruntime, small_network
from tests.standalone.support import H100, addresses, build, build_mock, emit, load_library, run_library
from tritonops import onnx_import
from tritonops.replay.tape import Buffer
from tritonops.replay.trace import Untraceable
from tritonops.standalone.memory import packed, plan_memory
from tritonops.standalone.tracing import trace_inference

HOSTILE = '../product"); system("x") /* \n#error'


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_mock(tmp_path_factory.mktemp("driver"))


def linear():
    text = "(float[64, 32] x) => (float[64, 128] y) { z = MatMul (x, w) y = Relu (z) }"
    model = renamed(parse(text, w=floats(32, 128)), x=f"{HOSTILE}x", y=f"{HOSTILE}y", w=f"{HOSTILE}w")
    model.graph.node[0].name = HOSTILE
    return model


def traced(model, *shapes, **options):
    return trace_inference(onnx_import.load(model, **options), [torch.empty(shape) for shape in shapes], H100)


@pytest.mark.parametrize(
    ("target", "forms"),
    [("sm_90", ("ptx", "cubin")), pytest.param("gfx942", ("amdgcn", "hsaco"), marks=pytest.mark.slow)],
)
def test_it_writes_each_kernel_and_the_launches(target, forms, tmp_path, capsys):
    emit(linear(), folder := tmp_path / "out", target=target, dtype="bf16")
    launches = json.loads((folder / "launches.json").read_text())["launches"]
    (launch,) = [each for each in launches if "matmul" in each["kernel"]]
    assert "../product" in launch["node"] and launch["arguments"]["y"] == "*bf16"
    assert launch["flops"] == 2 * 64 * 32 * 128
    source, assembly, binary = (folder / f"{launch['kernel']}.{suffix}" for suffix in ("py", *forms))
    functions = {getattr(node, "name", "") for node in ast.parse(source.read_text()).body}
    assert {"matmul_kernel", "finish_tile"} < functions
    assert target in assembly.read_text() and binary.read_bytes().startswith(b"\x7fELF")
    assert (folder / "Makefile").exists() == (target == "sm_90") == ("no program" not in capsys.readouterr().out)
    assert not [path for path in folder.iterdir() if path.suffix != ".json" and b"../product" in path.read_bytes()]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("y = Sin (x) z = CumSum (y, axis)", r"CumSum.*aten\.cumsum, for which we have no kernel"),
        ("y = Cast <to = 7> (x) s = Reshape (y, flat) z = Expand (one, s)", "Expand.*reads the values"),
        ("z = RandomNormalLike (x)", "RandomNormalLike.*random"),
    ],
)
def test_a_node_that_needs_more_than_our_kernels_is_named(nodes, reason):
    constants = {"axis": np.int64(0), "flat": ints(-1), "one": np.float32(1)}
    with pytest.raises(Untraceable, match=reason):
        traced(parse(f"(float[1, 2] x) => (float[M, N] z) {{ {nodes} }}", **constants), (1, 2))


@pytest.mark.slow
def test_without_a_program_there_are_still_the_kernels(tmp_path, capsys):
    model = parse("(float[4] x) => (float[4] z) { y = Relu (x) z = CumSum (y, axis) }", axis=np.int64(0))
    assert not emit(model, tmp_path / "out")
    assert "There is no program: node" in (said := capsys.readouterr().out) and "CumSum" in said
    kernels = {f"000_relu_kernel.{suffix}" for suffix in ("py", "ptx", "cubin")}
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"launches.json", *kernels}


def test_it_says_at_which_sizes_it_has_fixed_the_free_ones(tmp_path, capsys):
    emit(parse("(float[N, 4, W] x) => (float[N, 4, W] y) { y = Relu (x) }"), tmp_path / "out")
    assert "fixed at 'x' [1, 4, 32]" in capsys.readouterr().out


def test_a_shape_among_the_inputs_is_named_as_the_obstacle(tmp_path):
    model = parse("(float[4] x, int64[2] sizes) => (float[M, N] y) { y = Reshape (x, sizes) }")
    with pytest.raises(ValueError, match=r"no program: .*Reshape.*reads the values.*on made-up inputs"):
        emit(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_work_on_weights_alone_is_left_out_of_the_run():
    nodes = "t = Transpose (w) e = Exp (t) c = CumSum (e, axis) y = MatMul (x, c)"
    inference = traced(parse(f"(float[8, 8] x) => (float[8, 8] y) {{ {nodes} }}", w=floats(8, 8), axis=ints(0)), (8, 8))
    assert [step.args[0].kernel.__name__ for step in inference.tape.steps] == ["matmul_kernel"]
    stored = np.frombuffer(plan_memory(inference).weights.content, np.float32)
    np.testing.assert_allclose(np.sort(stored), np.sort(np.exp(floats(8, 8).T).cumsum(0).ravel()), rtol=1e-5)


def test_buffers_share_memory_only_if_they_never_live_together():
    draw = random.Random(0)
    buffers = [Buffer((draw.randrange(1, 5000),), (1,), torch.uint8, torch.device("cpu")) for _ in range(60)]
    lives = {buffer: range(start := draw.randrange(40), start + draw.randrange(1, 6)) for buffer in buffers}
    spans = {buffer: range(offset, offset + buffer.shape[0]) for buffer, offset in packed(lives).items()}
    for a, b in itertools.combinations(buffers, 2):
        assert set(lives[a]).isdisjoint(lives[b]) or spans[a].stop <= spans[b].start or spans[b].stop <= spans[a].start
    assert all(each.start % 256 == 0 for each in spans.values())
    assert max(each.stop for each in spans.values()) < sum(map(len, spans.values())) / 3


def awkward():
    """Its outputs are padded, transposed, repeated, an input, a constant, a part of a tensor, and of other types."""
    outputs = "float[2, 5, 5] p, float[4, 3, 2] t, float[4, 3, 2] u, float[2, 3, 4] i, float[4] c, float[1, 3, 4] s"
    return parse(
        f"""(float[2, 3, 4] x, int64[3] n) => ({outputs}, bool[2, 3, 4] b, int64[3] m) {{
            p = Pad (x, pads, half)
            r = Mul (x, w)
            t = Transpose (r)
            u = Identity (t)
            i = Identity (x)
            c = Neg (w)
            s = Slice (r, one, two)
            b = Greater (r, half)
            m = Add (n, n)
        }}""",
        **{"pads": ints(0, 1, 2, 0, 1, -1), "half": np.float32(0.5), "w": floats(4), "one": ints(1), "two": ints(2)},
    )


def joined():
    """A `cat` whose parts are written in place, but for a constant one, and a squeeze-excite after it."""
    return parse(
        """(float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) {
            c = Conv <pads = [1, 1, 1, 1]> (x, w)
            r = Relu (c)
            e = Exp (k)
            j = Concat <axis = 1> (r, e, x)
            m = GlobalAveragePool (j)
            g = Sigmoid (m)
            s = Mul (j, g)
            y = Conv (s, v)
        }""",
        **{"w": floats(8, 8, 3, 3), "k": floats(1, 8, 4, 4), "v": floats(8, 24, 1, 1)},
    )


def large_product():
    """Its operands come through tensor descriptors, one of which is of the caller's memory."""
    text = "(float16[2048, 1024] x) => (float16[2048, 1024] y) { y = MatMul (x, w) }"
    return parse(text, w=floats(1024, 1024).astype(np.float16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "dtype", "tolerance"),
    [
        (lambda: small_network(2), "bf16", 2e-2),
        (awkward, None, 1e-6),
        (joined, None, 1e-5),
        (large_product, None, 2e-3),
    ],
    ids=["network", "awkward", "joined", "descriptors"],
)
def test_the_library_computes_what_onnxruntime_does(make, dtype, tolerance, driver, tmp_path):
    def arrays(seed):
        forms = [each.type.tensor_type for each in model.graph.input]
        kinds = [onnx.helper.tensor_dtype_to_np_dtype(form.elem_type) for form in forms]
        shapes = [[dim.dim_value for dim in form.shape.dim] for form in forms]
        return [(3 * floats(*shape, seed=seed)).astype(kind) for shape, kind in zip(shapes, kinds, strict=True)]

    inference = emit(model := make(), folder := tmp_path / "out", dtype=dtype)
    assert ("line.describe" in (folder / "plan.h").read_text()) == (make is large_product)
    build(folder, driver)
    calls = [arrays(seed) for seed in ((1,) if make is large_product else (1, 2))]
    for given, outputs in zip(calls, run_library(folder, driver, inference, *calls), strict=True):
        assert_same(outputs, run_onnxruntime(model, *given), tolerance)


@pytest.mark.slow
def test_each_mistake_gets_one_line_and_leaves_no_output(driver, tmp_path):
    def refusal(*words, **environment):
        command = [folder / "model", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | environment)
        assert done.returncode == 1 + (len(words) != 2) and not list(tmp_path.glob("y*"))
        (line,) = done.stderr.splitlines()
        return line

    emit(linear(), folder := tmp_path / "out", dtype="bf16")
    build(folder, shutil.copy(driver, own := tmp_path / "driver.so"))
    floats(64, 32).tofile(tmp_path / "x")
    floats(3).tofile(tmp_path / "short")
    assert refusal("x").endswith("model IN:float32[64,32] OUT:float32[64,128]")
    assert refusal("missing", "y") == "error: cannot read 'missing': No such file or directory"
    assert refusal("short", "y") == "error: 'short' must have the 8192 bytes of float32[64,32], but has 12"
    assert refusal("out/model", "y").endswith("but has more")
    assert refusal("x", "no/y") == "error: cannot write 'no/y': No such file or directory"
    assert refusal("x", "y", MOCK_CAPABILITY="86") == "error: this program was emitted for sm_90, but the GPU is sm_86"

    library, x = load_library(folder), torch.empty(64 * 32 + 1)
    model = library.model_create(bytes(weights := folder / "weights.bin"))
    assert library.model_run(model, addresses([x[1:]]), addresses([x]), None) == -1
    assert library.model_error() == b"input 0 must be a device pointer that is aligned to 16 bytes"
    library.model_destroy(model)
    assert not ctypes.c_int.in_dll(ctypes.CDLL(own), "allocations").value

    own.unlink()
    assert "cannot load NVIDIA's driver" in refusal("x", "y")
    weights.write_bytes(weights.read_bytes()[:100])
    assert refusal("x", "y").endswith("weights.bin' must have 8256 bytes, but has 100")
    weights.write_bytes(b"tritonops " + bytes(8246))
    assert refusal("x", "y").endswith("weights.bin' does not hold this model's weights")
    weights.unlink()
    assert refusal("x", "y").endswith("weights.bin': No such file or directory")


def classifier(name, path, x):
    """Its norms have the statistics of real activations, without which a random network's fade away."""
    import torchvision

    network = torchvision.models.get_model(name, num_classes=10).train()
    for norm in filter(lambda module: isinstance(module, torch.nn.BatchNorm2d), network.modules()):
        norm.momentum = 1
    network(torch.randn(8, *x.shape[1:]))
    return onnx.load(export(network, x, path, dynamo=False))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-4), ("bf16", 0.08)])
@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_the_program_of_a_classifier(name, dtype, tolerance, driver, tmp_path):
    """On an H100 it must match onnxruntime. The mock prints each launch that reaches it."""
    on_card, x = DEVICE == "cuda" and IS_HOPPER, floats(1, 3, 64, 64)
    model = classifier(name, tmp_path / "exported.onnx", x)
    emit(model, folder := tmp_path / "out", dtype=dtype)
    build(folder, None if on_card else driver)
    x.tofile(tmp_path / "x")
    done = subprocess.run([folder / "model", "x", "y"], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    y = np.fromfile(tmp_path / "y", np.float32).reshape(1, 10)
    if on_card:
        return assert_same([y], run_onnxruntime(model, x), tolerance)
    listed = json.loads((folder / "launches.json").read_text())
    expected = [
        " ".join(map(str, [*[*each["grid"], 1, 1][:3], 32 * each["warps"], each["shared_bytes"]]))
        for each in listed["preparation"] + listed["launches"]
    ]
    assert done.stdout.splitlines() == expected and len(listed["launches"]) > 20
