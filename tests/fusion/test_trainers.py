"""Short fine-tuning runs under the libraries that people train with, against the same run on eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritonops
from tests.fusion.support import conv_norm_relu, graphs, image, network, prepared
from tests.harness import DEVICE, on_kernels

pytestmark = pytest.mark.slow


def batches():
    return [(image(), torch.tensor([step % 3, 1], device=DEVICE)) for step in range(3)]


def check(train, model):
    """Returns the names of the kernels."""
    data, oracle = batches(), copy.deepcopy(model)
    with on_kernels(target=None, sanitize=False) as launches:
        losses = train(tritonops.optimize(model), data)
    torch.testing.assert_close(losses, train(oracle, data))
    torch.testing.assert_close(model.state_dict(), oracle.state_dict())
    names = [launch.name for launch in launches]
    assert len(losses) == 3 and any("wgrad" in name for name in names) and "relu_kernel" not in names
    return names


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.losses = network(), []

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self.network(batch[0]), batch[1])
            self.log("loss", loss)
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def train(task, data):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=1, accelerator=DEVICE, devices=1, default_root_dir=tmp_path, **quiet)
        trainer.fit(task, torch.utils.data.DataLoader(data, batch_size=None))
        return task.losses

    check(train, prepared(Task()))


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(precision):
    """Under mixed precision it replaces the forward on the instance. Autocast leaves float64 as it is."""
    accelerate = pytest.importorskip("accelerate")

    def train(model, data):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator, losses = accelerate.Accelerator(cpu=DEVICE == "cpu", mixed_precision=precision), []
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for x, labels in data:
            losses.append(F.cross_entropy(model(x), labels))
            accelerator.backward(losses[-1])
            optimizer.step()
            optimizer.zero_grad()
        copy.deepcopy(accelerator.unwrap_model(model, keep_fp32_wrapper=False))
        return losses

    check(train, prepared(nn.Sequential(conv_norm_relu(), network())))


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_with_gradient_checkpointing(reentrant):
    transformers = pytest.importorskip("transformers")
    sizes = {"image_size": 6, "patch_size": 3, "num_channels": 4, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, num_labels=3)
    model = prepared(transformers.ViTForImageClassification(config)).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def train(model, data):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        for x, labels in data:
            losses.append(model(pixel_values=x, labels=labels).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses

    with graphs() as made:
        names = check(train, model)
    # Each layer's two norms run twice in a step, and the last norm once. GELU is in a matmul's epilogue.
    assert names.count("layer_norm_kernel") == 3 * (2 * 2 * 2 + 1) and "gelu_kernel" not in names and made.captured <= 8
