import itertools

import numpy as np
import pytest
import torch

import tritonops
from tests.harness import DEVICE, check, on_kernels, randn

CATS = {
    "vectors": (0, lambda: [randn(5), randn(4100), randn(1)]),
    "channels": (1, lambda: [randn(2, 8, 5, 7), randn(2, 3, 5, 7)]),
    "channels-last": (1, lambda: [randn(3, c, 9, 11, channels_last=True) for c in (8, 16, 3)]),
    "mixed layouts": (-1, lambda: [randn(2, 4, 3, 5, channels_last=True), randn(2, 4, 6, 3).mT]),
    "strided": (0, lambda: [randn(9)[1:].view(2, 4), randn(4).expand(3, 4), randn(4, 8)[::2, ::2]]),
    "empty inputs": (1, lambda: [randn(0), randn(2, 0, 3), randn(2, 1, 3), randn(0)]),
    "all ones": (1, lambda: [randn(1, 1), randn(1, 1)]),
}


@pytest.mark.parametrize("case", CATS)
def test_cat_is_one_launch(case):
    dim, inputs = CATS[case]
    launches = check(lambda *xs: tritonops.cat(xs, dim), lambda *xs: torch.cat(xs, dim), *inputs())
    assert len(launches) == 1


def test_cat_promotes():
    inputs = [(randn(2, 3) * 9).to(dtype) for dtype in (torch.bool, torch.int64, torch.bfloat16)]
    with on_kernels():
        torch.testing.assert_close(tritonops.cat(inputs), torch.cat(inputs), rtol=0, atol=0)


def test_cat_of_more_inputs_than_one_launch_takes():
    inputs = [randn(2, 1 + index % 3) for index in range(70)]
    with on_kernels(None) as launches:
        assert torch.equal(tritonops.cat(inputs, 1), torch.cat(inputs, 1))
    assert len(launches) == 2


@pytest.mark.alone
def test_cat_past_32_bits():
    x = torch.empty(2**31 + 8, dtype=torch.uint8, device=DEVICE).as_strided((3, 8), (2**30, 1))
    x.copy_(torch.arange(24).view(3, 8))
    with on_kernels():
        assert torch.equal(tritonops.cat([x, x], 1), torch.cat([x, x], 1))


@pytest.mark.parametrize("shape", [(2, 4, 5), (2, 4, 5, 3), (2, 4, 5, 3, 2), (2, 4, 2, 3, 2, 3)])
def test_cat_keeps_channels_last(shape):
    x = randn(*shape, channels_last=True)
    assert tritonops.cat([x, x], 1).movedim(1, -1).is_contiguous()
    assert tritonops.cat([x, x.contiguous()], 1).is_contiguous()


def test_cat_names_both_shapes():
    with pytest.raises(RuntimeError, match=r"\(2, 3\) and \(4, 5\)"):
        tritonops.cat([randn(2, 3), randn(4, 5)])


@pytest.mark.parametrize(
    ("before", "shape", "allowzero", "after"),
    [
        ((2, 3, 4), (0, -1), False, (2, 12)),
        ((2, 3, 4), (-1, 0, 2, 1), False, (4, 3, 2, 1)),
        ((0, 3, 4), (3, 4, 0), True, (3, 4, 0)),
        ((0, 3, 4), (-1, 0), False, (0, 3)),
        ((1, 1), (), False, ()),
        ((), (-1,), False, (1,)),
    ],
)
def test_reshape_follows_onnx(before, shape, allowzero, after):
    assert tritonops.reshape(randn(*before), shape, allowzero=allowzero).shape == after


@pytest.mark.parametrize(
    ("shape", "allowzero"),
    [((5, -1), False), ((-1, -1), False), ((-2, 12), False), ((0, -1), True), ((6, 4, 1, 0), False)],
)
def test_an_impossible_reshape_names_both_shapes(shape, allowzero):
    with pytest.raises(RuntimeError) as error:
        tritonops.reshape(randn(2, 3, 4), shape, allowzero=allowzero)
    assert "(2, 3, 4)" in str(error.value) and str(shape) in str(error.value)


def test_reshape_is_a_view_exactly_where_pytorchs_is():
    sources = [randn(2, 3, 8)[..., ::2], randn(2, 3, 8)[..., :4], randn(1, 3, 1).expand(2, 3, 4)]
    sources += [randn(2, 3, 4).permute(order) for order in itertools.permutations(range(3))]
    for x, shape in itertools.product(sources, [(24,), (6, 4), (2, 12), (3, 2, 4), (2, 1, 3, 2, 2), (4, 6)]):
        with on_kernels(None, must_launch=False) as launches:
            y = tritonops.reshape(x, shape)
        assert np.array_equal(y.cpu().numpy(), x.cpu().numpy().reshape(shape))
        assert (y.data_ptr() == x.data_ptr()) == (x.reshape(shape).data_ptr() == x.data_ptr()) == (not launches)


def test_reshape_copies_on_a_kernel():
    check(lambda x: tritonops.reshape(x, (0, -1)), lambda x: x.flatten(1), randn(3, 70, 9, 9, channels_last=True))


def _joined(a, b):
    return tritonops.reshape(tritonops.cat([a, b, a], 1).mT, (-1,))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(dynamic):
    compiled = torch.compile(_joined, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    check(compiled, lambda a, b: torch.cat([a, b, a], 1).mT.flatten(), randn(2, 3), randn(2, 4), target=None)


def test_opcheck_and_gradcheck():
    a, b = (randn(2, size, dtype=torch.float64).requires_grad_() for size in (3, 1))
    with on_kernels(None):
        torch.library.opcheck(torch.ops.tritonops.cat, (1, [a, b]))
        torch.library.opcheck(torch.ops.tritonops.reshape, (a.detach().mT.requires_grad_(), [6]))
        assert torch.autograd.gradcheck(_joined, (a, b))
