"""Operators whose results, kernels, reference and backward all come from an expression of the generator."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

import torch

from tritonops._torch import shares_memory
from tritonops.autograd.common import exporting
from tritonops.autograd.common.destinations import in_place, into
from tritonops.autograd.common.exporting import is_onnx_export
from tritonops.autograd.common.operator import Operator
from tritonops.autograd.common.records import Gradients, Names
from tritonops.codegen import plans
from tritonops.codegen.binding import Binding, bind, with_result_strides
from tritonops.codegen.builder import FusionError, Value
from tritonops.codegen.derivatives import derivative, partial_derivative
from tritonops.codegen.expression import parse
from tritonops.codegen.formula import Formula
from tritonops.kernels.arguments import Maybe
from tritonops.reference.expressions import evaluate
from tritonops.runtime import Target

_Numbers = Annotated[Any, "Scalar[]? {}"]
_NUMBER_TYPES = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
_OF_NUMBERS_TOO = ("add", "sub", "mul", "div", "trunc_divide", "floor_divide")  # as in PyTorch


class Generated(Operator):
    """An op that runs an expression. A subclass says how its fields hold the operands, of which tensors come first."""

    several_results: ClassVar[bool] = False
    takes_slice = True

    def program(self) -> tuple[Any, Sequence[Any]]:
        """Return the expression or formula, and its operands."""
        raise NotImplementedError

    def outputs(self) -> torch.Tensor:
        ((dtype, shape, strides, device),) = bind(*self.program()).results
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def kernels(self, target: Target, results: Any) -> None:
        program, operands = self.program()
        plans.run(bind(program, operands), target, operands, results if self.several_results else (results,))

    def kernels_into(self, target: Target, out: torch.Tensor) -> None:
        program, operands = self.program()
        plans.run(with_result_strides(bind(program, operands), out.stride()), target, operands, (out,))

    def reference(self) -> Any:
        program, operands = self.program()
        results = evaluate(bind(program, operands), operands)
        if not self.several_results:
            return results[0]
        shared = [any(shares_memory(a, b) for b in results[:place]) for place, a in enumerate(results)]
        return tuple(result.clone() if repeat else result for result, repeat in zip(results, shared, strict=True))

    def setup_context(self, ctx: Any, output: Any) -> None:
        program, operands = self.program()
        _save(ctx, bind(program, operands), operands, output if self.several_results else (output,))

    @classmethod
    def backward(cls, ctx: Any, needs: Names, *grads: Any) -> Gradients:
        return _gradients(ctx, cls.layout.tensor_names, grads)


def _save(ctx: Any, binding: Binding, operands: Sequence[Any], results: Sequence[torch.Tensor]) -> None:
    """Keep only what the wanted gradients read."""
    wanted = tuple([place for place, operand in enumerate(operands) if getattr(operand, "requires_grad", False)])
    ctx.problem = binding.expression, binding.pattern, wanted
    try:
        ctx.derivative = plan = derivative(*ctx.problem)
    except NotImplementedError:  # backward will say so, if it is ever called
        ctx.derivative = None
        return
    if plan.constant:  # such as (x > 0).float()
        ctx.mark_non_differentiable(*[results[place] for place in plan.constant])
    if len(results) > 1:
        ctx.set_materialize_grads(False)
    if plan.expression is not None:
        values = (*operands, *results)
        ctx.saved_slots = [slot for slot in plan.tensors if slot < len(values) and slot not in plan.shape_only]
        ctx.save_for_backward(*[values[slot] for slot in ctx.saved_slots])
        ctx.numbers = {slot: values[slot] for slot in plan.numbers}
        ctx.forms = {slot: (values[slot].shape, values[slot].dtype) for slot in plan.tensors if slot < len(values)}


def _gradients(ctx: Any, names: Names, grads: Sequence[Maybe]) -> Gradients:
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
        results = FusedOp(plan.expression.text, passed, tuple([slots[slot] for slot in plan.tensors])).run()
        slots.update(enumerate(results, first + len(grads)))
    return {names[operand] if names else operand: slots[slot] for operand, slot in plan.gradients.items()}


class FusedOp(Generated, name="fused"):
    """Any expression of the generator, given as text. Its operands are the tensors, then the numbers."""

    expression: str
    numbers: _Numbers
    tensors: tuple[torch.Tensor, ...]
    several_results = True

    def program(self) -> tuple[Any, Sequence[Any]]:
        return parse(self.expression), self.tensors + tuple(self.numbers or ())

    def outputs(self) -> tuple[torch.Tensor, ...]:  # type: ignore[override]
        forms = bind(*self.program()).results
        return tuple(
            [torch.empty_strided(shape, strides, dtype=dtype, device=on) for dtype, shape, strides, on in forms]
        )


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

    def program(self: Any) -> tuple[Any, Sequence[Any]]:
        tensors = self.layout.tensors(self)
        if not self.numbers:
            return self.formula, tensors
        rest = iter(self.numbers)
        return self.formula, (*[next(rest) if tensor is None else tensor for tensor in tensors], *rest)


@functools.cache
def _with_fields(base: type[Named], names: tuple[str, ...]) -> type:
    fields = {**dict.fromkeys(names, Maybe), "numbers": Annotated[Any, "Scalar[]? {}=None"]}
    return type(base.__name__, (base,), {"__annotations__": fields})


class Variadic(Generated):
    """A formula of any number of operands, whose order does not matter."""

    formula: ClassVar[Formula]
    numbers: _Numbers
    inputs: tuple[torch.Tensor, ...]

    def program(self) -> tuple[Any, Sequence[Any]]:
        return self.formula, self.inputs + tuple(self.numbers or ())


def define(
    name: str, operands: str, function: Callable[..., Value], base: Any = Named, saves_input: bool = True
) -> Callable[..., torch.Tensor]:
    """Make `torch.ops.tritonops.<name>` of a function of values. `operands` is a list of names, or "*inputs".

    Returns a function that calls it on any mix of tensors and numbers. With
    `inplace=True`, that copies the input first if the backward `saves_input`.
    """
    names, is_variadic = tuple(operands.split()), operands == "*inputs"
    members = {"formula": Formula(name, function), "__doc__": f"`torch.ops.tritonops.{name}`"}
    parent, arity = Variadic if is_variadic else _with_fields(base, names), len(names)
    definition: Any = type(name.title().replace("_", "") + "Op", (parent,), members, name=name)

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
            op = definition(passed, tuple([tensor for tensor in tensors if tensor is not None]))
        else:
            op = definition(*tensors[:arity], passed)
        if inplace:
            return in_place(name, op, saves_input)
        return op.run() if out is None else into(name, op, out)

    return apply
