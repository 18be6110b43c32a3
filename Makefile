PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
QUICK ?= not slow

# Most of a test's time is compiling, so workers and targets share what they have compiled.
JAX_CACHE := $(CURDIR)/out/test-cache
WITH_CACHE := JAX_COMPILATION_CACHE_DIR="$(JAX_CACHE)" JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
PYTEST := $(WITH_CACHE) $(BIN)/pytest -n $(WORKERS) --dist worksteal

.PHONY: test test-slow empty-cache install demo lint format

# XLA reads its flags once, so the tests that need its usual machine code have a run of their own.
test: lint empty-cache
	$(PYTEST) -m "($(QUICK)) and optimized"
	$(PYTEST) -m "$(QUICK)" --unoptimized

test-slow: install empty-cache
	GENERATED_TESTS=deep $(PYTEST) -m "(slow or hypothesis) and optimized"
	GENERATED_TESTS=deep $(PYTEST) -m "slow or hypothesis" --unoptimized

empty-cache:
	rm -rf "$(JAX_CACHE)"

install: $(VENV)/.installed-dev

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra, so that the demo installs only what it needs.
$(VENV)/.installed-%: pyproject.toml make/constraints/default.txt | $(BIN)/python
	$(BIN)/python -m pip install --constraint make/constraints/default.txt --editable '.[$*]'
	$(BIN)/python make/mend_torchvision.py
	touch $@

include make/*.mk
