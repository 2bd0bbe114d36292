"""The fused epilogues of a row of shapes.csv, compiled."""

import torch

import tritonops
from tritonops.codegen.epilogues import for_kernels
from tritonops.kernels import conv
from tritonops.kernels.arguments import Activation, Epilogue
from tritonops.kernels.gemm.output import Dact
from tritonops.runtime.targets import TARGETS

FORMS = ["residual", "statistics", "inference", "dact", "dact with a skip", "dact with a skip and a mask"]


def compile_form(row, form, target="sm_90", dtype=torch.bfloat16, activation="relu"):
    x, weight, y = row.tensors(dtype, channels_last=True)
    window, chip = (row.stride, row.dilation, row.padding), TARGETS[target]
    vectors = tuple(torch.empty((y if form == "inference" else x).shape[1]) for _ in range(4))
    parameter = vectors[0] if activation == "snake" else None
    layer = conv.NormAct(for_kernels(Activation(activation, 0.0, parameter)), vectors, 1e-5)
    with tritonops.dry_run(target) as launches:
        if form == "inference":
            conv.convolve(chip, (y, None, None), conv.Operands(x, weight, window, False), Epilogue(residual=y), layer)
        elif form.startswith("dact"):
            skip = x if "skip" in form else None
            saved = torch.empty(x.numel() // 8, dtype=torch.uint8) if "mask" in form and row.groups == 1 else skip
            operands, dvectors = conv.Operands(y, weight, window, True), layer.activation.operands or ()
            conv.dgrad_with_dact(chip, x, operands, skip, layer, Dact(saved, x), 2, dvectors)
        else:
            options = {"residual": y, "activation": activation} if form == "residual" else {"return_stats": True}
            bias = x.new_empty(row.c_out)
            tritonops.conv(x, weight, bias, row.stride, row.padding, row.dilation, row.groups, **options)
    return launches
