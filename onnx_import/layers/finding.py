"""Finds the nodes that own weights, and gives each a place among the module's submodules."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx import TensorProto

from tritonops.onnx_import import registry
from tritonops.onnx_import.files.parsing import ParsedModel, constants, node_label
from tritonops.onnx_import.layers.channels import Place, axes_of, input_channels, moved
from tritonops.onnx_import.tensors import FLOATS
from tritonops.onnx_import.weights import Held, Path, key_path

SLOTS = ("weight", "bias", "running_mean", "running_var")
SETTINGS = ("stride", "padding", "dilation", "groups", "transposed", "eps", "momentum", "affine")
_PLAIN = ("INT", "INTS", "FLOAT", "STRING")


class Call(NamedTuple):
    """One use of a layer. It starts at input `slot` of `first`, and ends at `last`: that node, or its bias's Add."""

    first: ir.Node
    slot: int
    last: ir.Node
    last_slot: int = 0  # at which the Add gets the product
    shaping: tuple[ir.Node, ...] = ()  # the nodes that reshape, expand or cast the bias for the Add


class LayerSpec(NamedTuple):
    key: str  # for `get_submodule`
    op_type: str
    tensors: dict[str, int]  # for each of `SLOTS` that it has, the index among the held tensors
    settings: dict[str, Any]  # the node's attributes; for a MatMul or Gemm, also how the weight lies
    calls: list[Call]
    shared: frozenset[int]  # those of its tensors that other nodes read too
    is_named_by_node: bool = False

    @property
    def has_separate_bias(self) -> bool:
        return any(call.first is not call.last for call in self.calls)

    @property
    def flat_bias(self) -> int | None:
        """The index of a convolution's separate bias. It is held as a vector, whatever shape the file's Add needs."""
        return self.tensors["bias"] if self.has_separate_bias and "Conv" in self.op_type else None


class _Source(NamedTuple):
    """A held tensor as a node reads it."""

    index: int  # type: ignore[assignment]
    name: str
    transposed: bool = False


class _Weights:
    """Which values of a graph are held tensors, looking through Identity and a matrix's Transpose."""

    def __init__(self, model: ParsedModel, held: Sequence[Held], version: int) -> None:
        self.shaping = ("Identity", "Reshape", "Unsqueeze", *("Expand", "Cast", "CastLike") * (version > 2))
        self.model, self.held, self.protos = model, held, [model.protos[entry.ordinal] for entry in held]
        sources = [(_Source(index, entry.key), entry) for index, entry in enumerate(held)]
        self.copies = {reader: source for source, entry in sources for reader in entry.copied_for}
        by_ordinal = {entry.ordinal: source for source, entry in sources if not entry.copied_for}
        self.stored = {value: tensor for tensor, value in constants(model.graph)}
        ordinals = {value: model.ordinal(tensor) for value, tensor in self.stored.items()}
        self.values: dict[Any, _Source] = {value: by_ordinal[n] for value, n in ordinals.items() if n in by_ordinal}
        self.readers: dict[int, set[ir.Node | None]] = collections.defaultdict(set)
        for node in model.graph.all_nodes():
            for slot in range(len(node.inputs)):
                if source := self.at(node, slot):
                    self._read(node, slot, source)
        for value, source in self.values.items():
            self.readers[source.index].update([None] * value.is_graph_output())

    def _read(self, node: ir.Node, slot: int, source: _Source) -> None:
        op_type = "" if node.domain or not node.outputs else node.op_type
        if op_type == "Identity":
            # Exporters merge equal weights, and leave the others' names on Identity nodes.
            name = node.outputs[0].name or ""
            self.values[node.outputs[0]] = source._replace(name=name) if name.endswith(SLOTS) else source
        elif op_type == "Transpose" and len(self.sizes(source)) == 2 and _attributes(node).get("perm") != (0, 1):
            self.values[node.outputs[0]] = source._replace(transposed=not source.transposed)
        elif op_type != "Shape" and (op_type, slot) != ("CastLike", 1):
            self.readers[source.index].add(node)

    def at(self, node: ir.Node, slot: int) -> _Source | None:
        copy = self.copies.get((node.outputs[0].name or "", slot)) if node.outputs else None
        return copy or (self.values.get(node.inputs[slot]) if slot < len(node.inputs) else None)

    def sizes(self, source: _Source) -> list[int]:
        return list(self.protos[source.index].dims)

    def held_type(self, source: _Source) -> int:
        return TensorProto.FLOAT if self.held[source.index].is_widened else self.protos[source.index].data_type

    def is_left_out(self, node: ir.Node, slot: int, fill: int) -> bool:
        """Whether an input is missing, or is the ones or zeros that exporters write in its place."""
        value = node.inputs[slot] if slot < len(node.inputs) else None
        while value is not None and value not in self.stored:
            source = value.producer()
            if source is None or source.op_type not in ("Expand", "Cast", "CastLike", "Identity"):
                return source is not None and _attributes(source) == {"value_float": fill}
            value = source.inputs[0]
        return value is None or (
            value not in self.values and bool((self.model.values(self.stored[value]) == fill).all())
        )


