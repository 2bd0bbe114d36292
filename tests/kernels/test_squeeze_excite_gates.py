"""What the compiler makes of the kernels of an inverted residual block, and of a group norm's fused backward."""

import pytest
import torch
from torch import nn

import tritonops
from benchmarks.gates import failures, hazard_verdicts
from tests.fusion.support import Net, conv
from tritonops.offline import gates
from tritonops.offline.compiler import compile_for
from tritonops.offline.modes import dry_run
from tritonops.runtime import Launch, modes
from tritonops.runtime.targets import TARGETS

pytestmark = pytest.mark.slow

OF_MEMORY = ("squeeze_kernel", "excite_kernel", "excite_sums_kernel", "squeeze_excite_backward_kernel")


def inverted_residual(narrow, wide, stride):
    layers = [conv(narrow, wide, 1, bias=False), conv(wide, groups=wide, stride=stride, bias=False)]
    before = nn.Sequential(*[each for layer in layers for each in (layer, nn.BatchNorm2d(wide), nn.SiLU())])

    def forward(m, x):
        a = m.before(x)
        return m.after(a * a.mean((2, 3), keepdim=True).sigmoid())

    return Net(forward, before=before, after=conv(wide, narrow, 1))


def compiled_launches(target, model, shape, wanted):
    """Compile only the `wanted` launches of a step."""
    x, found = torch.empty(shape, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last), []
    with dry_run(target, compile=False):
        planning = modes.modes[-1]

    def execute(plan, operands):
        if wanted(plan):
            found.append(Launch._of(plan, compile_for(TARGETS[target], plan, operands)))

    with modes.entered(modes.Mode(planning.target, execute)), torch.set_grad_enabled(model.training):
        y = tritonops.optimize(model.bfloat16())(x)
        if model.training:
            y.backward(torch.empty_like(y))
    return found


def check(target, launches):
    checks = [gates.builds] + [gates.no_spills] * (target in ("sm_80", "sm_90", "sm_120"))
    for launch in launches:
        is_streaming = target == "sm_90" and launch.name in (*OF_MEMORY, "batch_norm_backward_kernel")
        for gate in checks + [gates.wide_accesses, gates.fills_the_chip] * is_streaming:
            assert gate(launch), f"{launch.name} fails {gate.__name__}: {gate(launch)}"
    assert target != "sm_90" or not failures(hazard_verdicts(launches))


OTHER_TARGETS = [
    pytest.param(target, 24, 144, 1, 56, marks=pytest.mark.exhaustive) for target in TARGETS if target != "sm_90"
]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "target, narrow, wide, stride, side",
    [("sm_90", 24, 144, 1, 56), ("sm_90", 192, 1152, 2, 14), *OTHER_TARGETS],
)
def test_an_inverted_residual_block(target, narrow, wide, stride, side, training):
    names = (
        {*OF_MEMORY, "excite_totals_kernel", "conv_depthwise_backward"}
        if training
        else {"conv_depthwise", "gated_matmul_kernel"}
    )
    model = inverted_residual(narrow, wide, stride).train(training)
    launches = compiled_launches(target, model, (64, narrow, side, side), lambda plan: plan.kernel.__name__ in names)
    assert {launch.name for launch in launches} == names
    check(target, launches)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("channels, side, size", [(128, 128, 3), (64, 256, 3), (32, 256, 3), (256, 28, 1)])
def test_a_group_norm_between_convolutions(channels, side, size):
    layers = {"first": conv(channels), "norm": nn.GroupNorm(8, channels), "last": conv(channels, size=size)}
    model = Net(lambda m, x: m.last(nn.functional.silu(m.norm(x := m.first(x)))) + x, **layers)

    def wanted(plan):
        return "norm_backward" in plan.kernel.__name__ or getattr(plan.arguments.get("epilogue"), "DACT", False)

    launches = compiled_launches("sm_90", model, (16, channels, side, side), wanted)
    assert [launch.name for launch in launches].count("batch_norm_backward_kernel") == 1 < len(launches)
    check("sm_90", launches)
