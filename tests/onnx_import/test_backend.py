"""ONNX's own runner drives the importer."""

import unittest
import warnings
from pathlib import Path

import numpy as np
import onnx.backend.test
import pytest

from tests.harness import DEVICE
from tests.onnx_import.support import assert_same, floats, one_node, run, small_network
from tritonops import onnx_import
from tritonops.onnx_import import backend

LIGHT_MODELS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))


def test_onnx_runner():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runner = onnx.backend.test.BackendTest(backend, __name__)
    runner.include(f"^test_(basic_conv_with_padding|loop13_seq|if_opt|sequence_map_add_2_sequences)_{DEVICE}$")
    result = unittest.TestResult()
    runner.test_suite.run(result)
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) == 4


def test_inputs_and_outputs_by_name():
    x = floats(2, 3, 6, 6)
    assert_same([backend.run_model(small_network(), {"x": x}, DEVICE.upper())["y"]], run(small_network(), x))


def test_run_node():
    x = floats(3)
    assert_same(backend.run_node(onnx.helper.make_node("Max", ["a", "b"], ["c"]), [x, -x]), [np.abs(x)])


def test_compatibility():
    assert backend.is_compatible(small_network())
    assert not backend.is_compatible(one_node("Unknown", [floats(2)]))
    with pytest.raises(onnx_import.OnnxError, match="'TPU' is not available"):
        backend.prepare(small_network(), "TPU")


@pytest.mark.slow
@pytest.mark.parametrize("path", LIGHT_MODELS, ids=lambda path: path.stem)
def test_light_models(path):
    """The inputs and tolerances are those of ONNX's runner."""
    x = (np.arange(3 * 224 * 224).reshape(1, 3, 224, 224) / (3 * 224 * 224)).astype(np.float32)
    expected = onnx.numpy_helper.to_array(onnx.load_tensor(path.with_name(f"{path.stem}_output_0.pb")))
    np.testing.assert_allclose(run(path, x)[0], expected, rtol=2e-3 if "densenet" in path.stem else 1e-3, atol=1e-7)
