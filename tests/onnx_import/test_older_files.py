"""Opsets before 7, withdrawn operators, and MXNet's batch norm. The oracle is numpy."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.onnx_import.support import assert_same, floats, ints, load, one_node, parse, run, run_onnxruntime
from tritonops import onnx_import

X, C = floats(3, 3, 4, 5), floats(3)  # as many samples as channels, so that a wrong axis still fits
PER_CHANNEL = C[:, None, None]
NORM = [X, C, C + 1, C - 1, C**2]
NORMALIZED = (X - PER_CHANNEL + 1) / np.sqrt(PER_CHANNEL**2 + 1e-5) * PER_CHANNEL + PER_CHANNEL + 1


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes", "expected"),
    [
        ("Add", 6, [X, C], {"broadcast": 1, "axis": 1}, X + PER_CHANNEL),
        ("Sub", 1, [X, C], {"broadcast": 1, "axis": 0, "consumed_inputs": [0, 0]}, X - PER_CHANNEL[..., None]),
        ("Mul", 6, [X, floats(3, 4)], {"broadcast": 1, "axis": -3}, X * floats(3, 4)[..., None]),
        ("Div", 6, [X, floats(5)], {"broadcast": 1}, X / floats(5)),
        ("Greater", 1, [X, C], {"broadcast": 1, "axis": 1}, X > PER_CHANNEL),
        ("PRelu", 6, [X, C], {}, np.where(X > 0, X, X * PER_CHANNEL)),
        ("Gemm", 6, [X[0, 0], floats(5, 3), C], {"broadcast": 1}, X[0, 0] @ floats(5, 3) + C),
        ("BatchNormalization", 1, NORM, {"is_test": 1, "consumed_inputs": [0, 0, 0, 1, 1]}, NORMALIZED),
        *(("BatchNormalization", opset, NORM, {"spatial": 0}, NORMALIZED) for opset in (6, 8, 9, 12)),
        ("BatchNormalization", 9, NORM, {"spatial": 1}, NORMALIZED),
        ("Dropout", 6, [X], {"is_test": 1, "ratio": 0.5}, X),
        ("Cast", 1, [X], {"to": "INT32"}, X.astype(np.int32)),
        ("Concat", 1, [X, X], {}, np.concatenate([X, X], 1)),
        ("Reshape", 4, [X], {"shape": [0, -1]}, X.reshape(3, -1)),
        ("Pad", 1, [X], {"paddings": [0, 0, 1, 0, 0, 0, 0, 2]}, np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)])),
        ("Tile", 1, [X, np.float32(2), np.float32(3)], {}, np.tile(X, [1, 1, 1, 2])),
        ("Upsample", 1, [X], {"height_scale": 2.0, "width_scale": 3.0}, X.repeat(2, 2).repeat(3, 3)),
        ("GlobalLpPool", 1, [X], {"p": 2.0}, np.sqrt((X**2).sum((2, 3), keepdims=True))),
        ("Selu", 1, [X], {}, 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
        ("ImageScaler", 7, [X], {"scale": 0.5, "bias": C.tolist()}, 0.5 * X + PER_CHANNEL),
        ("Affine", 1, [X.astype(np.float64)], {"alpha": 2.0, "beta": -1.0}, 2.0 * X.astype(np.float64) - 1),
        ("Scale", 8, [X], {"scale": 3.0}, 3 * X),
        ("ScaledTanh", 9, [X], {"alpha": 2.0, "beta": 0.5}, 2 * np.tanh(0.5 * X)),
        ("ParametricSoftplus", 7, [X], {"alpha": 2.0, "beta": 0.5}, 2 * np.log1p(np.exp(0.5 * X))),
        ("ThresholdedRelu", 7, [X], {"alpha": -0.5}, np.where(X > -0.5, X, 0)),
        ("Crop", 7, [X], {"border": [1, 2, 0, 1]}, X[:, :, 2:-1, 1:]),
        ("Crop", 11, [X], {"border": [2, 1, 0, 0], "scale": [2, 3]}, X[:, :, 1:3, 2:5]),
        ("ConstantFill", 6, [ints(2, 3)], {"input_as_shape": 1, "value": 2.0}, np.full((2, 3), 2, np.float32)),
    ],
)
def test_an_old_node_is_right_and_saves_in_a_form_that_runs(op_type, opset, inputs, attributes, expected, tmp_path):
    model = one_node(op_type, inputs, opset, **attributes)
    before, module = model.SerializeToString(), load(model)
    assert_same(run(module, inputs[0]), [expected])
    onnx_import.save(module, tmp_path / "saved.onnx")
    assert_same(run_onnxruntime(tmp_path / "saved.onnx", inputs[0]), [expected])
    assert model.SerializeToString() == before


@pytest.mark.parametrize("shape", ["N, 3, H, W", ""], ids=["free sizes", "unknown rank"])
def test_a_chain_of_old_nodes_trains_only_its_weights(shape):
    text = f"""(float[{shape}] x) => (float[] y) {{
        s = ImageScaler <scale = 2.0, bias = [1.0, 2.0, 3.0]> (x)  a = Add <broadcast = 1, axis = 1> (s, b)
        p = PRelu (a, slopes)  shape = Constant <value = int64[2] {{0, -1}}> ()  y = Reshape (p, shape)
    }}"""
    module = load(parse(text, 6, b=C, slopes=C + 1))
    a = 2 * X + np.float32([1, 2, 3])[:, None, None] + PER_CHANNEL
    assert_same(run(module, X), [np.where(a > 0, a, a * (PER_CHANNEL + 1)).reshape(3, -1)])
    assert set(dict(module.named_parameters())) == {"b", "slopes"}


def test_mxnets_batch_norm_is_a_layer_and_a_true_spatial_0_is_not_mistaken_for_it():
    assert isinstance(load(one_node("BatchNormalization", NORM, 9, spatial=0)).only, torch.nn.BatchNorm2d)
    each = [floats(3, 4, 5, seed=seed) ** 2 for seed in range(4)]
    expected = (X - each[2]) / np.sqrt(each[3] + 1e-5) * each[0] + each[1]
    assert_same(run(one_node("BatchNormalization", [X, *each], 8, spatial=0), X), [expected])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (one_node("LpPool", [X], 1, p=2.5, kernel_shape=[2, 2]), "'p'"),
        (one_node("Affine", [X], 7, gamma=1.0), "'gamma'"),
        (one_node("Crop", [X], 7, border=[1]), "Crop"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_by_name(model, message):
    with pytest.raises(onnx_import.UnsupportedError, match=f"'only'.*{message}"):
        load(model)


def test_classical_machine_learning_is_said_to_be_out_of_scope():
    model = parse("(float[1, 2] x) => (float[1, 2] y) { y = ai.onnx.ml.Scaler <scale = [2.0]> (x) }")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    with pytest.raises(onnx_import.UnsupportedError, match="out of scope"):
        load(model)


EXPORTED = sorted(Path(onnx.__file__).parent.glob("backend/test/data/pytorch-*/*"))


@pytest.mark.skipif(not EXPORTED, reason="onnx ships PyTorch 0.3's exports only before version 1.24")
def test_the_opset_6_exports_that_onnx_ships():
    for folder in EXPORTED:
        inputs, outputs = (
            [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted(folder.glob(f"*_0/{side}_*"))]
            for side in ("input", "output")
        )
        assert_same(run(folder / "model.onnx", *inputs), outputs, 1e-4)
