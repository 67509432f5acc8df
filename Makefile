PYTHON ?= python3
BACKEND ?= horovod
VENV ?= .venv
WORKERS ?= 3
EXTRAS ?= dev
BIN = $(VENV)/bin

.PHONY: setup train test test-cluster test-gpu lint bench

setup: $(VENV)/.installed
	$(BIN)/python -m neurst_like install horovod byteps

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

train: setup
	$(BIN)/python -m trainer --backend=$(BACKEND) --gin_file=configs/digits.gin --replicas=2

test: setup
	$(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=loadgroup $(TESTS)

test-cluster: setup
	$(BIN)/python -m pytest -m cluster $(TESTS)

test-gpu: setup
	$(BIN)/python -m pytest -m gpu tests/gpu

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.speed
