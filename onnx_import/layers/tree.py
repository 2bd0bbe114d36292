"""Where a model's tensors and layers sit among its submodules, and what happens when a submodule is replaced."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from tritonops._torch import ConvBase, NormBase
from tritonops.nn._hooks import GLOBAL_HOOKS
from tritonops.onnx_import.errors import OnnxError
from tritonops.onnx_import.layers.finding import SETTINGS, SLOTS, LayerSpec
from tritonops.onnx_import.layers.modules import LAYER_CLASSES, Layer, Linear, parameters_with_borrowed, stamp_of

# Pre-hooks that only compute a weight from other parameters.
WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
# Whoever puts one of these in a place means it to be called: its tensors alone do not say what it computes.
_TORCH_LAYERS = (nn.Linear, ConvBase, NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.RNNBase)


def current_tensor(owner: nn.Module, name: str) -> Any:
    """Read a tensor of a module that is not being called, so that no hook has brought it up to date."""
    if name in vars(owner):
        for hook in owner._forward_pre_hooks.values():
            if isinstance(hook, WEIGHT_HOOKS):
                hook(owner, ())
    return getattr(owner, name, None)


class Holder(nn.Module):
    """A module above imported layers, which notices when one is replaced, or is given what the graph never reads."""

    _onnx_deleted: frozenset[str] = frozenset()  # names that the graph reads again once they are assigned
    _onnx_links: Mapping[str, str] = {}  # other names for layers that lie elsewhere, with their keys

    def __getattr__(self, name: str) -> Any:
        if name in self._onnx_links:
            return vars(self).get("_onnx_root", self).get_submodule(self._onnx_links[name])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._onnx_links:
            parent, _, leaf = self._onnx_links[name].rpartition(".")
            setattr(vars(self).get("_onnx_root", self).get_submodule(parent), leaf, value)
            return
        if isinstance(value, nn.Module) or name in SETTINGS or (name in SLOTS and isinstance(value, nn.Parameter)):
            self._onnx_warn_if_new(name)
        if value is None or isinstance(value, nn.Module):
            _replace(self, name, value)
        super().__setattr__(name, value)
        if name == "training" and "_onnx_mode" in vars(self):  # Lightning restores a mode without calling `train`
            self._onnx_mode = value

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if name in self._onnx_links:
            setattr(self, name, module)
            return
        self._onnx_warn_if_new(name)
        _replace(self, name, module)
        super().add_module(name, module)

    def __delattr__(self, name: str) -> None:
        if isinstance(self._modules.get(name), Layer):
            _replace(self, name, None)
        super().__delattr__(name)
        self._onnx_deleted |= {name}

    def _onnx_name(self, index: int) -> str:
        """Return the name of child `index`, numbered as in the `nn.Sequential` that this was."""
        numbers = sorted(int(name) for name in (*self._modules, *self._onnx_links) if name.isdecimal())
        if index not in numbers and (index != -1 or not numbers):
            raise IndexError(f"there is no submodule {index} among {[*self._modules, *self._onnx_links]}")
        return str(numbers[-1] if index == -1 else index)

    def __getitem__(self, index: int) -> Any:
        return getattr(self, self._onnx_name(index))

    def __setitem__(self, index: int, module: nn.Module) -> None:
        setattr(self, self._onnx_name(index), module)

    __iter__ = None

    def _onnx_warn_if_new(self, name: str) -> None:
        """Warn of an assignment that the graph never reads.

        In the model that was exported, the name may have been a layer's that the file has folded or renamed.
        """
        if not (hasattr(self, name) or name in self._onnx_deleted or name.startswith(("_onnx_", "parametrizations"))):
            layers = [key for key, part in self.named_modules() if isinstance(part, Layer)]
            hint = f"Its layers are {[*layers[:3], '...', *layers[-3:]] if len(layers) > 7 else layers}"
            text = f"the imported graph has no {name!r} here, so this has no effect on what it computes or saves"
            warnings.warn(f"{text}. {hint}" if layers else text, stacklevel=3)


_ADVICE = "Use a layer inside it, or load(..., outputs=[...]) for an inner value"


class Folder(Holder):
    """A prefix that several names share, such as `layer1`. The graph does not tell where that block begins."""

    _onnx_root: Any  # the model, if the block has links or is lent tensors
    _onnx_lent: tuple[int, ...] = ()  # the held tensors that only this block reads, and that lie elsewhere

    parameters = parameters_with_borrowed

    def _onnx_outliers(self) -> Iterator[Tensor]:
        """Return the block's tensors that are not among its submodules."""
        for name in self._onnx_links:
            yield from getattr(self, name).parameters()
        for index in self._onnx_lent:
            yield self._onnx_root._onnx_tree.tensor(self._onnx_root, index)

    def _onnx_warn(self, hook: Any) -> Any:
        if not isinstance(hook, WEIGHT_HOOKS):
            parts = [*self._modules, *self._onnx_links, *self._parameters]
            text = f"this submodule only groups {parts}, so its hooks never run"
            warnings.warn(f"{text}. {_ADVICE}", stacklevel=3)
        return hook

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        return super().register_forward_pre_hook(self._onnx_warn(hook), **options)

    def register_forward_hook(self, hook: Any, **options: Any) -> Any:
        return super().register_forward_hook(self._onnx_warn(hook), **options)

    def register_backward_hook(self, hook: Any) -> Any:
        return super().register_backward_hook(self._onnx_warn(hook))

    def register_full_backward_pre_hook(self, hook: Any, prepend: bool = False) -> Any:
        return super().register_full_backward_pre_hook(self._onnx_warn(hook), prepend)

    def register_full_backward_hook(self, hook: Any, prepend: bool = False) -> Any:
        return super().register_full_backward_hook(self._onnx_warn(hook), prepend)


