"""Writing a tuned module back."""

import copy
import os
import pickle
import shutil

import onnx
import pytest
import torch

from tests.onnx_import.support import assert_same, floats, load, parse, run, run_onnxruntime, small_network, train_step
from tritonops import onnx_import
from tritonops.onnx_import import saving

X = floats(4, 3, 6, 6)


def without_values(model):
    for initializer in model.graph.initializer:
        initializer.ClearField("raw_data")
    return model


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_only_the_values_change(tmp_path, duplicate):
    model = small_network()
    model.doc_string = "A small network"
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(500), "unused"))
    module = train_step(duplicate(load(model)), X)
    onnx_import.save(module, tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert_same(run_onnxruntime(saved, X), run(module, X))
    changed = {
        new.name for old, new in zip(model.graph.initializer, saved.graph.initializer, strict=True) if old != new
    }
    assert changed == set(module.state_dict())
    assert without_values(saved) == without_values(model)


def test_weights_go_back_into_constants_subgraphs_and_functions(tmp_path):
    model = parse(
        """(float[2] x, bool c) => (float[2] y) {
            k = Constant <value = float[2] {2.0, 3.0}> ()  a = Mul (x, k)  b = local.Shift (a)
            y = If (c) <then_branch = t () => (float[2] p) <float[2] inner = {4.0, 5.0}> { p = Mul (b, inner) },
                        else_branch = e () => (float[2] q) { q = Neg (b) }>
        }
        <domain: "local", opset_import: ["" : 18]>
        Shift (p) => (q) { s = Constant <value = float[2] {6.0, 7.0}> ()  q = Add (p, s) }"""
    )
    module = train_step(load(model), floats(2), True, rate=1e-3)
    assert all(parameter.grad.all() for parameter in module.parameters()) and len(module.state_dict()) == 3
    onnx_import.save(module, tmp_path / "tuned.onnx")
    assert_same(run_onnxruntime(tmp_path / "tuned.onnx", floats(2), True), run(module, floats(2), True))


def test_a_converted_module_is_saved_in_the_files_types(tmp_path):
    module = load(small_network(), dtype=torch.bfloat16)
    onnx_import.save(module, tmp_path / "tuned.onnx")
    assert_same(run_onnxruntime(tmp_path / "tuned.onnx", X), run(module.float(), X))


def test_a_model_too_large_for_one_file_never_touches_the_sources_data(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_PROTOBUF_LIMIT", 1000)
    onnx.save(
        small_network(), tmp_path / "a.onnx", save_as_external_data=True, location="b.onnx.data", size_threshold=100
    )
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    module = train_step(load(tmp_path / "a.onnx"), X)
    onnx_import.save(module, tmp_path / "b.onnx")
    assert {path: path.read_bytes() for path in before} == before
    assert sorted(os.listdir(tmp_path)) == ["a.onnx", "b.onnx", "b.onnx.1.data", "b.onnx.data"]
    assert_same(run_onnxruntime(tmp_path / "b.onnx", X), run(module, X))
    assert_same(run(tmp_path / "b.onnx", X), run(module, X))


@pytest.mark.parametrize("limit", [1000, 2**30])
def test_a_failed_write_leaves_the_folder_as_it_was(tmp_path, monkeypatch, limit):
    def full_disk(*paths):
        raise OSError("no space left")

    onnx.save(small_network(), tmp_path / "model.onnx")
    module = train_step(load(tmp_path / "model.onnx"), X)
    monkeypatch.setattr(saving, "_PROTOBUF_LIMIT", limit)
    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(OSError, match="no space"):
        onnx_import.save(module, tmp_path / "model.onnx")
    assert os.listdir(tmp_path) == ["model.onnx"]
    assert onnx.load(tmp_path / "model.onnx") == small_network()


def test_saving_over_a_link_leaves_its_target(tmp_path):
    onnx.save(small_network(), tmp_path / "blob")
    (tmp_path / "model.onnx").symlink_to("blob")
    module = train_step(load(tmp_path / "model.onnx"), X)
    onnx_import.save(module, tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "blob") == small_network()
    assert_same(run(tmp_path / "model.onnx", X), run(module, X))


def test_a_bias_that_does_not_fit_its_weight_is_refused(tmp_path):
    module = load(small_network())
    module.fc.bias = torch.nn.Parameter(torch.zeros(7))
    with pytest.raises(onnx_import.OnnxError, match=r"its bias has 7 channels, but its weight 'fc\.weight' is for 5"):
        onnx_import.save(module, tmp_path / "model.onnx")
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_model_over_two_gigabytes(tmp_path):
    rows = 2**19 + 2**10
    model = parse("(int64[2] i) => (float[2, 1024] y) { y = Gather (table, i) }")
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 1024], data_location=1)
    table.external_data.add(key="location", value="table.bin")
    (tmp_path / "large.onnx").write_bytes(model.SerializeToString())
    with open(tmp_path / "table.bin", "wb") as file:
        file.truncate(rows * 4096)
    module = load(tmp_path / "large.onnx")
    module.table.data[-1] = 3
    onnx_import.save(module, tmp_path / "tuned.onnx")
    (result,) = run_onnxruntime(tmp_path / "tuned.onnx", [0, rows - 1])
    assert result.mean(1).tolist() == [0, 3]
    (tmp_path / "tuned.onnx.data").unlink()


