"""Each kind of tuning, on seeded shapes that are not in shapes.csv. Counted or read from code for sm_90."""

import collections
import dataclasses
import itertools
import math
import random

import pytest
import torch
import torchvision

import tritonops
from benchmarks.gates import HEADLINE, compile_pass, failures, hazard_verdicts
from benchmarks.shapes import PASSES, Row, load_rows
from tests.kernels.conv_cases import seeds
from tests.kernels.fused_forms import compile_form
from tritonops.bench.examples import EXAMPLES
from tritonops.fusion.counting import count_step, scratch_copy
from tritonops.offline import gates, sass


def layer(batch, c_in, c_out, size, kernel, stride=1):
    window = [(value,) * len(size) for value in (kernel, stride, kernel // 2, 1)]
    return Row("unseen", "", batch, c_in, c_out, size, *window)


def large(draw):
    """The first layer drawn whose floor is over 20 µs. Smaller ones share a few general kernels."""
    rows = (draw() for _ in range(1000))
    return next(row for row in rows if gates.floor_seconds(row.flops, row.bytes(torch.bfloat16)) > gates.LARGE_SECONDS)


def images(rng, least, most):
    return rng.randint(least, most), rng.randint(least, most)


def planned(row, which):
    with tritonops.dry_run("sm_90", compile=False):
        run = row.prepare(tritonops, which, row.tensors(torch.bfloat16, channels_last=True))
        with tritonops.record() as launches:
            run()
    return launches


def sound_gemm(launches):
    (main,) = [launch for launch in launches if launch._plan.issued_flops]
    verdicts = {gate.__name__: gate(main) for gate in (gates.builds, gates.no_spills, gates.overlapped)}
    assert not failures(verdicts | hazard_verdicts(launches))
    return main


def in_the_loop(launch):
    return collections.Counter(line.name for line in sass.main_loop(sass.instructions(launch.kernel)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["residual", "statistics", "inference", "dact with a skip", "dact with a skip and a mask"]
)
@pytest.mark.parametrize("seed", seeds(1, 8))
def test_a_pointwise_convolution_prefetches_the_tiles_of_its_epilogue(seed, form):
    rng = random.Random(f"{seed} {form}")
    channels = (rng.choice([32, 48, 96, 160, 192, 224]), 32 * rng.randint(4, 30))[:: -1 if "dact" in form else 1]
    row = large(lambda: layer(rng.randint(48, 96), *channels, images(rng, 20, 60), 1))
    main = sound_gemm(compile_form(row, form))
    assert main.name == "streaming_matmul_kernel"
    together, threads = math.ceil(math.prod(main.grid) / 132), 32 * main.kernel.metadata.num_warps
    assert together * threads * sass.resources(main.kernel)["REG"] <= 65536
    assert together * (main.kernel.metadata.shared + 1024) <= 228 * 1024
    assert not in_the_loop(main)["LDG"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1, 8))
def test_a_layer_with_64_filters_loads_less_by_sharing_rows(seed):
    rng = random.Random(seed)
    row = large(lambda: layer(rng.choice([32, 48, 64]), rng.choice([64, 128]), 64, images(rng, 70, 130), 3))
    main = sound_gemm(compile_form(row, "statistics") if seed % 2 else compile_pass(row, "fprop", HEADLINE))
    assert in_the_loop(main)["UTMALDG"] == 4 + 3  # rows and taps, for six dots
    assert 2 * (main.kernel.metadata.shared + 1024) <= 228 * 1024  # a second program hides the waits between those


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1, 8))
def test_a_strided_layer_with_64_filters_is_persistent_and_stores_by_tma(seed):
    rng = random.Random(seed)
    row = large(lambda: layer(rng.choice([32, 48, 64]), rng.choice([64, 128]), 64, images(rng, 140, 260), 3, 2))
    main = sound_gemm(compile_form(row, "statistics") if seed % 2 else compile_pass(row, "fprop", HEADLINE))
    assert main.grid == (132, 1) and main.kernel.metadata.num_stages >= 3
    assert in_the_loop(main)["UTMASTG"]


@pytest.mark.slow
def test_the_gate_for_races_counts_the_buffers_of_a_pipeline_but_not_that_of_a_store():
    main = sound_gemm(compile_pass(layer(1, 64, 64, (2048, 2048), 3, 2), "fprop", HEADLINE))
    assert "memdesc<1x16x16x64xbf16" in main.kernel.asm["ttgir"]
    metadata = main.kernel.metadata._replace(num_stages=main.kernel.metadata.num_stages + 1)
    starved = type("Kernel", (), {"asm": main.kernel.asm, "metadata": metadata})
    assert gates.no_race(dataclasses.replace(main, kernel=starved)).figure == 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(2, 8))
