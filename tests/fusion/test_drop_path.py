"""Drop path after a batch norm is part of that norm's passes, and draws what eager PyTorch draws."""

import copy

import pytest
import torch
import torch.nn.functional as F
from timm.layers import drop_path
from torch import nn
from torchvision.ops import stochastic_depth

import tritonops
from tests.fusion.support import WAYS, Net, Pair, conv, fused, image, step
from tests.harness import DEVICE, assert_close, on_kernels
from tests.kernels.conv_cases import planned_as_large
from tritonops.fusion import partition

SPELLINGS = {
    "timm": lambda x: drop_path(x, 0.4, True),
    "torchvision": lambda x: stochastic_depth(x, 0.4, "row"),
    "whole batch": lambda x: stochastic_depth(x, 0.4, "batch"),
    "none": lambda x: x,
}


def residual_blocks(drop, activation=torch.relu, width=8, size=1, adds=True):
    def forward(m, x):
        for main, shortcut in zip(m.mains, m.shortcuts, strict=True):
            y = drop(main(x))
            x = activation(y.add_(shortcut(x)) if adds else y)
        return x

    def normalized(size):
        return nn.Sequential(conv(width, size=size, bias=False), nn.BatchNorm2d(width))

    shortcuts = nn.ModuleList([normalized(1), nn.Identity(), nn.Identity()])
    return Net(forward, mains=nn.ModuleList(normalized(size) for _ in shortcuts), shortcuts=shortcuts)


def names(launches):
    return [launch.name for launch in launches]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("spelling", ["timm", slow("torchvision")])
def test_it_costs_no_launch_of_ours(spelling):
    x = image(5, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    plain, pair = Pair(residual_blocks(SPELLINGS["none"])), Pair(residual_blocks(SPELLINGS[spelling]))
    for _ in range(2):  # the second call is replayed
        launched = names(pair.check(x, kernels=True))
    assert launched == names(plain.check(x, kernels=True))
    assert fused(pair.model, x).count("conv2d+batch_norm+mul+add+relu") == 3


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("spelling", "activation", "adds"),
    [
        ("torchvision", lambda x: x, True),
        ("timm", F.silu, True),
        ("timm", F.silu, False),
        ("whole batch", torch.relu, True),
    ],
)
def test_other_forms_and_new_batch_sizes(spelling, activation, adds, way):
    pair = Pair(residual_blocks(SPELLINGS[spelling], activation, size=3, adds=adds), WAYS[way])
    for batch, kernels in (4, True), (5, False), (3, True):
        pair.check(image(batch, 8, 3, 4), kernels=kernels)


@pytest.mark.slow
@pytest.mark.parametrize("activation", [torch.relu, F.silu])
def test_second_derivatives(activation):
    pair, x = Pair(residual_blocks(SPELLINGS["timm"], activation)), image(4, 8, 2, 2).requires_grad_()

    def derivatives(function, model):
        torch.manual_seed(3)
        (first,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), [x, *model.parameters()])

    with on_kernels(None, sanitize=False):
        actual = derivatives(pair.ours, pair.model)
    torch.testing.assert_close(actual, derivatives(pair.oracle, pair.oracle))


def test_the_draws_end_no_stage():
    def stages(spelling):
        head = Net(lambda m, x: x.mean() * m.large, large=nn.Parameter(torch.ones(4000)))  # the blocks fill no stage
        model, graphs = nn.Sequential(residual_blocks(SPELLINGS[spelling]), head).to(DEVICE), []
        partition.observers.append(lambda graph, _: graphs.append(graph))
        try:
            with on_kernels(None, sanitize=False):
                tritonops.optimize(model)(image(2, 8, 2, 2).float())
        finally:
            partition.observers.pop()
        return len(set(graphs[0].stage_of.values()))

    assert stages("timm") == stages("none")


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3])
def test_on_the_tiles_of_a_large_layer(size):
    model = residual_blocks(SPELLINGS["timm"], width=72, size=size).to(DEVICE, memory_format=torch.channels_last)
    x = image(5, 72, 7, 9).half().contiguous(memory_format=torch.channels_last)
    exact = copy.deepcopy(model.half()).double()
    masks = [torch.tensor(kept).view(5, 1, 1, 1).to(x) for kept in ([2, 0, 2, 2, 0], [0, 2, 2, 0, 2], [2, 2, 0, 2, 0])]

    def forward(m, x):
        for main, shortcut, mask in zip(m.mains, m.shortcuts, masks, strict=True):
            x = (main(x) * mask.to(x.dtype) + shortcut(x)).relu()
        return x

    model.function = exact.function = forward
    with planned_as_large(), on_kernels():
        actual = step(tritonops.optimize(model), model, [x], {})[0]
    expected = step(exact, exact, [x.double()], {})[0]
    assert_close(actual["results"][0], expected["results"][0])
    for name, grad in expected["gradients"].items():  # by norms, since a few kinks fall the other way
        assert (actual["gradients"][name] - grad).norm() < 0.05 * grad.norm(), name
