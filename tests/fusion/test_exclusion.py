"""`exclude=`, for `optimize` and for the compile backend."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tritonops
from tests.fusion.support import BLOCK, Net, Pair, conv, conv_norm_relu, fused, image, reasons
from tritonops.fusion.counting import counted


def through_the_backend(model, exclude):
    torch.compiler.reset()
    return torch.compile(model, backend=tritonops.compile_backend, options={"exclude": exclude})


class Stage(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.body, self.breaks = conv_norm_relu(), breaks

    def forward(self, x):
        y = self.body(x)
        return -y if self.breaks and y.sum() < 0 else y


def model_of(breaks):
    return Net(lambda m, x: m.head(m.second(m.first(x))), first=Stage(breaks), second=Stage(breaks), head=conv())


def left_to_pytorch(pair):
    with counted() as kernels:
        pair.ours(image().cpu())
    return [sum(kernel.name == f"aten::{name}" for kernel in kernels) for name in ("convolution", "relu_")]


CASES = {"name": (["second"], [1, 1]), "glob": ("*.body.0", [2, 0]), "class": ([Stage, "head"], [3, 2])}


@pytest.mark.parametrize("way", [tritonops.optimize, pytest.param(through_the_backend, marks=pytest.mark.slow)])
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the count runs on the CPU")
def test_what_is_excluded_runs_on_pytorch(name, breaks, way):
    exclude, expected = CASES[name]
    pair = Pair(model_of(breaks), lambda model: way(model, exclude=exclude))
    pair.check()
    assert left_to_pytorch(pair) == expected


def test_copies_and_explain_keep_the_exclusion():
    ours = tritonops.optimize(nn.Sequential(conv_norm_relu(), conv_norm_relu()).double(), exclude=["1"])
    clone = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    assert fused(nn.Sequential(clone)) == [BLOCK] and "it is excluded" in reasons(clone)


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'frist\*', which matches no module; the children are: first, second"):
        tritonops.optimize(model_of(False), exclude=["head", "frist*"])
    with pytest.raises(TypeError, match="names, glob patterns and module classes"):
        tritonops.optimize(model_of(False), exclude=[conv()])
    with pytest.raises(RuntimeError, match="matches no module"):
        through_the_backend(model_of(False), ["tail"])(image().float().cpu())
