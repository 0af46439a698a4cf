# Each command installs what it needs into .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
# A file's tests share compiled programs, so each file stays with one worker.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-all lint docs bench accelerator peers
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/has-test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow

test-all: export REQUIRE_PEERS = 1
test-all: peers test test-slow

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Python runs it as a module so that it can import from docs/. A broken link is an error.
docs: $(VENV)/has-docs
	$(BIN)/python -m zensical build --strict --clean

bench: peers $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ONLY)

# For a GPU or a TPU. JAX_BUILD is JAX's name for its build, such as cuda13 or tpu.
JAX_BUILD ?= cuda13
accelerator: export XLA_PYTHON_CLIENT_PREALLOCATE = false
accelerator: $(VENV)/has-test
	$(INSTALL) "jax[$(JAX_BUILD)]"
	$(BIN)/python -m pytest -q -m "not slow" tests/random tests/noise tests/core/test_*init.py \
		tests/core/test_destinations.py tests/layers/test_attention.py tests/interop/test_fast_init*.py
	$(BIN)/python -m benchmarks.accelerator

peers: $(VENV)/has-peers
	$(INSTALL) --no-deps --group keras

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
