"""An optimized model with what else users bring: tensor subclasses, forward-mode derivatives, torch.fx and logs."""

import gc
import logging
import math
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations

import tritonops
from tests.fusion.support import Net, Pair, conv, conv_norm_relu, graphs, image, prepared
from tests.fusion.test_python import slow_but
from tests.harness import on_kernels
from tritonops.fusion.partition import FusedGraph, observers


def smooth():
    return nn.Sequential(conv(), nn.SiLU(), nn.AvgPool2d(2), nn.GroupNorm(2, 4))


def with_dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


def of_the_weights(model, x):
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return torch.func.jvp(lambda weights: torch.func.functional_call(model, weights, (x,)), (weights,), (weights,))


TRANSFORMS = {
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "jacfwd": lambda model, x: torch.func.jacfwd(model)(x),
    "hessian": lambda model, x: torch.func.hessian(lambda x: model(x).sin().sum())(x),
    "jacrev of jacfwd": lambda model, x: torch.func.jacrev(torch.func.jacfwd(lambda x: model(x).sin().sum()))(x),
    "dual tensors": with_dual,
    "functionalize": lambda model, x: torch.func.functionalize(model)(x),
    "of the weights": of_the_weights,
}


@pytest.mark.parametrize("name", slow_but(TRANSFORMS, "jvp", "hessian"))
def test_transforms_that_only_pytorchs_ops_follow(name):
    pair, x = Pair(smooth()), image(1, 4, 2, 2)
    with on_kernels(target=None, sanitize=False):
        torch.testing.assert_close(*[TRANSFORMS[name](model, x) for model in (pair.ours, pair.oracle)])
        pair.ours(x)


@pytest.mark.slow
def test_a_compiled_gradient_of_the_model():
    pair, x = Pair(nn.Sequential(conv(), nn.Tanh())), image()
    ours, oracle = (torch.func.grad(lambda x, model=model: model(x).sum()) for model in (pair.ours, pair.oracle))
    with warnings.catch_warnings(action="ignore"):  # that nothing is fused
        torch.testing.assert_close(torch.compile(ours, backend="aot_eager", fullgraph=True)(x), oracle(x))


INSIDE = {
    **{name: TRANSFORMS[name] for name in ("jvp", "dual tensors")},
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sin().sum())(x),
    "vmap": lambda model, x: torch.vmap(model)(x[None]),
    "autograd.grad": lambda model, x: torch.autograd.grad(model(x).sin().sum(), x, create_graph=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INSIDE)
def test_derivatives_inside_the_forward(name):
    model = Net(lambda m, x: INSIDE[name](m.body, m.stem(x)), stem=conv(), body=nn.Sequential(conv(), nn.Tanh()))
    Pair(model).check(image(1, 4, 2, 2), kernels=True)


def test_symbolic_trace_and_feature_extraction_see_the_models_own_code():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    pair, x = Pair(nn.Sequential(conv_norm_relu(), Net(lambda m, x: m.body(x) + x, body=conv_norm_relu()))), image()
    pair.model[0] = tritonops.optimize(pair.model[0])
    with on_kernels(target=None, sanitize=False):
        traced = [torch.fx.symbolic_trace(model) for model in (pair.ours, pair.oracle)]
        parts = [extraction.create_feature_extractor(model, ["0.2", "1.add"]) for model in (pair.ours, pair.oracle)]
        assert traced[0].code == traced[1].code
        torch.testing.assert_close(tritonops.optimize(parts[0])(x), parts[1](x))


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    """It changes what an op means, in a way that Dynamo cannot follow."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        torch._dynamo.graph_break()
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is F.conv2d else result

    def new_empty(self, size):
        raise NotImplementedError


def as_image(x):
    return pytest.importorskip("torchvision.tv_tensors").Image(x)


def as_meta_tensor(x):
    data = pytest.importorskip("monai.data")
    return data.list_data_collate([data.MetaTensor(sample, meta={"number": n}) for n, sample in enumerate(x)])


SUBCLASSES = {
    "plain": lambda x: x.as_subclass(Tagged),
    "with its own ops": lambda x: x.as_subclass(Doubling),
    "torchvision's": as_image,
    "MONAI's": as_meta_tensor,
}


def described(result):
    tensors = result if isinstance(result, tuple) else (result,)
    kinds = [(type(each), getattr(each, "is_batch", None), repr(getattr(each, "meta", None))) for each in tensors]
    return kinds, [each.as_subclass(torch.Tensor) for each in tensors]


def check_subclass(pair, x):
    """Types, metadata, values and gradients are eager's. Returns the names of the kernels."""
    with on_kernels(target=None, sanitize=False) as launches:
        (kinds, values), (expected_kinds, expected) = described(pair.ours(x)), described(pair.oracle(x))
        assert kinds == expected_kinds
        gradients = [
            torch.autograd.grad(sum(each.square().sum() for each in results), list(model.parameters()))
            for results, model in ((values, pair.ours), (expected, pair.oracle))
        ]
    torch.testing.assert_close((values, gradients[0]), (expected, gradients[1]))
    return [launch.name for launch in launches]


@pytest.mark.parametrize("name", slow_but(SUBCLASSES, "with its own ops"))
def test_a_subclass_reaches_the_kernels_and_comes_back_as_from_pytorch(name):
    pair, x = Pair(conv_norm_relu()), SUBCLASSES[name](image())
    for _ in range(2):
        kernels = check_subclass(pair, x)
        assert any("wgrad" in kernel for kernel in kernels)
    assert name == "with its own ops" or kernels == check_subclass(pair, image())


