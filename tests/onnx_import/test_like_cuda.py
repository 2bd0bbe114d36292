"""Handlers whose results hang on the last bit, or on an op that CUDA lacks."""

import numpy as np
import pytest
import torch

from tests.harness import DEVICE
from tests.onnx_import.like_cuda import LikeCuda
from tests.onnx_import.support import assert_same, floats, ints, load, one_node, run, run_onnxruntime
from tritonops import onnx_import
from tritonops.onnx_import import registry


def on_gpu(model, *inputs):
    module = load(model)
    return run(module if DEVICE == "cuda" else LikeCuda(module), *inputs)


def assert_like_onnxruntime(op_type, *inputs, opset=18, **attributes):
    model = one_node(op_type, inputs, opset, **attributes)
    assert_same(on_gpu(model, inputs[0]), run_onnxruntime(model, inputs[0]))


@pytest.mark.parametrize("bins", [7, 14])
def test_roi_align_takes_as_many_samples(bins):
    rois = np.float32([[0, 0, bins * count, bins * count] for count in range(1, 16)])
    inputs = floats(1, 1, 100, 100), rois, np.zeros(len(rois), np.int64)
    model = one_node("RoiAlign", inputs, output_height=bins, output_width=bins)
    assert_same(on_gpu(model, inputs[0]), run_onnxruntime(model, inputs[0]), 1e-4)


def test_a_crop_keeps_its_edge_pixels():
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear", "extrapolation_value": 99.0}
    for old, new in [(4, 92), (4, 94), (7, 92), (7, 94)]:
        (y,) = on_gpu(one_node("Resize", [floats(old), np.float32([0, 1]), None, ints(new)], **options), floats(old))
        assert_same([y], [np.interp(np.linspace(0, old - 1, new), range(old), floats(old)).astype(np.float32)])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_integer_mean_is_exact(dtype):
    for count in (49, 98, 103):
        assert_like_onnxruntime("ReduceMean", np.array([[1] * count, [-2] * count], dtype), ints(1))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("equation", ["bij,bjk->bik", "...ij, ...jk", "aij,bjk->", "bij,bjk->kb", "...ij,...jk->k...i"])
def test_an_integer_einsum_is_exact(equation, dtype):
    bound = int(np.iinfo(dtype).max ** 0.5 / 2)
    a, b = (np.random.default_rng(0).integers(-bound, bound, shape).astype(dtype) for shape in ((2, 3, 4), (2, 4, 5)))
    assert_same(on_gpu(one_node("Einsum", [a, b], equation=equation), a), [np.einsum(equation, a, b)])


def test_a_dynamic_scale_is_onnxruntimes():
    for seed in range(20):
        model = one_node("DynamicQuantizeLinear", [floats(8, seed=seed)], outputs=3)
        assert_same(on_gpu(model, floats(8, seed=seed)), run_onnxruntime(model, floats(8, seed=seed)), 0)


def test_a_float16_running_sum_does_not_stall():
    x = np.ones((3000, 2), np.float16)
    assert on_gpu(one_node("CumSum", [x, np.int64(0)]), x)[0][-1].tolist() == [3000, 3000]


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_booleans_are_scattered(reduction):
    x, at, updates = np.array([False, True, False]), ints(0, 0, 1), np.array([True, False, False])
    expected = [True, True, False] if reduction in ("add", "max") else [False] * 3
    assert on_gpu(one_node("ScatterElements", [x, at, updates], reduction=reduction), x)[0].tolist() == expected


@pytest.mark.skipif(DEVICE == "cuda", reason="tests the imitation")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: x + torch.ones(2), "on the host and on the GPU"),
        (lambda x: x * x.cpu(), "on the host and on the GPU"),
        (lambda x: torch.zeros(2, device="cpu") + 1, "a result is on the host"),
        (lambda x: x.numpy(), "numpy"),
        (lambda x: x.long() @ x.long(), "not implemented"),
    ],
)
def test_the_imitation_sees_a_planted_fault(fault, message, monkeypatch):
    monkeypatch.setattr(registry, "_HANDLERS", {})
    onnx_import.register("Neg")(fault)
    with pytest.raises(RuntimeError, match=message):
        on_gpu(one_node("Neg", [floats(2)]), floats(2))
