"""Give an ONNX classifier a new head, fine-tune it with frozen batch norms, and save it back as ONNX.

    python examples/finetune.py resnet18.onnx tuned.onnx --data photos.npz

The .npz file holds `images` and their integer `labels`. Without it, the model learns to tell apart random patterns,
which shows the mechanics. For a model to try it on, where `optimize=False` keeps the batch norms:

    python -c "import timm, torch; torch.onnx.export(timm.create_model('resnet18.a1_in1k', pretrained=True).eval(),
               (torch.zeros(1, 3, 224, 224),), 'resnet18.onnx', optimize=False)"
"""

import argparse

import numpy as np
import onnx
import torch
from torch import nn

from tritonops import onnx_import


def random_patterns(path: str, count: int = 8) -> tuple[torch.Tensor, torch.Tensor]:
    """Noise in the shape that the model declares, in two classes."""
    dims = onnx.load(path, load_external_data=False).graph.input[0].type.tensor_type.shape.dim
    return torch.randn(count, *(dim.dim_value or 64 for dim in dims[1:])), torch.arange(count) % 2


def last_linear(model: nn.Module, sample: torch.Tensor) -> str | None:
    """The name of the linear layer that runs last."""
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    called = []
    hooks = [layer.register_forward_hook(lambda layer, *_: called.append(layer)) for layer in names]
    model(sample)
    for hook in hooks:
        hook.remove()
    return names[called[-1]] if called else None


def main() -> nn.Module:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tuned")
    parser.add_argument("--data")
    parser.add_argument("--head", help="the layer to replace; by default the last linear one")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1e-4)
    options = parser.parse_args()

    torch.manual_seed(0)
    if options.data:
        data = np.load(options.data)
        images, labels = torch.tensor(data["images"]).float(), torch.tensor(data["labels"]).long()
    else:
        images, labels = random_patterns(options.model)

    model = onnx_import.load(options.model, dynamic_batch=True, dtype=torch.float32)
    if head := options.head or last_linear(model, images[:1]):
        model.set_submodule(head, nn.Linear(model.get_submodule(head).in_features, int(labels.max()) + 1))

    # On a GPU the model runs on the Triton kernels, and on the CPU on PyTorch's own.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device).train()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):  # a small batch would spoil its statistics
            layer.eval().requires_grad_(False)

    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], options.rate)
    for step in range(1, options.steps + 1):
        batch = torch.randperm(len(images))[: options.batch]
        loss = nn.functional.cross_entropy(model(images[batch].to(device)), labels[batch].to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step:3}  loss {loss.item():.4f}")

    onnx_import.save(model, options.tuned)
    print(f"saved {options.tuned}")
    return model


if __name__ == "__main__":
    tuned = main()
