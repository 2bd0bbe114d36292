"""Layer, group and instance norm against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import assert_close, check, on_kernels, randn


def _check_equivalent(name, x, argument, *vectors, **context):
    ours, equivalent = getattr(tritonops, name), getattr(F, name)
    grad, results = torch.randn(x.shape, dtype=x.dtype), []
    for function, dtype in ((ours, x.dtype), (equivalent, torch.float64)):  # the PyTorch path
        leaves = [tensor.detach().to("cpu", dtype).requires_grad_() for tensor in (x, *vectors)]
        y = function(leaves[0], argument, *leaves[1:])
        results.append([y, *torch.autograd.grad(y, leaves, grad.to(dtype))])
    for pair in zip(*results, strict=True):
        assert_close(*pair)
    return check(lambda x, *v: ours(x, argument, *v), lambda x, *v: equivalent(x, argument, *v), x, *vectors, **context)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "launches"),
    [
        ((300, 96), 1, torch.bfloat16, 3),
        ((2, 3, 5, 7), 2, torch.float64, 3),
        ((4, 9), 2, torch.float16, 3),
        ((3, 10_000), 1, torch.float32, 5),
        ((2, 20_001), 1, torch.float32, 7),
    ],
)
def test_layer_norm(shape, axes, dtype, launches):
    vectors = [randn(*shape[-axes:], dtype=dtype) for _ in "wb"]
    assert len(_check_equivalent("layer_norm", 2 + randn(*shape, dtype=dtype), shape[-axes:], *vectors)) == launches


def test_layer_norm_over_the_channels_of_a_channels_first_tensor():
    _check_equivalent("layer_norm", randn(2, 24, 5, 4).permute(0, 2, 3, 1), [24])


@pytest.mark.slow
@pytest.mark.parametrize("width", [77, 325])
def test_layer_norm_gives_a_line_of_odd_length_to_one_warp(width):
    forward, *_ = _check_equivalent("layer_norm", 100 + randn(7, width, dtype=torch.float64), [width])
    assert forward._plan.arguments["num_warps"] == 1


def test_layer_norm_with_a_transposed_weight():
    _check_equivalent("layer_norm", randn(3, 4, 6), [4, 6], randn(6, 4).T, randn(6).expand(4, 6))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((3, 12, 5, 4), 4, torch.float64),
        ((2, 6, 9), 6, torch.float32),
        ((5, 6), 1, torch.float32),
        ((2, 16, 6, 10, 12), 2, torch.bfloat16),
        ((1, 2, 130, 130), 2, torch.float32),
    ],
)
def test_group_norm(shape, groups, dtype, channels_last):
    x = 2 + randn(*shape, dtype=dtype, channels_last=channels_last)
    _check_equivalent("group_norm", x, groups, randn(shape[1]).to(x), randn(shape[1]).to(x))


@pytest.mark.parametrize("use_input_stats", [True, False])
@pytest.mark.parametrize("channels_last", [False, True])
def test_instance_norm_and_its_running_statistics(use_input_stats, channels_last):
    ours = randn(5), randn(5).abs()
    theirs = [vector.cpu().double() for vector in ours]
    check(
        lambda x, w, b: tritonops.instance_norm(x, *ours, w, b, use_input_stats, 0.3),
        lambda x, w, b: F.instance_norm(x, *theirs, w, b, use_input_stats, 0.3),
        *(randn(3, 5, 4, 6, channels_last=channels_last), randn(5), randn(5)),
    )
    assert_close(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize(("name", "argument"), [("layer_norm", [20]), ("group_norm", 2), ("instance_norm", None)])
def test_a_large_mean_does_not_cancel_the_variance(name, argument):
    x = 1e4 + randn(2, 4, 15, 20, channels_last=True)
    expected = getattr(F, name)(x.cpu().double(), argument)
    with on_kernels():
        y = getattr(tritonops, name)(x, argument)
    # The mean itself is rounded to 5e-4.
    for result in (y.cpu(), getattr(tritonops, name)(x.cpu(), argument)):
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=4e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tritonops.layer_norm(x, [4]), r"normalized_shape must be the last sizes of \(2, 4, 3\), got \(4,\)"),
        (lambda x: tritonops.layer_norm(x, []), "normalized_shape must be"),
        (lambda x: tritonops.layer_norm(x, [3], x[0, 0, :2]), r"weight must have normalized_shape \(3,\), got \(2,\)"),
        (lambda x: tritonops.layer_norm(x, [3], None, x[0, 0].double()), "bias has dtype torch.float64"),
        (lambda x: tritonops.group_norm(x, 3), "num_groups must divide the 4 channels, got 3"),
        (lambda x: tritonops.group_norm(x, 0), "num_groups must be at least 1"),
        (lambda x: tritonops.group_norm(x[0, 0], 1), r"input must be \(N, C, ...\)"),
        (lambda x: tritonops.instance_norm(x[..., :1]), "more than 1 spatial element"),
        (lambda x: tritonops.instance_norm(x, use_input_stats=False), "must be tensors in evaluation mode"),
    ],
)
def test_bad_arguments(call, message):
    with on_kernels(must_launch=False) as launches, pytest.raises(RuntimeError, match=message):
        call(randn(2, 4, 3))
    assert not launches
