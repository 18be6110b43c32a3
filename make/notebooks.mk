# `make notebooks` opens them in JupyterLab. `make run-notebooks` executes them in place, which is
# how they are committed. NOTEBOOKS narrows that, as in NOTEBOOKS=notebooks/porting.ipynb.
NOTEBOOKS ?= $(wildcard notebooks/*.ipynb)

.PHONY: notebooks run-notebooks

# From the root, so that their links to the manual work.
notebooks: $(VENV)/.installed-notebooks
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks/schedules.ipynb

run-notebooks: $(VENV)/.installed-dev
	$(BIN)/python -m parity_tests.tools.notebooks $(NOTEBOOKS)
