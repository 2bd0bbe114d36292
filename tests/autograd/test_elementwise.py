"""Broadcasting, layouts and routes of the elementwise ops. Their values are in test_elementwise_opinfo.py."""

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, check, on_kernels, randn
from tritonops.autograd.common.reductions import sum_to_shape

BROADCASTS = {
    "same shape": ((5, 7, 64), (5, 7, 64)),
    "bias": ((70, 136), (136,)),
    "per channel": ((3, 16, 4, 6), (16, 1, 1)),
    "per channel, 7x7": ((3, 16, 7, 7), (16, 1, 1)),
    "per sample and channel": ((3, 5, 7, 7), (3, 5, 1, 1)),
    "both ways": ((6, 1, 9), (1, 5, 1)),
    "rank 6": ((2, 1, 3, 1, 4, 1), (3, 1, 2, 1, 5)),
    "0-d": ((33, 5), ()),
    "all ones": ((1, 1), (1,)),
    "a split reduction": ((2100, 64), (64,)),
    "a tail": ((70001,), (70001,)),
}


@pytest.mark.parametrize("case", BROADCASTS)
def test_broadcasts(case):
    check(tritonops.mul, torch.mul, *(randn(*shape) for shape in BROADCASTS[case]))


LAYOUTS = {
    "channels-last": lambda: randn(3, 8, 5, 6, channels_last=True),
    "transposed": lambda: randn(3, 8, 6, 5).mT,
    "sliced": lambda: randn(3, 9, 10, 7)[:, 1:, ::2, :6],
    "expanded": lambda: randn(3, 1, 5, 1).expand(3, 8, 5, 6),
    "misaligned": lambda: randn(721)[1:].view(3, 8, 5, 6),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_operands(layout):
    check(tritonops.mul, torch.mul, LAYOUTS[layout](), randn(3, 8, 5, 6))


def test_results_have_the_strides_of_pytorchs():
    generator = torch.Generator().manual_seed(0)

    def operand(shape):
        shape = [size if torch.rand((), generator=generator) < 0.8 else 1 for size in shape]
        order = torch.randperm(len(shape), generator=generator).tolist()
        return torch.empty_permuted(shape, order).zero_()

    for _ in range(300):
        shape = torch.randint(1, 4, (4,), generator=generator).tolist()
        a, b = operand(shape), operand(shape[int(torch.randint(3, (), generator=generator)) :])
        for ours, theirs in ((tritonops.add(a, b), a + b), (tritonops.relu(a), a.relu())):
            strides = [
                [step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1] for t in (ours, theirs)
            ]
            assert strides[0] == strides[1], (a.shape, a.stride(), b.shape, b.stride())


@pytest.mark.parametrize("shape", [(2, 4, 5), (2, 4, 5, 3), (2, 4, 5, 3, 2), (2, 4, 2, 3, 2, 3)])
def test_channels_last_stays_at_every_rank(shape):
    x = randn(*shape, channels_last=True).requires_grad_()
    scale = randn(4, *[1] * (len(shape) - 2))
    with on_kernels(None):
        y = tritonops.relu(tritonops.mul(scale, x))
        assert y.stride() == x.stride() == torch.autograd.grad(y, x, torch.ones(shape, device=DEVICE))[0].stride()


def test_empty_operands_give_zero_gradients():
    x, bias = randn(0, 5).requires_grad_(), randn(5).requires_grad_()
    with on_kernels():
        y = tritonops.mul(x, bias)
        y.sum().backward()
    assert y.shape == x.grad.shape == (0, 5)
    assert bias.grad.tolist() == [0] * 5


@pytest.mark.alone
def test_offsets_past_32_bits():
    x = torch.empty(2**31 + 8, dtype=torch.float16, device=DEVICE).as_strided((3, 8), (2**30, 1)).copy_(randn(3, 8))
    check(tritonops.mul, torch.mul, x, randn(8, dtype=torch.float16))


def test_same_shape_addition_passes_its_gradient_through_and_saves_nothing():
    a, b, saved = randn(9).requires_grad_(), randn(9).requires_grad_(), []
    with on_kernels() as launches, torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tritonops.add(a, b).sum().backward()
    assert (len(launches), saved) == (1, [])
    assert a.grad.tolist() == b.grad.tolist() == [1] * 9


def test_only_what_a_wanted_gradient_reads_is_saved():
    a, b = randn(9).requires_grad_(), randn(9)
    product = tritonops.mul(a, b)
    y = tritonops.relu(product)
    assert [t.data_ptr() for t in product.grad_fn.saved_tensors] == [b.data_ptr()]
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors] == [y.data_ptr()]


def _ours(a, b):
    return tritonops.relu(tritonops.add(tritonops.mul(a, b), 0.5, alpha=2))


def _oracle(a, b):
    return F.relu(a * b + 1)


def _gradient(function):
    return lambda a, b: torch.autograd.grad(function(a, b).sum(), (a, b))


class _Module(torch.nn.Module):
    def forward(self, a, b):
        return _ours(a, b)


ROUTES = {
    "compile": _gradient(torch.compile(_ours, fullgraph=True, backend="aot_eager")),
    "compile, dynamic": _gradient(torch.compile(_ours, fullgraph=True, backend="aot_eager", dynamic=True)),
    "export": _gradient(lambda a, b: torch.export.export(_Module(), (a, b)).module()(a, b)),
    "vmap": _gradient(torch.vmap(_ours, (0, None))),
    "func.grad": torch.func.grad(lambda a, b: _ours(a, b).sum(), (0, 1)),
    "checkpoint": _gradient(lambda a, b: torch.utils.checkpoint.checkpoint(_ours, a, b, use_reentrant=False)),
    "function": _gradient(lambda a, b: tritonops.autograd.Relu.apply(tritonops.autograd.Mul.apply(a, b) + 1)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_reaches_the_kernels(route):
    a, b = randn(2, 3).requires_grad_(), randn(3).requires_grad_()
    torch.compiler.reset()
    with on_kernels(None):
        torch.testing.assert_close(ROUTES[route](a, b), _gradient(_oracle)(a, b))


@pytest.mark.parametrize("shape", [(3, 1, 5), (4, 1), (), (1, 3, 4, 5), (3, 4, 5)])
def test_sum_to_shape(shape):
    x = randn(1, 3, 4, 5)
    check(
        lambda x: sum_to_shape(x, shape),
        lambda x: x.sum_to_size(shape),
        x,
        target=None,
        must_launch=shape[-2:] != (4, 5),
    )
