"""Programmatic dependent launch (PDL), on sm_90 and later.

A kernel that takes a few microseconds costs about as much again to start. With PDL it starts while the kernel before
it drains, and waits inside until that one's writes are visible.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tritonops.runtime import Target


def dependent_launch(target: Target) -> dict[str, bool]:
    """The launch arguments of a kernel that calls `wait_for_predecessor` before it touches memory."""
    return {"PDL": True, "launch_pdl": True} if target.capability >= 90 else {"PDL": False}


@triton.jit
def wait_for_predecessor(PDL: tl.constexpr) -> None:
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()  # only now, so that the next kernel never overlaps the previous one
