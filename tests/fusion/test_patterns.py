"""What the pass fuses, and what it must not."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import Net, Pair, compiled, conv, conv_norm_relu, fused, image, reasons, step
from tests.harness import DEVICE, assert_close, on_kernels


def layers(function):
    members = {"a": conv(), "b": conv(size=1), "n": nn.BatchNorm2d(4), "o": nn.BatchNorm2d(4), "fc": nn.Linear(6, 6)}
    return Net(function, **members, bare=conv(padding=0), up=nn.ConvTranspose2d(4, 4, 3, 2))


def residual_in_place(m, x):
    y = m.n(m.a(x))
    y += m.o(m.b(x))
    return y.relu_()


def second_user(m, x):
    y = m.a(x)
    return m.n(y) * y


def intermediate_is_output(m, x):
    y = m.n(m.a(x))
    return m.b(y.relu()), y


def input_written_in_between(m, x):
    with_ones = x + 1
    y = with_ones.sigmoid()
    with_ones[:, 0] = 0
    return y * with_ones


def aliased_add(m, x):
    y = m.a(x)
    alias = y
    y += x
    return alias.tanh()


def written_through_a_view(m, x):
    y = m.a(x)
    y[:, :2].mul_(2)
    return m.b(y.relu())


def result_written_later(m, x):
    y = F.leaky_relu(m.a(x))
    y[:, 0] += 1
    return y


def residual_written_later(m, x):
    skip = m.b(x)
    results = (m.n(m.a(x)) + skip).relu(), F.silu(m.a(x) + skip), F.silu(m.o(x) + skip)
    skip[:, 0] = 0
    return results


def one_norm_twice(m, x):
    first, second = m.n(m.a(x)), m.n(m.b(x))
    return second.relu() * first.relu()


def two_heads(m, x):
    y = m.n(m.a(x)).relu()
    return m.b(y), m.bare(y), y.sum()


def exact_gelu(x):
    return x * (torch.erf(x / math.sqrt(2)) + 1) * 0.5


def pad(x, **options):
    return F.pad(x, (0, 1, 2, 1), **options)


CASES = {
    "residual": (residual_in_place, ["conv2d+batch_norm", "conv2d+batch_norm+add+relu"]),
    "residual on the left": (lambda m, x: F.silu(x + m.a(x)), ["conv2d+add+silu"]),
    "norm alone": (lambda m, x: m.a(F.relu6(m.n(x) + x)), ["batch_norm+add+relu6", "conv2d"]),
    "transposed": (lambda m, x: F.leaky_relu(m.n(m.up(x)), 0.2), ["conv_transpose2d+batch_norm+leaky_relu"]),
    "linear": (lambda m, x: F.gelu(m.fc(x) + x), ["linear+add+gelu"]),
    "matmul and bias": (lambda m, x: (x @ m.fc.weight + m.fc.bias + x).tanh(), ["matmul+add+add+tanh"]),
    "hardtanh as relu6": (lambda m, x: F.hardtanh(m.a(x), 0.0, 6.0), ["conv2d+hardtanh"]),
    "other hardtanh": (lambda m, x: F.hardtanh(m.a(x), 0.0, 1.0), ["conv2d+hardtanh"]),
    "gelu by tanh": (lambda m, x: F.gelu(m.a(x), approximate="tanh"), ["conv2d+gelu"]),
    "spelled silu": (lambda m, x: (y := m.a(x)) * y.sigmoid(), ["conv2d+silu"]),
    "spelled gelu": (lambda m, x: exact_gelu(m.a(x)), ["conv2d+gelu"]),
    "spelled hardswish": (lambda m, x: (y := m.a(x)) * F.relu6(y + 3) / 6, ["conv2d+hardswish"]),
    "spelled mish": (lambda m, x: (y := m.a(x)) * F.softplus(y).tanh(), ["conv2d+mish"]),
    "nearly hardswish": (lambda m, x: (y := m.a(x)) * F.relu6(y + 3) / 5, ["conv2d+add+relu6+mul+div"]),
    "scaled add": (lambda m, x: torch.add(m.a(x), x, alpha=2), ["conv2d+add"]),
    "added to itself": (lambda m, x: (y := m.a(x)) + y, ["conv2d+add"]),
    "residual broadcasts up": (lambda m, x: (m.a(x[:1]) + x).relu(), ["conv2d", "add+relu"]),
    "zero pad": (lambda m, x: m.a(pad(x)).relu(), ["pad+conv2d+relu"]),
    "reflect pad": (lambda m, x: m.bare(pad(x, mode="reflect")), ["pad+conv2d"]),
    "reflect pad, then zeros": (lambda m, x: m.a(pad(x, mode="reflect")), ["conv2d"]),
    "pad with ones": (lambda m, x: m.a(pad(x, value=1)), ["conv2d"]),
    "pad of channels": (lambda m, x: m.a(F.pad(x[:, :3], (0, 0, 0, 0, 1, 0))), ["conv2d"]),
    "pad and max pool": (lambda m, x: F.max_pool2d(pad(x, value=-math.inf), 3, 2), ["pad+max_pool2d"]),
    "zeros and max pool": (lambda m, x: F.max_pool2d(pad(x), 3, 2), ["max_pool2d"]),
    "pad and mean": (lambda m, x: F.avg_pool2d(pad(x), 3, count_include_pad=False), ["pad+avg_pool2d"]),
    "pad beyond the window": (lambda m, x: F.avg_pool2d(pad(x), 2), ["avg_pool2d"]),
    "chain": (lambda m, x: (1 - x) * (2 / (x * x + 1)).where(x > 0, x), ["sub+mul+add+div+gt+where+mul"]),
    "chain with reductions": (lambda m, x: (x - x.mean(1, True)) / x.std(1, keepdim=True), ["mean+sub+std+div"]),
    "reductions apart": (lambda m, x: x.amax(1, True) * x.sum(2, True), ["amax+sum+mul"]),
    "second user": (second_user, ["conv2d", "batch_norm+mul"]),
    "intermediate is an output": (intermediate_is_output, ["conv2d+batch_norm", "relu", "conv2d"]),
    "input written in between": (input_written_in_between, ["mul"]),
    "aliased add": (aliased_add, ["conv2d+add+tanh"]),
    "written through a view": (written_through_a_view, ["conv2d", "relu", "conv2d"]),
    "result written later": (result_written_later, ["conv2d"]),
    "residual written later": (
        residual_written_later,
        ["conv2d", "conv2d+batch_norm+add+relu", "conv2d+add+silu", "batch_norm+add", "silu"],
    ),
    "one norm twice": (one_norm_twice, ["conv2d+batch_norm", "conv2d+batch_norm+relu+relu+mul"]),
    "two heads": (two_heads, ["conv2d+batch_norm+relu", "conv2d", "conv2d", "sum"]),
    "group norm": (lambda m, x: F.silu(F.group_norm(x, 2, m.n.weight, m.n.bias)), ["group_norm+silu"]),
    "instance norm": (  # on a GPU, PyTorch's backward fails for a bias without a weight
        lambda m, x: m.b(F.leaky_relu(F.instance_norm(m.a(x), None, None, m.n.weight, m.n.bias), 0.2, inplace=True)),
        ["conv2d", "instance_norm+leaky_relu", "conv2d"],
    ),
    "view after conv": (lambda m, x: m.a(x).relu().view(2, -1), ["conv2d+relu"]),
    "permuted result": (lambda m, x: m.a(x).permute(0, 2, 3, 1) * 2, ["conv2d", "mul"]),
    "own functions": (
        lambda m, x: tritonops.relu(tritonops.add(tritonops.conv(x, m.a.weight, padding=1), x)),
        ["conv2d+add+relu"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_pattern(name):
    function, expected = CASES[name]
    pair = Pair(layers(function))
    assert fused(pair.model) == expected
    pair.check(kernels=True)
    pair.both(nn.Module.eval)
    with torch.no_grad():
        pair.check(kernels=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_pattern_through_the_backend(name):
    launches = Pair(layers(CASES[name][0]), compiled).check(kernels=True)
    assert len(launches) == len(Pair(layers(CASES[name][0])).check(kernels=True))


def test_a_convolution_does_not_move_past_a_write_to_its_input():
    def forward(m, x):
        y = m.a(x)
        x.mul_(2)
        return (y + x).relu()

    pair = Pair(layers(forward).eval())
    with torch.no_grad():
        pair.check(kernels=True)
        assert "mul writes to one of its inputs" in reasons(pair.model)


def test_inputs_may_share_memory():
    def forward(m, x, view):
        y = m.a(x)
        view.zero_()
        return y.relu()

    model = layers(forward).to(image()).requires_grad_(False)
    x = image()
    expected = model.a(x).relu()
    torch.testing.assert_close(tritonops.optimize(model)(x, x[0]), expected)


def test_backward_needs_no_kernel_for_activations_or_skip_connections():
    stem, branch = conv_norm_relu(), nn.Sequential(conv(bias=False), nn.ReLU(), conv(bias=False), nn.BatchNorm2d(4))
    model = Net(
        lambda m, x: m.head((m.branch(y := m.stem(x)) + y).relu()), stem=stem, branch=branch, head=conv(bias=False)
    )
    pair = Pair(model.to(memory_format=torch.channels_last))
    names = [launch.name for launch in pair.check(kernels=True)]
    assert names.count("batch_norm_backward_kernel") == 2  # one pass for each norm, where alone it takes two
    assert names.count("epilogue_backward_kernel") == 1  # which repacks the gradient that comes in
    assert not tritonops.explain(pair.model, image()).left_to_pytorch


@pytest.mark.parametrize("autocast", [False, True])
def test_a_linear_layer_takes_the_derivative_and_the_bias_sums_of_the_one_before(autocast):
    model = Net(lambda m, x: m.down(F.gelu(m.up(x))) + x, up=nn.Linear(8, 16), down=nn.Linear(16, 8))
    pair, x = Pair(model), image(2, 3, 8)
    if autocast:
        exact = step(pair.oracle, pair.oracle, [x], {})[0]["gradients"]
        with torch.autocast(DEVICE, torch.float16), on_kernels() as launches:
            rounded = step(pair.ours.float(), pair.model, [x.float()], {})[0]["gradients"]
        for name, gradient in exact.items():
            assert_close(rounded[name].half(), gradient)
    else:
        launches = pair.check(x, kernels=True)
    assert sum("backward" in launch.name for launch in launches) == 1  # for the last bias


def test_each_head_has_a_backward_of_its_own():
    pair, x, grads = Pair(layers(lambda m, x: (m.a(x), m.b(x)))), image(), []
    for model in (pair.ours, pair.oracle):
        leaf = x.clone().requires_grad_()
        with on_kernels(target=None, sanitize=False, must_launch=model is pair.ours):
            for result in model(leaf):
                result.sum().backward()
        grads.append([leaf.grad, model.a.weight.grad, model.b.weight.grad])
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: F.softplus(m.n(m.a(x)) - m.n.running_mean[:, None, None]),
        lambda m, x: (shift := m.o.running_mean.add_(1)[:, None, None], F.silu(m.n(m.a(x)) + shift))[1],
    ],
)
def test_a_buffer_that_each_call_updates_is_not_kept_for_backward(forward):
    pair = Pair(layers(forward))
    pair.ours, pair.oracle = (Net(lambda m, x: m.body(x) * m.body(-x), body=b) for b in (pair.ours, pair.oracle))
    pair.model = pair.ours
    pair.check(kernels=True)


def test_a_result_keeps_its_whole_gradient():
    def forward(m, x):
        y = m.n(m.a(x)).relu()
        return y, m.b(y) + y

    pair, x, grads = Pair(layers(forward)), image(), []
    for model in (pair.ours, pair.oracle):
        y, z = model(x)
        grads += torch.autograd.grad(z.sum(), y)
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_activations_stay_channels_last_inside(layout):
    model = nn.Sequential(conv(16), nn.GroupNorm(2, 16), conv(16), nn.MaxPool2d(2), conv(16))
    pair = Pair(model.to(memory_format=layout).eval())
    with torch.no_grad():
        names = [launch.name for launch in pair.check(image(2, 16, 6, 6), kernels=True)]
    filters = 3 * (layout == torch.contiguous_format)
    assert names.count("repack_kernel") <= 1 + filters


@pytest.mark.parametrize("tracks", [False, True])
def test_instance_norm_keeps_channels_last_unless_the_caller_sees_it(tracks):
    norms = [nn.InstanceNorm2d(8, affine=True, track_running_stats=tracks) for _ in range(2)]
    model = nn.Sequential(conv(8, bias=False), norms[0], nn.Tanh(), conv(8, bias=False), norms[1])
    pair = Pair(model.to(memory_format=torch.channels_last))
    x = image(2, 8, 6, 6).contiguous(memory_format=torch.channels_last)
    names = [launch.name for launch in pair.check(x, kernels=True)]
    assert ("repack_kernel" in names) == tracks


@pytest.mark.parametrize(("momentum", "calls"), [(0.2, ["conv2d+batch_norm+silu"]), (None, ["conv2d", "silu"])])
def test_our_own_modules_are_fused_further(momentum, calls):
    """Without a momentum the norm takes the count of batches into Python, and so runs there."""
    model = nn.Sequential(
        tritonops.nn.Conv2d(4, 4, 3, padding="same_upper", stride=2),
        tritonops.nn.BatchNorm2d(4, momentum=momentum),
        nn.SiLU(),
        tritonops.nn.MaxPool2d(2),
    )
    pair = Pair(model)
    assert fused(pair.model) == [*calls, "max_pool2d"]
    pair.check(kernels=True)
    pair.check(kernels=True)


def test_a_chain_that_the_generator_refuses_is_cut_in_two():
    pair = Pair(layers(lambda m, x: m.a(x) * (x * x.sum(-1)[0, 0])))
    pair.check(kernels=True)
    crossed = Pair(Net(lambda m, x: m.fc(x - x.sum(1)).relu(), fc=nn.Linear(3, 3)))
    crossed.check(image(3, 3), kernels=True)
    assert fused(crossed.model, image(3, 3))[:2] == ["sum", "sub"]


def test_our_functions_of_weights_alone_and_fused_functions_are_traced():
    gate = tritonops.fuse(lambda x, y: x * torch.sigmoid(y))
    inception = tritonops.nn.Inception(tritonops.nn.ConvNormAct(4, 2), nn.Sequential(nn.MaxPool2d(3, 1, 1), conv(4, 2)))
    model = Net(lambda m, x: gate(m.body(x), F.conv2d(x, tritonops.tanh(m.a.weight))), a=conv(size=1), body=inception)
    pair = Pair(model)
    assert not reasons(pair.model)
    pair.check(kernels=True)
    pair.both(nn.Module.eval)
    with torch.no_grad():
        pair.check(kernels=True)


@pytest.mark.parametrize("factor", [True, False, 2j])
def test_a_factor_that_is_no_real_number(factor):
    Pair(layers(lambda m, x: (m.a(x) * factor).real + (factor * m.b(x)).real)).check(kernels=True)


@pytest.mark.parametrize("returns_it", [False, True])
@pytest.mark.parametrize("before", [lambda m, x: x, lambda m, x: m.n(m.b(x)).relu()], ids=["input", "block"])
def test_a_convolution_that_gets_no_gradient_may_be_updated_before_backward(before, returns_it):
    def forward(m, x):
        x = before(m, x)
        y = m.a(x)
        return x * (y > 0), y if returns_it else None

    pair, x, grads = Pair(layers(forward)), image().requires_grad_(), []
    for model in (pair.ours, pair.oracle):
        with on_kernels(target=None, sanitize=False, must_launch=model is pair.ours):
            masked, _ = model(x)
            with torch.no_grad():
                model.a.weight.add_(1)
            grads.append(torch.autograd.grad(masked.square().sum(), x))
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("activation", [torch.relu, lambda y: y])
def test_a_first_reader_without_gradients_does_not_cut_off_the_others(activation):
    def forward(m, x):
        y = activation(m.a(x))
        with torch.no_grad():
            target = m.teacher(y)
        return m.student(y) - target

    Pair(Net(forward, a=conv(), teacher=conv(), student=conv())).check(kernels=True)


def test_hardswish_is_found_by_its_gate():
    """PyTorch's own gradient of hardsigmoid has only float32's digits, so it is no oracle for `test_pattern`."""
    assert fused(Net(lambda m, x: (y := m.a(x)) * F.hardsigmoid(y), a=conv()).double()) == ["conv2d+hardswish"]
