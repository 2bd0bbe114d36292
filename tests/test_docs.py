"""Every code block of the manual runs, every output that it shows is real, and every link leads somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import triton

from tests.harness import DEVICE
from tests.onnx_import.support import floats, parse
from tests.standalone.support import build, build_mock
from tritonops.cli import main
from tritonops.onnx_import import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    """Their languages and contents. Sphinx's directives are no code."""
    found = re.findall(r"^```(.*?)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [block for block in found if not block[0].startswith("{")]


def write_files_of_a_reader():
    """Small stand-ins for the files that the manual names. The guides make their own."""
    classifier = """(float[1, 3, H, W] image) => (float[1, 8] logits) {
        c = Conv <strides = [2, 2]> (image, w)
        p = GlobalAveragePool (c)
        logits = Flatten (p)
    }"""
    onnx.save(parse(classifier, w=floats(8, 3, 3, 3)), "resnet18.onnx")
    encoder = "(int64[N] input_ids, int64[N] attention_mask) => (int64[N] y) { y = Mul (input_ids, attention_mask) }"
    onnx.save(parse(encoder), "encoder.onnx")
    for name, array in {"image": floats(3, 8, 8), "ids": np.arange(4), "mask": np.ones(4, np.int64)}.items():
        np.save(name, array)


def run_command(line, capsys):
    program, *words = shlex.split(line, comments=True)
    if program == "make" and words[0] == "-C":  # an emitted program, which gets the mock of the driver
        return build(Path(words[1]), build_mock(Path.cwd()))
    if "/" in program:
        return subprocess.run([program, *words], check=True, stdout=subprocess.DEVNULL)
    if program == "make":  # CI itself runs these
        assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        return
    assert program == "tritonops"
    with pytest.raises(SystemExit) as stop:
        main(words + ["--jobs", "0"] * (words[0] == "bench"))
    error = capsys.readouterr().err
    if DEVICE == "cpu" and words[0] == "tune":
        assert stop.value.code == 1 and "GPU" in error
    else:
        assert not stop.value.code, (words, error)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_as_one_script(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_HANDLERS", dict(registry._HANDLERS))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    if "dynamic_shapes" in page.read_text():  # `warm_up` would change the plans of whatever shares the cache
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
        monkeypatch.setattr(triton.knobs.cache, "manager_class", None)
    if page.parent.name != "guides":
        write_files_of_a_reader()
    names, printed = {"__name__": "__main__"}, ""
    for number, (language, code) in enumerate(blocks(page)):
        if language == "python":
            file = tmp_path / f"block_{number}.py"  # Triton reads a kernel's source from its file
            file.write_text(code)
            exec(compile(code, file, "exec"), names)
            printed = capsys.readouterr().out
        elif language == "sh":
            for line in code.splitlines():
                run_command(line, capsys)
        else:
            assert (language, code) == ("text", printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:|\.\.\.)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (file or page.name)
        assert path.is_file()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
