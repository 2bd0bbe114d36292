"""`unoptimize`."""

import pickle

import pytest
import torch
from torch import nn

import tritonops
from tests.fusion.support import conv_norm_relu, image, network, prepared
from tests.harness import on_kernels


def test_the_plain_model_shares_the_state_and_pickles_without_us():
    model, x = prepared(network()).eval(), image()
    optimized = tritonops.optimize(model, freeze=True, exclude="0")
    with on_kernels(target=None, sanitize=False), torch.no_grad():
        y = optimized(x)
    plain = tritonops.unoptimize(optimized)
    assert type(plain) is nn.Sequential and b"tritonops" in pickle.dumps(optimized)
    assert b"tritonops" not in pickle.dumps(plain)
    with on_kernels(must_launch=False) as launches:
        torch.testing.assert_close(plain(x), y)
    assert not launches and plain.train() and optimized.training and plain[4].weight is model[4].weight


def test_optimized_submodules_are_undone_and_the_given_model_keeps_them():
    shared, other = tritonops.optimize(conv_norm_relu()), nn.ReLU()
    model = tritonops.optimize(nn.Sequential(nn.Sequential(shared, other), shared))
    model.register_module("absent", None)
    plain = tritonops.unoptimize(model)
    assert b"tritonops" not in pickle.dumps(plain) and model[1] is model[0][0] is shared
    assert plain[1] is plain[0][0] and plain[0][1] is other
    assert all(a is b for a, b in zip(plain.parameters(), model.parameters(), strict=True))
    assert list(plain.state_dict()) == list(model.state_dict())


def test_a_plain_model_is_returned_and_anything_else_refused():
    assert tritonops.unoptimize(model := network()) is model
    with pytest.raises(TypeError, match=r"unoptimize: module must be a torch\.nn\.Module, got dict"):
        tritonops.unoptimize({})
