"""Each private name of PyTorch still means what we take it to mean."""

import ast
import contextlib
import functools
import inspect
from pathlib import Path

import pytest
import sympy
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tritonops import _torch as t
from tritonops._torch import compiler as c

aten = torch.ops.aten


def x():
    return torch.ones(2, 3)


def inside(context, function):
    with context as entered:
        return function(entered) if isinstance(entered, (Dispatching, Functional)) else function()


def turned_on(context, function):
    return not function() and bool(inside(context, lambda *_: function()))


def turned_off(context, function):
    return bool(function()) and not inside(context, lambda *_: function())


def during(transform, function):
    """What `function` gives for the tensor that `transform` calls it with."""
    seen = []
    transform(lambda tensor: seen.append(function(tensor)) or tensor * 2)
    return seen[0]


def vmap(function):
    torch.vmap(function)(x())


def backward(retain):
    def run(function):
        (leaf := x().requires_grad_()).register_hook(function)
        (leaf * 2).sum().backward(retain_graph=retain)

    return run


def legacy_vmap(function):
    (leaf := x().requires_grad_()).register_hook(function)
    torch.autograd.grad(leaf * 2, leaf, torch.ones(4, 2, 3), is_grads_batched=True)


def graph_of(function, backend=lambda module, _: module):
    """The targets of the graph that Dynamo captures."""
    targets = []
    noting = lambda module, inputs: targets.extend(n.target for n in module.graph.nodes) or backend(module, inputs)  # noqa: E731
    torch.compile(function, backend=noting, fullgraph=True)(x())
    return targets


def in_a_backend(function):
    seen = []
    graph_of(lambda tensor: tensor + 1, lambda module, _: seen.append(function()) or module)
    return seen[0]


def takes(function, *names):
    return list(inspect.signature(function).parameters)[: len(names)] == list(names)


def raises(function):
    with contextlib.suppress(RuntimeError):
        function()
        return False
    return True


