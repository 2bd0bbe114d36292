"""Subgraphs and local functions."""

import copy

import numpy as np
import pytest
import torch

from tests.onnx_import.support import assert_matches_onnxruntime, floats, ints, load, parse, run, tensor

BRANCH = parse(
    """(float[2, 3] x, bool c) => (float[2, 3] y) {
        h = Relu (x)
        y = If (c) <
            then_branch = a () => (float[2, 3] t) { t = Mul (h, w) },
            else_branch = b () => (float[2, 3] e) <float[3] inner = {1.0, 2.0, 3.0}> {
                p = Sub (x, w)
                e = If (c) <then_branch = c () => (float[2, 3] u) { u = Neg (p) },
                            else_branch = d () => (float[2, 3] v) { q = Mul (p, inner)  v = Add (q, h) }>
            }>
    }""",
    w=floats(3),
)
LOOP = parse(
    """(float[3] x, int64 n, bool go) => (float[3] last, float[?, 3] all) {
        last, all = Loop (n, go, x) <body = b (int64 i, bool c, float[3] s) => (bool more, float[3] t, float[3] u) {
            k = Cast <to = 1> (i)  p = Mul (s, w)  t = Add (p, k)  u = Add (t, x)  more = Less (i, stop)
        }>
    }""",
    w=floats(3),
    stop=np.int64(3),
)


@pytest.mark.parametrize("condition", [True, False])
def test_branches_use_outer_values(condition):
    assert_matches_onnxruntime(BRANCH, floats(2, 3), condition)


def test_weights_in_and_around_branches_are_trained():
    module = copy.deepcopy(load(BRANCH))
    x = tensor(floats(2, 3))
    module(x, tensor(False)).sum().backward()
    assert [name for name, _ in module.named_parameters()] == ["w", "inner"]
    torch.testing.assert_close(module.w.grad, -2 * module.inner)
    torch.testing.assert_close(module.inner.grad, (x - module.w).sum(0))


@pytest.mark.parametrize(("count", "go"), [(2, True), (9, True), (0, True), (2, False)])
def test_loop_stops_by_count_or_condition(count, go):
    assert_matches_onnxruntime(LOOP, floats(3), np.int64(count), go)


def test_counted_loop_whose_state_grows_compiles_whole():
    model = parse(
        """(float[N] x) => (float[?] y) {
            y = Loop (n, yes, x) <body = b (int64 i, bool c, float[?] s) => (bool more, float[?] t) {
                more = Identity (c)  size = Shape (s)  ones = Expand (one, size)  t = Concat <axis = 0> (s, ones)
            }>
        }""",
        n=np.int64(3),
        yes=np.bool_(True),
        one=np.float32(1),
    )
    module = torch.compile(load(model), fullgraph=True, backend="eager")
    np.testing.assert_array_equal(run(module, floats(2))[0], [*floats(2), *[1] * 14])


def test_scan_along_other_axes_and_backwards():
    model = parse(
        """(float[2] start, float[2, 4] x) => (float[2] total, float[2, 4] y) {
            total, y = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                             scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[2] s, float[2] e) => (float[2] t, float[2] u) {
                    p = Mul (s, w)  t = Add (p, e)  u = Neg (t)
                }
            > (start, x)
        }""",
        w=floats(2),
    )
    assert_matches_onnxruntime(model, floats(2, seed=1), floats(2, 4))


def test_a_branch_chosen_by_a_size():
    model = parse(
        """(float[N, 3] x) => (float[] y) {
            n = Shape <end = 1> (x)  single = Equal (n, one)
            y = If (single) <then_branch = a () => (float[] t) { t = Squeeze (x, zero) },
                             else_branch = b () => (float[] e) { e = Identity (x) }>
        }""",
        one=ints(1),
        zero=ints(0),
    )
    for rows in (1, 2):
        assert_matches_onnxruntime(model, floats(rows, 3))


def test_local_functions_with_attributes_share_their_constants():
    model = parse(
        """(float[2, 3] x) => (float[2, 3] y) { h = local.Outer <a = 0.5> (x)  y = local.Inner (h) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <a> (p) => (q) { r = local.Inner <slope: float = @a> (p)  q = Neg (r) }
        <domain: "local", opset_import: ["" : 17]>
        Inner <slope: float = 0.25> (p) => (q) {
            gain = Constant <value = float[3] {1.5, 2.0, 3.0}> ()
            s = Mul (p, gain)
            q = LeakyRelu <alpha: float = @slope> (s)
        }"""
    )
    module, x, gain = load(model), floats(2, 3), np.float32([1.5, 2, 3])
    hidden = -np.maximum(x * gain, 0.5 * x * gain) * gain
    np.testing.assert_allclose(run(module, x)[0], np.maximum(hidden, 0.25 * hidden), rtol=1e-6)
    assert len(list(module.parameters())) == 1
