"""Compile the convolutions of shapes.csv and judge the code by the gates. Needs no GPU, and times nothing.

python -m benchmarks.gates              the table, for sm_90 in bfloat16, channels-last
python -m benchmarks.gates --full       also the other targets, dtypes and layout
python -m benchmarks.gates --networks   instead, the kernels of the benchmark networks; --full adds the other targets
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import operator
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton

import tritonops
from benchmarks.networks import NETWORKS
from benchmarks.shapes import PASSES, Row, load_rows
from tritonops.fusion.counting import counted
from tritonops.kernels.gemm.time_model import estimated_seconds
from tritonops.offline import gates, sass
from tritonops.offline.gates import Verdict
from tritonops.offline.modes import compiled
from tritonops.runtime import Launch
from tritonops.runtime.targets import TARGETS


class Setting(NamedTuple):
    target: str = "sm_90"
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = True
    tf32: bool = False

    def __str__(self) -> str:
        dtype = "tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")
        return f"{self.target} {dtype} channels-{'last' if self.channels_last else 'first'}"


Report = tuple[str, list[str]]  # a line of the table, and its faults
HEADLINE = Setting()
_PLAIN_MULTIPLY_ADDS = 132 * 128 * 1.755e9  # in a second, without tensor cores
OTHER_SETTINGS = (
    *(Setting(target) for target in ("sm_80", "sm_86", "sm_100", "sm_120", "gfx942")),
    Setting(dtype=torch.float16),
    Setting(dtype=torch.float32),
    Setting(dtype=torch.float32, tf32=True),
    Setting(channels_last=False),
)


# Where the better kernel fails a gate: (row, pass, setting, gate), or a network and its kernel, and the figures.
ACCEPTED: dict[tuple[str, str, Setting, str], list[float]] = {
    # The split that would fill the GPU adds a launch, and moves 3.4 times the least bytes.
    ("deepbench.vgg28", "dgrad", HEADLINE, "fills the chip"): [98 / 132],
    # ptxas spills to fit in one more program: a split-K reduction on Triton 3.6, and a depthwise dgrad on 3.8.
    **{
        (name, which, setting, "no spills"): [8]
        for name in ("replknet31b.stage1", "replknet31b.stage3")
        for which in ("fprop", "dgrad")
        for setting in (HEADLINE, Setting(dtype=torch.float16))
    },
    ("mvit_v2_s.blocks.0.attn.pool_q.pool", "dgrad", Setting(dtype=torch.float32), "no spills"): [8],
    ("mvit_v2_s.blocks.0.attn.pool_q.pool", "dgrad", Setting(dtype=torch.float32, tf32=True), "no spills"): [8],
    # On Triton 3.8 the spills are under 1% of the instructions, and a block that does not spill has 5% more of them.
    ("convnext_tiny.stages.0.blocks.0.conv_dw", "fprop", Setting(dtype=torch.float16), "no spills"): [56],
    ("convnext_tiny.stages.0.blocks.0.conv_dw", "dgrad", Setting(dtype=torch.float16), "no spills"): [48],
    # A short reduction is unrolled whole, and its spills are under 1% of the instructions.
    ("ConvNeXt-T", "conv_implicit_gemm_pointers", Setting("sm_80"), "no spills"): [16, 40],
    # With 3 channels, each 8 bytes have an address and a mask of their own. It is on Triton 3.8.
    ("r3d_18.stem.0", "wgrad", Setting("sm_120"), "no spills"): [64],
    # By the model this loop waits for L2, and the plan that passes moves over twice the bytes.
    ("sd_vae.decoder.up_blocks.0.resnets.0.conv1", "wgrad", HEADLINE, "issue load"): [189 / 512, 196 / 512],
}


def compile_pass(row: Row, which: str, setting: Setting) -> list[Launch]:
    previous, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, setting.tf32
    try:
        with tritonops.dry_run(setting.target):
            run = row.prepare(tritonops, which, row.tensors(setting.dtype, setting.channels_last))
            with tritonops.record() as launches:
                run()
    finally:
        torch.backends.cudnn.allow_tf32 = previous
    return launches


def hazard_verdicts(launches: list[Launch]) -> dict[str, Verdict]:
    checks = {
        "no race": gates.no_race,
        "no dropped constants": gates.no_dropped_constants,
        "no lost registers": gates.no_lost_registers,
    }
    return {name: max(map(gate, launches), key=lambda verdict: verdict.figure) for name, gate in checks.items()}


def _general_verdicts(launches: list[Launch], target: str) -> dict[str, Verdict]:
    """Apply the gates that hold for any shape."""
    verdicts = {"builds": min(map(gates.builds, launches), key=lambda verdict: (verdict.passed, -verdict.figure))}
    if target in ("sm_90", "sm_80", "sm_120"):
        verdicts["no spills"] = max(map(gates.no_spills, launches), key=lambda verdict: verdict.figure)
    return verdicts | (hazard_verdicts(launches) if target == "sm_90" else {})


def judge(row: Row, launches: list[Launch], setting: Setting) -> dict[str, Verdict]:
    """Apply the gates that suit this problem in this setting."""
    main, verdicts = max(launches, key=lambda launch: launch.flops), _general_verdicts(launches, setting.target)
    if setting not in (HEADLINE, Setting("sm_80")):
        return verdicts
    dense = main._plan.issued_flops > 0
    if dense:
        verdicts |= {"tensor cores": gates.tensor_cores(main), "fed asynchronously": gates.fed_asynchronously(main)}
    if setting != HEADLINE:
        return verdicts
    arithmetic, memory = gates.floor_seconds(row.flops, 0), gates.floor_seconds(0, row.bytes(setting.dtype))
    channels = row.c_in // row.groups, row.c_out // row.groups
    verdicts["fills the chip"] = gates.fills_the_chip(main)
    if dense:
        verdicts["overlapped"] = gates.overlapped(main)
    elif row.flops / 2 / _PLAIN_MULTIPLY_ADDS < memory:
        verdicts["wide accesses"] = gates.wide_accesses(main)
    if min(channels) >= 128 and arithmetic > max(memory, gates.LARGE_SECONDS):
        verdicts["issue load"] = gates.issue_load(main)
    if not any(count % 64 for count in channels):
        verdicts["little waste"] = gates.little_waste(main)
    if not dense and row.kernel == (7, 7):
        verdicts["multiply-adds"] = gates.multiply_add_share(main)
    return verdicts


def failures(verdicts: dict[str, Verdict]) -> list[str]:
    return [f"{gate}: {verdict}" for gate, verdict in verdicts.items() if not verdict]


def _unaccepted(verdicts: dict[str, Verdict], name: str, part: str, setting: Setting) -> list[str]:
    return failures({g: v for g, v in verdicts.items() if v.figure not in ACCEPTED.get((name, part, setting, g), ())})


def unaccepted_failures(row: Row, which: str, setting: Setting, launches: list[Launch]) -> list[str]:
    return _unaccepted(judge(row, launches, setting), row.name, which, setting)


def _describe(row: Row, launches: list[Launch]) -> str:
    """Write a cell: form, tile and split; then registers, issue load or share of multiply-adds, waste, bytes, time."""
    main = max(launches, key=lambda launch: launch.flops)
    arguments = main._plan.arguments
    form = "direct" if "depthwise" in main.name else main.name.removesuffix("_kernel").rpartition("_")[2]
    tile = "×".join(str(arguments[name]) for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K", "TAPS") if name in arguments)
    split = f" /{main.grid[1]}" if main.grid[1:] > (1,) else " P" * arguments.get("PERSISTENT", False)
    split = " T" if arguments.get("TAIL") else split
    if main._plan.issued_flops:
        loop = f"{gates.issue_load(main).figure:.2f}, {gates.little_waste(main).figure:.2f}"
    else:
        loop = f"{gates.multiply_add_share(main).figure:.0%}"
    estimate = 1e6 * sum(estimated_seconds(launch._plan, TARGETS[HEADLINE.target]) for launch in launches)
    passes = sum(launch.bytes for launch in launches) / row.bytes(HEADLINE.dtype)
    return f"{form} {tile}{split}: {sass.resources(main.kernel)['REG']}, {loop}, {passes:.1f}, {estimate:.0f} µs"


@contextlib.contextmanager
def _noting_errors(faults: list[str], subject: str) -> Iterator[None]:
    """Count an error as a fault, so that a kernel that does not compile cannot end a long run."""
    try:
        yield
    except Exception as error:
        faults.append(f"{subject}: {error!r}")


def _row_report(settings: list[Setting], row: Row) -> Report:
    cells: list[str] = []
    faults: list[str] = []
    for setting, which in itertools.product(settings, PASSES):
        with _noting_errors(faults, subject := f"{row.name} {which}, {setting}"):
            launches = compile_pass(row, which, setting)
            faults += [f"{subject}: {fault}" for fault in unaccepted_failures(row, which, setting, launches)]
            if setting == HEADLINE:
                cells.append(_describe(row, launches))
    floor = gates.floor_seconds(row.flops, row.bytes(HEADLINE.dtype))
    return f"| {row.name} | {floor * 1e6:.0f} | {' | '.join(cells)} |", faults


def network_report(name: str, target: str) -> Report:
    """Judge each kernel with a dot in a network's inference and training, on one target."""
    build, shape, _ = NETWORKS[name]
    network = tritonops.optimize(build(False).to(HEADLINE.dtype))
    x = torch.empty(shape[0], *shape[2:], shape[1], dtype=HEADLINE.dtype).movedim(-1, 1)
    with counted(target), tritonops.record() as planned:
        with torch.no_grad():
            network.eval()(x)
        y = network.train()(x)
        y.backward(y.detach())
    kernels: set[Any] = set()
    faults: list[str] = []
    for plan, listed in {launch._plan: launch for launch in planned if launch._plan.issued_flops}.items():
        with _noting_errors(faults, subject := f"{name}, {target}, {listed.name} {plan.variant} on {listed.grid}"):
            launch = compiled(listed, TARGETS[target])
            if launch.kernel not in kernels:
                kernels.add(launch.kernel)
                found = _unaccepted(_general_verdicts([launch], target), name, launch.name, Setting(target))
                faults += [f"{subject}: {fault}" for fault in found]
    return f"{name}, {target}: {len(kernels)} kernels with a dot", faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("match", nargs="?", default="", help="a family, or part of a row's name")
    parser.add_argument("--full", action="store_true", help="every target, dtype and layout")
    parser.add_argument("--networks", action="store_true", help="the benchmark networks in place of shapes.csv")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    settings = [HEADLINE, *OTHER_SETTINGS * options.full]
    if options.networks:
        targets = dict.fromkeys(setting.target for setting in settings)
        names = [name for name in NETWORKS if options.match in name]
        rows = [functools.partial(network_report, name, target) for target in targets for name in names]
    else:
        rows = [functools.partial(_row_report, settings, row) for row in load_rows(options.match)]
    if not rows:
        parser.error(f"no row matches {options.match!r}")
    print(f"Read from code compiled by Triton {triton.__version__} for {HEADLINE}. Nothing here is timed.\n")
    if not options.networks:
        print(f"| Row | Floor, µs | {' | '.join(PASSES)} |\n|---|---|---|---|---|")
    faults = []
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        for line, found in pool.imap(operator.call, rows):
            print(line, flush=True)
            faults += found
            for fault in found:
                print(f"FAILED {fault}", file=sys.stderr, flush=True)
    print(f"\n{len(faults)} gates failed in {len(rows)} rows.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
