"""`optimize` keeps the meaning of a forward, whatever its Python does."""

import collections
import functools
import operator
import random
import threading
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import (
    BLOCK,
    Net,
    Pair,
    around,
    conv,
    conv_norm_relu,
    fused,
    graphs,
    image,
    prepared,
)
from tests.harness import DEVICE, on_kernels
from tritonops.fusion.partition import FusedGraph

SCALE = 2.0
Outputs = collections.namedtuple("Outputs", "features mean")


def branch_on_type(m, x):
    parts = x.chunk(2, 1)
    assert isinstance(x, torch.Tensor) and isinstance(x.size(0), int) and type(m.body[0]) is nn.Conv2d
    return m.body(torch.cat(parts[::-1], 1) if isinstance(parts, tuple) and x.dim() == 4 else x)


def without_gradient(m, x):
    with torch.no_grad():
        scale = m.body(x).mean()
    return m.body(x) * scale


def count_calls(m, x):
    m.calls += 1
    return m.body(x) * m.calls


def keep_history(m, x):
    m.history.append(1)
    return m.body(x) * len(m.history)


def keep_result(m, x):
    m.last = m.body(x)
    return m.last


def freeze_in_forward(m, x):
    m.body[1].eval()
    return m.body(x)


def hook_on_tensor(m, x):
    y = m.body(x)
    y.register_hook(lambda grad: grad * 2)
    return y


def catch_everything(m, x):
    try:
        return m.body(x) * float(x.detach().sum())
    except BaseException:
        return x


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def branch_on_identity(m, x):
    y = x.contiguous()
    z = m.body(y)
    return z if y is x and type(z) is torch.Tensor else -z


def new_leaf(m, x):
    leaf = x.detach()[:, :, 1:]
    leaf.requires_grad = True
    return m.body(leaf) * (2 if leaf.requires_grad else 3), leaf.sin()


def branch_as_in_torchscript(m, x):
    return m.body(x) if torch.jit.isinstance(x, torch.Tensor) and not torch.jit.isinstance(m, int) else -x


CAPTURED = {
    "new leaf": new_leaf,
    "jit.isinstance": branch_as_in_torchscript,
    "types": branch_on_type,
    "identity": branch_on_identity,
    "mode": lambda m, x: m.body(x) * (2 if m.training else 3),
    "new module": lambda m, x: nn.Tanh()(m.body(x)),
    "new tensor": lambda m, x: m.body(x) * torch.arange(6, device=x.device) + torch.tensor([1.0]).to(x),
    "buffer update": lambda m, x: m.body(x) * m.steps.add_(1).clone(),
    "shared module": lambda m, x: m.body(m.body(x)),
    "numpy on sizes": lambda m, x: m.body(x) / np.sqrt(x.shape[1]),
    "mask": lambda m, x: m.body(x) * x[x > 0].mean(),
    "no_grad": without_gradient,
    "kept result": keep_result,
    "mode switch": freeze_in_forward,
}
IN_PYTHON = {
    "values": (lambda m, x: m.body(x) if x.sum() > 0 else -m.body(x), "branching (test_capturing.py:"),
    "function": (lambda m, x: Reversed.apply(m.body(x)), "autograd.Function"),
    "print": (lambda m, x: print("called") or m.body(x), "builtin"),
}
EITHER_WAY = {"counter": count_calls, "list": keep_history, "tensor hook": hook_on_tensor, "catch": catch_everything}


def with_state(function):
    return around(function, calls=0, history=[], steps=nn.Buffer(torch.zeros(())))


@pytest.mark.parametrize("name", CAPTURED)
def test_python_that_is_captured(name):
    pair = Pair(Net(CAPTURED[name], body=conv_norm_relu(), steps=nn.Buffer(torch.zeros(()))))
    with graphs() as made:
        for change in (nn.Module.train, nn.Module.train, nn.Module.eval):
            pair.both(change)
            pair.check()
    assert made.captured and not made.refused


@pytest.mark.parametrize("name", IN_PYTHON)
def test_python_that_runs_at_every_call_while_its_children_and_neighbours_are_fused(name):
    function, reason = IN_PYTHON[name]
    pair = Pair(with_state(function))
    for sign in (1, -1, 1):
        pair.check(image() * sign)
    report = tritonops.explain(pair.ours, image())
    assert ["+".join(entry.steps) for entry in report.fused] == [BLOCK] * 3 and reason in str(report)
    assert not any({"forward", "_compiled_call_impl"} & set(vars(module)) for module in pair.model.modules())


