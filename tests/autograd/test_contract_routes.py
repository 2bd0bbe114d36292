"""What holds for every op, for each row of `OPS`: PyTorch's transforms reach the kernels, and change no result."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.autograd.ops import EXHAUSTIVE, HEAVY, OPS, QUICK, SLOW, rows
from tests.autograd.test_contract import Calls, assert_all_close, expected_step, step
from tests.harness import DEVICE, assert_close, on_kernels

quickly = functools.partial(on_kernels, target=None, sanitize=False)


class _Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def _exported(op, function):
    """Traced without gradients at other sizes, for any batch and any height within bounds."""
    free = {"N": torch.export.Dim("batch", min=2, max=64), "H": torch.export.Dim("height", min=5, max=64)}
    shapes = [{axis: free.get(letter) for axis, letter in enumerate(s.lstrip("+=^#?"))} for s in op.shapes]
    examples = tuple(tensor.detach() for tensor in op.inputs(N=3, H=8))
    return torch.export.export(_Module(function), examples, dynamic_shapes=(tuple(shapes),)).module()


def _mapped(op, function):
    def mapped(x, *rest):
        return torch.vmap(lambda x: function(x, *rest), randomness="same")(torch.stack([x.flip(0), x]))[1]

    return mapped


def _compiled(op, function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def _masked(op, function):
    """Compiled with symbolic sizes, and a batch whose size depends on data."""

    def masked(mask, *inputs):
        kept = mask.nonzero()[:, 0]
        return function(*(t[kept] if "N" in shape else t for t, shape in zip(inputs, op.shapes, strict=True)))

    return functools.partial(_compiled(op, masked, dynamic=True), torch.ones(2, dtype=torch.bool, device=DEVICE))


ROUTES = {
    "vmap": _mapped,
    "checkpoint": lambda op, function: functools.partial(checkpoint, function, use_reentrant=False),
    "compile": _compiled,
    "dynamic": functools.partial(_compiled, dynamic=True),
    "export": _exported,
    "masked": _masked,
}


@pytest.mark.sampled(one_in=2)
@rows(
    ("vmap", QUICK),
    ("checkpoint", QUICK),
    ("compile", QUICK),
    ("export", SLOW),
    ("dynamic", EXHAUSTIVE),
    ("masked", HEAVY),
)
def test_every_route_reaches_the_kernels(name, case):
    op, inputs = OPS[name], OPS[name].inputs()
    function = ROUTES[case](op, op.ours(name))
    with quickly():
        actual = step(function, inputs)
    assert_all_close(actual, expected_step(name, inputs))


@rows()
def test_func_grad(name):
    inputs = [*OPS[name].inputs(torch.float64), torch.ones(1, device=DEVICE, requires_grad=True)]
    ours = OPS[name].ours(name)

    def loss(*inputs):
        torch.manual_seed(1)
        return (ours(*inputs[:-1]).double() * inputs[-1]).sin().sum()

    places = tuple(place for place, tensor in enumerate(inputs) if tensor.requires_grad)
    with quickly():
        actual = torch.func.grad(loss, places)(*inputs)
    expected = torch.autograd.grad(loss(*inputs), [inputs[place] for place in places], materialize_grads=True)
    assert_all_close(actual, expected)


@rows((torch.float32, QUICK), (torch.bfloat16, QUICK))
def test_autocast_gives_the_dtype_that_the_equivalent_gives(name, case):
    op = OPS[name]
    inputs = op.inputs(case)[:1] + op.inputs()[1:]
    with torch.autocast(DEVICE, torch.bfloat16):
        with quickly():
            actual = step(op.ours(name), inputs)
        expected = step(op.ours(name) if op.oracle else op.theirs(name), inputs)
    assert [tensor.dtype for tensor in actual] == [tensor.dtype for tensor in expected]
    if name in (
        "conv2d",
        "linear",
        "matmul",
        "prelu",
        "pow",
        "add",
        "silu",
    ):  # whose equivalents round once, as ours do
        assert_close(actual[0], expected[0])


@rows(names=[name for name, op in OPS.items() if not op.oracle])
def test_autocast_on_a_gpu_gives_the_dtype_that_the_equivalent_gives(name, monkeypatch):
    """Its rules differ from the CPU's, and fake tensors follow them with no GPU at hand."""
    op = OPS[name]
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    for dtype in (torch.float32, torch.float16):
        forms = op.inputs(dtype)[:1] + op.inputs()[1:]
        with FakeTensorMode(), torch.autocast("cuda", torch.float16):
            inputs = [torch.empty(form.shape, dtype=form.dtype, device="cuda") for form in forms]
            assert torch.is_autocast_enabled("cuda")
            assert op.ours(name)(*inputs).dtype == op.theirs(name)(*inputs).dtype


@pytest.mark.sampled(one_in=2)
@rows(when=SLOW)
def test_opcheck(name):
    with Calls() as calls:
        step(OPS[name].ours(name), OPS[name].inputs())
    for place, (op, args) in enumerate(calls.ours.items()):
        public = op.__name__.split(".")[0].title().replace("_", "")
        assert place or issubclass(getattr(tritonops.autograd, public), torch.autograd.Function)
        args = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), args)
        # Checking the first op under AOTAutograd runs the others, its backward, under it too.
        with quickly(), torch.set_grad_enabled(place == 0):
            torch.library.opcheck(op, args, **({"test_utils": ("test_schema", "test_faketensor")} if place else {}))
        if not place and DEVICE == "cpu":  # the PyTorch path
            torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
