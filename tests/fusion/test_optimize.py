"""`optimize` keeps the meaning of a model, whatever is done to it afterwards."""

import copy
import gc
import io
import pickle
import random
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.fusion.support import (
    BLOCK,
    Net,
    Pair,
    around,
    aten_layers,
    conv,
    conv_norm_relu,
    fused,
    graphs,
    image,
    network,
    prepared,
)
from tests.harness import DEVICE, on_kernels
from tritonops.fusion import capturing, optimized
from tritonops.fusion.fallback import runner_of
from tritonops.nn._hooks import HOOKS as HOOK_TABLES
from tritonops.runtime import Target, modes


def test_it_shares_the_state_and_leaves_the_original_on_pytorch():
    model = prepared(network())
    attributes = [dict(vars(module)) for module in model.modules()]
    ours = tritonops.optimize(model)
    with on_kernels(target=None, sanitize=False):
        ours(image())
    assert isinstance(ours, nn.Sequential) and len(ours) == 5 and repr(ours) == repr(model)
    assert list(ours.state_dict()) == list(model.state_dict())
    assert all(
        a is b
        for a, b in zip(
            ours.state_dict(keep_vars=True).values(), model.state_dict(keep_vars=True).values(), strict=True
        )
    )
    assert [vars(module) for module in model.modules()] == attributes and type(model) is nn.Sequential
    assert tritonops.optimize(ours) is ours
    with on_kernels(must_launch=False) as launches:
        model(image())
    assert not launches


def test_on_a_cpu_it_is_pytorch_bit_for_bit(monkeypatch):
    monkeypatch.undo()
    model, x = network().eval(), image().float().cpu()
    ours = tritonops.optimize(model)
    assert ours(x).grad_fn.name() == "AddmmBackward0" and torch.equal(ours(x), model(x))
    with tritonops.interpret() as launches:
        ours(x)
    assert launches


def replace_head(model):
    model[4] = nn.Linear(4, 7).to(DEVICE, torch.float64)


def untrack(model):
    model[0][1].track_running_stats = False


