"""`warm_up` over ranges of shapes, and the cache that it fills."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn
from torch.export import Dim

import tritonops
from tests.fusion.support import Net, conv, graphs
from tests.harness import DEVICE
from tests.onnx_import.support import small_network
from tritonops import onnx_import
from tritonops.fusion import warming
from tritonops.fusion.counting import count_step, scratch_copy
from tritonops.fusion.ranges import Ranges
from tritonops.kernels.gemm import menu
from tritonops.kernels.gemm.tuner import forget_plans
from tritonops.offline import ahead
from tritonops.runtime import kernel_cache
from tritonops.runtime.targets import TARGETS

H100 = TARGETS["sm_90"]
IMAGES = ({0: Dim("batch", min=1, max=32), 2: Dim("height", min=32, max=640), 3: Dim("width", min=32, max=640)},)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The keys of the kernels that Triton has been asked for, in place of their binaries."""
    keys = set()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "adopt", lambda: None)
    monkeypatch.setattr(ahead._Job, "is_cached", lambda job: job.key in keys)
    monkeypatch.setattr(ahead, "_compile_all", lambda jobs, _: keys.update(job.key for job in jobs) or len(jobs))
    yield keys
    forget_plans()


def missing(model, shapes):
    model, launches = scratch_copy(model), []
    for shape in shapes:
        with tritonops.record() as made:
            count_step(model, (torch.empty(shape),), {}, False, H100)
        launches += [(launch._plan, launch._operands) for launch in made]
    return len(ahead.missing_kernels(H100, launches))


def random_images(count, channels=3):
    draw = random.Random(1)
    return [(draw.randint(1, 32), channels, draw.randint(32, 640), draw.randint(32, 640)) for _ in range(count)]


def check_no_shape_compiles(network, channels, count, cache, most):
    model, shapes = tritonops.optimize(network.eval(), freeze=True), random_images(count, channels)
    with torch.autocast("cpu", torch.bfloat16):
        kernels = tritonops.warm_up(model, torch.empty(8, channels, 224, 224), target="sm_90", dynamic_shapes=IMAGES)
        menu._menu_at.cache_clear()  # as in a new process
        assert 0 < kernels <= most and not missing(model, shapes)
        shutil.rmtree(cache / kernel_cache.MENUS)
        menu._menu_at.cache_clear()
        forget_plans()
        assert missing(model, shapes)


@pytest.mark.slow
def test_no_shape_in_the_ranges_needs_another_kernel(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(warming, "_ENOUGH", 100)
    check_no_shape_compiles(nn.Sequential(conv(64, 128, stride=2), nn.ReLU(), conv(128)), 64, 100, tmp_path, 30)


@pytest.mark.exhaustive
def test_nor_does_any_of_resnet18(compiled, tmp_path):
    check_no_shape_compiles(torchvision.models.resnet18(), 3, 100, tmp_path, 70)


def test_plans_outside_the_ranges_are_the_usual_ones(compiled):
    def arguments():
        with tritonops.dry_run("sm_90", compile=False) as launches, torch.no_grad():
            layer(torch.empty(4096, 1024, dtype=torch.bfloat16))
        return [launch._plan.arguments for launch in launches]

    layer = tritonops.nn.Linear(1024, 1024).bfloat16().eval()
    before, x = arguments(), torch.empty(2, 1024, dtype=torch.bfloat16)
    assert tritonops.warm_up(layer, x, target="sm_90", dynamic_shapes=[{0: Dim("rows", max=8)}])
    assert arguments() == before and menu.stored_menu(H100).variants


def test_a_damaged_menu_is_ignored_and_written_anew(compiled):
    (path := menu._path(H100)).parent.mkdir()
    path.write_text('{"bounds": 3}')
    with pytest.warns(UserWarning, match="damaged list of kernels"):
        model = onnx_import.load(small_network())
        tritonops.warm_up(model, torch.empty(2, 3, 6, 6), target="sm_90", dynamic_shapes={"x": {0: Dim("n", max=3)}})
    assert json.loads(path.read_text())["variants"] and not missing(model, [(n, 3, 6, 6) for n in (1, 2, 3)])


@pytest.mark.slow
def test_the_model_itself_is_captured_and_keeps_its_state(compiled):
    network = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU()).to(DEVICE).eval()
    model, x = tritonops.optimize(network), torch.randn(2, 4, 6, 6, device=DEVICE)
    network[1].train()
    with tritonops.dry_run("sm_90", compile=False), torch.no_grad():
        tritonops.warm_up(model, x, dynamic_shapes=({0: Dim("n", max=3), 3: Dim.DYNAMIC(min=4, max=7)},))
        assert network[1].num_batches_tracked == 0 and not network[1].running_mean.any()
        with graphs() as made:
            for shape in (1, 4, 6, 5), (3, 4, 6, 7), (2, 4, 6, 4):
                model(x.new_empty(shape))
    assert not (made.captured or made.refused)


