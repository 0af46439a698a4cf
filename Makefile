# Each command installs what it needs into .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A file's tests share compiled programs, so each file stays with one worker.
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all lint bench
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/has-test
	$(PYTEST) -m "not slow"

test-all: $(VENV)/has-test
	$(PYTEST)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
