"""cuDNN and cuBLAS as candidates, with a clock that the test controls. Without a GPU, ATen's CPU kernels stand in."""

import copy
import json
import pickle

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.fusion.support import Net, Pair, conv, conv_norm_relu, image, step
from tests.fusion.test_stacking import bottlenecks
from tests.harness import DEVICE, on_kernels
from tritonops import onnx_import
from tritonops.autograd.blocks import stacked
from tritonops.kernels import libraries, racing
from tritonops.kernels.gemm import launches as gemm_launches
from tritonops.kernels.gemm import tuner
from tritonops.runtime import tuning_cache
from tritonops.runtime.routes import PassiveMode, current_trace, open_traces

aten = torch.ops.aten
PASSES = ("fprop", "dgrad", "wgrad")

pytestmark = pytest.mark.filterwarnings("error:tritonops")  # as that our values differ


def as_a_new_process():
    tuning_cache._table.cache_clear()
    tuner.forget_plans()


class Clock:
    """Our plans take 100 µs. A library takes `fast` for the passes in `wins`, and otherwise 200."""

    def __init__(self):
        self.wins, self.fast, self.library, self.timed = PASSES, 50.0, "cuDNN", []

    def __call__(self, trial):
        which = libraries.pass_of(trial.problem)
        self.timed.append((which, trial.candidate))
        if not isinstance(trial.candidate, str):
            return 100.0
        if isinstance(self.fast, type):
            raise self.fast
        return self.fast if which in self.wins and trial.candidate == self.library else 200.0


@pytest.fixture(autouse=True)
def clock(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(racing, "TUNER", tuner.Tuner(clock := Clock()))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    as_a_new_process()
    yield clock
    as_a_new_process()


class Watching(PassiveMode):
    """Lists the GEMMs that PyTorch runs, and its copies."""

    def __init__(self):
        super().__init__()
        self.passes, self.copies = [], 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not open_traces:
            name = op.overloadpacket
            self.passes += ["fprop"] * (name is aten.convolution) + ["matmul"] * (name in (aten.mm, aten.addmm))
            self.passes += ["dgrad" if args[-1][0] else "wgrad"] if name is aten.convolution_backward else []
            self.copies += name is aten.copy_ and args[0].is_floating_point()
        return op(*args, **(kwargs or {}))


def watched(model, x=None):
    """Run a step, and return what PyTorch did of it."""
    x = image() if x is None else x
    with on_kernels(target=None, sanitize=False, must_launch=False), Watching() as watching:
        step(model, model, (x,), {})
    return watching


def two_blocks():
    return nn.Sequential(*conv_norm_relu(), *conv_norm_relu())


def residual():
    def forward(m, x):
        x = m.stem(x)
        return m.last(F.relu(m.norm(m.conv(m.first(x))) + m.shortcut(x)))

    shortcut = nn.Sequential(conv(size=1, bias=False), nn.BatchNorm2d(4))
    members = {"stem": conv_norm_relu(), "first": conv_norm_relu(), "conv": conv(), "last": conv()}
    return Net(forward, norm=nn.BatchNorm2d(4), shortcut=shortcut, **members)


def squeeze_excite():
    def forward(m, x):
        x = m.body(x)
        return m.last(x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid())

    body = nn.Sequential(conv(groups=4), nn.BatchNorm2d(4), nn.SiLU())
    return Net(forward, body=body, gate=conv(size=1), last=conv(size=1))


def dense():
    def forward(m, x):
        x = torch.cat([x, m.first(x)], 1)
        return torch.cat([x, m.second(x)], 1)

    first, second = (nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), conv(width, 4)) for width in (4, 8))
    return nn.Sequential(conv(), Net(forward, first=first, second=second))


def chain():
    return Net(lambda m, x: m.b(x + 0.2 * (z := m.a(x)) * z.sin()), a=conv(), b=conv())


def joined():
    return Net(lambda m, x: m.c(torch.cat([m.a(x).relu(), m.b(x), x], 1)), a=conv(), b=conv_norm_relu(), c=conv(12, 4))


