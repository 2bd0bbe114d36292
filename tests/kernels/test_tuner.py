"""The tuner's choice, rejection and cache, in the interpreter with an injected timer."""

import contextlib
import dataclasses
import json
import multiprocessing
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import tritonops
from tritonops.kernels.gemm import launches as gemm_launches
from tritonops.kernels.gemm import tuner
from tritonops.kernels.gemm.tuner import Tuner, planning_by
from tritonops.runtime import Launch, modes, tuning_cache
from tritonops.runtime.targets import TARGETS
from tritonops.runtime.tuning_cache import Winner

H100 = TARGETS["sm_90"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path / "cache"))
    yield tuning_cache.path_for(H100)
    as_a_new_process()


def as_a_new_process():
    tuning_cache._table.cache_clear()
    tuner.forget_plans()


def tile_of(launches):
    (main,) = (launch for launch in launches if launch._plan.issued_flops)
    return main._plan.arguments["BLOCK_M"], main._plan.arguments["BLOCK_N"]


def favouring(tile, time=1.0):
    """A timer for which every other tile takes 2 µs."""

    def timer(run):
        with only_planning() as launches:
            run()
        return time if tile_of(launches) == tile else 2.0

    return Tuner(timer)


def only_planning(target=H100):
    return modes.entered(modes.Mode(target, lambda plan, operands: Launch._of(plan)))


def matmul(rows=64, tuning=None):
    """Runs one whose candidates are 64×64, 128×64, 128×128 and 128×256. Returns the tile that it got."""
    a, b = torch.randn(rows, 32, dtype=torch.float16), torch.randn(32, 128, dtype=torch.float16)
    with tritonops.interpret("sm_90") as launches, planning_by(tuning) if tuning else contextlib.nullcontext():
        y = tritonops.matmul(a, b)
    torch.testing.assert_close(y.double(), a.double() @ b.double(), atol=2e-2, rtol=1e-3)
    return tile_of(launches[-1:])


def test_the_fastest_wins_and_serves_its_size_class_in_later_processes():
    assert matmul() == (64, 64)
    tuning = favouring((128, 128))
    assert matmul(tuning=tuning) == (128, 128)
    assert len(tuning.results[0].times) == 4
    as_a_new_process()
    assert [matmul(), matmul(rows=56), matmul(rows=32)] == [(128, 128), (128, 128), (64, 64)]
    assert matmul(tuning=Tuner(lambda run: pytest.fail("it was timed again"))) == (128, 128)


def test_a_gain_within_the_noise_leaves_the_models_choice():
    assert matmul(tuning=favouring((128, 128), time=1.99)) == (64, 64)


def test_winners_belong_to_one_card_and_one_triton(monkeypatch):
    matmul(tuning=favouring((128, 128)))
    assert tuning_cache.winners(H100)
    assert not tuning_cache.winners(dataclasses.replace(H100, card="NVIDIA H200"))
    monkeypatch.setattr(tuning_cache, "TRITON_VERSION", "9.9")
    assert not tuning_cache.winners(H100)


def test_a_fast_plan_with_wrong_values_is_rejected(monkeypatch):
    launch = gemm_launches.launch

    def spoiling(plan, y, *operands):
        launch(plan, y, *operands)
        if plan.arguments.get("BLOCK_N") == 128:
            y[-1, -1] += 1

    monkeypatch.setattr(gemm_launches, "launch", spoiling)
    tuning = favouring((128, 128))
    with pytest.warns(UserWarning, match="128×128.* differs from the portable plan"):
        assert matmul(tuning=tuning) == (64, 64)
    assert [entry.tile[:2] for entry in tuning.results[0].rejected] == [(128, 128)]


def test_the_portable_plan_takes_over_where_descriptors_are_wrong(monkeypatch):
    launch, tuning = gemm_launches.launch, Tuner(lambda run: 1.0)
    monkeypatch.setattr(
        gemm_launches, "launch", lambda plan, *rest: "tma" in plan.kernel.__name__ or launch(plan, *rest)
    )
    x, weight = (torch.randn(shape, dtype=torch.float16).movedim(-1, 1) for shape in ((1, 6, 6, 16), (16, 2, 2, 16)))

    def as_large(problem):
        return tuning(problem._replace(arithmetic=problem.arithmetic._replace(as_large=True)))

    with (
        tritonops.interpret("sm_90") as launches,
        planning_by(as_large),
        pytest.warns(UserWarning, match="descriptors"),
    ):
        y = tritonops.conv(x, weight)
    assert launches[-1].name == "conv_implicit_gemm_pointers"
    torch.testing.assert_close(y.double(), F.conv2d(x.double(), weight.double()), atol=2e-2, rtol=1e-3)


def test_no_side_effect_is_repeated():
    def step(context):
        torch.manual_seed(1)
        layers = torch.nn.ModuleList([tritonops.nn.ConvNormAct(32, 8, 3, padding=1)]).half()
        x = torch.randn(2, 32, 16, 16, dtype=torch.float16, requires_grad=True)
        with tritonops.interpret("sm_90"), context:
            layers[0](x).square().sum().backward()
        return [*layers.buffers(), x.grad, *(weight.grad for weight in layers.parameters()), torch.rand(3)]

    untuned, tuning = step(contextlib.nullcontext()), Tuner(lambda run: [run(), 1.0][1])
    torch.testing.assert_close(step(planning_by(tuning)), untuned, rtol=0, atol=0)
    assert tuning.results


