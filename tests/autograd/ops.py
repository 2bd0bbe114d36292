"""The table of public ops that test_contract.py runs. A new op joins by one line."""

# ruff: noqa: E501

import functools

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tests.harness import DEVICE

# N is the batch, C and K are channels, G counts groups, R is a filter's size, and D, H and W are spatial.
SIZES = {"N": 2, "C": 4, "K": 6, "G": 2, "R": 3, "D": 3, "H": 5, "W": 4, "1": 1}
RANDOM = "random"  # as an oracle: the op itself, on plain copies and from the same seed
_MARKS = {
    "": lambda data: data,
    **dict.fromkeys("+=", lambda data: data.abs() + 0.5),
    "^": lambda data: data.round().exp2(),
    "#": lambda data: (99 * data).short(),
    "?": lambda data: data > 0,
}


class Op:
    """`function(*tensors, *args, **kwargs)`, or `call(function, *tensors)`, where `shapes` spells the tensors.

    A shape may begin with a mark: + positive, = positive and without a gradient, ^ powers of two, # integers,
    ? bools. The `oracle` takes the tensors. Without one, `function` has an equivalent in PyTorch.
    """

    def __init__(self, shapes, *args, call=None, oracle=None, **kwargs):
        self.shapes, self.oracle = shapes.split(), oracle
        self.call = call or (lambda function, *tensors: function(*tensors, *args, **kwargs))

    def ours(self, name, **extra):
        function = getattr(tritonops, name.split()[0])
        function = functools.partial(function, **extra) if extra else function
        return lambda *tensors: self.call(function, *tensors)

    def theirs(self, name):
        name = name.split()[0]
        return self.oracle or functools.partial(self.call, getattr(F, name, None) or getattr(torch, name))

    def inputs(self, dtype=torch.float32, values=torch.randn, device=DEVICE, **sizes):
        def tensor(spelling):
            mark = spelling[0] if spelling[0] in _MARKS else ""
            data = _MARKS[mark](values([(SIZES | sizes)[letter] for letter in spelling[len(mark) :]]))
            return data.to(device, dtype if data.is_floating_point() else None).requires_grad_(mark in ("", "+", "^"))

        return [tensor(spelling) for spelling in self.shapes]


