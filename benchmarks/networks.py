"""Whole networks, cast to bfloat16, through `tritonops.optimize`. Needs torchvision and timm."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

import tritonops
from tritonops.bench.cases import COMPILED, EAGER, GRAPHED, LAYOUTS, Case, Maker, Workload
from tritonops.geometry import Ints


class UNet3d(nn.Module):
    """A 3-D U-Net with MLPerf's widths: instance norms, strided convolutions down, and transposed ones up."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 320, 320), classes: int = 3) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.first = self._level(1, widths[0])
        self.down = nn.ModuleList(self._level(narrow, wide, stride=2) for narrow, wide in pairs)
        self.widen = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(pairs))
        self.up = nn.ModuleList(self._level(2 * narrow, narrow) for narrow, _ in reversed(pairs))
        self.last = nn.Conv3d(widths[0], classes, 1)

    @staticmethod
    def _level(c_in: int, c_out: int, stride: int = 1) -> nn.Sequential:
        layers: list[nn.Module] = []
        for conv in nn.Conv3d(c_in, c_out, 3, stride, 1, bias=False), nn.Conv3d(c_out, c_out, 3, 1, 1, bias=False):
            layers += [conv, nn.InstanceNorm3d(c_out, affine=True), nn.ReLU(inplace=True)]
        return nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.first(x), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for widen, up in zip(self.widen, self.up, strict=True):
            x = up(torch.cat([widen(x), skips.pop()], 1))
        return self.last(x)


def _resnet50(toy: bool) -> nn.Module:
    import torchvision

    network = torchvision.models.resnet50()
    # With these at 1, rounding alone changes an untrained network's gradients beyond recognition.
    for name, weight in network.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(weight, 0.2)
    if toy:
        network.layer1, network.fc = network.layer1[:1], nn.Linear(256, 10)
        network.layer2 = network.layer3 = network.layer4 = nn.Identity()
    return network


def _mobilenet_v3(toy: bool) -> nn.Module:
    import torchvision

    network = torchvision.models.mobilenet_v3_large(dropout=0.0)
    if toy:  # a plain block, and one with squeeze and excitation
        network.features = nn.Sequential(*(network.features[index] for index in (0, 2, 4)))
        network.classifier = nn.Linear(40, 10)
    return network


def _convnext(toy: bool) -> nn.Module:
    import timm

    small = {"depths": (1, 0, 0, 0), "dims": (8, 8, 16, 16), "num_classes": 10}
    # The usual layer scale of 1e-6 would hide every block from the check.
    return timm.create_model("convnext_tiny", ls_init_value=0.2, **(small if toy else {}))  # type: ignore[arg-type]


# How to build each, and the shape of its input at full size and as a toy.
NETWORKS: dict[str, tuple[Callable[[bool], nn.Module], Ints, Ints]] = {
    "ResNet-50": (_resnet50, (128, 3, 224, 224), (4, 3, 32, 32)),
    "MobileNetV3-Large": (_mobilenet_v3, (128, 3, 224, 224), (8, 3, 32, 32)),
    "ConvNeXt-T": (_convnext, (128, 3, 224, 224), (2, 3, 32, 32)),
    "3-D U-Net": (lambda toy: UNet3d((4, 8)) if toy else UNet3d(), (2, 1, 128, 128, 128), (1, 1, 12, 12, 12)),
}


def _workload(name: str, training: bool, toy: bool, make: Maker) -> Workload:
    """Make a network's step. Training is the forward and the backward of a random gradient, with no optimizer."""
    build, *shapes = NETWORKS[name]
    network, x = make.module(build(toy)), make.noise(*shapes[toy])
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    if make.values and norms and not training:  # with their first statistics, activations would explode or vanish
        for norm in norms:
            norm.momentum = 1.0
        with torch.no_grad():
            network(x)
    network.train(training)
    ours, exact = tritonops.optimize(copy.deepcopy(network)), copy.deepcopy(network).float()
    work = Workload(ours, network, [x], [] if training else None, exact=exact, is_smooth=False, is_deep=True)
    work.graphed = tritonops.optimize(copy.deepcopy(network), cuda_graphs=True) if make.values else None
    work.tuned = tritonops.optimize(copy.deepcopy(network), tune=True) if make.values else None
    return work


def network_cases(toy: bool) -> Iterator[Case]:
    for layout, name, step in itertools.product(LAYOUTS[: 2 - toy], NETWORKS, ("inference", "training")):
        build = functools.partial(_workload, name, step == "training", toy)
        yield Case("networks", name, step, "bf16", layout, build, step, (EAGER, COMPILED, GRAPHED), seconds=600)
