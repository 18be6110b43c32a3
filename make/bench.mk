# See docs/performance.md. BENCH narrows a run, as in BENCH=update.
BENCH ?= update plain_steps scaling training_step

.PHONY: bench

bench: $(VENV)/.installed-dev
	for name in $(BENCH); do $(BIN)/python -m benchmarks.$$name || exit; done
