"""A dgrad makes a group norm's sums for each image, and the norm's last pass adds a skip gradient and sums dx."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, assert_close, on_kernels, randn
from tests.kernels.conv_cases import planned_as_large
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels import conv
from tritonops.kernels.arguments import Activation
from tritonops.kernels.gemm.output import Dact
from tritonops.kernels.norm.batch.backward import OfInput
from tritonops.kernels.norm.batch.from_sums import backward_from_sums, merge_sums
from tritonops.runtime import target_for

# The input's shape, the filter's, a group's channels, the form of the kernel, and whether it keeps images apart.
PROBLEMS = {
    "padded tiles": ((3, 64, 7, 7), (16, 64, 3, 3), 8, "pointers", True),
    "boxes": ((2, 64, 16, 16), (16, 64, 3, 3), 1, "tma", True),
    "pairs of pixels": ((2, 32, 16, 32), (32, 32, 3, 3), 4, "tma", True),
    "depthwise": ((2, 128, 7, 7), (128, 1, 3, 3), 128, "pointers", True),
    "images too small": ((3, 16, 3, 3), (16, 16, 3, 3), 2, "pointers", False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.sampled(one_in=2)
def test_the_backward_of_a_group_norm_before_a_convolution(name):
    shape, filter_shape, group, form, keeps_apart = PROBLEMS[name]
    (images, channels), half = shape[:2], {"dtype": torch.float16, "channels_last": True}
    x = randn(*shape, **half) * torch.arange(1, images + 1, device=DEVICE).view(-1, 1, 1, 1)
    weight, skip, gamma, beta = (
        randn(*filter_shape, **half) / 8,
        randn(*shape, **half),
        randn(channels),
        randn(channels),
    )
    dy = randn(images, len(weight), *shape[2:], **half)
    exact = [each.double().requires_grad_() for each in (x, beta, gamma)]
    normalized = F.silu(F.group_norm(exact[0], channels // group, exact[2], exact[1]))
    y = F.conv2d(normalized, weight.double(), padding=1, groups=channels // filter_shape[1])
    expected = torch.autograd.grad([y, exact[0]], exact, [dy.double(), skip.double()])

    stats = torch.stack(torch.var_mean(x.float().reshape(-1, group * shape[2] * shape[3]), 1, correction=0)[::-1])
    layer = conv.NormAct(for_kernels(Activation("silu")), (gamma, beta, stats, stats), 1e-5)
    operands = conv.Operands(dy, weight, ((1, 1),) * 3, True)
    g, dx, dbeta, dgamma, dbias = torch.empty_like(x), torch.empty_like(x), *(x.new_empty(channels) for _ in range(3))

    def pick(configs):
        return next(each for each in configs if (each.box is not None, each.splits) == (form == "tma", 1))

    with planned_as_large(pick), on_kernels() as launches:
        target = target_for(x)
        parts = conv.dgrad_with_dact(target, g, operands, None, layer, Dact(None, x), 2, group=group)
        sums = merge_sums(target, parts, (dbeta, dgamma), gamma, images, group)
        rest = layer.norm, 1e-5, sums, group * shape[2] * shape[3]
        backward_from_sums(target, (dx, None, None), g, x, *rest, of_input=OfInput(skip, dbias), group=group)
    for actual, wanted in zip((dx, dbeta, dgamma, dbias), (*expected, expected[0].sum((0, 2, 3))), strict=True):
        assert_close(actual, wanted)
    assert [launch.name for launch in launches].count("batch_norm_backward_kernel") == 2 - keeps_apart
