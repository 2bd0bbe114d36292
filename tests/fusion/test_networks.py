"""Whole networks from torchvision and timm."""

import pytest
import timm
import torch
import torchvision
from torch import nn

import tritonops
from tests.fusion.support import WAYS, Pair, aten_layers, graphs, image
from tritonops.fusion.counting import Cost, count_step, counted, scratch_copy

models = torchvision.models
NETWORKS = {
    "resnet50": (lambda: models.resnet50(num_classes=5), (2, 3, 40, 40)),
    "mobilenet_v3": (lambda: models.mobilenet_v3_small(num_classes=5, dropout=0), (2, 3, 40, 40)),
    "densenet": (lambda: models.DenseNet(8, (2, 3, 2, 2), 16, num_classes=5), (2, 3, 40, 40)),
    "googlenet": (
        lambda: models.googlenet(num_classes=5, init_weights=False, dropout=0, dropout_aux=0),
        (2, 3, 40, 40),
    ),
    "r3d_18": (lambda: models.video.r3d_18(num_classes=5), (2, 3, 4, 20, 20)),
    "convnext": (
        lambda: timm.create_model("convnext_atto", num_classes=5, ls_init_value=0.5, depths=(1, 1, 2, 1)),
        (2, 3, 32, 32),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.sampled(one_in=2)
def test_it_gives_the_outputs_gradients_and_statistics_of_the_untouched_model(name, way):
    build, shape = NETWORKS[name]
    pair, x = Pair(build(), WAYS[way]), image(*shape)
    pair.check(x, kernels=True, tolerance=1e-6)
    pair.both(nn.Module.eval)
    pair.check(x, tolerance=1e-6)  # the fused graph's gradients, by the reference; random graphs take the kernels
    with torch.no_grad():
        launches = pair.check(x, kernels=True, tolerance=1e-6)
        report = tritonops.explain(pair.model, x)
    assert not aten_layers(report) and not any("Python" in entry.reason for entry in report.not_fused)
    norms_alone = sum(entry.steps[0] == "batch_norm" for entry in report.fused)
    assert sum(launch.name == "batch_norm_kernel" for launch in launches) == norms_alone


@pytest.fixture(scope="module")
def resnet50():
    with torch.device("meta"):
        model = models.resnet50().bfloat16().to(memory_format=torch.channels_last)
        return model, torch.empty(128, 3, 224, 224, dtype=torch.bfloat16, memory_format=torch.channels_last)


@pytest.mark.slow
def test_resnet50_takes_three_launches_for_each_pair_and_far_fewer_bytes_in_training(resnet50):
    model, x = resnet50
    report = tritonops.explain(model.train(), x)
    # Each of the 12 layers that run by algebra has one launch more forward, and three backward.
    assert report.after.forward.launches <= 3.2 * 53 + 12
    assert report.after.forward.launches + report.after.backward.launches <= 395 + 4 * 12
    assert sum(cost.bytes for cost in report.after) <= 0.51 * sum(cost.bytes for cost in report.before)
    assert [entry.where for entry in report.not_fused] == ["fc"]
    assert report.left_to_pytorch == {"aten::addmm": 1, "aten::mm": 2, "aten::sum": 1}


def test_resnet50_takes_about_one_launch_for_each_convolution_in_inference(resnet50):
    model, x = resnet50
    report = tritonops.explain(model.eval(), x)
    assert report.after.forward.launches <= 65 and report.left_to_pytorch == {"aten::addmm": 1}


@pytest.mark.slow
def test_the_backend_launches_what_optimize_does(resnet50):
    model, x = resnet50
    costs = []
    for way in WAYS.values():
        ours = way(scratch_copy(model.train()))
        costs.append([Cost.of(kernels) for kernels in count_step(ours, (x,), {}, backward=True)])
    assert costs[0] == costs[1]


@pytest.mark.slow
def test_forty_image_sizes_run_fused_after_few_captures():
    model = tritonops.optimize(scratch_copy(models.resnet18().eval()))
    with graphs() as made, torch.no_grad():
        for step in range(40):
            with counted() as kernels:
                model(torch.empty(2, 3, 64 + 7 * step, 64 + (7 if step < 20 else 5) * step))
            assert not [
                kernel for kernel in kernels if kernel.name.startswith(("aten::conv", "batch_norm", "relu", "add"))
            ]
    assert made.captured <= 4 and not made.refused
