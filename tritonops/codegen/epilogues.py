"""Writes an activation as the two Triton functions that the hand-written kernels call."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritonops.codegen.activations import ACTIVATIONS, Definition
from tritonops.codegen.builder import Builder, Value
from tritonops.codegen.expression import Expression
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
    lines, (result,) = _lines(forward)
    of_forward = _jit(definition.name, "z, parameters", [*lines, f"return {result}"])

    # A formula may be NaN at the zeros that stand outside a tensor, and would then spoil a sum.
    lines, results = _lines(builder.finish(gradients))
    results = results if definition.aten_backward else [f"tl.where(exists, {each}, 0)" for each in results]
    returned = f"return ({', '.join(results)},)"
    of_backward = _jit(f"{definition.name}_backward", "grad, z, parameters, exists", [*lines, returned])

    ops = [node.op for node in forward.nodes]
    is_long = len(ops) > _SHORT or any(
        ACTIVATIONS[op].is_long if op in ACTIVATIONS else op in (*LIBDEVICE, "pow") for op in ops
    )
    return ActivationFunction(
        definition.name, of_forward, of_backward, is_long, is_heavy=is_long and not definition.aten_backward
    )


def _lines(expression: Expression) -> tuple[list[str], list[str]]:
    """Return the statements that compute an expression of (grad, z, *parameters), and the names of its results."""
    lines: list[str] = []
    names: dict[int, str] = {}
    for index in expression.cone(expression.outputs):
        node = expression.nodes[index]
        args = [names[arg] for arg in node.reads]
        if node.op == "tensor":
            position = node.attribute
            code = ("grad", "z")[position] if position < 2 else f"parameters[{position - 2}].to(z.dtype)"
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
