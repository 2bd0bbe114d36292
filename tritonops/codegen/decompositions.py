"""A function that the generator lacks, as the ATen ops that PyTorch itself makes of it.

It is run on stand-ins without data, and each op that they reach is repeated on the values.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from tritonops import _torch
from tritonops._torch import pytree
from tritonops.codegen.builder import FUNCTIONS, FusionError, Value, call
from tritonops.codegen.functions import to
from tritonops.codegen.views import VIEWS

# Ops that have a derivative of their own, which that of their decomposition equals also at the edges. For `sinc`, say,
# it does not. An op without one is taken apart before it gets here.
_DECOMPOSED = frozenset({
    "hardshrink", "deg2rad", "rad2deg", "nansum", "std_mean", "mse_loss", "smooth_l1_loss", "huber_loss",
    "soft_margin_loss", "binary_cross_entropy_with_logits", "_fused_rms_norm",
})  # fmt: skip
_RENAMED = {"_softmax": "softmax", "_log_softmax": "log_softmax", "log_sigmoid_forward": "log_sigmoid"}
# The sizes of the stand-ins' axes, from the last. An expression has no sizes, so two sets must give the same one.
_SIZES = (2, 3, 5, 7, 11, 13, 17, 19), (23, 29, 31, 37, 41, 43, 47, 53)


_decompositions = functools.cache(lambda: torch.export.default_decompositions())


class _Repeating(_torch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Tensor, Value] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in _DECOMPOSED:
            with self:
                return _decompositions()[op](*args, **kwargs)
        results = op(*args, **kwargs)
        operands, options = pytree.tree_map_only(Tensor, self.values.__getitem__, (args, kwargs))
        if is_in_place := name.endswith("_"):
            name = name.removesuffix("_")
            if operands[0].is_shared:
                raise FusionError(f"it writes in place with {name}")
        found = self._repeated(_RENAMED.get(name, name), results, operands, options)
        found = to(found, operands[0].dtype) if is_in_place else found
        self.values.update(zip(pytree.tree_leaves(results), pytree.tree_leaves(found), strict=False))
        return results

    def _repeated(self, name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        some = next(iter(self.values.values()))
        if name in ("_to_copy", "scalar_tensor"):
            return to(some.builder.lift(args[0]), result.dtype)
        if name == "expand":
            like = next((value for tensor, value in self.values.items() if tensor.shape == result.shape), None)
            if like is not None:
                return call("expand_as", args[0], like)
        if name in ("softmax", "log_softmax"):
            args = args[:2]
        if name not in FUNCTIONS or name in VIEWS - {"permute", "transpose", "t"}:
            raise FusionError(f"it needs {name}")
        of_memory = ("memory_format", "layout", "device", "pin_memory")
        return call(name, *args, **{key: value for key, value in kwargs.items() if key not in of_memory})


def _traced(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], sizes: tuple[int, ...]) -> Any:
    mode = _Repeating()

    def stand_in(value: Value) -> Any:
        if value.is_number:
            raise FusionError("it cannot take a number that is an argument of the fused function; use a constant")
        tensor = torch.empty(sizes[: value.ndim][::-1], dtype=value.dtype, device="meta")
        mode.values[tensor] = value
        return tensor

    if "normalized_shape" in kwargs:
        kwargs = kwargs | {"normalized_shape": sizes[: len(kwargs["normalized_shape"])][::-1]}
    args, kwargs = pytree.tree_map_only(Value, stand_in, (args, kwargs))
    with mode:
        results = function(*args, **kwargs)
    return pytree.tree_map_only(Tensor, mode.values.__getitem__, results)


def decomposed(function: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Apply a function of PyTorch that the generator lacks, or raise a `FusionError` that names it."""
    if name == "rms_norm":  # whose sizes must be the stand-in's
        function = torch.nn.functional.rms_norm
        args, kwargs = (), dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    leaves = pytree.tree_leaves((args, kwargs))
    if kwargs.get("out") is not None or any(isinstance(leaf, Tensor) for leaf in leaves):
        raise FusionError(f"fuse: cannot fuse {name} with out=, or with tensors that are not arguments of the function")
    # The stand-ins have equal sizes, so the function does not broadcast them as it would the real tensors.
    tensors = [leaf for leaf in leaves if isinstance(leaf, Value) and not leaf.is_number]
    rank = max((tensor.ndim for tensor in tensors), default=0)

    def broadcast(value: Value) -> Value:
        if value.is_number or value.ndim < rank:
            return value
        value = functools.reduce(value.builder.expand, [each for each in tensors if each is not value], value)
        value = Value(value.builder, value.index, is_number=False)
        value.is_shared = True
        return value

    args, kwargs = pytree.tree_map_only(Value, broadcast, (args, kwargs))
    try:
        with ThreadPoolExecutor(1) as thread:  # which has none of the caller's modes, autocast or transforms
            first, second = (thread.submit(_traced, function, args, kwargs, sizes).result() for sizes in _SIZES)
    except (RuntimeError, KeyError) as error:
        reason = "it makes a tensor of its own" if isinstance(error, KeyError) else error
        raise FusionError(f"fuse: cannot fuse {name}: {reason}") from None
    nodes = [[getattr(leaf, "index", leaf) for leaf in pytree.tree_leaves(each)] for each in (first, second)]
    if nodes[0] != nodes[1]:
        raise FusionError(f"fuse: cannot fuse {name}, since what it does depends on the sizes of its operands")
    return first


Value.decomposed = staticmethod(decomposed)