@pytest.mark.parametrize("name", slow_but(SUBCLASSES, "with its own ops"))
def test_our_functions_take_a_subclass(name):
    x, weight = SUBCLASSES[name](image()), image(3, 4, 3, 3).requires_grad_()
    plain = F.conv2d(x.as_subclass(torch.Tensor), weight)
    with on_kernels(target=None, sanitize=False):
        kinds, (y,) = described(tritonops.conv2d(x, weight))
        torch.testing.assert_close(*[(each, *torch.autograd.grad(each.square().sum(), weight)) for each in (y, plain)])
    assert kinds == described(F.conv2d(x, weight))[0]


def keep(m, x):
    m.kept = m.body(x)
    return m.kept * 2, m.kept


def is_meta_tensor(x):
    from monai.data import MetaTensor

    return isinstance(x, MetaTensor)


WITH_METADATA = {
    "an attribute": lambda m, x: m.body(x) * x.meta["number"][1],
    "hasattr": lambda m, x: m.body(x) * (2 if hasattr(x, "meta") else 3),
    "isinstance": lambda m, x: m.body(x) * (2 if is_meta_tensor(x) else 3),
    "type": lambda m, x: m.body(x) * (2 if type(x) is torch.Tensor else 3),
    "one sample": lambda m, x: m.body(x)[1],
    "a result of the weights": lambda m, x: (m.body(x), m.body[0].weight.sum()),
    "the input itself": lambda m, x: (m.body(x), x),
    "its own op": lambda m, x: F.conv2d(x, m.body[0].weight) + m.body(x).mean() * len(x.meta),
    "a kept result": keep,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_METADATA)
def test_a_forward_sees_the_metadata_of_a_meta_tensor(name):
    pair = Pair(Net(WITH_METADATA[name], body=conv_norm_relu(), kept=None))
    check_subclass(pair, as_meta_tensor(image()))
    assert type(pair.ours.kept) is type(pair.oracle.kept)


ROUNDINGS = {"ceil": math.ceil, "floor": math.floor, "int": int, "round": round}


@pytest.mark.parametrize("name", slow_but(ROUNDINGS, "ceil"))
def test_padding_that_is_computed_from_the_size_is_captured_for_all_sizes(name):
    """As in timm's `Conv2dSame`."""

    def padded(m, x):
        total = max((ROUNDINGS[name](x.size(-1) / 2) - 1) * 2 + 5 - x.size(-1), 0)
        return m.conv(F.pad(x, (total // 2, total - total // 2))).relu()

    pair = Pair(nn.Sequential(*[Net(padded, conv=nn.Conv1d(2, 2, 3, 2)) for _ in range(2)]))
    with graphs() as made:
        for length in (16, 24, 32, 40):
            pair.check(image(2, 2, length))
    assert (made.captured, made.refused) == (2, [])


def own_class():
    model = type("Own", (nn.Sequential,), {})(conv(), nn.ReLU())
    type(model).latest = model
    return model


MODELS = {
    "plain": conv_norm_relu,
    "weight_norm inside": lambda: nn.Sequential(parametrizations.weight_norm(conv()), nn.ReLU()),
    "weight_norm": lambda: parametrizations.weight_norm(conv()),
    "spectral_norm": lambda: nn.Sequential(parametrizations.spectral_norm(conv())),
    "a class that holds it": own_class,
    "a closure that holds it": lambda: (lambda layer: Net(lambda m, x: layer(x).relu(), layer=layer))(conv()),
    "a part in Python": lambda: Net(lambda m, x: m.body(x) if x.sum() else x, body=conv_norm_relu()),
}


@pytest.mark.parametrize("name", slow_but(MODELS, "weight_norm inside", "weight_norm"))
def test_a_dropped_model_and_its_graphs_are_freed(name):
    model, found = tritonops.optimize(prepared(MODELS[name]()), freeze=True), []
    observers.append(lambda graph, _: found.append(weakref.ref(graph)))
    try:
        with on_kernels(target=None, sanitize=False):
            model(image()).sum().backward()
    finally:
        observers.pop()
    assert isinstance(found[0](), FusedGraph)
    found += map(weakref.ref, model.parameters())
    del model
    gc.collect()
    assert not [each() for each in found if each() is not None]


def test_a_backward_outlives_its_model():
    pair, x = Pair(conv_norm_relu(), lambda model: tritonops.optimize(model, cuda_graphs=True)), image()
    with on_kernels(target=None, sanitize=False):
        for _ in range(3):
            pair.check(x)
        losses = [model(x).square().sum() for model in (pair.ours, pair.oracle)]
        del pair.ours
        gc.collect()
        weights = pair.model[0].weight, pair.oracle[0].weight
        torch.testing.assert_close(*map(torch.autograd.grad, losses, weights))


def test_the_recompiles_log_says_what_has_changed(caplog):
    model = tritonops.optimize(Net(lambda m, x: x * m.gain, gain=2))
    model(image())
    model.gain = 3
    logger = logging.getLogger("torch._dynamo.guards.__recompiles")
    torch._logging.set_logs(recompiles=True)
    logger.addHandler(caplog.handler)
    try:
        model(image())
    finally:
        logger.removeHandler(caplog.handler)
        torch._logging.set_logs()
    assert "Recompiling Net" in caplog.text and "gain == 2" in caplog.text
