"""MONAI's MetaTensor, which must reach the fused kernels and come back with its metadata."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from tritonops._torch import pytree
from tritonops._torch.compiler import TensorVariable, VariableTracker
from tritonops.autograd.common.operator import as_plain
from tritonops.fusion.blind_spots import Watch, lasting_changes
from tritonops.fusion.capturing import Call, Watching
from tritonops.fusion.graph.nodes import example, name_of


def meta_tensor_in(call: Call) -> Any:
    """The call's one argument that is a MetaTensor, or None.

    Dynamo cannot trace that class. But all it does is to copy its metadata from an op's argument to the results, so a
    whole graph can be that op.
    """
    if (kind := getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", None)) is None:
        return None
    found = [value for value in (*call[1], *call[2].values()) if type(value) is kind]
    return found[0] if len(found) == 1 else None


def as_one_op(run: Callable[[Call, Watching], Any], call: Call, given: Any) -> Any:
    """`run` the call on a plain view of the MetaTensor `given`, and give the results its metadata."""
    plain = as_plain(given)

    def wrapped(result: torch.Tensor) -> Any:
        return given if result is plain else given.__torch_function__(lambda _: result, (type(given),), (given,))

    args = tuple(plain if value is given else value for value in call[1])
    kwargs = {name: plain if value is given else value for name, value in call[2].items()}
    results = run((call[0], args, kwargs), lambda code: _MetadataWatch(code, given, plain))
    return pytree.tree_map_only(torch.Tensor, wrapped, results)


class _MetadataWatch(Watch):
    """Stops the capture of a forward that could tell the plain view from the MetaTensor."""

    def __init__(self, code: Any, given: Any, plain: torch.Tensor) -> None:
        super().__init__(code)
        self._kinds = set(type(given).__mro__) - set(torch.Tensor.__mro__)
        self._attributes, self._input = set(dir(given)) - set(dir(plain)), id(plain)

    def _look_at(self, tx: Any, instruction: Any, variable: Any, value: Any) -> None:
        asks_for_type = value is torch.Tensor and (instruction.opname == "CALL" or instruction.argval == "__class__")
        is_named = isinstance(value, str) and value in self._attributes
        if asks_for_type or is_named or (isinstance(value, type) and value in self._kinds):
            self._refuse(tx, "it reads a MetaTensor's metadata")
        super()._look_at(tx, instruction, variable, value)

    def _finish(self, tx: Any) -> None:
        derived: set[Any] = set()
        for node in tx.output.graph.nodes:
            is_input = id(getattr(node.meta.get("grapharg"), "example", None)) == self._input
            if is_input or (not derived.isdisjoint(node.all_input_nodes) and _holds_tensors(node)):
                derived.add(node)
        results: list[Any] = []
        VariableTracker.visit(results.append, tx.stack[-1].realize())
        nodes = {each.as_proxy().node for each in results if isinstance(each, TensorVariable)}
        is_plain_result = issubclass(tx.stack[-1].python_type(), (torch.Tensor, tuple, list, dict))
        if lasting_changes(tx) or not is_plain_result or not nodes <= derived or any(map(_takes_samples, derived)):
            self._refuse(tx, "its results would not all get the metadata of its MetaTensor")
        super()._finish(tx)


def _holds_tensors(node: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(node.meta.get("example_value")))


def _takes_samples(node: Any) -> bool:
    """Whether it may index the batch, which selects from the metadata too."""
    if node.target is not operator.getitem or example(node.args[0]) is None:
        return name_of(node) == "unbind"
    index = node.args[1][0] if isinstance(node.args[1], tuple) and node.args[1] else node.args[1]
    return index not in (slice(None), Ellipsis, None)
