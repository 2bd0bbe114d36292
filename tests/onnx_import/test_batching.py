"""`dynamic_batch`: each sample gets what the file computes for it alone."""

import copy
import random
import tempfile
import warnings

import numpy as np
import onnx
import pytest
import torch

import tritonops
from tests.harness import on_kernels
from tests.onnx_import.support import (
    assert_same,
    floats,
    ints,
    load,
    parse,
    run,
    run_onnxruntime,
    small_network,
    tensor,
)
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
    "two": ints(2),
    "end": ints(2**63 - 1),
    "cells": ints(0, 1, 2, -1, -1, 0).reshape(1, 2, 3),
    "places": ints(0, 3, 5, 1).reshape(1, 2, 2),
    "image": ints(1, 1, 4, 6),
    "grid": floats(1, 2, 2, 2) / 2,
    "gates": floats(2, 9, 6),
    "memory": floats(2, 9, 3),
    "state": floats(2, 1, 3),
}


def model_of(nodes):
    return parse(f"(float[1, 4, 6] x) => (float[] y) {{ {nodes} }}", **CONSTANTS)


def joined(samples):
    """Along the first axis of size 1, or else stacked."""
    shape = samples[0].shape
    return np.concatenate(samples, shape.index(1)) if 1 in shape else np.stack(samples)


