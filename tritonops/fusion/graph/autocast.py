"""What autocast does to a call in a graph, by PyTorch's own rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tritonops import _torch
from tritonops._torch import FakeTensorMode, no_dispatch_modes, pytree
from tritonops.autograd.common.arguments import widened
from tritonops.codegen.builder import Value
from tritonops.fusion.graph.tracer import is_tracing_for_us
from tritonops.runtime.autocast import RULED_OPS


def is_widened(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], device: str) -> bool:
    """Whether the autocast that is now on changes the dtype of this call's result, were its tensors on `device`.

    The tensors may be the generator's values, as only dtypes and ranks matter. The call is tried on fakes, since a
    name does not tell: on a GPU, `1 / x` is float32 where `y / x` is not.
    """

    def fake(tensor: Any) -> Any:
        if isinstance(tensor, Value) and tensor.is_number:
            return 2.0 if tensor.dtype.is_floating_point else 2
        return torch.empty((2,) * tensor.ndim, dtype=tensor.dtype, device=device)

    with no_dispatch_modes(), FakeTensorMode():
        args, kwargs = pytree.tree_map_only((Tensor, Value), fake, (args, kwargs))
        with _torch.no_autocast():
            plain = function(*args, **kwargs)
        return function(*args, **kwargs).dtype != plain.dtype


def _resize(name: str, decomposition: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return decomposition(widened(name, input)[0] if is_tracing_for_us() else input, *args, **kwargs)


def _make_examples_follow_autocast() -> None:
    """Correct the dtype that Dynamo gives an interpolation under autocast, in the graphs that it captures for us.

    Dynamo decomposes that op before autocast has seen it. The wrong dtype would reach every later example, and the
    model's own code wherever it reads `y.dtype`.
    """
    for name in RULED_OPS["cuda"] | RULED_OPS["cpu"]:
        if op := getattr(getattr(torch.ops.aten, name, None), "vec", None):
            op.py_kernels |= {key: functools.partial(_resize, name, each) for key, each in op.py_kernels.items()}
            op._dispatch_cache.clear()


_make_examples_follow_autocast()
