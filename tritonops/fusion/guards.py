"""The check, before each call, that a graph still stands for its forward."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from typing import Any

from torch import Tensor

from tritonops.fusion.state import Place, Reads, is_constant


class Detour(functools.partial):
    """Stands as a submodule's `forward` while one call of an ancestor runs in Python."""


def _is_as_good(new: Any, old: Any) -> bool:
    if new is old or type(new) is type(old) is Detour:
        return True
    return type(new) is type(old) and is_constant(old) and is_constant(new) and repr(new) == repr(old)


class Guard:
    """What `Reads` found, laid out so that checking it is a few loops in C.

    `used` has the places of each tensor that the graph takes, and `facts` the attributes of these that were read.
    """

    def __init__(self, reads: Reads, used: list[list[Place]], facts: Collection[str]) -> None:
        entries = [entry for entry in reads.values.values() if not isinstance(entry[2], Tensor)]
        self._containers, self._keys, self._values = ([entry[i] for entry in entries] for i in range(3))
        self._sized, self._lengths, self._sets = reads.sized, list(map(len, reads.sized)), reads.sets
        self._modules = list(reads.modules.values())
        self._classes = list(map(type, self._modules))

        # A tensor that the graph does not take may have been asked about, or be None by now.
        taken = set(map(id, used))
        places = used + [[place] for some in reads.tensors.values() if id(some) not in taken for place in some]
        self._count = len(used)
        self._holders, self._names = ([some[0][i] for some in places] for i in range(2))
        self._ties = [(index, *place) for index, some in enumerate(used) for place in some[1:]]
        self._facts = operator.attrgetter("__class__", "dtype", "device", "ndim", *facts)
        tensors = self._tensors()
        self._filters = [index for index, tensor in enumerate(tensors[: self._count]) if tensor.ndim > 2]
        self._forms = self._forms_of(tensors)

    def _tensors(self) -> list[Any]:
        return list(map(operator.getitem, self._holders, self._names))

    def _forms_of(self, tensors: list[Tensor]) -> Any:
        taken, others = tensors[: self._count], tensors[self._count :]
        strides, attributes = [taken[i].stride() for i in self._filters], list(map(len, map(vars, tensors)))
        return list(map(self._facts, taken)), strides, list(map(type, others)), attributes

    def current_tensors(self) -> list[Tensor] | None:
        """The parameters and buffers that the graph takes, or None if the graph is stale.

        They are looked up at each call, as `.to()`, `functional_call`, FSDP and pruning replace them.
        """
        try:
            if list(map(len, self._sized)) != self._lengths or list(map(type, self._modules)) != self._classes:
                return None
            values = list(map(operator.getitem, self._containers, self._keys))
            if not all(map(operator.is_, values, self._values)) and not all(map(_is_as_good, values, self._values)):
                return None
            tensors = self._tensors()
            if any(tensors[index] is not holder[name] for index, holder, name in self._ties):
                return None
            is_same = self._forms_of(tensors) == self._forms and all(now == then for now, then in self._sets)
            return tensors[: self._count] if is_same else None
        except (LookupError, AttributeError, TypeError, ValueError):  # gone, or no longer a tensor
            return None
