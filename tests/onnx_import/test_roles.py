"""The right tensors train where a file does not say which were parameters, or has merged or renamed them."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.harness import DEVICE
from tests.onnx_import.support import (
    assert_same,
    export,
    floats,
    ints,
    load,
    parse,
    renamed,
    run,
    run_onnxruntime,
    train_step,
)
from tritonops import onnx_import

X = floats(2, 4, 4, 4)


def trained(module):
    return {name for name, _ in module.named_parameters()}


def over_images(nodes, **names):
    vectors = {name: floats(4, 1, 1, seed=seed) ** 2 + 1 for seed, name in enumerate(("p", "q", "r", "s"))}
    others = {"table": floats(4, 4, 4), "tiny": np.float32(1e-3), "zero": ints(0), "two": ints(2)}
    places = (np.indices((4, 4), np.float32) + 0.5) / 7
    others |= {"boxes": np.float32([10, 13, 1.625, 30])[:, None, None], "centres": np.concatenate([places, places])}
    text = f"(float[2, 4, 4, 4] x) => (float[] y) {{ {nodes} }}"
    return renamed(parse(text, w=floats(4, 4, 1, 1), **vectors, **others), **names)


ROOT = "c = Conv (x, w)  e = Add (p, tiny)  d = Sqrt (e)"


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("a = Sub (x, p)  b = Mul (a, q)  y = Conv (b, w)", ""),
        ("t = Transpose <perm = [0, 3, 1, 2]> (x)  a = Mul (t, p)  b = Add (a, q)  y = Conv (b, w)", ""),
        ("a = Sub (x, table)  y = Conv (a, w)", ""),
        ("h = AveragePool <kernel_shape = [2, 2]> (x)  a = Sub (h, p)  y = Conv (a, w)", ""),
        ("h = Max (x, tiny)  l = Log (h)  a = Sub (l, p)  b = Mul (a, q)  y = Conv (b, w)", ""),
        ("a = Sub (x, p)  b = Div (a, q)  c = Conv (b, w)  d = Mul (c, q)  y = Add (d, p)", ""),
        ("c = Conv (x, w)  h = Gather <axis = 1> (c, two)  y = Mul (h, table)", ""),
        ("a = Add (x, table)  b = Mul (a, p)  y = Conv (b, w)", "table p"),
        ("c = Conv (x, w)  s0 = Sigmoid (c)  a = Add (s0, table)  y = Mul (a, p)", ""),
        ("c = Conv (x, w)  h = Slice (c, zero, two)  e = Exp (h)  y = Mul (e, p)", ""),
        ("c = Conv (x, w)  a = Mul (c, p)  y = Add (a, table)", "p table"),
        ("c = Conv (x, w)  a = Mul (c, boxes)  y = Add (a, centres)", ""),
        ("c = Conv (x, w)  a = Mul (c, p)  y = Add (a, centres)", "p"),
        ("c = Conv (x, w)  y = Add (c, boxes)", "boxes"),
        ("c = Conv (x, w)  a = Mul (c, boxes)  y = Conv (a, w)", "boxes"),
        ("c = Conv (x, w)  g = Sigmoid (c)  a = Mul (g, p)  y = Conv (a, w)", "p"),
        (f"{ROOT}  i = Reciprocal (d)  k = Mul (i, r)  a = Mul (c, k)"
         "  m = Mul (q, k)  o = Sub (s, m)  y = Add (a, o)", "r s"),
        (f"{ROOT}  k = Div (r, d)  a = Mul (c, k)  n = Neg (q)  m = Mul (n, k)  o = Add (m, s)  y = Add (a, o)", "r s"),
        (f"{ROOT}  m = Sub (c, q)  n = Div (m, d)  a = Mul (n, r)  y = Add (a, s)", "r s"),
    ],
)  # fmt: skip
def test_means_anchors_and_statistics_are_told_by_their_place(nodes, expected):
    module = load(model := over_images(nodes))
    assert trained(module) == {"w", *expected.split()}
    assert set(module.state_dict()) == {
        w.name for w in onnx_import.list_weights(module) if len(w.shape) > 1 and w.role != "unused"
    }
    assert_same(run(module, X), run_onnxruntime(model, X))


def coarse(values, step):
    return np.float32(np.round(values / step) * step)


GAIN, CELLS = floats(64, 1, 1), np.indices((32, 32), np.float32).reshape(2, -1)
PRIORS = [np.stack([*(CELLS + 0.5) / 33, *np.full((2, 1024), size)], 1) for size in (0.1, 0.27, 0.4)]


@pytest.mark.parametrize(
    ("op", "values", "is_trained"),
    [
        pytest.param("Mul", coarse(1 + 0.003 * GAIN, 2**-7), True, id="a gain near 1 in bfloat16"),
        pytest.param("Mul", coarse(1 + 0.3 * GAIN, 2**-4), True, id="a gain in fixed point"),
        pytest.param("Mul", np.int8(16 + 40 * abs(GAIN).clip(0, 2)), True, id="a quantized gain"),
        pytest.param("Add", np.float32([0] * 4 + [-4.6] * 60)[:, None, None], True, id="a bias of prior odds"),
        pytest.param("Add", 0.37 * np.sign(floats(64, 4, 4)), True, id="a binary table"),
        pytest.param("Add", np.float32(np.stack(PRIORS, 1).reshape(-1, 4)), False, id="prior boxes"),
        pytest.param("Mul", np.float32(np.repeat([8, 16], [6400, 1600]))[:, None], False, id="strides"),
    ],
)
def test_a_last_weight_of_few_bits_is_not_taken_for_anchors(op, values, is_trained):
    read = "DequantizeLinear (p, step)" if values.dtype == np.int8 else "Identity (p)"
    nodes = f"c = MatMul (x, w)  t = Tanh (c)  v = {read}  y = {op} (t, v)"
    model = parse(f"(float[1, 2] x) => (float[] y) {{ {nodes} }}", w=floats(2, 1), p=values, step=np.float32(1 / 16))
    assert ("p" in trained(load(model))) == is_trained


@pytest.mark.parametrize(
    ("name", "is_trained"),
    [
        *(
            (name, False)
            for name in ("head.anchor_grid", "pixel_mean", "bn/moving_mean:0", "rope.cos_cached", "strides")
        ),
        *((name, True) for name in ("pos_embed", "cls_token", "mean.bias", "log_std", "grid.layer_scale")),
    ],
)
def test_an_operand_is_told_by_its_name(name, is_trained):
    model = over_images("c = Conv (x, w)  a = Mul (c, p)  y = Conv (a, w)", p=name)
    assert (name in trained(load(model))) == is_trained
    assert name in trained(load(model, trainable={name: True}))


TURNS = 2 * np.pi * np.arange(17)[:, None] * np.arange(32) / 32
BANDS = np.maximum(1 - np.abs(np.arange(32) - np.geomspace(2, 28, 17)[:, None]) / 2.5, 0)
MATRICES = {
    "cosines": (np.cos(TURNS), False),
    "windowed sines": (np.sin(TURNS) * np.hanning(32), False),
    "cosine transform": (np.cos(np.pi * np.arange(17)[:, None] * (np.arange(32) + 0.5) / 32), False),
    "mel": (BANDS, False),
    "random": (floats(17, 32), True),
    "sparse": (np.maximum(floats(17, 32) - 1, 0), True),
    "filled": (np.ones((17, 32)), True),
    "identity": (np.eye(17, 32), True),
}


@pytest.mark.parametrize("name", MATRICES)
def test_a_basis_is_told_by_its_values(name):
    matrix, is_trained = MATRICES[name]
    filters = matrix[:, :, None] if name == "mel" else matrix[:, None]
    for node, weight in (("MatMul (x, w)", matrix.T), ("Conv (x, w, b)", filters)):
        model = parse(f"(float[] x) => (float[] y) {{ y = {node} }}", w=np.float32(weight), b=np.zeros(17, np.float32))
        assert bool(trained(load(model))) == is_trained, node


@pytest.mark.parametrize(
    ("nodes", "basis"),
    [
        ("y = MatMul (x, k)", np.cos(np.pi * np.arange(6) * (np.arange(10)[:, None] + 0.5) / 10)),
        ('y = Einsum <equation = "btn,fcn->btfc"> (x, k)', np.stack([np.cos(TURNS), np.sin(TURNS)], 1)),
        ("m = Mul (x, k)  y = ReduceSum (m)", np.cos(TURNS)),
        ("m = Mul (k, v)  y = Conv (x, m)", np.cos(TURNS)[:, None]),
        ("y = Conv (x, k)", np.stack([np.cos(TURNS), -np.sin(TURNS)], 1)),
        ("s = Softmax (x)  d = Conv (s, k)  y = Mul (d, v)", np.arange(16).reshape(1, 16, 1, 1)),
    ],
)
def test_a_basis_is_found_in_other_spellings(nodes, basis):
    arrays = {"k": np.float32(basis), "v": np.float32(np.hanning(32))}
    assert not trained(load(parse(f"(float[] x) => (float[] y) {{ {nodes} }}", **arrays)))
    arrays["k"] = floats(*basis.shape)
    assert "k" in trained(load(parse(f"(float[] x) => (float[] y) {{ {nodes} }}", **arrays)))


def fresh_blocks():
    def block(norm):
        return nn.Sequential(nn.Conv2d(4, 4, 1), norm, nn.Tanh())

    norms = (nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.LayerNorm(4), nn.LayerNorm(4))
    return nn.Sequential(OrderedDict((f"layer{index}", block(norm)) for index, norm in enumerate(norms, 1)))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_merged_ones_and_zeros_train_as_in_pytorch(dynamo, tmp_path):
    network = fresh_blocks()[2 * dynamo :]  # that exporter merges only when it also folds the batch norms
    module = load(export(network, X, tmp_path / "model.onnx", dynamo, keep_batch_norm=not dynamo))
    assert trained(module) == trained(network)
    for each in (module, network.to(DEVICE)):
        train_step(each, X, rate=0.1)
    for name, parameter in network.named_parameters():
        torch.testing.assert_close(module.get_parameter(name), parameter, rtol=1e-3, atol=1e-4)
    onnx_import.save(module, tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    assert_same(run_onnxruntime(tmp_path / "tuned.onnx", X), run(module, X), 1e-4)
    assert trained(load(tmp_path / "tuned.onnx")) == trained(network)


def test_zeros_without_names_are_parted_only_between_different_layers():
    nodes = "a = Conv (x, w, zeros)  b = Conv (a, w, zeros)  [other] y = Conv (b, v, zeros)"
    arrays = {"w": floats(4, 4, 1, 1), "v": floats(4, 4, 1, 1, seed=1), "zeros": np.zeros(4, np.float32)}
    module = load(parse(f"(float[2, 4, 4, 4] x) => (float[] y) {{ {nodes} }}", **arrays))
    assert trained(module) == {"w", "v", "zeros", "other/bias"}


def test_a_checkpoint_that_lacks_a_parted_weight_is_still_refused(tmp_path):
    module = load(export(fresh_blocks(), X, tmp_path / "model.onnx", False, keep_batch_norm=True))
    del (state := module.state_dict())["layer2.1.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*layer2\.1\.weight"):
        module.load_state_dict(state)


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_block_reaches_its_folded_convolutions(duplicate, tmp_path):
    network = nn.Sequential(OrderedDict(body=fresh_blocks()[:2], head=nn.Conv2d(4, 2, 1)))
    module = duplicate(load(export(network, X, tmp_path / "model.onnx", False)))
    module.body.layer1.requires_grad_(False)
    frozen = {parameter for parameter in module.parameters() if not parameter.requires_grad}
    assert frozen == set(module.get_submodule("/body/layer1/layer1.0/Conv").parameters()) and len(frozen) == 2
    module.body.layer2[0] = new = nn.Conv2d(4, 4, 3, padding=1).to(DEVICE)
    assert module.get_submodule("/body/layer2/layer2.0/Conv") is new
    assert set(module.body.parameters()) == set(module.parameters()) - set(module.head.parameters())
    network.body.layer2[0], network.body.layer2[1] = new, nn.Identity()
    assert_same(run(module, X), run(network.to(DEVICE), X), 1e-4)
    with pytest.raises(onnx_import.OnnxError, match="'layer1' is no layer"):
        module.body.layer1 = nn.Identity()
