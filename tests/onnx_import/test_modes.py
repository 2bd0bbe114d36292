"""Batch norm and dropout as loaded, in training and in inference."""

import copy

import numpy as np
import pytest
import torch

from tests.harness import on_kernels
from tests.onnx_import.support import (
    assert_same,
    floats,
    load,
    one_node,
    parse,
    run,
    run_onnxruntime,
    tensor,
    train_step,
)
from tritonops import onnx_import

X = floats(3, 2, 4)
SCALE, SHIFT, MEAN, VAR = floats(2), floats(2, seed=1), floats(2, seed=2), floats(2) ** 2 + 1
NEW_MEAN, NEW_VAR = 0.75 * MEAN + 0.25 * X.mean((0, 2)), 0.75 * VAR + 0.25 * X.var((0, 2))


def normalized(mean, var):
    return ((X.T - mean[:, None]) / np.sqrt(var[:, None] + np.float32(1e-5)) * SCALE[:, None] + SHIFT[:, None]).T


def batch_norm(**options):
    return load(one_node("BatchNormalization", [X, SCALE, SHIFT, MEAN, VAR], 15, momentum=0.75, **options))


def statistics(module):
    return [module.x3.cpu().numpy(), module.x4.cpu().numpy()]


def test_train_and_eval_switch_batch_norm_with_onnx_momentum():
    module = batch_norm()
    assert not module.training
    with on_kernels(target=None):
        assert_same(run(module, X), [normalized(MEAN, VAR)])
        assert_same(run(module.train(), X), [normalized(X.mean((0, 2)), X.var((0, 2)))])
        assert_same(statistics(module), [NEW_MEAN, NEW_VAR])
        assert_same(run(module.eval(), X), [normalized(NEW_MEAN, NEW_VAR)])


def test_a_training_node_is_a_pure_function_until_it_is_switched():
    module = copy.deepcopy(batch_norm(training_mode=1, outputs=3))
    with on_kernels(target=None):
        for _ in range(2):
            assert_same(run(module, X), [normalized(X.mean((0, 2)), X.var((0, 2))), NEW_MEAN, NEW_VAR])
    assert_same(run(module.eval(), X), [normalized(MEAN, VAR), MEAN, VAR])


def test_statistics_that_are_inputs_are_never_written():
    inputs = [torch.tensor(array) for array in (X, SCALE, SHIFT, MEAN, VAR)]
    batch_norm(fed=5).cpu().train()(*inputs)
    assert_same([inputs[3].numpy(), inputs[4].numpy()], [MEAN, VAR])


def test_statistics_that_an_exporter_merged_are_trained_and_saved_apart(tmp_path):
    model = parse(
        """(float[3, 2, 4] x) => (float[3, 2, 4] y) {
            mean2 = Identity (zeros)  var2 = Identity (ones)
            a = BatchNormalization (x, ones, shift, zeros, ones)
            b = Exp (a)
            y = BatchNormalization (b, ones, shift, mean2, var2)
        }""",
        ones=np.ones(2, np.float32),
        zeros=np.zeros(2, np.float32),
        shift=SHIFT,
    )
    module = load(model)
    onnx_import.save(module, tmp_path / "same.onnx")
    assert (tmp_path / "same.onnx").read_bytes() == model.SerializeToString()
    train_step(module, X, rate=0)
    assert_same(
        [module.ones.detach().cpu().numpy(), module.zeros.cpu().numpy()], [np.ones(2, np.float32), 0.1 * X.mean((0, 2))]
    )
    assert not torch.equal(module.zeros, module.mean2)
    onnx_import.save(module, tmp_path / "tuned.onnx")
    assert_same(run_onnxruntime(tmp_path / "tuned.onnx", X), run(module, X))


ONES = np.ones((100, 100), np.float32)


def assert_drops(y, ratio):
    assert np.mean(y == 0) == pytest.approx(ratio, abs=0.02)
    np.testing.assert_allclose(y[y != 0], 1 / (1 - ratio), rtol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "opset", "attributes", "ratio"),
    [([], 7, {"ratio": 0.25}, 0.25), ([np.float32(0.75)], 13, {}, 0.75), ([], 13, {}, 0.5)],
)
def test_train_switches_dropout_on_with_its_ratio(inputs, opset, attributes, ratio):
    torch.manual_seed(0)
    module = load(one_node("Dropout", [ONES, *inputs], opset, **attributes))
    assert_same(run(module, ONES), [ONES])
    with on_kernels(target=None):
        assert_drops(*run(module.train(), ONES), ratio)
    assert_same(run(module.eval(), ONES), [ONES])


@pytest.mark.parametrize("fed", [1, 3])
def test_a_training_dropout_drops_as_loaded_and_returns_its_mask(fed):
    torch.manual_seed(0)
    inputs = [ONES, np.float32(0.25), np.bool_(True)]
    module = load(one_node("Dropout", inputs, outputs=2, fed=fed))
    with on_kernels(target=None):
        y, mask = run(module, *inputs[:fed])
    assert_drops(y, 0.25)
    np.testing.assert_array_equal(mask, y != 0)
    assert_same(run(module.eval(), *inputs[:fed]), [ONES, ONES > 0])


@pytest.mark.parametrize("fuse", [False, True])
def test_gradients_pass_through_statistics_that_the_graph_computes(fuse):
    """That is how a batch norm without running statistics is exported."""
    model = parse(
        """(float[3, 2, 4] x) => (float[3, 2, 4] y) {
            kept = ReduceMean <axes = [0, 2]> (x)  mean = Squeeze (kept)  centred = Sub (x, kept)
            square = Mul (centred, centred)  var = ReduceMean <axes = [0, 2], keepdims = 0> (square)
            y = BatchNormalization (x, scale, shift, mean, var)
        }""",
        opset=15,
        scale=SCALE,
        shift=SHIFT,
    )
    module, x, dy = load(model, fuse=fuse), tensor(X).requires_grad_(), tensor(floats(3, 2, 4, seed=1))
    leaves = (x, module.scale, module.shift)
    expected = torch.nn.functional.batch_norm(x, None, None, module.scale, module.shift, training=True)
    torch.testing.assert_close(module(x), expected)
    torch.testing.assert_close(torch.autograd.grad(module(x), leaves, dy), torch.autograd.grad(expected, leaves, dy))


def test_a_training_norm_without_running_statistics_ignores_eval():
    model = parse(
        """(float[3, 2, 4] x) => (float[3, 2, 4] y) {
            mean = ReduceMean <axes = [0, 2], keepdims = 0> (stale)  var = Abs (mean)
            y, m, v = BatchNormalization <training_mode = 1> (x, scale, shift, mean, var)
        }""",
        opset=15,
        scale=SCALE,
        shift=SHIFT,
        stale=floats(3, 2, 4, seed=1),
    )
    assert_same(run(copy.deepcopy(load(model).eval()), X), [normalized(X.mean((0, 2)), X.var((0, 2)))])
