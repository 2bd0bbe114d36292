"""PyTorch's own sample, reference and error inputs, on the kernels and on the PyTorch path."""

import contextlib
import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import tritonops
from tests.harness import DEVICE, on_kernels

pytest.importorskip("expecttest")
with torch.backends.__allow_nonbracketed_mutation():  # importing the samples would freeze the flags for good
    from torch.testing._internal.common_methods_invocations import op_db

_IN_TORCH = """add sub mul div pow remainder fmod minimum maximum eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor
    bitwise_not logical_and logical_or logical_xor logical_not where clamp sigmoid tanh cat reshape"""
_IN_FUNCTIONAL = "relu relu6 leaky_relu silu gelu hardswish prelu dropout"
_NAMES = [*_IN_TORCH.split(), *(f"nn.functional.{name}" for name in _IN_FUNCTIONAL.split())]
OPS = {op.full_name: op for op in op_db if op.name in _NAMES and op.variant_test_name != "complex"}

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
OTHERS = (torch.int64, torch.bool, torch.int32, torch.int16, torch.int8, torch.uint8)


def _cases(dtypes):
    return [
        pytest.param(op, dtype, id=f"{name}-{dtype}".replace("torch.", ""))
        for name, op in OPS.items()
        for dtype in dtypes
        if op.supports_dtype(dtype, "cpu") and not name.endswith("dropout")
    ]


def _ours(op):
    if op.name == "where":  # its samples put the condition second
        return lambda input, condition, other: tritonops.where(condition, input, other)
    if op.name == "reshape":  # PyTorch's 0 is ONNX's allowzero
        return functools.partial(tritonops.reshape, allowzero=True)
    return getattr(tritonops, op.name.rpartition(".")[2])


def _run(function, sample, device, with_gradients):
    """The result, and the gradients of the floating-point inputs."""

    def leaf(tensor):
        return tensor.detach().to(device).requires_grad_(with_gradients and tensor.is_floating_point())

    args, kwargs = tree_map_only(torch.Tensor, leaf, ((sample.input, *sample.args), sample.kwargs))
    result = function(*args, **kwargs)
    leaves = [value for value in tree_leaves((args, kwargs)) if getattr(value, "requires_grad", False)]
    if not result.requires_grad:
        return result, []
    grad = (torch.arange(result.numel(), device=result.device) % 5 - 1.5).view(result.shape).to(result.dtype)
    return result.detach(), torch.autograd.grad(result, leaves, grad, materialize_grads=True)


def _has_gradient_oracle(op, operands):
    if op.name == "remainder" and not torch.is_tensor(operands[0]):
        return False  # PyTorch has no derivative for a number's remainder
    if op.name in ("clamp", "nn.functional.relu6"):  # at NaN, PyTorch's versions and code paths disagree
        return not any(value.isnan().any() for value in operands if torch.is_tensor(value))
    return True


def _oracle(op, dtype, sample):
    """In two cases PyTorch's CPU kernels round to float16 midway. There its float32 result, rounded once, stands in."""
    if dtype != torch.float16 or not ("alpha" in sample.kwargs or sample.kwargs.get("rounding_mode") == "floor"):
        return op.op

    def rounding_once(*args, **kwargs):
        widened = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        return op.op(*widened, **kwargs).to(op.op(*args, **kwargs).dtype)

    return rounding_once


def _identical(first, second):
    return first.dtype == second.dtype and torch.equal(first, second)


def _compare(op, dtype, samples):
    count = 0
    for sample in samples:
        operands = tree_leaves((sample.input, sample.args))
        if any(isinstance(v, complex) or (torch.is_tensor(v) and v.is_complex()) for v in operands):
            continue
        # PyTorch's half-precision gradients round at every step, so another test compares those with float64.
        with_gradients = dtype in FLOATS[:2] and _has_gradient_oracle(op, operands)
        expected = _run(_oracle(op, dtype, sample), sample, "cpu", with_gradients)
        kernels = on_kernels(None, sanitize=expected[0].numel() < 10_000, must_launch=False)
        for path, device in ((kernels, DEVICE), (contextlib.nullcontext(), "cpu")):
            with path as launches:
                actual = _run(_ours(op), sample, device, with_gradients)
            if launches is not None and actual[0].numel() and actual[0].device.type == DEVICE:
                assert launches or op.name == "reshape"
            if expected[1] or not _identical(actual[0].cpu(), expected[0]):  # which is much quicker to tell
                try:
                    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)
                except AssertionError as error:
                    error.add_note(f"{'kernels' if launches else 'PyTorch path'}, {sample.summary()}")
                    raise
        count += 1
    assert count


def test_every_equivalent_has_samples():
    assert {op.name for op in OPS.values()} == set(_NAMES)


@pytest.mark.parametrize(("op", "dtype"), _cases([torch.float32, torch.int64]))
def test_sample_inputs(op, dtype):
    _compare(op, dtype, op.sample_inputs("cpu", dtype))


@pytest.mark.slow
@pytest.mark.sampled(one_in=8)
@pytest.mark.parametrize(("op", "dtype"), _cases(FLOATS + OTHERS))
def test_reference_inputs(op, dtype):
    """These hold the sample inputs too."""
    _compare(op, dtype, op.reference_inputs("cpu", dtype))


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.error_inputs_func], ids=lambda op: op.full_name)
def test_error_inputs(op):
    for case in op.error_inputs(DEVICE):
        sample = case.sample_input
        if [type(value) for value in (sample.input, *sample.args)] in ([int, torch.Tensor], [torch.Tensor, int]):
            continue  # here a number may stand for any operand
        with on_kernels(None, must_launch=False) as launches, pytest.raises(case.error_type):
            _ours(op)(sample.input, *sample.args, **sample.kwargs)
        assert not launches
