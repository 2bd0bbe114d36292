"""What the compiler makes of the pools and the normalizations, at the sizes of ResNet-50 and of a 3-D U-Net."""

import math

import pytest
import torch

import tritonops
from tritonops.geometry import dense_strides
from tritonops.offline import gates, sass

pytestmark = pytest.mark.slow


def _leaf(shape, channels_last=False, dtype=torch.bfloat16):
    return torch.empty_strided(shape, dense_strides(shape, channels_last), dtype=dtype, requires_grad=True)


def _vectors(x, axis=1):
    return [_leaf((x.shape[axis],), dtype=torch.float32) for _ in range(2)]


def _batch_norm(x, training=True, residual=False):
    mean, var = torch.empty(2, x.shape[1])
    added = torch.empty_like(x, requires_grad=True) if residual else None
    return tritonops.batch_norm(x, mean, var, *_vectors(x), training, activation="relu", residual=added)


OPS = {
    "batch norm": _batch_norm,
    "batch norm + add": lambda x: _batch_norm(x, residual=True),
    "frozen batch norm + add": lambda x: _batch_norm(x, training=False, residual=True),
    "max pool 3/2": lambda x: tritonops.max_pool(x, 3, 2, 1),
    "max pool 5/1": lambda x: tritonops.max_pool(x, 5, 1, 2),
    "max pool 7/2": lambda x: tritonops.max_pool(x, 7, 2, 3),
    "max pool 2/2": lambda x: tritonops.max_pool(x, 2),
    "avg pool 2/2": lambda x: tritonops.avg_pool(x, 2),
    "avg pool 3/1": lambda x: tritonops.avg_pool(x, 3, 1, 1, count_include_pad=False),
    "avg pool 5/1": lambda x: tritonops.avg_pool(x, 5, 1, 2),
    "lp pool 2/2": lambda x: tritonops.lp_pool(x, 2, 2),
    "global avg pool": tritonops.global_avg_pool,
    "global max pool": tritonops.global_max_pool,
    "instance norm": lambda x: tritonops.instance_norm(x, None, None, *_vectors(x)),
    "group norm": lambda x: tritonops.group_norm(x, 8, *_vectors(x)),
    "layer norm": lambda x: tritonops.layer_norm(x, x.shape[-1:], *(v.to(x.dtype) for v in _vectors(x, -1))),
    "lrn": lambda x: tritonops.local_response_norm(x, 5),
    "softmax": lambda x: tritonops.softmax(x, 1),
}

STEM, VOLUME = (128, 64, 112, 112), (2, 32, 128, 128, 128)
STAGES = [(64, 56), (128, 28), (256, 14), (512, 7)]
CASES = [
    ("batch norm", STEM),
    ("max pool 3/2", STEM),
    *(("batch norm", (128, channels, side, side)) for channels, side in STAGES),
    *(("batch norm + add", (128, 4 * channels, side, side)) for channels, side in STAGES),
    ("frozen batch norm + add", (128, 256, 56, 56)),
    *((op, (128, 256, 56, 56)) for op in ("avg pool 2/2", "avg pool 3/1", "lrn")),
    ("global avg pool", (512, 2048, 7, 7)),
    *((op, VOLUME) for op in ("lp pool 2/2", "avg pool 2/2", "global avg pool", "global max pool", "softmax")),
    *(
        (op, shape)
        for op in ("batch norm", "instance norm", "group norm", "max pool 2/2")
        for shape in (VOLUME, (2, 128, 32, 32, 32))
    ),
    *((op, (8192, length)) for op in ("softmax", "layer norm") for length in (1000, 8192, 32_000)),
]


def _launches(target, op, x):
    with tritonops.dry_run(target) as launches:
        y = OPS[op](x)
        y.backward(torch.empty_like(y))
    assert launches
    return launches


