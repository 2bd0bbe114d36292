from typing import NamedTuple

import onnx
import pytest

from tests.onnx_import.support import small_network
from tritonops.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def tritonops_command(tmp_path, monkeypatch, capsys):
    """Runs the command line in a folder that holds model.onnx. A traceback would fail the test."""
    monkeypatch.chdir(tmp_path)
    onnx.save(small_network(), "model.onnx")

    def command(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return Result(stop.value.code, *capsys.readouterr())

    return command
