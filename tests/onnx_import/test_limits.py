"""A small file cannot make loading take unbounded time or memory."""

import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.onnx_import.support import floats, ints, parse, run
from tritonops import onnx_import


def calling_functions(depth, calls):
    """Each function calls the next `calls` times, and the last one negates."""
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    bodies = ["  ".join(f"t{i + 1} = local.F{level + 1} (t{i})" for i in range(calls)) for level in range(depth)]
    functions = [f"{header} F{level} (t0) => (t{calls}) {{ {body} }}" for level, body in enumerate(bodies)]
    last = f"{header} F{depth} (p) => (q) {{ q = Neg (p) }}"
    return parse("\n".join(["(float[2] x) => (float[2] y) { y = local.F0 (x) }", *functions, last]))


def nested_branches(depth):
    model = parse("(float[2] x, bool c) => (float[2] y0) { }")
    graph = model.graph
    for level in range(depth):
        otherwise = onnx.parser.parse_graph(f"e () => (float[2] z{level}) {{ z{level} = Identity (x) }}")
        graph.node.append(helper.make_node("If", ["c"], [f"y{level}"], else_branch=otherwise))
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.append(helper.make_node("Neg", ["x"], [f"y{depth}"]))
    return model


def doubling(op_type, attributes=""):
    nodes = "  ".join(f"t{i + 1} = {op_type} {attributes} (t{i}, t{i})" for i in range(80))
    return parse(f"() => (int64[?] t80) {{ {nodes} }}", t0=ints(3))


def boundless_models():
    """Each with what loading it must come to."""
    huge, text = ints(10**6, 10**6), "(int64[2000000000] x) => (float[] y) {{ y = {} }}"
    recursive = '<domain: "local", opset_import: ["local" : 1]> F (p) => (q) { q = local.F (p) }'
    return [
        (calling_functions(40, 2), "the limit is 500,000"),
        (calling_functions(80, 1), "nest more than 64"),
        (parse(f"(float[2] x) => (float[2] y) {{ y = local.F (x) }} {recursive}"), "calls itself"),
        (nested_branches(40), "nest"),
        (nested_branches(2000), "nest"),
        (parse("() => (float[] y) { y = ConstantOfShape (s) }", s=huge), "loaded"),
        (parse("() => (int64[] y) { y = Expand (one, s) }", one=ints(1), s=huge), "loaded"),
        (parse("() => (int64[] y) { y = Range (a, b, a) }", a=np.int64(1), b=np.int64(10**15)), "loaded"),
        (doubling("Concat", "<axis = 0>"), "loaded"),
        (doubling("Mul"), "loaded"),
        (parse(text.format("ConstantOfShape (x)")), "loaded"),
        (parse(text.format("Expand (w, x)"), w=floats(1)), "loaded"),
        (parse(text.format("Reshape (w, x)"), w=floats(1)), "loaded"),
    ]


def load_under_caps():
    models = boundless_models()
    used = 1024 * int(re.findall(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(resource.getrusage(resource.RUSAGE_SELF).ru_utime) + 20,) * 2)
    for index, (model, expected) in enumerate(models):
        try:
            outcome = onnx_import.load(model) and "loaded"
        except onnx_import.OnnxError as error:
            outcome = str(error)
        assert expected in outcome, (index, outcome)
    print(len(models), "as expected")


@pytest.mark.slow
def test_within_half_a_gigabyte_and_twenty_seconds():
    script = f"from {__name__} import load_under_caps; load_under_caps()"
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True)
    assert result.stdout == b"13 as expected\n", result.stderr.decode()


def test_deep_models_within_the_limits():
    np.testing.assert_array_equal(run(calling_functions(60, 1), floats(2))[0], -floats(2))
    np.testing.assert_array_equal(run(nested_branches(25), floats(2), True)[0], -floats(2))


def side_by_side(count, last):
    """Convolutions of one input, which are all outputs or are joined by the node `last`."""
    names = [f"c{index}" for index in range(count)]
    nodes = "  ".join(f"{name} = Conv (x, w)" for name in names) + (
        f"  y = {last} ({', '.join(names)})" if last else ""
    )
    outputs = "float[] y" if last else ", ".join(f"float[] {name}" for name in names)
    return parse(f"(float[1, 2, 3] x) => ({outputs}) {{ {nodes} }}", w=floats(2, 2, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda times: calling_functions(8 + times.bit_length(), 2),
        lambda times: side_by_side(250 * times, "Concat <axis = 1>"),
        lambda times: side_by_side(250 * times, "Sum"),
        lambda times: side_by_side(250 * times, ""),
    ],
    ids=["functions", "branches", "addends", "outputs"],
)
def test_loading_takes_linear_time(make):
    seconds = []
    for model in (make(1), make(1), make(16)):
        start = time.process_time()
        onnx_import.load(model)
        seconds.append(time.process_time() - start)
    assert seconds[2] < 3 * 16 * seconds[1], seconds
