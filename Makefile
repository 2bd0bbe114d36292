# Every target but `gpu` and `gpu-full` sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-slow lint gates gpu gpu-full

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@

demo: $(READY)
	$(BIN)/python -m tritonops demo

test: $(READY)
	$(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 8

test-slow: $(READY)
	$(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 8 -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gates: $(READY)
	$(BIN)/python -m benchmarks.gates --full

# These two install nothing, so that they run offline with the machine's own Python. They write to $OUT, or results/.
gpu:
	$(PYTHON) -m benchmarks.gpu

gpu-full:
	$(PYTHON) -m benchmarks.gpu --full $(if $(LIMIT),--seconds $(LIMIT))