class Dispatching(t.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return torch.zeros(1)


class Functional(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


class Subclass(torch.Tensor):
    __torch_function__ = t.disabled_torch_function
    __torch_dispatch__ = classmethod(lambda *_: None)


def versions():
    t.increment_versions([tensor := x()])
    return t.version_of(tensor.add_(1)) == 2


def pushed_and_popped():
    t.push_dispatch_mode(mode := Dispatching())
    return t.pop_dispatch_mode() is mode and not t.count_dispatch_modes()


def scoped():
    with t.scoped_library("private_names", "DEF") as library:
        library.define("op() -> ()")
        was_there = hasattr(torch.ops.private_names, "op")
    return was_there and not hasattr(torch.ops.private_names, "op")


def unprofiled():
    with torch.autograd.profiler.profile() as profile:
        t.enable_record_function(False)
        x().sin()
        t.enable_record_function(True)
        x().cos()
    return {"aten::sin", "aten::cos"} & {event.name for event in profile.function_events} == {"aten::cos"}


def compiled_once():
    def double(tensor):
        return tensor * 2 + torch.compiler.is_dynamo_compiling()

    def first():
        return c.run_without_compiling(double)(x())[0, 0].item(), len(c.cache_entries(double.__code__))

    before = first()
    graph_of(double)
    return (before, first()) == ((2, 0), (3, 1))


@t.constant_under_compile
def untraceable():
    return len(inspect.stack()) > 0


def guards_of(tensor):
    return t.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def autocast():
    return torch.autocast("cpu")


# A key lists the names that its check covers.
def in_a_backward(function):
    seen, leaf = [], x().requires_grad_()
    leaf.register_hook(lambda _: seen.append(function()))
    leaf.sum().backward()
    return seen[0]


def switches(context):
    def function(tensor):
        with context(), torch.no_grad():
            return -tensor

    return "set_grad_enabled" in make_fx(function, pre_dispatch=True)(x()).code


def swapped(tensor):
    doubled, negated = 2 * tensor, -tensor
    assert {id(doubled), id(negated)} < set(map(id, c.traced_tensors()))
    c.track_as(doubled, negated)
    return doubled


def noticed_guard():
    shapes, guards = ShapeEnv(), []
    size = t.FakeTensorMode(shape_env=shapes).from_tensor(x(), static_shapes=False).shape[1]
    setattr(shapes, c.BEFORE_A_GUARD, lambda *_: guards.append(len(shapes.guards)))
    return bool(size > 0) and not guards and bool(size < 9) and guards == [0] and len(shapes.guards) == 1


CHECKS = {
    "pytree": lambda: t.pytree.tree_map_only(int, str, {"a": [1, None]}) == {"a": ["1", None]},
    "has_storage": lambda: t.has_storage(x()) and not t.has_storage(x().to_sparse()),
    "shares_memory": lambda: t.shares_memory(tensor := x(), tensor[1]) and not t.shares_memory(x(), x()),
    "version_of increment_versions": versions,
    "is_view": lambda: t.is_view(x()[0]) and not t.is_view(x()),
    "is_zero_tensor": lambda: t.is_zero_tensor(torch._efficientzerotensor(2)) and not t.is_zero_tensor(x() * 0),
    "make_wrapper_subclass": lambda: t.make_wrapper_subclass(Subclass, (1,), device="cuda:0").is_cuda,
    "check": lambda: raises(lambda: t.check(False)) and not raises(lambda: t.check(True)),
    "TensorGuards": lambda: guards_of(x()).check(x()) and not guards_of(x()).check(torch.ones(3, 2).T),
    "FakeTensor FakeTensorMode": lambda: isinstance(inside(t.FakeTensorMode(), x), t.FakeTensor),
    "OpOverload OpOverloadPacket": lambda: type(aten.add) is t.OpOverloadPacket and type(aten.add.out) is t.OpOverload,
    "schema_of": lambda: t.schema_of(aten.add_.Tensor).is_mutable and not t.schema_of(aten.add.Tensor).is_mutable,
    "ops_with_kernel": lambda: "aten::softmax.int" in t.ops_with_kernel("AutocastCUDA"),
    "scoped_library": scoped,
    "nn_builtins": lambda: t.nn_builtins.linear is torch.nn.functional.linear,
    "copy_each": lambda: t.copy_each([tensor := x()], [x() * 2]) and tensor.eq(2).all(),
    "copy_each_op": lambda: not t.copy_each_op([tensor := x()], [x() * 2]) and tensor.eq(2).all(),
    "broadcast_prelu": lambda: t.broadcast_prelu(-x(), torch.arange(3.0)).tolist() == [[0, -1, -2]] * 2,
    "untracked_view": lambda: t.shares_memory(a := x(), b := t.untracked_view(a, [6])) and not t.is_view(b),
    "get_data": lambda: t.get_data in graph_of(lambda tensor: tensor.data + 1),
    "set_grad_enabled": lambda: t.set_grad_enabled in graph_of(torch.no_grad()(lambda tensor: tensor + 1)),
    "log_api_usage": lambda: t.log_api_usage("tritonops") is None,
    "EMPTY_STRIDED": lambda: t.EMPTY_STRIDED["cpu"]((2, 3), (1, 2), torch.half).stride() == (1, 2),
    "current_stream_handle": lambda: (
        t.current_stream_handle(0) == torch.cuda.current_stream(0).cuda_stream
        if torch.cuda.is_available()
        else callable(t.current_stream_handle) == torch.backends.cuda.is_built()
    ),
    "any_requires_grad": lambda: t.any_requires_grad(None, x().requires_grad_()) and not t.any_requires_grad(x(), 1),
    "is_graph_retained": lambda: all(during(backward(b), lambda _: t.is_graph_retained()) == b for b in (True, False)),
    "is_forward_ad_enabled": lambda: turned_off(torch.inference_mode(), t.is_forward_ad_enabled),
    "is_in_dual_level": lambda: turned_on(forward_ad.dual_level(), t.is_in_dual_level),
    "saved_tensor_hooks": lambda: turned_on(torch.autograd.graph.save_on_cpu(), t.saved_tensor_hooks),
    "enable_record_function": unprofiled,
    "is_any_autocast_enabled": lambda: turned_on(autocast(), t.is_any_autocast_enabled),
    "no_autocast": lambda: inside(autocast(), lambda: inside(t.no_autocast(), lambda: x() @ x().T)).itemsize == 4,
    "are_transforms_active": lambda: during(vmap, lambda _: t.are_transforms_active()) > t.are_transforms_active(),
    "get_interpreter_stack TransformType": lambda: (
        during(vmap, lambda _: t.get_interpreter_stack()[0].key()) == t.TransformType.Vmap
    ),
    "is_batchedtensor": lambda: during(vmap, t.is_batchedtensor) and not during(legacy_vmap, t.is_batchedtensor),
    "is_legacy_batchedtensor": lambda: during(legacy_vmap, t.is_legacy_batchedtensor),
    "add_legacy_batch_dim": lambda: t.add_legacy_batch_dim(x(), 0, 1).shape == (3,),
    "remove_legacy_batch_dim": lambda: during(legacy_vmap, lambda g: t.remove_legacy_batch_dim(g, 1, 0, 0).ndim) == 3,
    "jit_trace": lambda: not t.jit_trace() and during(lambda f: torch.jit.trace(f, x()), lambda _: bool(t.jit_trace())),
    "TorchDispatchMode": lambda: inside(Dispatching(), lambda _: x()).tolist() == [0],
    "count_dispatch_modes": lambda: turned_on(Dispatching(), t.count_dispatch_modes),
    "dispatch_modes": lambda: inside(Dispatching(), lambda mode: t.dispatch_modes() == [mode]),
    "current_dispatch_mode": lambda: inside(Dispatching(), lambda mode: t.current_dispatch_mode() is mode),
    "no_dispatch_modes": lambda: inside(Dispatching(), lambda _: turned_off(t.no_dispatch_modes(), t.dispatch_modes)),
    "push_dispatch_mode pop_dispatch_mode": pushed_and_popped,
    "count_function_modes": lambda: turned_on(Functional(), t.count_function_modes),
    "current_function_mode": lambda: inside(Functional(), lambda mode: t.current_function_mode() is mode),
    "without_top_function_mode": lambda: inside(
        Functional(), lambda _: turned_off(t.without_top_function_mode(), t.count_function_modes)
    ),
    "no_torch_function is_torch_function_enabled": lambda: (
        t.is_torch_function_enabled() and not inside(t.no_torch_function(), t.is_torch_function_enabled)
    ),
    "disabled_torch_function": lambda: (
        not torch.overrides.has_torch_function_unary(t.make_wrapper_subclass(Subclass, (1,)))
    ),
    "constant_under_compile": lambda: graph_of(lambda tensor: tensor + untraceable()),
    "TracingContext": lambda: not t.TracingContext.try_get() and in_a_backend(t.TracingContext.try_get),
    "OptimizedModule": lambda: isinstance(torch.compile(torch.nn.ReLU(), backend="eager"), c.OptimizedModule),
    "InstructionTranslator symbolic_convert": lambda: in_a_backend(
        lambda: c.InstructionTranslator.current_tx() is c.symbolic_convert.tls.current_tx
    ),
    "InstructionTranslatorBase": lambda: c.InstructionTranslator.step is c.InstructionTranslatorBase.step,
    "innermost_backend": lambda: in_a_backend(
        lambda: c.innermost_backend(c.InstructionTranslator.current_tx().output.compiler_fn).compiler_name == "<lambda>"
    ),
    "variables TensorVariable VariableTracker": lambda: (
        issubclass(c.TensorVariable, c.VariableTracker) and hasattr(c.variables.LazyVariableTracker, "peek_value")
    ),
    "compile_lock": lambda: in_a_backend(c.compile_lock._is_owned) and not c.compile_lock._is_owned(),
    "TorchDynamoException Unsupported": lambda: issubclass(c.Unsupported, c.TorchDynamoException),
    "GuardBuilder": lambda: takes(c.GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, "self", "guard", "attr"),
    "install_guard": lambda: takes(c.install_guard, "guards"),
    "is_recompiles_enabled recompiles_log": lambda: (
        not c.is_recompiles_enabled() and "recompiles" in c.recompiles_log.name
    ),
    "AttrSource LocalSource": lambda: c.AttrSource(c.LocalSource("a", is_input=True), "b").name == "L['a'].b",
    "GlobalStateSource": lambda: c.GlobalStateSource().make_guard(c.GuardBuilder.GRAD_MODE),
    "dynamo_config": lambda: inside(
        c.dynamo_config.patch(specialize_float=True), lambda: c.dynamo_config.specialize_float
    ),
    "shape_config": lambda: c.shape_config.soft_pending_unbacked_not_found_error is False,
    "run_without_compiling cache_entries": compiled_once,
    "LazyGraphModule": lambda: takes(c.LazyGraphModule.force_recompile, "gm"),
    "is_fx_symbolic_tracing": lambda: (
        during(torch.fx.symbolic_trace, lambda _: c.is_fx_symbolic_tracing()) and not c.is_fx_symbolic_tracing()
    ),
    "sympy_interp PythonReferenceAnalysis": lambda: (
        c.sympy_interp(c.PythonReferenceAnalysis, {(n := sympy.Symbol("n")): 3}, 2 * n + 1) == 7
    ),
    "assert_metadata": lambda: t.assert_metadata(x(), dtype=torch.float32) is None,
    "is_in_backward": lambda: not t.is_in_backward() and in_a_backward(t.is_in_backward),
    "without_recorded_switches": lambda: switches(contextlib.nullcontext) and not switches(c.without_recorded_switches),
    "traced_tensors track_as": lambda: make_fx(swapped)(x())(x()).eq(-1).all(),
    "BEFORE_A_GUARD": noticed_guard,
    "compile_with_inductor": lambda: (
        c.compile_with_inductor(make_fx(lambda a: (a.t(),))(x()), [x()])(x())[0].shape[0] == 3
    ),
}
for name in [name for name in vars(t) if name.endswith("Base")]:
    layer = getattr(torch.nn, name.replace("Base", "2d"), torch.nn.InstanceNorm2d)
    CHECKS[name] = functools.partial(issubclass, layer, getattr(t, name))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("names", CHECKS)
def test_it_means_what_we_take_it_to(names):
    assert CHECKS[names]()


def test_every_name_has_a_check():
    names = set()
    for module in (t, c):
        for node in ast.parse(Path(module.__file__).read_text()).body:
            targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
            names |= {getattr(each, "id", None) or getattr(each, "name", None) for each in targets}
            names |= {alias.asname for alias in getattr(node, "names", ())}
    assert {name for name in names if name and name[0] != "_"} == set(" ".join(CHECKS).split())
