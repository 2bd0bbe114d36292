"""The oracle of these tests is always an untouched copy of the model, run by PyTorch in float64."""

import contextlib
import copy
import itertools
import types
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree

import tritonops
from tests.harness import DEVICE, on_kernels
from tritonops.fusion.capturing import Captures, Refusal

ATEN_LAYERS = ("conv", "pool", "batch_norm", "layer_norm", "group_norm", "mm", "softmax")


class Net(nn.Module):
    """`Net(lambda m, x: m.conv(x), conv=nn.Conv2d(...))`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def conv(channels=4, out=None, size=3, **options):
    return nn.Conv2d(channels, out or channels, size, **{"padding": size // 2} | options)


def conv_norm_relu(channels=4):
    return nn.Sequential(conv(channels, bias=False), nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def image(*shape):
    return torch.randn(shape or (2, 4, 6, 6), dtype=torch.float64).to(DEVICE)


def prepared(model):
    """In float64, with norms that are not the identity."""
    model = model.to(DEVICE, torch.float64)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):
            for tensor, low in ((module.weight, 0.5), (module.bias, -0.5), (module.running_var, 0.5)):
                if tensor is not None:
                    nn.init.uniform_(tensor, low, low + 1)
    return model


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend=tritonops.compile_backend)


WAYS = {"optimize": tritonops.optimize, "backend": compiled}


def step(function, model, inputs, keywords):
    """Everything that one forward and backward can show."""
    leaves = [x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    given = [x.clone() if torch.is_tensor(x) else x for x in leaves]  # a leaf may not be written to
    model.zero_grad()
    results = function(*given, **keywords)
    tensors = [result for result in pytree.tree_leaves(results) if torch.is_tensor(result)]
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(tensor.shape, generator=generator).to(tensor) for tensor in tensors]
    if roots := [(tensor, grad) for tensor, grad in zip(tensors, grads, strict=True) if tensor.requires_grad]:
        torch.autograd.backward(*zip(*roots, strict=True))
    return {
        "results": pytree.tree_leaves(results),
        "inputs afterwards": [x for x in given if torch.is_tensor(x)],
        "gradients of inputs": [x.grad for x in leaves if torch.is_tensor(x)],
        "gradients": {name: parameter.grad for name, parameter in model.named_parameters()},
        "state": dict(model.state_dict()),
    }, (pytree.tree_structure(results), [strides_that_matter(tensor) for tensor in tensors])


def sharing(tensors):
    """The pairs of places at which these have one memory."""
    given = [(place, tensor) for place, tensor in enumerate(tensors) if tensor is not None]
    return {(i, j) for (i, a), (j, b) in itertools.combinations(given, 2) if torch._C._is_alias_of(a, b)}


def strides_that_matter(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


class Pair:
    """A model that goes one of our ways, and its untouched copy."""

    def __init__(self, model, way=tritonops.optimize):
        self.model = prepared(model)
        self.oracle = copy.deepcopy(self.model)
        self.ours = way(self.model)

    def both(self, change):
        for model in (self.ours, self.oracle):
            torch.manual_seed(2)
            change(model)

    def check(self, *inputs, kernels=False, tolerance=1e-9, **keywords):
        """Results, their layouts, gradients and statistics agree. Returns the launches."""
        inputs = inputs or (image(),)
        with torch.random.fork_rng([0] * (DEVICE == "cuda")):  # both make the same draws
            expected, expected_forms = step(self.oracle, self.oracle, inputs, keywords)
        with on_kernels(target=None, sanitize=False) if kernels else contextlib.nullcontext() as launches:
            actual, forms = step(self.ours, self.model, inputs, keywords)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        assert forms == expected_forms
        return launches


def fused(model, *inputs, **keywords):
    """Each fused call, as the names of its steps."""
    report = tritonops.explain(model, *(inputs or (image(),)), **keywords)
    return ["+".join(entry.steps) for entry in report.fused]


@contextlib.contextmanager
def graphs():
    """Counts the attempts of `optimize` at a capture."""
    made, capture = types.SimpleNamespace(captured=0, refused=[]), Captures._capture

    def counted(*args):
        result = capture(*args)
        if isinstance(result, Refusal):
            made.refused.append(result.reason)
        else:
            made.captured += 1
        return result

    with mock.patch.object(Captures, "_capture", counted):
        yield made


def reasons(model, *inputs):
    return " ".join(entry.reason for entry in tritonops.explain(model, *(inputs or (image(),))).not_fused)


def aten_layers(report):
    """But for the products that the pass says it has left to cuBLAS."""
    has_plain = any("cuBLAS" in entry.reason for entry in report.not_fused)
    layers = [layer for layer in ATEN_LAYERS if not (has_plain and layer == "mm")]
    return [name for name in report.left_to_pytorch if any(layer in name for layer in layers)]


BLOCK = "conv2d+batch_norm+relu"


def network():
    return nn.Sequential(conv_norm_relu(), conv_norm_relu(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def around(function, **members):
    """A forward of its own between two blocks."""
    return nn.Sequential(*conv_norm_relu(), Net(function, body=conv_norm_relu(), **members), *conv_norm_relu())
