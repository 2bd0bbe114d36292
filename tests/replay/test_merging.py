"""A tape makes each repack once for all the launches that read it."""

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE, on_kernels
from tritonops.replay.freezing import Options
from tritonops.replay.stage import Stage


def written_between(conv, x, a, b):
    first = conv(y := x * 2, a)
    return first + conv(y.mul_(3), b)


CASES = {  # each convolution pads the five channels of both its operands
    "shared input": (lambda conv, x, a, b: conv(x, a) * conv(x, b), 3),
    "shared filter": (lambda conv, x, a, b: conv(conv(x, a), a), 3),
    "two slices": (lambda conv, x, a, b: conv(x[:1], a) * conv(x[1:], b), 4),
    "written between": (written_between, 4),
}


@pytest.mark.parametrize("name", CASES)
def test_repacks_are_shared(name):
    function, repacks = CASES[name]
    x, a, b = (torch.randn(size, 5, 6, 6, dtype=torch.float64, device=DEVICE) for size in (2, 5, 5))
    a, b = (weight[..., :3, :3].contiguous() for weight in (a, b))
    stage = Stage(lambda a, b, x: function(tritonops.conv2d, x, a, b), Options())
    with torch.no_grad(), on_kernels(target=None) as launches:
        torch.testing.assert_close(stage((a, b), x), function(F.conv2d, x, a, b))
    assert [launch.name for launch in launches].count("repack_kernel") == repacks