def run_saved(module, *inputs):
    """onnxruntime's results for the saved file. None if it keeps its batch, which only a part by sample excuses."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        onnx_import.save(module, path := f"{folder}/saved.onnx")
        said = [str(each.message) for each in caught if "keeps the batch size" in str(each.message)]
        assert bool(said) == ("by_sample" in module.code) and all("sample by sample" in each for each in said), said
        if said:
            assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 1
        return None if said else run_onnxruntime(path, *inputs)


def assert_per_sample(model, x):
    """Returns the nodes that run sample by sample."""
    module = copy.deepcopy(load(model, dynamic_batch=True))
    assert_same(run(module, x), [joined([run_onnxruntime(model, sample[None])[0] for sample in x])])
    if saved := run_saved(module, x):
        assert_same(saved, run(module, x))
    return module.code.count("= self.by_sample")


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
        """t = Transpose <perm = [1, 0, 2]> (x)  r = Reshape (t, rows)  p = Gemm (r, w)  j = Reshape (p, time_first)
           b = Transpose <perm = [1, 0, 2]> (j)  y = Add (b, x)""",
        """t = Transpose <perm = [1, 0, 2]> (x)
           all, y = GRU <direction = "bidirectional", hidden_size = 3> (t, gates, memory, , , state)""",
        'y = Einsum <equation = "abc->cba"> (x)',
        'y = Einsum <equation = "...ij,...kj,jl->...ikl"> (x, x, w)',
        "i = Reshape (x, image)  y = GridSample (i, grid)",
        "y = Slice (x, zero, end, zero)",
        "y = Slice (x, zero, one)",
        "v = Slice (x, zero, two, two)  u = ReduceSum <keepdims = 0> (v, one)  y = ScatterND (x, cells, u)",
        "v, i = TopK (x, two)  n = Neg (x)  y = GatherElements <axis = 2> (n, i)",
        "y = GatherElements <axis = 2> (x, places)",
        "y = Softmax <axis = 0> (x)",
        "y = Concat <axis = 0> (x, x)",
        "y = Gather (x, first)",
        "y = Reshape (x, rest)",
        "r = Reshape (x, rows)  t = Transpose (r)  y = Reshape (t, flat)",
        "r = Reshape (x, rows)  e = Expand (r, rows)  y = Reshape (e, same)",
        "t = Transpose <perm = [1, 0, 2]> (x)  y = Add (x, t)",
        "s = Shape (x)  y = Cast <to = 1> (s)",
    ],
)
def test_the_batch_is_followed(nodes):
    for size in (1, 3):
        assert assert_per_sample(model_of(nodes), floats(size, 4, 6)) == 0


@pytest.mark.parametrize(
    "nodes",
    [
        "m = ReduceMean (x)  y = Sub (x, m)",
        "y = ReduceMax <keepdims = 0> (x)",
        "s = Squeeze (x)  y = Unsqueeze (s, zero)",
        "r = Reshape (x, rows)  t = Transpose (r)  p = MatMul (r, t)  y = Reshape (p, flat)",
        "q, s, z = DynamicQuantizeLinear (x)  y = DequantizeLinear (q, s, z)",
        "r = Relu (x)  i = NonZero (r)  n = Shape (i)  f = Cast <to = 1> (n)  m = ReduceSum (f)  y = Mul (x, m)",
        """c = Gather <axis = 2> (x, first)  s = ReduceSum (c)  z = Sub (s, s)  up = Greater (s, z)
           y = If (up) <then_branch = a () => (float[] p) { p = MatMul (x, w) },
                        else_branch = b () => (float[] q) { q = Neg (x) }>""",
    ],
)
def test_a_node_without_a_rule_runs_sample_by_sample(nodes):
    assert assert_per_sample(model_of(nodes), floats(5, 4, 6)) > 0


def test_only_that_node_does_so_and_it_trains_compiles_and_is_explained():
    model = model_of("h = MatMul (x, w)  [whole] m = ReduceMean (h)  d = Mul (h, m)  y = MatMul (d, w)")
    module, single, x = load(model, dynamic_batch=True), load(model), tensor(floats(3, 4, 6))
    with on_kernels(target=None):
        module(x).square().sum().backward()
    torch.cat([single(sample[None]) for sample in x]).square().sum().backward()
    torch.testing.assert_close(module.w.grad, single.w.grad, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(x), module(x))
    (entry,) = [entry for entry in tritonops.explain(module, x).not_fused if "sample by sample" in entry.reason]
    assert entry.where == "'whole' (ReduceMean)"


def test_each_sample_gets_its_own_random_numbers():
    (y,) = run(
        load(model_of("r = RandomNormal <shape = [1, 4, 6]> ()  y = Add (x, r)"), dynamic_batch=True),
        np.zeros((2, 4, 6), np.float32),
    )
    assert (y[0] != y[1]).all()


def test_results_that_cannot_be_stacked_are_refused():
    ragged = load(parse("(float[1, 3] x) => (int64[2, ?] y) { y = NonZero (x) }"), dynamic_batch=True)
    assert run(ragged, np.float32([[1, 0, 0], [0, 0, 1]]))[0].tolist() == [[[0], [0]], [[0], [2]]]
    with pytest.raises(onnx_import.OnnxError, match=r"cannot stack 'y'.*\(2, 1\) and \(2, 2\)"):
        run(ragged, np.float32([[1, 0, 0], [0, 1, 1]]))
    with pytest.raises(onnx_import.OnnxError, match="no axis to stack"):
        load(parse("(float[1, 3] x) => (seq(float[1, 3]) y) { y = SequenceConstruct (x) }"), dynamic_batch=True)


def test_a_batch_fixed_at_another_size_is_freed_where_the_rules_allow():
    def fixed_at(size, nodes):
        shapes = {"tokens": ints(size, 1, 6), "rows": ints(size * 5, 6), "back": ints(size, 5, 6)}
        return parse(
            f"(float[{size}, 4, 6] x) => (float[] y) {{ {nodes} }}", **CONSTANTS | shapes, own=floats(size, 1, 1)
        )

    nodes = "t = Expand (token, tokens)  c = Concat <axis = 1> (t, x)  r = Reshape (c, rows)  p = Gemm (r, w)"
    nodes += "  y = Reshape (p, back)"
    module = load(fixed_at(2, nodes), dynamic_batch=True)
    for size in (1, 3):
        assert_same(run(module, floats(size, 4, 6)), run_onnxruntime(fixed_at(size, nodes), floats(size, 4, 6)))
        assert_same(run_saved(module, floats(size, 4, 6)), run(module, floats(size, 4, 6)))
    for nodes in ("y = Softmax <axis = 0> (x)", "y = Mul (x, own)", "y = ReduceSum (x)"):
        with pytest.raises(onnx_import.OnnxError, match="dynamic_batch"):
            load(fixed_at(2, nodes), dynamic_batch=True)


def random_graph(rng, batch):
    """A few nodes with random axes, whose shapes are found by running what is there so far."""
    nodes, constants, shapes = [], {}, {"x": (batch, 4, 6)}

    def constant(array):
        constants[f"k{len(constants)}"] = array
        return f"k{len(constants) - 1}"

    def model():
        text = f"(float[{batch}, 4, 6] x) => (float[] {list(shapes)[-1]}) {{ {'  '.join(nodes)} }}"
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
                f"Slice ({a}, {constant(ints(0))}, {constant(ints(rng.choice([1, 99])))}, {constant(ints(axis))})",
                f"CumSum ({a}, {constant(np.int64(axis))})",
                f"Squeeze ({a})",
            ]
        )
        nodes.append(f"t{index} = {node}")
        shapes[f"t{index}"] = ()
        try:
            shapes[f"t{index}"] = run(model(), floats(batch, 4, 6))[0].shape
        except onnx_import.OnnxError:
            return None
        if not shapes[f"t{index}"]:
            return None
    return model()


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.exhaustive)])
def test_random_graphs_give_each_sample_its_own_result(seeds):
    x = floats(3, 4, 6)
    for model in filter(None, (random_graph(random.Random(seed), 1) for seed in seeds)):
        module = load(model, dynamic_batch=True)
        (y,), samples = run(module, x), [run_onnxruntime(model, one[None])[0] for one in x]
        axes = [axis for axis, size in enumerate(samples[0].shape) if size == 1 and y.shape[axis] == 3]
        assert_same([y], [np.concatenate(samples, axes[0]) if 1 in samples[0].shape else np.stack(samples)])
        assert_same(run_saved(module, x) or [y], [y])


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.exhaustive)])
def test_random_graphs_fixed_at_two_are_right_or_refused(seeds):
    accepted, x = 0, floats(3, 4, 6)
    for model in filter(None, (random_graph(random.Random(seed), 2) for seed in seeds)):
        try:
            module = load(model, dynamic_batch=True)
        except onnx_import.OnnxError:
            continue
        axis = np.argmax(np.subtract(run(module, x)[0].shape, run(module, x[:1])[0].shape))
        first, second = (run_onnxruntime(model, pair)[0] for pair in (x[:2], x[[2, 0]]))
        assert_same(run(module, x), [np.concatenate([first, np.split(second, 2, axis)[0]], axis)])
        assert_same(run_saved(module, x), run(module, x))
        accepted += 1
    assert accepted > 5


def test_inputs_must_agree_on_the_number_of_samples():
    text = "(float[1, 3] a, float[1, 3] b) => (float[1, 3] y, float[1, 1] z) { y = Relu (a)  z = ReduceMean (b) }"
    with pytest.raises(onnx_import.InputError, match="'b' has a batch of 4, but 'a' has one of 2"):
        run(load(parse(text), dynamic_batch=True), floats(2, 3), floats(4, 3))


@pytest.mark.parametrize(
    ("declared", "nodes", "given"),
    [
        ("float[batch, 6] x, float[2, batch, 6] z", "p = MatMul (x, w)  y = Add (p, z)", [(3, 6), (2, 3, 6)]),
        ("float[2, N, 6] z, float[N, 6] x", "p = MatMul (x, w)  y = Add (p, z)", [(2, 2, 6), (2, 6)]),
        ("float[N, T, 6] x, float[T, T] z", "y = MatMul (z, x)", [(3, 3, 6), (3, 3)]),
        ("float[1, 6] z, float[N, 4, 6] x", "y = Add (x, z)", [(1, 6), (3, 4, 6)]),
        ("float[batch, 6] x, float[1, 6] z", "y = Add (x, z)", [(3, 6), (1, 6)]),
        ("float[T, batch, 6] x, float[batch] z", "u = Unsqueeze (z, one)  y = Mul (x, u)", [(2, 3, 6), (3,)]),
        ("float[?, 6] x, float[?, 6] z", "y = Add (x, z)", [(3, 6), (3, 6)]),
        ("float[L, N, 6] x, float[1, N, 6] z", "y = Concat <axis = 0> (z, x)", [(5, 3, 6), (1, 3, 6)]),
    ],
)
def test_a_free_batch_is_followed_by_its_name(declared, nodes, given):
    model, inputs = parse(f"({declared}) => (float[] y) {{ {nodes} }}", **CONSTANTS), [floats(*each) for each in given]
    module, expected = load(model, dynamic_batch=True), run_onnxruntime(model, *inputs)
    assert_same(run(module, *inputs), expected)
    assert_same(run_saved(module, *inputs), expected)


@pytest.mark.parametrize(
    "declared",
    [
        "float[?, 6] x, float[2, ?, 6] z",
        "float[?, ?, 6] x, float[?, ?] z",
        "float[batch, 6] x, float[batch, batch] z",
        "float[s0, s1, 6] x, float[1, s1, 6] z",
    ],
)
def test_an_ambiguous_batch_is_refused(declared):
    with pytest.raises(onnx_import.OnnxError, match="cannot tell where input 'z'"):
        load(parse(f"({declared}) => (float[] y) {{ y = Add (x, z) }}"), dynamic_batch=True)


def test_time_is_not_taken_for_the_batch():
    text = "(float[seq, 1, 6] x, float[2, 1, 6] z) => (float[] y) { y = Concat <axis = 0> (z, x) }"
    module, x, z = load(parse(text), dynamic_batch=True), floats(5, 3, 6), floats(2, 3, 6)
    for results in (run(module, x, z), run_saved(module, x, z)):
        assert_same(results, [np.concatenate([z, x])])
    with pytest.raises(onnx_import.OnnxError, match="finds no batch in input 'x'"):
        load(parse("(float[frames, 6] x) => (float[] y) { y = Softmax <axis = 0> (x) }"), dynamic_batch=True)


def test_a_batch_is_freed_inside_functions_and_in_the_declared_shapes(tmp_path):
    model = parse(
        """(float[1, 4, 6] x) => (float[1, 24] y, float[6] z) {
            g = Softsign (x)  y = local.Flat (g)  r = ReduceSum <keepdims = 0> (x, one)  z = Reshape (r, rest)
        }
        <domain: "local", opset_import: ["" : 18]>
        Flat (p) => (q) {
            to = Constant <value = int64[2] {1, 24}> ()  k = Constant <value = float[2, 1, 1] {2, 3}> ()
            first = Constant <value = int64 {1}> ()  gain = Gather (k, first)  m = Mul (p, gain)  q = Reshape (m, to)
        }""",
        **CONSTANTS,
    )
    module, x = load(model, dynamic_batch=True), floats(3, 4, 6)
    module.k.data += 1
    onnx_import.save(module, tmp_path / "free.onnx")
    onnx.checker.check_model(tmp_path / "free.onnx", full_check=True)
    assert repr(load(tmp_path / "free.onnx")) == repr(module)
    for results in (
        run_onnxruntime(tmp_path / "free.onnx", x),
        run(load(tmp_path / "free.onnx", dynamic_batch=True), x),
    ):
        assert_same(results, run(module, x))
