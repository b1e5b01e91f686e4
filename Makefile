PYTHON ?= python3.11
VENV ?= .venv
BIN := $(VENV)/bin
READERS := polars|pyreadstat|python-calamine
LOWEST := $(VENV)/lowest
DATASETS := $(VENV)/datasets

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-deployments test-in-process test-rates test-lowest test-datasets
.PHONY: lint generated

demo: $(VENV)/installed
	$(BIN)/fedchi2 demo

test: $(VENV)/installed
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

test-slow: $(VENV)/installed
	$(MAKE) --jobs 2 --keep-going --output-sync test-deployments test-in-process

# Real nodes time out on a busy machine, so deployments go singly.
test-deployments: $(VENV)/installed
	$(BIN)/pytest -m "slow and flower"

# At a low priority, these use the time that deployments spend waiting.
test-in-process: $(VENV)/installed
	nice $(BIN)/pytest -n 2 --dist loadgroup -m "slow and not flower and not rates"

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
