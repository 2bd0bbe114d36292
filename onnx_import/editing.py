"""Brings the graph that a module was loaded from up to date with its layers and tensors."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnx
import torch
from onnx import TensorProto

from tritonops._torch import ConvBase
from tritonops.onnx_import.building.shape_update import Before, declare_sizes
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.files.cutting import add_initializer, drop_unused, keep_only
from tritonops.onnx_import.files.storage import FreshNames, graphs, mark_pending, standard_opset, stored_tensors
from tritonops.onnx_import.interface import Port
from tritonops.onnx_import.layers.finding import LayerSpec
from tritonops.onnx_import.layers.modules import LAYER_CLASSES, stamp_of
from tritonops.onnx_import.layers.writing import Writer
from tritonops.onnx_import.tensors import decode, element_count, from_numpy
from tritonops.onnx_import.weights import Held

if TYPE_CHECKING:
    from tritonops.onnx_import.module import OnnxModule


class _Edit:
    """A copy of the model's skeleton on its way to a file."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.tensors: list[torch.Tensor] = []  # the values of the pending protos, by their numbers

    def hold(self, proto: TensorProto, tensor: torch.Tensor) -> None:
        mark_pending(proto, len(self.tensors))
        proto.dims[:] = tensor.shape
        self.tensors.append(tensor)

    def find_names(self) -> None:
        self.fresh = FreshNames(self.model)
        self._stored: dict[str, str] = {}
        self._producers = collections.defaultdict(list)
        for graph in graphs(self.model):
            for node in graph.node:
                self._producers[next(iter(node.output), "")].append((graph, node))

    def producer(self, key: str, output: str | None) -> tuple[onnx.GraphProto, onnx.NodeProto]:
        if len(self._producers[output or ""]) != 1:
            raise OnnxError(f"{key!r} cannot be saved: it has changed, and its node lies in a function or is ambiguous")
        return self._producers[output or ""][0]

    def store(self, element_type: int, name: str, tensor: torch.Tensor) -> str:
        """Add an initializer, once for each `name`."""
        if name not in self._stored:
            self._stored[name] = unique = self.fresh(name)
            proto = TensorProto(name=unique, data_type=element_type, dims=tensor.shape)
            self.hold(add_initializer(self.model, self.model.graph, proto), tensor)
        return self._stored[name]


def current_port(module: OnnxModule, port: Port) -> Port:
    """Return the input with as many channels as the convolution that reads it takes now."""
    if port.name not in module._onnx_stems or port.shape is None:
        return port
    key, axis = module._onnx_stems[port.name]
    conv: Any = next((part for part in module.get_submodule(key).modules() if isinstance(part, ConvBase)), None)
    if conv is None or conv.transposed or isinstance(port.shape[axis], str):
        return port
    size = conv.weight.shape[1] * conv.groups
    return port._replace(shape=(*port.shape[:axis], size, *port.shape[axis + 1 :]))


def current_outputs(module: OnnxModule) -> list[Port]:
    """Return the outputs with the sizes that they have now.

    Behind a layer that `save` refuses, their shapes are unknown.
    """
    ports = module._onnx_outputs
    try:
        model, _, is_changed = edited(module, for_shapes=True)
    except OnnxError:
        return [port._replace(shape=None) for port in ports]

    def updated(port: Port, output: onnx.ValueInfoProto) -> Port:
        old, new = port.shape or (), Port.of_proto("", output.type).shape
        extra = len(old) - len(new or ())  # the axis along which `dynamic_batch` stacks samples
        if new is None or not module._onnx_origin.dynamic_batch or extra not in (0, 1):
            return port._replace(shape=new)
        return port._replace(shape=tuple(a if a == "batch" else b for a, b in zip(old, old[:extra] + new, strict=True)))

    return list(map(updated, ports, model.graph.output)) if is_changed else list(ports)


