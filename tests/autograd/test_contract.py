"""What holds for every op, for each row of `OPS`: hard inputs. PyTorch's transforms are in test_contract_routes.py.

A case that names a target runs that GPU's plans, and compiles each variant. The others take the interpreter's tiles.
"""

import concurrent.futures
import contextlib
import dataclasses
import math

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.autograd.ops import EXHAUSTIVE, HEAVY, OPS, QUICK, RANDOM, rows
from tests.harness import DEVICE, assert_close, on_kernels
from tritonops.offline import gates
from tritonops.offline.compiler import compile_for
from tritonops.runtime import Launch, modes
from tritonops.runtime.targets import TARGETS


def step(function, inputs, arrange=lambda grad: grad):
    """The result, and the gradients for an incoming gradient that depends on nothing but the shape."""
    torch.manual_seed(1)
    y = function(*inputs)
    if not y.requires_grad:
        return [y]
    values = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
    grad = arrange(values.to(y))
    before = grad.clone()
    grads = torch.autograd.grad(y, [tensor for tensor in inputs if tensor.requires_grad], grad)
    assert torch.equal(grad, before), "the incoming gradient was changed"
    return [y, *grads]


def copies(inputs, convert):
    return [convert(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in inputs]


def expected_step(name, inputs, arrange=lambda grad: grad):
    op = OPS[name]
    if op.oracle is RANDOM:  # test_randomness.py holds these to their distributions
        return step(op.ours(name), copies(inputs, torch.clone), lambda grad: arrange(grad).contiguous())
    exact = copies(inputs, lambda t: t.cpu().to(torch.float64 if t.is_floating_point() else t.dtype).contiguous())
    return step(op.theirs(name), exact, lambda grad: arrange(grad).contiguous())


def assert_all_close(actual, expected):
    for place, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, name=f"gradient {place}" if place else "result")


def verify(name, inputs, arrange=lambda grad: grad, target=None, must_launch=True):
    """Compare the sanitized kernels with the oracle. The PyTorch path must agree too, even in its strides."""
    before, ours = copies(inputs, torch.clone), OPS[name].ours(name)
    expected = expected_step(name, inputs, arrange)
    with on_kernels(target, must_launch=must_launch and name != "reshape") as launches:
        actual = step(ours, inputs, arrange)
    assert_all_close(actual, expected)
    if DEVICE == "cpu":
        plain = step(ours, inputs, arrange)
        assert_all_close(plain, expected)
        assert (plain[0].dtype, plain[0].stride()) == (actual[0].dtype, actual[0].stride())
    assert all(map(torch.equal, inputs, before)), "an input was changed"
    return actual, launches


def planned(target="sm_90", visit=lambda plan, operands: None):
    """Make every plan for CPU tensors, and neither compile nor run it."""
    return modes.entered(modes.Mode(TARGETS[target], lambda plan, operands: Launch._of(plan, visit(plan, operands))))


def test_every_public_op_is_in_the_table():
    homes = {name: getattr(getattr(tritonops, name), "__module__", "") for name in tritonops.__all__}
    ops = {name for name, home in homes.items() if home.startswith("tritonops.autograd.")}
    assert ops == {name.split()[0] for name in OPS}


def _channels_last(t):
    return t.movedim(1, -1).contiguous().movedim(-1, 1) if t.ndim > 2 else t


VIEWS = {
    "sliced": lambda t: t.new_zeros([2 * size + 1 for size in t.shape])[(slice(1, None, 2),) * t.ndim].copy_(t),
    "transposed": lambda t: t.permute(*range(t.ndim)[::-1]).contiguous().permute(*range(t.ndim)[::-1]),
    "expanded": lambda t: t[:1].expand(t.shape),
    "misaligned": lambda t: t.new_zeros(t.numel() + 1).as_strided(t.shape, _channels_last(t).stride(), 1).copy_(t),
}


@rows(*[(f"{view} {target}".strip(), when) for view in VIEWS for target, when in (("", QUICK), ("sm_90", EXHAUSTIVE))])
def test_any_strides_of_inputs_and_gradients(name, case):
    view, _, target = case.partition(" ")
    verify(name, copies(OPS[name].inputs(), VIEWS[view]), VIEWS[view], target or None)


@rows(
    (torch.bfloat16, QUICK), (torch.float64, QUICK), (torch.float16, EXHAUSTIVE)
)  # the test of offsets is in float16 too
def test_dtypes(name, case):
    verify(name, copies(OPS[name].inputs(case, N=7), _channels_last))