def _attributes(node: ir.Node) -> dict[str, Any]:
    """Return a node's attributes, less tensors and graphs, which no layer has."""
    values = {name: tuple(a.value) if isinstance(a.value, list) else a.value for name, a in node.attributes.items()}
    return {name: value for name, value in values.items() if node.attributes[name].type.name in _PLAIN}


class _Found(NamedTuple):
    call: Call
    sources: dict[str, _Source]
    settings: dict[str, Any]


def _inputs_as_slots(node: ir.Node, weights: _Weights) -> _Found | None:
    """Find the layer of an operator whose inputs are the data and then `SLOTS`."""
    sources = {}
    for position, slot in enumerate(SLOTS, 1):
        if source := weights.at(node, position):
            sources[slot] = source
        elif not weights.is_left_out(node, position, int(slot == "weight")):
            return None
    return _Found(Call(node, 0, node), sources, _attributes(node))


def _is_like(node: ir.Node, slot: int, weights: _Weights) -> bool:
    """Whether this use only gives a value's type or shape to another, as `bias.expand_as(y)` does."""
    is_shape = node.op_type == "Shape" and all((use.op_type, at) == ("Expand", 1) for use, at in node.outputs[0].uses())
    return "Expand" in weights.shaping and (is_shape or (node.op_type, slot) == ("CastLike", 1))


def _added_to(node: ir.Node, weights: _Weights, place: Place, width: int) -> tuple[ir.Node, int, Place] | None:
    """Find the Add that alone gets the node's result, in any layout, with its slot and the channels' place."""
    value = node.outputs[0]
    while len(found := [use for use in value.uses() if not _is_like(*use, weights)]) == 1:
        user, slot = found[0]
        if user.domain or user.graph is not node.graph or value.is_graph_output():
            break
        if user.op_type in ("Add", "Sum") and len(user.inputs) == 2:
            return user, slot, place
        # A bias for the last axis can only be added if a Reshape has kept that axis.
        is_kept = user.op_type == "Reshape" and (width == 1 or place.axis == -1)
        following = Place(-1, None) if is_kept else moved(user, place, weights.model.integers)
        if slot or following is None:
            break
        value, place = user.outputs[0], following
    return None


def _reshaped(node: ir.Node, slot: int, weights: _Weights) -> tuple[_Source, list[int], tuple[ir.Node, ...]] | None:
    """Return the held tensor at an input, the sizes that it arrives with, and the nodes that have given it those."""
    steps: list[ir.Node] = []
    while (source := weights.at(node, slot)) is None:
        value = node.inputs[slot]
        maker = None if value is None else value.producer()
        if value is None or maker is None or maker.op_type not in weights.shaping:
            return None
        if len(value.uses()) > 1 or value.is_graph_output():
            return None
        steps.append(node := maker)
        slot = 0
    if sum(step.op_type in ("Cast", "CastLike") for step in steps) > 1:  # a layer rounds only to its own type
        return None
    sizes, is_expanded = weights.sizes(source), False
    for step in reversed(steps):
        if step.op_type == "Cast" and step.attributes.get_int("to") not in FLOATS:
            return None
        if is_expanded and step.op_type in ("Reshape", "Unsqueeze"):
            return None
        if step.op_type == "Expand":
            is_expanded = True
        elif step.op_type == "Reshape":
            target = weights.model.integers(step.inputs[1]) or [0]
            sizes = [math.prod(sizes) if size == -1 else size for size in target]
        elif step.op_type == "Unsqueeze":
            axes = axes_of(step, weights.model.integers) or []
            sizes = list(np.expand_dims(np.broadcast_to(0, sizes), tuple(axes)).shape) if axes else [0]
    return source, sizes, tuple(steps)


