"""The `dynamic_shapes` of `warm_up`: which sizes of a call vary, and calls with other sizes from those ranges."""

from __future__ import annotations

import inspect
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritonops._torch import pytree
from tritonops.errors import ArgumentError

Sizes = tuple[int, ...]  # a value for each free variable
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Ranges:
    """A call whose sizes vary. Axes with the same `Dim`, or with ones derived from it, vary together."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> None:
        self._variables: dict[Any, range] = {}
        self._axes: list[dict[int, tuple[Any, Any]]] = []  # of each leaf: the variable, and the function of it
        self._leaves, self._structure = pytree.tree_flatten((args, kwargs))
        for name, value, spec in _by_argument(module, args, kwargs, dynamic_shapes):
            self._read(name, value, spec)

    def _read(self, name: str, value: Any, spec: Any) -> None:
        if spec is None:
            self._axes += [{} for _ in pytree.tree_leaves(value)]
        elif isinstance(value, Tensor):
            self._axes.append(dict(self._varying_axes(name, value, spec)))
        elif isinstance(value, dict) and isinstance(spec, dict) and spec.keys() <= value.keys():
            for key, item in value.items():
                self._read(f"{name}[{key!r}]", item, spec.get(key))
        elif isinstance(value, (tuple, list)) and isinstance(spec, (tuple, list)) and len(value) == len(spec):
            for index, pair in enumerate(zip(value, spec, strict=True)):
                self._read(f"{name}[{index}]", *pair)
        else:
            raise _refusal(f"{name} is a {type(value).__name__}, which {spec!r} does not describe")

    def _varying_axes(self, name: str, tensor: Tensor, spec: Any) -> Iterator[tuple[int, tuple[Any, Any]]]:
        if isinstance(spec, (tuple, list)) and len(spec) == tensor.ndim:
            spec = dict(enumerate(spec))
        if not isinstance(spec, dict) or not all(axis in range(-tensor.ndim, tensor.ndim) for axis in spec):
            raise _refusal(f"{name} has {tensor.ndim} axes, so it needs a dict or a tuple of those, got {spec!r}")
        for axis, dim in spec.items():
            if dim is None or dim == tensor.shape[axis] or dim == torch.export.Dim.STATIC:
                continue
            root: Any = getattr(dim, "root", dim)
            size_of = getattr(dim, "fn", int)
            if not isinstance(getattr(root, "max", None), int):
                raise _refusal(f"axis {axis} of {name} needs a torch.export.Dim with a max, got {dim!r}")
            values = range(root.min or 0, root.max + 1)
            values = values[
                next((skipped for skipped, value in enumerate(values) if size_of(value) > 0), len(values)) :
            ]
            key = getattr(root, "__name__", (name, axis))
            known = self._variables.get(key, values)
            self._variables[key] = range(max(known.start, values.start), min(known.stop, values.stop))
            if not self._variables[key]:
                raise _refusal(f"axis {axis} of {name} has no size above 0 in its range")
            yield axis, (key, size_of)

    @property
    def count(self) -> int:
        return math.prod(map(len, self._variables.values()))

    def every(self) -> Iterator[Sizes]:
        return itertools.product(*(values[::-1] for values in self._variables.values()))

    def ends(self) -> list[Sizes]:
        """Return the largest sizes and the smallest."""
        return [tuple(values[end] for values in self._variables.values()) for end in (-1, 0)]

    def typical(self, draw: random.Random) -> Sizes:
        return tuple(map(draw.choice, self._variables.values()))

    def awkward(self, draw: random.Random) -> Sizes:
        """Draw sizes that favour what picks a kernel: the ends of a range, small sizes, and round ones."""

        def size(values: range) -> int:
            small = round(math.exp(draw.uniform(math.log(max(values.start, 1)), math.log(values.stop))))
            value, step = draw.choice([small, draw.choice(values)]), draw.choice([1, 1, 2, 8, 32, 64, 256])
            value = draw.choices([round(value / step) * step, values[0], values[-1]], [8, 1, 1])[0]
            return min(max(value, values[0]), values[-1])

        return tuple(map(size, self._variables.values()))

    def call(self, sizes: Sizes, with_values: bool = False) -> Call:
        """Return the call's arguments at these sizes. Without `with_values`, floats are on the meta device."""
        values = dict(zip(self._variables, sizes, strict=True))
        leaves = [
            _resized(leaf, {axis: size_of(values[key]) for axis, (key, size_of) in axes.items()}, with_values)
            if axes
            else leaf
            for leaf, axes in zip(self._leaves, self._axes, strict=True)
        ]
        return pytree.tree_unflatten(leaves, self._structure)


def _refusal(reason: str) -> ArgumentError:
    return ArgumentError(f"warm_up: dynamic_shapes does not fit the call: {reason}")


def _by_argument(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], specs: Any
) -> Iterator[tuple[str, Any, Any]]:
    """Yield each argument's name, value and entry in `specs`, which names them or lists them in order."""
    if isinstance(specs, torch.export.ShapesCollection):
        specs = specs.dynamic_shapes(module, args, kwargs)
    parameters = list(inspect.signature(module.forward).parameters.values())
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    star = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)
    names = [*getattr(module, "input_names", named), *(f"{star}[{index}]" for index in range(len(args)))][: len(args)]
    names += kwargs
    if isinstance(specs, dict):
        specs = dict(specs)
        specs |= dict(zip(names[len(named) : len(args)], specs.pop(star, None) or (), strict=False))
        if unknown := [key for key in specs if key not in names]:
            raise _refusal(f"it has the key {unknown[0]!r}, but the arguments are {names}")
        specs = list(map(specs.get, names))
    elif not isinstance(specs, (tuple, list)):
        raise _refusal(f"it must be a dict, a tuple or a list, got {type(specs).__name__}")
    elif star and len(specs) > len(named) and _describes_several(specs[len(named)]):
        specs = [*specs[: len(named)], *specs[len(named)], *specs[len(named) + 1 :]]  # as `torch.export` nests *args
    if len(specs) != len(names):
        raise _refusal(f"it has {len(specs)} entries, but the arguments are {names}")
    return zip(names, (*args, *kwargs.values()), specs, strict=True)


def _describes_several(spec: Any) -> bool:
    return isinstance(spec, (tuple, list)) and any(isinstance(item, (dict, tuple, list)) for item in spec)


def _resized(tensor: Tensor, sizes: Mapping[int, int], with_values: bool) -> Tensor:
    """Return a tensor of the same layout with these sizes. Its values repeat the given ones, so indices stay valid."""
    shape, values = list(tensor.shape), tensor.detach()
    with_values = bool(tensor.numel()) and (with_values or not tensor.is_floating_point())
    for axis, size in sizes.items():
        shape[axis] = size
        if with_values:
            values = values.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    order = sorted(range(tensor.ndim), key=lambda axis: 0 if tensor.is_contiguous() else -tensor.stride()[axis])
    result = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device if with_values else "meta")
    return (result.copy_(values) if with_values else result).requires_grad_(tensor.requires_grad)
