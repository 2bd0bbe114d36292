"""Operators whose results, kernels, reference and backward all come from an expression of the generator."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from tritonops.autograd.common import exporting
from tritonops.autograd.common.destinations import in_place, into
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.operator import Operator, register, shares_memory
from tritonops.codegen import plans
from tritonops.codegen.binding import Binding, bind, with_result_strides
from tritonops.codegen.builder import FusionError, Value
from tritonops.codegen.derivatives import derivative, partial_derivative
from tritonops.codegen.expression import parse
from tritonops.codegen.formula import Formula
from tritonops.reference.expressions import evaluate
from tritonops.runtime import Target

F = TypeVar("F", bound=Callable[..., Any])

_NUMBER_TYPES = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
_OF_NUMBERS_TOO = ("add", "sub", "mul", "div", "trunc_divide", "floor_divide")  # as in PyTorch


def constant_under_compile(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class Generated(Operator):
    """A subclass says how its arguments hold an expression's operands."""

    first_operand: ClassVar[int] = 0  # the place of operand 0 among the arguments
    several_results: ClassVar[bool] = False

    @classmethod
    def unpack(cls, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        """The expression or formula, and its operands."""
        raise NotImplementedError

    @classmethod
    def outputs(cls, *args: Any) -> Any:
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for dtype, shape, strides, device in bind(*cls.unpack(args)).results
        ]
        return tuple(results) if cls.several_results else results[0]

    @classmethod
    def kernels(cls, target: Target, results: Any, *args: Any) -> None:
        program, operands = cls.unpack(args)
        plans.run(bind(program, operands), target, operands, results if cls.several_results else (results,))

    @classmethod
    def kernels_into(cls, target: Target, out: torch.Tensor, *args: Any) -> None:
        program, operands = cls.unpack(args)
        plans.run(with_result_strides(bind(program, operands), out.stride()), target, operands, (out,))

    @classmethod
    def reference(cls, *args: Any) -> Any:
        program, operands = cls.unpack(args)
        results = evaluate(bind(program, operands), operands)
        if not cls.several_results:
            return results[0]
        shared = [any(shares_memory(a, b) for b in results[:place]) for place, a in enumerate(results)]
        return tuple(result.clone() if repeat else result for result, repeat in zip(results, shared, strict=True))

    @classmethod
    def setup_context(cls, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        program, operands = cls.unpack(inputs)
        ctx.places = cls.first_operand, len(inputs)
        _save(ctx, bind(program, operands), operands, output if cls.several_results else (output,))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        first, count = ctx.places
        gradients: list[torch.Tensor | None] = [None] * count
        for operand, gradient in _gradients(ctx, grads).items():
            gradients[first + operand] = gradient
        return tuple(gradients)


def _save(ctx: Any, binding: Binding, operands: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
    """Keep only what the wanted gradients read."""
    wanted = tuple([place for place, operand in enumerate(operands) if getattr(operand, "requires_grad", False)])
    ctx.problem = binding.expression, binding.pattern, wanted
    try:
        ctx.derivative = plan = derivative(*ctx.problem)
    except NotImplementedError:  # backward will say so, if it is ever called
        ctx.derivative = None
        return
    if len(results) > 1:
        ctx.set_materialize_grads(False)
    if plan.expression is not None:
        values = (*operands, *results)
        ctx.saved_slots = [slot for slot in plan.tensors if slot < len(values) and slot not in plan.shape_only]
        ctx.save_for_backward(*[values[slot] for slot in ctx.saved_slots])
        ctx.numbers = {slot: values[slot] for slot in plan.numbers}
        ctx.forms = {slot: (values[slot].shape, values[slot].dtype) for slot in plan.tensors if slot < len(values)}


def _gradients(ctx: Any, grads: Sequence[torch.Tensor | None]) -> dict[int, torch.Tensor]:
    plan, first = ctx.derivative or derivative(*ctx.problem), ctx.problem[1].operands + len(grads)
    slots = {first + place: grad for place, grad in enumerate(grads) if grad is not None}
    if len(slots) < len(grads):
        expression, pattern, wanted = ctx.problem
        plan = partial_derivative(expression, pattern, wanted, tuple(slot - first for slot in slots), plan.from_results)
    if plan.expression is not None:
        device = next(iter(slots.values())).device
        slots.update(zip(ctx.saved_slots, ctx.saved_tensors, strict=True))
        for slot in plan.shape_only.difference(slots):
            shape, dtype = ctx.forms[slot]
            slots[slot] = torch.empty((), dtype=dtype, device=device).expand(shape)
        passed = tuple([ctx.numbers[slot] for slot in plan.numbers]) or None
        results = fused(plan.expression.text, passed, *[slots[slot] for slot in plan.tensors])
        slots.update(enumerate(results, first + len(grads)))
    return {operand: slots[slot] for operand, slot in plan.gradients.items()}


class Fused(Generated):
    """Any expression of the generator, given as text. Its operands are the tensors, then the numbers."""

    schema = "fused(str expression, Scalar[]? numbers, Tensor[] tensors) -> Tensor[]"
    first_operand = 2
    several_results = True

    @classmethod
    def unpack(cls, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        return parse(args[0]), args[2:] + tuple(args[1] or ())


fused = register(Fused)


def as_number(op: str, value: Any, operands: Sequence[Any]) -> Any:
    """`value` as a Python number that fits a kernel's argument."""
    if type(value) not in _NUMBER_TYPES:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{op}: an operand must be a tensor or a real number, got {type(value).__name__}")
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value) is not int or -(2**63) <= value < 2**63:
        return value
    dtypes = [operand.dtype for operand in operands if isinstance(operand, torch.Tensor)]
    if torch.uint64 in dtypes and 0 < value < 2**64:
        return value - 2**64  # the same bits
    if any(dtype.is_floating_point for dtype in dtypes):
        return float(value)
    raise OverflowError(f"{op}: the integer {value} does not fit in 64 bits")


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> torch.Tensor:
    """A seed for Philox that stays on the device, since an op cannot take a generator."""
    if generator is None:
        return torch.randint(-(2**63), 2**63 - 1, (), dtype=torch.int64, device=device)
    return torch.randint(-(2**63), 2**63 - 1, (), dtype=torch.int64, device=device, generator=generator)


def require_number(op: str, name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        raise TypeError(f"{op}: {name} must be a number, got a tensor")
    return value


class Named(Generated):
    """An op that is one formula of a fixed number of operands.

    An operand that is None takes the next of `numbers`, and the numbers left over are further operands.
    """

    formula: ClassVar[Formula]
    arity: ClassVar[int]

    @classmethod
    def unpack(cls, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        tensors = args[: cls.arity]
        if len(args) == cls.arity or not args[-1]:
            return cls.formula, tensors
        rest = iter(args[-1])
        return cls.formula, (*[next(rest) if tensor is None else tensor for tensor in tensors], *rest)


class Variadic(Generated):
    """A formula of any number of operands, whose order does not matter."""

    formula: ClassVar[Formula]
    first_operand = 1

    @classmethod
    def unpack(cls, args: tuple[Any, ...]) -> tuple[Any, Sequence[Any]]:
        return cls.formula, args[1:] + tuple(args[0] or ())


def define(
    name: str, operands: str, function: Callable[..., Value], base: type[Named] = Named, saves_input: bool = True
) -> tuple[type[Operator], Callable[..., torch.Tensor]]:
    """Make `torch.ops.tritonops.<name>` of a function of values. `operands` is a list of names, or "*inputs".

    Returns its autograd.Function, and a function that calls it on any mix of tensors and numbers. With
    `inplace=True`, that copies the input first if the backward `saves_input`.
    """
    names, is_variadic = operands.split(), operands.startswith("*")
    fixed = "".join(f"Tensor? {operand}, " for operand in names) + "Scalar[]? numbers=None"
    schema = f"{name}({f'Scalar[]? numbers, Tensor[] {operands[1:]}' if is_variadic else fixed}) -> Tensor"
    members = {"schema": schema, "formula": Formula(name, function), "arity": len(names)}
    members |= {"__doc__": f"`torch.ops.tritonops.{schema}`", "__module__": "tritonops.autograd"}
    definition = type(name.title().replace("_", ""), (Variadic if is_variadic else base,), members)
    call, arity = register(definition), len(names)

    def apply(*values: Any, out: torch.Tensor | None = None, inplace: bool = False) -> Any:
        tensors: list[Any] = []
        scalars = []
        for value in values:
            if isinstance(value, torch.Tensor):
                tensors.append(value)
            elif isinstance(value, Value):  # inside a function that `fuse` traces
                if inplace or out is not None:
                    raise FusionError(f"fuse: cannot fuse {name} with out= or inplace=True")
                return function(*values)
            else:
                tensors.append(None)
                scalars.append(value)
        if len(scalars) == len(values):
            if name not in _OF_NUMBERS_TOO:
                raise TypeError(f"{name}: at least one operand must be a tensor")
            return apply(torch.tensor(as_number(name, values[0], ())), *values[1:], out=out)
        if is_onnx_export():
            count = len(values) if is_variadic else arity
            return exporting.elementwise(name, values[:count], values[count:], out, inplace)
        passed = tuple([as_number(name, value, values) for value in scalars]) if scalars else None
        if is_variadic:
            args = (passed, *[tensor for tensor in tensors if tensor is not None])
        else:
            args = (*tensors[:arity], passed)
        if inplace:
            return in_place(name, definition, call, args, saves_input)
        return call(*args) if out is None else into(name, definition, call, args, out)

    return definition, apply
