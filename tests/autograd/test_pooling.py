"""The corners of pooling. Random windows are in test_pooling_random.py, and PyTorch's samples in an opinfo file."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.autograd import pooling_oracle as oracle
from tests.harness import DEVICE, assert_close, check, on_kernels, randn

LAYOUTS = pytest.mark.parametrize("channels_last", [False, True])


def _on_both_paths(function, x):
    with on_kernels():
        results = function(x)
    return results, function(x.cpu())


def _gradient_of_sum(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


def test_the_overhang_of_ceil_mode_is_not_counted():
    gradient = functools.partial(_gradient_of_sum, lambda x: tritonops.avg_pool1d(x, 3, 2, ceil_mode=True))
    for result in _on_both_paths(gradient, randn(1, 1, 4)):
        assert_close(result, torch.tensor([[[1 / 3, 1 / 3, 5 / 6, 1 / 2]]]))


@pytest.mark.parametrize(
    ("arguments", "size"),
    [
        ({"padding": "valid", "ceil_mode": True}, 3),
        ({"padding": 0, "ceil_mode": True}, 4),
        ({"padding": "same_upper", "dilation": 2}, 4),
        ({"padding": [(2, 2)], "stride": 5, "ceil_mode": True}, 2),
    ],
)
def test_output_sizes(arguments, size):
    assert tritonops.max_pool(torch.ones(1, 1, 8), **{"kernel_size": 3, "stride": 2} | arguments).shape == (1, 1, size)


# One pool for each pair of kernels, on planes of 6 × 16 or, to split one over programs, 130 × 128.
MAX_POOLS = {
    "unrolled": ((6, 16), lambda pools, x, **k: pools.max_pool2d(x, 3, 2, 1, **k)),
    "looped": ((6, 16), lambda pools, x, **k: pools.adaptive_max_pool2d(x, (4, 3), **k)),
    "whole plane": ((6, 16), lambda pools, x, **k: pools.adaptive_max_pool2d(x, 1, **k)),
    "plane in parts": ((130, 128), lambda pools, x, **k: pools.adaptive_max_pool2d(x, 1, **k)),
}


@LAYOUTS
@pytest.mark.parametrize("name", MAX_POOLS)
def test_nan_passes_and_ties_go_to_the_first_as_in_pytorch(name, channels_last):
    sizes, pool = MAX_POOLS[name]
    x = randn(1, 4, *sizes, channels_last=channels_last).round().clamp(max=1)
    x[0, 0], x[0, 1, 1, 2:4], x[0, 1, -1, -2], x[0, 2, 3, 3:5] = -math.inf, math.nan, math.nan, math.inf
    expected, expected_indices = pool(F, x.cpu().contiguous(), return_indices=True)
    for y, indices in _on_both_paths(functools.partial(pool, tritonops, return_indices=True), x):
        assert_close(y, expected)
        assert_close(indices, expected_indices)
    for y in _on_both_paths(functools.partial(pool, tritonops), x):
        assert_close(y, expected)
    for dx in _on_both_paths(functools.partial(_gradient_of_sum, functools.partial(pool, tritonops)), x):
        assert_close(dx, _gradient_of_sum(functools.partial(pool, F), x.cpu().contiguous()))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
@pytest.mark.parametrize("channels_last", [False, True])
def test_padding_never_wins_over_negative_integers_that_load_as_vectors(dtype, channels_last):
    x = (randn(2, 16, 6, 16, channels_last=channels_last).sigmoid() * -100 - 2).to(dtype)
    windows = [("max_pool2d", 3, 1, 1), ("max_pool2d", (5, 15), 1, (2, 7)), ("adaptive_max_pool2d", 1)]
    for name, *window in [*windows, ("adaptive_max_pool2d", (4, 5))]:
        with on_kernels():
            assert_close(getattr(tritonops, name)(x, *window), getattr(F, name)(x.cpu().double(), *window))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, pytest.param(torch.int64, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MAX_POOLS)
def test_integers(name, dtype):
    sizes, pool = MAX_POOLS[name]
    least = torch.iinfo(dtype).min
    steps = torch.randint(256, (1, 2, *sizes)).double()
    steps[0, 0] = 0
    expected, expected_indices = pool(F, steps, return_indices=True)
    x = (steps.long() + least).to(DEVICE, dtype)
    for y, indices in _on_both_paths(functools.partial(pool, tritonops, return_indices=True), x):
        assert y.dtype == dtype
        assert_close(y, expected.long() + least)
        assert_close(indices, expected_indices)


@pytest.mark.slow
@pytest.mark.parametrize("power", [3, 4])
@pytest.mark.parametrize("convention", ["torch", "onnx"])
def test_small_whole_powers_are_multiplied_out(power, convention):
    x = randn(2, 3, 7, 8) if convention == "onnx" or power == 4 else randn(2, 3, 7, 8).abs()
    ours = functools.partial(tritonops.lp_pool, norm_type=power, kernel_size=3, stride=2, convention=convention)
    launches = check(ours, lambda x: F.lp_pool2d(x.abs(), power, 3, 2), x)
    assert {launch.name for launch in launches} == {"pool_kernel", "pool_backward_kernel"}


@pytest.mark.slow
def test_a_channels_last_input_with_a_channels_first_result():
    x = randn(2, 24, 37, channels_last=True)
    launches = check(lambda x: tritonops.max_pool1d(x, 3, 2, 1), lambda x: F.max_pool1d(x, 3, 2, 1), x)
    assert "turned" in launches[0]._plan.variant


def test_max_pool_saves_one_byte_for_each_output_and_nothing_without_a_gradient():
    saved, x = [], randn(2, 3, 8, 8)
    with on_kernels() as launches, torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tritonops.max_pool2d(x, 3, 2, 1)
        y = tritonops.max_pool2d(x.requires_grad_(), 3, 2, 1)
    assert [tensor.nbytes for tensor in saved] == [y.numel()]
    assert [entry.bytes - x.nbytes - y.nbytes for entry in launches] == [0, y.numel()]


@pytest.mark.parametrize("forward_on_kernels", [True, False])
def test_backward_may_take_another_path_than_forward(forward_on_kernels):
    x = torch.randn(2, 3, 7, 8, requires_grad=True)
    pool = functools.partial(
        tritonops.max_pool, kernel_size=(2, 3), stride=1, padding=[(1, 0), (2, 1)], dilation=(1, 2)
    )
    expected = _gradient_of_sum(pool, x)
    with tritonops.interpret() as launches:
        y = pool(x) if forward_on_kernels else None
    y = y if forward_on_kernels else pool(x)
    if forward_on_kernels:
        y.sum().backward()
    else:
        with tritonops.interpret() as launches:
            y.sum().backward()
    assert len(launches) == 1
    assert torch.equal(x.grad, expected)


@LAYOUTS
def test_maxout(channels_last):
    x = randn(2, 12, 3, 4, channels_last=channels_last)
    check(lambda x: tritonops.max_pool(x, (3, 1, 1)), lambda x: x.unflatten(1, (4, 3)).amax(2), x)
    check(lambda x: tritonops.avg_pool(x, (2, 3, 2), 1), lambda x: F.avg_pool3d(x, (2, 3, 2), 1), x)
    check(lambda x: tritonops.max_pool(x, (2, 1, 2), 1), lambda x: F.max_pool3d(x.contiguous(), (2, 1, 2), 1), x)
    assert (tritonops.max_pool(x.cpu(), (3, 1, 1)).stride(1) == 1) == channels_last


def test_maxout_of_a_matrix():
    check(lambda x: tritonops.max_pool(x, (4,)), lambda x: x.unflatten(1, (3, 4)).amax(2), randn(5, 12))


@LAYOUTS
@pytest.mark.parametrize("sizes", [(7,), (3, 2, 4), (130, 128)])
@pytest.mark.parametrize(
    ("pool", "reduce"),
    [
        (tritonops.global_avg_pool, oracle.mean()),
        (functools.partial(tritonops.global_lp_pool, norm_type=3), oracle.onnx_norm(3)),
    ],
    ids=["avg", "lp"],
)
def test_global_pools(pool, reduce, sizes, channels_last):
    axes = [oracle.adaptive_axis(size, 1) for size in sizes]
    check(pool, lambda x: oracle.pool(x, axes, reduce), randn(2, 2, *sizes, channels_last=channels_last))


def test_a_window_that_is_the_whole_plane_keeps_its_divisor():
    check(
        *(functools.partial(p.avg_pool2d, kernel_size=(3, 4), divisor_override=5) for p in (tritonops, F)),
        randn(2, 3, 3, 4),
    )


@pytest.mark.parametrize("p", [math.inf, -math.inf, -1.0])
def test_unusual_norms(p):
    def expected(x):
        return torch.linalg.vector_norm(x.unfold(2, 3, 2), p, -1)

    check(lambda x: tritonops.lp_pool(x, p, 3, 2, convention="onnx"), expected, randn(2, 3, 9))


def test_the_norm_of_zeros_has_a_zero_gradient():
    gradient = functools.partial(_gradient_of_sum, lambda x: tritonops.lp_pool1d(x, 2, 2))
    for dx in _on_both_paths(gradient, torch.tensor([[[0.0, 0.0, 3.0, -4.0]]], device=DEVICE)):
        assert_close(dx, torch.tensor([[[0, 0, 0.6, -0.8]]]))


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_pools_for_any_rank_keep_channels_last(rank):
    x = randn(2, 3, *[4] * rank, channels_last=True).cpu()
    for y in (tritonops.max_pool(x, 2), tritonops.avg_pool(x, 2), tritonops.adaptive_avg_pool(x, 3)):
        assert y.movedim(1, -1).is_contiguous()


def test_average_pooling_has_a_second_derivative():
    with on_kernels(target=None, sanitize=False):
        x = randn(1, 1, 5, dtype=torch.float64).requires_grad_()
        assert torch.autograd.gradgradcheck(lambda x: tritonops.avg_pool(x, 3, 2, 1, count_include_pad=False), x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tritonops.max_pool2d(x, 6), RuntimeError, r"max_pool2d: a window of extent \(6, 6\) does not fit"),
        (lambda x: tritonops.avg_pool2d(x, 3, padding=2), RuntimeError, "padding must be at most half of the window"),
        (lambda x: tritonops.avg_pool(x, 3, padding=3), RuntimeError, "padding must be smaller than the window, got 3"),
        (lambda x: tritonops.max_pool(x, 2, 0), RuntimeError, "stride must be at least 1, got 0"),
        (
            lambda x: [tritonops.max_pool(x.cpu()[:0], k) for k in (2, 2.0)],
            TypeError,
            "kernel_size must be made of ints",
        ),
        (lambda x: tritonops.max_pool1d(x, 2), RuntimeError, "input must have 2 or 3 axes"),
        (lambda x: tritonops.max_pool(x[0, 0], 2), RuntimeError, "with a spatial axis"),
        (lambda x: tritonops.global_max_pool(x[..., :0]), RuntimeError, "must not be empty"),
        (lambda x: tritonops.avg_pool(x.int(), 2), RuntimeError, "input has dtype torch.int32"),
        (lambda x: tritonops.avg_pool(x, 2, divisor_override=0), RuntimeError, "divisor_override must not be zero"),
        (lambda x: tritonops.lp_pool(x, 0, 2), ValueError, "norm_type must be a number other than zero"),
        (lambda x: tritonops.lp_pool(x, 2, 2, convention="tf"), ValueError, "'torch' or 'onnx', got 'tf'"),
        (lambda x: tritonops.adaptive_avg_pool2d(x, (1, 2, 3)), RuntimeError, "an int or have 2 entries"),
    ],
)
def test_bad_arguments(call, error, message):
    with on_kernels(must_launch=False) as launches, pytest.raises(error, match=message):
        call(randn(2, 3, 5, 5))
    assert not launches


def test_one_plane_for_each_program_makes_no_claim_of_alignment():
    x = randn(5, 9, 11, 9)[1::2, 1::2, 1::2, 1::2]
    check(lambda x: tritonops.global_lp_pool(x, 2), lambda x: torch.linalg.vector_norm(x, 2, (2, 3), True), x)
