from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tests.kernels.conv_cases import planned_as_large
from tritonops.kernels.gemm import matmul_plan
from tritonops.runtime.targets import TARGETS, Target

SHAPES = [
    [(70, 33), (33, 65)],
    [(5,), (5,)],
    [(5,), (2, 5, 3)],
    [(2, 3, 5), (5,)],
    [(2, 1, 3, 5), (4, 5, 6)],
    [(3, 5), (2, 5, 1)],
    [(2, 3, 1, 5), (2, 3, 5, 4)],
    [(2, 3, 5), (5, 4)],
    [(1, 1), (1, 1)],
    [(0,), (0,)],
    [(3, 0), (0, 4)],
    [(8, 2000), (2000, 8)],
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_every_rank(shapes, transposed):
    a, b = (randn(*shape) for shape in shapes)
    if transposed:
        a, b = (tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor for tensor in (a, b))
    check(tritonops.matmul, torch.matmul, a, b)
    torch.testing.assert_close(tritonops.matmul(a.cpu(), b.cpu()), a.cpu() @ b.cpu())


def test_more_batches_than_a_grid_axis_holds():
    a = torch.empty(65536, 2, 2)
    with tritonops.dry_run("sm_90") as launches:
        tritonops.matmul(a, a)
    assert launches[0].grid == (65536, 1)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint8, torch.uint32])
def test_integers_are_exact_and_wrap(dtype):
    a, b = (torch.randint(2**30, shape).to(dtype) for shape in [(2, 5, 19), (19, 40)])
    expected = (a.long() @ b.long()).to(dtype)
    with on_kernels():
        assert torch.equal(tritonops.matmul(a.to(DEVICE), b.to(DEVICE)).cpu(), expected)
    assert torch.equal(tritonops.matmul(a, b), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_linear_with_the_epilogue(dtype):
    check(
        lambda x, w, b, r: tritonops.linear(x, w, b, alpha=0.3, residual=r, beta=2, activation="gelu"),
        lambda x, w, b, r: F.gelu(0.3 * x @ w.T + b + 2 * r),
        *(randn(*shape, dtype=dtype) for shape in [(2, 9, 24), (40, 24), (40,), (9, 40)]),
    )


@pytest.mark.parametrize(
    "shapes",
    [
        [(4,), (3, 4), (3,)],
        [(2, 4), (4,), ()],
        [(2, 4), (3, 4), (1,)],
        [(2, 4), (3, 4), (2, 3)],
        [(3,), (4, 3), (1, 4)],
    ],
)
def test_linear_takes_what_its_equivalent_takes(shapes):
    check(
        tritonops.linear, lambda x, w, b: (x @ w.t() + b).view((x @ w.t()).shape), *(randn(*shape) for shape in shapes)
    )


def test_statistics_of_a_linear_layer():
    with on_kernels():
        y, stats = tritonops.linear(randn(150, 8), randn(20, 8), 50 + randn(20), return_stats=True)
    assert_close(stats, torch.stack([y.double().mean(0), y.double().var(0, correction=0)]))


@pytest.mark.parametrize(
    ("shapes", "variant"),
    [
        ([(2, 300, 72), (2, 72, 136)], "descriptor @ descriptor, persistent"),
        ([(3, 200, 64), (64, 264)], "descriptor @ transposed descriptor, persistent"),
        ([(264, 40), (2, 40, 72)], "transposed descriptor @ descriptor"),
        ([(257, 35), (35, 259)], "descriptor @ transposed descriptor, persistent"),  # both repacked
    ],
)
def test_descriptor_forms(shapes, variant):
    """A chip of one multiprocessor makes these small problems persistent."""
    tiny = Target("sm_90", "cuda", 90, 1, TARGETS["sm_90"].shared_memory)
    with (
        planned_as_large(lambda choices: choices[0]),
        mock.patch.multiple(matmul_plan, _WORTH_TMA=1, _WORTH_A_REPACK=1),
        mock.patch.dict(TARGETS, sm_90=tiny),
    ):
        launches = check(tritonops.matmul, torch.matmul, *(randn(*shape, dtype=torch.float16) for shape in shapes))
    assert DEVICE == "cuda" or any(launch._plan.variant.startswith(variant) for launch in launches)


def test_out():
    a, out = randn(3, 3), randn(0)
    with on_kernels(None), torch.autocast(DEVICE):
        assert tritonops.matmul(a, a, out=out) is out
    assert_close(out, a.double() @ a.double())


def test_new_lengths_share_the_kernels_of_repacks_and_split_sums():
    with tritonops.dry_run("sm_90") as launches:
        for n in (1025, 1027, 1029):
            tritonops.matmul(*(torch.empty(shape, dtype=torch.float16) for shape in [(4, n, n), (4, n, 256)]))
            tritonops.matmul(torch.empty(1, 4096), torch.empty(4096, n))
    for name in ("repack_kernel", "split_k_reduce_kernel"):
        assert len({launch.kernel.hash for launch in launches if launch.name == name}) == 1


def test_opcheck_and_second_derivatives():
    inputs = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in [(2, 3, 4), (4, 5), (5,), (3, 5)]]
    with on_kernels(None, sanitize=False):
        torch.library.opcheck(torch.ops.tritonops.matmul, (*inputs, 2.0, 0.5, "tanh", 0.0, True, True))

        def function(x, w, b, r):
            return tritonops.linear(x, w.T, b, residual=r, activation="tanh")

        assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 3), (4, 5)], r"\(2, 3\) and \(4, 5\)"),
        ([(2, 3, 4), (3, 4, 5)], r"\(2, 3, 4\) and \(3, 4, 5\)"),
        ([(), (3,)], r"\(\)"),
    ],
)
def test_shapes_that_cannot_be_multiplied_are_named(shapes, message):
    with pytest.raises(RuntimeError, match=message):
        tritonops.matmul(*map(torch.zeros, shapes))
