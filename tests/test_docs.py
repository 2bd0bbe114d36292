"""Every snippet of the manual runs, and every link leads somewhere."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.harness import DEVICE
from tests.onnx_import.support import floats, parse
from tritonops.cli import main
from tritonops.onnx_import import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if snippets(page, language)], ids=lambda page: page.name
    )


@pytest.fixture
def _files_of_a_reader(tmp_path, monkeypatch):
    """Small stand-ins for the files that the manual names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_HANDLERS", dict(registry._HANDLERS))
    monkeypatch.setenv("TRITONOPS_CACHE_DIR", str(tmp_path / "cache"))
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


@pages_with("python")
@pytest.mark.usefixtures("_files_of_a_reader")
def test_the_python_snippets_run_one_after_another(page):
    Path("page.py").write_text("\n".join(snippets(page, "python")))
    runpy.run_path("page.py")


@pytest.mark.slow
@pages_with("sh")
@pytest.mark.usefixtures("_files_of_a_reader")
def test_the_commands_run_one_after_another(page, capsys):
    for program, *words in (shlex.split(line, comments=True) for line in "".join(snippets(page, "sh")).splitlines()):
        if program == "make":  # CI itself runs these
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
            continue
        assert program == "tritonops"
        if words[0] == "report":
            Path("results").mkdir(exist_ok=True)
            for name in ("results/benchmarks.json", "new.json", "old.json"):
                shutil.copy("resnet18.json", name)
        with pytest.raises(SystemExit) as stop:
            main(words + ["--jobs", "0"] * (words[0] == "bench"))
        error = capsys.readouterr().err
        if DEVICE == "cpu" and words[0] == "tune":
            assert stop.value.code == 1 and "GPU" in error
        else:
            assert not stop.value.code, (words, error)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:|\.\.\.)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (file or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
