"""What users stored with version 0.1.0 opens whole, and what they wrote against it still binds."""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import onnxruntime
import pytest
import torch

import tritonops
from tests.harness import DEVICE, assert_close, on_kernels
from tests.released import programs, write_tuning
from tritonops import onnx_import
from tritonops.cli import main
from tritonops.kernels.gemm import tuner
from tritonops.runtime import tuning_cache
from tritonops.runtime.targets import TARGETS

FILES = Path(__file__).with_name("files")
MODELS = ["optimized", "optimized_training", "optimized_inside", "imported", "imported_training", "imported_unfused"]


def stored(name):
    return torch.load(FILES / f"{name}.pt", weights_only=False)


def assert_right(module, case, must_launch=True):
    x = case["x"].to(DEVICE).requires_grad_()
    with on_kernels(target=None, sanitize=False, must_launch=must_launch):
        y = module.to(DEVICE)(x)
        (dx,) = torch.autograd.grad(y, x, 2 * y.detach())
    assert_close(y, case["y"])
    torch.testing.assert_close(dx.cpu().double(), case["dx"], rtol=0, atol=1e-4 * max(case["dx"].abs().max(), 1))


def test_every_layer():
    layers = stored("layers")
    assert len(layers) == 55
    for name, case in layers.items():
        assert type(case["module"]) is getattr(tritonops.nn, name)
        assert_right(case["module"], case, must_launch=name != "Dropout")


@pytest.mark.parametrize("name", [*MODELS, "holder", "families"])
def test_a_pickled_model(name):
    case = stored(name)
    torch.testing.assert_close(case["module"].state_dict(), case["state"], rtol=0, atol=0)
    frozen = [key for key, weight in case["module"].named_parameters() if not weight.requires_grad]
    assert not frozen and ("fc.bias" in dict(case["module"].named_buffers())) == (name == "imported_unfused")
    assert_right(case["module"], case)


@pytest.mark.parametrize(
    "name, build",
    [
        ("optimized", lambda: tritonops.optimize(programs.Residual())),
        ("imported", lambda: onnx_import.load(FILES / "untrained.onnx", dynamic_batch=True)),
        ("families", programs.Families),
    ],
)
def test_a_checkpoint(name, build):
    case, module = stored(name), build().eval()
    module.load_state_dict(case["state"])
    assert_right(module, case)


def test_a_saved_onnx_file_loads_and_a_pickled_module_saves_the_same(tmp_path):
    case = stored("imported")
    onnx_import.save(case["module"], tmp_path / "again.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "again.onnx").run(None, {"x": case["x"][:1].numpy()})
    assert_close(torch.from_numpy(y), case["y"][:1])
    assert_right(onnx_import.load(FILES / "saved.onnx", dynamic_batch=True), case)


@pytest.mark.skipif(torch.__version__ < "2.14" or DEVICE == "cuda", reason="written by torch 2.14, for a CPU")
@pytest.mark.parametrize("name", ["optimized", "optimized_training", "imported", "families"])
def test_an_exported_program(name):
    assert_right(torch.export.load(FILES / f"{name}.pt2").module(), stored(name))


def test_every_op_takes_the_calls_that_it_took():
    for line in (FILES / "schemas.txt").read_text().splitlines():
        released = torch._C.parse_schema(line)
        if released.name.endswith(
            ("_backward", "_sums")
        ):  # only a backward calls these, so no saved program names them
            continue
        op = getattr(torch.ops.tritonops, released.name.removeprefix("tritonops::")).default
        assert op._schema.is_backward_compatible_with(released), f"{released} is now {op._schema}"


def test_a_pickle_of_any_public_name_finds_it():
    assert not [name for name, value in stored("names").items() if value is not pkgutil.resolve_name(name)]


def test_every_public_function_and_class_takes_the_calls_that_it_took():
    for name, released in json.loads((FILES / "signatures.json").read_text()).items():
        now = inspect.signature(public := pkgutil.resolve_name(name)).parameters
        if inspect.isclass(public) and getattr(public.__init__, "__module__", "").startswith("torch."):
            # An inherited constructor has only the keywords of the installed PyTorch.
            released = [each for each in released if each[1] != "KEYWORD_ONLY" or each[0] in now]
        described = [[each.name, each.kind.name, repr(each.default)] for each in now.values()]
        by_position = [each for each in released if "POSITIONAL" in each[1]]
        assert described[: len(by_position)] == by_position and all(each in described for each in released), name
        added = now.keys() - {each[0] for each in released}
        assert all(now[key].default is not inspect.Parameter.empty or "VAR" in now[key].kind.name for key in added), (
            name
        )


def test_a_tuning_cache_is_honoured(tmp_path, monkeypatch, request):
    def tiles():
        tuning_cache._table.cache_clear()
        tuner.forget_plans()
        with tritonops.dry_run("sm_90", compile=False) as launches:
            programs.tuned_work()
        plans = [launch._plan for launch in launches if launch._plan.issued_flops]
        return [[plan.arguments["BLOCK_M"], plan.arguments["BLOCK_N"]] for plan in plans]

    request.addfinalizer(tuner.forget_plans)
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path))
    untuned, tuned = tiles(), json.loads((FILES / "tuned_tiles.json").read_text())
    shutil.copy(FILES / "tuning.json", tmp_path / f"sm_90-triton-{tuning_cache.TRITON_VERSION}-v1.json")
    assert tiles() == tuned != untuned


