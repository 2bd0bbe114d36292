"""The torch layers of an imported model.

While a layer is as it was loaded, the fused program reads its tensors and never calls it. A hook, a changed setting or
a replacement opens it: the program then calls whatever sits in its place. Pickles name these classes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import tritonops
from tritonops import nn as kernel_nn
from tritonops.nn.normalization import batch_norm_arguments
from tritonops.onnx_import.handlers.indexing import take
from tritonops.onnx_import.handlers.windows import window
from tritonops.onnx_import.layers.finding import SLOTS, LayerSpec


def parameters_with_borrowed(module: nn.Module, recurse: bool = True) -> Iterator[nn.Parameter]:
    """Yield `parameters()`, and those that its layers and blocks have elsewhere, so that freezing reaches them."""
    layers = [layer for layer in (module.modules() if recurse else [module]) if isinstance(layer, Layer)]
    borrowed = [getattr(layer, slot) for layer in layers for slot in SLOTS if layer._onnx_borrows(slot)]
    found = [*nn.Module.parameters(module, recurse), *borrowed]
    for part in module.modules() if recurse else ():
        found += part._onnx_outliers() if hasattr(type(part), "_onnx_outliers") else ()  # type: ignore[operator]
    return iter(dict.fromkeys(tensor for tensor in found if isinstance(tensor, nn.Parameter)))


class Layer(nn.Module):
    """What the classes below add to their `torch.nn` class.

    A tensor stays under its ONNX name, which is its key in checkpoints. If that is not `weight`, `bias` and so on under
    the layer's own path, the layer borrows it from the model: the attribute reads and writes it where it lies.
    """

    _onnx_stamp: str  # the same only for the same layer of the same file
    _onnx_loaded: dict[str, Any]  # each setting as it was loaded, and for each slot whether it was empty
    _onnx_changed: frozenset[str]
    _onnx_tensors: dict[str, int]
    _onnx_borrowed: frozenset[str]
    _onnx_shared: frozenset[int]
    _onnx_root: Any  # the model, if the layer borrows or shares a tensor
    _onnx_mode: bool | None  # None until `train` or `eval` is called

    parameters = parameters_with_borrowed

    def _onnx_borrows(self, name: str) -> bool:
        """Whether the tensor `name` is held elsewhere.

        An empty entry stands for a borrowed tensor, since `prune` and `parametrize` delete the entry.
        """
        return name in self.__dict__.get("_onnx_borrowed", ()) and self._parameters.get(name, name) is None

    def __getattr__(self, name: str) -> Any:
        if self._onnx_borrows(name):
            return self._onnx_root._onnx_tree.tensor(self._onnx_root, self._onnx_tensors[name])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        goes_home = self._onnx_borrows(name) or (name in self._onnx_borrowed and isinstance(value, nn.Parameter))
        if goes_home and value is not None:
            owner, key = self._onnx_root._onnx_tree.home(self._onnx_root, self._onnx_tensors[name])
            setattr(owner, key, value)
            self.__dict__.pop(name, None)
            self._parameters[name] = None
            return
        if goes_home:
            self._onnx_root._onnx_tree.release(self)
        super().__setattr__(name, value)
        self._onnx_note(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._onnx_note(name, param)

    def _onnx_note(self, name: str, value: Any) -> None:
        if name == "training":
            self.__dict__["_onnx_mode"] = value
        elif name in self._onnx_loaded:
            is_same = self._onnx_loaded[name] == ((value is None) if name in SLOTS else value)
            self.__dict__["_onnx_changed"] = self._onnx_changed - {name} if is_same else self._onnx_changed | {name}


class Conv(Layer, kernel_nn.Conv): ...


class Conv1d(Layer, kernel_nn.Conv1d): ...


class Conv2d(Layer, kernel_nn.Conv2d): ...


class Conv3d(Layer, kernel_nn.Conv3d): ...


class ConvTranspose(Layer, kernel_nn.ConvTranspose): ...


class ConvTranspose1d(Layer, kernel_nn.ConvTranspose1d): ...


class ConvTranspose2d(Layer, kernel_nn.ConvTranspose2d): ...


class ConvTranspose3d(Layer, kernel_nn.ConvTranspose3d): ...


class Linear(Layer, nn.Linear):
    """A Gemm or a MatMul as a layer.

    With `fan_in_fan_out` the file holds `weight` as (in, out). `scales` are Gemm's alpha and beta.
    """

    fan_in_fan_out: bool
    scales: tuple[float, float]

    def forward(self, input: Tensor) -> Tensor:
        alpha, beta = self.scales
        bias = self.bias if beta == 1 or self.bias is None else beta * self.bias
        weight = self.weight.t() if self.fan_in_fan_out else self.weight
        if bias is None or bias.ndim == 1:
            return tritonops.linear(input, weight, bias, alpha=alpha)
        return tritonops.add(tritonops.linear(input, weight, alpha=alpha), bias)


class Embedding(Layer, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        """Look up rows. As in ONNX, a negative index counts from the end."""
        is_plain = self.padding_idx is None and self.max_norm is None and not (self.sparse or self.scale_grad_by_freq)
        return take(self.weight, input, 0) if is_plain else super().forward(input)


class BatchNorm(Layer, kernel_nn.BatchNorm):
    """A BatchNormalization as a layer.

    The running variance is the biased one, and nothing is updated until `train` has been called.
    """

    _load_from_state_dict = nn.Module._load_from_state_dict  # which does not look for `num_batches_tracked`

    def _normalize(self, input: Tensor, **fused: Any) -> Tensor:
        mean, var, *rest = batch_norm_arguments(self)
        running = (None, None) if self.training and self._onnx_mode is None else (mean, var)
        return tritonops.batch_norm(input, *running, *rest, **fused, unbiased_running_var=False)


class BatchNorm1d(BatchNorm, nn.BatchNorm1d): ...


class BatchNorm2d(BatchNorm, nn.BatchNorm2d): ...


class BatchNorm3d(BatchNorm, nn.BatchNorm3d): ...


class InstanceNorm(Layer, kernel_nn.InstanceNorm): ...


class InstanceNorm1d(Layer, kernel_nn.InstanceNorm1d): ...


class InstanceNorm2d(Layer, kernel_nn.InstanceNorm2d): ...


class InstanceNorm3d(Layer, kernel_nn.InstanceNorm3d): ...


class GroupNorm(Layer, kernel_nn.GroupNorm): ...


class LayerNorm(Layer, kernel_nn.LayerNorm): ...


class RMSNorm(Layer, nn.RMSNorm): ...


# By operator, the class for any rank, and then those for inputs of three, four and five axes.
_CLASSES: dict[str, Sequence[type[Layer]]] = {
    "Conv": (Conv, Conv1d, Conv2d, Conv3d),
    "ConvTranspose": (ConvTranspose, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d),
    "BatchNormalization": (BatchNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d),
    "InstanceNormalization": (InstanceNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d),
    **{"Gemm": (Linear,), "MatMul": (Linear,), "Gather": (Embedding,)},
    **{"GroupNormalization": (GroupNorm,), "LayerNormalization": (LayerNorm,), "RMSNormalization": (RMSNorm,)},
}
LAYER_CLASSES = frozenset(kind for kinds in _CLASSES.values() for kind in kinds)


def _attributes(spec: LayerSpec, shape: Sequence[int]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what the `torch.nn` constructor would set: the settings that bear on results, and the sizes."""
    op_type, given = spec.op_type, spec.settings
    if op_type in ("Conv", "ConvTranspose"):
        rank, groups, transposed = len(shape) - 2, given.get("group", 1), op_type == "ConvTranspose"
        sliding = {name: given[name] for name in ("auto_pad", "pads", "strides", "dilations") if name in given}
        settings = {"stride": (1,) * rank, "padding": (0,) * rank, "dilation": (1,) * rank} | window(rank, **sliding)
        settings |= {"groups": groups, "output_padding": given.get("output_padding") or (0,) * rank}
        names = ("in_channels", "out_channels") if transposed else ("out_channels", "in_channels")
        sizes = {names[0]: shape[0], names[1]: shape[1] * groups, "kernel_size": tuple(shape[2:])}
        return settings | {"padding_mode": "zeros"}, sizes | {"transposed": transposed}
    if op_type in ("Gemm", "MatMul"):
        names = ("in_features", "out_features") if given["fan_in_fan_out"] else ("out_features", "in_features")
        scales = given.get("alpha", 1.0), given.get("beta", 1.0)
        return {"fan_in_fan_out": given["fan_in_fan_out"], "scales": scales}, dict(zip(names, shape, strict=True))
    if op_type == "Gather":
        settings = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False, "sparse": False}
        return settings, {"num_embeddings": shape[0], "embedding_dim": shape[1], "norm_type": 2.0}
    settings, affine = {"eps": given.get("epsilon", 1e-5)}, "weight" in spec.tensors
    if op_type in ("LayerNormalization", "RMSNormalization"):
        return settings | {"normalized_shape": tuple(shape)}, {"elementwise_affine": affine}
    if op_type == "GroupNormalization":
        return settings | {"num_groups": given["num_groups"]}, {"num_channels": shape[0], "affine": affine}
    settings |= {"momentum": 1 - given.get("momentum", 0.9), "track_running_stats": op_type == "BatchNormalization"}
    return settings, {"num_features": shape[0], "affine": affine}


