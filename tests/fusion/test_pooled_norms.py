"""In training, a max pool applies the batch norm before it, so that neither way stores a normalized map."""

import copy

import pytest
import torch
from torch import nn

import tritonops
from tests.fusion.support import WAYS, Pair, conv, image, prepared, step
from tests.harness import DEVICE, on_kernels
from tritonops.offline import gates

KERNELS = ["norm_pool_kernel", "norm_pool_backward_kernel"]


def stem(pool=None, activation=None, width=8, **norm):
    normalized = conv(3, width, bias=False), nn.BatchNorm2d(width, **norm), activation or nn.ReLU(True)
    return nn.Sequential(*normalized, pool or nn.MaxPool2d(3, 2, 1), conv(width, 8, 1))


def ours(launches):
    return [launch.name for launch in launches if launch.name in KERNELS]


def with_gammas(model):
    """A negative gamma turns the order round, and with a zero all values of a window tie."""
    model = prepared(model)
    model[1].weight.data[:4] = torch.tensor([-1, -0.5, 0, 0])
    model[1].bias.data[2:4] = torch.tensor([0.5, -0.5])
    return model


def test_a_stem():
    pair = Pair(stem())
    pair.both(lambda model: model.load_state_dict(with_gammas(stem()).state_dict()))
    for _ in range(2):  # the second call is replayed
        launches = pair.check(image(2, 3, 9, 8), kernels=True)
        assert ours(launches) == KERNELS and "batch_norm_kernel" not in [launch.name for launch in launches]


def volume():
    return nn.Sequential(
        nn.Conv3d(3, 8, 1),
        nn.BatchNorm3d(8),
        nn.ReLU(),
        nn.MaxPool3d((1, 3, 2), (1, 2, 2), (0, 1, 0)),
        nn.Conv3d(8, 8, 1),
    )


FORMS = {
    "no overlap": (lambda: stem(nn.MaxPool2d(2), nn.LeakyReLU(0.1)), True),
    "partial windows": (lambda: stem(nn.MaxPool2d(3, 2, ceil_mode=True), nn.Identity(), affine=False), True),
    "gaps": (lambda: stem(nn.MaxPool2d((2, 3), (3, 1), (1, 0)), width=24), True),
    "volume": (volume, True),
    "long activation": (lambda: stem(activation=nn.SiLU()), False),
    "dilated": (lambda: stem(nn.MaxPool2d(2, dilation=2)), False),
    "odd width": (lambda: stem(width=6), False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_other_forms(name):
    build, is_fused = FORMS[name]
    pair, x = (
        Pair(build(), WAYS["backend" if name == "gaps" else "optimize"]),
        image(2, 3, *[2] * (name == "volume"), 8, 7),
    )
    assert ours(pair.check(x, kernels=True)) == KERNELS * is_fused
    pair.check(x)


@pytest.mark.slow
def test_second_derivatives():
    pair, x = Pair(stem()), image(2, 3, 5, 4).requires_grad_()

    def derivatives(function, model):
        leaves = [x, *model.parameters()]
        first = torch.autograd.grad(function(x).sin().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    with on_kernels(None, sanitize=False) as launches:
        actual = derivatives(pair.ours, pair.model)
    torch.testing.assert_close(actual, derivatives(pair.oracle, pair.oracle))
    assert ours(launches)


@pytest.mark.slow
def test_float16_on_the_plans_of_an_h100():
    model, x = with_gammas(stem(width=72)).half(), image(3, 3, 13, 11).half()
    exact = copy.deepcopy(model).double()
    with on_kernels() as launches:
        actual = step(tritonops.optimize(model), model, [x], {})[0]
    expected = step(exact, exact, [x.double()], {})[0]
    assert ours(launches) == KERNELS
    torch.testing.assert_close(actual["results"][0].double(), expected["results"][0], rtol=0.01, atol=0.01)
    for name, grad in expected["gradients"].items():  # by norms, since a few winners and kinks fall the other way
        assert (actual["gradients"][name] - grad).norm() < 0.05 * grad.norm(), name


@pytest.mark.exhaustive
@pytest.mark.skipif(DEVICE == "cuda", reason="a dry run plans CPU tensors")
def test_the_gates():
    with tritonops.dry_run("sm_90") as launches:
        y = tritonops.optimize(stem(width=64).bfloat16())(torch.empty(64, 3, 112, 112, dtype=torch.bfloat16))
        y.backward(y.detach())
    checks = gates.builds, gates.no_spills, gates.no_lost_registers, gates.no_dropped_constants
    assert ours(launches) == KERNELS and all(gate(each) for each in launches if ours([each]) for gate in checks)
