"""The generated functions that the hand-written kernels call."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, assert_close, on_kernels, randn
from tests.kernels.conv_cases import planned_as_large
from tritonops.codegen.activations import ACTIVATIONS, Definition
from tritonops.codegen.epilogues import function_of
from tritonops.kernels import conv
from tritonops.kernels.common.activations import ActivationSpec, KernelActivation
from tritonops.kernels.gemm.epilogue_backward import epilogue_backward
from tritonops.kernels.gemm.output import Extras, Output
from tritonops.kernels.norm.batch.backward import normalize_backward
from tritonops.kernels.norm.batch.columns import NormKind
from tritonops.kernels.norm.batch.forward import normalize
from tritonops.offline import listing
from tritonops.offline.ahead import compile_planned, missing_kernels
from tritonops.runtime import spec_of, target_for
from tritonops.runtime.targets import TARGETS


def mixed(z, scale, shift, keep, skip):
    """Two vectors for the channels, one for the samples, and a tile. It is NaN at the zeros outside a tensor."""
    return ((z * scale + shift) / keep + skip).tanh()


MIXED = Definition("mixed", mixed, parameters=4)


def operands_for(y):
    """Return the activation for a result like y, the gradient of that result, and the oracle for both passes."""
    vectors = randn(2 * y.shape[1])[::2], randn(1)
    tiles = randn(len(y), 1, 1, 1).abs() + 1, randn(*y.shape)
    spec = ActivationSpec(function_of(MIXED), (2, 0), tuple(map(spec_of, tiles)))
    grad = randn(*y.shape)

    def oracle(z, *inputs):
        scale, shift = (vector.double().requires_grad_() for vector in vectors)
        result = mixed(z, scale[:, None, None], shift, *tiles)
        return result, *torch.autograd.grad(result, (*inputs, scale, shift), grad.double())

    return KernelActivation(spec, 0.0, (*vectors, *tiles)), grad, oracle


@pytest.mark.parametrize(
    ("kernel", "groups", "target"),
    [
        (3, 1, None),
        (1, 1, None),
        *(pytest.param(*case, "sm_90", marks=pytest.mark.slow) for case in [(3, 1), (1, 1), (3, 24)]),
    ],
)
def test_an_epilogue_reads_vectors_for_channels_and_samples_and_a_tile(kernel, groups, target):
    x, weight = randn(3, 24, 5, 6, channels_last=True), randn(24, 24 // groups, kernel, kernel) / 9
    y, z, dz = (torch.empty_like(x) for _ in range(3))
    (activation, grad, oracle), dvectors = operands_for(y), (randn(24), randn(1))
    operands = conv.Operands(x, weight, ((1, 1), (1, 1), (kernel // 2,) * 2), False)
    with on_kernels(target), planned_as_large():
        chip, extras = target_for(x), Extras(preactivation=z, operands=activation.operands)
        operands.plan(chip, Output(spec_of(y), None, None, activation.spec, True)).run(chip, y, x, weight, extras)
        epilogue_backward(chip, grad, 1, z, activation, dz, dvectors=dvectors)
    exact = F.conv2d(x.double(), weight.double(), padding=kernel // 2, groups=groups).requires_grad_()
    for pair in zip((y, dz, *dvectors), oracle(exact, exact), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("target", [None, pytest.param("sm_90", marks=pytest.mark.slow)])
@pytest.mark.parametrize("group", [0, 2])
def test_so_does_a_norm(group, target):
    x = randn(3, 6, 5, 7, channels_last=True)
    y, dx, stats = torch.empty_like(x), torch.empty_like(x), randn(2, 9 if group else 6)
    (activation, grad, oracle), dvectors = operands_for(y), (randn(6), randn(1))
    with on_kernels(target):
        chip, form, norm = target_for(x), NormKind(group), (None, None, stats, stats)
        normalize(chip, form, y, x, None, norm, 1e-5, activation)
        normalize_backward(chip, form, (dx, *[None] * 4), grad, x, norm, 1e-5, activation, dvectors=dvectors)
    exact = x.double().requires_grad_()
    z = F.group_norm(exact, 3) if group else F.batch_norm(exact, None, None, training=True)
    for pair in zip((y, dx, *dvectors), oracle(z, exact), strict=True):
        assert_close(*pair)


def test_the_short_sine_and_cosine_are_within_a_rounding_of_their_argument():
    far = torch.logspace(-30, 30, 2000)
    z = torch.cat([torch.linspace(-50, 50, 50_000), far, -far, torch.tensor([torch.inf, torch.nan])]).to(DEVICE)
    for name, slope in ("sin", torch.cos), ("cos", lambda z: -z.sin()):
        function = function_of(Definition(name, getattr(torch, name)))
        dz = torch.empty_like(z)
        with on_kernels(None):
            activation = KernelActivation(ActivationSpec(function))
            epilogue_backward(target_for(z), torch.ones_like(z)[None], 1, z[None], activation, dz[None])
        exact = slope(z.double())
        assert dz[-2:].isnan().all() and (dz[:-2].abs() <= 1.0001).all()
        assert ((dz - exact).abs() <= 2e-7 * (exact.abs() + z.abs()))[:-2].all()


def _small_layers():
    x = torch.empty(8, 16)
    for name in ("silu", "tanh", "elu", "mish", "relu6"):
        tritonops.linear(x, x, activation=name)


@pytest.mark.slow
def test_workers_compile_a_generated_function_and_a_listing_shows_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with tritonops.dry_run("sm_86", compile=False) as planned:
        _small_layers()
    assert compile_planned(TARGETS["sm_86"], planned, jobs=2) == 5
    assert not missing_kernels(TARGETS["sm_86"], [(each._plan, each._operands) for each in planned])
    with tritonops.dry_run("sm_86") as launches:
        _small_layers()
    source = listing.forms(launches[0])["py"].decode()
    assert (
        "def silu_sigmoid(" in source and f"def {listing.arguments(launches[0])['epilogue']['ACTIVATION']}(" in source
    )


@pytest.mark.slow
def test_the_name_that_keys_the_cache_follows_the_helpers_and_not_the_process():
    script = (
        "import sys, tritonops\n"
        "from tritonops.codegen.epilogues import ACTIVATIONS, function_of\n"
        "from tritonops.kernels.common.activations import exp\n"
        "sys.argv[1:] and exp._unsafe_update_src(exp.src + '# changed')\n"
        "print(function_of(ACTIVATIONS['silu']).forward)"
    )

    def name(*arguments):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONHASHSEED"}
        return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True).strip()

    assert name() == function_of(ACTIVATIONS["silu"]).forward != name("changed")
