"""Lets `load_state_dict` take tensors as the file has them, and so the checkpoints of earlier versions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tritonops.onnx_import.layers.modules import LAYER_CLASSES
from tritonops.onnx_import.layers.tree import Holder

if TYPE_CHECKING:
    from tritonops.onnx_import.module import OnnxModule

VERSION = 3  # PyTorch notes it in each checkpoint, though safetensors drops it


def adapt_checkpoint(module: OnnxModule, state: dict[str, Any], prefix: str, version: int | None) -> None:
    """Change `state` in place to the keys, shapes and dtypes that the module has."""
    if module._onnx_origin.version in (1, version):
        return
    origin, tree = module._onnx_origin, module._onnx_tree
    model, specs = origin.parse()
    given = dict(state)
    _follow_links(module, state, prefix)
    keys = {index: prefix + key for index, key in enumerate(tree.keys) if key}
    indices = {entry.ordinal: index for index, entry in enumerate(origin.held) if not entry.copied_for}

    def stored(ordinal: int) -> Any:
        index = indices.get(ordinal)
        if index is None or index not in keys or origin.held[index].quantization:
            return model.values_at(ordinal)
        return state.get(keys[index], tree.tensor(module, index))

    # Version 0.1 held no copy of a merged weight, and kept small integers and a lone bias of one number in its code.
    separate = {spec.tensors["bias"]: spec for spec in specs if spec.has_separate_bias}
    small = {index for index, entry in enumerate(origin.held) if model.is_inline(entry.ordinal)}
    lone = {index for index in separate if set(model.protos[origin.held[index].ordinal].dims) <= {1}}
    added = lone | {
        index
        for index, entry in enumerate(origin.held)
        if (entry.copied_for and entry.role != "statistic") or (entry.quantization and index in small)
    }
    is_whole = all(key in state for index, key in keys.items() if index not in added)
    for index, key in keys.items():
        entry, now = origin.held[index], tree.tensor(module, index)
        if key not in state and index in added and is_whole:
            source = prefix + origin.held[indices[entry.ordinal]].key
            if source in state or index in small:
                state[key] = (state[source] if source in state else model.values_at(entry.ordinal)).clone()
        if key in state and entry.quantization and not state[key].is_floating_point():
            state[key] = entry.quantization.to_floats(state[key], stored)
        elif key in state and entry.is_widened and state[key].itemsize < now.itemsize:
            state[key] = state[key].to(now.dtype)
        if key in state and index in separate and state[key].numel() == now.numel():
            state[key] = state[key].reshape(now.shape)

    # It also left a separate bias in the model when its layer was replaced, and went on adding it.
    for index, spec in separate.items():
        old, new = prefix + origin.held[index].key, f"{prefix}{spec.key}.bias"
        if index not in keys and new in state and type(module.get_submodule(spec.key)) not in LAYER_CLASSES:
            if old in given and given[old] is not state[new]:
                bias = state[new] + given[old].flatten()
                del state[old]
                state[new] = bias
            elif index in lone and version == 1 and spec.op_type != "MatMul":
                state[new] = state[new] + model.values_at(origin.held[index].ordinal).item()


def _follow_links(module: OnnxModule, state: dict[str, Any], prefix: str) -> None:
    """Move the entries of a layer that is now known by another name."""
    for path, holder in module.named_modules():
        for name, key in holder._onnx_links.items() if isinstance(holder, Holder) else ():
            start = prefix + f"{path}.{name}.".lstrip(".")
            for old in [each for each in state if each.startswith(start)]:
                state[f"{prefix}{key}.{old.removeprefix(start)}"] = state.pop(old)
