"""Both of PyTorch's ONNX exporters write standard operators for our functions and modules, and onnxruntime agrees."""

import io
import warnings

import onnx
import onnxruntime
import pytest
import torch

import tritonops
from tests.autograd.ops import OPS, RANDOM
from tests.autograd.test_contract_routes import _Module
from tritonops import nn

# The Dynamo exporter takes a second for every few operators.
both_exporters = pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])


def exported(module, inputs, dynamo, free=()):
    """The operators of the graph, and a function that runs it. `free` are the first input's axes of any size."""
    names = [f"x{place}" for place in range(len(inputs))]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if dynamo:
            shapes = {"dynamic_shapes": [dict.fromkeys(free, torch.export.Dim.AUTO)]} if free else {}
            model = torch.onnx.export(module.eval(), inputs, input_names=names, verbose=False, **shapes).model_proto
        else:
            file, axes = io.BytesIO(), {"x0": {axis: f"size{axis}" for axis in free}}
            torch.onnx.export(module.eval(), inputs, file, input_names=names, dynamic_axes=axes, dynamo=False)
            model = onnx.load_from_string(file.getvalue())
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def run(*inputs):
        given = dict(zip(names, inputs, strict=True))
        feeds = {port.name: given[port.name].detach().numpy() for port in session.get_inputs()}
        return [torch.from_numpy(result) for result in session.run(None, feeds)]

    return [node.op_type for node in model.graph.node], run


def assert_agrees(run, function, *inputs):
    results = function(*inputs)
    torch.testing.assert_close(
        run(*inputs), [results] if torch.is_tensor(results) else list(results), atol=1e-4, rtol=1e-4
    )


def in_one_graph(names):
    inputs = [[tensor.detach() for tensor in OPS[name].inputs(device="cpu", H=6, W=6)] for name in names]

    def function(*tensors):
        rest = iter(tensors)
        return [OPS[name].ours(name)(*[next(rest) for _ in own]) for name, own in zip(names, inputs, strict=True)]

    return _Module(function), tuple(tensor for own in inputs for tensor in own)


# The exporter cannot write what PyTorch itself makes of these rows.
UNKNOWN = {False: ("bitwise", "reshape"), True: ("adaptive_max", "adaptive_avg_pool3d")}


@both_exporters
def test_every_function(dynamo):
    names = [name for name, op in OPS.items() if op.oracle is not RANDOM and not name.startswith(UNKNOWN[dynamo])]
    module, inputs = in_one_graph(names)
    for name, actual, expected in zip(
        names, exported(module, inputs, dynamo)[1](*inputs), module(*inputs), strict=True
    ):
        torch.testing.assert_close(
            actual, expected, atol=1e-4, rtol=1e-4, msg=lambda text, name=name: f"{name}: {text}"
        )


@both_exporters
def test_random_functions(dynamo):
    def function(x):
        return (
            tritonops.uniform(x, x + 2),
            tritonops.normal(x, 2),
            tritonops.dropout_mask(x, 0.25),
            tritonops.binarize(x, True),
        )

    x = torch.full((10000,), 0.5)
    means = [result.float().mean().item() for result in exported(_Module(function), (x,), dynamo)[1](x)]
    assert means == pytest.approx([1.5, 0.5, 0.75, 0.5], abs=0.12)


class Corners(torch.nn.Module):
    """Whatever follows from the image's size, or has no equivalent in PyTorch."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            [
                nn.Conv2d(4, 4, 3, 2, "same_lower"),
                nn.Conv2d(4, 4, 3, 2, [(0, 1), (1, 2)], padding_mode="reflect"),
                nn.ConvTranspose2d(4, 2, 3, 2, "same_upper"),
                nn.MaxPool2d(3, 2, 1, ceil_mode=True),
                nn.MaxPool((3, 2), 2, [(0, 2), (1, 0)], ceil_mode=True),
                nn.AvgPool2d(3, 2, 1, ceil_mode=True),
                nn.AvgPool2d(3, 2, "same_upper", count_include_pad=False),
                nn.AvgPool2d(2, divisor_override=3),
                nn.LPPool2d(2, 3, 2, ceil_mode=True),
                nn.Inception(nn.ConvNormAct(4, 2, activation="silu"), nn.Conv2d(4, 3, 1), nn.MaxPool2d(3, 1, 1)),
            ]
        )

    def forward(self, x):
        extras = tritonops.max_pool(x, (2, 1, 1)), tritonops.local_response_norm(x, 2, 0.5, window="onnx")
        numbers = tritonops.sub(1, x, alpha=2), tritonops.maximum(0.5, x, -x), tritonops.where(x > 0, 1, 2.5)
        indices = *tritonops.max_pool2d(x, 3, 2, 1, return_indices=True), *tritonops.global_max_pool(x, True)
        indices += tritonops.max_pool(x, 3, 2, [(2, 0), (0, 1)], return_indices=True)
        return *(layer(x) for layer in self.layers), *extras, *numbers, *indices, tritonops.reshape(x, (0, -1))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@torch.no_grad()
def test_one_graph_serves_every_size(dynamo):
    model = Corners()
    _, run = exported(model, (torch.randn(2, 4, 9, 11),), dynamo, free=(0, 2, 3))
    for shape in (2, 4, 9, 11), (3, 4, 12, 8):
        assert_agrees(run, model, torch.randn(shape))


def network(library):
    layers = library.Conv2d(3, 4, 3, padding=1), library.BatchNorm2d(4), library.ReLU(True), library.MaxPool2d(2)
    return torch.nn.Sequential(
        *layers, library.Dropout(), torch.nn.Flatten(), library.Linear(36, 2), library.Softmax(1)
    )


@both_exporters
def test_modules_give_the_graph_that_pytorchs_give(dynamo):
    model, x = network(nn), torch.randn(2, 3, 6, 6)
    operators, run = exported(model, (x,), dynamo)
    assert operators == exported(network(torch.nn), (x,), dynamo)[0]
    assert_agrees(run, model, x)


@both_exporters
@pytest.mark.parametrize("fuse", [True, False])
def test_an_imported_model(dynamo, fuse):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.rest = torch.nn.Conv2d(3, 1, 1), torch.nn.Conv2d(3, 2, 1), network(torch.nn)

        def forward(self, x):
            y = torch.cat([self.a(x).relu(), self.b(x)], 1)
            return self.rest(y * y.mean((2, 3), keepdim=True).sigmoid() + x)

    model, x, file = Model().eval(), torch.randn(2, 3, 6, 6), io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(model, (x,), file, dynamo=False, do_constant_folding=False)
    assert_agrees(exported(tritonops.onnx_import.load(file.getvalue(), fuse=fuse), (x,), dynamo)[1], model, x)


def test_what_onnx_lacks_is_refused_by_name():
    with pytest.raises(tritonops.ArgumentError, match="stochastic_round_bfloat16: ONNX has no standard operator"):
        exported(_Module(tritonops.stochastic_round), (torch.randn(3),), dynamo=False)
    with pytest.raises(tritonops.ArgumentError, match="1 to 3 spatial axes, got 4"):
        exported(nn.Conv(1, 1, (1, 1, 1, 1)), (torch.randn(1, 1, 2, 2, 2, 2),), dynamo=False)
