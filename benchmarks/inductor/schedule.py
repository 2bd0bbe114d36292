"""The kernels of a graph that Inductor has scheduled. Each reads its inputs and writes its results once."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import ir, scheduler
from torch._inductor.dependencies import MemoryDep, WeakDep

from tritonops._torch import pytree


def kernel_bytes(graph: Any, constants: set[str] | None) -> Iterator[int]:
    """Yield the bytes of each launch. What depends only on the buffers named in `constants` is done ahead, and free."""
    for node in graph.scheduler.nodes:
        if constants is not None and {read.name for read in node.read_writes.reads} <= constants:
            constants.update(node.get_buffer_names())
        elif isinstance(node, scheduler.NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
            continue
        elif isinstance(node, scheduler.ExternKernelSchedulerNode):
            yield from _library_call(node)
        else:
            yield _written(node.get_nodes()) + _read(graph, node.get_nodes())


def _elements(sizes: Any) -> int:
    return math.prod(map(int, sizes))


def _bytes(value: Any) -> int:
    """Return the size of a buffer or a view. An expanded axis counts once."""
    sizes = value.get_size()
    strides = value.maybe_get_stride() or [1] * len(sizes)
    return (
        _elements(size for size, stride in zip(sizes, strides, strict=True) if stride != 0) * value.get_dtype().itemsize
    )


def _library_call(node: Any) -> list[int]:
    """Count a call of cuDNN, cuBLAS or ATen. A convolution's backward is a launch for each gradient."""
    call = node.node
    inputs = [x for x in pytree.tree_leaves(list(call.inputs)) if isinstance(x, ir.IRNode) and x.has_tensor_output()]
    if getattr(call, "op_overload", None) is torch.ops.aten.convolution_backward.default:
        dy, x, weight = map(_bytes, inputs[:3])
        wanted = call.unflatten_args(call.inputs, call.constant_args)[0][-1]
        return [size for size, is_wanted in zip((dy + x + weight,) * 2 + (dy,), wanted, strict=True) if is_wanted]
    readers = [getattr(user.node, "node", None) for output in node.get_outputs() for user in output.users]
    results = [call] if call.has_tensor_output() else [each for each in readers if isinstance(each, ir.MultiOutput)]
    distinct = {(x.get_name(), str(x.get_layout())): x for x in inputs}
    return [sum(map(_bytes, [*distinct.values(), *results]))]


def _written(parts: list[Any]) -> int:
    """Count what a generated kernel stores. A value that only the kernel itself reads stays in registers."""
    inside, total = {part.get_name() for part in parts}, 0
    for output in (output for part in parts for output in part.get_outputs()):
        is_read_later = any(user.get_name() not in inside for user in output.users if not user.is_weak)
        if is_read_later or output.get_mutations() or output.get_aliases():
            buffer, elements = output.node, _elements(output.node.get_size())
            if isinstance(getattr(buffer, "data", None), ir.Scatter):
                elements = min(elements, _elements(buffer.data.ranges))
            total += elements * buffer.get_dtype().itemsize
    return total


def _read(graph: Any, parts: list[Any]) -> int:
    """Count what a generated kernel loads: of each buffer the slices that it touches, and at most the whole."""
    own = {write.name for part in parts for write in part.read_writes.writes}
    reads = collections.defaultdict(set)
    for read in (read for part in parts for read in part.read_writes.reads):
        if read.name not in own and not isinstance(read, WeakDep):
            reads[read.name].add(read)
    total = 0
    for name, accesses in reads.items():
        buffer = graph.try_get_buffer(graph.scheduler.mutation_real_name.get(name, name))
        while isinstance(buffer, (ir.TensorBox, ir.StorageBox)):
            buffer = buffer.data
        if buffer is not None and buffer.has_tensor_output():
            whole = _elements(buffer.get_size())
            total += min(whole, _touched(accesses, whole)) * buffer.get_dtype().itemsize
    return total


def _touched(accesses: set[Any], whole: int) -> int:
    """Count the elements that some reads of one buffer touch. Those at one offset are one read, in any loop order."""
    spans: dict[Any, int] = {}
    for access in accesses:
        if not isinstance(access, MemoryDep):
            return whole
        if access.is_indirect():
            spans[access] = _elements(access.size)
        else:
            spans[access.get_offset()] = max(spans.get(access.get_offset(), 0), int(access.get_numel()))
    return sum(spans.values())
