"""Each gate passes a sound matmul or copy, and fails the same kernel with one planted fault."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tritonops
from tritonops.offline import gates, hazards, sass
from tritonops.runtime import Plan, launch


@triton.jit
def planted_matmul(c, a, b, steps, pitch, FAULT: tl.constexpr, SIZE: tl.constexpr):
    row, inner = tl.arange(0, SIZE), tl.arange(0, 64)
    product = tl.zeros((SIZE, SIZE), tl.float32)
    tl.assume(steps > 0)
    for step in range(steps):
        start = step * 64 if FAULT != "division" else pitch // (step + 1) * 64
        left = tl.load(a + row[:, None] * pitch + (start + inner)[None, :])
        right = tl.load(b + row[None, :] * pitch + (start + inner)[:, None])
        product = tl.dot(left, right, product, input_precision="ieee")
        if FAULT == "call":
            tl.device_print("step", step)
    tl.store(c + row[:, None] * SIZE + row[None, :], product)


@triton.jit
def planted_copy(y, x, stride, READS: tl.constexpr):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    total = tl.load(x + index * stride)
    for _ in range(1, READS):
        total += tl.load(x + index * stride)
    tl.store(y + index * stride, total)


@triton.jit
def descriptor_in_a_tuple(y, descriptors):
    tl.store(y + tl.arange(0, 64), descriptors[0].load([0]))


def matmul(target="sm_90", dtype=torch.bfloat16, pitch=1024, programs=132, issued=1, **changes):
    operand = torch.empty(1, dtype=dtype)
    arguments = {"steps": 16, "pitch": pitch, "FAULT": None, "SIZE": 128, "num_warps": 4, "num_stages": 3} | changes
    with tritonops.dry_run(target) as launches:
        plan = Plan(planted_matmul, (programs,), arguments, bytes=0, flops=10**12, issued_flops=issued * 10**12)
        launch(plan, torch.empty(1), operand, operand)
    return launches[0]


@pytest.mark.parametrize(
    ("gate", "fault"),
    [
        (gates.builds, {"num_stages": 8}),
        (gates.no_spills, {"maxnreg": 168, "SIZE": 128, "target": "sm_80"}),
        (gates.tensor_cores, {"SIZE": 32}),
        (gates.tensor_cores, {"SIZE": 16, "dtype": torch.float32, "target": "sm_80"}),
        (gates.fed_asynchronously, {"pitch": 1001, "SIZE": 64}),
        (gates.fed_asynchronously, {"FAULT": "division"}),
        (gates.overlapped, {"FAULT": "call"}),
        (gates.issue_load, {"SIZE": 64}),
        (gates.little_waste, {"issued": 2}),
        (gates.fills_the_chip, {"programs": 100}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(value),
)
def test_a_matmul_gate_fails_on_a_planted_fault(gate, fault):
    assert gate(matmul())
    assert not gate(matmul(**fault))


@triton.jit
def boxes_matmul(c, a, b, steps, RESHAPE_LEFT: tl.constexpr):
    """A wgrad that loads both operands by TMA. A left operand that needs a reshape passes through registers."""
    acc = tl.zeros((128, 128), tl.float32)
    tl.assume(steps > 0)
    for step in range(steps):
        left = a.load([step, 0, 0]).reshape(64, 128) if RESHAPE_LEFT else a.load([step, 0])
        acc = tl.dot(left.T, b.load([step, 0, 0]).reshape(64, 128), acc)
    tl.store(c + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :], acc)


@pytest.mark.parametrize("reshape", [False, True])
def test_no_race_fails_where_the_left_operand_passes_through_registers(reshape):
    x = torch.empty(8, 8, 128, dtype=torch.bfloat16)
    box, matrix = (TensorDescriptor.from_tensor(each, list(each.shape)) for each in (x, x.flatten(0, 1)))
    with tritonops.dry_run("sm_90") as launches:
        plan = Plan(boxes_matmul, (1,), {"steps": 5, "RESHAPE_LEFT": reshape, "num_warps": 8}, bytes=0)
        launch(plan, torch.empty(1), box if reshape else matrix, box)
    assert gates.no_race(*launches).passed != reshape
    assert bool(hazards.overwritten_operands(sass.instructions(launches[0].kernel))) == reshape


def test_no_race_fails_on_a_dependent_launch_that_does_not_wait():
    x = torch.empty(64, 32, 32, 32, requires_grad=True)
    with tritonops.dry_run("sm_90") as launches:
        tritonops.batch_norm(x, None, None, training=True).backward(x)
        launch(Plan(planted_copy, (2,), {"stride": 1, "READS": 1, "launch_pdl": True}, bytes=0), x, x)
    *ours, planted = [each for each in launches if each.kernel.metadata.launch_pdl]
    assert len(ours) == 5 and all(map(gates.no_race, ours)) and not gates.no_race(planted)


def loop_of(*lines):
    parsed = [line.partition(" ") for line in (*lines, "BRA P0, 0x0", "EXIT")]
    return [sass.Instruction(16 * n, opcode, operands, False) for n, (opcode, _, operands) in enumerate(parsed)]


def test_the_searches_follow_the_back_edge_and_count_groups():
    first, second = (f"HGMMA.64x8x16.F32 R0, {left}, gdesc[UR8], R0, gsb0" for left in ("R8", "R12"))
    for write, races in (("LDSM.16.M88.4 R8, [R1]", 0), ("LDSM.16.M88.4 R12, [R1]", 1), ("LDS.64 R11, [R1]", 1)):
        assert (
            len(hazards.overwritten_operands(loop_of(write, first, second, "WARPGROUP.DEPBAR.LE gsb0, 0x1"))) == races
        )
        assert not hazards.overwritten_operands(loop_of(write, first, second, "WARPGROUP.DEPBAR.LE gsb0, 0x0"))
    body = "UTMALDG.2D [UR4], [UR8]", first, "WARPGROUP.DEPBAR.LE gsb0, 0x1"
    assert hazards.early_refills(loop_of(*body)) and not hazards.early_refills(loop_of(*body, "BAR.SYNC 0x0"))


@triton.jit
def four_dots(y, x, NARROW: tl.constexpr):
    """Two wide operands each meet a narrow one and each other, and their product feeds a fourth dot."""
    row, inner, column = tl.arange(0, 64)[:, None], tl.arange(0, 128), tl.arange(0, NARROW)
    first, second = tl.load(x + row * 128 + inner), tl.load(x + (row + 64) * 128 + inner)
    narrow = x + (column[:, None] + 128) * 128 + inner
    both = tl.dot(first, second.T).to(tl.bfloat16)
    upper, lower = tl.dot(first, tl.load(narrow).T), tl.dot(second, tl.load(narrow + 8192).T)
    upper += tl.dot(both, tl.load(x + (row + 256) * 128 + column))
    tl.store(y + row * 128 + column, upper)
    tl.store(y + (row + 64) * 128 + column, lower)


def test_no_lost_registers_fails_on_what_ptxas_12_8_makes_of_narrow_dots():
    x = torch.empty(1, dtype=torch.bfloat16)
    with tritonops.dry_run("sm_90") as launches:
        launch(Plan(four_dots, (1,), {"NARROW": 32}, bytes=0), x, x)
    assert gates.no_lost_registers(matmul())
    assert gates.no_lost_registers(*launches).passed != triton.__version__.startswith(("3.6", "3.7"))


def test_a_uniform_register_counts_as_written_if_any_path_writes_it():
    matmul, pair = "HGMMA.64x8x16.F32 R0, R8, gdesc[UR4], R0", "ULDC.64 UR6, c[0x0][0x208]"
    assert not hazards.unwritten_reads(loop_of(matmul, pair))
    assert hazards.unwritten_reads(loop_of(matmul, "UMOV UR6, 0x0"))
    assert hazards.unwritten_reads(loop_of(pair, "HGMMA.64x8x16.F32 R0, gdesc[UR4], R0"))
    assert not hazards.unwritten_reads(loop_of(pair, "UPRMT UR6, UR6, 0x3340, UR45"))
    lower, upper = "UIADD3 UR{}, UP0, UR6, 0x40, URZ", "UIADD3.X UR5, UR{}, 0x0, URZ, UP0, !UPT"
    for result, source, faults in ((4, 7, 0), (4, 6, 1), (6, 6, 0)):
        assert len(hazards.adds_of_one_half_twice(loop_of(lower.format(result), upper.format(source)))) == faults


def test_a_packed_add_that_lost_its_constant_is_found():
    code = loop_of("VIADD.16x2 R5, R4, 0x10001", "VIADD.16x2 R4, R4, 0x0", "VIADD R4, R4, 0x0")
    assert hazards.packed_adds_of_zero(code) == {code[1]}


def test_builds_fails_where_triton_cannot_generate_the_launcher():
    x = torch.empty(64)
    with tritonops.dry_run("sm_90") as launches:
        launch(Plan(descriptor_in_a_tuple, (1,), {}, bytes=0), x, (TensorDescriptor.from_tensor(x, [64]),))
    assert gates.builds(launches[0]).passed != triton.__version__.startswith("3.6")


def copy(mode, stride=1, reads=1):
    with mode as launches:
        launch(
            Plan(planted_copy, (2,), {"stride": stride, "READS": reads}, bytes=0), torch.empty(4096), torch.ones(4096)
        )
    return launches


@pytest.mark.parametrize("target", ["sm_80", "sm_120"])
def test_the_main_loop_is_found_however_the_listing_is_annotated(target):
    code = sass.instructions(matmul(target, SIZE=64).kernel)
    loop = sass.main_loop(code)
    assert len(loop) < len(code) and loop[-1].destination == loop[0].address


def test_wide_accesses_fails_on_a_strided_copy():
    assert gates.wide_accesses(*copy(tritonops.dry_run("sm_90")))
    assert not gates.wide_accesses(*copy(tritonops.dry_run("sm_90"), stride=2))


def test_few_passes_fails_on_a_second_read():
    assert gates.few_passes(copy(tritonops.interpret(sanitize=True)), 2 * 2048 * 4)
    assert not gates.few_passes(copy(tritonops.interpret(sanitize=True), reads=2), 2 * 2048 * 4)


def test_multiply_add_share_fails_where_loads_are_not_reused():
    assert gates.multiply_add_share(matmul(dtype=torch.float32, SIZE=32, num_stages=1))
    assert not gates.multiply_add_share(*copy(tritonops.dry_run("sm_90"), reads=2))
