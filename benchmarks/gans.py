"""The networks of the `models` suite that no library brings. Their builders take what `Model.build` passes."""

from __future__ import annotations

import functools
import itertools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Residuals(nn.Module):
    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.dilated = nn.ModuleList(nn.Conv1d(width, width, size, 1, size // 2 * d, d) for d in (1, 3, 5))
        self.plain = nn.ModuleList(nn.Conv1d(width, width, size, 1, size // 2) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        for dilated, plain in zip(self.dilated, self.plain, strict=True):
            x = x + plain(F.leaky_relu(dilated(F.leaky_relu(x, 0.1)), 0.1))
        return x


class HifiGan(nn.Module):
    """The generator of HiFi-GAN V1, with the old `weight_norm`, which is a hook, on every convolution."""

    def __init__(self, _: Any, toy: bool) -> None:
        super().__init__()
        rates, sizes, first = ((2,), (3,), 16) if toy else ((8, 8, 2, 2), (3, 7, 11), 512)
        widths = [first >> level for level in range(len(rates) + 1)]
        self.first, self.last = nn.Conv1d(80, first, 7, 1, 3), nn.Conv1d(widths[-1], 1, 7, 1, 3)
        steps = zip(itertools.pairwise(widths), rates, strict=True)
        self.up = nn.ModuleList(nn.ConvTranspose1d(*pair, 2 * rate, rate, rate // 2) for pair, rate in steps)
        self.levels = nn.ModuleList(nn.ModuleList(_Residuals(width, size) for size in sizes) for width in widths[1:])
        with warnings.catch_warnings(action="ignore"), torch.no_grad():  # or the weight could not be copied
            for module in self.modules():
                if isinstance(module, (nn.Conv1d, nn.ConvTranspose1d)):
                    nn.utils.weight_norm(module)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for up, level in zip(self.up, self.levels, strict=True):
            x = up(F.leaky_relu(x, 0.1))
            x = functools.reduce(torch.add, [residuals(x) for residuals in level]) / len(level)  # type: ignore[attr-defined, arg-type]
        return torch.tanh(self.last(F.leaky_relu(x)))


def discriminator(_: Any, toy: bool) -> nn.Module:
    widths = (3, 8) if toy else (3, 64, 128, 256, 512)
    layers: list[nn.Module] = []
    for pair in itertools.pairwise(widths):
        layers += [nn.utils.spectral_norm(nn.Conv2d(*pair, 4, 2, 1)), nn.LeakyReLU(0.2, inplace=True)]
    return nn.Sequential(*layers, nn.utils.spectral_norm(nn.Conv2d(widths[-1], 1, 4)))


class _ScaledResidual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * 0.2 + input


class _DenseBlock(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        growth = width // 2
        self.convs = nn.ModuleList(nn.Conv2d(width + growth * i, growth, 3, padding=1) for i in range(layers))
        self.last = nn.Conv2d(width + growth * layers, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for conv in self.convs:
            maps.append(F.leaky_relu(conv(torch.cat(maps, 1)), 0.2, inplace=True))
        return self.last(torch.cat(maps, 1))


def super_resolution(_: Any, toy: bool) -> nn.Module:
    """Build three of ESRGAN's residual-in-residual dense blocks, and two pixel shuffles."""
    width, depth, layers, doublings = (4, 1, 2, 1) if toy else (64, 3, 4, 2)
    model = nn.Sequential(nn.Conv2d(3, width, 3, padding=1))
    for _ in range(depth):
        model.append(_ScaledResidual(*(_ScaledResidual(_DenseBlock(width, layers)) for _ in range(depth))))
    for _ in range(doublings):
        model.extend([nn.Conv2d(width, 4 * width, 3, padding=1), nn.PixelShuffle(2), nn.LeakyReLU(0.2, inplace=True)])
    return model.append(nn.Conv2d(width, 3, 3, padding=1))
