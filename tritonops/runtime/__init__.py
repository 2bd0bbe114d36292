"""The one launch path, its modes, and the tools that stand in for a GPU. Internal."""

from tritonops.runtime.launching import launch, poisoned, scratch
from tritonops.runtime.modes import dry_run, interpret, record, target_for
from tritonops.runtime.plans import Launch, Plan, Spec, cached_plan, spec_of
from tritonops.runtime.targets import Target, register_limit

__all__ = [
    "Launch",
    "Plan",
    "Spec",
    "Target",
    "cached_plan",
    "dry_run",
    "interpret",
    "launch",
    "poisoned",
    "record",
    "register_limit",
    "scratch",
    "spec_of",
    "target_for",
]
