# Every target but `gpu` and `gpu-full` sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST := $(VENV)-oldest
PYTEST := -m pytest --quiet --numprocesses auto --maxprocesses 8

.PHONY: demo test test-slow test-oldest test-exhaustive lint docs gates gpu gpu-full

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test,lint,docs]'
	touch $@

$(VENV)/.models: $(READY)
	$(BIN)/pip install --quiet --editable '.[models]'
	touch $@

$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --no-compile --editable '.[test]' torch==2.11.0 onnx==1.23.0 onnx-ir==1.0.0
	touch $@

$(OLDEST)/triton-3.7.1: $(OLDEST)/.ready
	$(OLDEST)/bin/pip install --quiet --no-compile --no-deps --upgrade --target $@ triton==3.7.1
	touch $@

demo: $(READY)
	$(BIN)/python -m tritonops demo

test: $(READY)
	$(BIN)/python $(PYTEST)

test-slow: $(VENV)/.models
	$(BIN)/python $(PYTEST) -m 'slow and not exhaustive'

test-exhaustive: $(VENV)/.models
	$(BIN)/python $(PYTEST) -m exhaustive

test-oldest: $(OLDEST)/triton-3.7.1
	$(OLDEST)/bin/python $(PYTEST) tests/kernels tests/runtime tests/offline tests/test_torch.py tests/autograd/test_operator.py tests/autograd/test_blocks.py tests/cli/test_demo.py
	$(OLDEST)/bin/python -m benchmarks.gates resnet50
	PYTHONPATH=$< $(OLDEST)/bin/python -m benchmarks.gates resnet50

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

gates: $(READY)
	$(BIN)/python -m benchmarks.gates --full
	$(BIN)/python -m benchmarks.gates --networks --full

# These two install nothing, so that they run offline with the machine's own Python. They write to $OUT, or results/.
GPU_OPTIONS = $(STAGES) $(if $(LIMIT),--seconds $(LIMIT)) $(if $(REHEARSE),--rehearse)

gpu:
	$(PYTHON) -m benchmarks.gpu $(GPU_OPTIONS)

gpu-full:
	$(PYTHON) -m benchmarks.gpu --full $(GPU_OPTIONS)
