"""One planted fault of each kind."""

import pytest
import torch
import triton
import triton.language as tl

import tritonops
from tritonops.runtime import Plan, launch, scratch


@triton.jit
def copy_kernel(y, x, stride, FAULT: tl.constexpr):
    lane = tl.arange(0, 8)
    index = tl.program_id(0) * 8 + lane
    source, mask = index * stride, index < 12
    if FAULT == "load past the end":
        mask = index < 13
    elif FAULT == "load between rows":
        source += 1
    elif FAULT == "negative masked lane":
        source = tl.where(mask, source, -4)
    elif FAULT == "false multiple_of":
        source = tl.multiple_of(source, 4)
    elif FAULT == "false max_contiguous":
        source = tl.max_contiguous(source, 8)
    elif FAULT == "overflow":
        source += index * 2**30 * 0
    value = tl.load(x + source, mask)
    if FAULT == "store past the end":
        mask = index < 13
    elif FAULT == "two programs store":
        index = lane
    elif FAULT == "two lanes store":
        index = index // 2 * 2
    elif FAULT == "load after store":
        value += tl.load(y)
    elif FAULT == "store after load":
        value += tl.load(y + 11)
    elif FAULT == "atomic":
        tl.atomic_add(y, 1.0)
    elif FAULT == "undefined lanes":
        value += tl.sum(value) * 0
    elif FAULT == "negative other":
        value += tl.load(x.to(tl.pointer_type(tl.int8)) + lane, lane < 0, -100)
    elif FAULT == "unwritten":
        mask = index < 11
    tl.store(y + index, value, mask)


def run(fault):
    # A view inside a larger tensor: a stray access stays within the allocation.
    x = torch.arange(64.0)[8:32:2]
    with tritonops.interpret(sanitize=True) as launches:
        y = scratch(x, (20,), x.dtype)[4:16]
        launch(Plan(copy_kernel, (2,), {"stride": 2, "FAULT": fault}, bytes=96), y, x)
    return x, y, launches[0]._traffic


def test_a_right_kernel_passes_and_is_counted():
    x, y, traffic = run(None)
    assert torch.equal(x, y)
    assert (traffic.loaded, traffic.stored) == (48, 48)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("load past the end", "loads outside x"),
        ("load between rows", "loads outside x"),
        ("negative masked lane", "negative offset in x"),
        ("negative other", "a negative `other`"),
        ("false multiple_of", "false hint: tl.multiple_of"),
        ("false max_contiguous", "false hint: tl.max_contiguous"),
        ("overflow", "int32 overflow"),
        ("store past the end", "stores outside y"),
        ("two programs store", "where another program stored"),
        ("two lanes store", "two lanes"),
        ("load after store", "loads from y what another program stored"),
        ("store after load", "where another program loaded"),
        ("atomic", "floating-point atomic"),
    ],
)
def test_a_planted_fault_is_named(fault, message):
    with pytest.raises(tritonops.SanitizerError, match=message):
        run(fault)


@pytest.mark.parametrize("fault", ["undefined lanes", "unwritten"])
def test_undefined_values_show_as_nan(fault):
    assert run(fault)[1].isnan().any()
