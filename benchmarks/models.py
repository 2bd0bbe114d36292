"""Models as people bring them: float32 weights in the default layout, under bfloat16 autocast.

Each is built from its library's configuration, with random weights. `pip install '.[models]'` brings the libraries.
"""

from __future__ import annotations

import copy
import functools
import importlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tritonops
from benchmarks import gans
from benchmarks.inductor import recorded
from tritonops.bench.cases import CHANNELS_FIRST, COMPILED, EAGER, Case, Maker, Workload
from tritonops.geometry import Ints


class Calling(nn.Module):
    """A library's model as a function of one tensor."""

    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x: Tensor) -> Any:
        return self.call(self.model, x)


def _retinanet(model: Any, x: Tensor) -> Any:
    return model.head(list(model.backbone(x).values()))


def _faster_rcnn(model: Any, x: Tensor) -> Any:
    """Run Faster R-CNN with 512 regions of each image, cut from the finest map, in place of proposals."""
    features = list(model.backbone(x).values())
    regions = features[0].unfold(2, 7, 7).unfold(3, 7, 7).permute(0, 2, 3, 1, 4, 5).flatten(1, 2)[:, :512]
    return model.rpn.head(features), model.roi_heads.box_predictor(model.roi_heads.box_head(regions.flatten(0, 1)))


def _detector(kind: str, torchvision: Any, toy: bool) -> nn.Module:
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18" if toy else "resnet50",
        weights=None,
        returned_layers=[2, 3, 4] if kind == "RetinaNet" else None,
        extra_blocks=torchvision.ops.feature_pyramid_network.LastLevelP6P7(256, 256) if kind == "RetinaNet" else None,
    )
    model = getattr(detection, kind)(backbone, num_classes=2 if toy else 91)
    return Calling(model, _retinanet if kind == "RetinaNet" else _faster_rcnn)


def _monai_unet(monai: Any, toy: bool) -> nn.Module:
    widths = (4, 8) if toy else (16, 32, 64, 128, 256)
    return monai.networks.nets.UNet(3, 1, 2, widths, (2,) * (len(widths) - 1), num_res_units=2)


def _segresnet(monai: Any, toy: bool) -> nn.Module:
    return monai.networks.nets.SegResNet(**({"blocks_down": (1, 1), "blocks_up": (1,)} if toy else {}))


def _dynunet(monai: Any, toy: bool) -> nn.Module:
    levels = 3 if toy else 5
    strides = [1] + [2] * (levels - 1)
    return monai.networks.nets.DynUNet(3, 1, 2, [3] * levels, strides, strides[1:], filters=[4, 8, 8] if toy else None)


def _denoise(model: Any, x: Tensor) -> Tensor:
    steps, text = torch.arange(len(x), device=x.device), x.new_ones(len(x), 77, model.config.cross_attention_dim)
    return model(x, steps, text, return_dict=False)[0]


def _unet2d(diffusers: Any, toy: bool) -> nn.Module:
    widths = (8, 16) if toy else (128, 256, 512)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=widths,
        down_block_types=["CrossAttnDownBlock2D"] * (len(widths) - 1) + ["DownBlock2D"],
        up_block_types=["UpBlock2D"] + ["CrossAttnUpBlock2D"] * (len(widths) - 1),
        **({"layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2} if toy else {}),
        cross_attention_dim=8 if toy else 768,
    )
    return Calling(model, _denoise)


def _reconstruct(model: Any, x: Tensor) -> Tensor:
    return model(x, return_dict=False)[0]


def _autoencoder(diffusers: Any, toy: bool) -> nn.Module:
    widths = (8, 16) if toy else (128, 256, 512, 512)
    blocks = ["DownEncoderBlock2D"] * len(widths), ["UpDecoderBlock2D"] * len(widths)
    sizes = {"layers_per_block": 1, "norm_num_groups": 2} if toy else {"layers_per_block": 2}
    return Calling(diffusers.AutoencoderKL(3, 3, *blocks, widths, **sizes), _reconstruct)


def _transcribe(model: Any, x: Tensor) -> Tensor:
    tokens = torch.ones(len(x), min(64, x.shape[2]), dtype=torch.int64, device=x.device)
    return model(x, decoder_input_ids=tokens, use_cache=False).last_hidden_state


def _whisper(transformers: Any, toy: bool) -> nn.Module:
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    sizes = {"d_model": 24, "max_source_positions": 8, **layers} if toy else {}
    return Calling(transformers.WhisperModel(transformers.WhisperConfig(**sizes)), _transcribe)


def _encode(model: Any, x: Tensor) -> Tensor:
    return model(x).last_hidden_state


def _wav2vec2(transformers: Any, toy: bool) -> nn.Module:
    """Build Wav2Vec2 without the parts that draw random numbers, so that two runs can be compared."""
    rates = ("attention_dropout", "hidden_dropout", "activation_dropout", "layerdrop", "mask_time_prob")
    sizes = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 16, "conv_dim": (8,) * 7} if toy else {}
    sizes |= {"num_conv_pos_embeddings": 4} if toy else {}
    config = transformers.Wav2Vec2Config(**dict.fromkeys(rates, 0.0), **sizes)
    return Calling(transformers.Wav2Vec2Model(config), _encode)


