"""From one definition: a custom op, its fake, a torch.autograd.Function, a vmap rule and a fast eager route."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import register_flop_formula

from tritonops.autograd.common.samples import is_batched, map_over_batch, sample_by_sample
from tritonops.runtime import poisoned, target_for
from tritonops.runtime.modes import modes
from tritonops.runtime.rehearsal import Bystander, current_rehearsal

_LIBRARY = torch.library.Library("tritonops", "FRAGMENT")
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_OPTION_TYPES = frozenset({type(None), bool, int, float, str, tuple})

# Each op in plain PyTorch, as a table of decompositions.
REFERENCES: dict[Any, Callable[..., Any]] = {}

shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


class Operator(torch.autograd.Function):
    """The definition of an op. Pass a subclass to `register`.

    All its functions take the arguments of `schema` by position, with sequences of ints as tuples. A last argument
    of type `Tensor[]` arrives spread out, as `*tensors`. Results are one tensor or a tuple, in which a `Tensor?` may
    be None. They have the same shapes and strides on every path, so backward may run in another mode than forward.
    """

    schema: ClassVar[str]
    outputs: ClassVar[Callable[..., Any]]  # (*arguments) -> empty results; also serves as the fake
    kernels: ClassVar[Callable[..., None]]  # (target, results, *arguments): fills the results
    reference: ClassVar[Callable[..., Any]]  # (*arguments) -> results, in any layout and dtype
    flops: ClassVar[Callable[..., int]]  # optional, for FlopCounterMode: (*arguments as shapes, out_shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @classmethod
    def backward(cls, ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError(f"tritonops has no derivative of this order: {cls.schema.partition('(')[0]} has none")


def is_plain_call(args: tuple[Any, ...]) -> bool:
    """Whether nothing traces or transforms a call on `args`, so that it may skip PyTorch's dispatcher."""
    if torch.compiler.is_compiling() or is_transformed():
        return False
    for arg in args:
        kind = type(arg)
        if kind in _OPTION_TYPES:  # `isinstance` is slow to say no
            continue
        if kind not in PLAIN_TYPES:
            if isinstance(arg, torch.Tensor):
                return False
        elif arg.is_meta or arg.is_neg() or arg._is_zerotensor() or not torch._C._has_storage(arg):
            return False
    if torch._C._len_torch_dispatch_stack():
        return all(isinstance(mode, Bystander) for mode in _get_current_dispatch_mode_stack())
    return not torch._C._get_tracing_state()


def is_recorded() -> bool:
    """Whether this call's ops are recorded or transformed one by one, so that each needs a derivative of its own.

    AOTAutograd does not count: it follows a `torch.autograd.Function` through its forward and its backward.
    """
    is_traced = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting() or torch._C._get_tracing_state()
    return bool(is_traced) or is_transformed()


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def holds_plain_data(kind: type) -> bool:
    """Whether this is a subclass of Tensor that adds only Python, so that a kernel may read its memory."""
    is_subclass = issubclass(kind, torch.Tensor) and kind not in PLAIN_TYPES
    return is_subclass and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def as_plain(value: Any) -> Any:
    """A subclass may override any method that an op calls, so the op gets a plain view of it."""
    return value.as_subclass(torch.Tensor) if holds_plain_data(type(value)) else value