def two_inputs(x, extras=None, scale=1):
    pass


def shapes_of(ranges):
    calls = map(ranges.call, ranges.every())
    return {
        tuple(tuple(leaf.shape) for leaf in torch.utils._pytree.tree_leaves(call) if torch.is_tensor(leaf))
        for call in calls
    }


def test_ranges_are_read_as_export_reads_them():
    module, n = Net(None), Dim("n", max=2)
    module.forward = two_inputs
    x, ids = torch.empty(3, 5, 2, 2).to(memory_format=torch.channels_last), torch.tensor([7, 9, 8])
    by_name = {"x": (n, None, 2, Dim.STATIC), "extras": {"ids": {-1: 2 * n + 1}}}
    for spec in by_name, (*by_name.values(), None):
        ranges = Ranges(module, (x,), {"extras": {"ids": ids}, "scale": 2}, spec)
        assert shapes_of(ranges) == {((1, 5, 2, 2), (3,)), ((2, 5, 2, 2), (5,))}
    (resized,), keywords = ranges.call((2,))
    assert resized.stride() == x.stride() and keywords["extras"]["ids"].tolist() == [7, 9, 8, 7, 9]
    for spec in ({0: n},), (({0: n},),), {"args": ({0: n},)}:  # The forward takes *args.
        assert shapes_of(Ranges(Net(None), (ids,), {}, spec)) == {((1,),), ((2,),)}


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ([{0: Dim("n")}], "axis 0 of input needs a torch.export.Dim with a max"),
        ([{0: Dim.AUTO}], "with a max"),
        ([{0: 7}], "with a max, got 7"),
        ([{4: Dim("n", max=3)}], "input has 4 axes"),
        ({"x": None}, r"the key 'x', but the arguments are \['input'\]"),
        ([None, None], "it has 2 entries"),
        (Dim("n", max=3), "must be a dict, a tuple or a list"),
    ],
)
def test_ranges_that_do_not_fit_are_refused(spec, reason):
    with pytest.raises(tritonops.ArgumentError, match=reason):
        tritonops.warm_up(tritonops.nn.Conv2d(4, 4, 3), torch.empty(2, 4, 6, 6), dynamic_shapes=spec)


def test_a_shape_that_the_model_refuses_is_named_and_nothing_is_stored(compiled, tmp_path):
    layer, ranges = tritonops.nn.Conv2d(4, 4, 3).eval(), [{2: Dim("height", min=2, max=6)}]
    with pytest.raises(tritonops.ArgumentError, match=r"includes the shapes \[\(2, 4, 2, 6\)\]"):
        tritonops.warm_up(layer, torch.empty(2, 4, 6, 6), target="sm_90", dynamic_shapes=ranges)
    assert not list(tmp_path.iterdir())


# Root may write anywhere, so `os.access` is made to answer by the permissions.
SERVER = """
import os, sys, torch, triton, tritonops
layer, hits = tritonops.nn.Conv2d(8, 8, 3).eval(), []
if sys.argv[1] == "fill":
    ranges = [{0: torch.export.Dim("n", max=4)}]
    tritonops.warm_up(layer, torch.empty(2, 8, 9, 9), target="sm_90", dynamic_shapes=ranges)
    sys.exit()
access = os.access
os.access = lambda path, mode: access(path, mode) and bool(mode != os.W_OK or os.stat(path).st_mode & 0o222)
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
tritonops.runtime.kernel_cache.adopt()  # as the first use of a GPU does
with tritonops.dry_run("sm_90"), torch.no_grad():
    for batch in (1, 3, 4):
        layer(torch.empty(batch, 8, 9, 9))
    print(set(hits))
    tritonops.relu(torch.empty(3))
    print(hits[-1])
"""


@pytest.mark.slow
def test_the_cache_serves_from_a_read_only_folder_in_another_place(tmp_path):
    def run(job, cache):
        settings = os.environ | {"TRITON_CACHE_DIR": str(cache), "TMPDIR": str(tmp_path)}
        command = [sys.executable, "-c", SERVER, job]
        return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=settings, text=True).split()

    run("fill", tmp_path / "filled")
    cache = (tmp_path / "filled").rename(tmp_path / "moved")
    before = sorted(cache.rglob("*"))
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    assert run("serve", cache) == ["{True}", "False"]
    assert sorted(cache.rglob("*")) == before and not list(tmp_path.glob("tritonops-kernels-*"))
