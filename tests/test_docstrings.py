"""Every public name has a docstring and a place in the API reference, and the examples in the docstrings hold."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch

import tritonops
from tritonops import nn, onnx_import
from tritonops.autograd.fused import FusedFunction
from tritonops.bench.benchmarking import Benchmark
from tritonops.fusion.explaining import Explanation
from tritonops.onnx_import import registry

REFERENCE = Path(__file__).parents[1] / "docs" / "reference.rst"

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (tritonops, nn, onnx_import)
    for name in module.__all__
}
PUBLIC |= {f"{result.__module__}.{result.__name__}": result for result in (Benchmark, Explanation, FusedFunction)}
CLASSES = [name for name, value in PUBLIC.items() if inspect.isclass(value)]
FUNCTIONS = [name for name, value in PUBLIC.items() if callable(value) and name not in CLASSES]


def section(name, title):
    """The indented lines under a heading of a docstring, or "" if it has no such heading."""
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", inspect.cleandoc(PUBLIC[name].__doc__ or ""), re.MULTILINE)
    return found[1] if found else ""


@pytest.mark.parametrize("name", FUNCTIONS + CLASSES)
def test_the_docstring_is_its_own_and_begins_with_a_sentence(name):
    first, *rest = (PUBLIC[name].__doc__ or "").split("\n")  # unlike `inspect.getdoc`, this inherits nothing
    assert first.endswith(".") and not any(rest[:1])


@pytest.mark.parametrize("name", FUNCTIONS + [name for name in CLASSES if section(name, "Args")])
def test_args_names_each_parameter_once(name):
    entries = re.findall(r"^    (\S[^:]*): \S", section(name, "Args"), re.MULTILINE)
    named = [parameter.lstrip("*") for entry in entries for parameter in entry.split(", ")]
    assert sorted(named) == sorted(inspect.signature(PUBLIC[name]).parameters)


@pytest.mark.parametrize("name", FUNCTIONS + [name for name in CLASSES if section(name, "Example")])
def test_the_example_uses_it_and_gives_the_result_shown(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_HANDLERS", dict(registry._HANDLERS))
    parser, names = doctest.DocTestParser(), {"__name__": "__main__", "torch": torch, "tritonops": tritonops}
    examples = parser.get_examples(section(name, "Example"))
    assert any(re.search(rf"\.{name.rpartition('.')[2]}\b", example.source) for example in examples)
    assert any(example.want for example in examples)
    assert not any(example.options.get(doctest.SKIP) for example in examples)
    test = parser.get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    assert not doctest.DocTestRunner(verbose=False).run(test).failed


@pytest.mark.parametrize("left_out", ["", ".. autofunction:: cat\n"])
def test_the_reference_lists_each_public_name_once(left_out, monkeypatch):
    monkeypatch.syspath_prepend(REFERENCE.parents[1])  # which undoes conf.py's own change to the path
    listed, module, source = [], None, [REFERENCE.read_text().replace(left_out, "")]
    runpy.run_path(str(REFERENCE.with_name("conf.py")))["list_other_ops"](None, "reference", source)
    for directive, name in re.findall(r"^\.\. (module|auto\w+):: ([\w.]+)", source[0], re.MULTILINE):
        module = name if directive == "module" else module
        listed.append(name if name.startswith("tritonops") else f"{module}.{name}")
    assert sorted(listed) == sorted(["tritonops", "tritonops.onnx_import", *PUBLIC])