@pytest.mark.parametrize("name", EITHER_WAY)
def test_side_effects_happen_once_for_each_call_and_tracing_comes_to_an_end(name):
    pair = Pair(Net(EITHER_WAY[name], body=conv_norm_relu(), calls=0, history=[]))
    for _ in range(3):
        pair.check()
    with graphs() as made:
        launches = pair.check(kernels=True)
    assert (pair.ours.calls, pair.ours.history) == (pair.oracle.calls, pair.oracle.history)
    assert not made.captured and not [launch for launch in launches if launch.name.startswith("relu")]


@pytest.mark.slow
def test_a_leaf_that_the_forward_makes_gets_its_gradient():
    def forward(m, x):
        leaf = x * 2
        leaf.requires_grad = True
        return m.body(leaf).square().sum(), leaf

    pair, x, gradients = Pair(Net(forward, body=conv_norm_relu())), image(), []
    with graphs() as made, on_kernels(target=None, sanitize=False):
        for model in (pair.oracle, pair.ours, pair.ours):
            loss, leaf = model(x)
            loss.backward()
            gradients.append(leaf.grad)
    assert (made.captured, made.refused) == (1, []) and not x.requires_grad
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)
    with pytest.raises(RuntimeError, match="leaf variables"):
        pair.ours(x.requires_grad_())


def import_and_draw(m):
    from numpy.random import rand

    return rand()


DRAWS = [lambda m: random.random(), lambda m: np.random.rand(), lambda m: m.source.random(), import_and_draw]


@pytest.mark.parametrize("draw", DRAWS)
def test_random_numbers_of_python_are_drawn_at_every_call(draw):
    model = Net(lambda m, x: x * draw(m), source=np.random.default_rng(0))
    ours, x = tritonops.optimize(model), image()
    assert not torch.equal(ours(x), ours(x))


def test_caches_never_hold_a_fake():
    ramp = functools.cache(lambda size: torch.arange(size, device=DEVICE))

    class Cached(nn.Module):
        ones = functools.cached_property(lambda self: torch.ones(6, device=DEVICE))

        def forward(self, x):
            return x * self.ones

    x = image()
    for model, expected in ((Net(lambda m, x: x * ramp(6)), x * torch.arange(6, device=DEVICE)), (Cached(), x)):
        for run in (tritonops.optimize(model), model):
            torch.testing.assert_close(run(x), expected)


NUMBERS_FROM_TENSORS = {
    "new_full": lambda y, n: y + y.new_full((6, 1), n),
    "full_like": lambda y, n: y * torch.full_like(y, n),
    "alpha": lambda y, n: torch.add(y, y.exp(), alpha=n),
    "slope": lambda y, n: F.leaky_relu(y, n),
    "bound": lambda y, n: F.hardtanh(y, -n, n),
    "fill": lambda y, n: F.avg_pool2d(F.pad(y, (1, 1, 1, 1), value=n), 2),
}


@pytest.mark.parametrize("name", NUMBERS_FROM_TENSORS)
def test_a_tensor_in_place_of_a_number_is_read_at_each_call(name):
    """Ultralytics' detection head fills a tensor with its stride, which is a tensor."""
    pair = Pair(Net(lambda m, x, n: NUMBERS_FROM_TENSORS[name](m.body(x), n.detach()), body=conv_norm_relu()))
    with graphs() as made:
        for value in (0.5, 0.25, 2.0):
            pair.check(image(), torch.tensor(value, dtype=torch.float64), kernels=True)
    assert name != "new_full" or (made.captured, made.refused) == (1, [])


def test_printing_and_appending_happen_once_for_each_call(capsys):
    seen = []
    for function in (lambda m, x: print("called") or x.exp(), lambda m, x: seen.append(x) or x.exp()):
        ours = tritonops.optimize(Net(function))
        inputs = [image(), image()]
        for x in inputs:
            ours(x)
    assert capsys.readouterr().out == "called\n" * 2
    assert len(seen) == 2 and all(a is b for a, b in zip(seen, inputs, strict=True))


