PLATFORM ?= cpu
REPORTS ?= reports

PARITY_VENV := $(if $(filter cpu,$(PLATFORM)),$(VENV),.venv-parity-$(PLATFORM))
PARITY_STAMP := $(if $(filter cpu,$(PLATFORM)),.installed-dev,.installed)
# One process holds a TPU at a time.
PARITY_WORKERS := $(if $(filter tpu,$(PLATFORM)),0,$(WORKERS))
JAX_EXTRA_gpu ?= cuda13
JAX_EXTRA_tpu := tpu

ifeq ($(filter cpu gpu tpu,$(PLATFORM)),)
$(error PLATFORM must be cpu, gpu or tpu, not '$(PLATFORM)')
endif

.PHONY: parity

# A failed run goes into the manual's table too.
parity: $(PARITY_VENV)/$(PARITY_STAMP)
	$(PARITY_VENV)/bin/pytest -m on_platform -n $(PARITY_WORKERS) --platform $(PLATFORM) \
		--report $(REPORTS) $(TESTS); \
	status=$$?; $(PARITY_VENV)/bin/python -m parity_tests.tools.report && exit $$status

.venv-parity-gpu/.installed .venv-parity-tpu/.installed: .venv-parity-%/.installed: pyproject.toml make/constraints/default.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --constraint make/constraints/default.txt \
		--editable '.[parity]' 'jax[$(JAX_EXTRA_$*)]'
	touch $@
