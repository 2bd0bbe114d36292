"""Python that Dynamo refuses, though a graph that eager autograd runs can hold it.

Each kind is taught to Dynamo only while it traces for us, so that the user's own `torch.compile` stays as it is.
"""

from __future__ import annotations

from typing import Any

import torch

from tritonops._torch.compiler import TensorVariable, variables


def check_class_in_python(tx: Any, callees: list[Any], kind: Any) -> None:
    """Before a call with two arguments, let `isinstance` stand for `torch.jit.isinstance` of a plain class."""
    for place, callee in enumerate(callees, -4):
        if callee is torch.jit.isinstance and _is_plain_class(kind):
            tx.stack[place] = variables.BuiltinVariable(isinstance)


def _is_plain_class(kind: Any) -> bool:
    return isinstance(kind, type) and kind not in (list, tuple, dict)  # for which TorchScript wants the items' types


def make_leaf(tx: Any, instruction: Any) -> bool:
    """Take the instruction, if it is `x.requires_grad = True` of a tensor that the forward has just made.

    Many models in transformers start so, for the sake of checkpoints. Returns whether it was taken.
    """
    if (instruction.opname, instruction.argval) != ("STORE_ATTR", "requires_grad"):
        return False
    flag, tensor = (each.realize() for each in tx.stack[-2:])
    if type(tensor) is not TensorVariable or tensor.source or not flag.is_python_constant():
        return False
    node = tensor.as_proxy().node
    like = node.meta["example_value"]
    is_known = node.users or any(like is source.meta.get("example_value") for source in node.all_input_nodes)
    if is_known or flag.as_python_constant() is not True or like.requires_grad or not like.is_floating_point():
        return False
    tensor.proxy = tx.output.create_proxy("call_method", "requires_grad_", (tensor.as_proxy(),), {})
    tensor.proxy.node.meta["example_value"], tensor.requires_grad = like.requires_grad_(), True
    del tx.stack[-2:]
    tx.instruction_pointer += 1
    return True
