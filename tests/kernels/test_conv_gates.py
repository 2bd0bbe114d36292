"""The gates on what the convolutions compile to. `make gates` covers every row in every setting."""

import dataclasses
import pathlib
import random
import re
from unittest import mock

import pytest
import torch
from triton.runtime.jit import JITFunction

import tritonops
from benchmarks.gates import HEADLINE, OTHER_SETTINGS, compile_pass, judge, network_report, unaccepted_failures
from benchmarks.shapes import PASSES, Row, load_rows
from tests.harness import assert_close, on_kernels, randn
from tests.kernels.conv_cases import planned_as_large
from tests.kernels.fused_forms import FORMS, compile_form
from tritonops.kernels.gemm import matmul_plan
from tritonops.offline import gates
from tritonops.runtime.targets import TARGETS

UNSEEN = [
    Row("unseen", "odd size, stride 2", 32, 256, 384, (57, 57), (3, 3), (2, 2), (1, 1), (1, 1)),
    Row("unseen", "odd batch, oblong", 12, 256, 384, (45, 77), (3, 3), (1, 1), (2, 2), (2, 2)),
    Row("unseen", "3-D, odd, stride 2", 8, 128, 256, (15, 31, 31), (3, 3, 3), (2, 2, 2), (1, 1, 1), (1, 1, 1)),
    Row("unseen", "transposed, odd", 32, 256, 128, (27, 27), (4, 4), (2, 2), (1, 1), (1, 1), 1, True),
]


def assert_passes(row, which, setting):
    assert not unaccepted_failures(row, which, setting, compile_pass(row, which, setting))


@pytest.mark.sampled(one_in=3)
@pytest.mark.slow
@pytest.mark.parametrize("row", load_rows() + UNSEEN, ids=lambda row: row.name)
def test_every_row_on_sm_90_in_bfloat16(row):
    for which in PASSES:
        assert_passes(row, which, HEADLINE)


@pytest.mark.slow
def test_channels_that_are_odd_multiples_of_64_fail_only_the_gate_for_waste():
    """By the time model, the tiles that would waste nothing wait for L2."""
    row = Row("unseen", "", 12, 192, 320, (45, 77), (3, 3), (1, 1), (2, 2), (2, 2))
    verdicts = {which: judge(row, compile_pass(row, which, HEADLINE), HEADLINE) for which in PASSES}
    assert all(gates.pop("little waste").figure < 1.8 for gates in verdicts.values())
    assert all(verdict for gates in verdicts.values() for verdict in gates.values())


@pytest.mark.slow
def test_an_unsplit_wgrad_into_a_channels_first_weight_does_not_spill():
    row = Row("unseen", "", 2, 640, 320, (8, 8, 8), (3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1))
    assert_passes(row, "wgrad", HEADLINE._replace(channels_last=False))


@pytest.mark.parametrize(
    ("name", "which", "change"),
    [
        ("resnet50.layer2.0.downsample", "dgrad", {"channels_last": False}),  # a loop of scalar stores
        ("resnext50_32x4d.layer1", "fprop", {"dtype": torch.float32}),  # a shifted repack
        pytest.param("replknet31b.stage1", "fprop", {}, marks=pytest.mark.slow),  # no more than is accepted
        pytest.param("vit_b_16", "fprop", {"channels_last": False}, marks=pytest.mark.slow),
        pytest.param("mlperf_unet3d.in", "fprop", {"dtype": torch.float32}, marks=pytest.mark.slow),
        pytest.param("convnext_tiny.stages.0.blocks.0.conv_dw", "wgrad", {"target": "sm_120"}, marks=pytest.mark.slow),
    ],
)
def test_kernels_that_are_short_of_registers_do_not_spill(name, which, change):
    assert_passes(*load_rows(name), which, HEADLINE._replace(**change))


def test_threads_lie_along_memory_in_odd_planes():
    """An access has the pixels as its last axis. Left alone, Triton 3.6 lays threads along the first."""
    row = Row("unseen", "", 16, 40, 48, (37, 45), (3, 3), (1, 1), (1, 1), (1, 1))
    for launch in compile_pass(row, "fprop", HEADLINE._replace(channels_last=False)):
        ir = launch.kernel.asm["ttgir"]
        down_the_tile = re.findall(r"(#\w+) = #ttg.blocked<.*order = \[0, 1\]", ir)
        accesses = re.findall(r"tt\.(?:load|store) .*tensor<.*, (#\w+)>", ir)
        assert accesses and not set(accesses) & set(down_the_tile), launch.name


