"""Adding operators, and the refusal of those that are not there."""

import functools
import pickle
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import pytest
import torch

from tests.onnx_import.support import assert_same, floats, ints, load, one_node, parse, run
from tritonops import onnx_import
from tritonops.onnx_import import coverage, registry

X = floats(2, 3)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_HANDLERS", {key: list(found) for key, found in registry._HANDLERS.items()})


def test_an_operator_in_a_few_lines():
    @onnx_import.register("Roll", domain="local")
    def roll(x, gain, shifts: list[int], *, axis=0, mode: Literal["wrap"] = "wrap"):
        return (x * gain).roll(shifts, axis), -x

    text = "(float[2, 3] x) => (float[2, 3] y, float[2, 3] z) { h, z = local.Roll <%s> (x, g, s)  y = Div (h, g) }"
    module = pickle.loads(pickle.dumps(load(parse(text % "axis = 1", g=floats(3), s=ints(1)))))
    assert_same(run(module, X), [np.roll(X * floats(3), 1, 1) / floats(3), -X])
    assert [name for name, _ in module.named_parameters()] == ["g"]
    for attribute, message in (
        ('mode = "zero"', "mode='zero' is not supported"),
        ("speed = 2", "'speed' is not supported"),
    ):
        with pytest.raises(onnx_import.UnsupportedError, match=message):
            load(parse(text % attribute, g=floats(3), s=ints(1)))


@pytest.mark.parametrize("function", [lambda x: -x, torch.neg, functools.partial(torch.mul, other=-1)])
def test_dispatch_is_by_domain_and_any_callable_will_do(function):
    model = parse("(float[2, 3] x) => (float[2, 3] y) { h = local.Relu (x)  y = Relu (h) }")
    with pytest.raises(onnx_import.UnsupportedError, match="local::Relu"):
        load(model)
    onnx_import.register("Relu", domain="local")(function)
    assert_same(run(model, X), [np.maximum(-X, 0)])


def test_a_registration_replaces_a_built_in_one_from_its_opset_on():
    onnx_import.register("Neg", since=13)(torch.abs)
    assert_same(run(one_node("Neg", [X], 13), X) + run(one_node("Neg", [X], 12), X), [abs(X), -X])


def test_one_message_lists_every_unsupported_node():
    model = parse(
        """(float[2, 3] x, bool c) => (float[] y) {
            [first] a = local.Unknown (x)
            fine = Relu (a)
            [second] b = Pad <mode = "mirror"> (fine, pads)
            [third] d = Conv <speed = 1> (b, b)
            y = If (c) <then_branch = t () => (float[] p) { [fourth] p = Gelu (d) },
                        else_branch = e () => (float[] q) { q = Neg (d) }>
        }""",
        pads=ints(0, 0, 0, 0),
    )
    with pytest.raises(onnx_import.UnsupportedError) as raised:
        load(model)
    assert [problem.node for problem in raised.value.problems] == ["first", "second", "third", "fourth"]
    assert "node 'first' (local::Unknown, opset 1)" in str(raised.value)
    assert "node 'second' (Pad, opset 18): the attribute mode='mirror' is not supported" in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).problems == raised.value.problems


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (one_node("Relu", [X], 99), "may have changed since opset"),
        (one_node("Add", [X, ints(1)]), "not valid ONNX"),
        (one_node("Add", [X]), "do not fit"),
        (one_node("Add", [None, X]), "input 'A' is missing"),
        (one_node("Reshape", [X, ints(6)], 13, allowzero=1), "allowzero"),
        (one_node("Cast", [X], to=onnx.TensorProto.STRING), "element type string"),
        (one_node("MaxPool", [X[None]], kernel_shape=[2], strides=[0]), "strides"),
        (one_node("MaxPool", [X[None]], kernel_shape=[2], auto_pad="SAME"), "auto_pad='SAME'"),
    ],
)
def test_a_node_that_is_not_understood_is_refused_at_load(model, message):
    with pytest.raises(onnx_import.UnsupportedError, match=message):
        load(model)


def test_the_operator_table_is_up_to_date():
    written, generated = (Path(__file__).parents[2] / "docs/onnx-operators.md").read_text(), coverage.operator_table()
    if written.splitlines()[2] != generated.splitlines()[2]:
        pytest.skip("the table was generated with another version of onnx")
    assert written == generated
