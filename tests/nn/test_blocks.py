import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.harness import DEVICE, assert_close, on_kernels, randn
from tritonops.nn import ConvNormAct, Inception


def plain_equivalent(module, rank=2):
    """The same layers from torch.nn, in float64."""
    ours = module.conv
    conv = getattr(nn, f"Conv{rank}d")(
        ours.in_channels, ours.out_channels, ours.kernel_size, ours.stride, ours.padding, bias=False
    )
    equivalent = nn.Sequential(conv, getattr(nn, f"BatchNorm{rank}d")(ours.out_channels)).double()
    equivalent[0].load_state_dict(ours.state_dict())
    equivalent[1].load_state_dict(module.norm.state_dict())
    return equivalent.train(module.training)


@pytest.mark.parametrize("kernel", [(3,), 3, (1, 3, 3)])
def test_conv_norm_act_trains_and_then_infers_as_its_layers_do(kernel):
    rank = 2 if kernel == 3 else len(kernel)
    module = ConvNormAct(4, 8, kernel, activation="silu", device=DEVICE, dtype=torch.float64)
    equivalent = plain_equivalent(module, rank)
    x, residual = (randn(2, channels, *[4] * rank, dtype=torch.float64) for channels in (4, 8))
    F.silu(equivalent(x.cpu()) + residual.cpu()).square().sum().backward()
    with on_kernels(None) as launches:
        y = module(x, residual)
        assert len([launch for launch in launches if launch.name != "repack_kernel"]) == 3
        y.square().sum().backward()
    for ours, theirs in zip(module.parameters(), equivalent.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    for pair in zip(module.buffers(), equivalent.buffers(), strict=True):
        assert_close(*pair)
    with torch.no_grad(), on_kernels(None) as launches:
        assert_close(module.eval()(x, residual), F.silu(equivalent.eval()(x.cpu()) + residual.cpu()))
    assert len([launch for launch in launches if launch.name != "repack_kernel"]) == 1


@pytest.mark.parametrize("child", ["conv", "norm"])
def test_a_hook_on_a_child_still_fires(child):
    module, x = ConvNormAct(4, 8, device=DEVICE), randn(2, 4, 5, 5)
    equivalent = plain_equivalent(module)
    for hooked in (getattr(module, child), equivalent[child == "norm"]):
        hooked.register_forward_hook(lambda _, inputs, y: y * y)
    with on_kernels(None):
        assert_close(module(x), equivalent(x.cpu().double()).relu())


def inception(*more):
    branches = ConvNormAct(8, 8, 1), nn.Sequential(ConvNormAct(8, 4, 1), ConvNormAct(4, 5))
    return Inception(*branches, nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Conv2d(8, 3, 1)), *more).to(DEVICE)


def branch_by_branch(module, x):
    """On the PyTorch path."""
    x = x.cpu().double()
    return torch.cat([branch(x) for branch in copy.deepcopy(module).cpu().double().children()], 1)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_inception_writes_into_its_result_in_inference(training, grad):
    module, x = inception().train(training), randn(2, 8, 5, 5, channels_last=True)
    expected = branch_by_branch(module, x)
    with torch.set_grad_enabled(grad), on_kernels(None) as launches:
        assert_close(module(x), expected)
    assert any("cat" in launch.name for launch in launches) == grad


def test_a_branch_that_writes_to_the_input_does_so_in_its_turn():
    module, x = inception(nn.ReLU(inplace=True)).eval(), randn(2, 8, 5, 5)
    expected = branch_by_branch(module, x)
    with torch.no_grad(), on_kernels(None):
        assert_close(module(x), expected)


def test_both_compile_whole_and_can_be_optimized():
    module, x = inception(nn.Identity()).eval(), randn(2, 8, 5, 5)
    with torch.no_grad(), on_kernels(None):
        results = torch.compile(module, backend="eager", fullgraph=True)(x), tritonops.optimize(module)(x)
    for result in results:
        assert_close(result, branch_by_branch(module, x))


def test_branches_are_named_and_checked():
    assert list(Inception({"a": nn.Conv2d(1, 1, 1, bias=False)}).state_dict()) == ["a.weight"]
    assert list(Inception([nn.Identity(), nn.Conv2d(1, 1, 1, bias=False)]).state_dict()) == ["1.weight"]
    with pytest.raises(TypeError, match="branch 0 must be a"):
        Inception(torch.relu)
    with pytest.raises(tritonops.ArgumentError, match="at least one branch"):
        Inception()
    with pytest.raises(tritonops.ArgumentError, match="activation must be"):
        ConvNormAct(1, 1, activation="swish")


def test_inception_takes_a_module_list_or_dict():
    branches, x = {"same": nn.Identity(), "bent": nn.Tanh()}, torch.randn(2, 3, 4, device=DEVICE)
    for given in (nn.ModuleList(branches.values()), nn.ModuleDict(branches)):
        torch.testing.assert_close(Inception(given)(x), torch.cat([x, x.tanh()], 1))
