"""Seeded random functions, on operands of random shapes and layouts, against eager PyTorch in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, on_kernels, randn
from tritonops.offline import gates

# Each is smooth or has its corners where random data does not fall, and keeps values near 1.
UNARY = [
    *(torch.neg, torch.abs, torch.sin, torch.tanh, torch.sigmoid, torch.erf, torch.atan),
    *(F.relu, F.silu, F.gelu, F.hardswish, F.softplus, F.elu, F.leaky_relu),
    lambda a: (a * a + 1).rsqrt(),
    lambda a: (a.abs() + 0.5).log(),
    lambda a: (a.tanh() + 2) ** 1.5,
    lambda a: (-a.square()).exp(),
    lambda a: a.clamp(-0.7, 0.9),
    lambda a: 2 - a / 3,
]
BINARY = [
    *(torch.add, torch.sub, torch.mul),
    lambda a, b: a / (b * b + 1),
    lambda a, b: torch.maximum(a, b + 0.1),
    lambda a, b: torch.where(a > 0.2, a, b),
    lambda a, b: (a.sin() + 2) ** b.cos(),
    lambda a, b: a * (b < 0.3),
]
REDUCTIONS = [
    lambda a, dims: a.sum(dims, keepdim=True) / 8,
    lambda a, dims: a.mean(dims, keepdim=True),
    lambda a, dims: a.amax(dims, keepdim=True),
    lambda a, dims: a.amin(dims, keepdim=True),
    lambda a, dims: a.var(dims, correction=0, keepdim=True),
    lambda a, dims: torch.linalg.vector_norm(a, dim=dims, keepdim=True) / 8,
]


def _operand(rng, shape, dtype):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    step = rng.choice([1, 1, 1, 2])
    storage = torch.empty_permuted([size * step for size in shape], order, dtype=dtype, device=DEVICE)
    return storage[(slice(None, None, step),) * len(shape)].copy_(randn(*shape))


def _problem(seed, dtype=torch.float64):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 8, 13, 16]) for _ in range(rng.randint(1, 4))]
    shape[rng.randrange(len(shape))] = rng.choice([5, 24, 70])
    shapes = [shape] + [[rng.choice([size, size, 1]) for size in shape][rng.randint(0, len(shape)) :] for _ in range(2)]
    dims = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    # From seed 30 on, each reduction picks its own axes.
    axes = [tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape)))) if seed >= 30 else dims for _ in range(9)]
    steps = []  # each adds a value, from earlier ones
    for count in range(3, rng.randint(6, 12)):
        kind = rng.choice([UNARY, BINARY, BINARY] + [REDUCTIONS] * (seed % 3 > 0))
        steps.append((kind, rng.choice(kind), rng.randrange(max(count - 3, 0), count), rng.randrange(count)))
    returned = {-1, rng.choice([-1, -2, -3])}

    def function(*inputs):
        values = list(inputs)
        for kind, op, first, second in steps:
            if kind is REDUCTIONS:  # adding the first input gives the full shape, and breaks ties
                values.append(op(values[first].tanh() / 3 + inputs[0], axes[len(values) - 3]))
            else:
                values.append(op(values[first]) if kind is UNARY else op(values[first], values[second]))
        return tuple(values[index] for index in sorted(returned))

    return function, [_operand(rng, own, dtype).requires_grad_() for own in shapes]


def _values_and_gradients(function, inputs):
    results = function(*inputs)
    grads = [torch.linspace(-1, 2, y.numel(), dtype=y.dtype, device=y.device).view(y.shape) for y in results]
    return results, torch.autograd.grad(results, inputs, grads, materialize_grads=True)


def _agrees(seed, **context):
    function, inputs = _problem(seed)
    expected = _values_and_gradients(function, [tensor.detach().cpu().requires_grad_() for tensor in inputs])
    fused = tritonops.fuse(function)
    close = {"rtol": 1e-9, "atol": 1e-9, "check_device": False}
    with on_kernels(**context):
        torch.testing.assert_close(_values_and_gradients(fused, inputs), expected, **close)
    on_cpu = _values_and_gradients(fused, [tensor.detach().cpu().requires_grad_() for tensor in inputs])
    torch.testing.assert_close(on_cpu, expected, **close)


@pytest.mark.parametrize("seed", range(60))
def test_values_and_gradients(seed):
    _agrees(seed, target=None)


@pytest.mark.parametrize("seed", [100, 101, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(102, 108))])
def test_on_the_tiles_of_an_h100(seed):
    _agrees(seed, target="sm_90")


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_compiles(seed, target):
    function, inputs = _problem(seed, (torch.float32, torch.bfloat16)[seed % 2])
    with tritonops.dry_run(target) as launches:
        _values_and_gradients(tritonops.fuse(function), [tensor.detach().cpu().requires_grad_() for tensor in inputs])
    assert launches and all(gates.builds(launch) for launch in launches)