CHANGES = {
    "eval": nn.Module.eval,
    "one frozen norm": lambda model: model[0][1].eval(),
    "momentum": lambda model: setattr(model[0][1], "momentum", 0.5),
    "no momentum": lambda model: setattr(model[0][1], "momentum", None),
    "no tracking": untrack,
    "stride": lambda model: setattr(model[0][0], "stride", (2, 2)),
    "head": replace_head,
    "one more layer": lambda model: model.append(nn.Tanh()),
    "bias removed": lambda model: setattr(model[4], "bias", None),
    "tied": lambda model: setattr(model[1][0], "weight", model[0][0].weight),
    "frozen": lambda model: model[0].requires_grad_(False),
    "layout": lambda model: model.to(memory_format=torch.channels_last),
    "checkpoint": lambda model: model.load_state_dict(prepared(network()).state_dict(), assign=True),
    "weight_norm": lambda model: parametrizations.weight_norm(model[0][0]),
    "spectral_norm": lambda model: parametrizations.spectral_norm(model[1][0]),
    "pruning": lambda model: prune.l1_unstructured(model[1][0], "weight", 0.5),
    "forward replaced": lambda model: setattr(model[0][2], "forward", torch.tanh),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_follows_a_later_change(name):
    pair = Pair(network())
    pair.check()
    pair.both(CHANGES[name])
    pair.check()
    pair.check()
    report = tritonops.explain(pair.ours, image())
    assert report.fused and not aten_layers(report)


def test_it_follows_untying_and_another_dtype():
    model = network()
    model[1][0].weight = model[0][0].weight
    pair = Pair(model)
    pair.check()
    pair.both(lambda model: setattr(model[1][0], "weight", nn.Parameter(image(4, 4, 3, 3))))
    pair.check()
    pair.both(nn.Module.float)
    pair.check(image().float(), tolerance=1e-4)


RANDOM_CHANGES = [
    *(CHANGES[name] for name in ("eval", "one frozen norm", "momentum", "stride", "tied", "frozen", "layout")),
    nn.Module.train,
    lambda model: model.requires_grad_(True),
    lambda model: model[1].__setitem__(2, nn.SiLU()),
    lambda model: model[1].__setitem__(0, conv(size=1).to(model[4].weight)),
    lambda model: model[0].register_forward_hook(lambda layer, args, y: y * 2),
    lambda model: model[1][1].register_forward_pre_hook(lambda layer, args: args[0].sin()),
    lambda model: model[1].register_full_backward_hook(lambda layer, grads, _: (grads[0] * 3,)),
    lambda model: [getattr(each, name).clear() for each in model.modules() for name in HOOK_TABLES],
    nn.Module.float,
    nn.Module.double,
]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_it_agrees_with_eager_under_random_changes(seed):
    pair, draw = Pair(network()), random.Random(seed)
    for _ in range(24 if seed else 8):
        pair.both(draw.choice(RANDOM_CHANGES))
        x = image(draw.choice((2, 3)), 4, draw.choice((6, 7)), 6).to(pair.model[4].weight.dtype)
        with torch.set_grad_enabled(draw.random() < 0.8):
            pair.check(x, kernels=True, tolerance=1e-4)


def test_a_checkpoint_recomputes_with_its_first_graph_after_the_limit_is_crossed(monkeypatch):
    monkeypatch.setattr(capturing, "_MOST_ATTEMPTS", 3)
    pair, x = Pair(Net(lambda m, x, kind: m.conv(x).tanh() / len(kind), conv=conv())), image().requires_grad_()

    def gradients(model):
        y = checkpoint(model, x, "a", use_reentrant=False)
        for length in range(2, 6):
            model(x, "a" * length)
        return torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    with on_kernels(target=None, sanitize=False), graphs() as made:
        torch.testing.assert_close(gradients(pair.ours), gradients(pair.oracle))
    assert made.captured == 3 + 1  # the last call runs in Python, and its convolution is captured alone


@pytest.mark.slow
def test_replaced_layers_and_dropped_models_are_freed():
    model = prepared(Net(lambda m, x: m.conv(x).relu(), conv=conv()))
    ours, weights = tritonops.optimize(model), [weakref.ref(model.conv.weight)]
    ours(image())
    model.conv = prepared(conv(size=1))
    ours(image())
    gc.collect()
    assert weights[0]() is None
    weights.append(weakref.ref(model.conv.weight))
    del model, ours
    gc.collect()
    assert weights[1]() is None


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body = conv(), conv_norm_relu()

    def encode(self, x):
        return self.body(self.stem(x).relu())

    def generate(self, steps):
        x = torch.ones(2, 4, 6, 6).to(self.stem.weight).cumsum(3)
        for _ in range(steps):
            x = self.body(x)
        return x

    def snapshot(self):
        return copy.deepcopy(self)

    def forward(self, x):
        return -self.encode(x)


def test_other_methods_run_on_fused_kernels():
    pair = Pair(Autoencoder())
    for name, argument in (("encode", image()), ("generate", 2)):
        with on_kernels(target=None, sanitize=False) as launches:
            torch.testing.assert_close(*[getattr(model, name)(argument) for model in (pair.ours, pair.oracle)])
        assert not [launch for launch in launches if "relu" in launch.name]
    assert not any("_compiled_call_impl" in vars(module) for module in pair.ours.snapshot().modules())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_leave_with_pytorchs_layout(layout):
    pair = Pair(Net(lambda m, x: (y := m.first(x).relu(), m.last(y).sum()), first=conv(), last=conv()))
    pair.both(nn.Module.float)  # on a GPU, PyTorch's float64 convolutions are never channels-last
    x = image().float().contiguous(memory_format=layout).requires_grad_()

    def gradients(model):
        features, score = model(x)
        return torch.autograd.grad(score, [x, features], create_graph=True)

    with on_kernels(target=None, sanitize=False):
        torch.testing.assert_close(gradients(pair.ours), gradients(pair.oracle), check_stride=True)


def test_on_a_card_before_ampere_it_warns_once_and_stays_on_pytorch(monkeypatch):
    monkeypatch.undo()
    model, x = network().eval(), image().float().cpu()
    turing = Target("sm_75", "cuda", 75, 40, 2**16)
    with modes.entered(modes.Mode(turing, execute=None)), pytest.warns(UserWarning, match="sm_75") as caught:
        for _ in range(2):
            assert torch.equal(tritonops.optimize(model)(x), model(x))
    assert len(caught) == 1


HOOKS = {
    "pre": lambda module, log: module.register_forward_pre_hook(lambda m, args: log.append(m) or args[0] * 2),
    "forward": lambda module, log: module.register_forward_hook(lambda m, args, y: log.append(m) or y[:, :, 1:].tanh()),
    "backward": lambda module, log: module.register_full_backward_hook(lambda m, g, _: log.append(m) or (-g[0],)),
    "before backward": lambda module, log: module.register_full_backward_pre_hook(lambda m, _: log.append(m)),
}


@pytest.mark.parametrize("path", ["", "1", "1.0"])
@pytest.mark.parametrize("kind", HOOKS)
def test_hooks_fire_until_they_are_removed(kind, path):
    if (kind, path) == ("forward", ""):
        path = "2"
    pair = Pair(nn.Sequential(conv_norm_relu(), conv_norm_relu(), conv()))
    pair.check()
    log = []
    handles = [HOOKS[kind](model.get_submodule(path), log) for model in (pair.oracle, pair.ours)]
    pair.check()
    assert len(log) == 2 and log[1] is pair.ours.get_submodule(path)
    assert BLOCK in fused(pair.ours, image().requires_grad_())
    for handle in handles:
        handle.remove()
    pair.check()
    assert fused(pair.ours) == [BLOCK, BLOCK, "conv2d"]


def test_global_hooks_see_every_module():
    pair, log = Pair(network()), []
    pair.check()
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: log.append(type(module).__name__)):
        pair.check()
    assert log[: len(log) // 2] == log[len(log) // 2 :] and len(log) == 24


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_and_outside(reentrant):
    pair = Pair(around(lambda m, x: checkpoint(m.body, x, use_reentrant=reentrant)))
    pair.check(kernels=True)
    assert fused(pair.model, image().requires_grad_()) == [BLOCK] * 3
    pair = Pair(network())
    inner = pair.ours, pair.oracle
    pair.ours, pair.oracle = (Net(lambda m, x: checkpoint(m.body, x, use_reentrant=reentrant), body=b) for b in inner)
    pair.model = pair.ours
    pair.check(kernels=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_code_that_runs_in_python_is_recomputed_on_the_same_kernels(reentrant):
    def forward(m, x):
        return checkpoint(lambda x: m.body(F.dropout(x, m.p)), x, use_reentrant=reentrant) if x.abs().sum() > 0 else x

    pair = Pair(Net(forward, body=conv_norm_relu(), p=0.0))
    assert sum(launch.name == "batch_norm_kernel" for launch in pair.check(kernels=True)) == 2
    ours, x = tritonops.optimize(Net(forward, body=nn.Identity(), p=0.5)), image().requires_grad_()
    with on_kernels(target=None, sanitize=False):
        y = ours(x)
        y.sum().backward()
    torch.testing.assert_close(x.grad, y / x)


def test_a_checkpointed_module_that_is_optimized_itself_is_fused():
    pair = Pair(
        Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=nn.Sequential(conv(), nn.LeakyReLU()))
    )
    pair.model.body = tritonops.optimize(pair.model.body)
    assert (
        sum(launch.name.startswith("conv_implicit_gemm") for launch in pair.check(kernels=True)) == 3
    )  # twice, and dgrad


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded])
def test_a_copy_is_optimized_and_has_its_own_state(clone):
    pair = Pair(network())
    pair.check()
    first = pair.ours
    first.kept_forward = first.forward  # as accelerate does
    pair.ours = pair.model = clone(first)
    assert pair.ours.kept_forward.__self__ is pair.ours
    pair.check(kernels=True)
    assert first[0][1].num_batches_tracked == 1


