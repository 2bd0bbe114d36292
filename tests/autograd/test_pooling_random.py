"""Seeded random pools against brute force, in value and gradient, on the kernels and on the PyTorch path."""

import functools
import math
import random

import pytest
import torch

import tritonops
from tests.autograd import pooling_oracle as oracle
from tests.harness import assert_close, on_kernels, randn
from tritonops.kernels import pooling as kernels
from tritonops.kernels.pooling import looped, unrolled_plan


def _random_window(rng, sizes):
    """Arguments of a window that fits, and the oracle's reading of them."""
    while True:
        long = rng.random() < 0.08
        kernel = [rng.randint(1, 4 if len(sizes) < 3 else 3) for _ in sizes]
        kernel[-1] += 15 * long
        stride = [rng.randint(1, 3) for _ in sizes]
        dilation = [rng.choice([1, 1, 1, 2, 3]) for _ in sizes]
        pairs = [tuple(rng.randint(0, (k - 1) * d) for _ in "ba") for k, d in zip(kernel, dilation, strict=True)]
        even = [(min(pair[0], k // 2),) * 2 for pair, k in zip(pairs, kernel, strict=True)]
        padding = rng.choice([pairs, pairs, even, even, "same_upper", "same_lower", "valid"])
        ceil_mode = rng.random() < 0.5
        paddings = [padding] * len(sizes) if isinstance(padding, str) else padding
        axes = [oracle.sliding_axis(*a, ceil_mode) for a in zip(sizes, kernel, stride, dilation, paddings, strict=True)]
        if all(axes) and math.prod(map(len, axes)) <= 150:
            arguments = {"kernel_size": kernel, "stride": stride, "dilation": dilation, "padding": padding}
            return arguments | {"ceil_mode": ceil_mode}, axes


def _random_pool(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank = rng.choice([1, 1, 2, 2, 2, 3, 3, 4])
    sizes = [rng.randint(1, 7 if rank < 3 else 4) for _ in range(rank - 1)] + [
        rng.choice([1, 2, 3, 5, 6, 7, 8, 12, 16])
    ]
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16])
    x = randn(rng.randint(1, 2), rng.choice([1, 2, 3, 8]), *sizes, dtype=dtype, channels_last=rng.random() < 0.4)
    kind = rng.choice(["max", "max", "max", "avg", "avg", "avg", "lp", "adaptive max", "adaptive avg"])
    if "max" in kind and rng.random() < 0.5:
        x = x.round()  # ties
    if "adaptive" in kind:
        arguments = {"output_size": [rng.randint(1, 5 if rank < 3 else 3) for _ in sizes]}
        axes = [oracle.adaptive_axis(*pair) for pair in zip(sizes, arguments["output_size"], strict=True)]
    else:
        arguments, axes = _random_window(rng, sizes)
    reduce = oracle.greatest if "max" in kind else oracle.mean()
    if kind == "avg":
        divisor = {"count_include_pad": rng.random() < 0.5, "divisor_override": rng.choice([None, None, None, 5])}
        arguments, reduce = arguments | divisor, oracle.mean(**divisor)
    if kind == "lp":
        p, convention = rng.choice([1, 2, 2, 3, 1.5]), rng.choice(["torch", "onnx"])
        reduce = (
            oracle.onnx_norm(p) if convention == "onnx" else oracle.torch_norm(p, math.prod(arguments["kernel_size"]))
        )
        x = x.abs() + 0.1 if convention == "torch" and p in (3, 1.5) else x
        arguments |= {"norm_type": p, "convention": convention}
    function = functools.partial(getattr(tritonops, f"{kind.replace(' ', '_')}_pool"), **arguments)
    return x, function, axes, reduce


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize(
    ("first", "target"),
    [(600, None), *(pytest.param(first, "sm_90", marks=pytest.mark.slow) for first in range(0, 600, 50))],
)
def test_random_pools(first, target):
    for seed in range(first, first + 50):
        x, function, axes, reduce = _random_pool(seed)
        try:
            _check_both_paths(x, function, axes, reduce, target, with_indices=reduce is oracle.greatest and seed % 2)
        except Exception as error:
            error.add_note(f"seed {seed}: {function} on {x.dtype} {tuple(x.shape)}, strides {x.stride()}")
            raise


@pytest.fixture
def short_strips(monkeypatch):
    """Give small tensors the plans of large ones, with several strips of which the last overhangs."""
    for name, value in {"_LEAST_PROGRAMS": 0, "_SHORTEST_STRIP": 1, "_LONGEST_STRIP": 3}.items():
        monkeypatch.setattr(unrolled_plan, name, value)
    monkeypatch.setattr(looped, "_LEAST_FOR_STRIPS", 0)
    monkeypatch.setattr(looped, "_STRIP", 2)
    for name in ("_forward_plan", "_backward_plan"):
        monkeypatch.setattr(kernels, name, getattr(kernels, name).__wrapped__)


@pytest.mark.slow
@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("first", range(1000, 1300, 25))
def test_random_pools_in_strips(first, short_strips):
    variants = ""
    for seed in range(first, first + 25):
        x, function, axes, reduce = _random_pool(seed)
        launches = _check_both_paths(x, function, axes, reduce, "sm_90", reduce is oracle.greatest and seed % 4 == 0)
        variants += " ".join(launch._plan.variant for launch in launches)
    assert "walking" in variants


_CORNERS = {
    "5×5": ("max_pool2d", (7, 10), (5, 1, 2)),
    "3×3 at stride 2": ("max_pool2d", (9, 7), (3, 2, 1)),
    "dilated": ("max_pool2d", (12, 9), (3, (2, 1), 1, 2)),
    "5×3 at stride 2": ("max_pool2d", (13, 8), ((5, 3), 2, (2, 1))),
    "volume": ("max_pool3d", (4, 5, 6), (3, 1, 1)),
    "adaptive": ("adaptive_max_pool2d", (7, 10), ((5, 6),)),
}


@pytest.mark.parametrize(
    ("name", "channels_last"),
    [
        pytest.param(name, channels_last, marks=() if name == "5×5" and channels_last else pytest.mark.slow)
        for name in _CORNERS
        for channels_last in (False, True)
    ],
)
def test_strips_keep_pytorchs_ties_nans_and_infinite_gradients(name, channels_last, short_strips):
    pool, sizes, arguments = _CORNERS[name]
    x = randn(1, 4, *sizes, channels_last=channels_last).round().clamp(max=1)  # with zeros of both signs
    x[0, 0] = -math.inf
    x[0, 1].masked_fill_(x[0, 1] < 0, math.nan)
    x[0, 2].clamp_(max=0)
    theirs = x.cpu().contiguous().clone().requires_grad_()
    expected, indices = getattr(torch.nn.functional, pool)(theirs, *arguments, return_indices=True)
    grad = torch.randn_like(expected)
    grad.view(-1)[::37] = math.inf
    with on_kernels() as launches:
        y = getattr(tritonops, pool)(x.requires_grad_(), *arguments)
        assert_close(torch.autograd.grad(y, x, grad.to(x.device))[0], torch.autograd.grad(expected, theirs, grad)[0])
    assert_close(y, expected)
    assert launches[-1]._plan.variant.count("in strips" if name == "adaptive" else "walking")
    if name != "5×5":
        with on_kernels():
            assert_close(getattr(tritonops, pool)(x, *arguments, return_indices=True)[1], indices)


def _check_both_paths(x, function, axes, reduce, target, with_indices):
    exact = x.cpu().double().requires_grad_()
    expected = oracle.pool(exact, axes, reduce)
    grad = randn(*expected.shape, dtype=x.dtype)
    exact_grad, is_max = grad.cpu().double().requires_grad_(), reduce is oracle.greatest
    (expected_grad,) = torch.autograd.grad(expected, exact, exact_grad, create_graph=is_max)
    along = randn(*x.shape, dtype=x.dtype)
    picked = torch.autograd.grad(expected_grad, exact_grad, along.cpu().double())[0] if is_max else None
    indices = oracle.pool(exact, axes, oracle.index_of_greatest) if with_indices else None

    def compare(x):
        y = function(x.requires_grad_(), **({"return_indices": True} if with_indices else {}))
        if with_indices:
            y, found = y
            assert_close(found, indices, "indices")
        assert_close(y, expected)
        incoming = grad.to(x.device).detach().requires_grad_()
        (dx,) = torch.autograd.grad(y, x, incoming, create_graph=is_max)
        assert_close(dx, expected_grad, "gradient")
        if is_max:
            assert_close(torch.autograd.grad(dx, incoming, along.to(x.device))[0], picked, "second derivative")

    compare(x.cpu())
    with on_kernels(target) as launches:
        compare(x)
    return launches
