# The two ends of the supported versions. TESTS narrows a run, as in TESTS='parity_tests/schedules'.
NEWEST := .venv-py312
LOWEST := .venv-lowest
LOWEST_EXTRAS ?= parity

.PHONY: test-py312 test-lowest

test-py312: $(NEWEST)/.installed
	$(NEWEST)/bin/pytest -n $(WORKERS) $(TESTS)

test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pytest -n $(WORKERS) $(TESTS)

# pyenv has a python3.12 on the path even where it refuses to run, hence the trial.
$(NEWEST)/bin/python:
	if PYENV_VERSION=3.12 python3.12 -V; then PYENV_VERSION=3.12 python3.12 -m venv $(NEWEST); \
	else micromamba create --yes --prefix $(CURDIR)/$(NEWEST) -c conda-forge python=3.12 pip; fi

$(NEWEST)/.installed: pyproject.toml | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --no-compile --upgrade jax --editable '.[test]'
	touch $@

$(LOWEST)/.installed: pyproject.toml constraints-lowest.txt
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --no-compile --constraint constraints-lowest.txt \
		--editable '.[$(LOWEST_EXTRAS)]'
	touch $@
