"""Gives CPU tensors the autocast of a GPU, so that a step which is planned on a CPU has the dtypes that it will have.

The rules are PyTorch's own. Each call is first made on stand-ins that claim to be on a GPU, and stopped as soon as
autocast has cast them. The same casts are then made of the real tensors.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritonops import _torch
from tritonops._torch import no_dispatch_modes, pytree
from tritonops.offline.patches import Patches
from tritonops.runtime.autocast import RULED_OPS, rules_of

_KEY = "AutocastCPU"


class _Reached(Exception):
    """Holds the op, the arguments and the keywords that autocast has handed on."""


class _StandIn(Tensor):
    source: Tensor

    __torch_function__ = _torch.disabled_torch_function

    @staticmethod
    def __new__(cls: Any, source: Tensor, dtype: torch.dtype | None = None) -> Any:
        shape, dtype = (1,) * source.ndim, dtype or source.dtype
        stand_in: Any = _torch.make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cuda:0"))
        stand_in.source = source
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.to.dtype:
            return cls(args[0].source, args[1])
        raise _Reached(op, args, kwargs or {})


def _call_on_a_gpu(op: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Return the call that a GPU's autocast would make of this one, on stand-ins."""
    # Inference mode leaves a composite op whole.
    with no_dispatch_modes(), torch.inference_mode(), contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        stack.callback(torch.set_autocast_dtype, "cuda", torch.get_autocast_dtype("cuda"))
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
        args, kwargs = pytree.tree_map_only(Tensor, _StandIn, (args, kwargs))
        try:
            op(*args, **kwargs)
        except _Reached as reached:
            return reached.args
    raise AssertionError(f"{op} did not reach its operands")


def _kernel(op: Any, of_the_cpu: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = _call_on_a_gpu(op, args, kwargs)
    dtypes = {leaf.dtype for leaf in pytree.tree_leaves(call[1:]) if isinstance(leaf, _StandIn)}
    if of_the_cpu and dtypes == {torch.get_autocast_dtype("cpu")}:  # The CPU's rule then also caches a weight's cast.
        return of_the_cpu.call_boxed(keys, *args, **kwargs)
    with _torch.no_autocast():
        args, kwargs = pytree.tree_map_only(_StandIn, lambda each: each.source.to(each.dtype), call[1:])
        return call[0](*args, **kwargs)


def _replace_rules(library: torch.library.Library) -> None:
    for name in RULED_OPS["cpu"] - RULED_OPS["cuda"]:
        library.impl(name, torch.library.fallthrough_kernel, _KEY)
    for name in RULED_OPS["cuda"]:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        of_the_cpu = torch.library.get_kernel(op, _KEY) if name in RULED_OPS["cpu"] else None
        library.impl(name, functools.partial(_kernel, op, of_the_cpu), _KEY, with_keyset=True)


def _redirect_regions(patches: Patches) -> None:
    """Turn each region that this thread enters for "cuda" into one for the CPU."""
    thread, enter, exit = threading.get_ident(), torch.autocast.__enter__, torch.autocast.__exit__
    stand_ins: list[torch.autocast] = []

    def is_redirected(region: torch.autocast) -> bool:
        return region.device == "cuda" and threading.get_ident() == thread

    def enter_either(region: torch.autocast) -> Any:
        if is_redirected(region):
            stand_ins.append(region := torch.autocast("cpu", region.fast_dtype, region._enabled))
        return enter(region)

    patches.set(torch.autocast, "__enter__", enter_either)
    patches.set(torch.autocast, "__exit__", lambda r, *error: exit(stand_ins.pop() if is_redirected(r) else r, *error))


@contextlib.contextmanager
def cuda_autocast() -> Iterator[None]:
    """Make CPU tensors follow CUDA's autocast rules, and this thread's `torch.autocast("cuda")` reach them."""
    with Patches() as patches:
        if rules_of["cpu"] != "cuda":
            library = patches.enter_context(_torch.scoped_library("aten", "IMPL"))
            with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                _replace_rules(library)
            patches.callback(rules_of.update, dict(rules_of))
            rules_of["cpu"] = "cuda"
            if torch.is_autocast_enabled("cuda"):
                patches.enter_context(torch.autocast("cpu", torch.get_autocast_dtype("cuda")))
            _redirect_regions(patches)
        yield