def _instructions(launch):
    """Those of all threads, with every branch taken. A pool that walks repeats its loop for each step."""
    code, arguments = sass.instructions(launch.kernel), launch._plan.arguments
    count = len(code)
    if "walking" in launch._plan.variant:
        depth, step = (field[0].value for field in arguments["window"][:2])
        loop = max(line.address - line.destination for line in code if line.destination) // 16
        count += loop * (arguments["strip"][0] // 4 + (depth - 1) // step - 1)
    return count * math.prod(launch.grid) * 32 * launch.kernel.metadata.num_warps


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("op", "shape"), CASES, ids=str)
@pytest.mark.sampled(one_in=3)
def test_gates_on_an_h100(op, shape, channels_last):
    x = _leaf(shape, channels_last)
    aligned = channels_last or len(shape) == 2 or math.prod(shape[2:]) % 8 == 0
    if op in ("avg pool 2/2", "lp pool 2/2") and not channels_last:
        aligned = shape[-1] % 16 == 0  # the output's rows too
    for launch in _launches("sm_90", op, x):
        checks = [gates.builds, gates.no_spills, gates.fills_the_chip]
        if aligned and launch.bytes >= x.nbytes:  # the others only merge partial results
            checks.append(gates.wide_accesses)
        for gate in checks:
            assert gate(launch), f"{launch.name} fails {gate.__name__}: {gate(launch)}"


@pytest.mark.parametrize(
    ("op", "shape", "channels_last", "most"),
    [
        ("avg pool 3/1", (40, 288, 35, 35), False, 70),
        ("avg pool 5/1", (40, 192, 45, 51), False, 70),
        ("max pool 3/2", (24, 72, 109, 109), False, 60),
        ("softmax", (6, 19, 300, 412), True, 55),
        ("softmax", (6, 19, 301, 411), False, 55),
    ],
    ids=str,
)
def test_rows_that_allow_no_vectors_take_few_instructions_for_each_element(op, shape, channels_last, most):
    x = _leaf(shape, channels_last)
    for launch in _launches("sm_90", op, x):
        assert gates.no_spills(launch) and _instructions(launch) / x.numel() <= most


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_wide_max_pool_takes_fewer_than_four_instructions_for_each_tap(channels_last):
    x = _leaf((48, 320, 22, 26), channels_last)
    for launch in _launches("sm_90", "max pool 5/1", x):
        assert gates.no_spills(launch) and _instructions(launch) / x.numel() < 4 * 25


def test_held_slices_do_not_abort_the_vectorizer():
    launches = _launches("sm_90", "max pool 7/2", _leaf((40, 192, 45, 51)))
    assert all(gates.builds(launch) and "walking" in launch._plan.variant for launch in launches)


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_100", "gfx942"])
@pytest.mark.parametrize(
    ("op", "shape", "channels_last"),
    [
        ("batch norm + add", STEM, True),
        ("batch norm + add", (128, 1024, 14, 14), False),
        ("max pool 3/2", STEM, True),
        ("max pool 2/2", VOLUME, False),
        ("global max pool", VOLUME, True),
        ("group norm", VOLUME, False),
        ("lrn", STEM, True),
        ("softmax", (8192, 16384), False),
        ("layer norm", (8192, 8192), False),
    ],
    ids=str,
)
@pytest.mark.sampled(one_in=3)
def test_other_chips(op, shape, channels_last, target):
    for launch in _launches(target, op, _leaf(shape, channels_last)):
        assert gates.builds(launch), launch.name
        assert target != "sm_80" or gates.no_spills(launch), launch.name


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        *(
            (op, (1, 1, 1))
            for op in ("max pool 3/2", "avg pool 3/1", "global max pool", "lrn", "softmax", "layer norm")
        ),
        *((op, (1, 1, 10**6)) for op in ("batch norm + add", "instance norm", "global max pool", "layer norm")),
    ],
    ids=str,
)
def test_sizes_of_one_which_triton_turns_into_constants(op, shape):
    assert all(map(gates.builds, _launches("sm_90", op, _leaf(shape))))


@pytest.mark.parametrize("op", ["batch norm", "max pool 3/2", "global avg pool", "group norm", "lrn"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_new_batch_and_image_sizes_reuse_compiled_kernels(op, channels_last):
    inputs = [_leaf((batch, 64, side, side), channels_last) for batch in range(2, 34, 3) for side in range(56, 120, 7)]
    steps = [_launches("sm_90", op, x) for x in inputs]
    compiled = {launch.kernel.hash for step in steps for launch in step}
    # Channels-first, the rows of a pool's input and of its output each allow one of a few widths of vector.
    assert len(compiled) <= (2 if channels_last else 8) * max(map(len, steps))
