"""Gradients stay finite where PyTorch's do, and files of half precision or with quantized weights train and save."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, numpy_helper
from torch import nn

from tests.harness import DEVICE, assert_close, on_kernels
from tests.onnx_import.support import assert_same, floats, ints, load, parse, renamed, run, run_onnxruntime, tensor
from tritonops import onnx_import

NUMBERS = {"zero": 0, "two": 2, "three": 3, "half": 0.5, "third": 1 / 3, "low": -np.inf}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()} | {"last": ints(-1)}
SQUARES = "p = Mul (a, a)  q = Pow (b, two)  s = Add (p, q)"


def masked_softmax(a, b):
    eye = torch.eye(3, dtype=a.dtype)
    return F.scaled_dot_product_attention(a[None], eye[None], eye[None], b != 0, scale=1)[0]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("nodes", "oracle"),
    [
        (f"{SQUARES}  y = Sqrt (s)", lambda a, b: torch.complex(a, b).abs()),
        (f"{SQUARES}  y = Pow (s, half)", lambda a, b: torch.complex(a, b).abs()),
        ("d = Sub (a, b)  s = ReduceSumSquare (d, last)  y = Sqrt (s)", lambda a, b: (a - b).norm(2, -1, True)),
        (
            "d = Sub (a, b)  m = Abs (d)  p = Pow (m, three)  s = ReduceSum (p, last)  y = Pow (s, third)",
            lambda a, b: (a - b).norm(3, -1, True),
        ),
        (
            "z = Equal (b, zero)  d = Div (a, b)  y = Where (z, zero, d)",
            lambda a, b: a * (b != 0) / b.masked_fill(b == 0, 1),
        ),
        (
            "z = Equal (b, zero)  s = Where (z, low, zero)  t = Add (a, s)  p = Softmax (t)  n = IsNaN (p)"
            "  y = Where (n, zero, p)",
            masked_softmax,
        ),
    ],
)
def test_gradients_at_silence_are_pytorchs(nodes, oracle, fuse):
    module = load(parse(f"(float[3, 3] a, float[3, 3] b) => (float[] y) {{ {nodes} }}", **CONSTANTS), fuse=fuse)
    arrays = [floats(3, 3, seed=seed) * np.float32([[1], [0], [1]]) for seed in range(2)]
    ours, theirs = [tensor(a).requires_grad_() for a in arrays], [torch.tensor(a).double() for a in arrays]
    expected = oracle(*(each.requires_grad_() for each in theirs))
    expected.backward(grad := torch.randn_like(expected))
    with on_kernels(target=None):
        (y := module(*ours)).backward(grad.to(y))
    assert_close(y, expected)
    for mine, right in zip(ours, theirs, strict=True):
        if right.grad is not None:
            assert_close(mine.grad, right.grad)


def test_the_logarithm_of_a_sigmoid_has_the_gradient_of_logsigmoid():
    module = load(parse("(float[3] x) => (float[3] y) { s = Sigmoid (x)  y = Log (s) }"))
    x = tensor(np.float32([-200, 0, 200])).requires_grad_()
    with on_kernels(target=None):
        (y := module(x)).sum().backward()
    assert_close(y, torch.tensor([-200, -np.log(2), 0]).double())
    assert_close(x.grad, torch.tensor([1, 0.5, 0]).double())


def test_a_phase_has_the_gradient_of_atan2():
    module = load(parse("(float[3] a, float[3] b) => (float[3] y) { q = Div (a, b)  y = Atan (q) }"))
    a, b = (tensor(np.float32(values)).requires_grad_() for values in ([1, 2, 0], [1, 0, 0]))
    module(a, b).nan_to_num().sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([0.5, 0, 0], [-0.5, -0.5, 0])


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_attention_to_nothing_has_pytorchs_gradient(kind, opset):
    text = f"(float[1, 2, 3, 4] x, {kind}[3, 3] mask) => (float[] y) {{ y = Attention (x, x, x, mask) }}"
    keep = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    mask = keep if kind == "bool" else keep.float().log()
    x, exact = tensor(floats(1, 2, 3, 4)).requires_grad_(), torch.tensor(floats(1, 2, 3, 4)).double().requires_grad_()
    F.scaled_dot_product_attention(exact, exact, exact, keep).square().sum().backward()
    with on_kernels(target=None):
        load(parse(text, opset))(x, mask.to(DEVICE)).square().sum().backward()
    assert_close(x.grad, exact.grad)


def half_network(kind="float16", opset=22):
    nodes = """c = Conv (x, w)  n = BatchNormalization (c, scale, shift, mean, var)  r = Relu (n)  g = Mul (r, gain)
               p = GlobalAveragePool (g)  f = Flatten (p)  y = Gemm <transB = 1> (f, a, b)"""
    arrays = {"w": floats(8, 3, 3, 3), "gain": floats(8, 1, 1), "a": floats(5, 8), "b": floats(5)}
    arrays |= {name: floats(8, seed=seed) ** 2 + 1 for seed, name in enumerate(("scale", "shift", "mean", "var"))}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(kind.upper()))
    text = f"({kind}[N, 3, 6, 6] x) => ({kind}[N, 5] y) {{ {nodes} }}"
    model = parse(text, opset, **{name: array.astype(dtype) for name, array in arrays.items()})
    return renamed(model, a="fc.weight", b="fc.bias", w="conv.weight")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("kind", "new_head"), [("float16", False), ("float16", True), ("bfloat16", False)])
def test_a_file_of_half_precision_trains_under_adam(kind, new_head, tmp_path):
    module, wide, dtype = load(half_network(kind)), load(half_network(kind), dtype=torch.float32), getattr(torch, kind)
    x, labels, losses = tensor(floats(6, 3, 6, 6)).to(dtype), torch.arange(6, device=DEVICE) % 3, {}
    for each, images in ((module, x), (wide, x.float())):
        if new_head:
            torch.manual_seed(0)
            each.fc = nn.Linear(8, 3).to(DEVICE)
        optimizer, losses[each] = torch.optim.Adam(each.train().parameters(), 1e-2), []
        for _ in range(3):
            optimizer.zero_grad()
            with on_kernels(target=None, sanitize=False):
                (loss := F.cross_entropy(each(images).float(), labels)).backward()
            optimizer.step()
            losses[each].append(loss.item())
    assert losses[module] == pytest.approx(losses[wide], rel=0.03) and losses[module][2] < losses[module][0]
    onnx_import.save(module.eval(), tmp_path / "tuned.onnx")
    assert len({each.data_type for each in onnx.load(tmp_path / "tuned.onnx").graph.initializer}) == 1
    assert module(x).dtype == dtype
    torch.testing.assert_close(load(tmp_path / "tuned.onnx")(x), module(x), rtol=0.03, atol=0.03)


@pytest.mark.parametrize(
    ("opset", "key", "is_kept"),
    [
        (18, "var", True),
        (14, "var", True),
        (18, "shift", True),
        (13, "var", False),
        (14, "shift", False),
        (18, "gain", False),
    ],
)
def test_a_value_that_has_outgrown_float16_is_widened_or_refused(opset, key, is_kept, tmp_path):
    module = load(half_network(opset=opset))
    module.state_dict()[key][0] = -1e5 if key == "shift" else 1e5
    if not is_kept:
        with pytest.raises(onnx_import.OnnxError, match=f"'{key}' cannot be saved.* 100000.*float16"):
            onnx_import.save(module, tmp_path / "tuned.onnx")
        assert not list(tmp_path.iterdir())
        return
    onnx_import.save(module, tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    again, x = load(tmp_path / "tuned.onnx"), floats(2, 3, 6, 6).astype(np.float16)
    torch.testing.assert_close(again.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert_same(run_onnxruntime(tmp_path / "tuned.onnx", x), run(module, x), 5e-3)


def quantized(kind):
    """A Gemm whose weight has a scale and a zero point for each row, or for blocks of a row."""
    random, (low, high) = np.random.default_rng(0), {"INT8": (-128, 127), "UINT8": (0, 255), "INT4": (-8, 7)}[kind]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(kind))
    shape, blocks = ((4, 2), "axis = 1, block_size = 3") if kind == "INT4" else ((4,), "axis = 0")
    nodes = f"""w = DequantizeLinear <{blocks}> (levels, scale, zero)  b = DequantizeLinear (sums, step)
                y = Gemm <transB = 1> (x, w, b)"""
    arrays = {"levels": random.integers(low, high + 1, (4, 6)), "zero": random.integers(low, high, shape)}
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    arrays |= {"scale": np.float32(random.uniform(0.01, 0.1, shape)), "step": np.float32(1e-6)}
    return parse(
        f"(float[N, 6] x) => (float[N, 4] y) {{ {nodes} }}", 21, sums=np.int32([2**25 + 4, -7, 0, 9]), **arrays
    )


@pytest.mark.parametrize("kind", ["INT8", "UINT8", "INT4"])
def test_integer_weights_train_and_are_saved_as_integers(kind, tmp_path):
    module, x = load(model := quantized(kind), fuse=False), floats(5, 6)  # fused, a plain GEMM is cuBLAS's
    plain = load(model, fuse=False, trainable={"levels": False, "sums": False})
    assert dict(module.named_parameters()).keys() == {"levels", "sums"} and not list(plain.parameters())
    with on_kernels(target=None):
        assert_same(run(module, x), run(plain, x), 0)
        module(tensor(x)).sum().backward()
    assert_close(module.levels.grad, torch.tensor(x).double().sum(0).expand(4, 6))
    assert_close(module.sums.grad, torch.full((4,), 5.0))
    module.levels.data += tensor(floats(4, 6)) / 5
    module.levels.data[0, 0], module.levels.grad = 1e3, None
    module(tensor(x)).sum().backward()
    assert module.levels.grad[0, 0] == 0 and module.levels.grad.count_nonzero() > 12
    onnx_import.save(module, tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    assert [each.data_type for each in saved.graph.initializer] == [each.data_type for each in model.graph.initializer]
    assert_same(run_onnxruntime(saved, x), run(module, x))
    assert np.abs(run(module, x)[0] - run(plain, x)[0]).max() > 0.1


def test_untrained_integers_are_saved_as_they_were_and_nan_is_refused(tmp_path):
    module = load(model := quantized("INT8"))
    onnx_import.save(module, tmp_path / "same.onnx")
    for old, new in zip(model.graph.initializer, onnx.load(tmp_path / "same.onnx").graph.initializer, strict=True):
        np.testing.assert_array_equal(numpy_helper.to_array(new), numpy_helper.to_array(old))
    module.levels.data[0] = torch.nan
    with pytest.raises(onnx_import.OnnxError, match=r"'levels'.*NaN"):
        onnx_import.save(module, tmp_path / "same.onnx")


def test_a_bias_with_more_digits_than_float32_is_saved_as_it_was_until_it_changes(tmp_path):
    text = "(float[1, 2] x) => (float[1, 64] y) { b = DequantizeLinear (levels, scale)  y = Gemm (x, w, b) }"
    levels = np.random.default_rng(0).integers(-(2**31), 2**31, 64, np.int32)
    module = load(parse(text, w=floats(2, 64), levels=levels, scale=np.float32(3e-10)))
    with torch.no_grad():
        module.levels[0] = 3e-8
    onnx_import.save(module, path := tmp_path / "model.onnx")
    saved = {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}
    assert saved["levels"].tolist() == [100, *levels[1:]]
