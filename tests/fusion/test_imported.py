"""Fusion of ONNX graphs, against onnxruntime."""

import numpy as np
import pytest
import torch

import tritonops
from tests.fusion.support import fused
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

CONSTANTS = {
    **{"w": floats(4, 4, 3, 3), "matrix": floats(6, 6), "bias": floats(6), "sides": ints(0, 0, 1, 0, 0, 0, 1, 2)},
    **{
        "wide": ints(0, 0, 7, 0, 0, 0, 0, 0),
        "halves": ints(2, 2),
        "last": ints(-1),
        "scale": floats(4),
        "var": floats(4) ** 2 + 1,
    },
    **{name: np.float32(value) for name, value in {"zero": 0, "half": 0.5, "one": 1, "six": 6, "root": 2**0.5}.items()},
}
CONV = "c = Conv <pads = [1, 1, 1, 1]> (x, w)"
CASES = {
    "norm": (
        f"{CONV} n = BatchNormalization (c, scale, scale, scale, var) s = Add (x, n) y = Relu (s)",
        ["conv+batch_norm+add+relu"],
    ),
    "clip": (f"{CONV} y = Clip (c, zero, six)", ["conv+relu6"]),
    "silu": (f"{CONV} s = Sigmoid (c) y = Mul (c, s)", ["conv+silu"]),
    "hardswish": (f"{CONV} s = HardSigmoid <alpha = 0.16666667> (c) y = Mul (c, s)", ["conv+hardswish"]),
    "another gate": (f"{CONV} s = HardSigmoid (c) y = Mul (c, s)", ["conv", "mul+add+clamp+mul"]),
    "mish": (f"{CONV} p = Softplus (c) t = Tanh (p) y = Mul (c, t)", ["conv", "softplus+tanh+mul"]),
    "gelu": (
        "p = MatMul (x, matrix) c = Add (bias, p) d = Div (c, root) e = Erf (d) s = Add (e, one) m = Mul (c, s)"
        " y = Mul (m, half)",
        ["matmul+add+gelu"],
    ),
    "pad": ("p = Pad (x, sides) y = Conv (p, w)", ["pad+conv"]),
    "reflection": ('p = Pad <mode = "reflect"> (x, sides) y = Conv (p, w)', ["pad+conv"]),
    "wrapped twice": ('p = Pad <mode = "wrap"> (x, wide) y = Conv (p, w)', ["conv"]),
    "pad and pool": ("p = Pad (x, sides) y = AveragePool <kernel_shape = [3, 3]> (p)", ["pad+avg_pool"]),
    "layer norm": (
        "m = ReduceMean (x, last) d = Sub (x, m) q = Mul (d, d) v = ReduceMean (q, last) e = Add (v, half)"
        " r = Sqrt (e) y = Div (d, r)",
        ["mean+sub+mul+mean+add+sqrt+div"],
    ),
    "squeeze-excite": (
        f"{CONV} m = GlobalAveragePool (c) g = Sigmoid (m) p = Mul (g, c) s = Add (p, x) y = Relu (s)",
        ["conv", "global_avg_pool", "sigmoid", "mul+add+relu"],
    ),
    "concat": (f"{CONV} r = Relu (c) y = Concat <axis = 1> (r, x)", ["conv+relu", "cat in place"]),
    "split and concat": (
        f"{CONV} a, b = Split <axis = 1> (c, halves) r = Relu (b) y = Concat <axis = 1> (a, b, r)",
        ["conv", "relu", "cat in place"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_pattern(name):
    body, expected = CASES[name]
    model, x = (
        parse(f"(float[N, 4, 6, 6] x) => (float[?, ?, ?, ?] y) {{ {body} }}", 19, **CONSTANTS),
        floats(2, 4, 6, 6),
    )
    module = load(model)
    assert fused(module, tensor(x)) == expected
    with torch.no_grad(), on_kernels(target=None, sanitize=False):
        assert_same(run(module, x), run_onnxruntime(model, x))


def test_training_gives_what_the_unfused_module_does_in_fewer_launches():
    x, outcomes, counts = tensor(floats(3, 3, 6, 6)).double(), [], []
    for fuse in (True, False):
        module = load(small_network(), fuse=fuse, dtype=torch.float64).train()
        with on_kernels(target=None, sanitize=False) as launches:
            module(x).square().sum().backward()
        outcomes.append((module.state_dict(), [parameter.grad for parameter in module.parameters()]))
        counts.append(len(launches))
    torch.testing.assert_close(*outcomes)
    report = tritonops.explain(module, x)
    assert counts[0] < counts[1] and sum(cost.bytes for cost in report.after) < sum(
        cost.bytes for cost in report.before
    )
