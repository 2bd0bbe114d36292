"""Python that Dynamo alone would freeze or drop gives eager's answer under `optimize`.

A case makes a fresh model, and yields what it observes. It is run twice: on the plain model, and on the optimized one.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import random
import time
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import BLOCK, Net, around, conv, fused, graphs, image, prepared, reasons
from tests.harness import DEVICE


def slow_but(names, *quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


def like_eager(observe):
    """`observe(wrap)` must yield the same when `wrap` is `optimize` as when it does nothing."""
    seen = []
    for wrap in (tritonops.optimize, lambda model: model):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        with mock.patch.dict(os.environ), graphs() as made:
            seen.append((list(observe(lambda model, wrap=wrap: wrap(prepared(model)))), made))
    torch.testing.assert_close(seen[0][0], seen[1][0])
    return seen[0][1]


def shuffled(source):
    order = [1, 2, 3, 4, 5]
    source.shuffle(order)
    return order[0] + 10 * order[1]


def reseeded(source):
    source.seed(5)
    return source.random()


def restored(source):
    state, number = source.getstate(), source.random()
    source.setstate(state)
    return number


DRAWS = {
    "shuffle": shuffled,
    "seed": reseeded,
    "setstate": restored,
    "random": lambda source: source.random(),
    "randint": lambda source: source.randint(1, 1000),
    "choice": lambda source: source.choice([1, 2, 3, 5, 8]),
    "sample": lambda source: source.sample(range(100), 2)[1],
    "gauss": lambda source: source.gauss(0, 1),
}
SOURCES = {
    "the module": lambda: random,
    "an own generator": lambda: random.Random(3),
    "a subclass": lambda: type("Dice", (random.Random,), {})(3),
    "imported names": lambda: types.SimpleNamespace(**{name: getattr(random, name) for name in random.__all__}),
    "numpy": lambda: np.random,
    "numpy's RandomState": lambda: np.random.RandomState(3),
}


@pytest.mark.parametrize(
    ("source", "draw"),
    [
        pytest.param(source, draw, marks=[] if source == "the module" or draw == "shuffle" else pytest.mark.slow)
        for source, draw in itertools.product(SOURCES, DRAWS)
        if "numpy" not in source or draw in ("shuffle", "seed", "random", "randint", "choice")
    ],
)
def test_random_numbers_are_eagers_inside_the_forward_and_after_it(source, draw):
    def observe(wrap):
        dice = SOURCES[source]()
        model = wrap(Net(lambda m, x: x * DRAWS[draw](dice)))
        for width in (3, 3, 3, 4):
            yield model(image(2, width)), dice.random(), random.random(), np.random.rand()

    like_eager(observe)


def subclass(base, *args, **members):
    return type("Own", (base,), members)(*args)


def scale_of_one(owner):
    owner.scale = 1
    return owner


def with_scale(owner):
    owner.scale = 2


def script():
    module = types.ModuleType("script")
    exec("size = -1\ndef read(): return abs(size)", vars(module))
    return module


def first(values):
    return next(iter(values))


def edit(function, other):
    function.__code__ = other.__code__


def helper():
    class Base:
        def scale(self):
            return 1

        static = staticmethod(lambda: 1)
        of_class = classmethod(lambda cls: 1)
        computed = property(lambda self: 1)
        __call__ = __len__ = scale
        factor = 1

    class Helper(Base):
        def inherited(self):
            return super().scale()

    return Helper()


def base(instance):
    return type(instance).__mro__[1]


def cached_setting(cache):
    state = types.SimpleNamespace(scale=1)
    state.read = cache(lambda: state.scale)
    return state


def cached_method():
    kind = type("Table", (), {"read": functools.cache(lambda self: self.scale)})
    return scale_of_one(kind())


# What is made, how the forward reads a number from it, and the changes after which that number is read again.
STATE = {
    "an empty dict subclass": (
        lambda: subclass(dict),
        lambda s: getattr(s, "scale", 1),
        with_scale,
    ),
    "an empty dict subclass's value": (
        lambda: scale_of_one(subclass(dict)),
        lambda s: s.scale,
        with_scale,
    ),
    "an empty OrderedDict's attribute": (
        lambda: scale_of_one(collections.OrderedDict()),
        lambda s: s.scale,
        with_scale,
    ),
    "a dict subclass": (
        lambda: subclass(dict, {"a": 1}),
        lambda s: getattr(s, "scale", 1),
        with_scale,
    ),
    "a dict with attribute access": (
        lambda: subclass(dict, {"a": 1}, __getattr__=dict.get),
        lambda s: s.scale or 1,
        lambda s: s.update(scale=2),
    ),
    "a list subclass": (lambda: subclass(list), lambda s: getattr(s, "scale", 1), with_scale),
    "a tuple subclass": (lambda: scale_of_one(subclass(tuple)), lambda s: s.scale, with_scale),
    "a set subclass": (lambda: scale_of_one(subclass(set)), lambda s: s.scale, with_scale),
    "an OrderedDict's values": (
        lambda: collections.OrderedDict(a=1, b=2),
        lambda s: first(s.values()),
        lambda s: s.move_to_end("a"),
        lambda s: s.move_to_end("b"),
    ),
    "an OrderedDict's keys": (
        lambda: subclass(collections.OrderedDict, {1: 0, 2: 0}),
        lambda s: first(s),
        lambda s: s.move_to_end(1),
    ),
    "a dict's order": (lambda: {"a": 1, "b": 2}, lambda s: first(s.values()), lambda s: s.update(a=s.pop("a"))),
    "a copy of a dict": (lambda: {"a": 1, "b": 2}, lambda s: first({**s}.values()), lambda s: s.update(a=s.pop("a"))),
    "a dict of a dict": (lambda: {"a": 1, "b": 2}, lambda s: first(dict(s).values()), lambda s: s.update(a=s.pop("a"))),
    "a dict's copy": (lambda: {"a": 1, "b": 2}, lambda s: first(s.copy().values()), lambda s: s.update(a=s.pop("a"))),
    "an empty Counter": (collections.Counter, lambda s: getattr(s, "scale", 1), with_scale),
    "a weak dict": (weakref.WeakKeyDictionary, lambda s: s.get(first, 1), lambda s: s.update({first: 2})),
    "vars": (helper, lambda s: vars(s).get("scale", 1), with_scale),
    "a module's __dict__": (nn.Identity, lambda s: s.__dict__.get("scale", 1), with_scale),
    "a function's attribute": (lambda: lambda: 1, lambda s: getattr(s, "scale", 1), with_scale),
    "a Python module's attribute": (script, lambda s: getattr(s, "scale", 1), with_scale),
    "a global": (script, lambda s: s.read(), lambda s: setattr(s, "size", 3)),
    "a hidden built-in": (script, lambda s: s.read(), lambda s: setattr(s, "abs", lambda size: 7)),
    "a closure": (
        lambda: (lambda a: lambda: a)(1),
        lambda s: s(),
        lambda s: setattr(s.__closure__[0], "cell_contents", 2),
    ),
    "is_leaf": (lambda: [image(1).requires_grad_()], lambda s: s[0].is_leaf, lambda s: s.append(s.pop() + 1)),
    "tied weights": (lambda: nn.Linear(1, 1), lambda s: s.weight is s.bias, lambda s: setattr(s, "bias", s.weight)),
    "a missing key": (dict, lambda s: s.get("a", 1), lambda s: s.update(a=2)),
    "a defaultdict": (lambda: collections.defaultdict(int), lambda s: s.get("a", 1), lambda s: s.update(a=2)),
    "a Counter": (collections.Counter, lambda s: s["a"], lambda s: s.update("aa")),
    "a ChainMap": (lambda: collections.ChainMap({}, {"a": 1}), lambda s: s["a"], lambda s: s.update(a=2)),
    "a set's members": (lambda: {1}, lambda s: 2 in s, lambda s: s.add(2), lambda s: s.remove(2)),
    "a set's sum": (lambda: {1, 2}, sum, lambda s: s.symmetric_difference_update({2, 5})),
    "a new set's order": (lambda: [3, 1, 2], lambda s: first(set(s)), list.reverse),
    "a deque": (lambda: collections.deque([1, 2]), lambda s: s[0], lambda s: s.rotate()),
    "a list's order": (lambda: [1, 2], lambda s: s[0], list.reverse),
    "an array": (lambda: np.ones(2), lambda s: torch.as_tensor(s[0]), lambda s: s.fill(2)),
    "a counter": (itertools.count, next, next),
    "a cycle": (lambda: itertools.cycle([1, 2, 3]), next, next),
    "an iterator": (lambda: iter(list(range(20))), next, next),
    "an iterator of a range": (lambda: iter(range(20)), next, next),
    "an iterator of a tuple": (lambda: iter(tuple(range(20))), next, next),
    "a generator": (lambda: (n for n in range(20)), next, next),
    "a dataclass": (dataclasses.make_dataclass("Data", [("a", int, 1)]), lambda s: s.a, lambda s: setattr(s, "a", 2)),
    "getenv": (
        lambda: "OWN_FLAG",
        lambda s: int(os.getenv(s, "1")),
        lambda s: os.environ.update({s: "2"}),
        lambda s: os.environ.update({s: "3"}),
        os.environ.pop,
    ),
    "environ": (lambda: "OWN_FLAG", lambda s: s in os.environ, lambda s: os.environ.update({s: "2"})),
    "a method": (helper, lambda s: s.scale(), lambda s: setattr(base(s), "scale", lambda self: 2)),
    "a method's code": (helper, lambda s: s.scale(), lambda s: edit(base(s).scale, lambda self: 2)),
    "an overridden method": (helper, lambda s: s.scale(), lambda s: setattr(type(s), "scale", lambda self: 2)),
    "a hidden method": (helper, lambda s: s.scale(), lambda s: setattr(s, "scale", lambda: 2)),
    "a method of super": (helper, lambda s: s.inherited(), lambda s: setattr(base(s), "scale", lambda self: 2)),
    "a static method": (helper, lambda s: s.static(), lambda s: setattr(base(s), "static", staticmethod(lambda: 2))),
    "a class method": (helper, lambda s: s.of_class(), lambda s: edit(s.of_class.__func__, lambda cls: 2)),
    "a property": (helper, lambda s: s.computed, lambda s: setattr(base(s), "computed", property(lambda self: 2))),
    "__call__": (helper, lambda s: s(), lambda s: setattr(base(s), "__call__", lambda self: 2)),
    "__len__": (helper, len, lambda s: setattr(type(s), "__len__", lambda self: 2)),
    "a class attribute": (
        helper,
        lambda s: s.factor,
        lambda s: setattr(base(s), "factor", 2),
        lambda s: setattr(type(s), "factor", 3),
        lambda s: setattr(s, "factor", 4),
    ),
    "a new class attribute": (helper, lambda s: getattr(s, "new", 1), lambda s: setattr(base(s), "new", 2)),
    "a method of a new object": (
        lambda: type(helper()),
        lambda s: s().scale(),
        lambda s: setattr(s.__mro__[1], "scale", lambda self: 2),
    ),
    "a function's code": (lambda: lambda: 1, lambda s: s(), lambda s: edit(s, lambda: 2)),
    "a function's default": (lambda: lambda a=1: a, lambda s: s(), lambda s: setattr(s, "__defaults__", (2,))),
    "a keyword's default": (lambda: lambda *, a=1: a, lambda s: s(), lambda s: s.__kwdefaults__.update(a=2)),
    "a partial's keyword": (
        lambda: functools.partial(lambda a: a, a=1),
        lambda s: s(),
        lambda s: s.keywords.update(a=2),
    ),
    "a cached number": (
        lambda: cached_setting(functools.cache),
        lambda s: s.read(),
        with_scale,
        lambda s: s.read.cache_clear(),
    ),
    "a cached method": (cached_method, lambda s: s.read(), with_scale),
    "a cached property": (
        lambda: scale_of_one(subclass(object, read=functools.cached_property(lambda self: self.scale))),
        lambda s: s.read,
        with_scale,
        lambda s: delattr(s, "read"),
    ),
    "a cached table": (
        lambda: functools.lru_cache(maxsize=2)(lambda size: torch.rand(size).to(DEVICE)),
        lambda s: s(3),
        lambda s: s(3).mul_(2),
        lambda s: s.cache_clear(),
    ),
}


@pytest.mark.parametrize(
    "name", slow_but(STATE, "an empty dict subclass", "an OrderedDict's values", "getenv", "a method", "a cached table")
)
def test_it_follows_state(name):
    make, read, *changes = STATE[name]

    def observe(wrap):
        state, x = make(), image(2, 3)
        model = wrap(Net(lambda m, x: x * read(state)))
        yield model(x)
        for change in (id, *changes):
            change(state)
            yield model(x)

    like_eager(observe)


@pytest.mark.parametrize("clock", [time.time, time.perf_counter, time.monotonic_ns, lambda: os.urandom(8)])
def test_clocks_and_entropy_are_read_at_each_call(clock):
    model, x = tritonops.optimize(Net(lambda m, x: (x + 1, clock()))), image(2)
    assert len({model(x)[1] for _ in range(4)}) == 4


def layers():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = subclass(nn.Conv2d, 4, 4, 1)
            self.register_buffer("shift", torch.ones(()))

        def activate(self, x):
            return x.relu()

        @torch.enable_grad()
        def finish(self, x):
            return x + self.shift

        def forward(self, x):
            return self.finish(self.activate(self.conv(x)))

    return nn.Sequential(Block(), nn.Tanh())


def fresh_conv():
    return prepared(conv(size=1))


EDITS = {
    "a forward's code": lambda m, patch: edit(type(m[0]).forward, lambda self, x: -self.conv(x)),
    "a method": lambda m, patch: patch(type(m[0]), "activate", lambda self, x: x.sin()),
    "a method's code": lambda m, patch: edit(type(m[0]).activate, lambda self, x: x.sin()),
    "a decorated method's code": lambda m, patch: edit(type(m[0]).finish.__wrapped__, lambda self, x: -x),
    "a method on the instance": lambda m, patch: patch(m[0], "activate", torch.sin),
    "a method of PyTorch's": lambda m, patch: patch(nn.Conv2d, "_conv_forward", lambda self, x, w, b: F.conv2d(x, -w)),
    "an override": lambda m, patch: patch(type(m[0].conv), "_conv_forward", lambda self, x, w, b: F.conv2d(x, -w)),
    "the code of PyTorch's forward": lambda m, patch: patch(
        nn.Tanh.forward, "__code__", (lambda s, input: -input).__code__
    ),
    "a new __call__": lambda m, patch: patch(type(m[0]), "__call__", lambda self, x: -x),
    "a function of PyTorch's": lambda m, patch: patch(torch, "tanh", torch.sin),
    "a hidden submodule": lambda m, patch: vars(m[0]).update(conv=fresh_conv()),
    "a submodule hidden by the class": lambda m, patch: patch(type(m[0]), "conv", fresh_conv(), raising=False),
    "a hidden parameter": lambda m, patch: vars(m[0].conv).update(weight=image(4, 4, 1, 1)),
    "a hidden buffer": lambda m, patch: vars(m[0]).update(shift=image(6)),
    "another class": lambda m, patch: patch(m[1], "__class__", nn.Sigmoid),
}


@pytest.mark.parametrize("name", slow_but(EDITS, "a forward's code", "a method", "a hidden submodule"))
def test_it_captures_again_after_a_module_is_edited(name):
    def observe(wrap):
        model, x = wrap(layers()), image()
        yield model(x)
        with pytest.MonkeyPatch.context() as patches:
            EDITS[name](model, patches.setattr)
            yield model(x)
        yield model(x)

    assert not like_eager(observe).refused


def factor(x):
    """It raises for the values of one input, and not for those of another."""
    return torch.linalg.cholesky(x * torch.eye(2, device=x.device))


def catching(kind):
    def forward(m, x):
        try:
            return factor(x)
        except kind:
            return x

    return forward


def bare(m, x):
    try:
        return m.inner(x)
    except:  # noqa: E722
        return x


def second_clause(m, x):
    try:
        with torch.no_grad():
            return factor(x)
    except KeyError:
        return -x
    except (TypeError, RuntimeError):
        return x


def outer_clause(m, x):
    try:
        try:
            return factor(x)
        except KeyError:
            return -x
    except RuntimeError:
        return x


def translated(m, x):
    try:
        return factor(x)
    except RuntimeError as error:
        raise ArithmeticError from error


def suppressed(manager):
    def forward(m, x):
        with manager(RuntimeError):
            x = factor(x)
        return x

    return forward


@contextlib.contextmanager
def ignoring(kind):
    try:  # noqa: SIM105
        yield
    except kind:
        pass


class Ignoring:
    def __init__(self, kind):
        self.kind = kind

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        return kind is not None and issubclass(kind, self.kind)


def cleaning_up(m, x):
    try:
        return factor(x)
    finally:
        m.log.append(1)


def restoring(m, x):
    m.total.add_(1)
    try:
        return factor(x) * m.total
    finally:
        m.total.sub_(1)


def returning_finally(m, x):
    try:
        x = factor(x)
    finally:
        return x  # noqa: B012


def in_a_region(region):
    def forward(m, x):
        with region():
            return factor(x)

    return forward


HANDLERS = {
    "except": catching(RuntimeError),
    "a subclass": catching(torch.linalg.LinAlgError),
    "bare": bare,
    "a second clause": second_clause,
    "an outer clause": outer_clause,
    "another error": translated,
    "suppress": suppressed(contextlib.suppress),
    "contextmanager": suppressed(ignoring),
    "__exit__": suppressed(Ignoring),
    "finally": cleaning_up,
    "an op in finally": restoring,
    "return in finally": returning_finally,
    "no_grad": in_a_region(torch.no_grad),
    "inference_mode": in_a_region(torch.inference_mode),
    "autocast": in_a_region(lambda: torch.autocast(DEVICE)),
    "a hook that is always called": lambda m, x: m.watched(x),
}


@pytest.mark.parametrize("name", slow_but(HANDLERS, "except", "suppress", "finally", "no_grad"))
def test_an_error_from_an_op_meets_the_forwards_own_handlers(name):
    def observe(wrap):
        inner, watched = (Net(lambda m, x: factor(x)) for _ in range(2))
        model = wrap(Net(HANDLERS[name], inner=inner, watched=watched, log=[], total=nn.Buffer(torch.ones(()))))
        watched.register_forward_hook(lambda *_: model.log.append(1), always_call=True)
        for sign in (1, -1, 1):
            try:
                yield model(image(2).abs() * sign)
            except (RuntimeError, ArithmeticError) as error:
                yield isinstance(error, RuntimeError)
            yield len(model.log), torch.is_grad_enabled(), torch.is_autocast_enabled(DEVICE)
            yield torch.is_inference_mode_enabled()

    with torch.enable_grad():
        like_eager(observe)


def test_handlers_and_caches_that_make_no_difference_do_not_stop_the_capture():
    double = functools.cache(lambda size: max(2 * size, 1))

    def forward(m, x):
        try:
            scale = m.table["scale"]
        except Exception:
            scale = 2
        before, m.busy = m.busy, True
        try:
            return m.conv(x) * scale * double(2)
        except (AttributeError, KeyError):
            return x
        finally:
            m.busy = before

    made = like_eager(lambda wrap: [wrap(Net(forward, conv=conv(), table={}, busy=False))(image())])
    assert (made.captured, made.refused) == (1, [])


HOOKED = {
    "a result": lambda m, x, y, hook: y.register_hook(hook),
    "an input": lambda m, x, y, hook: x.register_hook(hook),
    "a parameter": lambda m, x, y, hook: m.conv.weight.register_hook(hook),
    "an accumulation": lambda m, x, y, hook: m.conv.bias.register_post_accumulate_grad_hook(
        lambda p: hook(p) is p or None
    ),
    "a node": lambda m, x, y, hook: y.grad_fn.register_prehook(lambda grads: (hook(grads[0]), *grads[1:])),
    "retain_grad": lambda m, x, y, hook: y.retain_grad() or setattr(m, "kept", y),
}


@pytest.mark.parametrize("name", HOOKED)
def test_a_gradient_hook_runs_in_backward_and_reads_its_state_then(name):
    def observe(wrap):
        state = types.SimpleNamespace(scale=1)

        def forward(m, x):
            y, scale = m.conv(x), 5
            HOOKED[name](m, x, y, lambda grad: grad * state.scale * scale)
            scale = 1
            return y.tanh()

        model = wrap(Net(forward, conv=conv(), kept=None))
        for _ in range(2):
            loss = model(x := image().requires_grad_()).sum()
            state.scale += 1
            loss.backward()
            yield x.grad, model.conv.weight.grad.clone(), getattr(model.kept, "grad", None)

    like_eager(observe)


def test_a_warning_is_given_at_each_call():
    model = tritonops.optimize(Net(lambda m, x: warnings.warn("own", stacklevel=1) or x + 1))
    for _ in range(3):
        with pytest.warns(UserWarning, match="own"):
            model(image(2))


def hooked(m, x):
    x.register_hook(lambda grad: grad)
    return m.body(x)


def guarded(m, x):
    try:
        return m.body(x)
    except RuntimeError:
        return x


@functools.cache
def one():
    return torch.ones(())


REFUSED = {
    "random numbers": lambda m, x: m.body(x) if shuffled(random) else x,
    "hook": hooked,
    "handles errors": guarded,
    "cache": lambda m, x: m.body(x) if one().ndim == 0 else x,
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", REFUSED)
def test_the_children_and_neighbours_of_such_a_forward_are_fused_and_explain_says_why(reason):
    model = prepared(around(REFUSED[reason]))
    assert fused(model) == [BLOCK] * 3 and reason in reasons(model)
