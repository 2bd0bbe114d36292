"""Chains with composite functions, views, several results and several sets of axes, each in the fewest launches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import WAYS, Net, Pair, conv, fused, image, prepared
from tests.fusion.test_autocast import HALF, gpu_autocast
from tests.fusion.test_precision import as_near_as_eager, kernels_of
from tests.harness import DEVICE, on_kernels


def net(forward):
    layers = {"a": conv(), "b": conv(), "wide": conv(4, 8), "fc": nn.Linear(6, 6), "ln": nn.LayerNorm(6)}
    return Net(forward, **layers, w=nn.Parameter(torch.rand(6) + 0.5))


def response_norm(m, x):
    x = F.gelu(m.fc(x))
    length = x.norm(p=2, dim=(1, 2), keepdim=True)
    return m.fc(x + m.w * (x * (length / (length.mean(-1, keepdim=True) + 1e-6))))


def gated(m, x):
    values, gates = m.wide(x).chunk(2, 1)
    return m.a(values * F.silu(gates))


def sliced(m, x):
    y = m.wide(x).sin()
    return y[:, 4:].sigmoid() * y[:, :4].tanh()


def stream(m, x):
    h = m.a(x) * x + x
    return m.fc(F.rms_norm(h, (6,), m.w)) * h.sin()


def two_heads(m, x):
    h = m.a(x) * x
    first = m.b(h.sin() * m.w)
    return first, h.cos()


# Each with a fused call that it must have.
CHAINS = {
    "response norm": (response_norm, "gelu+norm+mean+add+div+mul+mul+add"),
    "glu": (lambda m, x: m.a(F.glu(m.wide(x), 1)), "glu"),
    "chunks": (gated, "silu+mul"),
    "slices": (sliced, "sigmoid+tanh+mul"),
    "normalize": (lambda m, x: F.normalize(m.a(x).relu(), dim=1) * m.w, "relu+normalize+mul"),
    "two results": (stream, "mul+add+rms_norm"),
    "two heads": (two_heads, "sin+mul"),
    "permuted": (lambda m, x: (x * m.w).transpose(2, 3).exp() + x.flip(0), "mul+transpose+exp+add"),
    "permuted onto itself": (lambda m, x: (y := x * m.w).transpose(2, 3) + y, "add"),
    "a new axis": (lambda m, x: x.amax((2, 3)).sigmoid()[..., None, None] * x, "amax+sigmoid+getitem+mul"),
    "layer norm": (lambda m, x: m.ln((x * m.w).transpose(2, 3)).tanh(), "mul+transpose+layer_norm+tanh"),
    "one operand": (lambda m, x: F.layer_norm(x.transpose(1, 3), (4,)).tanh(), "layer_norm+tanh"),
    "a norm that it lacks": (lambda m, x: x * x.sin().norm(-1, 1, True) + m.w, "mul+add"),
    "axes that cross": (lambda m, x: (x * m.w).sum(2) * x.sum(3) + x.exp().mean(2), "sum"),
}
QUICK = ("response norm", "chunks", "two results", "layer norm")
NAMES = [name if name in QUICK[:3:2] else pytest.param(name, marks=pytest.mark.slow) for name in CHAINS]


@pytest.mark.parametrize("name", NAMES)
def test_values_layouts_and_gradients(name):
    forward, steps = CHAINS[name]
    pair = Pair(net(forward))
    pair.check(kernels=True)
    with torch.no_grad():
        pair.check(image().contiguous(memory_format=torch.channels_last), kernels=True)
    assert any(steps in call for call in fused(prepared(net(forward))))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", QUICK)
def test_other_sizes_and_the_cpu(name, way):
    pair = Pair(net(CHAINS[name][0]), WAYS[way])
    pair.check()
    for batch in (3, 5):
        pair.check(image(batch, 4, 6, 6), kernels=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAINS)
def test_under_autocast(name):
    as_near_as_eager(net(CHAINS[name][0]).to(DEVICE), image().float())


@pytest.mark.slow
def test_one_head_leaves_the_backward_of_the_other():
    pair, x = Pair(net(two_heads)), image()
    for model in (pair.ours, pair.oracle):
        with on_kernels(None, must_launch=model is pair.ours):
            first, second = model(x)
            second.sum().backward(retain_graph=True)
            assert model.w.grad is None
            first.sum().backward()
    torch.testing.assert_close(pair.model.a.weight.grad, pair.oracle.a.weight.grad)


@pytest.mark.slow
@pytest.mark.parametrize("forward", [lambda m, x: m.a(x.relu()), lambda m, x: m.a(x.half().float().sin())])
def test_the_caller_may_write_to_an_input_that_is_cast(forward):
    model, x = net(forward).to(DEVICE), image().float().requires_grad_()
    grads = []
    for each in (model, tritonops.optimize(model)):
        with gpu_autocast(), on_kernels(None, must_launch=each is not model):
            h = x.clone()
            h += each(h)
            grads.append(torch.autograd.grad(h.sum(), x))
    torch.testing.assert_close(*grads, rtol=0.01, atol=0.01)


def test_a_value_that_a_product_and_a_result_read_is_stored_in_both_dtypes():
    model, x = net(lambda m, x: (y := x.exp() * m.w, m.a(y.transpose(2, 3)))).to(DEVICE), image().to(HALF)
    as_near_as_eager(model, x)
    (chain, *others) = (each for each in kernels_of(model, x, training=False) if "cast" not in each.name)
    assert chain.bytes == 4 * x.nbytes + 24 and "aten::_to_copy" not in [each.name for each in others]


@pytest.mark.slow
def test_the_backward_of_a_response_norm_does_that_of_the_layer_before_it():
    names = [each.name for each in kernels_of(net(response_norm), image().to(HALF))]
    assert "epilogue_backward_kernel" not in names and names.count("aten::sum") == 1  # for the last layer's bias


def test_dropout_in_a_chain_drops_the_same_elements_each_way():
    model = tritonops.optimize(Net(lambda _, x, y: F.dropout(x.transpose(0, 1), 0.25).transpose(0, 1) + y))
    x, y = (image(40, 50).requires_grad_() for _ in range(2))
    masks = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        with on_kernels(None) as launches:
            result = model(x, y)
            (mask,) = torch.autograd.grad(result.sum(), x)
        torch.testing.assert_close(result, x * mask + y)
        assert len(launches) == 2 and mask.unique().tolist() == [0, 4 / 3] and abs(mask.mean() - 1) < 0.06
        masks.append(mask)
    assert torch.equal(masks[0], masks[2]) and not torch.equal(masks[0], masks[1])
