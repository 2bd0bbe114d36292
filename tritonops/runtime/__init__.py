"""What a launch on a GPU needs: plans, targets, the one launch path and the tuning cache. Internal."""

from tritonops.runtime.launching import launch, poisoned, scratch
from tritonops.runtime.modes import record, target_for
from tritonops.runtime.plans import Launch, Plan, Spec, cached_plan, spec_of
from tritonops.runtime.targets import Target, register_limit

__all__ = [
    "Launch",
    "Plan",
    "Spec",
    "Target",
    "cached_plan",
    "launch",
    "poisoned",
    "record",
    "register_limit",
    "scratch",
    "spec_of",
    "target_for",
]
