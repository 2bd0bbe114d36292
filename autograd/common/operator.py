"""Makes of one definition a custom op, its fake, a torch.autograd.Function, a vmap rule and a fast eager route."""

from __future__ import annotations

import dataclasses
import functools
import re
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self, TypeVar, dataclass_transform, get_args, get_type_hints

import torch
from torch.utils.flop_counter import register_flop_formula

from tritonops import _torch
from tritonops._torch import shares_memory
from tritonops.autograd.common.recomputing import keep_arguments, recomputed_gradients
from tritonops.autograd.common.records import Gradients, Layout, Names, by_position, eager_function, layout_of
from tritonops.runtime import Target, poisoned, target_for
from tritonops.runtime.modes import modes
from tritonops.runtime.routes import PLAIN_TYPES, current_trace, is_plain_call, is_transformed
from tritonops.runtime.samples import is_batched, map_over_batch, sample_by_sample

_LIBRARY = torch.library.Library("tritonops", "FRAGMENT")

# Each op by its quickest route, with the arguments and results of its schema.
DIRECT_CALLS: dict[Any, Callable[..., Any]] = {}
# Each op as a torch.autograd.Function, by the name under which `tritonops.autograd` gives it.
FUNCTIONS: dict[str, Any] = {}
# By thread, what fills an op's results and returns them while a call may write into a `cat`. See `joins.py`.
offers: dict[int, Callable[[Operator, Target, Any], Any]] = {}


_R = TypeVar("_R", covariant=True)


class _Returning(Protocol[_R]):
    def outputs(self) -> _R: ...


@dataclass_transform()
class Operator:
    """One call of an op. A subclass's fields are the op's arguments, and its methods define the op.

    `class MirrorOp(Operator, name="mirror")` defines `torch.ops.tritonops.mirror`, and `MirrorOp(x).run()` calls it.
    The schema lists the leaves of the fields, and the results that `outputs` is annotated with. Results have the same
    shapes and strides on every path, so backward may run in another mode than forward.
    """

    layout: ClassVar[Layout]
    schema: ClassVar[str]
    function: ClassVar[Any]  # the op as a torch.autograd.Function, which takes the schema's arguments
    dispatch: ClassVar[Any]  # calls the custom op with those
    record: ClassVar[Any]  # (op, *tensors): computes the op, and adds a node to autograd's graph

    def __init_subclass__(cls: Any, name: str = "", renamed: dict[str, str] | None = None) -> None:
        """`renamed` gives the schema other names for some leaves."""
        if any("ClassVar" not in str(hint) for hint in cls.__annotations__.values()):
            cls.layout = layout_of(dataclasses.dataclass(cls, repr=False, eq=False))
        if name:
            _register(cls, name, renamed or {})

    @property
    def takes_slice(self) -> bool:
        """Whether the kernels can write a first result of any strides, such as a slice of a `cat`."""
        return False

    def outputs(self) -> Any:
        """Allocate the results. This also serves as the fake."""
        raise NotImplementedError

    def kernels(self, target: Target, results: Any) -> None:
        """Fill the results."""
        raise NotImplementedError

    def reference(self) -> Any:
        """Compute the results in plain PyTorch, in any layout and dtype."""
        raise NotImplementedError

    def setup_context(self, ctx: Any, output: Any) -> None:
        """Keep in `ctx` what backward needs."""

    @classmethod
    def backward(cls, ctx: Any, needs: Names, /, *grads: Any, **_: Any) -> Gradients:
        """Return the gradients of the leaves that `needs` names. One that is left out is zero."""
        raise NotImplementedError(f"tritonops has no derivative of this order: {cls.schema.partition('(')[0]} has none")

    @classmethod
    def from_flat(cls, *args: Any) -> Self:
        return cls.layout.build(cls, *args)

    def flat(self) -> tuple[Any, ...]:
        """Return the schema's arguments, with a last `Tensor[]` spread out."""
        return self.layout.flat(self)

    def run(self: _Returning[_R]) -> _R:
        """Call the op by the quickest right route."""
        op: Any = self
        tensors = op.layout.tensors(op)
        if is_plain_call(tensors):
            if torch.is_grad_enabled() and _torch.any_requires_grad(*tensors):
                return op.record(op, *tensors)
            return compute(op)
        args = op.flat()
        if torch.compiler.is_compiling():
            return op.dispatch(*args)
        if is_transformed():
            return op.function.apply(*args)
        if is_batched(args):
            return sample_by_sample(lambda *sample: op.from_flat(*sample).run(), args)
        return op.dispatch(*args)


def holds_plain_data(kind: type) -> bool:
    """Whether this is a subclass of Tensor that adds only Python, so that a kernel may read its memory."""
    is_subclass = issubclass(kind, torch.Tensor) and kind not in PLAIN_TYPES
    return is_subclass and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def as_plain(value: Any) -> Any:
    """Return a plain view of a subclass of Tensor, which may override any method that an op calls."""
    return value.as_subclass(torch.Tensor) if holds_plain_data(type(value)) else value


def _returns(definition: type[Operator]) -> str:
    """Write the results of a schema, from the annotation of `outputs`."""
    hint = get_type_hints(definition.outputs)["return"]
    names = {torch.Tensor: "Tensor", torch.Tensor | None: "Tensor?", tuple[torch.Tensor, ...]: "Tensor[]"}
    return names.get(hint) or f"({', '.join(names[each] for each in get_args(hint))})"


