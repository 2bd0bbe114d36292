"""Older opsets and corners that ONNX's node cases leave out, against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest
import torch

from tests.harness import on_kernels
from tests.onnx_import.support import assert_matches_onnxruntime, floats, ints, load, one_node, parse, run, tensor


def case(op_type, *inputs, opset=18, **attributes):
    return pytest.param(op_type, inputs, opset, attributes, id=f"{op_type}-{opset}")


def f32(*values):
    return np.array(values, np.float32)


X, IMAGE = floats(2, 3, 5), floats(2, 4, 5, 6)
NORM = [floats(3), floats(3, seed=1), floats(3, seed=2), floats(3) ** 2 + 1]
BYTES = np.arange(48, dtype=np.uint8).reshape(1, 3, 4, 4) * 5
QUANTIZED = [f32(0.1).reshape(()), np.uint8(7)]

ON_KERNELS = [
    case("Softmax", X, opset=11, axis=1),
    case("LogSoftmax", X, opset=11),
    case("BatchNormalization", X, *NORM, opset=7),
    case("BatchNormalization", X, *(np.tile(v[:, None], 5) for v in NORM), opset=7, spatial=0),
    case("PRelu", floats(2, 4, 3, 4), floats(4), opset=13),
    case("Div", ints(-7, 7, -7, 6), ints(2, -2, -2, 3), opset=14),
    case("Min", floats(2, 1, 4), floats(3, 1), floats(1), opset=13),
    case("Pow", ints(2, 3, -4), f32(2, 0.5, 3)),
    case("Clip", X, opset=7, min=-0.5, max=0.25),
    case("Clip", X * 9, np.float32(0), np.float32(6)),
    case("Gemm", floats(3, 2), floats(3, 4), floats(2, 1), opset=7, transA=1, alpha=0.5, beta=2.0),
    case("LRN", IMAGE, size=3, alpha=0.5),
    case("InstanceNormalization", X, *NORM[:2]),
    case("LayerNormalization", X, floats(3, 5), floats(3, 5, seed=1), axis=1),
    case("ReduceMean", IMAGE, ints(-1, -2), keepdims=0),
    case(
        "QLinearConv",
        BYTES,
        *QUANTIZED,
        BYTES[0, :2, :3, None, :1],
        f32(0.01, 0.02),
        np.uint8([3, 3]),
        *QUANTIZED,
        np.int32([50, -9]),
    ),
]
ON_TORCH = [
    case("Transpose", X, opset=21, perm=[2, 0, 1]),
    case("Reshape", floats(2, 3, 4), ints(0, 0, 2, -1), opset=14),
    case("Hardmax", X, opset=11),
    case("Slice", X, opset=9, starts=[1, -4], ends=[9, -1], axes=[1, 2]),
    case("Slice", X, ints(-100, 9), ints(-(2**63), -100), ints(1, 2), ints(-1, -2)),
    case("Split", X, opset=11, outputs=2, axis=-1, split=[2, 3]),
    case("Squeeze", floats(1, 3, 1), opset=11, axes=[-1]),
    case("Unsqueeze", X, opset=11, axes=[-1, 0]),
    case("Pad", X, opset=7, pads=[0, 1, -1, 0, 0, 2], value=1.5),
    case("Pad", X, ints(0, 2, -1, 1, 1, 2), mode="reflect"),
    case("Pad", X, ints(0, 7, -1, 1, 1, 2), opset=19, mode="wrap"),
    case("TopK", f32(1, 3, 3, 2, 3), opset=9, outputs=2, k=2),
    case("ReduceMax", X, opset=11, axes=[0, -1], keepdims=0),
    case("ReduceMean", ints(-7, 2, 1)),
    case("Gather", X, ints(-1, 0, 2, 1).reshape(2, 2), axis=-1),
    case("Gather", X, np.int64(-1), axis=1),
    case("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
    case("Upsample", IMAGE, f32(1, 1, 2, 3), opset=9, mode="linear"),
    case("Resize", IMAGE, f32(1, 1, 0.7, 1.7), opset=10),
    case("Resize", floats(1, 1, 10, 10), None, f32(1, 1, 0.7, 0.9)),
    case("Resize", IMAGE, None, f32(1, 1, 2, 2), opset=13, mode="linear", coordinate_transformation_mode="asymmetric"),
    case(
        "Resize", IMAGE, f32(), f32(), ints(2, 4, 3, 9), opset=11, coordinate_transformation_mode="tf_half_pixel_for_nn"
    ),
    case(
        "RoiAlign",
        IMAGE,
        f32(0, 0, 4, 3, -2, 1, 9, 2.5).reshape(2, 4),
        ints(1, 0),
        opset=10,
        output_height=2,
        output_width=3,
    ),
    case("DequantizeLinear", BYTES, f32(0.1, 0.2, 0.3), np.uint8([1, 2, 3]), opset=13),
    case("Elu", X, opset=7, alpha=0.5),
    case("Shrink", X, opset=9, bias=0.25),
    case("ThresholdedRelu", X, opset=10, alpha=0.25),
    case("MeanVarianceNormalization", IMAGE, opset=9),
]


@pytest.mark.parametrize(("op_type", "inputs", "opset", "attributes"), ON_KERNELS)
def test_on_kernels(op_type, inputs, opset, attributes):
    with on_kernels(target=None):
        assert_matches_onnxruntime(one_node(op_type, inputs, opset, **attributes), inputs[0])


@pytest.mark.parametrize(("op_type", "inputs", "opset", "attributes"), ON_TORCH)
def test_on_torch(op_type, inputs, opset, attributes):
    assert_matches_onnxruntime(one_node(op_type, inputs, opset, **attributes), inputs[0])


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize(mode, coordinates):
    targets = [[f32(1, 1, 2, 3)], [f32(1, 1, 1.4, 0.5)], [None, ints(2, 4, 13, 4)], [None, ints(2, 4, 1, 12)]]
    for target, rounding in itertools.product(targets, ["floor", "round_prefer_floor"]):
        attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        assert_matches_onnxruntime(one_node("Resize", [IMAGE, None, *target], **attributes), IMAGE)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "gates", "attributes"),
    [
        ("RNN", 1, {}),
        ("GRU", 3, {"clip": 0.7}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"clip": 0.7}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_with_lengths_and_states(op_type, gates, attributes, direction):
    ways, x = 1 + (direction == "bidirectional"), floats(5, 4, 2)
    weights = [floats(ways, gates * 3, 2), floats(ways, gates * 3, 3), floats(ways, gates * 6)]
    inputs = [x, *weights, np.int32([5, 2, 0, 1]), floats(ways, 4, 3)]
    inputs += [floats(ways, 4, 3, seed=1), floats(ways, 9)] if op_type == "LSTM" else []
    outputs = 3 if op_type == "LSTM" else 2
    model = one_node(op_type, inputs, outputs=outputs, hidden_size=3, direction=direction, **attributes)
    assert_matches_onnxruntime(model, x)


def test_recurrent_activations_take_their_parameters_in_order():
    x = floats(4, 2, 2)
    attributes = {"activations": ["HardSigmoid", "LeakyRelu"], "activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    assert_matches_onnxruntime(one_node("GRU", [x, floats(1, 9, 2), floats(1, 9, 3)], hidden_size=3, **attributes), x)


@pytest.mark.parametrize(("first", "second", "keep"), [(1, 1, 1), (0, 1, 1), (1, 1, 0)])
def test_only_a_true_log_softmax_is_recognized(first, second, keep):
    model = parse(
        f"""(float[3, 3] x) => (float[3, 3] y) {{
            m = ReduceMax (x, a)  z = Sub (x, m)  e = Exp (z)  s = ReduceSum <keepdims = {keep}> (e, b)
            l = Log (s)  y = Sub (z, l)
        }}""",
        a=ints(first),
        b=ints(second),
    )
    assert_matches_onnxruntime(model, floats(3, 3))
    assert ("log_softmax" in load(model).code) == (first == keep == 1)


def test_sequences():
    model = parse(
        """(float[4, 3] x) => (float[?, ?] y, int64 n, float[3] row) {
            rows = SplitToSequence <keepdims = 0> (x)
            fewer = SequenceErase (rows, one)
            row = SequenceAt (rows, last)
            more = SequenceInsert (fewer, row, one)
            n = SequenceLength (fewer)
            y = ConcatFromSequence <axis = 1, new_axis = 1> (more)
        }""",
        one=np.int64(1),
        last=np.int64(-1),
    )
    assert_matches_onnxruntime(model, floats(4, 3))


def test_four_bit_weights():
    model = parse(
        "(float[2, 200] x) => (float[2, 200] y) { w = DequantizeLinear (q, s) y = Mul (x, w) }", 21, s=np.float32(0.5)
    )
    levels = np.arange(200) % 16 - 8
    model.graph.initializer.append(onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [200], levels))
    assert_matches_onnxruntime(model, floats(2, 200))


@pytest.mark.parametrize(
    ("op_type", "attributes", "mean", "deviation"),
    [
        ("RandomNormalLike", {"mean": 2.0, "scale": 3.0}, 2, 3),
        ("RandomUniformLike", {"low": 1.0, "high": 4.0}, 2.5, 3 / 12**0.5),
        ("RandomNormal", {"shape": [100, 100]}, 0, 1),
        ("RandomUniform", {"shape": [100, 100]}, 0.5, 1 / 12**0.5),
        ("Bernoulli", {}, 0.2, 0.4),
    ],
)
def test_noise_has_the_right_statistics(op_type, attributes, mean, deviation):
    inputs = [] if "shape" in attributes else [np.full((100, 100), 0.2, np.float32)]
    module = load(one_node(op_type, inputs, **attributes))
    torch.manual_seed(0)
    first, second = run(module, *inputs) + run(module, *inputs)
    assert first.shape == (100, 100)
    assert not np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.04 * deviation)


@pytest.mark.parametrize("op_type", ["Elu", "Selu", "Celu", "Softplus", "Mish"])
def test_gradients_stay_finite_for_large_inputs(op_type):
    x = tensor(f32(-200, 0.5, 200)).requires_grad_()
    load(one_node(op_type, [f32(0, 0, 0)]))(x).sum().backward()
    assert x.grad.isfinite().all()


def test_a_quantize_and_dequantize_pair_has_the_gradient_of_fake_quantization():
    scales, zeros = f32(0.004, 0.01, 0.1), np.array([0, 100, -3], np.int8)
    model = parse(
        "(float[2, 3, 5] x) => (float[2, 3, 5] y) { q = QuantizeLinear (x, s, z)  y = DequantizeLinear (q, s, z) }",
        s=scales,
        z=zeros,
    )
    x, dy = tensor(X).requires_grad_(), tensor(floats(2, 3, 5, seed=1))
    y = load(model)(x)
    expected = torch.fake_quantize_per_channel_affine(x, tensor(scales), tensor(zeros).int(), 1, -128, 127)
    assert torch.equal(y, expected)
    torch.testing.assert_close(torch.autograd.grad(y, x, dy), torch.autograd.grad(expected, x, dy))


REGIONS = np.array(
    [[0.3, 0.4, 4.6, 3.1], [1.1, 0.2, 2.2, 1.4], [-3.1, 1.3, 8.2, 6.7], [2.3, 0.1, 5.4, 2.9]], np.float32
)


@pytest.mark.parametrize(("mode", "ratio", "count"), [("avg", 0, 4), ("avg", 2, 4), ("max", 0, 4), ("avg", 0, 0)])
def test_roi_align_of_regions_of_mixed_sizes(mode, ratio, count):
    inputs = [IMAGE, REGIONS[:count], ints(1, 0, 0, 1)[:count]]
    model = one_node("RoiAlign", inputs, fed=3, mode=mode, sampling_ratio=ratio, output_height=2, output_width=3)
    assert_matches_onnxruntime(model, *inputs)


def test_max_roi_pool_of_regions_inside_and_across_the_edges():
    regions = np.concatenate([f32(1, 0, 0, 1)[:, None], REGIONS], 1)
    model = one_node("MaxRoiPool", [IMAGE, regions], fed=2, pooled_shape=[3, 4], spatial_scale=1.25)
    assert_matches_onnxruntime(model, IMAGE, regions)


def test_roi_align_has_gradients_for_the_image_and_the_regions():
    inputs = [IMAGE[:, :1], REGIONS + 0.013, ints(1, 0, 0, 1)]
    module = load(one_node("RoiAlign", inputs, fed=3, sampling_ratio=2, output_height=2), dtype=torch.float64)
    x, regions = (tensor(array).double().requires_grad_() for array in inputs[:2])
    assert torch.autograd.gradcheck(module, (x, regions, tensor(inputs[2])), fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("opset", [18, 20])
def test_a_group_norm_with_a_scale_for_each_group(opset):
    x = floats(2, 6, 3)
    model = one_node("GroupNormalization", [x, floats(2), floats(2, seed=1)], opset, num_groups=2)
    assert_matches_onnxruntime(model, x)
