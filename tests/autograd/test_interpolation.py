"""`interpolate` against PyTorch's, alone and fused with what follows it."""

import dataclasses
import functools
import random

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.fusion.support import Net, Pair, conv, fused, image
from tests.fusion.test_scaling import under_autocast
from tests.harness import DEVICE, assert_close, check, on_kernels, randn
from tritonops.kernels.resize import interpolate as kernels
from tritonops.offline import gates, sass

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def both(**options):
    return functools.partial(tritonops.interpolate, **options), functools.partial(F.interpolate, **options)


def drawn(rng):
    rank = rng.choice([1, 2, 2, 3])
    sizes, options = [rng.choice([1, 2, 3, 5, 8, 13]) for _ in range(rank)], {}
    options["mode"] = rng.choice(["nearest", "nearest-exact", LINEAR[rank], LINEAR[rank]])
    if options["mode"] == LINEAR[rank]:
        options["align_corners"] = rng.choice([None, False, True])
    if rng.random() < 0.5:
        options["size"] = [rng.choice([1, 2, 3, 7, 10, size, 2 * size, 3 * size + 1]) for size in sizes]
    else:
        options["scale_factor"] = [rng.choice([1, 2, 3, 2.7] + [0.5, 0.37, 1.5] * (size > 2)) for size in sizes]
        options["recompute_scale_factor"] = rng.choice([None, True])
    return (2, rng.choice([1, 3, 8]), *sizes), options


@pytest.mark.parametrize(
    "seed", [*range(1, 20), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(20, 200))]
)
def test_random_problems(seed):
    """In float32, since PyTorch picks other neighbours in float64. The oracle of a gradient is a matrix product."""
    shape, options = drawn(random.Random(seed))
    (ours, theirs), x = both(**options), randn(*shape, channels_last=seed % 2).requires_grad_()
    expected = theirs(x)
    grad = torch.randn_like(expected)
    basis = torch.eye(x[0, 0].numel(), device=DEVICE).view(1, -1, *shape[2:])
    wanted = (grad.flatten(2).double() @ theirs(basis)[0].flatten(1).T.double()).view(shape)
    with on_kernels("sm_90" if seed % 10 == 0 else None):
        actual = ours(x)
        assert_close(torch.autograd.grad(actual, x, grad)[0], wanted)
    for result in (actual, ours(x)):
        assert_close(result, expected)
    assert actual.is_contiguous() == expected.is_contiguous() or 1 in (*shape, *expected.shape)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_same_neighbours_where_rounding_decides(mode):
    for size, results in (2, 82), (14, 46), (26, 22), (49, 245), (111, 74), (6, 74):
        ours, theirs = both(size=results, mode=mode)
        x = torch.arange(float(size), device=DEVICE).view(1, 1, -1).requires_grad_()
        with on_kernels(None):
            y = ours(x)
            (counts,) = torch.autograd.grad(y.sum(), x)
        assert torch.equal(y, theirs(x)) and torch.equal(counts.flatten(), y.flatten().long().bincount(minlength=size))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("sizes", [slow((1, 1)), (2, 3)])
def test_a_large_ratio_goes_back_one_axis_at_a_time(mode, sizes):
    launches = check(*both(size=(24, 30), mode=mode), randn(2, 8, *sizes, dtype=torch.bfloat16, channels_last=True))
    assert [launch.name for launch in launches].count("interpolate_backward_kernel") == 2


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "channels_last"), [((1, 7, 5, 9), False), ((7, 5, 5, 9), True)])
def test_a_stack_may_overhang_the_planes(shape, channels_last):
    x = randn(*shape, dtype=torch.float64, channels_last=channels_last)
    launches = check(*both(scale_factor=3, mode="bilinear"), x)
    assert [launch._plan.arguments["STACK"] for launch in launches] == [8, 8]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_four_axes(mode):
    def oracle(x):
        y = F.interpolate(x.flatten(1, 2), (6, 2, 4), mode="trilinear" if mode == "linear" else mode)
        lines = y.unflatten(1, (2, 3)).movedim(2, -1)
        return F.interpolate(lines.flatten(1, -2), 6, mode=mode).view(*lines.shape[:-1], 6).movedim(-1, 2)

    x = randn(1, 2, 3, 3, 4, 4, dtype=torch.float64)
    ours = functools.partial(tritonops.interpolate, size=(6, 6, 2, 4), mode=mode)
    check(ours, oracle, x, target=None)
    assert_close(ours(x), oracle(x))


