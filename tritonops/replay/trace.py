"""Running the host's side of some work, to learn what it launches, without launching or changing anything."""

from __future__ import annotations

from typing import Any

import torch

from tritonops import _torch
from tritonops.runtime.operands import stand_in, tensors_in
from tritonops.runtime.plans import Plan
from tritonops.runtime.routes import PassiveMode, open_traces

aten = torch.ops.aten

ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty)
ALLOCATIONS += (aten.new_empty_strided,)  # type: ignore[assignment]
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class Untraceable(Exception):
    """Raised when work depends on the values in a tensor, or has an effect that a trace cannot hold back."""


class Trace(PassiveMode):
    """Lists our kernels without launching them, so results hold rubbish. PyTorch's writes are left out.

    Its other ops do run, since nothing else tells for certain which strides their results get.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[Plan, tuple[Any, ...]]] = []  # with stand-ins for their operands

    def __enter__(self) -> Any:
        open_traces.append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        open_traces.remove(self)
        super().__exit__(*error)

    def launch(self, plan: Plan, operands: tuple[Any, ...]) -> None:
        self.launches.append((plan, stand_in(operands)))

    def note(self, function: Any, *args: Any) -> None:
        """Take note of a Python call that belongs to the work. A plain trace ignores it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or op.overloadpacket in ALLOCATIONS:
            return op(*args, **kwargs)
        if op.namespace != "aten" or any(tag in op.tags for tag in _READS_VALUES) or torch.Tag.inplace_view in op.tags:
            raise Untraceable(f"it calls {op}")
        if _torch.schema_of(op).is_mutable:
            if len(_torch.schema_of(op).returns) != 1 or not _torch.schema_of(op).returns[0].alias_info:
                raise Untraceable(f"it calls {op}")
            return kwargs.get("out", args[0])
        # Rubbish does no harm as a float, but it could as an index.
        if op is not aten._to_copy.default and any(t.dtype in (torch.int64, torch.int32) for t in tensors_in(args)):
            raise Untraceable(f"it calls {op} on integers")
        return op(*args, **kwargs)
