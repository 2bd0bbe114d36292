"""Small models from ONNX's text syntax, and ways to run them."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

from tests.harness import DEVICE
from tritonops import onnx_import


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def parse(text, opset=18, **initializers):
    """`text` is a graph without its name, and may be followed by functions of the domain "local"."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    for name, array in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def one_node(op_type, inputs, opset=18, outputs=1, fed=1, **attributes):
    """The first `fed` arrays are the model's inputs, and the others initializers. None is an input left out."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    results = [f"y{index}" for index in range(outputs)]
    given = [(name, np.asarray(array)) for name, array in zip(names, inputs, strict=True) if name]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, name="only", **attributes)],
        op_type,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in given[:fed]],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(array, name) for name, array in given[fed:]],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def renamed(model, **names):
    """For names that the text syntax cannot spell."""
    graph = model.graph
    for item in (*graph.input, *graph.output, *graph.initializer):
        item.name = names.get(item.name, item.name)
    for node in graph.node:
        node.input[:], node.output[:] = ([names.get(n, n) for n in side] for side in (node.input, node.output))
    return model


def load(model, **options):
    return onnx_import.load(model, **options).to(DEVICE)


def tensor(array):
    return torch.tensor(np.asarray(array), device=DEVICE)


def run(module, *inputs, device=DEVICE):
    """The outputs as a list of arrays. In place of a module, anything that can be loaded will do."""
    module = module if isinstance(module, torch.nn.Module) else load(module)
    results = module(*(tensor(array).to(device) for array in inputs))
    return [result.detach().cpu().numpy() for result in (results if isinstance(results, tuple) else [results])]


def run_onnxruntime(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [formal.name for formal in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def assert_same(actual, expected, tolerance=1e-5):
    """Lists of arrays agree in type and shape, and in value to a share of the largest expected magnitude."""
    for ours, theirs in zip(actual, map(np.asarray, expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_matches_onnxruntime(model, *inputs, tolerance=1e-5):
    assert_same(run(model, *inputs), run_onnxruntime(model, *inputs), tolerance)


def small_network(batch="N"):
    """Conv, batch norm, dropout and a linear layer, with dotted names. Takes (batch, 3, 6, 6)."""
    model = parse(
        f"""(float[{batch}, 3, 6, 6] x) => (float[{batch}, 5] y) {{
            c = Conv <pads = [1, 1, 1, 1]> (x, w)
            n = BatchNormalization <momentum = 0.75> (c, scale, shift, mean, var)
            r = Relu (n)
            f = Reshape (r, flat)
            d = Dropout (f, ratio)
            y = Gemm <transB = 1> (d, fc, bias)
        }}""",
        w=floats(4, 3, 3, 3),
        scale=floats(4),
        shift=floats(4, seed=1),
        mean=floats(4, seed=2),
        var=floats(4, seed=3) ** 2 + 1,
        flat=ints(1 if batch == 1 else 0, -1),
        ratio=np.float32(0),
        fc=floats(5, 144),
        bias=floats(5),
    )
    norm = {"scale": "bn.weight", "shift": "bn.bias", "mean": "bn.running_mean", "var": "bn.running_var"}
    return renamed(model, w="layers.0.weight", fc="fc.weight", bias="fc.bias", **norm)


def export(network, x, path, dynamo, keep_batch_norm=False):
    options = {"optimize": not keep_batch_norm} if dynamo else {"do_constant_folding": not keep_batch_norm}
    torch.onnx.export(network.eval(), (torch.tensor(x),), path, dynamo=dynamo, verbose=False, **options)
    return path


def train_step(module, *inputs, rate=0.01):
    """One step of SGD in training mode, after which the module is in eval mode. The loss ignores the output's scale."""
    module.train()(*map(tensor, inputs)).square().mean().log().backward()
    torch.optim.SGD(module.parameters(), rate).step()
    return module.eval()