@pytest.mark.parametrize("name", ["not_timed", "rehearsal"])
@pytest.mark.parametrize("files", [1, 2])
def test_benchmark_results_are_shown_and_compared(name, files, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["report", *[str(FILES / f"{name}.json")] * files])
    output = capsys.readouterr().out
    assert stop.value.code == 0 and all(which in output for which in ("fprop", "dgrad", "wgrad"))


@pytest.mark.parametrize("commit", ["54e47a7", "95d5b62"])
def test_a_later_tuning_cache_serves_each_call_and_survives_a_race(commit, tmp_path, monkeypatch, request):
    request.addfinalizer(tuner.forget_plans)
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path))
    path = tuning_cache.path_for(TARGETS["sm_90"])
    shutil.copy(FILES / commit / "tuning.json", path)
    tuning_cache.keep(TARGETS["sm_90"], "a race", tuning_cache.Race("cuDNN", 2.0, 1.0))
    served = set()
    noting = tuner.planning_by(lambda each: served.add(each.size_class) or tuner.plan_as_tuned(each))
    with noting, tritonops.dry_run("sm_90", compile=False):
        write_tuning.work()
    assert (
        json.loads(path.read_text())["winners"] == json.loads((FILES / commit / "tuning.json").read_text())["winners"]
    )
    assert served == tuning_cache.winners(TARGETS["sm_90"]).keys()


@pytest.mark.parametrize("name", ["not_timed", "rehearsal"])
def test_the_results_of_a_model_by_layer_are_shown(name, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["report", str(FILES / f"95d5b62/{name}.json")])
    output = capsys.readouterr().out
    assert stop.value.code == 0 and "layers, fp32" in output and "whole model, fp32" in output


IMPORTED = [(commit, name) for commit in ("f4c118b", "54e47a7") for name in ("merged", "folded", "half", "buffers")]
IMPORTED += [(commit, name) for commit in ("f4c118b", "54e47a7") for name in ("biases", "quantized")]
IMPORTED += [("54e47a7", "new_biases"), ("54e47a7", "new_folded")]


def assert_same_results(module, case):
    inputs = [x.to(DEVICE) for x in case["inputs"]]
    with on_kernels(target=None, sanitize=False, must_launch=not case.get("replaced")):
        y = module.to(DEVICE).eval()(*inputs)
    assert y.dtype == case["y"].dtype
    assert_close(y, case["y"].double())


@pytest.mark.parametrize("commit, name", [*IMPORTED, ("54e47a7", "unnamed_batch")])
def test_a_pickle_keeps_the_tensors_and_layers_that_its_file_had_then(commit, name, tmp_path):
    case = stored(f"{commit}/imported")[name]
    torch.testing.assert_close(case["module"].state_dict(), case["state"], rtol=0, atol=0)
    assert_same_results(case["module"], case)
    if not case["options"]:
        onnx_import.save(case["module"], tmp_path / "again.onnx")
        assert_same_results(onnx_import.load(tmp_path / "again.onnx"), case)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("commit, name", IMPORTED)
def test_a_checkpoint_from_before_the_keys_and_dtypes_changed(commit, name, assign):
    case = stored(f"{commit}/imported")[name]
    module = onnx_import.load(case["file"], **case["options"])
    for key, channels in case["replaced"].items():
        module.set_submodule(key, torch.nn.Conv2d(4, channels, 1))
    module.load_state_dict(case["state"], assign=assign)
    assert_same_results(module, case)
    module.load_state_dict(case["module"].state_dict())  # from the pickle, which keeps its old keys
    assert_same_results(module, case)


def test_an_optimized_model_of_the_second_release():
    case, fresh = stored("54e47a7/optimized"), tritonops.optimize(programs.Residual())
    fresh.load_state_dict(case["state"])
    for module in (case["module"], fresh):
        assert_same_results(module, {"inputs": [case["x"]], "y": case["y"]})


@pytest.mark.skipif(torch.__version__ < "2.14" or DEVICE == "cuda", reason="written by torch 2.14, for a CPU")
def test_the_exported_programs_of_the_second_release():
    optimized, merged = stored("54e47a7/optimized"), stored("54e47a7/imported")["merged"]
    for name, x, y in (("optimized", optimized["x"], optimized["y"]), ("merged", *merged["inputs"], merged["y"])):
        with on_kernels(target=None, sanitize=False):
            assert_close(torch.export.load(FILES / f"54e47a7/{name}.pt2").module()(x), y.double())
