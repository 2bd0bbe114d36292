"""The comparison with cuDNN, on a toy row. Without a GPU the timer is made up."""

import json
from unittest import mock

import tritonops
from benchmarks import cudnn
from benchmarks.shapes import Row, load_rows
from tests.harness import DEVICE, on_kernels

TOY = Row("toy", "toy", 2, 8, 8, (6, 6), (3, 3), (2, 2), (1, 1), (1, 1))


def run(path):
    timer = cudnn.time_on_gpu if DEVICE == "cuda" else lambda call: cudnn.Timing(1.0, 0.0, 1.0)
    with on_kernels(None):
        right = cudnn.compare([TOY], path, {"card": "none"}, DEVICE, timer)
    return right, [json.loads(line) for line in path.read_text().splitlines()]


def test_every_pass_and_layout_is_written(tmp_path):
    right, (header, *results) = run(tmp_path / "new" / "times.jsonl")
    assert right and header == {"format": 1, "card": "none"}
    assert len({(result["pass"], result["channels_last"]) for result in results}) == 6
    assert all(cudnn.ratio(result) > 0 for result in results)


def test_wrong_values_are_not_timed(tmp_path):
    conv = tritonops.conv
    with mock.patch.object(tritonops, "conv", lambda *args, **options: conv(*args, alpha=1.1, **options)):
        right, (_, *results) = run(tmp_path / "times.jsonl")
    assert not right
    assert all("failure" in result and "ours" not in result for result in results)


def test_the_rows():
    assert (len(load_rows()), len(load_rows("resnet50"))) == (50, 13)
