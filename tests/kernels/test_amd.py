"""Triton's AMD backend cannot reshape or transpose pointers, so a kernel that flattens a tile does it to offsets."""

import pytest
import torch

import tritonops
from tritonops.offline import gates


def empty(*shape):
    return torch.empty(shape, dtype=torch.float16, requires_grad=True)


FLATTENING = {
    "convolution of odd planes": lambda: tritonops.conv(empty(2, 24, 9, 11), empty(40, 24, 3, 3), padding=1),
    "channels-first depthwise": lambda: tritonops.conv(empty(2, 5, 9, 11), empty(5, 1, 3, 3), padding=1, groups=5),
    "depthwise of odd channels": lambda: tritonops.conv(empty(2, 9, 5).mT, empty(5, 1, 3), groups=5),
    "softmax across odd planes": lambda: tritonops.softmax(empty(3, 21, 5, 7), 1),
    "pool that changes the layout": lambda: tritonops.max_pool1d(empty(2, 37, 24).mT, 3, 2, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FLATTENING)
def test_a_kernel_that_flattens_its_tile_builds(name):
    with tritonops.dry_run("gfx942") as launches:
        y = FLATTENING[name]()
        y.backward(torch.empty_like(y))
    assert launches and all(map(gates.builds, launches))
