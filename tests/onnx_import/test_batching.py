"""`dynamic_batch`: each sample gets what the file computes for it alone."""

import copy
import random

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
        "r = Reshape (x, rows)  e = Expand (r, rows)  y = Reshape (e, same)",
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


def random_graph(rng):
    """A few nodes with random axes, whose shapes are found by running what is there so far."""
    nodes, constants, shapes = [], {}, {"x": (1, 4, 6)}

    def constant(array):
        constants[f"k{len(constants)}"] = array
        return f"k{len(constants) - 1}"

    def model():
        text = f"(float[1, 4, 6] x) => (float[] {list(shapes)[-1]}) {{ {'  '.join(nodes)} }}"
        return parse(text, **constants)

    for index in range(rng.randint(2, 5)):
        a, b = list(shapes)[-1], rng.choice(list(shapes))
        shape = shapes[a]
        axis, size = rng.randrange(-len(shape), len(shape)), int(np.prod(shape))
        factor = rng.choice([n for n in range(1, size + 1) if size % n == 0])
        target = rng.choice([(1, factor, -1), (factor, 1, -1), (-1, factor), (0, -1), (1, size), (1, 1, size)])
        node = rng.choice(
            [
                f"Reshape ({a}, {constant(ints(*target))})",
                f"Reshape ({a}, {constant(ints(*target))})",
                f"Transpose <perm = {rng.sample(range(len(shape)), len(shape))}> ({a})",
                f"Softmax <axis = {axis}> ({a})",
                f"Flatten <axis = {axis}> ({a})",
                f"Unsqueeze ({a}, {constant(ints(axis))})",
                f"ReduceMax <keepdims = {rng.randrange(2)}> ({a}, {constant(ints(axis))})",
                f"Gather <axis = {axis}> ({a}, {constant(rng.choice([np.int64(0), ints(0, 0).reshape(1, 2)]))})",
                f"Concat <axis = {axis}> ({a}, {rng.choice([b, constant(floats(*shape))])})",
                f"Mul ({a}, {rng.choice([b, constant(floats(*shape[axis:]))])})",
                f"MatMul ({a}, {rng.choice([b, constant(floats(shape[-1], 2))])})",
                f"Expand ({a}, {constant(ints(*rng.choice([shape, (2, *shape)])))})",
                f"Tile ({a}, {constant(ints(*(rng.choice([1, 1, 2]) for _ in shape)))})",
            ]
        )
        nodes.append(f"t{index} = {node}")
        shapes[f"t{index}"] = ()
        try:
            shapes[f"t{index}"] = run(model(), floats(1, 4, 6))[0].shape
        except onnx_import.OnnxError:
            return None
        if not shapes[f"t{index}"]:
            return None
    return model()


def test_random_graphs_are_right_or_refused():
    accepted, x = 0, floats(3, 4, 6)
    for model in filter(None, map(random_graph, map(random.Random, range(120)))):
        try:
            module = load(model, dynamic_batch=True)
        except onnx_import.OnnxError:
            continue
        axis = np.argmax(np.subtract(run(module, x)[0].shape, run(module, x[:1])[0].shape))
        assert_same(run(module, x), [np.concatenate([run_onnxruntime(model, sample[None])[0] for sample in x], axis)])
        accepted += 1
    assert accepted > 12
