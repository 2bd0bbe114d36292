"""Which tensors become Parameters, and under which names."""

import numpy as np
import pytest
import torch

from tests.harness import DEVICE, on_kernels
from tests.onnx_import.support import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    load,
    parse,
    renamed,
    run,
    small_network,
    tensor,
)
from tritonops import onnx_import


def parameter_names(module):
    return {name for name, _ in module.named_parameters()}


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("k = Constant <value = float[2, 2, 1] {1, 2, 3, 4}> ()  y = Conv (x, k)", {"k"}),
        ("k = Constant <value_floats = [1.0, 2.0]> ()  y = Conv (x, filters, k)", {"filters", "k"}),
        ("b2 = Identity (b)  t = Conv (x, filters, b)  y = Conv (t, filters, b2)", {"filters", "b"}),
        ("t = MatMul (x, w)  y = Add (t, b)", {"w", "b"}),
        ("t = MatMul (x, w)  tied = Transpose (w)  y = MatMul (t, tied)", {"w"}),
        ("t = MatMul (x, w)  u = MatMul (t, twin)  y = Add (u, single)", {"w", "twin", "single"}),
        ("n = Shape <end = 1> (filters)  fill = Expand (single, n)  y = Conv (x, filters, fill)", {"filters"}),
        ("rows = Gather (w, order)  y = Add (x, rows)", {"w"}),
    ],
)
def test_each_weight_is_one_parameter(nodes, expected):
    weights = {"filters": floats(2, 2, 1), "w": floats(2, 2), "twin": floats(2, 2), "b": floats(2), "single": floats(1)}
    model = parse(f"(float[3, 2, 2] x) => (float[3, 2, 2] y) {{ {nodes} }}", order=ints(1, 0), **weights)
    module = load(model)
    assert parameter_names(module) == set(module.state_dict()) == expected
    with on_kernels(target=None, must_launch=DEVICE == "cpu" or "MatMul" not in nodes):  # a plain GEMM is cuBLAS's
        assert_matches_onnxruntime(model, floats(3, 2, 2))
        module(tensor(floats(3, 2, 2))).square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in module.parameters())


SETTINGS = parse(
    """(float[1, 2, 2, 2] x) => (float[] y) {
        a = Add (x, epsilon)  b = Pow (a, exponents)  c = Add (b, causal)  d = Mul (c, keep)  e = Mul (d, gain)
        f = Div (e, deviation)  g = Resize (f, , scales)  y = BatchNormalization (g, gain, gain, mean, var)
    }""",
    epsilon=np.float32([1e-5]),
    exponents=np.float32([2, 3]),
    causal=np.float32([[0, -1e4], [0, 0]]),
    keep=np.float32([[1, 0], [1, 1]]),
    gain=np.float32([1, 1]),
    deviation=np.float32([0.2, 0.3]),
    scales=np.float32([1, 1, 2, 2]),
    mean=floats(2),
    var=floats(2) ** 2,
    spare=floats(2),
)


def test_settings_masks_and_statistics_are_not_trained():
    module = load(SETTINGS)
    assert parameter_names(module) == {"gain"}
    assert list(module.state_dict()) == ["gain", "mean", "var"]
    assert {weight.name: weight.role for weight in onnx_import.list_weights(module)} == {
        **dict.fromkeys(("exponents", "deviation", "scales"), "setting"),
        **dict.fromkeys(("causal", "keep"), "mask"),
        **dict.fromkeys(("mean", "var"), "statistic"),
        **{"epsilon": "scalar", "gain": "weight", "spare": "unused"},
    }


@pytest.mark.parametrize(
    ("name", "is_trained"), [("a.gamma", True), ("block_0.w_1", True), ("block_0.b_0", True), ("constant.0", False)]
)
def test_a_single_number_is_trained_by_its_name(name, is_trained):
    model = renamed(parse("(float[3] x) => (float[3] y) { y = Mul(x, k) }", k=floats(1)), k=name)
    assert parameter_names(load(model)) == ({name} if is_trained else set())


def test_the_fillers_of_an_exported_group_norm_are_not_trained():
    model = parse(
        """(float[1, 4, 3] x) => (float[1, 4, 3] y) {
            g = Reshape (x, groups)  n = InstanceNormalization (g, ones, zeros)  s = Shape (x)  r = Reshape (n, s)
            y = Mul (r, gain)
        }""",
        groups=ints(0, 2, -1),
        ones=np.ones(2, np.float32),
        zeros=np.zeros(2, np.float32),
        gain=np.ones((4, 1), np.float32),
    )
    assert parameter_names(load(model)) == {"gain"}


@pytest.mark.parametrize("op_type", ["InstanceNormalization", "LayerNormalization"])
@pytest.mark.parametrize(
    ("ones", "zeros", "trained"),
    [("val_1", "val_2", False), ("/n/Constant_output_0", "/n/Constant_1_output_0", False), ("scale", "B", True)],
)
def test_the_fillers_of_a_norm_without_weights_are_not_trained(op_type, ones, zeros, trained):
    text = f"(float[1, 3, 3] x) => (float[1, 3, 3] y) {{ y = {op_type} (x, ones, zeros) }}"
    model = renamed(parse(text, ones=np.ones(3, np.float32), zeros=np.zeros(3, np.float32)), ones=ones, zeros=zeros)
    assert parameter_names(load(model)) == ({ones, zeros} if trained else set())


