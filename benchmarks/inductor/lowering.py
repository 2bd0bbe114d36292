"""Runs torch.compile's real pipeline on fake CUDA tensors, and stops where it would generate code.

The rival gets its best: channels-last throughout and, in inference, frozen weights with the batch norms folded in.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._inductor import compile_fx, config, output_code
from torch._inductor.graph import GraphLowering

from benchmarks.inductor.absent_card import an_h100
from benchmarks.inductor.schedule import kernel_bytes
from benchmarks.models import MODELS
from tritonops._torch import FakeTensorMode, no_dispatch_modes
from tritonops.fusion.counting import count_step, scratch_copy
from tritonops.geometry import dense_strides

_SETTINGS = {
    "force_disable_caches": True,
    "force_layout_optimization": True,
    # These would need a card to run on.
    "shape_padding": False,
    "joint_graph_constant_folding": False,
    "compile_threads": 1,
}


def _fold_batch_norms(module: fx.GraphModule) -> None:
    """Make each batch norm after a convolution that one's bias, as freezing does. Only the shapes matter here."""

    def name(node: Any) -> str:
        return getattr(getattr(node, "target", None), "__name__", "")

    for norm in [node for node in module.graph.nodes if name(node) == "batch_norm"]:
        conv, mean = norm.args[:2]
        if name(conv) in ("conv1d", "conv2d", "conv3d") and len(conv.users) == 1 and len(conv.args) > 2 and mean:
            conv.update_arg(2, mean)
            norm.replace_all_uses_with(conv)
            module.graph.erase_node(norm)
    module.recompile()


class _Counter:
    """A backend for torch.compile that notes each kernel's bytes. Its graphs return fake tensors."""

    def __init__(self, training: bool) -> None:
        self.training, self.mode = training, FakeTensorMode(allow_non_fake_inputs=True)
        self.kernels, self.weights, self.has_backward = list[int](), list[int](), False

    def fake(self, tensor: Tensor) -> Tensor:
        strides = dense_strides(tensor.shape, tensor.ndim > 3)
        with self.mode:
            fake = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cuda:0")
        return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake

    def backend(self, module: fx.GraphModule, examples: list[Tensor]) -> Any:
        if not self.training:
            _fold_batch_norms(module)
        return compile_fx.compile_fx(module, examples, inner_compile=self._lower)

    def _lower(self, module: fx.GraphModule, examples: Any, **options: Any) -> Any:
        self.weights = list(options.get("static_input_idxs", ()))
        return compile_fx.compile_fx_inner(module, examples, **options)

    def schedule(self, graph: Any) -> Any:
        """Count a lowered graph, in place of generating its code."""
        graph.init_wrapper_code()
        graph._update_scheduler()
        frozen = {graph.graph_input_names[place] for place in self.weights} | set(graph.constants)
        self.kernels += kernel_bytes(graph, None if self.training else frozen)
        self.has_backward |= graph.is_backward
        graph.cache_key, graph.cache_path, graph.cache_linemap = "none", None, []
        results = [self._like(output) if output.has_tensor_output() else None for output in graph.graph_outputs]
        return types.SimpleNamespace(call=lambda _: list(results))

    def _like(self, buffer: Any) -> Tensor:
        sizes, strides = ([*map(int, each)] for each in (buffer.get_size(), buffer.get_stride()))
        with no_dispatch_modes(), self.mode:
            return torch.empty_strided(sizes, strides, dtype=buffer.get_dtype(), device=buffer.get_device())


def count(model: nn.Module, x: Tensor) -> dict[str, int]:
    """Return the `launches` and bytes `moved` of a step in the model's mode, under bfloat16 autocast.

    Call it in a process of its own.
    """
    counter = _Counter(model.training)
    with contextlib.ExitStack() as stack:
        for context in (
            an_h100(),
            config.patch(_SETTINGS),
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            mock.patch.object(GraphLowering, "compile_to_module", lambda graph: counter.schedule(graph)),
            mock.patch.object(GraphLowering, "count_bytes", return_value=(0, [], [])),
            mock.patch.object(compile_fx, "copy_misaligned_inputs", create=True),
            mock.patch.object(output_code, "maybe_realign_inputs"),
        ):
            stack.enter_context(context)
        model = scratch_copy(model, counter.fake)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        with torch.set_grad_enabled(model.training), torch.autocast("cuda", torch.bfloat16):
            torch.compile(model, backend=counter.backend, dynamic=False)(counter.fake(x))
    if model.training and not counter.has_backward:
        raise RuntimeError("Inductor lowered no backward, so the count would be too low")
    return {"launches": len(counter.kernels), "moved": sum(counter.kernels)}


def count_model(name: str, step: str) -> Iterator[dict[str, int]]:
    """Count a model of the suite, as a task for a worker."""
    model, x = MODELS[name].build().train(step == "training"), torch.empty(MODELS[name].shape)
    if not model.training:  # A detector makes its anchors at its first call.
        count_step(model, (x,), {}, backward=False)
    yield count(model, x)
