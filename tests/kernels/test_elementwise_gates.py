"""The gates for generated kernels and cat, at realistic sizes."""

import pytest
import torch

import tritonops
from tritonops.offline import gates, sass

pytestmark = pytest.mark.slow

OPERANDS = {
    "same shape": lambda shape: shape,
    "per channel": lambda shape: (shape[1], 1, 1),
    "bias": lambda shape: shape[-1:],
}


def _tensor(shape, dtype, channels_last=False):
    tensor = torch.empty(shape, dtype=dtype)
    return tensor.contiguous(memory_format=torch.channels_last) if channels_last and len(shape) == 4 else tensor


def _step(function, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    result = function(*inputs)
    torch.autograd.grad(result, inputs, torch.empty_like(result))


def _check(launches):
    """The launches that move nearly all the bytes are wide and fill the chip; none spills."""
    most = max(launch.bytes for launch in launches)
    for launch in launches:
        applied = [gates.builds, gates.no_spills] + [gates.wide_accesses, gates.fills_the_chip] * (
            launch.bytes > most / 8
        )
        for gate in applied:
            verdict = gate(launch)
            assert verdict, f"{launch.name}, {gate.__name__}: {verdict}"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("channels_last", [False, True], ids=["channels-first", "channels-last"])
@pytest.mark.parametrize("operand", OPERANDS)
class TestBroadcasts:
    def test_wide_accesses(self, operand, channels_last, dtype):
        shape = (64, 64, 56, 56)
        with tritonops.dry_run("sm_90") as launches:
            for function in (tritonops.add, tritonops.mul):
                _step(function, *(_tensor(own, dtype, channels_last) for own in (shape, OPERANDS[operand](shape))))
        _check(launches)

    def test_few_passes(self, operand, channels_last, dtype):
        shape = (4, 64, 24, 24)
        x, other = (
            _tensor(own, dtype, channels_last).zero_().requires_grad_() for own in (shape, OPERANDS[operand](shape))
        )
        with tritonops.interpret("sm_90", sanitize=True) as forward:
            y = tritonops.mul(x, other)
        with tritonops.interpret("sm_90", sanitize=True) as backward:
            y.backward(torch.ones_like(y))
        for launches, least in ((forward, 2 * x.nbytes + other.nbytes), (backward, 3 * x.nbytes + 2 * other.nbytes)):
            verdict = gates.few_passes(launches, least)
            assert verdict, verdict


def _normalize(x, weight):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-5) * weight


def _bf16(*shape, channels_last=False):
    return _tensor(shape, torch.bfloat16, channels_last)


OTHERS = {
    "per channel, 7x7": lambda: tritonops.add(_bf16(256, 2048, 7, 7), _bf16(2048, 1, 1)),
    "per channel, 14x14": lambda: tritonops.add(_bf16(256, 1024, 14, 14), _bf16(1024, 1, 1)),
    "bias of a linear layer": lambda: _step(tritonops.add, _bf16(16384, 1000), _bf16(1000)),
    "squeeze and excite": lambda: _step(tritonops.mul, _bf16(64, 96, 56, 56, channels_last=True), _bf16(64, 96, 1, 1)),
    "an odd length": lambda: _step(tritonops.relu, _bf16(30_000_001)),
    "mixed layouts": lambda: tritonops.add(_bf16(64, 64, 56, 56, channels_last=True), _bf16(64, 64, 56, 56)),
    "comparison": lambda: tritonops.lt(torch.empty(2**24), 0.5),
    "gelu": lambda: _step(tritonops.gelu, _bf16(2**24)),
    "dropout": lambda: _step(tritonops.dropout, _bf16(64, 64, 56, 56, channels_last=True)),
    "fused rows": lambda: _step(tritonops.fuse(_normalize), _bf16(16384, 768), _bf16(768)),
    "fused long rows": lambda: _step(tritonops.fuse(_normalize), _bf16(512, 50_000), _bf16(50_000)),
    "fused whole tensor": lambda: _step(tritonops.fuse(lambda x: x - x.mean()), _bf16(2**25)),
    "cat, channels-first": lambda: tritonops.cat([_bf16(64, c, 28, 28) for c in (64, 128, 32, 32)], 1),
    "cat, channels-last": lambda: tritonops.cat([_bf16(64, c, 28, 28, channels_last=True) for c in (64, 128, 24)], 1),
    "reshape": lambda: tritonops.reshape(_bf16(64, 64, 56, 56, channels_last=True), (0, -1)),
}


@pytest.mark.parametrize("case", OTHERS)
def test_other_problems(case):
    with tritonops.dry_run("sm_90") as launches:
        OTHERS[case]()
    _check(launches)


def test_dropout_runs_philox_once_for_four_elements():
    with tritonops.dry_run("sm_90") as launches:
        tritonops.dropout(_bf16(2**24))
    arguments = launches[0]._plan.arguments
    elements = arguments["BLOCK_COLUMNS"] // (32 * arguments["num_warps"])
    assert len(sass.instructions(launches[0].kernel)) / elements < 30  # one run of Philox alone has 40


def test_new_batch_and_image_sizes_share_a_few_kernels():
    with tritonops.dry_run("sm_90") as launches:
        for batch in (2, 3, 8, 17, 64):
            for size in (7, 14, 23, 56, 57):
                _step(tritonops.add, _bf16(batch, 64, size, size, channels_last=True), _bf16(64, 1, 1))
    assert len({id(launch.kernel) for launch in launches}) <= 4
