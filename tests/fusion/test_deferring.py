"""A value that is left unfinished is right for any user, and for several."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion.support import Net, Pair, conv, image
from tests.harness import on_kernels
from tritonops.autograd.blocks import ConvLayer, block, norms
from tritonops.fusion.passes import pipeline
from tritonops.fusion.passes.blocks import block_of


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["defer_backward", "defer_norm", "squeezed"])
def test_a_flag_is_harmless_where_no_user_was_chosen_for_it(flag, monkeypatch):
    def flag_the_first_block(graph, *_):
        next(filter(block_of, graph.nodes)).update_kwarg(flag, True)

    def forward(m, x):
        y = m.norm(m.first(x)).relu()
        return m.last(y) + y.cumsum(1), F.avg_pool2d(y, 2)

    monkeypatch.setattr(pipeline, "_link_neighbours", flag_the_first_block)
    pair = Pair(Net(forward, first=conv(size=1, bias=False), norm=nn.BatchNorm2d(4), last=conv(size=1)))
    pair.check(image(2, 4, 4, 4), kernels=True)
    pair.both(nn.Module.eval)
    with torch.no_grad():
        pair.check(image(2, 4, 4, 4), kernels=True)


def test_a_norm_adds_a_plain_gradient_to_one_that_a_dgrad_has_begun(monkeypatch):
    monkeypatch.setattr(norms, "FEWEST_PIXELS", 0)
    x, weight, gamma, beta = leaves = [
        image(*shape).requires_grad_() for shape in ((2, 4, 4, 4), (4, 4, 1, 1), (4,), (4,))
    ]
    y = F.silu(F.group_norm(x, 2, gamma, beta))
    expected = torch.autograd.grad((F.conv2d(y, weight).sin() + y.cos()).sum(), leaves)
    with on_kernels(None):
        y = norms.group_norm_block(x, 2, gamma, beta, 1e-5, "silu", 0.0, defer_backward=True)
        actual = torch.autograd.grad((block(y, ConvLayer(weight)).sin() + y.result().cos()).sum(), leaves)
    torch.testing.assert_close(actual, expected)
