"""Whether anything listens to a module's calls, in which case a fused kernel may not stand in for them."""

from __future__ import annotations

from torch import nn

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = tuple(getattr(nn.modules.module, f"_global{name}") for name in HOOKS)


def has_hooks(module: nn.Module) -> bool:
    return any(GLOBAL_HOOKS) or any([getattr(module, name) for name in HOOKS])  # noqa: C419  (a list is quicker)
