"""A residual block's ReLU, kept for backward as one bit for each value."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, check, on_kernels, randn
from tests.kernels.conv_cases import planned_as_large
from tritonops.autograd.blocks import ConvLayer, Norm, block
from tritonops.kernels import conv


def running(channels, like):
    return like.new_zeros(channels), like.new_ones(channels)


def ours(x, residual, gamma, beta, weight):
    norm = Norm(*running(x.shape[1], gamma.detach()), gamma, beta, True)
    y = block(x, None, norm, residual, "relu", defer_backward=True)
    return block(y, ConvLayer(weight, padding="same", groups=x.shape[1] // weight.shape[1]))


def oracle(x, residual, gamma, beta, weight):
    y = (F.batch_norm(x, None, None, gamma, beta, True) + residual).relu()
    return F.conv2d(y, weight, padding="same", groups=x.shape[1] // weight.shape[1])


@pytest.mark.parametrize(
    ("channels", "weight", "splits", "reads"),
    [
        (24, (16, 24, 1, 1), None, 1 + 1 / 32),
        (72, (32, 72, 3, 3), 1, 1 + 1 / 32),
        (32, (32, 32, 3, 3), 1, 1 + 1 / 32),
        pytest.param(32, (32, 32, 3, 3), 2, 1 + 1 / 32, marks=pytest.mark.slow),
        (12, (16, 12, 1, 1), None, 2),  # a byte would span two pixels
        (16, (16, 1, 3, 3), None, 2),  # a group's tile may hold less than a byte
    ],
)
def test_gradients_through_the_mask(channels, weight, splits, reads, monkeypatch):
    x, residual = (randn(3, channels, 5, 6, channels_last=True) for _ in range(2))
    outputs, plan = [], conv.Operands.plan
    monkeypatch.setattr(conv.Operands, "plan", lambda *args: outputs.append(args[-1]) or plan(*args))
    large = planned_as_large(lambda configs: configs[0]._replace(splits=splits)) if splits else contextlib.nullcontext()
    with large, torch.backends.cudnn.flags(allow_tf32=bool(splits) and DEVICE == "cpu"):  # TF32 plans load by TMA
        check(ours, oracle, x, residual, randn(channels), randn(channels), randn(*weight, channels_last=True))
    assert outputs[-1].dact_reads == reads


def test_the_kernel_and_the_reference_write_the_same_bits():
    x, residual = (randn(2, 24, 3, 3, channels_last=True) for _ in range(2))
    residual[0, 3, 0, 0] = torch.nan

    def check_bits(x, residual):
        mask, options = x.new_empty(x.numel() // 8, dtype=torch.uint8), (1e-5, "relu", 0.0, False, False)
        update = *running(24, x), 0.1, 18, True, None, x.new_empty(2, 24)
        y = torch.ops.tritonops.batch_norm_and_update(
            x, None, None, residual, None, None, None, *options, *update, relu_mask=mask
        )
        values = y.movedim(1, -1).flatten().tolist()
        assert mask.tolist() == [sum((not values[j + i] <= 0) << i for i in range(8)) for j in range(0, len(values), 8)]

    check_bits(x.cpu(), residual.cpu())
    with on_kernels():
        check_bits(x, residual)
