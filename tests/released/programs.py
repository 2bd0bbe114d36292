"""Code of a user's own, which the stored files name or were made from. It uses public names only, and never changes."""

import torch
from torch import nn

import tritonops


@tritonops.fuse
def gated(x, y):
    return x * torch.sigmoid(y) + 1


def centered(x):
    return x - x.mean(1, keepdim=True)


class Residual(nn.Module):
    """Only PyTorch's own layers."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.conv, self.norm, self.fc = nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        x = torch.relu(self.norm(self.conv(x)) + x)
        return self.fc(nn.functional.max_pool2d(x, 2).mean((2, 3)))


class Holder(nn.Module):
    """Keeps our functions and Function classes as attributes, so that its pickle names them."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, 3, 3) / 6)
        self.conv, self.pool, self.add, self.gelu = (
            tritonops.conv2d,
            tritonops.avg_pool2d,
            tritonops.add,
            tritonops.gelu,
        )
        self.function, self.decorated, self.wrapped = tritonops.autograd.Tanh, gated, tritonops.fuse(centered)

    def forward(self, x):
        y = self.add(self.gelu(self.conv(x, self.weight, padding=1)), x)
        return self.pool(self.wrapped(self.decorated(y, self.function.apply(x))), 2)


class Families(nn.Module):
    """Calls an op of each family."""

    def __init__(self):
        super().__init__()
        self.block, self.up = tritonops.nn.ConvNormAct(4, 4), tritonops.nn.ConvTranspose2d(8, 4, 2, 2)
        self.group, self.layer = tritonops.nn.GroupNorm(2, 4), tritonops.nn.LayerNorm(4)
        self.norm, self.fc = tritonops.nn.BatchNorm2d(4), tritonops.nn.Linear(4, 3)
        self.weight = nn.Parameter(torch.randn(4, 1, 3, 3) / 3)

    def forward(self, x):
        y = self.block(x, x)
        y = tritonops.conv(y, self.weight, padding=1, groups=4, padding_mode="reflect", activation="silu")
        y = self.up(tritonops.cat([tritonops.max_pool2d(y, 2), tritonops.lp_pool2d(x, 2, 2)], 1))
        y = gated(tritonops.local_response_norm(self.group(y), 3, 0.5), self.norm(x))
        y = tritonops.reshape(tritonops.global_avg_pool(tritonops.relu(y)), (0, -1))
        return tritonops.softmax(self.fc(self.layer(y)), 1)


def _passes(x, weight, **window):
    x, weight = (torch.empty(shape, dtype=torch.bfloat16).movedim(-1, 1).requires_grad_() for shape in (x, weight))
    y = tritonops.conv(x, weight, **window)
    torch.autograd.grad(y, (x, weight), torch.empty_like(y))


def tuned_work():
    """The calls that the stored tuning cache was made for. Their tensors have no values."""
    tritonops.matmul(torch.empty(512, 256, dtype=torch.float16), torch.empty(256, 1024, dtype=torch.float16))
    _passes((32, 28, 28, 128), (128, 3, 3, 128), padding=1)
    _passes((8, 28, 28, 132), (136, 3, 3, 132), stride=2)
