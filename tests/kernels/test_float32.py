"""float32 operands reach shared memory in the order that their dot reads, so that a warp meets every bank."""

import math

import pytest
import torch

import tritonops
from benchmarks.gates import Setting, compile_pass, hazard_verdicts
from benchmarks.shapes import PASSES, Row
from tests.harness import DEVICE, IS_HOPPER, check, on_kernels, randn
from tests.kernels.conv_cases import Case, planned_as_large, planned_on_a_small_chip
from tests.kernels.test_tf32 import operands, rounded
from tritonops.offline import gates, sass


def _largest_tile(configs):
    return max(configs, key=lambda config: config.tile.area)


@pytest.mark.parametrize(
    ("groups", "channels", "filters", "kernel", "stride"),
    [
        pytest.param(1, 5, 70, 3, 1, id="plain", marks=pytest.mark.slow),
        pytest.param(1, 3, 18, 4, 4, id="patchify"),
        pytest.param(2, 18, 21, 2, 1, id="grouped", marks=pytest.mark.slow),
        pytest.param(4, 4, 6, 3, 1, id="block diagonal", marks=pytest.mark.slow),
        pytest.param(1, 16, 2, 3, 1, id="depth to space", marks=pytest.mark.slow),
    ],
)
def test_fprop_reads_a_filter_that_runs_along_its_filters(groups, channels, filters, kernel, stride):
    window = (kernel,) * 2, (stride,) * 2, ((int(stride == 1),) * 2,) * 2, (1, 1)
    case = Case(1, groups, channels, filters, (8, 8), *window, dtype=torch.float32)
    with planned_on_a_small_chip(1, lambda config: config.splits == 1, _largest_tile):
        launches = case.check()
    orders = [launch._plan.arguments["K_OUTER"] for launch in launches if "K_OUTER" in launch._plan.arguments]
    assert orders and all(orders)


@pytest.mark.parametrize("batch", [(), pytest.param((2, 2), marks=pytest.mark.slow)])
def test_a_right_operand_that_runs_along_k_is_transposed(batch):
    a, b = randn(*batch, 9, 20), randn(*batch[1:], 70, 20)
    with planned_on_a_small_chip(1, lambda config: config.splits == 1, _largest_tile):
        launches = check(lambda a, b: tritonops.matmul(a, b.mT), lambda a, b: a @ b.mT, a, b)
    assert [launch.name for launch in launches[:2]] == ["repack_kernel", "matmul_kernel"]


@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper transposes")
@pytest.mark.parametrize(
    "layer", [(3, 12, 3), *(pytest.param(layer, marks=pytest.mark.slow) for layer in [(32, 40, 1), (16, 136, 3)])]
)
def test_a_large_tf32_wgrad_transposes_dy_and_rounds_both_operands(layer):
    x, weight, dy = operands(*layer, channels_last=True)
    padding = weight.shape[-1] // 2
    expected = torch.nn.grad.conv2d_weight(rounded(x), weight.shape, rounded(dy), padding=padding)
    x, weight, dy = (tensor.to(DEVICE) for tensor in (x, weight, dy))
    place = tritonops.record() if DEVICE == "cuda" else tritonops.interpret("sm_90", sanitize=True, tf32=True)
    with planned_as_large(_largest_tile), torch.backends.cudnn.flags(allow_tf32=True), place as launches:
        (dw,) = torch.autograd.grad(tritonops.conv2d(x, weight.requires_grad_(), padding=padding), weight, dy)
    assert "interleaving" in {launch._plan.variant for launch in launches}
    torch.testing.assert_close(dw.double().cpu(), expected, rtol=1e-5, atol=0)


