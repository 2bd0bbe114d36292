"""Which of a file's tensors the module holds, under which keys, and which of them it trains."""

from __future__ import annotations

import contextlib
import keyword
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
import torch

from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.fixed import Flow, is_basis
from tritonops.onnx_import.files.merged import statistics_to_part, weights_to_part
from tritonops.onnx_import.files.parsing import ParsedModel, constants
from tritonops.onnx_import.files.provenance import Notes
from tritonops.onnx_import.files.roles import Role, float_role, uses
from tritonops.onnx_import.limits import MAX_FOLDED_ELEMENTS
from tritonops.onnx_import.quantized import Quantization, quantization_of
from tritonops.onnx_import.tensors import FLOATS, HALVES, INTEGERS, NARROW_RANGES, STORAGE_DTYPES

_MAX_KEY_DEPTH = 32
_HELD_ROLES = ("weight", "statistic", "fixed")

Path = tuple[str, ...]  # the parts of a key
_Stored = dict[int, tuple[ir.TensorProtocol, list[ir.Value]]]
_Floats = dict[int, tuple[torch.Tensor, Quantization | None]]


class Weight(NamedTuple):
    """A tensor of the ONNX file and what the importer made of it, as :func:`list_weights` lists it.

    Attributes:
        name: Its name in the file.
        key: Its key in `state_dict()`. That is `None` for an unused tensor, and for a small constant, which is part of
            the code.
        shape: Its shape in the file.
        role: What the graph uses it as: `"weight"`, `"statistic"`, `"fixed"`, `"mask"`, `"scalar"`, `"setting"`,
            `"not float"` or `"unused"`.
        trainable: Whether it was loaded as a Parameter.
    """

    name: str  # in the file
    key: str | None  # in `state_dict()`; None for a small constant, which is part of the code, and for an unused one
    shape: tuple[int, ...]
    role: Role
    trainable: bool


class Held(NamedTuple):
    """A parameter or buffer of the module, and the tensor of the file that it started as.

    A statistic or a weight that an exporter has merged with an equal tensor is held as a copy, so that training changes
    nothing but it. `copied_for` then lists its readers, as (first output of the node, input).
    """

    key: str
    ordinal: int
    copied_for: tuple[tuple[str, int], ...] = ()
    role: Role | None = None  # None in the pickles of version 0.1, whose layers must be found as they were then
    is_widened: bool = False  # held as float32, where the file has half precision
    quantization: Quantization | None = None  # held as floats, where the file has integers


class Choice(NamedTuple):
    weights: list[Weight]
    held: list[Held]
    tensors: list[torch.Tensor]  # one for each of `held`; the trainable ones are Parameters


def choose_weights(
    model: ParsedModel, trainable: Mapping[str, bool], is_reserved: Callable[[str, int], bool]
) -> Choice:
    """Choose the tensors that the module holds and trains.

    `trainable` overrides the choice by name. `is_reserved` tells the parts of a key that torch cannot hold.
    """
    weights: list[Weight] = []
    entries: list[tuple[int, Held, torch.Tensor]] = []
    notes, stored = Notes(model.graph), _stored_values(model)
    floats = _float_values(model, stored, trainable)
    roles = _roles(model, notes, stored, floats)

    def add(name: str, held: Held, data: torch.Tensor | None, trained: bool) -> None:
        proto = model.protos[held.ordinal]
        if data is not None:
            # In half precision Adam gives NaN, small updates are lost, and a variance overflows.
            held = held._replace(is_widened=proto.data_type in HALVES and (trained or held.role in _HELD_ROLES))
            entries.append((len(weights), held, torch.nn.Parameter(data) if trained else data))
        weights.append(Weight(name, None, tuple(proto.dims), held.role or "unused", trained))

    for ordinal, (tensor, values) in stored.items():
        name, role = values[0].name or "", roles.get(ordinal, "not float")
        readers = [use for value in values for use in uses(value)]
        if tensor.raw.data_type not in STORAGE_DTYPES or not readers:
            add(name, Held(name, ordinal, role=role if readers else "unused"), None, False)
            continue
        data, quantization = floats.pop(ordinal, (None, None))
        trained = trainable.get(name, role == "weight") and data is not None
        if data is None or (quantization and not trained):
            data, quantization, role = model.values(tensor), None, "not float"
        is_held = trained or role in _HELD_ROLES or data.numel() > MAX_FOLDED_ELEMENTS
        add(name, Held(name, ordinal, role=role, quantization=quantization), data if is_held else None, trained)
        parts = statistics_to_part(readers, trained)
        if role == "weight" and not quantization and len(values) == 1:
            parts += weights_to_part(model, notes, values[0], data, readers)
        for copy_name, group, copy_role in parts:
            slots = tuple((use.node.outputs[0].name or "", use.slot) for use in group if use.node and use.node.outputs)
            is_trained = copy_role == "weight" and trainable.get(copy_name, trained)
            add(copy_name, Held(copy_name, ordinal, slots, copy_role), data.clone(), is_trained)
    _check_overrides(trainable, weights)
    keys = _keys([held.key for _, held, _ in entries], is_reserved)
    for (index, _, _), key in zip(entries, keys, strict=True):
        weights[index] = weights[index]._replace(key=key)
    held = [held._replace(key=key) for (_, held, _), key in zip(entries, keys, strict=True)]
    return Choice(weights, held, [tensor for _, _, tensor in entries])