@pytest.mark.sampled(one_in=2)
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_a_sample_of_the_other_settings(seed):
    rng = random.Random(seed)
    assert_passes(rng.choice(load_rows()), rng.choice(PASSES), OTHER_SETTINGS[seed % len(OTHER_SETTINGS)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("resnet50.layer2.1.conv2", "sm_90"),
        ("resnet50.layer3.1.conv3", "sm_90"),
        ("resnet50.layer3.1.conv2", "sm_80"),
        ("mobilenet_v2.features.12", "sm_90"),
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_the_epilogue_neither_spills_nor_outgrows_shared_memory(name, target, form):
    (row,) = load_rows(name)
    for launch in compile_form(row, form, target):
        assert gates.builds(launch) and gates.no_spills(launch)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["inference", "dact"])
@pytest.mark.parametrize(
    ("name", "target"),
    [("resnet50.layer2.1.conv2", "sm_90"), ("resnet50.layer3.1.conv3", "sm_90"), ("resnet50.layer3.1.conv2", "sm_80")],
)
def test_a_generated_activation_with_a_parameter_does_not_spill(name, target, form):
    assert all(map(gates.no_spills, compile_form(*load_rows(name), form, target, activation="snake")))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["gelu", "silu", "tanh", "snake"])
@pytest.mark.parametrize("name", ["resnet50.layer2.1.conv2", "resnet50.layer3.1.conv3"])
def test_a_smooth_activation_that_keeps_its_argument_does_not_spill(name, activation):
    (row,) = load_rows(name)
    x, weight, _ = row.tensors(torch.bfloat16, channels_last=True)
    with tritonops.dry_run("sm_90") as launches:
        tritonops.conv(x, weight.requires_grad_(), x.new_empty(row.c_out), padding=row.padding, activation=activation)
    (launch,) = launches
    assert gates.no_spills(launch)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dact", "dact with a skip"])
@pytest.mark.parametrize("channels", [80, 112])
def test_a_dgrad_that_makes_the_sums_of_a_norm_without_an_activation_does_not_spill(channels, form):
    row = Row("unseen", "", 128, channels, 6 * channels, (14, 14), (1, 1), (1, 1), (0, 0), (1, 1))
    assert all(map(gates.no_spills, compile_form(row, form, activation=None)))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_an_activation_of_a_float32_result_takes_its_tile_in_halves(activation):
    def convolve(x, weight, bias):
        with torch.backends.cudnn.flags(allow_tf32=True):
            return tritonops.conv(x.contiguous(memory_format=torch.channels_last), weight, bias, **options)

    options = {"padding": 1, "activation": activation}
    x, *weights = (randn(*shape).bfloat16().float() for shape in [(2, 64, 9, 14), (64, 64, 3, 3), (64,)])
    with planned_as_large(lambda configs: next(each for each in configs if each.box)), on_kernels() as launches:
        y = convolve(x, *weights)
    expected = torch.conv2d(*(each.double() for each in (x, *weights)), padding=1)
    assert_close(y, getattr(torch.nn.functional, activation)(expected))
    assert launches[-1]._plan.arguments["SLICES"] == 2
    with tritonops.dry_run("sm_90") as launches:
        convolve(torch.empty(16, 64, 80, 80), *(each.cpu() for each in weights))
    assert all(map(gates.no_spills, launches))


@pytest.mark.slow
def test_small_stems_and_float16_depthwise_use_no_more_stack_than_is_accepted():
    assert_passes(*load_rows("r3d_18.stem"), "fprop", HEADLINE._replace(target="sm_80"))
    assert_passes(Row("unseen", "", 32, 3, 32, (112, 112), (3, 3), (2, 2), (1, 1), (1, 1)), "fprop", HEADLINE)
    assert_passes(*load_rows("efficientnet_b0"), "fprop", HEADLINE._replace(dtype=torch.float16))