def uneven():
    def forward(m, x):
        return m.causal(F.pad(m.same(F.pad(x, (0, 1, 0, 1))).relu(), (2, 0, 2, 0)))

    return Net(forward, same=conv(stride=2, padding=0), causal=conv(padding=0))


def up(rank):
    layer = getattr(nn, f"Conv{rank}d")(4, 4, 3, 2, 1), getattr(nn, f"ConvTranspose{rank}d")(4, 6, 3, 2, 1, 1, groups=2)
    return nn.Sequential(layer[0], nn.LeakyReLU(), layer[1], nn.Tanh())


# How to build each kind of block, and the shape of its input if that is not the usual one.
KINDS = {
    "batch norm": (two_blocks, ()),
    "residual and shortcut": (residual, ()),
    "frozen norm": (lambda: residual().eval(), ()),
    "bias and activation": (lambda: nn.Sequential(conv(), nn.GELU(), conv(dilation=2), nn.PReLU(4), conv()), ()),
    "group norm": (lambda: nn.Sequential(conv(), nn.GroupNorm(2, 4), nn.SiLU(), conv()), ()),
    "instance norm": (lambda: nn.Sequential(conv(), nn.InstanceNorm2d(4, affine=True), nn.ReLU(), conv()), ()),
    "depthwise and squeeze-excite": (squeeze_excite, ()),
    "cat": (joined, ()),
    "dense": (dense, ()),
    "chain": (chain, ()),
    "uneven padding": (uneven, ()),
    "upsampling": (lambda: nn.Sequential(conv(), nn.PixelShuffle(2), conv(1, 4), nn.Upsample(None, 2), conv()), ()),
    "transposed": (lambda: up(2), ()),
    "one axis": (lambda: up(1), (2, 4, 9)),
    "three axes": (lambda: up(3), (2, 4, 3, 4, 5)),
    "checkpoint": (lambda: Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=up(2)), ()),
}


SWEEP = [pytest.mark.slow, pytest.mark.sampled(one_in=2)]


@pytest.mark.parametrize(
    ("kind", "which"),
    [pytest.param(k, w, marks=SWEEP * ((k, w) != ("batch norm", "dgrad"))) for k in KINDS for w in PASSES],
)
def test_each_pass_of_each_kind_of_block_goes_to_cudnn_in_turn(clock, kind, which):
    clock.wins, (build, shape) = [which], KINDS[kind]
    pair, x = Pair(build()), image(*shape)
    pair.check(x, kernels=True)
    timed, clock.timed = clock.timed, []
    assert {name for name, _ in timed} == set(PASSES)
    assert set(watched(pair.ours, x).passes) == {which} and not clock.timed


@pytest.mark.parametrize("kind", [pytest.param(k, marks=SWEEP * (k != "cat")) for k in KINDS][:-1])
def test_frozen_inference_on_cudnn(kind):
    build, shape = KINDS[kind]
    pair, x = Pair(build().eval(), lambda model: tritonops.optimize(model, freeze=True)), image(*shape)
    with torch.no_grad():
        pair.check(x, kernels=True)
        launches = pair.check(x, kernels=True)  # the first call has the trials' too
    assert not gemms(launches)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["depthwise and squeeze-excite", "upsampling", "dense", "chain"])
def test_no_fused_kernel_keeps_a_pass_that_cudnn_has_won(kind):
    pair = Pair(KINDS[kind][0]())
    pair.check(kernels=True)
    assert not gemms(pair.check(kernels=True))


@pytest.mark.slow
@pytest.mark.parametrize("wins", [[], ["dgrad"], ["wgrad"]])
def test_a_kernel_for_two_passes_stays_only_where_cudnn_wins_neither(clock, wins):
    layers = conv(size=1), nn.BatchNorm2d(4), nn.SiLU(), conv(groups=4, bias=False), nn.Tanh(), conv(size=1)
    clock.wins, pair = wins, Pair(nn.Sequential(*layers))
    x = image().contiguous(memory_format=torch.channels_last)
    pair.check(x, kernels=True)
    assert ("conv_depthwise_backward" in gemms(pair.check(x, kernels=True))) == (not wins)


