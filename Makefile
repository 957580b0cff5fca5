PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# A file's tests stay in one worker, since they share fixtures that are dear to build.
PARALLEL := --numprocesses $(WORKERS) --dist loadfile

.PHONY: install demo lint test test-slow test-faults test-full docs benchmarks

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(PARALLEL)

# Large grids, real Flower daemons, clean installs and the dearer pages of the manual.
# By default the files with fewest tests would start last, and here they take longest.
test-slow: install
	$(BIN)/pytest -m slow $(PARALLEL) --no-loadscope-reorder

# Killed and cut-off machines. These skip without root, nginx, iproute2 and nftables.
test-faults: install
	$(BIN)/pytest -m faults

# The fault tests mostly wait, so they run beside the slow ones.
test-full: test
	$(MAKE) --jobs 2 test-slow test-faults

docs: install
	$(BIN)/python docs/make_settings.py

benchmarks: install
	$(BIN)/python -m benchmarks