def register(definition: type[Operator]) -> Callable[..., Any]:
    """Define `torch.ops.tritonops.<name>`, and return the function that takes each call by the quickest right route."""
    name = _LIBRARY.define(definition.schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.tritonops, name).default
    schema = op._schema
    fixed = len(schema.arguments) - 1
    takes_list = str(schema.arguments[-1].type) == "List[Tensor]"
    gives_list = [str(result.type) for result in schema.returns] == ["List[Tensor]"]

    def call_op(*args: Any) -> Any:
        results = op(*args[:fixed], list(args[fixed:])) if takes_list else op(*args)
        return tuple(results) if gives_list else results

    def spread(args: tuple[Any, ...]) -> tuple[Any, ...]:
        flat = (*args[:fixed], *args[fixed]) if takes_list else args
        return tuple(tuple(arg) if isinstance(arg, list) else arg for arg in flat)

    def as_returned(values: Any) -> Any:
        return list(values) if gives_list else values

    def setup_op_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        definition.setup_context(ctx, spread(inputs), tuple(output) if gives_list else output)

    def op_backward(ctx: Any, *grads: Any) -> Any:
        if takes_list:  # PyTorch nests these flags as the schema does, and puts its own back afterwards
            ctx.needs_input_grad = spread(ctx.needs_input_grad)
        results = definition.backward(ctx, *(grads[0] if gives_list else grads))
        return (*results[:fixed], list(results[fixed:])) if takes_list else results

    def op_vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> Any:
        results, out_dims = map_over_batch(call_op, info, spread(in_dims), *spread(args))
        return as_returned(results), as_returned(out_dims)

    def eager_forward(ctx: Any, *args: Any) -> Any:
        results = run(definition, *args)
        definition.setup_context(ctx, args, results)
        return results

    # A Function without setup_context costs a fifth of one with it.
    members = {"forward": staticmethod(eager_forward), "backward": staticmethod(definition.backward)}
    eager: Any = type(definition.__name__, (torch.autograd.Function,), members)

    apply = super(torch.autograd.Function, eager).apply  # `Function.apply` only prepares for transforms

    def call(*args: Any) -> Any:
        if is_plain_call(args):
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
                return apply(*args)
            return run(definition, *args)
        if torch.compiler.is_compiling():
            return call_op(*args)
        if is_transformed():
            return definition.apply(*args)
        return sample_by_sample(call, args) if is_batched(args) else call_op(*args)

    def compute(*args: Any) -> Any:
        return as_returned(run(definition, *map(as_plain, spread(args))))

    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *args: as_returned(definition.outputs(*spread(args))), lib=_LIBRARY)
    if not schema.is_mutable:  # PyTorch gives no derivative to an op that writes to an argument
        torch.library.register_autograd(op, op_backward, setup_context=setup_op_context, lib=_LIBRARY)
        torch.library.register_vmap(op, op_vmap, lib=_LIBRARY)
    if hasattr(definition, "flops"):
        register_flop_formula(op.overloadpacket)(definition.flops)
    REFERENCES[op] = lambda *args: as_returned(definition.reference(*spread(args)))
    definition.forward = staticmethod(call_op)  # type: ignore[method-assign]
    definition.vmap = staticmethod(functools.partial(map_over_batch, call))  # type: ignore[method-assign]
    return call


def run(definition: type[Operator], *args: Any) -> Any:
    """The op's results, from its kernels or its reference, with no record for autograd."""
    results = definition.outputs(*args)
    several = type(results) is tuple
    # Results come first: an argument may be a CPU scalar beside GPU tensors.
    anchor = results[0] if several and results else results
    if not isinstance(anchor, torch.Tensor):
        anchor = next(each for each in (*(results if several else ()), *args) if isinstance(each, torch.Tensor))
    target = target_for(anchor)
    if target is None:
        with torch._C._DisableAutocast():
            values = definition.reference(*args)
        if several:
            return tuple(_conformed(result, value, args) for result, value in zip(results, values, strict=True))
        return _conformed(results, values, args)
    if modes and modes[-1].poison:
        for result in results if several else (results,):
            if result is not None:
                poisoned(result)
    definition.kernels(target, results, *args)
    if modes and modes[-1].fill_in:
        if rehearsal := current_rehearsal():
            rehearsal.note(modes[-1].fill_in, definition, results, args)
        else:
            modes[-1].fill_in(definition, results, args)
    return results


def _conformed(result: torch.Tensor | None, value: torch.Tensor, args: tuple[Any, ...]) -> torch.Tensor | None:
    """The reference's `value` with the strides and dtype of `result`, and sharing no memory with an argument."""
    if result is None:
        return None
    shape, strides = result.shape, result.stride()
    if (value.shape, value.dtype, value.storage_offset()) != (shape, result.dtype, 0) or any(
        isinstance(arg, torch.Tensor) and shares_memory(arg, value) for arg in args
    ):
        return result.copy_(value)
    if value.stride() != strides:
        if any(size != 1 and a != b for size, a, b in zip(shape, value.stride(), strides, strict=True)):
            return result.copy_(value)
        value = value.as_strided(shape, strides)  # they differ only where a stride means nothing
    return value.detach() if value._is_view() else value  # autograd forbids writing to a Function's view
