"""Running the host's side of some work, to learn what it launches, without launching or changing anything."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonops.runtime.plans import Plan

aten = torch.ops.aten

ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty)
ALLOCATIONS += (aten.new_empty_strided,)  # type: ignore[assignment]
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)

open_rehearsals: list[Rehearsal] = []  # in any thread; while it is empty, a launch need not look for one


class Bystander(TorchDispatchMode):
    """A mode that only watches PyTorch's own ops, and so must not change the route that ours take."""


class Unrehearsable(Exception):
    """The work depends on the values in a tensor, or has an effect that a rehearsal cannot hold back."""


@functools.cache
def tiny(dtype: torch.dtype, misaligned: bool) -> torch.Tensor:
    return torch.empty(2, dtype=dtype, device="cpu")[misaligned:]


def stand_in(operand: Any) -> Any:
    """An operand with the same type and alignment, which is all that compiling needs, and next to no memory."""
    if isinstance(operand, torch.Tensor):
        return tiny(operand.dtype, bool(operand.data_ptr() % 16))
    if isinstance(operand, TensorDescriptor):
        return dataclasses.replace(operand, base=stand_in(operand.base))
    if isinstance(operand, tuple):
        return tuple.__new__(type(operand), map(stand_in, operand))
    return operand


def tensors_in(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Rehearsal(Bystander):
    """Under it, our kernels are listed and not launched, so results hold rubbish. PyTorch's writes are left out.

    Its other ops do run, since nothing else tells for certain which strides their results get.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[Plan, tuple[Any, ...]]] = []  # with stand-ins for their operands

    def __enter__(self) -> Any:
        open_rehearsals.append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        open_rehearsals.remove(self)
        super().__exit__(*error)

    def launch(self, plan: Plan, operands: tuple[Any, ...]) -> None:
        self.launches.append((plan, stand_in(operands)))

    def note(self, function: Any, *args: Any) -> None:
        """A call of Python's that belongs to the work."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or op.overloadpacket in ALLOCATIONS:
            return op(*args, **kwargs)
        if op.namespace != "aten" or any(tag in op.tags for tag in _READS_VALUES) or torch.Tag.inplace_view in op.tags:
            raise Unrehearsable(f"it calls {op}")
        if op._schema.is_mutable:
            if len(op._schema.returns) != 1 or not op._schema.returns[0].alias_info:
                raise Unrehearsable(f"it calls {op}")
            return kwargs.get("out", args[0])
        # Rubbish does no harm as a float, but it could as an index.
        if op is not aten._to_copy.default and any(t.dtype in (torch.int64, torch.int32) for t in tensors_in(args)):
            raise Unrehearsable(f"it calls {op} on integers")
        return op(*args, **kwargs)


def current_rehearsal() -> Rehearsal | None:
    """Autograd hands its threads the caller's dispatch modes, so backward finds it too."""
    mode = _get_current_dispatch_mode() if open_rehearsals else None
    return mode if isinstance(mode, Rehearsal) else None