@pytest.fixture
def large(monkeypatch):
    """A module that is saved as if it were over 2 GB."""
    monkeypatch.setattr(saving, "_PROTOBUF_LIMIT", 1000)
    return load(small_network())


@pytest.mark.parametrize("is_renamed", [False, True])
def test_an_interrupt_at_the_rename_leaves_one_whole_model(large, is_renamed, tmp_path, monkeypatch):
    def interrupted(*paths, replace=os.replace):
        if is_renamed:
            replace(*paths)
        raise KeyboardInterrupt

    onnx_import.save(large, tmp_path / "m.onnx")
    expected = run(large, X), run(train_step(large, X), X)
    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        onnx_import.save(large, tmp_path / "m.onnx")
    assert_same(run_onnxruntime(tmp_path / "m.onnx", X), expected[is_renamed])
    assert len(os.listdir(tmp_path)) == 2


def test_each_save_removes_the_last_ones_data_unless_a_backup_needs_it(large, tmp_path, monkeypatch):
    path, first = tmp_path / "m.onnx", run(large, X)
    onnx_import.save(large, path)
    shutil.copy(path, tmp_path / "backup")
    for _ in range(4):
        onnx_import.save(train_step(large, X), path)
        assert len(os.listdir(tmp_path)) == 4
    assert_same(run_onnxruntime(tmp_path / "backup", X), first)
    monkeypatch.undo()
    onnx_import.save(large, path)
    assert sorted(os.listdir(tmp_path)) == ["backup", "m.onnx", "m.onnx.data"]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_data_file_gets_the_models_permissions(large, mode, tmp_path):
    (path := tmp_path / "m.onnx").touch()
    path.chmod(mode)
    onnx_import.save(large, path)
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [mode, mode]


def test_a_private_model_stays_private_behind_a_link_and_without_its_data_file(large, tmp_path, monkeypatch):
    (tmp_path / "blob").touch(0o600)
    (path := tmp_path / "m.onnx").symlink_to("blob")
    onnx_import.save(large, path)
    assert [each.lstat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 3
    path.chmod(0o644)
    monkeypatch.undo()
    onnx_import.save(large, path)
    assert [each.lstat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 2


def test_a_pipe_or_a_folder_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, message in ((tmp_path / "pipe", "pipe or a device"), (tmp_path, "directory")):
        with pytest.raises(OSError, match=message):
            onnx_import.save(load(small_network()), path)
    assert [each.is_fifo() for each in tmp_path.iterdir()] == [True]
