"""`optimize` keeps the meaning of a forward, whatever its Python does."""

import collections
import functools
import random
import threading
import types

import numpy as np
import pytest
import torch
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
    image,
    prepared,
    reasons,
)
from tests.harness import DEVICE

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


TRACEABLE = {
    "types": branch_on_type,
    "mode": lambda m, x: m.body(x) * (2 if m.training else 3),
    "new module": lambda m, x: nn.Tanh()(m.body(x)),
    "new tensor": lambda m, x: m.body(x) * torch.arange(6, device=x.device) + torch.tensor([1.0]).to(x),
    "buffer update": lambda m, x: m.body(x) * m.steps.add_(1).clone(),
    "shared module": lambda m, x: m.body(m.body(x)),
    "numpy on sizes": lambda m, x: m.body(x) / np.sqrt(x.shape[1]),
}
UNTRACEABLE = {
    "values": (lambda m, x: m.body(x) if x.sum() > 0 else -m.body(x), "values in a tensor"),
    "mask": (lambda m, x: m.body(x) * x[x > 0].mean(), "values in a tensor"),
    "no_grad": (without_gradient, "autograd"),
    "counter": (count_calls, "assigns to 'calls'"),
    "list": (keep_history, "a list or a dict"),
    "kept result": (keep_result, "assigns to 'last'"),
    "mode switch": (freeze_in_forward, "changes a module"),
    "tensor hook": (hook_on_tensor, "register_hook"),
    "function": (lambda m, x: Reversed.apply(m.body(x)), "autograd."),
    "catch": (catch_everything, "caught"),
}


def with_state(function):
    return around(function, calls=0, history=[], steps=nn.Buffer(torch.zeros(())))


@pytest.mark.parametrize("name", TRACEABLE)
def test_python_that_is_traced(name):
    pair = Pair(with_state(TRACEABLE[name]))
    assert "Python" not in reasons(pair.ours)
    for change in (nn.Module.train, nn.Module.train, nn.Module.eval):
        pair.both(change)
        pair.check()


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_python_that_runs_at_every_call_while_its_children_and_neighbours_are_fused(name):
    function, reason = UNTRACEABLE[name]
    pair = Pair(with_state(function))
    for sign in (1, -1, 1):
        pair.check(image() * sign)
    assert (pair.ours[3].calls, pair.ours[3].history) == (pair.oracle[3].calls, pair.oracle[3].history)
    assert fused(pair.ours).count(BLOCK) >= 3 and reason in reasons(pair.ours)
    assert not any("forward" in vars(module) for module in pair.model.modules())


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
    assert fused(pair.ours) == ["conv2d+batch_norm+tanh", "neg"]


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


def test_arguments_and_results_of_any_structure():
    def forward(m, x, extra=None, *, options=None, scale=1):
        y = m.body(x if extra is None else x + extra[0]) * scale
        return {"named": Outputs(y, y.mean()), "same": extra is not None and extra[0] is x, "options": options, "x": x}

    pair, x = Pair(Net(forward, body=conv_norm_relu())), image()
    pair.check(x)
    pair.check(x, scale=2.5, options={"a": [1, None]})
    pair.check(x, extra=[image()])
    assert pair.ours(x, [x])["same"] is True and pair.ours(x, [x + 1])["same"] is False and pair.ours(x)["x"] is x
    assert fused(pair.ours, x, extra=[x]) == ["add", BLOCK, "mul", "mean"]


def test_a_list_that_is_passed_in_may_be_changed():
    ours, found = tritonops.optimize(Net(lambda m, x, found: found.append(m.body(x)), body=prepared(conv()))), []
    ours(image(), found)
    assert len(found) == 1 and type(found[0]) is torch.Tensor


def test_threads_may_share_a_model():
    pair, x = Pair(around(UNTRACEABLE["values"][0]).eval()), image()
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