def _same_upper(x, kernel, stride, value=0.0):
    totals = [max(kernel - (size - 1) % stride - 1, 0) for size in x.shape[:1:-1]]
    return F.pad(x, [side for total in totals for side in (total // 2, total - total // 2)], value=value)


def _shift_norm(x, weight, bias):
    def power(value):
        return value + (value.sign() * value.abs().log2().round().exp2() - value).detach()

    centered = x - x.mean((0, 2), keepdim=True)
    rstd = ((centered * power(centered)).mean((0, 2), keepdim=True) + 1e-5).rsqrt()
    F.batch_norm(x, None, None, training=True)  # which refuses a single value
    return centered * power(rstd) * power(weight)[:, None] + bias[:, None]


def _normalized_rows(x, weight):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 0.1) * weight


_FUSED = tritonops.fuse(_normalized_rows)
_IMAGES = {1: "NCH", 2: "NCHW", 3: "NCDHW"}
_UNARY = "relu relu6 leaky_relu silu gelu sigmoid tanh hardswish logical_not"
_BINARY = "add sub mul div remainder fmod minimum maximum eq ne lt le gt ge logical_and logical_or logical_xor"

# A row's first word names the public function.
OPS = {
    **{f"conv{n}d": Op(f"{x} KC{'R' * n} K", 2, 1) for n, x in _IMAGES.items()},
    **{f"conv_transpose{n}d": Op(f"{x} CK{'R' * n} K", 2, 0, 1) for n, x in _IMAGES.items()},
    "conv2d pointwise": Op("NCHW KC11"),
    "conv2d depthwise": Op("NCHW C1RR C", call=lambda f, x, w, b: f(x, w, b, padding=1, groups=x.shape[1])),
    "conv same_upper": Op("NCHW KCRR", None, 2, "same_upper", activation="gelu", oracle=lambda x, w: F.gelu(F.conv2d(_same_upper(x, w.shape[-1], 2), w, None, 2))),
    "conv with a border": Op("NCH KCR NK1", call=lambda f, x, w, r: f(x, w, padding=1, padding_mode="replicate", residual=r), oracle=lambda x, w, r: F.conv1d(F.pad(x, (1, 1), "replicate"), w) + r),
    "conv_transpose": Op("NCH CKR K", 3, alpha=2, activation="relu", oracle=lambda x, w, b: F.conv_transpose1d(2 * x, w, b, 3).relu()),
    "linear": Op("NHC KC K"),
    "linear with a residual": Op("NC KC NK", call=lambda f, x, w, r: f(x, w, residual=r, activation="tanh"), oracle=lambda x, w, r: F.linear(x, w, r).tanh()),
    "matmul": Op("N1HC GCK"),
    **{f"max_pool{n}d": Op(x, 3, 2, 1) for n, x in _IMAGES.items()},
    **{f"avg_pool{n}d": Op(x, 3, 2, 1, count_include_pad=False) for n, x in _IMAGES.items()},
    **{f"lp_pool{n}d": Op(x, 2, 2, ceil_mode=n == 1) for n, x in _IMAGES.items()},
    **{f"adaptive_{kind}_pool{n}d": Op(x, 3) for n, x in _IMAGES.items() for kind in ("max", "avg")},
    "max_pool": Op("NCHW", 3, 2, "same_upper", oracle=lambda x: F.max_pool2d(_same_upper(x, 3, 2, -torch.inf), 3, 2)),
    "avg_pool": Op("NCHW", 3, 2, "same_upper", oracle=lambda x: F.avg_pool2d(_same_upper(x, 3, 2), 3, 2)),
    "lp_pool": Op("NCHW", 3, 3, padding=1, convention="onnx", oracle=lambda x: F.lp_pool2d(F.pad(x.abs(), [1] * 4), 3, 3)),
    "lp_pool of infinity": Op("NCH", -torch.inf, 3, padding=1, oracle=lambda x: -F.max_pool1d(-x.abs(), 3, padding=1)),
    "adaptive_max_pool": Op("NCHW", (2, 3), oracle=lambda x: F.adaptive_max_pool2d(x, (2, 3))),
    "adaptive_avg_pool": Op("NCHW", (2, None), oracle=lambda x: F.adaptive_avg_pool2d(x, (2, None))),
    "global_max_pool": Op("NCHW", oracle=lambda x: F.adaptive_max_pool2d(x, 1)),
    "global_avg_pool": Op("NCHW", oracle=lambda x: x.mean((2, 3), keepdim=True)),
    "global_lp_pool": Op("NCHW", 2, oracle=lambda x: torch.linalg.vector_norm(x, 2, (2, 3), keepdim=True)),
    "batch_norm": Op("NCHW C C", call=lambda f, x, w, b: f(x, None, None, w, b, True)),
    "batch_norm frozen": Op("NCHW =C =C C"),
    "batch_norm with a residual": Op("NCH CH", call=lambda f, x, r: f(x, None, None, training=True, residual=r, activation="silu"), oracle=lambda x, r: F.silu(F.batch_norm(x, None, None, training=True) + r)),
    "shift_batch_norm": Op("NCH C C", call=lambda f, x, w, b: f(x, None, None, w, b, True), oracle=_shift_norm),
    "group_norm": Op("NCHW C C", call=lambda f, x, w, b: f(x, 2, w, b)),
    "group_norm with an activation": Op("NCH C C", call=lambda f, x, w, b: f(x, 2, w, b, activation="silu"), oracle=lambda x, w, b: F.silu(F.group_norm(x, 2, w, b))),
    "instance_norm": Op("NCHW C C", call=lambda f, x, w, b: f(x, None, None, w, b)),
    "layer_norm": Op("NCHW W W", call=lambda f, x, w, b: f(x, w.shape, w, b)),
    "local_response_norm": Op("NCHW", 2, 0.5),
    "interpolate": Op("NCHW", scale_factor=2),
    "interpolate bilinear": Op("NCHW", (7, 3), mode="bilinear"),
    "softmax": Op("NCHW", 1),
    "log_softmax": Op("NCHW", -1),
    **{name: Op("NCH") for name in _UNARY.split()},
    **{name: Op("NCH C1") for name in _BINARY.split()},
    **{f"bitwise_{name}": Op("#NCH #H") for name in ("and", "or", "xor")},
    "bitwise_not": Op("#NCH"),
    **{f"div {mode}": Op("NCH ^C1", rounding_mode=mode) for mode in ("trunc", "floor")},
    "gelu tanh": Op("NCH", approximate="tanh"),
    "pow": Op("+NCH H"),
    "pow 2": Op("NCH", 2),
    "prelu": Op("NCH C"),
    "where": Op("NCH H ?NCH", call=lambda f, x, y, condition: f(condition, x, y)),
    "clamp": Op("NCH H +C1"),
    "clamp from below": Op("NCH H"),
    "clamp from above": Op("NCH H", call=lambda f, x, high: f(x, max=high)),
    "cat": Op("NCH NKH", call=lambda f, *tensors: f(tensors, 1)),
    "reshape": Op("NCH", call=lambda f, x: f(x.mT, (x.numel(),))),
    "fuse": Op("NCH H", call=lambda _, x, w: _FUSED(x, w), oracle=_normalized_rows),
    "binarize": Op("NCH", oracle=lambda x: F.hardtanh(x) + (2 * (x >= 0) - 1 - F.hardtanh(x)).detach()),
    "binarize by chance": Op("NCH", True, oracle=RANDOM),
    "dropout": Op("NCH", 0.3, oracle=RANDOM),
    "dropout_mask": Op("NCH", 0.3, oracle=RANDOM),
    "uniform": Op("NCH", 9, oracle=RANDOM),
    "normal": Op("NCH +H", oracle=RANDOM),
    "stochastic_round": Op("NCH", oracle=RANDOM),
    "stochastic_round to float16": Op("NCH", torch.float16, oracle=RANDOM),
}  # fmt: skip


def is_sibling(name):
    """Whether nearly all of a row's code is another row's too: at another rank, or around another formula."""
    formulas = {*_UNARY.split(), *_BINARY.split(), "bitwise_or", "bitwise_xor", "bitwise_not"}
    others = (
        "1d",
        "3d",
        "div ",
        "clamp ",
        "gelu ",
        "group_norm ",
        "pow ",
        "binarize",
        "adaptive_max_pool2d",
        "adaptive_avg_pool2d",
        "stochastic_round ",
        "dropout_",
        "uniform",
        "global_max",
        "global_lp",
    )
    return name in formulas - {"relu", "gelu", "mul", "maximum", "lt"} or any(part in name for part in others)


# When a case runs: its marks for a row, and for a sibling.
QUICK = ((), pytest.mark.slow)
SLOW = (pytest.mark.slow, pytest.mark.slow)
HEAVY = (pytest.mark.slow, pytest.mark.exhaustive)
EXHAUSTIVE = (pytest.mark.exhaustive, pytest.mark.exhaustive)


def rows(*cases, names=OPS, when=QUICK):
    """Parametrize a test by `name`, and by `case` if there are `cases`, each given as (case, when)."""
    parameters = [
        pytest.param(name, *case, marks=marks[is_sibling(name)], id="-".join(map(str, (name, *case))))
        for *case, marks in cases or [(when,)]
        for name in names
    ]
    return pytest.mark.parametrize(["name", "case"][: 1 + bool(cases)], parameters)