def _replace(holder: Holder, name: str, new: nn.Module | None) -> None:
    old = vars(holder).get("_modules", {}).get(name)
    if old is None or old is new:
        return
    if isinstance(old, Folder):
        _check_folder(name, old, new)
    arriving = dict.fromkeys(new.modules() if new is not None else ())
    for layer in old.modules():
        if isinstance(layer, Layer):
            _take_tensors(layer, leaves=True)
            if isinstance(layer, Linear) and layer in arriving:
                _turn_upright(layer)
    for layer in arriving:
        if isinstance(layer, Layer):
            _take_tensors(layer, leaves=False)


def _check_folder(name: str, old: Folder, new: nn.Module | None) -> None:
    if isinstance(new, Folder):
        return
    parts = [key for key, part in old.named_modules() if not isinstance(part, Folder)]
    for key, part in old.named_modules():
        parts += [
            f"{key}.{leaf}".lstrip(".") for leaf in (*part._parameters, *part._buffers) if isinstance(part, Folder)
        ]
    arriving = {} if new is None else dict(new.named_modules(remove_duplicate=False))
    for key, part in old.named_modules():
        held = [*part._parameters, *part._buffers]
        if isinstance(part, Folder) and held and isinstance(arriving.get(key), _TORCH_LAYERS):
            place, kind = f"{name}.{key}".rstrip("."), type(arriving[key]).__name__
            raise OnnxError(
                f"{place!r} is no layer, but only holds {held}, so a {kind} in its place would never be called. "
                "Assign new Parameters to it, or cut the graph before it with load(..., outputs=[...])"
            )
    folders = [part for part in old.modules() if isinstance(part, Folder)]
    if any(part._onnx_links or part._onnx_lent for part in folders):
        raise OnnxError(
            f"{name!r} is no layer, but only groups what lies elsewhere, so it cannot be replaced. {_ADVICE}"
        )
    has = set() if new is None else {*arriving, *new.state_dict()}
    text = f"{name!r} is no layer, but only groups {[f'{name}.{part}' for part in parts[:4]]}{'...' * (len(parts) > 4)}"
    if not has.issuperset(parts):
        raise OnnxError(f"{text}, so it cannot be replaced by a {type(new).__name__}. {_ADVICE}")
    warnings.warn(f"{text}. Those parts of the new {type(new).__name__} are used, and not its forward", stacklevel=4)


def _take_tensors(layer: Layer, leaves: bool) -> None:
    """Make a layer that moves hold its tensors itself, so that they move with it.

    If it `leaves` its place, the model keeps only those that other nodes read too, under a key outside the layer.
    """
    root = layer._onnx_root
    if root is None:
        return
    tree: Tree = root._onnx_tree
    indices = layer._onnx_tensors
    tensors = {index: tree.tensor(root, index) for index in indices.values()}
    for index, tensor in tensors.items() if leaves else ():
        owner, name = tree.home(root, index)
        if owner is layer and index in layer._onnx_shared:
            key = str(tree.keys[index]).replace(".", "_")
            while hasattr(root, key):
                key += "_"
            attach(root, key, tensor)
            tree.move(index, key)
        elif index not in layer._onnx_shared:
            if (owner is not layer or name not in indices) and hasattr(owner, name):
                delattr(owner, name)
            tree.move(index, None)
    borrowed = [slot for slot in indices if layer._onnx_borrows(slot)]
    vars(layer).update(_onnx_root=None, _onnx_borrowed=frozenset(), _onnx_changed=layer._onnx_changed | {"place"})
    for slot in borrowed:
        del layer._parameters[slot]
        attach(layer, slot, tensors[indices[slot]])


def _turn_upright(layer: Linear) -> None:
    """Transpose a linear layer's weight to (out, in).

    A wrapper such as LoRA takes `weight` to be (out, in), and would merge a square update into it transposed.
    """
    weight = layer._parameters.get("weight")
    is_free = type(weight) is nn.Parameter and not vars(weight)  # FSDP marks what it has laid out
    if layer.fan_in_fan_out and is_free and layer._onnx_tensors["weight"] not in layer._onnx_shared:
        layer.weight = nn.Parameter(layer.weight.detach().t().contiguous(), layer.weight.requires_grad)
        layer.fan_in_fan_out = False


