"""What a recorded step must keep of eager PyTorch. Each case runs on the kernels, several times, and must replay."""

import contextlib
import copy
import gc
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import tritonops
from tests.fusion.support import WAYS, Net, Pair, conv, conv_norm_relu, image, prepared
from tests.harness import DEVICE, on_kernels
from tests.onnx_import.support import load, small_network
from tritonops.fusion.counting import counted, scratch_copy
from tritonops.fusion.partition import FusedGraph
from tritonops.replay import stage
from tritonops.replay.recording import Recording
from tritonops.runtime.operands import tensors_in
from tritonops.runtime.routes import PassiveMode


@contextlib.contextmanager
def replaying(target=None):
    """Fails unless every launch inside came from a tape."""
    with on_kernels(target=target, sanitize=bool(target)) as launches:
        yield launches
    assert all(launch._plan.is_bound for launch in launches)


def residual_network():
    block = Net(lambda m, x: (m.body(x) + x).relu(), body=nn.Sequential(conv_norm_relu(), conv(), nn.BatchNorm2d(4)))
    return nn.Sequential(conv_norm_relu(), block, conv(), nn.SiLU(), nn.Flatten(), nn.Linear(144, 3))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()], list(model.buffers())


def two_forwards(model, x):
    first, second = model(x), model(2 * x)
    second.square().sum().backward()
    first.sin().sum().backward()
    return first, second


def retained(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)  # an expanded gradient, and then a dense one
    y.square().sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


def results_outlive(model, x):
    with torch.no_grad():
        return [model(x * scale) for scale in (1, 2, 3)]


def result_written_to(model, x):
    model(x).mul_(2).square().sum().backward()


def hooks(model, x):
    seen, x = [], x.clone().requires_grad_()
    weight = next(model.parameters())
    handles = [x.register_hook(seen.append), weight.register_hook(lambda grad: 2 * grad)]
    handles.append(weight.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad.clone())))
    model(x).square().sum().backward()
    for handle in handles:
        handle.remove()
    return sorted(seen, key=torch.numel)


def frozen_parameters(model, x):
    for parameter in list(model.parameters())[:4]:
        parameter.requires_grad_(not parameter.requires_grad)
    model(x).square().sum().backward()


def replaced_parameters(model, x):
    model[2].weight = nn.Parameter(model[2].weight.detach().flip(0))
    model[2].bias.data = torch.cat([model[2].bias.detach()] * 2)[1:5]  # misaligned, as in a flat parameter
    model(x).square().sum().backward()


def weight_changed_too_early(model, x):
    y = model(x)
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    model.zero_grad()


BEHAVIOURS = [two_forwards, retained, results_outlive, result_written_to, hooks, frozen_parameters]
BEHAVIOURS += [replaced_parameters, weight_changed_too_early]


def check(pair, behaviour, context=replaying, rounds=3):
    for _ in range(rounds):
        x = image()
        pair.both(nn.Module.zero_grad)
        with context():
            actual = behaviour(pair.ours, x), gradients(pair.model)
        torch.testing.assert_close(actual, (behaviour(pair.oracle, x), gradients(pair.oracle)))


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
def test_it_keeps(behaviour):
    check(Pair(residual_network()), behaviour, rounds=2)


@pytest.mark.slow
def test_the_backend_replays_on_an_h100s_plans_under_the_sanitizer():
    check(Pair(residual_network(), WAYS["backend"]), two_forwards, lambda: replaying("sm_90"), rounds=2)


def test_an_imported_model_replays():
    ours, oracle = (load(small_network(), dtype=torch.float64, fuse=fuse).to(DEVICE).train() for fuse in (True, False))
    for _ in range(2):
        x = image(2, 3, 6, 6)
        with replaying():
            actual = two_forwards(ours, x), gradients(ours)
        torch.testing.assert_close(actual, (two_forwards(oracle, x), gradients(oracle)))
    with torch.no_grad(), replaying(), mock.patch.object(stage, "Recording", wraps=Recording) as recorded:
        ours.eval()(x)
    assert recorded.call_count == 2, "one stage before the dropout, and one after"


def test_second_derivatives_recompute_without_updating_statistics_again():
    def penalty(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad

    check(Pair(residual_network()), penalty, lambda: on_kernels(target=None, sanitize=False), rounds=2)


def test_each_head_has_a_backward_of_its_own_and_a_feature_map_a_gradient():
    def forward(m, x):
        features = m.trunk(x)
        return features, m.left(features).tanh(), m.right(x).tanh()

    def one_by_one(model, x):
        features, left, right = model(x)
        right.sum().backward()
        assert model.left.weight.grad is None
        return torch.autograd.grad(left.square().sum(), [features, model.trunk[0].weight])

    check(Pair(Net(forward, trunk=conv_norm_relu(), left=conv(), right=conv())), one_by_one)


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda h: (h > 0).double()], ids=["detach", "comparison"])
def test_no_gradient_flows_past(cut):
    def forward(m, x):
        h = m.trunk(x).cumsum(1)  # which ends a stage
        return m.probe(cut(h)).tanh(), h

    def probe_first(model, x):
        probed, h = model(x)
        probed.sum().backward()
        assert model.trunk.weight.grad is None
        h.square().sum().backward()

    check(Pair(Net(forward, trunk=conv(), probe=conv())), probe_first, rounds=2)


