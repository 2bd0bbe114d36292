"""Every private name of PyTorch that we use. tests/test_torch.py has a check of each, which fails if it changes.

Those of the compiler are in `compiler`, since importing that takes seconds.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo.guards import TensorGuards as TensorGuards
from torch._C._functorch import TransformType as TransformType
from torch._C._functorch import get_interpreter_stack as get_interpreter_stack
from torch._C._functorch import is_batchedtensor as is_batchedtensor
from torch._C._functorch import is_legacy_batchedtensor as is_legacy_batchedtensor
from torch._guards import TracingContext as TracingContext
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.modules import batchnorm, conv, dropout, instancenorm, pooling
from torch.utils import _python_dispatch, _pytree

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C

pytree = _pytree

# Tensors
has_storage = _C._has_storage
shares_memory = _C._is_alias_of
version_of = operator.attrgetter("_version")
increment_versions = _C._increment_version
is_view = torch.Tensor._is_view
is_zero_tensor = torch.Tensor._is_zerotensor
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
check = torch._check

# Ops
schema_of = operator.attrgetter("_schema")
ops_with_kernel = _C._dispatch_get_registrations_for_dispatch_key
scoped_library = torch.library._scoped_library
nn_builtins = _C._nn
copy_each = torch._foreach_copy_
copy_each_op = torch.ops.aten._foreach_copy_.default
broadcast_prelu = torch.ops.aten._prelu_kernel
assert_metadata = torch.ops.aten._assert_tensor_metadata.default
untracked_view = torch.ops.aten._unsafe_view.default
get_data = _C._autograd._get_data_attr
set_grad_enabled = _C._set_grad_enabled
log_api_usage = _C._log_api_usage_once
EMPTY_STRIDED = {"cpu": _C._dynamo.guards._empty_strided_cpu, "cuda": _C._dynamo.guards._empty_strided_cuda}
current_stream_handle: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # A build for the CPU has none.

# Autograd, autocast and transforms
any_requires_grad = _C._any_requires_grad
is_graph_retained = _C._autograd._get_current_graph_task_keep_graph
is_forward_ad_enabled = _C._is_fwd_grad_enabled
enable_record_function = torch.autograd._enable_record_function
no_autocast = _C._DisableAutocast
is_any_autocast_enabled = _C._is_any_autocast_enabled
are_transforms_active = _C._are_functorch_transforms_active
add_legacy_batch_dim = torch._add_batch_dim
remove_legacy_batch_dim = torch._remove_batch_dim
jit_trace = _C._get_tracing_state

# Dispatch modes
TorchDispatchMode = _python_dispatch.TorchDispatchMode
count_dispatch_modes = _C._len_torch_dispatch_stack
dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
current_dispatch_mode = _python_dispatch._get_current_dispatch_mode
no_dispatch_modes = _python_dispatch._disable_current_modes
push_dispatch_mode = _python_dispatch._push_mode
pop_dispatch_mode = _python_dispatch._pop_mode

# Function modes
count_function_modes = _C._len_torch_function_stack
current_function_mode = torch.overrides._get_current_function_mode
without_top_function_mode = torch.overrides._pop_mode_temporarily
is_torch_function_enabled = _C._is_torch_function_enabled
no_torch_function = _C.DisableTorchFunction
disabled_torch_function = _C._disabled_torch_function_impl

# The base classes of layers
BatchNormBase = batchnorm._BatchNorm
NormBase = batchnorm._NormBase
InstanceNormBase = instancenorm._InstanceNorm
ConvBase = conv._ConvNd
ConvTransposeBase = conv._ConvTransposeNd
DropoutBase = dropout._DropoutNd
AdaptiveAvgPoolBase = pooling._AdaptiveAvgPoolNd
AdaptiveMaxPoolBase = pooling._AdaptiveMaxPoolNd
AvgPoolBase = pooling._AvgPoolNd
LPPoolBase = pooling._LPPoolNd
MaxPoolBase = pooling._MaxPoolNd


def saved_tensor_hooks() -> Any:
    """Return the innermost pair of hooks on saved tensors, such as a checkpoint's, or None."""
    return _C._autograd._top_saved_tensors_default_hooks(True)


def is_in_backward() -> bool:
    """Whether autograd's engine is running this code."""
    return _C._current_graph_task_id() != -1


def is_in_dual_level() -> bool:
    """Whether forward-mode differentiation is under way."""
    return forward_ad._current_level >= 0


def constant_under_compile(function: _F) -> _F:
    """Do what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