@rows()
def test_an_empty_batch_gives_zero_gradients(name):
    op = OPS[name]
    inputs, shape = op.inputs(N=0), expected_step(name, op.inputs())[0].shape
    for context in (on_kernels(None, must_launch=False), contextlib.nullcontext()):
        with context:
            y, *grads = step(op.ours(name), inputs)
        assert y.shape == (0, *shape[1:]) and not any(grad.any() for grad in grads)


@pytest.mark.sampled(one_in=2)
@rows((None, QUICK), ("sm_90", HEAVY))
def test_all_ones_shapes(name, case):
    """Triton makes a constexpr of an argument that is 1, so these are compiled whatever their variant."""
    op = OPS[name]
    inputs = op.inputs(**dict.fromkeys("NCKGRDHW", 1))
    inputs[0].detach().fill_(2)  # exact, so that PyTorch's x − mean leaves no rounding error either
    try:
        expected_step(name, inputs)
    except (ValueError, RuntimeError):  # a window that does not fit, or a variance of one value
        inputs = op.inputs(**dict.fromkeys("NKGR", 1), C=2, D=3, H=3, W=3)
    if case is None:
        verify(name, inputs)
        return
    with tritonops.dry_run(case) as launches:
        step(op.ours(name), copies(inputs, torch.Tensor.cpu))
    assert all(map(gates.builds, launches)) and (launches or name == "reshape")


@rows()
def test_nan_and_infinity_reach_the_results_that_read_them(name):
    inputs = copies(OPS[name].inputs(N=3), torch.clone)
    if inputs[0].is_floating_point():
        for sample, value in enumerate((math.nan, math.inf, -math.inf)):
            inputs[0].detach()[sample, sample % inputs[0].shape[1]].view(-1)[:1] = value
    with torch.no_grad():
        (expected,) = expected_step(name, inputs)
        # With AVX-512, oneDNN makes PyTorch's own GELU of infinity NaN.
        for context in (on_kernels(None), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)):
            with context:
                assert_close(step(OPS[name].ours(name), inputs)[0], expected)


@pytest.mark.sampled(one_in=2)
@pytest.mark.alone
@rows((None, QUICK), ("sm_90", HEAVY))
def test_offsets_past_32_bits(name, case):
    def spread(t):  # the pages between samples are never touched
        strides = (2**31 // (len(t) - 1), *t.stride()[1:])
        return torch.empty_strided(t.shape, strides, dtype=t.dtype, device=t.device).copy_(t)

    inputs = OPS[name].inputs(torch.float16, N=3)
    verify(name, copies(inputs[:1], spread) + inputs[1:], spread, case)


@rows()
def test_more_than_65535_in_any_dimension_fits_the_grid(name):
    op = OPS[name]
    for letter in {*"".join(op.shapes)} & {*"NCKGDHW"}:
        inputs = op.inputs(torch.float16, torch.empty, "cpu", **{"N": 1, "C": 2, "K": 2, "W": 3, letter: 66_000})
        with planned() as launches:
            y = op.ours(name)(*inputs)
            if y.requires_grad:
                torch.autograd.grad(y, [tensor for tensor in inputs if tensor.requires_grad], y)
        assert launches and all(size <= 65535 for launch in launches for size in launch.grid[1:])


@rows()
def test_two_threads_get_the_same_bits(name):
    op, inputs = OPS[name], OPS[name].inputs()

    def run(_):
        extra = {"generator": torch.Generator(DEVICE).manual_seed(1)} if op.oracle is RANDOM else {}
        return step(op.ours(name, **extra), inputs)

    with on_kernels(None, sanitize=False), concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert all(map(torch.equal, first, second))
    assert_all_close(first, expected_step(name, inputs))


@rows()
def test_each_gradient_alone_and_in_another_mode_than_its_forward(name):
    inputs, ours = OPS[name].inputs(), OPS[name].ours(name)
    expected = expected_step(name, inputs)[1:]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    for place, wanted in enumerate(expected):
        alone = [tensor if tensor is leaves[place] else tensor.detach() for tensor in inputs]
        with contextlib.ExitStack() as mode:
            if place % 2:  # kernels forward and PyTorch backward; else the other way round
                mode.enter_context(on_kernels(None))

            def switch(grad, mode=mode, place=place):
                mode.close() if place % 2 else mode.enter_context(on_kernels(None, must_launch=False))
                return grad

            assert_close(step(ours, alone, switch)[1], wanted)


@rows()
def test_gradients_and_no_silently_wrong_second_derivative(name):
    def second_derivatives(function, inputs):
        torch.manual_seed(1)
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        grads = torch.autograd.grad(function(*inputs).double().sin().sum(), leaves, create_graph=True)
        total = sum(grad.sin().sum() for grad in grads) + 0 * leaves[0].sum()
        return grads + torch.autograd.grad(total, leaves, materialize_grads=True)

    op, inputs = OPS[name], OPS[name].inputs(torch.float64)
    if not op.ours(name)(*inputs).requires_grad:
        assert not expected_step(name, inputs)[1:]
        return
    theirs = op.ours(name) if op.oracle is RANDOM else op.theirs(name)
    with on_kernels(None, sanitize=False):
        if "shift_batch" in name:
            with pytest.raises(NotImplementedError):
                second_derivatives(op.ours(name), inputs)
            return
        actual = second_derivatives(op.ours(name), inputs)
    torch.testing.assert_close(actual, second_derivatives(theirs, inputs))


class Calls(TorchDispatchMode):
    """Lists our ops with their arguments, and every ATen op that is called around or inside them."""

    def __init__(self):
        super().__init__()
        self.ours, self.aten = {}, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "tritonops":
            self.aten.add(op)
            return op(*args, **(kwargs or {}))
        self.ours.setdefault(op, args)
        with self:
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)


