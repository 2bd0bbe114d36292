"""The bounds are five standard errors, and the seeds are fixed."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, on_kernels, randn
from tritonops.reference import philox

N = 2**16


def _full(value, dtype=torch.float32):
    return torch.full((N,), value, dtype=dtype, device=DEVICE)


# Each with its mean, variance and kurtosis.
def _two_valued(low, high, p):
    return low + p * (high - low), p * (1 - p) * (high - low) ** 2, 1 / (p * (1 - p)) - 3


DRAWS = {
    "dropout": (lambda **k: tritonops.dropout(_full(1), 0.3, **k), *_two_valued(0, 1 / 0.7, 0.7)),
    "dropout_mask": (lambda **k: tritonops.dropout_mask(_full(1), 0.3, **k), *_two_valued(0, 1, 0.7)),
    "uniform": (lambda **k: tritonops.uniform(-1, 3, (N,), device=DEVICE, **k), 1, 16 / 12, 1.8),
    "uniform, float64": (lambda **k: tritonops.uniform(_full(0, torch.float64), 1, **k), 0.5, 1 / 12, 1.8),
    "normal": (lambda **k: tritonops.normal(2, 3, (N,), device=DEVICE, **k), 2, 9, 3),
    "normal, bfloat16": (lambda **k: tritonops.normal(_full(0, torch.bfloat16), 1, **k), 0, 1, 3),
    "binarize": (lambda **k: tritonops.binarize(_full(0.4), True, **k), *_two_valued(-1, 1, 0.7)),
    "stochastic_round": (lambda **k: tritonops.stochastic_round(_full(128.25), **k), *_two_valued(128, 129, 0.25)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_mean_variance_and_independence(name):
    draw, mean, variance, kurtosis = DRAWS[name]
    with on_kernels(None):
        first, second = ((draw().double() - mean) / math.sqrt(variance) for _ in range(2))
    bound = 5 / math.sqrt(N)
    assert first.mean().abs() < bound
    assert (first.square().mean() - 1).abs() < bound * math.sqrt(kurtosis - 1)
    for shift in range(-4, 5):
        assert (first * second.roll(shift)).mean().abs() < bound, "calls are correlated"
    for shift in (1, 2, 3, 4, 1024):
        assert (first * first.roll(shift)).mean().abs() < bound, "elements are correlated"


@pytest.mark.parametrize("name", DRAWS)
def test_seeds_and_generators(name):
    draw = DRAWS[name][0]
    with on_kernels():
        first = draw(generator=torch.Generator(DEVICE).manual_seed(5))
    torch.manual_seed(5)
    torch.testing.assert_close(draw(), first)  # without a GPU, this one takes the PyTorch path
    assert not torch.equal(draw(), first)


def test_philox_gives_its_authors_known_answer():
    assert philox.philox(0, np.zeros(1, np.uint64), 0)[0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_normal_has_the_normal_distribution():
    with on_kernels(None):
        sample = tritonops.normal(size=(N,), device=DEVICE).double().sort().values
    gap = (torch.special.ndtr(sample).cpu() - torch.arange(N) / N).abs().max()
    assert gap < 1.95 / math.sqrt(N)  # Kolmogorov and Smirnov's bound at 0.1%


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_uniform_never_reaches_its_upper_end(dtype):
    with on_kernels(None):
        sample = tritonops.uniform(1, 2, (N,), dtype=dtype, device=DEVICE)
    assert sample.dtype == dtype and sample.min() == 1 and sample.max() < 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("source", [torch.float32, torch.float64])
def test_stochastic_rounding_is_unbiased(dtype, source):
    tiny = torch.finfo(dtype).smallest_normal
    values = [1.0003, -1.0003, 1.9999, -2.0001, 777.7, 0.1, 0.3 * tiny, -tiny * 2**-12, tiny * 2**-12]
    x = torch.tensor(values, dtype=source, device=DEVICE)
    with on_kernels(None):
        rounded = tritonops.stochastic_round(x[:, None].expand(-1, N // 4), dtype)
    low, high = rounded.aminmax(dim=1)
    assert torch.equal(torch.nextafter(low, high), high) and (low < x).all() and (x < high).all()
    share = (x.double() - low) / (high.double() - low)
    observed = (rounded == high[:, None]).double().mean(1)
    assert ((observed - share).abs() < 5 * (share * (1 - share) / (N // 4)).sqrt()).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_stochastic_rounding_leaves_what_it_can_hold(dtype):
    x = torch.tensor([0, -0.0, 1.5, math.inf, -math.inf, math.nan, torch.finfo(dtype).max], device=DEVICE).repeat(50)
    with on_kernels(None):
        torch.testing.assert_close(tritonops.stochastic_round(x, dtype), x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_stochastic_rounding_ends_a_fused_function():
    step = tritonops.fuse(lambda w, g, rate: tritonops.stochastic_round(w.float() - rate * g, torch.bfloat16))
    with on_kernels() as launches:
        first, second = (step(_full(1, torch.bfloat16), _full(1), 2**-10) for _ in range(2))
    assert len(launches) == 2 and first.dtype == torch.bfloat16 and not torch.equal(first, second)
    assert abs(first.double().mean() - (1 - 2**-10)) < 5 * 2**-9 / math.sqrt(N)  # rounding to nearest would give 1


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dropout", [tritonops.dropout, tritonops.fuse(lambda x, p: F.dropout(x, p))])
def test_dropout_makes_its_mask_again_whatever_the_gradients_layout(dropout, channels_last):
    x = randn(3, 6, 5, 7, channels_last=channels_last).requires_grad_()
    with on_kernels(None):
        y = dropout(x, 0.25)
    assert y.stride() == x.stride() and [saved.numel() for saved in y.grad_fn.saved_tensors] == [1]
    torch.testing.assert_close(y, torch.where(y != 0, x / 0.75, 0))
    for grad in (randn(3, 6, 5, 7), randn(3, 6, 5, 7, channels_last=True), randn().expand_as(x)):
        with on_kernels(None):
            on_kernel = torch.autograd.grad(y, x, grad, retain_graph=True)[0]
        for actual in (on_kernel, torch.autograd.grad(y, x, grad, retain_graph=True)[0]):
            torch.testing.assert_close(actual, torch.where(y != 0, grad / 0.75, 0))


def test_the_mask_is_the_one_that_dropout_uses():
    x = randn(2, 4, 3, 5, channels_last=True)
    with on_kernels(None):
        y = tritonops.dropout(x, generator=torch.Generator(DEVICE).manual_seed(1))
        mask = tritonops.dropout_mask(x, generator=torch.Generator(DEVICE).manual_seed(1))
    assert torch.equal(mask, y != 0) and mask.stride() == x.stride()


def test_dropout_at_its_ends():
    x = randn(9)
    assert tritonops.dropout(x, 0) is x and tritonops.dropout(x, 0.5, training=False) is x
    with on_kernels(None):
        assert tritonops.dropout(x, 1).tolist() == [0] * 9
        assert tritonops.dropout_mask(x, 0).all() and not tritonops.dropout_mask(x, 1).any()
    with pytest.raises(ValueError, match=r"dropout.*1\.5"):
        tritonops.dropout(x, 1.5)


def _square_of_dropout(x):
    return tritonops.dropout(x, 0.5) ** 2


@pytest.mark.parametrize(
    "route",
    [
        lambda x: torch.utils.checkpoint.checkpoint(_square_of_dropout, x, use_reentrant=False),
        torch.compile(_square_of_dropout, fullgraph=True, backend="aot_eager"),
        torch.compile(tritonops.fuse(_square_of_dropout).__call__, fullgraph=True, backend="aot_eager"),
        torch.vmap(_square_of_dropout, randomness="different"),
    ],
    ids=["checkpoint", "compile", "fused and compiled", "vmap"],
)
def test_backward_meets_the_mask_of_its_forward(route):
    x = randn(2, 100).requires_grad_()
    with on_kernels(None):
        y = route(x)
        y.sum().backward()
    assert not torch.equal(y[0] == 0, y[1] == 0)
    torch.testing.assert_close(x.grad, torch.where(y != 0, 8 * x, 0))


@pytest.mark.parametrize("stochastic", [False, True])
def test_binarize(stochastic):
    x = torch.tensor([-2, -1, -0.5, -0.0, 0, 0.5, 1, 2, math.inf], device=DEVICE, requires_grad=True)
    with on_kernels():
        y = tritonops.binarize(x, stochastic)
        y.backward(torch.arange(1.0, 10, device=DEVICE))
    certain = [0, 1, 6, 7, 8] if stochastic else range(9)
    assert [y[index].item() for index in certain] == [-1 if index < 3 else 1 for index in certain]
    assert x.grad.tolist() == [0, 2, 3, 4, 5, 6, 7, 0, 0]


@pytest.mark.parametrize("draw", [tritonops.uniform, tritonops.normal])
def test_parameters_get_gradients(draw):
    def seeded(a, b):
        return draw(a, b, (3, 2), generator=torch.Generator(DEVICE).manual_seed(0))

    a, b = (torch.full(shape, value, dtype=torch.float64, device=DEVICE) for shape, value in (((2,), 1), ((3, 1), 2)))
    with on_kernels(None):
        assert torch.autograd.gradcheck(seeded, (a.requires_grad_(), b.requires_grad_()), fast_mode=True)
