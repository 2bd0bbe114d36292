"""Random convolutions, a brute-force oracle, and a way to give a small problem the plan of a large one."""

import contextlib
import dataclasses
import itertools
import random
from unittest import mock

import pytest
import torch

import tritonops
from tests.harness import check, randn
from tritonops.kernels.conv.packing import Banded
from tritonops.kernels.conv.problem import ConvProblem
from tritonops.kernels.conv.space_to_depth import Bordered
from tritonops.kernels.gemm import tiling
from tritonops.kernels.gemm.tuner import forget_plans, planning_by


def _taps(kernel, stride, dilation, counts):
    """Each tap, with the slices of the padded image that it touches."""
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, stride, dilation, counts, strict=True)
        yield tap, [slice(t * d, t * d + (count - 1) * s + 1, s) for t, s, d, count in axes]


def oracle_conv(x, w, stride, pads, dilation, groups):
    padded = torch.nn.functional.pad(x, [side for pair in reversed(pads) for side in pair])
    axes = zip(padded.shape[2:], w.shape[2:], stride, dilation, strict=True)
    counts = [(size - (k - 1) * d - 1) // s + 1 for size, k, s, d in axes]
    padded, w = padded.unflatten(1, (groups, -1)), w.unflatten(0, (groups, -1))
    taps = _taps(w.shape[3:], stride, dilation, counts)
    return sum(torch.einsum("ngc...,gkc->ngk...", padded[..., *at], w[..., *tap]) for tap, at in taps).flatten(1, 2)


def oracle_conv_transpose(x, w, stride, pads, dilation, groups, extras):
    axes = zip(x.shape[2:], w.shape[2:], stride, dilation, extras, strict=True)
    full = [(size - 1) * s + (k - 1) * d + 1 + extra for size, k, s, d, extra in axes]
    x, w = x.unflatten(1, (groups, -1)), w.unflatten(0, (groups, -1))
    y = x.new_zeros(len(x), groups, w.shape[2], *full)
    for tap, at in _taps(w.shape[3:], stride, dilation, x.shape[3:]):
        y[..., *at] += torch.einsum("ngc...,gck->ngk...", x, w[..., *tap])
    return y[..., *(slice(a, size - b) for (a, b), size in zip(pads, full, strict=True))].flatten(1, 2)


@dataclasses.dataclass
class Case:
    batch: int
    groups: int
    channels: int  # in each group
    filters: int
    sizes: tuple
    kernel: tuple
    stride: tuple
    pads: tuple
    dilation: tuple
    extras: tuple | None = None  # output_padding, if transposed
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = True
    target: str | None = "sm_90"
    epilogue: bool = False

    def tensors(self):
        shape = (self.filters, self.channels) if self.extras is None else (self.channels, self.filters)
        options = {"dtype": self.dtype, "channels_last": self.channels_last}
        x = randn(self.batch, self.groups * self.channels, *self.sizes, **options)
        return x, randn(self.groups * shape[0], shape[1], *self.kernel, **options)

    def ours(self, x, w, bias=None, residual=None):
        options = {"stride": self.stride, "padding": self.pads, "dilation": self.dilation, "groups": self.groups}
        if residual is not None:
            options |= {"alpha": 0.5, "residual": residual, "beta": 2}
        if self.extras is None:
            return tritonops.conv(x, w, bias, **options)
        return tritonops.conv_transpose(x, w, bias, output_padding=self.extras, **options)

    def oracle(self, x, w, bias=None, residual=None):
        window = (self.stride, self.pads, self.dilation, self.groups)
        y = oracle_conv(x, w, *window) if self.extras is None else oracle_conv_transpose(x, w, *window, self.extras)
        return y if residual is None else 0.5 * y + bias.view(-1, *[1] * len(self.sizes)) + 2 * residual

    def check(self):
        """All three passes against the oracle, under the sanitizer. Returns the launches."""
        inputs = self.tensors()
        if self.epilogue:
            shape = self.oracle(*(tensor.to("meta") for tensor in inputs)).shape
            inputs += (randn(shape[1], dtype=self.dtype), randn(*shape, dtype=self.dtype, channels_last=self.batch % 2))
        return check(self.ours, self.oracle, *inputs, target=self.target)


def random_case(rng: random.Random) -> Case:
    rank = rng.choice([1, 2, 2, 2, 3, 4])
    groups, channels, filters = rng.choice(
        [
            (1, 1, 5),
            (1, 3, 24),
            (1, 20, 3),
            (1, 16, 40),
            (1, 72, 16),
            (2, 3, 5),
            (2, 32, 16),
            (4, 4, 2),
            (8, 1, 1),
            (5, 1, 2),
        ]
    )
    longest = {1: 11, 2: 4, 3: 3, 4: 2}[rank]
    kernel, stride, dilation = (
        tuple(rng.choice(options) for _ in range(rank))
        for options in (range(1, longest + 1), [1, 1, 2, 2, 3][: 7 - rank], [1, 1, 1, 2, 3])
    )
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    pads = tuple((rng.randrange(extent + 1), rng.randrange(extent // 2 + 1)) for extent in extents)
    spare = {1: 40, 2: 9, 3: 4, 4: 3}[rank]
    sizes = tuple(max(extent - sum(pad), 1) + rng.randrange(spare) for extent, pad in zip(extents, pads, strict=True))
    extras = None
    if rng.random() < 0.3:
        pads = tuple((rng.randrange(extent // 2 + 1), rng.randrange((extent + 1) // 2)) for extent in extents)
        sizes = tuple(1 + rng.randrange(spare // 2 + 1) for _ in extents)
        extras = tuple(rng.randrange(max(s, d)) for s, d in zip(stride, dilation, strict=True))
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float16, torch.float32, torch.float64])
    target = rng.choice(["sm_90", "sm_90", "sm_90", "sm_80", "sm_86", "sm_100", "gfx942", None])
    geometry = sizes, kernel, stride, pads, dilation, extras
    return Case(
        rng.choice([1, 2, 3]),
        groups,
        channels,
        filters,
        *geometry,
        dtype,
        rng.random() < 0.6,
        target,
        rng.random() < 0.3,
    )


@contextlib.contextmanager
def planned_as_large(pick=None):
    """Plan as for a large problem, and let `pick` choose among the candidates in place of the model."""

    def choose(arithmetic, choices, work):
        return pick([split for choice in choices for split in tiling.with_splits(arithmetic, choice, work.results)])

    forget_plans()
    with (
        mock.patch.multiple(ConvProblem, is_large=True, is_huge=True),
        mock.patch.object(Banded, "pays", True),
        mock.patch.object(Bordered, "pays", True),
        mock.patch.object(tiling, "choose", choose if pick else tiling.choose),
    ):
        try:
            yield
        finally:
            forget_plans()


def planned_on_a_small_chip(multiprocessors, is_wanted, pick=lambda configs: configs[0]):
    """There a small problem takes several waves. `pick` chooses among the wanted candidates, if there are any."""

    def plan(problem):
        chip = dataclasses.replace(problem.arithmetic.target, multiprocessors=multiprocessors)
        large = problem._replace(arithmetic=problem.arithmetic._replace(target=chip, as_large=True))
        return large.plan(lambda ranked: pick([each for each in ranked if is_wanted(each)] or ranked[:1]))

    return planning_by(plan)


def seeds(quick, total):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(quick, total))]
