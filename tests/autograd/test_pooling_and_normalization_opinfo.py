"""PyTorch's own samples and error cases (OpInfo) for each equivalent, on the kernels and on the PyTorch path."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, assert_close, on_kernels, randn

pytest.importorskip("expecttest")

POOLS = [f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg", "adaptive_max") for rank in (1, 2, 3)]
NORMS = ["batch_norm", "layer_norm", "group_norm", "instance_norm", "local_response_norm", "softmax", "log_softmax"]
MOST_SAMPLES = 40


@functools.cache
def _infos(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if info.name in (name, f"nn.functional.{name}")]


def _results(function, sample, device):
    """The outputs, the gradients, and the arguments afterwards, since running statistics change."""
    leaves = []

    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        leaves.append(value.detach().to(device, copy=True).requires_grad_(value.requires_grad))
        return leaves[-1]

    results = function(copy(sample.input), *map(copy, sample.args), **{k: copy(v) for k, v in sample.kwargs.items()})
    y, *others = results if isinstance(results, tuple) else (results,)
    grad = torch.arange(y.numel(), dtype=y.dtype, device=device).view(y.shape).cos()
    trained = [leaf for leaf in leaves if leaf.requires_grad]
    return [y, *others, *torch.autograd.grad(y, trained, grad, materialize_grads=True), *leaves]


def _compare(name, sample):
    expected = _results(getattr(F, name), sample, "cpu")
    with on_kernels(target=None, must_launch=expected[0].numel() > 0):
        on_device = _results(getattr(tritonops, name), sample, DEVICE)
    for actual in (on_device, _results(getattr(tritonops, name), sample, "cpu")):
        torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False, msg=lambda m: f"{sample}: {m}")


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("name", POOLS + NORMS)
def test_samples(name):
    samples = [
        sample for info in _infos(name) for sample in info.sample_inputs("cpu", torch.float64, requires_grad=True)
    ]
    assert samples
    for sample in random.Random(0).sample(samples, min(len(samples), MOST_SAMPLES)):
        _compare(name, sample)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_lp_pool_on_the_samples_of_its_module(rank):
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.opinfo.core import SampleInput

    (info,) = [info for info in module_db if info.module_cls is getattr(torch.nn, f"LPPool{rank}d")]
    for case in info.module_inputs_func(info, "cpu", torch.float64, True, False):
        arguments = case.constructor_input
        _compare(
            f"lp_pool{rank}d", SampleInput(case.forward_input.args[0], args=arguments.args, kwargs=arguments.kwargs)
        )


@pytest.mark.parametrize("name", [*POOLS, "group_norm"])
def test_errors(name):
    for case in _infos(name)[0].error_inputs("cpu"):
        sample = case.sample_input
        with pytest.raises(case.error_type, match=name):
            getattr(tritonops, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("rank", [2, 3])
def test_results_have_the_memory_format_of_the_equivalent(rank):
    x = randn(2, 4, *[6] * rank, channels_last=True).cpu()
    calls = {f"{kind}_pool{rank}d": (2,) for kind in ("max", "avg", "adaptive_avg", "adaptive_max")}
    calls |= {f"lp_pool{rank}d": (2, 2), "batch_norm": (None, None, None, None, True), "layer_norm": ([6],)}
    calls |= {"group_norm": (2,), "instance_norm": (), "local_response_norm": (3,), "softmax": (1,)}
    for name, arguments in calls.items():
        with tritonops.interpret():
            y = getattr(tritonops, name)(x, *arguments)
        expected = getattr(F, name)(x, *arguments)
        assert y.stride() == expected.stride(), name
        assert_close(y, expected)