@rows()
def test_aten_only_allocates_takes_views_and_draws_seeds(name):
    """So nothing reads a value on the host either, which a CUDA graph could not capture."""
    inputs = OPS[name].inputs(device="cpu")
    with planned(), Calls() as calls:
        y = OPS[name].ours(name)(*inputs)
        if y.requires_grad:
            torch.autograd.grad(y, [tensor for tensor in inputs if tensor.requires_grad], y)
    working = {str(op) for op in calls.aten if not op.is_view and "empty" not in str(op)}
    assert not working - {"aten.randint.low", "aten.promote_types.default"} and calls.ours


@rows()
def test_new_batch_and_image_sizes_share_a_few_kernels(name, monkeypatch):
    op, keys = OPS[name], []

    def skip_compiling(*, key, fn, **_):
        keys[-1].add((fn.name, key))
        return True

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", skip_compiling)
    unused = dataclasses.replace(TARGETS["sm_90"], name="unused")  # kernels are kept by this name, so it has none yet
    with planned(visit=lambda plan, operands: compile_for(unused, plan, operands)):
        for size in range(17, 32, 2):
            keys.append(set())
            step(op.ours(name), op.inputs(values=torch.empty, device="cpu", N=size, H=size + 18), torch.zeros_like)
    assert keys[0] and sum(not keys[n] <= set().union(*keys[:n]) for n in range(1, len(keys))) <= 3


@rows(names=[name for name in OPS if name != "fuse"])  # whose arguments are its user's affair
@pytest.mark.parametrize("fault", [lambda x: x.to(torch.complex64), lambda x: "text"], ids=["complex", "no tensor"])
def test_a_wrong_argument_is_named_before_anything_is_launched(name, fault):
    op = OPS[name]
    inputs, function = op.inputs(), getattr(tritonops, name.split()[0])

    def spoiled(*args, **kwargs):
        place = [isinstance(arg, torch.Tensor) and arg.dtype != torch.bool for arg in (*args, inputs[0])].index(True)
        if place == len(args):
            return function([fault(args[0][0])], *args[1:])
        return function(*args[:place], fault(args[place]), *args[place + 1 :], **kwargs)

    with on_kernels(None, must_launch=False) as launches, pytest.raises((TypeError, RuntimeError)) as error:
        op.call(spoiled, *inputs)
    assert name.split()[0] in str(error.value).split(":")[0] and not launches


@rows(names=[name for name, op in OPS.items() if not op.oracle])
def test_a_result_may_be_written_to_wherever_pytorchs_may(name):
    op, inputs = OPS[name], OPS[name].inputs(torch.float64)

    def written(function):
        return lambda *tensors: y.mul_(2) if (y := function(*tensors)).is_floating_point() else y

    try:
        expected = step(written(op.theirs(name)), inputs)
    except RuntimeError as error:
        assert "inplace" in str(error)
        return
    assert_all_close(step(written(op.ours(name)), inputs), expected)
