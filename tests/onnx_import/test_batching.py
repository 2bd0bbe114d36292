"""`dynamic_batch`: each sample gets what the file computes for it alone."""

import copy

import numpy as np
import pytest

from tests.onnx_import.support import assert_same, floats, ints, load, parse, run, run_onnxruntime, small_network
from tritonops import onnx_import

CONSTANTS = {
    "w": floats(6, 6),
    "token": floats(1, 1, 6),
    "zero": ints(0),
    "one": ints(1),
    "first": np.int64(0),
    "flat": ints(1, -1),
    "rows": ints(4, 6),
    "same": ints(1, 4, 6),
    "groups": ints(1, 2, 2, 6),
    "heads": ints(4, 2, 3),
    "time_first": ints(4, 1, 6),
    "larger": ints(1, 4, 9),
    "rest": ints(-1),
}


def model_of(nodes):
    return parse(f"(float[1, 4, 6] x) => (float[] y) {{ {nodes} }}", **CONSTANTS)


def assert_per_sample(model, x):
    expected = np.concatenate([run_onnxruntime(model, sample[None])[0] for sample in x])
    assert_same(run(copy.deepcopy(load(model, dynamic_batch=True)), x), [expected])


def test_a_classifier():
    assert_per_sample(small_network(batch=1), floats(3, 3, 6, 6))
    with pytest.raises(onnx_import.InputError, match="dynamic_batch can free"):
        run(small_network(batch=1), floats(3, 3, 6, 6))


@pytest.mark.parametrize(
    "nodes",
    [
        "g = Reshape (x, groups)  t = Transpose <perm = [0, 2, 1, 3]> (g)  y = Reshape (t, same)",
        "r = Reshape (x, rows)  p = Gemm (r, w)  y = Reshape (p, same)",
        "c = Concat <axis = 1> (token, x)  s = Softmax <axis = 1> (c)  y = Gather <axis = 1> (s, first)",
        "n = Shape <end = 1> (x)  to = Concat <axis = 0> (n, rest)  y = Reshape (x, to)",
        "f = Reshape (x, flat)  s = Shape (x)  y = Reshape (f, s)",
        "m = ReduceMean (x, one)  d = Sub (x, m)  y = Resize (d, , , larger)",
        """t = Transpose <perm = [1, 0, 2]> (x)  h = Reshape (t, heads)  q = Transpose <perm = [1, 0, 2]> (h)
           k = Transpose <perm = [1, 2, 0]> (h)  s = MatMul (q, k)  a = MatMul (s, q)
           b = Transpose <perm = [1, 0, 2]> (a)  j = Reshape (b, time_first)  y = Transpose <perm = [1, 0, 2]> (j)""",
    ],
)
def test_the_batch_is_followed(nodes):
    for size in (1, 2, 4):
        assert_per_sample(model_of(nodes), floats(size, 4, 6))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Softmax <axis = 0> (x)",
        "m = ReduceMean (x)  y = Sub (x, m)",
        "y = Concat <axis = 0> (x, x)",
        "y = Gather (x, zero)",
        "y = Slice (x, zero, one)",
        "s = Squeeze (x)  y = Unsqueeze (s, zero)",
        "r = Reshape (x, rows)  t = Transpose (r)  p = MatMul (r, t)  y = Reshape (p, flat)",
        "r = Reshape (x, rows)  t = Transpose (r)  y = Reshape (t, flat)",
        "t = Transpose <perm = [1, 0, 2]> (x)  y = Add (x, t)",
        "y = Reshape (x, rest)",
        "s = Shape (x)  y = Cast <to = 1> (s)",
        'y = Einsum <equation = "abc->cba"> (x)',
    ],
)
def test_what_may_mix_the_samples_is_refused(nodes):
    load(model_of(nodes))
    with pytest.raises(onnx_import.OnnxError, match="dynamic_batch"):
        load(model_of(nodes), dynamic_batch=True)


def test_a_batch_fixed_at_another_size_is_refused():
    with pytest.raises(onnx_import.OnnxError, match="declared as 1"):
        load(small_network(batch=2), dynamic_batch=True)