def test_it_follows_globals_closures_and_settings(monkeypatch):
    factor, settings = 1, types.SimpleNamespace(inner={"shift": [0]})
    ours = tritonops.optimize(Net(lambda m, x: x * SCALE * factor + m.settings.inner["shift"][0], settings=settings))
    x = image()
    torch.testing.assert_close(ours(x), x * 2)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    torch.testing.assert_close(ours(x), x * 3)
    factor = 2
    torch.testing.assert_close(ours(x), x * 6)
    settings.inner["shift"][0] = 1
    torch.testing.assert_close(ours(x), x * 6 + 1)
    assert fused(ours) == ["mul+mul+add"]


def test_it_follows_a_forward_that_is_replaced_on_a_class(monkeypatch):
    pair = Pair(Net(lambda m, x: m.body(x), body=conv_norm_relu()))
    pair.check()
    monkeypatch.setattr(Net, "forward", lambda m, x: -m.body(x))
    pair.check()
    monkeypatch.setattr(nn.ReLU, "forward", lambda m, x: x.tanh())
    pair.check()
    assert fused(pair.ours) == ["conv2d+batch_norm+tanh+neg"]


class Settings:
    scale = 1


OWNERS = {
    "a parameter": lambda m, x: m.body.weight,
    "an input": lambda m, x: x,
    "an object whose class has a default": lambda m, x: m.settings,
}


@pytest.mark.parametrize("name", OWNERS)
def test_it_follows_an_attribute_that_is_put_on(name):
    owner, x = OWNERS[name], image()
    model = prepared(Net(lambda m, x: m.body(x) * getattr(owner(m, x), "scale", 1), body=conv(), settings=Settings()))
    ours = tritonops.optimize(model)
    first = ours(x)
    for scale in (2, 3):
        owner(model, x).scale = scale
        torch.testing.assert_close(ours(x), first * scale)


def test_it_follows_an_attribute_whose_name_is_computed():
    settings, x = types.SimpleNamespace(gain_1=1), image()
    ours = tritonops.optimize(Net(lambda m, x: x * getattr(settings, f"gain_{m.level}"), level=1))
    for settings.gain_1 in (1, 2):
        torch.testing.assert_close(ours(x), x * settings.gain_1)
    assert fused(ours) == ["mul"]


class Table(dict):
    pass


class Steps(list):
    pass


def gain():
    return gain.value


def test_it_follows_what_hides_in_containers_functions_and_flags(monkeypatch):
    class Own(Net):
        pass

    def forward(m, x):
        for layer in m.layers.values():
            x = layer(x)
        scale = m.table.scale * m.steps[m.steps.now] * gain() * getattr(m, "extra", 1)
        return (
            F.relu(x) * scale * operator.attrgetter("layers.conv.gain")(m)
            + torch.are_deterministic_algorithms_enabled()
        )

    table, steps, layers = Table(a=1), Steps([2, 3]), nn.ModuleDict({"conv": conv(), "tanh": nn.Tanh()})
    table.scale, steps.now, gain.value, layers.conv.gain = 2, 0, 2, 2
    model, x = prepared(Own(forward, table=table, steps=steps, layers=layers)), image()
    ours = tritonops.optimize(model)
    changes = [(table, "scale", 3), (steps, "now", 1), (gain, "value", 3), (Own, "extra", 2), (layers.conv, "gain", 3)]
    with graphs() as made:
        for change in [(table, "scale", 2), *changes, (F, "relu", torch.sin)]:
            monkeypatch.setattr(*change, raising=False)
            torch.testing.assert_close(ours(x), model(x))
        layers["conv"] = layers.pop("conv")
        torch.testing.assert_close(ours(x), model(x))
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            torch.testing.assert_close(ours(x), model(x))
        finally:
            torch.use_deterministic_algorithms(False)
    assert not made.refused


@pytest.mark.parametrize("kind", [nn.Buffer, nn.Parameter])
def test_nothing_moves_past_a_write_to_state_that_the_input_is_a_view_of(kind):
    def forward(m, x):
        y = m.conv(x)
        m.state.neg_()
        return y.relu()

    pair = Pair(Net(forward, conv=conv(), state=kind(image())))
    with torch.no_grad():
        torch.testing.assert_close(*[model(model.state[:]) for model in (pair.ours, pair.oracle)])


