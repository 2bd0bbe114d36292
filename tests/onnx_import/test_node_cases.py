"""ONNX's own node cases, which the onnx wheel generates."""

import copy
import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from tests.harness import DEVICE, on_kernels
from tests.onnx_import.like_cuda import LikeCuda
from tritonops import onnx_import
from tritonops.onnx_import import backend
from tritonops.onnx_import.tensors import DTYPES

KERNEL_OPERATORS = (
    "Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool",
    "Reshape", "Concat", "MatMul", "Gemm", "Min", "Max", "Add", "Sub", "Mul", "Div", "Pow", "Mod", "And", "Or", "Xor",
    "Not", "PRelu", "BatchNormalization", "LRN", "Softmax", "Relu", "LeakyRelu", "Dropout",
)  # fmt: skip

# Its expected values count ceil_mode's overhang in the divisor, unlike the other cases, PyTorch and onnxruntime.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# onnx 1.24 corrected the expected values of these.
OUTDATED = {
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_linear_align_corners",
    "test_resize_downsample_scales_cubic_align_corners",
}
# The expected values are draws of numpy's generator. Other tests check these operators by their statistics.
RANDOM = r"bernoulli|training_dropout(_default)?(_mask)?$|randomuniformlike"
# Their tolerance is finer than the rounding errors in their expected values, in PyTorch's gelu or in float16's steps.
# They differ by at most 5e-7, or by one last bit of float16, and are allowed a few roundings of their type instead.
FINER_THAN_THEIR_TYPE = r"dft_inverse(_opset19)?$|geglu(_float16|_approximate_none)?(_expanded)?$|4d_causal_fp16"


@functools.cache
def tensor_cases():
    """Those whose inputs and outputs are all tensors of types that torch has."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    ports = {case.name: [*case.model.graph.input, *case.model.graph.output] for case in cases}
    return [case for case in cases if all(port.type.tensor_type.elem_type in DTYPES for port in ports[case.name])]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_right(case, prepared, inputs):
    outputs = prepared.run(inputs)
    for actual, expected in zip(outputs, map(as_array, case.data_sets[0][1]), strict=True):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        if re.search(RANDOM, case.name):
            continue
        if expected.dtype.kind in "biu":
            close = np.array_equal(actual, expected)
        else:
            # ONNX's runner widens the tolerance for bfloat16 in the same way.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            atol = (
                max(case.atol, 4 * np.finfo(expected.dtype).eps)
                if re.search(FINER_THAN_THEIR_TYPE, case.name)
                else case.atol
            )
            with np.errstate(invalid="ignore"):
                close = np.allclose(actual.astype(float), expected.astype(float), rtol, atol, equal_nan=True)
        if not close:
            return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("like_cuda", [False, True], ids=["plain", "like CUDA"])
def test_nearly_all_are_right_and_the_others_are_refused(like_cuda):
    if like_cuda and DEVICE != "cpu":
        pytest.skip("a GPU needs no imitation")
    right, wrong, refused = [], [], []
    for case in tensor_cases():
        try:
            prepared, inputs = backend.prepare(case.model, DEVICE.upper()), case.data_sets[0][0]
        except onnx_import.UnsupportedError:
            refused.append(case.name)
            continue
        if like_cuda:
            prepared.module = LikeCuda(prepared.module)
        (right if is_right(case, prepared, inputs) else wrong).append(case.name)
    print(f"{len(right)} right, {len(wrong)} wrong and {len(refused)} refused of {len(tensor_cases())}")
    assert set(wrong) <= {DISPUTED, *(OUTDATED if onnx.__version__.startswith("1.23") else ())}
    assert len(right) >= 0.98 * len(tensor_cases()), refused


def with_initializers(case):
    """The model with all inputs but the first stored in it."""
    model, (first, *rest) = copy.deepcopy(case.model), case.data_sets[0][0]
    for formal, value in zip(model.graph.input[1:], rest, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(as_array(value), formal.name))
    del model.graph.input[1:]
    return model, [first]


@pytest.mark.slow
@pytest.mark.parametrize("op_type", KERNEL_OPERATORS)
def test_kernel_operators_are_right_on_the_kernels(op_type):
    cases = [case for case in tensor_cases() if [node.op_type for node in case.model.graph.node] == [op_type]]
    cases = [case for case in cases if case.name != DISPUTED and "expanded" not in case.name]
    if not cases:
        pytest.skip("this version of onnx has no case for the operator")
    launched = 0
    for case in cases:
        for model, inputs in ((case.model, case.data_sets[0][0]), with_initializers(case)):
            with on_kernels(target=None, sanitize=False, must_launch=False) as launches:
                assert is_right(case, backend.prepare(model, DEVICE.upper()), inputs), case.name
            launched += bool(launches)
            computes = op_type not in ("Reshape", "Dropout") and not re.search("one_input|empty|zero_dim", case.name)
            assert launches or not computes or not as_array(case.data_sets[0][1][0]).size, case.name
    print(f"{op_type}: {len(cases)} cases")
    assert launched or op_type == "Reshape"  # which is a view
