"""Which of a file's tensors the module holds, under which keys, and which of them it trains."""

from __future__ import annotations

import keyword
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.parsing import ParsedModel, constants
from tritonops.onnx_import.files.provenance import Notes
from tritonops.onnx_import.files.roles import Role, Use, float_role, uses
from tritonops.onnx_import.limits import MAX_FOLDED_ELEMENTS
from tritonops.onnx_import.tensors import FLOATS, STORAGE_DTYPES

_MAX_KEY_DEPTH = 32

Path = tuple[str, ...]  # the parts of a key


class Weight(NamedTuple):
    """A tensor of the ONNX file and what the importer made of it, as :func:`list_weights` lists it.

    Attributes:
        name: Its name in the file.
        key: Its key in `state_dict()`. That is `None` for an unused tensor, and for a small constant, which is part of
            the code.
        shape: Its shape in the file.
        role: What the graph uses it as: `"weight"`, `"statistic"`, `"mask"`, `"scalar"`, `"setting"`, `"not float"` or
            `"unused"`.
        trainable: Whether it was loaded as a Parameter.
    """

    name: str  # in the file
    key: str | None  # in `state_dict()`; None for a small constant, which is part of the code, and for an unused one
    shape: tuple[int, ...]
    role: Role
    trainable: bool


class Held(NamedTuple):
    """A parameter or buffer of the module, and the tensor of the file that it started as.

    A running statistic that the file shares with something else is held as a copy, so that training changes nothing
    but it. `copied_for` then lists its readers, as (first output of the batch norm, input).
    """

    key: str
    ordinal: int
    copied_for: tuple[tuple[str, int], ...] = ()


class Choice(NamedTuple):
    weights: list[Weight]
    held: list[Held]
    tensors: list[torch.Tensor]  # one for each of `held`; the trainable ones are Parameters


def choose_weights(
    model: ParsedModel, trainable: Mapping[str, bool], is_reserved: Callable[[str, int], bool]
) -> Choice:
    """`trainable` overrides the choice by name. `is_reserved` tells the parts of a key that torch cannot hold."""
    weights: list[Weight] = []
    entries: list[tuple[int, Held, torch.Tensor]] = []
    notes = Notes(model.graph)
    for ordinal, (tensor, values) in _stored_values(model).items():
        name, kind, shape = values[0].name or "", tensor.raw.data_type, tuple(tensor.raw.dims)
        readers = [use for value in values for use in uses(value)]
        if kind not in STORAGE_DTYPES or not readers:
            weights.append(Weight(name, None, shape, "not float" if readers else "unused", False))
            continue
        data = model.values(tensor)
        role = float_role(name, values, data, notes.provenance(values[0])) if kind in FLOATS else "not float"
        trained = trainable.get(name, role == "weight") and kind in FLOATS
        if trained or role in ("weight", "statistic") or data.numel() > MAX_FOLDED_ELEMENTS:
            entries.append((len(weights), Held(name, ordinal), torch.nn.Parameter(data) if trained else data))
        weights.append(Weight(name, None, shape, role, trained))
        for group in _statistics_to_copy(readers, trained):
            slots = tuple((use.node.outputs[0].name or "", use.slot) for use in group if use.node and use.node.outputs)
            copy_name = group[0].value.name or ""
            entries.append((len(weights), Held(copy_name, ordinal, slots), data.clone()))
            weights.append(Weight(copy_name, None, shape, "statistic", False))
    _check_overrides(trainable, weights)
    keys = _keys([held.key for _, held, _ in entries], is_reserved)
    for (index, _, _), key in zip(entries, keys, strict=True):
        weights[index] = weights[index]._replace(key=key)
    held = [held._replace(key=key) for (_, held, _), key in zip(entries, keys, strict=True)]
    return Choice(weights, held, [tensor for _, _, tensor in entries])


def _stored_values(model: ParsedModel) -> dict[int, tuple[ir.TensorProtocol, list[ir.Value]]]:
    """By ordinal, each initializer or Constant and its values: one, or one for each call of its function."""
    found: dict[int, tuple[ir.TensorProtocol, list[ir.Value]]] = {}
    for tensor, value in constants(model.graph):
        if (ordinal := model.ordinal(tensor)) is not None:
            found.setdefault(ordinal, (tensor, []))[1].append(value)
    return found


def _statistics_to_copy(readers: Sequence[Use], trained: bool) -> list[list[Use]]:
    """Exporters merge tensors that happen to be equal, such as a new batch norm's scale and variance."""
    groups: dict[tuple[ir.Value, int], list[Use]] = {}
    for use in readers:
        if use.is_statistic:
            groups.setdefault((use.value, use.slot), []).append(use)
    ordered = sorted(groups.values(), key=lambda group: not group[0].value.is_initializer())
    return ordered if trained or not all(use.is_statistic for use in readers) else ordered[1:]


def _check_overrides(trainable: Mapping[str, bool], weights: Sequence[Weight]) -> None:
    names = {weight.name for weight in weights}
    trained = {weight.name for weight in weights if weight.trainable}
    for name, wanted in trainable.items():
        if name not in names:
            raise OnnxError(f"trainable names {name!r}, which is no initializer or Constant of the model")
        if wanted and name not in trained:
            raise OnnxError(f"{name!r} cannot be trained: it is not a float tensor that the graph uses")


def key_path(name: str, is_reserved: Callable[[str, int], bool]) -> Path:
    """The parts of a name, changed where torch cannot hold them."""
    # torch.export writes keys into code as they are, so they must be safe there, bare or between double quotes.
    name = "".join(c if c.isprintable() and c not in '"\\' else "_" for c in unicodedata.normalize("NFKC", name))
    parts = name.split(".") if name.count(".") < _MAX_KEY_DEPTH else [name.replace(".", "_")]
    return tuple(
        part + "_" if not part or keyword.iskeyword(part) or is_reserved(part, depth) else part
        for depth, part in enumerate(parts)
    )


def _keys(names: Sequence[str], is_reserved: Callable[[str, int], bool]) -> list[str]:
    """Each name as it is if torch can hold it, and otherwise with underscores added until it can."""
    paths = [key_path(name, is_reserved) for name in names]
    taken = {parts[:depth] for parts in paths for depth in range(1, len(parts))}
    # Names that need no change choose first.
    for index in sorted(range(len(names)), key=lambda i: ".".join(paths[i]) != names[i] or paths[i] in taken):
        while paths[index] in taken:
            paths[index] = (*paths[index][:-1], paths[index][-1] + "_")
        taken.add(paths[index])
    return [".".join(parts) for parts in paths]
