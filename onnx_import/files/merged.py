"""Finds the readers of a stored tensor that had tensors of their own, until an exporter merged the equal ones."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch

from tritonops.onnx_import.files.parsing import ParsedModel, node_label
from tritonops.onnx_import.files.provenance import Notes, scope_of
from tritonops.onnx_import.files.roles import GEMMS, NORMS, Role, Use, float_role, product_before


class Part(NamedTuple):
    """Readers that get a copy of the tensor, and the name and role of that copy."""

    name: str
    readers: list[Use]
    role: Role


def statistics_to_part(readers: Sequence[Use], trained: bool) -> list[Part]:
    """Return the running statistics among the readers, such as a new variance that was merged with a scale."""
    groups: dict[tuple[ir.Value, int], list[Use]] = {}
    for use in readers:
        if use.is_statistic:
            groups.setdefault((use.value, use.slot), []).append(use)
    ordered = sorted(groups.values(), key=lambda group: not group[0].value.is_initializer())
    parts = [Part(group[0].value.name or "", group, "statistic") for group in ordered]
    return parts if trained or not all(use.is_statistic for use in readers) else parts[1:]


def weights_to_part(
    model: ParsedModel, notes: Notes, stored: ir.Value, tensor: torch.Tensor, readers: Sequence[Use]
) -> list[Part]:
    """Return the layers but one that share a weight which is still filled with one number.

    Any other shared weight is tied.
    """
    readers = [use for use in readers if not use.is_statistic]
    if len(readers) < 2 or not tensor.numel() or tensor.min() != tensor.max():
        return []
    if not all(use.node and model.is_in_the_file(use.node) for use in readers):
        return []
    is_fresh = tensor.max().item() in (0, 1) and all(map(_is_gain_or_bias, readers))
    parts: dict[Hashable, Part] = {}
    for use in readers:
        assert use.node is not None
        scope, slot = ".".join(scope_of(use.node)), "bias" if tensor.max() == 0 else "weight"
        role: Role = "weight"
        if use.value is not stored:  # the TorchScript exporter leaves each name on an Identity
            owner: Hashable = use.value
            name = use.value.name or ""
            role = float_role(name, [use.value], tensor, "unknown")
        elif notes and scope:
            owner, name = scope, notes.parameter_in(scope, slot) or f"{scope}.{slot}"
            role = "weight" if notes.parameter_in(scope, slot) else "setting"
        elif is_fresh and model.producer != "pytorch":
            owner, name = _owner(use), f"{node_label(use.node)}/{slot}".replace(".", "_")
        else:
            owner, name = stored, stored.name or ""
        parts.setdefault(owner, Part(name, [], role)).readers.append(use)
    # The part that has the tensor's name keeps the tensor.
    return sorted(parts.values(), key=lambda p: (p.name != stored.name, p.readers[0].value is not stored))[1:]


def _is_gain_or_bias(use: Use) -> bool:
    return use.at(NORMS, (1, 2)) or use.at(GEMMS, (2,)) or product_before(use) is not None


def _owner(use: Use) -> Hashable:
    """Identify the layer that a use belongs to, by a product's weight or a batch norm's mean."""
    node = product_before(use) or use.node
    assert node is not None
    return node.inputs[1] if node.op_type in GEMMS else tuple(node.inputs[3:]) or node