def test_the_users_dynamo_is_left_alone():
    """Its settings stay, and the model's own code gets no cache entry and no mark that would skip it."""
    model, x, seen = prepared(around(IN_PYTHON["values"][0])), image(), []
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        settings = torch._dynamo.config.get_config_copy()
        for _ in range(3):
            with graphs() as made:
                tritonops.optimize(model)(x)
            assert made.captured == 3
        assert torch._dynamo.config.get_config_copy() == settings
    for function in (Net.forward, nn.Sequential.forward, IN_PYTHON["values"][0]):
        assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)
    torch.compile(model[3], backend=lambda graph, inputs: seen.append(graph) or graph)(x)
    assert len(seen) == 2
    torch.compiler.reset()


def test_an_assert_on_a_tensor_stays_pythons():
    def forward(m, x):
        assert (x > 0).all()
        return m.conv(x)

    with pytest.raises(AssertionError):
        tritonops.optimize(prepared(Net(forward, conv=conv())))(image())


def test_a_first_call_that_sets_something_up_does_not_keep_the_second_from_being_captured():
    def forward(m, x):
        if m.scale is None:
            m.scale = 2.0 if x.abs().sum() > 0 else 3.0
        return m.conv(x).relu() * m.scale

    pair = Pair(Net(forward, conv=conv(), scale=None))
    launches = [pair.check(kernels=True) for _ in range(2)]
    assert not [launch for launch in launches[1] if launch.name.startswith(("relu", "mul_relu"))]
    with graphs() as made:
        assert any(launch.name.startswith("mul") for launch in pair.check(kernels=True))
    assert not made.captured and not made.refused


def test_with_dynamo_switched_off_the_ops_are_still_swapped():
    pair = Pair(conv_norm_relu())
    with torch.compiler.set_stance("force_eager"):
        pair.check(kernels=True)


def test_arguments_and_results_of_any_structure():
    def forward(m, x, extra=None, *, options=None, scale=1):
        y = m.body(x if extra is None else x + extra[0]) * scale
        return {"named": Outputs(y, y.mean()), "same": extra is not None and extra[0] is x, "options": options, "x": x}

    pair, x = Pair(Net(forward, body=conv_norm_relu())), image()
    pair.check(x)
    pair.check(x, scale=2.5, options={"a": [1, None]})
    pair.check(x, extra=[image()])
    assert pair.ours(x, [x])["same"] is True and pair.ours(x, [x + 1])["same"] is False and pair.ours(x)["x"] is x
    assert fused(pair.ours, x, extra=[x], scale=2) == ["add", f"{BLOCK}+mul", "mean"]


def test_a_list_that_is_passed_in_may_be_changed():
    ours, found = tritonops.optimize(Net(lambda m, x, found: found.append(m.body(x)), body=prepared(conv()))), []
    ours(image(), found)
    assert len(found) == 1 and type(found[0]) is torch.Tensor


def test_threads_may_share_a_model():
    pair, x = Pair(around(IN_PYTHON["values"][0]).eval()), image()
    results = []
    threads = [
        threading.Thread(target=lambda m=m: results.extend(m(x) for _ in range(5)))
        for m in (pair.ours, pair.ours, pair.model)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [pair.oracle(x)] * 15)


@pytest.mark.slow
def test_two_first_calls_at_once_leave_the_users_dynamo_working():
    """In PyTorch 2.11 each sets a switch for the whole process, and the later one would restore the earlier's value."""
    (other, *models), x = [tritonops.optimize(prepared(conv())) for _ in range(3)], image()
    other(x)  # without a GPU, PyTorch 2.11 crashes once the thread that made its first fake tensor has ended
    arrived, run = threading.Event(), FusedGraph.run

    def overlapping(graph, *args):
        if threading.current_thread() is second:
            arrived.set()
            first.join()
        else:
            second.start()
            arrived.wait(2)  # in vain, if the second waits its turn
        return run(graph, *args)

    first, second = (threading.Thread(target=model, args=(x,)) for model in models)
    with mock.patch.object(FusedGraph, "run", overlapping):
        first.start()
        first.join()
        second.join()
    seen = []
    torch.compiler.reset()
    torch.compile(Net(lambda m, x: print(x.exp())), backend=lambda graph, _: seen.append(graph) or graph)(x)
    assert seen