@pytest.mark.slow
@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper needs dy along K")
@pytest.mark.parametrize(
    ("case", "copies"),
    [
        (Case(2, 1, 8, 20, (6, 6), (3, 3), (1, 1), ((1, 1),) * 2, (1, 1), channels_last=False), 1),
        (Case(3, 2, 20, 18, (11, 12), (3, 2), (2, 1), ((1, 0),) * 2, (1, 2), channels_last=False), 2),
        (Case(2, 1, 3, 24, (37,), (5,), (1,), ((2, 2),), (1,), channels_last=False), 2),
        (Case(2, 1, 88, 20, (3, 3, 5), (3, 3, 3), (1, 1, 1), ((1, 1),) * 3, (1, 1, 1)), 1),
    ],
    ids=["in place", "grouped, odd", "few channels", "a long filter, channels-last"],
)
def test_a_large_tf32_wgrad_reads_dy_in_planes(case, copies):
    """Small integers are exact in TF32."""
    x, weight = (tensor.float().round() for tensor in case.tensors())
    exact = weight.double().requires_grad_()
    y = case.oracle(x.double(), exact)
    dy = randn(*y.shape, channels_last=case.channels_last).round()
    with planned_as_large(_largest_tile), torch.backends.cudnn.flags(allow_tf32=True), on_kernels() as launches:
        (dw,) = torch.autograd.grad(case.ours(x, weight.requires_grad_()), weight, dy)
    forms = [(launch.name, launch._plan.variant) for launch in launches]
    last = forms.index(("conv_wgrad_pointers", "planes"))
    assert [name for name, _ in forms[last - copies : last]] == ["repack_kernel"] * copies
    assert forms[last - copies - 1][0] != "repack_kernel"
    assert torch.equal(dw.double(), torch.autograd.grad(y, exact, dy.double())[0])


@pytest.mark.parametrize(
    ("tf32", "width", "variant"), [(True, 44, "planes"), (True, 45, "interleaving"), (False, 44, "")]
)
def test_wgrad_takes_the_gradient_itself_and_not_the_copy_for_dgrad(tf32, width, variant):
    x, weight = (torch.empty(shape, requires_grad=True) for shape in [(24, 64, 37, width), (96, 64, 3, 3)])
    with torch.backends.cudnn.flags(allow_tf32=tf32), tritonops.dry_run("sm_90", compile=False) as launches:
        y = tritonops.conv2d(x, weight, padding=1)
        del launches[:]
        y.backward(y.detach())
    assert [launch._plan.variant for launch in launches if "wgrad" in launch.name] == [variant]
    copies = [launch for launch in launches if launch.bytes == 2 * y.nbytes]
    assert len(copies) == 1


def _row(channels, filters, kernel):
    return Row("unseen", "", 40, channels, filters, (36, 44), (kernel,) * 2, (1, 1), (kernel // 2,) * 2, (1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "channels_last", "variant"),
    [
        ((256, 256, 3), True, "planes"),
        ((64, 64, 3), False, "planes"),
        ((64, 64, 3), True, "interleaving"),
        ((512, 128, 1), True, "interleaving"),
    ],
    ids=str,
)
def test_gates_of_a_tf32_wgrad(layer, channels_last, variant):
    launches = compile_pass(_row(*layer), "wgrad", Setting("sm_90", torch.float32, channels_last, tf32=True))
    main = max(launches, key=lambda launch: launch.flops)
    assert gates.fed_asynchronously(main) and gates.no_spills(main) and all(hazard_verdicts([main]).values())
    stores = [line for line in sass.main_loop(sass.instructions(main.kernel)) if line.name == "STS"]
    assert main._plan.variant == variant and bool(stores) == (variant == "interleaving")
    assert all(".128" in line.opcode for line in stores)
    assert math.prod(main.grid) > 1.5 * 132  # one program multiplies while another fetches its operands


@pytest.mark.slow
@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("kernel", [1, 3])
def test_without_tf32_three_quarters_of_the_loop_are_multiply_adds(kernel, which):
    launches = compile_pass(_row(256, 384, kernel), which, Setting(dtype=torch.float32))
    main = max(launches, key=lambda launch: launch.flops)
    assert gates.no_spills(main) and gates.multiply_add_share(main).figure >= 0.75


@pytest.mark.slow
@pytest.mark.parametrize("which", PASSES)
def test_without_tf32_a_layer_that_hangs_over_large_tiles_takes_those_of_one_warp(which):
    launches = compile_pass(_row(96, 96, 3), which, Setting(dtype=torch.float32))
    main = max(launches, key=lambda launch: launch.flops)
    assert main.kernel.metadata.num_warps == 1 and gates.little_waste(main)
    assert gates.no_spills(main) and gates.multiply_add_share(main).figure >= 0.7


@pytest.mark.slow
def test_the_values_of_one_warp():
    case = Case(1, 1, 36, 40, (5, 7), (3, 3), (1, 1), ((1, 1),) * 2, (1, 1), dtype=torch.float32, epilogue=True)
    with planned_on_a_small_chip(1, lambda config: config.tile.warps == 1):
        launches = case.check()
    assert [launch._plan.arguments["num_warps"] for launch in launches if launch._plan.issued_flops] == [1] * 3
