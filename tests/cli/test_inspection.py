import json

import onnx
import pytest

from tests.onnx_import.support import floats, ints, parse


def test_parameters_flops_and_places_by_layer(tritonops_command):
    report = json.loads(tritonops_command("inspect model.onnx --json --shape x=2,3,6,6").out)
    layers = {layer["operator"]: (layer["place"], layer["parameters"], layer["flops"]) for layer in report["layers"]}
    assert layers["Conv"] == ("kernels", 4 * 27, 2 * (2 * 4 * 36) * 27)
    assert layers["BatchNormalization"] == ("kernels", 8, 0)
    assert layers["Gemm"] == ("kernels", 5 * 144 + 5, 2 * 2 * 5 * 144)
    assert (report["parameters"], report["flops"], report["unsupported"]) == (841, 18432, [])
    assert report["inputs"] == [{"name": "x", "type": "float32", "shape": ["N", 3, 6, 6]}]


def test_the_table(tritonops_command):
    result = tritonops_command("inspect model.onnx")
    assert result.code == 0
    assert "841 trainable parameters in 5 tensors" in result.out
    assert "9,216 FLOPs for 'x' (1, 3, 6, 6)" in result.out


def test_sizes_are_followed_through_shape_arithmetic(tritonops_command):
    text = """(float[N, 6] x) => (float[] y) {
        s = Shape (x)  to = Concat <axis = 0> (s, one)  r = Reshape (x, to)  e = Exp (r)  y = MatMul (e, w)
    }"""
    onnx.save(parse(text, 11, one=ints(1), w=floats(1, 7)), "old.onnx")
    layers = json.loads(tritonops_command("inspect old.onnx --json").out)["layers"]
    assert [layer["place"] for layer in layers] == ["host", "host", "kernels", "torch", "kernels"]
    assert (layers[-1]["shape"], layers[-1]["flops"]) == ([1, 6, 7], 2 * 6 * 7)


@pytest.mark.parametrize(
    "node", ["Conv (x, w)", "Conv <strides = [2, 2]> (x, w)", "MaxPool <kernel_shape = [3, 3], dilations = [2, 2]> (x)"]
)
def test_a_window_that_does_not_fit_is_refused(tritonops_command, node):
    onnx.save(
        parse(f"(float[1, 1, H, 9] x) => (float[] y) {{ [wide] y = {node} }}", w=floats(1, 1, 5, 5)), "tight.onnx"
    )
    assert tritonops_command("inspect tight.onnx --shape x=1,1,5,9").code == 0
    refused = tritonops_command("inspect tight.onnx --shape x=1,1,4,9")
    assert refused.code == 1 and "'wide'" in refused.err and "spans (5, 5), and does not fit (4, 9)" in refused.err


def test_every_unsupported_node_at_once(tritonops_command):
    model = parse("(float[1] x) => (float[1] y) { [p] a = local.First (x)  b = Relu (a)  [q] y = Second (b) }")
    onnx.save(model, "unknown.onnx")
    as_json, as_text = (tritonops_command(f"inspect unknown.onnx {option}") for option in ("--json", ""))
    assert (as_json.code, as_text.code) == (1, 1)
    assert [problem["operator"] for problem in json.loads(as_json.out)["unsupported"]] == ["local::First", "Second"]
    assert "node 'p' (local::First, opset 1)" in as_text.err
    assert "node 'q' (Second, opset 18)" in as_text.err


def test_a_node_that_reads_only_a_weights_shape_has_no_parameters(tritonops_command):
    text = "(float[2, 6] x) => (float[2, 7] y, int64[2] s) { s = Shape (w)  y = MatMul (x, w) }"
    onnx.save(parse(text, w=floats(6, 7)), "shaped.onnx")
    layers = json.loads(tritonops_command("inspect shaped.onnx --json").out)["layers"]
    assert {layer["operator"]: layer["parameters"] for layer in layers} == {"Shape": 0, "MatMul": 42}
