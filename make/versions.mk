# The two ends of the supported versions. TESTS narrows a run, as in TESTS='parity_tests/schedules'.
NEWEST := .venv-py312
LOWEST := .venv-lowest
LOWEST_EXTRAS ?= parity

.PHONY: test-py312 install-py312 test-lowest

# The long sweeps repeat the quick tests' calls with other values, so they say nothing new about a
# version. The manual and the runs on several processes do.
test-py312: install-py312 empty-cache
	$(WITH_CACHE) $(NEWEST)/bin/pytest -n $(WORKERS) --dist worksteal \
		-m "not slow or every_version" $(TESTS)

install-py312: $(NEWEST)/.installed

test-lowest: $(LOWEST)/.installed empty-cache
	$(WITH_CACHE) $(LOWEST)/bin/pytest -n $(WORKERS) --dist worksteal $(TESTS)

# pyenv has a python3.12 on the path even where it refuses to run, hence the trial.
$(NEWEST)/bin/python:
	if PYENV_VERSION=3.12 python3.12 -V; then PYENV_VERSION=3.12 python3.12 -m venv $(NEWEST); \
	else micromamba create --yes --prefix $(CURDIR)/$(NEWEST) -c conda-forge python=3.12 pip; fi

$(NEWEST)/.installed: pyproject.toml make/constraints/newest.txt | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --no-compile --constraint make/constraints/newest.txt \
		--editable '.[test]'
	touch $@

$(LOWEST)/.installed: pyproject.toml make/constraints/lowest.txt
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --no-compile --constraint make/constraints/lowest.txt \
		--editable '.[$(LOWEST_EXTRAS)]'
	touch $@
