"""Subgraphs and local functions."""

import copy

import numpy as np
import pytest
import torch

from tests.onnx_import.support import assert_matches_onnxruntime, assert_same, floats, ints, load, parse, run, tensor
from tritonops.onnx_import import UnsupportedError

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


@pytest.mark.parametrize("limit", ["n", ""])
def test_a_loop_without_a_first_condition_still_breaks(limit):
    model = parse(
        f"""(float[3] x) => (float[3] y) {{
            y = Loop ({limit or '""'}, "", x) <body = b (int64 i, bool c, float[3] s) => (bool more, float[3] t) {{
                t = Add (s, x)  more = Less (i, stop)
            }}>
        }}""",
        n=np.int64(9),
        stop=np.int64(2),
    )
    assert_matches_onnxruntime(model, floats(3))


def test_a_loop_that_cannot_end_is_refused():
    model = parse(
        """(float[3] x) => (float[3] y) {
            y = Loop ("", "", x) <body = b (int64 i, bool c, float[3] s) => (bool more, float[3] t) {
                t = Neg (s)  more = Identity (c)
            }>
        }"""
    )
    with pytest.raises(UnsupportedError, match="never ends"):
        load(model)


@pytest.mark.parametrize("count", [0, 2])
def test_a_loop_has_the_shapes_that_its_body_declares(count):
    model = parse(
        """(float[2, 3] x, int64[1] n, bool[1] go) => (float[] y, float[] states, int64[] counters) {
            y, states, counters = Loop (n, go, x) <
                body = b (int64[1] i, bool[1] c, float[2, 3] s) => (
                    bool[1] d, float[2, 3] t, float[2, 3] u, int64[1] j
                ) {
                    d = Identity (c)  t = Neg (s)  u = Abs (s)  j = Identity (i)
                }>
        }"""
    )
    assert_matches_onnxruntime(model, floats(2, 3), ints(count), [True])


def test_a_carried_value_may_change_its_rank():
    model = parse(
        """(float[3] x) => (float[] y, int64[?] ranks) {
            y, ranks = Loop (n, yes, x) <body = b (int64 i, bool c, float[?] s) => (bool d, float[] t, int64 rank) {
                d = Identity (c)  t = Unsqueeze (s, zero)  shape = Shape (s)  rank = Size (shape)
            }>
        }""",
        n=np.int64(3),
        yes=np.bool_(True),
        zero=ints(0),
    )
    assert_same(run(model, floats(3)), [floats(3).reshape(1, 1, 1, 3), ints(1, 2, 3)])


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_the_batched_scan_of_opset_8(lengths):
    model = parse(
        f"""(float[2, 3] start, float[2, 4, 3] x, int64[2] lengths) => (float[2, 3] total, float[2, 4, 3] y) {{
            total, y = Scan <num_scan_inputs = 2, directions = [0, 1],
                body = b (float[3] s, float[3] e, float[3] f) => (float[3] t, float[3] u) {{
                    p = Mul (s, f)  t = Add (p, e)  u = Neg (t)
                }}
            > ({lengths}, start, x, x)
        }}""",
        opset=8,
    )
    assert_matches_onnxruntime(model, floats(2, 3), floats(2, 4, 3), ints(4, 2))


def test_sequence_map_reads_outer_values_and_trains_its_weights():
    model = parse(
        """(float[4, 3] x, float[3] b) => (float[4, 3] y) {
            rows = SplitToSequence (x)  outer = Relu (b)
            mapped = SequenceMap (rows, b) <
                body = f (float[1, 3] row, float[3] same) => (float[1, 3] z) <float[3] w = {1.0, 2.0, 3.0}> {
                    p = Mul (row, w)  q = Add (p, outer)  z = Sub (q, same)
                }>
            y = ConcatFromSequence <axis = 0> (mapped)
        }"""
    )
    module, x, b = load(model), floats(4, 3), floats(3)
    assert_same(run(module, x, b), [x * np.float32([1, 2, 3]) + np.maximum(b, 0) - b])
    module(tensor(x), tensor(b)).sum().backward()
    torch.testing.assert_close(module.w.grad, tensor(x.sum(0)))


@pytest.mark.parametrize(("keepdims", "split", "rows"), [(0, 1, 2), (0, [1, 1], 2), (1, 1, 2), (1, 2, 3), (1, 2, 0)])
def test_split_to_sequence(keepdims, split, rows):
    model = parse(
        f"""(float[N, 3] x) => (int64 count, int64[?] shape) {{
            pieces = SplitToSequence <keepdims = {keepdims}> (x, split)  count = SequenceLength (pieces)
            more = SequenceInsert (pieces, x)  first = SequenceAt (more, zero)  shape = Shape (first)
        }}""",
        split=np.array(split, np.int64),
        zero=np.int64(0),
    )
    assert_matches_onnxruntime(model, floats(rows, 3))
