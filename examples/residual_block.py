"""A residual block written with the ops, and the kernels that one training step of it launches."""

from collections import Counter

import torch
from torch import nn

import tritonops


class Block(nn.Module):
    """relu(batch_norm(conv(x)) + x). The convolution hands batch norm its statistics, which saves a pass."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y, stats = tritonops.conv(x, self.conv.weight, padding="same", return_stats=True)
        norm = self.norm
        return tritonops.batch_norm(
            y, norm.running_mean, norm.running_var, norm.weight, norm.bias, self.training,
            stats=stats if self.training else None, residual=x, activation="relu",
        )  # fmt: skip


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    block = Block(16).to(device, memory_format=torch.channels_last)
    x = torch.randn(4, 16, 8, 8, device=device).contiguous(memory_format=torch.channels_last).requires_grad_()
    with tritonops.record() if device == "cuda" else tritonops.interpret() as launches:
        block(x).square().mean().backward()
    for name, count in Counter(launch.name for launch in launches).items():
        print(f"{count} × {name}")