def _with_separate_bias(found: _Found, weights: _Weights, place: Place, width: int) -> _Found:
    """Take in the Add of a bias, for a product that has none of its own."""
    node = found.call.first
    added = None if "bias" in found.sources else _added_to(node, weights, place, width)
    bias = added and _reshaped(added[0], 1 - added[1], weights)
    if not added or not bias:
        return found
    (add, slot, (axis, rank)), (source, sizes, shaping) = added, bias
    fits = math.prod(sizes) == width and len(sizes) <= (rank or len(sizes)) and not source.transposed
    if not fits or not sizes or (width > 1 and (len(sizes) < -axis or sizes[axis] != width)):
        return found
    if any(step.op_type == "Expand" for step in shaping):  # which must not make the sum larger than the product
        before, after = (weights.model.shapes.get(value.name) for value in (add.inputs[slot], add.outputs[0]))  # type: ignore[union-attr]
        if before is None or before != after:
            return found
    if "Conv" not in node.op_type and weights.sizes(source)[-1:] != [width]:
        return found
    is_matmuls = node.op_type == "MatMul" and add.inputs[slot] is node.outputs[0] and not shaping
    if weights.held[source.index].role != "weight" and not is_matmuls:
        return found
    return _Found(Call(node, 0, add, slot, shaping), found.sources | {"bias": source}, found.settings)


def _convolution(node: ir.Node, weights: _Weights) -> _Found | None:
    found = _inputs_as_slots(node, weights)
    if found is None or "weight" not in found.sources or len(weights.sizes(found.sources["weight"])) < 3:
        return None
    same = str(found.settings.get("auto_pad")).startswith("SAME")
    if found.settings.get("output_shape") or (same and any(found.settings.get("output_padding", ()))):
        return None
    sizes = weights.sizes(found.sources["weight"])
    width = sizes[0] if node.op_type == "Conv" else sizes[1] * found.settings.get("group", 1)
    return _with_separate_bias(found, weights, Place(1 - len(sizes), len(sizes)), width)


def _linear(node: ir.Node, weights: _Weights) -> _Found | None:
    found = _inputs_as_slots(node, weights)
    if found is None or "weight" not in found.sources or found.settings.pop("transA", 0):
        return None
    _, sources, settings = found
    settings["fan_in_fan_out"] = bool(settings.pop("transB", 0)) == sources["weight"].transposed
    rows, columns = weights.sizes(sources["weight"])
    width = columns if settings["fan_in_fan_out"] else rows
    if "bias" in sources:
        sizes = weights.sizes(sources["bias"])
        return found if sizes[-1:] == [width] and set(sizes[:-1]) <= {1} and not sources["bias"].transposed else None
    if node.op_type == "Gemm" and settings.get("beta", 1) != 1:  # by which the layer would scale a bias
        return found
    return _with_separate_bias(found, weights, Place(-1, 2 if node.op_type == "Gemm" else None), width)


def _norm(node: ir.Node, weights: _Weights) -> _Found | None:
    found = _inputs_as_slots(node, weights)
    if found is None or any(output.uses() or output.is_graph_output() for output in node.outputs[1:]):
        return None
    (sizes,) = {tuple(weights.sizes(source)) for source in found.sources.values()}
    if node.op_type == "BatchNormalization":
        flagged = found.settings.pop("training_mode", 0) or any(output.name for output in node.outputs[1:])
        found.settings["training"] = bool(flagged)
        is_per_channel = len(sizes) == 1 and found.settings.get("spatial", 1)
        return found if is_per_channel and {"running_mean", "running_var"} <= found.sources.keys() else None
    if node.op_type in ("LayerNormalization", "RMSNormalization"):  # their weights may also be broadcast
        axis, shape = found.settings.get("axis", -1), getattr(node.inputs[0], "shape", None)
        axes = -axis if axis < 0 else None if shape is None else len(shape) - axis
        return found if 1 not in sizes and len(sizes) == axes else None
    return found if node.op_type != "GroupNormalization" or weights.model.opsets[""] >= 21 else None


def _embedding(node: ir.Node, weights: _Weights) -> _Found | None:
    table = weights.at(node, 0)
    if table is None or table.transposed or len(weights.sizes(table)) != 2 or _attributes(node).get("axis", 0):
        return None
    return _Found(Call(node, 1, node), {"weight": table}, {})


_FINDERS: dict[str, Callable[[ir.Node, _Weights], _Found | None]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _convolution),
    **dict.fromkeys(("Gemm", "MatMul"), _linear),
    **{f"{name}Normalization": _norm for name in ("Batch", "Instance", "Group", "Layer", "RMS")},
    "Gather": _embedding,
}


