"""`explain`, and the count behind it."""

import copy

import pytest
import torch
from torch import nn

import tritonops
from tests.fusion.support import Net, conv, conv_norm_relu, image, prepared
from tritonops.fusion.counting import count_step, scratch_copy


def test_pytorchs_kernels_are_counted_by_their_passes():
    """By hand: x and y have 100 × 8 × 32 × 32 floats each, and all else is small."""
    model, x = nn.Sequential(conv(8, size=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)), torch.randn(100, 8, 32, 32)
    forward, backward = count_step(scratch_copy(model), (x.requires_grad_(),), {}, backward=True)
    passes = [[round(kernel.bytes / x.nbytes) for kernel in kernels] for kernels in (forward, backward)]
    assert passes == [[2, 0, 1, 2, 2], [3, 2, 3, 2, 2]]
    assert [sum(kernel.flops for kernel in kernels) for kernels in (forward, backward)] == [
        16 * x.numel(),
        32 * x.numel(),
    ]


def test_our_kernels_are_counted_as_a_dry_run_lists_them():
    model, x = nn.Sequential(conv(8, size=1), nn.ReLU()).eval(), torch.randn(2, 8, 4, 4)
    with tritonops.dry_run("sm_90") as launches, torch.no_grad():
        tritonops.optimize(model)(x.contiguous(memory_format=torch.channels_last))
    after = tritonops.explain(model, x.contiguous(memory_format=torch.channels_last)).after
    assert after == ((1, launches[0].flops, launches[0].bytes), (0, 0, 0)) and len(launches) == 1


def test_it_tells_what_and_where_and_why_and_changes_nothing():
    head = Net(lambda m, x: (y := m.conv(x)).relu().cumsum(1) * y, conv=conv())
    model = prepared(nn.Sequential(conv_norm_relu(), nn.Dropout(), head))
    x = image()
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = tritonops.explain(model, x)
    assert report.fused[0] == ("0.0", ("conv2d", "batch_norm", "relu"))
    assert report.not_fused == (
        ("2.conv", "conv2d", "not fused with relu: its result has another user", 2 * x.nbytes + (4 * 4 * 9 + 4) * 8),
        ("2", "cumsum", "tritonops has no kernel for this call", 2 * x.nbytes),
    )
    text = str(report)
    assert "1 × conv2d + batch_norm + relu  (0.0)" in text and "aten::cumsum" in text
    assert f"{report.before.backward.launches} -> {report.after.backward.launches}" in text
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), seed) and all(weight.grad is None for weight in model.parameters())


def test_what_is_not_fused_is_ranked_by_its_bytes_after_what_runs_in_python():
    branching = Net(lambda _, x: x if x.sum() > 0 else x + 1)
    summing = Net(lambda _, x: (x[:1].cummax(1)[0], [x[:, :3].cumprod(1), x[:, 1:].cumprod(1)], x.cumsum(1)))
    report = tritonops.explain(nn.Sequential(branching, summing).eval(), x := torch.zeros(4, 4, 8, 8))
    in_python, others = report.not_fused[:-4], report.not_fused[-4:]
    assert in_python and all("runs in Python" in entry.reason for entry in in_python)
    shares = [(entry.what, entry.bytes / x.nbytes) for entry in others]
    assert shares == [("cumsum", 2), ("cumprod", 1.5), ("cumprod", 1.5), ("cummax", 1)]
    text = str(report)
    assert text.index("in Python") < text.index("2 × cumprod") < text.index("1 × cumsum") < text.index("1 × cummax")


def test_the_estimate_includes_pytorchs_kernels():
    report = tritonops.explain(Net(lambda _, x: x.cumsum(0)).eval(), x := torch.empty(2**14, 2**14))
    assert report.floor == pytest.approx(2 * x.nbytes / 3e12) and report.floor < report.estimate < 1.1 * report.floor


@pytest.mark.parametrize(("like", "size"), [(torch.int64, 4), (torch.int64, 2**17), (torch.float32, 4)])
def test_sizes_and_indices_that_our_ops_compute_have_their_values(like, size):
    model = Net(lambda _, x: torch.ones(int(tritonops.cat([x, tritonops.add(x, 3)])[-1])))
    kernels, _ = count_step(model, (torch.full((size,), 2, dtype=like),), {}, backward=False)
    assert len(kernels) == 3 and kernels[-1][:3] == ("aten::ones", 0, 5 * 4)


def test_it_follows_a_gpus_autocast():
    model, x = conv_norm_relu(8), torch.empty(4, 8, 16, 16)
    with torch.autocast("cpu", torch.float16):
        expected = tritonops.explain(model, x).after
    torch.set_autocast_enabled("cuda", True)  # the context manager would switch itself off without a GPU
    try:
        actual = tritonops.explain(model, x).after
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert actual == expected != tritonops.explain(model, x).after


def test_the_estimate_of_a_large_layer_lies_a_little_above_its_floor():
    model = conv(256, bias=False).to(torch.bfloat16, memory_format=torch.channels_last).eval()
    report = tritonops.explain(model, torch.empty(128, 28, 28, 256, dtype=torch.bfloat16).movedim(-1, 1))
    assert report.floor == pytest.approx(2 * 128 * 28**2 * 9 * 256**2 / 798e12)
    assert report.floor < report.estimate < 1.5 * report.floor and "an estimate, not a timing" in str(report)
