"""Under a GPU's autocast, what only products read is stored in half precision, and nothing else is."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import Net, conv, image, step
from tests.fusion.test_autocast import HALF, gpu_autocast
from tests.harness import DEVICE, on_kernels
from tritonops.fusion.counting import count_step, scratch_copy


def norm_2d(m, x):
    return m.ln(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext(m, x):
    x = norm_2d(m, m.a(x))
    for _ in range(2):
        x = x + m.s * m.fc(m.ln(m.b(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
    return m.a(x)


def net(forward):
    members = {"a": conv(8), "b": conv(8), "fc": nn.Linear(8, 8), "ln": nn.LayerNorm(8), "gn": nn.GroupNorm(2, 8)}
    return Net(forward, **members, s=nn.Parameter(torch.rand(8, 1, 1) + 0.5)).to(DEVICE)


def as_near_as_eager(model, x):
    exact, eager = copy.deepcopy(model).double(), copy.deepcopy(model)
    found = [step(exact, exact, [x.double()], {})[0]]
    with gpu_autocast():
        found.append(step(eager, eager, [x], {})[0])
        with on_kernels(None, sanitize=False):
            found.append(step(tritonops.optimize(model), model, [x], {})[0])
    for wanted, theirs, ours in zip(*map(torch.utils._pytree.tree_leaves, found), strict=True):
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        if ours is not None:
            assert (ours - wanted).norm() <= 3 * (theirs - wanted).norm() + 2e-3 * wanted.norm()


def kernels_of(model, x, training=True):
    with torch.autocast("cpu", HALF):
        forward, backward = count_step(tritonops.optimize(scratch_copy(model)), (x,), {}, training)
    return forward + backward


NARROW = {
    "LayerNorm2d": lambda m, x: m.b(norm_2d(m, m.a(x))),
    "ConvNeXt": convnext,
    "a float32 input": lambda m, x: m.a(m.gn(x.float() if x.dtype == HALF else x)),
    "moves": lambda m, x: m.fc(m.gn(m.a(x)).flatten(2).transpose(1, 2)[:, 1:]),
}


@pytest.mark.parametrize("name", [n if n == "ConvNeXt" else pytest.param(n, marks=pytest.mark.slow) for n in NARROW])
def test_no_float32_copy_lies_around_a_norm(name):
    model, x = net(NARROW[name]), image(2, 8, 6, 6).float()
    as_near_as_eager(model, x)
    casts = [each for each in kernels_of(model, x.half()) if each.name == "aten::_to_copy" and each.bytes > x.nbytes]
    assert len(casts) == (name == "a float32 input")


@pytest.mark.slow
def test_a_norm_widens_a_result_as_it_stores_it():
    model, x = net(lambda m, x: (m.gn(x), norm_2d(m, x))), image(2, 8, 6, 6)
    with gpu_autocast(), on_kernels():
        torch.testing.assert_close(tritonops.optimize(model)(x.half()), model(x.half()))
    assert not [each for each in kernels_of(model, x.half(), False) if each.name == "aten::_to_copy"]


@pytest.mark.slow
def test_a_stream_that_only_norms_read_keeps_its_range():
    def forward(m, x):
        x = m.a(x) * (m.s * 1e6)
        return m.a(F.group_norm(x + m.b(m.gn(x)), 1))

    as_near_as_eager(net(forward), image(2, 8, 6, 6).float())


@pytest.mark.parametrize("make", [lambda m, x: m.a(x) * (m.s * 4e4), lambda m, x: x * x.abs() * 2e4])
def test_a_value_beyond_float16_reaches_its_average(make):
    model, x = net(lambda m, x: m.b(F.avg_pool2d(make(m, x), 6))), image(2, 8, 6, 6).float()
    with torch.no_grad():
        assert make(model, x).abs().max() > torch.finfo(HALF).max
        as_near_as_eager(model, x)


def test_a_stream_with_a_large_mean_reaches_its_last_norm_unrounded():
    def forward(m, x):
        x = m.a(x) * m.s + 288
        return m.a(F.group_norm(x + m.b(x) * (m.s * 1e-4), 1))

    as_near_as_eager(net(forward), image(2, 8, 6, 6).float())


@pytest.mark.parametrize("norm, argument", [(tritonops.layer_norm, (6,)), (tritonops.group_norm, 2)])
def test_a_norm_refuses_to_store_integers(norm, argument):
    with pytest.raises(ValueError, match=r"out_dtype is torch\.int32"):
        norm(image(), argument, out_dtype=torch.int32)