def _register(definition: type[Operator], name: str, renamed: dict[str, str]) -> None:
    """Define the custom op and the Functions of a subclass of `Operator`."""
    layout = definition.layout
    parameters = re.sub(r"\w+", lambda word: renamed.get(word[0], word[0]), layout.parameters)
    definition.schema = f"{name}({parameters}) -> {_returns(definition)}"
    _LIBRARY.define(definition.schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.tritonops, name).default
    fixed, takes_list, gives_list = len(layout.names), "Tensor[]" in parameters, definition.schema.endswith("Tensor[]")
    backward = by_position(definition.backward, layout.names)
    is_for_inference = not any("backward" in vars(kind) for kind in definition.__mro__ if kind is not Operator)

    def call_op(*args: Any) -> Any:
        results = op(*args[:fixed], list(args[fixed:])) if takes_list else op(*args)
        return tuple(results) if gives_list else results

    def spread(args: tuple[Any, ...]) -> tuple[Any, ...]:
        flat = (*args[:fixed], *args[fixed]) if takes_list else args
        return tuple(tuple(arg) if isinstance(arg, list) else arg for arg in flat)

    def called(args: tuple[Any, ...]) -> Any:
        return definition.from_flat(*spread(args))

    def as_returned(values: Any) -> Any:
        return list(values) if gives_list else values

    def setup_op_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.kept_nothing = is_for_inference and not _torch.is_in_backward()
        called(inputs).setup_context(ctx, tuple(output) if gives_list else output)
        if ctx.kept_nothing:
            keep_arguments(ctx, spread(inputs))

    def op_backward(ctx: Any, *grads: Any) -> Any:
        if takes_list:  # PyTorch nests these flags as the schema does, and puts its own back afterwards
            ctx.needs_input_grad = spread(ctx.needs_input_grad)
        grads = grads[0] if gives_list else grads
        if ctx.kept_nothing:
            results = recomputed_gradients(lambda *args: definition.from_flat(*args).reference(), ctx, grads)
        else:
            results = backward(ctx, *grads)
        return (*results[:fixed], list(results[fixed:])) if takes_list else results

    def op_vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> Any:
        results, out_dims = map_over_batch(call_op, info, spread(in_dims), *spread(args))
        return as_returned(results), as_returned(out_dims)

    def op_forward(*args: Any) -> Any:
        return as_returned(compute(definition.from_flat(*map(as_plain, spread(args)))))

    _LIBRARY.impl(name, op_forward, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *args: as_returned(called(args).outputs()), lib=_LIBRARY)
    if not _torch.schema_of(op).is_mutable:  # PyTorch gives no derivative to an op that writes to an argument
        torch.library.register_autograd(op, op_backward, setup_context=setup_op_context, lib=_LIBRARY)
        torch.library.register_vmap(op, op_vmap, lib=_LIBRARY)
    if hasattr(definition, "flops"):
        register_flop_formula(op.overloadpacket, get_raw=True)(lambda *args, out_val: called(args).flops())
    DIRECT_CALLS[op] = lambda *args: as_returned(called(args).run())

    methods: dict[str, Any] = {
        "forward": call_op,
        "setup_context": lambda ctx, inputs, output: definition.from_flat(*inputs).setup_context(ctx, output),
        "backward": backward,
        "vmap": functools.partial(map_over_batch, lambda *args: definition.from_flat(*args).run()),
    }
    members: dict[str, Any] = {
        "schema": definition.schema,
        "__doc__": definition.__doc__,
        "__module__": "tritonops.autograd",
    }
    members |= {key: staticmethod(method) for key, method in methods.items()}
    title = definition.__name__.removesuffix("Op")
    definition.function = FUNCTIONS[title] = type(title, (torch.autograd.Function,), members)
    definition.dispatch = staticmethod(call_op)
    definition.record = eager_function(title, layout.tensor_names, _recorded, definition.backward)


def _recorded(ctx: Any, op: Operator, *_: Any) -> Any:
    results = compute(op)
    op.setup_context(ctx, results)
    return results


def compute(op: Operator) -> Any:
    """Return the op's results, from its kernels or its reference, with no record for autograd."""
    results = op.outputs()
    several = type(results) is tuple
    # Results come first: an argument may be a CPU scalar beside GPU tensors.
    anchor = results[0] if several and results else results
    if not isinstance(anchor, torch.Tensor):
        anchor = next(each for each in (*(results if several else ()), *op.flat()) if isinstance(each, torch.Tensor))
    target = target_for(anchor)
    if target is None:
        with _torch.no_autocast():
            values, args = op.reference(), op.layout.tensors(op)
        if several:
            return tuple(_conformed(result, value, args) for result, value in zip(results, values, strict=True))
        return _conformed(results, values, args)
    if modes and modes[-1].poison:
        for result in results if several else (results,):
            if result is not None:
                poisoned(result)
    if offers and (offer := offers.get(threading.get_ident())):
        results = offer(op, target, results)
    else:
        op.kernels(target, results)
    if modes and modes[-1].fill_in:
        if trace := current_trace():
            trace.note(modes[-1].fill_in, type(op), results, op.flat())
        else:
            modes[-1].fill_in(type(op), results, op.flat())
    return results


def _conformed(result: torch.Tensor | None, value: torch.Tensor, args: tuple[Any, ...]) -> torch.Tensor | None:
    """Return the reference's `value` with the strides and dtype of `result`, and sharing no memory with an argument."""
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
    return value.detach() if _torch.is_view(value) else value  # autograd forbids writing to a Function's view
