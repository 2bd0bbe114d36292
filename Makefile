# Every target but `gpu` sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-slow lint gates gpu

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

# Installs nothing, so that it runs offline with the machine's own Python. The times are taken even if a test fails.
gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu: PyTorch sees no GPU')"
	timeout 270 $(PYTHON) -m pytest --quiet --numprocesses auto --maxprocesses 12 tests/kernels tests/autograd tests/codegen; \
	tests=$$?; \
	timeout 200 $(PYTHON) -m benchmarks.cudnn --out $${OUT:-results}/cudnn.jsonl && exit $$tests
