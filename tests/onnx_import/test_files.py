"""Files as people have them, and files that are not what they seem."""

import io
import os
import pickle

import onnx
import pytest
import torch

from tests.onnx_import.support import assert_same, floats, load, parse, run, run_onnxruntime, small_network
from tritonops import onnx_import

X = floats(2, 3, 6, 6)


def assert_is_small_network(source):
    assert_same(run(load(source), X), run_onnxruntime(small_network(), X))


def with_data_file(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    onnx.save(
        small_network(), folder / "model.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for initializer in model.graph.initializer:
        initializer.external_data[0].value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_every_kind_of_source(tmp_path):
    path, model = tmp_path / "modèle à moi.onnx", small_network()
    onnx.save(model, path)
    with open(path, "rb") as file:
        for source in (path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes()), file, model):
            assert_is_small_network(source)
    assert model == small_network()


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
def test_text_formats(tmp_path, suffix):
    onnx_import.save(load(small_network()), tmp_path / f"model{suffix}")
    assert (tmp_path / f"model{suffix}").read_bytes().isascii()
    assert_is_small_network(tmp_path / f"model{suffix}")


def test_a_data_file_after_the_folder_was_moved(tmp_path, monkeypatch):
    with_data_file(tmp_path / "old").parent.rename(tmp_path / "new")
    assert_is_small_network(tmp_path / "new/model.onnx")
    monkeypatch.chdir(tmp_path / "new")
    assert_is_small_network("model.onnx")


def test_both_files_as_links_in_a_cache(tmp_path):
    with_data_file(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("model.onnx", "1a2b"), ("weights.bin", "3c4d")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert_is_small_network(tmp_path / "snapshot/model.onnx")


def initializers_as_inputs(model):
    graph = model.graph
    graph.input.extend(onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer)


def nodes_out_of_order(model):
    model.graph.node.reverse()


def no_shapes(model):
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.ClearField("shape")


def no_types(model):
    for port in (*model.graph.input, *model.graph.output):
        port.ClearField("type")


def domain_spelt_out(model):
    for item in (model.opset_import[0], *model.graph.node):
        item.domain = "ai.onnx"


@pytest.mark.parametrize("change", [initializers_as_inputs, nodes_out_of_order, no_shapes, no_types, domain_spelt_out])
def test_the_same_graph_written_otherwise(change):
    model = small_network()
    change(model)
    assert_is_small_network(model)


def checkpoint():
    file = io.BytesIO()
    torch.save({"weight": torch.ones(2)}, file)
    return file.getvalue()


NOT_MODELS = [
    (b"", "is empty"),
    (small_network().SerializeToString()[:-900], "truncated"),
    (small_network().SerializeToString()[:2], "truncated"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
    (b"\n<!DOCTYPE html><html></html>", "HTML"),
    (checkpoint(), "PyTorch checkpoint"),
    (pickle.dumps({"weight": 1}, 2), "pickle"),
]


@pytest.mark.parametrize(("content", "message"), NOT_MODELS, ids=lambda value: value if isinstance(value, str) else "")
def test_what_is_not_a_model_is_named(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(onnx_import.OnnxError, match=message):
        load(tmp_path / "model.onnx")


def test_a_missing_or_truncated_data_file(tmp_path):
    path = with_data_file(tmp_path)
    with pytest.raises(onnx_import.OnnxError, match="load the model by its path"):
        load(path.read_bytes())
    os.truncate(tmp_path / "weights.bin", 500)
    with pytest.raises(onnx_import.OnnxError, match=r"'weights.bin' .* is truncated"):
        load(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(onnx_import.OnnxError, match=r"'weights.bin' .* is missing"):
        load(path)


@pytest.mark.parametrize("location", ["../elsewhere/weights.bin", "{}/elsewhere/weights.bin", "link.bin"])
def test_a_data_file_outside_the_folder(tmp_path, location):
    with_data_file(tmp_path / "elsewhere")
    path = with_data_file(tmp_path / "here", location.format(tmp_path))
    (tmp_path / "here/link.bin").symlink_to("../elsewhere/weights.bin")
    with pytest.raises(onnx_import.OnnxError, match="outside the model's folder"):
        load(path)


@pytest.mark.parametrize("dims", [[5, 145], [5, 143], [10**6, 10**6], [2], [-1, 144]])
def test_a_tensor_whose_declared_size_is_not_its_datas(dims):
    model = small_network()
    next(t for t in model.graph.initializer if t.name == "fc.weight").dims[:] = dims
    with pytest.raises(onnx_import.OnnxError, match=r"tensor 'fc.weight' declares"):
        load(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a = Add (x, y)  y = Neg (a)", "cycle"),
        ("y = Add (x, ghost)", "'ghost', which nothing produces"),
        ("z = Neg (x)", "nothing produces 'y'"),
        ("y = Neg (x)  y = Relu (x)", "malformed"),
        ("y = Shape (x)", "'y' is declared as float32, but computed as int64"),
    ],
)
def test_a_malformed_or_boundless_graph(nodes, message):
    with pytest.raises(onnx_import.OnnxError, match=message):
        load(parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))
