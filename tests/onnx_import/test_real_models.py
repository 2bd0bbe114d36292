"""Real networks, from both of PyTorch's exporters and from Hugging Face."""

import copy
import re

import numpy as np
import pytest
import torch

from tests.harness import DEVICE, on_kernels
from tests.onnx_import.support import assert_same, export, floats, load, run, run_onnxruntime, tensor, train_step
from tritonops import onnx_import

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

BOTH_EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
HEAVY = re.compile(r"aten::\w*(conv|pool|batch_norm|matmul|linear|mm$)")


def heavy_aten_calls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, {event.key for event in profile.key_averages() if HEAVY.match(event.key)}


@pytest.fixture(scope="module")
def resnet18():
    return pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)


@BOTH_EXPORTERS
def test_pretrained_resnet18_on_the_kernels(resnet18, dynamo, tmp_path):
    x = floats(1, 3, 224, 224)
    module = load(export(resnet18, x, tmp_path / "model.onnx", dynamo))
    with on_kernels(target=None, sanitize=False):
        result, calls = heavy_aten_calls(lambda: run(module, x))
    assert_same(result, run_onnxruntime(tmp_path / "model.onnx", x), 1e-4)
    assert not calls
    assert len(heavy_aten_calls(lambda: resnet18(torch.tensor(x)))[1]) >= 4, "the profiler would not have seen them"


@BOTH_EXPORTERS
def test_a_training_step_of_resnet18_gives_timms_gradients(resnet18, dynamo, tmp_path):
    x, labels = floats(4, 3, 64, 64), torch.tensor([1, 20, 300, 999])
    module = load(export(resnet18, x, tmp_path / "model.onnx", dynamo, keep_batch_norm=True)).train()
    original = copy.deepcopy(resnet18).double().train()
    expected = torch.nn.functional.cross_entropy(original(torch.tensor(x).double()), labels)
    expected.backward()

    def step():
        loss = torch.nn.functional.cross_entropy(module(tensor(x)), labels.to(DEVICE))
        loss.backward()
        return loss

    with on_kernels(target=None, sanitize=False):
        loss, calls = heavy_aten_calls(step)
    assert not calls
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = dict(module.named_parameters()), dict(original.named_parameters())
    assert ours.keys() == theirs.keys()
    for name, parameter in theirs.items():
        assert_same([ours[name].grad.cpu().numpy()], [parameter.grad.float().numpy()], 1e-3)
    assert_same([module.bn1.running_mean.cpu().numpy()], [original.bn1.running_mean.float().numpy()])


def assert_round_trip(path, inputs, folder, rate):
    """Matches onnxruntime, gives every weight a gradient, and matches again once it is trained and saved."""
    module, before = load(path), run_onnxruntime(path, *inputs)
    assert_same(run(module, *inputs), before, 1e-4)
    train_step(module, *inputs, rate=rate)
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in module.parameters())
    onnx_import.save(module, folder / "tuned.onnx")
    after = run_onnxruntime(folder / "tuned.onnx", *inputs)
    assert_same(run(module, *inputs), after, 1e-4)
    assert np.abs(after[0] - before[0]).max() > 1e-3 * np.abs(before[0]).max(), "the step changed too little to tell"
    return module


def with_live_statistics(network, x):
    """Untrained statistics would make the output vanish or explode, and hide any difference."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum = 1.0
            torch.nn.init.uniform_(layer.weight, 0.2, 0.6)
            torch.nn.init.uniform_(layer.bias, -0.2, 0.6)
    with torch.no_grad():
        network.train()(torch.tensor(floats(8, *x.shape[1:])))
    return network


@pytest.mark.sampled(one_in=2)
@BOTH_EXPORTERS
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v3_small", "googlenet", "shufflenet_v2_x1_0", "r3d_18"])
def test_torchvision_networks(name, dynamo, tmp_path):
    torch.manual_seed(0)
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    x = floats(1, 3, 4, 32, 32) if name == "r3d_18" else floats(1, 3, 64, 64)
    network = with_live_statistics(pytest.importorskip("torchvision").models.get_model(name, **options), x)
    path = export(network, x, tmp_path / "model.onnx", dynamo)
    assert_round_trip(path, [x], tmp_path, rate=0.01)
    batch = floats(3, *x.shape[1:])
    assert_same(run(load(path, dynamic_batch=True), batch), [network(torch.tensor(batch)).detach().numpy()], 1e-4)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.fc = torch.nn.LSTM(5, 8, 2, batch_first=True, bidirectional=True), torch.nn.Linear(16, 4)

    def forward(self, x):
        return self.fc(self.lstm(x)[0][:, -1])


@BOTH_EXPORTERS
@pytest.mark.parametrize("name", ["vit", "lstm"])
def test_networks_with_time_before_the_batch_run_on_the_whole_batch(name, dynamo, tmp_path):
    if name == "vit":
        network, x = (
            pytest.importorskip("torchvision").models.VisionTransformer(32, 8, 2, 4, 32, 64),
            floats(3, 3, 32, 32),
        )
        torch.nn.init.normal_(network.heads.head.weight)
    else:
        network, x = Recurrent(), floats(3, 7, 5)
    module = load(export(network, x[:1], tmp_path / "model.onnx", dynamo), dynamic_batch=True)
    with on_kernels(target=None, sanitize=False):
        assert_same(run(module, x), run(network, x, device="cpu"), 1e-4)
    assert "by_sample" not in module.code


def download(repository, file):
    return pytest.importorskip("huggingface_hub").hf_hub_download(repository, file)


def sentences():
    tokens = np.random.default_rng(0).integers(1000, 9000, (2, 9))
    return [tokens, (np.arange(9) < [[9], [6]]).astype(np.int64), np.zeros_like(tokens)]


def test_minilm_with_all_its_weights_trainable(tmp_path):
    module = assert_round_trip(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), sentences(), tmp_path, rate=0.1)
    assert sum(parameter.numel() for parameter in module.parameters()) == 22_565_376  # BERT's, less the unused pooler
    inputs = tuple(map(tensor, sentences()))
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(*inputs), module(*inputs))


def test_quantized_minilm():
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    (ours,), (theirs,) = run(path, *sentences()), run_onnxruntime(path, *sentences())
    # A last-bit difference before a rounding moves an activation by a whole step, so only the direction is stable.
    cosines = (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)
    assert cosines.min() > 0.99


def test_piper_without_noise():
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    inputs = [np.random.default_rng(0).integers(1, 60, (1, 21)), [21], np.float32([0, 1, 0])]
    assert_same(run(path, *inputs), run_onnxruntime(path, *inputs), 1e-3)