@pytest.mark.slow
@pytest.mark.parametrize("wins", [[], ["fprop"]])
def test_stacked_layers_stay_one_kernel_only_where_cudnn_wins_none(clock, monkeypatch, wins):
    monkeypatch.setattr(stacked, "pays", lambda *_: True)
    monkeypatch.setattr(stacked, "is_suited", lambda _: True)
    clock.wins, pair, x = wins, Pair(bottlenecks()[:2].eval().append(conv(32, 8))), image(2, 8, 6, 6)
    with torch.no_grad():
        pair.check(x, kernels=True)
        assert ("stacked_matmul_kernel" in gemms(pair.check(x, kernels=True))) == (not wins)


def gemms(launches):
    return [each.name for each in launches if each.name.startswith("conv") or "matmul" in each.name]


def plain(**options):
    return tritonops.optimize(nn.Sequential(conv(bias=False), nn.ReLU()).to(DEVICE, torch.float64), **options)


def test_only_the_default_plan_is_raced_and_a_later_process_times_nothing(clock):
    clock.wins = ["wgrad"]
    watched(plain())
    assert sorted(clock.timed, key=str) == [(which, each) for which in sorted(PASSES) for each in ("cuDNN", None)]
    as_a_new_process()
    clock.timed.clear()
    assert watched(plain()).passes == ["wgrad"] and not clock.timed


def test_explain_says_which_passes_a_library_has_won_and_by_how_much(clock):
    clock.wins = ["fprop", "wgrad"]
    model, x = tritonops.optimize(nn.Sequential(conv(), nn.ReLU()).to(DEVICE)), image().float()
    assert not tritonops.explain(model, x).won_by_libraries and not clock.timed
    with tritonops.record() if DEVICE == "cuda" else tritonops.interpret("sm_90"):
        model(x).sum().backward()
    report = tritonops.explain(model, x)
    assert [tuple(each) for each in report.won_by_libraries] == [("0", which, "cuDNN", 100, 50) for which in clock.wins]
    assert "wgrad on cuDNN: 50.0 µs, 2.00 × as fast as our 100.0  (0)" in str(report)
    assert report.fused[0].steps == ("conv2d", "relu") and not report.not_fused


def test_our_plan_stays_unless_cudnn_is_clearly_faster(clock):
    clock.fast = 96.0
    watched(model := plain())
    assert clock.timed and not watched(model).passes


def test_a_pass_without_an_epilogue_is_not_copied():
    model, x = tritonops.optimize(conv(bias=False).to(DEVICE)), image().float()  # cuDNN's float64 is channels-first
    watched(model, x)
    again = watched(model, x)
    assert sorted(again.passes) == sorted(PASSES) and not again.copies


@pytest.mark.parametrize("switch", ["benchmark", "enabled", "deterministic", "deterministic algorithms"])
def test_other_switches_keep_cudnn_from_being_timed_or_used(clock, monkeypatch, request, switch):
    watched(model := plain(tune=switch.startswith("deterministic")))  # The cache has cuDNN as the winner.
    clock.timed.clear()
    if switch == "deterministic algorithms":
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
        torch.use_deterministic_algorithms(True, warn_only=True)
    else:
        monkeypatch.setattr(torch.backends.cudnn, switch, switch == "deterministic")
    assert not watched(model).passes and not watched(model, image(2, 4, 13, 13)).passes and not clock.timed


def test_direct_calls_run_our_kernels_whatever_the_cache_and_the_switch_say(clock):
    watched(plain())
    clock.timed.clear()
    direct = Net(lambda m, x: tritonops.conv(x, m.conv.weight, padding=1, activation="relu"), conv=conv(bias=False))
    assert not watched(direct.to(DEVICE, torch.float64)).passes and not clock.timed


def test_a_forward_that_runs_in_python_races_too():
    def forward(m, x):
        return F.conv2d(x, m.conv.weight) if x.abs().sum().item() > 0 else x

    pair = Pair(Net(forward, conv=conv(bias=False)))
    pair.check(kernels=True)
    assert sorted(watched(pair.ours).passes) == sorted(PASSES)