def test_autocast_gives_pytorchs_dtypes():
    model = around(lambda m, x: m.body(x).float().exp() + x).to(DEVICE).eval()
    ours, x = tritonops.optimize(model), image().float()
    exact = ours(x)
    with torch.autocast(DEVICE, torch.bfloat16), on_kernels(target=None, sanitize=False):
        actual, expected = ours(x), model(x)
    assert actual.dtype == expected.dtype == torch.bfloat16 and exact.dtype == torch.float32
    torch.testing.assert_close(actual.float(), exact, atol=0.03, rtol=0.03)


def test_functorch_and_second_derivatives():
    pair, x = Pair(nn.Sequential(conv(), nn.Tanh(), conv(), nn.SiLU(), conv())), image()

    def results(model):
        doubled = {name: 2 * parameter.detach() for name, parameter in model.named_parameters()}
        loss = lambda weights, x: torch.func.functional_call(model, weights, (x,)).sum()  # noqa: E731
        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(leaf).square().sum(), leaf, create_graph=True)
        penalty = torch.autograd.grad(slope.square().sum(), model[0].weight)
        return loss(doubled, x), torch.func.grad(loss)(doubled, x), torch.vmap(model)(x[:, None]), penalty

    with on_kernels(target=None, sanitize=False):
        torch.testing.assert_close(results(pair.ours), results(pair.oracle))


@pytest.mark.slow
def test_torch_compile_and_export_take_an_optimized_module():
    pair = Pair(network(), lambda model: torch.compile(tritonops.optimize(model), backend="aot_eager", fullgraph=True))
    optimized._warn_once.cache_clear()
    with pytest.warns(UserWarning, match='options={"inductor": True}'):
        pair.check(kernels=True)
    x = image()
    program = torch.export.export(tritonops.optimize(pair.model).eval(), (x,))
    assert "tritonops.convolution" in str(program.graph)
    torch.testing.assert_close(program.module()(x), pair.oracle.eval()(x))


