"""Pretrained models after onnxruntime's optimizers and quantizers."""

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

from tests.harness import on_kernels
from tests.onnx_import.support import floats, load, run, run_onnxruntime
from tests.onnx_import.test_real_models import assert_round_trip, download, sentences

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def extended(source, path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def transformer(source, path, feeds):
    optimizer.optimize_model(str(source), "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def static(form):
    def quantize(source, path, feeds):
        batches = iter([feeds])
        reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(batches, None)})()
        dense = {"op_types_to_quantize": ["MatMul"], "extra_options": {"MatMulConstBOnly": True}}
        types = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
        quantization.quantize_static(
            source, path, reader, form, **types, **(dense if "input_ids" in feeds else {"per_channel": True})
        )

    return quantize


def dynamic(source, path, feeds):
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8, extra_options=extra)


def four_bits(source, path, feeds):
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


qoperator, qdq = static(quantization.QuantFormat.QOperator), static(quantization.QuantFormat.QDQ)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each model's file, and its inputs by name."""
    path, image = tmp_path_factory.mktemp("models") / "resnet18.onnx", floats(1, 3, 96, 96)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.onnx.export(network, (torch.tensor(image),), path, dynamo=False, input_names=["image"])
    tokens = dict(zip(("input_ids", "attention_mask", "token_type_ids"), sentences(), strict=True))
    return {
        "resnet18": (path, {"image": image}),
        "minilm": (download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tokens),
    }


def made(models, name, tools, folder, operators):
    source, feeds = models[name]
    for step, tool in enumerate(tools):
        tool(source, folder / f"{step}.onnx", feeds)
        source = folder / f"{step}.onnx"
    graph = onnx.load(source).graph
    assert set(operators.split()) <= {node.op_type for node in graph.node}, "the tools no longer write these"
    return source, [feeds[value.name] for value in graph.input]


@pytest.mark.parametrize(
    "name, tool, operators",
    [
        ("resnet18", extended, "FusedConv"),
        ("minilm", extended, "LayerNormalization BiasGelu FusedMatMul"),
        ("minilm", transformer, "Attention EmbedLayerNormalization SkipLayerNormalization BiasGelu"),
    ],
)
def test_an_optimized_model_matches_and_trains(models, name, tool, operators, tmp_path):
    path, inputs = made(models, name, [tool], tmp_path, operators)
    module = assert_round_trip(path, inputs, tmp_path, rate={"resnet18": 1e-3, "minilm": 0.1}[name])
    assert sum(weight.numel() for weight in module.parameters()) == {"resnet18": 11_684_712, "minilm": 22_565_376}[name]


@pytest.mark.parametrize(
    "name, tools, operators",
    [
        ("resnet18", [qoperator], "QLinearConv QLinearAdd QLinearGlobalAveragePool QGemm"),
        ("resnet18", [qdq], "QuantizeLinear Conv"),
        ("resnet18", [qdq, extended], "QLinearConv QLinearAdd"),
        ("resnet18", [dynamic], "ConvInteger"),
        ("resnet18", [extended, four_bits], "FusedConv"),  # It has no MatMul, so this quantizer leaves it as it is.
        ("minilm", [qoperator], "QLinearMatMul"),
        ("minilm", [qdq], "QuantizeLinear MatMul"),
        ("minilm", [dynamic, extended], "DynamicQuantizeMatMul MatMulIntegerToFloat"),
        ("minilm", [transformer, dynamic], "QAttention QEmbedLayerNormalization"),
        ("minilm", [four_bits], "MatMulNBits"),
    ],
)
@pytest.mark.sampled(one_in=3)
def test_a_quantized_model_matches(models, name, tools, operators, tmp_path):
    path, inputs = made(models, name, tools, tmp_path, operators)
    with on_kernels(target=None, sanitize=False), torch.no_grad():
        (ours,) = run(load(path), *inputs)
    (theirs,) = run_onnxruntime(path, *inputs)
    (exact,) = run_onnxruntime(models[name][0], *models[name][1].values())
    # A last bit before a rounding moves an activation by a whole step. That must cost far less than quantizing does.
    gap, cost = np.linalg.norm(ours - theirs), np.linalg.norm(theirs - exact)
    assert gap <= (1e-4 * np.linalg.norm(theirs) if tools[-1] is four_bits else cost / 2)