def folder_at(root: nn.Module, parts: Sequence[str]) -> nn.Module:
    for part in parts:
        if part not in root._modules:
            root._modules[part] = Folder().train(root.training)
        root = root._modules[part]  # type: ignore[assignment]
    return root


def attach(root: nn.Module, key: str, tensor: Tensor) -> None:
    *parts, name = key.split(".")
    owner = folder_at(root, parts)
    if isinstance(tensor, nn.Parameter):
        owner._parameters[name] = tensor
    else:
        owner._buffers[name] = tensor


class Survey(NamedTuple):
    """The submodules as they are now."""

    modules: list[Any]  # by the numbers that `Tree` gives them
    opened: tuple[int, ...]  # the layers that have to be called
    modes: tuple[bool | None, ...]  # the model's, and then each batch norm's; None is as the file says


class Tree:
    """The paths of the tensors and layers, flattened so that following them all at each call takes microseconds.

    They are followed anew each time, as `functional_call`, FSDP and users replace what is at their ends.
    """

    def __init__(self, keys: Sequence[str | None], specs: Sequence[LayerSpec]) -> None:
        self.keys: list[str | None] = [None] * len(keys)  # None for a tensor that has left with its layer
        self.layer_keys = [spec.key for spec in specs]
        self._numbers = {"": 0}
        self._steps: list[tuple[int, str]] = []  # for each module after the root, its parent's number and its name
        self._homes: list[tuple[int, str]] = [(0, "")] * len(keys)
        for index, key in enumerate(keys):
            self.move(index, key)
        self.layers = [self._number(spec.key) for spec in specs]
        self._stamps = [(index, self.layers[index], stamp_of(spec)) for index, spec in enumerate(specs)]
        self._norms = [self._number(spec.key) for spec in specs if spec.op_type == "BatchNormalization"]
        owners = (key.removesuffix(".running_mean") for key in keys if key and key.endswith(".running_mean"))
        self._unlayered = {key: self._number(key) for key in sorted({*owners} - {*self.layer_keys})}

    def _number(self, key: str) -> int:
        if key not in self._numbers:
            parent, _, name = key.rpartition(".")
            self._steps.append((self._number(parent), name))
            self._numbers[key] = len(self._steps)
        return self._numbers[key]

    def move(self, index: int, key: str | None) -> None:
        owner, _, name = (key or "").rpartition(".")
        self.keys[index], self._homes[index] = key, (self._number(owner), name)

    def home(self, root: nn.Module, index: int) -> tuple[nn.Module, str]:
        """Return the module that holds a tensor, and the tensor's name in it."""
        *parts, name = str(self.keys[index]).split(".")
        for part in parts:
            root = root._modules[part]  # type: ignore[assignment]
        return root, name

    def tensor(self, root: nn.Module, index: int) -> Tensor:
        owner, name = self.home(root, index)
        return current_tensor(owner, name)

    @staticmethod
    def release(layer: Layer) -> None:
        """Give a layer the tensors that it borrows, so that one of them can be removed."""
        _take_tensors(layer, leaves=True)

    def survey(self, root: Any) -> Survey:
        modules = [root]
        try:
            for parent, name in self._steps:
                modules.append(modules[parent]._modules[name])
        except KeyError:
            raise OnnxError(f"the submodule {list(self._numbers)[len(modules)]!r} has been removed") from None
        is_watched, opened = any(GLOBAL_HOOKS), []
        for index, number, stamp in self._stamps:
            layer = modules[number]
            if type(layer) not in LAYER_CLASSES or is_watched:
                opened.append(index)
                continue
            state = layer.__dict__  # quicker than attributes, for a class with `__getattr__`
            hooks = state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]
            if hooks or state["_backward_pre_hooks"] or state["_onnx_changed"] or state["_onnx_stamp"] != stamp:
                opened.append(index)
        for key, number in self._unlayered.items():
            if modules[number].training != root.training:
                raise OnnxError(
                    f"{key!r} is no layer, but only holds a batch norm's tensors, so it cannot have a mode of its own. "
                    "Call train() or eval() on the whole model, which has gradients in either mode"
                )
        modes = [getattr(modules[number], "_onnx_mode", None) for number in self._norms]
        return Survey(modules, tuple(opened), (root._onnx_mode, *modes))

    def tensors(self, modules: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
        """Return all the held tensors in order, with None for those that are not `wanted`."""
        homes = self._homes
        tensors: list[Any] = [None] * len(homes)
        for index in wanted:
            number, name = homes[index]
            owner = modules[number]
            tensor = owner._parameters.get(name)
            if tensor is None and (tensor := owner._buffers.get(name)) is None:
                tensor = current_tensor(owner, name)
                if tensor is None:
                    raise OnnxError(f"the tensor {self.keys[index]!r} has been removed, but the graph reads it")
            tensors[index] = tensor
        return tensors
