"""The imported model as a torch module."""

import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.harness import DEVICE, on_kernels
from tests.onnx_import.support import (
    assert_same,
    floats,
    ints,
    load,
    parse,
    run,
    run_onnxruntime,
    small_network,
    tensor,
)
from tritonops import onnx_import

X = floats(2, 3, 6, 6)
PAIR = parse("(float[N, 2] a, int64[2] b) => (float[N, 2] y, int64[2] z) { y = Neg (a)  z = Neg (b) }")


def test_runs_and_trains_on_the_kernels():
    module, x = load(small_network()), tensor(X)
    reference = copy.deepcopy(module).cpu().train()
    reference(x.cpu()).square().sum().backward()
    with on_kernels(target=None):
        assert_same(run(module, X), run_onnxruntime(small_network(), X))
        module.train()(x).square().sum().backward()
    for ours, theirs in zip(module.parameters(), reference.parameters(), strict=True):
        assert_same([ours.grad.cpu().numpy()], [theirs.grad.numpy()], 1e-4)


def test_inputs_by_position_or_name_and_outputs_as_a_tuple():
    module, a, b = load(PAIR), tensor(floats(3, 2)), tensor(ints(1, 2))
    assert (module.input_names, module.output_names) == (("a", "b"), ("y", "z"))
    for result in (module(a, b), module(a, b=b), module(b=b, a=a)):
        assert isinstance(result, tuple)
        torch.testing.assert_close(result, (-a, -b))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda module, a, b: module(a), r"\['b'\] are missing"),
        (lambda module, a, b: module(a, b, b), "got 3 arguments"),
        (lambda module, a, b: module(a, b, a=a), "'a' is given twice"),
        (lambda module, a, b: module(a, c=b), "no input 'c'"),
        (lambda module, a, b: module(a.T, b), r"'a' must have shape \(N, 2\), got \(2, 3\)"),
        (lambda module, a, b: module(a[0], b), r"'a' must have shape \(N, 2\), got \(2,\)"),
        (lambda module, a, b: module(a.double(), b), "'a' must be torch.float32, got torch.float64"),
        (lambda module, a, b: module(a.cpu().numpy(), b), "'a' must be a torch.Tensor, got ndarray"),
        (lambda module, a, b: module(a.to("meta"), b), "'a' is on meta"),
    ],
)
def test_a_wrong_call_says_what_is_wanted(call, message):
    with pytest.raises(onnx_import.InputError, match=message):
        call(load(PAIR), tensor(floats(3, 2)), tensor(ints(1, 2)))


def test_a_failure_while_running_names_its_node(capfd):
    model = parse("(float[?] a, float[?] b) => (float[?] y) { h = Neg (a)  [joining] y = Add (h, b) }")
    with pytest.raises(onnx_import.OnnxError, match=r"node 'joining' \(Add\) failed"):
        run(model, floats(2), floats(3))
    assert capfd.readouterr().err == ""


def test_outputs_are_contiguous_and_never_the_modules_own_tensors():
    model = parse(
        "(float[1, 2, 3, 3] x) => (float[] y, float[] k) { y = Conv (x, w)  k = Identity (w) }", w=floats(2, 2, 2, 2)
    )
    module = load(model)
    y, k = module(tensor(floats(1, 2, 3, 3)))
    assert y.is_contiguous()
    assert k.data_ptr() != module.w.data_ptr()


MASKED = parse(
    """(float[N, 4] x, int64[N, 4] keep) => (float[N, 4] y) {
        real = Cast <to = 1> (keep)  drop = Sub (one, real)  low = Mul (drop, lowest)  h = MatMul (x, w)
        size = Shape (h)  zeros = ConstantOfShape (size)  g = Add (h, zeros)  s = Add (g, low)  y = Softmax (s)
    }""",
    one=np.float32(1),
    lowest=np.finfo(np.float32).min,
    w=floats(4, 4),
)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casts_and_constants_follow_the_modules_dtype(dtype):
    x, keep = tensor(floats(1, 4)), tensor([[1, 1, 0, 1]])
    expected = load(MASKED)(x, keep)
    for module in (load(MASKED, dtype=dtype), load(MASKED).to(dtype), copy.deepcopy(load(MASKED).to(dtype))):
        torch.testing.assert_close(module(x.to(dtype), keep), expected.to(dtype), rtol=0, atol=0.02)