def edited(module: OnnxModule, for_shapes: bool = False) -> tuple[onnx.ModelProto, list[torch.Tensor], bool]:
    """Return the model as it is now, the values of its pending tensors, and whether any layer or size has changed.

    `for_shapes` reads no values, and takes a layer that only has hooks to be unchanged.
    """
    origin, tree = module._onnx_origin, module._onnx_tree
    edit = _Edit(model := onnx.ModelProto.FromString(origin.skeleton))
    protos, (modules, opened, _) = stored_tensors(model), tree.survey(module)
    tensors: list[Any] = [tree.tensor(module, index) if key else None for index, key in enumerate(tree.keys)]
    resized = {
        index
        for index, (entry, tensor) in enumerate(zip(origin.held, tensors, strict=True))
        if tensor is not None and list(tensor.shape) != protos[entry.ordinal].dims
    }
    specs = origin.parse()[1] if opened or resized else []
    for index in resized & {spec.flat_bias for spec in specs}:
        if tensors[index].numel() == element_count(proto := protos[origin.held[index].ordinal]):
            tensors[index] = tensors[index].reshape(*proto.dims)
            resized.remove(index)
    changed: list[tuple[LayerSpec, Any]] = []
    for index, spec in enumerate(specs):
        layer, is_resized = modules[tree.layers[index]], not resized.isdisjoint(spec.tensors.values())
        states_sizes = "kernel_shape" in spec.settings or spec.flat_bias is not None or spec.calls[0].shaping
        if _has_changed(spec, layer, not for_shapes) or (is_resized and states_sizes):
            changed.append((spec, layer))
    if for_shapes and not (changed or resized):
        return model, [], False
    gone = {index for spec, _ in changed for index in spec.tensors.values() if index not in spec.shared}
    held = [(entry, tensors[index]) for index, entry in enumerate(origin.held) if index not in gone]
    for entry, tensor in held:
        if tensor is None:
            raise OnnxError(f"the tensor {entry.key!r} has been removed, but the graph reads it")
    for ordinal in (*origin.spare, *(entry.ordinal for entry in origin.held)):  # for now, only their shapes
        edit.hold(protos[ordinal], torch.zeros(()).expand(tuple(protos[ordinal].dims)))
    before = Before.of(model) if changed or resized or origin.is_cut else None

    values = origin.spare | {entry.ordinal: tensor for entry, tensor in held if not entry.copied_for}

    def stored(ordinal: int) -> torch.Tensor:
        return values[ordinal] if ordinal in values else from_numpy(decode(protos[ordinal]))

    for entry, tensor in held:
        if entry.quantization and not for_shapes:
            if tensor.isnan().any():
                raise OnnxError(f"{entry.key!r} cannot be saved: it holds NaN, which has no integer")
            values[entry.ordinal] = entry.quantization.to_levels(tensor, stored, protos[entry.ordinal].data_type)
    for ordinal, tensor in values.items():
        edit.hold(protos[ordinal], tensor)
    # A copy gets an initializer of its own, once it differs from the tensor that it was merged with.
    copies = [
        (entry, tensor, protos[entry.ordinal].data_type)
        for entry, tensor in held
        if entry.copied_for
        and (for_shapes or entry.ordinal not in values or not _is_same(tensor, values[entry.ordinal]))
    ]
    types = [protos[origin.held[next(iter(spec.tensors.values()))].ordinal].data_type for spec, _ in changed]
    _part(edit, copies)
    if changed:
        _rewrite(edit, changed, types)
    if before:
        formal = {info.name: info for info in model.graph.input}
        for port in module._onnx_inputs:
            if (now := current_port(module, port)) != port and now.shape:
                axis = module._onnx_stems[port.name][1]
                formal[port.name].type.tensor_type.shape.dim[axis].dim_value = int(now.shape[axis])
        declare_sizes(model, before)
    return model, edit.tensors, bool(changed or resized)


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)


def _part(edit: _Edit, copies: Sequence[tuple[Held, torch.Tensor, int]]) -> None:
    """Make each copy an initializer. It takes the place and name of an Identity that stood only for it."""
    edit.find_names()
    readers = [
        [(edit.producer(held.key, output)[1], slot) for output, slot in held.copied_for] for held, _, _ in copies
    ]
    counts = collections.Counter(name for graph in graphs(edit.model) for node in graph.node for name in node.input)
    counts.update(output.name for graph in graphs(edit.model) for output in graph.output)
    aliases = {node.output[0] for node in edit.model.graph.node if node.op_type == "Identity"}
    replaced = set()
    for (held, tensor, element_type), places in zip(copies, readers, strict=True):
        (name, *others) = {node.input[slot] for node, slot in places}
        if not others and name in aliases and counts[name] == len(places):
            replaced.add(name)
            edit.fresh.taken.remove(name)
        name = edit.store(element_type, name if name in replaced else held.key, tensor)
        for node, slot in places:
            node.input[slot] = name
    keep_only(edit.model.graph.node, lambda node: replaced.isdisjoint(node.output))


def _has_changed(spec: LayerSpec, layer: Any, by_hooks: bool) -> bool:
    """Whether the file's own nodes no longer say what `layer` computes. Backward hooks make no difference to that."""
    if type(layer) not in LAYER_CLASSES:
        return True
    hooks = by_hooks and (layer._forward_hooks or layer._forward_pre_hooks)
    return bool(hooks or layer._onnx_changed or layer._onnx_stamp != stamp_of(spec))


def _rewrite(edit: _Edit, changed: Sequence[tuple[LayerSpec, Any]], element_types: Sequence[int]) -> None:
    """Write the changed layers as new nodes.

    Each layer first becomes an Identity, so that its old tensors go and their names are free for the new ones.
    """
    places = []
    for (spec, layer), element_type in zip(changed, element_types, strict=True):
        for call in spec.calls:
            graph, last = edit.producer(spec.key, call.last.outputs[0].name)
            first = edit.producer(spec.key, call.first.outputs[0].name)[1]
            if first is not last and last.input[call.last_slot] != first.output[0]:  # other nodes lie between them
                last.CopyFrom(onnx.helper.make_node("Identity", [last.input[call.last_slot]], last.output, last.name))
                last = first
            last.CopyFrom(onnx.helper.make_node("Identity", [first.input[call.slot]], last.output[:1], first.name))
            places.append((spec, layer, element_type, graph, last))
    for graph in reversed(graphs(edit.model)):
        drop_unused(graph)
    edit.find_names()
    opset = standard_opset(edit.model)
    for spec, layer, element_type, graph, node in places:
        position = next((position for position, other in enumerate(graph.node) if other is node), None)
        if position is not None:
            writer = Writer(opset, edit.fresh, functools.partial(edit.store, element_type), spec.op_type == "Gemm")
            writer.write(spec.key, layer, node.input[0])
            writer.nodes[0].name, writer.nodes[-1].output[0] = node.name or writer.nodes[0].name, node.output[0]
            del graph.node[position]
            for new in reversed(writer.nodes):
                graph.node.insert(position, new)
