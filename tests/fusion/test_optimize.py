"""`optimize` keeps the meaning of a model, whatever is done to it afterwards."""

import copy
import io
import pickle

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
    image,
    network,
    prepared,
    reasons,
)
from tests.harness import DEVICE, on_kernels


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


def test_one_trace_serves_all_sizes_unless_the_forward_reads_them(monkeypatch):
    traces, capture = [], tritonops.fusion.running.capture
    monkeypatch.setattr(tritonops.fusion.running, "capture", lambda *a, **k: traces.append(1) or capture(*a, **k))
    pair = Pair(network())
    for size in range(3, 7):
        pair.check(image(size, 4, size, 5))
    assert len(traces) == 1

    pair = Pair(around(lambda m, x: m.body(x) if x.shape[-1] % 2 else x / len(x)))
    for size in (*range(2, 22), 2, 21):
        pair.check(image(2, 4, 3, size))
    traces.clear()
    pair.check(image(2, 4, 3, 30))
    assert not traces, "tracing for each new size must come to an end"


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
    assert "torch.utils.checkpoint" in reasons(pair.model)
    pair = Pair(network())
    inner = pair.ours, pair.oracle
    pair.ours, pair.oracle = (Net(lambda m, x: checkpoint(m.body, x, use_reentrant=reentrant), body=b) for b in inner)
    pair.model = pair.ours
    pair.check(kernels=True)


def test_a_checkpointed_module_that_is_optimized_itself_is_fused():
    pair = Pair(
        Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=nn.Sequential(conv(), nn.LeakyReLU()))
    )
    pair.model.body = tritonops.optimize(pair.model.body)
    assert sum(launch.name.startswith("conv_gather") for launch in pair.check(kernels=True)) == 3  # twice, and dgrad


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded])
def test_a_copy_is_optimized_and_has_its_own_state(clone):
    pair = Pair(network())
    pair.check()
    first = pair.ours
    pair.ours = pair.model = clone(first)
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
    pair.check(kernels=True)
    x = image()
    program = torch.export.export(tritonops.optimize(pair.model).eval(), (x,))
    assert "tritonops.convolution" in str(program.graph)
    torch.testing.assert_close(program.module()(x), pair.oracle.eval()(x))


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
    with pytest.raises(RuntimeError, match="must have 4 channels"):
        pair.ours(image(2, 5, 6, 6))
    with pytest.raises(ValueError, match="expected 4D input"):
        pair.ours(image(4, 6, 6))
    pair.check()
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        tritonops.optimize(F.relu)