@pytest.mark.parametrize("layer", [lambda: nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d])
def test_a_lazy_layer_may_be_the_whole_model(layer):
    model, x = layer().to(DEVICE, torch.float64), image()
    ours = tritonops.optimize(model)
    with on_kernels(target=None) as launches:
        results = [ours(x) for _ in range(2)]
    torch.testing.assert_close(results, [model(x)] * 2)
    assert launches


def test_lazy_and_recurrent_modules():
    model = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.ReLU()).to(DEVICE, torch.float64)
    ours = tritonops.optimize(model)
    ours(image())
    assert fused(ours) == [BLOCK]
    Pair(around(lambda m, x: m.rnn(x.flatten(2))[0].view_as(x), rnn=nn.GRU(36, 36))).check()
    Pair(
        around(lambda m, x: m.attend(x.flatten(2)).view_as(x), attend=nn.TransformerEncoderLayer(36, 2, 8, 0.0))
    ).check()
    assert "linear" in fused(prepared(nn.MultiheadAttention(6, 2)), *[image(3, 2, 6)] * 3)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch no longer has TorchScript")
def test_scripted_modules():
    with pytest.warns(Warning):
        pair = Pair(network())
        pair.both(lambda model: model.__setitem__(1, torch.jit.script(model[1])))
    pair.check()


def test_tracing_is_hidden_from_profilers_and_works_in_inference_mode():
    pair = Pair(network().eval())
    with torch.inference_mode(), torch.device(DEVICE):
        with on_kernels(target=None, sanitize=False), torch.profiler.profile() as profile:
            pair.ours(image())
        torch.testing.assert_close(pair.ours(x := image()), pair.oracle(x))
    assert not [event.key for event in profile.key_averages() if "conv" in event.key and "aten" in event.key]
    pair.check()


def test_dropout_draws_anew():
    ours, x = tritonops.optimize(nn.Sequential(nn.Tanh(), nn.Dropout(0.5, inplace=True))), image()
    assert not torch.equal(ours(x), ours(x))
    torch.testing.assert_close(ours.eval()(x), x.tanh())


def test_bad_input_raises_and_changes_nothing():
    pair = Pair(network())
    with pytest.raises(RuntimeError) as expected:
        pair.oracle(image(2, 5, 6, 6))
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value)) + "\n.*must have 4 channels"):
        pair.ours(image(2, 5, 6, 6))
    with pytest.raises(ValueError, match="expected 4D input"):
        pair.ours(image(4, 6, 6))
    with graphs() as made:
        pair.check()
    assert made.captured == 1 and not made.refused
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        tritonops.optimize(F.relu)


@pytest.mark.parametrize("name, off", [("tune", False), ("freeze", False), ("cuda_graphs", False), ("exclude", ())])
def test_optimizing_again_changes_the_options_that_are_given(name, off):
    options = {"exclude": ("0",), "freeze": True, "cuda_graphs": True, "tune": True}
    first = tritonops.optimize(network(), **options)
    assert tritonops.optimize(first) is first
    assert runner_of(tritonops.optimize(first, **{name: off})).options == options | {name: off}
    assert runner_of(first).options == options


@torch.no_grad()
def test_frozen_weights_are_not_cast_again_in_a_stream_of_new_shapes():
    model, casts = nn.Sequential(conv(8), nn.Tanh()).to(DEVICE).eval(), []
    ours = tritonops.optimize(model, freeze=True)
    for width in range(2, 12):
        model[0].weight.mul_(-1) if width == 10 else None
        x = torch.randn(2, 8, 2, width, device=DEVICE)
        with on_kernels(None, sanitize=False) as launches, torch.autocast(DEVICE, torch.float16):
            y = ours(x)
        torch.testing.assert_close(y.float(), model(x), rtol=0, atol=0.02)
        casts.append([launch.name for launch in launches].count("cast_kernel"))
    assert casts[-4:] == [0, 0, 1, 0]


@torch.no_grad()
def test_freezing_never_writes_to_a_weight_that_needed_no_conversion():
    model = nn.Sequential(conv(8), nn.Tanh()).to(DEVICE, torch.float64, memory_format=torch.channels_last).eval()
    ours, first = tritonops.optimize(model, freeze=True, cuda_graphs=True), model[0].weight
    values = first.clone()
    for width in range(2, 10):
        model[0].weight = nn.Parameter(-first) if width == 9 else first
        x = torch.randn(2, 8, 2, width, dtype=torch.float64, device=DEVICE)
        with on_kernels(None, sanitize=False) as launches:
            y = ours(x)
        torch.testing.assert_close(y, model(x))
    assert launches and torch.equal(first, values)
