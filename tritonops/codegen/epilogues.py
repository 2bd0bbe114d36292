"""Writes an activation as the two Triton functions that the hand-written kernels call."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from tritonops.codegen.activations import ACTIVATIONS, Definition
from tritonops.codegen.builder import Builder, Value
from tritonops.codegen.expression import Expression, dtype_name
from tritonops.codegen.plans import jit_function
from tritonops.codegen.primitives import LIBDEVICE
from tritonops.codegen.source import IMPORTS, node_code
from tritonops.kernels.arguments import Activation
from tritonops.kernels.common.activations import ActivationFunction, ActivationSpec, KernelActivation, NamedFunction

# The generator's usual code for these has a branch for each value, for which an epilogue has no registers.
_SHORT_FORMS = {"div": "{0} * (1 / {1})", "sin": "activations.sine({0}, False)", "cos": "activations.sine({0}, True)"}
_SHORT = 12  # the most nodes of a short formula


def for_kernels(activation: Activation) -> KernelActivation:
    """Return an op's activation as kernels take it."""
    name, slope, parameter = activation
    if parameter is None or name is None:
        return _of_a_number(name, slope)
    steps = (parameter.stride(0) if parameter.numel() > 1 else 0,)
    return KernelActivation(ActivationSpec(function_of(ACTIVATIONS[name]), steps), slope, (parameter,))


@functools.lru_cache(maxsize=256)
def _of_a_number(name: str | None, slope: float) -> KernelActivation:
    return KernelActivation(None if name is None else ActivationSpec(function_of(ACTIVATIONS[name])), slope)


@functools.cache
def function_of(definition: Definition) -> ActivationFunction:
    """Generate an activation's two functions."""
    builder = Builder(definition.name)
    grad, *inputs = (builder.tensor(position, torch.float64, 0) for position in range(2 + definition.parameters))
    forward = builder.finish([definition.value(*inputs)])
    gradients: list[Value] = definition.gradients(grad, *inputs)
    names = dict(enumerate(["grad", "z", *map(parameter, range(definition.parameters))]))
    of_backward = backward_function(builder.finish(gradients), names, 0 if definition.aten_backward else len(gradients))
    is_heavy = is_long(forward) and not definition.aten_backward
    return ActivationFunction(
        definition.name, forward_function(forward, names), of_backward, is_long(forward), is_heavy
    )


def parameter(place: int) -> str:
    """Return the code that reads one of a function's `parameters`."""
    return f"parameters[{place}].to(z.dtype)"


def is_long(expression: Expression) -> bool:
    """Whether it takes many instructions for each value."""
    ops = [node.op for node in expression.nodes]
    return len(ops) > _SHORT or any(
        ACTIVATIONS[op].is_long if op in ACTIVATIONS else op in (*LIBDEVICE, "pow") for op in ops
    )


def forward_function(
    expression: Expression, inputs: Mapping[int, str], stored: torch.dtype | None = None, twice: bool = False
) -> NamedFunction:
    """Write an expression as a function of (z, parameters). `inputs` has the code of each of its operands.

    If z is `stored` in some dtype, the function returns it too, and computes from the z that backward will read.
    With `twice` it returns its result again last, to be stored in a second dtype.
    """
    lines, (result,) = _lines(expression, inputs)
    rounding = [f"z = z.to(tl.{dtype_name(stored)}).to(z.dtype)"] if stored else []
    results = ", ".join([result, *["z"] * bool(stored), *[result] * twice])
    return _jit(expression.name, "z, parameters", [*rounding, *lines, f"return {results}"])


def backward_function(expression: Expression, inputs: Mapping[int, str], summed: int) -> NamedFunction:
    """Write an expression as a function of (grad, z, parameters, exists).

    A formula may be NaN at the zeros that stand outside a tensor, so its first `summed` results are cleared there.
    """
    lines, results = _lines(expression, inputs)
    results[:summed] = [f"tl.where(exists, {each}, 0)" for each in results[:summed]]
    returned = f"return ({', '.join(results)},)"
    return _jit(f"{expression.name}_backward", "grad, z, parameters, exists", [*lines, returned])


def _lines(expression: Expression, inputs: Mapping[int, str]) -> tuple[list[str], list[str]]:
    """Return the statements that compute an expression, and the names of its results."""
    lines: list[str] = []
    names: dict[int, str] = {}
    for index in expression.cone(expression.outputs):
        node = expression.nodes[index]
        args = [names[arg] for arg in node.reads]
        if node.op == "tensor":
            code = inputs[node.attribute]
        elif node.op in _SHORT_FORMS:
            code = _SHORT_FORMS[node.op].format(*args)
        else:  # It is traced in float64, which keeps its constants exact, and runs in the dtype of z.
            code = node_code(expression, node, args).replace("tl.float64", "z.dtype")
        names[index] = code if code.isidentifier() else f"v{index}"
        lines += [f"v{index} = {code}"] * (names[index] != code)
    return lines, [names[index] for index in expression.outputs]


def _jit(name: str, parameters: str, lines: list[str]) -> NamedFunction:
    """Make a jit function whose name ends in a hash of all that it calls.

    Triton's cache knows it only by its name, and would otherwise serve stale code.
    """

    def named(name: str) -> Any:
        body = "".join(f"    {line}\n" for line in lines)
        return jit_function(name, f"{IMPORTS}\n\n@triton.jit\ndef {name}({parameters}):\n{body}")[0]

    key = getattr(named(name), "cache_key", "")  # There is none under TRITON_INTERPRET.
    return NamedFunction.of(named(f"{name}_{key[:12]}"))
