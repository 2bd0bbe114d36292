"""What kernel tests share. They run on a GPU when there is one, and in the interpreter otherwise."""

import contextlib
import dataclasses

import torch

import tritonops
from tritonops.offline import gates
from tritonops.offline.compiler import compile_for
from tritonops.offline.modes import interpreter_mode
from tritonops.runtime import Launch, modes
from tritonops.runtime.targets import INTERPRETER, TARGETS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

IS_HOPPER = DEVICE == "cpu" or torch.cuda.get_device_capability() == (9, 0)  # as the interpreter's plans are by default

# The error allowed, as a share of the largest expected magnitude: a few roundings of each type.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

_compiled_variants = set()


def _compiling_new_variants(mode):
    """Code that the interpreter runs may not compile, so compile each variant the first time that it is run."""

    def execute(plan, operands):
        key = (plan.kernel.__name__, plan.variant)
        if mode.target is not INTERPRETER and key not in _compiled_variants:
            verdict = gates.builds(Launch._of(plan, compile_for(mode.target, plan, operands)))
            assert verdict, f"{key} does not build for {mode.target.name}: {verdict}"
            _compiled_variants.add(key)
        return mode.execute(plan, operands)

    return dataclasses.replace(mode, execute=execute)


@contextlib.contextmanager
def on_kernels(target="sm_90", sanitize=True, must_launch=True):
    """Put ops on DEVICE tensors on the kernels. `target=None` takes the interpreter's quick tiles."""
    if DEVICE == "cuda":
        context = tritonops.record()
    else:
        mode = interpreter_mode(TARGETS[target] if target else INTERPRETER, sanitize)
        context = modes.entered(_compiling_new_variants(mode))
    with context as launches:
        yield launches
    assert launches or not must_launch, "no kernel was launched"


def randn(*shape, dtype=torch.float32, channels_last=False):
    tensor = torch.randn(shape, dtype=torch.float64).to(DEVICE, dtype)
    if not channels_last:
        return tensor
    # `contiguous` would leave one channel with the strides of channels-first.
    return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def assert_close(actual, expected, name="result"):
    """Compare with a float64 oracle's value, at the tolerance of `actual`'s dtype."""
    assert actual.shape == expected.shape, f"{name}: shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not actual.is_floating_point():
        assert torch.equal(actual, expected.to(actual.dtype)), f"{name} differs"
        return
    finite = expected[expected.isfinite()]
    allowed = TOLERANCE[actual.dtype] * (finite.abs().max().item() if finite.numel() else 0)
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=allowed, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )


def check(function, oracle, *inputs, **context):
    """Compare `function` on the kernels with `oracle` on float64 CPU copies, in value and in every gradient.

    Returns the launches. `context` goes to `on_kernels`.
    """

    def is_float(value):
        return isinstance(value, torch.Tensor) and value.is_floating_point()

    def exact(value):
        if is_float(value):
            return value.detach().cpu().double().requires_grad_()
        return value.cpu() if isinstance(value, torch.Tensor) else value

    ours = [value.detach().requires_grad_() if is_float(value) else value for value in inputs]
    theirs = [exact(value) for value in inputs]
    expected = oracle(*theirs)
    with on_kernels(**context) as launches:
        actual = function(*ours)
        assert_close(actual, expected)
        if not expected.requires_grad:
            return launches
        grad = torch.randn_like(actual.cpu()).to(actual.device)
        grads = torch.autograd.grad(actual, list(filter(is_float, ours)), grad)
    expected_grads = torch.autograd.grad(expected, list(filter(is_float, theirs)), grad.cpu().double())
    for position, pair in enumerate(zip(grads, expected_grads, strict=True)):
        assert_close(*pair, name=f"gradient {position}")
    return launches
