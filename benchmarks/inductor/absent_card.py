"""Answers what Dynamo, AOTAutograd and Inductor ask of CUDA as an H100 would, so that they compile without one."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx
from torch._prims_common import suggest_memory_format
from torch.utils._triton import has_triton

_H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    is_integrated=0,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=65536,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
    shared_memory_per_multiprocessor=228 << 10,
)


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


class _NoDeviceGuard(contextlib.nullcontext[None]):
    def __init__(self, *_: Any) -> None:
        super().__init__()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    """Call a fused attention kernel. Without a card, PyTorch would spell attention out."""
    narrow = (tensor.bfloat16() for tensor in (query, key, value))
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(*narrow, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _cudnn_layout(input: Tensor, weight: Tensor, _: Any) -> torch.memory_format:
    layout = suggest_memory_format(input)
    return suggest_memory_format(weight) if layout == torch.contiguous_format else layout


def _edge(tensor: Tensor) -> tuple[Any, int]:
    with torch.enable_grad():
        edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


@torch.no_grad()
def _run_backward(
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    _: bool,
    __: bool,
    inputs: Sequence[Tensor],
    *___: Any,
    **____: Any,
) -> tuple[Tensor | None, ...]:
    """Do the work of autograd's engine, in its order. The engine itself would ask the driver for streams."""
    sums: dict[tuple[Any, int], Tensor] = {}

    def accumulate(edges: Sequence[tuple[Any, int]], values: Sequence[Tensor | None]) -> None:
        for (node, slot), grad in zip(edges, values, strict=False):
            if node is not None and grad is not None:
                form = node._input_metadata[slot]
                grad = grad if tuple(grad.shape) == tuple(form.shape) else grad.sum_to_size(form.shape)
                grad = grad if grad.dtype == form.dtype else grad.to(form.dtype)
                sums[node, slot] = sums[node, slot] + grad if (node, slot) in sums else grad

    roots, wanted = list(map(_edge, outputs)), list(map(_edge, inputs))
    nodes, front = set[Any](), {node for node, _ in roots}
    while front:
        nodes |= front
        front = {earlier for node in front for earlier, _ in node.next_functions} - nodes - {None}
    accumulate(roots, grads)
    for node in sorted((node for node in nodes if node.next_functions), key=lambda node: -node._sequence_nr()):
        given = [sums.get((node, slot)) for slot in range(len(node._input_metadata))]
        if any(grad is not None for grad in given):
            made = getattr(node, "apply", node)(*given)
            accumulate(node.next_functions, made if isinstance(made, tuple) else (made,))
    return tuple(map(sums.get, wanted))


@contextlib.contextmanager
def an_h100() -> Iterator[None]:
    """Let fake CUDA tensors be traced and lowered. Some of PyTorch's caches remember the card afterwards."""
    card = {"get_device_properties": _always(_H100), "current_device": _always(0)}
    device = card | {"device": _NoDeviceGuard, "is_bf16_supported": _always(True)}
    answers: list[tuple[Any, dict[str, Any]]] = [
        (torch.cuda, device | {"get_device_capability": _always((9, 0)), "get_device_name": _always(_H100.name)}),
        (torch.cuda, {"_lazy_init": _always(None)}),
        (torch.cuda.amp.common, {"amp_definitely_not_available": _always(False)}),
        (CudaInterface, device | {"is_available": _always(True), "raise_if_triton_unavailable": _always(None)}),
        (CudaInterface.Worker, card),
        (torch._C, {"_select_conv_backend": _always(torch._C._ConvBackend.Cudnn)}),  # type: ignore[attr-defined]
        (torch._C, {"_conv_determine_backend_memory_format": _cudnn_layout}),
        (torch.nn.functional, {"scaled_dot_product_attention": _attention}),
        (torch.autograd, {"_engine_run_backward": _run_backward}),
        (compile_fx, {"_check_triton_bf16_support": _always(None)}),
    ]
    torch._C._ensureCUDADeviceGuardSet()
    has_triton.cache_clear()
    with contextlib.ExitStack() as stack:
        for owner, values in answers:
            stack.enter_context(mock.patch.multiple(owner, **values))
        yield