def _find(node: ir.Node, weights: _Weights) -> _Found | None:
    handler = registry.find_handler("", node.op_type, weights.model.opsets.get("", 0))
    if node.domain or node.op_type not in _FINDERS or (handler and not handler.lowers):  # the user's own meaning
        return None
    with contextlib.suppress(ValueError, TypeError, LookupError):  # the builder says what is wrong with such a node
        if found := _FINDERS[node.op_type](node, weights):
            (element_type,) = {weights.held_type(source) for source in found.sources.values()}
            is_upright = "fan_in_fan_out" in found.settings or not any(s.transposed for s in found.sources.values())
            return found if element_type in FLOATS and is_upright else None
    return None


class _Places:
    """The paths that are taken by tensors, by layers, and by the folders above either."""

    def __init__(self, held: Sequence[Held], is_reserved: Callable[[str, int], bool]) -> None:
        self.is_reserved = is_reserved
        self.ends: set[Path] = set()
        self.contents: dict[Path, set[str]] = collections.defaultdict(set)
        self.repeats: collections.Counter[str] = collections.Counter()
        self.paths = [tuple(entry.key.split(".")) for entry in held]
        for path in self.paths:
            self._take(path)

    def _take(self, path: Path) -> None:
        self.ends.add(path)
        for depth in range(1, len(path)):
            self.contents[path[:depth]].add(path[depth])

    def _is_free(self, path: Path, own: Iterable[str] = ()) -> bool:
        blocked = any(path[: depth + 1] in self.ends for depth in range(len(path)))
        return bool(path) and not blocked and self.contents.get(path, set()) <= set(own)

    def choose(self, found: _Found) -> tuple[str, bool]:
        """Choose a layer's key, and say whether it is the node's name.

        A prefix of its weights that holds nothing else is preferred.
        """
        is_named_by_node = False
        for source in found.sources.values():
            path = () if source.name.startswith("/") else key_path(source.name, self.is_reserved)[:-1]
            homes = [(slot, self.paths[source.index]) for slot, source in found.sources.items()]
            own = [home[-1] for slot, home in homes if home[:-1] == path and _may_keep(slot, home[-1])]
            if self._is_free(path, own):
                break
        else:
            name, is_named_by_node = node_label(found.call.first), True
            path = key_path(name, self.is_reserved)
            while not self._is_free(path):
                self.repeats[name] += 1
                path = key_path(f"{name}_{self.repeats[name]}".replace(".", "_"), self.is_reserved)
        self._take(path)
        return ".".join(path), is_named_by_node


def _may_keep(slot: str, name: str) -> bool:
    """Whether a layer can hold the tensor for `slot` under `name`, without hiding an attribute of its own."""
    return name == slot or name not in (*SLOTS, *SETTINGS)


def find_layers(
    model: ParsedModel, held: Sequence[Held], is_reserved: Callable[[str, int], bool], version: int
) -> list[LayerSpec]:
    """Find the layers, in the order of the graph. Nodes that differ only in their data are calls of one layer.

    A pickled module must get those that its `version` found.
    """
    weights, places = _Weights(model, held, version), _Places(held, is_reserved)
    layers: dict[str, LayerSpec] = {}
    for node in model.graph.all_nodes():
        if found := _find(node, weights):
            identity = repr((node.op_type, found.sources, found.settings))
            if identity not in layers:
                tensors = {slot: source.index for slot, source in found.sources.items()}
                key, is_by_node = places.choose(found)
                layers[identity] = LayerSpec(key, node.op_type, tensors, found.settings, [], frozenset(), is_by_node)
            layers[identity].calls.append(found.call)
    specs = []
    for spec in layers.values():
        nodes = {node for call in spec.calls for node in (call.first, call.last, *call.shaping)}
        specs.append(
            spec._replace(shared=frozenset(i for i in spec.tensors.values() if not weights.readers[i] <= nodes))
        )
    return specs


def find_stems(model: ParsedModel, held: Sequence[Held], specs: Sequence[LayerSpec]) -> dict[str, tuple[str, int]]:
    """Map each input whose channels a convolution reads to that layer's key and the input's axis."""
    stems = {}
    for spec in (spec for spec in specs if spec.op_type == "Conv"):
        channels = model.protos[held[spec.tensors["weight"]].ordinal].dims[1] * spec.settings.get("group", 1)
        for call in spec.calls:
            if found := input_channels(call.first.inputs[0], channels, model.integers):
                stems[found[0]] = spec.key, found[1]
    return stems
