"""Attention reads its operands where the linear layers leave them, unless that could show."""

import pytest
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import Net, Pair, image


def heads(x):
    return x.view(2, 5, 2, 8).transpose(1, 2).contiguous()


def attend(m, x):
    return F.scaled_dot_product_attention(heads(m.q(x) * 0.5), heads(m.k(x)), heads(m.v(x)))


def merged(m, y):
    return m.out(y.transpose(1, 2).contiguous().view(2, 5, 16))


CASES = {  # with whether any copy is left
    "usual": (lambda m, x: merged(m, attend(m, x)), False),
    "returned": (attend, True),
    "scaled and returned": (lambda m, x: attend(m, x) * 2, True),
    "of the input": (lambda m, x: merged(m, F.scaled_dot_product_attention(*[heads(x)] * 3)), True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_copies(name):
    function, copies = CASES[name]
    pair, x = Pair(Net(function, **{key: nn.Linear(16, 16) for key in ("q", "k", "v", "out")})), image(2, 5, 16)
    pair.check(x, kernels=True)
    entries = tritonops.explain(pair.model, x).not_fused
    assert (sum(entry.what == "contiguous" for entry in entries) > ("returned" not in name)) == copies
