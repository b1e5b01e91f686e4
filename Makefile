PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint generated

demo: $(VENV)/installed
	$(BIN)/fedchi2 demo

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

# One at a time, since real nodes time out on a busy machine.
test-slow: $(VENV)/installed
	$(BIN)/pytest -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=. $(BIN)/lint-imports

generated: $(VENV)/installed
	$(BIN)/python scripts/generate.py

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
