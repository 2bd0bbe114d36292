"""Faults that a GPU would let pass in silence, caught in the interpreter.

Each pointer carries the number of its tensor in its top byte, so an access is checked against the view that it came
from, even where it lands inside another tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from tritonops.errors import SanitizerError
from tritonops.offline.patches import Patches
from tritonops.runtime.plans import Traffic

Method = Callable[..., Any]

_TAG_SHIFT = 56
_ADDRESS_MASK = np.uint64((1 << _TAG_SHIFT) - 1)
_NOBODY = np.iinfo(np.int32).max
_WRAPPING_OPS = (np.add, np.subtract, np.multiply)


class _View:
    """One tensor argument, and which program first read and which wrote each of its elements."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self.start, self.itemsize = name, tensor.data_ptr(), tensor.element_size()
        axes = sorted(
            (step, size) for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and step
        )
        self.axes: list[tuple[int, int]] = []  # (stride, size), innermost first, with no gap or overlap inside one
        self.size = int(tensor.numel() > 0)
        reach = 1
        for step, size in axes:
            reach += (size - 1) * step
            inner_step, inner_size = self.axes[-1] if self.axes else (1, 0)
            if step < reach - (size - 1) * step:  # overlapping windows: all that can be checked is their extent
                self.axes = [(1, reach)]
            elif step == inner_step * inner_size:
                self.axes[-1] = (inner_step, inner_size * size)
            else:
                self.axes.append((step, size))
        for _, size in self.axes:
            self.size *= size
        self.writer: np.ndarray | None = None

    @functools.cached_property
    def first_reader(self) -> np.ndarray:
        return np.full(self.size, _NOBODY, np.int32)

    def elements(self, offsets: np.ndarray) -> np.ndarray | None:
        """Number the elements at these byte offsets; None if one is not the view's."""
        rest, stray = np.divmod(offsets, self.itemsize)
        if not self.size or offsets.min() < 0 or stray.any():
            return None
        if len(self.axes) == 1 and self.axes[0][0] == 1:
            return rest if rest.max() < self.size else None
        number = np.zeros_like(rest)
        for step, size in reversed(self.axes):
            index, rest = np.divmod(rest, step)
            if index.max() >= size:
                return None
            number = number * size + index
        return None if rest.any() else number


