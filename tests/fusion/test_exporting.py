"""`torch.export` of optimized and imported models, and `optimize` of an exported one."""

import torch
from torch import nn

import tritonops
from tests.fusion.support import conv
from tests.harness import DEVICE, on_kernels


@torch.no_grad()
def test_an_exported_programs_module_can_be_frozen():
    model, x = nn.Sequential(conv(8), nn.Tanh()).to(DEVICE).eval(), torch.randn(2, 8, 4, 4, device=DEVICE)
    ours = tritonops.optimize(torch.export.export(model, (x,)).module(), freeze=True)
    with on_kernels(target=None, sanitize=False) as launches, torch.autocast(DEVICE, torch.float16):
        *_, y = [ours(x) for _ in range(3)]
    assert [launch.name for launch in launches].count("cast_kernel") == 1
    torch.testing.assert_close(y.float(), model(x), rtol=0, atol=0.02)