def test_autocast():
    module = load(small_network()).train()
    expected = module(tensor(X))
    with torch.autocast(DEVICE, torch.bfloat16):
        result = module(tensor(X))
    result.sum().backward()
    assert (result.dtype, module.fc.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_same([result.detach().float().cpu().numpy()], [expected.detach().cpu().numpy()], 0.03)


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_a_copy_keeps_the_mode_and_stands_alone(duplicate):
    module = load(small_network()).train()
    twin = duplicate(module)
    assert twin.training
    assert_same(run(twin, X), run(module, X))
    before = copy.deepcopy(module.state_dict())
    run(twin, X + 1)
    torch.testing.assert_close(module.state_dict(), before)
    assert not torch.equal(twin.bn.running_mean, module.bn.running_mean)


@pytest.mark.slow
def test_unpickles_in_a_process_that_has_imported_nothing(tmp_path):
    (tmp_path / "module").write_bytes(pickle.dumps(load(small_network()).cpu()))
    script = "import pickle, sys, torch; print(pickle.load(open(sys.argv[1], 'rb'))(torch.ones(2, 3, 6, 6)).shape)"
    assert "[2, 5]" in subprocess.check_output([sys.executable, "-c", script, tmp_path / "module"], text=True)


def test_checkpoints_and_functional_calls_replace_the_weights():
    module, other = load(small_network()), load(small_network())
    state = {key: value + 1 for key, value in module.state_dict().items()}
    other.load_state_dict(state)
    torch.testing.assert_close(torch.func.functional_call(module, state, tensor(X)), other(tensor(X)))
    assert not torch.allclose(module(tensor(X)), other(tensor(X)))


@pytest.mark.parametrize("training", [False, True])
def test_compiles_whole(training):
    eager = load(small_network()).train(training)
    module = copy.deepcopy(eager)
    results = [run(tensor(X)) for run in (eager, torch.compile(module, fullgraph=True, backend="aot_eager"))]
    for result in results:
        result.sum().backward()
    torch.testing.assert_close(*results)
    torch.testing.assert_close(module.state_dict(), eager.state_dict())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (module, eager)), rtol=1e-4, atol=1e-4)


def test_exports_with_a_symbolic_batch():
    module = load(small_network())
    program = torch.export.export(module, (tensor(X),), dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))
    x = tensor(floats(5, 3, 6, 6))
    torch.testing.assert_close(program.module()(x), module(x))
    assert set(module.state_dict()) <= set(program.state_dict)


def test_code_reads_as_calls_of_the_public_ops():
    assert "block(x, ConvLayer(layers_0_weight, " in load(small_network()).code
    code = load(small_network(), fuse=False).code
    assert "conv = tritonops.conv(x, layers_0_weight, None, padding = (1, 1))" in code
    assert "linear = tritonops.linear(dropout_0, fc_weight, fc_bias)" in code
    compile(code, "code", "exec")


def test_an_input_with_a_default_may_be_given_by_name():
    text = "(float[2, 3] x, float[3] w, int64[2] to) => (float[] y) { m = Mul (x, w)  y = Reshape (m, to) }"
    module, x = load(parse(text, w=floats(3), to=np.int64([3, 2]))), tensor(floats(2, 3))
    w, to = tensor(floats(3, seed=1)), tensor([6, 1])
    assert module.input_names == ("x",)
    torch.testing.assert_close(module(x, w=w), (x * w).reshape(3, 2))
    torch.testing.assert_close(module(to=to, w=w, x=x), (x * w).reshape(6, 1))
    torch.testing.assert_close(module(x), (x * module.w).reshape(3, 2))
    with pytest.raises(onnx_import.InputError, match=r"'w' must have shape \(3\)"):
        module(x, w=w[:2])
