"""Shape arithmetic runs on Python ints."""

import numpy as np
import pytest
import torch

from tests.onnx_import.support import assert_matches_onnxruntime, floats, ints, load, parse, tensor

NUMBERS = {"zero": ints(0), "one": ints(1), "two": ints(2), "back": ints(-1), "first": np.int64(0)}

GRAPHS = {
    "split heads": """
        s = Shape (x)  n = Gather (s, first)  n1 = Unsqueeze (n, zero)  last = Slice (s, back, far)
        half = Div (last, two)  to = Concat <axis = 0> (n1, back, two, half)  y = Reshape (x, to)""",
    "expand as exporters write it": """
        n = Shape <end = 1> (x)  wanted = Concat <axis = 0> (two, n, back, back)  rank = Shape (wanted)
        ones = ConstantOfShape <value = int64[1] {1}> (rank)  minus = Mul (ones, back)  free = Equal (wanted, minus)
        to = Where (free, ones, wanted)  y = Expand (x, to)""",
    "padding as exporters write it": """
        w = Shape <start = -1> (x)  extra = Mod (w, four)  flat = Concat <axis = 0> (one, extra, zero, two, zero, zero)
        rows = Reshape (flat, by_two)  flipped = Slice (rows, back, before, zero, back)  sides = Transpose (flipped)
        pads = Reshape (sides, back)  y = Pad (x, pads)""",
    "a size scaled in float32": """
        w = Shape <start = -1> (x)  real = Cast <to = 1> (w)  scaled = Mul (real, fraction)  low = Floor (scaled)
        end = Cast <to = 7> (low)  y = Slice (x, zero, end, two)""",
    "negative division truncates": """
        w = Shape <start = -1> (x)  minus = Neg (w)  end = Div (minus, four)  y = Slice (x, zero, end, two)""",
    "sizes as data": """
        s = Shape (x)  count = ReduceProd <keepdims = 0> (s)  real = CastLike (count, x)  root = Sqrt (real)
        y = Div (x, root)""",
    "same padding as timm writes it": """
        w = Shape <start = -1> (x)  real = Cast <to = 1> (w)  lack = Sub (real, five)
        total = Clip (lack, fraction)  most = Min (total, five, real)  near = Round (most)  side = Cast <to = 7> (near)
        pads = Concat <axis = 0> (zero, zero, side, zero, zero, one)  y = Pad (x, pads)""",
    "powers of a size": """
        w = Shape <start = -1> (x)  real = Cast <to = 1> (w)  root = Pow (real, fraction)  end = Cast <to = 7> (root)
        inverse = Reciprocal (fraction)  start = Cast <to = 7> (inverse)  starts = Unsqueeze (start, zero)
        y = Slice (x, starts, end, two)""",
    "a shape that is split and reduced": """
        s = Shape (x)  n, c, w = Split <num_outputs = 3> (s)  least = ReduceMin (s, zero)  all = ReduceSum (s)
        same = Equal (n, c)  other = Not (same)  first_size = Where (other, least, w)
        most = Max (n, c, w)  to = Concat <axis = 0> (first_size, all, most, one, one, one)  y = Expand (x, to)""",
    "axes from a range": """
        s = Shape (x)  rank = Size (s)  step = Squeeze (one)  axes = Range (step, rank, step)
        y = ReduceSum (x, axes)""",
    "positions": """
        w = Shape <start = -1> (x)  end = Squeeze (w)  step = Squeeze (one)  p = Range (first, end, step)
        real = Cast <to = 1> (p)  y = Add (x, real)""",
}


def model_of(name):
    extras = {"far": ints(2**63 - 1), "before": ints(1 - 2**63), "four": ints(4), "by_two": ints(-1, 2)}
    reals = {"fraction": np.float32(0.7), "five": np.float32(5)}
    return parse(f"(float[N, 3, W] x) => (float[] y) {{ {GRAPHS[name]} }}", **NUMBERS, **extras, **reals)


@pytest.mark.parametrize("name", GRAPHS)
def test_right_for_each_size_and_never_read_from_a_tensor(name):
    model = model_of(name)
    for shape in ((2, 3, 10), (1, 3, 6)):
        assert_matches_onnxruntime(model, floats(*shape))
    # A meta tensor has no values, so any read of one would raise.
    module = load(model)
    assert module(tensor(floats(2, 3, 10))).shape == module.to("meta")(torch.empty(2, 3, 10, device="meta")).shape


@pytest.mark.parametrize("name", GRAPHS)
def test_compiles_whole_with_symbolic_sizes(name):
    module = load(model_of(name))
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    for shape in ((2, 3, 10), (4, 3, 14), (5, 3, 20)):
        x = tensor(floats(*shape))
        torch.testing.assert_close(compiled(x), module(x))


def test_an_input_of_unknown_rank_works_too():
    model = model_of("split heads")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    for shape in ((2, 3, 10), (3, 4)):
        assert_matches_onnxruntime(model, floats(*shape))


@pytest.mark.parametrize(("shape", "is_a_number"), [((1,), True), ((1, 1), True), ((1, 1, 1), False)])
def test_one_element_is_passed_as_a_number_unless_it_adds_an_axis(shape, is_a_number):
    model = parse(
        """(float[N, W] x) => (float[] y) {
        w = Shape <start = -1> (x)  real = Cast <to = 1> (w)  k = Reshape (real, to)  y = Mul (k, x) }""",
        to=ints(*shape),
    )
    assert_matches_onnxruntime(model, floats(2, 3))
    assert ("as_tensor" not in load(model).code) == is_a_number