def test_an_input_that_takes_its_own_result_in_place_is_freed():
    ours, h = tritonops.optimize(nn.Sigmoid()), image().requires_grad_() * 2
    memory = StorageWeakRef(h.untyped_storage())
    with replaying():
        h += ours(h)
    del h
    gc.collect()
    assert memory.expired()


def test_inference_tensors_and_anomaly_mode_run_op_by_op():
    pair = Pair(Net(lambda m, x, y: m.conv(x) + y, conv=conv()))
    with torch.inference_mode():
        y = image()
    with on_kernels(target=None, sanitize=False):
        torch.testing.assert_close(pair.ours(x := image(), y), pair.oracle(x, y))
    with warnings.catch_warnings(action="error"), torch.autograd.set_detect_anomaly(True):
        Pair(conv_norm_relu()).check(kernels=True)


def test_planning_the_first_step_runs_no_op_that_writes_unannounced_or_asserts(monkeypatch):
    """It is planned only where kernels are compiled, so the interpreter is made to look like that."""
    monkeypatch.setattr("tritonops.fusion.partition.compiles", lambda target: True)
    model = Net(lambda m, x: F.binary_cross_entropy(m.body(x).sigmoid(), x.sigmoid()), body=conv_norm_relu())
    Pair(model, lambda model: tritonops.optimize(model, exclude=[nn.BatchNorm2d])).check(kernels=True)
    Pair(residual_network()).check(kernels=True)


def test_a_backward_is_traced_on_the_callers_thread(monkeypatch):
    """On autograd's own, a matmul would come before any launch, and cuBLAS would warn that it found no context."""
    monkeypatch.setattr("tritonops.fusion.partition.compiles", lambda target: True)
    grad, threaded = torch.autograd.grad, []

    def spy(*args, **kwargs):
        threaded.append(torch.autograd.is_multithreading_enabled())
        return grad(*args, **kwargs)

    with mock.patch("torch.autograd.grad", spy), replaying():
        tritonops.optimize(prepared(conv_norm_relu()))(image())
    assert len(threaded) > 1 and not any(threaded)


def test_random_numbers_are_fresh_and_backward_uses_the_same():
    ours = tritonops.optimize(Net(lambda m, x: F.dropout(x * 2, 0.5) * 3 + torch.rand_like(x).sign()))
    x, masks = image().requires_grad_(), []
    for _ in range(3):
        with on_kernels(target=None, sanitize=False):
            y = ours(x)
            masks += torch.autograd.grad(y.sum(), x)
        torch.testing.assert_close(y, x * masks[-1] + 1)
    assert not torch.equal(masks[0], masks[1]) and not torch.equal(masks[1], masks[2])


def test_gradients_become_ready_in_stages():
    model, ready = prepared(nn.Sequential(*[conv_norm_relu() for _ in range(8)])), set()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: ready.add(len(launches)))
    with replaying() as launches:
        tritonops.optimize(model)(image()).square().sum().backward()
    assert len(ready) >= 3


class Memory(PassiveMode):
    """The bytes that are allocated under it and still alive."""

    def __init__(self):
        super().__init__()
        self.alive, self.history = {}, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        known = {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors_in(args)}
        storages = [tensor.untyped_storage() for tensor in tensors_in(result)]
        if new := {key: s.nbytes() for s in storages if (key := StorageWeakRef(s)) not in known}:
            self.alive |= new
            self.history.append(self.now())
        return result

    def now(self):
        self.alive = {key: size for key, size in self.alive.items() if not key.expired()}
        return sum(self.alive.values())


def memory_of_a_step(ours, x):
    ours.zero_grad()
    with counted(), Memory() as memory:
        y = ours(x)
        y.backward(torch.empty_like(y))
    return memory


def test_saved_tensors_are_freed_as_backward_goes_and_the_peak_is_no_higher_than_op_by_op(monkeypatch):
    layers = [conv_norm_relu(64) for _ in range(8)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).bfloat16().to(memory_format=torch.channels_last)
    x = torch.empty(32, 64, 32, 32, dtype=torch.bfloat16, memory_format=torch.channels_last)
    ours = tritonops.optimize(scratch_copy(model))
    with monkeypatch.context() as patches:
        patches.setattr(FusedGraph, "run", lambda self, *args: self.module.forward(*args))
        op_by_op = memory_of_a_step(ours, x)
    recorded, replayed = (memory_of_a_step(ours, x) for _ in range(2))
    assert max(recorded.history + replayed.history) <= max(op_by_op.history)
    assert replayed.history[-1] < max(replayed.history) / 3 and replayed.now() < x.nbytes / 2


