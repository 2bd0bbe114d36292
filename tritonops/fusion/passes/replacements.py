"""PyTorch's functions that have a replacement on our kernels, and when it may stand in."""

from __future__ import annotations

import inspect
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tritonops._torch import FakeTensor, pytree
from tritonops.autograd import (
    activations,
    batch_normalization,
    convolution,
    interpolation,
    matmuls,
    normalization,
    pooling,
    shapes,
)
from tritonops.autograd.common.arguments import FLOAT_DTYPES
from tritonops.autograd.randomness import dropout

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, FakeTensor)

_BY_NAME = {
    convolution: [f"{kind}{rank}d" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)],
    pooling: [
        f"{kind}_pool{rank}d" for kind in ("max", "avg", "lp", "adaptive_max", "adaptive_avg") for rank in (1, 2, 3)
    ],
    normalization: ["layer_norm", "group_norm", "instance_norm", "local_response_norm", "softmax", "log_softmax"],
    batch_normalization: ["batch_norm"],
    matmuls: ["linear"],
    activations: ["prelu"],
}
# PyTorch's own code, which Dynamo does not look into, with our linear layers inside.
_ATTENTION: Any = F.multi_head_attention_forward
_SCOPE: Any = vars(F) | {"linear": matmuls.linear, "has_torch_function": lambda operands: False, "__name__": __name__}
for _name in ("_in_projection_packed", "_in_projection", _ATTENTION.__name__):
    _SCOPE[_name] = types.FunctionType(vars(F)[_name].__code__, _SCOPE, None, vars(F)[_name].__defaults__)
attention = _SCOPE[_ATTENTION.__name__]
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **{getattr(F, name): getattr(module, name) for module, names in _BY_NAME.items() for name in names},
    **dict.fromkeys((torch.matmul, torch.mm, torch.bmm, operator.matmul), matmuls.matmul),
    **{getattr(torch.Tensor, name): matmuls.matmul for name in ("matmul", "__matmul__", "mm", "bmm")},
    **dict.fromkeys((torch.softmax, torch.Tensor.softmax), normalization.softmax),
    **dict.fromkeys((torch.log_softmax, torch.Tensor.log_softmax), normalization.log_softmax),
    **dict.fromkeys((torch.cat, torch.concat), shapes.cat),
    F.dropout: dropout,
    F.interpolate: interpolation.interpolate,
    _ATTENTION: attention,
}
_WITH_INDICES = {
    getattr(F, f"{name}_with_indices"): getattr(pooling, name) for name in _BY_NAME[pooling] if "max" in name
}
_KEYWORDS = {ours: frozenset(inspect.signature(ours).parameters) - {"out"} for ours in REPLACEMENTS.values()}


def replacement_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any] | None:
    """Return our function that takes the same call, if there is one. The tensors may be fakes."""
    ours = REPLACEMENTS.get(function) or (_WITH_INDICES.get(function) if kwargs.get("return_indices") else None)
    if ours is None or not all(key in _KEYWORDS[ours] for key in kwargs):
        return None
    operands = (*args, *kwargs.values())
    if ours is shapes.cat and isinstance(operands[0], (tuple, list)):
        operands = tuple(operands[0])
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    if ours is interpolation.interpolate and not _is_our_interpolation(*args, **kwargs):
        return None
    if ours is matmuls.matmul and not len(operands) == len(tensors) == 2:
        return None
    return ours if tensors and all(suits_kernels(tensor) for tensor in tensors) else None


def _is_our_interpolation(*args: Any, **kwargs: Any) -> bool:
    """Whether our kernels take this call. PyTorch keeps sizes in tensors, and refuses "linear" over several axes."""
    named = dict(zip(inspect.signature(F.interpolate).parameters, args, strict=False)) | kwargs
    mode, numbers = named.get("mode", "nearest"), pytree.tree_leaves((named.get("size"), named.get("scale_factor")))
    if mode not in interpolation.MODES or named.get("antialias") or any(map(torch.is_tensor, numbers)):
        return False
    return getattr(named.get("input"), "ndim", 0) in ((3,) if mode == "linear" else (3, 4, 5))


def suits_kernels(tensor: torch.Tensor, dtypes: Sequence[torch.dtype] = FLOAT_DTYPES) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.dtype in dtypes
        and tensor.device.type in ("cuda", "cpu")
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )
