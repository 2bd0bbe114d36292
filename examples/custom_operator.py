"""Teach the importer an operator from another domain."""

import onnx
import torch

import tritonops
from tritonops import onnx_import


@onnx_import.register("QuickGelu", domain="com.example")
def quick_gelu(x: torch.Tensor, *, alpha: float = 1.702) -> torch.Tensor:
    return tritonops.mul(x, tritonops.sigmoid(tritonops.mul(x, alpha)))


MODEL = """
<ir_version: 10, opset_import: ["" : 18, "com.example" : 1]>
example (float[batch, 2] x) => (float[batch, 2] y) <float[2, 2] weight = {1, 2, 3, 4}> {
    product = MatMul (x, weight)
    y = com.example.QuickGelu <alpha = 1.5> (product)
}
"""

if __name__ == "__main__":
    model = onnx_import.load(onnx.parser.parse_model(MODEL))
    print(model.code)
    model(torch.tensor([[1.0, -0.5]])).sum().backward()
    print("gradient of the weight:", model.get_parameter("weight").grad)
