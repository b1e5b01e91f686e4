PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin
READERS := polars|pyreadstat|python-calamine
LOWEST := $(VENV)/lowest
DATASETS := $(VENV)/datasets

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-rates test-lowest test-datasets lint generated

demo: $(VENV)/installed
	$(BIN)/fedchi2 demo

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

# Tests in process go side by side. The rest go singly, since real nodes time out on a busy machine.
test-slow: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m "slow and not flower and not rates" --ignore tests/simulations
	$(BIN)/pytest -m "slow and not flower" tests/simulations
	$(BIN)/pytest -m "slow and flower"

# The simulations behind the published rates. CI has no time for them.
test-rates: $(VENV)/installed
	$(BIN)/pytest -n 2 -m rates

# The tests that read files, with the lowest versions of the readers that pyproject.toml allows.
test-lowest: $(LOWEST)/installed
	PYTHONPATH=$(abspath $(LOWEST)) $(BIN)/pytest -n 2 --dist loadgroup -m "not slow" \
		tests/reading tests/data_issues tests/cli/test_workbook_gaps.py tests/cli/test_limits.py

# The tests that need Flower Datasets. It brings pyarrow, which the other tests must do without.
test-datasets: $(DATASETS)/installed
	PYTHONPATH=$(abspath $(DATASETS)) $(BIN)/python -c "import flwr_datasets"
	PYTHONPATH=$(abspath $(DATASETS)) $(BIN)/pytest \
		tests/reading/test_hugging_face.py tests/flower/test_partitions.py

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

# These shadow the environment's own readers. What they depend on keeps its usual version.
$(LOWEST)/installed: $(VENV)/installed
	rm -rf $(LOWEST)
	mkdir $(LOWEST)
	grep -oE '($(READERS))>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(LOWEST)/readers.txt
	grep -vE '^($(READERS))' constraints.txt > $(LOWEST)/others.txt
	$(BIN)/python -m pip install --quiet --target $(LOWEST) \
		--requirement $(LOWEST)/readers.txt --constraint $(LOWEST)/others.txt
	touch $@

# Only what the environment lacks, so that nothing in it is shadowed.
$(DATASETS)/installed: $(VENV)/installed
	rm -rf $(DATASETS)
	mkdir $(DATASETS)
	sed -n '/^# Flower Datasets/,$$p' constraints.txt > $(DATASETS)/wanted.txt
	$(BIN)/python -m pip install --quiet --no-deps --target $(DATASETS) \
		--requirement $(DATASETS)/wanted.txt
	touch $@
