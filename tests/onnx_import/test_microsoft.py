"""The operators that onnxruntime's tools write, against onnxruntime itself."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper

from tests.harness import DEVICE, on_kernels
from tests.onnx_import.support import assert_same, floats, load, one_node, run, run_onnxruntime, tensor
from tritonops import onnx_import
from tritonops.onnx_import import registry


def model_of(op_type, inputs, attributes):
    settings = {"domain": "com.microsoft", "opset": 21} | attributes
    model = one_node(op_type, inputs, **settings)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, [array for array in inputs if array is not None][: settings.get("fed", 1)]


def levels(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(*shape, seed=0):
    return (np.abs(floats(*shape, seed=seed)) + 1) / 100


def i32(values):
    return np.array(values, np.int32)


def quantized(*shape, seed=0):
    return [levels(*shape, seed=seed), np.float32(0.02 + seed / 100), np.uint8(120 + seed)]


IMAGE, FILTERS, TOKENS = floats(2, 4, 6, 6), floats(4, 4, 3, 3) / 6, floats(2, 5, 8)
GAMMA, BETA, BIAS = (floats(8, seed=seed) for seed in range(3))
QKV = [TOKENS, floats(8, 24) / 3, floats(24)]
APART = [TOKENS, floats(2, 7, 8), floats(2, 7, 12)]
KEPT = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
IDS, TABLES = [i32([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]]), 1 - KEPT], [floats(11, 8), floats(7, 8), floats(2, 8)]
PADDED, HEADS, RESULT = {"pads": [1, 1, 1, 1]}, {"num_heads": 2}, [np.float32(0.05), np.uint8(100)]
NBITS = {"K": 40, "N": 6, "block_size": 16}

# Each float tensor after the fed ones is a weight.
FLOAT_CASES = [
    ("FusedConv", [IMAGE, FILTERS], {"activation": "Relu", "strides": [2, 1], "dilations": [1, 2]}),
    ("FusedConv", [IMAGE, FILTERS, floats(4), floats(2, 4, 6, 6, seed=1)], {"activation": "Tanh", **PADDED}),
    ("FusedConv", [IMAGE, FILTERS[:, :2]], {"activation": "LeakyRelu", "activation_params": [0.3], "group": 2}),
    ("FusedConv", [IMAGE, FILTERS], {"activation": "Clip", "activation_params": [-0.5, 1.0], "auto_pad": "SAME_LOWER"}),
    ("FusedConv", [IMAGE[:, :, 0], FILTERS[:, :, 0]], {"activation": "HardSigmoid", "activation_params": [0.4, 0.3]}),
    ("FusedGemm", [floats(3, 8), floats(8, 8), BIAS], {"activation": "Sigmoid", "alpha": 0.5, "beta": 2.0}),
    (
        "FusedGemm",
        [floats(8, 3), floats(5, 8)],
        {"activation": "Elu", "activation_alpha": 0.7, "transA": 1, "transB": 1},
    ),
    (
        "FusedGemm",
        [floats(3, 8), floats(8, 5)],
        {"activation": "Selu", "activation_alpha": 1.2, "activation_gamma": 3.0},
    ),
    ("FusedMatMul", [TOKENS, floats(3, 5)], {"alpha": 0.25, "transA": 1, "transB": 1}),
    ("FusedMatMul", [floats(8), floats(3, 8)], {"transA": 1, "transB": 1}),
    ("FusedMatMul", [floats(4, 2, 3, 5), floats(6, 2, 3, 5)], {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
    ("Gelu", [TOKENS], {}),
    ("BiasGelu", [TOKENS, BIAS], {}),
    ("FastGelu", [TOKENS, BIAS], {}),
    ("QuickGelu", [TOKENS], {}),
    ("QuickGelu", [TOKENS], {"alpha": 1.0}),
    ("LayerNormalization", [TOKENS, GAMMA, BETA], {"domain": "", "opset": 11, "epsilon": 0.1}),
    ("SimplifiedLayerNormalization", [TOKENS, floats(5, 8)], {"domain": "", "opset": 14, "axis": 1, "epsilon": 0.1}),
    ("SkipLayerNormalization", [TOKENS, floats(5, 8), GAMMA, BETA, BIAS], {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [TOKENS, floats(2, 5, 8, seed=1), GAMMA, BIAS], {"fed": 2}),
    ("EmbedLayerNormalization", [*IDS, *TABLES, GAMMA, BETA, KEPT], {"outputs": 3, "fed": 2}),
    (
        "EmbedLayerNormalization",
        [IDS[0], None, *TABLES[:2], None, GAMMA, BETA, None, i32([[6, 0, 2, 2, 1]])],
        {"outputs": 2},
    ),
    ("Attention", QKV, HEADS),
    ("Attention", [*QKV, i32([5, 2])], HEADS | {"scale": 0.3}),
    ("Attention", [*QKV, i32([5, 4, 1, 2])], HEADS),
    ("Attention", [*QKV, KEPT], HEADS | {"mask_filter_value": -1.0, "unidirectional": 1}),
    ("Attention", [*QKV, i32(floats(2, 5, 5) > -1), None, floats(1, 2, 5, 5)], HEADS),
    ("Attention", [TOKENS, floats(8, 20), floats(20)], HEADS | {"qkv_hidden_sizes": [4, 4, 12]}),
    ("Attention", [*QKV, None, floats(2, 2, 2, 3, 4)], HEADS | {"unidirectional": 1, "outputs": 2}),
    ("MultiHeadAttention", [*APART, floats(28), i32([7, 3])], HEADS | {"fed": 3}),
    ("MultiHeadAttention", [TOKENS, floats(2, 2, 5, 4), floats(2, 2, 5, 4, seed=1), None, KEPT], HEADS | {"fed": 3}),
    (
        "MultiHeadAttention",
        [
            TOKENS,
            floats(2, 5, 8, seed=1),
            -TOKENS,
            None,
            None,
            floats(2, 1, 5, 8),
            floats(2, 2, 3, 4),
            floats(2, 2, 3, 4, seed=1),
        ],
        HEADS | {"unidirectional": 1, "outputs": 3, "fed": 3},
    ),
]

# Weights of 7 bits, since on some processors onnxruntime's sums of two products saturate.
MATRIX, COLUMNS = levels(8, 24, dtype=np.int8) // 2, [scales(24), levels(24, dtype=np.int8) // 32]
QUANTIZED_CASES = [
    ("QuantizeLinear", [IMAGE, scales(6), levels(6)], {"axis": 2}),
    ("QuantizeLinear", [IMAGE, np.float32(1e-4), np.int16(3)], {}),
    ("DequantizeLinear", [levels(2, 4, 3, dtype=np.int16), scales(4), levels(4, dtype=np.int16)], {}),
    ("QLinearAdd", [*quantized(2, 4, 3), *quantized(4, 1, seed=1), *RESULT], {}),
    (
        "QLinearMul",
        [levels(90) // 9, RESULT[0], np.uint8(3), levels(90, seed=1), np.float32(0.0031), np.uint8(9), RESULT[0]],
        {},
    ),
    ("QLinearSigmoid", [*quantized(3, 9), np.float32(1 / 256), np.uint8(0)], {}),
    ("QLinearLeakyRelu", [*quantized(3, 9), *RESULT], {"alpha": 0.3}),
    ("QLinearSoftmax", [*quantized(2, 3, 4), np.float32(1 / 256), np.uint8(0)], {"axis": 1, "onnx_opset": 13}),
    ("QLinearSoftmax", [*quantized(2, 3, 4), np.float32(1 / 256), np.uint8(0)], {"axis": 1, "onnx_opset": 11}),
    ("QLinearAveragePool", [*quantized(2, 3, 6, 6), *RESULT], {"kernel_shape": [3, 3], "strides": [2, 2], **PADDED}),
    ("QLinearAveragePool", [*quantized(2, 6, 5, 3), *RESULT], {"kernel_shape": [2, 3], "channels_last": 1}),
    ("QLinearGlobalAveragePool", [*quantized(2, 3, 4, 5), np.float32(0.0043), np.uint8(128)], {"channels_last": 0}),
    ("QLinearGlobalAveragePool", [*quantized(2, 3, 4, 5), np.float32(0.0043), np.uint8(128)], {"channels_last": 1}),
    ("QLinearConcat", [*RESULT, *quantized(2, 3), *quantized(2, 5, seed=1)], {"axis": -1, "fed": 3}),
    ("QLinearWhere", [floats(3, 4) > 0, *quantized(3, 4), *quantized(4, seed=1), *RESULT], {}),
    (
        "QLinearConv",
        [*quantized(2, 5, 6, 4), *quantized(3, 4, 2, 2), np.float32(0.2), np.uint8(128)],
        {"channels_last": 1},
    ),
    ("NhwcMaxPool", [levels(2, 5, 6, 3)], {"kernel_shape": [2, 3], "strides": [2, 1]}),
    ("QGemm", [*quantized(3, 8), MATRIX, *COLUMNS, i32(range(0, 2400, 100))], {"alpha": 0.5}),
    (
        "QGemm",
        [*quantized(8, 3), *quantized(5, 8, seed=1), None, np.float32(0.2), np.uint8(99)],
        {"transA": 1, "transB": 1},
    ),
    ("MatMulIntegerToFloat", [levels(2, 5, 8), MATRIX, RESULT[0], COLUMNS[0], RESULT[1], COLUMNS[1], floats(24)], {}),
    ("DynamicQuantizeMatMul", [TOKENS, MATRIX, *COLUMNS, floats(24)], {}),
    (
        "QAttention",
        [levels(2, 5, 8), MATRIX, floats(24), np.float32(0.01), COLUMNS[0], KEPT, np.uint8(128), COLUMNS[1]],
        HEADS,
    ),
    (
        "QEmbedLayerNormalization",
        [
            *IDS,
            *(levels(*shape) for shape in [(11, 8), (7, 8), (2, 8), (8,)]),
            levels(8, seed=1),
            KEPT,
            *scales(5),
            *levels(5),
        ],
        {"outputs": 2, "epsilon": 1e-5},
    ),
    ("MatMulNBits", [floats(2, 3, 40), levels(6, 3, 8), scales(18)], NBITS),
    ("MatMulNBits", [floats(3, 40), levels(6, 3, 8), scales(6, 3), levels(6, 2), None, floats(6)], NBITS),
    ("MatMulNBits", [floats(3, 40), levels(6, 3, 8), scales(18), floats(18) + 7], NBITS),
    (
        "MatMulNBits",
        [floats(3, 48), levels(6, 3, 8), scales(18), floats(18) + 7, i32(np.arange(48) % 3)],
        NBITS | {"K": 48},
    ),
    ("MatMulNBits", [floats(3, 40), levels(6, 3, 16), scales(18), levels(18)], NBITS | {"bits": 8}),
    ("MatMulNBits", [floats(3, 40), levels(6, 3, 4), scales(18)], NBITS | {"bits": 2}),
    ("GatherBlockQuantized", [levels(11, 16), IDS[0], scales(11, 2)], {"block_size": 16}),
    ("GatherBlockQuantized", [levels(11, 24), IDS[0], scales(11, 3), levels(11, 2)], {"block_size": 16}),
    (
        "GatherBlockQuantized",
        [(levels(11, 20) % 16).astype(helper.tensor_dtype_to_np_dtype(TensorProto.UINT4)), IDS[0], scales(11, 2)],
        {"block_size": 16, "fed": 0},
    ),
]


def table(cases):
    return pytest.mark.parametrize("case", cases, ids=[f"{index}-{case[0]}" for index, case in enumerate(cases)])


@table(FLOAT_CASES)
def test_a_float_operator_matches_on_the_kernels_and_trains_and_saves(case, tmp_path):
    model, fed = model_of(*case)
    module = load(model)
    is_delegated = DEVICE == "cuda" and model.graph.node[0].op_type in ("FusedGemm", "FusedMatMul")  # to cuBLAS
    with on_kernels(target=None, sanitize=False, must_launch=not is_delegated):
        assert_same(run(module, *fed), run_onnxruntime(model, *fed))

    weights = [each.name for each in model.graph.initializer if each.data_type == TensorProto.FLOAT]
    assert set(dict(module.named_parameters())) == set(weights)
    if not weights:
        return
    # One step along the gradient must change onnxruntime's result for the saved file as the gradient foretells.
    results = module.train()(*map(tensor, fed))
    y = results[0] if isinstance(results, tuple) else results
    (y * tensor(floats(*y.shape, seed=9))).sum().backward()
    length = sum(weight.grad.square().sum().item() for weight in module.parameters()) ** 0.5
    losses = []
    for rate in (1e-3, -2e-3):
        torch.optim.SGD(module.parameters(), abs(rate) / length, maximize=rate > 0).step()
        onnx_import.save(module, tmp_path / "stepped.onnx")
        losses.append((run_onnxruntime(tmp_path / "stepped.onnx", *fed)[0] * floats(*y.shape, seed=9)).sum(dtype=float))
    assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(length, rel=1e-2)


@table(QUANTIZED_CASES)
def test_a_quantized_operator_matches_and_keeps_its_scales_fixed(case):
    op_type, inputs, attributes = case
    model, fed = model_of(op_type, inputs, attributes)
    for attribute in model.graph.node[0].attribute:
        attribute.name = attribute.name.removeprefix("onnx_")  # `one_node` takes `opset` for the model's.
    module = load(model)
    with on_kernels(target=None, sanitize=False, must_launch="MatMul" in op_type or "Gemm" in op_type):
        results = run(module, *fed)
    for ours, theirs in zip(results, run_onnxruntime(model, *fed), strict=True):
        if theirs.dtype.kind == "f":
            assert_same([ours], [theirs])
        else:  # A tie may round either way.
            gaps = np.abs(ours.astype(int) - theirs)
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and gaps.max() <= 1 and gaps.mean() < 0.1
    biases = [array for array in inputs[1:] if array is not None and array.dtype.kind == "f" and array.min() < 0]
    assert len(list(module.parameters())) == len(biases)


@pytest.mark.parametrize("each_column", [False, True])
def test_a_dynamically_quantized_lstm(each_column):
    shape = (2, 16) if each_column else (2,)
    ranges = [scales(*shape) / 2, np.zeros(shape, np.int8), scales(*shape, seed=1) / 2, np.zeros(shape, np.int8)]
    w, r = (levels(2, size, 16, dtype=np.int8) // 2 for size in (6, 4))
    inputs = [floats(5, 3, 6), w, r, floats(2, 32), i32([5, 2, 4]), None, None, None, *ranges]
    model, fed = model_of("DynamicQuantizeLSTM", inputs, {"hidden_size": 4, "direction": "bidirectional", "outputs": 3})
    assert_same(run(model, *fed), run_onnxruntime(model, *fed), 5e-3)  # onnxruntime also rounds the state to 8 bits.


def test_what_onnxruntime_cannot_run_on_a_cpu():
    packed = floats(2, 5, 2, 3, 4)
    q, k, v = torch.tensor(packed).double().permute(3, 0, 2, 1, 4)
    expected = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2).float().numpy()
    for inputs in ([packed], [packed[:, :, :, 0].reshape(2, 5, 8), packed[:, :, :, 1:]]):
        model, fed = model_of("MultiHeadAttention", inputs, HEADS)
        assert_same(run(model, *fed), [expected])
    model, fed = model_of(
        "QLinearReduceMean", [*quantized(3, 5), np.float32(0.02), np.uint8(120)], {"axes": [1], "keepdims": 0}
    )
    assert_same(run(model, *fed), [fed[0].mean(1).round().astype(np.uint8)])


def test_packed_zero_points_count_beside_a_group_index():
    """onnxruntime ignores them there, so it gets the same ones as floats."""
    packed, inputs = levels(6, 1), [floats(3, 32), levels(6, 2, 8), scales(12)]
    zeros = packed, np.concatenate([packed % 16, packed // 16], 1).astype(np.float32)
    (ours, fed), (theirs, _) = (
        model_of("MatMulNBits", [*inputs, each, i32(np.arange(32) % 2)], NBITS | {"K": 32}) for each in zeros
    )
    assert_same(run(ours, *fed), run_onnxruntime(theirs, *fed))


def test_every_operator_has_a_case():
    defined = {op_type for domain, op_type in registry._HANDLERS if domain == "com.microsoft"}
    assert defined - {case[0] for case in FLOAT_CASES + QUANTIZED_CASES} == {"DynamicQuantizeLSTM", "QLinearReduceMean"}


@table([case for case in FLOAT_CASES if "Attention" in case[0]])
def test_attention_with_sizes_that_the_file_leaves_free(case):
    model, fed = model_of(*case)
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.Clear()
    assert_same(run(model, *fed), run_onnxruntime(model, *fed))


def test_a_fused_convolution_is_one_launch_and_takes_any_batch():
    attributes = {"activation": "Relu", "fed": 1, **PADDED}
    model, _ = model_of("FusedConv", [IMAGE[:1], FILTERS, floats(4), IMAGE[:1]], attributes)
    model.graph.node[0].input[3] = "x0"
    with on_kernels(target=None, sanitize=False) as launches, torch.no_grad():
        (y,) = run(load(model, dynamic_batch=True), IMAGE)
    assert len([launch for launch in launches if "repack" not in launch.name]) == 1
    assert_same([y], [np.concatenate([run_onnxruntime(model, sample[None])[0] for sample in IMAGE])])


@pytest.mark.parametrize(
    "case, said",
    [
        (("Conv", [IMAGE, FILTERS], {"domain": "com.microsoft.nchwc"}), "one kind of processor.*ORT_ENABLE_EXTENDED"),
        (("FusedConv", [IMAGE, FILTERS], {"activation": "Exp"}), "the activation 'Exp' is not supported"),
        (("FusedConv", [IMAGE, FILTERS], {"activation": "Clip"}), "Clip takes 2 activation_params"),
        (("FusedConv", [IMAGE, FILTERS], {"stride": 2}), "no attribute 'stride'"),
        (("Attention", QKV, HEADS | {"do_rotary": 1}), "do_rotary"),
        (("Attention", QKV, HEADS | {"window": 1}), "window"),
        (("Attention", [TOKENS, None, floats(24)], HEADS), "an input that it needs is missing"),
        (("Attention", QKV, {"num_heads": 3}), "num_heads=3 does not divide"),
        (("Attention", [*QKV, i32(np.ones((2, 1, 9, 9)))], HEADS), "a mask with 4 axes"),
        (
            ("SkipLayerNormalization", [TOKENS, TOKENS, GAMMA], {"outputs": 2}),
            r"its output 1 \('y1'\) is not supported",
        ),
        (("MatMulNBits", [floats(3, 40), levels(6, 3, 8), scales(18)], NBITS | {"bits": 3}), "bits=3"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(case, said):
    model, _ = model_of(*case)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft.nchwc", 1))
    with pytest.raises(onnx_import.UnsupportedError, match=said):
        load(model)
