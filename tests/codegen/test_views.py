"""Views in a fused function: those of its arguments are operands, and the gradients of chunks share one tensor."""

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import check, on_kernels, randn


def halves(x, w):
    half = x.shape[-1] // 2
    return x[..., :half].tanh() * x[..., half:] + w[-half:]


def gates(x, w):
    i, f, _, o = (x * w).chunk(4, -1)  # one is never used
    return i.sigmoid() * f + o.mean(-1, keepdim=True)


VIEWS = {
    "slices": halves,
    "indices": lambda x, w: x[1, ::2, None] * x[:, 0] + w[0],
    "transposed": lambda x, w: x[0, :, :4] + x[1, :, :4].T * x[0, :, 4:].t(),
    "a computed value, permuted": lambda x, w: (x * w).permute(2, 0, 1).movedim(0, 1).transpose(0, 2).exp().mT,
    "reshaped": lambda x, w: x.reshape(x.shape[0], -1, 2) * w.view(4, 2)[0] + x.flatten(1).unflatten(1, (16, 2)),
    "split": lambda x, w: torch.mul(*x.split([7, 1], -1)) + w.narrow(0, 1, 7) * x.select(2, 0)[..., None],
    "glu": lambda x, w: F.glu(x, 1),
    "glu of a sum that broadcasts": lambda x, w: F.glu(x + w + w[:4, None] + x[:, :1], 1),
    "chunks of one element": lambda x, w: F.glu(x.permute(2, 1, 0) * 2),
    "chunks and the whole": lambda x, w: F.glu(x, 0) * x,
    "gates": gates,
}


@pytest.mark.parametrize("name", VIEWS)
def test_values_and_gradients(name):
    function = VIEWS[name]
    inputs = randn(2, 4, 8, dtype=torch.float64), randn(8, dtype=torch.float64)

    def used(function):
        return lambda x, w: function(x, w) + 0 * w.sum()

    check(used(tritonops.fuse(function)), used(function), *inputs, target=None)
    on_cpu = [tensor.cpu().requires_grad_() for tensor in inputs]
    torch.testing.assert_close(tritonops.fuse(function)(*on_cpu), function(*on_cpu))


@pytest.mark.slow
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_gradient_of_glu_is_one_launch_into_the_layout_of_its_input(channels_last):
    x = randn(2, 32, 5, 8, channels_last=channels_last).requires_grad_()
    function = tritonops.fuse(lambda x: F.glu(x, 1))
    launches = check(function, lambda x: F.glu(x, 1), x)
    assert [launch.bytes for launch in launches] == [x.nbytes * 3 // 2, x.nbytes * 5 // 2]
    with on_kernels(None):
        assert torch.autograd.grad(y := function(x), x, torch.ones_like(y))[0].stride() == x.stride()


def test_chunks_have_second_derivatives():
    x, w = (randn(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 8), (8,)))
    with on_kernels(None):
        assert torch.autograd.gradgradcheck(tritonops.fuse(gates), (x, w), fast_mode=True)


def test_a_number_may_place_a_slice_beside_a_seed():
    function, x = tritonops.fuse(lambda x, n, scale: F.dropout(x[n:] - x[:-n], 0.0) * scale), randn(9)
    for n in (1, 4):
        torch.testing.assert_close(function(x, n, 0.5), (x[n:] - x[:-n]) * 0.5)


@pytest.mark.slow
def test_views_compile_with_dynamic_shapes():
    torch.compiler.reset()
    first, second = tritonops.fuse(halves), tritonops.fuse(gates)
    compiled = torch.compile(
        lambda x, w: first(x, w)[:, :1] * second(x, w), fullgraph=True, backend="aot_eager", dynamic=True
    )
    for width in (8, 12):
        check(compiled, lambda x, w: halves(x, w)[:, :1] * gates(x, w), randn(3, width), randn(width), target=None)
