"""The guide's recipes for other libraries: the kernels run, and the checkpoint does not name us."""

import numpy as np
import pytest
import torch
from PIL import Image

import tritonops
from tests.harness import DEVICE, on_kernels
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow

DETECTOR = """
nc: 1
backbone: [[-1, 1, Conv, [8, 3, 4]], [-1, 1, Conv, [8, 3, 2]], [-1, 1, C2f, [8, True]]]
head: [[[2], 1, Detect, [nc]]]
"""


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": tmp_path}.items():
        monkeypatch.setenv(name, str(value))


def recipe(library):
    pytest.importorskip(library)
    (code,) = [code for _, code in blocks(ROOT / "docs/guides/deploy.md") if library in code.partition("\n")[0]]
    return code


def run(code, **names):
    names |= {"torch": torch, "tritonops": tritonops, "device": DEVICE}
    exec(code, names)
    return names


def check(launches, path):
    assert any("wgrad" in launch.name for launch in launches)
    classes = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    assert classes and not [name for name in classes if "tritonops" in name]
    return torch.load(path, weights_only=False)


def test_ultralytics(tmp_path, monkeypatch):
    trainer = run(recipe("ultralytics"))["FusedTrainer"]
    import ultralytics

    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # which would download one
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for number in range(2):
        pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{number}.png")
        (tmp_path / f"labels/{number}.txt").write_text("0 0.5 0.5 0.6 0.6\n")
    (tmp_path / "data.yaml").write_text(f"{{path: {tmp_path}, train: images, val: images, names: [thing]}}")
    (tmp_path / "detector.yaml").write_text(DETECTOR)
    options = {"epochs": 1, "imgsz": 32, "batch": 2, "workers": 0, "amp": False, "plots": False, "deterministic": False}
    with on_kernels(target=None, sanitize=False) as launches:
        yolo = ultralytics.YOLO("detector.yaml", task="detect")
        yolo.train(data="data.yaml", trainer=trainer, device=DEVICE, project=str(tmp_path), **options)
    assert type(check(launches, yolo.trainer.best)["model"]) is ultralytics.nn.tasks.DetectionModel


def test_timm():
    code, images = recipe("timm").replace("resnet18", "test_resnet"), torch.randn(2, 3, 32, 32, device=DEVICE)
    with on_kernels(target=None, sanitize=False) as launches:
        names = run(code, images=images)
    torch.testing.assert_close(check(launches, "resnet.pt").state_dict(), names["average"].module.state_dict())


def test_monai():
    code = recipe("monai")
    with on_kernels(target=None, sanitize=False) as launches:
        names = run(code)
    plain = check(launches, "unet.pt")
    expected = names["monai"].inferers.sliding_window_inference(names["volume"], 8, 2, plain)
    torch.testing.assert_close(names["scores"].as_tensor(), expected.as_tensor(), rtol=1e-4, atol=1e-4)