def test_a_plan_of_ours_with_other_values_is_never_chosen_and_the_user_is_told_once(clock, monkeypatch):
    launch, clock.wins = gemm_launches.launch, []

    def spoiling(plan, y, *operands):
        launch(plan, y, *operands)
        if plan.issued_flops and not current_trace():
            y[(0,) * y.ndim] += 1

    monkeypatch.setattr(gemm_launches, "launch", spoiling)
    with pytest.warns(UserWarning, match="differs from cuDNN.*Please report.*doctor.*Triton") as told:
        watched(plain())
    assert len(told) == 1
    as_a_new_process()
    assert sorted(watched(plain()).passes) == sorted(PASSES)


def test_running_out_of_memory_drops_cudnn_for_this_process_only(clock, tmp_path):
    clock.fast, pair = torch.OutOfMemoryError, Pair(nn.Sequential(conv(bias=False), nn.ReLU()))
    with pytest.warns(UserWarning, match="out of memory"):
        pair.check(kernels=True)
    assert not watched(pair.ours).passes and not list(tmp_path.glob("*.json"))


def test_a_rank_takes_what_another_has_timed_since_it_read_the_cache(clock, tmp_path):
    watched(plain())
    (path,) = tmp_path.glob("*.json")
    content = path.read_text()
    path.unlink()
    as_a_new_process()
    clock.timed.clear()
    tuning_cache._table(path)
    path.write_text(content)
    assert sorted(watched(plain()).passes) == sorted(PASSES) and not clock.timed


@pytest.mark.parametrize(
    "way",
    [
        lambda model: pickle.loads(pickle.dumps(tritonops.optimize(model, tune=True))),
        pytest.param(
            lambda model: torch.compile(model, backend=tritonops.compile_backend, mode="max-autotune"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_tune_races_plain_products_against_cublas(clock, monkeypatch, way):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    clock.wins, clock.library = ["matmul"], "cuBLAS"
    pair = Pair(nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 3)))
    pair.ours = way(pair.model)
    pair.model = getattr(pair.ours, "_orig_mod", pair.ours)
    pair.check(kernels=True)
    assert any(not isinstance(each, str) for _, each in clock.timed)
    assert watched(pair.ours).passes == ["matmul"] * 6


@pytest.mark.slow
@pytest.mark.parametrize("which", PASSES)
def test_a_pointwise_convolution_can_go_to_cublas(clock, which):
    clock.wins, clock.library = [which], "cuBLAS"
    layers = nn.Sequential(conv(size=1), nn.BatchNorm2d(4), nn.ReLU(), conv(size=1))
    pair = Pair(layers, lambda model: tritonops.optimize(model, tune=True))
    pair.check(x := image().contiguous(memory_format=torch.channels_last), kernels=True)
    assert watched(pair.ours, x).passes == ["matmul"] * 2


@pytest.mark.slow
def test_tune_races_all_our_candidates_in_an_imported_model(clock, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> net (float16[1, 32, 8, 8] x, float16[128, 32, 1, 1] w)'
        "=> (float16[1, 128, 8, 8] y) { z = Conv (x, w) y = Relu (z) }"
    )
    model = copy.deepcopy(onnx_import.load(proto, tune=True)).to(DEVICE)
    x, weight = (torch.randn(shape).to(DEVICE, torch.float16) for shape in ((1, 8, 8, 32), (128, 1, 1, 32)))
    x, weight = x.movedim(-1, 1), weight.movedim(-1, 1)
    with on_kernels():
        y = model(x, weight)
    torch.testing.assert_close(y.double(), F.conv2d(x.double(), weight.double()).relu(), atol=2e-2, rtol=2e-3)
    candidates = [each for _, each in clock.timed]
    assert candidates[:2] == ["cuDNN", "cuBLAS"] and len(candidates) > 3
    stored = json.loads(next(tmp_path.glob("*.json")).read_text())
    assert len(stored["winners"]) == 1 and [*stored["races"].values()] == [
        {"library": "cuDNN", "ours": 100, "theirs": 50}
    ]