def test_a_recording_holds_no_tensor_of_a_call():
    ours, x = tritonops.optimize(prepared(residual_network())), image()
    memory = StorageWeakRef(x.untyped_storage())
    with replaying():
        loss = ours(x).sum()
        loss.backward()
    del x
    assert memory.expired() and loss.grad_fn is not None


def test_a_stream_of_new_shapes_keeps_few_recordings(monkeypatch):
    monkeypatch.setattr(stage, "_MOST_RECORDINGS", 5)
    ours, made = tritonops.optimize(scratch_copy(conv_norm_relu().eval())), weakref.WeakSet()
    record = mock.patch.object(stage, "Recording", lambda *args: made.add(new := Recording(*args)) or new)
    with record, torch.no_grad(), tritonops.dry_run("sm_90", compile=False):
        for repeats, most in ((1, 1 + stage._MOST_UNUSED), (3, 1 + 5)):  # one is of the graph for the first size
            for width in range(3, 23):
                for _ in range(repeats):
                    assert ours(torch.empty(2, 4, 6, width)).shape[3] == width
            gc.collect()
            assert len(made) == most


def test_a_direct_convolution_that_keeps_coming_is_replayed():
    layer = prepared(conv(3, 5, stride=2))
    for _ in range(stage._REPEATS + 3):
        x, results = image(2, 3, 5, 7).requires_grad_(), []
        for function in (F.conv2d, tritonops.conv2d):
            with on_kernels(target=None, sanitize=False, must_launch=bool(results)) as launches:
                y = function(x, layer.weight, layer.bias, 2, 1)
                results.append([y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])])
        torch.testing.assert_close(*results, check_stride=True)
    assert all(launch._plan.is_bound for launch in launches)


def test_switching_tf32_records_anew():
    ours, x = tritonops.optimize(nn.Sequential(conv(16), nn.ReLU())), torch.empty(2, 16, 6, 6)
    switches = torch.backends.cudnn.conv
    for precision in ("tf32", "ieee", "tf32"):
        before, switches.fp32_precision = switches.fp32_precision, precision
        try:
            with tritonops.dry_run("sm_90", compile=False) as launches:
                ours(x)
        finally:
            switches.fp32_precision = before
        assert {launch._plan.arguments.get("PRECISION") for launch in launches} == {None, precision}


def test_the_first_step_compiles_its_kernels_together(monkeypatch):
    batches = []
    monkeypatch.setattr("tritonops.offline.ahead.compile_ahead", lambda target, launches: batches.append(launches))
    monkeypatch.setattr("tritonops.offline.compiler.compile_for", lambda *launch: None)
    model = residual_network()
    state = copy.deepcopy(model.state_dict())
    with tritonops.dry_run("sm_90") as launches:
        y = tritonops.optimize(model)(torch.empty(2, 4, 6, 6))
        y.backward(torch.empty_like(y))
    first, *stages = (sorted(plan.kernel.__name__ for plan, _ in batch) for batch in batches)
    names, mergeable = sorted(launch.name for launch in launches), ("paired_sums", "partial_sums", "split_k")
    assert first == [name for name in names if not name.startswith(mergeable)]  # which of those merge, a stage decides
    assert set(names) == set().union(*stages)
    torch.testing.assert_close(model.state_dict(), state)


@pytest.mark.parametrize("way", ["paired", "its result is read"])
@pytest.mark.slow
def test_a_split_wgrads_reduction_joins_the_next_sum_of_parts_and_keeps_its_bits(way):
    def forward(model, x):
        weight = model.last.weight if way == "paired" else model.last.weight.sigmoid()
        return F.conv2d(model.first(x), weight, padding=1)

    model = prepared(Net(forward, first=conv_norm_relu(), last=conv(bias=False))).float()
    x, grad = image(2, 4, 24, 24).float(), image(2, 4, 24, 24).float()
    op_by_op, replayed = (tritonops.optimize(copy.deepcopy(model)) for _ in range(2))
    with on_kernels() as separate, torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
        op_by_op(x).backward(grad)
    with mock.patch("tritonops.fusion.partition._FEWEST_STAGES", 1), replaying("sm_90") as launches:
        replayed(x).backward(grad)
    pairs = sum(launch.name == "paired_sums_kernel" for launch in launches)
    assert len(launches) == len(separate) - pairs and (pairs > 0 or way != "paired")
    assert all(map(torch.equal, gradients(op_by_op)[0], gradients(replayed)[0]))
