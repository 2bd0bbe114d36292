"""The main job from end to end, on the plan that an H100 gets, under the sanitizer; or on the GPU, if there is one."""

import warnings

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, IS_HOPPER, on_kernels
from tests.onnx_import.support import assert_same, run_onnxruntime
from tritonops import onnx_import


@pytest.mark.slow
@pytest.mark.exhaustive  # five minutes in the interpreter; `make gpu` runs it too
@pytest.mark.filterwarnings("error::UserWarning")
def test_pretrained_resnet18_is_imported_and_trained(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        network, path = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), tmp_path / "resnet18.onnx"
    x, labels = torch.randn(2, 3, 48, 48), torch.tensor([20, 999])
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (x,), path, dynamo=False, do_constant_folding=False)
    module = onnx_import.load(path).to(DEVICE)

    with on_kernels("sm_90", sanitize=True) as launches, torch.no_grad():
        logits = module(x.to(DEVICE))
    assert_same([logits.cpu().numpy()], run_onnxruntime(path, x.numpy()), 1e-4)
    assert sum(launch.flops > 0 and launch.name.startswith("conv") for launch in launches) == 20

    with on_kernels("sm_90", sanitize=True) as launches:
        F.cross_entropy(module.train()(x.to(DEVICE)), labels.to(DEVICE)).backward()
    assert sum(launch.flops > 0 and "wgrad" in launch.name for launch in launches) == 20
    F.cross_entropy(network.double().train()(x.double()), labels).backward()
    ours = {name: weight.grad for name, weight in module.named_parameters()} | dict(module.named_buffers())
    theirs = {name: weight.grad for name, weight in network.named_parameters()}
    theirs |= {name: buffer for name, buffer in network.named_buffers() if name.endswith("running_mean")}
    for name, expected in theirs.items():
        limit = 1e-3 * expected.abs().max().item()
        np.testing.assert_allclose(ours[name].cpu(), expected, rtol=0, atol=limit, err_msg=name)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cpu", reason="at the size that the large kernels need, the interpreter would take hours")
def test_it_trains_under_autocast_from_a_cold_cache_with_no_warning(tmp_path, monkeypatch):
    network, path = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), tmp_path / "resnet18.onnx"
    x, labels = torch.randn(16, 3, 224, 224), torch.arange(16, device=DEVICE)
    torch.onnx.export(network, (x[:1],), path, dynamo=False, do_constant_folding=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    module, losses = onnx_import.load(path, dynamic_batch=True).to(DEVICE).train(), []
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    with warnings.catch_warnings(action="error"), on_kernels() as launches:
        for _ in range(2):
            with torch.autocast(DEVICE, torch.bfloat16):
                losses.append(F.cross_entropy(module(x.to(DEVICE)), labels))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    assert any("tma" in launch.name for launch in launches) or not IS_HOPPER
    assert losses[0].item() == pytest.approx(F.cross_entropy(network.train()(x), labels.cpu()).item(), rel=0.02)
    assert losses[1] < losses[0]
