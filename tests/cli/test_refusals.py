"""Files that are not what they seem get one message, on every command that reads a model."""

import os
import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.onnx_import.support import parse, small_network
from tests.onnx_import.test_files import NOT_MODELS, with_data_file


def _with_data_at(location):
    return lambda: with_data_file(Path("made"), location).read_bytes()


def _missized():
    model = small_network()
    model.graph.initializer[0].dims[0] += 1
    return model.SerializeToString()


def _graph(nodes, opset=18):
    return lambda: parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}", opset).SerializeToString()


FILES = [
    *[(lambda content=content: content, message) for content, message in NOT_MODELS],
    (_with_data_at("weights.bin"), "is missing"),
    (_with_data_at("../weights.bin"), "outside the model's folder"),
    (_missized, "declares"),
    (_graph("a = Add (x, y)  y = Neg (a)"), "cycle"),
    (_graph("y = Add (x, ghost)"), "nothing produces"),
    (_graph("y = Neg (x)", onnx.defs.onnx_opset_version() + 50), "opset"),
]


@pytest.mark.parametrize("command", ["run", "inspect"])
@pytest.mark.parametrize(("content", "message"), FILES, ids=[message for _, message in FILES])
def test_a_bad_model_is_refused_with_its_cause(tritonops_command, command, content, message):
    Path("bad.onnx").write_bytes(content())
    result = tritonops_command(f"{command} bad.onnx")
    assert result.code == 1 and result.err.startswith("error: ") and message in " ".join(result.err.split())


class _MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "pickle.npy"])
def test_an_array_is_never_unpickled(tritonops_command, name):
    objects = np.array([_MakesAFolder()])
    np.save("objects.npy", objects)
    np.savez("objects.npz", x=objects)
    Path("pickle.npy").write_bytes(pickle.dumps(objects))
    assert tritonops_command(f"run model.onnx -i {name}").code == 1
    assert not Path("unpickled").exists()
