"""Local response normalization against its definition."""

import functools

import pytest
import torch

import tritonops
from tests.harness import DEVICE, assert_close, check, randn


def oracle(x, size, alpha, beta, k, window):
    below = size // 2 if window == "torch" else (size - 1) // 2
    squares = [(x[:, max(c - below, 0) : c - below + size] ** 2).sum(1) for c in range(x.shape[1])]
    return x / (k + alpha / size * torch.stack(squares, 1)) ** beta


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "size", "beta", "k", "window"),
    [
        ((2, 24, 4, 6), torch.bfloat16, 5, 0.75, 2.0, "torch"),
        ((2, 13, 7), torch.float32, 4, 0.75, 1.0, "torch"),
        ((2, 12, 7), torch.float32, 4, 0.75, 1.0, "onnx"),
        ((1, 6, 2, 3, 2, 2), torch.float64, 2, 0.6, 1.0, "onnx"),
        ((3, 1, 1), torch.float16, 1, 0.75, 1.0, "torch"),
        ((2, 3, 70), torch.float32, 101, 0.75, 0.0, "torch"),
        ((2, 20, 3), torch.float32, 14, 0.75, 0.0, "onnx"),
        ((2, 5, 3), torch.float32, 3, 2.0, -9.0, "torch"),
    ],
)
def test_one_kernel_each_way(shape, dtype, size, beta, k, window, channels_last):
    arguments = {"size": size, "alpha": 0.7, "beta": beta, "k": k, "window": window}
    ours, exact = functools.partial(tritonops.local_response_norm, **arguments), functools.partial(oracle, **arguments)
    x = randn(*shape, dtype=dtype, channels_last=channels_last)
    launches = check(ours, exact, x)
    assert len(launches) == 2
    if DEVICE == "cpu":
        assert [entry._traffic.stored for entry in launches] == [x.nbytes, x.nbytes]

    x, wide = x.cpu().requires_grad_(), x.cpu().double().requires_grad_()
    assert_close(ours(x), exact(wide))
    assert_close(*(torch.autograd.grad(f(t).sum(), t)[0] for f, t in ((ours, x), (exact, wide))))


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((2, 3), {"size": 3}, "3 or more axes"),
        ((2, 3, 4), {"size": 0}, "size must be at least 1, got 0"),
        ((2, 3, 4), {"size": 3, "window": "caffe"}, "'torch' or 'onnx', got 'caffe'"),
    ],
)
def test_bad_arguments(shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        tritonops.local_response_norm(randn(*shape), **arguments)