def _stored_values(model: ParsedModel) -> _Stored:
    """Map each ordinal to its initializer or Constant and its values: one, or one for each call of its function."""
    found: _Stored = {}
    for tensor, value in constants(model.graph):
        if (ordinal := model.ordinal(tensor)) is not None:
            found.setdefault(ordinal, (tensor, []))[1].append(value)
    return found


def _float_values(model: ParsedModel, stored: _Stored, trainable: Mapping[str, bool]) -> _Floats:
    """Map ordinals to the values of the float tensors, and of the integer ones that stand for floats."""
    steady = {value: n for n, (_, values) in stored.items() for value in values if not trainable.get(value.name or "")}
    for value, ordinal in list(steady.items()):
        steady |= {use.value: ordinal for use in uses(value)}
    floats: _Floats = {}

    def values_at(ordinal: int) -> torch.Tensor:
        return model.values(stored[ordinal][0])

    for ordinal, (tensor, values) in stored.items():
        kind, readers = tensor.raw.data_type, [use for value in values for use in uses(value)]
        if kind in FLOATS and readers:
            floats[ordinal] = model.values(tensor), None
        elif (kind in INTEGERS or kind in NARROW_RANGES) and (quantization := quantization_of(readers, steady)):
            with contextlib.suppress(RuntimeError, IndexError, TypeError):  # the node says what is wrong with it
                scale = values_at(quantization.scale).float()
                data = quantization.to_floats(levels := model.values(tensor), values_at)
                if scale.all() and data.isfinite().all() and data.shape == tuple(tensor.raw.dims):
                    floats[ordinal] = data, quantization.keeping(levels, values_at, kind)
    return floats


def _roles(model: ParsedModel, notes: Notes, stored: _Stored, floats: _Floats) -> dict[int, Role]:
    roles: dict[int, Role] = {}
    unsure = {}
    for ordinal, (data, quantization) in floats.items():
        values = stored[ordinal][1]
        name = (values[0].name or "").removesuffix("_quantized" if quantization else "")
        roles[ordinal] = float_role(name, values, data, provenance := notes.provenance(values[0]))
        if roles[ordinal] == "weight" and provenance == "unknown":
            unsure[ordinal] = name, values, data
    bases = [value for each in unsure.values() if is_basis(*each) for value in each[1]]
    tables = [value for _, values, data in unsure.values() if data.squeeze().ndim > 1 for value in values]
    flow = Flow(model.graph, bases, tables)
    return roles | {ordinal: flow.role(*each) for ordinal, each in unsure.items()}


def _check_overrides(trainable: Mapping[str, bool], weights: Sequence[Weight]) -> None:
    names = {weight.name for weight in weights}
    trained = {weight.name for weight in weights if weight.trainable}
    for name, wanted in trainable.items():
        if name not in names:
            raise OnnxError(f"trainable names {name!r}, which is no initializer or Constant of the model")
        if wanted and name not in trained:
            raise OnnxError(f"{name!r} cannot be trained: it is not a float tensor or a quantized weight that is used")


def key_path(name: str, is_reserved: Callable[[str, int], bool]) -> Path:
    """Return the parts of a name, changed where torch cannot hold them."""
    # torch.export writes keys into code as they are, so they must be safe there, bare or between double quotes.
    name = "".join(c if c.isprintable() and c not in '"\\' else "_" for c in unicodedata.normalize("NFKC", name))
    parts = name.split(".") if name.count(".") < _MAX_KEY_DEPTH else [name.replace(".", "_")]
    return tuple(
        part + "_" if not part or keyword.iskeyword(part) or is_reserved(part, depth) else part
        for depth, part in enumerate(parts)
    )


def _keys(names: Sequence[str], is_reserved: Callable[[str, int], bool]) -> list[str]:
    """Make a key of each name, adding underscores until torch can hold it."""
    paths = [key_path(name, is_reserved) for name in names]
    taken = {parts[:depth] for parts in paths for depth in range(1, len(parts))}
    # Names that need no change choose first.
    for index in sorted(range(len(names)), key=lambda i: ".".join(paths[i]) != names[i] or paths[i] in taken):
        while paths[index] in taken:
            paths[index] = (*paths[index][:-1], paths[index][-1] + "_")
        taken.add(paths[index])
    return [".".join(parts) for parts in paths]
