"""Each example runs as its user would run it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.onnx_import.support import assert_same, export, floats, run, run_onnxruntime, small_network
from tritonops import onnx_import
from tritonops.onnx_import import registry

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_finetune_lowers_the_loss_and_saves_what_it_learned(tmp_path, monkeypatch, capsys):
    onnx.save(small_network(batch=1), tmp_path / "model.onnx")
    images, labels = floats(8, 3, 6, 6), [0, 1, 2, 3, 4, 0, 1, 2]
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    paths = tmp_path / "model.onnx", tmp_path / "tuned.onnx"
    run_example("finetune.py", monkeypatch, *paths, "--data", tmp_path / "data.npz", "--rate", 0.05, "--steps", 40)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 10
    before, after = ([run_onnxruntime(path, image[None])[0].argmax() for image in images] for path in paths)
    assert after == labels != before


def test_finetune_without_data(tmp_path, monkeypatch):
    onnx.save(small_network(), tmp_path / "model.onnx")
    run_example("finetune.py", monkeypatch, tmp_path / "model.onnx", tmp_path / "tuned.onnx", "--steps", 1)
    assert onnx.load(tmp_path / "tuned.onnx") != small_network()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_finetune_gives_resnet18_a_new_head_and_freezes_its_batch_norms(dynamo, tmp_path, monkeypatch):
    network, x = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True), floats(1, 3, 64, 64)
    paths = export(network, x, tmp_path / "model.onnx", dynamo, keep_batch_norm=True), tmp_path / "tuned.onnx"
    model = run_example("finetune.py", monkeypatch, *paths, "--steps", 3)["tuned"].eval()
    assert model.fc.out_features == 2
    assert_same(run(model, x), run_onnxruntime(paths[1], x), 1e-4)
    saved = onnx_import.load(paths[1]).state_dict()
    for name, before in network.state_dict().items():
        if "num_batches" not in name:
            assert torch.equal(saved[name], before) == bool(re.search(r"bn\d|downsample\.1", name)), name


def test_custom_operator(monkeypatch):
    monkeypatch.setattr(registry, "_HANDLERS", dict(registry._HANDLERS))
    model = run_example("custom_operator.py", monkeypatch)["model"]
    product = torch.tensor([[4.0, 6.0]])
    torch.testing.assert_close(model(torch.ones(1, 2)), product * torch.sigmoid(1.5 * product))


def test_residual_block(monkeypatch):
    names = run_example("residual_block.py", monkeypatch)
    block, x = names["block"], names["x"]
    expected = torch.relu(block.norm(block.conv(torch.nn.functional.pad(x, [1] * 4))) + x)
    torch.testing.assert_close(block(x), expected, rtol=1e-4, atol=1e-4)
    assert names["launches"]