@pytest.mark.slow
@pytest.mark.parametrize("tile", [(128, 256), (256, 128)])
def test_the_largest_tiles_of_a_matmul_take_a_residual_and_do_not_spill(tile):
    def linear(x, weight, bias, residual):
        return tritonops.linear(x, weight, bias, residual=residual)

    operands = [randn(*shape, dtype=torch.bfloat16) for shape in ((300, 1088), (384, 1088), (384,), (300, 384))]
    with planned_as_large(lambda all: next(c for c in all if c.tile[:2] == tile)), torch.no_grad():
        with mock.patch.object(matmul_plan, "_WORTH_TMA", 0), on_kernels():
            y = linear(*operands)
        x, weight, bias, residual = (each.double() for each in operands)
        assert_close(y, x @ weight.T + bias + residual)
        with tritonops.dry_run("sm_90") as launches:
            linear(*(torch.empty(shape).bfloat16() for shape in ((2048, 1536), (384, 1536), (384,), (2048, 384))))
    assert all(map(gates.no_spills, launches)) and all(map(gates.no_race, launches))


@pytest.mark.parametrize(("target", "driver", "is_pinned"), [("sm_90", None, True), ("gfx942", "cuda", False)])
def test_a_kernel_follows_its_target_and_not_the_driver_that_compiles_it(target, driver, is_pinned):
    a, b = torch.empty(64, 40, dtype=torch.float16), torch.empty(40, 56, dtype=torch.float16)
    live = mock.patch("triton.language.target_info.driver")
    with live as found, tritonops.dry_run(target) as launches:
        found.active.get_current_target.return_value.backend = driver
        tritonops.matmul(a, b)
    assert ("inline_asm" in launches[-1].kernel.asm["ttir"]) == is_pinned


def test_no_kernel_asks_the_driver_for_its_target():
    sources = pathlib.Path(tritonops.kernels.__file__).parent.rglob("*.py")
    assert not [path.name for path in sources if re.search(r"target_info|driver\.active", path.read_text())]


def test_a_large_matmul_passes_the_tensor_core_gates():
    a = torch.empty(4096, 4096, dtype=torch.bfloat16)
    with tritonops.dry_run("sm_90") as launches:
        tritonops.matmul(a, a)
    (launch,) = launches
    names = "builds no_spills tensor_cores fed_asynchronously overlapped issue_load little_waste fills_the_chip"
    assert {name: verdict for name in names.split() if not (verdict := getattr(gates, name)(launch))} == {}


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(("batches", "sizes"), [(8, (8, 40)), (40, (7, 64)), (128, (7, 128))])
@pytest.mark.parametrize(
    "layer", [(64, 64, 3, 1), (256, 256, 3, 1), (128, 256, 3, 2), (64, 256, 1, 1), (3, 64, 7, 2)], ids=str
)
def test_forty_sizes_of_one_layer_compile_at_most_sixteen_kernels(layer, batches, sizes, channels_last):
    (c_in, c_out, kernel, stride), rng, keys = layer, random.Random(1), set()

    def would_compile(function, key, *args, **kwargs):
        keys.add((function.__name__, key))

    unused = dataclasses.replace(TARGETS["sm_90"], name="unused")  # kernels are kept by this name, so it has none yet
    with mock.patch.object(JITFunction, "_do_compile", would_compile), mock.patch.dict(TARGETS, sm_90=unused):
        for _ in range(40):
            size = rng.randint(*sizes), rng.randint(*sizes)
            window = [(value, value) for value in (kernel, stride, kernel // 2, 1)]
            row = Row("", "", rng.randint(1, batches), c_in, c_out, size, *window)
            compile_pass(row, "fprop", HEADLINE._replace(channels_last=channels_last))
    assert 1 <= len(keys) <= 16


def test_a_long_derivative_after_a_short_reduction_does_not_spill_without_tma():
    row = Row("unseen", "", 64, 120, 40, (28, 28), (1, 1), (1, 1), (0, 0), (1, 1))
    assert all(map(gates.no_spills, compile_form(row, "dact", "sm_80", activation="hardswish")))


@pytest.mark.slow
def test_the_fused_matmuls_of_a_network_leave_registers_for_their_operands_on_sm_120():
    line, faults = network_report("ResNet-50", "sm_120")
    assert not faults and ": 0 kernels" not in line
