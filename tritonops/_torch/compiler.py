"""The private names of Dynamo, fx and Inductor that we use. `fusion.blind_spots` also reads the tracer's own state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import OptimizedModule as OptimizedModule
from torch._dynamo import symbolic_convert as symbolic_convert
from torch._dynamo import variables as variables
from torch._dynamo.convert_frame import compile_lock as compile_lock
from torch._dynamo.eval_frame import innermost_backend as innermost_backend
from torch._dynamo.exc import TorchDynamoException as TorchDynamoException
from torch._dynamo.exc import Unsupported as Unsupported
from torch._dynamo.guards import GuardBuilder as GuardBuilder
from torch._dynamo.guards import install_guard as install_guard
from torch._dynamo.guards import is_recompiles_enabled as is_recompiles_enabled
from torch._dynamo.guards import recompiles_log as recompiles_log
from torch._dynamo.source import AttrSource as AttrSource
from torch._dynamo.source import GlobalStateSource as GlobalStateSource
from torch._dynamo.source import LocalSource as LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslator as InstructionTranslator
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable as TensorVariable
from torch._dynamo.variables import VariableTracker as VariableTracker
from torch.fx import _lazy_graph_module
from torch.fx._symbolic_trace import is_fx_symbolic_tracing as is_fx_symbolic_tracing
from torch.fx.experimental import _config, proxy_tensor
from torch.utils._sympy.interp import sympy_interp as sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis as PythonReferenceAnalysis

dynamo_config: Any = torch._dynamo.config
shape_config: Any = _config
run_without_compiling = torch._dynamo.run
cache_entries = torch._dynamo.eval_frame._debug_get_cache_entry_list
LazyGraphModule = _lazy_graph_module._LazyGraphModule
# Inside it, the tracer of `torch.export` does not record a switch of gradients or autocast.
without_recorded_switches = proxy_tensor._temp_remove_pre_dispatch_torch_function_mode
BEFORE_A_GUARD = "_check_frozen"  # the method that a ShapeEnv calls before it adds a guard, and has changed nothing


def traced_tensors() -> list[torch.Tensor]:
    """Return the live tensors for which the current `make_fx` has a node."""
    return list(proxy_tensor.get_proxy_mode().tracer.tensor_tracker.keys())  # type: ignore[union-attr]


def track_as(tensor: torch.Tensor, known: torch.Tensor) -> None:
    """Let `tensor` stand for the same node of the current `make_fx` as `known` does."""
    tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
    if (slot := proxy_tensor.get_proxy_slot(known, tracer, None)) is not None:
        proxy_tensor.track_tensor(tensor, slot.proxy, constant=None, tracer=tracer)


def compile_with_inductor(module: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
    """Compile a graph that holds our functions. The cache is off, as it knows those only by names that may repeat."""
    from torch._inductor.compile_fx import compile_fx

    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(module, example_inputs)
