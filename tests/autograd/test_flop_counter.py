"""FlopCounterMode counts our ops as it does PyTorch's, forward and backward."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.autograd.ops import OPS
from tests.autograd.test_blocks import SECONDS, Chain
from tests.autograd.test_contract import step
from tests.harness import DEVICE, on_kernels, randn


def flops(function, inputs):
    with FlopCounterMode(display=False) as counter:
        step(function, inputs)
    return counter.get_total_flops()


@pytest.mark.parametrize("frozen", [None, 0, 1])
@pytest.mark.parametrize("name", [name for name in OPS if name.startswith(("conv", "linear", "matmul"))])
def test_products(name, frozen):
    op = OPS[name]
    inputs = [tensor.requires_grad_(place != frozen) for place, tensor in enumerate(op.inputs())]
    assert flops(op.ours(name), inputs) == flops(op.theirs(name), inputs) > 0


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("second", [SECONDS["depthwise"], lambda: nn.ConvTranspose2d(8, 4, 3, 2, groups=2)])
def test_fused_blocks(second, training):
    model, x = Chain(second(), skip=True).to(DEVICE).train(training), randn(2, 8, 5, 5)

    def count(forward):
        with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(training):
            loss = sum(result.sum() for result in forward(x))
            if training:
                loss.backward()
        return counter.get_total_flops()

    with on_kernels(None, sanitize=False):
        assert count(model.fused) == count(model.forward) > 0