def test_second_derivatives():
    x = randn(1, 2, 3, 2, dtype=torch.float64).requires_grad_()
    with on_kernels(None, sanitize=False):
        assert torch.autograd.gradgradcheck(both(size=(4, 5), mode="bilinear")[0], [x], fast_mode=True)


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "either size, or scale_factor"),
        ({"size": 2, "scale_factor": 2}, "either size, or scale_factor"),
        ({"size": (2, 2, 2)}, "one entry for each of 2 axes"),
        ({"size": 0}, "size must be at least 1"),
        ({"scale_factor": 0.1}, "size must be at least 1"),
        ({"scale_factor": float("nan")}, "must be positive"),
        ({"size": 2, "align_corners": False}, "only be set with a linear mode"),
        ({"size": 2, "mode": "trilinear"}, "needs 3 spatial axes"),
        ({"size": 2, "mode": "bicubic"}, "mode must be one of"),
        ({"size": 2, "mode": "bilinear", "antialias": True}, "without antialias"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(tritonops.ArgumentError, match=message):
        tritonops.interpolate(randn(1, 1, 3, 3), **options)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="compiles for a named target")
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("shape", [(16, 256, 64, 64), (2, 64, 32, 32, 32)])
def test_channels_last_kernels_pass_the_gates(shape, mode):
    x = torch.empty(shape[0], *shape[2:], shape[1], dtype=torch.bfloat16).movedim(-1, 1).requires_grad_()
    with tritonops.dry_run("sm_90") as launches:
        y = tritonops.interpolate(x, scale_factor=2, mode=mode)
        y.backward(torch.empty_like(y))
    for launch in launches:
        assert gates.builds(launch) and gates.no_spills(launch) and gates.wide_accesses(launch), launch.name


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="compiles for a named target")
@pytest.mark.parametrize(("channels", "channels_last"), [(88, False), (3, False), (21, True)])
def test_without_vectors_bilinear_upsampling_takes_few_instructions_for_each_element(channels, channels_last):
    """The loop over slices, with every branch taken."""
    with tritonops.dry_run("sm_90") as launches:
        tritonops.interpolate(randn(2, channels, 33, 41, channels_last=channels_last), (65, 81), mode="bilinear")
    (launch,) = launches
    jumps = [line.address - line.destination for line in sass.instructions(launch.kernel) if line.destination]
    instructions, per_thread = max(jumps) / 16, 8
    assert gates.no_spills(launch) and 0 < instructions / per_thread <= 50


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("size", [(23, 20), slow((4, 18)), slow((9, 21))])
def test_strips_of_several_slices(mode, size, monkeypatch):
    monkeypatch.setattr(kernels, "_LEAST_PROGRAMS", 1)
    monkeypatch.setattr(kernels, "_LONGEST_STRIP", 4)
    few = functools.partial(dataclasses.replace, multiprocessors=1)
    plan = kernels._plan.__wrapped__
    monkeypatch.setattr(kernels, "_plan", lambda target, *problem: plan(few(target), *problem))
    launches = check(*both(size=size, mode=mode), randn(2, 6, 9, 10, dtype=torch.float64))
    assert [launch.grid for launch in launches] == [(-(-size[0] // 4),), (3,)]


def pyramid(forward):
    return Net(forward, a=conv(), down=conv(stride=2), up=torch.nn.Upsample(scale_factor=2, mode="bilinear"))


FUSED = {
    "add": (lambda m, x: m.a(x).relu() + m.up(m.down(x)), "interpolate+add"),
    "broadcast": (lambda m, x: F.interpolate(m.down(x), x.shape[2:]) + x[:1, :, :1], "interpolate+add"),
    "larger": (lambda m, x: F.interpolate(m.down(x)[:1], x.shape[2:]) + x, "interpolate+add"),
    "cat": (lambda m, x: torch.cat([x, x, m.up(m.down(x)), m.a(x)], 1), "cat in place"),
    "ours": (lambda m, x: torch.cat([tritonops.interpolate(m.down(x), scale_factor=2), x], -3), "cat in place"),
    "rows": (lambda m, x: torch.cat([m.up(m.down(x)), x], 2), "interpolate"),
    "twice": (lambda m, x: (y := m.up(x)) + y, "interpolate"),
    "bicubic": (lambda m, x: F.interpolate(m.a(x), scale_factor=2, mode="bicubic"), "conv2d"),
}


@pytest.mark.parametrize("name", [name if name in ("add", "ours") else slow(name) for name in FUSED])
def test_the_pass(name):
    forward, steps = FUSED[name]
    pair = Pair(pyramid(forward))
    for size in (6, 8, 10)[: 3 if name in ("broadcast", "cat") else 1]:  # the later ones are symbolic
        pair.check(image(2, 4, size, size), kernels=True)
    assert steps in fused(pair.model)


@pytest.mark.slow
def test_under_autocast():
    def forward(m, x):
        y = m.a(x).relu()
        return torch.cat([y, m.up(m.down(y))], 1), m.a(y + m.up(m.down(y))), m.up(y)

    under_autocast(pyramid(forward).to(DEVICE), image().float(), torch.bfloat16)