def _tensors_in(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, tuple):
        for position, item in enumerate(value):
            yield from _tensors_in(f"{name}[{position}]", item)
    elif isinstance(value, (torch.Tensor, TensorDescriptor)):
        yield name, value if isinstance(value, torch.Tensor) else value.base


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Sanitizer:
    """Watches one launch."""

    def __init__(self, kernel: str, arguments: dict[str, Any]) -> None:
        self.kernel, self.program, self.traffic = kernel, -1, Traffic()
        self.box: TensorHandle | None = None  # the pointers of the latest access through a descriptor
        self.views: list[_View] = []
        self.tags: dict[tuple[Any, ...], int] = {}
        for argument in arguments.items():
            for name, tensor in _tensors_in(*argument):
                if _identity(tensor) not in self.tags:
                    self.views.append(_View(name, tensor))
                    self.tags[_identity(tensor)] = len(self.views)
        if len(self.views) > 255:
            raise SanitizerError(f"{kernel}: the sanitizer can follow 255 tensors, and got {len(self.views)}")

    def watch_builder(self, patches: Patches) -> None:
        builder = stock.interpreter_builder
        patches.wrap(stock, "_implicit_cvt", self._tag_pointer)
        materialize = stock.TensorDescHandle.materialize_pointers
        patches.set(stock.TensorDescHandle, "materialize_pointers", lambda *args: self._note_box(*materialize(*args)))
        patches.wrap(builder, "set_grid_idx", self._start_program)
        patches.wrap(builder, "create_masked_load", self._load)
        patches.wrap(builder, "create_masked_store", self._store)
        patches.wrap(builder, "create_atomic_rmw", self._atomic)
        patches.wrap(builder, "create_dot", self._dot)
        patches.wrap(builder, "binary_op", self._arithmetic)

    def watch_hints(self, scope: Any) -> None:
        for name in ("multiple_of", "max_contiguous", "max_constancy"):
            scope.set_attr(tl, name, functools.partial(self._hint, name, getattr(tl, name)))

    def _fail(self, fault: str) -> NoReturn:
        raise SanitizerError(f"{self.kernel}, program {stock.interpreter_builder.grid_idx}: {fault}")

    def _tag_pointer(self, method: Method, value: Any) -> Any:
        converted = method(value)
        if isinstance(value, torch.Tensor):
            converted.handle.data |= np.uint64(self.tags[_identity(value)] << _TAG_SHIFT)
        return converted

    def _note_box(self, pointers: TensorHandle, mask: Any) -> tuple[TensorHandle, Any]:
        self.box = pointers
        return pointers, mask

    def _start_program(self, method: Method, *index: int) -> None:
        self.program += 1
        method(*index)

    def _accesses(self, verb: str, pointers: TensorHandle, mask: Any) -> Iterator[tuple[_View, np.ndarray]]:
        """Yield the views that the unmasked lanes touch, each with its elements."""
        from_descriptor = pointers is self.box  # TMA forms no address for a masked lane
        active = np.broadcast_to(mask if isinstance(mask, np.ndarray) else mask.data, pointers.data.shape)
        tags = pointers.data >> np.uint64(_TAG_SHIFT)
        lowest, highest = int(tags.min()), int(tags.max())
        for tag in (lowest,) if lowest == highest else np.unique(tags).tolist():
            lanes = active if lowest == highest else active & (tags == tag)
            if not 1 <= tag <= len(self.views):
                if lanes.any():
                    self._fail(f"{verb} outside every tensor")
                continue
            view = self.views[tag - 1]
            offsets = (pointers.data & _ADDRESS_MASK).view(np.int64) - view.start
            touched = offsets[lanes]
            if touched.size:
                elements = view.elements(touched)
                if elements is None:
                    first, last = touched.min() // view.itemsize, touched.max() // view.itemsize
                    self._fail(f"{verb} outside {view.name}, among offsets {first} to {last}")
                yield view, elements
            if not from_descriptor and offsets[tags == tag].min() < 0:
                self._fail(f"a masked lane {verb} at a negative offset in {view.name}, which can fault on sm_100")

    def _load(self, method: Method, pointers: TensorHandle, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        for view, elements in self._accesses("loads", pointers, mask):
            if view.writer is not None and not np.isin(view.writer[elements], (_NOBODY, self.program)).all():
                self._fail(f"race: loads from {view.name} what another program stored")
            view.first_reader[elements] = np.minimum(view.first_reader[elements], self.program)
            self.traffic.loaded += elements.size * view.itemsize
        dtype = pointers.get_element_ty()
        if other is not None and dtype.is_int() and dtype.primitive_bitwidth < 32 and (other.data < 0).any():
            self._fail("a negative `other` in a load of small integers, which Triton packs wrongly; use load_or")
        # Compiled code leaves these lanes undefined. The interpreter takes an `other` of one zero for None.
        if other is None and dtype.is_floating() and pointers.data.size > 1:
            ones = np.full(pointers.data.shape, -1, f"i{dtype.primitive_bitwidth // 8}")
            other = TensorHandle(ones.view(stock._get_np_dtype(dtype)), dtype)
        return method(_untagged(pointers), mask, other, *args, **kwargs)

    def _store(self, method: Method, pointers: TensorHandle, value: Any, mask: Any, *args: Any) -> Any:
        for view, elements in self._accesses("stores", pointers, mask):
            if view.writer is None:
                view.writer = np.full(view.size, _NOBODY, np.int32)
            if (view.writer[elements] < self.program).any():
                self._fail(f"race: stores to {view.name} where another program stored")
            if (view.first_reader[elements] < self.program).any():
                self._fail(f"race: stores to {view.name} where another program loaded")
            lanes = np.arange(elements.size, dtype=np.int32)
            view.writer[elements] = lanes
            if (view.writer[elements] != lanes).any():
                self._fail(f"two lanes store to one element of {view.name}")
            view.writer[elements] = self.program
            self.traffic.stored += elements.size * view.itemsize
        return method(_untagged(pointers), value, mask, *args)

    def _atomic(self, method: Method, op: Any, pointers: TensorHandle, value: Any, mask: Any, *args: Any) -> Any:
        if value.dtype.is_floating():
            self._fail("a floating-point atomic, whose result depends on the order of programs")
        for view, elements in self._accesses("updates", pointers, mask):
            self.traffic.stored += elements.size * view.itemsize
        return method(op, _untagged(pointers), value, mask, *args)

    def _dot(self, method: Method, left: TensorHandle, right: TensorHandle, *args: Any) -> Any:
        self.traffic.multiply_adds += left.data.size * right.data.shape[-1]
        return method(left, right, *args)

    def _arithmetic(self, method: Method, left: TensorHandle, right: TensorHandle, op: Method) -> TensorHandle:
        result = method(left, right, op)
        checked = left.data.dtype == np.int32 and op in _WRAPPING_OPS
        if checked and (op(left.data, right.data, dtype=np.int64) != result.data).any():
            self._fail(f"int32 overflow in {op.__name__}")
        return result

    def _hint(self, name: str, method: Method, value: Any, claims: Any) -> Any:
        if isinstance(value, tl.tensor):
            data = value.handle.data.astype(np.int64)
            unit = max(value.dtype.element_ty.primitive_bitwidth // 8, 1) if value.dtype.is_ptr() else 1
            for axis, claim in enumerate(claims if isinstance(claims, (list, tuple)) else [claims]):
                if not _hint_holds(name, np.moveaxis(data, axis, -1), int(claim), unit):
                    self._fail(f"false hint: tl.{name}(..., {int(claim)}) along axis {axis}")
        return method(value, claims)


def _untagged(pointers: TensorHandle) -> TensorHandle:
    return TensorHandle(pointers.data & _ADDRESS_MASK, pointers.dtype)


def _hint_holds(name: str, rows: np.ndarray, claim: int, unit: int) -> bool:
    if name == "multiple_of":  # a claim about the first element of each run of consecutive ones
        starts = np.diff(rows, prepend=rows[..., :1]) != unit
        return not (rows[starts] % claim).any()
    groups = rows.reshape(-1, min(claim, rows.shape[-1]))
    return bool((np.diff(groups) == (unit if name == "max_contiguous" else 0)).all())
