"""Each public function has a docstring of its own, and the examples in them hold."""

import doctest

import torch

import tritonops

FUNCTIONS = [getattr(tritonops, name) for name in tritonops.__all__]
FUNCTIONS = [each for each in FUNCTIONS if getattr(each, "__module__", "").startswith("tritonops.autograd.")]


def test_docstrings():
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for function in FUNCTIONS:
        assert function.__doc__, function
        names = {"torch": torch, function.__name__: function}
        runner.run(parser.get_doctest(function.__doc__, names, function.__name__, None, None))
    assert runner.tries and not runner.failures
