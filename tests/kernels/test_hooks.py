"""Profilers hook Triton's compiler, which then writes the constants of each launch as JSON."""

import dataclasses
import json

import pytest
import torch
import triton

from tritonops.bench.examples import EXAMPLES
from tritonops.offline.compiler import compile_for
from tritonops.runtime import Launch, modes
from tritonops.runtime.targets import TARGETS


@pytest.mark.slow
def test_a_hook_is_shown_every_kernel(monkeypatch):
    shown, launched = set(), set()

    def skip_compiling(*, compile, **_):
        shown.add(json.loads(compile["specialization_data"])["name"].rpartition(".")[2])
        return True

    def show(plan, operands):
        launched.add(plan.kernel.__name__)
        return Launch._of(plan, compile_for(unused, plan, operands))

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", skip_compiling)
    unused = dataclasses.replace(TARGETS["sm_90"], name="hooked")  # kernels are kept by this name, so it has none yet
    with modes.entered(modes.Mode(TARGETS["sm_90"], show)):
        for example in EXAMPLES.values():
            inputs = [torch.zeros(tuple(shape), dtype=torch.bfloat16) for shape in example.shapes]
            inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
            results = example.function(*[x.requires_grad_(example.backward) for x in inputs])
            if example.backward:
                (y := results[0] if isinstance(results, tuple) else results).backward(y.detach())
    assert shown == launched and {"paired_sums_kernel", "join_kernel"} <= shown
