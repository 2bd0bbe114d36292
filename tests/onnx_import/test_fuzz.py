"""A damaged graph gives a right result or one of our errors, and nothing else."""

import copy
import random

import numpy as np
import onnx
import pytest

from tests.onnx_import import test_control, test_host
from tests.onnx_import.support import assert_same, floats, run, run_onnxruntime, small_network
from tritonops import onnx_import
from tritonops.onnx_import.files.storage import bodies

SEEDS = {
    "network": (small_network(), [floats(2, 3, 6, 6)]),
    "branch": (test_control.BRANCH, [floats(2, 3), False]),
    "loop": (test_control.LOOP, [floats(3), np.int64(2), True]),
    "shapes": (test_host.model_of("padding as exporters write it"), [floats(2, 3, 10)]),
}
OPERATORS = (
    "Add", "Relu", "Conv", "MatMul", "Gather", "Concat", "Reshape", "Transpose", "Softmax", "Slice", "Squeeze",
    "MaxPool", "Shape", "Gemm", "If",
)  # fmt: skip


def mutate(model, rng):
    graph = rng.choice(list(bodies(model.graph)))
    node = rng.choice(graph.node)
    names = ["", *(name for other in graph.node for name in (*other.input, *other.output))]
    kind = rng.randrange(8)
    if kind == 0:
        node.op_type = rng.choice(OPERATORS)
    elif kind in (1, 2):
        side = node.input if kind == 1 else node.output
        side[rng.randrange(len(side))] = rng.choice(names)
    elif kind == 3:
        node.input[:] = [*node.input, rng.choice(names)] if rng.random() < 0.5 else node.input[:-1]
    elif kind == 4 and node.attribute:
        attribute = rng.choice(node.attribute)
        attribute.ints[:] = [rng.randint(-2, 3) for _ in attribute.ints][rng.randrange(2) :]
        attribute.i, attribute.type = rng.randint(-4, 12), rng.choice([attribute.type] * 3 + [1, 2, 3, 4, 5, 7])
    elif kind == 5:
        initializer = rng.choice(model.graph.initializer)
        initializer.dims.reverse()
        initializer.data_type = rng.choice([initializer.data_type, rng.randrange(30)])
    elif kind == 6:
        model.opset_import[0].version = rng.randrange(24)
    else:
        content = bytearray(model.SerializeToString())
        content[rng.randrange(min(len(content), 600))] = rng.randrange(256)
        return bytes(content)
    return model.SerializeToString()


def asks_for_gigabytes(path):
    """A changed byte can turn a padding of 2 into one of millions. That is a valid model, and a slow one."""
    tensors = [tensor for tensor in onnx.load(path).graph.initializer if tensor.data_type == onnx.TensorProto.INT64]
    return any(
        10**5 < abs(n) < 2**40 for tensor in tensors for n in onnx.numpy_helper.to_array(tensor).ravel().tolist()
    )


@pytest.mark.parametrize("name", SEEDS)
@pytest.mark.slow
def test_mutations(name, tmp_path):
    (original, inputs), compared = SEEDS[name], 0
    for seed in range(300):
        (tmp_path / "model.onnx").write_bytes(mutate(copy.deepcopy(original), random.Random(seed)))
        try:
            module = onnx_import.load(tmp_path / "model.onnx")
            if name == "shapes" and asks_for_gigabytes(tmp_path / "model.onnx"):
                continue
            ours = run(module, *inputs, device="cpu")
        except onnx_import.OnnxError:
            continue
        try:
            theirs = run_onnxruntime(tmp_path / "model.onnx", *inputs)
        except Exception:  # it refuses some flaws that do not affect the result
            continue
        assert_same(ours, theirs, 1e-4)
        compared += 1
    assert compared > 20