def _yolo(name: str, tasks: Any, toy: bool) -> nn.Module:
    return tasks.DetectionModel(f"{name}.yaml", verbose=False)


def _smp_unet(smp: Any, toy: bool) -> nn.Module:
    small = {"encoder_depth": 3, "decoder_channels": (16, 8, 8)} if toy else {}
    return smp.Unet("resnet18" if toy else "resnet34", encoder_weights=None, **small)


def _resnet50(torchvision: Any, toy: bool) -> nn.Module:
    return torchvision.models.resnet18(num_classes=8) if toy else torchvision.models.resnet50()


def _convnext(torchvision: Any, toy: bool) -> nn.Module:
    blocks = [torchvision.models.convnext.CNBlockConfig(8, None, 2)]
    return torchvision.models.ConvNeXt(blocks, 0, 0.5, 8) if toy else torchvision.models.convnext_tiny()


def _efficientnet(torchvision: Any, toy: bool) -> nn.Module:
    blocks = [torchvision.models.efficientnet.MBConvConfig(2, 3, 1, 8, 8, 2)]
    return torchvision.models.EfficientNet(blocks, 0, 0, 8) if toy else torchvision.models.efficientnet_b0()


def _deeplab(torchvision: Any, toy: bool) -> nn.Module:
    segmentation = torchvision.models.segmentation
    if toy:
        backbone = torchvision.models._utils.IntermediateLayerGetter(nn.Sequential(nn.Conv2d(3, 8, 3, 2)), {"0": "out"})
        return segmentation.DeepLabV3(backbone, segmentation.deeplabv3.DeepLabHead(8, 2, (2,)))
    return segmentation.deeplabv3_resnet50(weights_backbone=None)


def _timm(name: str, small: dict[str, Any], timm: Any, toy: bool, **options: Any) -> nn.Module:
    return timm.create_model(name, **options, **(small | {"num_classes": 8} if toy else {}))


def _mobilenet_v4(timm: Any, toy: bool) -> nn.Module:
    return timm.create_model("mobilenetv4_conv_small_035" if toy else "mobilenetv4_conv_medium")


def _dac_decoder(transformers: Any, toy: bool) -> nn.Module:
    small = {"encoder_hidden_size": 2, "downsampling_ratios": [2, 2], "decoder_hidden_size": 16, "n_codebooks": 1}
    return transformers.DacModel(transformers.DacConfig(**(small if toy else {"decoder_hidden_size": 768}))).decoder


def _conformer(conformer: Any, toy: bool) -> nn.Module:
    """Stack the convolution modules of a Conformer, without its attention."""
    config = conformer.Wav2Vec2ConformerConfig(hidden_size=8 if toy else 512)
    return nn.Sequential(*(conformer.Wav2Vec2ConformerConvolutionModule(config) for _ in range(2 if toy else 4)))


class Model(NamedTuple):
    library: str
    builder: Callable[[Any, bool], nn.Module]
    shape: Ints
    toy_shape: Ints

    def build(self, toy: bool = False) -> nn.Module:
        os.environ.setdefault("YOLO_OFFLINE", "true")  # or importing ultralytics would look for a network
        return self.builder(importlib.import_module(self.library), toy)


