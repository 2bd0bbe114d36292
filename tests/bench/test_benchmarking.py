"""`tritonops.benchmark`. Without a GPU it goes through every step in the interpreter, and the times are the test's."""

import contextlib
import copy
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tritonops
from tests.fusion.support import Net, conv, conv_norm_relu
from tests.harness import DEVICE
from tests.onnx_import.support import small_network
from tritonops import onnx_import
from tritonops.bench.contenders import Subject
from tritonops.bench.results import Results
from tritonops.cli import main
from tritonops.kernels import pooling, racing
from tritonops.kernels.gemm import tuner
from tritonops.runtime.timing import Stopwatch, Timing

ALL = {"tritonops", "eager", "torch.compile"}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Eager takes 100 µs. We take 10 µs for each launch, and 500 more for a pool. Each call runs once."""

    def time(self, run):
        with tritonops.record() as launches:
            run()
        device = sum(10 + 500 * ("pool" in launch.name) for launch in launches) or 100
        return Timing(device, 1, device, 5, 10**6)

    monkeypatch.setattr(Stopwatch, "time", time)


def measured(model, *inputs, **keywords):
    inputs = inputs or (torch.randn(2, 4, 6, 6),)
    with contextlib.nullcontext() if DEVICE == "cuda" else tritonops.interpret():
        return tritonops.benchmark(model.to(DEVICE), *(each.to(DEVICE) for each in inputs), **keywords)


def names(result):
    return {row["name"]: row["places"] for row in result.blocks}


@pytest.mark.slow
def test_a_training_step_under_autocast_is_checked_timed_and_leaves_no_trace(tmp_path, capsys):
    model = nn.Sequential(conv_norm_relu(), conv_norm_relu(), conv_norm_relu(), nn.Dropout(), nn.MaxPool2d(2)).to(
        DEVICE
    )
    x = torch.randn(2, 4, 6, 6).to(DEVICE)
    before, generators = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    with torch.autocast(DEVICE, torch.bfloat16):
        result = measured(model, x)
    step = result.step
    assert not result.failed and "note" not in step and step["times"].keys() == ALL
    assert (step["dtype"], step["step"], step["passes on cuDNN"]) == ("bf16", "forward + backward", {"tritonops": 0})
    assert 0 < step["errors"]["tritonops"] < 0.2 and "Timing the whole step" in capsys.readouterr().err
    assert result.blocks[0]["name"] == "4: max_pool2d"  # the worst loss
    assert names(result)["1.0: conv2d + batch_norm + relu"] == ["1.0", "2.0"]

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules()) and all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert not torch.backends.cudnn.benchmark

    result.machine |= {"kind": "timed", "card": "Made-up"}
    assert "torch.compile, channels-" in str(result) and "1,020.0" in str(result)
    result.save(tmp_path / "model.json")
    assert Results.read(tmp_path / "model.json").rows == result.rows
    with pytest.raises(SystemExit) as stop:
        main(["report", str(tmp_path / "model.json"), "--plot", str(tmp_path / "model.png")])
    assert stop.value.code == 0 and "4: max_pool2d" in capsys.readouterr().out and (tmp_path / "model.png").exists()


@pytest.mark.parametrize("device", ["cpu", pytest.param("meta", marks=pytest.mark.slow)])
def test_without_a_gpu_it_counts_and_says_so(device):
    model = nn.Sequential()
    model.add_module("<b>\x1b", conv_norm_relu(16))
    x = torch.empty(8, 16, 32, 32, device=device, memory_format=torch.channels_last)
    result = tritonops.benchmark(model.to(device), x)
    assert result.kind == "not timed" and "times" not in result.step and not result.failed
    assert 0 < result.step["moved"] < result.step["counted"]["eager"]["moved"]
    assert "NOT TIMED" in str(result) and r"<b>\x1b.0: conv2d + batch_norm + relu" in str(result)
    assert "<table" in result._repr_html_() and "<b>" not in result._repr_html_()


def test_a_model_that_fails_in_eager_raises_its_own_error():
    for run in (measured, tritonops.benchmark):
        with pytest.raises(RuntimeError, match="to have 4 channels, but got 3"):
            run(conv(), torch.randn(2, 3, 6, 6))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        tritonops.benchmark(torch.relu, torch.ones(1))


@pytest.mark.slow
def test_wrong_values_fail_the_step_and_the_block_that_is_to_blame(monkeypatch):
    launch = pooling.launch
    monkeypatch.setattr(pooling, "launch", lambda plan, y, x, *rest: launch(plan, y, -x, *rest))
    result = measured(nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(2)).eval())
    assert [row["name"] for row in result.failed] == ["Sequential", "2: max_pool2d"]
    assert all("wrong values" in row["failure"] and "tritonops" not in row["times"] for row in result.failed)
    assert "FAILED" in str(result) and result.blocks[1]["times"].keys() == {"tritonops", "eager"}


@pytest.mark.slow
def test_running_out_of_memory_drops_one_contender(monkeypatch):
    time, calls = Stopwatch.time, []

    def failing_once(self, run):
        calls.append(run)
        if len(calls) == 1:
            raise torch.OutOfMemoryError
        return time(self, run)

    monkeypatch.setattr(Stopwatch, "time", failing_once)
    result = measured(nn.Sequential(conv(), nn.ReLU()).eval())
    assert result.failed == [result.step] and result.step["failure"] == "tritonops: out of memory"
    assert result.step["times"].keys() == ALL - {"tritonops"} and len(result.blocks) == 1


@pytest.mark.slow
def test_only_the_tuned_step_has_passes_on_cudnn(monkeypatch, tmp_path, request):
    request.addfinalizer(tuner.forget_plans)
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(racing, "TUNER", tuner.Tuner(lambda trial: 10 if trial.candidate == "cuDNN" else 100))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    result = measured(nn.Sequential(conv(), nn.ReLU()))
    assert result.step["passes on cuDNN"] == {"tritonops": 0, "tuned": 2} and torch.backends.cudnn.benchmark
    assert not result.failed and any("conv" in plan for plan in result.blocks[0]["plan"])


@dataclasses.dataclass
class Heads:
    scores: torch.Tensor
    classes: torch.Tensor


def awkward(m, x, *, scale):
    """Writes to its input, needs its own layout, checkpoints, leaves the graph, and draws numbers in any mode."""
    x = checkpoint(m.first, x.mul_(scale), use_reentrant=False)
    x = m.second(x if x.sum().item() > 0 else -x)
    x = F.dropout(x.contiguous().view(2, -1), 0.5, m.training) + torch.randn(1, device=x.device)
    return Heads(x, x.argmax(1))


@pytest.mark.slow
def test_an_awkward_model():
    model = Net(awkward, first=nn.Sequential(conv(), nn.ReLU()), second=conv_norm_relu())
    given = (x := torch.randn(2, 4, 6, 6).to(DEVICE)).clone()
    result = measured(tritonops.optimize(model), x, scale=2)
    assert not result.failed and "note" not in result.step and torch.equal(x, given)
    assert {"first.0: conv2d + relu", "second.0: conv2d + batch_norm + relu"} <= names(result).keys()


def test_a_generator_and_a_dataclass_among_the_arguments_stay_as_they_are():
    model = Net(lambda m, batch, noise: m.first(batch.scores.mul_(2)) + torch.rand(1, generator=noise), first=conv())
    batch, noise = Heads(torch.ones(2, 4, 6, 6), torch.ones(2)), torch.Generator()
    before = noise.get_state()
    assert not tritonops.benchmark(model, batch, noise).failed
    assert batch.scores.eq(1).all() and torch.equal(noise.get_state(), before)


@pytest.mark.slow
def test_a_small_wrong_result_is_not_lost_among_the_gradients(monkeypatch):
    launch = pooling.launch
    monkeypatch.setattr(pooling, "launch", lambda plan, y, x, *rest: launch(plan, y, -x, *rest))
    model = Net(lambda m, x, y: (m.first(x), F.max_pool2d(y, 2), torch.ones(1)), first=conv())  # the last on the CPU
    result = measured(model, x := torch.randn(2, 4, 6, 6), x / 1000)
    assert "wrong values" in result.step["failure"]


@pytest.mark.slow
def test_every_copy_is_checked_in_the_same_state():
    model = Net(lambda m, x: m.first(x) * m.calls.add_(1), first=conv())
    model.register_buffer("calls", torch.zeros(()))
    assert measured(model.eval()).step["errors"]["eager"] < 0.01


@pytest.mark.slow
def test_a_model_of_integer_results_says_why_it_is_not_checked():
    result = measured(Net(lambda m, x: m.first(x).argmax(1), first=conv()).eval())
    assert not result.failed and "no floating-point tensor" in result.step["note"]


def test_an_exported_program_is_an_inference_and_needs_a_rival():
    model, x = conv_norm_relu().eval(), torch.randn(2, 4, 6, 6)
    assert tritonops.benchmark(torch.export.export(model, (x,)).module(), x).step["step"] == "forward"
    with tritonops.interpret():
        fused = torch.export.export(tritonops.optimize(model), (x,)).module()
    with pytest.raises(TypeError, match="has no eager rival"):
        tritonops.benchmark(fused, x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["imported", "our layers"])
def test_the_rivals_of_a_model_of_our_ops_run_on_pytorch_in_one_graph(kind):
    if kind == "imported":
        model = onnx_import.load(small_network()).train()
        x = torch.randn([size if isinstance(size, int) else 2 for size in model._onnx_inputs[0].shape])
    else:
        model, x = nn.Sequential(tritonops.nn.ConvNormAct(4, 4, 3), tritonops.nn.MaxPool2d(2)), torch.randn(2, 4, 6, 6)
    result = measured(model, x)
    assert not result.failed and len(result.blocks) >= 2
    assert all(row["times"]["eager"]["device"] == 100 for row in result.rows.values())  # by this clock, no launch
    assert result.step["times"]["torch.compile"]["device"] == 100

    graphs = []
    rival = Subject(model, (x.to(DEVICE),), {}, True, (), torch.device(DEVICE), is_counted=False).eager()
    with rival.settings():
        rival.compiled(lambda graph, _: graphs.append(graph) or graph).step()()
    assert len(graphs) == 1


@pytest.mark.skipif(DEVICE == "cuda", reason="a fake tensor would start the second GPU")
def test_a_model_on_two_gpus_is_refused():
    with torch._subclasses.FakeTensorMode():
        x, y = (torch.empty(2, device=f"cuda:{index}") for index in range(2))
    with pytest.raises(tritonops.ArgumentError, match="on one GPU"):
        tritonops.benchmark(nn.Identity(), x, y)
