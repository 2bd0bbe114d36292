"""Wrote `files/54e47a7/`: copy this folder into a checkout of that commit, and run this module there.

It covers the ONNX files whose keys, dtypes, parameters or layers have changed since. The checkpoints of commit f4c118b
for the same files come from the same command in a checkout of that commit, with its name as the argument.
"""

import collections
import copy
import io
import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

import tritonops
from tests.released import programs
from tritonops import onnx_import


def parsed(text, dtype=np.float32, **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> net {text}')
    for name, array in arrays.items():
        array = np.random.uniform(0.2, 0.8, array).astype(dtype) if isinstance(array, tuple) else np.asarray(array)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name.replace("__", ".")))
    return model.SerializeToString()


def exported(network, **options):
    torch.onnx.export(network.eval(), (torch.ones(2, 4, 4, 4),), file := io.BytesIO(), dynamo=False, **options)
    return file.getvalue()


def files():
    def block():
        return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Tanh())

    blocks = nn.Sequential(collections.OrderedDict(layer1=block(), layer2=block()))
    image = "(float[2, 4, 4, 4] x) => (float[2, ?, 4, 4] y)"
    return {
        "merged": exported(blocks, do_constant_folding=False),
        "folded": exported(blocks),
        "half": parsed(
            """(float16[2, 4, 4, 4] x) => (float16[2, 4, 4, 4] y) {
                c = Conv (x, "conv.weight")  y = BatchNormalization (c, gain, shift, mean, var)
            }""",
            np.float16,
            conv__weight=(4, 4, 1, 1),
            **dict.fromkeys(("gain", "shift", "mean", "var"), (4,)),
        ),
        "buffers": parsed(
            f"{image} {{ s = Sub (x, mean)  c = Conv (s, w)  y = Mul (c, anchors) }}",
            mean=(4, 1, 1),
            w=(4, 4, 1, 1),
            anchors=(4, 1, 1),
        ),
        "biases": parsed(
            f"""{image} {{
                stem = Conv (x, "first.w_0")  b = Reshape ("first.b_0", to)  s = Add (stem, b)
                head = Conv (s, w)  i = Identity (head)  y = Add (i, last)
            }}""",
            first__w_0=(4, 4, 1, 1),
            first__b_0=(4,),
            to=[1, -1, 1, 1],
            w=(1, 4, 1, 1),
            last=(1, 1, 1, 1),
        ),
        "quantized": parsed(
            f"""{image} {{
                w = DequantizeLinear <axis = 0> (levels, scales)  b = DequantizeLinear (sums, step)
                c = Conv <pads = [1, 1, 1, 1]> (x, w, b)  y = Mul (c, gain)
            }}""",
            levels=np.random.randint(-127, 128, (4, 4, 3, 3)).astype(np.int8),
            scales=np.float32([0.01, 0.02, 0.003, 0.004]),
            sums=np.int32([5000, -70, 3, 900]),
            step=np.float32(1e-4),
            gain=(4, 1, 1),
        ),
        "unnamed_batch": parsed(
            "(float[?, 4] x, float[2, ?, 4] state) => (float[2, ?, 4] y) { p = MatMul (x, w)  y = Add (p, state) }",
            w=(4, 4),
        ),
    }


def case(file, inputs, replaced=(), **options):
    module = onnx_import.load(file, **options)
    for key, channels in dict(replaced).items():
        module.set_submodule(key, nn.Conv2d(4, channels, 1))
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 8
    with torch.no_grad():
        module.train()(*inputs)
        y = module.eval()(*inputs)
    stored = {"module": module, "state": module.state_dict(), "inputs": inputs, "y": y}
    return stored | {"file": file, "options": options, "replaced": dict(replaced)}


def main(commit="54e47a7"):
    folder = Path(__file__).with_name("files") / commit
    folder.mkdir(exist_ok=True)
    x, protos = torch.randn(2, 4, 4, 4), files()
    unnamed = protos.pop("unnamed_batch")
    cases = {name: case(file, (x.half() if name == "half" else x,)) for name, file in protos.items()}
    if commit == "54e47a7":  # the first to have layers
        cases["unnamed_batch"] = case(unnamed, (x[:1, 0, 0], x[:, :1, 0]), dynamic_batch=True)
        cases["new_biases"] = case(protos["biases"], (x,), {"stem": 4, "head": 1})
        cases["new_folded"] = case(protos["folded"], (x,), {"/layer2/layer2.0/Conv": 4})
        optimized = tritonops.optimize(programs.Residual().eval())
        with tritonops.interpret():
            y = optimized(x).detach()
        torch.save({"module": optimized, "state": optimized.state_dict(), "x": x, "y": y}, folder / "optimized.pt")
        for name, module in (("optimized", optimized), ("merged", cases["merged"]["module"])):
            program = torch.export.export(copy.deepcopy(module), (x,))
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)
            torch.export.save(program, folder / f"{name}.pt2")
    torch.save(cases, folder / "imported.pt")


if __name__ == "__main__":
    torch.manual_seed(0), np.random.seed(0)
    main(*sys.argv[1:])