def test_the_wgrad_of_a_stem_is_not_bound_by_its_addresses(seed):
    rng = random.Random(seed)
    row = layer(rng.choice([32, 64, 96]), rng.randint(1, 4), rng.choice([48, 64, 96]), images(rng, 230, 400), 7, 2)
    assert gates.issue_load(sound_gemm(compile_pass(row, "wgrad", HEADLINE))).figure <= 0.7


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1, 6))
def test_a_layer_with_32_channels_wastes_a_third_and_keeps_its_issue_load_down(seed):
    rng = random.Random(seed)
    edges = [64, 64] if seed % 2 else [16, 16, 16]
    row = large(lambda: layer(rng.choice([4, 8, 12]), 32, 32, tuple(each * rng.randint(3, 6) for each in edges), 3))
    assert all(sum(each._plan.issued_flops for each in planned(row, which)) <= 1.35 * row.flops for which in PASSES)
    assert gates.issue_load(sound_gemm(compile_pass(row, "wgrad", HEADLINE))).figure <= 1.2


@pytest.mark.parametrize("batch, channels, edge", [(16, 256, 16), (1, 256, 64), (14, 256, 16)])
def test_half_a_wave_takes_half_tiles_and_no_split(batch, channels, edge):
    row = layer(batch, channels, channels, (edge, edge), 3)
    assert [len(planned(row, which)) for which in ("fprop", "dgrad")] == [1, 1]


def test_the_wgrad_of_a_last_stage_moves_few_partial_sums():
    """The planner ranks by time, so a few of these still split every tile."""
    rng, ratios, tails = random.Random(0), [], 0
    for _ in range(60):
        row = layer(rng.choice([64, 128, 256]), *(128 * rng.randint(4, 10) for _ in range(2)), images(rng, 6, 10), 3)
        launches = planned(row, "wgrad")
        ratios.append(sum(launch.bytes for launch in launches) / row.bytes(torch.bfloat16))
        tails += "with a tail" in launches[0]._plan.variant
    assert tails >= 10 and sum(ratio <= 2.5 for ratio in ratios) >= 54
    (row,) = load_rows("resnet50.layer4.1.conv2")
    assert sum(launch.bytes for launch in planned(row, "wgrad")) <= 2.5 * row.bytes(torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(2, 8))
def test_a_wgrad_with_a_tail_passes_the_gates(seed):
    rng = random.Random(seed)
    rows = (layer(128, *(128 * rng.randint(4, 12) for _ in range(2)), images(rng, 6, 10), 3) for _ in range(100))
    row = next(row for row in rows if "with a tail" in planned(row, "wgrad")[0]._plan.variant)
    assert gates.issue_load(sound_gemm(compile_pass(row, "wgrad", HEADLINE)))


@pytest.mark.slow
def test_a_pair_of_follow_up_launches_passes_the_gates():
    x, dy = (torch.empty(32, 56, 56, 32, dtype=torch.bfloat16).movedim(-1, 1) for _ in range(2))
    with tritonops.dry_run("sm_90") as launches:
        EXAMPLES["follow-up launches in a pair"].function(x, dy)
    (pair,) = [launch for launch in launches if launch.name == "paired_sums_kernel"]
    assert gates.builds(pair) and gates.no_spills(pair) and not failures(hazard_verdicts([pair]))


@pytest.mark.parametrize("seed", range(6))
def test_a_strided_pointwise_dgrad_has_no_program_that_only_writes_zeros(seed):
    rng = random.Random(seed)
    size = tuple(8 * each for each in images(rng, 3, 8))
    row = layer(rng.choice([64, 128]), 128 * rng.randint(1, 6), 128 * rng.randint(2, 8), size, 1, 2)
    (launch,) = planned(row, "dgrad")
    tile = launch._plan.arguments["BLOCK_M"] * launch._plan.arguments["BLOCK_N"]
    assert launch.grid == (row.batch * math.prod(size) // 4 * row.c_in // tile, 1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1, 6))
def test_other_residual_networks_gain_as_resnet_50_does(seed):
    rng = random.Random(seed)
    with torch.device("meta"):
        depths, width = [rng.randint(2, 3) for _ in range(4)], rng.choice([48, 64, 96])
        model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, depths, width_per_group=width)
        model = model.bfloat16().to(memory_format=torch.channels_last)
        x = torch.empty(rng.choice([48, 96, 160]), *images(rng, 160, 260), 3, dtype=torch.bfloat16).movedim(-1, 1)
    eager, ours = (
        list(itertools.chain(*count_step(way(scratch_copy(model)), (x,), {}, backward=True)))
        for way in (lambda m: m, tritonops.optimize)
    )
    names, layers = collections.Counter(kernel.name for kernel in ours), 3 * sum(depths) + 5
    follow_ups = ("welford_merge_kernel", "partial_sums_kernel", "split_k_reduce_kernel", "paired_sums_kernel")
    by_algebra, joint = names["algebra_stats_kernel"], names["batch_norm_backward_with_shortcut_kernel"]
    # Unpaired, each layer has three. So has one by algebra, which needs its wgrad at once.
    assert sum(names[name] for name in follow_ups) <= 2.2 * (layers - by_algebra) + 3 * by_algebra
    assert by_algebra >= depths[0] and joint < 4 and names["batch_norm_kernel"] <= layers - by_algebra - 3
    # Without the ReLU mask and the fused shortcuts, each of these networks lies above this share.
    assert sum(kernel.bytes for kernel in ours) <= 0.66 * sum(kernel.bytes for kernel in eager)
