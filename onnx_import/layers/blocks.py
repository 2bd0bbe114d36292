"""Lets a block such as `layer1` reach the layers and tensors that an exporter has folded and renamed inside it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

from tritonops.onnx_import.files.parsing import ParsedModel, constants, node_label
from tritonops.onnx_import.files.provenance import scope_of
from tritonops.onnx_import.files.roles import uses
from tritonops.onnx_import.layers.finding import LayerSpec
from tritonops.onnx_import.layers.tree import Folder, Holder, folder_at
from tritonops.onnx_import.weights import Held, Path, key_path

_ON_THE_WAY = frozenset({"Identity", "Transpose", "Cast", "QuantizeLinear", "DequantizeLinear"})


def link_blocks(
    root: Holder,
    model: ParsedModel,
    held: Sequence[Held],
    specs: Sequence[LayerSpec],
    is_reserved: Callable[[str, int], bool],
) -> None:
    """Give each layer that goes by its node's name a second name in its block, and the reverse.

    A weight without a layer is lent to the block in which all its readers lie, if its own name is in no block.
    """

    def path_of(scope: list[str]) -> Path:
        return key_path(".".join(scope), is_reserved) if scope else ()

    scopes = {spec.key: path_of(scope_of(spec.calls[0].first)) for spec in specs if spec.is_named_by_node}
    counts = collections.Counter(path[: depth + 1] for path in scopes.values() for depth in range(len(path)))
    for key, path in scopes.items():
        if not (counts[path] == 1 and _link(root, path, key)):
            _link(root, (*path, key.replace(".", "_")) if path else (), key)
    for spec in specs:
        is_completed = spec.has_separate_bias or any(held[index].copied_for for index in spec.tensors.values())
        if is_completed and not spec.is_named_by_node:
            _link(root, key_path(node_label(spec.calls[0].first), is_reserved), spec.key)

    in_layers = {index for spec in specs for index in spec.tensors.values()}
    loose = {
        entry.ordinal: index
        for index, entry in enumerate(held)
        if index not in in_layers and entry.role == "weight" and not entry.copied_for and "." not in entry.key
    }
    for tensor, value in constants(model.graph):
        if (ordinal := model.ordinal(tensor)) in loose:
            paths = {path_of(scope_of(use.node)) if use.node else () for use in uses(value, _ON_THE_WAY)}
            if len(paths) == 1 and isinstance(folder := _deepest(root, paths.pop()), Folder):
                vars(folder).update(_onnx_root=root, _onnx_lent=(*folder._onnx_lent, loose[ordinal]))


def _deepest(root: Holder, path: Path) -> Any:
    """Return the folder at `path`, which is made if need be. None if something else is in the way."""
    owner: Any = root
    for part in path:
        if part not in owner._modules and hasattr(owner, part):
            return None
        if not isinstance(owner := folder_at(owner, [part]), Folder):
            return None
    return owner


def _link(root: Holder, path: Path, key: str) -> bool:
    """Make `path` another name for the layer at `key`, if it is free."""
    owner = _deepest(root, path[:-1]) if path else None
    if owner is None or hasattr(owner, path[-1]):
        return False
    vars(owner).setdefault("_onnx_links", {})[path[-1]] = key
    vars(owner).update({} if owner is root else {"_onnx_root": root})
    return True