def stamp_of(spec: LayerSpec) -> str:
    return repr((spec.key, spec.op_type, spec.tensors, spec.settings, sorted(spec.shared)))


def make_layer(
    spec: LayerSpec, rank: int | None, like: Tensor, folder: nn.Module, keys: Sequence[Any], root: Any
) -> Layer:
    """Return the layer that takes over `folder` and its tensors. `rank` is its input's, and `like` its first tensor."""
    kinds, rank = _CLASSES[spec.op_type], like.ndim if "Conv" in spec.op_type else rank
    layer = object.__new__(kinds[max(rank - 2, 1)] if len(kinds) > 1 and rank in (2, 3, 4, 5) else kinds[0])
    settings, sizes = _attributes(spec, like.shape)
    borrowed = frozenset(slot for slot, index in spec.tensors.items() if keys[index] != f"{spec.key}.{slot}")
    slots = SLOTS if "track_running_stats" in settings else SLOTS[:2]
    for slot in slots:
        if slot in borrowed or slot not in spec.tensors:
            folder._parameters[slot] = None
    if "track_running_stats" in settings:  # `update_bn` counts with it; ONNX does not store it
        count = torch.zeros((), dtype=torch.int64, device=like.device) if isinstance(layer, BatchNorm) else None
        folder.register_buffer("num_batches_tracked", count, persistent=False)
    vars(layer).update(
        vars(folder) | settings | sizes,
        training=spec.settings.get("training", False) if root._onnx_mode is None else root._onnx_mode,
        _onnx_stamp=stamp_of(spec),
        _onnx_loaded=settings | {slot: slot not in spec.tensors for slot in slots} | {"forward": None},
        _onnx_changed=frozenset(),
        _onnx_tensors=spec.tensors,
        _onnx_borrowed=borrowed,
        _onnx_shared=spec.shared,
        _onnx_root=root if borrowed or spec.shared else None,
        _onnx_mode=root._onnx_mode,
    )
    return layer
