"""Each step of each fused pattern in turn runs under `no_grad`, where even a view or a copy cuts the gradient off."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion.support import Net, Pair, conv, image
from tritonops.fusion.passes import shuffles, upsampling

# Each follows `s = h = m.a(x)`. A step makes the next h, and one in brackets names its result too.
PATTERNS = {
    "activation": "h.tanh(); m.b(h)",
    "shared chain": "h.sin(); h * m.gains; m.b(h); h + s",
    "block": "m.norm(h); h + x; h.relu(); m.b(h)",
    "spelled out": "h.sigmoid(); s * h; m.b(h)",
    "scale": "h * m.gains; h + m.gains; m.b(h)",
    "unit scale": "h + x; h / 1.0; m.b(h)",
    "copy": "h.transpose(2, 3); h.contiguous(); m.b(h)",
    "idle copy": "h.contiguous(); h.flip(2)",
    "layout": "h.to(memory_format=torch.channels_last); m.b(h)",
    "reshape": "h.reshape(h.shape); m.b(h)",
    "pad": "F.pad(h, (0, 1, 0, 1)); m.b(h)",
    "permutation": "h.permute(0, 2, 3, 1); m.linear(h); h.permute(0, 3, 1, 2); h + x",
    "layer scale": "h.permute(0, 2, 3, 1); m.linear(h); h * m.gains[:, 0, 0]; h.permute(0, 3, 1, 2); h + x",
    "idle pad": "F.pad(h, (0, 0, 0, 0)); torch.cat([h, x], 1); m.narrow(h)",
    "dense": "(c := torch.cat([x, h], 1)); m.wide_norm(h); m.narrow(h); torch.cat([x, s, h], 1); m.widest_norm(h)",
    "pieces": "m.wide(h); (p := h.chunk(2, 1)); m.b(h[1]); torch.cat([*p, h], 1)",
    "upsampling": "F.interpolate(h, scale_factor=2); torch.cat([h, x.repeat(1, 1, 2, 2)], 1); m.narrow(h)",
    "resizing": "F.interpolate(h, (4, 4), mode='bilinear'); h + x; m.b(h)",
    "shuffle": "m.wide(h); F.pixel_shuffle(h, 2); h.relu(); m.shuffled(h)",
    "excite": "(e := m.norm(h)); h.mean((2, 3), keepdim=True); h.sigmoid(); h.expand_as(e); e * h; m.b(h)",
    "pool": "m.norm(h); h.relu(); F.max_pool2d(h, 2); m.b(h)",
    "group norm": "F.group_norm(h, 2); F.silu(h); m.b(h); h + s; h.contiguous()",
}
# A pass has moved or erased each of these steps before.
PINNED = {"activation": 1, "unit scale": 2, "copy": 2, "idle copy": 1, "reshape": 1, "permutation": 3, "idle pad": 1}


def cases():
    for name, steps in PATTERNS.items():
        for last in range(steps.count(";") + 2):
            for first in {0, last}:
                is_pinned = first == last == PINNED.get(name)
                yield pytest.param(name, first, last, marks=pytest.mark.slow if is_pinned else pytest.mark.exhaustive)


@pytest.mark.parametrize("name, first, last", list(cases()))
def test_steps_without_gradients(name, first, last, monkeypatch):
    monkeypatch.setattr(shuffles, "_FULL_TILE", 8)
    monkeypatch.setattr(upsampling, "_pays", lambda *_: True)
    lines = [f"h = {step}" for step in ("s = m.a(x)", *PATTERNS[name].split("; "))]
    lines[first : last + 1] = ["with torch.no_grad(): " + "; ".join(lines[first : last + 1])]
    exec("\n    ".join(["def forward(m, x):", *lines, "return m.gains[0] * h"]), scope := {"torch": torch, "F": F})
    convs = {"a": conv(8), "b": conv(8), "wide": conv(8, 16, 1), "narrow": conv(16, 8), "shuffled": conv(4, 8)}
    norms = {"norm": nn.BatchNorm2d(8), "wide_norm": nn.BatchNorm2d(16), "widest_norm": nn.BatchNorm2d(24)}
    model = Net(scope["forward"], **convs, **norms, linear=nn.Linear(8, 8), gains=nn.Parameter(torch.randn(8, 1, 1)))
    Pair(model).check(image(2, 8, 4, 4), kernels=True)