def test_nothing_is_timed_during_graph_capture_or_without_a_gpu(cache):
    with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True):
        assert matmul(tuning=favouring((128, 128))) == (64, 64)
    with tritonops.tune():
        assert matmul() == (64, 64)
    assert not cache.exists()


def test_running_out_of_memory_leaves_the_problem_untuned(cache):
    with pytest.warns(UserWarning, match="untuned"):
        assert matmul(tuning=Tuner(mock.Mock(side_effect=torch.OutOfMemoryError))) == (64, 64)
    assert not cache.exists()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00",
        b'{"format": 1, "winn',
        b"[]",
        b'{"format": 2}',
        b'{"format": 1, "winners": {"a": {"tile": 3}}}',
    ],
)
def test_a_damaged_file_is_ignored_and_replaced(cache, content):
    cache.parent.mkdir()
    cache.write_bytes(content)
    with pytest.warns(UserWarning, match="damaged"):
        assert matmul(tuning=favouring((128, 64))) == (128, 64)
    as_a_new_process()
    assert matmul() == (128, 64)


def test_an_entry_that_names_no_candidate_is_harmless(cache):
    matmul(tuning=favouring((128, 64)))
    cache.write_text(cache.read_text().replace("[128, 64,", "[7, 64,"))
    as_a_new_process()
    assert matmul() == (64, 64)


def test_a_cache_that_cannot_be_written_serves_this_process(cache):
    cache.parent.write_text("a file, where the folder should be")
    with pytest.warns(UserWarning, match="only for this process"):
        matmul(tuning=favouring((128, 64)))
    assert matmul() == (128, 64)


def test_a_shipped_table_applies_until_the_user_has_an_entry(cache, tmp_path, monkeypatch):
    matmul(tuning=favouring((128, 64)))
    monkeypatch.setattr(tuning_cache, "SHIPPED", tmp_path)
    shipped = cache.rename(tmp_path / cache.name)
    as_a_new_process()
    assert matmul() == (128, 64)
    cache.write_text(shipped.read_text().replace("[128, 64, 32, 4,", "[128, 128, 32, 8,"))
    as_a_new_process()
    assert matmul() == (128, 128)


def test_processes_that_write_at_once_lose_nothing(cache):
    def write(name):
        for count in range(15):
            tuning_cache.keep(H100, f"{name} {count}", Winner((64, 64, 64, 4, 1), None, 1))

    writers = [multiprocessing.get_context("fork").Process(target=write, args=(name,)) for name in "abc"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len(json.loads(cache.read_text())["winners"]) == 45


def test_of_two_processes_that_tune_one_class_the_second_takes_the_choice_of_the_first(cache):
    first, second = (Winner((rows, 64, 64, 4, 1), None, 1) for rows in (64, 128))
    tuning_cache.winners(H100)  # This process has read the file before the other writes it.
    other = multiprocessing.get_context("fork").Process(target=tuning_cache.keep, args=(H100, "a class", first))
    other.start()
    other.join()
    tuning_cache.keep(H100, "a class", second, replaces=False)
    assert tuning_cache.winners(H100) == {"a class": first}


def problems_of(call):
    problems = []
    with tritonops.dry_run("sm_90", compile=False), planning_by(lambda each: problems.append(each) or each.plan()):
        call()
    return problems


def test_a_persistent_plan_competes_with_the_plain_one_and_either_can_be_kept():
    x, weight = (torch.empty(shape).half().movedim(-1, 1) for shape in ((16, 128, 128, 64), (64, 3, 3, 64)))
    (problem,) = problems_of(lambda: tritonops.conv2d(x, weight, padding=1))
    entries = {entry.schedule: entry for entry in tuner.tuning_candidates(problem) if entry.box}
    assert set(entries) == {"", "persistent"}
    for schedule, entry in entries.items():
        tuning_cache.keep(H100, problem.size_class, entry)
        as_a_new_process()
        with tritonops.dry_run("sm_90", compile=False) as launches:
            tritonops.conv2d(x, weight, padding=1)
        assert launches[0]._plan.arguments["PERSISTENT"] == bool(schedule)


def test_a_long_activation_is_timed_on_the_kernels_that_it_can_get():
    x, weight = torch.empty(200_000, 96).half(), torch.empty(384, 96).half()
    plain, gelu = problems_of(lambda: [tritonops.linear(x, weight, activation=name) for name in (None, "gelu")])
    assert plain.size_class != gelu.size_class
    assert tuner.tuning_candidates(gelu)[0].schedule == "streaming"


def test_the_candidates_for_a_long_activation_run():
    x, weight, tuning = torch.randn(256, 64).half(), torch.randn(256, 64).half(), Tuner(lambda run: 1.0)
    with tritonops.interpret("sm_90"), planning_by(tuning):
        y = tritonops.linear(x, weight, activation="mish")
    assert len(tuning.results[0].times) > 1 and not tuning.results[0].rejected
    torch.testing.assert_close(y.double(), F.mish(x.double() @ weight.double().T), rtol=2e-3, atol=2e-3)