def test_an_edited_bias_is_trained_but_a_canvas_and_a_masks_fill_are_not():
    model = parse(
        """(float[3] x, bool[3] keep) => (float[3] y) {
            b = ScatterElements (qkv_bias, at, zero)  c = ScatterElements (canvas, at, zero)
            s = Sum (x, b, c)  y = Where (keep, s, masked_bias)
        }""",
        qkv_bias=floats(3),
        canvas=np.ones(3, np.float32),
        at=ints(1),
        zero=np.float32([0]),
        masked_bias=np.float32(-1e4),
    )
    assert parameter_names(load(model)) == {"qkv_bias"}


def test_the_exporters_notes_tell_parameters_from_buffers():
    model = parse(
        """(float[2, 2] x) => (float[2, 2] y) {
            a = MatMul (x, frequencies)  b = Div (a, temperature)  c = Pow (b, p)  d = MatMul (c, turned)
            y = Sum (d, grid, frozen, shift)
        }""",
        temperature=np.float32(0.3),
        **{name: floats(2, 2) for name in ("frequencies", "p", "turned", "grid", "frozen", "shift")},
    )
    # As torch.onnx.export writes them.
    signature = """
# inputs
p_temperature: PARAMETER target='temperature'
p_p: PARAMETER target='p'
p_fc_weight: PARAMETER target='fc.weight'
b_frequencies: BUFFER target='frequencies' persistent=False
b_bn_mean: BUFFER target='bn.mean' persistent=True
x: USER_INPUT
"""
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    folded = {"turned": ["fc.weight"], "grid": ["val_3"], "frozen": ["bn.mean"], "shift": ["bn.mean", "fc.weight"]}
    for name, sources in folded.items():
        info = model.graph.value_info.add(name=name)
        info.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=str(sources))
    assert parameter_names(load(model)) == {"temperature", "p", "turned", "shift"}


def test_a_traced_constant_is_trained_only_as_a_matrix_or_a_bias():
    text = "(float[1, 2] x) => (float[1, 2] y) { c = Sub (x, mean)  p = MatMul (c, w)  y = Add (p, b) }"
    names = {"mean": "/Constant_output_0", "w": "/fc/Constant_output_0", "b": "/fc/Constant_1_output_0"}
    model = renamed(parse(text, mean=floats(2), w=floats(2, 2), b=floats(2)), **names)
    assert parameter_names(load(model)) == {names["w"], names["b"]}


def test_the_choice_can_be_overridden():
    module = load(SETTINGS, trainable={"epsilon": True, "gain": False})
    assert parameter_names(module) == {"epsilon"}
    assert "gain" in module.state_dict()
    x = floats(1, 2, 2, 2)
    assert_same(run(module, x), run(SETTINGS, x))
    module(tensor(x)).sum().backward()
    assert module.epsilon.grad.item() != 0


@pytest.mark.parametrize(("name", "message"), [("typo", "no initializer"), ("flat", "not a float tensor")])
def test_an_override_that_cannot_hold_is_refused(name, message):
    with pytest.raises(onnx_import.OnnxError, match=message):
        load(small_network(), trainable={name: True})


def test_dotted_names_are_submodules_and_filters_are_contiguous():
    module = load(small_network())
    assert parameter_names(module) == {"layers.0.weight", "bn.weight", "bn.bias", "fc.weight", "fc.bias"}
    assert set(module.state_dict()) - parameter_names(module) == {"bn.running_mean", "bn.running_var"}
    assert module.get_submodule("layers.0").weight.is_contiguous()


HOSTILE = "x\"); raise SystemExit('ran')\n#"
KEYS = {
    "onnx::Conv_12": "onnx::Conv_12",
    "/a/b c": "/a/b c",
    "class": "class_",
    "graph": "graph_",
    "weights": "weights",
    "é.中": "é.中",
    HOSTILE: "x_); raise SystemExit('ran')_#",
    "ﬁ\\": "fi_",
    "training": "training_",
    "code": "code_",
    "m.type": "m.type_",
    "a..b.": "a._.b._",
    "p": "p__",
    "p.q": "p.q",
    "p_": "p_",
}


def test_any_name_is_kept_or_mapped_as_documented():
    nodes = "  ".join(f"t{index + 1} = Add (t{index}, w{index})" for index in range(len(KEYS)))
    weights = {f"w{index}": floats(3, seed=index) for index in range(len(KEYS))}
    model = parse(f"(float[3] t0) => (float[3] t{len(KEYS)}) {{ {nodes} }}", **weights)
    model = renamed(model, t0=f"input {HOSTILE}", t1="self", t2="lambda", **dict(zip(weights, KEYS, strict=True)))
    module = load(model)
    assert {weight.name: weight.key for weight in onnx_import.list_weights(module)} == KEYS
    assert parameter_names(module) == set(KEYS.values())
    assert "SystemExit" not in module.code
    result = module(**{f"input {HOSTILE}": tensor(floats(3, seed=99))})
    torch.testing.assert_close(result, tensor(floats(3, seed=99) + sum(weights.values())))
    exported = torch.export.export(module, (tensor(floats(3, seed=99)),))
    torch.testing.assert_close(exported.module()(tensor(floats(3, seed=99))), result)