_DETECTION, _VOLUME = ((2, 3, 800, 1088), (1, 3, 32, 32)), ((2, 1, 96, 96, 96), (1, 1, 8, 8, 8))
_IMAGENET, _YOLO = ((64, 3, 224, 224), (4, 3, 32, 32)), ((16, 3, 640, 640), (2, 3, 64, 64))
_DROP_PATH = functools.partial(
    _timm, "resnet50", {"layers": (2, 1, 1, 1), "channels": (4, 4, 4, 4)}, drop_path_rate=0.1
)
_CONVNEXT_V2 = functools.partial(_timm, "convnextv2_tiny", {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)})
_REGNET = functools.partial(_timm, "regnety_016", {"depth": 2, "w0": 8, "wa": 8.0, "group_size": 4})
_DENSENET = functools.partial(_timm, "densenet121", {"growth_rate": 4, "block_config": (3, 2)})
_CONFORMER = "transformers.models.wav2vec2_conformer.modeling_wav2vec2_conformer"
STEPS = ("training", "inference")
MODELS = {
    "RetinaNet": Model("torchvision", functools.partial(_detector, "RetinaNet"), *_DETECTION),
    "Faster R-CNN": Model("torchvision", functools.partial(_detector, "FasterRCNN"), *_DETECTION),
    "MONAI UNet": Model("monai", _monai_unet, *_VOLUME),
    "SegResNet": Model("monai", _segresnet, *_VOLUME),
    "DynUNet": Model("monai", _dynunet, *_VOLUME),
    "UNet2DConditionModel": Model("diffusers", _unet2d, (8, 4, 64, 64), (2, 4, 4, 4)),
    "AutoencoderKL": Model("diffusers", _autoencoder, (4, 3, 256, 256), (2, 3, 8, 8)),
    "Whisper tiny": Model("transformers", _whisper, (8, 80, 3000), (2, 80, 16)),
    "Wav2Vec2 base": Model("transformers", _wav2vec2, (8, 80000), (2, 2000)),
    "HiFi-GAN": Model("torch", gans.HifiGan, (16, 80, 32), (2, 80, 8)),
    "DCGAN discriminator": Model("torch", gans.discriminator, (128, 3, 64, 64), (2, 3, 8, 8)),
    "ESRGAN": Model("torch", gans.super_resolution, (16, 3, 64, 64), (2, 3, 4, 4)),
    "DAC decoder": Model("transformers", _dac_decoder, (8, 1024, 32), (2, 8, 8)),
    "Conformer": Model(_CONFORMER, _conformer, (32, 400, 512), (2, 12, 8)),
    "YOLOv8n": Model("ultralytics.nn.tasks", functools.partial(_yolo, "yolov8n"), *_YOLO),
    "YOLO11n": Model("ultralytics.nn.tasks", functools.partial(_yolo, "yolo11n"), *_YOLO),
    "smp U-Net": Model("segmentation_models_pytorch", _smp_unet, (16, 3, 256, 256), (2, 3, 16, 16)),
    "ResNet-50": Model("torchvision", _resnet50, *_IMAGENET),
    "ResNet-50, drop path": Model("timm", _DROP_PATH, *_IMAGENET),
    "ConvNeXt-T": Model("torchvision", _convnext, *_IMAGENET),
    "ConvNeXt V2-T": Model("timm", _CONVNEXT_V2, *_IMAGENET),
    "EfficientNet-B0": Model("torchvision", _efficientnet, *_IMAGENET),
    "MobileNetV4-M": Model("timm", _mobilenet_v4, *_IMAGENET),
    "RegNetY-1.6GF": Model("timm", _REGNET, *_IMAGENET),
    "DenseNet-121": Model("timm", _DENSENET, *_IMAGENET),
    "DeepLabV3": Model("torchvision", _deeplab, (4, 3, 512, 512), (4, 3, 12, 12)),
}


def _under_autocast(dtype: torch.dtype, model: nn.Module, x: Tensor) -> Any:
    with torch.autocast(x.device.type, dtype):
        return model(x)


def _workload(name: str, training: bool, toy: bool, make: Maker) -> Workload:
    """Make a model's step. Inference is frozen, and random layers are off where values are compared."""
    model = make._replace(dtype=torch.float32).module(MODELS[name].build(toy)).train(training)
    for module in model.modules() if make.values else ():
        if isinstance(module, nn.Dropout) or type(module).__name__ in ("StochasticDepth", "DropPath"):
            module.eval()
    x = make.noise(*(MODELS[name].toy_shape if toy else MODELS[name].shape), dtype=torch.float32)
    ours = tritonops.optimize(copy.deepcopy(model), freeze=not training)
    call = functools.partial(_under_autocast, make.dtype)
    contenders = Calling(ours, call), Calling(copy.deepcopy(model), call)
    options = {"exact": model, "is_smooth": False, "is_deep": True, "prepares": not training}
    if not toy and (row := recorded().get((name, STEPS[not training]))):
        options["counted"] = {COMPILED: {"launches": int(row["launches"]), "moved": int(row["moved"])}}
    return Workload(*contenders, [x], [] if training else None, **options)  # type: ignore[arg-type]


def model_cases(toy: bool) -> Iterator[Case]:
    """Yield the cases of the models. A rehearsal takes only the smallest."""
    for name, step in itertools.product(MODELS, STEPS):
        if name.startswith("DCGAN") or not toy:
            build = functools.partial(_workload, name, step == "training", toy)
            yield Case("models", name, step, "bf16", CHANNELS_FIRST, build, step, (EAGER, COMPILED), seconds=900)
